"""The records in `ledger/`, and their migration from format 1.

A load appends rows to the `events` table and then commits a `Load` record, so rows without a record do not count.
A record lists only the files and segments that changed; for each of them the latest record wins.
"""

import datetime
from collections.abc import Iterable, Iterator
from typing import Any

from cfspark.schemas import FORMAT_VERSION
from cfspark.schemas.base import Record, declare_key

type SegmentKey = tuple[int, str]  # the `load` and `file` columns of the events table
type FileKey = tuple[int, str]  # reader index and file name
type TimeSpan = tuple[int, int]  # inclusive bounds, in microseconds since the epoch


class SegmentStats(Record):
    """A summary of a segment's parsed rows. It does not depend on their order or on the file's format."""

    row_count: int = declare_key("rows")
    checksum: str = declare_key("checksum")
    last_row_hash: int = declare_key("last_row")  # a file that repeats this segment's latest rows contains this one
    time_span: TimeSpan | None = declare_key("time_span")


class Segment(Record):
    """The rows that one load read from one file."""

    load_id: int = declare_key("load")
    file: str = declare_key("file")
    stats: SegmentStats | None = declare_key("stats", default=None)  # None until computed, in a migrated ledger
    is_active: bool = declare_key("active", default=True)
    is_retracted: bool = declare_key("retracted", default=False)
    excluded_spans: tuple[TimeSpan, ...] = declare_key("excluded_spans", default=())  # replaced by later segments
    successor_files: tuple[str, ...] = declare_key("successors", default=())  # other files that repeat its rows

    @property
    def key(self) -> SegmentKey:
        return self.load_id, self.file

    @property
    def time_span(self) -> TimeSpan | None:
        return self.stats.time_span if self.stats else None

    @property
    def row_count(self) -> int:
        return self.stats.row_count if self.stats else 0


class FileEntry(Record):
    """The state in which a source file was last seen. A copy refers to the segment of its original."""

    reader_index: int = declare_key("reader", default=0)  # among the sources that list this file
    name: str = declare_key("file")
    version: str = declare_key("version")
    settings_digest: str = declare_key("settings")
    segment_key: SegmentKey | None = declare_key("segment", default=None)
    is_present: bool = declare_key("present", default=True)
    is_retracted: bool = declare_key("retracted", default=False)

    @property
    def key(self) -> FileKey:
        return self.reader_index, self.name


class Load(Record):
    """What one command read from one source. `id` is its start time in microseconds."""

    id: int = declare_key("id")
    day: datetime.date = declare_key("date")
    format_version: int = declare_key("format", default=FORMAT_VERSION)
    source_location: str = declare_key("source", default="")
    files: list[FileEntry] = declare_key("files", default=[])
    segments: list[Segment] = declare_key("segments", default=[])
    has_event_ids: bool = declare_key("has_event_ids", default=False)
    has_times: bool = declare_key("has_times", default=False)
    read_count: int = declare_key("read", default=0)
    duplicate_count: int = declare_key("duplicate", default=0)
    rejected_counts: dict[str, int] = declare_key("rejected", default={})
    withdrawn_counts: dict[str, int] = declare_key("withdrawn", default={})  # earlier events, by reason
    withdrawn_load_ids: list[int] = declare_key("withdrawn_from", default=[])
    detected_settings: dict[str, str] = declare_key("detected", default={})  # such as the source's date format
    table_version: int | None = declare_key("table_version", default=None)  # of a Delta source
    erased_version: int | None = declare_key("erased_version", default=None)  # of the `erased` table, for the stats

    @property
    def start_time(self) -> float:
        return self.id / 1e6

    @property
    def kept_count(self) -> int:
        return self.read_count - self.duplicate_count - sum(self.rejected_counts.values())


def migrate_format_1(records: Iterable[dict[str, Any]]) -> Iterator[Load]:
    """Convert format 1 load records, given in id order.

    A format 1 entry named a file and the (load, rows_of) segment with its rows. A segment counted for as long as the
    latest entry of any file referred to it.
    """
    entries: dict[FileKey, FileEntry] = {}
    active_keys: set[SegmentKey] = set()
    for record in records:
        files = [_migrate_entry(entry) for entry in record["entries"]]
        entries.update((entry.key, entry) for entry in files)
        referenced_keys = {entry.segment_key for entry in entries.values() if entry.segment_key}
        segments = [
            Segment(load_id=load_id, file=file, is_active=(load_id, file) in referenced_keys)
            for load_id, file in sorted(referenced_keys ^ active_keys)
        ]
        active_keys = referenced_keys
        yield Load.model_validate(record | {"files": files, "segments": segments})


def _migrate_entry(entry: dict[str, Any]) -> FileEntry:
    version, _, settings_digest = entry["stamp"].rpartition("/")
    is_present = entry["stamp"] != "replaced"
    return FileEntry(
        reader_index=entry["source"],
        name=entry["file"],
        version=version,
        settings_digest=settings_digest,
        segment_key=(entry["load"], entry["rows_of"]) if entry["load"] else None,
        is_present=is_present,
        is_retracted=is_present and not entry["load"],
    )
