"""A fixed-width float32 vector as a Numba value, so that a whole factor stays in SIMD registers.

A `Vector` is an array of 16-lane LLVM vectors (subvectors), which LLVM splits to fit AVX2, AVX-512 or NEON.
It supports + - * / with another `Vector`, and with a scalar as the left operand.
"""

import operator
from functools import partial, reduce
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from cfspark.kernels import Array

LANES = 16  # Floats per cache line.
SEGMENT_SIZE = 64  # Scores that are compared with a threshold at once, giving one bit each of an int64 mask.
F32, I32, I64 = ir.FloatType(), ir.IntType(32), ir.IntType(64)
SUBVECTOR = ir.VectorType(F32, LANES)
FAST_MATH_FLAGS = ("reassoc", "contract", "nsz")


def get_padded_size(vector_size: int) -> int:
    """Round `vector_size` up to a multiple of LANES."""
    return -(-vector_size // LANES) * LANES


def allocate_aligned(row_count: int, column_count: int, dtype: type = np.float32) -> Array:
    """Return a zero matrix that starts on a cache line boundary. An unaligned row costs an extra cache miss."""
    size = row_count * column_count
    buffer: Array = np.zeros(size + 64, dtype)
    offset = -buffer.ctypes.data % 64 // buffer.itemsize
    return buffer[offset : offset + size].reshape(row_count, column_count)


class Vector(types.Type):
    """The Numba type of a vector of `width` floats."""

    def __init__(self, width: int) -> None:
        self.width = width
        super().__init__(f"Vector{width}")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.ArrayType(SUBVECTOR, vector.width // LANES))


def emit_call(builder: Any, name: str, return_type: Any, *arguments: Any, **options: Any) -> Any:
    """Emit a call of the LLVM intrinsic `name`."""
    function_type = ir.FunctionType(return_type, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), arguments, **options)


def emit_splat(builder: Any, scalar: Any) -> Any:
    """Emit an LLVM vector with `scalar` in each of its LANES lanes."""
    first_lane = builder.insert_element(ir.VectorType(scalar.type, LANES)(None), scalar, I32(0))
    return builder.shuffle_vector(first_lane, first_lane, ir.VectorType(I32, LANES)(None))


def _emit_row_pointers(context: Any, builder: Any, signature: Any, arguments: Any, width: int) -> list[Any]:
    """Emit a pointer to each subvector of row `arguments[1]` of the matrix `arguments[0]`."""
    matrix = context.make_array(signature.args[0])(context, builder, arguments[0])
    row = context.cast(builder, arguments[1], signature.args[1], types.int64)
    subvector_type = ir.VectorType(context.get_data_type(signature.args[0].dtype), LANES)
    row_start = builder.bitcast(builder.gep(matrix.data, [builder.mul(row, I64(width))]), subvector_type.as_pointer())
    return [builder.gep(row_start, [I64(index)]) for index in range(get_padded_size(width) // LANES)]


def _emit_sum(builder: Any, subvectors: list[Any]) -> Any:
    lane_sums = reduce(partial(builder.fadd, flags=FAST_MATH_FLAGS), subvectors)
    name = f"llvm.vector.reduce.fadd.v{LANES}f32"
    return emit_call(builder, name, F32, F32(-0.0), lane_sums, fastmath=FAST_MATH_FLAGS)


@intrinsic(prefer_literal=True)
def load_vector(_: Any, matrix: Any, row: Any, width: Any) -> Any:
    """Load `row` of a C-contiguous `matrix` with the constant `width`, converting integers to floats."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointers = _emit_row_pointers(context, builder, signature, arguments, width.literal_value)
        subvectors = [builder.load(pointer, align=matrix.dtype.bitwidth // 8) for pointer in pointers]
        if isinstance(matrix.dtype, types.Integer):
            subvectors = [builder.sitofp(subvector, SUBVECTOR) for subvector in subvectors]
        return cgutils.pack_array(builder, subvectors)

    return Vector(width.literal_value)(matrix, row, width), emit_code


@intrinsic
def store_vector(_: Any, matrix: Any, row: Any, vector: Any) -> Any:
    """Write `vector` to `row` of a C-contiguous float32 `matrix` of the same width."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        for index, pointer in enumerate(_emit_row_pointers(context, builder, signature, arguments, vector.width)):
            builder.store(builder.extract_value(arguments[2], index), pointer, align=4)

    return types.void(matrix, row, vector), emit_code


@intrinsic(prefer_literal=True)
def prefetch_row(_: Any, matrix: Any, row: Any, width: Any) -> Any:
    """Prefetch `row` of `matrix` into the cache. A one-dimensional array has `width` 1."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointers = _emit_row_pointers(context, builder, signature, arguments, width.literal_value)
        subvectors_per_cache_line = 2 if matrix.dtype.bitwidth == 16 else 1
        for pointer in pointers[::subvectors_per_cache_line]:
            address = builder.bitcast(pointer, cgutils.voidptr_t)
            emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), address, I32(0), I32(3), I32(1))

    return types.void(matrix, row, width), emit_code


@intrinsic
def compute_dot(_: Any, left: Any, right: Any) -> Any:
    """Return the dot product of two vectors. It alternates between two accumulators, to hide their latency."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        accumulators: list[Any] = []
        for operands in zip(*(cgutils.unpack_tuple(builder, vector) for vector in arguments), strict=True):
            term = builder.fmul(*operands, flags=FAST_MATH_FLAGS)
            if len(accumulators) == 2:
                term = builder.fadd(accumulators.pop(0), term, flags=FAST_MATH_FLAGS)
            accumulators.append(term)
        return _emit_sum(builder, accumulators)

    return types.float32(left, right), emit_code


@intrinsic
def sum_vector(_: Any, vector: Any) -> Any:
    """Return the sum of the elements of `vector`."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _emit_sum(builder, cgutils.unpack_tuple(builder, arguments[0]))

    return types.float32(vector), emit_code


@intrinsic
def compute_threshold_mask(_: Any, vector: Any, threshold: Any) -> Any:
    """Return an int64 whose bit i is set if `vector[i] >= threshold`. The width is at most SEGMENT_SIZE."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        mask = I64(0)
        thresholds = emit_splat(builder, arguments[1])
        for index, subvector in enumerate(cgutils.unpack_tuple(builder, arguments[0])):
            bits = builder.bitcast(builder.fcmp_ordered(">=", subvector, thresholds), ir.IntType(LANES))
            mask = builder.or_(mask, builder.shl(builder.zext(bits, I64), I64(index * LANES)))
        return mask

    return types.int64(vector, types.float32), emit_code


@intrinsic
def count_trailing_zeros(_: Any, mask: Any) -> Any:
    """Return the index of the lowest set bit of `mask`, which must not be 0."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], cgutils.true_bit)

    return mask(mask), emit_code


def _register_operator(operation: Any, instruction: str) -> None:
    @type_callable(operation)
    def infer_type(_: Any) -> Any:
        return lambda left, right: right if isinstance(right, Vector) else None

    @lower_builtin(operation, Vector, Vector)
    @lower_builtin(operation, types.Number, Vector)
    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        right = cgutils.unpack_tuple(builder, arguments[1])
        if isinstance(signature.args[0], Vector):
            left = cgutils.unpack_tuple(builder, arguments[0])
        else:
            scalar = context.cast(builder, arguments[0], signature.args[0], types.float32)
            left = [emit_splat(builder, scalar)] * len(right)
        emit_instruction = getattr(builder, instruction)
        results = [emit_instruction(*operands, flags=FAST_MATH_FLAGS) for operands in zip(left, right, strict=True)]
        return cgutils.pack_array(builder, results)


_register_operator(operator.add, "fadd")
_register_operator(operator.sub, "fsub")
_register_operator(operator.mul, "fmul")
_register_operator(operator.truediv, "fdiv")
