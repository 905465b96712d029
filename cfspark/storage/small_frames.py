"""Driver-side values as DataFrames."""

from collections.abc import Sequence
from typing import Any

lazy import pyarrow as pa
lazy from pyspark.sql import DataFrame, SparkSession
lazy from pyspark.sql import functions as F


def create_small_frame(spark: SparkSession, rows: Sequence[Sequence[Any]], schema: str) -> DataFrame:
    """Return `rows` as a broadcast DataFrame. Its values do not appear in query plans, and no Python task runs.

    Args:
        spark: The session.
        rows: The values.
        schema: Comma-separated `name type` pairs, where the type is `long` or `string`.
    """
    arrow_types = {"long": pa.int64(), "string": pa.string()}
    columns = {}
    for index, field in enumerate(schema.split(", ")):
        name, type_name = field.split()
        columns[name] = pa.array([row[index] for row in rows], arrow_types[type_name])
    return F.broadcast(spark.createDataFrame(pa.table(columns)))
