"""The most similar items of each item, by a row-wise sparse matrix product that never materialises all pairs.

An accumulator is a 64-bit fixed-point sum with the support (the number of shared users) in its low bits. One addition
updates both, and the result does not depend on the order of the users.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import sparse

from cfspark.kernels import Array
from cfspark.kernels.arrays import to_kernel_arrays
from cfspark.kernels.compiler import define_kernel
from cfspark.kernels.heap import TopK, create_heaps, estimate_score_threshold, push_heap, sort_heaps
from cfspark.kernels.vector import prefetch_row

BATCH_ENTRIES = 1 << 19
FIXED_POINT_ONE = 2.0**61
EPSILON = 1e-6  # A similarity or variance below this is treated as rounding error.


class NormalisedItems(NamedTuple):
    """An items x users matrix, scaled so that similarity(i, j) = s_i s_j (row_i . row_j - mean_i mean_j).

    s is `inverse_centred_norms`, which is 0 for an item without variance.
    """

    matrix: sparse.csr_array  # Each non-zero row has norm 1.
    means: Array
    inverse_centred_norms: Array


def normalise_items(matrix: sparse.csr_array, centre: str, user_count: int) -> NormalisedItems:
    """Prepare an items x users matrix for cosine similarity.

    Args:
        matrix: The values, without duplicate entries.
        centre: `all` subtracts each item's mean over `user_count` users, with absent entries as 0. `item` subtracts
            its mean over the observed entries. Any other value subtracts nothing.
        user_count: The total number of users.
    """
    entry_counts = np.diff(matrix.indptr)
    has_entries = entry_counts > 0

    def sum_rows(values: Array) -> Array:
        sums = np.zeros(len(entry_counts))
        # In float32, equal values would not cancel against their mean, and the rounding error would count as variance.
        sums[has_entries] = np.add.reduceat(values, matrix.indptr[:-1][has_entries], dtype=np.float64)
        return sums

    values = matrix.data.astype(np.float32, copy=False)
    row_sums = sum_rows(values)
    if centre == "item":
        values = values - np.repeat((row_sums / np.maximum(entry_counts, 1)).astype(np.float32), entry_counts)
    norms = np.sqrt(sum_rows(values * values))
    inverse_norms = np.divide(1, norms, out=np.zeros(len(norms)), where=norms > 1e-9)
    means = row_sums * inverse_norms / np.sqrt(user_count) if centre == "all" else np.zeros(len(norms))
    variances = 1 - means**2
    has_variance = (variances > EPSILON) & (inverse_norms > 0)
    inverse_centred_norms = np.where(has_variance, np.maximum(variances, EPSILON) ** -0.5, 0)
    unit_values = np.repeat(inverse_norms.astype(np.float32), entry_counts)
    unit_values *= values
    unit_matrix = sparse.csr_array((unit_values, matrix.indices, matrix.indptr), matrix.shape)
    return NormalisedItems(unit_matrix, means, inverse_centred_norms)


def find_most_similar(
    left: NormalisedItems,
    right: NormalisedItems,
    rows: Array,
    allowed_mask: Array,
    *,
    k: int,
    shrinkage: float,
    min_support: int,
    shared_norms: bool,
) -> Iterator[tuple[Array, TopK, Array]]:
    """Find, for items of `left`, the items of `right` with the highest positive similarity.

    Args:
        left: The query items.
        right: The candidate items, over the same users. If it is `left` itself, no item is its own neighbour.
        rows: The indices in `left` of the items to process.
        allowed_mask: True for each item of `right` that may be a neighbour.
        k: The maximum number of neighbours per item.
        shrinkage: Each similarity is multiplied by support / (support + `shrinkage`).
        min_support: The minimum number of shared users.
        shared_norms: Whether norms are computed over the shared users only.
    Yields: A batch of `rows`, its neighbours, and the support of each neighbour.
    """
    k = min(k, right.matrix.shape[0])
    if not k or not left.matrix.nnz:
        return
    # With the accumulators in popularity order, most additions hit the L1 cache.
    popularity_order = np.argsort(-np.diff(right.matrix.indptr), kind="stable")
    right_terms = np.stack([right.means, right.inverse_centred_norms * allowed_mask], axis=1)
    right_terms = right_terms[popularity_order].astype(np.float32)
    user_matrix = right.matrix.T.tocsr()
    popularity_ranks = np.argsort(popularity_order).astype(np.int32)
    for indices in np.array_split(user_matrix.indices, 1 + user_matrix.nnz // BATCH_ENTRIES):
        indices[:] = popularity_ranks.take(indices)
    left_arrays = (*to_kernel_arrays(left.matrix), left.means, left.inverse_centred_norms)
    right_arrays = (*to_kernel_arrays(user_matrix), right_terms, popularity_order)
    options = (left is right, shrinkage, min_support, shared_norms)
    for batch in np.array_split(rows, 1 + len(rows) * k // BATCH_ENTRIES):
        heaps = create_heaps(len(batch), k)
        supports = np.zeros((len(batch), k), np.int32)
        _select_most_similar(*left_arrays, *right_arrays, batch, *options, heaps, supports)
        slot_order = np.argsort(heaps, axis=1)[:, ::-1]
        is_occupied = np.take_along_axis(heaps, slot_order, 1) != 0
        yield batch, sort_heaps(heaps), np.take_along_axis(supports, slot_order, 1)[is_occupied]


@define_kernel(
    "void(i8[::1], u4[::1], f4[::1], f8[::1], f8[::1], i8[::1], u4[::1], f4[::1], f4[:, ::1],"
    " i8[::1], i8[::1], b1, f4, i8, b1, u8[:, ::1], i4[:, ::1])"
)
def _select_most_similar(
    left_indptr: Array,
    left_users: Array,
    left_values: Array,
    left_means: Array,
    left_inverse_norms: Array,
    user_indptr: Array,
    right_items: Array,
    right_values: Array,
    right_terms: Array,
    original_indices: Array,
    rows: Array,
    exclude_self: bool,
    shrinkage: float,
    min_support: int,
    shared_norms: bool,
    heaps: Array,
    supports: Array,
) -> None:
    item_count, last_entry, one = len(right_terms), np.uint64(len(left_users) - 1), np.uint64(1)
    accumulators = np.zeros(item_count, np.int64)
    candidates = np.empty(item_count + 1, np.uint32)
    candidate_scores = np.empty(item_count, np.float32)
    candidate_supports = np.empty(item_count, np.int32)
    support_by_item = np.empty(item_count, np.int32)
    squared_norms = np.zeros((item_count if shared_norms else 0, 2), np.float64)
    for heap_row in range(len(rows)):
        row, candidate_count = rows[heap_row], np.uint64(0)
        start, stop = left_indptr[row], left_indptr[row + 1]
        support_mask = 1
        while support_mask < stop - start:
            support_mask += support_mask + 1
        for left_entry in range(np.uint64(start), np.uint64(stop)):
            prefetch_row(user_indptr, left_users[min(left_entry + np.uint64(16), last_entry)], 1)
            prefetch_user = left_users[min(left_entry + np.uint64(4), last_entry)]
            prefetch_start = user_indptr[prefetch_user]
            prefetch_stop = min(user_indptr[prefetch_user + one] + 15, prefetch_start + 256)
            for prefetch_entry in range(prefetch_start, prefetch_stop, 16):
                prefetch_row(right_items, prefetch_entry, 1)
                prefetch_row(right_values, prefetch_entry, 1)
            scaled_value = left_values[left_entry] * np.float32(FIXED_POINT_ONE)
            user = left_users[left_entry]
            right_entries = range(np.uint64(user_indptr[user]), np.uint64(user_indptr[user + one]))
            for entry in right_entries:
                item = right_items[entry]
                previous_sum = accumulators[item]
                candidates[candidate_count] = item
                candidate_count += np.uint64(previous_sum == 0)
                accumulators[item] = previous_sum + (np.int64(scaled_value * right_values[entry]) & ~support_mask) + 1
            if shared_norms:
                for entry in right_entries:
                    squared_norms[right_items[entry], 0] += np.float64(left_values[left_entry]) ** 2
                    squared_norms[right_items[entry], 1] += np.float64(right_values[entry]) ** 2
        mean, inverse_norm = np.float32(left_means[row]), np.float32(left_inverse_norms[row])
        for index in range(candidate_count):
            item = candidates[index]
            support = accumulators[item] & support_mask
            product = np.float32(accumulators[item] - support) * np.float32(1 / FIXED_POINT_ONE)
            accumulators[item] = 0
            if shared_norms:
                product = np.float32(product / np.sqrt(squared_norms[item, 0] * squared_norms[item, 1] + 1e-30))
                squared_norms[item, 0] = squared_norms[item, 1] = 0
            shrinkage_factor = np.float32(support) / (np.float32(support) + shrinkage)
            score = (product - mean * right_terms[item, 0]) * inverse_norm * right_terms[item, 1] * shrinkage_factor
            candidate_scores[index] = score if support >= min_support else np.float32(0)
            candidate_supports[index] = support
        required_count = heaps.shape[1] + exclude_self
        threshold = estimate_score_threshold(candidate_scores, candidate_count, required_count, np.float32(EPSILON))
        for index in range(candidate_count):
            if candidate_scores[index] >= threshold:
                neighbour = original_indices[candidates[index]]
                if not (exclude_self and neighbour == row):
                    support_by_item[neighbour] = candidate_supports[index]
                    push_heap(heaps, heap_row, min(candidate_scores[index], np.float32(1)), neighbour)
        for slot in range(heaps.shape[1]):
            if heaps[heap_row, slot]:
                supports[heap_row, slot] = support_by_item[np.uint32(~heaps[heap_row, slot])]
