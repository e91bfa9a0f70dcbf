"""Histograms. A thread sums a block of rows into its own cells, eight features at a time.

Eight features' cells fit in the first-level cache. The count rides in the low bits of the hessian, or of the
gradient when hessians are constant, so a cell takes one add of 16 or 8 bytes.
"""

import numpy as np

from gpuboost.kernels.cpu.compiler import helper, widen
from gpuboost.kernels.cpu.intrinsics import TILE_BYTES, add_to_cells, atomic_swap, copy_tile, prefetch, yield_processor
from gpuboost.kernels.cpu.state import State
from gpuboost.kernels.cpu.team import SIZE, next_item
from gpuboost.kernels.records import MISSING_BIN, N_BINS
from gpuboost.kernels.tree_builder import current_output, log_row

BLOCK_ROWS = 1023  # the most that the fewest count bits, ten, can count
AHEAD = 24  # rows, for prefetching
FLUSH_ROWS = 600  # a flush takes about as long as this many rows
PIECE_CELLS = 1 << 21  # work worth handing to whichever thread is free

# The state of a task's tile in `flushes`.
UNWRITTEN, LOCKED, WRITTEN = range(3)


@helper
def add_block(state: State, thread: int, tile: int, n_rows: int) -> None:
    rows, tiles, values = state.block_rows[thread], state.block_tiles[thread], state.block_values[thread]
    source, derivatives, width = (state.by_tile[tile], state.derivatives[current_output(state)], state.by_tile.shape[2])
    gradient_scale = np.float32(state.tree_state[0]["gradient_scale"])
    hessian_scale, unit = np.float32(state.tree_state[0]["hessian_scale"]), 1 << state.count_bits[0]
    constant_hessian = state.settings[0].constant_hessian != 0
    for index in range(n_rows):
        row, later = widen(rows[index]), widen(rows[index + AHEAD])
        prefetch(source, later * width)
        prefetch(derivatives, 2 * later)
        copy_tile(tiles, index * TILE_BYTES, source, row * width)
        gradient = widen(np.rint(derivatives[2 * row] * gradient_scale))
        if constant_hessian:
            values[index] = gradient * unit + 1
        else:
            values[2 * index] = gradient
            values[2 * index + 1] = widen(np.rint(derivatives[2 * row + 1] * hessian_scale)) * unit + 1
    first, stop = state.tile_starts[tile], state.tile_starts[tile + 1]
    column = first
    while column < stop:
        offsets = state.tile_offsets[column:]
        cells = state.cells[thread, (column - first) * N_BINS * (1 if constant_hessian else 2) :]
        group = 8 if stop - column >= 8 else 4 if stop - column >= 4 else 1
        if constant_hessian:
            if group == 8:
                add_to_cells(cells, tiles, offsets, values, n_rows, 8, 1)
            elif group == 4:
                add_to_cells(cells, tiles, offsets, values, n_rows, 4, 1)
            else:
                add_to_cells(cells, tiles, offsets, values, n_rows, 1, 1)
        elif group == 8:
            add_to_cells(cells, tiles, offsets, values, n_rows, 8, 2)
        elif group == 4:
            add_to_cells(cells, tiles, offsets, values, n_rows, 4, 2)
        else:
            add_to_cells(cells, tiles, offsets, values, n_rows, 1, 2)
        column += group


@helper
def flush_cells(state: State, thread: int, task: int, tile: int) -> None:
    """Move the thread's cells into the node's histogram. The first to come overwrites it."""
    found = atomic_swap(state.flushes[task], tile, LOCKED)
    while found == LOCKED:
        yield_processor()
        found = atomic_swap(state.flushes[task], tile, LOCKED)
    bits, keep = state.count_bits[0], -widen(found == WRITTEN)
    mask, first = (1 << bits) - 1, state.tile_starts[tile]
    words = 1 if state.settings[0].constant_hessian else 2
    for column in range(first, state.tile_starts[tile + 1]):
        feature = state.columns[column]
        histogram = state.pool[state.tasks[task]["node"] % len(state.pool), feature]
        cells = state.cells[thread, (column - first) * N_BINS * words :]
        for start, stop in ((0, state.bin_counts[feature]), (MISSING_BIN, N_BINS)):
            counts, gradients, hessians = (histogram[0, start:stop], histogram[1, start:stop], histogram[2, start:stop])
            own = cells[start * words : stop * words]
            if words == 1:
                for index in range(len(counts)):
                    counts[index] = (counts[index] & keep) + (own[index] & mask)
                    gradients[index] = (gradients[index] & keep) + (own[index] >> bits)
            else:
                for index in range(len(counts)):
                    counts[index] = (counts[index] & keep) + (own[2 * index + 1] & mask)
                    gradients[index] = (gradients[index] & keep) + own[2 * index]
                    hessians[index] = (hessians[index] & keep) + (own[2 * index + 1] >> bits)
            for index in range(len(own)):
                own[index] = 0
    atomic_swap(state.flushes[task], tile, WRITTEN)


@helper
def sum_rows(state: State, thread: int, task: int, tile: int, skip: int, n_rows: int) -> None:
    """Add `n_rows` of a task's rows, counted through the shards from `skip` on, to its histogram."""
    node, block = state.tasks[task]["node"], state.block_rows[thread]
    order = state.order[state.nodes[log_row(state), node]["depth"] % 2]
    filled = counted = 0
    for row_list in range(0, len(state.bounds), 2):
        start, stop = state.bounds[row_list, node, 0] + skip, widen(state.bounds[row_list, node, 1])
        skip = max(start - stop, 0)
        while start < stop and n_rows:
            rows, room = order[start : start + min(stop - start, n_rows, BLOCK_ROWS - filled)], block[filled:]
            for index in range(len(rows)):
                room[index] = rows[index]
            start, filled, n_rows = start + len(rows), filled + len(rows), n_rows - len(rows)
            if filled == BLOCK_ROWS or n_rows == 0:
                add_block(state, thread, tile, filled)
                filled, counted = 0, counted + filled
                if n_rows == 0 or (counted + BLOCK_ROWS) >> state.count_bits[0]:
                    flush_cells(state, thread, task, tile)
                    counted = 0


def build_histograms(state: State, thread: int) -> None:
    """Lay the tasks' rows end to end, once for each tile, and cut that into pieces of equal work."""
    n_tasks, n_threads = state.tree_state[0]["n_tasks"], state.team[SIZE]
    if n_tasks == 0:
        return
    length = state.tree_state[0]["n_listed"] + n_tasks * FLUSH_ROWS
    work = length * state.settings[0].tree_features
    n_pieces = n_threads * min(1 + work // (n_threads * PIECE_CELLS), 8)
    piece = thread
    while piece < n_pieces:
        for tile in range(len(state.by_tile)):
            first, width = state.tile_starts[tile], state.tile_starts[tile + 1] - state.tile_starts[tile]
            if width == 0:
                continue
            begin = (work * piece // n_pieces - first * length) // width
            end = (work * (piece + 1) // n_pieces - first * length) // width
            if end <= 0 or begin >= length:
                continue
            for task in range(n_tasks):
                offset = state.tasks[task]["start"] + task * FLUSH_ROWS + FLUSH_ROWS // 2
                start, stop = (max(begin - offset, 0), min(end - offset, state.tasks[task]["count"]))
                if start < stop:
                    sum_rows(state, thread, task, tile, start, stop - start)
        piece = next_item(state.team)
