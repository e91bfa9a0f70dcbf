"""A fit's buffers on the GPU, and its operations as launches. Only reads wait, and a shard's exchanges."""

from collections.abc import Callable
from typing import Any

import cupy
import numpy as np

from gpuboost.exact import Array, HostArray
from gpuboost.exact.sums import N_BUCKETS
from gpuboost.kernels.buffers import Buffers
from gpuboost.kernels.cuda.buffers import CudaBuffers
from gpuboost.kernels.cuda.launch import MAX_GRID_HEIGHT, Kernel, Records, Shapes, load_kernels
from gpuboost.kernels.cuda.source import COUPLING, ENTRY, ROUTE, SEARCH_THREADS, SELECTION, TILE, VECTORS
from gpuboost.kernels.cuda.transfer import load_broadcast
from gpuboost.kernels.protocol import Job, Log, lay_out_tasks, spans
from gpuboost.kernels.records import GROWTH, HUBER_REFIT, N_BINS, NODE, PROGRESS, SPLIT, TASK

ROWS_PER_THREAD = 8  # in routing and sampling


def count_parts(n_spans: int, n_lanes: int, processors: int) -> int:
    """Histogram blocks for each span. A processor holds one at a time, so few should idle in the last turn."""

    def cost(parts: int) -> float:
        turns = -(-parts * n_spans // processors)
        return turns / (parts - n_lanes + 1) * 1.05**turns  # a turn also costs a flush

    fewest = -(-n_lanes * n_spans // processors)
    return min((turns * processors // n_spans for turns in range(fewest, 4 * fewest + 1)), key=cost)


class CudaWorkspace:
    def __init__(self, by_column: Array, job: Job, shapes: Shapes, allocate_bins: Callable[[int], Array]) -> None:
        self.job = job
        self.shapes = shapes
        settings = job.settings[0]
        self.n_rows, self.n_train = int(settings["n_rows"]), int(settings["n_train"])
        self.n_lanes, self.n_outputs = int(settings["n_lanes"]), int(settings["n_outputs"])
        self.capacity, self.wave_width = int(settings["node_capacity"]), int(settings["wave_width"])
        self.n_columns = int(settings["tree_features"])
        self.n_categorical, self.refit = int(settings["n_categorical"]), int(settings["refit"])
        self.n_tiles = -(-self.n_columns // TILE)
        self.n_channels = 2 if settings["constant_hessian"] else 3
        self.span = TILE if self.n_channels * N_BINS * TILE * 4 <= shapes.shared_bytes else TILE // 2
        self.node_id = np.dtype(np.uint32 if job.has_large_trees else np.uint16)
        self.kernels = self.compile()
        self.values = {"settings": job.settings, "by_column": by_column, "min_share": shapes.min_share}
        self.values |= {"by_row": Records(allocate_bins(self.n_train * self.n_tiles * TILE), VECTORS["uint4"])}
        self.values |= self.allocate_rows() | self.allocate_trees() | (self.allocate_refit() if self.refit else {})
        if not job.draws_columns:
            self.draw_columns()  # once and for all

    def compile(self) -> dict[str, Kernel]:
        job = self.job
        search = {"CHANNELS": self.n_channels, "CONSTRAINED": int(job.settings[0]["constrained"])}
        return (
            load_kernels("sampling")
            | load_kernels("frontier")
            | load_kernels("routing", NodeId=self.node_id)
            | load_kernels("histogram", CHANNELS=self.n_channels, SPAN=self.span)
            | load_kernels("search", **search)
            | (load_kernels("subsets", **search) if self.n_categorical else {})
            | (load_kernels("refit", NodeId=self.node_id) if self.refit else {})
            | load_kernels(
                "gradients",
                N_METRICS=job.n_metrics,
                WEIGHTED=job.weight is not None,
                COUPLED=job.coupling is not None,
                evaluate=job.program,
                couple=job.coupling or job.program._replace(steps=(), results=()),
            )
        )

    def allocate_rows(self) -> dict[str, Any]:
        job = self.job
        most_drawn = self.n_train + job.list_slack
        list_length = most_drawn // 2 + 1 if job.keeps_parents else most_drawn
        return {
            "scores": load_broadcast(job.scores, (self.n_outputs, self.n_rows)),
            "target": cupy.asarray(job.target),
            "weight": None if job.weight is None else cupy.asarray(job.weight),
            "couplings": None if job.coupling is None else Records.zeros(self.n_rows, COUPLING),
            "derivatives": Records.zeros(self.n_outputs * self.n_train, VECTORS["float2"]),
            "draw_limits": cupy.asarray(job.draw_limits.astype(np.uint32)) if job.draws_rows else None,
            "draws": cupy.empty(self.n_train, np.uint8) if job.draws_rows else None,
            "root_rows": cupy.empty(most_drawn, np.int32) if job.draws_rows else None,
            "row_numbers": None if job.row_numbers is None else cupy.asarray(job.row_numbers.astype(np.uint32)),
            "only_count": False,
            "node_of_row": cupy.empty((self.n_lanes, self.n_rows), self.node_id),
            "row_lists": cupy.empty((self.n_lanes, list_length), np.int32),
            "list_length": list_length,
        }

    def allocate_trees(self) -> dict[str, Any]:
        job, new_nodes = self.job, self.n_lanes * 2 * self.wave_width
        logged_nodes, n_slots = (job.log_rounds * self.n_outputs * self.capacity, int(job.settings[0]["n_slots"]))
        return {
            "progress": Records.upload(job.first_progress()),
            "growth": Records.zeros(self.n_lanes, GROWTH),
            "nodes": Records.zeros(logged_nodes, NODE),
            "splits": Records.zeros(logged_nodes, SPLIT),
            "routes": Records.zeros(self.n_lanes * self.capacity, ROUTE),
            "queue": Records.zeros(self.n_lanes * self.capacity, ENTRY),
            "arrivals": Records.zeros(new_nodes, ENTRY),
            "candidates": Records.zeros(new_nodes * (self.n_tiles + self.n_categorical), SPLIT),
            "tasks": Records.zeros(new_nodes, TASK),
            "chosen": cupy.empty(new_nodes, np.int32),
            "cursors": cupy.empty(new_nodes, np.int32),
            "columns": cupy.empty(self.n_tiles * TILE, np.int32),
            "monotone": cupy.asarray(job.monotone),
            "groups": cupy.asarray(job.groups),
            "parameters": cupy.asarray(job.parameters),
            "categorical": cupy.asarray(job.categorical),
            "categorical_features": cupy.asarray(np.flatnonzero(job.categorical).astype(np.int32)),
            "exponents": cupy.zeros((self.n_outputs, 2, 256), np.uint32),
            "buckets": cupy.zeros((job.log_rounds + 1, 2, job.n_metrics, N_BUCKETS), np.int64),
            "pool": cupy.empty((self.n_lanes, n_slots, self.n_tiles, self.n_channels, N_BINS, TILE), np.int64),
        }

    def allocate_refit(self) -> dict[str, Any]:
        return {
            "whole_weights": cupy.asarray(self.job.refit_weights),
            "leaf_of_row": cupy.empty((self.n_lanes, self.n_train), self.node_id),
            "keys": cupy.empty((self.n_lanes, self.n_train), np.uint64),
            "selections": Records.zeros(self.n_lanes * self.capacity, SELECTION),
            "digit_sums": cupy.zeros((self.n_lanes, self.capacity, 256), np.int64),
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
        if self.job.draws_rows:
            self.launch_on_rows("draw_rows", rows_per_thread=ROWS_PER_THREAD)
        if self.job.draws_columns:
            self.draw_columns()

    def compute_gradients(self) -> None:
        if self.job.coupling is not None:
            self.launch_on_rows("couple_outputs")
        self.launch_on_rows("compute_gradients", self.n_outputs, rows_per_thread=2)

    def plant_roots(self) -> None:
        if self.job.is_shard:
            (progress,) = self.values["progress"].download(1)
            if progress["may_plant"] and progress["tree"] < progress["stop_tree"]:
                counts = self.values["exponents"][int(progress["tree"]) % self.n_outputs]
                counts.set(self.job.add_up(counts.get().astype(np.int64)).astype(np.uint32))
        self.kernels["plant_roots"].launch((self.n_lanes,), 256, self.values)

    def route_rows(self) -> None:
        if self.job.is_shard:
            self.count_own_rows()
        self.launch_routing(self.values)

    def read_tasks(self) -> tuple[HostArray, HostArray]:
        growth = self.values["growth"].download(1)
        return growth, self.values["tasks"].download(int(growth[0]["n_tasks"]))

    def count_own_rows(self) -> None:
        growth, tasks = self.read_tasks()
        if not len(tasks):
            return
        cursors = self.values["cursors"][: len(tasks)]
        if growth[0]["first_new"]:
            cursors.fill(0)
            self.launch_routing(self.values | {"only_count": True})
            counts = cursors.get()
        else:
            counts = self.values["progress"].download(1)["n_drawn"] if self.job.draws_rows else np.array([self.n_train])
        growth["n_listed"] = lay_out_tasks(tasks, counts)
        cursors.set(np.ascontiguousarray(tasks["start"]))
        for name, records in (("growth", growth), ("tasks", tasks)):
            self.values[name].memory[: records.nbytes].set(records.view(np.uint8))

    def launch_routing(self, values: dict[str, Any]) -> None:
        threads = self.shapes.row_threads
        row_blocks = -(-self.n_rows // (threads * ROWS_PER_THREAD))
        planes_to_clear = self.wave_width * self.n_tiles * self.n_channels
        blocks = self.shapes.blocks(max(row_blocks, planes_to_clear), 1, self.n_lanes)
        self.kernels["route_rows"].launch((blocks, self.n_lanes), threads, values)

    def build_histograms(self) -> None:
        n_spans = -(-self.n_columns // self.span)
        n_parts = count_parts(n_spans, self.n_lanes, self.shapes.processors)
        shared_bytes = self.n_channels * N_BINS * self.span * 4
        threads = self.shapes.histogram_threads
        self.kernels["build_histograms"].launch((n_spans * n_parts,), threads, self.values, shared_bytes)
        if self.job.is_shard:
            self.add_peers(self.read_tasks()[1])

    def add_peers(self, tasks: HostArray) -> None:
        """Peers exchange histograms as [task, column, channel, bin], with the columns in rising order."""
        if not len(tasks):
            return
        pool, order = self.values["pool"][0], np.argsort(self.values["columns"].get()[: self.n_columns])
        slots = cupy.asarray(tasks["node"] % len(pool))
        tiles = pool[slots].get()
        by_column = tiles.transpose(0, 1, 4, 2, 3)
        cells = slice(None), order // TILE, order % TILE
        by_column[cells] = self.job.add_up(by_column[cells])
        pool[slots] = cupy.asarray(tiles)

    def search_splits(self) -> None:
        blocks = min(2 * self.wave_width * self.n_tiles, self.shapes.processors)
        self.kernels["search_splits"].launch((blocks, self.n_lanes), SEARCH_THREADS, self.values)
        if self.n_categorical:
            blocks = self.shapes.blocks(2 * self.wave_width * self.n_categorical, 1, self.n_lanes)
            self.kernels["search_subsets"].launch((blocks, self.n_lanes), N_BINS, self.values)

    def choose_splits(self) -> None:
        self.kernels["choose_splits"].launch((self.n_lanes,), self.shapes.choose_threads, self.values)

    def refit_leaves(self) -> None:
        if not self.refit:
            return
        self.launch_on_rows("locate_rows", self.n_lanes)
        for number in range(9 if self.refit == HUBER_REFIT else 8):
            self.values["pass"] = number
            self.launch_on_rows("sum_digits", self.n_lanes, ROWS_PER_THREAD)
            grid = (self.shapes.blocks(self.capacity, 32, self.n_lanes), self.n_lanes)
            self.kernels["pick_digits"].launch(grid, 32, self.values)
        self.kernels["settle_values"].launch((self.n_lanes,), 32, self.values)

    def update_scores(self) -> None:
        self.launch_on_rows("update_scores", self.n_lanes)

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

    def write_progress(self, field: str, value: int) -> None:
        dtype, start = PROGRESS.fields[field][:2]  # type: ignore[index]
        self.values["progress"].memory[start : start + dtype.itemsize].set(np.array([value], dtype).view(np.uint8))

    def open_log(self, first_tree: int, stop_tree: int) -> None:
        self.write_progress("first_tree", first_tree)
        self.write_progress("stop_tree", stop_tree)
        self.values["buckets"].fill(0)

    def next_tree(self) -> int:
        return int(self.values["progress"].download(1)[0]["tree"])

    def read_log(self, n_rounds: int) -> Log:
        n_nodes = n_rounds * self.n_outputs * self.capacity
        nodes, splits = (self.values[name].download(n_nodes).reshape(-1, self.capacity) for name in ("nodes", "splits"))
        return Log(nodes, splits, self.values["buckets"][: n_rounds + 1].get())

    def write_rows(self, target: Array, weight: Array) -> None:
        self.values["target"][0, : len(target)], self.values["weight"][: len(weight)] = target, weight
        self.write_progress("new_round", 1)

    def read_scores(self) -> Array:
        return self.values["scores"]

    def buffers(self) -> Buffers:
        return CudaBuffers(self.values, self.job)
