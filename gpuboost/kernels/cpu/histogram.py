"""The tasks' histograms of the dense features: the counts, gradients and hessians of a node's rows, by bin.

A thread works on one tile of packs at a time, and adds each row to one of its own cells for each pack. `chunks.py`
describes the cells. A flush turns each pack's cells into the bins of its features.
"""

from gpuboost.array_types import HostArray
from gpuboost.kernels.cells import TOTAL_CELL
from gpuboost.kernels.cpu.chunks import (
    CHUNK_ROWS,
    PREFETCH_ROWS,
    CellFormat,
    Place,
    add_to_cell,
    could_overflow,
    is_small,
    list_chunk,
    lock_part,
    pack_addend,
    read_cell_format,
    unlock_part,
    unpack_cell,
    with_words,
)
from gpuboost.kernels.cpu.compiler import helper, hot_helper, unsigned, widen
from gpuboost.kernels.cpu.intrinsics import prefetch
from gpuboost.kernels.cpu.sparse_histogram import flush_all_cells, read_stripe, rides_with_first_tile
from gpuboost.kernels.cpu.state import COUNTS, GRADIENTS, HESSIANS, NOT_DRAWN, State
from gpuboost.kernels.cpu.team import N_THREADS, next_item
from gpuboost.kernels.records import N_BINS
from gpuboost.kernels.tree_builder import current_output

# The room for one pack's cells. Were it a power of two, the packs' low cells would compete for a few cache lines.
PACK_CELLS = N_BINS + 12
FEW_PACKS = 12
FLUSH_COST = 600  # A flush takes about as long as adding this many rows.
PIECE_WORK = 1 << 21  # This many rows times packs are worth handing to whichever thread is free.
MOST_PIECES_PER_THREAD = 8


@helper
def carries_entries(state: State, tile: int) -> bool:
    return tile == 0 and rides_with_first_tile(state)


@hot_helper
def add_to_packs(
    form: CellFormat,
    words: HostArray,
    row_bytes: HostArray,
    offsets: HostArray,
    skips_packs: bool,
    addend: tuple[int, int],
    first: int,
    n_packs: int,
) -> None:
    """Add a row to so many of the drawn packs. A constant number lets the compiler unroll the loop."""
    for index in range(n_packs):
        drawn = first + index
        byte = row_bytes[unsigned(offsets[unsigned(drawn)] if skips_packs else drawn)]
        add_to_cell(form, words, drawn * PACK_CELLS + byte, addend)


@hot_helper
def add_rows(
    state: State, thread: int, form: CellFormat, tile: int, n_rows: int, skips_packs: bool, n_entries: int
) -> None:
    """The innermost loop of a fit: add the rows in `chunk_rows` to the cells of the tile's drawn packs.

    Later rows are fetched from memory meanwhile, which is why a row's packs are all taken in one go. Each row
    has `n_entries` entries that ride with the tile.
    """
    rows = state.chunk_rows[thread]
    words = state.cells[thread]
    tile_bytes = state.by_tile[tile]
    tile_width = state.by_tile.shape[2]
    offsets = state.tile_offsets[state.tile_starts[tile] : state.tile_starts[tile + 1]]
    derivatives = state.derivatives[current_output(state)]
    sparse_words = state.sparse_cells[thread]
    # A wide row takes longer, so fewer of them cover the wait for memory.
    n_ahead = PREFETCH_ROWS if len(offsets) <= FEW_PACKS else PREFETCH_ROWS // 2
    for index in range(n_rows):
        later_row = widen(rows[unsigned(index + n_ahead)])
        prefetch(tile_bytes, later_row * tile_width)
        prefetch(tile_bytes, (later_row + 1) * tile_width - 1)
        prefetch(derivatives, 2 * later_row)
        row = rows[index]
        addend = pack_addend(form, derivatives, widen(row))
        row_bytes = tile_bytes[row]
        n_done = 0
        while n_done + 8 <= len(offsets):
            add_to_packs(form, words, row_bytes, offsets, skips_packs, addend, n_done, 8)
            n_done += 8
        if n_done + 4 <= len(offsets):
            add_to_packs(form, words, row_bytes, offsets, skips_packs, addend, n_done, 4)
            n_done += 4
        add_to_packs(form, words, row_bytes, offsets, skips_packs, addend, n_done, len(offsets) & 3)
        if n_entries:
            prefetch(state.row_cells, later_row * n_entries)
            for entry in range(n_entries):
                add_to_cell(form, sparse_words, widen(state.row_cells[unsigned(row * n_entries + entry)]), addend)


@hot_helper
def add_rows_by_case(state: State, thread: int, form: CellFormat, tile: int, n_rows: int) -> None:
    skips_packs = state.tile_starts[len(state.by_tile)] < len(state.pack_sizes)
    n_entries = state.row_length[0] if carries_entries(state, tile) else 0
    if skips_packs:
        add_rows(state, thread, form, tile, n_rows, True, n_entries)
    elif n_entries:
        add_rows(state, thread, form, tile, n_rows, False, n_entries)
    else:
        add_rows(state, thread, form, tile, n_rows, False, 0)


@helper
def add_chunk(state: State, thread: int, form: CellFormat, tile: int, n_rows: int) -> None:
    """Each case, here and in `add_rows_by_case`, passes constants, and so gets a loop without the others' tests."""
    if form.n_words == 1:
        add_rows_by_case(state, thread, with_words(form, 1), tile, n_rows)
    else:
        add_rows_by_case(state, thread, with_words(form, 2), tile, n_rows)


@helper
def flush_lone_feature(form: CellFormat, words: HostArray, histogram: HostArray, start: int, adds: bool) -> None:
    """Move a pack's cells to the bins of its only feature. They replace what is there, unless `adds` is set."""
    n_bins = len(words) // form.n_words
    kept_bits = -1 if adds else 0  # As a mask, −1 keeps all of an old sum.
    counts = histogram[COUNTS, start:]
    gradients = histogram[GRADIENTS, start:]
    if form.n_words == 1:
        for cell in range(n_bins):
            sums = unpack_cell(form, words, cell)
            counts[cell] = (counts[cell] & kept_bits) + sums.n_rows
            gradients[cell] = (gradients[cell] & kept_bits) + sums.gradient
    else:
        hessians = histogram[HESSIANS, start:]
        for cell in range(n_bins):
            sums = unpack_cell(form, words, cell)
            counts[cell] = (counts[cell] & kept_bits) + sums.n_rows
            gradients[cell] = (gradients[cell] & kept_bits) + sums.gradient
            hessians[cell] = (hessians[cell] & kept_bits) + sums.hessian


@helper
def flush_shared_pack(
    state: State, form: CellFormat, words: HostArray, histogram: HostArray, members: HostArray, adds: bool
) -> None:
    """The same for a pack with several features. Each cell counts toward one bin of each."""
    for member in members:
        start = state.first_cells[member]
        if start != NOT_DRAWN and not adds:
            for channel in range(len(histogram)):
                for cell in range(start, start + state.radixes[member]):
                    histogram[channel, cell] = 0

    for byte in range(len(words) // form.n_words):
        sums = unpack_cell(form, words, byte)
        if sums.n_rows == 0:  # Most combinations with a missing value never occur.
            continue
        for member in members:
            start = state.first_cells[member]
            if start != NOT_DRAWN:
                cell = start + min(widen(state.byte_codes[member, byte]), state.radixes[member] - 1)
                histogram[COUNTS, cell] += sums.n_rows
                histogram[GRADIENTS, cell] += sums.gradient
                if form.n_words == 2:
                    histogram[HESSIANS, cell] += sums.hessian


@helper
def flush_riding_cells(state: State, thread: int, form: CellFormat, task: int) -> None:
    """Flush the sparse features' cells that were summed with the first tile. Any pack's cells give their totals."""
    words = state.cells[thread]
    for word in range(form.n_words):
        total = 0
        for cell in range(N_BINS):
            total += words[cell * form.n_words + word]
        state.sparse_cells[thread, TOTAL_CELL * form.n_words + word] = total
    flush_all_cells(state, thread, form, read_stripe(state, 0), task, state.tasks[task].node % len(state.pool))


@helper
def flush_cells(state: State, thread: int, form: CellFormat, task: int, tile: int) -> None:
    """Move the thread's cells into a tile of a task's histogram. The first to come overwrites what was in the pool."""
    if carries_entries(state, tile):
        flush_riding_cells(state, thread, form, task)
    adds = lock_part(state, task, tile)
    histogram = state.pool[state.tasks[task].node % len(state.pool)]
    first_drawn = state.tile_starts[tile]
    for index in range(state.tile_starts[tile + 1] - first_drawn):
        pack = tile * state.by_tile.shape[2] + state.tile_offsets[first_drawn + index]
        first_word = index * PACK_CELLS * form.n_words
        words = state.cells[thread, first_word : first_word + state.pack_sizes[pack] * form.n_words]
        members = state.pack_members[state.pack_starts[pack] : state.pack_starts[pack + 1]]
        if len(members) == 1:
            flush_lone_feature(form, words, histogram, state.first_cells[members[0]], adds)
        else:
            flush_shared_pack(state, form, words, histogram, members, adds)
        for word in range(len(words)):
            words[word] = 0
    unlock_part(state, task, tile)


@helper
def sum_rows(state: State, thread: int, task: int, tile: int, start: int, stop: int) -> None:
    """Add a task's rows from `start` up to `stop` to one tile of its histogram."""
    form = read_cell_format(state)
    place = Place(0, start)
    n_in_cells = 0
    for first in range(start, stop, CHUNK_ROWS):
        n_rows = min(stop - first, CHUNK_ROWS)
        place = list_chunk(state, thread, widen(state.tasks[task].node), place, n_rows)
        add_chunk(state, thread, form, tile, n_rows)
        n_in_cells += n_rows
        if first + n_rows == stop or could_overflow(form, n_in_cells + CHUNK_ROWS):
            flush_cells(state, thread, form, task, tile)
            n_in_cells = 0


@helper
def sum_stretch(state: State, thread: int, line_length: int, work_start: int, work_stop: int) -> None:
    """Do one stretch of the whole work, as `build_histograms` lays that out."""
    for tile in range(len(state.by_tile)):
        n_packs = state.tile_starts[tile + 1] - state.tile_starts[tile]
        if n_packs == 0:
            continue
        work_before_tile = state.tile_starts[tile] * line_length
        line_start = (work_start - work_before_tile) // n_packs
        line_stop = (work_stop - work_before_tile) // n_packs
        piece_misses_tile = line_stop <= 0 or line_start >= line_length
        if piece_misses_tile:
            continue
        for task in range(state.tree_state[0].n_tasks):
            # Half of a task's extra length comes before its rows, and half after.
            task_start = state.tasks[task].start + task * FLUSH_COST + FLUSH_COST // 2
            start = max(line_start - task_start, 0)
            stop = min(line_stop - task_start, state.tasks[task].count)
            if start < stop and not is_small(state, state.tasks[task].node):
                sum_rows(state, thread, task, tile, start, stop)


def build_histograms(state: State, thread: int) -> None:
    """Share the tasks among the threads in pieces of equal work, however unequal the nodes are.

    The tasks' rows are laid end to end in a line, where each task is FLUSH_COST rows longer than it really is. The
    whole work is that line once for each tile, times the tile's drawn packs. A piece is a stretch of the whole work.
    """
    n_tasks = state.tree_state[0].n_tasks
    if n_tasks == 0:
        return
    n_threads = state.team[N_THREADS]
    line_length = state.tree_state[0].n_listed + n_tasks * FLUSH_COST
    work = line_length * state.tile_starts[len(state.by_tile)]
    n_pieces = n_threads * min(1 + work // (n_threads * PIECE_WORK), MOST_PIECES_PER_THREAD)
    piece = thread
    while piece < n_pieces:
        sum_stretch(state, thread, line_length, work * piece // n_pieces, work * (piece + 1) // n_pieces)
        piece = next_item(state.team)
