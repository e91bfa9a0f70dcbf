"""The tasks' histograms of the sparse features, which cost what a node's entries do, however many cells there are.

Such a histogram has a list of `CellSums` for each band, in rising order of their cells. A list begins at the place of
its band's first cell. `cell_index.py` describes bands and stripes, and a thread sums one stripe at a time.

A large node's rows are shared among the threads, and its lists have every cell, so that each thread can add to them in
place. A small node's stripe is summed by one thread, which notes the cells that it touches and lists only those.
"""

from typing import NamedTuple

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
from gpuboost.kernels.cpu.compiler import helper, hot_helper, macro, unsigned, widen
from gpuboost.kernels.cpu.intrinsics import lowest_bit, prefetch
from gpuboost.kernels.cpu.state import CellSums, State
from gpuboost.kernels.cpu.team import N_THREADS, next_item
from gpuboost.kernels.records import RecordArray
from gpuboost.kernels.split_rules import Sums
from gpuboost.kernels.tree_builder import current_output, sibling

ROW_WORK = 3  # Finding a row's entries takes about as long as adding so many.
LEAST_PIECE_WORK = 1 << 13  # in entries, beyond a flush of all cells
MOST_RIDING_CELLS = 1 << 12
CELLS_PER_CACHE_LINE = 16
WORD_BITS = 64


class Stripe(NamedTuple):
    """A thread's own cells are counted from `first_cell`."""

    number: int
    first_band: int
    stop_band: int
    first_cell: int
    stop_cell: int


@helper
def read_stripe(state: State, number: int) -> Stripe:
    first_band = state.stripe_bands[number]
    stop_band = state.stripe_bands[number + 1]
    return Stripe(number, first_band, stop_band, state.band_starts[first_band], state.band_starts[stop_band])


@hot_helper
def entries_of_row(state: State, stripe: int, row: int) -> tuple[int, int]:
    """Where a row's entries of a stripe begin and end in `row_cells`."""
    length = state.row_length[0]
    if length:
        return row * length, (row + 1) * length
    starts = state.row_starts[stripe]
    return starts[unsigned(row)], starts[unsigned(row + 1)]


@helper
def has_sparse_sums(state: State) -> bool:
    """Whether this round's histograms have a sparse part. Without a dense feature, that alone can give the totals."""
    return len(state.cell_codes) > TOTAL_CELL + 1 or state.n_drawn_dense[0] == 0


@helper
def rides_with_first_tile(state: State) -> bool:
    """Whether the entries are added along with the first tile's packs, which saves a second visit to each row.

    That needs rows of one length, and cells so few that flushing all of them costs about what the tile's flush does.
    """
    has_first_tile = len(state.by_tile) > 0 and state.tile_starts[1] > 0
    return has_first_tile and state.row_length[0] > 0 and len(state.cell_codes) <= MOST_RIDING_CELLS


@hot_helper
def sums_of(item: CellSums) -> Sums:
    return Sums(widen(item.count), item.gradient, item.hessian)


@hot_helper
def write_item(item: CellSums, cell: int, sums: Sums) -> None:
    item.cell = cell
    item.count = sums.n_rows
    item.gradient = sums.gradient
    item.hessian = sums.hessian


@hot_helper
def take_cell(form: CellFormat, words: HostArray, cell: int) -> Sums:
    """Read one of a thread's cells, and clear it."""
    sums = unpack_cell(form, words, cell)
    words[unsigned(cell * form.n_words)] = 0
    words[unsigned((cell + 1) * form.n_words - 1)] = 0
    return sums


@hot_helper
def add_entries(state: State, thread: int, form: CellFormat, stripe: Stripe, n_rows: int) -> None:
    """Add the rows in `chunk_rows` to the thread's cells."""
    rows = state.chunk_rows[thread]
    words = state.sparse_cells[thread]
    derivatives = state.derivatives[current_output(state)]
    total = (0, 0)
    for index in range(n_rows):
        # A row's start is fetched first, and its entries when that has arrived.
        later_row = widen(rows[index + PREFETCH_ROWS])
        prefetch(derivatives, 2 * later_row)
        if not state.row_length[0]:
            prefetch(state.row_starts[stripe.number], later_row)
        later_entry, _ = entries_of_row(state, stripe.number, widen(rows[index + PREFETCH_ROWS // 2]))
        prefetch(state.row_cells, later_entry)
        prefetch(state.row_cells, later_entry + CELLS_PER_CACHE_LINE)

        row = widen(rows[index])
        addend = pack_addend(form, derivatives, row)
        total = (total[0] + addend[0], total[1] + addend[1])
        start, stop = entries_of_row(state, stripe.number, row)
        for entry in range(unsigned(start), unsigned(stop)):
            add_to_cell(form, words, state.row_cells[entry] - stripe.first_cell, addend)
    if stripe.first_cell == TOTAL_CELL:
        add_to_cell(form, words, TOTAL_CELL, total)


@helper
def note_touched_cells(state: State, thread: int, stripe: Stripe, n_rows: int) -> None:
    touched = state.touched_cells[thread]
    if stripe.first_cell == TOTAL_CELL:
        touched[0] |= unsigned(1 << TOTAL_CELL)
    for row in state.chunk_rows[thread, :n_rows]:
        start, stop = entries_of_row(state, stripe.number, widen(row))
        for entry in range(unsigned(start), unsigned(stop)):
            cell = unsigned(state.row_cells[entry] - stripe.first_cell)
            touched[cell // unsigned(WORD_BITS)] |= unsigned(1) << (cell % unsigned(WORD_BITS))


@macro
def list_of(state: State, slot: int, band: int) -> RecordArray[CellSums]:
    start = state.band_starts[band]
    return state.sparse_pool[slot][start : start + state.list_lengths[slot, band]]


@helper
def list_touched_cells(state: State, thread: int, stripe: Stripe, slot: int) -> None:
    """Give a histogram's lists an item for each cell that the thread has noted, and clear the notes."""
    touched = state.touched_cells[thread]
    items = state.sparse_pool[slot]
    lengths = state.list_lengths[slot]
    for band in range(stripe.first_band, stripe.stop_band):
        lengths[band] = 0
    band = stripe.first_band
    place = stripe.first_cell
    for word in range(len(touched)):
        bits = touched[word]
        touched[word] = 0
        while bits:
            cell = stripe.first_cell + word * WORD_BITS + lowest_bit(bits)
            bits &= bits - unsigned(1)
            is_spare = cell >= stripe.stop_cell
            if is_spare:
                break
            while cell >= state.band_starts[band + 1]:
                lengths[band] = place - state.band_starts[band]
                band += 1
                place = state.band_starts[band]
            items[unsigned(place)].cell = cell
            place += 1
    lengths[band] = place - state.band_starts[band]


@helper
def flush_touched_cells(state: State, thread: int, form: CellFormat, stripe: Stripe, slot: int) -> None:
    """The cells are listed first, because their loads overlap only in a loop without mispredicted jumps."""
    list_touched_cells(state, thread, stripe, slot)
    words = state.sparse_cells[thread]
    for band in range(stripe.first_band, stripe.stop_band):
        for item in list_of(state, slot, band):
            write_item(item, item.cell, take_cell(form, words, item.cell - stripe.first_cell))


@helper
def flush_all_cells(state: State, thread: int, form: CellFormat, stripe: Stripe, task: int, slot: int) -> None:
    """Move the thread's cells into lists that have every cell. The first to come overwrites what was in the pool."""
    words = state.sparse_cells[thread]
    items = state.sparse_pool[slot]
    n_bands = stripe.stop_band - stripe.first_band
    first_turn = thread * n_bands // state.team[N_THREADS]  # Threads that flush at once should not queue.
    for turn in range(first_turn, first_turn + n_bands):
        band = stripe.first_band + turn % n_bands
        part = len(state.by_tile) + band
        start = state.band_starts[band]
        stop = state.band_starts[band + 1]
        if lock_part(state, task, part):
            for cell in range(start, stop):
                sums = take_cell(form, words, cell - stripe.first_cell)
                item = items[unsigned(cell)]
                item.count += sums.n_rows
                item.gradient += sums.gradient
                item.hessian += sums.hessian
        else:
            for cell in range(start, stop):
                write_item(items[unsigned(cell)], cell, take_cell(form, words, cell - stripe.first_cell))
            state.list_lengths[slot, band] = stop - start
        unlock_part(state, task, part)


@helper
def estimate_work(state: State, stripe: Stripe, n_rows: int) -> int:
    """For so many rows, in entries."""
    n_entries = state.cell_starts[stripe.stop_cell] - state.cell_starts[stripe.first_cell]
    return int(n_rows * (n_entries / state.settings[0].n_rows + ROW_WORK))


@helper
def sum_entries(state: State, thread: int, task: int, stripe: Stripe, start: int, stop: int) -> None:
    """Add a task's rows from `start` up to `stop` to one stripe of its histogram."""
    form = read_cell_format(state)
    node = widen(state.tasks[task].node)
    count = widen(state.tasks[task].count)
    slot = node % len(state.pool)
    has_little_work = estimate_work(state, stripe, count) < stripe.stop_cell - stripe.first_cell
    lists_touched = has_little_work and not could_overflow(form, count)
    place = Place(0, start)
    n_in_cells = 0
    for first in range(start, stop, CHUNK_ROWS):
        n_rows = min(stop - first, CHUNK_ROWS)
        place = list_chunk(state, thread, node, place, n_rows)
        if form.n_words == 1:
            add_entries(state, thread, with_words(form, 1), stripe, n_rows)
        else:
            add_entries(state, thread, with_words(form, 2), stripe, n_rows)
        n_in_cells += n_rows
        if lists_touched:
            note_touched_cells(state, thread, stripe, n_rows)
        elif first + n_rows == stop or could_overflow(form, n_in_cells + CHUNK_ROWS):
            flush_all_cells(state, thread, form, stripe, task, slot)
            n_in_cells = 0
    if lists_touched:
        flush_touched_cells(state, thread, form, stripe, slot)


def build_sparse_histograms(state: State, thread: int) -> None:
    """Share pieces of the tasks' rows among the threads, stripe by stripe.

    A piece of a large node ends with a flush of all its stripe's cells, so it should have more entries than those.
    """
    if not has_sparse_sums(state):
        return
    is_riding = rides_with_first_tile(state)
    first_item = 0
    item = thread
    for number in range(len(state.stripe_bands) - 1):
        stripe = read_stripe(state, number)
        least_work = stripe.stop_cell - stripe.first_cell + LEAST_PIECE_WORK
        for task in range(state.tree_state[0].n_tasks):
            if is_riding and not is_small(state, state.tasks[task].node):
                continue
            count = widen(state.tasks[task].count)
            n_pieces = min(max(estimate_work(state, stripe, count) // least_work, 1), state.team[N_THREADS], count)
            while item < first_item + n_pieces:
                piece = item - first_item
                sum_entries(state, thread, task, stripe, count * piece // n_pieces, count * (piece + 1) // n_pieces)
                item = next_item(state.team)
            first_item += n_pieces


@helper
def subtract_lists(state: State, thread: int, node: int, parent: int, band: int) -> None:
    """Write a band of a node's histogram as its parent's less its sibling's, without the cells that become empty."""
    n_slots = len(state.pool)
    first_cell = state.band_starts[band]
    # The sibling's sums wait here by cell. The parent has each of those that are not zero, and so clears them all.
    by_cell = state.band_sums[thread]
    for item in list_of(state, sibling(node) % n_slots, band):
        by_cell[unsigned(item.cell - first_cell)] = item

    own_items = state.sparse_pool[node % n_slots][first_cell:]
    n_kept = 0
    for item in list_of(state, parent % n_slots, band):
        other = by_cell[unsigned(item.cell - first_cell)]
        sums = Sums(widen(item.count - other.count), item.gradient - other.gradient, item.hessian - other.hessian)
        write_item(other, 0, Sums(0, 0, 0))
        write_item(own_items[unsigned(n_kept)], item.cell, sums)
        n_kept += sums.n_rows > 0
    state.list_lengths[node % n_slots, band] = n_kept
