"""Retention of releases, compaction and vacuuming."""

import time

from pyspark.sql import functions as F

from cfspark.errors import InputError
from cfspark.schemas.releases import DropMarker
from cfspark.schemas.tables import TABLES
from cfspark.storage.erasure import finish_pending_erasure
from cfspark.storage.ledger import Ledger, build_load_filter, compact_ledger, read_ledger
from cfspark.storage.releases import ReleaseStore
from cfspark.storage.table_store import TableStore

LOADS_PER_COMPACTION = 16


def maintain_root(store: TableStore, keep_releases: int, retention_hours: int) -> list[str]:
    """Drop old releases, compact the event tables and delete unused files. The caller holds the lease.

    Args:
        store: The root.
        keep_releases: How many of the latest releases to keep, besides the live one and its rollback target.
        retention_hours: Replaced rows, unpublished releases and unused files that are younger are kept.

    Returns:
        The ids of the dropped releases.

    Raises:
        InputError: The root has no events.
    """
    ledger = read_ledger(store)
    if not ledger.loads:
        raise InputError(f"There are no events under {store.location}.")
    cutoff_time = time.time() - retention_hours * 3600
    finish_pending_erasure(store)
    dropped_ids = _drop_releases(store, keep_releases, cutoff_time)
    if len(store.list_directory("ledger")) > LOADS_PER_COMPACTION or not retention_hours:
        _delete_inactive_events(store, ledger, cutoff_time)
        for table in filter(store.has_table, ("events", "rejects")):
            store.open_for_update(table).optimize().executeCompaction()
        compact_ledger(store, ledger)
    store.map_tables(filter(store.has_table, TABLES), lambda table: store.vacuum_table(table, retention_hours))
    for name in store.list_directory("scratch"):
        if float(name) < cutoff_time:
            store.remove_directory(f"scratch/{name}")
    return dropped_ids


def _delete_inactive_events(store: TableStore, ledger: Ledger, cutoff_time: float) -> None:
    """Delete the rows that had stopped counting by `cutoff_time`. An unfinished release may still read later ones."""
    earlier_ledger = ledger.select_loads([load.id for load in ledger.loads if load.start_time < cutoff_time])
    intact_load_ids = {segment.load_id for segment in ledger.segments.values()}
    for segment in ledger.segments.values():
        if not segment.is_active or segment.excluded_spans:
            intact_load_ids.discard(segment.load_id)
    rows = store.read_table("events")
    rows = rows.where((F.col("load") < int(cutoff_time * 1e6)) & ~build_load_filter(intact_load_ids))
    # Whether a row counts depends only on these columns.
    groups = rows.select("load", "file", "time").distinct()
    inactive = groups.subtract(earlier_ledger.filter_active_rows(groups)).subtract(ledger.filter_active_rows(groups))
    condition = "target.load = inactive.load AND target.file = inactive.file AND target.time <=> inactive.time"
    merge = store.open_for_update("events").alias("target").merge(inactive.alias("inactive"), condition)
    merge.whenMatchedDelete().execute()


def _drop_releases(store: TableStore, keep_releases: int, cutoff_time: float) -> list[str]:
    releases = ReleaseStore(store)
    kept_ids = {release.id for release in releases.list_releases()[-keep_releases:]}
    if pointer := releases.read_live_pointer():
        kept_ids |= {pointer.release_id, *pointer.previous_ids[:1]}
    for release in releases.list_releases(include_variants=True):
        main_id = release.main_id or release.id
        is_in_progress = release.creation_time > cutoff_time and not releases.read_stage_json(main_id, "publish")
        if main_id not in kept_ids and not is_in_progress:
            # The record is removed before the rows, so that a partly deleted release is never taken for a whole one.
            releases.write_stage_record(release.id, "dropped", DropMarker(time=time.time()))
            store.remove_record(f"releases/{release.id}/release")
    dropped_ids = [name for name in store.list_directory("releases") if releases.read_stage_json(name, "dropped")]
    if dropped_ids:
        tables = [table for table, spec in TABLES.items() if spec.per_release and store.has_table(table)]
        store.map_tables(tables, lambda table: store.delete_rows(table, F.col("release_id").isin(dropped_ids)))
    for release_id in dropped_ids:
        store.remove_directory(f"releases/{release_id}")
    return dropped_ids
