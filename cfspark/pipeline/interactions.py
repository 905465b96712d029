"""A release's `interactions`: from its parent's pairs and the newer events where possible, else from all events."""

import logging

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from cfspark.config import Config
from cfspark.config.run_date import get_end_of_day
from cfspark.data.aggregation import Aggregator
from cfspark.data.dataset import create_aggregator, run_aggregator
from cfspark.pipeline.stored_model import read_events
from cfspark.schemas.base import compute_digest
from cfspark.schemas.releases import IngestRecord, Release
from cfspark.storage.ledger import Ledger, build_load_filter, read_ledger
from cfspark.storage.releases import ReleaseStore
from cfspark.storage.table_store import TableStore

log = logging.getLogger(__name__)


def build_release_interactions(store: TableStore, release: Release, config: Config) -> tuple[DataFrame, str | None]:
    """Return the interactions of `release`, and the digest of their states if later events can be added to them."""
    releases, ledger = ReleaseStore(store), read_ledger(store).select_loads(release.load_ids)
    events, until = read_events(store, release), get_end_of_day(release.day, config.timezone)
    aggregator = create_aggregator(events, config, until)
    digest = _compute_state_digest(aggregator, config.timezone) if aggregator.is_incremental else None
    parent = releases.find_release(release.parent_id) if release.parent_id and digest else None
    record = parent and releases.find_stage_record(parent.id, "ingest", IngestRecord)
    if not (parent and record and record.state_digest == digest and is_extension(ledger, parent, release)):
        event_count = sum(load.read_count for load in ledger.loads)
        return run_aggregator(aggregator, events, until, config.compute, event_count), digest

    log.info("  adding the newer events to the pairs of %s", parent.id)
    new_loads = [load for load in ledger.loads if load.id not in parent.load_ids]
    is_new = build_load_filter([load.id for load in new_loads])
    # The parent left out what was dated after its own day.
    is_later = build_load_filter([load.id for load in ledger.loads if load.day > parent.day])
    if "time" in events.columns:
        is_later &= F.col("time").isNull()
        is_later |= F.col("time") >= F.lit(get_end_of_day(parent.day, config.timezone))
    row_count = record.row_count + sum(load.read_count for load in new_loads)
    earlier_pairs = store.read_table("interactions", parent.id)
    pairs = run_aggregator(aggregator, events.where(is_new | is_later), until, config.compute, row_count, earlier_pairs)
    return pairs, digest


def is_extension(ledger: Ledger, parent: Release, release: Release) -> bool:
    """Return whether every event of `parent` still counts in `release`, whose loads `ledger` has.

    An erasure does not matter, because it deletes from the events and from the parent's pairs alike. An event id may
    replace an earlier event of any age.
    """
    if parent.day > release.day or not set(parent.load_ids) <= set(release.load_ids):
        return False
    if any(load.has_event_ids for load in ledger.loads):
        return False

    def get_counted_rows(state: Ledger) -> dict[object, object]:
        return {
            key: segment.excluded_spans
            for key, segment in state.segments.items()
            if segment.is_active and segment.load_id in parent.load_ids
        }

    return get_counted_rows(ledger.select_loads(parent.load_ids)) == get_counted_rows(ledger)


def _compute_state_digest(aggregator: Aggregator, timezone: str) -> str:
    """Scaling, the cap and the half-life apply after the merge, so they may change."""
    return compute_digest([aggregator.settings.weights, aggregator.exclude, aggregator.state_columns, timezone])
