"""Weighted draws without replacement into the last slots of lists."""

import numpy as np
from scipy import sparse

from cfspark.kernels import Array
from cfspark.kernels.arrays import to_kernel_arrays
from cfspark.kernels.compiler import define_kernel
from cfspark.kernels.groups import add_to_groups, has_full_group
from cfspark.kernels.topn import RankedLists


def draw_into_lists(
    lists: RankedLists,
    pool: Array,
    weights: Array,
    uniforms: Array,
    excluded: sparse.csr_array,
    groups: sparse.csr_array,
    cap: int,
) -> tuple[RankedLists, Array]:
    """Append drawn items to each list. In a full list, each draw displaces the last item that was not drawn.

    An item can be drawn unless it is excluded, was in the list, or would exceed `cap`. If none can, the list keeps
    its item.

    Args:
        lists: The lists, which are not modified.
        pool: The int32 indices of the items to draw from.
        weights: Positive float32 weights, as rows by `pool`. They are overwritten.
        uniforms: float32 values in [0, 1), as rows by draws.
        excluded: Has an entry for each (row, item) that must not be drawn.
        groups: Has an entry for each (item, group).
        cap: The maximum number of items of one group in a list; 0 means no limit.

    Returns:
        The new lists, in which a drawn item has score 0, and for each slot the probability of its draw, given the
        earlier draws. That is 0 for a slot that was not drawn.
    """
    lists = RankedLists(*(array.copy() for array in lists))
    probabilities = np.zeros_like(lists.scores)
    pool_indices = np.full(groups.shape[0], -1, np.int32)
    pool_indices[pool] = np.arange(len(pool))
    rules = *to_kernel_arrays(excluded)[:2], *to_kernel_arrays(groups)[:2], groups.shape[1], cap
    _draw_into_lists(pool, pool_indices, weights, uniforms, *rules, *lists, probabilities)
    return lists, probabilities


@define_kernel(
    "void(i4[::1], i4[::1], f4[:, ::1], f4[:, ::1], i8[::1], u4[::1], i8[::1], u4[::1], i8, i8,"
    " i4[:, ::1], f4[:, ::1], i8[::1], i8[::1], f4[:, ::1])"
)
def _draw_into_lists(
    pool: Array,
    pool_indices: Array,
    weights: Array,
    uniforms: Array,
    excluded_indptr: Array,
    excluded_items: Array,
    group_indptr: Array,
    groups: Array,
    group_count: int,
    cap: int,
    items: Array,
    scores: Array,
    ranked_counts: Array,
    lengths: Array,
    probabilities: Array,
) -> None:
    group_counts = np.zeros(group_count, np.int32)
    cumulative_weights = np.empty(len(pool), np.float64)
    slot_count = items.shape[1]
    for row in range(len(items)):
        for entry in range(excluded_indptr[row], excluded_indptr[row + 1]):
            if pool_indices[excluded_items[entry]] >= 0:
                weights[row, pool_indices[excluded_items[entry]]] = 0
        for slot in range(lengths[row]):
            add_to_groups(group_indptr, groups, group_counts, items[row, slot], 1)
            if pool_indices[items[row, slot]] >= 0:
                weights[row, pool_indices[items[row, slot]]] = 0
        for draw in range(min(uniforms.shape[1], slot_count)):
            is_full = lengths[row] == slot_count
            slot = slot_count - 1 - draw if is_full else lengths[row]
            if is_full:
                add_to_groups(group_indptr, groups, group_counts, items[row, slot], -1)
            total = 0.0
            for index in range(len(pool)):
                if not (cap and has_full_group(group_indptr, groups, group_counts, pool[index], cap)):
                    total += weights[row, index]
                cumulative_weights[index] = total
            if total > 0:
                index = 0
                while cumulative_weights[index] <= uniforms[row, draw] * total:
                    index += 1
                items[row, slot], scores[row, slot] = pool[index], 0
                probabilities[row, slot] = weights[row, index] / total
                weights[row, index] = 0
                ranked_counts[row] = min(ranked_counts[row], slot)
                lengths[row] += not is_full
            if total > 0 or is_full:
                add_to_groups(group_indptr, groups, group_counts, items[row, slot], 1)
            if total == 0:
                break
        for slot in range(lengths[row]):
            add_to_groups(group_indptr, groups, group_counts, items[row, slot], -1)
