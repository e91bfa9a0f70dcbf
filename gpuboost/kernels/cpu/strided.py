"""A dense block in the form in which one compiled kernel can read it uncopied, whichever of its axes is contiguous."""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from gpuboost.array_types import HostArray


class Strided(NamedTuple):
    """The value in a row and a column is `cells[row * row_stride + column * column_stride]`."""

    cells: HostArray  # read-only
    n_rows: int
    row_stride: int
    column_stride: int


def as_strided_block(block: HostArray) -> Strided:
    """From [row, column]. Only a block that runs backwards or is misaligned is copied."""
    if not block.flags.aligned or any(stride < 0 or stride % block.itemsize for stride in block.strides):
        block = np.array(block, order="C")
    n_rows, n_columns = block.shape
    row_stride, column_stride = (stride // block.itemsize for stride in block.strides)
    n_cells = (n_rows - 1) * row_stride + (n_columns - 1) * column_stride + 1
    cells = as_strided(block, (n_cells,), (block.itemsize,), writeable=False)
    return Strided(cells, n_rows, row_stride, column_stride)
