"""Where a fit's time goes, and how little its rounds could take at the speed of the memory.

A stage is a method of the workspace. For the profile, the grower drives a `TimedWorkspace`, which waits for the device
after each call. The cost of that waiting is then taken off.
"""

import importlib
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any
from unittest import mock

import numpy as np

from benchmarks.peers import Task, gpuboost_model
from benchmarks.shapes import Features
from benchmarks.timing import WARM_UP_ROWS, WARM_UP_TREES, seconds_of
from benchmarks.workloads import Family
from gpuboost.engine import booster
from gpuboost.engine.grower import Grower
from gpuboost.kernels.protocol import Workspace, repeater

COPY_LENGTH = 1 << 25  # Float64 values, far more than any cache holds.
COPIES_PER_RUN = 4
COPY_RUNS = 4

# What an ideal fit moves for one row.
BIN_BYTES = 1
ROW_NUMBER_BYTES = 4
DERIVATIVE_BYTES = 8  # a gradient and a hessian
TREE_BYTES = 32  # its score, target and derivatives, once for each tree


class TimedWorkspace:
    """Stands in for a workspace, and adds the seconds of each call to `call_seconds` under the method's name."""

    def __init__(self, workspace: Workspace, call_seconds: defaultdict[str, list[float]]) -> None:
        self.workspace = workspace
        self.call_seconds = call_seconds

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def timed_call(*arguments: Any) -> Any:
            began = time.perf_counter()
            result = getattr(self.workspace, name)(*arguments)
            self.workspace.next_tree()  # This waits for the device.
            self.call_seconds[name].append(time.perf_counter() - began)
            return result

        return timed_call

    def record(self, operations: Callable[[], None]) -> Callable[[int], None]:
        """Record nothing, since a replay would run the operations without passing through this object."""
        return repeater(operations)


def bytes_moved(tree_table: dict[str, np.ndarray], n_rows: int, n_features: int) -> float:
    """The least that must be read and written to grow these trees."""
    counts = tree_table["count"]
    roots = np.flatnonzero(tree_table["node"] == 0)
    is_split = tree_table["left"] > 0
    # The table numbers nodes within their tree, and a right child follows its sibling.
    left_children = (roots[tree_table["tree"]] + tree_table["left"])[is_split]
    right_children = left_children + 1

    # Histograms are summed for each root, and for the smaller of two siblings if either is split further.
    root_rows = len(roots) * n_rows
    smaller_counts = np.minimum(counts[left_children], counts[right_children])
    needs_histogram = is_split[left_children] | is_split[right_children]
    summed_rows = root_rows + smaller_counts[needs_histogram].sum()
    histogram_bytes = summed_rows * (n_features * BIN_BYTES + DERIVATIVE_BYTES + ROW_NUMBER_BYTES)

    routed_rows = counts[is_split].sum()
    routing_bytes = routed_rows * (BIN_BYTES + ROW_NUMBER_BYTES)
    return float(histogram_bytes + routing_bytes + root_rows * TREE_BYTES)


def bandwidth(device: str, threads: int, copy_length: int) -> float:
    """Bytes read and written in a second by large copies. On the CPU, this is one core's figure times the threads."""
    xp = importlib.import_module("cupy" if device == "cuda" else "numpy")
    source = xp.ones(copy_length)
    target = xp.ones(copy_length)

    def run_copies() -> None:
        for _ in range(COPIES_PER_RUN):
            xp.copyto(target, source)
        float(target[0])  # This waits for the device.

    best_seconds = min(seconds_of(run_copies) for _ in range(COPY_RUNS))
    bytes_per_second = COPIES_PER_RUN * (source.nbytes + target.nbytes) / best_seconds
    if device == "cpu":
        return bytes_per_second * threads
    return bytes_per_second


def seconds_by_stage(call_seconds: dict[str, list[float]], fit_seconds: float) -> dict[str, float]:
    """The stages that took a measurable time, the slowest first."""
    # `close_trees` does next to nothing, so its time is what calling and waiting add to every call.
    overhead = statistics.median(call_seconds["close_trees"])
    stages = Counter()
    for name, seconds in call_seconds.items():
        stages[name] = sum(seconds) - overhead * len(seconds)
    workspace_seconds = sum(sum(seconds) for seconds in call_seconds.values())
    stages["binning and the host"] = fit_seconds - workspace_seconds
    return {name: seconds for name, seconds in stages.most_common() if seconds > 0}


def profile(task: Task, X: Features, y: np.ndarray, copy_length: int = COPY_LENGTH) -> dict[str, float]:
    """Fit once, and return the seconds of each stage.

    For dense random numbers, whose every cell must be read, the floor that the memory's bandwidth sets follows them.
    """
    gpuboost_model(task, n_estimators=WARM_UP_TREES).fit(X[:WARM_UP_ROWS], y[:WARM_UP_ROWS])
    call_seconds: defaultdict[str, list[float]] = defaultdict(list)

    def make_timed_grower(workspace: Workspace, *other_arguments: Any) -> Grower:
        return Grower(TimedWorkspace(workspace, call_seconds), *other_arguments)

    model = gpuboost_model(task)
    # Each operation is timed on its own, so a GPU must not run ahead.
    with (
        mock.patch.object(booster, "Grower", make_timed_grower),
        mock.patch.object(booster.Booster, "make_queue", return_value=None),
    ):
        fit_seconds = seconds_of(lambda: model.fit(X, y))

    stages = seconds_by_stage(call_seconds, fit_seconds)
    if task.workload.family == Family.DENSE:
        n_rows, n_features = X.shape
        least_bytes = bytes_moved(model.tree_table(), n_rows, n_features)
        stages["floor of the rounds, by bandwidth"] = least_bytes / bandwidth(task.device, task.threads, copy_length)
    return stages
