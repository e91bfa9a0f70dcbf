"""Numba kernels on NumPy arrays. Importing this package imports Numba."""

from collections.abc import Callable, Iterable
from functools import partial

import numpy as np

from gpuboost.array_types import Array, HostArray
from gpuboost.exact.expression import Program
from gpuboost.kernels.arrays import narrow_thresholds
from gpuboost.kernels.binned import BinLayout, BinnedMatrix
from gpuboost.kernels.cpu import ranking
from gpuboost.kernels.cpu.binning import Bins, allocate_bins, bin_block
from gpuboost.kernels.cpu.prediction import WALKERS, add_credits, add_trees
from gpuboost.kernels.cpu.workspace import CpuWorkspace
from gpuboost.kernels.portable import PortableKernels
from gpuboost.kernels.protocol import Limits, Matrix, PackedTrees, Queries, TrainingInputs, Walk, Workspace, spans
from gpuboost.kernels.records import BRANCH, N_POINTS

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
        tree_slots=1,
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

    def bin(self, matrices: Iterable[Matrix], layout: BinLayout, n_rows: int, compact: bool) -> BinnedMatrix[Bins]:
        edges = layout.edges
        bins, narrow = (
            allocate_bins(n_rows, len(edges), compact),
            {name: narrow_thresholds(edges, name) for name in BRANCH},
        )

        def fill(matrix: Matrix, rows: slice, first_row: int) -> None:
            bin_block(self.read_block(matrix, rows), narrow[matrix.dtype], first_row, *bins)

        self.map_blocks(fill, matrices)
        return BinnedMatrix(layout, n_rows, bins)

    def workspace(self, binned: BinnedMatrix[Bins], inputs: TrainingInputs) -> Workspace:
        return CpuWorkspace(
            binned, inputs, min(self.n_threads, 1 + binned.layout.n_features * binned.n_rows // CELLS_PER_THREAD)
        )

    def predict(self, matrix: Matrix, trees: PackedTrees, start: Array) -> Array:
        scores = np.empty((matrix.shape[0], start.shape[1]))
        scores[:] = self.load(start)

        def fill(rows: slice) -> None:
            add_trees(self.read_block(matrix, rows), *trees, scores[rows], np.empty(WALKERS, np.uint32))

        wanted = max(STEPS_PER_BLOCK // max(len(trees.roots), 1), 4 * WALKERS, matrix.shape[0] // 256)
        self.map(fill, list(spans(matrix.shape[0], min(wanted, self.limits.block_cells // matrix.shape[1]))))
        return scores

    def add_shap_values(
        self, matrix: Matrix, trees: PackedTrees, walks: Iterable[Walk], shape: tuple[int, int]
    ) -> Array:
        values, depth = np.zeros((matrix.shape[0], shape[0] * shape[1])), int(trees.depths.max(initial=0))

        def fill(walk: Walk, rows: slice) -> None:
            stacks = np.zeros((depth + 1, 2), np.int64), np.zeros((depth + 1, 2, N_POINTS))
            add_credits(self.read_block(matrix, rows), trees.branches, trees.sets, *walk, values[rows], *stacks)

        for walk in walks:
            self.map(
                partial(fill, walk), list(spans(len(values), min(256, self.limits.block_cells // matrix.shape[1])))
            )
        return values.reshape(-1, *shape)

    def map_queries(self, function: Callable[[HostArray], None], queries: Queries) -> None:
        """Call with the starts of a range of queries, and the start after them."""
        n_queries = len(queries.starts) - 1
        parts = spans(n_queries, n_queries * CELLS_PER_THREAD // len(queries.rows))
        self.map(function, [queries.starts[part.start : part.stop + 1] for part in parts])

    def rank_rows(self, scores: Array, queries: Queries) -> Array:
        ranked, scores = np.empty_like(queries.rows), np.ascontiguousarray(scores)
        self.map_queries(lambda starts: ranking.rank_rows(scores, queries.rows, starts, ranked), queries)
        return ranked

    def sum_pairs(self, scores: Array, ranked: Array, queries: Queries, program: Program) -> Array:
        sums, add_pairs, scores = (
            np.zeros((2, len(ranked)), np.int64),
            ranking.pair_kernel(program),
            np.ascontiguousarray(scores),
        )
        self.map_queries(lambda starts: add_pairs(scores, ranked, starts, *queries[3:], sums), queries)
        return sums
