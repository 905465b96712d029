"""Which items may be recommended, and how many users each has."""

from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from cfspark.config import Lists
from cfspark.data.columns import get_column_type

OPTIONAL_COLUMNS = "attributes", "markets", "released"


def build_catalogue(interactions: DataFrame, settings: Lists, items: DataFrame | None = None) -> DataFrame:
    """Return (item, users, eligible, group) for every item in `interactions` or `items`.

    Args:
        interactions: A pair counts towards `users` unless its `value` is null.
        settings: Supplies `blocked` and `blocked_groups`.
        items: Rows of (item[, available][, group]), and any of the `OPTIONAL_COLUMNS`, which are passed through. With
            `available`, only items listed as true are eligible. `group` and `markets` are arrays, or texts that
            separate their values by `|`.
    """
    user_count = F.count("value") if "value" in interactions.columns else F.count("*")
    catalogue = interactions.groupBy("item").agg(user_count.alias("users"))
    item_columns = items.columns if items is not None else []
    for name in ("group", "markets"):
        if items is not None and name in item_columns and isinstance(get_column_type(items, name), T.ArrayType):
            items = items.withColumn(name, F.array_join(F.col(name).cast("array<string>"), "|"))
    aggregators = {"available": F.bool_and} | dict.fromkeys(("group", *OPTIONAL_COLUMNS), F.min)
    details = [aggregate(name).alias(name) for name, aggregate in aggregators.items() if name in item_columns]
    if items is not None and details:
        ids = F.col("item").try_cast(get_column_type(interactions, "item")).alias("item")
        catalogue = catalogue.join(items.groupBy(ids).agg(*details), "item", "full")
    is_available = F.coalesce("available", F.lit(False)) if "available" in item_columns else F.lit(True)
    group = F.col("group") if "group" in item_columns else F.lit(None)
    catalogue = catalogue.where(F.col("item").isNotNull()).select(
        "item",
        F.coalesce("users", F.lit(0)).alias("users"),
        is_available.alias("eligible"),
        group.cast("string").alias("group"),
        *(name for name in OPTIONAL_COLUMNS if name in item_columns),
    )
    return exclude_blocked_items(catalogue, settings)


def exclude_blocked_items(catalogue: DataFrame, settings: Lists) -> DataFrame:
    """Return `catalogue` with the items of `settings.blocked` and `blocked_groups` marked as not eligible."""
    is_blocked = F.col("item").cast("string").isin(list(settings.blocked))
    if settings.blocked_groups:
        groups = F.split(F.trim(F.coalesce("group", F.lit(""))), r"\s*\|\s*")
        is_blocked |= F.arrays_overlap(groups, F.lit(list(settings.blocked_groups)))
    return catalogue.withColumn("eligible", F.col("eligible") & ~is_blocked)
