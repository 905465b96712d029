"""Grouping of events by user and item, in linear time."""

import numpy as np

from cfspark.kernels import Array
from cfspark.kernels.compiler import define_kernel


def group_pairs(users: Array, items: Array) -> tuple[Array, Array, Array]:
    """Number the distinct pairs of the non-negative indices `users` and `items`, in the order of user and item.

    Returns: The number of each entry's pair, and the user and the item of each pair.
    """
    users, items = (np.require(indices, np.int32, ["C", "W"]).view(np.uint32) for indices in (users, items))
    pair_indices, pair_users, pair_items = (np.empty(len(users), np.int32) for _ in range(3))
    counts = (int(indices.max(initial=0)) + 1 for indices in (users, items))
    pair_count = _group_pairs(users, items, *counts, pair_indices, pair_users, pair_items)
    return pair_indices.astype(np.intp), pair_users[:pair_count], pair_items[:pair_count]


@define_kernel("i8(u4[::1], u4[::1], i8, i8, i4[::1], i4[::1], i4[::1])")
def _group_pairs(
    users: Array,
    items: Array,
    user_count: int,
    item_count: int,
    pair_indices: Array,
    pair_users: Array,
    pair_items: Array,
) -> int:
    # Two counting sorts, by item and then by user. Each element is (the other index << 32 | the entry).
    user_offsets, item_offsets = np.zeros(user_count + 1, np.int64), np.zeros(item_count + 1, np.int64)
    for entry in range(len(users)):
        user_offsets[users[entry] + 1] += 1
        item_offsets[items[entry] + 1] += 1
    for user in range(user_count):
        user_offsets[user + 1] += user_offsets[user]
    for item in range(item_count):
        item_offsets[item + 1] += item_offsets[item]
    by_item, by_user = np.empty(len(users), np.int64), np.empty(len(users), np.int64)
    for entry in range(len(users)):
        by_item[item_offsets[items[entry]]] = np.int64(users[entry]) << 32 | entry
        item_offsets[items[entry]] += 1
    start = 0
    for item in range(item_count):
        for index in range(start, item_offsets[item]):
            user = by_item[index] >> 32
            by_user[user_offsets[user]] = item << 32 | by_item[index] & 0xFFFFFFFF
            user_offsets[user] += 1
        start = item_offsets[item]
    start = pair_count = 0
    for user in range(user_count):
        previous_item = -1
        for index in range(start, user_offsets[user]):
            item = by_user[index] >> 32
            pair_count += item != previous_item
            pair_users[pair_count - 1], pair_items[pair_count - 1], previous_item = user, item, item
            pair_indices[by_user[index] & 0xFFFFFFFF] = pair_count - 1
        start = user_offsets[user]
    return pair_count
