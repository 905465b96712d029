"""Reading new and changed source files into the `events` table, or into a temporary copy of it."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial, reduce

from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from cfspark.config import Events, Source
from cfspark.config.run_date import RunDate
from cfspark.data.feedback import format_type_weights
from cfspark.data.interactions import DEFAULT_EVENT_TYPE
from cfspark.engine.jvm import get_file_system
from cfspark.errors import InputError
from cfspark.ingest.discovery import SourceChanges, detect_changes, list_source
from cfspark.ingest.events import ParsedSource, ReadRequest, parse_sources, validate_rejects
from cfspark.ingest.ids import normalise_id
from cfspark.ingest.parsing import ERASED
from cfspark.ingest.reconciliation import Reconciliation, reconcile_changes
from cfspark.ingest.row_index import SparkRowIndex, compute_segment_stats, read_row_hashes
from cfspark.ingest.staging import StagedRows, stage_rows
from cfspark.schemas.base import compute_digest
from cfspark.schemas.ledger import Load, Segment
from cfspark.schemas.tables import TABLES
from cfspark.storage.decimal_ids import migrate_decimal_ids
from cfspark.storage.erasure import finish_pending_erasure, mark_erased_rows
from cfspark.storage.ledger import EVENT_KEY, Ledger, commit_loads, create_load_id, read_ledger
from cfspark.storage.table_store import TableStore

log = logging.getLogger(__name__)

MAX_REJECT_FILES = 8


@dataclass(frozen=True)
class EventSnapshot:
    """The events that a run would use.

    Attributes:
        events: (user, item, value, time, type, load).
        digest: Identifies the events, independently of when they were read.
        table_version: The version of the `events` table that they include, if any.
    """

    events: DataFrame
    digest: str
    table_version: int | None


def load_events(store: TableStore, sources: Sequence[Source], settings: Events, run_date: RunDate) -> Ledger:
    """Load the new and changed files of `sources` in one atomic commit. The caller holds the lease.

    Returns:
        The ledger after the commit.

    Raises:
        InputError: A source is missing, empty or malformed, or a change is ambiguous. Nothing is committed.
    """
    finish_pending_erasure(store)
    ledger = read_ledger(store)
    if ledger.loads and not any(load.source_location for load in ledger.loads):  # only format 1 has loaded
        migrate_decimal_ids(store)
    all_changes = _list_changes(store, ledger, sources, run_date)
    if loads := _Loader(store, ledger, settings, is_preview=False).read_changes(all_changes, run_date):
        commit_loads(store, loads)
    return Ledger([*ledger.loads, *loads])


def preview_events(store: TableStore, sources: Sequence[Source], settings: Events, run_date: RunDate) -> EventSnapshot:
    """Return the events that `load_events` would leave, without writing to the root.

    If nothing was ever loaded from any of `sources`, they are a separate data set, and the root's events are left out.

    Raises:
        InputError: As for `load_events`.
    """
    ledger = read_ledger(store)
    all_changes = _list_changes(store, ledger, sources, run_date)
    if not any(changes.has_history for changes in all_changes):
        ledger = Ledger()
    loader = _Loader(store, ledger, settings, is_preview=True)
    new_ledger = Ledger([*ledger.loads, *loader.read_changes(all_changes, run_date)])
    contents = sorted(
        (segment.stats.checksum if segment.stats else segment.file, segment.excluded_spans)
        for segment in new_ledger.segments.values()
        if segment.is_active
    )
    if not contents:
        raise InputError("There are no events.")
    events = new_ledger.select_events(loader.get_rows(), run_date.day)
    return EventSnapshot(events, compute_digest(contents), store.get_version("events") if ledger.loads else None)


def _list_changes(
    store: TableStore, ledger: Ledger, sources: Sequence[Source], run_date: RunDate
) -> list[SourceChanges]:
    def check_exists(path: str) -> bool:
        return get_file_system(path, lambda: store.spark).exists(path)

    if not sources:
        raise InputError("No source is set. Give a PATH to the events, or [[sources]] in the config.")
    listings = [list_source(store, ledger, source, str(run_date.day)) for source in sources]
    return detect_changes(ledger, listings, run_date.timezone, create_load_id(ledger), check_exists)


@dataclass(frozen=True)
class _StagedSource:
    """One source's rows, written or cached but not committed. `rows` is None if no file has records."""

    changes: SourceChanges
    parsed: ParsedSource
    rows: StagedRows | None = None

    @property
    def read_count(self) -> int:
        return self.rows.read_count if self.rows else 0

    @property
    def rejected_counts(self) -> Mapping[tuple[str, str], int]:
        return self.rows.rejected_counts if self.rows else {}


class _Loader:
    def __init__(self, store: TableStore, ledger: Ledger, settings: Events, is_preview: bool) -> None:
        self._store = store
        self._ledger = ledger
        self._settings = settings
        self._is_preview = is_preview
        self._cached_rows: list[DataFrame] = []

    def get_rows(self) -> DataFrame:
        """Return the stored rows and the staged ones."""
        has_stored_rows = self._store.has_table("events") and (self._ledger.loads or not self._is_preview)
        frames = [self._store.read_table("events")] if has_stored_rows else []
        return reduce(partial(DataFrame.unionByName, allowMissingColumns=True), frames + self._cached_rows)

    def read_changes(self, all_changes: Sequence[SourceChanges], run_date: RunDate) -> list[Load]:
        """Stage the changed files, and return the loads that would commit them."""
        if not any(map(_needs_load, all_changes)):
            _validate_sources_have_events([(changes, 0) for changes in all_changes])
            return []
        are_ratings = self._settings.kind == "ratings"
        requests = [
            ReadRequest(
                changes.listing.source,
                changes.files_to_read,
                self._get_detected_settings(changes, all_changes),
                are_ratings,
            )
            for changes in all_changes
        ]
        parsed_sources = parse_sources(
            self._store.spark, requests, self._get_id_types(), run_date.timezone, run_date.latest_plausible_time
        )
        if not self._ledger.loads and not self._is_preview:
            # An uncommitted first attempt may have fixed other id types.
            for table in ("events", "rejects"):
                self._store.remove_directory(table)
        with ExitStack() as stack:
            staged_sources = [
                self._stage_source(*pair, stack) for pair in zip(all_changes, parsed_sources, strict=True)
            ]
            _validate_sources_have_events([(staged.changes, staged.read_count) for staged in staged_sources])
            result = self._reconcile_sources(staged_sources)
            loads = [self._finish_source(staged, result, run_date) for staged in staged_sources]
        loads[-1] = loads[-1].copy_with(
            files=list(result.files.values()),
            segments=list(result.segments.values()),
            withdrawn_counts=dict(result.withdrawn_counts),
            withdrawn_load_ids=sorted(result.withdrawn_load_ids),
            erased_version=self._store.get_version("erased"),
        )
        ledger = Ledger([*self._ledger.loads, *loads])
        return [self._add_repeated_ids(ledger, load) if load.has_event_ids else load for load in loads]

    def _get_detected_settings(self, changes: SourceChanges, all_changes: Sequence[SourceChanges]) -> Mapping[str, str]:
        loads = [load for load in self._ledger.loads if load.source_location == changes.listing.source.location]
        if not loads and len(all_changes) == 1:  # a single source whose path changes with each delivery
            loads = [load for load in self._ledger.loads if load.source_location]
        return loads[-1].detected_settings if loads else {}

    def _get_id_types(self) -> dict[str, T.DataType] | None:
        if not self._ledger.loads:
            return None
        schema = self._store.read_table("events").schema
        return {name: schema[name].dataType for name in ("user", "item")}

    def _stage_source(self, changes: SourceChanges, parsed: ParsedSource, stack: ExitStack) -> _StagedSource:
        if parsed.rows is None:
            return _StagedSource(changes, parsed)
        user = F.coalesce(F.col("user").cast("string"), normalise_id(F.col("raw.user")))
        rows = mark_erased_rows(self._store, parsed.rows, user)
        rows = rows.withColumn("reason", F.when(F.col("erased"), ERASED).otherwise(F.col("reason"))).drop("erased")
        staged_rows = stage_rows(rows, changes.load_id)
        stack.callback(staged_rows.cache.unpersist)
        if set(staged_rows.type_names) - {DEFAULT_EVENT_TYPE} and self._settings.kind == "implicit":
            log.info("Event weights: %s", format_type_weights(staged_rows.type_names, self._settings.weights))
        counts_by_reason = Counter[str]()
        for (_, reason), count in staged_rows.rejected_counts.items():
            counts_by_reason[reason] += count
        validate_rejects(staged_rows.rejects, staged_rows.read_count, counts_by_reason, changes.listing.source)
        if self._is_preview:
            self._cached_rows.append(staged_rows.events.localCheckpoint())
        else:
            self._store.append_rows("events", staged_rows.events)
        return _StagedSource(changes, parsed, staged_rows)

    def _reconcile_sources(self, staged_sources: Sequence[_StagedSource]) -> Reconciliation:
        rows = self.get_rows()
        refreshed_segments = self._refresh_segment_stats(rows)
        ledger = Ledger(self._ledger.loads)
        ledger.segments |= {segment.key: segment for segment in refreshed_segments}
        all_changes = [staged.changes for staged in staged_sources]
        row_hashes = [staged.rows.row_hashes for staged in staged_sources if staged.rows]
        new_stats = {key: stats for dataset in row_hashes for key, stats in compute_segment_stats(dataset).items()}
        load_ids_with_event_ids = {staged.changes.load_id for staged in staged_sources if staged.parsed.has_event_ids}
        index = SparkRowIndex(rows, row_hashes)
        result = reconcile_changes(ledger, all_changes, new_stats, index, load_ids_with_event_ids)
        result.segments = {segment.key: segment for segment in refreshed_segments} | result.segments
        return result

    def _refresh_segment_stats(self, rows: DataFrame) -> list[Segment]:
        """Return the segments whose stats a migration has left unknown, or an erasure has outdated."""
        segments = self._ledger.segments
        source_loads = [load for load in self._ledger.loads if load.source_location]
        if not segments or (source_loads and source_loads[-1].erased_version == self._store.get_version("erased")):
            return []
        refreshed = []
        row_hashes = read_row_hashes(self._ledger.filter_active_rows(rows))
        for (load_id, file), stats in compute_segment_stats(row_hashes).items():
            segment = segments.get((load_id, file)) or Segment(load_id=load_id, file=file)
            if segment.stats != stats and not segment.excluded_spans:
                refreshed.append(segment.copy_with(stats=stats))
        return refreshed

    def _finish_source(self, staged: _StagedSource, result: Reconciliation, run_date: RunDate) -> Load:
        """Store the rejected rows and return the source's record. All rows of a copied file are duplicates."""
        load_id, listing = staged.changes.load_id, staged.changes.listing
        copied_files = {file for file, _ in staged.rejected_counts if (load_id, file) in result.copied_keys}
        rejected_counts = Counter[str]()
        for (file, reason), count in staged.rejected_counts.items():
            if file not in copied_files:
                rejected_counts[reason] += count
        if staged.rows and rejected_counts.keys() - {ERASED} and not self._is_preview:
            rejects = staged.rows.rejects.where((F.col("reason") != ERASED) & ~F.col("file").isin(list(copied_files)))
            for column in TABLES["rejects"].user_columns[1:]:
                rejects = mark_erased_rows(self._store, rejects, normalise_id(F.col(column))).where("NOT erased")
                rejects = rejects.drop("erased")
            self._store.append_rows(
                "rejects", rejects.select(F.lit(load_id).alias("load"), "*").coalesce(MAX_REJECT_FILES)
            )
        copied_reject_count = sum(staged.rejected_counts.values()) - rejected_counts.total()
        return Load(
            id=load_id,
            day=run_date.day,
            source_location=listing.source.location,
            has_event_ids=staged.parsed.has_event_ids,
            has_times=staged.parsed.has_times,
            read_count=staged.read_count,
            duplicate_count=result.duplicate_counts[load_id] + copied_reject_count,
            rejected_counts=dict(rejected_counts),
            detected_settings=staged.parsed.detected,
            table_version=listing.table_version,
        )

    def _add_repeated_ids(self, ledger: Ledger, load: Load) -> Load:
        """Count as duplicates the rows of `load` whose event id occurs earlier within the load's span of time."""
        spans = [segment.time_span for segment in ledger.segments.values() if segment.load_id == load.id]
        rows = ledger.filter_active_rows(self.get_rows()).where(
            F.col("event_id").isNotNull() & (F.col("load") <= load.id)
        )
        is_new = F.col("load") == load.id
        if times := [time for span in spans if span for time in span]:
            bounds = (F.timestamp_micros(F.lit(time)) for time in (min(times), max(times)))
            rows = rows.where(is_new | F.col("time").between(*bounds))
        repeats = rows.groupBy(*EVENT_KEY).agg((F.count_if(is_new) - F.bool_and(is_new).cast("int")).alias("repeats"))
        repeat_count = repeats.select(F.sum("repeats")).collect()[0][0] or 0
        return load.copy_with(duplicate_count=load.duplicate_count + repeat_count)


def _needs_load(changes: SourceChanges) -> bool:
    """A file that only disappears keeps counting, unless a Delta table's log says that its rows were deleted."""
    return bool(changes.files_to_read or (changes.missing_entries and changes.listing.has_only_row_edits))


def _validate_sources_have_events(read_counts: Sequence[tuple[SourceChanges, int]]) -> None:
    """Raise InputError if no source has ever had a row, and otherwise log a warning for each such source."""
    empty_locations = [
        changes.listing.source.location
        for changes, read_count in read_counts
        if not read_count and not changes.has_history
    ]
    if len(empty_locations) == len(read_counts):
        raise InputError(f"{', '.join(empty_locations)} is empty: it holds no events.")
    for location in empty_locations:
        log.warning("%s holds no events.", location)
