"""Arrays, columns and sparse data as matrices that are read in blocks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from array_api_compat import array_namespace, is_numpy_array

from gpuboost.array_types import Array, HostArray, Namespace
from gpuboost.kernels.arrays import convert_like, cuda_index, device_of, flush, take_rows
from gpuboost.kernels.protocol import Kernels, Matrix, row_blocks

ALL = slice(None)


def precision_of(xp: Namespace, dtype: Any) -> str:
    """The narrower float that holds a type's values."""
    if xp.isdtype(dtype, "real floating"):
        return "float32" if xp.finfo(dtype).bits <= 32 else "float64"
    return "float32" if xp.isdtype(dtype, "bool") or xp.iinfo(dtype).bits <= 16 else "float64"


class ArrayMatrix:
    """A 2-D array of any real type. A kernel set may have its own way to take rows of it."""

    def __init__(self, array: Array, take_rows: Callable[[Array, slice | HostArray], Array] = take_rows) -> None:
        self.array = array
        self.take_rows = take_rows
        self.xp = array_namespace(array)
        self.shape = (array.shape[0], array.shape[1])
        self.dtype = precision_of(self.xp, array.dtype)

    def read(self, rows: slice | HostArray, columns: slice = ALL) -> Array:
        block = self.take_rows(self.array[:, columns], rows)
        with device_of(block):
            return self.xp.astype(block, getattr(self.xp, self.dtype), copy=False)


class ColumnMatrix:
    """1-D arrays of real types. If some are on a device, the others join them there."""

    def __init__(self, columns: Sequence[Array]) -> None:
        like = next((column for column in columns if not is_numpy_array(column)), None)
        self.columns = columns if like is None else [convert_like(column, like) for column in columns]
        self.xp, self.shape = array_namespace(self.columns[0]), (columns[0].shape[0], len(columns))
        self.dtype = max(precision_of(self.xp, dtype) for dtype in {column.dtype for column in self.columns})

    def read(self, rows: slice | HostArray, columns: slice = ALL) -> Array:
        dtype = getattr(self.xp, self.dtype)
        parts = [take_rows(column, rows) for column in self.columns[columns]]
        with device_of(self.columns[0]):
            # Widening keeps a subnormal on the host, but not on a GPU.
            parts = [flush(part) if part.dtype == self.xp.float32 != dtype else part for part in parts]
            return self.xp.stack([self.xp.astype(part, dtype, copy=False) for part in parts]).T


class SparseMatrix:
    """A SciPy sparse matrix, in which an absent entry is zero."""

    def __init__(self, matrix: Any) -> None:
        self.by_row, self.shape, self.dtype = matrix.tocsr(), matrix.shape, precision_of(np, matrix.dtype)

    @cached_property
    def by_column(self) -> Any:
        return self.by_row.tocsc()

    def read(self, rows: slice | HostArray, columns: slice = ALL) -> Array:
        part = self.by_row if columns == ALL else self.by_column[:, columns]
        return part[rows].toarray().astype(self.dtype, copy=False)


@dataclass(frozen=True)
class RowSubset:
    matrix: Matrix
    rows: HostArray

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), self.matrix.shape[1]

    @property
    def dtype(self) -> str:
        return self.matrix.dtype

    def read(self, rows: slice | HostArray, columns: slice = ALL) -> Array:
        return self.matrix.read(np.ascontiguousarray(self.rows[rows]), columns)


def on_device(matrix: Matrix, kernels: Kernels) -> Matrix:
    """For a matrix that is read many times: on a GPU, a dense one is moved there once."""
    if kernels.device == "cpu" or isinstance(matrix, SparseMatrix) or cuda_index(matrix.read(slice(0, 1))) is not None:
        return matrix
    like = kernels.load(np.empty(0, matrix.dtype))
    whole = array_namespace(like).empty(matrix.shape, dtype=like.dtype, device=like.device)
    for _, rows, _ in row_blocks([matrix], kernels.limits.block_cells):
        whole[rows, :] = kernels.load(matrix.read(rows))
    return ArrayMatrix(whole, kernels.take_rows)
