"""Reading a block of features where it lies, in either order of its axes.

A kernel gets the block as flat `cells` with two strides, so that Numba compiles one version for both orders.
"""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from gpuboost.array_types import HostArray
from gpuboost.kernels.cpu.compiler import hot_helper

CHUNK_ROWS = 256  # They stay in the cache while their columns take turns.


def can_flatten(block: HostArray) -> bool:
    """Whether `flatten` needs no copy of this block."""
    cell_bytes = block.itemsize
    has_plain_strides = all(stride >= 0 and stride % cell_bytes == 0 for stride in block.strides)
    return block.flags.aligned and has_plain_strides and cell_bytes in block.strides


def flatten(block: HostArray) -> tuple[HostArray, int, int]:
    """A read-only view from a block's first cell to its last, and the strides of its rows and columns in cells.

    One of these strides is 1. A block that cannot be read so is copied.
    """
    if not can_flatten(block):
        block = np.array(block, order="C")
    cell_bytes = block.itemsize
    row_stride, column_stride = (stride // cell_bytes for stride in block.strides)
    n_rows, n_columns = block.shape
    n_cells = (n_rows - 1) * row_stride + (n_columns - 1) * column_stride + 1
    return as_strided(block, (n_cells,), (cell_bytes,), writeable=False), row_stride, column_stride


def smallest_magnitude(dtype: np.dtype[np.floating]) -> Any:
    """Whatever is nearer to zero is zero once it is flushed. This is a scalar of that type."""
    limits = np.finfo(dtype)
    return limits.smallest_normal if dtype == np.float32 else limits.smallest_subnormal


@hot_helper
def flush(value: Any, smallest: Any) -> Any:
    """The twin of `flush` in kernels/arrays.py. The zero is a float32 so that the result keeps the value's type."""
    return np.float32(0) if abs(value) < smallest else value
