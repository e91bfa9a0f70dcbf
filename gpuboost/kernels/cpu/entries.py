"""The sparse features' entries: counting and copying them, and the two indexes that a fit makes of those with cells.

Histograms read a row's cells, and routing reads a cell's rows.

A loop over rows of unequal length loses more time to mispredicted jumps than a few adds take. So where rows are about
equally long, as when one-hot columns exclude each other, the short ones are filled up with spare cells. Those come
after all real ones, and nobody reads their sums. A group of exclusive columns then costs one place and one add a row.
"""

from typing import NamedTuple

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.kernels.cells import NO_CELL, CellLayout
from gpuboost.kernels.cpu.compiler import hot_helper, kernel, unsigned, widen
from gpuboost.kernels.ragged import Ragged, starts_of

FREE_SPARE_ENTRIES = 4  # So many adds for each row cost less than a mispredicted jump.
MOST_SPARE_CELLS = 64


class EntryIndexes(NamedTuple):
    cells_by_row: Ragged  # as uint32, rising within a row
    rows_by_cell: Ragged  # as uint32, rising within a cell


@hot_helper
def count_below(numbers: HostArray, start: int, stop: int, bound: int) -> int:
    """The first place from `start` on whose number is at least `bound`, or `stop`. The numbers there must rise."""
    while start < stop:
        middle = (start + stop) >> 1
        is_below = widen(numbers[unsigned(middle)]) < bound
        start = middle + 1 if is_below else start
        stop = stop if is_below else middle
    return start


@kernel
def count_bins(entries: HostArray, counts: HostArray) -> None:
    for index in range(len(entries)):
        counts[unsigned(entries[index])] += 1


@kernel
def copy_rows(entries: HostArray, starts: HostArray, rows: HostArray, copied: HostArray) -> None:
    n_copied = 0
    for row in rows:
        for entry in range(unsigned(starts[row]), unsigned(starts[row + 1])):
            copied[unsigned(n_copied)] = entries[entry]
            n_copied += 1


def take_entries(entries: Ragged, rows: HostArray) -> Ragged:
    """`Ragged.take`, without its temporaries of several times the entries' size."""
    starts = starts_of(entries.starts[rows + 1] - entries.starts[rows])
    taken = Ragged(np.empty(starts[-1], np.int32), starts)
    copy_rows(entries.values, entries.starts, rows.astype(np.int64), taken.values)
    return taken


@kernel
def count_longest_row(entries: HostArray, entry_starts: HostArray, cell_of_bin: HostArray) -> int:
    """The most entries with cells that a row has."""
    longest = 0
    for row in range(len(entry_starts) - 1):
        length = 0
        for entry in range(unsigned(entry_starts[row]), unsigned(entry_starts[row + 1])):
            length += cell_of_bin[unsigned(entries[entry])] != NO_CELL
        longest = max(longest, length)
    return longest


@kernel
def fill_indexes(
    entries: HostArray,
    entry_starts: HostArray,
    cell_of_bin: HostArray,
    row_cells: HostArray,
    row_starts: HostArray,
    cell_rows: HostArray,
    next_places: HostArray,
    least_length: int,
) -> None:
    """`next_places` says where each cell's next row goes in `cell_rows`. Rows are filled up to `least_length`."""
    first_spare_cell = len(next_places)
    n_kept = 0
    for row in range(len(entry_starts) - 1):
        for entry in range(unsigned(entry_starts[row]), unsigned(entry_starts[row + 1])):
            cell = cell_of_bin[unsigned(entries[entry])]
            if cell != NO_CELL:
                row_cells[unsigned(n_kept)] = cell
                n_kept += 1
                cell_rows[unsigned(next_places[unsigned(cell)])] = row
                next_places[unsigned(cell)] += 1
        for place in range(n_kept - row_starts[row], least_length):
            row_cells[n_kept] = first_spare_cell + place  # With one spare cell, each add would wait for the last.
            n_kept += 1
        row_starts[row + 1] = n_kept


def index_entries(entries: Ragged, cells: CellLayout) -> EntryIndexes:
    # The layout's own counts are those of all workers.
    own_counts = np.zeros(len(cells.cell_of_bin), np.int64)
    count_bins(entries.values, own_counts)
    cell_starts = starts_of(np.append(0, own_counts[cells.cell_of_bin != NO_CELL]))  # TOTAL_CELL has no entries.
    n_entries = int(cell_starts[-1])

    longest = count_longest_row(entries.values, entries.starts, cells.cell_of_bin)
    is_filled_up = longest <= MOST_SPARE_CELLS and (longest - FREE_SPARE_ENTRIES) * len(entries) <= n_entries
    least_length = longest if is_filled_up else 0
    n_places = max(n_entries, least_length * len(entries))
    by_row = Ragged(np.empty(n_places, np.uint32), np.zeros(len(entries.starts), np.int64))
    by_cell = Ragged(np.empty(n_entries, np.uint32), cell_starts)
    next_places = cell_starts[:-1].copy()
    fill_indexes(
        entries.values,
        entries.starts,
        cells.cell_of_bin,
        by_row.values,
        by_row.starts,
        by_cell.values,
        next_places,
        least_length,
    )
    return EntryIndexes(by_row, by_cell)
