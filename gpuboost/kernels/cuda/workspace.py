"""A fit's buffers on the GPU, and its operations as launches. Only reads wait, and a shard's exchanges."""

from collections.abc import Callable
from typing import Any

import cupy
import numpy as np

from gpuboost.array_types import Array, HostArray
from gpuboost.exact.sums import N_BUCKETS
from gpuboost.kernels.binned import BinnedMatrix
from gpuboost.kernels.buffers import Buffers
from gpuboost.kernels.cuda.buffers import CudaBuffers
from gpuboost.kernels.cuda.launch import MAX_GRID_HEIGHT, Kernel, Records, Shapes, load_kernels
from gpuboost.kernels.cuda.source import COUPLING, ENTRY, ROUTE, SEARCH_THREADS, SELECTION, TILE, VECTORS
from gpuboost.kernels.cuda.transfer import load_broadcast
from gpuboost.kernels.protocol import BuiltHistograms, FinishedTrees, TrainingInputs, lay_out_tasks, spans
from gpuboost.kernels.records import HUBER_REFIT, N_BINS, LoopState, Node, Split, Task, TreeState

ROWS_PER_THREAD = 8  # in routing and sampling


def count_parts(n_spans: int, n_tree_slots: int, processors: int) -> int:
    """Histogram blocks for each span. A processor holds one at a time, so few should idle in the last turn."""

    def cost(parts: int) -> float:
        turns = -(-parts * n_spans // processors)
        return turns / (parts - n_tree_slots + 1) * 1.05**turns  # a turn also costs a flush

    fewest = -(-n_tree_slots * n_spans // processors)
    return min((turns * processors // n_spans for turns in range(fewest, 4 * fewest + 1)), key=cost)


class CudaWorkspace:
    def __init__(
        self, binned: BinnedMatrix[Array], inputs: TrainingInputs, shapes: Shapes, allocate_bins: Callable[[int], Array]
    ) -> None:
        self.inputs = inputs
        self.layout = binned.layout
        self.shapes = shapes
        settings = inputs.settings
        self.n_rows, self.n_train = int(settings.n_rows), int(settings.n_train)
        self.n_tree_slots, self.n_outputs = int(settings.n_tree_slots), int(settings.n_outputs)
        self.capacity, self.wave_width = int(settings.node_capacity), int(settings.wave_width)
        self.n_columns = int(settings.tree_features)
        self.n_categorical, self.refit = int(settings.n_categorical), int(settings.refit)
        self.n_tiles = -(-self.n_columns // TILE)
        self.n_channels = 2 if settings.constant_hessian else 3
        self.span = TILE if self.n_channels * N_BINS * TILE * 4 <= shapes.shared_bytes else TILE // 2
        self.node_id = np.dtype(np.uint32 if inputs.has_large_trees else np.uint16)
        self.kernels = self.compile()
        self.values = {
            "settings": inputs.settings.as_array(),
            "by_column": binned.storage,
            "min_share": shapes.min_share,
        }
        self.values |= {"by_row": Records(allocate_bins(self.n_train * self.n_tiles * TILE), VECTORS["uint4"])}
        self.values |= self.allocate_rows() | self.allocate_trees() | (self.allocate_refit() if self.refit else {})
        if not inputs.draws_columns:
            self.draw_columns()  # once and for all

    def compile(self) -> dict[str, Kernel]:
        inputs = self.inputs
        search = {"CHANNELS": self.n_channels, "CONSTRAINED": int(inputs.settings.constrained)}
        return (
            load_kernels("sampling")
            | load_kernels("tree_builder")
            | load_kernels("routing", NodeId=self.node_id)
            | load_kernels("histogram", CHANNELS=self.n_channels, SPAN=self.span)
            | load_kernels("search", **search)
            | (load_kernels("subsets", **search) if self.n_categorical else {})
            | (load_kernels("refit", NodeId=self.node_id) if self.refit else {})
            | load_kernels(
                "gradients",
                N_METRICS=inputs.n_metrics,
                WEIGHTED=inputs.weight is not None,
                COUPLED=inputs.coupling is not None,
                evaluate=inputs.program,
                couple=inputs.coupling or inputs.program._replace(steps=(), results=()),
            )
        )

    def allocate_rows(self) -> dict[str, Any]:
        inputs = self.inputs
        most_drawn = self.n_train + inputs.list_slack
        list_length = most_drawn // 2 + 1 if inputs.keeps_parents else most_drawn
        return {
            "scores": load_broadcast(inputs.scores, (self.n_outputs, self.n_rows)),
            "target": cupy.asarray(inputs.target),
            "weight": None if inputs.weight is None else cupy.asarray(inputs.weight),
            "couplings": None if inputs.coupling is None else Records.zeros(self.n_rows, COUPLING),
            "derivatives": Records.zeros(self.n_outputs * self.n_train, VECTORS["float2"]),
            "draw_limits": cupy.asarray(inputs.draw_limits.astype(np.uint32)) if inputs.draws_rows else None,
            "draws": cupy.empty(self.n_train, np.uint8) if inputs.draws_rows else None,
            "root_rows": cupy.empty(most_drawn, np.int32) if inputs.draws_rows else None,
            "row_numbers": None if inputs.row_numbers is None else cupy.asarray(inputs.row_numbers.astype(np.uint32)),
            "only_count": False,
            "node_of_row": cupy.empty((self.n_tree_slots, self.n_rows), self.node_id),
            "row_lists": cupy.empty((self.n_tree_slots, list_length), np.int32),
            "list_length": list_length,
        }

    def allocate_trees(self) -> dict[str, Any]:
        inputs, new_nodes = self.inputs, self.n_tree_slots * 2 * self.wave_width
        logged_nodes, n_histogram_slots = (
            inputs.log_rounds * self.n_outputs * self.capacity,
            int(inputs.settings.n_histogram_slots),
        )
        return {
            "loop_state": Records.upload(inputs.first_loop_state()),
            "tree_state": Records.zeros(self.n_tree_slots, TreeState.struct),
            "nodes": Records.zeros(logged_nodes, Node.struct),
            "splits": Records.zeros(logged_nodes, Split.struct),
            "routes": Records.zeros(self.n_tree_slots * self.capacity, ROUTE),
            "queue": Records.zeros(self.n_tree_slots * self.capacity, ENTRY),
            "arrivals": Records.zeros(new_nodes, ENTRY),
            "candidates": Records.zeros(new_nodes * (self.n_tiles + self.n_categorical), Split.struct),
            "tasks": Records.zeros(new_nodes, Task.struct),
            "chosen": cupy.empty(new_nodes, np.int32),
            "cursors": cupy.empty(new_nodes, np.int32),
            "columns": cupy.empty(self.n_tiles * TILE, np.int32),
            "monotone": cupy.asarray(inputs.monotone),
            "interaction_sets": cupy.asarray(inputs.interaction_sets),
            "parameters": cupy.asarray(inputs.parameters),
            "categorical": cupy.asarray(self.layout.categorical),
            "categorical_features": cupy.asarray(np.flatnonzero(self.layout.categorical).astype(np.int32)),
            "exponents": cupy.zeros((self.n_outputs, 2, 256), np.uint32),
            "buckets": cupy.zeros((inputs.log_rounds + 1, 2, inputs.n_metrics, N_BUCKETS), np.int64),
            "pool": cupy.empty(
                (self.n_tree_slots, n_histogram_slots, self.n_tiles, self.n_channels, N_BINS, TILE), np.int64
            ),
        }

    def allocate_refit(self) -> dict[str, Any]:
        return {
            "integer_weights": cupy.asarray(self.inputs.refit_weights),
            "leaf_of_row": cupy.empty((self.n_tree_slots, self.n_train), self.node_id),
            "keys": cupy.empty((self.n_tree_slots, self.n_train), np.uint64),
            "selections": Records.zeros(self.n_tree_slots * self.capacity, SELECTION),
            "digit_sums": cupy.zeros((self.n_tree_slots, self.capacity, 256), np.int64),
        }

    def launch_on_rows(self, name: str, copies: int = 1, rows_per_thread: int = 1) -> None:
        threads = self.shapes.row_threads
        blocks = self.shapes.blocks(self.n_rows, threads * rows_per_thread, copies)
        self.kernels[name].launch((blocks, copies), threads, self.values)

    def draw_columns(self) -> None:
        for tiles in spans(self.n_tiles, MAX_GRID_HEIGHT):
            self.values["first_tile"] = tiles.start
            self.launch_on_rows("draw_columns", tiles.stop - tiles.start)

    def draw_samples(self) -> None:
        if self.inputs.draws_rows:
            self.launch_on_rows("draw_rows", rows_per_thread=ROWS_PER_THREAD)
        if self.inputs.draws_columns:
            self.draw_columns()

    def compute_gradients(self) -> None:
        if self.inputs.coupling is not None:
            self.launch_on_rows("couple_outputs")
        self.launch_on_rows("compute_gradients", self.n_outputs, rows_per_thread=2)

    def plant_roots(self) -> None:
        self.kernels["plant_roots"].launch((self.n_tree_slots,), 256, self.values)

    def route_rows(self) -> None:
        if self.inputs.is_distributed:
            self.count_own_rows()
        self.launch_routing(self.values)

    def read_tasks(self) -> tuple[HostArray, HostArray]:
        tree_state = self.values["tree_state"].download(1)
        return tree_state, self.values["tasks"].download(int(tree_state[0]["n_tasks"]))

    def count_own_rows(self) -> None:
        tree_state, tasks = self.read_tasks()
        if not len(tasks):
            return
        cursors = self.values["cursors"][: len(tasks)]
        if tree_state[0]["first_new"]:
            cursors.fill(0)
            self.launch_routing(self.values | {"only_count": True})
            counts = cursors.get()
        else:
            counts = (
                self.values["loop_state"].download(1)["n_drawn"] if self.inputs.draws_rows else np.array([self.n_train])
            )
        tree_state["n_listed"] = lay_out_tasks(tasks, counts)
        cursors.set(np.ascontiguousarray(tasks["start"]))
        for name, records in (("tree_state", tree_state), ("tasks", tasks)):
            self.values[name].memory[: records.nbytes].set(records.view(np.uint8))

    def launch_routing(self, values: dict[str, Any]) -> None:
        threads = self.shapes.row_threads
        row_blocks = -(-self.n_rows // (threads * ROWS_PER_THREAD))
        planes_to_clear = self.wave_width * self.n_tiles * self.n_channels
        blocks = self.shapes.blocks(max(row_blocks, planes_to_clear), 1, self.n_tree_slots)
        self.kernels["route_rows"].launch((blocks, self.n_tree_slots), threads, values)

    def build_histograms(self) -> None:
        n_spans = -(-self.n_columns // self.span)
        n_parts = count_parts(n_spans, self.n_tree_slots, self.shapes.processors)
        shared_bytes = self.n_channels * N_BINS * self.span * 4
        threads = self.shapes.histogram_threads
        self.kernels["build_histograms"].launch((n_spans * n_parts,), threads, self.values, shared_bytes)

    def search_splits(self) -> None:
        blocks = min(2 * self.wave_width * self.n_tiles, self.shapes.processors)
        self.kernels["search_splits"].launch((blocks, self.n_tree_slots), SEARCH_THREADS, self.values)
        if self.n_categorical:
            blocks = self.shapes.blocks(2 * self.wave_width * self.n_categorical, 1, self.n_tree_slots)
            self.kernels["search_subsets"].launch((blocks, self.n_tree_slots), N_BINS, self.values)

    def choose_splits(self) -> None:
        self.kernels["choose_splits"].launch((self.n_tree_slots,), self.shapes.choose_threads, self.values)

    def refit_leaves(self) -> None:
        if not self.refit:
            return
        self.launch_on_rows("locate_rows", self.n_tree_slots)
        for number in range(9 if self.refit == HUBER_REFIT else 8):
            self.values["pass"] = number
            self.launch_on_rows("sum_digits", self.n_tree_slots, ROWS_PER_THREAD)
            grid = (self.shapes.blocks(self.capacity, 32, self.n_tree_slots), self.n_tree_slots)
            self.kernels["pick_digits"].launch(grid, 32, self.values)
        self.kernels["settle_values"].launch((self.n_tree_slots,), 32, self.values)

    def update_scores(self) -> None:
        self.launch_on_rows("update_scores", self.n_tree_slots)

    def close_trees(self) -> None:
        self.kernels["close_trees"].launch((1,), 32, self.values)

    def record(self, operations: Callable[[], None]) -> Callable[[int], None]:
        # The caller's stream may be the default one, which cannot be captured. Nothing runs in this one.
        with cupy.cuda.Stream(non_blocking=True) as recorder:
            recorder.begin_capture()
            try:
                operations()
            finally:
                graph = recorder.end_capture()

        def replay(times: int) -> None:
            for _ in range(times):
                graph.launch()

        return replay

    def write_loop_state(self, field: str, value: int) -> None:
        dtype, start = LoopState.struct.fields[field][:2]  # type: ignore[index]
        self.values["loop_state"].memory[start : start + dtype.itemsize].set(np.array([value], dtype).view(np.uint8))

    def open_log(self, first_tree: int, stop_tree: int) -> None:
        self.write_loop_state("first_tree", first_tree)
        self.write_loop_state("stop_tree", stop_tree)
        self.values["buckets"].fill(0)

    def next_tree(self) -> int:
        return int(self.values["loop_state"].download(1)[0]["tree"])

    def read_log(self, n_rounds: int) -> FinishedTrees:
        n_nodes = n_rounds * self.n_outputs * self.capacity
        nodes, splits = (self.values[name].download(n_nodes).reshape(-1, self.capacity) for name in ("nodes", "splits"))
        return FinishedTrees(nodes, splits, self.values["buckets"][: n_rounds + 1].get())

    def write_derivatives(self, gradients: Array, hessians: Array) -> None:
        by_row = self.values["derivatives"].memory.view(np.float32).reshape(-1, 2)
        by_row[:, 0] = gradients
        by_row[:, 1] = hessians
        self.write_loop_state("new_round", 1)

    def read_scores(self) -> Array:
        return self.values["scores"]

    def exponents_of_next_tree(self) -> Array | None:
        (loop_state,) = self.values["loop_state"].download(1)
        if not loop_state.may_plant or loop_state.tree >= loop_state.stop_tree:
            return None
        return self.values["exponents"][loop_state.tree % self.n_outputs]

    def read_exponent_counts(self) -> HostArray | None:
        counts = self.exponents_of_next_tree()
        return None if counts is None else counts.get().astype(np.int64)

    def write_exponent_counts(self, counts: HostArray) -> None:
        self.values["exponents"][self.next_tree() % self.n_outputs].set(counts.astype(np.uint32))

    def built_slots(self) -> Array:
        _, tasks = self.read_tasks()
        return cupy.asarray(tasks["node"] % self.inputs.settings.n_histogram_slots)

    def read_built_histograms(self) -> BuiltHistograms | None:
        slots = self.built_slots()
        if not len(slots):
            return None
        tiles = self.values["pool"][0][slots].get()
        by_position = tiles.transpose(0, 1, 4, 2, 3).reshape(len(slots), -1, self.n_channels, N_BINS)
        return BuiltHistograms(self.values["columns"].get()[: self.n_columns], by_position[:, : self.n_columns])

    def write_built_histograms(self, sums: HostArray) -> None:
        by_position = np.zeros((len(sums), self.n_tiles * TILE, self.n_channels, N_BINS), np.int64)
        by_position[:, : self.n_columns] = sums
        tiles = by_position.reshape(len(sums), self.n_tiles, TILE, self.n_channels, N_BINS).transpose(0, 1, 3, 4, 2)
        self.values["pool"][0][self.built_slots()] = cupy.asarray(np.ascontiguousarray(tiles))

    def buffers(self) -> Buffers:
        return CudaBuffers(self.values, self.inputs)
