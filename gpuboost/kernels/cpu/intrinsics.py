"""Machine operations that Numba's Python cannot spell. Each takes Numba types and returns a code generator."""

import sys
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from gpuboost.kernels.records import N_BINS

BYTE, INT32, INT64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)
TILE_BYTES = 32


def _data(context: Any, builder: Any, signature: Any, arguments: Any, position: int) -> Any:
    """The address of an array argument's first element."""
    return context.make_array(signature.args[position])(context, builder, arguments[position]).data


def _element(context: Any, builder: Any, signature: Any, arguments: Any, position: int = 0) -> Any:
    """The address of an array argument's element, whose flat index is the next argument."""
    return builder.gep(_data(context, builder, signature, arguments, position), [arguments[position + 1]])


def _atomic(operation: str) -> Any:
    """An operation on an array's int64 that returns its old value."""

    def update(_: Any, array: Any, index: Any, value: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            address = _element(context, builder, signature, arguments)
            return builder.atomic_rmw(operation, address, arguments[2], "acq_rel")

        return types.int64(array, types.intp, types.int64), emit

    return intrinsic(update)


atomic_add, atomic_max, atomic_swap = _atomic("add"), _atomic("max"), _atomic("xchg")


@intrinsic
def atomic_load(_: Any, array: Any, index: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load_atomic(_element(context, builder, signature, arguments), "acquire", 8)

    return types.int64(array, types.intp), emit


@intrinsic
def yield_processor(_: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        name = "SwitchToThread" if sys.platform == "win32" else "sched_yield"
        builder.call(cgutils.get_or_insert_function(builder.module, ir.FunctionType(INT32, []), name), [])

    return types.void(), emit


@intrinsic
def call_operation(_: Any, address: Any, table: Any, thread: Any) -> Any:
    """Call a compiled `operation(state, thread)` by its address."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        function_type = ir.FunctionType(ir.VoidType(), [BYTE.as_pointer(), INT64])
        state = builder.bitcast(_data(context, builder, signature, arguments, 1), BYTE.as_pointer())
        builder.call(builder.inttoptr(arguments[0], function_type.as_pointer()), [state, arguments[2]])

    return types.void(types.int64, table, types.int64), emit


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = builder.bitcast(_element(context, builder, signature, arguments), BYTE.as_pointer())
        function_type = ir.FunctionType(ir.VoidType(), [address.type, INT32, INT32, INT32])
        hint = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        builder.call(hint, [address, INT32(0), INT32(3), INT32(1)])

    return types.void(array, types.intp), emit


@intrinsic
def float_bits(_: Any, value: Any) -> Any:
    """A float32's bits, as a non-negative int64."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.zext(builder.bitcast(arguments[0], INT32), INT64)

    return types.int64(types.float32), emit


@intrinsic
def copy_tile(_: Any, target: Any, target_index: Any, source: Any, source_index: Any) -> Any:
    """Copy TILE_BYTES bytes."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer_type = ir.VectorType(BYTE, TILE_BYTES).as_pointer()
        to, start = (builder.bitcast(_element(context, builder, signature, arguments, k), pointer_type) for k in (0, 2))
        builder.store(builder.load(start, align=1), to, align=1)

    return types.void(target, types.intp, source, types.intp), emit


@intrinsic(prefer_literal=True)
def add_to_cells(_: Any, cells: Any, tiles: Any, offsets: Any, values: Any, n_rows: Any, group: Any, words: Any) -> Any:
    """For `group` features, add each row's value of `words` int64s to the cell of its bin, in one vector add.

    Row i's bin for feature k is `tiles[i * TILE_BYTES + offsets[k]]`. `cells` is [feature, bin, word].
    """

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        cell_type = INT64 if words.literal_value == 1 else ir.VectorType(INT64, words.literal_value)
        first_cell, first_tile, first_offset, first_value = (
            _data(context, builder, signature, arguments, position) for position in range(4)
        )
        first_cell, first_value = (builder.bitcast(each, cell_type.as_pointer()) for each in (first_cell, first_value))
        places = [builder.load(builder.gep(first_offset, [INT64(k)])) for k in range(group.literal_value)]
        with cgutils.for_range(builder, arguments[4]) as loop:
            value = builder.load(builder.gep(first_value, [loop.index]), align=8)
            tile = builder.gep(first_tile, [builder.mul(loop.index, INT64(TILE_BYTES))])
            for feature, place in enumerate(places):
                bin_number = builder.zext(builder.load(builder.gep(tile, [place])), INT64)
                cell = builder.gep(first_cell, [builder.add(bin_number, INT64(feature * N_BINS))])
                builder.store(builder.add(builder.load(cell, align=8), value), cell, align=8)

    return types.void(cells, tiles, offsets, values, types.intp, group, words), emit
