"""Splits of events into training and test events. A split depends on the data alone, never on its partitioning."""

from datetime import UTC, datetime, time, timedelta
from typing import NamedTuple
from zoneinfo import ZoneInfo

from pyspark.sql import Column, DataFrame, Window
from pyspark.sql import functions as F

from cfspark.config import Evaluation
from cfspark.data.dataset import select_events_before
from cfspark.errors import InputError

HISTOGRAM_BIN_COUNT = 4096
HASH_RANGE = 2**30


class Split(NamedTuple):
    """`until` is the time at which the model is fitted. With `is_temporal`, every test event is later."""

    train: DataFrame
    test: DataFrame
    until: datetime
    description: str
    is_temporal: bool = False


def split_events(
    events: DataFrame, settings: Evaluation, until: datetime, timezone: str = "UTC", salt: int = 0
) -> list[Split]:
    """Split the `events` before `until`.

    Args:
        events: Rows of (user, item[, value][, time][, type]).
        settings: The type and size of the split.
        until: Later events are ignored.
        timezone: The zone of `settings.cutoff` and `settings.test_days`.
        salt: Another value gives an independent random split.

    Returns:
        One split, or one for each fold.

    Raises:
        InputError: If the split needs event times and there are none.
    """
    events = select_events_before(events, until)
    seconds = F.unix_seconds(F.col("time").cast("timestamp"))
    min_seconds, max_seconds = events.where(seconds.isNotNull()).select(F.min(seconds), F.max(seconds)).collect()[0]
    split_type = settings.split or ("time" if min_seconds != max_seconds else "random")
    pair_hash = F.pmod(F.xxhash64("user", "item", F.lit(settings.seed), F.lit(salt)), F.lit(HASH_RANGE)) / HASH_RANGE

    def build_split(rows: DataFrame, is_test: Column, description: str) -> Split:
        train, test = (rows.where(condition).select(*events.columns) for condition in (~is_test, is_test))
        return Split(train, test, until, description)

    if split_type == "random":
        description = f"{settings.test_share:.0%} of pairs held out at random"
        return [build_split(events, pair_hash < settings.test_share, description)]
    if split_type == "folds":
        fold_index = F.floor(pair_hash * settings.folds)
        description = f"{settings.folds} folds of pairs"
        return [build_split(events, fold_index == fold, description) for fold in range(settings.folds)]
    if min_seconds is None:
        raise InputError(f'evaluation.split = "{split_type}" needs events with times.')
    if split_type == "last":
        pairs = events.groupBy("user", "item").agg(F.min("time").alias("first_time"))
        by_user = Window.partitionBy("user")
        is_recent = F.row_number().over(by_user.orderBy(F.desc("first_time"), pair_hash)) <= settings.last
        pairs = pairs.withColumn("is_test", is_recent & (F.count("*").over(by_user) > settings.last))
        description = f"each user's last {settings.last} new item(s)"
        return [build_split(events.join(pairs, ["user", "item"]), F.col("is_test"), description)]

    zone = ZoneInfo(timezone)
    if settings.cutoff:
        cutoff = datetime.combine(settings.cutoff, time(), zone)
    elif settings.test_days:
        last_day = datetime.fromtimestamp(max_seconds, zone).date()
        cutoff = datetime.combine(last_day - timedelta(settings.test_days - 1), time(), zone)
    else:
        times = events.select(seconds.alias("seconds")).dropna()
        cutoff = datetime.fromtimestamp(
            _estimate_quantile(times, min_seconds, max_seconds, 1 - settings.test_share), UTC
        )
    description = f"events from {cutoff.astimezone(zone):%Y-%m-%d %H:%M} held out"
    split = build_split(events, F.coalesce(F.col("time") >= F.lit(cutoff), F.lit(False)), description)
    return [split._replace(until=cutoff, is_temporal=True)]


def _estimate_quantile(times: DataFrame, min_seconds: int, max_seconds: int, fraction: float) -> int:
    """Use a histogram, because Spark's approximate quantiles vary with the partitioning."""
    bin_width = (max_seconds - min_seconds) // HISTOGRAM_BIN_COUNT + 1
    bins = sorted(times.groupBy(F.floor((F.col("seconds") - min_seconds) / bin_width)).count().collect())
    remaining = fraction * sum(count for _, count in bins)
    for bin_index, count in bins:
        if remaining < count / 2 and bin_index:
            break
        remaining -= count
    return min_seconds + bin_index * bin_width
