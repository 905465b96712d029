"""Operations on per-row candidate lists in CSR layout."""

import numpy as np
from numba.extending import register_jitable
from scipy import sparse

from cfspark.kernels import Array
from cfspark.kernels.arrays import to_kernel_arrays
from cfspark.kernels.compiler import define_kernel
from cfspark.kernels.heap import TopK, create_heaps, push_heap, sort_heaps


def merge_rows(sources: list[TopK], item_count: int) -> tuple[Array, Array, list[Array]]:
    """Return the row-wise union of `sources`.

    Returns:
        The union's `indptr` and `items`, and for each source the index in `items` of each of its entries.
    """
    offsets = np.cumsum([0, *(len(source.items) for source in sources)])
    source_indptrs = np.array([source.indptr + offset for source, offset in zip(sources, offsets, strict=False)])
    source_items = np.concatenate([source.items for source in sources]).view(np.uint32)
    indptr = np.zeros(source_indptrs.shape[1], np.int64)
    items = np.empty(len(source_items), np.int32)
    positions = np.empty(len(source_items), np.int32)
    _merge_rows(source_indptrs, source_items, item_count, indptr, items, positions)
    return indptr, items[: indptr[-1]], np.split(positions, offsets[1:-1])


def find_entries(indptr: Array, items: Array, matrix: sparse.csr_array) -> Array:
    """Return the index in `matrix.data` of each row's `items`, or -1 where `matrix` has no such entry."""
    entries = np.empty(len(items), np.int64)
    _find_entries(indptr, items.view(np.uint32), *to_kernel_arrays(matrix)[:2], matrix.shape[1], entries)
    return entries


def select_top_k(indptr: Array, items: Array, scores: Array, k: int) -> TopK:
    """Return each row's `k` highest `scores`, ignoring those of -inf. The lower item wins a tie."""
    heaps = create_heaps(len(indptr) - 1, k)
    _push_rows(indptr, items, scores.astype(np.float32, copy=False), heaps)
    return sort_heaps(heaps)


def compute_row_dots(indptr: Array, factor_rows: Array, vectors: Array, factors: Array) -> Array:
    """Return the dot product of each row's vector with the rows of `factors` that the row lists."""
    dots = np.empty(len(factor_rows), np.float32)
    _compute_row_dots(indptr, factor_rows.view(np.uint32), vectors, factors, dots)
    return dots


def divide_by_row_maximum(indptr: Array, values: Array) -> Array:
    """Return `values` divided by their row's maximum, or 0 in a row without a positive value."""
    ratios = np.empty_like(values)
    _divide_by_row_maximum(indptr, values, ratios)
    return ratios


def rank_within_rows(indptr: Array, values: Array, limit: int) -> Array:
    """Return, for each entry, how many values of its row are smaller, or `limit` if that is less."""
    ranks = np.empty(len(values), np.float32)
    _rank_within_rows(indptr, values, limit, ranks)
    return ranks


@define_kernel("void(i8[:, ::1], u4[::1], i8, i8[::1], i4[::1], i4[::1])")
def _merge_rows(
    source_indptrs: Array, source_items: Array, item_count: int, indptr: Array, items: Array, positions: Array
) -> None:
    last_position = np.full(item_count, -1, np.int32)
    count = 0
    for row in range(len(indptr) - 1):
        row_start = count
        for source in range(len(source_indptrs)):
            for entry in range(source_indptrs[source, row], source_indptrs[source, row + 1]):
                item = source_items[entry]
                if last_position[item] < row_start:
                    last_position[item] = count
                    items[count] = item
                    count += 1
                positions[entry] = last_position[item]
        indptr[row + 1] = count


@define_kernel("void(i8[::1], u4[::1], i8[::1], u4[::1], i8, i8[::1])")
def _find_entries(
    indptr: Array, items: Array, matrix_indptr: Array, matrix_items: Array, item_count: int, entries: Array
) -> None:
    last_entry = np.full(item_count, -1, np.int32)
    for row in range(len(indptr) - 1):
        for entry in range(matrix_indptr[row], matrix_indptr[row + 1]):
            last_entry[matrix_items[entry]] = entry
        for index in range(indptr[row], indptr[row + 1]):
            entry = last_entry[items[index]]
            entries[index] = entry if entry >= matrix_indptr[row] else -1


@define_kernel("void(i8[::1], i4[::1], f4[::1], u8[:, ::1])")
def _push_rows(indptr: Array, items: Array, scores: Array, heaps: Array) -> None:
    for row in range(len(heaps)):
        for index in range(indptr[row], indptr[row + 1]):
            if scores[index] > -np.inf:
                push_heap(heaps, row, scores[index], items[index])


@register_jitable(fastmath={"reassoc", "contract"})
def _compute_dot(vectors: Array, row: int, factors: Array, factor_row: int) -> np.float32:
    total = np.float32(0)
    for column in range(vectors.shape[1]):
        total += vectors[row, column] * factors[factor_row, column]
    return total


@define_kernel("void(i8[::1], u4[::1], f4[:, ::1], f4[:, ::1], f4[::1])")
def _compute_row_dots(indptr: Array, factor_rows: Array, vectors: Array, factors: Array, dots: Array) -> None:
    for row in range(len(vectors)):
        for index in range(indptr[row], indptr[row + 1]):
            dots[index] = _compute_dot(vectors, row, factors, factor_rows[index])


@define_kernel("void(i8[::1], f4[::1], f4[::1])")
def _divide_by_row_maximum(indptr: Array, values: Array, ratios: Array) -> None:
    for row in range(len(indptr) - 1):
        indices = range(np.uint64(indptr[row]), np.uint64(indptr[row + 1]))
        maximum = np.float32(0)
        for index in indices:
            maximum = max(maximum, values[index])
        scale = np.float32(1) / maximum if maximum > 1e-30 else np.float32(0)
        for index in indices:
            ratios[index] = values[index] * scale


@define_kernel("void(i8[::1], f4[::1], i8, f4[::1])")
def _rank_within_rows(indptr: Array, values: Array, limit: int, ranks: Array) -> None:
    smallest = np.empty(limit, np.float32)
    for row in range(len(indptr) - 1):
        smallest[:] = np.inf
        for index in range(indptr[row], indptr[row + 1]):
            value = values[index]
            if value < smallest[limit - 1]:
                for position in range(limit):
                    smallest[position], value = min(smallest[position], value), max(smallest[position], value)
        for index in range(indptr[row], indptr[row + 1]):
            rank = 0
            for position in range(limit):
                rank += smallest[position] < values[index]
            ranks[index] = rank
