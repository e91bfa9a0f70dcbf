"""Threads that run a recorded list of operations together, meeting after each, without returning to Python.

Numba's own thread pools abort after a fork or when called from two threads, and a pool in Python costs
more for each operation than a small wave takes.
"""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from gpuboost.exact import HostArray
from gpuboost.kernels.cpu.compiler import helper, kernel
from gpuboost.kernels.cpu.intrinsics import (
    atomic_add,
    atomic_load,
    atomic_swap,
    call_operation,
    yield_processor,
)

# Counters, each on its own cache line.
SIZE, ARRIVED, MEETINGS, TICKETS, ABANDONED = range(0, 80, 16)
SPINS = 2000  # before a waiting thread offers its core to others


def make_team(n_threads: int) -> HostArray:
    team = np.zeros(ABANDONED + 16, np.int64)
    team[SIZE] = n_threads
    return team


@helper
def next_item(team: HostArray) -> int:
    """An operation's threads start with the item of their own number, and then claim the others here."""
    return team[SIZE] + atomic_add(team, TICKETS, 1)


@helper
def meet(team: HostArray) -> bool:
    """Wait for all threads. False if one will never come."""
    meeting = atomic_load(team, MEETINGS)
    if atomic_add(team, ARRIVED, 1) == team[SIZE] - 1:
        team[ARRIVED], team[TICKETS] = 0, 0
        atomic_swap(team, MEETINGS, meeting + 1)
    spins = 0
    while atomic_load(team, MEETINGS) == meeting:
        spins += 1
        if spins > SPINS:
            if atomic_load(team, ABANDONED):
                return False
            yield_processor()
    return True


@kernel
def work(addresses: HostArray, table: HostArray, team: HostArray, times: int, thread: int) -> None:
    for _ in range(times):
        for index in range(len(addresses)):
            call_operation(addresses[index], table, thread)
            if not meet(team):
                return


def run_together(addresses: HostArray, table: HostArray, team: HostArray, times: int) -> None:
    n_threads = int(team[SIZE])
    work(addresses, table, team, 0, 0)  # compiled here, so that no thread spins meanwhile
    with ThreadPoolExecutor(n_threads, "gpuboost") as pool:
        try:
            for thread in range(1, n_threads):
                pool.submit(work, addresses, table, team, times, thread)
            work(addresses, table, team, times, 0)
        except BaseException:  # Ctrl-C, or a thread that could not start
            team[ABANDONED] = 1
            raise
