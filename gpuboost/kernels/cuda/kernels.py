"""The CUDA kernel set. Importing this module imports CuPy.

`Kernels` describes the methods. Binning is launched from here, training from `workspace.py`, and prediction and SHAP
from `prediction.py`. A launch takes the kernel's arguments as a dict, by the names that they have in the CUDA source.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

import cupy
import numpy as np

from gpuboost.array_types import Array, HostArray
from gpuboost.exact.program import Program
from gpuboost.kernels.arrays import cuda_index, from_dlpack, narrow_thresholds, take_rows, to_host
from gpuboost.kernels.binned import BinLayout, BinnedMatrix
from gpuboost.kernels.blocks import HEAD_ROWS, Matrix, group_columns, span_of
from gpuboost.kernels.cuda import prediction, transfer
from gpuboost.kernels.cuda.context import GpuContext
from gpuboost.kernels.cuda.declarations import DISTINCT_SLOTS, MAX_WAVE_WIDTH, TILE
from gpuboost.kernels.cuda.launch import Kernel, device_shapes, load_kernels
from gpuboost.kernels.cuda.memory import FitMemory, give_back_cached_memory
from gpuboost.kernels.cuda.prediction import describe
from gpuboost.kernels.cuda.workspace import CudaWorkspace
from gpuboost.kernels.formulas import ArrayFormulas
from gpuboost.kernels.portable.ranking import rank_rows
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
from gpuboost.kernels.sparse import SparseMatrix
from gpuboost.kernels.training_inputs import TrainingInputs
from gpuboost.kernels.value_sets import ValueSets

# An empty slot in a table of distinct values has all its bits set.
EMPTY_SLOT = -1
EMPTY_SLOT_BYTE = 0xFF


def binning_kernel(name: str, dtype: str | np.dtype[np.floating]) -> Kernel:
    return load_kernels("binning", Feature=np.dtype(dtype))[name]


class CudaKernels(ArrayFormulas):
    name = "cuda"
    limits = Limits(
        block_cells=1 << 23,
        pool_bytes=1 << 30,
        rows_per_histogram_slot=1,
        pool_cells_per_entry=64,
        log_bytes=1 << 23,
        tree_slots=32,
        wave_width=MAX_WAVE_WIDTH,
        speculation=MAX_WAVE_WIDTH,
    )

    def __init__(self, index: int, n_jobs: int | None) -> None:
        self.device = f"cuda:{index}"
        self.n_jobs = n_jobs
        self.shapes = device_shapes(index)
        self.context = GpuContext(index)
        self.memory = FitMemory(self.device)

    def active(self) -> AbstractContextManager[object]:
        return self.context.active()

    def paused(self) -> AbstractContextManager[object]:
        return self.context.paused()

    @contextmanager
    def scope(self) -> Iterator[None]:
        with self.active(), self.memory.managed():
            yield

    def reserve(self, row_counts: Sequence[int], n_features: int, n_outputs: int) -> None:
        self.memory.reserve(row_counts, n_features, n_outputs, self.limits)

    def adopt(self, array: Array) -> Array:
        if isinstance(array, cupy.ndarray):
            return array
        if cuda_index(array) is None:
            return to_host(array)
        return from_dlpack(array)

    def load(self, array: Array) -> Array:
        return transfer.load(array)

    def take_rows(self, array: Array, rows: slice | HostArray) -> Array:
        if isinstance(rows, slice) or not transfer.can_gather(array):
            return take_rows(array, rows)
        return transfer.gather_rows(array, rows)

    def map(self, function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        return [function(item) for item in items]

    def read_blocks(self, matrix: Matrix, columns: HostArray | None = None) -> Iterator[tuple[slice, Array]]:
        return transfer.device_blocks(matrix, self.limits.block_cells, self.n_jobs, columns)

    def launch_on_cells(self, kernel: Kernel, n_cells: int, arguments: dict[str, Array]) -> None:
        threads = self.shapes.row_threads
        n_blocks = self.shapes.blocks(n_cells, threads)
        kernel.launch((n_blocks,), threads, arguments)

    def collect_distinct(self, blocks: Iterable[Array], columns: HostArray, limit: int) -> tuple[Array, Array]:
        """For those columns of the blocks: hash tables of their values, as [column, slot], and the tables' counts.

        A slot holds the bits of a float64. A column's table stops growing once it has more than `limit` values.
        """
        tables = cupy.empty((len(columns), DISTINCT_SLOTS), np.int64)
        # Unlike `fill`, this needs no kernel that CuPy would have to compile.
        tables.data.memset_async(EMPTY_SLOT_BYTE, tables.nbytes, cupy.cuda.get_current_stream())
        counts = cupy.zeros(len(columns), np.int32)
        arguments = {
            "listed": cupy.asarray(columns.astype(np.int32)),
            "n_listed": len(columns),
            "limit": limit,
            "tables": tables,
            "counts": counts,
        }
        for block in blocks:
            kernel = binning_kernel("collect_distinct", block.dtype)
            self.launch_on_cells(kernel, len(block) * len(columns), arguments | describe(block))
        return tables, counts

    def have_few_values_in_head(self, matrix: Matrix, columns: HostArray, limit: int) -> HostArray:
        """For each of those columns, whether the matrix's first rows have at most `limit` distinct values."""
        head = slice(0, min(matrix.shape[0], HEAD_ROWS))
        verdicts = []
        for group in group_columns(columns, self.limits.block_cells // HEAD_ROWS):
            block = transfer.contiguous(self.load(matrix.read(head, span_of(group))))
            _, counts = self.collect_distinct([block], group - group[0], limit)
            verdicts.append(counts.get() <= limit)
        return np.concatenate(verdicts)

    def distinct_values(self, matrix: Matrix, is_wanted: HostArray, limit: int) -> ValueSets:
        found = ValueSets(is_wanted, limit)
        found.is_open[is_wanted] = self.have_few_values_in_head(matrix, np.flatnonzero(is_wanted), limit)
        columns = np.flatnonzero(found.is_open)
        if len(columns) == 0:
            return found
        blocks = (block for _, block in self.read_blocks(matrix, columns))
        # The blocks of a host matrix have only the columns that were asked for.
        columns_in_block = columns if transfer.is_on_device(matrix) else np.arange(len(columns))
        tables, _ = self.collect_distinct(blocks, columns_in_block, limit)
        slots = tables.get()
        is_filled = slots != EMPTY_SLOT
        found.add(np.repeat(columns, is_filled.sum(axis=1)), slots[is_filled].view(np.float64))
        return found

    def sort_columns(self, block: Array, columns: HostArray) -> SortedColumns:
        n_rows = block.shape[0]
        values = transfer.gather_rows(self.load(block).T, columns)
        n_missing = cupy.zeros(len(columns), np.int32)
        arguments = {"columns": values, "n_columns": len(columns), "n_rows": n_rows, "n_missing": n_missing}
        self.launch_on_cells(binning_kernel("prepare_sort", values.dtype), values.size, arguments)
        values.sort(axis=1)  # In place, CuPy's sort compiles nothing.
        n_present = n_rows - n_missing.get().astype(np.int64)
        return SortedColumns(values, n_present)

    def are_smooth(self, columns: SortedColumns, rule: Smoothness) -> HostArray:
        values = columns.values
        n_columns, n_rows = values.shape
        n_flaws = cupy.zeros(n_columns, np.int32)
        arguments = {
            "columns": values,
            "n_columns": n_columns,
            "n_rows": n_rows,
            "n_present": cupy.asarray(columns.n_present.astype(np.int32)),
            "longest_runs": cupy.asarray(rule.longest_runs.astype(np.int32)),
            "n_neighbours": rule.n_neighbours,
            "wide_factor": rule.wide_factor,
            "n_flaws": n_flaws,
        }
        self.launch_on_cells(binning_kernel("find_flaws", values.dtype), values.size, arguments)
        return n_flaws.get() == 0

    def bin(self, matrices: Iterable[Matrix], layout: BinLayout, n_rows: int, compact: bool) -> BinnedMatrix[Array]:
        """The codes are stored as [feature, row]."""
        codes = self.memory.allocate_bins(layout.n_features * n_rows).reshape(layout.n_features, n_rows)
        arguments = {"by_column": codes, "column_length": n_rows}
        rows_before = 0
        for matrix in matrices:
            kernel = binning_kernel("bin_block", matrix.dtype)
            arguments["edges"] = cupy.asarray(
                narrow_thresholds(layout.padded_edges(np.arange(layout.n_features)), matrix.dtype)
            )
            for rows, block in self.read_blocks(matrix):
                arguments["first_row"] = rows_before + rows.start
                n_blocks = self.shapes.blocks(block.size, TILE * TILE)  # A block of threads bins a square at a time.
                kernel.launch((n_blocks,), self.shapes.row_threads, arguments | describe(block))
            rows_before += matrix.shape[0]
        return BinnedMatrix(layout, n_rows, codes)

    def take_bins(self, binned: BinnedMatrix[Array], rows: HostArray) -> BinnedMatrix[Array]:
        n_features = binned.layout.n_features
        codes = self.memory.allocate_bins(n_features * len(rows)).reshape(n_features, len(rows))
        arguments = {
            "source": binned.storage,
            "n_source_rows": binned.n_rows,
            "rows": cupy.asarray(rows.astype(np.int64, copy=False)),
            "n_rows": len(rows),
            "n_features": n_features,
            "target": codes,
        }
        self.launch_on_cells(load_kernels("gather")["gather_bins"], codes.size, arguments)
        return BinnedMatrix(binned.layout, len(rows), codes)

    def side_by_side(self, replays: Sequence[Callable[[], None]]) -> None:
        self.context.side_by_side(replays)

    def workspace(self, binned: BinnedMatrix[Array], inputs: TrainingInputs) -> Workspace:
        give_back_cached_memory()  # Binning has left its blocks in CuPy's pool.
        return CudaWorkspace(binned, inputs, self.shapes, self.memory.allocate_bins)

    def read_for_trees(self, matrix: Matrix) -> Iterator[tuple[slice, Array | transfer.SparseBlock]]:
        if isinstance(matrix, SparseMatrix):
            return transfer.sparse_blocks(matrix, self.limits.block_cells)
        return self.read_blocks(matrix)

    def predict(self, matrix: Matrix, trees: PackedTrees, start: Array) -> Array:
        return prediction.predict(matrix, trees, start, self.read_for_trees, self.shapes)

    def sum_by_leaf(self, binned: BinnedMatrix[Array], trees: BinnedTrees, amounts: HostArray) -> HostArray:
        return prediction.sum_by_leaf(binned.storage, trees, amounts, self.shapes)

    def add_shap_values(
        self, matrix: Matrix, trees: PackedTrees, walks: Iterable[Walk], shape: tuple[int, int]
    ) -> Array:
        n_columns, n_outputs = shape
        n_values = n_columns * n_outputs
        values = prediction.add_shap_values(matrix, trees, walks, n_values, self.read_for_trees, self.shapes)
        return values.reshape(matrix.shape[0], n_columns, n_outputs)

    def rank_rows(self, scores: Array, queries: Queries) -> Array:
        return rank_rows(scores, queries)  # The portable version is two of CuPy's sorts, and needs no tuning.

    def sum_pairs(self, scores: Array, ranked: Array, queries: Queries, program: Program) -> Array:
        n_rows = len(ranked)
        sums = cupy.empty((2, n_rows), np.int64)
        arguments = {"scores": cupy.ascontiguousarray(scores), "ranked": ranked, "n_rows": n_rows, "sums": sums}
        kernel = load_kernels("pairs", evaluate=program)["sum_pairs"]
        self.launch_on_cells(kernel, n_rows, queries._asdict() | arguments)
        return sums
