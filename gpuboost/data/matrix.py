"""The forms of `kernels.protocol.Matrix`: an array, a list of columns, a sparse matrix, and some rows of any of these.

Each refers to the user's data. `read` gives one block of it as a dense [row, feature] array of float32 or float64,
in the library and on the device that hold the data. So no dense input is ever copied or converted whole. A sparse
matrix stays one through everything here, at the price of a copy of its entries where its columns change.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from array_api_compat import array_namespace, is_numpy_array
from numpy.lib.stride_tricks import as_strided
from scipy.sparse import csr_array

from gpuboost.array_types import Array, HostArray, Namespace
from gpuboost.data.sparse_input import SparseColumn, join_columns
from gpuboost.kernels.arrays import convert_like, device_of, flush, namespace_of, take_rows
from gpuboost.kernels.blocks import Matrix
from gpuboost.kernels.sparse import SparseMatrix, keep_entries

ALL = slice(None)


@cache
def precision_of(xp: Namespace, dtype: object) -> str:
    """Choose "float32" if that holds every value of a real type exactly, and otherwise "float64"."""
    if xp.isdtype(dtype, "real floating"):
        fits_float32 = xp.finfo(dtype).bits <= 32
    elif xp.isdtype(dtype, "bool"):
        fits_float32 = True
    else:
        fits_float32 = xp.iinfo(dtype).bits <= 16
    return "float32" if fits_float32 else "float64"


def common_precision(xp: Namespace, dtypes: Iterable[object]) -> str:
    precisions = {precision_of(xp, dtype) for dtype in dtypes}
    return "float64" if "float64" in precisions else "float32"


def ready_to_widen(values: Array, xp: Namespace) -> Array:
    """Widening keeps a float32 subnormal on the host but not on a GPU, so both must lose it first."""
    return flush(values) if values.dtype == xp.float32 else values


class ArrayMatrix:
    """A 2-D array of any real type. A kernel set may pass its own, faster way to take rows of it."""

    def __init__(self, array: Array, take_rows: Callable[[Array, slice | HostArray], Array] = take_rows) -> None:
        self.array = array
        self.take_rows = take_rows
        self.xp = namespace_of(array)
        self.shape = (array.shape[0], array.shape[1])
        self.dtype = precision_of(self.xp, array.dtype)

    def read(self, rows: slice | HostArray, columns: slice = ALL) -> Array:
        block = self.take_rows(self.array[:, columns], rows)
        dtype = getattr(self.xp, self.dtype)
        if block.dtype == dtype:
            return block
        with device_of(block):
            return self.xp.astype(block, dtype)

    def host_arrays(self) -> list[HostArray]:
        return [self.array] if is_numpy_array(self.array) else []


class ColumnMatrix:
    """A 1-D array of a real type for each feature. If some are on a device, the others join them there."""

    def __init__(self, columns: Sequence[Array]) -> None:
        self.columns = in_one_library(columns)
        self.xp = array_namespace(self.columns[0])
        self.shape = (columns[0].shape[0], len(columns))
        self.dtype = common_precision(self.xp, {column.dtype for column in self.columns})

    def read(self, rows: slice | HostArray, columns: slice = ALL) -> Array:
        xp = self.xp
        dtype = getattr(xp, self.dtype)
        parts = [take_rows(column, rows) for column in self.columns[columns]]
        with device_of(self.columns[0]):
            if self.dtype == "float64":
                parts = [ready_to_widen(part, xp) for part in parts]
            by_feature = xp.stack([xp.astype(part, dtype, copy=False) for part in parts])
            return by_feature.T

    def host_arrays(self) -> list[HostArray]:
        return join_neighbours(self.columns) if is_numpy_array(self.columns[0]) else []


def join_neighbours(columns: Sequence[HostArray]) -> list[HostArray]:
    """The columns as 2-D views. Those that are neighbours in one row-major array, as a frame's may be, share a view."""
    firsts: list[HostArray] = []
    widths: list[int] = []
    for column in columns:
        if firsts and is_beside(column, firsts[-1], widths[-1]):
            widths[-1] += 1
        else:
            firsts.append(column)
            widths.append(1)
    return list(map(widen_view, firsts, widths))


def is_beside(column: HostArray, first: HostArray, n_steps: int) -> bool:
    """Whether each of a column's values lies so many values after the first column's."""
    if column.flags.c_contiguous or column.dtype != first.dtype or column.strides != first.strides:
        return False
    return column.ctypes.data == first.ctypes.data + n_steps * first.itemsize


def widen_view(first: HostArray, width: int) -> HostArray:
    if width == 1:
        return first[:, None]
    return as_strided(first, (len(first), width), (first.strides[0], first.itemsize), writeable=False)


class WithOtherColumns:
    """A NumPy array in which some columns are replaced. Its rows are read whole, which is faster than by columns."""

    def __init__(self, array: HostArray, replacements: Mapping[int, HostArray]) -> None:
        self.matrix = ArrayMatrix(array)
        self.replacements = replacements  # by position, as float32
        self.shape = self.matrix.shape
        self.dtype = self.matrix.dtype

    def read(self, rows: slice | HostArray, columns: slice = ALL) -> Array:
        block = np.array(self.matrix.read(rows, columns))
        positions = range(self.shape[1])[columns]
        for position, values in self.replacements.items():
            if position in positions:
                block[:, positions.index(position)] = values[rows]
        return block


def in_one_library(columns: Sequence[Array]) -> Sequence[Array]:
    """Move all columns to the library and device of the first that is not a NumPy array, if there is one."""
    for candidate in columns:
        if not is_numpy_array(candidate):
            return [convert_like(column, candidate) for column in columns]
    return columns


def sparse_matrix(by_row: csr_array) -> SparseMatrix:
    return SparseMatrix(by_row, precision_of(np, by_row.dtype))


def sparse_matrix_of_columns(columns: Sequence[SparseColumn]) -> SparseMatrix:
    """It has the precision and the values that a `ColumnMatrix` of the same columns would have."""
    dtype = common_precision(np, {column.values.dtype for column in columns})
    if dtype == "float64":
        columns = [column._replace(values=ready_to_widen(column.values, np)) for column in columns]
    shape = (columns[0].n_rows, len(columns))
    return SparseMatrix(join_columns(enumerate(columns), shape, dtype), dtype)


def with_columns(matrix: SparseMatrix, columns: Mapping[int, SparseColumn], n_columns: int) -> csr_array:
    """The entries of a matrix in which these columns, by their positions, replace its own or follow them."""
    shape = (matrix.shape[0], n_columns)
    block = matrix.read_sparse(ALL)
    kept = keep_entries(block, ~np.isin(block.indices, list(columns)))
    kept.resize(shape)
    return kept + join_columns(columns.items(), shape, matrix.dtype)


@dataclass(frozen=True)
class RowSubset:
    """Some rows of another matrix, such as a fold of a cross-validation."""

    matrix: Matrix
    rows: HostArray  # [row]: its number in `matrix`

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), self.matrix.shape[1]

    @property
    def dtype(self) -> str:
        return self.matrix.dtype

    def read(self, rows: slice | HostArray, columns: slice = ALL) -> Array:
        return self.matrix.read(np.ascontiguousarray(self.rows[rows]), columns)


def row_subset(matrix: Matrix, rows: HostArray) -> Matrix:
    """Those rows of a matrix, uncopied. A sparse matrix stays one."""
    if isinstance(matrix, SparseMatrix):
        return matrix.take(rows)
    return RowSubset(matrix, rows)


class WithoutColumn:
    """All but one of the columns of a dense matrix."""

    def __init__(self, matrix: Matrix, position: int) -> None:
        self.matrix = matrix
        self.position = position
        self.shape = (matrix.shape[0], matrix.shape[1] - 1)
        self.dtype = matrix.dtype

    def read(self, rows: slice | HostArray, columns: slice = ALL) -> Array:
        start, stop, _ = columns.indices(self.shape[1])
        if stop <= self.position:
            return self.matrix.read(rows, slice(start, stop))
        if start >= self.position:
            return self.matrix.read(rows, slice(start + 1, stop + 1))
        block = self.matrix.read(rows, slice(start, stop + 1))
        gap = self.position - start
        with device_of(block):
            return array_namespace(block).concat([block[:, :gap], block[:, gap + 1 :]], axis=1)


def without_column(matrix: Matrix, position: int | None) -> Matrix:
    """The matrix without the column at this position, or as it is for None."""
    if position is None:
        return matrix
    if isinstance(matrix, SparseMatrix):
        others = keep_entries(matrix.by_row, matrix.by_row.indices != position)
        indices = others.indices - (others.indices > position)
        shape = (others.shape[0], others.shape[1] - 1)
        return replace(matrix, by_row=csr_array((others.data, indices, others.indptr), shape))
    return WithoutColumn(matrix, position)
