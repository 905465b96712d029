"""Time-decayed user counts of each item."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import pyarrow as pa
from pyspark.sql import types as T

from cfspark.data.columns import build_struct_type, get_column_type
from cfspark.data.dataset import Dataset, preferences
from cfspark.data.interactions import TIME_COLUMNS, convert_pair_times
from cfspark.data.trends import TREND_COLUMNS, TimeScale, compute_trends, merge_trends
from cfspark.engine.base import Message, MessageType
from cfspark.engine.frames import inherit_source, read_blocks, to_dataframe
from cfspark.models.base import FittedModel

MAX_UNMERGED_TABLES = 16


@dataclass(frozen=True)
class TrendingEstimator:
    """Fits `trending`. Each partition reduces its pairs to one row per item, so no pair is shuffled."""

    scale: TimeScale

    def fit(self, dataset: Dataset, parent: FittedModel | None) -> FittedModel:
        pairs = preferences(dataset.interactions)
        pairs = inherit_source(pairs.select("item", *TIME_COLUMNS).dropna(subset="item"), pairs, non_null_column="item")
        partial_trends = read_blocks(pairs, partial(_reduce_partition, self.scale)).shuffle(1)
        columns = dict.fromkeys(TREND_COLUMNS, T.DoubleType())
        schema = build_struct_type(item=get_column_type(pairs, "item"), **columns)
        return FittedModel({"trending": to_dataframe(partial_trends, _merge_partitions, schema)})


def _reduce_partition(scale: TimeScale, _: int, tables: Iterator[pa.Table]) -> Iterator[Message]:
    trends = (compute_trends(table["item"], convert_pair_times(table), scale) for table in tables)
    return (Message(MessageType.ROWS, 0, table) for table in _merge_incrementally(trends))


def _merge_partitions(messages: Iterator[Message]) -> Iterator[pa.Table]:
    return _merge_incrementally(message.payload for message in messages)


def _merge_incrementally(tables: Iterator[pa.Table]) -> Iterator[pa.Table]:
    """Yield the merged `tables`, or nothing if there are none."""
    pending: list[pa.Table] = []
    for table in tables:
        pending.append(table)
        if len(pending) == MAX_UNMERGED_TABLES:
            pending = [merge_trends(pending)]
    if pending:
        yield merge_trends(pending)
