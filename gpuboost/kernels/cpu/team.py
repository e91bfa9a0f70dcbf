"""Threads that run a recorded list of operations together, without returning to Python.

Numba's own thread pools abort after a fork or when called from two threads, and a pool in Python costs
more for each operation than a small wave takes.

An operation is called once for each thread number, and the next begins when all calls have ended. A thread
makes the call of its own number, whose data is in its cache, and then any that nobody has begun. So on a busy
machine the team does not wait for a thread that has no core.
"""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.kernels.cpu.compiler import helper, kernel
from gpuboost.kernels.cpu.intrinsics import atomic_add, atomic_load, atomic_max, call_operation, yield_processor

# Counters, each on its own cache line. From BEGUN on, each thread number's count of calls begun.
LINE = 16
SIZE, FINISHED, CALLS_ENDED, TICKETS, BEGUN = range(0, 5 * LINE, LINE)
SPINS_BEFORE_HELPING = 2000
SPINS_BEFORE_YIELDING = 50_000


def make_team(n_threads: int) -> HostArray:
    team = np.zeros(BEGUN + n_threads * LINE, np.int64)
    team[SIZE] = n_threads
    return team


@helper
def next_item(team: HostArray) -> int:
    """An operation's calls start with the item of their thread number, and then claim the others here."""
    return team[SIZE] + atomic_add(team, TICKETS, 1)


@helper
def try_call(addresses: HostArray, table: HostArray, team: HostArray, turn: int, thread: int) -> None:
    begun = BEGUN + thread * LINE
    if atomic_load(team, begun) == turn and atomic_max(team, begun, turn + 1) == turn:
        call_operation(addresses[turn % len(addresses)], table, thread)
        if atomic_add(team, CALLS_ENDED, 1) == team[SIZE] - 1:
            team[CALLS_ENDED], team[TICKETS] = 0, 0
            atomic_add(team, FINISHED, 1)


@kernel
def work(addresses: HostArray, table: HostArray, team: HostArray, times: int, thread: int) -> None:
    turn = atomic_load(team, FINISHED)
    while turn < times * len(addresses):
        try_call(addresses, table, team, turn, thread)
        spins = 0
        while atomic_load(team, FINISHED) == turn:
            spins += 1
            if spins == SPINS_BEFORE_HELPING:
                for other in range(thread + 1, thread + team[SIZE]):
                    try_call(addresses, table, team, turn, other % team[SIZE])
            elif spins > SPINS_BEFORE_YIELDING:
                yield_processor()
        turn = atomic_load(team, FINISHED)


def run_together(addresses: HostArray, table: HostArray, team: HostArray, times: int) -> None:
    team[FINISHED:] = 0
    with ThreadPoolExecutor(int(team[SIZE]), "gpuboost") as pool:
        for thread in range(1, team[SIZE]):
            pool.submit(work, addresses, table, team, times, thread)
        work(addresses, table, team, times, 0)
