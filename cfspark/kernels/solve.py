"""The row solvers of alternating least squares. Each row x of the side being solved (dst) minimises

    x' S x + row_reg |x|^2 - 2 linear_term . x + sum over its entries of  weight (y . x)^2 - 2 target (y . x)

where y is the entry's factor on the fixed side (src). Implicit feedback has S = Y'Y, weight c - 1 and target c;
ratings have S = 0, weight 1 and the rating as target. Every solver updates `dst_factors` in place and returns the
sum of the values that the rows reach, from which the loss follows without another pass over the entries.

The src factors stay quantised, which halves their memory and the memory traffic of a solve.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from cfspark.kernels import Array
from cfspark.kernels.compiler import Kernel, compile_kernel
from cfspark.kernels.quantisation import QuantisedFactors
from cfspark.kernels.vector import compute_dot, load_vector, prefetch_row, store_vector

PREFETCH_DISTANCE = 12  # In entries; hides the latency of one memory access.
TOLERANCE = 1e-9  # A row has converged when a step reduces its objective by less than this fraction.
# The Numba types of the fields of WeightedRows and QuantisedFactors, and of dst_factors.
COMMON_ARGUMENT_TYPES = "i8[::1], u4[::1], f4[::1], f4[::1], f4[::1], f4[:, ::1], i2[:, ::1], f4[::1], f4[:, ::1]"


class WeightedRows(NamedTuple):
    """CSR rows whose `indices` refer to src factors, with a weight and a target per entry."""

    indptr: Array
    indices: Array
    weights: Array
    targets: Array
    row_reg: Array
    linear_terms: Array = np.empty((0, 0), np.float32)  # One per row, or none.


class DiagonalTerms(NamedTuple):
    """The inputs of the conjugate gradient solver per coordinate, in a basis in which S is diagonal."""

    shared_diagonal: Array  # The diagonal of S.
    reg_mask: Array  # 1 where `row_reg` applies.
    mean_squares: Array  # Of the src factors, for the preconditioner.
    trainable_mask: Array  # 0 where the coordinate is constant.


def solve_cg(
    rows: WeightedRows,
    src_factors: QuantisedFactors,
    dst_factors: Array,
    diagonals: DiagonalTerms,
    max_steps: int,
    relaxation: float = 1,
) -> float:
    """Solve each row by preconditioned conjugate gradients, starting from `dst_factors`.

    Args:
        rows: The entries of the rows to solve.
        src_factors: The fixed factors, in the basis of `diagonals`.
        dst_factors: One float32 row per row of `rows`, with a padded width. Updated in place.
        diagonals: The terms that all rows share.
        max_steps: The maximum number of steps per row.
        relaxation: The multiplier of each row's update; above 1 it is over-relaxation.
    Returns: The sum of the rows' objective values.
    """
    kernel = _compile_cg_kernel(dst_factors.shape[1])
    scaled_weights = np.empty_like(rows.weights)
    diagonal_matrix = np.array(diagonals, np.float32)
    return kernel(*rows, *src_factors, dst_factors, scaled_weights, diagonal_matrix, max_steps, relaxation)


def solve_nonnegative(
    rows: WeightedRows, src_factors: QuantisedFactors, dst_factors: Array, shared_matrix: Array, max_steps: int
) -> float:
    """Solve each row subject to x >= 0, by at most `max_steps` sweeps of coordinate descent.

    `shared_matrix` is S. The other arguments and the result are those of `solve_cg`.
    """
    kernel = _compile_nonnegative_kernel(dst_factors.shape[1])
    return kernel(*rows, *src_factors, dst_factors, shared_matrix.astype(np.float32), max_steps)


def solve_multiplicative(
    rows: WeightedRows, src_factors: QuantisedFactors, dst_factors: Array, shared_matrix: Array, max_steps: int
) -> float:
    """Apply Lee and Seung's update `max_steps` times with one numerator (Gillis and Glineur).

    All weights of `rows` must be 0, and `shared_matrix` is S. The other arguments and the result are those of
    `solve_cg`.
    """
    kernel = _compile_multiplicative_kernel(dst_factors.shape[1])
    return kernel(*rows, *src_factors, dst_factors, shared_matrix.astype(np.float32), max_steps)


@cache
def _compile_cg_kernel(width: int) -> Kernel:
    def run_conjugate_gradients(
        indptr: Array,
        indices: Array,
        weights: Array,
        targets: Array,
        row_reg: Array,
        linear_terms: Array,
        src_values: Array,
        src_scales: Array,
        dst_factors: Array,
        scaled_weights: Array,
        diagonals: Array,
        max_steps: int,
        relaxation: float,
    ) -> float:
        objective, last_entry = 0.0, np.int64(len(indices) - 1)
        for row in range(len(dst_factors)):
            entries = range(np.uint64(indptr[row]), np.uint64(indptr[row + 1]))
            diagonal = load_vector(diagonals, 0, width) + row_reg[row] * load_vector(diagonals, 1, width)
            x = load_vector(dst_factors, row, width)
            residual = -1 * diagonal * x
            row_objective, weight_sum = -np.float64(compute_dot(x, residual)), np.float32(0)
            if len(linear_terms):
                residual = residual + load_vector(linear_terms, row, width)
                row_objective -= 2 * compute_dot(x, load_vector(linear_terms, row, width))
            for entry in entries:
                prefetch_index = indices[np.uint64(min(np.int64(entry) + PREFETCH_DISTANCE, last_entry))]
                prefetch_row(src_values, prefetch_index, width)
                prefetch_row(src_scales, prefetch_index, 1)
                y, scale = load_vector(src_values, indices[entry], width), src_scales[indices[entry]]
                score = scale * compute_dot(y, x)
                error = targets[entry] - weights[entry] * score
                residual = residual + error * scale * y
                scaled_weights[entry] = weights[entry] * scale * scale
                row_objective -= score * (error + targets[entry])
                weight_sum += weights[entry]
            preconditioner = load_vector(diagonals, 3, width) / (
                1e-20 + diagonal + weight_sum * load_vector(diagonals, 2, width)
            )
            direction = preconditioner * residual
            squared_norm, decrease = compute_dot(residual, direction), 0.0
            for _ in range(max_steps):
                product = diagonal * direction
                for entry in entries:
                    if len(entries) > 64:  # The factors of a shorter row are still in the cache.
                        prefetch_index = indices[np.uint64(min(np.int64(entry) + PREFETCH_DISTANCE, last_entry))]
                        prefetch_row(src_values, prefetch_index, width)
                    y = load_vector(src_values, indices[entry], width)
                    product = product + scaled_weights[entry] * compute_dot(y, direction) * y
                curvature = compute_dot(direction, product)
                if not curvature > 1e-30:
                    break
                step_size = squared_norm / curvature
                x = x + relaxation * step_size * direction
                decrease += step_size * squared_norm
                if step_size * squared_norm < TOLERANCE * abs(row_objective - decrease):
                    break
                residual = residual - step_size * product
                previous_squared_norm = squared_norm
                squared_norm = compute_dot(residual, preconditioner * residual)
                direction = preconditioner * residual + squared_norm / previous_squared_norm * direction
            store_vector(dst_factors, row, x)
            objective += row_objective - relaxation * (2 - relaxation) * decrease
        return objective

    return compile_kernel(run_conjugate_gradients, f"f8({COMMON_ARGUMENT_TYPES}, f4[::1], f4[:, ::1], i8, f4)", width)


@cache
def _compile_nonnegative_kernel(width: int) -> Kernel:
    def run_coordinate_descent(
        indptr: Array,
        indices: Array,
        weights: Array,
        targets: Array,
        row_reg: Array,
        linear_terms: Array,
        src_values: Array,
        src_scales: Array,
        dst_factors: Array,
        shared_matrix: Array,
        max_sweeps: int,
    ) -> float:
        objective = 0.0
        matrix = np.empty((width, width), np.float32)
        residual_buffer = np.empty((1, width), np.float32)
        for row in range(len(dst_factors)):
            for column in range(width):
                store_vector(matrix, column, load_vector(shared_matrix, column, width))
                matrix[column, column] += row_reg[row]
            right_hand_side = 0 * load_vector(dst_factors, row, width)
            if len(linear_terms):
                right_hand_side = load_vector(linear_terms, row, width)
            for entry in range(indptr[row], indptr[row + 1]):
                scale = src_scales[indices[entry]]
                y = scale * load_vector(src_values, indices[entry], width)
                right_hand_side = right_hand_side + targets[entry] * y
                for column in range(width):
                    coefficient = weights[entry] * scale * src_values[indices[entry], column]
                    store_vector(matrix, column, load_vector(matrix, column, width) + coefficient * y)
            residual = right_hand_side
            for column in range(width):
                residual = residual - dst_factors[row, column] * load_vector(matrix, column, width)
            for _ in range(max_sweeps):
                decrease = 0.0
                for column in range(width):
                    store_vector(residual_buffer, 0, residual)
                    if matrix[column, column] > 0:
                        delta = max(residual_buffer[0, column] / matrix[column, column], -dst_factors[row, column])
                        dst_factors[row, column] += delta
                        residual = residual - delta * load_vector(matrix, column, width)
                        decrease += delta * delta * matrix[column, column]
                if decrease <= TOLERANCE * compute_dot(load_vector(dst_factors, row, width), right_hand_side):
                    break
            objective -= compute_dot(load_vector(dst_factors, row, width), right_hand_side + residual)
        return objective

    return compile_kernel(run_coordinate_descent, f"f8({COMMON_ARGUMENT_TYPES}, f4[:, ::1], i8)", width)


@cache
def _compile_multiplicative_kernel(width: int) -> Kernel:
    def run_multiplicative_updates(
        indptr: Array,
        indices: Array,
        _weights: Array,
        targets: Array,
        row_reg: Array,
        linear_terms: Array,
        src_values: Array,
        src_scales: Array,
        dst_factors: Array,
        shared_matrix: Array,
        step_count: int,
    ) -> float:
        objective = 0.0
        for row in range(len(dst_factors)):
            # Without the offset, a coordinate that has reached 0 could never increase.
            x = 1e-6 + load_vector(dst_factors, row, width)
            numerator = 0 * x
            if len(linear_terms):
                numerator = load_vector(linear_terms, row, width)
            for entry in range(indptr[row], indptr[row + 1]):
                prefetch_row(src_values, indices[min(entry + PREFETCH_DISTANCE, len(indices) - 1)], width)
                coefficient = targets[entry] * src_scales[indices[entry]]
                numerator = numerator + coefficient * load_vector(src_values, indices[entry], width)
            for step in range(step_count + 1):
                store_vector(dst_factors, row, x)
                # Four independent accumulators hide the latency of the additions.
                sum_0, sum_1, sum_2, sum_3 = row_reg[row] * x, 0 * x, 0 * x, 0 * x
                for column in range(0, width, 4):
                    sum_0 = sum_0 + dst_factors[row, column] * load_vector(shared_matrix, column, width)
                    sum_1 = sum_1 + dst_factors[row, column + 1] * load_vector(shared_matrix, column + 1, width)
                    sum_2 = sum_2 + dst_factors[row, column + 2] * load_vector(shared_matrix, column + 2, width)
                    sum_3 = sum_3 + dst_factors[row, column + 3] * load_vector(shared_matrix, column + 3, width)
                denominator = (sum_0 + sum_1) + (sum_2 + sum_3)
                if step == step_count:
                    objective += compute_dot(x, denominator - 2 * numerator)
                x = 1e-12 + x * numerator / (1e-12 + denominator)
        return objective

    return compile_kernel(run_multiplicative_updates, f"f8({COMMON_ARGUMENT_TYPES}, f4[:, ::1], i8)", width)
