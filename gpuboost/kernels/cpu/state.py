"""A fit's arrays behind one pointer, so that every operation has the signature `(state, thread)`.

Compiled code reads `state.name` from a table of addresses and shapes.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numba import cfunc, from_dtype, types
from numba.core.typing.templates import AttributeTemplate
from numba.extending import infer_getattr, lower_getattr_generic, models, register_model
from numba.np.arrayobj import populate_array

from gpuboost.array_types import HostArray
from gpuboost.exact import hashing
from gpuboost.kernels import tree_builder
from gpuboost.kernels.cpu.compiler import compile_cached, helper
from gpuboost.kernels.cpu.intrinsics import INT64
from gpuboost.kernels.records import LoopState, Node, Settings, Split, Task, TreeState

State = Any
Operation = Callable[[State, int], None]

# Each array's type and number of axes. `workspace.py` says what they hold.
ARRAYS: dict[str, tuple[Any, int]] = {
    "settings": (Settings.struct, 1),
    "loop_state": (LoopState.struct, 1),
    "tree_state": (TreeState.struct, 1),
    "nodes": (Node.struct, 2),
    "splits": (Split.struct, 2),
    "candidates": (Split.struct, 2),
    "tasks": (Task.struct, 1),
    "queue": ("i4", 1),
    "chosen": ("i4", 1),
    "buckets": ("i8", 4),
    "team": ("i8", 1),
    "by_tile": ("u1", 3),
    "columns_memory": ("u1", 1),
    "column_starts": ("i8", 1),
    "row_stride": ("u8", 1),
    "row_numbers": ("i8", 1),
    "bin_counts": ("i8", 1),
    "categorical": ("?", 1),
    "monotone": ("i4", 1),
    "interaction_sets": ("u4", 2),
    "parameters": ("f8", 1),
    "integer_weights": ("i8", 1),
    "residuals": ("f8", 1),
    "residual_weights": ("i8", 1),
    "target": ("f8", 2),
    "weight": ("f4", 1),
    "scores": ("f8", 2),
    "derivatives": ("f4", 2),
    "draw_limits": ("i8", 1),
    "draws": ("u1", 1),
    "columns": ("i8", 1),
    "positions": ("i8", 1),
    "tile_offsets": ("i8", 1),
    "tile_starts": ("i8", 1),
    "shards": ("i8", 2),
    "order": ("u4", 2),
    "bounds": ("u4", 3),
    "exponents": ("i8", 4),
    "count_bits": ("i8", 1),
    "pool": ("i8", 4),
    "flushes": ("i8", 2),
    "cells": ("i8", 2),
    "block_rows": ("u4", 2),
    "block_tiles": ("u1", 2),
    "block_values": ("i8", 2),
    "block_peaks": ("f8", 3),
    "block_terms": ("f4", 3),
    "own_buckets": ("i8", 3),
    "levels": ("i8", 2),
    "ratios": ("f8", 2),
    "sides": ("u1", 2),
}
TABLE_WIDTH = 5  # an address, and up to four lengths


def make_table(owner: object) -> HostArray:
    """The table of an object's arrays, which must outlive it."""
    table = np.zeros((len(ARRAYS), TABLE_WIDTH), np.int64)
    for entry, (name, (dtype, n_axes)) in zip(table, ARRAYS.items(), strict=True):
        array = getattr(owner, name)
        if array.dtype != dtype or array.ndim != n_axes or not array.flags.c_contiguous:
            raise TypeError(f"{name} must be a contiguous {n_axes}-D array of {np.dtype(dtype)}.")
        entry[: 1 + n_axes] = array.ctypes.data, *array.shape
    return table


class StateType(types.Opaque):
    pass


register_model(StateType)(models.OpaqueModel)
STATE = StateType("gpuboost_state")


def array_type(name: str) -> Any:
    dtype, n_axes = ARRAYS[name]
    return types.Array(from_dtype(np.dtype(dtype)), n_axes, "C")


@infer_getattr
class StateAttributes(AttributeTemplate):
    key = StateType

    def generic_resolve(self, state: Any, name: str) -> Any:
        return array_type(name)


@lower_getattr_generic(StateType)
def read_array(context: Any, builder: Any, state_type: Any, table: Any, name: str) -> Any:
    dtype, n_axes = ARRAYS[name]
    words, first = builder.bitcast(table, INT64.as_pointer()), list(ARRAYS).index(name) * TABLE_WIDTH
    address, *shape = (builder.load(builder.gep(words, [INT64(first + k)])) for k in range(1 + n_axes))
    for load in (address, *shape):  # so that loops need not read the table again after each store
        load.set_metadata("invariant.load", builder.module.add_metadata([]))
    strides = [INT64(np.dtype(dtype).itemsize)]
    for length in reversed(shape[1:]):
        strides.insert(0, builder.mul(strides[0], length))
    array = context.make_array(array_type(name))(context, builder)
    data = builder.inttoptr(address, array.data.type)
    populate_array(array, data=data, shape=shape, strides=strides, itemsize=strides[-1], meminfo=None)
    return array._getvalue()


@cache
def compile_operation(operation: Operation) -> Any:
    """An object that keeps the machine code alive, and whose `address` is its entry."""
    return compile_cached(cfunc, operation, types.void(STATE, types.int64))


for _module in (hashing, tree_builder):
    for _function in list(vars(_module).values()):
        if isinstance(_function, type(make_table)) and _function.__module__ == _module.__name__:
            helper(_function)
