"""LLVM operations that numba does not expose: prefetch, vector loads and stores, and branchless select.

They can be called only from kernels, without the first parameter, and they do not check bounds.
"""

from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

LANE_COUNT = 16  # values per vector operation; most auctions have no more candidates than this


def _get_row_address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    array_type, row_type = signature.args[:2]
    array = context.make_array(array_type)(context, builder, arguments[0])
    index = [context.cast(builder, arguments[1], row_type, types.intp)]
    index += [context.get_constant(types.intp, 0)] * (array_type.ndim - 1)
    return cgutils.get_item_pointer(context, builder, array_type, array, index)


@intrinsic
def prefetch_row(_: Any, array: Any, row: Any) -> Any:
    """Start loading `array[row]` into the CPU cache. `row` may be out of bounds."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = builder.bitcast(_get_row_address(context, builder, signature, arguments), cgutils.voidptr_t)
        function_type = ir.FunctionType(ir.VoidType(), [address.type, *[cgutils.int32_t] * 3])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        read_access, max_locality, data_cache = map(cgutils.int32_t, (0, 3, 1))
        builder.call(function, [address, read_access, max_locality, data_cache])

    return types.void(array, row), generate_code


def _emit_row_store(context: Any, builder: Any, signature: Any, arguments: Any, *, accumulate: bool) -> None:
    values = cgutils.unpack_tuple(builder, arguments[2])
    vector_type = ir.VectorType(ir.DoubleType(), len(values))
    vector = vector_type(ir.Undefined)
    for lane, value in enumerate(values):
        vector = builder.insert_element(vector, value, cgutils.int32_t(lane))
    address = _get_row_address(context, builder, signature, arguments)
    address = builder.bitcast(address, vector_type.as_pointer())
    if accumulate:
        vector = builder.fadd(builder.load(address, align=8, typ=vector_type), vector)
    builder.store(vector, address, align=8)


@intrinsic
def set_row(_: Any, array: Any, row: Any, values: Any) -> Any:
    """Do `array[row, :len(values)] = values` as one vector store. `array` is float64, in C order."""
    return types.void(array, row, values), partial(_emit_row_store, accumulate=False)


@intrinsic
def add_to_row(_: Any, array: Any, row: Any, values: Any) -> Any:
    """Do `array[row, :len(values)] += values` as one vector addition. `array` is float64, in C order."""
    return types.void(array, row, values), partial(_emit_row_store, accumulate=True)


@intrinsic
def select_branchless(_: Any, condition: Any, if_true: Any, if_false: Any) -> Any:
    """Return `if_true if condition else if_false`, marked unpredictable so that LLVM emits no branch."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        selected = builder.select(*arguments)
        selected.set_metadata("unpredictable", builder.module.add_metadata([]))
        return selected

    value_type = types.unliteral(if_true)
    return value_type(types.boolean, value_type, value_type), generate_code


def _emit_broadcast(builder: Any, value: Any) -> Any:
    undefined = ir.VectorType(value.type, LANE_COUNT)(ir.Undefined)
    vector = builder.insert_element(undefined, value, cgutils.int32_t(0))
    return builder.shuffle_vector(vector, vector, ir.VectorType(cgutils.int32_t, LANE_COUNT)([0] * LANE_COUNT))


@intrinsic
def fill_lanes(_: Any, array: Any, start: Any, value: Any) -> Any:
    """Do `array[start : start + LANE_COUNT] = value` as one vector store. `array` is float64."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        vector = _emit_broadcast(builder, arguments[2])
        address = _get_row_address(context, builder, signature, arguments)
        builder.store(vector, builder.bitcast(address, vector.type.as_pointer()), align=8)

    return types.void(array, start, types.float64), generate_code


@intrinsic
def find_first_max(_: Any, array: Any, start: Any, count: Any) -> Any:
    """Return the maximum of `array[start : start + min(count, LANE_COUNT)]` and its first index in the slice.

    `array` is int64, the slice has no negative value, and LANE_COUNT values must be readable from `start`.
    """

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        int64, lane_mask_type = ir.IntType(64), ir.IntType(LANE_COUNT)
        vector_type = ir.VectorType(int64, LANE_COUNT)
        address = _get_row_address(context, builder, signature, arguments)
        vector = builder.load(builder.bitcast(address, vector_type.as_pointer()), align=8, typ=vector_type)
        lanes = vector_type(list(range(LANE_COUNT)))
        is_in_slice = builder.icmp_signed("<", lanes, _emit_broadcast(builder, arguments[2]))
        values = builder.select(is_in_slice, vector, vector_type([0] * LANE_COUNT))
        reduce_max = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(int64, [vector_type]), f"llvm.vector.reduce.smax.v{LANE_COUNT}i64"
        )
        maximum = builder.call(reduce_max, [values])
        is_maximum = builder.icmp_signed("==", values, _emit_broadcast(builder, maximum))
        lane = builder.cttz(builder.bitcast(is_maximum, lane_mask_type), cgutils.true_bit)
        return context.make_tuple(builder, signature.return_type, [maximum, builder.zext(lane, int64)])

    return types.UniTuple(types.int64, 2)(array, start, types.int64), generate_code
