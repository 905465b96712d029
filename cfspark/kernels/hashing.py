"""Stable 64-bit hashes. They assign ids to blocks and seed their factors; a hash never replaces an id."""

import numpy as np
import pyarrow as pa

from cfspark.kernels import Array
from cfspark.kernels.compiler import define_kernel


def mix_bits(values: Array) -> Array:
    """Apply the SplitMix64 finaliser to each uint64 in `values`."""
    mixed = values + np.uint64(0x9E3779B97F4A7C15)
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed ^= mixed >> np.uint64(shift)
        mixed *= np.uint64(multiplier)
    mixed ^= mixed >> np.uint64(31)
    return mixed


def hash_ids(ids: pa.Array) -> Array:
    """Return a uint64 hash of each integer or string in `ids`. A null has the hash of 0, or of no text."""
    if pa.types.is_integer(ids.type):
        return mix_bits(ids.fill_null(0).to_numpy().astype(np.int64).view(np.uint64))
    ids = ids.cast(pa.large_binary()).fill_null(b"")
    _, offsets, data = ids.buffers()
    hashes = np.empty(len(ids), np.uint64)
    _compute_fnv1a(np.frombuffer(offsets, np.int64)[ids.offset :], np.frombuffer(data or b"", np.uint8), hashes)
    return mix_bits(hashes)


def generate_uniform(ids: pa.Array, seed: int, column_count: int) -> Array:
    """Return a `len(ids)` x `column_count` matrix in [0, 1). A value depends only on its id, `seed` and its column."""
    salts = mix_bits(mix_bits(np.array([seed % 2**64], np.uint64)) + np.arange(column_count, dtype=np.uint64))
    return (mix_bits(hash_ids(ids)[:, None] ^ salts) >> np.uint64(40)).astype(np.float32) / np.float32(2**24)


@define_kernel("void(Array(i8, 1, 'C', readonly=True), Array(u1, 1, 'C', readonly=True), u8[::1])")
def _compute_fnv1a(offsets: Array, data: Array, hashes: Array) -> None:
    for row in range(len(hashes)):
        state = np.uint64(0xCBF29CE484222325)
        for index in range(offsets[row], offsets[row + 1]):
            state = (state ^ np.uint64(data[index])) * np.uint64(0x100000001B3)
        hashes[row] = state
