"""Time-dependent rating biases, after Koren (2009): an item bias for each period, and a drift for each user."""

from typing import NamedTuple

from pyspark.sql import Column, DataFrame, Window
from pyspark.sql import functions as F

from cfspark.data.interactions import SECONDS_PER_DAY
from cfspark.schemas.models import TemporalRecord

PERIOD_COUNT = 30
DRIFT_EXPONENT = 0.4
MIN_VARIANCE = 1e-12


class TemporalBiases(NamedTuple):
    """Fitted biases. An id without a row has none.

    Attributes:
        record: The span of time that the periods divide.
        item_biases: The columns (item, period, bias).
        user_drifts: The columns (user, mean_day, first_day, last_day, slope).
    """

    record: TemporalRecord
    item_biases: DataFrame
    user_drifts: DataFrame

    def add_bias(self, rows: DataFrame, day: Column) -> DataFrame:
        """Return `rows` with `_temporal_bias`, the sum of both terms for its user and item on `day`.

        Nothing is extrapolated: a later or null day has the last period's bias and the user's last drift.
        """
        day = F.coalesce(day, F.lit(self.record.last_day))
        item_biases = self.item_biases.toDF("item", "_period", "_bias")
        drifts = self.user_drifts.toDF("user", "_mean_day", "_first_day", "_last_day", "_slope")
        joined = rows.withColumn("_period", _compute_period(day, self.record))
        joined = joined.join(item_biases, ["item", "_period"], "left").join(drifts, "user", "left")
        drift = F.col("_slope") * _compute_deviation(F.least(F.greatest(day, "_first_day"), "_last_day"))
        bias = F.coalesce("_bias", F.lit(0.0)) + F.coalesce(drift, F.lit(0.0))
        return joined.withColumn("_temporal_bias", bias).drop("_period", "_bias", *drifts.columns[1:])

    def unpersist(self) -> None:
        """Free the cached tables."""
        self.item_biases.unpersist()
        self.user_drifts.unpersist()


def convert_to_day(time: Column) -> Column:
    """Return `time` in days since the epoch, or null if it is not a time."""
    return time.try_cast("timestamp").cast("double") / SECONDS_PER_DAY


def fit_temporal_biases(residuals: DataFrame) -> TemporalBiases:
    """Fit the user drifts to `residuals`, and the item biases to what remains. Both tables stay cached.

    Args:
        residuals: Rows of (user, item, day, residual), at least one of them with a day.
    """
    by_user = Window.partitionBy("user")
    days = {"_mean_day": F.avg("day"), "first_day": F.min("day"), "last_day": F.max("day")}
    rows = residuals.dropna().withColumns({name: column.over(by_user) for name, column in days.items()})
    rows = rows.withColumn("feature", _compute_deviation(F.col("day"))).persist()
    first_day, last_day = rows.select(F.min("day"), F.max("day")).collect()[0]
    record = TemporalRecord(is_used=True, first_day=first_day, last_day=last_day)
    user_drifts = _fit_slopes(rows, ["user", *days]).withColumnRenamed("_mean_day", "mean_day").persist()
    remainder = rows.join(user_drifts.select("user", "slope"), "user").select(
        "item",
        _compute_period(F.col("day"), record).alias("period"),
        F.expr("residual - slope * feature AS residual"),
        F.lit(1.0).alias("feature"),
    )
    item_biases = _fit_slopes(remainder, ["item", "period"]).withColumnRenamed("slope", "bias").persist()
    item_biases.count()  # fills the cache while `rows` is cached
    rows.unpersist()
    return TemporalBiases(record, item_biases, user_drifts)


def _fit_slopes(rows: DataFrame, keys: list[str]) -> DataFrame:
    """Regress `residual` on `feature` within each group of `keys`, and return the keys with the `slope`.

    The ridge is the variance of the noise over that of the true slopes. Both are estimated by the method of moments.
    """
    products = {"xx": "feature * feature", "xy": "feature * residual", "yy": "residual * residual", "n": "1"}
    sums = rows.groupBy(*keys).agg(*(F.expr(f"sum({product}) AS {name}") for name, product in products.items()))
    moments = sums.where("xx > 0").selectExpr(
        "coalesce(try_divide(sum(yy - xy * xy / xx), sum(n - 1)), avg(yy), 0)",
        "coalesce(try_divide(sum(xy * xy), sum(xx * xx)), 0)",
        "coalesce(try_divide(sum(xx), sum(xx * xx)), 0)",
    )
    noise_variance, estimate_variance, noise_fraction = moments.collect()[0]
    slope_variance = estimate_variance - noise_fraction * noise_variance
    ridge = max(noise_variance, MIN_VARIANCE) / max(slope_variance, MIN_VARIANCE)
    return sums.select(*keys, (F.col("xy") / (F.col("xx") + ridge)).cast("float").alias("slope"))


def _compute_period(day: Column, record: TemporalRecord) -> Column:
    period_days = max((record.last_day - record.first_day) / PERIOD_COUNT, 1)
    offset = F.least(F.greatest(day, F.lit(record.first_day)), F.lit(record.last_day)) - record.first_day
    return F.least(F.floor(offset / period_days), F.lit(PERIOD_COUNT - 1)).cast("int")


def _compute_deviation(day: Column) -> Column:
    offset = day - F.col("_mean_day")
    return F.signum(offset) * F.pow(F.abs(offset), DRIFT_EXPONENT)
