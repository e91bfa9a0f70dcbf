"""A fit on the CPU: this allocates the arrays that `state.py` declares, and hands operations to a team of threads.

`protocol.Workspace` says what each operation does. One that is called while a cycle is being recorded only joins the
recorded list. Otherwise the team runs it at once.
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from gpuboost.array_types import Array, HostArray
from gpuboost.exact.sums import N_BUCKETS
from gpuboost.kernels.binned import BinnedMatrix
from gpuboost.kernels.buffers import Buffers, count_summed_channels
from gpuboost.kernels.cpu import bookkeeping, gradients, histogram, refit, rows, sampling, search
from gpuboost.kernels.cpu.binning import Bins
from gpuboost.kernels.cpu.buffers import CpuBuffers
from gpuboost.kernels.cpu.intrinsics import TILE_BYTES
from gpuboost.kernels.cpu.state import DRAWN, START, STOP, Operation, State, compile_operation, make_table
from gpuboost.kernels.cpu.team import LINE_WORDS, make_team, run_together
from gpuboost.kernels.distributed import lay_out_tasks
from gpuboost.kernels.protocol import BuiltHistograms
from gpuboost.kernels.records import N_BINS
from gpuboost.kernels.training_inputs import TrainingInputs
from gpuboost.kernels.tree_builder import current_output, may_plant

ROWS_PER_BLOCK = 1 << 15  # The scores and row lists of this many rows fit in the second-level cache.
MOST_BLOCKS_PER_THREAD = 16


class CpuWorkspace(State):
    def __init__(self, binned: BinnedMatrix[Bins], inputs: TrainingInputs, n_threads: int) -> None:
        n_groups = math.ceil(inputs.settings.tree_features / search.FEATURES_PER_GROUP)
        super().__init__(inputs, candidates_per_node=n_groups)
        self.inputs = inputs
        self.team = make_team(n_threads)
        self.adopt_bins(binned)
        self.allocate_gradients(binned.n_rows, n_threads)
        self.allocate_samples(binned.n_rows)
        self.allocate_row_lists(binned.n_rows, n_threads)
        self.allocate_histograms(n_threads)
        self.allocate_search(n_threads)
        self.allocate_refit()
        self.table = make_table(self)  # From here on, no array may be replaced.
        self.recording: list[int] | None = None  # the addresses of the operations so far, within `record`
        self.submit(sampling.draw_samples)  # A fit without sampling lists its features only this once.

    def adopt_bins(self, binned: BinnedMatrix[Bins]) -> None:
        bins = binned.storage
        self.by_tile = bins.by_tile
        self.n_value_bins = binned.layout.n_value_bins
        self.categorical = binned.layout.categorical
        features = np.arange(binned.layout.n_features)
        if len(bins.by_feature):
            self.routing_codes = bins.by_feature.reshape(-1)
            self.feature_starts = features * binned.n_rows
            self.row_stride = np.array([1], np.uint64)
        else:
            tile_width = bins.by_tile.shape[2]
            tiles, offsets = np.divmod(features, tile_width)
            self.routing_codes = bins.by_tile.reshape(-1)
            self.feature_starts = tiles * binned.n_rows * tile_width + offsets
            self.row_stride = np.array([tile_width], np.uint64)

    def allocate_gradients(self, n_rows: int, n_threads: int) -> None:
        inputs = self.inputs
        n_outputs = inputs.settings.n_outputs
        self.target = inputs.target
        self.weight = np.empty(0, np.float32) if inputs.weight is None else inputs.weight
        self.parameters = inputs.parameters.copy()
        self.smoothing = np.zeros(n_outputs)
        self.scores = np.array(np.broadcast_to(inputs.scores, (n_outputs, n_rows)), order="C")
        self.derivatives = np.zeros((n_outputs, 2 * n_rows), np.float32)
        self.exponent_counts = np.zeros((n_threads, n_outputs, 2, gradients.N_EXPONENTS), np.int64)
        self.chunk_max_score = np.zeros((n_threads, gradients.CHUNK_ROWS))
        self.chunk_argmax = np.zeros((n_threads, gradients.CHUNK_ROWS))
        self.chunk_sum_exp = np.zeros((n_threads, gradients.CHUNK_ROWS), np.float32)
        self.chunk_metric_terms = np.zeros((n_threads, inputs.n_metrics, gradients.CHUNK_ROWS), np.float32)
        self.thread_buckets = np.zeros((n_threads, 2, inputs.n_metrics * N_BUCKETS), np.int64)

    def allocate_samples(self, n_rows: int) -> None:
        inputs = self.inputs
        n_features = inputs.settings.n_features
        self.draw_limits = inputs.draw_limits
        self.row_numbers = np.empty(0, np.int64) if inputs.row_numbers is None else inputs.row_numbers
        self.draws = np.zeros(n_rows, np.uint8)
        self.draws[: inputs.settings.n_train] = 1
        self.draw_positions = np.empty(n_features, np.int64)
        self.features_as_drawn = np.empty(inputs.settings.tree_features, np.int64)
        self.drawn_features = np.empty(n_features, np.int64)
        self.tile_offsets = np.empty(n_features, np.int64)
        self.tile_starts = np.zeros(len(self.by_tile) + 1, np.int64)

    def allocate_row_lists(self, n_rows: int, n_threads: int) -> None:
        node_capacity = self.inputs.settings.node_capacity
        # A block keeps ranges for every node, which should not take much more room than its rows.
        rows_per_block = max(ROWS_PER_BLOCK, node_capacity)
        blocks_per_thread = min(max(n_rows // (n_threads * rows_per_block), 1), MOST_BLOCKS_PER_THREAD)
        n_blocks = n_threads * blocks_per_thread
        block_numbers = np.arange(n_blocks + 1)
        self.block_first_rows = block_numbers * n_rows // n_blocks
        slack = self.inputs.list_slack
        if slack:
            # With replacement, a row has under 1.4 entries on average: one for each draw, or one if it has no draw.
            self.block_first_places = self.block_first_rows * 3 // 2 + block_numbers * slack
        else:
            self.block_first_places = self.block_first_rows
        self.order = np.empty((2, self.block_first_places[-1]), np.uint32)
        self.node_ranges = np.empty((n_blocks, rows.N_LISTS, node_capacity, 2), np.uint32)
        self.left_table = np.empty((n_threads, N_BINS), np.uint8)
        self.side_values = np.empty((n_threads, LINE_WORDS))

    def allocate_histograms(self, n_threads: int) -> None:
        settings = self.inputs.settings
        self.pool = np.zeros((settings.n_histogram_slots, settings.tree_features, 3, N_BINS), np.int64)
        self.tile_status = np.full((len(self.tasks), len(self.by_tile)), histogram.UNWRITTEN, np.int64)
        self.count_bits = np.zeros(1, np.int64)
        chunk_room = histogram.CHUNK_ROWS + 1  # a power of two, so that all threads' parts are aligned alike
        most_words = 2  # of a cell
        self.chunk_rows = np.zeros((n_threads, chunk_room + 2 * histogram.PREFETCH_ROWS), np.uint32)
        self.chunk_codes = np.empty((n_threads, chunk_room * TILE_BYTES), np.uint8)
        self.chunk_addends = np.empty((n_threads, chunk_room * most_words), np.int64)
        self.cells = np.zeros((n_threads, TILE_BYTES * N_BINS * most_words), np.int64)

    def allocate_search(self, n_threads: int) -> None:
        self.categories = np.empty((n_threads, N_BINS), np.int64)
        self.category_keys = np.empty((n_threads, N_BINS))

    def allocate_refit(self) -> None:
        self.integer_weights = self.inputs.refit_weights
        most_draws = len(self.integer_weights) + self.inputs.list_slack
        self.residuals = np.empty(most_draws)
        self.residual_weights = np.empty(most_draws, np.int64)

    # Running operations

    def submit(self, operation: Operation) -> None:
        address = compile_operation(operation).address
        if self.recording is None:
            run_together(np.array([address]), self, times=1)
        else:
            self.recording.append(address)

    def record(self, operations: Callable[[], None]) -> Callable[[int], None]:
        self.recording = []
        operations()
        addresses = np.array(self.recording)
        self.recording = None
        return partial(run_together, addresses, self)

    # The operations of a cycle

    def draw_samples(self) -> None:
        if self.inputs.draws_rows or self.inputs.draws_features:
            self.submit(sampling.draw_samples)

    def compute_gradients(self) -> None:
        is_weighted = self.inputs.weight is not None
        self.submit(gradients.gradient_operation(self.inputs.program, self.inputs.coupling, is_weighted))

    def plant_roots(self) -> None:
        self.submit(gradients.plant_roots)

    def route_rows(self) -> None:
        self.submit(rows.route_rows)

    def build_histograms(self) -> None:
        if self.inputs.is_distributed:
            # The tasks count all workers' rows, and the threads must share out only this worker's.
            ranges = self.node_ranges[:, DRAWN, self.current_tasks["node"]]
            own_counts = (ranges[..., STOP] - ranges[..., START]).sum(axis=0)
            self.tree_state[0].n_listed = lay_out_tasks(self.current_tasks, own_counts)
        self.submit(histogram.build_histograms)

    def search_splits(self) -> None:
        if self.inputs.draws_among_allowed:
            self.submit(sampling.draw_node_features)
        self.submit(search.search_splits)

    def choose_splits(self) -> None:
        self.submit(bookkeeping.choose_splits)

    def refit_leaves(self) -> None:
        if self.inputs.settings.refit:
            self.submit(refit.refit_leaves)
            self.submit(bookkeeping.settle_values)

    def update_scores(self) -> None:
        self.submit(rows.update_scores)

    def close_trees(self) -> None:
        self.submit(bookkeeping.close_trees)

    # What the host reads and writes between operations

    def write_derivatives(self, gradients: Array, hessians: Array) -> None:
        by_row = self.derivatives[0].reshape(-1, 2)[: len(gradients)]
        by_row[:, 0] = gradients
        by_row[:, 1] = hessians
        self.loop_state[0].new_round = True

    def write_parameters(self, parameters: HostArray, smoothing: HostArray) -> None:
        self.parameters[:] = parameters
        self.smoothing[:] = smoothing

    def read_scores(self) -> Array:
        return self.scores

    def read_exponent_counts(self) -> HostArray | None:
        if not may_plant(self):
            return None
        by_thread = self.exponent_counts[:, current_output(self)]
        return by_thread.sum(axis=0)

    def write_exponent_counts(self, counts: HostArray) -> None:
        by_thread = self.exponent_counts[:, current_output(self)]
        by_thread[0] = counts
        by_thread[1:] = 0

    @property
    def round_features(self) -> HostArray:
        return self.drawn_features[: self.inputs.settings.tree_features]

    def built_cells(self) -> tuple[HostArray, slice, slice]:
        """An index of the pool for the tasks' histograms, as [task, drawn feature, channel, code]."""
        settings = self.inputs.settings
        slots = self.current_tasks["node"] % settings.n_histogram_slots
        return slots, slice(None), slice(count_summed_channels(settings))

    def read_built_histograms(self) -> BuiltHistograms | None:
        if not len(self.current_tasks):
            return None
        sums = self.pool[self.built_cells()]
        sums[self.current_tasks["count"] == 0] = 0  # Without rows, nothing was written there.
        return BuiltHistograms(self.round_features, sums)

    def write_built_histograms(self, sums: HostArray) -> None:
        self.pool[self.built_cells()] = sums

    def buffers(self) -> Buffers:
        return CpuBuffers(self)
