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

`kernels/tree_builder.py` then decides which nodes are split. `binning.py` makes the codes that all this reads.
`prediction.py`, `covers.py` and `shap.py` read fitted trees, and this module has the kernel set itself.
`Kernels` describes its methods.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from array_api_compat import array_namespace, device, is_cupy_array, is_numpy_array

from gpuboost.array_types import Array, HostArray
from gpuboost.exact.program import Program
from gpuboost.exact.reductions import any_true, count_true
from gpuboost.kernels.arrays import convert, cuda_index, flush, take_rows, to_host
from gpuboost.kernels.binned import NO_ENTRIES, BinLayout, BinnedMatrix
from gpuboost.kernels.blocks import Matrix, row_blocks, spans
from gpuboost.kernels.cuda.compiler import load_cupy
from gpuboost.kernels.formulas import ArrayFormulas
from gpuboost.kernels.portable import ranking
from gpuboost.kernels.portable.binning import CodeReader, PortableBins, bin_dense_block, bin_sparse_block
from gpuboost.kernels.portable.branches import load_branches
from gpuboost.kernels.portable.covers import sum_by_leaf
from gpuboost.kernels.portable.feature_blocks import feature_blocks
from gpuboost.kernels.portable.prediction import add_trees
from gpuboost.kernels.portable.shap import add_credits
from gpuboost.kernels.portable.smoothness import is_smooth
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
from gpuboost.kernels.sparse import SparseMatrix
from gpuboost.kernels.threads import count_threads, map_in_threads
from gpuboost.kernels.training_inputs import TrainingInputs

if TYPE_CHECKING:
    from gpuboost.kernels.cuda.context import GpuContext

FEWEST_ROWS_TO_SEARCH = 4096  # in a block whose distinct values are sought, since each column costs several calls
BLOCKS_BETWEEN_MERGES = 16  # A column with too many distinct values is dropped only when the blocks' are merged.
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
        tree_slots=1,
        wave_width=256,
        speculation=256,
    )

    def __init__(self, like: Array, n_jobs: int | None = None) -> None:
        self.xp = array_namespace(like)
        self.array_device = device(like)  # as the library knows it
        self.n_jobs = n_jobs if is_numpy_array(like) else 1  # Other libraries have their own parallelism.
        self.n_reserved_rows = 0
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

    def take_rows(self, array: Array, rows: slice | HostArray) -> Array:
        return take_rows(array, rows)

    def map(self, function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        if len(items) < 2:  # Counting the cores takes longer than a small prediction.
            return [function(item) for item in items]
        return map_in_threads(function, items, self.n_threads)

    def count_distinct(self, block: Array, limit: int) -> HostArray:
        n_rows, n_columns = block.shape
        # A subclass's own `sort_columns` may do more than sort, as that of `Lockstep` does.
        values, n_present = PortableKernels.sort_columns(self, block, np.arange(n_columns))
        rises = values[:, 1:] > values[:, :-1]
        is_present = self.load(np.arange(1, n_rows)) < self.load(n_present[:, None])
        n_rises = to_host(count_true(rises & is_present, axis=1))
        n_distinct = np.where(n_present > 0, n_rises + 1, 0)
        return np.minimum(n_distinct, limit + 1)

    def sort_columns(self, block: Array, columns: HostArray) -> SortedColumns:
        xp = self.xp
        values = flush(xp.take(self.load(block).T, self.load(columns), axis=0))
        n_present = np.full(len(columns), block.shape[0])
        is_missing = xp.isnan(values)
        if any_true(is_missing):
            values = xp.where(is_missing, xp.inf, values)  # The standard leaves open where NaN sorts.
            n_present -= to_host(count_true(is_missing, axis=1))
        return SortedColumns(xp.sort(values, axis=1, stable=False), n_present)

    def are_smooth(self, columns: SortedColumns, rule: Smoothness) -> HostArray:
        verdicts = [
            is_smooth(columns.values[column, :n_present], int(rule.longest_runs[column]), rule)
            for column, n_present in enumerate(columns.n_present.tolist())
        ]
        return np.array(verdicts, bool)

    def distinct_values(self, matrix: Matrix, columns: HostArray, limit: int) -> list[HostArray | None]:
        xp = self.xp
        found = [np.empty(0) for _ in columns]

        def search_block(rows: slice) -> dict[int, HostArray]:
            """By position in `columns`, the distinct values of those that are still within the limit."""
            block = self.load(matrix.read(rows))
            found_in_block = {}
            for index, column in enumerate(columns.tolist()):
                if len(found[index]) <= limit:
                    values = block[:, column]
                    present = flush(values[~xp.isnan(values)])
                    found_in_block[index] = to_host(xp.unique_values(present))
            return found_in_block

        n_rows, n_columns = matrix.shape
        blocks = list(spans(n_rows, max(self.limits.block_cells // n_columns, FEWEST_ROWS_TO_SEARCH)))
        for batch in spans(len(blocks), BLOCKS_BETWEEN_MERGES):
            for found_in_block in self.map(search_block, blocks[batch]):
                for index, values in found_in_block.items():
                    found[index] = np.union1d(found[index], values[: limit + 1])
        return [values if len(values) <= limit else None for values in found]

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
        return PortableWorkspace(binned, inputs, self.map)

    def predict(self, matrix: Matrix, trees: PackedTrees, start: Array) -> Array:
        xp = self.xp
        start = xp.broadcast_to(self.load(start), (matrix.shape[0], start.shape[1]))
        branches = load_branches(trees, like=start)
        scores = []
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

    def rank_rows(self, scores: Array, queries: Queries) -> Array:
        return ranking.rank_rows(scores, queries)

    def sum_pairs(self, scores: Array, ranked: Array, queries: Queries, program: Program) -> Array:
        return ranking.sum_pairs(scores, ranked, queries, program)
