"""`cfspark evaluate --live`: the published lists of the retained releases against the events that followed them."""

from datetime import UTC, datetime

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from cfspark.config import Config
from cfspark.config.run_date import RunDate, get_end_of_day
from cfspark.config.variants import CONTROL
from cfspark.data.assignment import compute_shares
from cfspark.data.dataset import compute_weighted_value
from cfspark.errors import InputError
from cfspark.evaluation.live import Period, check_split, measure_following
from cfspark.ingest.loading import preview_events
from cfspark.reporting.live import format_live_evaluation
from cfspark.schemas.releases import Release
from cfspark.storage.ledger import build_load_filter
from cfspark.storage.releases import ReleaseStore
from cfspark.storage.table_store import TableStore


def run_live_evaluation(store: TableStore, config: Config, run_date: RunDate) -> str:
    """Score the live release and its retained predecessors that have the same variants, and return the report.

    Raises:
        InputError: Nothing is live, or no listed user has an event after those releases.
    """
    releases = ReleaseStore(store)
    live = releases.get_live_release()
    events = preview_events(store, config.sources, config.events, run_date).events
    events = events.where(F.col("time").isNull() | (F.col("time") < F.lit(run_date.end_time)))
    if not config.ratings:
        events = events.where(compute_weighted_value(config.events.weights) > 0)
    periods, release_ids = [], []
    for release in releases.iterate_published_releases(releases.read_live_pointer()):
        if release.variant_buckets.keys() != live.variant_buckets.keys():
            break
        is_later = _build_later_filter(release, config.timezone)
        periods.append(Period(_read_user_lists(store, release), events.where(is_later)))
        release_ids.append(release.id)
        events = events.where(~is_later)
    results = measure_following(periods)
    if not results:
        raise InputError(f"No user with a list has an event after {release_ids[-1]}. Deliver later events first.")
    live_users = periods[0].lists.select("variant", "user").distinct()
    user_counts: dict[str, int] = dict(live_users.groupBy("variant").count().collect())
    return format_live_evaluation(release_ids, results, check_split(user_counts, compute_shares(live.variant_buckets)))


def _build_later_filter(release: Release, timezone: str) -> Column:
    """Select the events that happened after the release was built. Events without a time go by their load."""
    start_time = min(get_end_of_day(release.day, timezone), datetime.fromtimestamp(release.creation_time, UTC))
    return F.coalesce(F.col("time") >= F.lit(start_time), ~build_load_filter(release.load_ids))


def _read_user_lists(store: TableStore, release: Release) -> DataFrame:
    variant = (F.col("variant") if release.variant_buckets else F.lit(CONTROL)).alias("variant")
    lists = store.read_table("recommendations", release.id).select(
        F.lit("recommendations").alias("list"), variant, "user", "item"
    )
    if store.has_table("placement_user_lists"):
        placement_lists = store.read_table("placement_user_lists", release.id)
        if "variant" in placement_lists.columns or not release.variant_buckets:
            lists = lists.union(placement_lists.select("placement", variant, "user", "item"))
    return lists
