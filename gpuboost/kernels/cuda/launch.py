"""The one way to launch a kernel. CuPy checks no argument, so this reads each kernel's own declaration."""

import re
from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

import cupy
import numpy as np

from gpuboost.array_types import Array, HostArray
from gpuboost.kernels.cuda.source import OPTIONS, SCALARS, STRUCTS, VECTORS, assemble

DECLARATION = re.compile(r"__global__ void\s+(?:__launch_bounds__\([^)]*\)\s+)?(\w+)\(([^)]*)\)")
PARAMETER = re.compile(r"(?:const )?(\w+)(\*?) (?:__restrict__ )?(\w+)")
DEFAULT_SHARED_BYTES = 48 * 1024
MAX_GRID_HEIGHT = 65_535  # CUDA's limit on the second axis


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
        size = self.dtype.itemsize
        return Records(self.memory[records.start * size : records.stop * size], self.dtype)

    def download(self, length: int) -> HostArray:
        return self.memory[: length * self.dtype.itemsize].get().view(self.dtype)


class Kernel:
    def __init__(self, function: Any, name: str, parameters: str, types: Mapping[str, Any]) -> None:
        self.function, self.name = function, name
        self.parameters = [(label, types[kind], bool(star)) for kind, star, label in PARAMETER.findall(parameters)]

    def launch(self, grid: tuple[int, ...], threads: int, values: Mapping[str, Any], shared_bytes: int = 0) -> None:
        """Take each parameter from `values` by its name. None is a null pointer."""
        arguments = tuple(self.convert(values[label], label, dtype, star) for label, dtype, star in self.parameters)
        if any(length > MAX_GRID_HEIGHT for length in grid[1:]):
            raise ValueError(f"{self.name} cannot be launched on a grid of {grid} blocks.")
        if shared_bytes > DEFAULT_SHARED_BYTES:
            self.function.max_dynamic_shared_size_bytes = shared_bytes
        self.function(tuple(map(int, grid)), (threads,), arguments, shared_mem=shared_bytes)

    def convert(self, value: Any, label: str, dtype: np.dtype[Any], is_pointer: bool) -> Any:
        if not is_pointer and dtype.names is None:
            return dtype.type(int(value))  # refuses what does not fit
        if value is None:
            return np.uint64(0)
        array = value.memory if isinstance(value, Records) else value
        # A host array of one record is passed by value. Atomics add int64 sums as unsigned.
        is_placed = isinstance(array, cupy.ndarray) if is_pointer else isinstance(array, np.ndarray)
        is_typed = value.dtype == dtype or (value.dtype == np.int64 and dtype == np.uint64)
        if not (is_placed and is_typed and array.flags.c_contiguous):
            raise TypeError(f"{self.name} needs `{label}` as a contiguous array of {dtype}.")
        return array


@cache
def _compile(device: int, file: str, variant: tuple[tuple[str, Any], ...]) -> dict[str, Kernel]:
    source = assemble(file, dict(variant))
    module, types = cupy.RawModule(code=source, options=OPTIONS), SCALARS | VECTORS | STRUCTS | dict(variant)
    return {
        name: Kernel(module.get_function(name), name, parameters, types)
        for name, parameters in DECLARATION.findall(source)
    }


def load_kernels(file: str, **variant: Any) -> dict[str, Kernel]:
    """A file's kernels, compiled for the current device."""
    return _compile(cupy.cuda.Device().id, file, tuple(variant.items()))


class Shapes(NamedTuple):
    """Launch shapes. No result depends on them."""

    processors: int
    shared_bytes: int  # that one block may ask for
    row_threads: int = 256
    histogram_threads: int = 1024
    choose_threads: int = 256
    min_share: int = 512  # rows that make a histogram block's flush worthwhile
    # A GPU that drives a display kills a kernel after two seconds. These bound one launch of prediction or SHAP, in
    # steps from node to node, so that it should take a small part of that even where float64 is slow.
    steps_per_processor: int = 1 << 24
    steps_per_thread: int = 1 << 17

    def blocks(self, n_items: int, per_block: int, copies: int = 1) -> int:
        """Enough blocks to fill the device, when the grid's second axis has `copies`."""
        return max(min(-(-n_items // per_block), -(-8 * self.processors // copies)), 1)


@cache
def device_shapes(index: int) -> Shapes:
    attributes = cupy.cuda.Device(index).attributes
    return Shapes(attributes["MultiProcessorCount"], attributes["MaxSharedMemoryPerBlockOptin"])
