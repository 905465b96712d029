"""Factors as int16 values with a scale per row: half the bytes of float32, with an error of 1 in 65,000."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import sparse

from cfspark.kernels import Array
from cfspark.kernels.arrays import to_kernel_arrays
from cfspark.kernels.compiler import define_kernel
from cfspark.kernels.vector import prefetch_row

INT16_MAX = 32767
CHUNK_BYTES = 1 << 20  # A chunk of this size is dequantised and transformed within the CPU cache.
PREFETCH_DISTANCE = 8  # In matrix entries.


class QuantisedFactors(NamedTuple):
    """Row r of the factor matrix is `values[r] * scales[r]`."""

    values: Array
    scales: Array

    def take_rows(self, rows: Array | slice) -> QuantisedFactors:
        """Return a view of a slice of rows, or a copy of the rows with the indices `rows`."""
        if isinstance(rows, slice):
            return QuantisedFactors(self.values[rows], self.scales[rows])
        return QuantisedFactors(self.values.take(rows, axis=0), self.scales.take(rows))

    def set_rows(self, first_row: int, source: QuantisedFactors) -> None:
        """Overwrite consecutive rows, starting at `first_row`, with `source`."""
        self.put_rows(slice(first_row, first_row + len(source.scales)), source)

    def put_rows(self, rows: Array | slice, source: QuantisedFactors) -> None:
        """Overwrite the rows with the indices `rows` with `source`."""
        self.values[rows] = source.values
        self.scales[rows] = source.scales

    def dequantise(self) -> Array:
        """Return the factors as a new float32 matrix."""
        factors = np.empty(self.values.shape, np.float32)
        _dequantise_rows(self.values, self.scales, factors)
        return factors

    def apply_transform(self, transform: Array | None) -> QuantisedFactors:
        """Return the factors multiplied by the k x k matrix `transform`; None is the identity."""
        if transform is None:
            return self
        return quantise(self.dequantise() @ transform)


def iterate_row_chunks(row_count: int, padded_size: int) -> Iterator[slice]:
    """Split `range(row_count)` into slices whose quantised factors take at most CHUNK_BYTES."""
    chunk_size = max(CHUNK_BYTES // (2 * padded_size), 1)
    return (slice(start, min(start + chunk_size, row_count)) for start in range(0, row_count, chunk_size))


def allocate_quantised(row_count: int, padded_size: int) -> QuantisedFactors:
    """Return storage for `row_count` factors. Their scales, and therefore the factors, are zero."""
    return QuantisedFactors(np.empty((row_count, padded_size), np.int16), np.zeros(row_count, np.float32))


def multiply_quantised(matrix: sparse.csr_array, factors: QuantisedFactors) -> Array:
    """Return `matrix @ factors` as a float32 matrix."""
    product = np.zeros((matrix.shape[0], factors.values.shape[1]), np.float32)
    _add_weighted_rows(*to_kernel_arrays(matrix), *factors, product)
    return product


def quantise(factors: Array) -> QuantisedFactors:
    """Quantise the float32 matrix `factors`, and round it in place to the quantised values.

    A Gram matrix that is computed from `factors` afterwards therefore matches what the other side receives.
    """
    quantised = allocate_quantised(*factors.shape)
    _quantise_rows(factors, factors.view(np.int32), quantised.values, quantised.scales)
    return quantised


@define_kernel("void(f4[:, ::1], i4[:, ::1], i2[:, ::1], f4[::1])")
def _quantise_rows(factors: Array, factor_bits: Array, values: Array, scales: Array) -> None:
    for row in range(len(factors)):
        max_bits = np.int32(0)
        for column in range(factors.shape[1]):  # Compares bit patterns, because a float maximum is not vectorised.
            max_bits = max(max_bits, np.int32(factor_bits[row, column] & 0x7FFFFFFF))
        scale = max(np.int32(max_bits).view(np.float32) / np.float32(INT16_MAX), np.float32(1e-18))
        scales[row] = scale
        inverse_scale = np.float32(1) / scale
        for column in range(factors.shape[1]):
            value = np.rint(factors[row, column] * inverse_scale)
            values[row, column] = np.int32(value)
            factors[row, column] = value * scale


@define_kernel("void(i2[:, ::1], f4[::1], f4[:, ::1])")
def _dequantise_rows(values: Array, scales: Array, factors: Array) -> None:
    for row in range(len(values)):
        scale = scales[row]
        for column in range(values.shape[1]):
            factors[row, column] = np.float32(values[row, column]) * scale


@define_kernel("void(i8[::1], u4[::1], f4[::1], i2[:, ::1], f4[::1], f4[:, ::1])")
def _add_weighted_rows(indptr: Array, indices: Array, data: Array, values: Array, scales: Array, sums: Array) -> None:
    for row in range(len(sums)):
        for entry in range(indptr[row], indptr[row + 1]):
            prefetch_row(values, indices[min(entry + PREFETCH_DISTANCE, len(indices) - 1)], 64)
            index = indices[entry]
            weight = data[entry] * scales[index]
            for column in range(values.shape[1]):
                sums[row, column] += weight * np.float32(values[index, column])
