"""Releases and evaluations as text, HTML and plots."""
