"""Exact top-k selection. Excluded items are removed before selection, so they never occupy a slot."""

from functools import cache
from typing import NamedTuple

import numpy as np
from scipy import sparse

from cfspark.kernels import Array
from cfspark.kernels.arrays import to_kernel_arrays
from cfspark.kernels.compiler import define_kernel
from cfspark.kernels.groups import add_to_groups, has_full_group
from cfspark.kernels.heap import MIN_SCORE, TopK, get_score_threshold, push_heap
from cfspark.kernels.prefilter import Int8Prefilter, quantise_int8, supports_int8_prefilter
from cfspark.kernels.vector import (
    SEGMENT_SIZE,
    allocate_aligned,
    compute_threshold_mask,
    count_trailing_zeros,
    load_vector,
)

TILE_USERS, TILE_ITEMS = 256, 512  # A tile of scores fits in the L2 cache.
SEGMENTS_PER_ROW = TILE_ITEMS // SEGMENT_SIZE
BATCH_USERS = 16 * TILE_USERS  # A large batch keeps the tiles full while users are pruned.
NORM_BOUND_MARGIN = 1.0001  # Covers float32 rounding.


class RankedLists(NamedTuple):
    """Final lists as padded matrices with one row per query.

    The first `lengths[r]` slots of row r are valid. The first `ranked_counts[r]` of them hold candidates, and the
    rest hold fallback items.
    """

    items: Array
    scores: Array
    ranked_counts: Array
    lengths: Array

    @property
    def valid_mask(self) -> Array:
        """True for each slot that is not padding."""
        return np.arange(self.items.shape[1]) < self.lengths[:, None]


def update_top_k_dense(
    heaps: Array, user_factors: Array, item_factors: Array, item_indices: Array, excluded: sparse.csr_array
) -> None:
    """Push each item onto each user's heap, with the dot product of their factors as its score.

    Items are visited by descending norm, and a user is pruned once |x| |y| is below the threshold of their heap.
    A user whose vector is zero receives no items.

    Args:
        heaps: One heap per user, updated in place. Successive calls may pass disjoint sets of items.
        user_factors: A float32 matrix with one row per user.
        item_factors: A float32 matrix with one row per item.
        item_indices: The index of each item in the heaps and in the columns of `excluded`.
        excluded: Has an entry for each (user, item) to skip.
    """
    item_norms = np.sqrt(np.einsum("ij,ij->i", item_factors, item_factors))
    order = np.argsort(-item_norms, kind="stable")
    item_factors, item_indices, item_norms = (
        item_factors[order],
        item_indices[order].astype(np.int32),
        item_norms[order],
    )
    excluded = excluded[:, item_indices]
    excluded.sort_indices()
    excluded_indptr, excluded_columns = excluded.indptr.astype(np.int64), excluded.indices.astype(np.int32)
    tile = allocate_aligned(TILE_USERS, TILE_ITEMS)
    segments = tile.reshape(-1, SEGMENT_SIZE)
    score_masks = np.empty((TILE_USERS, SEGMENTS_PER_ROW), np.int64)
    get_prefilter = cache(lambda first_item: Int8Prefilter(item_factors[first_item : first_item + TILE_ITEMS]))
    for first_user in range(0, len(user_factors), BATCH_USERS):
        batch = slice(first_user, first_user + BATCH_USERS)
        vectors = user_factors[batch]
        exclusions = excluded_columns, excluded_indptr[:-1][batch].copy(), excluded_indptr[1:][batch]
        norm_bounds = np.sqrt(np.einsum("ij,ij->i", vectors, vectors)) * NORM_BOUND_MARGIN
        thresholds = np.full(len(vectors), MIN_SCORE)
        active_rows = np.flatnonzero(norm_bounds)
        int8_vectors = quantise_int8(vectors) if supports_int8_prefilter(user_factors.shape[1]) else None
        for first_item in range(0, len(item_factors), TILE_ITEMS):
            active_rows = active_rows[norm_bounds[active_rows] * item_norms[first_item] >= thresholds[active_rows]]
            if not len(active_rows):
                break
            tile_factors = item_factors[first_item : first_item + TILE_ITEMS]
            tile[:, len(tile_factors) :] = -np.inf
            for start in range(0, len(active_rows), TILE_USERS):
                rows = active_rows[start : start + TILE_USERS]
                is_scored = False
                if int8_vectors is not None and first_item > 0:  # The first tile has no thresholds to filter by.
                    is_scored = get_prefilter(first_item).score_tile(tile, score_masks, int8_vectors, rows, thresholds)
                if not is_scored:
                    np.matmul(vectors.take(rows, axis=0), tile_factors.T, out=tile[: len(rows), : len(tile_factors)])
                    score_masks[:] = -1
                _push_tile(segments, score_masks, rows, first_item, item_indices, *exclusions, heaps[batch], thresholds)


def update_top_k_sparse(
    heaps: Array, left: sparse.csr_array, right: sparse.csr_array, excluded: sparse.csr_array
) -> None:
    """Push the positive entries of each row of `left @ right` onto its heap, without materialising the product.

    Args:
        heaps: One heap per row of `left`, updated in place.
        left: The left operand, such as users x history items.
        right: The right operand, such as history items x candidate items.
        excluded: Has an entry for each cell of the product to skip.
    """
    exclusions = to_kernel_arrays(excluded)[:2]
    _push_sparse_product(*to_kernel_arrays(left), *to_kernel_arrays(right), *exclusions, right.shape[1], heaps)


def apply_cap_and_fallback(
    candidates: TopK, excluded: sparse.csr_array, fallback: TopK, groups: sparse.csr_array, cap: int, n: int
) -> RankedLists:
    """Take each row's first `n` candidates, and pad a shorter list with fallback items.

    Args:
        candidates: The ranked candidates of each row, without excluded items.
        excluded: Has an entry for each (row, item) that the fallback must skip.
        fallback: One row of ranked items, shared by all rows.
        groups: Has an entry for each (item, group). An item may have any number of groups.
        cap: The maximum number of items of one group in a list; 0 means no limit.
        n: The list length.
    """
    row_count = excluded.shape[0]
    if not cap and (np.diff(candidates.indptr) == n).all():  # The common case needs no compiled kernel.
        items, scores = candidates.items.reshape(row_count, n), candidates.scores.reshape(row_count, n)
        return RankedLists(items, scores, ranked_counts=np.full(row_count, n), lengths=np.full(row_count, n))
    lists = RankedLists(
        items=np.zeros((row_count, n), np.int32),
        scores=np.zeros((row_count, n), np.float32),
        ranked_counts=np.zeros(row_count, np.int64),
        lengths=np.zeros(row_count, np.int64),
    )
    exclusions, memberships = to_kernel_arrays(excluded)[:2], to_kernel_arrays(groups)[:2]
    _fill_lists(*candidates, *exclusions, fallback.items, fallback.scores, *memberships, groups.shape[1], cap, *lists)
    return lists


@define_kernel("void(f4[:, ::1], i8[:, ::1], i8[::1], i8, i4[::1], i4[::1], i8[::1], i8[::1], u8[:, ::1], f4[::1])")
def _push_tile(
    segments: Array,
    score_masks: Array,
    rows: Array,
    first_item: int,
    item_indices: Array,
    excluded_columns: Array,
    excluded_cursors: Array,
    excluded_stops: Array,
    heaps: Array,
    thresholds: Array,
) -> None:
    for tile_row in range(len(rows)):
        row, first_segment = rows[tile_row], tile_row * SEGMENTS_PER_ROW
        while (
            excluded_cursors[row] < excluded_stops[row]
            and excluded_columns[excluded_cursors[row]] < first_item + TILE_ITEMS
        ):
            column = excluded_columns[excluded_cursors[row]] - first_item
            segments[first_segment + column // SEGMENT_SIZE, column % SEGMENT_SIZE] = -np.inf
            excluded_cursors[row] += 1
        for segment in range(SEGMENTS_PER_ROW):
            if not score_masks[tile_row, segment]:
                continue
            scores = load_vector(segments, first_segment + segment, SEGMENT_SIZE)
            mask = score_masks[tile_row, segment] & compute_threshold_mask(scores, thresholds[row])
            while mask:
                lane = count_trailing_zeros(mask)
                mask &= mask - 1
                item = item_indices[first_item + segment * SEGMENT_SIZE + lane]
                push_heap(heaps, row, segments[first_segment + segment, lane], item)
            thresholds[row] = get_score_threshold(heaps, row)


@define_kernel("void(i8[::1], u4[::1], f4[::1], i8[::1], u4[::1], f4[::1], i8[::1], u4[::1], i8, u8[:, ::1])")
def _push_sparse_product(
    left_indptr: Array,
    left_indices: Array,
    left_data: Array,
    right_indptr: Array,
    right_indices: Array,
    right_data: Array,
    excluded_indptr: Array,
    excluded_indices: Array,
    item_count: int,
    heaps: Array,
) -> None:
    sums = np.empty(item_count, np.float64)
    last_row_by_item = np.full(item_count, -1, np.int32)
    candidates = np.empty(item_count, np.uint32)
    for row in range(len(heaps)):
        candidate_count = 0
        for left_entry in range(left_indptr[row], left_indptr[row + 1]):
            right_row = left_indices[left_entry]
            for right_entry in range(right_indptr[right_row], right_indptr[right_row + 1]):
                item = right_indices[right_entry]
                if last_row_by_item[item] != row:
                    last_row_by_item[item] = row
                    sums[item] = 0.0
                    candidates[candidate_count] = item
                    candidate_count += 1
                sums[item] += np.float64(left_data[left_entry]) * right_data[right_entry]
        for entry in range(excluded_indptr[row], excluded_indptr[row + 1]):
            sums[excluded_indices[entry]] = 0.0
        for index in range(candidate_count):
            if sums[candidates[index]] > 0:
                push_heap(heaps, row, np.float32(sums[candidates[index]]), np.int64(candidates[index]))


@define_kernel(
    "void(i8[::1], i4[::1], f4[::1], i8[::1], u4[::1], i4[::1], f4[::1], i8[::1], u4[::1], i8, i8,"
    " i4[:, ::1], f4[:, ::1], i8[::1], i8[::1])"
)
def _fill_lists(
    candidate_indptr: Array,
    candidate_items: Array,
    candidate_scores: Array,
    excluded_indptr: Array,
    excluded_indices: Array,
    fallback_items: Array,
    fallback_scores: Array,
    group_indptr: Array,
    groups: Array,
    group_count: int,
    cap: int,
    items: Array,
    scores: Array,
    ranked_counts: Array,
    lengths: Array,
) -> None:
    excluded_for_row = np.full(len(group_indptr) - 1, -1, np.int32)
    group_counts = np.zeros(group_count, np.int32)
    for row in range(len(items)):
        length, candidate_count = 0, candidate_indptr[row + 1] - candidate_indptr[row]
        for index in range(candidate_count + len(fallback_items)):
            if length == items.shape[1]:
                break
            if index == candidate_count:
                for entry in range(excluded_indptr[row], excluded_indptr[row + 1]):
                    excluded_for_row[excluded_indices[entry]] = row
                for slot in range(length):
                    excluded_for_row[items[row, slot]] = row
            if index < candidate_count:
                candidate = candidate_indptr[row] + index
                item, score = candidate_items[candidate], candidate_scores[candidate]
            else:
                item, score = fallback_items[index - candidate_count], fallback_scores[index - candidate_count]
                if excluded_for_row[item] == row:
                    continue
            if cap:
                if has_full_group(group_indptr, groups, group_counts, item, cap):
                    continue
                add_to_groups(group_indptr, groups, group_counts, item, 1)
            items[row, length], scores[row, length] = item, score
            length += 1
            ranked_counts[row] += index < candidate_count
        lengths[row] = length
        if cap:
            for slot in range(length):
                add_to_groups(group_indptr, groups, group_counts, items[row, slot], -1)
