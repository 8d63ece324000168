"""SIMD vectors of eight floats, for loops too short for the compiler to vectorise automatically.

LLVM maps the type onto the processor's vector registers. Arrays used with it come from
`allocate_padded`, so that the last, partly used vector of a row is within the row's memory.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic, models, register_model

LANE_COUNT = 8
_LLVM_VECTOR = ir.VectorType(ir.DoubleType(), LANE_COUNT)
_FASTMATH_FLAGS = ("contract", "reassoc", "nsz")


def allocate_padded(*shape: int) -> np.ndarray:
    """Return zeros of `shape`, with rows aligned to cache lines and padded to whole SIMD vectors.

    Each row has at least one padding entry. An odd number of vectors per row prevents the entries
    of a column from mapping to the same cache set.
    """
    vector_count = (shape[-1] // LANE_COUNT + 1) | 1
    element_count = vector_count * LANE_COUNT
    for extent in shape[:-1]:
        element_count *= extent
    buffer = np.zeros(element_count + LANE_COUNT)
    start = -buffer.__array_interface__["data"][0] // 8 % LANE_COUNT
    return buffer[start : start + element_count].reshape(*shape[:-1], vector_count * LANE_COUNT)


class _SimdVectorType(types.Type):
    def __init__(self) -> None:
        super().__init__(name="SimdVector")


@register_model(_SimdVectorType)
class _SimdVectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _LLVM_VECTOR)


_SIMD_VECTOR = _SimdVectorType()


def _emit_address(context: Any, builder: Any, row_type: Any, row: Any, start: Any) -> Any:
    data = context.make_array(row_type)(context, builder, row).data
    return builder.bitcast(builder.gep(data, [start]), _LLVM_VECTOR.as_pointer())


def _emit_broadcast(builder: Any, scalar: Any) -> Any:
    initial_vector = ir.Constant(ir.VectorType(scalar.type, LANE_COUNT), None)
    shuffle_mask = ir.Constant(ir.VectorType(ir.IntType(32), LANE_COUNT), None)
    first_lane = builder.insert_element(initial_vector, scalar, ir.IntType(32)(0))
    return builder.shuffle_vector(first_lane, first_lane, shuffle_mask)


def _emit_call(builder: Any, name: str, return_type: Any, *arguments: Any, **options: Any) -> Any:
    signature = ir.FunctionType(return_type, [value.type for value in arguments])
    function = cgutils.get_or_insert_function(builder.module, signature, f"{name}.v{LANE_COUNT}f64")
    return builder.call(function, arguments, **options)


def _load_vector(_: Any, row: Any, start: Any) -> Any:
    """Return `row[start : start + LANE_COUNT]`."""

    def generate_code(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return builder.load(_emit_address(context, builder, row, *arguments), align=8)

    return _SIMD_VECTOR(row, types.intp), generate_code


def _store_vector(_: Any, row: Any, start: Any, vector: Any) -> Any:
    """Set `row[start : start + LANE_COUNT]` to `vector`."""

    def generate_code(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        builder.store(arguments[2], _emit_address(context, builder, row, *arguments[:2]), align=8)
        return context.get_dummy_value()

    return types.none(row, types.intp, _SIMD_VECTOR), generate_code


def _broadcast_scalar(_: Any, value: Any) -> Any:
    """Return a vector with `value` in every lane."""
    return _SIMD_VECTOR(types.float64), lambda _, builder, __, arguments: _emit_broadcast(
        builder, arguments[0]
    )


def _multiply_vectors(_: Any, x: Any, y: Any) -> Any:
    """Return `x * y`."""
    return _SIMD_VECTOR(x, y), lambda _, builder, __, arguments: builder.fmul(
        *arguments, flags=_FASTMATH_FLAGS
    )


def _add_vectors(_: Any, x: Any, y: Any) -> Any:
    """Return `x + y`."""
    return _SIMD_VECTOR(x, y), lambda _, builder, __, arguments: builder.fadd(
        *arguments, flags=_FASTMATH_FLAGS
    )


def _divide_vectors(_: Any, x: Any, y: Any) -> Any:
    """Return `x / y`."""
    return _SIMD_VECTOR(x, y), lambda _, builder, __, arguments: builder.fdiv(*arguments)


def _multiply_add(_: Any, x: Any, y: Any, addend: Any) -> Any:
    """Return `x * y + addend`."""

    def generate_code(_: Any, builder: Any, __: Any, arguments: Any) -> Any:
        product = builder.fmul(*arguments[:2], flags=_FASTMATH_FLAGS)
        return builder.fadd(product, arguments[2], flags=_FASTMATH_FLAGS)

    return _SIMD_VECTOR(x, y, addend), generate_code


def _select_where_greater(_: Any, x: Any, y: Any, if_true: Any, if_false: Any) -> Any:
    """Return `where(x > y, if_true, if_false)`."""
    return _SIMD_VECTOR(x, y, if_true, if_false), lambda _, builder, __, arguments: builder.select(
        builder.fcmp_ordered(">", *arguments[:2]), *arguments[2:]
    )


def _compute_abs(_: Any, x: Any) -> Any:
    """Return `abs(x)`."""
    return _SIMD_VECTOR(x), lambda _, builder, __, arguments: _emit_call(
        builder, "llvm.fabs", _LLVM_VECTOR, *arguments
    )


def _clip_negatives(_: Any, x: Any) -> Any:
    """Return `max(x, 0)`."""

    def generate_code(_: Any, builder: Any, __: Any, arguments: Any) -> Any:
        zero_vector = ir.Constant(_LLVM_VECTOR, None)
        return builder.select(
            builder.fcmp_ordered(">", arguments[0], zero_vector), arguments[0], zero_vector
        )

    return _SIMD_VECTOR(x), generate_code


def _mask_tail(_: Any, lane_count: Any, x: Any) -> Any:
    """Return `x` with zeros from lane `lane_count` on."""

    def generate_code(_: Any, builder: Any, __: Any, arguments: Any) -> Any:
        lane_indices = ir.Constant(
            ir.VectorType(arguments[0].type, LANE_COUNT), list(range(LANE_COUNT))
        )
        is_in_range = builder.icmp_signed("<", lane_indices, _emit_broadcast(builder, arguments[0]))
        return builder.select(is_in_range, arguments[1], ir.Constant(_LLVM_VECTOR, None))

    return _SIMD_VECTOR(types.intp, x), generate_code


def _sum_lanes(_: Any, x: Any) -> Any:
    """Return the sum of the lanes of `x`."""

    def generate_code(_: Any, builder: Any, __: Any, arguments: Any) -> Any:
        zero = ir.DoubleType()(0.0)
        return _emit_call(
            builder,
            "llvm.vector.reduce.fadd",
            zero.type,
            zero,
            *arguments,
            fastmath=_FASTMATH_FLAGS,
        )

    return types.float64(x), generate_code


load_vector: Any = intrinsic(_load_vector)
store_vector: Any = intrinsic(_store_vector)
broadcast_scalar: Any = intrinsic(_broadcast_scalar)
multiply_vectors: Any = intrinsic(_multiply_vectors)
add_vectors: Any = intrinsic(_add_vectors)
divide_vectors: Any = intrinsic(_divide_vectors)
multiply_add: Any = intrinsic(_multiply_add)
select_where_greater: Any = intrinsic(_select_where_greater)
compute_abs: Any = intrinsic(_compute_abs)
clip_negatives: Any = intrinsic(_clip_negatives)
mask_tail: Any = intrinsic(_mask_tail)
sum_lanes: Any = intrinsic(_sum_lanes)
