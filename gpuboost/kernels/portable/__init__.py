"""The portable kernels: standard array calls only, in any array-API library.

They are the definition of every result. The Numba and CUDA kernels must give the same bytes, so these are the ones to
read first. To see how a tree grows, start at `workspace.py`, which has a fit's operations in order. They call on:

    bands.py         histograms in the shape that the search takes
    sampling.py      the rows and features of a round
    gradients.py     gradients and hessians, and how they become whole numbers
    routing.py       moving rows to their nodes' children
    histograms.py    each node's sums by feature and bin
    search.py        the best split in a histogram
    split_rules.py   which splits are allowed, how they are scored, and which way a row goes
    refit.py         leaves for quantile and Huber losses

`kernels/tree_builder.py` then decides which nodes are split. `binning.py` makes the codes that all this reads,
and `columns.py` serves the search for bin edges. `prediction.py`, `covers.py` and `shap.py` read fitted
trees, and this module has the kernel set itself. `Kernels` describes its methods.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, partial
from itertools import product
from typing import TYPE_CHECKING, Any

import numpy as np
from array_api_compat import array_namespace, device, is_cupy_array, is_numpy_array

from gpuboost.array_types import Array, HostArray
from gpuboost.exact.program import Program
from gpuboost.kernels.arrays import convert, cuda_index, take_rows
from gpuboost.kernels.binned import NO_ENTRIES, BinLayout, BinnedMatrix
from gpuboost.kernels.blocks import HEAD_ROWS, Matrix, group_columns, row_blocks, span_of, spans
from gpuboost.kernels.cuda.compiler import load_cupy
from gpuboost.kernels.formulas import ArrayFormulas
from gpuboost.kernels.portable import ranking
from gpuboost.kernels.portable.binning import CodeReader, PortableBins, bin_dense_block, bin_sparse_block
from gpuboost.kernels.portable.branches import load_branches
from gpuboost.kernels.portable.columns import (
    count_by_bin,
    is_smooth,
    list_distinct,
    lots_of_blocks,
    sort_columns,
    values_beside_quantiles,
)
from gpuboost.kernels.portable.covers import sum_by_leaf
from gpuboost.kernels.portable.feature_blocks import feature_blocks
from gpuboost.kernels.portable.prediction import add_trees
from gpuboost.kernels.portable.shap import add_credits, add_interactions
from gpuboost.kernels.portable.shard import PortableShard
from gpuboost.kernels.portable.workspace import PortableWorkspace
from gpuboost.kernels.protocol import (
    BinnedTrees,
    Item,
    Limits,
    PackedTrees,
    PairWalk,
    Queries,
    Result,
    Smoothness,
    SortedColumns,
    Walk,
    Workspace,
)
from gpuboost.kernels.ragged import Ragged
from gpuboost.kernels.round_queue import RoundQueue
from gpuboost.kernels.sparse import SparseMatrix
from gpuboost.kernels.threads import count_threads, map_in_threads
from gpuboost.kernels.training_inputs import TrainingInputs
from gpuboost.kernels.value_sets import ValueSets

if TYPE_CHECKING:
    from gpuboost.kernels.cuda.context import GpuContext

CELLS_PER_STORED_VALUE = 4  # Binning a sparse matrix's value takes the room of about so many dense cells.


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
        pool_cells_per_entry=4,
        log_bytes=1 << 21,
        burst_rows=1 << 22,
        tree_slots=1,
        wave_width=256,
        speculation=256,
    )
    n_reserved_rows = 0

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

    @property
    def most_workspaces(self) -> int:
        return 1  # Its bookkeeping holds the GIL.

    def active(self) -> AbstractContextManager[object]:
        return nullcontext() if self.context is None else self.context.active()

    def paused(self) -> AbstractContextManager[object]:
        return nullcontext() if self.context is None else self.context.paused()

    def scope(self) -> AbstractContextManager[object]:
        return self.active()

    def reserve(self, row_counts: Sequence[int], n_outputs: int) -> None:
        self.n_reserved_rows = sum(row_counts)

    def check_room_for_bins(self, n_bytes_per_row: int) -> None:
        n_rows = self.n_reserved_rows
        try:
            self.xp.empty((n_bytes_per_row, n_rows), dtype=self.xp.uint8, device=self.array_device)
        except MemoryError:
            raise MemoryError(
                f"The bins of {n_rows:,} rows need {n_rows * n_bytes_per_row / 2**30:,.1f} GiB or more, at "
                f"{n_bytes_per_row:,} bytes a row. Use fewer rows or columns."
            ) from None

    def adopt(self, array: Array) -> Array:
        return self.load(array)

    def load(self, array: Array) -> Array:
        return convert(array, self.xp, self.array_device)

    def upload(self, matrices: Sequence[Matrix], n_binned_cells: int = 0) -> Sequence[Matrix]:
        return matrices  # `adopt` has already moved the user's arrays.

    def cells_to_sort(self, sample: Matrix) -> int:
        return self.limits.block_cells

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

    def values_beside_quantiles(
        self, columns: SortedColumns, chosen: HostArray, n_bins: HostArray, longest_run: int
    ) -> HostArray:
        return values_beside_quantiles(columns, chosen, n_bins, longest_run)

    def count_by_bin(self, matrices: Sequence[Matrix], layout: BinLayout) -> HostArray:
        n_rows = sum(matrix.shape[0] for matrix in matrices)
        blocks = list(spans(layout.n_features, self.limits.block_cells // n_rows))
        return np.concatenate(self.map(partial(count_by_bin, matrices, layout), blocks))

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

    def map_blocks(
        self, function: Callable[[Matrix, slice, slice], Result], matrices: Iterable[Matrix]
    ) -> list[Result]:
        """Call with each block's matrix, its rows there, and its rows among all. One matrix is held at a time."""
        results = []
        rows_before = 0
        for matrix in matrices:
            if isinstance(matrix, SparseMatrix):
                blocks = list(matrix.blocks(self.limits.block_cells // CELLS_PER_STORED_VALUE))
            else:
                blocks = [rows for _, rows, _ in row_blocks([matrix], self.limits.block_cells)]
            arguments = [(matrix, rows, slice(rows_before + rows.start, rows_before + rows.stop)) for rows in blocks]
            results += self.map(lambda block: function(*block), arguments)
            rows_before += matrix.shape[0]
        return results

    def bin(self, matrices: Iterable[Matrix], layout: BinLayout, n_rows: int, compact: bool) -> BinnedMatrix[Any]:
        n_dense = len(layout.dense_features)
        self.check_room_for_bins(n_dense)
        codes = self.xp.empty((n_dense, n_rows), dtype=self.xp.uint8, device=self.array_device)

        def bin_block(matrix: Matrix, rows: slice, rows_among_all: slice) -> Ragged:
            if isinstance(matrix, SparseMatrix):
                return bin_sparse_block(layout.read_sparse(matrix, rows), layout, codes, rows_among_all)
            return bin_dense_block(self.load(matrix.read(rows)), layout, codes, rows_among_all)

        entries = Ragged.join([NO_ENTRIES, *self.map_blocks(bin_block, matrices)])
        return BinnedMatrix(layout, n_rows, PortableBins(codes, entries))

    def take_bins(self, binned: BinnedMatrix[Any], rows: HostArray) -> BinnedMatrix[Any]:
        codes, entries = binned.storage
        taken = PortableBins(self.xp.take(codes, self.load(rows), axis=1), entries.take(rows))
        return BinnedMatrix(binned.layout, len(rows), taken)

    def count_entries(self, binned: BinnedMatrix[Any]) -> HostArray:
        return np.bincount(binned.storage.entries.values, minlength=binned.layout.range_starts[-1])

    def side_by_side(self, replays: Sequence[Callable[[], None]]) -> None:
        for replay in replays:
            replay()

    def workspace(self, binned: BinnedMatrix[Any], inputs: TrainingInputs) -> Workspace:
        workspace_class = PortableShard if inputs.is_distributed else PortableWorkspace
        return workspace_class(binned, inputs, self.map)

    def round_queue(self, workspace: Workspace) -> RoundQueue | None:
        return None

    def predict(self, matrix: Matrix, trees: PackedTrees, start: Array) -> Array:
        xp = self.xp
        start = xp.broadcast_to(self.load(start), (matrix.shape[0], start.shape[1]))
        branches = load_branches(trees, like=start)
        scores = [start[:0, :]]  # There may be no rows.
        for rows, block in feature_blocks(matrix, self.limits.block_cells, like=start):
            scores.append(add_trees(block, trees, branches, start[rows, :]))
        return xp.concat(scores)

    def sum_by_leaf(self, binned: BinnedMatrix[Any], trees: BinnedTrees, amounts: HostArray) -> HostArray:
        return sum_by_leaf(CodeReader(binned.storage, binned.layout), trees, amounts)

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

    def add_interactions(self, matrix: Matrix, trees: PackedTrees, walks: Iterable[PairWalk], n_slots: int) -> Array:
        values = self.xp.zeros((n_slots, matrix.shape[0]), dtype=self.xp.float64, device=self.array_device)
        branches = load_branches(trees, like=values)
        for pairs in walks:
            for rows, block in feature_blocks(matrix, self.limits.block_cells, like=values):
                add_interactions(block, trees, branches, pairs, values, rows)
        return values

    def rank_rows(self, scores: Array, queries: Queries) -> Array:
        return ranking.rank_rows(scores, queries)

    def sum_pairs(self, scores: Array, ranked: Array, queries: Queries, program: Program) -> Array:
        return ranking.sum_pairs(scores, ranked, queries, program)
