"""How often users followed the lists that were published to them, by A/B variant."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from math import hypot, sqrt
from typing import NamedTuple

from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from scipy.stats import chisquare

from cfspark.config.variants import CONTROL

Z_95 = 1.96
MIN_SPLIT_P_VALUE = 0.001  # the usual threshold of a sample ratio mismatch


class Period(NamedTuple):
    """The rows of (list, variant, user, item) of one release, and the (user, item) events while it was live."""

    lists: DataFrame
    events: DataFrame


class Estimate(NamedTuple):
    """A mean over users, and the half-width of its 95% interval."""

    mean: float
    error: float


@dataclass(frozen=True)
class VariantResult:
    """One list of one variant, over the users who had that list and at least one event.

    Attributes:
        list_name: `recommendations`, or a placement's name.
        variant: The variant's name.
        active_count: The number of those users.
        follow_rate: The fraction of them who took an item of their list.
        followed_items: The number of listed items that each took.
        difference: `follow_rate` minus the control's; None for the control.
    """

    list_name: str
    variant: str
    active_count: int
    follow_rate: Estimate
    followed_items: Estimate
    difference: Estimate | None


@dataclass(frozen=True)
class SplitCheck:
    """Whether the variants have the numbers of users that their shares imply, by a chi-squared test."""

    user_counts: Mapping[str, int]
    shares: Mapping[str, float]
    p_value: float

    @property
    def passed(self) -> bool:
        return self.p_value >= MIN_SPLIT_P_VALUE


def measure_following(periods: Sequence[Period]) -> list[VariantResult]:
    """Score each list of each variant. A user counts once, however many periods they were active in."""
    user_rows = []
    for lists, events in periods:
        pairs = events.select("user", "item").distinct()
        active_lists = lists.join(pairs, "user", "semi")
        user_rows.append(active_lists.join(pairs.withColumn("followed", F.lit(True)), ["user", "item"], "left"))
    by_user = (
        reduce(DataFrame.unionByName, user_rows)
        .groupBy("list", "variant", "user")
        .agg(F.count("followed").alias("hits"))
    )
    summaries = by_user.groupBy("list", "variant").agg(
        F.count("*").alias("users"),
        F.count_if(F.col("hits") > 0).alias("followers"),
        F.avg("hits").alias("mean"),
        F.stddev("hits").alias("deviation"),
    )
    rows = sorted(summaries.collect(), key=lambda row: (row["list"], row.variant != CONTROL, row.variant))
    rates = {(row["list"], row.variant): estimate_proportion(row.followers, row.users) for row in rows}
    results = []
    for row in rows:
        rate, control = rates[row["list"], row.variant], rates.get((row["list"], CONTROL))
        difference = None
        if control and row.variant != CONTROL:
            difference = Estimate(rate.mean - control.mean, hypot(rate.error, control.error))
        followed_items = Estimate(row["mean"], Z_95 * (row.deviation or 0) / sqrt(row.users))
        results.append(VariantResult(row["list"], row.variant, row.users, rate, followed_items, difference))
    return results


def estimate_proportion(success_count: int, count: int) -> Estimate:
    """Return the proportion with the Agresti-Coull half-width, which is not zero at 0% or 100%."""
    adjusted_count = count + Z_95**2
    adjusted = (success_count + Z_95**2 / 2) / adjusted_count
    return Estimate(success_count / count, Z_95 * sqrt(adjusted * (1 - adjusted) / adjusted_count))


def check_split(user_counts: Mapping[str, int], shares: Mapping[str, float]) -> SplitCheck:
    """Compare the number of users who have a list in each variant with `shares`, which sum to 1."""
    counts = {name: user_counts.get(name, 0) for name in shares}
    expected_counts = [share * sum(counts.values()) for share in shares.values()]
    p_value = float(chisquare(list(counts.values()), expected_counts).pvalue) if len(shares) > 1 else 1
    return SplitCheck(counts, shares, p_value)
