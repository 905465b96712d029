"""List assembly on plain arrays, without Spark."""
