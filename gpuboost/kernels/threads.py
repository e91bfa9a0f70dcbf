"""How many threads a call may use, and running work on them."""

import os
import threading
import warnings
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import closing
from contextvars import copy_context
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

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
    """As `ThreadPool.map`, on threads that have all ended when this returns or raises."""
    if min(n_threads, len(items)) < 2:
        return [function(item) for item in items]
    job = Job(function, items)
    with holding_signals() as deliver_signals, closing(ThreadPool(n_threads)) as pool:
        pool.run(job, deliver_signals)
    return job.results()


class Job(Generic[Item, Result]):
    """Items that threads claim in order. A thread refers to its job, and so keeps alive all that it works on."""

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

    def results(self) -> list[Result]:
        try:
            if self.errors:
                raise self.errors[min(self.errors)]
        finally:
            self.errors.clear()  # Their tracebacks refer to the job, and such a cycle would keep its buffers.
        return [self.finished[index] for index in range(len(self.finished))]


class ThreadPool:
    """So many threads, of which the caller's is one. The others start when they are needed, and end in `close`.

    `concurrent.futures` would not do: Ctrl-C can make it lose a running thread, and it refuses work once the main
    thread has returned.
    """

    def __init__(self, n_threads: int) -> None:
        self.most_helpers = n_threads - 1
        self.helpers: list[threading.Thread] = []
        self.requests: SimpleQueue[Job[Any, Any] | None] = SimpleQueue()  # None tells a helper to end.
        self.answers: SimpleQueue[None] = SimpleQueue()  # one for each request, when its job has no more items

    def map(self, function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        """The function's result for each item. No thread is still at work when this returns or raises.

        Ctrl-C or an error stops the threads after the items that they have begun. Of several errors, the earliest
        item's is raised.
        """
        job = Job(function, items)
        with holding_signals() as deliver_signals:
            self.run(job, deliver_signals)
        return job.results()

    def run(self, job: Job[Any, Any], deliver_signals: DeliverSignals) -> None:
        n_wanted = min(self.most_helpers, len(job.unclaimed) - 1)
        n_asked = 0
        try:
            while n_asked < n_wanted and job.unclaimed:
                if n_asked == len(self.helpers) and not self.start_helper():
                    break
                self.requests.put(job)
                n_asked += 1
            while job.do_next_item():
                deliver_signals()
        finally:
            job.unclaimed.clear()
            for _ in range(n_asked):
                self.answers.get()

    def start_helper(self) -> bool:
        # The context carries NumPy's error state, and whether compilations are announced. As a daemon, an idle helper
        # of a pool that was abandoned does not keep the process alive.
        helper = threading.Thread(target=copy_context().run, args=(self.serve,), name="gpuboost", daemon=True)
        try:
            helper.start()
        except RuntimeError as error:  # The system has no more threads to give, or Python is shutting down.
            warnings.warn(f"gpuboost is using fewer threads: {error}", RuntimeWarning, stacklevel=2)
            return False
        self.helpers.append(helper)
        return True

    def serve(self) -> None:
        while (job := self.requests.get()) is not None:
            while job.do_next_item():
                pass
            self.answers.put(None)

    def close(self) -> None:
        with holding_signals():
            for _ in self.helpers:
                self.requests.put(None)
            while self.helpers:
                self.helpers.pop().join()
