"""The stored format: the tables, the JSON records and the digests."""

FORMAT_VERSION = 2  # of a root and of an export
ORPHAN_RETENTION_HOURS = 24  # an uncommitted file that is younger may belong to a running writer
