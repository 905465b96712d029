"""The k highest-scoring items of each row, stored as a bounded min-heap of 64-bit keys.

The high half of a key is an order-preserving encoding of the score, and the low half is the complement of the item
index. One integer comparison therefore orders by score and breaks ties by the lower index. Key 0 is an empty slot.
"""

from typing import NamedTuple

import numpy as np
from numba.extending import register_jitable
from scipy import sparse

from cfspark.kernels import Array

MIN_SCORE = np.float32(-3e38)  # The score threshold of a heap that is not full.


class TopK(NamedTuple):
    """Ranked items in CSR layout: row r has `items[indptr[r]:indptr[r + 1]]`, by descending score."""

    indptr: Array
    items: Array
    scores: Array

    @property
    def row_indices(self) -> Array:
        """The row of each element of `items`."""
        return np.repeat(np.arange(len(self.indptr) - 1), np.diff(self.indptr))

    def to_csr(self, item_count: int) -> sparse.csr_array:
        """Return the scores as a matrix with `item_count` columns."""
        return sparse.csr_array((self.scores, self.items, self.indptr), (len(self.indptr) - 1, item_count))


def create_heaps(row_count: int, k: int) -> Array:
    """Return `row_count` empty heaps of capacity `k`."""
    return np.zeros((row_count, k), np.uint64)


def sort_heaps(heaps: Array) -> TopK:
    """Decode the occupied slots of `heaps`, by descending score. `heaps` is not modified."""
    keys = np.sort(heaps, axis=1)[:, ::-1]
    is_occupied = keys != 0
    key_halves = (keys.ravel() if is_occupied.all() else keys[is_occupied]).view(np.int32)
    encoded_scores = key_halves[1::2]
    scores = (encoded_scores ^ (~(encoded_scores >> 31) | np.int32(-(2**31)))).view(np.float32)
    return TopK(np.concatenate([[0], np.cumsum(is_occupied.sum(axis=1))]), ~key_halves[::2], scores)


@register_jitable
def get_score_threshold(heaps: Array, row: int) -> np.float32:
    """Return the lowest score that can enter heap `row`."""
    encoded_score = np.int32(heaps[row, 0] >> np.uint64(32))
    if encoded_score == 0:
        return MIN_SCORE
    return np.int32(encoded_score ^ (~(encoded_score >> 31) | -0x80000000)).view(np.float32)


@register_jitable
def push_heap(heaps: Array, row: int, score: np.float32, item: int) -> None:
    """Replace the minimum of heap `row` with (`score`, `item`) if that pair ranks higher."""
    bits = np.float32(score + np.float32(0)).view(np.int32)  # Adding zero converts -0.0 to 0.0.
    key = np.uint64(np.uint32(bits ^ ((bits >> 31) | -0x80000000))) << np.uint64(32) | np.uint64(np.uint32(~item))
    if key <= heaps[row, 0]:
        return
    unsigned_row, last_slot, one = np.uint64(row), np.uint64(heaps.shape[1] - 1), np.uint64(1)
    parent, child = np.uint64(0), one
    while child <= last_slot:
        child += np.uint64(heaps[unsigned_row, min(child + one, last_slot)] < heaps[unsigned_row, child])
        if heaps[unsigned_row, child] >= key:
            break
        heaps[unsigned_row, parent] = heaps[unsigned_row, child]
        parent, child = child, child + child + one
    heaps[unsigned_row, parent] = key


@register_jitable
def estimate_score_threshold(scores: Array, score_count: int, k: int, lower_bound: np.float32) -> np.float32:
    """Return a threshold in [`lower_bound`, 1] that the top `k` of `scores[:score_count]` reach, and few others.

    Counting is vectorised, so this bisection costs less than the heap operations that it avoids.
    """
    passing_count, upper_bound = np.int32(score_count), np.float32(1)
    for _ in range(16):
        if passing_count <= k + k // 8:
            break
        pivot = np.float32(0.75) * lower_bound + np.float32(0.25) * upper_bound
        pivot_count = np.int32(0)
        for index in range(score_count):
            pivot_count = np.int32(pivot_count + (scores[index] >= pivot))
        if pivot_count >= k:
            lower_bound, passing_count = pivot, pivot_count
        else:
            upper_bound = pivot
    return lower_bound
