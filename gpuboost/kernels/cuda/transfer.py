"""Bringing features to the current GPU, as the contiguous blocks that the kernels read.

A matrix on the host is sent a block at a time; `stored.py` sends one whole. A matrix on a GPU is read in place if
it is contiguous. Otherwise our own kernel gathers its blocks, since CuPy would compile one for each layout.
"""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial

import cupy
import numpy as np
from scipy.sparse import csr_array

from gpuboost.array_types import Array, HostArray
from gpuboost.kernels.arrays import to_host
from gpuboost.kernels.blocks import Matrix, spans
from gpuboost.kernels.cuda.context import copy_between_gpus
from gpuboost.kernels.cuda.launch import Shapes, device_shapes, launch_on_items, load_kernels
from gpuboost.kernels.cuda.staging import PARTS_PER_BUFFER, Part, Staging
from gpuboost.kernels.sparse import SparseMatrix
from gpuboost.kernels.training_inputs import TrainingInputs

WORD_BYTES = 4  # The gathering kernel copies words, so that it serves every type.


def can_gather(array: Array) -> bool:
    """Whether `gather_rows` takes this array."""
    if not isinstance(array, cupy.ndarray):
        return False
    return array.ndim == 2 and array.size > 0 and array.itemsize % WORD_BYTES == 0


def load_row_numbers(rows: HostArray) -> Array:
    return cupy.asarray(rows.astype(np.int32, copy=False))


def gather_rows(matrix: Array, rows: HostArray | None = None) -> Array:
    """A contiguous copy of some rows, or of all, on the GPU that holds the matrix. It may have any strides."""
    n_rows = matrix.shape[0] if rows is None else len(rows)
    with matrix.device:
        shapes = device_shapes(matrix.device.id)
        result = cupy.empty((n_rows, matrix.shape[1]), matrix.dtype)
        arguments = {
            "source": matrix[0, :1].view(np.uint32),  # This gives the first cell's address, whatever the strides.
            "row_stride": matrix.strides[0] // WORD_BYTES,
            "column_stride": matrix.strides[1] // WORD_BYTES,
            "cell_words": matrix.itemsize // WORD_BYTES,
            "rows": None if rows is None else load_row_numbers(rows),
            "n_rows": n_rows,
            "n_columns": matrix.shape[1],
            "target": result.view(np.uint32),
        }
        n_blocks = shapes.blocks(result.size, shapes.row_threads)
        kernel = load_kernels("gather")["gather_rows"]
        kernel.launch((n_blocks,), shapes.row_threads, arguments)
    return result


def contiguous(matrix: Array) -> Array:
    return matrix if matrix.flags.c_contiguous else gather_rows(matrix)


def load(array: Array) -> Array:
    """A NumPy or CuPy array on the current GPU."""
    current = cupy.cuda.Device()
    if not isinstance(array, cupy.ndarray) or array.device == current:
        return cupy.asarray(array)
    if can_gather(array):
        array = contiguous(array)
    return copy_between_gpus(array, current)


def load_broadcast(matrix: Array, shape: tuple[int, int]) -> Array:
    """A new array of this shape on the current GPU, filled from a matrix that broadcasts to it."""
    if isinstance(matrix, np.ndarray) and matrix.shape == shape:
        return cupy.asarray(np.ascontiguousarray(matrix))
    return gather_rows(cupy.broadcast_to(load(matrix), shape))


def load_target(inputs: TrainingInputs, shapes: Shapes) -> Array:
    """`inputs.target` on the current GPU. It travels in its narrow form if it has one."""
    if inputs.narrow_target is None or inputs.target.size == 0:
        return cupy.asarray(inputs.target)
    values, factor = inputs.narrow_target
    target = cupy.empty(inputs.target.shape, np.float64)
    arguments = {"bytes": None, "floats": None, "n_rows": len(values), "factor": factor, "target": target}
    arguments["bytes" if values.dtype == np.uint8 else "floats"] = cupy.asarray(values)
    launch_on_items(load_kernels("gather")["scale_targets"], len(values), arguments, shapes)
    return target


def is_on_device(matrix: Matrix) -> bool:
    return isinstance(matrix.read(slice(0, 1)), cupy.ndarray)


@dataclass(frozen=True)
class SparseBlock:
    """Rows in CSR form on the current GPU. A slice of them shares all entries."""

    values: Array  # [entry]
    features: Array  # [entry], int32
    row_starts: Array  # [row + 1], int32
    n_features: int
    longest_row: int  # No row has more entries.

    def __len__(self) -> int:
        return len(self.row_starts) - 1

    def __getitem__(self, rows: slice) -> "SparseBlock":
        return replace(self, row_starts=self.row_starts[rows.start : rows.stop + 1])


def load_sparse(entries: csr_array) -> SparseBlock:
    return SparseBlock(
        values=cupy.asarray(entries.data),
        features=cupy.asarray(entries.indices.astype(np.int32, copy=False)),
        row_starts=cupy.asarray(entries.indptr.astype(np.int32, copy=False)),
        n_features=entries.shape[1],
        longest_row=int(np.diff(entries.indptr).max()),
    )


def sparse_blocks(matrix: SparseMatrix, n_entries: int) -> Iterator[tuple[slice, SparseBlock]]:
    """Slices of rows with their entries, about so many at a time."""
    for rows in matrix.blocks(n_entries):
        yield rows, load_sparse(matrix.read_sparse(rows))


def read_from_device(matrix: Matrix, block_cells: int) -> Iterator[tuple[slice, Array]]:
    """Slices of rows with their contiguous blocks."""
    n_rows, n_features = matrix.shape
    for rows in spans(n_rows, block_cells // n_features):
        yield rows, contiguous(load(matrix.read(rows)))


def write_rows(matrix: Matrix, rows: slice, columns: HostArray | None, buffer: HostArray) -> None:
    values = to_host(matrix.read(rows))
    target = buffer.view(matrix.dtype).reshape(len(values), -1)
    if columns is None:
        target[...] = values
    elif values.flags.c_contiguous:
        values.take(columns, axis=1, out=target, mode="clip")  # In any other mode it would copy twice.
    else:
        target[...] = values[:, columns]


def parts_of_rows(matrix: Matrix, rows: slice, columns: HostArray | None, part_bytes: int) -> Iterator[Part]:
    """Those rows of a host matrix, with those columns or all, for a target that is [row, column]."""
    cell_bytes = np.dtype(matrix.dtype).itemsize
    n_features = matrix.shape[1]
    row_bytes = cell_bytes * (n_features if columns is None else len(columns))
    for own in spans(rows.stop - rows.start, part_bytes // (cell_bytes * n_features)):
        write = partial(write_rows, matrix, slice(rows.start + own.start, rows.start + own.stop), columns)
        yield Part(own.start * row_bytes, (own.stop - own.start) * row_bytes, write)


def send_from_host(
    matrix: Matrix, columns: HostArray | None, block_cells: int, buffer_bytes: int, n_jobs: int | None
) -> Iterator[tuple[slice, Array]]:
    """Slices of rows with contiguous blocks of those columns, or of all. Each block replaces the last on the GPU.

    So a block is valid for the work that is queued before the next is asked for.
    """
    n_rows, n_features = matrix.shape
    n_sent_columns = n_features if columns is None else len(columns)
    rows_per_block = min(max(block_cells // n_sent_columns, 1), n_rows)
    block = cupy.empty((rows_per_block, n_sent_columns), matrix.dtype)
    row_bytes = n_sent_columns * block.itemsize
    with closing(Staging(n_rows * row_bytes, max(buffer_bytes, row_bytes), n_jobs)) as staging:
        for rows in spans(n_rows, rows_per_block):
            staging.send(block, parts_of_rows(matrix, rows, columns, buffer_bytes // PARTS_PER_BUFFER))
            yield rows, block[: rows.stop - rows.start]
