"""Item-level inputs of placements and rules: recent demand, the tendency to be taken again, age and exposure."""

from datetime import datetime

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from cfspark.data.dataset import Dataset, preferences, select_events_before
from cfspark.data.interactions import SECONDS_PER_DAY

TIE_BREAK_WEIGHT = 1e-6  # of an item's number of users in its demand
MIN_REPEAT_DAYS = 0.5  # between a user's first and last event with an item
# An item's factor of the odds of a repeat is a product of powers of these smoothed counts.
REPEAT_TERMS = {"demand": (0.5, 0.75), "repeat_users": (1, 0.25), "users": (5, -0.75)}  # (pseudo-count, exponent)


def compute_age_days(time: Column, reference_time: datetime) -> Column:
    """Return the days from `time` to `reference_time`, which are negative for a later time."""
    return (reference_time.timestamp() - time.cast("timestamp").cast("double")) / SECONDS_PER_DAY


def compute_decay(age_days: Column, half_life_days: float) -> Column:
    """Return a weight that is 1 up to age 0 and halves with each `half_life_days`. It is null without an age."""
    return F.exp(F.when(age_days < 0, 0.0).otherwise(age_days) * F.log(F.lit(0.5)) / half_life_days)


def fit_demand(interactions: DataFrame, reference_time: datetime | None, half_life_days: float) -> DataFrame:
    """Return (item, score): the item's users, each decayed by the age of their last event with it.

    Without a `reference_time`, the events have no times, and every user counts 1.
    """
    counts = _count_users(interactions, reference_time, half_life_days)
    return counts.select("item", (F.col("demand") + TIE_BREAK_WEIGHT * F.col("users")).cast("float").alias("score"))


def fit_repeat_factors(interactions: DataFrame, reference_time: datetime | None, half_life_days: float) -> DataFrame:
    """Return (item, score), which is high for an item that is in demand now and that its users take again."""
    score = F.lit(1.0)
    for name, (pseudo_count, exponent) in REPEAT_TERMS.items():
        score *= F.pow(F.col(name) + pseudo_count, exponent)
    return _count_users(interactions, reference_time, half_life_days).select("item", score.cast("float").alias("score"))


def compute_item_statistics(dataset: Dataset, reference_time: datetime, previous_lists: DataFrame | None) -> DataFrame:
    """Return (item, age_days, exposure) for the catalogue.

    Args:
        dataset: An item's age runs from the catalogue's `released`, or else from its first event of any type.
        reference_time: The end of each age.
        previous_lists: The previous release's rows, whose number for an item is its exposure.
    """
    first_times = select_events_before(dataset.events, dataset.until).groupBy("item").agg(F.min("time").alias("time"))
    rows = dataset.catalogue.join(first_times, "item", "left")
    start_time = F.col("time").cast("timestamp")
    if "released" in rows.columns:
        start_time = F.coalesce("released", start_time)
    exposure = F.lit(0)
    if previous_lists is not None:
        rows = rows.join(previous_lists.groupBy("item").count(), "item", "left")
        exposure = F.coalesce("count", exposure)
    age_days = compute_age_days(start_time, reference_time)
    return rows.select("item", age_days.alias("age_days"), exposure.cast("long").alias("exposure"))


def _count_users(interactions: DataFrame, reference_time: datetime | None, half_life_days: float) -> DataFrame:
    demand, is_repeat = F.lit(1.0), F.lit(False)
    if reference_time:
        first_age, last_age = (
            compute_age_days(F.col(f"{end}_event_time"), reference_time) for end in ("first", "last")
        )
        demand = F.coalesce(compute_decay(last_age, half_life_days), F.lit(0.0))
        is_repeat = first_age - last_age >= MIN_REPEAT_DAYS
    counts = F.count("*").alias("users"), F.sum(demand).alias("demand"), F.count_if(is_repeat).alias("repeat_users")
    return preferences(interactions).groupBy("item").agg(*counts)
