"""Decisions about the id columns that the first load of a root makes."""

from collections.abc import Sequence

from pyspark.sql import functions as F
from pyspark.sql import types as T

from cfspark.errors import InputError
from cfspark.ingest.profiling import select_from_all
from cfspark.ingest.raw_rows import RawRows, Sample

MIN_ROWS_FOR_ROW_KEY = 50


def infer_id_type(raw_rows: Sequence[RawRows], role: str) -> T.DataType:
    """Return the one type that holds the ids of `role` in all `raw_rows`: an integer type if possible, else string."""
    present = [raw for raw in raw_rows if role in raw.mapping]
    types = {raw.types[role] for raw in present}
    if len(types) == 1 and all(isinstance(data_type, T.IntegralType) for data_type in types):
        return types.pop()
    if not types or not all(isinstance(data_type, T.NumericType) for data_type in types):
        return T.StringType()
    if decimals := [raw for raw in present if isinstance(raw.types[role], T.DecimalType)]:
        is_long = F.col(role).try_cast("long").eqNullSafe(F.col(role))
        if not select_from_all(decimals, lambda _: [is_long.alias("is_long")]).where("NOT is_long").isEmpty():
            return T.StringType()
    return T.LongType()


def validate_item_column(raw_rows: Sequence[RawRows], all_raw_rows: Sequence[RawRows], location: str) -> None:
    """Raise InputError if the item column of one source cannot hold item ids.

    Args:
        raw_rows: The rows of the source.
        all_raw_rows: The rows of all sources.
        location: The source, for messages.
    """
    raw_rows = [raw for raw in raw_rows if "item" in raw.mapping]
    for raw in raw_rows:
        if isinstance(raw.types["item"], T.BooleanType | T.DateType | T.TimestampType | T.TimestampNTZType):
            raise InputError(
                f"{location}: the column {raw.mapping['item'][0]!r} cannot be the item id, because its type is "
                f"{raw.types['item'].simpleString()}. Name the product column with --item."
            )
    if is_item_row_key(raw_rows, all_raw_rows):
        raise InputError(
            f"{location}: the column {', '.join(map(repr, raw_rows[0].mapping['item']))} cannot be the item id, "
            "because no id occurs twice with different users. It is probably a row key. Name the product column with "
            "--item."
        )


def is_item_row_key(raw_rows: Sequence[RawRows], all_raw_rows: Sequence[RawRows]) -> bool:
    """Return whether `raw_rows` has many items and users, but no item that has two users in `all_raw_rows`."""
    raw_rows = [raw for raw in raw_rows if {"user", "item"} <= set(raw.mapping)]
    if any(_has_shared_item(raw.sample) for raw in raw_rows):
        return False
    samples = [raw.read_sample() if raw.head_sample else raw.sample for raw in raw_rows]
    if sum(len(sample["item"]) for sample in samples) < MIN_ROWS_FOR_ROW_KEY or any(map(_has_shared_item, samples)):
        return False
    source_ids = {id(raw) for raw in raw_rows}
    pairs = select_from_all(
        all_raw_rows,
        lambda raw: [F.col("user").cast("string"), F.col("item").cast("string"), F.lit(id(raw) in source_ids)],
    ).toDF("user", "item", "in_source")
    users = F.min("user").alias("first_user"), F.max("user").alias("last_user")
    items = pairs.dropna().groupBy("item").agg(*users, F.bool_or("in_source").alias("in_source")).where("in_source")
    has_shared_item = F.bool_or(F.col("first_user") != F.col("last_user"))
    has_several_users = F.min("first_user") != F.max("last_user")
    is_row_key = (F.count("*") >= MIN_ROWS_FOR_ROW_KEY) & has_several_users & ~has_shared_item
    return bool(items.select(is_row_key).collect()[0][0])


def _has_shared_item(sample: Sample) -> bool:
    pairs = {(user, item) for user, item in zip(sample["user"], sample["item"], strict=True) if user and item}
    return len({item for _, item in pairs}) < len(pairs)
