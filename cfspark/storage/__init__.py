"""The Delta tables and JSON records under a root, and exports."""
