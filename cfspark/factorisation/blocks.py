"""The interaction matrix, partitioned once by user and once by item, in the layout that a half-step needs.

Ids are assigned to blocks by hash. A block is a `BlockIndex` and a sequence of `InBlockChunk`s, which hold its rows
in CSR format (MLlib's InBlock). The column indices of a block refer to its *src table*: the factors of the other side
that the block needs, ordered by the block that sends them. Each sender has the matching `out_links` (MLlib's
OutBlock), so factors are shuffled without their ids.

For example, with user blocks {u0, u1} and {u2}, item blocks {a, b} and {c}, and the pairs (u0, a), (u0, c), (u1, b)
and (u2, b):

    block   ids     src table    src_offsets  indptr     indices    out_links
    user 0  u0, u1  a, b | c     [0, 2, 3]    [0, 2, 3]  [0, 2, 1]  [[0, 1], [0]]
    user 1  u2      b |          [0, 1, 1]    [0, 1]     [0]        [[0], []]
    item 0  a, b    u0, u1 | u2  [0, 2, 3]    [0, 1, 3]  [0, 1, 2]  [[0, 1], [1]]
    item 1  c       u0 |         [0, 1, 1]    [0, 1]     [0]        [[0], []]

To solve the users, item block 0 sends its rows [0, 1] (a and b) to user block 0 and its row [1] (b) to user block 1.
Item block 1 sends its row [0] (c) to user block 0, which stores it at `src_offsets[1]` = 2. The `indices` [0, 2] of u0
then select a and c.

A *skewed* row has so many entries that its block would need most of the other side's factors. Its entries are stored
in the blocks of the other side instead, and each of those sends its part of the row's k x k normal equations.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from scipy import sparse

from cfspark.engine.base import BlockDataset, Message, MessageType, group_payloads
from cfspark.factorisation.attribute_rows import AttributeScale, build_attribute_entries
from cfspark.kernels import Array
from cfspark.kernels.arrays import build_csr, encode_ids, get_column, slice_rows

CHUNK_ROWS, CHUNK_ENTRIES = 4096, 1 << 19  # An InBlockChunk ends when it reaches either limit.
MIN_SKEWED_ROW_NNZ = 4096  # For a shorter row, partial normal equations cost more than they save.
BUILD_BYTES_PER_ENTRY = 48  # The peak memory of building a block.


@dataclass(frozen=True)
class BlockIndex:
    """The row ids and the routing of one block. Each list has one element per block of the other side.

    Attributes:
        ids: The id of each row, sorted. The rows of item attributes follow those of a user block, and have no id.
        entry_counts: The number of entries of each row that count towards its regularisation.
        src_offsets: The position in the src table of each sender's first factor, followed by the table's length.
        out_links: The rows of this block whose factors the other block needs.
        remote_skewed_entries: A matrix of the other block's skewed rows x the rows of this block.
        skewed_rows_by_block: The skewed rows of this block, in the row order of the other block's matrix of them.
    """

    ids: pa.Array
    entry_counts: Array
    src_offsets: Array
    out_links: list[Array]
    remote_skewed_entries: list[sparse.csr_array]
    skewed_rows_by_block: list[Array]

    @property
    def row_count(self) -> int:
        return len(self.entry_counts)


class InBlockChunk(NamedTuple):
    """Consecutive rows of one block in CSR format, starting at `first_row`. `indices` refer to the src table."""

    first_row: int
    indptr: Array
    indices: Array
    data: Array


@dataclass(frozen=True)
class MatrixStats:
    """Exact statistics of the pairs, without item attributes. Means, sums and extremes are over their values."""

    user_count: int
    item_count: int
    pair_count: int
    mean: float
    mean_square: float
    positive_count: int
    positive_sum: float
    min_value: float
    max_value: float
    effective_item_count: float  # The perplexity of the item distribution.
    block_count: int
    max_block_pair_count: int


class Side(NamedTuple):
    """The BLOCK_INDEX and IN_BLOCK messages of the users or of the items, with one block per partition."""

    block_indexes: BlockDataset
    in_blocks: BlockDataset


@dataclass(frozen=True)
class MatrixBlocks:
    """The cached blocks of both sides. `attribute_totals` are the number and the sum of the attributes' entries."""

    users: Side
    items: Side
    stats: MatrixStats
    attribute_totals: tuple[float, float] = 0, 0

    def unpersist(self) -> None:
        """Free the cached blocks."""
        for dataset in (*self.users, *self.items):
            dataset.unpersist()


class IndexedMatrix(NamedTuple):
    """A users x items matrix with its ids. `item_offsets` delimits the hash blocks of `item_ids`."""

    user_ids: pa.Array
    item_ids: pa.Array
    item_offsets: Array
    matrix: sparse.csr_array


class StackedMatrix(NamedTuple):
    """The result of `hstack_by_id`."""

    ids: pa.Array
    rows_by_input: list[Array]  # For each input, the row of `matrix` that each of its rows became.
    column_offsets: Array  # The first column of each input, followed by the total number of columns.
    matrix: sparse.csr_array


class _SkewSplit(NamedTuple):
    regular_entries: sparse.csr_array  # Skewed rows are empty, and the indices refer to `used_columns`.
    used_columns: Array
    skewed_rows: Array
    skewed_entries: sparse.csr_array


class _ItemBlockShard(NamedTuple):
    """The entries of one user block for one item block."""

    user_block: int
    item_ids: pa.Array
    entry_counts: Array
    user_counts: Array  # Like `entry_counts`, without the attributes. It is -1 for an item that has only attributes.
    regular_entries: sparse.csr_array
    skewed_items: Array
    requested_items: Array  # The items whose factors the user block needs.
    skewed_user_entries: sparse.csr_array  # The user block's skewed rows x `item_ids`.


class _UserBlockStats(NamedTuple):
    user_count: int
    pair_count: int
    value_sum: float
    square_sum: float
    positive_count: float
    positive_sum: float
    min_value: float
    max_value: float
    attribute_count: int
    attribute_sum: float


class _ItemBlockStats(NamedTuple):
    item_count: int
    pair_count: int
    count_log_count_sum: float


def build_blocks(
    rows: BlockDataset, empty_table: pa.Table, count_positive_only: bool, attribute_scale: AttributeScale | None = None
) -> MatrixBlocks:
    """Build and cache the blocks of both sides, with one shuffle.

    Args:
        rows: Arrow tables of (user, item, value), each row in the partition of its user's hash. With
            `attribute_scale`, also ATTRIBUTES tables of (attribute, item), partitioned by the attribute.
        empty_table: A table of (user, item, value) without rows.
        count_positive_only: Whether only positive values count towards a row's regularisation.
        attribute_scale: Determines the values of the attributes' entries.
    """
    num_blocks = rows.num_partitions
    user_output = rows.map_partitions(
        partial(_build_user_block, empty_table, num_blocks, count_positive_only, attribute_scale)
    ).persist()
    shards = user_output.filter_by_type(MessageType.SHARD).shuffle(num_blocks)
    item_output = shards.map_partitions(_build_item_block).persist()
    users, items = (
        Side(
            output.filter_by_type(MessageType.BLOCK_INDEX).persist(),
            output.filter_by_type(MessageType.IN_BLOCK).persist(),
        )
        for output in (user_output, item_output)
    )
    # `users` and `items` contain no results, but reading them in the same job fills their caches.
    results = user_output.concat_partitions(item_output, *users, *items).filter_by_type(MessageType.RESULT).collect()
    for dataset in (user_output, shards, item_output):
        dataset.unpersist()
    user_stats, item_stats = results[::2], results[1::2]
    count, total = np.sum([(stats.attribute_count, stats.attribute_sum) for stats in user_stats], axis=0)
    return MatrixBlocks(users, items, _combine_stats(user_stats, item_stats), (count, total))


def collect_user_matrix(blocks: MatrixBlocks) -> sparse.csr_array:
    """Return the users x items matrix of `blocks`, which must have exactly one block per side."""
    return sparse.vstack(
        [
            sparse.csr_array(
                (chunk.data, chunk.indices, chunk.indptr), (len(chunk.indptr) - 1, blocks.stats.item_count)
            )
            for chunk in blocks.users.in_blocks.collect()
        ]
    )


def build_user_matrix(tables: list[pa.Table], num_item_blocks: int) -> IndexedMatrix:
    """Build a users x items matrix whose layout does not depend on the order of the input rows.

    Args:
        tables: At least one table of (user, item, value). The list is cleared, to free the tables early.
        num_item_blocks: The number of hash blocks by which the items are grouped.
    """
    table = pa.concat_tables(tables)
    tables.clear()
    user_ids, user_indices, _ = encode_ids(table[0])
    item_ids, item_indices, item_offsets = encode_ids(table[1], num_item_blocks)
    values = get_column(table, 2).to_numpy()
    del table
    item_matrix = build_csr(item_indices, user_indices, values, (len(item_ids), len(user_ids)))
    del item_indices, user_indices, values
    return IndexedMatrix(user_ids, item_ids, item_offsets, item_matrix.T.tocsr())


def hstack_by_id(inputs: list[tuple[pa.Array, sparse.csr_array]]) -> StackedMatrix:
    """Stack matrices horizontally, aligning their rows by id. Each input is a pair of row ids and a matrix."""
    ids, row_indices, _ = encode_ids(pa.chunked_array([ids for ids, _ in inputs]))
    matrices = [matrix for _, matrix in inputs]
    rows_by_input = np.split(row_indices, np.cumsum([matrix.shape[0] for matrix in matrices[:-1]], dtype=int))
    column_offsets = np.cumsum([0, *(matrix.shape[1] for matrix in matrices)])
    rows = np.repeat(row_indices, np.concatenate([np.diff(matrix.indptr) for matrix in matrices]))
    columns = np.concatenate(
        [matrix.indices + int(offset) for matrix, offset in zip(matrices, column_offsets[:-1], strict=True)]
    )
    values = np.concatenate([matrix.data for matrix in matrices])
    stacked = build_csr(rows, columns, values, (len(ids), column_offsets[-1]))
    return StackedMatrix(ids, rows_by_input, column_offsets, stacked)


def _append_rows(top: IndexedMatrix, bottom: IndexedMatrix) -> IndexedMatrix:
    """Return `top` with the rows of `bottom` below its own, and with the items of both."""
    all_ids = pa.chunked_array([top.item_ids, bottom.item_ids])
    item_ids, indices, item_offsets = encode_ids(all_ids, len(top.item_offsets) - 1)
    matrices = [
        sparse.csr_array((matrix.data, columns[matrix.indices], matrix.indptr), (matrix.shape[0], len(item_ids)))
        for matrix, columns in zip((top.matrix, bottom.matrix), np.split(indices, [len(top.item_ids)]), strict=True)
    ]
    return IndexedMatrix(top.user_ids, item_ids, item_offsets, sparse.vstack(matrices, "csr"))


def _build_user_block(
    empty_table: pa.Table,
    num_blocks: int,
    count_positive_only: bool,
    attribute_scale: AttributeScale | None,
    block: int,
    messages: Iterator[Message],
) -> Iterator[Message]:
    payloads = group_payloads(messages)
    payloads[MessageType.ROWS].append(empty_table)
    indexed = build_user_matrix(payloads[MessageType.ROWS], num_blocks)
    if attribute_scale and payloads[MessageType.ATTRIBUTES]:
        entries = build_attribute_entries(pa.concat_tables(payloads.pop(MessageType.ATTRIBUTES)), attribute_scale)
        indexed = _append_rows(indexed, build_user_matrix([entries], num_blocks))
    user_ids, item_ids, item_offsets, user_matrix = indexed
    item_matrix = user_matrix.T.tocsr()
    pair_count = user_matrix.indptr[len(user_ids)]
    values, attribute_values = np.split(user_matrix.data, [pair_count])
    entry_counts = _count_entries(item_matrix, count_positive_only)
    attribute_counts = np.bincount(user_matrix.indices[pair_count:], minlength=len(item_ids))
    user_counts = np.where(np.diff(item_matrix.indptr) > attribute_counts, entry_counts - attribute_counts, -1)
    max_row_nnz = user_matrix.nnz / 4 if num_blocks > 1 else np.inf
    user_split = _split_skewed_rows(user_matrix, max_row_nnz)
    src_offsets = np.searchsorted(user_split.used_columns, item_offsets)
    out_links, remote_skewed_entries = [], []
    for item_block, (start, stop) in enumerate(pairwise(item_offsets)):
        item_rows = slice_rows(item_matrix, start, stop)
        item_split = _split_skewed_rows(item_rows, max_row_nnz / num_blocks)
        out_links.append(item_split.used_columns)
        remote_skewed_entries.append(item_split.skewed_entries)
        shard = _ItemBlockShard(
            user_block=block,
            item_ids=item_ids.take(np.arange(start, stop)),
            entry_counts=entry_counts[start:stop],
            user_counts=user_counts[start:stop],
            regular_entries=item_split.regular_entries,
            skewed_items=item_split.skewed_rows,
            requested_items=user_split.used_columns[src_offsets[item_block] : src_offsets[item_block + 1]] - start,
            skewed_user_entries=user_split.skewed_entries[:, start:stop],
        )
        yield Message(MessageType.SHARD, item_block, shard)
    index = BlockIndex(
        ids=user_ids,
        entry_counts=_count_entries(user_matrix, count_positive_only),
        src_offsets=src_offsets,
        out_links=out_links,
        remote_skewed_entries=remote_skewed_entries,
        skewed_rows_by_block=[user_split.skewed_rows] * num_blocks,
    )
    yield from _emit_block(block, index, user_split.regular_entries)
    stats = _UserBlockStats(
        user_count=len(user_ids),
        pair_count=len(values),
        value_sum=values.sum(dtype=np.float64),
        square_sum=(values * values).sum(dtype=np.float64),
        positive_count=(values > 0).sum(dtype=np.float64),
        positive_sum=np.maximum(values, 0).sum(dtype=np.float64),
        min_value=values.min(initial=np.inf),
        max_value=values.max(initial=-np.inf),
        attribute_count=len(attribute_values),
        attribute_sum=attribute_values.sum(dtype=np.float64),
    )
    yield Message(MessageType.RESULT, block, stats)


def _build_item_block(block: int, messages: Iterator[Message]) -> Iterator[Message]:
    shards: list[_ItemBlockShard] = sorted(
        (message.payload for message in messages), key=lambda shard: shard.user_block
    )
    ids, rows_by_shard, src_offsets, matrix = hstack_by_id(
        [(shard.item_ids, shard.regular_entries) for shard in shards]
    )
    entry_counts, user_counts = np.zeros((2, len(ids)), np.int64)
    has_users = np.zeros(len(ids), bool)
    out_links, remote_skewed_entries, skewed_rows_by_block = [], [], []
    for shard, rows in zip(shards, rows_by_shard, strict=True):
        entry_counts[rows] += shard.entry_counts
        user_counts[rows] += np.maximum(shard.user_counts, 0)
        has_users[rows] |= shard.user_counts >= 0
        out_links.append(rows[shard.requested_items])
        skewed_rows_by_block.append(rows[shard.skewed_items])
        entries = shard.skewed_user_entries
        shape = (entries.shape[0], len(ids))
        remote_skewed_entries.append(sparse.csr_array((entries.data, rows[entries.indices], entries.indptr), shape))
    index = BlockIndex(ids, entry_counts, src_offsets, out_links, remote_skewed_entries, skewed_rows_by_block)
    yield from _emit_block(block, index, matrix)
    stats = _ItemBlockStats(int(has_users.sum()), matrix.nnz, float(user_counts @ np.log(np.maximum(user_counts, 1))))
    yield Message(MessageType.RESULT, block, stats)


def _combine_stats(user_stats: list[_UserBlockStats], item_stats: list[_ItemBlockStats]) -> MatrixStats:
    def get_values(stats: list[_UserBlockStats] | list[_ItemBlockStats], field: str) -> Array:
        return np.array([getattr(block_stats, field) for block_stats in stats], np.float64)

    pair_count = get_values(user_stats, "pair_count").sum()
    return MatrixStats(
        user_count=sum(stats.user_count for stats in user_stats),
        item_count=sum(stats.item_count for stats in item_stats),
        pair_count=int(pair_count),
        mean=float(get_values(user_stats, "value_sum").sum() / pair_count),
        mean_square=float(get_values(user_stats, "square_sum").sum() / pair_count),
        positive_count=int(get_values(user_stats, "positive_count").sum()),
        positive_sum=float(get_values(user_stats, "positive_sum").sum()),
        min_value=float(get_values(user_stats, "min_value").min()),
        max_value=float(get_values(user_stats, "max_value").max()),
        effective_item_count=float(
            pair_count / np.exp(get_values(item_stats, "count_log_count_sum").sum() / pair_count)
        ),
        block_count=len(user_stats),
        max_block_pair_count=int(max(get_values(stats, "pair_count").max() for stats in (user_stats, item_stats))),
    )


def _split_skewed_rows(matrix: sparse.csr_array, max_row_nnz: float) -> _SkewSplit:
    row_lengths = np.diff(matrix.indptr)
    is_skewed = row_lengths > max(max_row_nnz, MIN_SKEWED_ROW_NNZ)
    skewed_rows = np.flatnonzero(is_skewed)
    indptr, indices, data = matrix.indptr, matrix.indices, matrix.data
    if len(skewed_rows):
        is_regular_entry = np.repeat(~is_skewed, row_lengths)
        indices, data = indices[is_regular_entry], data[is_regular_entry]
        indptr = np.concatenate([[0], np.cumsum(np.where(is_skewed, 0, row_lengths))]).astype(indptr.dtype)
    is_used = np.zeros(matrix.shape[1], bool)
    is_used[indices] = True
    used_columns = np.flatnonzero(is_used).astype(np.int32)
    if len(used_columns) < len(is_used):
        indices = (np.cumsum(is_used, dtype=np.int32) - 1)[indices]
    regular_entries = sparse.csr_array((data, indices, indptr), (len(row_lengths), len(used_columns)))
    return _SkewSplit(regular_entries, used_columns, skewed_rows, matrix[skewed_rows])


def _count_entries(matrix: sparse.csr_array, positive_only: bool) -> Array:
    entry_counts = np.diff(matrix.indptr)
    if not positive_only:
        return entry_counts
    nonpositive_rows = np.searchsorted(matrix.indptr, np.flatnonzero(matrix.data <= 0), side="right") - 1
    return entry_counts - np.bincount(nonpositive_rows, minlength=len(entry_counts))


def _emit_block(block: int, index: BlockIndex, matrix: sparse.csr_array) -> Iterator[Message]:
    yield Message(MessageType.BLOCK_INDEX, block, index)
    start, indptr = 0, matrix.indptr.astype(np.int64)
    while start < index.row_count:
        stop = min(start + CHUNK_ROWS, int(np.searchsorted(indptr, indptr[start] + CHUNK_ENTRIES)), index.row_count)
        entries = slice(indptr[start], indptr[stop])
        indices = matrix.indices[entries].astype(np.uint32)
        chunk = InBlockChunk(start, indptr[start : stop + 1] - indptr[start], indices, matrix.data[entries])
        yield Message(MessageType.IN_BLOCK, block, chunk)
        start = stop
