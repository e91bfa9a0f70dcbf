"""A whole host matrix on the GPU.

Where the matrix is made of the user's arrays, their bytes travel as they are, in their own types and order. The host
then only copies memory, and the GPU converts and transposes each block as it is read.
"""

from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import Any

import cupy
import numpy as np

from gpuboost.array_types import Array, HostArray
from gpuboost.kernels.blocks import Matrix, MatrixOfArrays, divide_rounding_up, spans
from gpuboost.kernels.cuda.declarations import TILE
from gpuboost.kernels.cuda.launch import device_shapes, load_kernels
from gpuboost.kernels.cuda.staging import PARTS_PER_BUFFER, Part, Staging
from gpuboost.kernels.cuda.transfer import gather_rows, load_row_numbers, parts_of_rows

READABLE_TYPES = {np.dtype(name) for name in ("?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f4", "f8")}
ALIGNMENT = 8  # of each array, in bytes


class RowMajorCopy:
    """The `Matrix` of features that are already as the kernels read them."""

    def __init__(self, array: Array) -> None:
        self.array = array
        self.shape = array.shape
        self.dtype = array.dtype.name

    def read(self, rows: slice | HostArray, columns: slice = slice(None)) -> Array:
        if isinstance(rows, slice):
            return self.array[rows, columns]
        return gather_rows(self.array[:, columns], rows)


class ColumnsCopy:
    """The `Matrix` of columns that each have their own type and stride."""

    def __init__(self, memory: Array, columns: HostArray, n_rows: int, dtype: str) -> None:
        """`columns` is as `Upload.describe_columns` gives it."""
        self.memory = memory
        self.columns = cupy.asarray(columns)
        self.shape = (n_rows, len(columns))
        self.dtype = dtype

    def read(self, rows: slice | HostArray, columns: slice = slice(None)) -> Array:
        first_column, stop_column, _ = columns.indices(self.shape[1])
        n_columns = stop_column - first_column
        if isinstance(rows, slice):
            first_row, stop_row, _ = rows.indices(self.shape[0])
            n_rows = stop_row - first_row
            arguments: dict[str, Any] = {"rows": None, "first_row": first_row}
        else:
            n_rows = len(rows)
            arguments = {"rows": load_row_numbers(rows), "first_row": 0}
        block = cupy.empty((n_rows, n_columns), self.dtype)
        arguments |= {"memory": self.memory, "columns": self.columns[first_column:stop_column]}
        arguments |= {"n_rows": n_rows, "n_columns": n_columns, "target": block}

        shapes = device_shapes(block.device.id)
        n_patches = divide_rounding_up(n_rows, TILE) * divide_rounding_up(n_columns, TILE)
        kernel = load_kernels("binning", Feature=block.dtype)["read_stored"]
        kernel.launch((shapes.blocks(n_patches, 1),), shapes.row_threads, arguments)
        return block


def is_column_major(array: HostArray) -> bool:
    return array.shape[1] > 1 and abs(array.strides[0]) < abs(array.strides[1])


def write_array(source: HostArray, dtype: np.dtype[np.generic], buffer: HostArray) -> None:
    buffer.view(dtype).reshape(source.shape)[...] = source


def parts_of_array(array: HostArray, dtype: np.dtype[np.generic], start: int, part_bytes: int) -> Iterator[Part]:
    """A 2-D array in the order of its memory, as this type, from this byte of the target on."""
    lines = array.T if is_column_major(array) or array.shape[1] == 1 else array
    n_lines, length = lines.shape
    part_cells = part_bytes // dtype.itemsize
    for own_lines in spans(n_lines, part_cells // length):
        for cells in spans(length, part_cells):
            source = lines[own_lines, cells]
            first_cell = own_lines.start * length + cells.start
            write = partial(write_array, source, dtype)
            yield Part(start + first_cell * dtype.itemsize, source.size * dtype.itemsize, write)


class Upload:
    """How a dense host matrix is to be laid out on the GPU."""

    def __init__(self, matrix: Matrix) -> None:
        self.matrix = matrix
        self.dtype = np.dtype(matrix.dtype)
        self.arrays: Sequence[HostArray] = matrix.host_arrays() if isinstance(matrix, MatrixOfArrays) else []
        self.dtypes = [array.dtype if array.dtype in READABLE_TYPES else self.dtype for array in self.arrays]
        self.starts = [0]  # each array's first byte, and then the end of the last
        for array, dtype in zip(self.arrays, self.dtypes, strict=True):
            self.starts.append(self.starts[-1] + divide_rounding_up(array.size * dtype.itemsize, ALIGNMENT) * ALIGNMENT)

    @property
    def is_row_major(self) -> bool:
        """Whether the copy will be the features themselves."""
        if not self.arrays:
            return True
        return len(self.arrays) == 1 and self.dtypes[0] == self.dtype and not is_column_major(self.arrays[0])

    @property
    def n_bytes(self) -> int:
        n_rows, n_features = self.matrix.shape
        return n_rows * n_features * self.dtype.itemsize if self.is_row_major else self.starts[-1]

    def parts(self, part_bytes: int) -> Iterator[Part]:
        if not self.arrays:
            yield from parts_of_rows(self.matrix, slice(0, self.matrix.shape[0]), None, part_bytes)
        for array, dtype, start in zip(self.arrays, self.dtypes, self.starts, strict=False):
            yield from parts_of_array(array, dtype, start, part_bytes)

    def describe_columns(self) -> HostArray:
        """[feature, field of the `StoredColumn` in stored.cu]."""
        records = []
        for array, dtype, start in zip(self.arrays, self.dtypes, self.starts, strict=False):
            n_rows, n_columns = array.shape
            size = dtype.itemsize
            row_stride, column_stride = (size, n_rows * size) if is_column_major(array) else (n_columns * size, size)
            for column in range(n_columns):
                records.append((start + column * column_stride, row_stride, ord(dtype.kind), size))
        return np.array(records, np.int64)

    def send(self, buffer_bytes: int, n_jobs: int | None) -> Matrix:
        """Make the copy."""
        n_rows, n_features = self.matrix.shape
        memory = cupy.empty(self.n_bytes, np.uint8)
        row_bytes = n_features * self.dtype.itemsize
        with closing(Staging(self.n_bytes, max(buffer_bytes, row_bytes, ALIGNMENT), n_jobs)) as staging:
            staging.send(memory, self.parts(max(buffer_bytes // PARTS_PER_BUFFER, ALIGNMENT)))
        if self.is_row_major:
            return RowMajorCopy(memory.view(self.dtype).reshape(n_rows, n_features))
        return ColumnsCopy(memory, self.describe_columns(), n_rows, self.matrix.dtype)
