"""The CUDA kernel set. Importing this module imports CuPy."""

import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import cupy
import numpy as np

from gpuboost.exact import Array, HostArray
from gpuboost.exact.expression import Program
from gpuboost.kernels.arrays import cuda_index, from_dlpack, narrow_thresholds, to_host
from gpuboost.kernels.cuda.launch import DEFAULT_SHARED_BYTES, Records, device_shapes, load_kernels
from gpuboost.kernels.cuda.source import DISTINCT_SLOTS, MAX_WAVE_WIDTH, TILE
from gpuboost.kernels.cuda.transfer import device_blocks, host_memory, is_on_device
from gpuboost.kernels.cuda.workspace import CudaWorkspace
from gpuboost.kernels.portable.ranking import rank_rows
from gpuboost.kernels.protocol import Item, Job, Limits, Matrix, PackedTrees, Queries, Result, Walk, Workspace
from gpuboost.kernels.records import N_BINS

PREDICTION_THREADS = 128


class CudaKernels:
    name = "cuda"
    limits = Limits(
        block_cells=1 << 23,
        pool_bytes=1 << 30,
        rows_per_slot=1,
        log_bytes=1 << 23,
        lanes=32,
        wave_width=MAX_WAVE_WIDTH,
        speculation=MAX_WAVE_WIDTH,
    )

    def __init__(self, index: int, n_jobs: int | None) -> None:
        self.index, self.n_jobs, self.device = index, n_jobs, f"cuda:{index}"
        self.shapes, self.needed_bytes = device_shapes(index), 0
        self.bins_on_host = False

    @contextmanager
    def scope(self) -> Iterator[None]:
        """A stream that can be captured and follows the caller's, and a pool that is emptied at the end."""
        with cupy.cuda.Device(self.index):
            stream, self.pool = cupy.cuda.Stream(non_blocking=True), cupy.cuda.MemoryPool()
            self.pool.set_limit(size=cupy.get_default_memory_pool().get_limit())
            stream.wait_event(cupy.cuda.get_current_stream().record())
            try:
                with stream, cupy.cuda.using_allocator(self.allocate):
                    yield
            except BaseException as error:
                stream.synchronize()
                if not isinstance(error, cupy.cuda.memory.OutOfMemoryError | KeyboardInterrupt):
                    raise
                traceback.clear_frames(error.__traceback__)  # a notebook keeps them, and so the buffers
                if isinstance(error, KeyboardInterrupt):
                    raise
                raise MemoryError(
                    f"{self.device} ran out of memory. The fit needs about {self.needed_bytes / 2**20:,.0f} MiB "
                    f"beside its input. {error} Free the GPU's memory, pass the data from the host, use fewer "
                    "rows or columns or a lower max_features_per_tree, or set device='cpu' for the same model."
                ) from None
            finally:
                stream.synchronize()
                self.pool.free_all_blocks()

    def allocate(self, size: int) -> Any:
        try:
            return self.pool.malloc(size)
        except cupy.cuda.memory.OutOfMemoryError:
            cupy.get_default_memory_pool().free_all_blocks()  # what the caller has freed is cached there
            return self.pool.malloc(size)

    def reserve(self, n_rows: int, n_features: int, n_outputs: int) -> None:
        padded, lanes = -(-n_features // TILE) * TILE, min(n_outputs, self.limits.lanes)
        pool_bytes = min(64 * lanes * padded * N_BINS * 24, self.limits.pool_bytes)
        bin_bytes, free = n_rows * (n_features + padded), cupy.cuda.runtime.memGetInfo()[0]
        needed = bin_bytes + n_rows * (12 + 16 * n_outputs + 6 * lanes) + pool_bytes
        free += cupy.get_default_memory_pool().free_bytes() + self.pool.free_bytes()
        if needed - bin_bytes <= min(free, self.pool.get_limit() or free) < needed and not self.bins_on_host:
            self.bins_on_host = True
            warnings.warn(
                f"The bins ({bin_bytes / 2**20:,.0f} MiB) do not fit on {self.device}, so its kernels read them "
                "from host memory. That is slower, and gives the same model.",
                RuntimeWarning,
                stacklevel=2,
            )
        self.needed_bytes += needed - bin_bytes * self.bins_on_host
        if not self.bins_on_host:
            cupy.empty(n_rows * n_features, np.uint8)  # the bins will reuse it

    def allocate_bins(self, n_bytes: int) -> Array:
        return host_memory(n_bytes) if self.bins_on_host else cupy.empty(n_bytes, np.uint8)

    def adopt(self, array: Array) -> Array:
        if isinstance(array, cupy.ndarray):
            return array
        return to_host(array) if cuda_index(array) is None else from_dlpack(array)

    def load(self, array: Array) -> Array:
        return cupy.asarray(array)

    def map(self, function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        return [function(item) for item in items]

    def distinct_values(self, matrix: Matrix, columns: HostArray, limit: int) -> list[HostArray | None]:
        kernel = load_kernels("binning", Feature=np.dtype(matrix.dtype))["collect_distinct"]
        tables = cupy.asarray(np.full((len(columns), DISTINCT_SLOTS), -1, np.int64))
        listed = columns if is_on_device(matrix) else np.arange(len(columns))
        values = {"listed": cupy.asarray(listed.astype(np.int32)), "n_listed": len(columns), "limit": limit}
        values |= {"tables": tables, "counts": cupy.zeros(len(columns), np.int32)}
        threads = self.shapes.row_threads
        for _, block in device_blocks(matrix, self.limits.block_cells, self.n_jobs, columns):
            blocks = self.shapes.blocks(len(block) * len(columns), threads)
            kernel.launch((blocks,), threads, values | describe(block))
        found = [np.sort(table[table != -1].view(np.float64)) for table in tables.get()]
        return [each if len(each) <= limit else None for each in found]

    def bin(self, matrices: Iterable[Matrix], edges: HostArray, n_rows: int, compact: bool) -> Array:
        """Return the bins as [feature, row]."""
        by_column = self.allocate_bins(len(edges) * n_rows).reshape(len(edges), n_rows)
        values, first_row = {"by_column": by_column, "column_length": by_column.shape[1]}, 0
        for matrix in matrices:
            kernel = load_kernels("binning", Feature=np.dtype(matrix.dtype))["bin_block"]
            values["edges"] = cupy.asarray(narrow_thresholds(edges, matrix.dtype))
            for rows, block in device_blocks(matrix, self.limits.block_cells, self.n_jobs):
                grid = (self.shapes.blocks(block.size, TILE * TILE),)
                arguments = values | describe(block) | {"first_row": first_row + rows.start}
                kernel.launch(grid, self.shapes.row_threads, arguments)
            first_row += matrix.shape[0]
        return by_column

    def workspace(self, bins: Array, job: Job) -> Workspace:
        self.pool.free_all_blocks()  # those that binning used
        return CudaWorkspace(bins, job, self.shapes, self.allocate_bins)

    def predict(self, matrix: Matrix, trees: PackedTrees, start: Array) -> Array:
        feature, threads = np.dtype(matrix.dtype), PREDICTION_THREADS
        stage_bytes = matrix.shape[1] * (threads + 1) * feature.itemsize
        staged = stage_bytes <= DEFAULT_SHARED_BYTES
        with cupy.cuda.Device(self.index):
            kernel = load_kernels("prediction", Feature=feature, Branch=trees.branches.dtype, MAX_DEPTH=8)["add_trees"]
            scores = cupy.empty((matrix.shape[0], start.shape[1]), np.float64)
            scores[...] = cupy.asarray(start)
            values = {
                "branches": Records.upload(trees.branches),
                "values": cupy.asarray(trees.values),
                "roots": cupy.asarray(trees.roots),
                "sets": cupy.asarray(trees.sets),
                "n_trees": len(trees.roots),
                "n_outputs": start.shape[1],
                "staged": staged,
            }
            for rows, block in device_blocks(matrix, self.limits.block_cells, self.n_jobs):
                arguments = values | describe(block) | {"scores": scores[rows]}
                kernel.launch((-(-len(block) // threads),), threads, arguments, stage_bytes if staged else 0)
        return scores

    def add_shap_values(
        self, matrix: Matrix, trees: PackedTrees, walks: Iterable[Walk], shape: tuple[int, int]
    ) -> Array:
        variant = {"Feature": np.dtype(matrix.dtype), "Branch": trees.branches.dtype}
        depth, threads = 1 << int(trees.depths.max(initial=8) - 1).bit_length(), PREDICTION_THREADS
        with cupy.cuda.Device(self.index):
            kernel = load_kernels("prediction", **variant, MAX_DEPTH=depth)["add_credits"]
            result = cupy.zeros((shape[0] * shape[1], matrix.shape[0]), np.float64)
            values = {"branches": Records.upload(trees.branches), "sets": cupy.asarray(trees.sets)}
            values |= {"values": result, "all_rows": matrix.shape[0]}
            for walk in walks:
                values |= {"edges": Records.upload(walk.edges), "n_edges": len(walk.edges)}
                values |= {"factors": cupy.asarray(walk.factors), "credits": cupy.asarray(walk.credits)}
                for rows, block in device_blocks(matrix, self.limits.block_cells, self.n_jobs):
                    kernel.launch(
                        (-(-len(block) // threads),), threads, values | describe(block) | {"first_row": rows.start}
                    )
            return result.T.reshape(matrix.shape[0], *shape)

    def rank_rows(self, scores: Array, queries: Queries) -> Array:
        return rank_rows(scores, queries)  # two of CuPy's sorts

    def sum_pairs(self, scores: Array, ranked: Array, queries: Queries, program: Program) -> Array:
        sums, threads = cupy.empty((2, len(ranked)), np.int64), self.shapes.row_threads
        values = queries._asdict() | {"scores": cupy.ascontiguousarray(scores), "ranked": ranked, "sums": sums}
        kernel = load_kernels("pairs", evaluate=program)["sum_pairs"]
        kernel.launch((self.shapes.blocks(len(ranked), threads),), threads, values | {"n_rows": len(ranked)})
        return sums


def describe(block: Array) -> dict[str, Array]:
    return {"block": block, "n_rows": block.shape[0], "n_features": block.shape[1]}
