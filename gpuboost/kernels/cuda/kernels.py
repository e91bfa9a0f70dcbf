"""The CUDA kernel set. Importing this module imports CuPy.

`Kernels` describes the methods. Binning is launched from `binner.py`, training from `workspace.py`, and prediction and
SHAP from `prediction.py`. A launch takes the kernel's arguments as a dict, by their names in the CUDA source.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

import cupy
import numpy as np

from gpuboost.array_types import Array, HostArray
from gpuboost.exact.program import Program
from gpuboost.kernels.arrays import cuda_index, from_dlpack, take_rows, to_host
from gpuboost.kernels.binned import BinLayout, BinnedMatrix
from gpuboost.kernels.blocks import HEAD_ROWS, Matrix, group_columns, span_of
from gpuboost.kernels.cuda import prediction, transfer
from gpuboost.kernels.cuda.binner import Binner
from gpuboost.kernels.cuda.bins import CudaBins
from gpuboost.kernels.cuda.context import GpuContext
from gpuboost.kernels.cuda.declarations import DISTINCT_SLOTS, MAX_WAVE_WIDTH
from gpuboost.kernels.cuda.launch import Kernel, device_shapes, launch_on_items, load_kernels
from gpuboost.kernels.cuda.memory import FitMemory, give_back_cached_memory
from gpuboost.kernels.cuda.prediction import describe
from gpuboost.kernels.cuda.round_queue import CudaRoundQueue
from gpuboost.kernels.cuda.shard import CudaShard
from gpuboost.kernels.cuda.workspace import CudaWorkspace
from gpuboost.kernels.formulas import ArrayFormulas
from gpuboost.kernels.packing import pack_features
from gpuboost.kernels.portable import ranking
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
from gpuboost.kernels.round_queue import RoundQueue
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
        burst_rows=1 << 32,
        tree_slots=32,
        wave_width=MAX_WAVE_WIDTH,
        speculation=MAX_WAVE_WIDTH,
    )

    def __init__(
        self, index: int, n_jobs: int | None, check_sparse_kernels: Callable[[], object] = lambda: None
    ) -> None:
        """`check_sparse_kernels` is called before a fit uses those, and raises if they do not work."""
        self.check_sparse_kernels = check_sparse_kernels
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

    def reserve(self, row_counts: Sequence[int], n_outputs: int) -> None:
        self.memory.reserve(row_counts, n_outputs)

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
        launch_on_items(kernel, n_cells, arguments, self.shapes)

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

    def bin(self, matrices: Iterable[Matrix], layout: BinLayout, n_rows: int, compact: bool) -> BinnedMatrix[CudaBins]:
        if layout.is_sparse.any():
            self.check_sparse_kernels()
        packing = pack_features(layout)
        self.memory.place_bins(layout, packing.n_packs, self.limits)
        binner = Binner(layout, packing, n_rows, self.memory.allocate_bins, self.shapes)
        for matrix in matrices:
            for block in self.read_for_bins(matrix, layout):
                binner.add(block)
        return BinnedMatrix(layout, n_rows, binner.finish())

    def read_for_bins(self, matrix: Matrix, layout: BinLayout) -> Iterator[Array | transfer.SparseBlock]:
        if not isinstance(matrix, SparseMatrix):
            yield from (block for _, block in self.read_blocks(matrix))
            return
        self.check_sparse_kernels()
        for rows in matrix.blocks(self.limits.block_cells):
            yield transfer.load_sparse(layout.read_sparse(matrix, rows))

    def take_bins(self, binned: BinnedMatrix[CudaBins], rows: HostArray) -> BinnedMatrix[CudaBins]:
        return BinnedMatrix(binned.layout, len(rows), binned.storage.take(rows, self.memory.allocate_bins, self.shapes))

    def count_entries(self, binned: BinnedMatrix[CudaBins]) -> HostArray:
        n_bins = int(binned.layout.range_starts[-1])
        entries = binned.storage.entries
        return np.zeros(n_bins, np.int64) if entries is None else entries.count_by_bin(n_bins, self.shapes)

    def side_by_side(self, replays: Sequence[Callable[[], None]]) -> None:
        self.context.side_by_side(replays)

    def workspace(self, binned: BinnedMatrix[CudaBins], inputs: TrainingInputs) -> Workspace:
        give_back_cached_memory()  # Binning has left its blocks in CuPy's pool.
        workspace_class = CudaShard if inputs.is_distributed else CudaWorkspace
        return workspace_class(binned, inputs, self.shapes, self.memory.allocate_bins)

    def round_queue(self, workspace: Workspace) -> RoundQueue | None:
        assert isinstance(workspace, CudaWorkspace)
        return CudaRoundQueue(workspace)

    def read_for_trees(self, matrix: Matrix) -> Iterator[tuple[slice, Array | transfer.SparseBlock]]:
        if isinstance(matrix, SparseMatrix):
            return transfer.sparse_blocks(matrix, self.limits.block_cells)
        return self.read_blocks(matrix)

    def predict(self, matrix: Matrix, trees: PackedTrees, start: Array) -> Array:
        return prediction.predict(matrix, trees, start, self.read_for_trees, self.shapes)

    def sum_by_leaf(self, binned: BinnedMatrix[CudaBins], trees: BinnedTrees, amounts: HostArray) -> HostArray:
        return prediction.sum_by_leaf(binned, trees, amounts, self.shapes)

    def add_shap_values(
        self, matrix: Matrix, trees: PackedTrees, walks: Iterable[Walk], shape: tuple[int, int]
    ) -> Array:
        n_columns, n_outputs = shape
        n_values = n_columns * n_outputs
        values = prediction.add_shap_values(matrix, trees, walks, n_values, self.read_for_trees, self.shapes)
        return values.reshape(matrix.shape[0], n_columns, n_outputs)

    # A fit ranks within its recorded cycle, in `orders.py`. So these two need no tuning.

    def rank_rows(self, scores: Array, queries: Queries) -> Array:
        return ranking.rank_rows(scores, queries)

    def sum_pairs(self, scores: Array, ranked: Array, queries: Queries, program: Program) -> Array:
        return ranking.sum_pairs(scores, ranked, queries, program)
