"""The entries of an export's file list."""

from cfspark.schemas.base import Record, declare_key


class ExportedFile(Record):
    """One data file in a table's directory."""

    name: str = declare_key("name")
    row_count: int = declare_key("rows")
    size: int = declare_key("bytes")
    sha256: str = declare_key("sha256")
