"""Numba kernels on NumPy arrays. Importing this package imports Numba."""

from collections.abc import Sequence

import numpy as np

from gpuboost.exact import Array, HostArray
from gpuboost.kernels.arrays import narrow_thresholds
from gpuboost.kernels.cpu.binning import Bins, allocate_bins, bin_block
from gpuboost.kernels.cpu.prediction import WALKERS, add_trees
from gpuboost.kernels.cpu.workspace import CpuWorkspace
from gpuboost.kernels.portable import PortableKernels
from gpuboost.kernels.protocol import Job, Limits, Matrix, PackedTrees, Workspace, row_blocks, spans

CELLS_PER_THREAD = 1 << 14  # below this, coordination costs more than a thread brings
STEPS_PER_BLOCK = 1 << 17  # pairs of a row and a tree


class CpuKernels(PortableKernels):
    """Borrows the search for distinct values from the portable kernels."""

    name = "numba"
    limits = Limits(
        block_cells=1 << 18,
        pool_bytes=1 << 29,
        rows_per_slot=4096,
        log_bytes=1 << 20,
        lanes=1,
        wave_width=1024,
        speculation=1,
    )

    def __init__(self, n_jobs: int | None) -> None:
        super().__init__(np.empty(0), n_jobs)

    def read_block(self, matrix: Matrix, rows: slice) -> HostArray:
        """Always contiguous, aligned and read-only, so that Numba compiles one version for each precision."""
        block = np.require(self.load(matrix.read(rows)), requirements=["C", "A"]).view()
        block.flags.writeable = False
        return block

    def bin(self, matrices: Sequence[Matrix], edges: HostArray) -> Bins:
        bins = allocate_bins(sum(matrix.shape[0] for matrix in matrices), len(edges))
        narrow = {matrix.dtype: narrow_thresholds(edges, matrix.dtype) for matrix in matrices}

        def fill(part: tuple[Matrix, slice, int]) -> None:
            matrix, rows, first_row = part
            bin_block(self.read_block(matrix, rows), narrow[matrix.dtype], first_row, *bins)

        self.map(fill, list(row_blocks(matrices, self.limits.block_cells)))
        return bins

    def workspace(self, bins: Bins, job: Job) -> Workspace:
        return CpuWorkspace(bins, job, min(self.n_threads, 1 + bins.by_column.size // CELLS_PER_THREAD))

    def predict(self, matrix: Matrix, trees: PackedTrees, start: Array) -> Array:
        scores = np.empty((matrix.shape[0], start.shape[1]))
        scores[:] = self.load(start)

        def fill(rows: slice) -> None:
            add_trees(self.read_block(matrix, rows), *trees, scores[rows], np.empty(WALKERS, np.uint32))

        wanted = max(STEPS_PER_BLOCK // max(len(trees.roots), 1), 4 * WALKERS, matrix.shape[0] // 256)
        self.map(fill, list(spans(matrix.shape[0], min(wanted, self.limits.block_cells // matrix.shape[1]))))
        return scores
