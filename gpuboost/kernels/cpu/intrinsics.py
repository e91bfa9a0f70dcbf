"""Machine operations that Numba's Python cannot spell.

Numba calls an intrinsic at compile time, with its typing context and the types of the arguments. The intrinsic returns
its signature and a function that emits LLVM instructions. Compiled code calls it without that first parameter.
An array's index is a flat one here, and is not checked.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Context, Signature
from numba.extending import intrinsic

BYTE = ir.IntType(8)
INT32 = ir.IntType(32)
INT64 = ir.IntType(64)

Arguments = Sequence[ir.Value]
Definition = tuple[Signature, Callable[[BaseContext, ir.IRBuilder, Signature, Arguments], ir.Value]]


def first_address(context: BaseContext, builder: ir.IRBuilder, array_type: types.Array, array: ir.Value) -> ir.Value:
    return context.make_array(array_type)(context, builder, array).data


def element_address(
    context: BaseContext, builder: ir.IRBuilder, array_type: types.Array, array: ir.Value, index: ir.Value
) -> ir.Value:
    return builder.gep(first_address(context, builder, array_type, array), [index])


def make_atomic(operation: str) -> Any:
    """An intrinsic `(array, index, value)` that updates an int64 atomically, and returns what it was before."""

    def update(_: Context, array_type: types.Array, index_type: types.Type, value_type: types.Type) -> Definition:
        def emit(context: BaseContext, builder: ir.IRBuilder, _: Signature, arguments: Arguments) -> ir.Value:
            array, index, value = arguments
            address = element_address(context, builder, array_type, array, index)
            return builder.atomic_rmw(operation, address, value, "acq_rel")

        return types.int64(array_type, types.intp, types.int64), emit

    return intrinsic(update)


atomic_add = make_atomic("add")
atomic_max = make_atomic("max")
atomic_swap = make_atomic("xchg")


@intrinsic
def atomic_load(_: Context, array_type: types.Array, index_type: types.Type) -> Definition:
    """Read an int64, and see all that was written before the atomic update that left it."""

    def emit(context: BaseContext, builder: ir.IRBuilder, _: Signature, arguments: Arguments) -> ir.Value:
        array, index = arguments
        return builder.load_atomic(element_address(context, builder, array_type, array, index), "acquire", align=8)

    return types.int64(array_type, types.intp), emit


@intrinsic
def yield_processor(_: Context) -> Definition:
    """Let the operating system run another thread on this core."""

    def emit(context: BaseContext, builder: ir.IRBuilder, _: Signature, arguments: Arguments) -> None:
        name = "SwitchToThread" if sys.platform == "win32" else "sched_yield"
        function = cgutils.get_or_insert_function(builder.module, ir.FunctionType(INT32, []), name)
        builder.call(function, [])

    return types.void(), emit


@intrinsic
def call_operation(
    _: Context, address_type: types.Type, table_type: types.Array, thread_type: types.Type
) -> Definition:
    """Call a compiled `operation(state, thread)` by its address, given the state's table."""

    def emit(context: BaseContext, builder: ir.IRBuilder, _: Signature, arguments: Arguments) -> None:
        address, table, thread = arguments
        function_type = ir.FunctionType(ir.VoidType(), [BYTE.as_pointer(), INT64])
        state = builder.bitcast(first_address(context, builder, table_type, table), BYTE.as_pointer())
        builder.call(builder.inttoptr(address, function_type.as_pointer()), [state, thread])

    return types.void(types.int64, table_type, types.int64), emit


@intrinsic
def prefetch(_: Context, array_type: types.Array, index_type: types.Type) -> Definition:
    """Start to load an element into the cache. The index may lie outside the array."""

    def emit(context: BaseContext, builder: ir.IRBuilder, _: Signature, arguments: Arguments) -> None:
        array, index = arguments
        address = builder.bitcast(element_address(context, builder, array_type, array, index), BYTE.as_pointer())
        function_type = ir.FunctionType(ir.VoidType(), [address.type, INT32, INT32, INT32])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        for_reading = INT32(0)
        into_all_cache_levels = INT32(3)
        as_data = INT32(1)
        builder.call(function, [address, for_reading, into_all_cache_levels, as_data])

    return types.void(array_type, types.intp), emit


@intrinsic
def float_bits(_: Context, value_type: types.Type) -> Definition:
    """A float32's bits, as a non-negative int64."""

    def emit(context: BaseContext, builder: ir.IRBuilder, _: Signature, arguments: Arguments) -> ir.Value:
        (value,) = arguments
        return builder.zext(builder.bitcast(value, INT32), INT64)

    return types.int64(types.float32), emit


@intrinsic
def double_bits(_: Context, value_type: types.Type) -> Definition:
    """A float64's bits as an int64. That is negative for a negative value, and else rises with the value."""

    def emit(context: BaseContext, builder: ir.IRBuilder, _: Signature, arguments: Arguments) -> ir.Value:
        (value,) = arguments
        return builder.bitcast(value, INT64)

    return types.int64(types.float64), emit


@intrinsic
def round_to_integer(_: Context, value_type: types.Type) -> Definition:
    """`int(np.rint(value))` for a float32, in one instruction."""

    def emit(context: BaseContext, builder: ir.IRBuilder, _: Signature, arguments: Arguments) -> ir.Value:
        function_type = ir.FunctionType(INT64, [ir.FloatType()])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.llrint.i64.f32")
        return builder.call(function, arguments)

    return types.int64(types.float32), emit


@intrinsic
def lowest_bit(_: Context, bits_type: types.Type) -> Definition:
    """The position of the lowest bit that is set in a uint64, which must not be zero."""

    def emit(context: BaseContext, builder: ir.IRBuilder, _: Signature, arguments: Arguments) -> ir.Value:
        (bits,) = arguments
        zero_is_ruled_out = ir.IntType(1)(1)
        return builder.cttz(bits, zero_is_ruled_out)

    return types.int64(types.uint64), emit


@intrinsic
def count_bits_set(_: Context, bits_type: types.Type) -> Definition:
    """How many bits of a uint64 are set."""

    def emit(context: BaseContext, builder: ir.IRBuilder, _: Signature, arguments: Arguments) -> ir.Value:
        (bits,) = arguments
        return builder.ctpop(bits)

    return types.int64(types.uint64), emit


@intrinsic
def add_two_words(
    _: Context, array_type: types.Array, index_type: types.Type, first_type: types.Type, second_type: types.Type
) -> Definition:
    """Add two numbers to the two int64 from an index on, with one vector add."""

    def emit(context: BaseContext, builder: ir.IRBuilder, _: Signature, arguments: Arguments) -> None:
        array, index, first, second = arguments
        pair_type = ir.VectorType(INT64, 2)
        pair = builder.insert_element(builder.insert_element(pair_type(None), first, INT32(0)), second, INT32(1))
        address = builder.bitcast(element_address(context, builder, array_type, array, index), pair_type.as_pointer())
        builder.store(builder.add(builder.load(address, align=8), pair), address, align=8)

    return types.void(array_type, types.intp, types.int64, types.int64), emit
