"""How many threads a call may use, and running work on them."""

import os
import threading
import warnings
from collections import deque
from collections.abc import Callable, Sequence
from contextvars import copy_context
from typing import Generic, TypeVar

import joblib

from gpuboost.kernels.interrupts import DeliverSignals, holding_signals

Item = TypeVar("Item")
Result = TypeVar("Result")


def count_threads(n_jobs: int | None) -> int:
    """As in joblib, −1 means all logical cores, −2 all but one, and so on.

    None means the physical cores that are open to this process, within OMP_NUM_THREADS. Joblib sets that in the
    processes that it starts, so that fits which run in parallel share the cores.
    """
    if n_jobs is None:
        n_cores = joblib.cpu_count(only_physical_cores=True)
        limit = openmp_limit()
        return n_cores if limit is None else min(n_cores, limit)
    if n_jobs > 0:
        return n_jobs
    return max(joblib.cpu_count() + 1 + n_jobs, 1)


def openmp_limit() -> int | None:
    """OMP_NUM_THREADS if it is a positive number. It may list one for each level of nesting, and the first counts."""
    first_entry = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    if first_entry.isdecimal() and int(first_entry) > 0:
        return int(first_entry)
    return None


def map_in_threads(function: Callable[[Item], Result], items: Sequence[Item], n_threads: int) -> list[Result]:
    """The function's result for each item, from so many threads, of which the caller's is one.

    All threads have ended when this returns or raises. Ctrl-C or an error stops them after the items that they have
    begun, and of several errors the earliest item's is raised. `concurrent.futures` would not do: an interrupt can make
    it lose a thread, and it refuses work once the main thread has returned.
    """
    n_threads = min(n_threads, len(items))
    if n_threads < 2:
        return [function(item) for item in items]
    job = Job(function, items)
    with holding_signals() as deliver_signals:
        job.run(n_threads, deliver_signals)
    return job.results()


class Job(Generic[Item, Result]):
    """Items that threads claim in order. Each thread refers to the job, and so keeps alive all that it works on."""

    def __init__(self, function: Callable[[Item], Result], items: Sequence[Item]) -> None:
        self.function = function
        self.unclaimed = deque(enumerate(items))
        self.finished: dict[int, Result] = {}
        self.errors: dict[int, BaseException] = {}

    def do_next_item(self) -> bool:
        """Returns whether there was one."""
        try:
            index, item = self.unclaimed.popleft()
        except IndexError:
            return False
        try:
            self.finished[index] = self.function(item)
        except BaseException as error:
            self.errors[index] = error
            self.unclaimed.clear()
        return True

    def do_items(self) -> None:
        while self.do_next_item():
            pass

    def run(self, n_threads: int, deliver_signals: DeliverSignals) -> None:
        threads: list[threading.Thread] = []
        try:
            while len(threads) < n_threads - 1 and self.unclaimed:
                # The context carries NumPy's error state, and whether compilations are announced.
                thread = threading.Thread(target=copy_context().run, args=(self.do_items,), name="gpuboost")
                try:
                    thread.start()
                except RuntimeError as error:  # The system has no more threads to give, or Python is shutting down.
                    warnings.warn(f"gpuboost is using fewer threads: {error}", RuntimeWarning, stacklevel=2)
                    break
                threads.append(thread)
            while self.do_next_item():
                deliver_signals()
        finally:
            self.unclaimed.clear()
            for thread in threads:
                thread.join()

    def results(self) -> list[Result]:
        try:
            if self.errors:
                raise self.errors[min(self.errors)]
        finally:
            self.errors.clear()  # Their tracebacks refer to the job, and such a cycle would keep its buffers.
        return [self.finished[index] for index in range(len(self.finished))]
