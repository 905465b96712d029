"""The Spark session, and partitioned message datasets on Spark or in one process."""
