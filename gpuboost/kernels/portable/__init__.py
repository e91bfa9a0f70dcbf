"""The definition: standard array calls only, in any array-API library."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from array_api_compat import array_namespace, device, is_cupy_array, is_numpy_array

from gpuboost.array_types import Array, HostArray
from gpuboost.exact.expression import Program
from gpuboost.exact.reductions import any_true, count_true
from gpuboost.kernels.arrays import convert, cuda_index, flush, take_rows, to_host
from gpuboost.kernels.binned import BinLayout, BinnedMatrix
from gpuboost.kernels.portable import ranking
from gpuboost.kernels.portable.prediction import add_credits, add_trees
from gpuboost.kernels.portable.workspace import PortableWorkspace
from gpuboost.kernels.protocol import (
    Item,
    Limits,
    Matrix,
    PackedTrees,
    Queries,
    Result,
    SortedColumns,
    TrainingInputs,
    Walk,
    Workspace,
    row_blocks,
    spans,
)
from gpuboost.kernels.records import MISSING_BIN
from gpuboost.kernels.threads import count_threads

if TYPE_CHECKING:
    from gpuboost.kernels.cuda.context import GpuContext


def gpu_context(index: int) -> "GpuContext":
    from gpuboost.kernels.cuda.context import GpuContext

    return GpuContext(index)


class PortableKernels:
    """Works in the library of `like`, on its device."""

    name = "portable"
    limits = Limits(
        block_cells=1 << 21,
        pool_bytes=1 << 28,
        rows_per_slot=1,
        log_bytes=1 << 21,
        tree_slots=1,
        wave_width=256,
        speculation=256,
    )

    def __init__(self, like: Array, n_jobs: int | None = None) -> None:
        self.xp, self.place = array_namespace(like), device(like)
        self.n_jobs = n_jobs if is_numpy_array(like) else 1  # other libraries have their own parallelism
        index = cuda_index(like)
        self.device = "cpu" if index is None else f"cuda:{index}"
        # Other libraries compute where an array is, but CuPy computes on the current GPU.
        self.context = gpu_context(like.device.id) if is_cupy_array(like) else None

    @cached_property
    def n_threads(self) -> int:
        return count_threads(self.n_jobs)

    def active(self) -> AbstractContextManager[object]:
        return nullcontext() if self.context is None else self.context.active()

    def paused(self) -> AbstractContextManager[object]:
        return nullcontext() if self.context is None else self.context.paused()

    def scope(self) -> AbstractContextManager[object]:
        return self.active()

    def reserve(self, row_counts: Sequence[int], n_features: int, n_outputs: int) -> None:
        n_rows = sum(row_counts)
        try:
            self.xp.empty((n_features, n_rows), dtype=self.xp.uint8, device=self.place)
        except MemoryError:
            raise MemoryError(
                f"The bins of {n_rows:,} rows by {n_features:,} columns need {n_rows * n_features / 2**30:,.1f} GiB "
                "or more: a byte a cell, even if the input is sparse. Use fewer rows or columns."
            ) from None

    def adopt(self, array: Array) -> Array:
        return self.load(array)

    def load(self, array: Array) -> Array:
        return convert(array, self.xp, self.place)

    def take_rows(self, array: Array, rows: slice | HostArray) -> Array:
        return take_rows(array, rows)

    def map(self, function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        if len(items) < 2 or self.n_threads == 1:
            return [function(item) for item in items]
        with ThreadPoolExecutor(self.n_threads, "gpuboost") as pool:
            return list(pool.map(function, items))

    def count_distinct(self, block: Array, limit: int) -> HostArray:
        values, n_present = PortableKernels.sort_columns(self, block, np.arange(block.shape[1]))
        is_present = self.load(np.arange(1, block.shape[0])) < self.load(n_present[:, None])
        n_rises = to_host(count_true((values[:, 1:] > values[:, :-1]) & is_present, axis=1))
        return np.minimum(n_rises + (n_present > 0), limit + 1)

    def sort_columns(self, block: Array, columns: HostArray) -> SortedColumns:
        xp = self.xp
        picked = flush(xp.take(self.load(block).T, self.load(columns), axis=0))
        n_present = np.full(len(columns), block.shape[0])
        is_missing = xp.isnan(picked)
        if any_true(is_missing):
            picked = xp.where(is_missing, xp.inf, picked)  # The standard leaves open where NaN sorts.
            n_present -= to_host(count_true(is_missing, axis=1))
        return SortedColumns(xp.sort(picked, axis=1, stable=False), n_present)

    def distinct_values(self, matrix: Matrix, columns: HostArray, limit: int) -> list[HostArray | None]:
        xp = self.xp
        found = [np.empty(0)] * len(columns)

        def add_block(rows: slice) -> dict[int, HostArray]:
            block = self.load(matrix.read(rows))
            return {
                index: to_host(xp.unique_values(flush(values[~xp.isnan(values)])))
                for index, values in enumerate(block[:, column] for column in columns.tolist())
                if len(found[index]) <= limit
            }

        blocks = list(spans(matrix.shape[0], max(self.limits.block_cells // matrix.shape[1], 4096)))
        for some in spans(len(blocks), 16):
            for block_values in self.map(add_block, blocks[some]):
                for index, values in block_values.items():
                    found[index] = np.union1d(found[index], values[: limit + 1])
        return [values if len(values) <= limit else None for values in found]

    def map_blocks(self, function: Callable[[Matrix, slice, int], None], matrices: Iterable[Matrix]) -> None:
        """Call with each block's matrix, rows, and first row among all. One matrix is held at a time."""
        first_row = 0
        for matrix in matrices:
            blocks = [
                (each, rows, first_row + first) for each, rows, first in row_blocks([matrix], self.limits.block_cells)
            ]
            self.map(lambda block: function(*block), blocks)
            first_row += matrix.shape[0]

    def bin(self, matrices: Iterable[Matrix], layout: BinLayout, n_rows: int, compact: bool) -> BinnedMatrix[Array]:
        """Return the bins as [feature, row]."""
        edges = layout.edges
        xp, device_edges = self.xp, self.load(edges)
        bins = xp.empty((len(edges), n_rows), dtype=xp.uint8, device=self.place)

        def fill(matrix: Matrix, rows: slice, first_row: int) -> None:
            block = xp.astype(flush(self.load(matrix.read(rows))), xp.float64)
            for feature in range(len(edges)):
                below = xp.searchsorted(device_edges[feature, :], block[:, feature])
                column = xp.astype(xp.where(xp.isnan(block[:, feature]), MISSING_BIN, below), xp.uint8)
                bins[feature, first_row : first_row + block.shape[0]] = column

        self.map_blocks(fill, matrices)
        return BinnedMatrix(layout, n_rows, bins)

    def workspace(self, binned: BinnedMatrix[Array], inputs: TrainingInputs) -> Workspace:
        return PortableWorkspace(binned, inputs, self.map)

    def predict(self, matrix: Matrix, trees: PackedTrees, start: Array) -> Array:
        xp = self.xp
        start = xp.broadcast_to(self.load(start), (matrix.shape[0], start.shape[1]))
        block_rows = self.limits.block_cells // max(matrix.shape[1], 32)
        return xp.concat(
            [
                add_trees(self.load(matrix.read(rows)), trees, start[rows, :])
                for rows in spans(matrix.shape[0], block_rows)
            ]
        )

    def add_shap_values(
        self, matrix: Matrix, trees: PackedTrees, walks: Iterable[Walk], shape: tuple[int, int]
    ) -> Array:
        xp, blocks = self.xp, [rows for _, rows, _ in row_blocks([matrix], self.limits.block_cells)]
        values = xp.zeros((shape[0] * shape[1], matrix.shape[0]), dtype=xp.float64, device=self.place)
        for walk, rows in ((walk, rows) for walk in walks for rows in blocks):
            add_credits(self.load(matrix.read(rows)), trees, walk, values, rows)
        return xp.reshape(values.T, (matrix.shape[0], *shape))

    def rank_rows(self, scores: Array, queries: Queries) -> Array:
        return ranking.rank_rows(scores, queries)

    def sum_pairs(self, scores: Array, ranked: Array, queries: Queries, program: Program) -> Array:
        return ranking.sum_pairs(scores, ranked, queries, program)
