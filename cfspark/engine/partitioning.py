"""Hash partitioning of rows into blocks, and the choice of the number of blocks."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame

from cfspark.config import Compute
from cfspark.engine.base import Message, MessageType
from cfspark.engine.frames import TableSource, get_source, read_blocks
from cfspark.engine.rdd import RddBlockDataset, count_cores, create_empty_dataset, create_stats_accumulator
from cfspark.errors import InputError
from cfspark.kernels import Array
from cfspark.kernels.arrays import assign_blocks, get_column
from cfspark.kernels.hashing import hash_ids

SKETCH_SIZE = 512  # A k-minimum-values sketch of this size estimates a distinct count to about 5%.
MAX_BLOCKS = 10_000


@dataclass(frozen=True)
class SizeEstimate:
    """The size of an interaction matrix. `user_count` and `item_count` may be approximate."""

    pair_count: int
    user_count: int
    item_count: int
    has_constant_values: bool = False


class _PartitionStats(NamedTuple):
    row_count: int
    value_range: Array  # The minimum and the maximum; empty if there are no rows.
    user_sketch: Array
    item_sketch: Array
    null_id_column: str | None


def partition_by_first_column(
    tables: Iterable[pa.Table], message_type: MessageType, num_blocks: int
) -> Iterator[Message]:
    """Split each of `tables` by the hash of its first column into messages for `num_blocks` blocks."""
    for table in tables:
        yield from _split_table(table, hash_ids(get_column(table, 0)), message_type, num_blocks)


def partition_by_id(frame: DataFrame, message_type: MessageType, num_blocks: int) -> RddBlockDataset:
    """Move each row of `frame` to the block of the id in its first column, as Arrow tables.

    Files that are already divided by a multiple of `num_blocks` are read by their blocks, without a shuffle.
    """
    if (source := _find_partitioned_files(frame)) and source.num_partitions % num_blocks == 0:
        read, file_block_count = source.read, source.num_partitions

        def read_block(block: int, _: Iterator[Message]) -> Iterator[Message]:
            for file_block in range(block, file_block_count, num_blocks):
                yield from (Message(message_type, block, table) for table in read(file_block, iter(())))

        return create_empty_dataset(frame.sparkSession, num_blocks).map_partitions(read_block)
    messages = read_blocks(frame, lambda _, tables: partition_by_first_column(tables, message_type, num_blocks))
    return messages.shuffle(num_blocks)


def broadcast_rows(frame: DataFrame, message_type: MessageType, num_blocks: int) -> RddBlockDataset:
    """Send every row of `frame` to each of `num_blocks` blocks, as Arrow tables, without passing the driver."""

    def copy_tables(_: int, tables: Iterator[pa.Table]) -> Iterator[Message]:
        return (Message(message_type, block, table) for table in tables for block in range(num_blocks))

    return read_blocks(frame, copy_tables).shuffle(num_blocks)


def partition_pairs(
    pairs: DataFrame, compute: Compute, choose_block_count: Callable[[SizeEstimate], int]
) -> tuple[RddBlockDataset, SizeEstimate]:
    """Validate, measure and partition interactions by user, in one pass over `pairs`.

    Args:
        pairs: The columns (user, item, value).
        compute: `compute.blocks`, or else the core count, is the number of blocks of the first shuffle.
        choose_block_count: Returns the final number of blocks for the measured size. If it differs from the first,
            the output of the first shuffle is shuffled again.
    Returns: ROWS messages in their user blocks, and the size.
    Raises: InputError, if `pairs` is empty, or contains a null id or a value that is not finite.
    """
    initial_block_count = compute.blocks or count_cores(pairs.sparkSession)
    stats_accumulator = create_stats_accumulator(pairs.sparkSession)
    needs_shuffle = not _find_partitioned_files(pairs)

    def scan_partition(partition_index: int, tables: Iterator[pa.Table]) -> Iterator[Message]:
        row_count, value_range, null_id_column = 0, np.empty(0), None
        user_sketch = item_sketch = np.empty(0, np.uint64)
        for table in tables:
            row_count += len(table)
            null_id_column = next((name for name in ("user", "item") if table[name].null_count), None)
            if null_id_column:
                break
            values = np.append(table["value"].to_numpy(), value_range)
            value_range = np.array([values.min(), values.max()])
            user_hashes = hash_ids(get_column(table, "user"))
            user_sketch = _update_sketch(user_sketch, user_hashes)
            item_sketch = _update_sketch(item_sketch, hash_ids(get_column(table, "item")))
            if needs_shuffle:
                yield from _split_table(table, user_hashes, MessageType.ROWS, initial_block_count)
        stats = _PartitionStats(row_count, value_range, user_sketch, item_sketch, null_id_column)
        stats_accumulator.add({partition_index: stats})

    def repartition_rows(_: int, messages: Iterator[Message]) -> Iterator[Message]:
        return partition_by_first_column((message.payload for message in messages), MessageType.ROWS, block_count)

    rows = read_blocks(pairs, scan_partition).shuffle(initial_block_count).run_shuffle()
    with ExitStack() as cleanup:
        cleanup.callback(rows.unpersist)
        size = _estimate_size(list(stats_accumulator.value.values()))
        block_count = choose_block_count(size)
        if not needs_shuffle:
            return partition_by_id(pairs, MessageType.ROWS, block_count), size
        if block_count == initial_block_count:
            cleanup.pop_all()
            return rows, size
        if initial_block_count % block_count:  # Otherwise every message belongs to one final block as it is.
            rows = rows.map_partitions(repartition_rows)
        return rows.shuffle(block_count).run_shuffle(), size


def choose_num_blocks(estimate_task_bytes: Callable[[int], float], core_count: int, compute: Compute) -> int:
    """Return `compute.blocks`, or else the smallest multiple of `core_count` that fits the memory budget.

    Args:
        estimate_task_bytes: Returns the peak memory of one task for a number of blocks.
        core_count: The number of tasks that can run concurrently.
        compute: `compute.memory_mb` is the budget of one task.
    """
    if compute.blocks:
        return compute.blocks
    for num_blocks in range(core_count, MAX_BLOCKS, core_count):
        if estimate_task_bytes(num_blocks) <= compute.memory_mb * 2**20:
            return num_blocks
    return MAX_BLOCKS


def _find_partitioned_files(frame: DataFrame) -> TableSource | None:
    source = get_source(frame)
    return source if source and source.is_partitioned_by_id and source.messages is None else None


def _split_table(table: pa.Table, hashes: Array, message_type: MessageType, num_blocks: int) -> Iterator[Message]:
    if num_blocks == 1:
        yield Message(message_type, 0, table)
        return
    blocks = assign_blocks(hashes, num_blocks)
    order = np.argsort(blocks, kind="stable")
    block_stops = np.cumsum(np.bincount(blocks, minlength=num_blocks))
    for block, rows in enumerate(np.split(order, block_stops[:-1])):
        if len(rows):
            yield Message(message_type, block, table.take(rows))


def _estimate_size(partition_stats: list[_PartitionStats]) -> SizeEstimate:
    pair_count = sum(stats.row_count for stats in partition_stats)
    if not pair_count:
        raise InputError("There are no interactions to train on: the input has 0 rows.")
    for stats in partition_stats:
        if stats.null_id_column:
            raise InputError(f"Column {stats.null_id_column!r} of the interactions contains a null id.")
    values = np.concatenate([stats.value_range for stats in partition_stats])
    if not np.isfinite(values).all():
        raise InputError("Column 'value' of the interactions contains a null, NaN or infinite value.")
    return SizeEstimate(
        pair_count=pair_count,
        user_count=_estimate_distinct_count([stats.user_sketch for stats in partition_stats]),
        item_count=_estimate_distinct_count([stats.item_sketch for stats in partition_stats]),
        has_constant_values=bool(values.min() == values.max()),
    )


def _update_sketch(sketch: Array, hashes: Array) -> Array:
    """Return the SKETCH_SIZE smallest distinct values of `sketch` and `hashes`, sorted."""
    if len(sketch) == SKETCH_SIZE:
        hashes = hashes[hashes < sketch[-1]]
    return np.sort(pa.array(np.concatenate([sketch, hashes])).unique())[:SKETCH_SIZE]


def _estimate_distinct_count(sketches: list[Array]) -> int:
    sketch = _update_sketch(np.empty(0, np.uint64), np.concatenate(sketches))
    if len(sketch) < SKETCH_SIZE:
        return len(sketch)
    return int((SKETCH_SIZE - 1) * 2.0**64 / float(sketch[-1]))
