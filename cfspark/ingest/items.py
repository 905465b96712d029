"""The item file as (item, name, group, attributes[, available][, markets][, released])."""

from collections.abc import Sequence
from functools import reduce

from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql import types as T

from cfspark.config import Items
from cfspark.errors import InputError
from cfspark.ingest.attributes import (
    build_structure_error,
    get_text,
    list_missing_labels,
    merge_attributes,
    parse_attributes,
    split_labels,
    validate_rows,
)
from cfspark.ingest.ids import format_id
from cfspark.ingest.listing import FileInfo
from cfspark.ingest.profiling import detect_date_order
from cfspark.ingest.raw_rows import RawRows, read_raw_rows
from cfspark.ingest.times import DateOrder, add_parsed_time
from cfspark.schemas.ids import LIST_SEPARATORS


def read_items(spark: SparkSession, settings: Items, files: Sequence[FileInfo], id_type: T.DataType) -> DataFrame:
    """Read the catalogue, and log the number of rows that have no usable id.

    Args:
        spark: The session.
        settings: The `items` section.
        files: The files of `settings`.
        id_type: The type of the events' item ids.

    Returns:
        One row for each item. `group` and `markets` are distinct values joined by `|`. The columns
        `available`, `markets` and `released` are present only if their settings are.

    Raises:
        InputError: If the files cannot be read, have an invalid value, or contain no id of `id_type`.
    """
    raw_rows = read_raw_rows(spark, settings, files)
    if not raw_rows:
        raise InputError(f"{settings.location} contains no items.")
    date_order = None if settings.time_format else detect_date_order(raw_rows, "released", settings)
    rows = reduce(DataFrame.union, (_parse_items(raw, settings, id_type, date_order) for raw in raw_rows))
    validate_rows(rows, "item", settings.location)
    aggregates = {
        "name": F.min("name"),
        "group": _join_labels("group"),
        "attributes": merge_attributes(),
    }
    if settings.available:
        aggregates["available"] = F.bool_and("available")
    if settings.markets:
        aggregates["markets"] = _join_labels("markets")
    if settings.released:
        aggregates["released"] = F.min("released")
    items = rows.where(F.col("item").isNotNull()).groupBy("item")
    return items.agg(*(aggregate.alias(name) for name, aggregate in aggregates.items()))


def _parse_items(raw: RawRows, settings: Items, id_type: T.DataType, date_order: DateOrder | None) -> DataFrame:
    item = format_id(F.col("id"), raw.types["id"], settings.null_values)
    name, availability, release_date = (get_text(raw, role) for role in ("name", "available", "released"))
    is_available = F.coalesce(availability.try_cast("boolean"), availability.try_cast("double") > 0)
    missing_labels = F.lit(list_missing_labels(settings))
    availability_message = F.concat(F.lit("items.available must be true, false or a number, not "), availability)
    date_message = F.concat(F.lit("items.released must be a date (see items.time_format), not "), release_date)
    error = build_structure_error(settings, "items", item, name)
    error = error.when(availability.isNotNull() & is_available.isNull(), availability_message)
    error = error.when(F.col("_time").isNull() & ~F.array_contains(missing_labels, release_date), date_message)
    return _add_release_time(raw, settings, date_order).select(
        item.try_cast(id_type).alias("item"),
        name.alias("name"),
        F.array_remove(split_labels(raw, "group", r"\|"), "").alias("group"),
        F.coalesce(is_available, F.lit(False)).alias("available"),
        parse_attributes(raw, settings).alias("attributes"),
        F.array_except(split_labels(raw, "markets", LIST_SEPARATORS), missing_labels).alias("markets"),
        F.col("_time").alias("released"),
        error.alias("error"),
    )


def _add_release_time(raw: RawRows, settings: Items, date_order: DateOrder | None) -> DataFrame:
    if "released" not in raw.mapping:
        return raw.rows.withColumn("_time", F.lit(None).cast("timestamp"))
    times = F.col("released")
    if not settings.time_format and isinstance(raw.types["released"], T.StringType | T.IntegralType):
        # A year alone would be read as an epoch number.
        times = F.regexp_replace(get_text(raw, "released"), r"^(\d{4})$", "$1-01-01")
    return add_parsed_time(raw.rows.withColumn("time", times), settings.time_format, date_order)


def _join_labels(column: str) -> Column:
    """Aggregate arrays of labels into their sorted, distinct values joined by `|`, or null if there are none."""
    labels = F.array_sort(F.array_distinct(F.flatten(F.collect_list(column))))
    return F.nullif(F.array_join(labels, "|"), F.lit(""))
