"""The CUDA kernel set. Importing this module imports CuPy.

`Kernels` describes the methods. The search for edges is launched from `edges.py`, binning from `binner.py`, training
from `workspace.py`, prediction from `prediction.py`, and SHAP from `shap.py`. A launch takes the kernel's arguments as
a dict, by their names in the CUDA source.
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
from gpuboost.kernels.cuda import edges, prediction, transfer
from gpuboost.kernels.cuda.binner import Binner
from gpuboost.kernels.cuda.bins import CudaBins
from gpuboost.kernels.cuda.context import GpuContext
from gpuboost.kernels.cuda.declarations import MAX_WAVE_WIDTH
from gpuboost.kernels.cuda.launch import device_shapes
from gpuboost.kernels.cuda.memory import FitMemory, give_back_cached_memory
from gpuboost.kernels.cuda.reading import Reader
from gpuboost.kernels.cuda.round_queue import CudaRoundQueue
from gpuboost.kernels.cuda.shap import Walker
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
    PairWalk,
    Queries,
    Result,
    Smoothness,
    SortedColumns,
    Walk,
    Workspace,
)
from gpuboost.kernels.round_queue import RoundQueue
from gpuboost.kernels.sparse import SparseMatrix
from gpuboost.kernels.threads import count_threads, map_in_threads
from gpuboost.kernels.training_inputs import TrainingInputs
from gpuboost.kernels.value_sets import ValueSets


class CudaKernels(ArrayFormulas):
    name = "cuda"
    most_workspaces = 1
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
        self.edge_tables = edges.EdgeTables()

    @property
    def reader(self) -> Reader:
        return Reader(self.limits.block_cells, self.n_jobs, self.memory)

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

    def upload(self, matrices: Sequence[Matrix], n_binned_cells: int = 0) -> Sequence[Matrix]:
        is_kept = n_binned_cells == 0
        training_bytes = self.memory.estimate_announced_bytes(matrices[0].shape[1], self.limits) if is_kept else 0
        return self.reader.upload(matrices, n_binned_cells, training_bytes)

    def take_rows(self, array: Array, rows: slice | HostArray) -> Array:
        if isinstance(rows, slice) or not transfer.can_gather(array):
            return take_rows(array, rows)
        return transfer.gather_rows(array, rows)

    def map(self, function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        return map_in_threads(function, items, count_threads(self.n_jobs))

    def have_few_values_in_head(self, matrix: Matrix, columns: HostArray, limit: int) -> HostArray:
        """For each of those columns, whether the matrix's first rows have at most `limit` distinct values."""
        head = slice(0, min(matrix.shape[0], HEAD_ROWS))
        counts = cupy.zeros(len(columns), np.int32)
        n_done = 0
        for group in group_columns(columns, self.limits.block_cells // HEAD_ROWS):
            block = transfer.contiguous(self.load(matrix.read(head, span_of(group))))
            edges.collect_distinct([block], group - group[0], limit, counts[n_done:], self.shapes)
            n_done += len(group)
        return counts.get() <= limit

    def distinct_values(self, matrix: Matrix, is_wanted: HostArray, limit: int) -> ValueSets:
        found = ValueSets(is_wanted, limit)
        found.is_open[is_wanted] = self.have_few_values_in_head(matrix, np.flatnonzero(is_wanted), limit)
        columns = np.flatnonzero(found.is_open)
        if len(columns) == 0:
            return found
        blocks = (block for _, block in self.reader.dense_blocks(matrix, columns))
        # The blocks of a host matrix have only the columns that were asked for.
        columns_in_block = columns if transfer.is_on_device(matrix) else np.arange(len(columns))
        counts = cupy.zeros(len(columns), np.int32)
        slots = edges.collect_distinct(blocks, columns_in_block, limit, counts, self.shapes).get()
        is_filled = slots != edges.EMPTY_SLOT
        found.add(np.repeat(columns, np.count_nonzero(is_filled, axis=1)), slots[is_filled].view(np.float64))
        return found

    def cells_to_sort(self, sample: Matrix) -> int:
        return self.reader.cells_to_sort(sample)

    def sort_columns(self, block: Array, columns: HostArray) -> SortedColumns:
        return edges.sort_columns(self.load(block), columns, self.limits.block_cells, self.shapes)

    def are_smooth(self, columns: SortedColumns, rule: Smoothness) -> HostArray:
        return edges.are_smooth(columns, rule, self.shapes)

    def values_beside_quantiles(
        self, columns: SortedColumns, chosen: HostArray, n_bins: HostArray, longest_run: int
    ) -> HostArray:
        return edges.values_beside_quantiles(columns, chosen, n_bins, self.shapes)

    def count_by_bin(self, matrices: Sequence[Matrix], layout: BinLayout) -> HostArray:
        give_back_cached_memory()  # Edges that took part of a block which the sort has left would keep all of it.
        blocks = (block for matrix in matrices for _, block in self.reader.dense_blocks(matrix))
        return edges.count_by_bin(blocks, layout, self.edge_tables, self.shapes)

    def bin(self, matrices: Iterable[Matrix], layout: BinLayout, n_rows: int, compact: bool) -> BinnedMatrix[CudaBins]:
        if layout.is_sparse.any():
            self.check_sparse_kernels()
        packing = pack_features(layout)
        give_back_cached_memory()  # Bins that took part of a larger, cached block would keep all of it.
        self.memory.place_bins(layout, packing.n_packs, self.limits)
        binner = Binner(layout, packing, self.edge_tables, n_rows, self.memory.allocate_bins, self.shapes)
        for matrix in matrices:
            if isinstance(matrix, SparseMatrix):
                self.check_sparse_kernels()
            for block in self.reader.blocks_for_bins(matrix, layout):
                binner.add(block)
        self.edge_tables.forget(layout.edges)
        return BinnedMatrix(layout, n_rows, binner.finish())

    def take_bins(self, binned: BinnedMatrix[CudaBins], rows: HostArray) -> BinnedMatrix[CudaBins]:
        give_back_cached_memory()  # Bins that took part of the block of an uploaded table would keep all of it.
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

    def predict(self, matrix: Matrix, trees: PackedTrees, start: Array) -> Array:
        return prediction.predict(matrix, trees, start, self.reader.blocks_for_trees, self.shapes)

    def sum_by_leaf(self, binned: BinnedMatrix[CudaBins], trees: BinnedTrees, amounts: HostArray) -> HostArray:
        return prediction.sum_by_leaf(binned, trees, amounts, self.shapes)

    def add_shap_values(
        self, matrix: Matrix, trees: PackedTrees, walks: Iterable[Walk], shape: tuple[int, int]
    ) -> Array:
        n_columns, n_outputs = shape
        walker = Walker(matrix, trees, self.reader.blocks_for_trees, self.shapes)
        values = walker.add_shap_values(walks, n_columns * n_outputs)
        return values.T.reshape(matrix.shape[0], n_columns, n_outputs)

    def add_interactions(self, matrix: Matrix, trees: PackedTrees, walks: Iterable[PairWalk], n_slots: int) -> Array:
        return Walker(matrix, trees, self.reader.blocks_for_trees, self.shapes).add_interactions(walks, n_slots)

    # A fit ranks within its recorded cycle, in `orders.py`. So these two need no tuning.

    def rank_rows(self, scores: Array, queries: Queries) -> Array:
        return ranking.rank_rows(scores, queries)

    def sum_pairs(self, scores: Array, ranked: Array, queries: Queries, program: Program) -> Array:
        return ranking.sum_pairs(scores, ranked, queries, program)
