"""The two indexes that a fit makes of its entries: histograms read a row's cells, and routing reads a cell's rows.

The cells are cut into bands of whole features, which threads search on their own. Some neighbouring bands make a
stripe, which is to sparse features what a tile is to dense ones. Its entries are stored together and summed on their
own, so that the cells which they are added to stay in the cache.

A loop over rows of unequal length loses more time to mispredicted jumps than a few adds take. So where there is one
stripe and rows are about equally long, as when one-hot columns exclude each other, the short ones are filled up with
spare cells. Those come after all real ones, and nobody reads their sums. A group of exclusive columns then costs one
place and one add a row.
"""

from typing import NamedTuple

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.kernels.blocks import divide_rounding_up
from gpuboost.kernels.cells import NO_CELL, CellLayout
from gpuboost.kernels.cpu.compiler import kernel, unsigned
from gpuboost.kernels.cpu.entries import count_bins
from gpuboost.kernels.ragged import Ragged, starts_of

FEWEST_BAND_CELLS = 1024
MOST_BANDS = 256  # Each gives a node a candidate, which one thread then goes through.
STRIPE_CELLS = 1 << 15  # So many fit in the second-level cache.
FEWEST_ENTRIES_IN_STRIPE = 6  # for each row, on average. Each stripe costs a visit to the row.
FREE_SPARE_ENTRIES = 4  # So many adds for each row cost less than a mispredicted jump.
MOST_SPARE_CELLS = 64


class CellIndex(NamedTuple):
    """`State` describes these."""

    row_cells: HostArray
    row_starts: HostArray
    row_length: HostArray
    cell_rows: HostArray
    cell_starts: HostArray
    stripe_bands: HostArray


def cut_bands(cells: CellLayout) -> HostArray:
    """The first cell of each band, and then the number of cells. Without sparse features there is no band."""
    if not cells.bins.is_sparse.any():
        return np.zeros(1, np.int64)
    band_cells = max(cells.n_sparse_cells // MOST_BANDS, FEWEST_BAND_CELLS)
    first_features = np.searchsorted(cells.sparse_starts, np.arange(band_cells, cells.n_sparse_cells, band_cells))
    return np.unique([0, *cells.sparse_starts[first_features], cells.n_sparse_cells])


def cut_stripes(band_starts: HostArray, entries_per_row: int) -> HostArray:
    """The first band of each stripe, and then the number of bands."""
    n_bands = len(band_starts) - 1
    n_wanted = divide_rounding_up(band_starts[-1], STRIPE_CELLS)
    n_stripes = max(min(n_wanted, entries_per_row // FEWEST_ENTRIES_IN_STRIPE), 1)
    return np.unique(np.arange(n_stripes + 1) * n_bands // n_stripes)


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


def choose_row_length(entries: Ragged, cells: CellLayout, n_entries: int) -> int:
    """The length that all rows of a single stripe are filled up to, or 0 if that would not pay."""
    longest = count_longest_row(entries.values, entries.starts, cells.cell_of_bin)
    is_cheap = (longest - FREE_SPARE_ENTRIES) * len(entries) <= n_entries
    return longest if is_cheap and longest <= MOST_SPARE_CELLS else 0


@kernel
def fill_index(
    entries: HostArray,
    entry_starts: HostArray,
    cell_of_bin: HostArray,
    stripe_stops: HostArray,
    index: CellIndex,
    next_of_stripe: HostArray,
    next_of_cell: HostArray,
) -> None:
    """The last two say where the next entry of each stripe goes in `row_cells`, and of each cell in `cell_rows`."""
    row_length = index.row_length[0]
    first_spare_cell = len(next_of_cell)
    for row in range(len(entry_starts) - 1):
        stripe = 0
        for entry in range(unsigned(entry_starts[row]), unsigned(entry_starts[row + 1])):
            cell = cell_of_bin[unsigned(entries[entry])]
            if cell == NO_CELL:
                continue
            while cell >= stripe_stops[stripe]:
                stripe += 1
            index.row_cells[next_of_stripe[stripe]] = cell
            next_of_stripe[stripe] += 1
            index.cell_rows[unsigned(next_of_cell[unsigned(cell)])] = row
            next_of_cell[unsigned(cell)] += 1

        if row_length:
            # Each place has a spare cell of its own. With one for all, each add would wait for the one before.
            for place in range(next_of_stripe[0] - row * row_length, row_length):
                index.row_cells[row * row_length + place] = first_spare_cell + place
            next_of_stripe[0] = (row + 1) * row_length
        else:
            for stripe in range(len(next_of_stripe)):
                index.row_starts[stripe, row + 1] = next_of_stripe[stripe]


def index_entries(entries: Ragged, cells: CellLayout, band_starts: HostArray) -> CellIndex:
    own_counts = np.zeros(len(cells.cell_of_bin), np.int64)  # The layout's counts are those of all workers.
    count_bins(entries.values, own_counts)
    cell_starts = starts_of(np.append(0, own_counts[cells.cell_of_bin != NO_CELL]))  # TOTAL_CELL has no entries.
    n_entries = int(cell_starts[-1])
    n_rows = len(entries)

    stripe_bands = cut_stripes(band_starts, n_entries // max(n_rows, 1))
    stripe_starts = band_starts[stripe_bands]
    n_stripes = len(stripe_bands) - 1
    row_length = 0 if n_stripes > 1 else choose_row_length(entries, cells, n_entries)
    first_of_stripe = cell_starts[stripe_starts[:-1]]
    row_starts = np.empty((n_stripes, 1 if row_length else n_rows + 1), np.int64)
    row_starts[:, 0] = first_of_stripe
    index = CellIndex(
        row_cells=np.empty(max(n_entries, row_length * n_rows), np.uint32),
        row_starts=row_starts,
        row_length=np.array([row_length], np.int64),
        cell_rows=np.empty(n_entries, np.uint32),
        cell_starts=cell_starts,
        stripe_bands=stripe_bands,
    )
    first_of_cell = cell_starts[:-1].copy()
    fill_index(
        entries.values, entries.starts, cells.cell_of_bin, stripe_starts[1:], index, first_of_stripe, first_of_cell
    )
    return index
