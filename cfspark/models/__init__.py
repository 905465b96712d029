"""Models: DataFrames of (user, item, value) in, DataFrames out."""
