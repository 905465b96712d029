"""Normalisation of ids. An id never passes through a float or a hash."""

from collections.abc import Sequence
from functools import reduce

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

PART_SEPARATOR = " | "


def normalise_id(ids: Column, null_values: Sequence[str] = ()) -> Column:
    """Return `ids` as trimmed text, without the zero fraction of a whole number (`17850.0`, `13.0000`).

    Args:
        ids: A column of any atomic type.
        null_values: The strings that become null, besides the empty string.
    """
    return _normalise_trimmed_id(_trim_id(ids), null_values)


def add_parsed_id(rows: DataFrame, role: str, null_values: Sequence[str]) -> DataFrame:
    """Add `_ROLE`, the result of `parse_id` for the column `role`."""
    ids, data_type = F.col(role), rows.schema[role].dataType
    if not isinstance(data_type, T.StringType):
        return rows.withColumn(f"_{role}", parse_id(ids, data_type, null_values))
    # As a column, the text is trimmed once. Spark would repeat that for each use in a conditional expression.
    rows = rows.withColumn("_trimmed_id", _trim_id(ids))
    return rows.withColumn(f"_{role}", _normalise_trimmed_id(F.col("_trimmed_id"), null_values)).drop("_trimmed_id")


def parse_id(ids: Column, data_type: T.DataType, null_values: Sequence[str]) -> Column:
    """Return `ids`, which has `data_type`, as an integer or as normalised text. Floats are truncated."""
    if isinstance(data_type, T.IntegralType):
        return ids
    if isinstance(data_type, T.FloatType | T.DoubleType):
        return F.when(~F.isnan(ids), ids.try_cast("long"))
    if isinstance(data_type, T.BinaryType):
        return F.lower(F.hex(ids))
    return normalise_id(ids, null_values)


def format_id(ids: Column, data_type: T.DataType, null_values: Sequence[str]) -> Column:
    """Like `parse_id`, but return text, in which a float keeps a non-zero fraction."""
    parsed = parse_id(ids, data_type, null_values)
    if isinstance(data_type, T.FloatType | T.DoubleType):
        return F.when(parsed == ids, parsed.cast("string")).when(~F.isnan(ids), ids.cast("string"))
    return parsed.cast("string")


def join_id_parts(parts: Sequence[Column]) -> Column:
    """Join the text columns `parts` into one id, which is null if any part is.

    Backslashes and pipes within a part are escaped with a backslash, so distinct tuples yield distinct ids.
    """
    escaped = [F.regexp_replace(part, r"[\\|]", r"\\$0") for part in parts]
    return reduce(lambda joined, part: F.concat(joined, F.lit(PART_SEPARATOR), part), escaped)


def is_id_present(ids: Column, null_values: Sequence[str]) -> Column:
    """Return true where `normalise_id` would not return null, and false or null elsewhere."""
    return ~_trim_id(ids).isin("", *null_values)


def _trim_id(ids: Column) -> Column:
    return F.btrim(ids.cast("string"), F.lit(" \t\r\u00a0"))


def _normalise_trimmed_id(text: Column, null_values: Sequence[str]) -> Column:
    whole = F.when(text.contains(".0"), F.regexp_replace(text, r"^(-?\d+)\.0+$", "$1")).otherwise(text)
    return F.when(~text.isin("", *null_values), whole)
