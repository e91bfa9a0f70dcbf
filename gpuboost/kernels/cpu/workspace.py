"""A fit's buffers on the CPU, and its operations as entries in a team's list."""

from collections.abc import Callable

import numpy as np

from gpuboost.exact import Array, HostArray
from gpuboost.exact.sums import N_BUCKETS
from gpuboost.kernels.buffers import Buffers
from gpuboost.kernels.cpu import gradients, histogram, refit, rows, search
from gpuboost.kernels.cpu.binning import Bins
from gpuboost.kernels.cpu.buffers import CpuBuffers
from gpuboost.kernels.cpu.intrinsics import TILE_BYTES
from gpuboost.kernels.cpu.state import Operation, compile_operation, make_table
from gpuboost.kernels.cpu.team import make_team, run_together
from gpuboost.kernels.frontier import HostState, current_output, may_plant
from gpuboost.kernels.protocol import Job, lay_out_tasks
from gpuboost.kernels.records import N_BINS

SHARD_ROWS = 1 << 15  # whose scores and row lists fit in the second-level cache
MOST_SHARDS = 16  # for each thread


class CpuWorkspace(HostState):
    def __init__(self, bins: Bins, job: Job, n_threads: int) -> None:
        settings = job.settings[0]
        super().__init__(job, candidates_per_node=-(-settings["tree_features"] // search.GROUP))
        self.job, self.team = job, make_team(n_threads)
        self.by_tile, (_, n_rows, width) = bins.by_tile, bins.by_tile.shape
        n_features, n_outputs, features = len(job.bin_counts), len(job.scores), np.arange(len(job.bin_counts))
        # Routing finds a row's bin at columns_memory[column_starts[feature] + row * row_stride].
        has_columns = len(bins.by_column) > 0
        self.columns_memory = (bins.by_column if has_columns else bins.by_tile).reshape(-1)
        self.column_starts = features * n_rows if has_columns else features // width * n_rows * width + features % width
        self.row_stride = np.array([1 if has_columns else width], np.uint64)
        self.row_numbers = np.arange(0) if job.row_numbers is None else job.row_numbers
        self.bin_counts, self.target, self.draw_limits = job.bin_counts, job.target, job.draw_limits
        self.weight = job.target[0].view(np.float32) if job.weight is None else job.weight  # a stand-in, never used
        self.categorical, self.parameters, self.whole_weights = job.categorical, job.parameters, job.refit_weights
        most_refitted = len(self.whole_weights) + job.list_slack
        self.residuals, self.residual_weights = np.empty(most_refitted), np.empty(most_refitted, np.int64)
        self.scores = np.array(np.broadcast_to(job.scores, (n_outputs, n_rows)), order="C")
        self.derivatives = np.empty((n_outputs, 2 * n_rows), np.float32)  # gradient and hessian in turn
        self.draws = np.zeros(n_rows, np.uint8)
        self.draws[: settings["n_train"]] = 1

        self.columns = np.empty(n_features, np.int64)  # the round's features, rising
        self.tile_offsets = np.empty(n_features, np.int64)  # where each of them stands in its tile
        self.tile_starts = np.zeros(len(self.by_tile) + 1, np.int64)  # each tile's first in `columns`
        self.positions = np.empty(n_features, np.int64)  # by feature: its place in the draw, or -1

        rows_per_shard = max(SHARD_ROWS, int(settings["node_capacity"]))  # since a shard keeps bounds by node
        n_shards = n_threads * min(max(n_rows // (n_threads * rows_per_shard), 1), MOST_SHARDS)
        first_rows = np.arange(n_shards + 1) * n_rows // n_shards
        # With replacement, the drawn and undrawn rows together average under 1.4 entries a row.
        room = first_rows * 3 // 2 + np.arange(n_shards + 1) * job.list_slack if job.list_slack else first_rows
        self.shards = np.stack([first_rows, room], axis=1)  # a shard's first row, and first place in `order`
        self.order = np.empty((2, room[-1]), np.uint32)
        self.bounds = np.empty((2 * n_shards, settings["node_capacity"], 2), np.uint32)  # [list, node]

        self.count_bits = np.zeros(1, np.int64)
        self.pool = np.zeros((settings["n_slots"], n_features, 3, N_BINS), np.int64)
        self.flushes = np.full((len(self.tasks), len(self.by_tile)), histogram.UNWRITTEN, np.int64)
        self.allocate_scratch(n_threads, n_outputs)

        self.table = make_table(self)
        self.recording: list[int] | None = None
        self.submit(rows.draw_samples)  # without sampling, once and for all

    def allocate_scratch(self, n_threads: int, n_outputs: int) -> None:
        block_rows = histogram.BLOCK_ROWS + 1
        self.exponents = np.zeros((n_threads, n_outputs, 2, 256), np.int64)
        self.own_buckets = np.zeros((n_threads, 2, self.job.n_metrics * N_BUCKETS), np.int64)
        self.block_peaks = np.zeros((n_threads, 2, gradients.BLOCK_ROWS))
        self.block_terms = np.zeros((n_threads, 1 + self.job.n_metrics, gradients.BLOCK_ROWS), np.float32)
        self.block_rows = np.zeros((n_threads, block_rows + 2 * histogram.AHEAD), np.uint32)
        self.block_tiles = np.empty((n_threads, block_rows * TILE_BYTES), np.uint8)
        self.block_values = np.empty((n_threads, block_rows * 2), np.int64)
        self.levels, self.ratios = np.empty((n_threads, N_BINS), np.int64), np.empty((n_threads, N_BINS))
        self.sides = np.empty((n_threads, N_BINS), np.uint8)
        self.cells = np.zeros((n_threads, TILE_BYTES * N_BINS * 2), np.int64)

    def submit(self, operation: Operation) -> None:
        address = compile_operation(operation).address
        if self.recording is None:
            run_together(np.array([address]), self.table, self.team, 1)
        else:
            self.recording.append(address)

    def record(self, operations: Callable[[], None]) -> Callable[[int], None]:
        self.recording = []
        operations()
        addresses, self.recording = np.array(self.recording), None
        return lambda times: run_together(addresses, self.table, self.team, times)

    def draw_samples(self) -> None:
        if self.job.draws_rows or self.job.draws_columns:
            self.submit(rows.draw_samples)

    def compute_gradients(self) -> None:
        self.submit(gradients.gradient_operation(self.job.program, self.job.coupling))

    def plant_roots(self) -> None:
        if self.job.is_shard and may_plant(self):
            counts = self.exponents[:, current_output(self)]
            counts[0], counts[1:] = self.job.add_up(counts.sum(axis=0)), 0
        self.submit(gradients.plant_roots)

    def route_rows(self) -> None:
        self.submit(rows.route_rows)

    def build_histograms(self) -> None:
        if not self.job.is_shard:
            self.submit(histogram.build_histograms)
        elif self.growth[0]["n_tasks"]:
            tasks = self.tasks[: self.growth[0]["n_tasks"]]
            bounds = self.bounds[::2, tasks["node"]]
            self.growth["n_listed"] = lay_out_tasks(tasks, (bounds[..., 1] - bounds[..., 0]).sum(axis=0))
            self.submit(histogram.build_histograms)
            self.add_peers(tasks)

    def add_peers(self, tasks: HostArray) -> None:
        columns, n_channels = (
            self.columns[: self.settings[0]["tree_features"]],
            3 - self.settings[0]["constant_hessian"],
        )
        cells = tasks["node"][:, None] % len(self.pool), columns, slice(n_channels)
        own = self.pool[cells]
        own[tasks["count"] == 0] = 0  # nothing was written there
        self.pool[cells] = self.job.add_up(own)

    def search_splits(self) -> None:
        self.submit(search.search_splits)

    def choose_splits(self) -> None:
        self.submit(search.choose_splits)

    def refit_leaves(self) -> None:
        if self.settings[0]["refit"]:
            self.submit(refit.refit_leaves)
            self.submit(refit.settle_values)

    def update_scores(self) -> None:
        self.submit(rows.update_scores)

    def close_trees(self) -> None:
        self.submit(search.close_trees)

    def write_rows(self, target: Array, weight: Array) -> None:
        self.target[0, : len(target)], self.weight[: len(weight)] = target, weight
        self.progress["new_round"] = 1

    def read_scores(self) -> Array:
        return self.scores

    def buffers(self) -> Buffers:
        return CpuBuffers(self)
