"""The CUDA kernel set. Importing this module imports CuPy."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

import cupy
import numpy as np

from gpuboost.array_types import Array, HostArray
from gpuboost.exact.expression import Program
from gpuboost.kernels.arrays import cuda_index, from_dlpack, narrow_thresholds, take_rows, to_host
from gpuboost.kernels.binned import BinLayout, BinnedMatrix
from gpuboost.kernels.cuda import prediction, transfer
from gpuboost.kernels.cuda.context import GpuContext
from gpuboost.kernels.cuda.launch import Kernel, device_shapes, load_kernels
from gpuboost.kernels.cuda.memory import FitMemory, give_back_cached_memory
from gpuboost.kernels.cuda.prediction import describe
from gpuboost.kernels.cuda.source import DISTINCT_SLOTS, MAX_WAVE_WIDTH, TILE
from gpuboost.kernels.cuda.workspace import CudaWorkspace
from gpuboost.kernels.portable.ranking import rank_rows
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
)

NO_VALUE = -1  # in a slot of a table of distinct values: all bits are set


def binning_kernel(name: str, dtype: str | np.dtype[np.floating]) -> Kernel:
    return load_kernels("binning", Feature=np.dtype(dtype))[name]


class CudaKernels:
    name = "cuda"
    limits = Limits(
        block_cells=1 << 23,
        pool_bytes=1 << 30,
        rows_per_slot=1,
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
        return to_host(array) if cuda_index(array) is None else from_dlpack(array)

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

    def launch_on_cells(self, kernel: Kernel, n_cells: int, values: dict[str, Array]) -> None:
        threads = self.shapes.row_threads
        kernel.launch((self.shapes.blocks(n_cells, threads),), threads, values)

    def collect_distinct(self, blocks: Iterable[Array], columns: HostArray, limit: int) -> tuple[Array, Array]:
        """For those columns of the blocks: hash tables of their values, as [column, slot], and the tables' counts."""
        tables = cupy.empty((len(columns), DISTINCT_SLOTS), np.int64)
        tables.data.memset_async(0xFF, tables.nbytes, cupy.cuda.get_current_stream())
        counts = cupy.zeros(len(columns), np.int32)
        values = {"listed": cupy.asarray(columns.astype(np.int32)), "n_listed": len(columns), "limit": limit}
        values |= {"tables": tables, "counts": counts}
        for block in blocks:
            kernel = binning_kernel("collect_distinct", block.dtype)
            self.launch_on_cells(kernel, len(block) * len(columns), values | describe(block))
        return tables, counts

    def count_distinct(self, block: Array, limit: int) -> HostArray:
        _, counts = self.collect_distinct([transfer.contiguous(self.load(block))], np.arange(block.shape[1]), limit)
        return np.minimum(counts.get(), limit + 1)

    def distinct_values(self, matrix: Matrix, columns: HostArray, limit: int) -> list[HostArray | None]:
        blocks = (block for _, block in self.read_blocks(matrix, columns))
        places_in_blocks = columns if transfer.is_on_device(matrix) else np.arange(len(columns))
        tables, _ = self.collect_distinct(blocks, places_in_blocks, limit)
        found = [np.sort(table[table != NO_VALUE].view(np.float64)) for table in tables.get()]
        return [values if len(values) <= limit else None for values in found]

    def sort_columns(self, block: Array, columns: HostArray) -> SortedColumns:
        n_rows = block.shape[0]
        picked = transfer.gather_rows(self.load(block).T, columns)
        n_missing = cupy.zeros(len(columns), np.int32)
        values = {"columns": picked, "n_columns": len(columns), "n_rows": n_rows, "n_missing": n_missing}
        self.launch_on_cells(binning_kernel("prepare_sort", picked.dtype), picked.size, values)
        picked.sort(axis=1)  # In place, CuPy's sort compiles nothing.
        return SortedColumns(picked, n_rows - n_missing.get().astype(np.int64))

    def bin(self, matrices: Iterable[Matrix], layout: BinLayout, n_rows: int, compact: bool) -> BinnedMatrix[Array]:
        """Return the bins as [feature, row]."""
        edges = layout.edges
        by_column = self.memory.allocate_bins(len(edges) * n_rows).reshape(len(edges), n_rows)
        values, first_row = {"by_column": by_column, "column_length": by_column.shape[1]}, 0
        for matrix in matrices:
            kernel = binning_kernel("bin_block", matrix.dtype)
            values["edges"] = cupy.asarray(narrow_thresholds(edges, matrix.dtype))
            for rows, block in self.read_blocks(matrix):
                grid = (self.shapes.blocks(block.size, TILE * TILE),)
                arguments = values | describe(block) | {"first_row": first_row + rows.start}
                kernel.launch(grid, self.shapes.row_threads, arguments)
            first_row += matrix.shape[0]
        return BinnedMatrix(layout, n_rows, by_column)

    def workspace(self, binned: BinnedMatrix[Array], inputs: TrainingInputs) -> Workspace:
        give_back_cached_memory()  # that which binning used
        return CudaWorkspace(binned, inputs, self.shapes, self.memory.allocate_bins)

    def predict(self, matrix: Matrix, trees: PackedTrees, start: Array) -> Array:
        return prediction.predict(matrix, trees, start, self.read_blocks, self.shapes)

    def add_shap_values(
        self, matrix: Matrix, trees: PackedTrees, walks: Iterable[Walk], shape: tuple[int, int]
    ) -> Array:
        values = prediction.add_shap_values(matrix, trees, walks, shape[0] * shape[1], self.read_blocks, self.shapes)
        return values.reshape(matrix.shape[0], *shape)

    def rank_rows(self, scores: Array, queries: Queries) -> Array:
        return rank_rows(scores, queries)  # two of CuPy's sorts

    def sum_pairs(self, scores: Array, ranked: Array, queries: Queries, program: Program) -> Array:
        sums, threads = cupy.empty((2, len(ranked)), np.int64), self.shapes.row_threads
        values = queries._asdict() | {"scores": cupy.ascontiguousarray(scores), "ranked": ranked, "sums": sums}
        kernel = load_kernels("pairs", evaluate=program)["sum_pairs"]
        kernel.launch((self.shapes.blocks(len(ranked), threads),), threads, values | {"n_rows": len(ranked)})
        return sums
