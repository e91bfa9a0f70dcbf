"""Where a fit's time goes. Each operation is waited for, and the cost of waiting is taken off."""

import statistics
import time
from collections import Counter
from collections.abc import Callable
from typing import Any
from unittest import mock

import numpy as np

from benchmarks.peers import Task, gpuboost_model
from gpuboost.engine import booster
from gpuboost.engine.grower import Grower

COPY_LENGTH = 1 << 25  # Float64 values, far more than any cache holds.


class TimedWorkspace:
    """Notes each call's seconds."""

    def __init__(self, workspace: Any, calls: dict[str, list[float]]) -> None:
        self.workspace, self.calls = workspace, calls

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            began = time.perf_counter()
            result = getattr(self.workspace, name)(*arguments)
            self.workspace.next_tree()  # waits
            self.calls.setdefault(name, []).append(time.perf_counter() - began)
            return result

        return call

    def record(self, operations: Callable[[], None]) -> Callable[[int], list[None]]:
        return lambda times: [operations() for _ in range(times)]


def bytes_moved(table: dict[str, np.ndarray], n_rows: int, n_features: int) -> float:
    """The least that these trees need: the bins, gradients and numbers of the rows in each root and smaller
    child, a bin and a row number for each routed row, and each round's scores, targets and gradients."""
    roots, is_split = np.flatnonzero(table["node"] == 0), table["left"] > 0
    left = (roots[table["tree"]] + table["left"])[is_split]
    routed = is_split[left] | is_split[left + 1]
    built = len(roots) * n_rows + np.minimum(table["count"][left], table["count"][left + 1])[routed].sum()
    return float(built * (n_features + 12) + 5 * table["count"][is_split].sum() + 32 * n_rows * len(roots))


def bandwidth(device: str, threads: int, copy_length: int) -> float:
    """Bytes read and written in a second by large copies. On the CPU, one core's times the threads."""
    xp = __import__("cupy" if device == "cuda" else "numpy")
    source = xp.ones(copy_length)
    target = xp.ones(copy_length)
    seconds = []
    for _ in range(4):
        began = time.perf_counter()
        for _ in range(4):
            xp.copyto(target, source)
        float(target[0])
        seconds.append(time.perf_counter() - began)
    return 8 * source.nbytes / min(seconds) * (threads if device == "cpu" else 1)


def profile(task: Task, x: np.ndarray, y: np.ndarray, copy_length: int = COPY_LENGTH) -> dict[str, float]:
    gpuboost_model(task, n_estimators=2).fit(x[:5000], y[:5000])
    calls: dict[str, list[float]] = {}
    with mock.patch.object(booster, "Grower", lambda space, *rest: Grower(TimedWorkspace(space, calls), *rest)):
        began = time.perf_counter()
        model = gpuboost_model(task).fit(x, y)
        outside = time.perf_counter() - began - sum(map(sum, calls.values()))
    wait = statistics.median(calls["close_trees"])  # which does next to nothing
    seconds = Counter({name: sum(each) - wait * len(each) for name, each in calls.items()})
    seconds = +seconds + Counter({"binning and the host": outside})
    floor = bytes_moved(model.tree_table(), *x.shape) / bandwidth(task.device, task.threads, copy_length)
    return dict(seconds.most_common()) | {"floor of the rounds, by bandwidth": floor}
