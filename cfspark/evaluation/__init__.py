"""Splits, metrics and sweeps."""
