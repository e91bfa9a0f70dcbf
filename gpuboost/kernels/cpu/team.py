"""Threads that run a recorded list of operations together, without returning to Python.

Numba's own thread pools abort after a fork or when called from two threads, and a pool in Python costs more for each
operation than a small wave takes.

Each operation of the list is a "turn". In a turn the operation is called once for each thread number, and the next turn
begins when all those calls have ended. A thread makes the call of its own number, whose data is in its cache, and then
any that nobody has begun. So on a busy machine the team does not wait for a thread that has no core.

The team itself is one array of int64 counters, which the threads change atomically.
"""

from typing import Protocol

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.kernels.cpu.compiler import helper, kernel
from gpuboost.kernels.cpu.intrinsics import atomic_add, atomic_load, atomic_max, call_operation, yield_processor
from gpuboost.kernels.threads import map_in_threads

# Numbers that different threads write stand this many 8-byte words apart, so that they share no cache line.
LINE_WORDS = 16

# Where the counters stand in a team.
N_THREADS = 0
TURNS_ENDED = LINE_WORDS
CALLS_ENDED = 2 * LINE_WORDS  # in this turn
ITEMS_CLAIMED = 3 * LINE_WORDS  # in this turn, by `next_item`
CALLS_BEGUN = 4 * LINE_WORDS  # From here on, each thread number has a line with its count over all turns.

# How often a thread looks for the end of a turn before it makes others' calls, and before it offers up its core.
SPINS_BEFORE_HELPING = 2000
SPINS_BEFORE_YIELDING = 50_000


class TeamState(Protocol):
    """An object that owns a team, a table, and the arrays whose addresses are in that table."""

    team: HostArray
    table: HostArray


def make_team(n_threads: int) -> HostArray:
    team = np.zeros(CALLS_BEGUN + n_threads * LINE_WORDS, np.int64)
    team[N_THREADS] = n_threads
    return team


@helper
def next_item(team: HostArray) -> int:
    """Claim an item of an operation's work that no other call has. Each call starts with the item of its own number."""
    return team[N_THREADS] + atomic_add(team, ITEMS_CLAIMED, 1)


@helper
def try_call(addresses: HostArray, table: HostArray, team: HostArray, turn: int, thread: int) -> None:
    """Make a thread number's call of this turn, unless somebody has begun it."""
    own_counter = CALLS_BEGUN + thread * LINE_WORDS
    if atomic_load(team, own_counter) != turn:  # Looking first is cheaper than a claim that fails.
        return
    has_claimed = atomic_max(team, own_counter, turn + 1) == turn
    if not has_claimed:
        return
    call_operation(addresses[turn % len(addresses)], table, thread)
    is_last_to_end = atomic_add(team, CALLS_ENDED, 1) == team[N_THREADS] - 1
    if is_last_to_end:
        team[CALLS_ENDED] = 0
        team[ITEMS_CLAIMED] = 0
        atomic_add(team, TURNS_ENDED, 1)


@kernel
def take_turns(addresses: HostArray, table: HostArray, team: HostArray, times: int, thread: int) -> None:
    """One thread's part of `run_together`. A thread that starts late joins at the turn that the others have reached."""
    n_threads = team[N_THREADS]
    turn = atomic_load(team, TURNS_ENDED)
    while turn < times * len(addresses):
        try_call(addresses, table, team, turn, thread)
        spins = 0
        while atomic_load(team, TURNS_ENDED) == turn:
            spins += 1
            if spins == SPINS_BEFORE_HELPING:
                for distance in range(1, n_threads):
                    try_call(addresses, table, team, turn, (thread + distance) % n_threads)
            elif spins > SPINS_BEFORE_YIELDING:
                yield_processor()
        turn = atomic_load(team, TURNS_ENDED)


def run_together(addresses: HostArray, state: TeamState, times: int) -> None:
    """Go through the operations at these addresses a number of times."""

    def take_part(thread: int) -> None:
        # The table holds bare addresses. By referring to their owner, a thread keeps the arrays for as long as it runs.
        take_turns(addresses, state.table, state.team, times, thread)

    state.team[TURNS_ENDED:] = 0
    n_threads = int(state.team[N_THREADS])
    map_in_threads(take_part, range(n_threads), n_threads)
