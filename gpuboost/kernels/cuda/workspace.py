"""A fit's buffers on the GPU, and its operations as launches of kernels.

The buffers are kept in one dictionary, under the names of the kernels' parameters, where their shapes are given.
`layout.cu` explains the words in those shapes. An operation only queues its launches: the host waits for the GPU only
when it reads, which in a distributed fit it does in every wave.
"""

from collections.abc import Callable
from typing import Any

import cupy
import numpy as np

from gpuboost.array_types import Array, HostArray
from gpuboost.exact.program import Program
from gpuboost.exact.sums import N_BUCKETS
from gpuboost.kernels.binned import BinnedMatrix
from gpuboost.kernels.blocks import divide_rounding_up, spans
from gpuboost.kernels.buffers import Buffers
from gpuboost.kernels.cuda.buffers import CudaBuffers, tile, untile
from gpuboost.kernels.cuda.declarations import (
    COUPLING,
    DIGIT_VALUES,
    HUBER_PASS,
    KEY_DIGITS,
    N_EXPONENTS,
    ROUTE,
    ROWS_PER_THREAD,
    SEARCH_THREADS,
    SELECTION,
    TILE,
    VECTORS,
)
from gpuboost.kernels.cuda.launch import MAX_GRID_HEIGHT, Kernel, Records, Shapes, load_kernels
from gpuboost.kernels.cuda.transfer import load_broadcast
from gpuboost.kernels.distributed import lay_out_tasks
from gpuboost.kernels.interrupts import holding_signals
from gpuboost.kernels.protocol import BuiltHistograms, FinishedTrees
from gpuboost.kernels.records import HUBER_REFIT, N_BINS, NO_REFIT, HistogramTask, LoopState, Node, Split, TreeState
from gpuboost.kernels.training_inputs import TrainingInputs

WARP_SIZE = 32
SHARED_CELL_BYTES = 4  # of a histogram's cell in shared memory
FLUSH_COST = 1.05  # the factor by which each further turn of histogram blocks is taken to slow a launch
EMPTY_PROGRAM = Program(steps=(), results=())


def count_parts(n_spans: int, n_tree_slots: int, n_processors: int) -> int:
    """Into how many parts `build_histograms` is to cut the rows. Its grid has a block for each part and span.

    A processor holds one such block at a time, so blocks run in turns. More turns let the blocks fill the processors
    more evenly, but each block also pays for flushing its cells.
    """

    def estimate_time(n_parts: int) -> float:
        n_turns = divide_rounding_up(n_parts * n_spans, n_processors)
        n_full_parts = n_parts - n_tree_slots + 1  # Each tree slot's last part may be nearly empty.
        return n_turns / n_full_parts * FLUSH_COST**n_turns

    fewest_turns = divide_rounding_up(n_tree_slots * n_spans, n_processors)
    choices = [n_turns * n_processors // n_spans for n_turns in range(fewest_turns, 4 * fewest_turns + 1)]
    return min(choices, key=estimate_time)


class CudaWorkspace:
    """The `Workspace` of the CUDA kernels. `allocate_bins` gives bytes where the fit keeps its bins."""

    def __init__(
        self, binned: BinnedMatrix[Array], inputs: TrainingInputs, shapes: Shapes, allocate_bins: Callable[[int], Array]
    ) -> None:
        settings = inputs.settings
        self.inputs = inputs
        self.settings = settings
        self.layout = binned.layout
        self.shapes = shapes
        self.refits = settings.refit != NO_REFIT
        self.n_tiles = divide_rounding_up(settings.tree_features, TILE)
        self.n_subset_candidates = min(settings.n_categorical, settings.tree_features)
        self.n_channels = 2 if settings.constant_hessian else 3
        # A span is the features that one histogram block sums.
        self.span = TILE if self.shared_bytes_for(TILE) <= shapes.shared_bytes else TILE // 2
        self.node_dtype = np.dtype(np.uint32 if inputs.has_large_trees else np.uint16)
        self.kernels = self.compile()

        self.values: dict[str, Any] = {
            "settings": settings.as_array(),
            "min_share": shapes.min_share,
            "by_column": binned.storage,
            "by_row": Records(allocate_bins(settings.n_train * self.n_tiles * TILE), VECTORS["uint4"]),
        }
        self.values |= self.allocate_derivatives()
        self.values |= self.allocate_row_lists()
        self.values |= self.allocate_trees()
        self.values |= self.allocate_search()
        if self.refits:
            self.values |= self.allocate_refit()
        if not inputs.draws_features:
            self.draw_features()  # Every round has all features, so `by_row` is filled only once.

    def shared_bytes_for(self, span: int) -> int:
        return self.n_channels * N_BINS * span * SHARED_CELL_BYTES

    def compile(self) -> dict[str, Kernel]:
        """The kernels that this fit launches, by name."""
        inputs = self.inputs
        search_variant = {"CHANNELS": self.n_channels, "CONSTRAINED": self.settings.constrained}
        kernels: dict[str, Kernel] = {}
        kernels |= load_kernels("sampling")
        kernels |= load_kernels("tree_builder")
        kernels |= load_kernels("routing", NodeId=self.node_dtype)
        kernels |= load_kernels("histogram", CHANNELS=self.n_channels, SPAN=self.span)
        kernels |= load_kernels("search", **search_variant)
        if self.settings.n_categorical:
            kernels |= load_kernels("subsets", **search_variant)
        if inputs.draws_among_allowed:
            kernels |= load_kernels("node_features")
        if self.refits:
            kernels |= load_kernels("refit", NodeId=self.node_dtype)
        kernels |= load_kernels(
            "gradients",
            N_METRICS=inputs.n_metrics,
            WEIGHTED=inputs.weight is not None,
            COUPLED=inputs.coupling is not None,
            evaluate=inputs.program,
            couple=EMPTY_PROGRAM if inputs.coupling is None else inputs.coupling,
        )
        return kernels

    def allocate_derivatives(self) -> dict[str, Any]:
        """What the loss's programs read and write."""
        inputs = self.inputs
        settings = self.settings
        return {
            "scores": load_broadcast(inputs.scores, (settings.n_outputs, settings.n_rows)),
            "target": cupy.asarray(inputs.target),
            "weight": None if inputs.weight is None else cupy.asarray(inputs.weight),
            "parameters": cupy.asarray(inputs.parameters),
            "smoothing": cupy.zeros(settings.n_outputs, np.float64),
            "couplings": None if inputs.coupling is None else Records.zeros(settings.n_rows, COUPLING),
            "derivatives": Records.zeros(settings.n_outputs * settings.n_train, VECTORS["float2"]),
            "exponent_counts": cupy.zeros((settings.n_outputs, 2, N_EXPONENTS), np.uint32),
            "buckets": cupy.zeros((inputs.log_rounds + 1, 2, inputs.n_metrics, N_BUCKETS), np.int64),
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
            "root_rows": None,
        }
        if inputs.row_numbers is not None:
            values["row_numbers"] = cupy.asarray(inputs.row_numbers.astype(np.uint32))
        if inputs.draws_rows:
            values["draw_limits"] = cupy.asarray(inputs.draw_limits.astype(np.uint32))
            values["draws"] = cupy.empty(settings.n_train, np.uint8)
            values["root_rows"] = cupy.empty(most_drawn, np.int32)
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
            "queue": cupy.empty(n_growing_nodes, np.int32),
            "arrivals": cupy.empty(2 * self.most_new_nodes, np.int32),
            "tasks": Records.zeros(self.most_new_nodes, HistogramTask.struct),
            "chosen": cupy.empty(self.most_new_nodes, np.int32),
            "cursors": cupy.empty(self.most_new_nodes, np.int32),
        }

    def allocate_search(self) -> dict[str, Any]:
        """The histograms, what is known of each feature, and the splits that the searches find."""
        settings = self.settings
        candidates_per_node = self.n_tiles + self.n_subset_candidates
        histogram_shape = (self.n_tiles, self.n_channels, N_BINS, TILE)
        return {
            "drawn_features": cupy.empty(self.n_tiles * TILE, np.int32),
            "monotone": cupy.asarray(self.inputs.monotone),
            "interaction_sets": cupy.asarray(self.inputs.interaction_sets),
            "categorical": cupy.asarray(self.layout.categorical),
            "categorical_features": cupy.asarray(np.flatnonzero(self.layout.categorical).astype(np.int32)),
            "candidates": Records.zeros(self.most_new_nodes * candidates_per_node, Split.struct),
            "pool": cupy.empty((settings.n_tree_slots, settings.n_histogram_slots, *histogram_shape), np.int64),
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

    def launch_on_rows(self, name: str, grid_height: int = 1, rows_per_thread: int = 1) -> None:
        """Launch a kernel whose blocks share out the rows along the grid's first axis."""
        threads = self.shapes.row_threads
        n_blocks = self.shapes.blocks(self.settings.n_rows, threads * rows_per_thread, grid_height)
        self.kernels[name].launch((n_blocks, grid_height), threads, self.values)

    def launch_on_trees(self, name: str, threads: int) -> None:
        """Launch a kernel that has one block for each tree slot."""
        self.kernels[name].launch((self.settings.n_tree_slots,), threads, self.values)

    def draw_features(self) -> None:
        for tiles in spans(self.n_tiles, MAX_GRID_HEIGHT):
            self.values["first_tile"] = tiles.start
            self.launch_on_rows("draw_features", grid_height=tiles.stop - tiles.start)

    def draw_samples(self) -> None:
        if self.inputs.draws_rows:
            self.launch_on_rows("draw_rows", rows_per_thread=ROWS_PER_THREAD)
        if self.inputs.draws_features:
            self.draw_features()

    def compute_gradients(self) -> None:
        if self.inputs.coupling is not None:
            self.launch_on_rows("couple_outputs")
        self.launch_on_rows("compute_gradients", grid_height=self.settings.n_outputs, rows_per_thread=2)

    def plant_roots(self) -> None:
        self.launch_on_trees("plant_roots", N_EXPONENTS)

    def route_rows(self) -> None:
        if self.inputs.is_distributed:
            self.fit_tasks_to_own_rows()
        self.launch_routing(self.values)

    def launch_routing(self, values: dict[str, Any]) -> None:
        n_tree_slots = self.settings.n_tree_slots
        threads = self.shapes.row_threads
        blocks_for_rows = divide_rounding_up(self.settings.n_rows, threads * ROWS_PER_THREAD)
        # The kernel also clears the tasks' histograms, with a block for each tile and channel.
        blocks_for_clearing = self.settings.wave_width * self.n_tiles * self.n_channels
        n_blocks = self.shapes.blocks(max(blocks_for_rows, blocks_for_clearing), 1, n_tree_slots)
        self.kernels["route_rows"].launch((n_blocks, n_tree_slots), threads, values)

    def build_histograms(self) -> None:
        n_spans = divide_rounding_up(self.settings.tree_features, self.span)
        n_parts = count_parts(n_spans, self.settings.n_tree_slots, self.shapes.processors)
        threads = self.shapes.histogram_threads
        shared_bytes = self.shared_bytes_for(self.span)
        self.kernels["build_histograms"].launch((n_spans * n_parts,), threads, self.values, shared_bytes)

    def search_splits(self) -> None:
        settings = self.settings
        new_nodes_per_tree = 2 * settings.wave_width
        if self.inputs.draws_among_allowed:
            n_blocks = self.shapes.blocks(new_nodes_per_tree, 1, settings.n_tree_slots)
            grid = (n_blocks, settings.n_tree_slots)
            self.kernels["draw_node_features"].launch(grid, self.shapes.choose_threads, self.values)
        # A block of this kernel takes all of a processor's registers.
        n_blocks = min(new_nodes_per_tree * self.n_tiles, self.shapes.processors)
        self.kernels["search_splits"].launch((n_blocks, settings.n_tree_slots), SEARCH_THREADS, self.values)
        if settings.n_categorical:
            n_blocks = self.shapes.blocks(new_nodes_per_tree * self.n_subset_candidates, 1, settings.n_tree_slots)
            self.kernels["search_subsets"].launch((n_blocks, settings.n_tree_slots), N_BINS, self.values)

    def choose_splits(self) -> None:
        self.launch_on_trees("choose_splits", self.shapes.choose_threads)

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
            self.launch_on_rows("sum_digits", grid_height=n_tree_slots, rows_per_thread=ROWS_PER_THREAD)
            self.kernels["pick_digits"].launch((node_blocks, n_tree_slots), WARP_SIZE, self.values)
        self.launch_on_trees("settle_values", WARP_SIZE)

    def update_scores(self) -> None:
        self.launch_on_rows("update_scores", grid_height=self.settings.n_tree_slots)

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
        return FinishedTrees(nodes, splits, self.values["buckets"][: n_rounds + 1].get())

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

    def buffers(self) -> Buffers:
        return CudaBuffers(self.values, self.inputs)

    # The rest serves a distributed fit, which has one tree slot.

    def read_tasks(self) -> tuple[HostArray, HostArray]:
        """The tree's state, as an array of one record, and its tasks."""
        tree_states = self.values["tree_states"].download(1)
        return tree_states, self.values["tasks"].download(tree_states[0].n_tasks)

    def fit_tasks_to_own_rows(self) -> None:
        """The tasks come with all workers' counts of rows. Lay them out for the rows that this worker has."""
        tree_states, tasks = self.read_tasks()
        if len(tasks) == 0:
            return
        cursors = self.values["cursors"][: len(tasks)]
        is_root = tree_states[0].first_new == 0
        if not is_root:
            cursors.fill(0)
            self.launch_routing(self.values | {"only_count": True})
            counts = cursors.get()
        elif self.inputs.draws_rows:
            counts = np.array([self.read_loop_state().n_drawn])
        else:
            counts = np.array([self.settings.n_train])
        tree_states["n_listed"] = lay_out_tasks(tasks, counts)
        cursors.set(np.ascontiguousarray(tasks["start"]))
        self.values["tree_states"].overwrite(tree_states)
        self.values["tasks"].overwrite(tasks)

    def read_exponent_counts(self) -> HostArray | None:
        loop_state = self.read_loop_state()
        if not loop_state.may_plant or loop_state.tree >= loop_state.stop_tree:
            return None
        output = loop_state.tree % self.settings.n_outputs
        return self.values["exponent_counts"][output].get().astype(np.int64)

    def write_exponent_counts(self, counts: HostArray) -> None:
        output = self.next_tree() % self.settings.n_outputs
        self.values["exponent_counts"][output].set(counts.astype(np.uint32))

    def histogram_slots_of_tasks(self) -> Array:
        _, tasks = self.read_tasks()
        return cupy.asarray(tasks["node"] % self.settings.n_histogram_slots)

    def read_built_histograms(self) -> BuiltHistograms | None:
        slots = self.histogram_slots_of_tasks()
        if len(slots) == 0:
            return None
        n_drawn = self.settings.tree_features
        histograms = untile(self.values["pool"][0][slots].get())
        return BuiltHistograms(self.values["drawn_features"].get()[:n_drawn], histograms[:, :n_drawn])

    def write_built_histograms(self, sums: HostArray) -> None:
        self.values["pool"][0][self.histogram_slots_of_tasks()] = cupy.asarray(tile(sums))
