"""Features reach the kernels as contiguous blocks on the current GPU, which never holds a host matrix whole."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import cupy
import numpy as np

from gpuboost.array_types import Array, HostArray
from gpuboost.kernels.arrays import to_host
from gpuboost.kernels.cuda.context import copy_between_gpus
from gpuboost.kernels.cuda.launch import device_shapes, load_kernels
from gpuboost.kernels.cuda.memory import pinned_buffer
from gpuboost.kernels.protocol import Matrix, spans
from gpuboost.kernels.threads import count_threads

CELLS_PER_COPY = 1 << 18  # that one thread moves at a time
WORD_BYTES = 4


def can_gather(array: Array) -> bool:
    return isinstance(array, cupy.ndarray) and array.ndim == 2 and array.size > 0 and array.itemsize % WORD_BYTES == 0


def gather_rows(matrix: Array, rows: HostArray | None = None) -> Array:
    """A contiguous copy of some rows, or of all, on the GPU that holds the matrix. It may have any strides."""
    n_rows = matrix.shape[0] if rows is None else len(rows)
    with matrix.device:
        shapes = device_shapes(matrix.device.id)
        result = cupy.empty((n_rows, matrix.shape[1]), matrix.dtype)
        values = {
            "source": matrix[0, :1].view(np.uint32),  # the first cell
            "row_stride": matrix.strides[0] // WORD_BYTES,
            "column_stride": matrix.strides[1] // WORD_BYTES,
            "cell_words": matrix.itemsize // WORD_BYTES,
            "rows": None if rows is None else cupy.asarray(rows.astype(np.int64, copy=False)),
            "n_rows": n_rows,
            "n_columns": matrix.shape[1],
            "target": result.view(np.uint32),
        }
        n_blocks = shapes.blocks(result.size, shapes.row_threads)
        load_kernels("gather")["gather_rows"].launch((n_blocks,), shapes.row_threads, values)
    return result


def contiguous(matrix: Array) -> Array:
    return matrix if matrix.flags.c_contiguous else gather_rows(matrix)


def load(array: Array) -> Array:
    """A NumPy or CuPy array on the current GPU."""
    current = cupy.cuda.Device()
    if not isinstance(array, cupy.ndarray) or array.device == current:
        return cupy.asarray(array)
    return copy_between_gpus(contiguous(array) if can_gather(array) else array, current)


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
    """Yield rows and their contiguous block, which is valid for work queued before the next is asked for.

    Of a host matrix, only `columns` are sent if they are given.
    """
    n_rows, n_features = matrix.shape
    if is_on_device(matrix):
        for rows in spans(n_rows, 4 * block_cells // n_features):
            yield rows, contiguous(load(matrix.read(rows)))
        return
    width = n_features if columns is None else len(columns)
    shape = (min(max(block_cells // width, 1), n_rows), width)
    block, stream = cupy.empty(shape, matrix.dtype), cupy.cuda.get_current_stream()
    # Threads fill one pinned buffer while the other is on its way.
    buffers = [pinned_buffer(shape, matrix.dtype) for _ in range(1 if shape[0] == n_rows else 2)]
    sent = [stream.record() for _ in buffers]

    def fill(buffer: HostArray, first_row: int, part: slice) -> None:
        values = to_host(matrix.read(slice(first_row + part.start, first_row + part.stop)))
        buffer[part] = values if columns is None else values[:, columns]

    try:
        with ThreadPoolExecutor(count_threads(n_jobs), "gpuboost") as pool:
            for index, rows in enumerate(spans(n_rows, shape[0])):
                length, buffer = rows.stop - rows.start, buffers[index % 2]
                sent[index % 2].synchronize()
                list(pool.map(partial(fill, buffer, rows.start), spans(length, CELLS_PER_COPY // n_features)))
                block[:length].set(buffer[:length])
                sent[index % 2] = stream.record()
                yield rows, block[:length]
    finally:
        stream.synchronize()  # before the buffers return to CuPy's pinned pool
