"""Bringing features to the current GPU, as the contiguous blocks that the kernels read.

A matrix on the host is sent a block at a time, so the GPU never holds it whole. A matrix on a GPU is read in place if
it is contiguous. Otherwise our own kernel gathers its blocks, since CuPy would compile one for each layout.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import cupy
import numpy as np
from scipy.sparse import csr_array

from gpuboost.array_types import Array, HostArray
from gpuboost.kernels.arrays import to_host
from gpuboost.kernels.blocks import Matrix, spans
from gpuboost.kernels.cuda.context import copy_between_gpus
from gpuboost.kernels.cuda.launch import device_shapes, load_kernels
from gpuboost.kernels.cuda.memory import pinned_buffer
from gpuboost.kernels.interrupts import holding_signals
from gpuboost.kernels.sparse import SparseMatrix
from gpuboost.kernels.threads import ThreadPool, count_threads

CELLS_PER_COPY = 1 << 18  # that one thread moves at a time
WORD_BYTES = 4  # The gathering kernel copies words, so that it serves every type.
DEVICE_BLOCK_FACTOR = 4  # Blocks that need no pinned buffers may be this many times larger.


def can_gather(array: Array) -> bool:
    """Whether `gather_rows` takes this array."""
    if not isinstance(array, cupy.ndarray):
        return False
    return array.ndim == 2 and array.size > 0 and array.itemsize % WORD_BYTES == 0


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
            "rows": None if rows is None else cupy.asarray(rows.astype(np.int64, copy=False)),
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


def is_on_device(matrix: Matrix) -> bool:
    return isinstance(matrix.read(slice(0, 1)), cupy.ndarray)


def device_blocks(
    matrix: Matrix, block_cells: int, n_jobs: int | None, columns: HostArray | None = None
) -> Iterator[tuple[slice, Array]]:
    """Slices of rows with their contiguous blocks. A block is valid for work queued before the next is asked for.

    Of a host matrix, only `columns` are sent if they are given.
    """
    if is_on_device(matrix):
        return read_from_device(matrix, DEVICE_BLOCK_FACTOR * block_cells)
    return send_from_host(matrix, block_cells, n_jobs, columns)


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
    n_rows, n_features = matrix.shape
    for rows in spans(n_rows, block_cells // n_features):
        yield rows, contiguous(load(matrix.read(rows)))


def send_from_host(
    matrix: Matrix, block_cells: int, n_jobs: int | None, columns: HostArray | None
) -> Iterator[tuple[slice, Array]]:
    """Threads fill one pinned buffer while the other is on its way. Each block replaces the last on the GPU."""
    n_rows, n_features = matrix.shape
    n_sent_columns = n_features if columns is None else len(columns)
    rows_per_block = min(max(block_cells // n_sent_columns, 1), n_rows)
    shape = (rows_per_block, n_sent_columns)
    block = cupy.empty(shape, matrix.dtype)
    stream = cupy.cuda.get_current_stream()
    n_buffers = 1 if rows_per_block == n_rows else 2
    buffers = [pinned_buffer(shape, matrix.dtype) for _ in range(n_buffers)]
    sent_events = [stream.record() for _ in buffers]  # Each is done once its buffer may be filled again.

    def fill(buffer: HostArray, first_row: int, part: slice) -> None:
        values = to_host(matrix.read(slice(first_row + part.start, first_row + part.stop)))
        buffer[part] = values if columns is None else values[:, columns]

    threads = ThreadPool(count_threads(n_jobs))
    try:
        for index, rows in enumerate(spans(n_rows, rows_per_block)):
            turn = index % n_buffers
            length = rows.stop - rows.start
            sent_events[turn].synchronize()
            parts = list(spans(length, CELLS_PER_COPY // n_features))
            threads.map(partial(fill, buffers[turn], rows.start), parts)
            block[:length].set(buffers[turn][:length])
            sent_events[turn] = stream.record()
            yield rows, block[:length]
    finally:
        with holding_signals():
            threads.close()
            stream.synchronize()  # The copies must end before the buffers return to CuPy's pinned pool.
