"""Timing pieces of work, and running them in a process of their own."""

import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import TypedDict, TypeVar

Work = Callable[[], object]
Returned = TypeVar("Returned")

# A fit of this size loads or compiles a library's code before its timed fits.
WARM_UP_ROWS = 5000
WARM_UP_TREES = 2


class Timing(TypedDict):
    """The seconds of several runs."""

    median: float
    low: float
    high: float
    runs: int


def seconds_of(work: Work, device: str = "cpu") -> float:
    """The time of one run. On "cuda" it lasts until the GPU has finished."""
    began = time.perf_counter()
    work()
    if device == "cuda":
        import cupy

        cupy.cuda.Device().synchronize()
    return time.perf_counter() - began


def timing_of(seconds: Sequence[float]) -> Timing:
    return Timing(median=statistics.median(seconds), low=min(seconds), high=max(seconds), runs=len(seconds))


def timed(work: Work, repeats: int, device: str) -> Timing:
    return timing_of([seconds_of(work, device) for _ in range(repeats)])


def medians_in_turn(works: Sequence[Work], repeats: int, device: str = "cpu") -> list[float]:
    """Each work's median seconds. The works take turns, so that a drift in the machine's speed affects all alike."""
    runs_by_work: list[list[float]] = [[] for _ in works]
    for _ in range(repeats):
        for work, runs in zip(works, runs_by_work, strict=True):
            runs.append(seconds_of(work, device))
    return [statistics.median(runs) for runs in runs_by_work]


def fresh_process() -> ProcessPoolExecutor:
    """A new interpreter, which has none of this one's memory, threads or GPU state."""
    return ProcessPoolExecutor(max_workers=1, mp_context=get_context("spawn"))


def in_fresh_process(function: Callable[..., Returned], *arguments: object) -> Returned:
    with fresh_process() as process:
        return process.submit(function, *arguments).result()
