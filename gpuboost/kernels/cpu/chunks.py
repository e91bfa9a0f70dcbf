"""What the two kinds of histogram share: taking a node's rows a chunk at a time, and the cells that they are added to.

A thread adds rows to cells of its own, and at the end flushes those into the node's histogram, which other threads may
add to as well. A cell takes a single add, of one or two int64 words, because the count rides in the low `count_bits`
bits of a sum:

    constant hessians    [ gradient, count ]
    otherwise            [ gradient ] [ hessian, count ]

Every sum is below 2**53, so the count has at least ten bits. The cells are also flushed before it could overflow.
"""

from typing import NamedTuple

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.kernels.cpu.compiler import helper, hot_helper, unsigned, widen
from gpuboost.kernels.cpu.intrinsics import add_two_words, atomic_swap, round_to_integer, yield_processor
from gpuboost.kernels.cpu.state import DRAWN, START, STOP, State
from gpuboost.kernels.split_rules import Sums
from gpuboost.kernels.tree_builder import ROOT, log_row

CHUNK_ROWS = 1023  # the most that ten bits can count
PREFETCH_ROWS = 32  # how far ahead of its use a row is requested from memory

# `State.part_status`: how far the threads have come with one tile or band of a task's histogram.
UNWRITTEN = 0  # The pool still has an older node's sums there.
LOCKED = 1
WRITTEN = 2


class CellFormat(NamedTuple):
    n_words: int
    count_bits: int
    gradient_scale: np.float32
    hessian_scale: np.float32


class Place(NamedTuple):
    """One of a node's drawn rows: the first after so many, counted from the start of a row block."""

    row_block: int
    n_skipped: int


@helper
def read_cell_format(state: State) -> CellFormat:
    tree_state = state.tree_state[0]
    return CellFormat(
        n_words=1 if state.settings[0].constant_hessian else 2,
        count_bits=state.count_bits[0],
        gradient_scale=np.float32(tree_state.gradient_scale),
        hessian_scale=np.float32(tree_state.hessian_scale),
    )


@hot_helper
def pack_addend(form: CellFormat, derivatives: HostArray, row: int) -> tuple[int, int]:
    """The words that a row adds to a cell. If a cell has one word, the second is not used."""
    gradient = round_to_integer(derivatives[unsigned(2 * row)] * form.gradient_scale)
    if form.n_words == 1:
        return (gradient << form.count_bits) + 1, 0
    hessian = round_to_integer(derivatives[unsigned(2 * row + 1)] * form.hessian_scale)
    return gradient, (hessian << form.count_bits) + 1


@hot_helper
def add_to_cell(form: CellFormat, words: HostArray, cell: int, addend: tuple[int, int]) -> None:
    if form.n_words == 1:
        words[unsigned(cell)] += addend[0]
    else:
        add_two_words(words, 2 * cell, addend[0], addend[1])


@hot_helper
def with_words(form: CellFormat, n_words: int) -> CellFormat:
    """The same format. Given a constant, the compiler makes a loop for that number of words alone."""
    return CellFormat(n_words, form.count_bits, form.gradient_scale, form.hessian_scale)


@hot_helper
def unpack_cell(form: CellFormat, words: HostArray, cell: int) -> Sums:
    count_mask = (1 << form.count_bits) - 1
    if form.n_words == 1:
        packed = words[unsigned(cell)]
        return Sums(packed & count_mask, packed >> form.count_bits, packed & count_mask)
    packed = words[unsigned(2 * cell + 1)]
    return Sums(packed & count_mask, words[unsigned(2 * cell)], packed >> form.count_bits)


@helper
def could_overflow(form: CellFormat, n_rows: int) -> bool:
    return n_rows >= 1 << form.count_bits


@helper
def list_chunk(state: State, thread: int, node: int, place: Place, n_rows: int) -> Place:
    """Copy so many of a node's drawn rows to `chunk_rows`, and return the place after them."""
    order = state.order[state.nodes[log_row(state), node].depth % 2]
    row_block, n_skipped = place
    n_listed = 0
    while n_listed < n_rows:
        ranges = state.node_ranges[row_block, DRAWN]
        n_in_block = widen(ranges[node, STOP]) - widen(ranges[node, START])
        if n_skipped >= n_in_block:
            n_skipped -= n_in_block
            row_block += 1
            continue
        start = widen(ranges[node, START]) + n_skipped
        taken = order[start : start + min(n_in_block - n_skipped, n_rows - n_listed)]
        room = state.chunk_rows[thread, n_listed:]
        for index in range(len(taken)):
            room[index] = taken[index]
        n_listed += len(taken)
        n_skipped += len(taken)
    return Place(row_block, n_skipped)


@helper
def lock_part(state: State, task: int, part: int) -> bool:
    """Wait for a part of a task's histogram, and say whether another flush has written it before."""
    status = atomic_swap(state.part_status[task], part, LOCKED)
    while status == LOCKED:
        yield_processor()
        status = atomic_swap(state.part_status[task], part, LOCKED)
    return status == WRITTEN


@helper
def unlock_part(state: State, task: int, part: int) -> None:
    atomic_swap(state.part_status[task], part, WRITTEN)


@helper
def reset_part_status(state: State) -> None:
    """Prepare for the next wave. Only a later operation can do this, since only then have all threads flushed."""
    for task in range(state.tree_state[0].n_tasks):
        for part in range(state.part_status.shape[1]):
            state.part_status[task, part] = UNWRITTEN


@hot_helper
def is_small(state: State, node: int) -> bool:
    """Whether a node has no dense histogram, since `small_nodes.py` searches it and its sibling from their rows."""
    nodes = state.nodes[log_row(state)]
    return node != ROOT and nodes[nodes[node].parent].count <= state.small_count[0]
