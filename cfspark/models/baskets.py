"""Items that occur in the same baskets. `item_neighbours` counts the pairs, so no pair is shuffled."""

from datetime import datetime
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from cfspark.config import Compute, Events, Neighbours
from cfspark.data.dataset import compute_weighted_value, select_events_before
from cfspark.data.interactions import SECONDS_PER_DAY
from cfspark.models.demand import compute_age_days, compute_decay
from cfspark.models.neighbours import item_neighbours

MIN_BASKET_WEIGHT = 1e-3  # an old basket still counts for an item that has no recent one
LIFT_PSEUDO_COUNT = 5


class BasketWeighting(NamedTuple):
    """Item j's score for item i is the weighted share of i's baskets that hold j, times a scale for j.

    Attributes:
        half_life_days: Of a basket's weight.
        recent_half_life_days: Of the weight with which an item's recent baskets are counted.
        popularity_exponent: The scale has the item's weighted number of baskets to the negative of this power.
        lift_exponent: The scale has the ratio of the item's recent and long-term basket shares to this power.
    """

    half_life_days: float
    recent_half_life_days: float
    popularity_exponent: float = 0.1
    lift_exponent: float = 0.5


RAW_PAIR_COUNTS = BasketWeighting(np.inf, np.inf, 0, 0)


def select_basket_lines(
    events: DataFrame, settings: Events, until: datetime, timezone: str, *columns: str
) -> DataFrame:
    """Return the distinct (basket, item, `columns`, time) of the positive `events` in the window that ends at `until`.

    A basket is a user's events with one value of the column `basket`, or else those of one day in `timezone`. Its id
    is a 64-bit hash, which is never stored.
    """
    events = select_events_before(events, until)
    time = F.col("time").cast("timestamp")
    if settings.kind == "implicit":
        events = events.where(compute_weighted_value(settings.weights) > 0)
    if settings.window_days:
        events = events.where(time.isNull() | (compute_age_days(time, until) <= settings.window_days))
    order = F.col("basket") if "basket" in events.columns else F.lit(None).cast("string")
    day = F.floor(F.unix_seconds(F.from_utc_timestamp(time, F.lit(timezone))) / SECONDS_PER_DAY)
    basket = F.xxhash64("user", order, F.when(order.isNull(), day))
    lines = events.dropna(subset=["user", "item"]).select(basket.alias("basket"), "item", *columns, time.alias("time"))
    return lines.repartition("basket").groupBy("basket", "item", *columns).agg(F.max("time").alias("time"))


def fit_basket_neighbours(
    lines: DataFrame,
    reference_time: datetime,
    weighting: BasketWeighting,
    k: int,
    targets: DataFrame,
    compute: Compute,
) -> DataFrame:
    """Return (item, neighbour, similarity) for each item's exact top `k` by `weighting`.

    Args:
        lines: The result of `select_basket_lines`. A line without a time has age 0.
        reference_time: Ages run from here.
        weighting: Defines the score.
        k: The maximum number of neighbours.
        targets: Its column `item` lists the possible neighbours.
        compute: The number of blocks and the memory budget.
    """
    spark = lines.sparkSession
    age_days = F.coalesce(compute_age_days(F.col("time"), reference_time), F.lit(0.0))
    weight = F.greatest(compute_decay(age_days, weighting.half_life_days), F.lit(MIN_BASKET_WEIGHT))
    recent_weight = compute_decay(age_days, weighting.recent_half_life_days)
    lines = lines.persist()
    try:
        sums = lines.groupBy("item").agg(F.sum(weight), F.sum(recent_weight)).toArrow()
        if not len(sums):
            return lines.select("item", F.col("item").alias("neighbour"), F.lit(0.0).alias("similarity"))
        counts = sums[1].to_numpy()
        scales = _compute_scales(counts, sums[2].to_numpy(), weighting)
        # A cosine divides by the items' norms. One private basket for each item pads its norm to norm_limit / scale,
        # so that the cosine of two items is their weighted pair count times both scales, over norm_limit squared.
        squared_norm_limit = np.max(counts * scales**2)
        padding = np.sqrt(np.maximum(squared_norm_limit / scales**2 - counts, 0))
        columns = {"item": sums["item"], "padding": padding, "factor": squared_norm_limit / (scales * counts)}
        items = spark.createDataFrame(pa.table(columns))
        pairs = lines.select(F.col("basket").alias("user"), "item", F.sqrt(weight).alias("value"))
        pairs = pairs.union(items.select(F.xxhash64(F.lit("padding"), "item"), "item", "padding"))
        settings = Neighbours.model_construct(k=k, centre="none", norms="full", shrinkage=0, min_support=1)
        neighbours = item_neighbours(pairs, settings, targets=targets, compute=compute)
    finally:
        lines.unpersist()  # `item_neighbours` has already shuffled the pairs
    similarity = (F.col("similarity") * F.col("factor")).cast("float")
    return neighbours.join(F.broadcast(items), "item").select("item", "neighbour", similarity.alias("similarity"))


def _compute_scales(counts: np.ndarray, recent_counts: np.ndarray, weighting: BasketWeighting) -> np.ndarray:
    expected_recent_counts = recent_counts * counts.sum() / max(recent_counts.sum(), 1e-300)
    lift = (expected_recent_counts + LIFT_PSEUDO_COUNT) / (counts + LIFT_PSEUDO_COUNT)
    return (counts + 1) ** -weighting.popularity_exponent * lift**weighting.lift_exponent
