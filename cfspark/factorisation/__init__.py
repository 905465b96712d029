"""Blocked matrix factorisation over any `BlockDataset`."""
