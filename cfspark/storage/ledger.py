"""Which rows of the `events` table count. `schemas.ledger` describes the records."""

import time
from collections.abc import Collection, Iterable, Sequence
from datetime import date
from typing import Any, Self

lazy from pyspark.sql import Column, DataFrame
lazy from pyspark.sql import functions as F

from cfspark.errors import InputError
from cfspark.schemas import FORMAT_VERSION
from cfspark.schemas.ledger import FileEntry, FileKey, Load, Segment, SegmentKey, migrate_format_1
from cfspark.storage.small_frames import create_small_frame
from cfspark.storage.table_store import TableStore

EVENT_KEY = "user", "item", "type", "event_id"


class Ledger:
    """The state that results from a sequence of loads.

    Attributes:
        loads: The loads, in id order.
        files: The latest entry of each source file.
        segments: The latest state of each segment.
    """

    def __init__(self, loads: Iterable[Load] = ()) -> None:
        self.loads = list(loads)
        self.files: dict[FileKey, FileEntry] = {entry.key: entry for load in self.loads for entry in load.files}
        self.segments: dict[SegmentKey, Segment] = {
            segment.key: segment for load in self.loads for segment in load.segments
        }

    def select_loads(self, load_ids: Collection[int]) -> Self:
        """Return the state as it was with only these loads, such as those of a release."""
        selected_ids = set(load_ids)
        return type(self)(load for load in self.loads if load.id in selected_ids)

    def filter_active_rows(self, rows: DataFrame) -> DataFrame:
        """Return those of the `events` table's `rows` that count."""
        return filter_segment_rows(rows, self.segments.values())

    def select_events(self, rows: DataFrame, day: date | None = None) -> DataFrame:
        """Return the events that count, each event id once.

        Args:
            rows: The rows of the `events` table.
            day: Events without a time belong to the date of their load, and those after `day` are left out.

        Returns:
            The columns of `rows`, except `event_id` and `file`.
        """
        rows = self.filter_active_rows(rows).drop("file")
        if later_load_ids := [load.id for load in self.loads if day and load.day > day]:
            rows = rows.where(F.col("time").isNotNull() | ~build_load_filter(later_load_ids))
        if any(load.has_event_ids for load in self.loads):
            rows = drop_duplicate_events(rows)
        return rows.drop("event_id")


def read_ledger(store: TableStore) -> Ledger:
    """Read all committed loads of a root.

    Raises:
        InputError: A later version of cfspark wrote a record.
    """
    # A record that disappears after the listing was merged into one that the listing may lack.
    files: list[Any] = [None]
    while None in files:
        files = [store.read_json(f"ledger/{name}") for name in store.list_directory("ledger")]
    records = [record for file in files for record in file]
    if (version := max((record.get("format", 1) for record in records), default=1)) > FORMAT_VERSION:
        raise InputError(f"The ledger of {store.location} has format version {version}. Upgrade cfspark to read it.")
    format_1_records = {record["id"]: record for record in records if "format" not in record}
    loads = {load.id: load for load in migrate_format_1(format_1_records[key] for key in sorted(format_1_records))}
    loads |= {record["id"]: Load.model_validate(record) for record in records if "format" in record}
    return Ledger(loads[load_id] for load_id in sorted(loads))


def create_load_id(ledger: Ledger) -> int:
    """Return the current time in microseconds, or a later one if a clock that is ahead wrote the latest load."""
    return max([time.time_ns() // 1000, *(load.id + 1 for load in ledger.loads[-1:])])


def commit_loads(store: TableStore, loads: Sequence[Load]) -> None:
    """Commit `loads` in one atomic write."""
    store.write_record(f"ledger/{loads[-1].id}", loads)


def compact_ledger(store: TableStore, ledger: Ledger) -> None:
    """Merge the records into one file, so that opening the ledger takes one read. The caller holds the lease."""
    names = store.list_directory("ledger")
    if len(names) > 1:
        store.write_record(f"ledger/{ledger.loads[-1].id}-{time.time_ns()}", ledger.loads)
        for name in names:
            store.remove_record(f"ledger/{name}")


def filter_segment_rows(rows: DataFrame, segments: Collection[Segment]) -> DataFrame:
    """Keep the loads of the active `segments`, without the inactive segments and the excluded spans."""
    active_load_ids = {segment.load_id for segment in segments if segment.is_active}
    rows = rows.where(build_load_filter(active_load_ids))
    exclusions = []
    for segment in segments:
        if segment.load_id in active_load_ids:
            spans = segment.excluded_spans if segment.is_active else [(None, None)]
            exclusions += [(*segment.key, *span) for span in spans]
    if not exclusions:
        return rows
    excluded = create_small_frame(rows.sparkSession, exclusions, "_load long, _file string, _start long, _end long")
    in_segment = (F.col("load") == F.col("_load")) & (F.col("file") == F.col("_file"))
    in_span = F.col("_start").isNull() | F.unix_micros("time").between(F.col("_start"), F.col("_end"))
    return rows.join(excluded, in_segment & in_span, "anti")


def drop_duplicate_events(events: DataFrame) -> DataFrame:
    """Of rows with the same event id, user, item and type, keep the one with the highest `load`."""
    other_columns = ["load", "time", *sorted(set(events.columns) - {"load", "time", *EVENT_KEY})]
    groups = events.where(F.col("event_id").isNotNull()).groupBy(*EVENT_KEY)
    latest = groups.agg(F.max(F.struct(*other_columns)).alias("latest")).select(*EVENT_KEY, "latest.*")
    return events.where(F.col("event_id").isNull()).unionByName(latest)


def build_load_filter(load_ids: Collection[int]) -> Column:
    """Return the condition `load IN load_ids`. It takes one Py4J call, where `isin` takes one for each value."""
    return F.expr(f"load IN ({', '.join(map(str, sorted(load_ids) or [0]))})")
