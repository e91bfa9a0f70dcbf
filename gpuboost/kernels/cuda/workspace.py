"""A fit's buffers on the GPU, and its operations as launches of kernels.

The buffers are kept in one dictionary, under the names of the kernels' parameters, where their shapes are given.
`layout.cu` explains the words in those shapes. An operation only queues its launches: the host waits for the GPU only
when it reads.
"""

from collections.abc import Callable
from typing import Any

import cupy
import numpy as np

from gpuboost.array_types import Array, HostArray
from gpuboost.exact.program import Program
from gpuboost.exact.selection import DIGIT_VALUES, KEY_DIGITS
from gpuboost.exact.sums import N_BUCKETS
from gpuboost.kernels.binned import BinnedMatrix
from gpuboost.kernels.blocks import divide_rounding_up, spans
from gpuboost.kernels.buffers import count_summed_channels
from gpuboost.kernels.cuda.bins import Allocate, CudaBins, locate_features
from gpuboost.kernels.cuda.buffers import CudaBuffers
from gpuboost.kernels.cuda.declarations import (
    CLEARED_WORDS,
    COUPLING,
    HUBER_PASS,
    N_EXPONENTS,
    ROUTE,
    ROUTING_THREADS,
    ROWS_PER_THREAD,
    SECTOR_CELLS,
    SELECTION,
    SIZES,
    VECTORS,
    WARP_SIZE,
)
from gpuboost.kernels.cuda.histograms import EntryHistograms, PackHistograms
from gpuboost.kernels.cuda.launch import MAX_GRID_HEIGHT, Kernel, Records, Shapes, launch_on_items, load_kernels
from gpuboost.kernels.cuda.searches import Searches
from gpuboost.kernels.cuda.transfer import load_broadcast, load_target
from gpuboost.kernels.interrupts import holding_signals
from gpuboost.kernels.protocol import FinishedTrees
from gpuboost.kernels.ragged import starts_of
from gpuboost.kernels.records import HUBER_REFIT, NO_REFIT, HistogramTask, LoopState, Node, Split, TreeState, pack_sets
from gpuboost.kernels.training_inputs import TrainingInputs

EMPTY_PROGRAM = Program(steps=(), results=())
# The arguments with which a kernel does more, or less, than its own operation. cycle.py explains why.
UNFUSED = {"plants": False, "only_plant": False, "closes": False, "adds_last_tree": False}


def mark_rows(rows: HostArray, n_rows: int) -> HostArray:
    """For each 32 rows, a word with a bit for each of them that is among `rows`, and the count of all earlier bits."""
    is_marked = np.zeros((divide_rounding_up(n_rows, 32), 32), bool)
    is_marked.flat[rows] = True
    bits = pack_sets(is_marked)[:, 0]
    n_earlier = starts_of(np.bitwise_count(bits))[:-1]
    return np.column_stack([bits, n_earlier]).astype(np.uint32)


class CudaWorkspace:
    """The `Workspace` of the CUDA kernels. `allocate_bins` gives arrays where the fit keeps its bins."""

    def __init__(
        self, binned: BinnedMatrix[CudaBins], inputs: TrainingInputs, shapes: Shapes, allocate_bins: Allocate
    ) -> None:
        settings = inputs.settings
        self.inputs = inputs
        self.settings = settings
        self.bins = binned.storage
        self.shapes = shapes
        self.refits = settings.refit != NO_REFIT
        self.n_channels = count_summed_channels(settings)
        n_cells = inputs.cells.n_sparse_cells + inputs.cells.count_dense_cells(settings.tree_features)
        self.channel_length = divide_rounding_up(n_cells, SECTOR_CELLS) * SECTOR_CELLS
        self.node_dtype = np.dtype(np.uint32 if inputs.has_large_trees else np.uint16)

        self.pack_histograms = PackHistograms(binned, inputs, shapes, allocate_bins)
        self.entry_histograms = None
        has_work_for_entries = len(inputs.cells.sparse_features) > 0 or self.bins.packing.n_packs == 0
        if self.bins.entries is not None and has_work_for_entries:
            self.entry_histograms = EntryHistograms(self.bins.entries, inputs, shapes, allocate_bins)
        self.searches = Searches(inputs, shapes)
        self.kernels = self.compile()
        self.values = self.allocate()
        if not inputs.draws_features:
            self.draw_features()  # Every round has all features, so they are laid out only once.

    def compile(self) -> dict[str, Kernel]:
        """The kernels that the workspace launches itself, by name."""
        inputs = self.inputs
        descent = {"NodeId": self.node_dtype, "HAS_ENTRIES": self.entry_histograms is not None}
        kernels: dict[str, Kernel] = {}
        kernels |= load_kernels("sampling")
        kernels |= load_kernels("tree_builder")
        kernels |= load_kernels("routing", **descent)
        if inputs.draws_among_allowed:
            kernels |= load_kernels("node_features")
        if self.refits:
            kernels |= load_kernels("refit", **descent)
        if inputs.is_forest:
            kernels |= load_kernels("averaging", **descent)
        kernels |= load_kernels(
            "gradients",
            N_METRICS=inputs.n_metrics,
            WEIGHTED=inputs.weight is not None,
            COUPLED=inputs.coupling is not None,
            evaluate=inputs.program,
            couple=EMPTY_PROGRAM if inputs.coupling is None else inputs.coupling,
            **descent,
        )
        return kernels

    def allocate(self) -> dict[str, Any]:
        """All kernels' arguments, by name."""
        settings = self.settings
        pool_shape = (settings.n_tree_slots, settings.n_histogram_slots, self.n_channels, self.channel_length)
        values = {
            "settings": settings.as_array(),
            "sizes": self.describe_sizes(),
            "min_share": self.shapes.min_share,
            "locators": Records.upload(locate_features(self.inputs.cells.bins, self.bins.packing)),
            "pool": cupy.empty(pool_shape, np.int64),
        }
        values |= UNFUSED | self.bins.arguments | self.pack_histograms.values | self.searches.values
        values |= self.allocate_derivatives() | self.allocate_score_log()
        values |= self.allocate_row_lists() | self.allocate_trees()
        if self.entry_histograms is not None:
            values |= self.entry_histograms.values
        if self.refits:
            values |= self.allocate_refit()
        if self.inputs.is_forest:
            values["n_forest_trees"] = self.inputs.n_forest_trees
            values["times_left_out"] = cupy.zeros((settings.n_outputs, settings.n_rows), np.int32)
        return values

    def describe_sizes(self) -> HostArray:
        """An array of one SIZES record."""
        fields = self.searches.sizes | {
            "channel_length": self.channel_length,
            "n_sparse_cells": self.inputs.cells.n_sparse_cells,
            "n_dense": len(self.inputs.cells.bins.dense_features),
            "n_packs": self.bins.packing.n_packs,
            "n_tiles": self.pack_histograms.n_tiles,
        }
        sizes = np.zeros(1, SIZES)
        for name, value in fields.items():
            sizes[name] = value
        return sizes

    def allocate_derivatives(self) -> dict[str, Any]:
        """What the loss's programs read and write."""
        inputs = self.inputs
        settings = self.settings
        return {
            "scores": load_broadcast(inputs.scores, (settings.n_outputs, settings.n_rows)),
            "target": load_target(inputs, self.shapes),
            "weight": None if inputs.weight is None else cupy.asarray(inputs.weight),
            "parameters": cupy.asarray(inputs.parameters),
            "smoothing": cupy.zeros(settings.n_outputs, np.float64),
            "couplings": None if inputs.coupling is None else Records.zeros(settings.n_rows, COUPLING),
            "derivatives": Records.zeros(settings.n_outputs * settings.n_train, VECTORS["float2"]),
            "exponent_counts": cupy.zeros((settings.n_outputs, 2, N_EXPONENTS), np.uint32),
            "buckets": cupy.zeros((inputs.log_rounds + 1, 2, inputs.n_metric_sums, N_BUCKETS), np.int64),
            "n_sum_groups": inputs.n_sum_groups,
        }

    def allocate_score_log(self) -> dict[str, Any]:
        rows = self.inputs.logged_rows
        return {
            "n_logged_rows": len(rows),
            "log_marks": cupy.asarray(mark_rows(rows, self.settings.n_rows)) if len(rows) else None,
            "score_log": cupy.zeros(self.inputs.score_log_shape),
        }

    def allocate_row_lists(self) -> dict[str, Any]:
        """Which rows are drawn, and which node has each."""
        inputs = self.inputs
        settings = self.settings
        most_drawn = settings.n_train + inputs.list_slack
        # While parents keep their histograms only smaller children are summed, and those have at most half the rows.
        list_length = most_drawn // 2 + 1 if inputs.keeps_parents else most_drawn
        values = {
            "node_of_row": cupy.empty((settings.n_tree_slots, settings.n_rows), self.node_dtype),
            "row_lists": cupy.empty((settings.n_tree_slots, list_length), np.int32),
            "list_length": list_length,
            "only_count": False,
            "row_numbers": None,
            "draw_limits": None,
            "draws": None,
            "n_drawn": cupy.zeros(settings.n_samples, np.int32),
            "root_rows": None,
            "root_list_length": most_drawn,
        }
        if inputs.row_numbers is not None:
            values["row_numbers"] = cupy.asarray(inputs.row_numbers.astype(np.uint32))
        if inputs.draws_rows:
            values["draw_limits"] = cupy.asarray(inputs.draw_limits.astype(np.uint32))
            values["draws"] = cupy.empty((settings.n_samples, settings.n_train), np.uint8)
            values["root_rows"] = cupy.empty((settings.n_samples, most_drawn), np.int32)
        return values

    @property
    def most_new_nodes(self) -> int:
        """Of one wave, in all tree slots together."""
        return self.settings.n_tree_slots * 2 * self.settings.wave_width

    def allocate_trees(self) -> dict[str, Any]:
        """What tree_builder.cu keeps."""
        settings = self.settings
        n_logged_nodes = self.inputs.log_trees * settings.node_capacity
        n_growing_nodes = settings.n_tree_slots * settings.node_capacity
        return {
            "loop_state": Records.upload(self.inputs.first_loop_state()),
            "tree_states": Records.zeros(settings.n_tree_slots, TreeState.struct),
            "nodes": Records.zeros(n_logged_nodes, Node.struct),
            "splits": Records.zeros(n_logged_nodes, Split.struct),
            "routes": Records.zeros(n_growing_nodes, ROUTE),
            "task_of_node": cupy.empty(n_growing_nodes, np.int32),
            "queue": cupy.empty(n_growing_nodes, np.int32),
            "arrivals": cupy.empty(2 * self.most_new_nodes, np.int32),
            "tasks": Records.zeros(self.most_new_nodes, HistogramTask.struct),
            "chosen": cupy.empty(self.most_new_nodes, np.int32),
            "cursors": cupy.empty(self.most_new_nodes, np.int32),
        }

    def allocate_refit(self) -> dict[str, Any]:
        settings = self.settings
        return {
            "integer_weights": cupy.asarray(self.inputs.refit_weights),
            "leaf_of_row": cupy.empty((settings.n_tree_slots, settings.n_train), self.node_dtype),
            "keys": cupy.empty((settings.n_tree_slots, settings.n_train), np.uint64),
            "selections": Records.zeros(settings.n_tree_slots * settings.node_capacity, SELECTION),
            "digit_sums": cupy.zeros((settings.n_tree_slots, settings.node_capacity, DIGIT_VALUES), np.int64),
        }

    def launch_on_rows(self, name: str, grid_height: int = 1, rows_per_thread: int = 1, **changes: bool) -> None:
        """Launch a kernel whose blocks share out the rows along the grid's first axis."""
        threads = self.shapes.row_threads
        n_blocks = self.shapes.blocks(self.settings.n_rows, threads * rows_per_thread, grid_height)
        self.kernels[name].launch((n_blocks, grid_height), threads, self.values | changes)

    def launch_on_trees(self, name: str, threads: int, **changes: bool) -> None:
        """Launch a kernel that has one block for each tree slot."""
        self.kernels[name].launch((self.settings.n_tree_slots,), threads, self.values | changes)

    def draw_features(self) -> None:
        launch_on_items(self.kernels["draw_features"], self.searches.n_searched, self.values, self.shapes)
        for tiles in spans(self.pack_histograms.n_tiles, MAX_GRID_HEIGHT):
            self.values["first_tile"] = tiles.start
            self.launch_on_rows("copy_packs", grid_height=tiles.stop - tiles.start)

    def draw_samples(self) -> None:
        if self.inputs.draws_rows:
            self.launch_on_rows("draw_rows", self.settings.n_samples, rows_per_thread=ROWS_PER_THREAD)
        if self.inputs.draws_features:
            self.draw_features()

    def compute_gradients(self, adds_last_tree: bool = False) -> None:
        if self.inputs.coupling is not None:
            self.launch_on_rows("couple_outputs")
        n_outputs = self.settings.n_outputs
        self.launch_on_rows("compute_gradients", n_outputs, rows_per_thread=2, adds_last_tree=adds_last_tree)

    def plant_roots(self) -> None:
        values = self.values | {"plants": True, "only_plant": True}
        self.kernels["route_rows"].launch((1, self.settings.n_tree_slots), ROUTING_THREADS, values)

    def route_rows(self) -> None:
        self.launch_routing(self.values)

    def launch_routing(self, values: dict[str, Any]) -> None:
        n_tree_slots = self.settings.n_tree_slots
        blocks_for_rows = divide_rounding_up(self.settings.n_rows, ROUTING_THREADS * ROWS_PER_THREAD)
        # The kernel also clears the tasks' histograms.
        stretches_per_task = divide_rounding_up(self.n_channels * self.channel_length, CLEARED_WORDS)
        blocks_for_clearing = self.settings.wave_width * stretches_per_task
        n_blocks = self.shapes.blocks(max(blocks_for_rows, blocks_for_clearing), 1, n_tree_slots)
        self.kernels["route_rows"].launch((n_blocks, n_tree_slots), ROUTING_THREADS, values)

    def build_histograms(self) -> None:
        self.pack_histograms.build(self.values)
        if self.entry_histograms is not None:
            self.entry_histograms.build(self.values)

    def search_splits(self) -> None:
        settings = self.settings
        new_nodes_per_tree = 2 * settings.wave_width
        if self.inputs.draws_among_allowed:
            n_blocks = self.shapes.blocks(new_nodes_per_tree, 1, settings.n_tree_slots)
            grid = (n_blocks, settings.n_tree_slots)
            self.kernels["draw_node_features"].launch(grid, self.shapes.choose_threads, self.values)
        self.searches.search(self.values)
        if self.inputs.widens_draws:
            n_blocks = self.shapes.blocks(new_nodes_per_tree, WARP_SIZE, settings.n_tree_slots)
            self.kernels["widen_draws"].launch((n_blocks, settings.n_tree_slots), WARP_SIZE, self.values)
            self.searches.search(self.values)

    def choose_splits(self, closes: bool = False) -> None:
        self.launch_on_trees("choose_splits", self.shapes.choose_threads, closes=closes)

    def refit_leaves(self) -> None:
        if not self.refits:
            return
        n_tree_slots = self.settings.n_tree_slots
        node_blocks = self.shapes.blocks(self.settings.node_capacity, WARP_SIZE, n_tree_slots)
        passes = list(range(KEY_DIGITS))
        if self.settings.refit == HUBER_REFIT:
            passes.append(HUBER_PASS)
        self.launch_on_rows("locate_rows", grid_height=n_tree_slots)
        for number in passes:
            self.values["pass"] = number
            self.sum_digits()
            self.kernels["pick_digits"].launch((node_blocks, n_tree_slots), WARP_SIZE, self.values)
        self.launch_on_trees("settle_values", WARP_SIZE)

    def sum_digits(self) -> None:
        self.launch_on_rows("sum_digits", grid_height=self.settings.n_tree_slots, rows_per_thread=ROWS_PER_THREAD)

    def update_scores(self) -> None:
        name = "add_out_of_bag" if self.inputs.is_forest else "update_scores"
        self.launch_on_rows(name, grid_height=self.settings.n_tree_slots)

    def close_trees(self) -> None:
        self.kernels["close_trees"].launch((1,), WARP_SIZE, self.values)

    def record(self, operations: Callable[[], None]) -> Callable[[int], None]:
        """Capture the operations' launches as a CUDA graph."""
        # The caller's stream may be the default one, which cannot be captured. Nothing runs in this one.
        with holding_signals(), cupy.cuda.Stream(non_blocking=True) as recorder:
            recorder.begin_capture()
            try:
                operations()
            finally:
                graph = recorder.end_capture()

        def replay(times: int) -> None:
            for _ in range(times):
                graph.launch()

        return replay

    def read_loop_state(self) -> LoopState:
        return self.values["loop_state"].download(1)[0]

    def write_loop_state(self, field: str, value: int) -> None:
        """Write one field, and leave the others as the kernels have them."""
        dtype, offset = LoopState.struct.fields[field][:2]  # type: ignore[index]
        field_bytes = self.values["loop_state"].memory[offset : offset + dtype.itemsize]
        field_bytes.set(np.array([value], dtype).view(np.uint8))

    def open_log(self, first_tree: int, stop_tree: int) -> None:
        self.write_loop_state("first_tree", first_tree)
        self.write_loop_state("stop_tree", stop_tree)
        self.values["buckets"].fill(0)

    def next_tree(self) -> int:
        return self.read_loop_state().tree

    def read_log(self, n_trees: int) -> FinishedTrees:
        capacity = self.settings.node_capacity
        n_nodes = n_trees * capacity
        n_rounds = divide_rounding_up(n_trees, self.settings.n_outputs)
        nodes = self.values["nodes"].download(n_nodes).reshape(-1, capacity)
        splits = self.values["splits"].download(n_nodes).reshape(-1, capacity)
        buckets, scores = (self.values[name][: n_rounds + 1].get() for name in ("buckets", "score_log"))
        return FinishedTrees(nodes, splits, buckets, scores)

    def write_derivatives(self, gradients: Array, hessians: Array) -> None:
        derivatives = self.values["derivatives"].memory.view(np.float32).reshape(-1, 2)
        derivatives[:, 0] = gradients
        derivatives[:, 1] = hessians
        self.write_loop_state("new_round", 1)

    def write_parameters(self, parameters: HostArray, smoothing: HostArray) -> None:
        self.values["parameters"].set(parameters)
        self.values["smoothing"].set(smoothing)

    def read_scores(self) -> Array:
        return self.values["scores"]

    def read_times_left_out(self) -> Array:
        return self.values["times_left_out"]

    def buffers(self) -> CudaBuffers:
        return CudaBuffers(self.values, self.inputs, self.bins.packing)
