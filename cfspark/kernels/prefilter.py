"""An int8 prefilter for exact top-k: a float score is computed only if its upper bound reaches the user's threshold.

With AVX-512 VNNI, int8 dot products are four times as fast as float32 ones. If x and y are quantised to x' and y',
then x . y is within |x - x'| |y| + |x'| |y - y'| of x' . y', so the prefilter has no false negatives.
"""

from itertools import product
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic

from cfspark.kernels import Array
from cfspark.kernels.compiler import define_kernel
from cfspark.kernels.vector import (
    I32,
    I64,
    LANES,
    SEGMENT_SIZE,
    SUBVECTOR,
    allocate_aligned,
    compute_threshold_mask,
    count_trailing_zeros,
    emit_call,
    emit_splat,
    get_padded_size,
    load_vector,
    sum_vector,
)

USER_GROUP_SIZE = 4  # Users whose accumulators for one segment of items fit in the registers.
MIN_VECTOR_SIZE = 64  # The prefilter does not speed up shorter vectors.
MIN_PRUNING_RATIO = 8  # If more than one score in this many passes, a float matrix product is faster.
FLOAT_DOT_ERROR = 1e-4  # Bounds the rounding error of a float32 dot product, relative to |x| |y|.
INT32_SUBVECTOR = ir.VectorType(I32, LANES)
SCORE_TILE_SIGNATURE = (
    "b1(f4[:, ::1], i4[:, ::1], f4[::1], f4[::1], f4[::1], f4[::1], f4[:, ::1], i4[:, :, ::1], f4[:, ::1], f4, f4,"
    " i8[::1], f4[::1], f4[:, ::1], i8[:, ::1], f4[:, ::1])"
)


def supports_int8_prefilter(vector_size: int) -> bool:
    """Return whether the CPU has AVX-512 VNNI and `vector_size` is large enough for the prefilter to be faster."""
    features = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
    return vector_size >= MIN_VECTOR_SIZE and "+avx512vnni" in features


class Int8Factors(NamedTuple):
    """Factors and their int8 quantisation, zero-padded to multiples of SEGMENT_SIZE rows and LANES columns."""

    subvectors: Array  # The float32 factors, reshaped to LANES columns.
    words: Array  # The int8 values, four per int32.
    scales: Array
    value_sums: Array  # The sum of each row's int8 values.
    norms: Array
    error_bounds: Array  # The norm of each row's quantisation error, plus a margin for float32 rounding.


def quantise_int8(factors: Array) -> Int8Factors:
    """Quantise each row of `factors` to int8 with a scale per row."""
    row_count, vector_size = factors.shape
    padded = allocate_aligned(-(-row_count // SEGMENT_SIZE) * SEGMENT_SIZE, get_padded_size(vector_size))
    padded[:row_count, :vector_size] = factors
    scales = np.maximum(np.abs(padded).max(axis=1) / 127, np.float32(1e-18))
    scaled = padded / scales[:, None]
    values = np.rint(scaled)
    norms, errors = (scales * np.sqrt(np.einsum("ij,ij->i", rows, rows)) for rows in (scaled, scaled - values))
    with np.errstate(invalid="ignore"):  # A row that contains NaN has a NaN scale, so its values are irrelevant.
        words = values.astype(np.int8).view(np.int32)
    error_bounds = errors + FLOAT_DOT_ERROR * norms
    return Int8Factors(padded.reshape(-1, LANES), words, scales, values.sum(axis=1), norms, error_bounds)


class Int8Prefilter:
    """The prefilter for the items of one tile, whose float32 factors are `item_factors`."""

    def __init__(self, item_factors: Array) -> None:
        items = quantise_int8(item_factors)
        items.scales[len(item_factors) :] = np.nan  # Padding rows then reach no threshold.
        # VPDPBUSD reads one word from each of 16 items, and treats their bytes as unsigned. The XOR adds 128 to each.
        words = allocate_aligned(items.words.size // SEGMENT_SIZE, SEGMENT_SIZE, np.int32)
        self._words = words.reshape(-1, items.words.shape[1], SEGMENT_SIZE)
        segments = items.words.reshape(len(self._words), SEGMENT_SIZE, -1)
        self._words[:] = segments.transpose(0, 2, 1) ^ np.int32(-0x7F7F7F80)
        self._subvectors = items.subvectors
        self._scales = items.scales.reshape(-1, SEGMENT_SIZE)
        self._max_norm = np.fmax.reduce(items.norms)
        self._max_error_bound = np.fmax.reduce(items.error_bounds)

    def score_tile(self, tile: Array, score_masks: Array, users: Int8Factors, rows: Array, thresholds: Array) -> bool:
        """Compute the float scores that may reach their user's threshold.

        Args:
            tile: Receives those scores, with one row per element of `rows` and one column per item.
            score_masks: Receives one bit per cell of `tile`, which is set if the cell was written.
            users: The quantised user factors.
            rows: The indices in `users` of the users to score.
            thresholds: The score threshold of each row of `users`.
        Returns: False if it stopped because too few scores were pruned. The outputs are then incomplete.
        """
        score_masks[:, len(self._words) :] = 0
        items = self._subvectors, self._words, self._scales, self._max_norm, self._max_error_bound
        int8_products = np.empty((USER_GROUP_SIZE, SEGMENT_SIZE), np.float32)
        return _score_tile(*users, *items, rows, thresholds, tile, score_masks, int8_products)


def _emit_vpdpbusd(builder: Any, accumulator: Any, unsigned_words: Any, signed_words: Any) -> Any:
    """Emit the instruction that adds, in each int32 lane, the dot product of four uint8 and four int8 values."""
    name = "llvm.x86.avx512.vpdpbusd.512"
    return emit_call(builder, name, INT32_SUBVECTOR, accumulator, unsigned_words, signed_words)


@intrinsic
def _compute_int8_products(_: Any, user_words: Any, rows: Any, item_words: Any, products: Any) -> Any:
    """Write to `products` the int8 dot products of up to USER_GROUP_SIZE `rows` with one segment of items."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        user_words, rows, item_words, products = (
            context.make_array(array_type)(context, builder, value)
            for array_type, value in zip(signature.args, arguments, strict=True)
        )
        subvector_count = SEGMENT_SIZE // LANES
        word_count = builder.extract_value(item_words.shape, 0)
        last_index = builder.sub(rows.nitems, I64(1))
        # An incomplete group repeats its last row.
        indices = [emit_call(builder, "llvm.smin.i64", I64, I64(index), last_index) for index in range(USER_GROUP_SIZE)]
        user_offsets = [builder.mul(builder.load(builder.gep(rows.data, [index])), word_count) for index in indices]
        accumulators = [
            cgutils.alloca_once_value(builder, INT32_SUBVECTOR(None)) for _ in range(USER_GROUP_SIZE * subvector_count)
        ]
        with cgutils.for_range(builder, word_count) as loop:
            segment = builder.gep(item_words.data, [builder.mul(loop.index, I64(SEGMENT_SIZE))])
            segment = builder.bitcast(segment, INT32_SUBVECTOR.as_pointer())
            items = [builder.load(builder.gep(segment, [I64(index)]), align=4) for index in range(subvector_count)]
            users = [
                emit_splat(builder, builder.load(builder.gep(user_words.data, [builder.add(offset, loop.index)])))
                for offset in user_offsets
            ]
            for accumulator, (user, item) in zip(accumulators, product(users, items), strict=True):
                builder.store(_emit_vpdpbusd(builder, builder.load(accumulator), item, user), accumulator)
        output = builder.bitcast(products.data, SUBVECTOR.as_pointer())
        for index, accumulator in enumerate(accumulators):
            builder.store(
                builder.sitofp(builder.load(accumulator), SUBVECTOR), builder.gep(output, [I64(index)]), align=4
            )

    return types.void(user_words, rows, item_words, products), emit_code


@define_kernel(SCORE_TILE_SIGNATURE)
def _score_tile(
    user_subvectors: Array,
    user_words: Array,
    user_scales: Array,
    user_value_sums: Array,
    user_norms: Array,
    user_errors: Array,
    item_subvectors: Array,
    item_words: Array,
    item_scales: Array,
    max_item_norm: float,
    max_item_error: float,
    rows: Array,
    thresholds: Array,
    tile: Array,
    score_masks: Array,
    int8_products: Array,
) -> bool:
    subvector_count = user_words.shape[1] * 4 // LANES
    score_budget = USER_GROUP_SIZE * SEGMENT_SIZE
    for segment in range(len(item_words)):
        for tile_row in range(len(rows)):
            if tile_row % USER_GROUP_SIZE == 0:
                group_rows = rows[tile_row : tile_row + USER_GROUP_SIZE]
                _compute_int8_products(user_words, group_rows, item_words[segment], int8_products)
            row = rows[tile_row]
            min_estimate = (
                thresholds[row]
                - user_errors[row] * max_item_norm
                - (user_norms[row] + user_errors[row]) * max_item_error
            )
            estimates = (
                user_scales[row]
                * load_vector(item_scales, segment, SEGMENT_SIZE)
                * (-128 * user_value_sums[row] + load_vector(int8_products, tile_row % USER_GROUP_SIZE, SEGMENT_SIZE))
            )
            mask = compute_threshold_mask(estimates, min_estimate)
            score_masks[tile_row, segment] = mask
            score_budget += SEGMENT_SIZE // MIN_PRUNING_RATIO
            while mask:
                column = segment * SEGMENT_SIZE + count_trailing_zeros(mask)
                mask &= mask - 1
                user_offset, item_offset = row * subvector_count, column * subvector_count
                terms = load_vector(user_subvectors, user_offset, LANES)
                terms = terms * load_vector(item_subvectors, item_offset, LANES)
                for index in range(1, subvector_count):
                    user_subvector = load_vector(user_subvectors, user_offset + index, LANES)
                    terms = terms + user_subvector * load_vector(item_subvectors, item_offset + index, LANES)
                tile[tile_row, column] = sum_vector(terms)
                score_budget -= 1
            if score_budget < 0:
                return False
    return True
