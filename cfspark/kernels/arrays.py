"""Id encoding, and conversions between Arrow, NumPy and CSR arrays."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from cfspark.kernels import Array
from cfspark.kernels.hashing import hash_ids


def assign_blocks(hashes: Array, num_blocks: int) -> Array:
    """Return the block index, in `range(num_blocks)`, of each 64-bit hash in `hashes`."""
    return (hashes % np.uint64(num_blocks)).astype(np.uint16)


def get_column(table: pa.Table, name: int | str) -> pa.Array:
    """Return column `name` of `table` as one array, without a copy if it has a single chunk."""
    column = table.column(name)
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def encode_ids(ids: pa.ChunkedArray, num_blocks: int = 1) -> tuple[pa.Array, Array, Array]:
    """Map ids to dense indices that do not depend on the order of `ids`.

    Args:
        ids: Non-null integers or strings, which may repeat.
        num_blocks: The number of hash blocks by which the distinct ids are grouped.
    Returns: The distinct ids, sorted by block and then by value; the index of each element of `ids` among them;
        and the `num_blocks + 1` offsets that delimit the blocks.
    """
    chunks = ids.dictionary_encode().chunks  # All chunks share one dictionary.
    distinct_ids = chunks[0].dictionary if chunks else pa.array([], ids.type)
    order = pc.sort_indices(distinct_ids).to_numpy()
    block_offsets = np.array([0, len(order)])
    if num_blocks > 1:
        blocks = assign_blocks(hash_ids(distinct_ids), num_blocks)[order]
        order = order[np.argsort(blocks, kind="stable")]
        block_offsets = np.concatenate([[0], np.cumsum(np.bincount(blocks, minlength=num_blocks))])
    inverse_order = np.empty(len(order), np.int32)
    inverse_order[order] = np.arange(len(order), dtype=np.int32)
    indices = np.empty(len(ids), np.int32)
    offset = 0
    for chunk in chunks:
        indices[offset : offset + len(chunk)] = inverse_order.take(chunk.indices.to_numpy())
        offset += len(chunk)
    return distinct_ids.take(order), indices, block_offsets


def lookup_indices(ids: pa.Array | pa.ChunkedArray, known_ids: pa.Array) -> Array:
    """Return the index in `known_ids` of each element of `ids`, or -1 if it is absent."""
    return pc.index_in(ids, value_set=known_ids).fill_null(-1).to_numpy()


def lookup_sorted_indices(ids: pa.Array | pa.ChunkedArray, sorted_ids: pa.Array) -> Array:
    """Like `lookup_indices`, for ascending `sorted_ids`. It needs no hash table, and is fastest if `ids` ascend."""
    if not len(ids) or not len(sorted_ids):
        return np.full(len(ids), -1)
    indices = np.minimum(pc.search_sorted(sorted_ids, ids).to_numpy().astype(np.int64), len(sorted_ids) - 1)
    return np.where(pc.equal(sorted_ids.take(indices), ids).to_numpy(zero_copy_only=False), indices, -1)


def to_matrix(factors: pa.Array | pa.ChunkedArray, vector_size: int) -> Array:
    """Convert lists of `vector_size` numbers to a float32 matrix with one row per non-null list."""
    return pc.list_flatten(factors).to_numpy().astype(np.float32, copy=False).reshape(-1, vector_size)


def to_list_array(matrix: Array) -> pa.Array:
    """Convert `matrix` to an Arrow array with one list per row."""
    return pa.ListArray.from_arrays(np.arange(len(matrix) + 1, dtype=np.int32) * matrix.shape[1], matrix.ravel())


def to_struct_list_array(indptr: Array, **fields: Any) -> pa.Array:
    """Build a list of structs for each row r from elements `indptr[r]:indptr[r + 1]` of the arrays in `fields`."""
    return pa.ListArray.from_arrays(indptr.astype(np.int32), pa.StructArray.from_arrays(fields.values(), list(fields)))


def explode_lists(table: pa.Table) -> pa.Table:
    """Convert (keys, list of structs) to a row per struct: the keys, the first field, `rank` from 1, other fields."""
    lists = get_column(table, table.num_columns - 1)
    lengths = pc.list_value_length(lists).to_numpy()
    rows = np.repeat(np.arange(len(table), dtype=np.int32), lengths)
    ranks = np.arange(1, len(rows) + 1, dtype=np.int32) - (np.cumsum(lengths, dtype=np.int32) - lengths)[rows]
    entries = pa.Table.from_struct_array(lists.flatten()).add_column(1, "rank", [ranks])
    for index, name in enumerate(table.column_names[:-1]):
        entries = entries.add_column(index, name, table[index].take(rows))
    return entries


def build_csr(rows: Array, columns: Array, values: Array, shape: tuple[int, int]) -> sparse.csr_array:
    """Build a CSR matrix from coordinates by a stable counting sort on `rows`. Duplicates are not summed."""
    entries = sparse.coo_array((values, (rows, columns)), shape)
    entries.has_canonical_format = True
    return entries.tocsr()


def slice_rows(matrix: sparse.csr_array, start: int, stop: int) -> sparse.csr_array:
    """Return `matrix[start:stop]` as a view; SciPy's slicing would copy the entries."""
    entries = slice(matrix.indptr[start], matrix.indptr[stop])
    view = sparse.csr_array((stop - start, matrix.shape[1]))
    view.data = matrix.data[entries]
    view.indices = matrix.indices[entries]
    view.indptr = matrix.indptr[start : stop + 1] - entries.start
    return view


def to_kernel_arrays(matrix: sparse.csr_array) -> tuple[Array, Array, Array]:
    """Return `indptr`, `indices` and `data` of `matrix` as int64, uint32 and float32.

    With unsigned indices, Numba omits its check for negative indices.
    """
    indices = matrix.indices.astype(np.int32, copy=False).view(np.uint32)
    return matrix.indptr.astype(np.int64), indices, matrix.data.astype(np.float32, copy=False)
