"""The `RowIndex` of the `events` table. Its results are bounded by the number of files, not of events."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pyspark.sql import Column, DataFrame, Window
from pyspark.sql import functions as F

from cfspark.data.feedback import LOW_RATING
from cfspark.engine.base import BlockDataset, Message, MessageType
from cfspark.engine.frames import read_blocks
from cfspark.ingest.overlap import Comparison, Match, MatchKey
from cfspark.kernels import Array
from cfspark.kernels.arrays import get_column, lookup_indices
from cfspark.schemas.ledger import Segment, SegmentKey, SegmentStats, TimeSpan
from cfspark.storage.ledger import filter_segment_rows
from cfspark.storage.small_frames import create_small_frame

NEW_GROUP = -1
NO_TIME = -(2**62)


class _SegmentRows(NamedTuple):
    """The hashes of some rows of one segment, and their times in microseconds. Rows without one have NO_TIME."""

    key: SegmentKey
    hashes: Array
    times: Array


class _Summary(NamedTuple):
    row_count: int
    high_sum: int
    low_sum: int
    start_time: int
    last_row: tuple[int, int]  # the time and the hash


def add_row_hashes(rows: DataFrame) -> DataFrame:
    """Return `rows` of the `events` table with the column `hash`. Ledgers store it, so it must never change."""
    return rows.withColumn("hash", _hash_row())


def split_by_segment(table: pa.Table) -> Iterator[Message]:
    """Convert rows with the columns load, file, hash and time to the IDS messages that `read_row_hashes` returns."""
    files = get_column(table, "file").dictionary_encode()
    load_ids, load_indices = np.unique(table["load"].to_numpy(), return_inverse=True)
    keys = files.indices.to_numpy() * len(load_ids) + load_indices
    order = np.argsort(keys, kind="stable")
    hashes, times = table["hash"].to_numpy(), table["time"].cast(pa.int64()).fill_null(NO_TIME).to_numpy()
    for rows in np.split(order, np.flatnonzero(np.diff(keys[order])) + 1) if len(order) else ():
        key = int(load_ids[load_indices[rows[0]]]), files[rows[0]].as_py()
        yield Message(MessageType.IDS, 0, _SegmentRows(key, hashes[rows], times[rows]))


def read_row_hashes(rows: DataFrame) -> BlockDataset:
    """Return the hashes of `rows` of the `events` table, by segment."""
    hashed = add_row_hashes(rows).select("load", "file", "hash", "time")
    return read_blocks(hashed, lambda _, tables: chain.from_iterable(map(split_by_segment, tables)))


def compute_segment_stats(row_hashes: BlockDataset) -> dict[SegmentKey, SegmentStats]:
    """Summarise the result of `read_row_hashes` by segment."""
    summaries = _merge_summaries(chain.from_iterable(row_hashes.map_partitions(_summarise_partition).collect()))
    return {
        key: SegmentStats(
            row_count=row_count,
            checksum=f"{row_count:x}:{high_sum:x}:{low_sum:x}",
            last_row_hash=last_hash,
            time_span=None if end_time == NO_TIME else (start_time, end_time),
        )
        for key, (row_count, high_sum, low_sum, start_time, (end_time, last_hash)) in summaries.items()
    }


def _summarise_partition(partition: int, messages: Iterator[Message]) -> Iterator[Message]:
    def summarise_rows(key: SegmentKey, hashes: Array, times: Array) -> tuple[SegmentKey, _Summary]:
        sums = int((hashes >> 32).sum()), int(((hashes & 0xFFFFFFFF) - 2**31).sum())  # these cannot overflow
        start_time, end_time = int(times.min(initial=-NO_TIME, where=times != NO_TIME)), int(times.max())
        return key, _Summary(len(hashes), *sums, start_time, (end_time, int(hashes[times == end_time].max())))

    summaries = _merge_summaries(summarise_rows(*message.payload) for message in messages)
    yield Message(MessageType.RESULT, partition, list(summaries.items()))


def _merge_summaries(parts: Iterable[tuple[SegmentKey, _Summary]]) -> dict[SegmentKey, _Summary]:
    summaries: dict[SegmentKey, _Summary] = {}
    for key, part in parts:
        if other := summaries.get(key):
            part = _Summary(
                part.row_count + other.row_count,
                part.high_sum + other.high_sum,
                part.low_sum + other.low_sum,
                min(part.start_time, other.start_time),
                max(part.last_row, other.last_row),
            )
        summaries[key] = part
    return summaries


def _find_hashes(
    keys: set[SegmentKey], hashes: pa.Array, partition: int, messages: Iterator[Message]
) -> Iterator[Message]:
    hits: set[tuple[SegmentKey, int]] = set()
    for key, row_hashes, _ in (message.payload for message in messages):
        if key in keys:
            hits.update(
                (key, value) for value in row_hashes[lookup_indices(pa.array(row_hashes), hashes) >= 0].tolist()
            )
    yield Message(MessageType.RESULT, partition, hits)


class SparkRowIndex:
    """A `RowIndex` over `rows`, which has the columns of the `events` table.

    `find_row_hashes` searches only `row_hashes`: results of `read_row_hashes`, for the new segments.
    """

    def __init__(self, rows: DataFrame, row_hashes: Sequence[BlockDataset] = ()) -> None:
        self._rows, self._row_hashes = rows, row_hashes

    def find_row_hashes(self, segments: Sequence[Segment], hashes: Collection[int]) -> dict[int, list[SegmentKey]]:
        task = partial(_find_hashes, {segment.key for segment in segments}, pa.array(list(hashes), pa.int64()))
        hits = {hit for dataset in self._row_hashes for part in dataset.map_partitions(task).collect() for hit in part}
        segment_keys = defaultdict(list)
        for key, row_hash in sorted(hits):
            segment_keys[row_hash].append(key)
        return segment_keys

    def match_rows(self, comparisons: Sequence[Comparison]) -> dict[MatchKey, Match]:
        members = [
            (segment, comparison_index, group_index)
            for comparison_index, (new_segments, groups) in enumerate(comparisons)
            for group_index, group in enumerate([new_segments, *groups], NEW_GROUP)
            for segment in group
        ]
        keys = F.array(
            F.struct(F.lit(True).alias("is_exact"), _hash_row().alias("hash")),
            F.struct(F.lit(False).alias("is_exact"), _hash_row_identity().alias("hash")),
        )
        rows = self._join_segments(members, "comparison long, group long")
        keyed = rows.select("comparison", "group", F.unix_micros("time").alias("micros"), F.inline(keys))
        counts = keyed.groupBy("comparison", "is_exact", "hash", "group").agg(
            F.count("*").alias("count"), F.min("micros").alias("micros")
        )
        # The new rows sort first, and each group takes what the groups before it have left of them.
        preceding = Window.partitionBy("comparison", "is_exact", "hash").orderBy("group")
        signed_count = F.when(F.col("group") == NEW_GROUP, F.col("count")).otherwise(-F.col("count"))
        available = F.sum(signed_count).over(preceding.rowsBetween(Window.unboundedPreceding, -1))
        matched = counts.withColumn("available", available).where("available > 0")
        totals = matched.groupBy("comparison", "group", "is_exact").agg(
            F.sum(F.least("count", "available")), F.count("*"), F.min("micros")
        )
        return {MatchKey(*total[:3]): Match(*total[3:]) for total in totals.collect()}

    def count_rows(self, queries: Sequence[tuple[Sequence[Segment], TimeSpan | None]]) -> list[int]:
        members = [
            (segment, query_index, *(span or (None, None)))
            for query_index, (segments, span) in enumerate(queries)
            for segment in segments
        ]
        rows = self._join_segments(members, "query long, start long, end long")
        in_span = F.col("start").isNull() | F.unix_micros("time").between(F.col("start"), F.col("end"))
        counts = {row[0]: row[1] for row in rows.where(in_span).groupBy("query").count().collect()}
        return [counts.get(query_index, 0) for query_index in range(len(queries))]

    def _join_segments(self, members: Sequence[tuple[Any, ...]], schema: str) -> DataFrame:
        """Each member is a segment followed by values for `schema`, which are added to each of the segment's rows."""
        rows = filter_segment_rows(self._rows, {member[0].key: member[0] for member in members}.values())
        labels = [(*segment.key, *values) for segment, *values in members]
        return rows.join(
            create_small_frame(rows.sparkSession, labels, f"load long, file string, {schema}"), ["load", "file"]
        )


def _hash_row() -> Column:
    # A low rating follows from the value, and format 1 stored it under the default type.
    event_type = F.when(~F.col("type").isin(LOW_RATING, "event"), F.col("type"))
    return F.xxhash64("user", "item", "value", "time", event_type, "event_id")


def _hash_row_identity() -> Column:
    user, item = F.col("user").cast("string"), F.col("item").cast("string")
    return F.xxhash64(F.least(user, item), F.greatest(user, item), "time", "event_id")
