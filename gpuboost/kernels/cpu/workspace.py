"""A fit on the CPU: this allocates the arrays that `state.py` declares, and hands operations to a team of threads.

`protocol.Workspace` says what each operation does. One that is called while a cycle is being recorded only joins the
recorded list. Otherwise the team runs it at once.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import cast

import numpy as np

from gpuboost.array_types import Array, HostArray
from gpuboost.exact.sums import N_BUCKETS
from gpuboost.kernels.arrays import aligned_zeros
from gpuboost.kernels.binned import BinnedMatrix
from gpuboost.kernels.buffers import Buffers, count_summed_channels
from gpuboost.kernels.cpu import (
    bookkeeping,
    chunks,
    gradients,
    histogram,
    out_of_bag,
    refit,
    rows,
    sampling,
    search,
    small_nodes,
    sparse_search,
)
from gpuboost.kernels.cpu.binning import MOST_TILE_PACKS, Bins, locate_packs
from gpuboost.kernels.cpu.buffers import CpuBuffers
from gpuboost.kernels.cpu.cell_index import MOST_SPARE_CELLS, cut_bands, index_entries
from gpuboost.kernels.cpu.sparse_histogram import WORD_BITS, build_sparse_histograms
from gpuboost.kernels.cpu.state import N_LISTS, CellSums, Operation, State, compile_operation, make_table
from gpuboost.kernels.cpu.team import LINE_WORDS, make_team, run_together
from gpuboost.kernels.ragged import starts_of
from gpuboost.kernels.records import N_BINS, RecordTable, RecordType, Split
from gpuboost.kernels.training_inputs import TrainingInputs

ROWS_PER_BLOCK = 1 << 15  # The scores and row lists of this many rows fit in the second-level cache.
MOST_BLOCKS_PER_THREAD = 16
MOST_CELL_WORDS = 2


def words_by_thread(n_threads: int, n_words: int) -> HostArray:
    """Int64 as [thread, at least so many words]. No cell straddles two cache lines, and no two threads share one."""
    return aligned_zeros((n_threads, math.ceil(n_words / LINE_WORDS) * LINE_WORDS), np.int64)


def zero_records(shape: tuple[int, int], record: type[RecordType]) -> RecordTable[RecordType]:
    return cast(RecordTable[RecordType], np.zeros(shape, record.struct))


class CpuWorkspace(State):
    def __init__(self, binned: BinnedMatrix[Bins], inputs: TrainingInputs, n_threads: int) -> None:
        self.band_starts = cut_bands(inputs.cells)
        most_drawn_dense = min(inputs.settings.tree_features, len(binned.layout.dense_features))
        n_dense_groups = math.ceil(most_drawn_dense / search.FEATURES_PER_GROUP)
        super().__init__(inputs, candidates_per_node=n_dense_groups + len(self.band_starts) - 1)
        self.inputs = inputs
        self.has_sparse_features = bool(binned.layout.is_sparse.any())  # Without any, their code is not compiled.
        self.team = make_team(n_threads)
        self.adopt_packs(binned)
        self.adopt_entries(binned)
        self.allocate_gradients(binned.n_rows, n_threads)
        self.allocate_samples(binned.n_rows)
        self.allocate_row_lists(binned.n_rows, n_threads)
        self.allocate_histograms(n_threads)
        self.allocate_sparse_histograms(n_threads)
        self.allocate_search(n_threads)
        self.allocate_small_nodes(n_threads)
        self.allocate_refit()
        self.table = make_table(self)  # From here on, no array may be replaced.
        self.recording: list[int] | None = None  # the addresses of the operations so far, within `record`
        self.submit(sampling.draw_features)  # A fit that does not sample them lists its features only this once.

    def adopt_packs(self, binned: BinnedMatrix[Bins]) -> None:
        bins = binned.storage
        packing = bins.packing
        self.dense_features = binned.layout.dense_features
        self.dense_positions = binned.layout.dense_positions
        self.packs = packing.packs
        self.radixes = packing.radixes
        self.byte_codes = packing.byte_codes
        self.pack_sizes = packing.sizes
        self.pack_members = np.argsort(packing.packs)
        self.pack_starts = starts_of(np.bincount(packing.packs))
        self.by_tile = bins.by_tile
        self.routing_bytes, self.pack_offsets, row_stride = locate_packs(bins)
        self.row_stride = np.array([row_stride], np.int64)

    def adopt_entries(self, binned: BinnedMatrix[Bins]) -> None:
        cells = self.inputs.cells
        index = index_entries(binned.storage.entries, cells, self.band_starts)
        self.row_cells = index.row_cells
        self.row_starts = index.row_starts
        self.row_length = index.row_length
        self.cell_rows = index.cell_rows
        self.cell_starts = index.cell_starts
        self.stripe_bands = index.stripe_bands
        self.sparse_features = cells.sparse_features
        self.sparse_starts = cells.sparse_starts
        is_first_cell = np.zeros(math.ceil(cells.n_sparse_cells / WORD_BITS) * WORD_BITS, bool)
        is_first_cell[cells.sparse_starts[:-1]] = True
        self.first_cell_bits = np.packbits(is_first_cell, bitorder="little").view("<u8")
        self.owners_before = starts_of(np.bitwise_count(self.first_cell_bits))
        self.cell_codes = cells.sparse_codes
        self.common_codes = binned.layout.common_codes

    def allocate_gradients(self, n_rows: int, n_threads: int) -> None:
        inputs = self.inputs
        n_outputs = inputs.settings.n_outputs
        self.target = inputs.target
        self.weight = np.empty(0, np.float32) if inputs.weight is None else inputs.weight
        self.parameters = inputs.parameters.copy()
        self.smoothing = np.zeros(n_outputs)
        self.scores = np.array(np.broadcast_to(inputs.scores, (n_outputs, n_rows)), order="C")
        self.logged_rows = inputs.logged_rows
        self.times_left_out = np.zeros((n_outputs, n_rows if inputs.is_forest else 0), np.int32)
        self.derivatives = np.zeros((n_outputs, 2 * n_rows), np.float32)
        self.exponent_counts = np.zeros((n_threads, n_outputs, 2, gradients.N_EXPONENTS), np.int64)
        self.chunk_max_score = np.zeros((n_threads, gradients.CHUNK_ROWS))
        self.chunk_argmax = np.zeros((n_threads, gradients.CHUNK_ROWS))
        self.chunk_sum_exp = np.zeros((n_threads, gradients.CHUNK_ROWS), np.float32)
        self.chunk_metric_terms = np.zeros((n_threads, inputs.n_metrics, gradients.CHUNK_ROWS), np.float32)
        self.thread_buckets = np.zeros((n_threads, 2, inputs.n_metric_sums * N_BUCKETS), np.int64)

    def allocate_samples(self, n_rows: int) -> None:
        inputs = self.inputs
        n_dense = len(self.dense_features)
        self.draw_limits = inputs.draw_limits
        self.row_numbers = np.empty(0, np.int64) if inputs.row_numbers is None else inputs.row_numbers
        self.draws = np.zeros((inputs.settings.n_samples, n_rows), np.uint8)
        self.draws[:, : inputs.settings.n_train] = 1
        self.feature_key = np.zeros(1, np.int64)
        self.n_drawn_dense = np.zeros(1, np.int64)
        self.drawn_dense = np.empty(n_dense, np.int64)
        self.first_cells = np.empty(n_dense, np.int64)
        self.tile_offsets = np.empty(n_dense, np.int64)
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
        self.node_ranges = np.empty((n_blocks, N_LISTS, node_capacity, 2), np.uint32)
        self.marks = np.zeros(n_rows, np.uint8)
        self.left_table = np.zeros((n_threads, N_BINS), np.uint8)
        self.side_values = np.empty((n_threads, LINE_WORDS))

    def allocate_histograms(self, n_threads: int) -> None:
        settings = self.inputs.settings
        n_dense_cells = self.inputs.cells.count_dense_cells(settings.tree_features)
        self.pool = np.zeros((settings.n_histogram_slots, count_summed_channels(settings), n_dense_cells), np.int64)
        n_parts = len(self.by_tile) + len(self.band_starts) - 1
        self.part_status = np.full((len(self.tasks), n_parts), chunks.UNWRITTEN, np.int64)
        self.count_bits = np.zeros(1, np.int64)
        self.chunk_rows = np.zeros((n_threads, chunks.CHUNK_ROWS + 4 * chunks.PREFETCH_ROWS), np.uint32)
        self.cells = words_by_thread(n_threads, MOST_TILE_PACKS * histogram.PACK_CELLS * MOST_CELL_WORDS)

    def allocate_sparse_histograms(self, n_threads: int) -> None:
        settings = self.inputs.settings
        n_cells = self.inputs.cells.n_sparse_cells
        band_lengths = np.diff(self.band_starts)
        stripe_room = np.diff(self.band_starts[self.stripe_bands]).max(initial=0) + MOST_SPARE_CELLS
        n_words = count_summed_channels(settings) - 1
        self.sparse_pool = zero_records((settings.n_histogram_slots, n_cells), CellSums)
        self.list_lengths = np.zeros((settings.n_histogram_slots, len(band_lengths)), np.int64)
        self.sparse_cells = words_by_thread(n_threads, stripe_room * n_words)
        self.touched_cells = words_by_thread(n_threads, math.ceil(stripe_room / WORD_BITS)).view(np.uint64)
        self.band_sums = zero_records((n_threads, band_lengths.max(initial=0) + LINE_WORDS), CellSums)

    def allocate_search(self, n_threads: int) -> None:
        self.categorical = self.inputs.cells.bins.categorical
        self.all_codes = np.arange(N_BINS, dtype=np.uint8)
        self.feature_sums = np.empty((n_threads, 3, N_BINS), np.int64)
        self.feature_codes = np.empty((n_threads, N_BINS), np.uint8)
        self.earlier_splits = zero_records((n_threads, 3), Split)
        self.running_sums = np.empty((n_threads, 3, N_BINS))
        self.split_scores = np.empty((n_threads, N_BINS))
        self.categories = np.empty((n_threads, 2, N_BINS), np.int64)
        self.rough_keys = np.empty((n_threads, N_BINS), np.int32)
        self.category_keys = np.empty((n_threads, N_BINS))

    def allocate_small_nodes(self, n_threads: int) -> None:
        # A worker has only some of a node's rows, so it needs a histogram of each node to send to the others.
        self.small_count = np.zeros(1, np.int64)
        if not self.inputs.is_distributed:
            self.small_count[0] = small_nodes.choose_small_count(self.radixes, self.inputs.settings)
        self.chunk_addends = np.zeros((n_threads, chunks.CHUNK_ROWS, MOST_CELL_WORDS), np.int64)
        self.usable_dense = words_by_thread(n_threads, small_nodes.FEATURES_PER_PART)
        self.occupied_bins = words_by_thread(n_threads, N_BINS // WORD_BITS).view(np.uint64)

    def allocate_refit(self) -> None:
        self.integer_weights = self.inputs.refit_weights
        most_draws = len(self.integer_weights) + self.inputs.list_slack
        self.residuals = np.empty(most_draws)
        self.residual_weights = np.empty(most_draws, np.int64)
        self.residual_ranges = np.empty((self.inputs.settings.node_capacity, 2), np.int64)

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
        if self.inputs.draws_rows:
            self.submit(sampling.draw_rows)
        if self.inputs.draws_features:
            self.submit(sampling.draw_features)

    def compute_gradients(self) -> None:
        is_weighted = self.inputs.weight is not None
        self.submit(gradients.gradient_operation(self.inputs.program, self.inputs.coupling, is_weighted))
        if len(self.logged_rows):
            self.submit(gradients.log_scores)

    def plant_roots(self) -> None:
        self.submit(gradients.plant_roots)

    def route_rows(self) -> None:
        self.submit(rows.route_rows)

    def build_histograms(self) -> None:
        self.submit(histogram.build_histograms)
        if self.has_sparse_features:
            self.submit(build_sparse_histograms)

    def search_splits(self) -> None:
        if self.inputs.draws_among_allowed:
            self.submit(sampling.draw_node_features)
        self.search_nodes()
        if self.inputs.widens_draws:
            self.submit(bookkeeping.widen_draws)
            self.search_nodes()

    def search_nodes(self) -> None:
        self.submit(search.search_splits)
        if self.has_sparse_features:
            self.submit(sparse_search.search_bands)

    def choose_splits(self) -> None:
        self.submit(bookkeeping.choose_splits)

    def refit_leaves(self) -> None:
        if self.inputs.settings.refit:
            self.submit(refit.refit_leaves)
            self.submit(bookkeeping.settle_values)

    def update_scores(self) -> None:
        self.submit(out_of_bag.add_out_of_bag if self.inputs.is_forest else rows.update_scores)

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

    def read_times_left_out(self) -> Array:
        return self.times_left_out

    def buffers(self) -> Buffers:
        return CpuBuffers(self, self.inputs.cells)
