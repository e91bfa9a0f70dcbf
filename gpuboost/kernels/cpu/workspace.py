"""A fit's buffers on the CPU, and its operations as entries in a team's list."""

from collections.abc import Callable

import numpy as np

from gpuboost.array_types import Array, HostArray
from gpuboost.exact.sums import N_BUCKETS
from gpuboost.kernels.binned import BinnedMatrix
from gpuboost.kernels.buffers import Buffers
from gpuboost.kernels.cpu import gradients, histogram, refit, rows, search
from gpuboost.kernels.cpu.binning import Bins
from gpuboost.kernels.cpu.buffers import CpuBuffers
from gpuboost.kernels.cpu.intrinsics import TILE_BYTES
from gpuboost.kernels.cpu.state import Operation, compile_operation, make_table
from gpuboost.kernels.cpu.team import make_team, run_together
from gpuboost.kernels.protocol import BuiltHistograms, TrainingInputs, lay_out_tasks
from gpuboost.kernels.records import N_BINS
from gpuboost.kernels.tree_builder import HostState, current_output, may_plant

SHARD_ROWS = 1 << 15  # whose scores and row lists fit in the second-level cache
MOST_SHARDS = 16  # for each thread


class CpuWorkspace(HostState):
    def __init__(self, binned: BinnedMatrix[Bins], inputs: TrainingInputs, n_threads: int) -> None:
        settings = inputs.settings
        bins = binned.storage
        super().__init__(inputs, candidates_per_node=-(-settings.tree_features // search.GROUP))
        self.inputs, self.team = inputs, make_team(n_threads)
        self.by_tile, (_, n_rows, width) = bins.by_tile, bins.by_tile.shape
        n_features, n_outputs, features = (
            len(binned.layout.n_value_bins),
            len(inputs.scores),
            np.arange(len(binned.layout.n_value_bins)),
        )
        # Routing finds a row's bin at columns_memory[column_starts[feature] + row * row_stride].
        has_columns = len(bins.by_column) > 0
        self.columns_memory = (bins.by_column if has_columns else bins.by_tile).reshape(-1)
        self.column_starts = features * n_rows if has_columns else features // width * n_rows * width + features % width
        self.row_stride = np.array([1 if has_columns else width], np.uint64)
        self.row_numbers = np.arange(0) if inputs.row_numbers is None else inputs.row_numbers
        self.bin_counts, self.target, self.draw_limits = binned.layout.n_value_bins, inputs.target, inputs.draw_limits
        self.weight = (
            inputs.target[0].view(np.float32) if inputs.weight is None else inputs.weight
        )  # a stand-in, never used
        self.categorical, self.parameters, self.integer_weights = (
            binned.layout.categorical,
            inputs.parameters,
            inputs.refit_weights,
        )
        most_refitted = len(self.integer_weights) + inputs.list_slack
        self.residuals, self.residual_weights = np.empty(most_refitted), np.empty(most_refitted, np.int64)
        self.scores = np.array(np.broadcast_to(inputs.scores, (n_outputs, n_rows)), order="C")
        self.derivatives = np.zeros((n_outputs, 2 * n_rows), np.float32)  # gradient and hessian in turn
        self.draws = np.zeros(n_rows, np.uint8)
        self.draws[: settings.n_train] = 1

        self.columns = np.empty(n_features, np.int64)  # the round's features, rising
        self.tile_offsets = np.empty(n_features, np.int64)  # where each of them stands in its tile
        self.tile_starts = np.zeros(len(self.by_tile) + 1, np.int64)  # each tile's first in `columns`
        self.positions = np.empty(n_features, np.int64)  # by feature: its place in the draw, or -1

        rows_per_shard = max(SHARD_ROWS, int(settings.node_capacity))  # since a shard keeps bounds by node
        n_shards = n_threads * min(max(n_rows // (n_threads * rows_per_shard), 1), MOST_SHARDS)
        first_rows = np.arange(n_shards + 1) * n_rows // n_shards
        # With replacement, the drawn and undrawn rows together average under 1.4 entries a row.
        room = first_rows * 3 // 2 + np.arange(n_shards + 1) * inputs.list_slack if inputs.list_slack else first_rows
        self.shards = np.stack([first_rows, room], axis=1)  # a shard's first row, and first place in `order`
        self.order = np.empty((2, room[-1]), np.uint32)
        self.bounds = np.empty((2 * n_shards, settings.node_capacity, 2), np.uint32)  # [list, node]

        self.count_bits = np.zeros(1, np.int64)
        self.pool = np.zeros((settings.n_histogram_slots, n_features, 3, N_BINS), np.int64)
        self.flushes = np.full((len(self.tasks), len(self.by_tile)), histogram.UNWRITTEN, np.int64)
        self.allocate_scratch(n_threads, n_outputs)

        self.table = make_table(self)
        self.recording: list[int] | None = None
        self.submit(rows.draw_samples)  # without sampling, once and for all

    def allocate_scratch(self, n_threads: int, n_outputs: int) -> None:
        block_rows = histogram.BLOCK_ROWS + 1
        self.exponents = np.zeros((n_threads, n_outputs, 2, 256), np.int64)
        self.own_buckets = np.zeros((n_threads, 2, self.inputs.n_metrics * N_BUCKETS), np.int64)
        self.block_peaks = np.zeros((n_threads, 2, gradients.BLOCK_ROWS))
        self.block_terms = np.zeros((n_threads, 1 + self.inputs.n_metrics, gradients.BLOCK_ROWS), np.float32)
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
        if self.inputs.draws_rows or self.inputs.draws_columns:
            self.submit(rows.draw_samples)

    def compute_gradients(self) -> None:
        self.submit(gradients.gradient_operation(self.inputs.program, self.inputs.coupling))

    def plant_roots(self) -> None:
        self.submit(gradients.plant_roots)

    def route_rows(self) -> None:
        self.submit(rows.route_rows)

    def build_histograms(self) -> None:
        if self.inputs.is_distributed:
            bounds = self.bounds[::2, self.current_tasks["node"]]
            own_counts = (bounds[..., 1] - bounds[..., 0]).sum(axis=0)
            self.tree_state["n_listed"] = lay_out_tasks(self.current_tasks, own_counts)
        self.submit(histogram.build_histograms)

    def search_splits(self) -> None:
        self.submit(search.search_splits)

    def choose_splits(self) -> None:
        self.submit(search.choose_splits)

    def refit_leaves(self) -> None:
        if self.settings[0].refit:
            self.submit(refit.refit_leaves)
            self.submit(refit.settle_values)

    def update_scores(self) -> None:
        self.submit(rows.update_scores)

    def close_trees(self) -> None:
        self.submit(search.close_trees)

    def write_derivatives(self, gradients: Array, hessians: Array) -> None:
        by_row = self.derivatives[0].reshape(-1, 2)[: len(gradients)]
        by_row[:, 0] = gradients
        by_row[:, 1] = hessians
        self.loop_state["new_round"] = 1

    def read_scores(self) -> Array:
        return self.scores

    def read_exponent_counts(self) -> HostArray | None:
        return self.exponents[:, current_output(self)].sum(axis=0) if may_plant(self) else None

    def write_exponent_counts(self, counts: HostArray) -> None:
        by_thread = self.exponents[:, current_output(self)]
        by_thread[0] = counts
        by_thread[1:] = 0

    def built_cells(self) -> tuple[HostArray, HostArray, slice]:
        """An index of the pool for the tasks' histograms, as [task, position, channel, code]."""
        settings = self.inputs.settings
        slots = self.current_tasks["node"] % settings.n_histogram_slots
        return slots[:, None], self.columns[: settings.tree_features], slice(2 if settings.constant_hessian else 3)

    def read_built_histograms(self) -> BuiltHistograms | None:
        if not len(self.current_tasks):
            return None
        sums = self.pool[self.built_cells()]
        sums[self.current_tasks["count"] == 0] = 0  # Without rows, nothing was written there.
        return BuiltHistograms(self.columns[: self.inputs.settings.tree_features], sums)

    def write_built_histograms(self, sums: HostArray) -> None:
        self.pool[self.built_cells()] = sums

    def buffers(self) -> Buffers:
        return CpuBuffers(self)
