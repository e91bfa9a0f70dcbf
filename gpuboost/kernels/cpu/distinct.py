"""The distinct values of a dense matrix's columns, in one reading of its cells.

The matrix is cut into regions, and a thread searches one with a small hash table for each of its columns.
"""

from typing import NamedTuple

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.kernels.blocks import Matrix, divide_rounding_up, group_columns, span_of, spans
from gpuboost.kernels.cpu.compiler import helper, hot_helper, kernel, unsigned
from gpuboost.kernels.cpu.strided import CHUNK_ROWS, can_flatten, flatten, flush, smallest_magnitude
from gpuboost.kernels.portable import PortableKernels
from gpuboost.kernels.ragged import Ragged, starts_of
from gpuboost.kernels.records import N_BINS

FEWEST_REGION_COLUMNS = 8
MOST_REGION_COLUMNS = 256  # Their tables take a megabyte at most.
REGIONS_PER_THREAD = 2
VIEW_CELLS = 1 << 22  # in a block that is no copy, and so takes no memory

# A column's hash table has eight slots for each value that it may hold, so that few values collide.
SLOT_BITS = 11
N_SLOTS = 1 << SLOT_BITS
HASH_MULTIPLIER = 0x9E3779B97F4A7C15  # 2**64 over the golden ratio


class Region(NamedTuple):
    rows: slice
    columns: HostArray  # rising
    block_cells: int  # It is read so many cells at a time.


def cut_regions(matrix: Matrix, columns: HostArray, kernels: PortableKernels) -> list[Region]:
    """Regions whose blocks are long in the direction in which the cells follow each other."""
    n_rows, n_columns = matrix.shape
    corner_cells = slice(0, min(n_rows, 2)), slice(0, min(n_columns, 2))
    corner = kernels.load(matrix.read(*corner_cells))
    is_view = np.may_share_memory(corner, kernels.load(matrix.read(*corner_cells)))  # Two copies would share none.
    block_cells = VIEW_CELLS if is_view and can_flatten(corner) else kernels.limits.block_cells

    row_stride, column_stride = map(abs, corner.strides)
    width = MOST_REGION_COLUMNS
    if row_stride < column_stride:
        width = min(max(kernels.limits.block_cells // n_rows, FEWEST_REGION_COLUMNS), width)
    groups = group_columns(columns, width)

    n_row_parts = divide_rounding_up(REGIONS_PER_THREAD * kernels.n_threads, len(groups))
    fewest_rows = kernels.limits.block_cells // min(width, n_columns)
    region_rows = max(divide_rounding_up(n_rows, n_row_parts), fewest_rows)
    return [Region(rows, group, block_cells) for group in groups for rows in spans(n_rows, region_rows)]


def search_region(matrix: Matrix, limit: int, kernels: PortableKernels, region: Region) -> tuple[Ragged, HostArray]:
    """Each of its columns' values in any order, and whether it has more than `limit`. Then none is listed."""
    first_column = int(region.columns[0])
    listed = region.columns - first_column
    tables = ValueTables(listed, limit, matrix.dtype)
    start = region.rows.start
    while start < region.rows.stop and (columns := tables.open_columns()) is not None:
        block_rows = max(region.block_cells // (columns.stop - columns.start), 1)
        rows = slice(start, min(start + block_rows, region.rows.stop))
        block = matrix.read(rows, slice(first_column + columns.start, first_column + columns.stop))
        tables.add(kernels.load(block), columns)
        start = rows.stop
    return tables.lists(listed)


class ValueTables:
    """A hash table of distinct values for each of some neighbouring columns."""

    def __init__(self, listed: HostArray, limit: int, dtype: str) -> None:
        """Only the listed columns are searched."""
        n_columns = listed[-1] + 1
        self.limit = limit
        self.counts = np.full(n_columns, limit + 1)  # A column is left alone once this is above the limit.
        self.counts[listed] = 0
        self.values = np.full((n_columns, N_BINS), np.nan, dtype)  # in the order in which they were met, from place 1
        self.slots = np.zeros((n_columns, N_SLOTS), np.uint8)  # places among those values, or 0

    def open_columns(self) -> slice | None:
        """From the first to the last column that is within the limit, if one is."""
        columns = np.flatnonzero(self.counts <= self.limit)
        return span_of(columns) if len(columns) else None

    def add(self, block: HostArray, columns: slice) -> None:
        """Add some rows of these columns."""
        n_rows, n_columns = block.shape
        collect_values(
            *flatten(block),
            n_rows,
            smallest_magnitude(block.dtype),
            self.limit,
            self.counts[columns],
            self.values[columns],
            self.slots[columns],
            np.empty((2, n_columns), block.dtype),
            np.empty(n_columns, np.uint32),
        )

    def lists(self, columns: HostArray) -> tuple[Ragged, HostArray]:
        """Those columns' values, and whether each has too many."""
        counts = self.counts[columns]
        are_too_many = counts > self.limit
        lengths = np.where(are_too_many, 0, counts)
        is_value = np.arange(N_BINS - 1) < lengths[:, None]
        return Ragged(self.values[columns, 1:][is_value], starts_of(lengths)), are_too_many


@hot_helper
def is_other(value: float, first: float, second: float) -> bool:
    is_present = value == value
    return (value != first) & (value != second) & is_present


@helper
def count_others_in_column(column: HostArray, first: float, second: float) -> int:
    """The count is kept to 32 bits, so that a vector holds as many counts as float32 values."""
    n_others = np.uint32(0)
    for row in range(len(column)):
        n_others = np.uint32(n_others + is_other(column[row], first, second))
    return int(n_others)


@helper
def count_others_by_rows(
    cells: HostArray, row_stride: int, n_rows: int, firsts: HostArray, seconds: HostArray, n_others: HostArray
) -> None:
    """As `count_others_in_column` for all columns at once, if each row's cells follow each other."""
    for column in range(len(n_others)):
        n_others[column] = 0
    for row in range(n_rows):
        values = cells[row * row_stride :]
        for column in range(len(n_others)):
            n_others[column] += is_other(values[column], firsts[column], seconds[column])


@hot_helper
def home_slot(value: float) -> int:
    bits = np.float64(value).view(np.uint64)
    folded = bits ^ (bits >> unsigned(32))  # Small whole numbers differ only in their highest bits.
    return unsigned((folded * unsigned(HASH_MULTIPLIER)) >> unsigned(64 - SLOT_BITS))


@helper
def insert_values(
    cells: HostArray,
    row_stride: int,
    n_rows: int,
    smallest: float,
    limit: int,
    count: int,
    values: HostArray,
    slots: HostArray,
) -> int:
    """Put a column's rows into its table, by linear probing. Returns its new count, which is at most `limit` + 1."""
    for row in range(n_rows):
        value = flush(cells[unsigned(row * row_stride)], smallest)
        if value != value:
            continue
        slot = home_slot(value)
        while values[slots[slot]] != value and slots[slot] != 0:
            slot = (slot + unsigned(1)) % unsigned(N_SLOTS)
        if slots[slot] == 0:
            count += 1
            if count > limit:
                break
            values[count] = value
            slots[slot] = count
    return count


@kernel
def collect_values(
    cells: HostArray,
    row_stride: int,
    column_stride: int,
    n_rows: int,
    smallest: float,
    limit: int,
    counts: HostArray,
    values: HostArray,
    slots: HostArray,
    first_two: HostArray,
    n_others: HostArray,
) -> None:
    """Add a block to the arrays of a `ValueTables`. The last two arguments are room to work in.

    Most cells of a flag have one of its first two values. Vector instructions test that for a whole chunk, and only a
    column with other values there goes to its hash table.
    """
    firsts = first_two[0]
    seconds = first_two[1]
    for column in range(len(counts)):
        firsts[column] = values[column, 1]
        seconds[column] = values[column, 2]

    for start in range(0, n_rows, CHUNK_ROWS):
        chunk = cells[start * row_stride :]
        length = min(CHUNK_ROWS, n_rows - start)
        if row_stride != 1:
            count_others_by_rows(chunk, row_stride, length, firsts, seconds, n_others)
        is_any_open = False
        for column in range(len(counts)):
            if counts[column] > limit:
                continue
            is_any_open = True
            own_cells = chunk[column * column_stride :]
            if row_stride == 1:
                n_others[column] = count_others_in_column(own_cells[:length], firsts[column], seconds[column])
            if n_others[column] > 0:
                counts[column] = insert_values(
                    own_cells, row_stride, length, smallest, limit, counts[column], values[column], slots[column]
                )
                firsts[column] = values[column, 1]
                seconds[column] = values[column, 2]
        if not is_any_open:
            return
