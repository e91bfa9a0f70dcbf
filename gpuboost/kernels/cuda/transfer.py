"""Features reach the device a block at a time, so that it never holds a host matrix whole."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import cupy
import cupyx
import numpy as np

from gpuboost.exact import Array, HostArray
from gpuboost.kernels.arrays import to_host
from gpuboost.kernels.protocol import Matrix, spans
from gpuboost.kernels.threads import count_threads

CELLS_PER_COPY = 1 << 18  # that one thread moves at a time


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
            yield rows, cupy.ascontiguousarray(cupy.asarray(matrix.read(rows)))
        return
    width = n_features if columns is None else len(columns)
    shape = (min(max(block_cells // width, 1), n_rows), width)
    block, stream = cupy.empty(shape, matrix.dtype), cupy.cuda.get_current_stream()
    # Threads fill one pinned buffer while the other is on its way.
    buffers = [cupyx.empty_pinned(shape, matrix.dtype) for _ in range(1 if shape[0] == n_rows else 2)]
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


def host_memory(n_bytes: int) -> Array:
    """Bytes of pinned host memory as a CuPy array. Kernels reach it over the bus, at the host's own address."""
    pinned = cupy.cuda.PinnedMemory(n_bytes, cupy.cuda.runtime.hostAllocPortable)
    memory = cupy.cuda.UnownedMemory(pinned.ptr, n_bytes, pinned, cupy.cuda.Device().id)
    return cupy.ndarray((n_bytes,), np.uint8, cupy.cuda.MemoryPointer(memory, 0))
