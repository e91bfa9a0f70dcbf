"""Choosing how features reach the kernels: whole or streamed, and in blocks of what size.

Blocks of the usual size are taken without asking. Anything larger is taken only if the allocator has ample room for it
and for what follows, so that it is never the reason why memory runs out.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from gpuboost.array_types import Array, HostArray
from gpuboost.kernels.binned import BinLayout
from gpuboost.kernels.blocks import LARGE_BLOCK_CELLS, Matrix, divide_rounding_up
from gpuboost.kernels.cuda import transfer
from gpuboost.kernels.cuda.memory import FitMemory, can_allocate
from gpuboost.kernels.cuda.prediction import Blocks
from gpuboost.kernels.cuda.stored import Upload
from gpuboost.kernels.sparse import SparseMatrix

BUFFER_BYTES_PER_CELL = 4  # A pinned buffer holds one block of float32.
DEVICE_BLOCK_FACTOR = 4  # Blocks that need no pinned buffers may be this many times larger.
MOST_BLOCK_CELLS = 1 << 30  # A cell's number in any block fits in an int32.
COPIES_OF_A_BLOCK = 4  # itself, the one before it, and those that derived features are made from
BYTES_PER_ENTRY = 12  # of a sparse block: a float64 and its feature

# Generous bounds on the room that the steps from features to bins take beside the features.
SORTING_BYTES_PER_CELL = 64  # two float64 copies, and the keys and the scratch of CuPy's sort
BINNING_BYTES_PER_CELL = 2  # a byte or less, which entries take twice as they are joined
BINNING_BYTES_PER_ROW = 24
BINNING_BYTES_PER_FEATURE = 16_384  # a table of distinct values, edges, and counts by bin


def count_cells(matrix: Matrix) -> int:
    return matrix.shape[0] * matrix.shape[1]


def cells_with_room(n_wanted: int, n_usual: int, bytes_per_cell: int, other_bytes: int) -> int:
    """The size of a block: the wanted cells, halved until there is room for them, but at least the usual ones."""
    n_cells = min(n_wanted, MOST_BLOCK_CELLS)
    while n_cells > n_usual and not can_allocate(COPIES_OF_A_BLOCK * n_cells * bytes_per_cell + other_bytes):
        n_cells = divide_rounding_up(n_cells, 2)
    return max(n_cells, n_usual)


class Reader:
    """`block_cells` is the usual size of a block that comes from the host."""

    def __init__(self, block_cells: int, n_jobs: int | None, memory: FitMemory) -> None:
        self.block_cells = block_cells
        self.buffer_bytes = BUFFER_BYTES_PER_CELL * block_cells
        self.n_jobs = n_jobs
        self.memory = memory

    def upload(self, matrices: Sequence[Matrix], n_binned_cells: int = 0, other_bytes: int = 0) -> Sequence[Matrix]:
        """As `Kernels.upload`. The copies must leave room for `other_bytes` too."""
        uploads = {
            index: Upload(matrix)
            for index, matrix in enumerate(matrices)
            if not isinstance(matrix, SparseMatrix) and not transfer.is_on_device(matrix)
        }
        n_bytes = sum(upload.n_bytes for upload in uploads.values())
        if not uploads or not can_allocate(n_bytes + other_bytes + self.room_for_binning(matrices, n_binned_cells)):
            return matrices

        copies = list(matrices)
        for index, upload in uploads.items():
            copies[index] = upload.send(self.buffer_bytes, self.n_jobs)
            if n_binned_cells:
                self.memory.passing_bytes[copies[index]] = upload.n_bytes
        return copies

    def room_for_binning(self, matrices: Sequence[Matrix], n_binned_cells: int) -> int:
        """The bytes that must be free beside copies of these matrices."""
        n_rows = sum(matrix.shape[0] for matrix in matrices)
        n_features = matrices[0].shape[1]
        n_sorted_cells = min(n_rows * n_features, max(self.block_cells, LARGE_BLOCK_CELLS))
        block_bytes = SORTING_BYTES_PER_CELL * n_sorted_cells
        table_bytes = BINNING_BYTES_PER_ROW * n_rows + BINNING_BYTES_PER_FEATURE * n_features
        return BINNING_BYTES_PER_CELL * n_binned_cells + block_bytes + table_bytes

    def cells_to_sort(self, sample: Matrix) -> int:
        """As `Kernels.cells_to_sort`."""
        if not transfer.is_on_device(sample):  # The host would have to gather a large block in its own memory.
            return self.block_cells
        scratch_bytes = SORTING_BYTES_PER_CELL * self.block_cells
        return cells_with_room(count_cells(sample), self.block_cells, np.dtype(sample.dtype).itemsize, scratch_bytes)

    def dense_blocks(
        self, matrix: Matrix, columns: HostArray | None = None, n_wanted_rows: int = 0, other_bytes: int = 0
    ) -> Iterator[tuple[slice, Array]]:
        """Slices of rows with their contiguous blocks. A block is valid for work queued before the next is asked for.

        Of a host matrix, only `columns` are sent if they are given. Blocks grow to the wanted rows as far as there is
        room for them beside `other_bytes`.
        """
        is_on_device = transfer.is_on_device(matrix)
        n_usual = DEVICE_BLOCK_FACTOR * self.block_cells if is_on_device else self.block_cells
        n_wanted = min(n_wanted_rows * matrix.shape[1], count_cells(matrix))
        block_cells = cells_with_room(n_wanted, n_usual, np.dtype(matrix.dtype).itemsize, other_bytes)
        if is_on_device:
            return transfer.read_from_device(matrix, block_cells)
        return transfer.send_from_host(matrix, columns, block_cells, self.buffer_bytes, self.n_jobs)

    def blocks_for_bins(self, matrix: Matrix, layout: BinLayout) -> Iterator[Array | transfer.SparseBlock]:
        if isinstance(matrix, SparseMatrix):
            for rows in matrix.blocks(self.block_cells):
                yield transfer.load_sparse(layout.read_sparse(matrix, rows))
            return
        # Listing a block's entries takes a wait, so such blocks should be few.
        n_wanted_rows = matrix.shape[0] if layout.is_sparse.any() and transfer.is_on_device(matrix) else 0
        for _, block in self.dense_blocks(matrix, None, n_wanted_rows, BINNING_BYTES_PER_CELL * count_cells(matrix)):
            yield block

    def blocks_for_trees(self, matrix: Matrix, n_wanted_rows: int, other_bytes: int) -> Blocks:
        """Blocks of so many rows, as far as there is room for them beside `other_bytes`."""
        if isinstance(matrix, SparseMatrix):
            n_entries = matrix.by_row.nnz + matrix.shape[0]  # A row counts as one more than it has.
            n_wanted = min(n_entries * n_wanted_rows // max(matrix.shape[0], 1), n_entries)
            block_entries = cells_with_room(n_wanted, self.block_cells, BYTES_PER_ENTRY, other_bytes)
            return transfer.sparse_blocks(matrix, block_entries)
        if count_cells(matrix) > self.block_cells and not Upload(matrix).is_row_major:
            (matrix,) = self.upload([matrix])  # The GPU then converts and transposes it, and not the host.
        return self.dense_blocks(matrix, None, n_wanted_rows, other_bytes)
