"""Item-item centred cosine similarity.

Item pairs are never shuffled. Items are hashed into groups, and each task selects the top k of one tile: the items of
one group against those of another. With fewer tiles than cores, the rows of a tile are divided into stripes.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from math import ceil
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T
from scipy import sparse

from cfspark.config import Compute, Neighbours
from cfspark.data.columns import build_struct_type, get_column_type, select_pairs
from cfspark.engine.base import Message, MessageType
from cfspark.engine.frames import get_arrow_schema, to_dataframe
from cfspark.engine.partitioning import (
    SizeEstimate,
    broadcast_rows,
    choose_num_blocks,
    partition_by_first_column,
    partition_pairs,
)
from cfspark.engine.rdd import count_cores
from cfspark.errors import InputError
from cfspark.factorisation.blocks import BUILD_BYTES_PER_ENTRY, build_user_matrix, hstack_by_id
from cfspark.kernels import Array
from cfspark.kernels.arrays import (
    encode_ids,
    explode_lists,
    get_column,
    lookup_indices,
    slice_rows,
    to_struct_list_array,
)
from cfspark.kernels.heap import TopK
from cfspark.kernels.similarity import NormalisedItems, find_most_similar, normalise_items

TILE_BYTES_PER_ENTRY = 48  # The peak memory of a tile, per entry of one of its two item groups.
MERGE_BYTES_PER_ROW = 96
MAX_SINGLE_TASK_PAIRS = 500_000


@dataclass(frozen=True)
class _TileLayout:
    group_count: int
    stripe_count: int

    @property
    def task_count(self) -> int:
        return self.group_count**2 * self.stripe_count

    def get_groups(self, task_index: int) -> tuple[int, int]:
        """Return the group of a task's query items and the group of its candidate items."""
        return divmod(task_index // self.stripe_count, self.group_count)


class _GroupShard(NamedTuple):
    """The items x users entries of one user block for one item group."""

    user_block: int
    group: int
    item_ids: pa.Array
    matrix: sparse.csr_array


def item_neighbours(
    interactions: DataFrame,
    settings: Neighbours | None = None,
    *,
    ratings: bool = False,
    targets: DataFrame | None = None,
    compute: Compute | None = None,
) -> DataFrame:
    """Find the most similar items of each item.

    Args:
        interactions: The columns `user`, `item` and optionally `value`.
        settings: The similarity measure and the number of neighbours.
        ratings: Whether the values are explicit ratings, which selects the default centring and norms.
        targets: Its `item` column lists the items that may be neighbours. By default all may.
        compute: The number of blocks and the memory budget of a task.
    Returns: (item, neighbour, rank, similarity, support), for positive similarities only.
    Raises: InputError, if `interactions` is empty or invalid, or centring would make every value zero.
    """
    settings = resolve_neighbour_defaults(settings or Neighbours(), ratings)
    compute = compute or Compute()
    pairs = select_pairs(interactions)
    core_count = count_cores(pairs.sparkSession)
    rows, size = partition_pairs(pairs, compute, partial(_choose_block_count, settings, compute, core_count))
    group_count = ceil(TILE_BYTES_PER_ENTRY * size.pair_count / (compute.memory_mb * 2**20))
    layout = _TileLayout(group_count, stripe_count=ceil(min(core_count, rows.num_partitions) / group_count**2))
    empty_table, id_type = get_arrow_schema(pairs).empty_table(), get_column_type(pairs, "item")
    tiles = rows.map_partitions(partial(_send_shards, settings, empty_table, layout)).shuffle(layout.task_count)
    if targets is not None:
        target_ids = targets.select(F.col("item").try_cast(id_type))
        tiles = tiles.concat_partitions(broadcast_rows(target_ids, MessageType.IDS, layout.task_count))
    integer = T.IntegerType()
    schema = build_struct_type(item=id_type, neighbour=id_type, rank=integer, similarity=T.FloatType(), support=integer)
    compute_tile = partial(_compute_tile, settings, layout, targets is not None)
    if group_count == 1:
        return to_dataframe(tiles, compute_tile, schema)
    merge_bytes = MERGE_BYTES_PER_ROW * size.item_count * min(group_count * settings.k, size.item_count)
    block_count = choose_num_blocks(lambda num_blocks: merge_bytes / num_blocks, core_count, compute)
    candidates = tiles.map_partitions(
        lambda _, messages: partition_by_first_column(compute_tile(messages), MessageType.ROWS, block_count)
    )
    return to_dataframe(candidates.shuffle(block_count), partial(_merge_tiles, settings.k), schema)


def resolve_neighbour_defaults(settings: Neighbours, ratings: bool) -> Neighbours:
    """Return `settings` with `centre` and `norms` set, if they are unset, to the defaults for ratings or events."""
    centre, norms = ("user", "shared") if ratings else ("all", "full")
    return settings.copy_with(centre=settings.centre or centre, norms=settings.norms or norms)


def centre_and_transpose(user_matrix: sparse.csr_array, settings: Neighbours) -> sparse.csr_array:
    """Return the items x users matrix, after subtracting each user's mean if `settings.centre` is `user`."""
    if settings.centre == "user":
        entry_counts = np.diff(user_matrix.indptr)
        means = user_matrix.sum(axis=1, dtype=np.float64) / np.maximum(entry_counts, 1)
        values = (user_matrix.data - np.repeat(means, entry_counts)).astype(np.float32)
        user_matrix = sparse.csr_array((values, user_matrix.indices, user_matrix.indptr), user_matrix.shape)
    return user_matrix.T.tocsr()


def find_nearest_items(
    left: NormalisedItems, right: NormalisedItems, rows: Array, allowed_mask: Array, settings: Neighbours
) -> Iterator[tuple[Array, TopK, Array]]:
    """Call `kernels.similarity.find_most_similar` with the options in the resolved `settings`."""
    return find_most_similar(
        left,
        right,
        rows,
        allowed_mask,
        k=settings.k,
        shrinkage=settings.shrinkage,
        min_support=settings.min_support,
        shared_norms=settings.norms == "shared",
    )


def _choose_block_count(settings: Neighbours, compute: Compute, core_count: int, size: SizeEstimate) -> int:
    if size.has_constant_values and settings.centre in ("user", "item"):
        raise InputError(
            f'All values are equal, so neighbours.centre = "{settings.centre}" would make them all zero. '
            'Set neighbours.centre to "all" or "none".'
        )
    if size.pair_count <= MAX_SINGLE_TASK_PAIRS and not compute.blocks:
        return 1
    return choose_num_blocks(
        lambda num_blocks: BUILD_BYTES_PER_ENTRY * size.pair_count / num_blocks, core_count, compute
    )


def _send_shards(
    settings: Neighbours, empty_table: pa.Table, layout: _TileLayout, user_block: int, messages: Iterator[Message]
) -> Iterator[Message]:
    """Send a user block's entries for each item group to every task whose tile involves that group."""
    tables = [empty_table, *(message.payload for message in messages)]
    _, item_ids, group_offsets, matrix = build_user_matrix(tables, layout.group_count)
    matrix.sum_duplicates()
    matrix = centre_and_transpose(matrix, settings)
    for group in range(layout.group_count):
        start, stop = group_offsets[group : group + 2]
        shard = _GroupShard(user_block, group, item_ids.take(np.arange(start, stop)), slice_rows(matrix, start, stop))
        for task_index in range(layout.task_count):
            if group in layout.get_groups(task_index):
                yield Message(MessageType.SHARD, task_index, shard)


def _compute_tile(
    settings: Neighbours, layout: _TileLayout, has_targets: bool, messages: Iterator[Message]
) -> Iterator[pa.Table]:
    shards: list[_GroupShard] = []
    target_tables: list[pa.Table] = []
    task_index = 0
    for message in messages:
        task_index = message.partition
        if message.type == MessageType.SHARD:
            shards.append(message.payload)
        else:
            target_tables.append(message.payload)
    shards.sort(key=lambda shard: shard.user_block)
    left_group, right_group = layout.get_groups(task_index)
    items_by_group = {}
    for group in {left_group, right_group}:
        stacked = hstack_by_id([(shard.item_ids, shard.matrix) for shard in shards if shard.group == group])
        shards = [shard for shard in shards if shard.group != group]  # Frees the copied shards.
        items = normalise_items(stacked.matrix, settings.centre or "none", stacked.matrix.shape[1])
        items_by_group[group] = stacked.ids, items
    (left_ids, left), (right_ids, right) = items_by_group[left_group], items_by_group[right_group]
    allowed_mask = np.full(len(right_ids), not has_targets)
    if target_tables:
        allowed_mask = lookup_indices(right_ids, get_column(pa.concat_tables(target_tables), 0)) >= 0
    stripe = np.arange(task_index % layout.stripe_count, len(left_ids), layout.stripe_count)
    for rows, top_k, supports in find_nearest_items(left, right, stripe, allowed_mask, settings):
        neighbours = right_ids.take(top_k.items)
        entries = to_struct_list_array(top_k.indptr, neighbour=neighbours, similarity=top_k.scores, support=supports)
        yield explode_lists(pa.table({"item": left_ids.take(rows), "neighbours": entries}))


def _merge_tiles(k: int, messages: Iterator[Message]) -> Iterator[pa.Table]:
    """Yield the `k` best of each item's neighbours from all tiles."""
    if batches := [batch for message in messages for batch in message.payload.to_batches()]:
        sort_keys = [("item", "ascending"), ("similarity", "descending"), ("neighbour", "ascending")]
        table = pa.table(pa.concat_batches(batches).sort_by(sort_keys))
        _, items, _ = encode_ids(table["item"])
        ranks = np.arange(1, len(items) + 1) - np.searchsorted(items, items)
        yield table.set_column(table.column_names.index("rank"), "rank", [ranks]).filter(ranks <= k)
