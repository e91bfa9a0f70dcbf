"""Compiling and launching kernels, and the shapes of launches.

CuPy passes arguments by position and checks none, so a wrong type would silently corrupt memory. This module reads
each kernel's declaration from its source, takes the arguments by name, and checks them.
"""

import re
from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

import cupy
import numpy as np

from gpuboost.array_types import Array, HostArray
from gpuboost.kernels.blocks import divide_rounding_up
from gpuboost.kernels.cuda.declarations import SCALARS, STRUCTS, VECTORS
from gpuboost.kernels.cuda.source import OPTIONS, Definition, assemble

# Its groups are a kernel's name and the text of its parameters.
DECLARATION = re.compile(r"__global__ void\s+(?:__launch_bounds__\([^)]*\)\s+)?(\w+)\((.*?)\)\s*\{", re.DOTALL)
PARAMETER = re.compile(r"(?:const )?(?P<type>\w+)(?P<star>\*?) (?:__restrict__ )?(?P<name>\w+)")
COMMENT = re.compile(r"//.*")

DEFAULT_SHARED_BYTES = 48 * 1024  # A kernel must ask for more than this before its launch.
MAX_GRID_HEIGHT = 65_535  # CUDA's limit on the second axis
BLOCKS_PER_PROCESSOR = 8  # enough to keep a processor busy
NULL_POINTER = np.uint64(0)


class Records(NamedTuple):
    """An array of structs on the device, for which CuPy has no dtype."""

    memory: Array  # uint8
    dtype: np.dtype[Any]

    @classmethod
    def zeros(cls, length: int, dtype: np.dtype[Any]) -> "Records":
        return cls(cupy.zeros(int(length) * dtype.itemsize, np.uint8), dtype)

    @classmethod
    def upload(cls, records: HostArray) -> "Records":
        return cls(cupy.asarray(records.view(np.uint8)), records.dtype)

    def part(self, records: slice) -> "Records":
        """A view of the records from the slice's start up to its stop."""
        size = self.dtype.itemsize
        return Records(self.memory[records.start * size : records.stop * size], self.dtype)

    def download(self, length: int) -> HostArray:
        """Wait for the work so far, and copy the first `length` records to the host."""
        return self.memory[: length * self.dtype.itemsize].get().view(self.dtype)


def clear(array: Array) -> None:
    """Queue the zeroing of a contiguous array. Unlike `fill`, this needs no kernel that CuPy would have to compile."""
    if array.nbytes:
        array.data.memset_async(0, array.nbytes, cupy.cuda.get_current_stream())


class Parameter(NamedTuple):
    name: str
    dtype: np.dtype[Any]  # of a pointer, that of what it points to
    is_pointer: bool


def parse_parameters(text: str, types: Mapping[str, Any]) -> list[Parameter]:
    """The parameters between a declaration's parentheses. `types` has the dtype for each name of a C++ type."""
    parameters = []
    for declared in COMMENT.sub("", text).split(","):
        match = PARAMETER.fullmatch(declared.strip())
        if match is None:
            raise ValueError(f"A kernel's parameter must read `[const] type[*] [__restrict__] name`: {declared!r}.")
        parameters.append(Parameter(match["name"], types[match["type"]], is_pointer=match["star"] == "*"))
    return parameters


class Kernel:
    """A compiled kernel, with the parameters that its source declares."""

    def __init__(self, function: cupy.RawKernel, name: str, parameters: list[Parameter]) -> None:
        self.function = function
        self.name = name
        self.parameters = parameters

    def launch(self, grid: tuple[int, ...], threads: int, values: Mapping[str, Any], shared_bytes: int = 0) -> None:
        """Queue the kernel on the current stream, with `threads` in each block of the grid.

        Each argument is taken from `values` by its parameter's name, and other entries are ignored.
        """
        arguments = tuple(self.convert(values[parameter.name], parameter) for parameter in self.parameters)
        if any(length > MAX_GRID_HEIGHT for length in grid[1:]):
            raise ValueError(f"{self.name} cannot be launched on a grid of {grid} blocks.")
        if shared_bytes > DEFAULT_SHARED_BYTES:
            self.function.max_dynamic_shared_size_bytes = shared_bytes
        self.function(tuple(map(int, grid)), (threads,), arguments, shared_mem=shared_bytes)

    def convert(self, value: Any, parameter: Parameter) -> Any:
        """The argument as CuPy takes it.

        A pointer takes a CuPy array, `Records` or None. A struct by value takes a host array of one record.
        """
        dtype = parameter.dtype
        is_scalar = not parameter.is_pointer and dtype.names is None
        if is_scalar and dtype.kind == "f":
            return dtype.type(value)
        if is_scalar:
            return dtype.type(int(value))  # NumPy refuses a Python integer that does not fit.
        if value is None:
            return NULL_POINTER
        array = value.memory if isinstance(value, Records) else value
        array_type = cupy.ndarray if parameter.is_pointer else np.ndarray
        # CUDA's 64-bit atomics are unsigned, but they add signed integers just as well.
        is_signed_for_unsigned = value.dtype == np.int64 and dtype == np.uint64
        has_right_dtype = value.dtype == dtype or is_signed_for_unsigned
        if not (isinstance(array, array_type) and has_right_dtype and array.flags.c_contiguous):
            raise TypeError(f"{self.name} needs `{parameter.name}` as a contiguous array of {dtype}.")
        return array


@cache
def _compile(device: int, file: str, variant: tuple[tuple[str, Definition], ...]) -> dict[str, Kernel]:
    """A module belongs to the device that was current when it was loaded, so `device` is part of the cache's key."""
    source = assemble(file, dict(variant))
    module = cupy.RawModule(code=source, options=OPTIONS)
    types = {**SCALARS, **VECTORS, **STRUCTS, **dict(variant)}
    kernels = {}
    for name, parameters in DECLARATION.findall(source):
        kernels[name] = Kernel(module.get_function(name), name, parse_parameters(parameters, types))
    return kernels


def load_kernels(file: str, **variant: Any) -> dict[str, Kernel]:
    """A file's kernels by name, compiled for the current device. The file's opening says what a variant must set."""
    return _compile(cupy.cuda.Device().id, file, tuple(variant.items()))


class Shapes(NamedTuple):
    """Launch shapes. No result depends on them."""

    processors: int  # the card's streaming multiprocessors
    shared_bytes: int  # the most that one block may ask for
    row_threads: int = 256  # in a block of a kernel that goes over rows
    histogram_threads: int = 1024
    choose_threads: int = 256
    min_share: int = 512  # the fewest rows that make a histogram block's flush worthwhile
    hot_cells: int = 8192  # the most sparse cells that a histogram block sums in shared memory
    search_blocks: int = 16  # of one warp each, that keep a processor busy
    # A GPU that drives a display kills a kernel after two seconds. These bound one launch of prediction or SHAP, in
    # steps from node to node, so that it should take a small part of that even where float64 is slow.
    steps_per_processor: int = 1 << 24
    steps_per_thread: int = 1 << 17

    def blocks(self, n_items: int, per_block: int, grid_height: int = 1) -> int:
        """The length of a grid's first axis, for a kernel whose blocks loop until all items are done.

        It is what the items need at `per_block` each, but no more than fills the device.
        """
        needed = divide_rounding_up(n_items, per_block)
        filling = divide_rounding_up(BLOCKS_PER_PROCESSOR * self.processors, grid_height)
        return max(min(needed, filling), 1)


def launch_on_items(kernel: Kernel, n_items: int, values: Mapping[str, Any], shapes: Shapes) -> None:
    """Launch a kernel whose threads take one item at a time, until all are done."""
    kernel.launch((shapes.blocks(n_items, shapes.row_threads),), shapes.row_threads, values)


@cache
def device_shapes(index: int) -> Shapes:
    attributes = cupy.cuda.Device(index).attributes
    return Shapes(attributes["MultiProcessorCount"], attributes["MaxSharedMemoryPerBlockOptin"])
