"""The portable kernels: standard array calls only, in any array-API library.

They are the definition of every result. The Numba and CUDA kernels must give the same bytes, so these are the ones to
read first. To see how a tree grows, start at `workspace.py`, which has a fit's operations in order. They call on:

    sampling.py      the rows and features of a round
    gradients.py     gradients and hessians, and how they become whole numbers
    routing.py       moving rows to their nodes' children
    histograms.py    each node's sums by feature and bin
    search.py        the best split in a histogram
    split_rules.py   which splits are allowed, how they are scored, and which way a row goes
    refit.py         leaves for quantile and Huber losses

`kernels/tree_builder.py` then decides which nodes are split. `prediction.py`, `covers.py` and `shap.py` read fitted
trees, and this module has the kernel set itself, with binning. `columns.py` serves the search for bin edges. `Kernels`
describes the methods.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from itertools import product
from typing import TYPE_CHECKING, Any

import numpy as np
from array_api_compat import array_namespace, device, is_cupy_array, is_numpy_array

from gpuboost.array_types import Array, HostArray
from gpuboost.exact.program import Program
from gpuboost.kernels.arrays import convert, cuda_index, flush, take_rows
from gpuboost.kernels.binned import BinLayout, BinnedMatrix
from gpuboost.kernels.blocks import HEAD_ROWS, Matrix, group_columns, row_blocks, span_of
from gpuboost.kernels.cuda.compiler import load_cupy
from gpuboost.kernels.formulas import ArrayFormulas
from gpuboost.kernels.portable import ranking
from gpuboost.kernels.portable.branches import load_branches
from gpuboost.kernels.portable.columns import is_smooth, list_distinct, lots_of_blocks, sort_columns
from gpuboost.kernels.portable.covers import sum_by_leaf
from gpuboost.kernels.portable.feature_blocks import feature_blocks
from gpuboost.kernels.portable.prediction import add_trees
from gpuboost.kernels.portable.shap import add_credits
from gpuboost.kernels.portable.workspace import PortableWorkspace
from gpuboost.kernels.protocol import (
    BinnedTrees,
    Item,
    Limits,
    PackedTrees,
    Queries,
    Result,
    Smoothness,
    SortedColumns,
    Walk,
    Workspace,
)
from gpuboost.kernels.ragged import Ragged
from gpuboost.kernels.records import MISSING_BIN
from gpuboost.kernels.threads import count_threads, map_in_threads
from gpuboost.kernels.training_inputs import TrainingInputs
from gpuboost.kernels.value_sets import ValueSets

if TYPE_CHECKING:
    from gpuboost.kernels.cuda.context import GpuContext


def gpu_context(index: int) -> "GpuContext":
    """The import is late because it imports CuPy."""
    load_cupy()
    from gpuboost.kernels.cuda.context import GpuContext

    return GpuContext(index)


class PortableKernels(ArrayFormulas):
    """Works in the library of `like`, on its device."""

    name = "portable"
    limits = Limits(
        block_cells=1 << 21,
        pool_bytes=1 << 28,
        rows_per_histogram_slot=1,
        log_bytes=1 << 21,
        tree_slots=1,
        wave_width=256,
        speculation=256,
    )

    def __init__(self, like: Array, n_jobs: int | None = None) -> None:
        self.xp = array_namespace(like)
        self.array_device = device(like)  # as the library knows it
        self.n_jobs = n_jobs if is_numpy_array(like) else 1  # Other libraries have their own parallelism.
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
            self.xp.empty((n_features, n_rows), dtype=self.xp.uint8, device=self.array_device)
        except MemoryError:
            raise MemoryError(
                f"The bins of {n_rows:,} rows by {n_features:,} columns need {n_rows * n_features / 2**30:,.1f} GiB "
                "or more: a byte a cell, even if the input is sparse. Use fewer rows or columns."
            ) from None

    def adopt(self, array: Array) -> Array:
        return self.load(array)

    def load(self, array: Array) -> Array:
        return convert(array, self.xp, self.array_device)

    def take_rows(self, array: Array, rows: slice | HostArray) -> Array:
        return take_rows(array, rows)

    def map(self, function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        if len(items) < 2:  # Counting the cores takes longer than a small prediction.
            return list(map(function, items))
        return map_in_threads(function, items, self.n_threads)

    def sort_columns(self, block: Array, columns: HostArray) -> SortedColumns:
        return sort_columns(self.load(block), columns)

    def are_smooth(self, columns: SortedColumns, rule: Smoothness) -> HostArray:
        verdicts = [
            is_smooth(columns.values[column, :n_present], int(rule.longest_runs[column]), rule)
            for column, n_present in enumerate(columns.n_present.tolist())
        ]
        return np.array(verdicts, bool)

    def distinct_values(self, matrix: Matrix, is_wanted: HostArray, limit: int) -> ValueSets:
        found = ValueSets(is_wanted, limit)

        def search_block(rows: slice, columns: HostArray) -> tuple[Ragged, HostArray]:
            block = self.load(matrix.read(rows, span_of(columns)))
            return list_distinct(sort_columns(block, columns - columns[0]), limit)

        n_rows, n_columns = matrix.shape
        block_rows = max(self.limits.block_cells // n_columns, HEAD_ROWS)
        for lot in lots_of_blocks(n_rows, block_rows):
            groups = group_columns(np.flatnonzero(found.is_open), self.limits.block_cells // block_rows)
            blocks = list(product(lot, groups))
            lists_by_block = self.map(lambda block: search_block(*block), blocks)
            for (_, columns), lists in zip(blocks, lists_by_block, strict=True):
                found.add_lists(columns, *lists)
        return found

    def map_blocks(self, function: Callable[[Matrix, slice, int], None], matrices: Iterable[Matrix]) -> None:
        """Call with each block's matrix, rows, and first row among all. One matrix is held at a time."""
        rows_before = 0
        for matrix in matrices:
            blocks = list(row_blocks([matrix], self.limits.block_cells))
            arguments = [(matrix, rows, rows_before + first_row) for _, rows, first_row in blocks]
            self.map(lambda block: function(*block), arguments)
            rows_before += matrix.shape[0]

    def bin(self, matrices: Iterable[Matrix], layout: BinLayout, n_rows: int, compact: bool) -> BinnedMatrix[Array]:
        """The codes are stored as [feature, row]."""
        xp = self.xp
        edges = self.load(layout.padded_edges(np.arange(layout.n_features)))
        codes = xp.empty((layout.n_features, n_rows), dtype=xp.uint8, device=self.array_device)

        def bin_block(matrix: Matrix, rows: slice, first_row: int) -> None:
            block = flush(self.load(matrix.read(rows)))
            stop_row = first_row + block.shape[0]
            for feature in range(layout.n_features):
                values = xp.astype(block[:, feature], xp.float64)  # This copies, so the search reads no strided view.
                n_edges_below = xp.searchsorted(edges[feature, :], values)
                code = xp.where(xp.isnan(values), MISSING_BIN, n_edges_below)
                codes[feature, first_row:stop_row] = xp.astype(code, xp.uint8)

        self.map_blocks(bin_block, matrices)
        return BinnedMatrix(layout, n_rows, codes)

    def take_bins(self, binned: BinnedMatrix[Array], rows: HostArray) -> BinnedMatrix[Array]:
        return BinnedMatrix(binned.layout, len(rows), self.xp.take(binned.storage, self.load(rows), axis=1))

    def side_by_side(self, replays: Sequence[Callable[[], None]]) -> None:
        for replay in replays:
            replay()

    def workspace(self, binned: BinnedMatrix[Array], inputs: TrainingInputs) -> Workspace:
        return PortableWorkspace(binned, inputs, self.map)

    def predict(self, matrix: Matrix, trees: PackedTrees, start: Array) -> Array:
        xp = self.xp
        start = xp.broadcast_to(self.load(start), (matrix.shape[0], start.shape[1]))
        branches = load_branches(trees, like=start)
        scores = [start[:0, :]]  # There may be no rows.
        for rows, block in feature_blocks(matrix, self.limits.block_cells, like=start):
            scores.append(add_trees(block, trees, branches, start[rows, :]))
        return xp.concat(scores)

    def sum_by_leaf(self, binned: BinnedMatrix[Any], trees: BinnedTrees, amounts: HostArray) -> HostArray:
        return sum_by_leaf(binned.storage, trees, amounts)

    def add_shap_values(
        self, matrix: Matrix, trees: PackedTrees, walks: Iterable[Walk], shape: tuple[int, int]
    ) -> Array:
        xp = self.xp
        n_rows = matrix.shape[0]
        n_columns, n_outputs = shape
        values = xp.zeros((n_columns * n_outputs, n_rows), dtype=xp.float64, device=self.array_device)
        branches = load_branches(trees, like=values)
        for walk in walks:
            for rows, block in feature_blocks(matrix, self.limits.block_cells, like=values):
                add_credits(block, trees, branches, walk, values, rows)
        return xp.reshape(values.T, (n_rows, n_columns, n_outputs))

    def rank_rows(self, scores: Array, queries: Queries) -> Array:
        return ranking.rank_rows(scores, queries)

    def sum_pairs(self, scores: Array, ranked: Array, queries: Queries, program: Program) -> Array:
        return ranking.sum_pairs(scores, ranked, queries, program)
