"""The parts of `Reader`. They need no Spark."""
