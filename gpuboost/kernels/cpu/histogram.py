"""The tasks' histograms: the counts, gradients and hessians of a node's rows, by feature and bin.

A thread works on one tile of features at a time. It gathers a chunk of the node's rows, and adds them to cells of its
own, eight features at a time, because eight features' cells fit in the first-level cache. At the end it flushes its
cells into the node's histogram in the pool, which other threads may add to as well.

A cell takes a single add, of one or two int64 words, because the count rides in the low `count_bits` bits of a sum:

    constant hessians    [ gradient, count ]
    otherwise            [ gradient ] [ hessian, count ]

Every sum is below 2**53, so the count has at least ten bits. The cells are also flushed before it could overflow.
"""

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.kernels.cpu.compiler import helper, widen
from gpuboost.kernels.cpu.intrinsics import (
    TILE_BYTES,
    add_to_cells,
    atomic_swap,
    copy_tile_row,
    prefetch,
    yield_processor,
)
from gpuboost.kernels.cpu.state import COUNTS, DRAWN, GRADIENTS, HESSIANS, START, STOP, State
from gpuboost.kernels.cpu.team import N_THREADS, next_item
from gpuboost.kernels.records import MISSING_BIN, N_BINS
from gpuboost.kernels.tree_builder import current_output, log_row

CHUNK_ROWS = 1023  # the most that ten bits can count
PREFETCH_ROWS = 24  # how far ahead of its use a row is requested from memory
FLUSH_COST = 600  # A flush takes about as long as adding this many rows.
PIECE_WORK = 1 << 21  # This many rows times features are worth handing to whichever thread is free.
MOST_PIECES_PER_THREAD = 8

# `State.tile_status`: how far the threads have come with one tile of a task's histogram.
UNWRITTEN = 0  # The pool still has an older node's sums there.
LOCKED = 1
WRITTEN = 2


@helper
def words_per_cell(state: State) -> int:
    return 1 if state.settings[0].constant_hessian else 2


@helper
def gather_chunk(state: State, thread: int, tile: int, n_rows: int) -> None:
    """For the rows in `chunk_rows`, copy a tile's codes to `chunk_codes`, and pack the derivatives as cells do."""
    rows = state.chunk_rows[thread]
    codes = state.chunk_codes[thread]
    addends = state.chunk_addends[thread]
    tile_codes = state.by_tile[tile]
    tile_width = state.by_tile.shape[2]
    derivatives = state.derivatives[current_output(state)]
    gradient_scale = np.float32(state.tree_state[0].gradient_scale)
    hessian_scale = np.float32(state.tree_state[0].hessian_scale)
    count_bits = state.count_bits[0]
    constant_hessian = state.settings[0].constant_hessian != 0
    for index in range(n_rows):
        row = widen(rows[index])
        later_row = widen(rows[index + PREFETCH_ROWS])
        prefetch(tile_codes, later_row * tile_width)
        prefetch(derivatives, 2 * later_row)
        copy_tile_row(codes, index * TILE_BYTES, tile_codes, row * tile_width)
        gradient = widen(np.rint(derivatives[2 * row] * gradient_scale))
        if constant_hessian:
            addends[index] = (gradient << count_bits) + 1
        else:
            hessian = widen(np.rint(derivatives[2 * row + 1] * hessian_scale))
            addends[2 * index] = gradient
            addends[2 * index + 1] = (hessian << count_bits) + 1


@helper
def add_chunk(state: State, thread: int, tile: int, n_rows: int) -> None:
    """Add the gathered chunk to the thread's cells, for each of the tile's features that the round has drawn."""
    codes = state.chunk_codes[thread]
    addends = state.chunk_addends[thread]
    n_words = words_per_cell(state)
    first_drawn = state.tile_starts[tile]
    n_features = state.tile_starts[tile + 1] - first_drawn
    n_done = 0
    while n_done < n_features:
        cells = state.cells[thread, n_done * N_BINS * n_words :]
        offsets = state.tile_offsets[first_drawn + n_done :]
        if n_features - n_done >= 8:
            add_to_cells(cells, codes, addends, offsets, n_rows, n_words, 8)
            n_done += 8
        elif n_features - n_done >= 4:
            add_to_cells(cells, codes, addends, offsets, n_rows, n_words, 4)
            n_done += 4
        else:
            add_to_cells(cells, codes, addends, offsets, n_rows, n_words, 1)
            n_done += 1


@helper
def unpack_cells(state: State, cells: HostArray, histogram: HostArray, start: int, stop: int, adds: bool) -> None:
    """Move one feature's cells for a range of codes into its histogram, which is [channel, code], and clear them.

    They are added to what is there if `adds` is set, and else replace it.
    """
    count_bits = state.count_bits[0]
    count_mask = (1 << count_bits) - 1
    kept_bits = -1 if adds else 0  # As a mask, −1 keeps all of an old sum.
    counts = histogram[COUNTS, start:stop]
    gradients = histogram[GRADIENTS, start:stop]
    hessians = histogram[HESSIANS, start:stop]
    n_words = words_per_cell(state)
    words = cells[start * n_words : stop * n_words]
    if n_words == 1:
        for index in range(len(counts)):
            packed = words[index]
            counts[index] = (counts[index] & kept_bits) + (packed & count_mask)
            gradients[index] = (gradients[index] & kept_bits) + (packed >> count_bits)
    else:
        for index in range(len(counts)):
            gradient = words[2 * index]
            packed = words[2 * index + 1]
            counts[index] = (counts[index] & kept_bits) + (packed & count_mask)
            gradients[index] = (gradients[index] & kept_bits) + gradient
            hessians[index] = (hessians[index] & kept_bits) + (packed >> count_bits)
    for index in range(len(words)):
        words[index] = 0


@helper
def flush_cells(state: State, thread: int, task: int, tile: int) -> None:
    """Move the thread's cells into a tile of a task's histogram. The first to come overwrites what was in the pool."""
    status = atomic_swap(state.tile_status[task], tile, LOCKED)
    while status == LOCKED:
        yield_processor()
        status = atomic_swap(state.tile_status[task], tile, LOCKED)
    slot = state.tasks[task].node % len(state.pool)
    first_drawn = state.tile_starts[tile]
    for index in range(state.tile_starts[tile + 1] - first_drawn):
        drawn = first_drawn + index
        feature = state.drawn_features[drawn]
        cells = state.cells[thread, index * N_BINS * words_per_cell(state) :]
        value_codes = (0, state.n_value_bins[feature])
        missing_codes = (MISSING_BIN, N_BINS)
        for start, stop in (value_codes, missing_codes):
            unpack_cells(state, cells, state.pool[slot, drawn], start, stop, status == WRITTEN)
    atomic_swap(state.tile_status[task], tile, WRITTEN)


@helper
def sum_rows(state: State, thread: int, task: int, tile: int, n_skipped: int, n_wanted: int) -> None:
    """Add some of a task's rows to one tile of its histogram: through all row blocks, `n_wanted` after `n_skipped`."""
    node = state.tasks[task].node
    order = state.order[state.nodes[log_row(state), node].depth % 2]
    largest_count = (1 << state.count_bits[0]) - 1
    n_in_chunk = 0
    n_in_cells = 0
    for row_block in range(len(state.node_ranges)):
        start = state.node_ranges[row_block, DRAWN, node, START] + n_skipped
        stop = widen(state.node_ranges[row_block, DRAWN, node, STOP])
        n_skipped = max(start - stop, 0)  # What this block was too short for is skipped in the next ones.
        while start < stop and n_wanted > 0:
            n_taken = min(stop - start, n_wanted, CHUNK_ROWS - n_in_chunk)
            taken = order[start : start + n_taken]
            room = state.chunk_rows[thread, n_in_chunk:]
            for index in range(len(taken)):
                room[index] = taken[index]
            start += n_taken
            n_wanted -= n_taken
            n_in_chunk += n_taken
            if n_in_chunk == CHUNK_ROWS or n_wanted == 0:
                gather_chunk(state, thread, tile, n_in_chunk)
                add_chunk(state, thread, tile, n_in_chunk)
                n_in_cells += n_in_chunk
                n_in_chunk = 0
                next_chunk_could_overflow = n_in_cells + CHUNK_ROWS > largest_count
                if n_wanted == 0 or next_chunk_could_overflow:
                    flush_cells(state, thread, task, tile)
                    n_in_cells = 0


def build_histograms(state: State, thread: int) -> None:
    """Share the tasks among the threads in pieces of equal work, however unequal the nodes are.

    The tasks' rows are laid end to end in a line, where each task is FLUSH_COST rows longer than it really is. The
    whole work is that line once for each tile, times the tile's drawn features. A piece is a stretch of the whole work.
    """
    n_tasks = state.tree_state[0].n_tasks
    if n_tasks == 0:
        return
    n_threads = state.team[N_THREADS]
    line_length = state.tree_state[0].n_listed + n_tasks * FLUSH_COST
    work = line_length * state.settings[0].tree_features
    n_pieces = n_threads * min(1 + work // (n_threads * PIECE_WORK), MOST_PIECES_PER_THREAD)
    piece = thread
    while piece < n_pieces:
        piece_start = work * piece // n_pieces
        piece_stop = work * (piece + 1) // n_pieces
        for tile in range(len(state.by_tile)):
            n_features = state.tile_starts[tile + 1] - state.tile_starts[tile]
            if n_features == 0:
                continue
            work_before_tile = state.tile_starts[tile] * line_length
            line_start = (piece_start - work_before_tile) // n_features
            line_stop = (piece_stop - work_before_tile) // n_features
            piece_misses_tile = line_stop <= 0 or line_start >= line_length
            if piece_misses_tile:
                continue
            for task in range(n_tasks):
                # Half of a task's extra length comes before its rows, and half after.
                task_start = state.tasks[task].start + task * FLUSH_COST + FLUSH_COST // 2
                start = max(line_start - task_start, 0)
                stop = min(line_stop - task_start, state.tasks[task].count)
                if start < stop:
                    sum_rows(state, thread, task, tile, start, stop - start)
        piece = next_item(state.team)


@helper
def reset_tile_status(state: State) -> None:
    """Prepare for the next wave. Only a later operation can do this, since only then have all threads flushed."""
    for task in range(state.tree_state[0].n_tasks):
        for tile in range(len(state.by_tile)):
            state.tile_status[task, tile] = UNWRITTEN
