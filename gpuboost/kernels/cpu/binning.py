"""Features to the codes of their bins: packs for the dense features, and entries for the sparse ones.

A histogram needs many packs of scattered rows, so the packs are cut into tiles, and a row's bytes within a tile stand
together. Routing needs one pack of many rows, so a second copy is stored by pack.
"""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from gpuboost.array_types import HostArray
from gpuboost.kernels.arrays import aligned_zeros, narrow_thresholds
from gpuboost.kernels.binned import NO_ENTRIES, NOT_DENSE, BinLayout
from gpuboost.kernels.blocks import divide_rounding_up
from gpuboost.kernels.cpu.compiler import helper, hot_helper, kernel, macro, unsigned, widen
from gpuboost.kernels.cpu.intrinsics import lowest_bit
from gpuboost.kernels.cpu.strided import CHUNK_ROWS, flatten
from gpuboost.kernels.packing import Packing
from gpuboost.kernels.ragged import Ragged

MOST_TILE_PACKS = 32  # Their cells fit in the second-level cache.
NARROW_TILE_PACKS = 8  # A copy by pack would not speed up routing if the tile is as narrow as this,
CACHED_BYTES = 1 << 22  # and as small.
TILE_WIDTH_STEP = 4  # A tile's width is a multiple of this, so that few rows straddle two cache lines.


class Bins(NamedTuple):
    packing: Packing
    by_tile: HostArray  # [tile, row, pack of the tile]
    by_pack: HostArray  # [pack, row]. If it is empty, routing reads the tiles, which is slower.
    entries: Ragged  # [row]. It has no lists at all if no feature is sparse.


class Coding(NamedTuple):
    """What the kernels need to know of the features, each as [feature]. A digit is as in `kernels/packing.py`."""

    edges: HostArray  # those of all features, in the precision of the values
    edge_starts: HostArray
    first_bins: HostArray  # the number of its first bin among those of all features
    packs: HostArray  # or NOT_DENSE
    strides: HostArray
    base_digits: HostArray  # of a sparse feature's common bin, and of a dense feature's zero


def allocate_bins(n_rows: int, packing: Packing, compact: bool) -> Bins:
    """Zeros for the packs, in as few and as narrow tiles as possible. With `compact` there is no copy by pack."""
    fewest_tiles = max(divide_rounding_up(packing.n_packs, MOST_TILE_PACKS), 1)
    tile_width = max(divide_rounding_up(packing.n_packs, fewest_tiles * TILE_WIDTH_STEP), 1) * TILE_WIDTH_STEP
    n_tiles = divide_rounding_up(packing.n_packs, tile_width)
    by_tile = aligned_zeros((n_tiles, n_rows, tile_width), np.uint8)
    is_cheap_to_route = n_tiles == 1 and tile_width <= NARROW_TILE_PACKS and by_tile.nbytes <= CACHED_BYTES
    n_copied_packs = 0 if compact or is_cheap_to_route else packing.n_packs
    return Bins(packing, by_tile, np.zeros((n_copied_packs, n_rows), np.uint8), NO_ENTRIES)


def locate_packs(bins: Bins) -> tuple[HostArray, HostArray, int]:
    """The bytes in which one pack is cheapest to read, where each pack's first row is there, and the rows' stride."""
    _, n_rows, tile_width = bins.by_tile.shape
    packs = np.arange(bins.packing.n_packs)
    if len(bins.by_pack):
        return bins.by_pack.reshape(-1), packs * n_rows, 1
    tiles, offsets = np.divmod(packs, tile_width)
    return bins.by_tile.reshape(-1), tiles * n_rows * tile_width + offsets, tile_width


def make_coding(layout: BinLayout, packing: Packing, dtype: str) -> Coding:
    packs = np.full(layout.n_features, NOT_DENSE, np.int32)
    packs[layout.dense_features] = packing.packs
    strides = np.zeros(layout.n_features, np.uint8)
    strides[layout.dense_features] = packing.strides
    base_codes = np.where(layout.is_sparse, layout.common_codes, layout.zero_codes)
    return Coding(
        edges=np.array(narrow_thresholds(layout.edges.values, dtype)),
        edge_starts=layout.edges.starts,
        first_bins=layout.range_starts,
        packs=packs,
        strides=strides,
        base_digits=np.minimum(base_codes, layout.n_value_bins).astype(np.uint8),
    )


@macro
def edges_of(coding: Coding, feature: int) -> HostArray:
    return coding.edges[coding.edge_starts[feature] : coding.edge_starts[feature + 1]]


@hot_helper
def find_digit(edges: HostArray, value: float) -> int:
    """The number of a feature's edges below a value, by a binary search. A missing value comes after all bins."""
    n_below = 0
    n_possible = len(edges) + 1
    while n_possible > 1:
        half = n_possible >> 1
        n_below += half * (edges[unsigned(n_below + half - 1)] < value)
        n_possible -= half
    return len(edges) + 1 if value != value else n_below


@helper
def find_digits(edges: HostArray, values: HostArray, digits: HostArray) -> None:
    """`find_digit` for each of the values."""
    n_possible = len(edges) + 1
    half = n_possible >> 1
    first_edge = edges[half - 1] if half else np.inf
    # Their searches take each step together, so that the loads overlap.
    for index in range(len(values)):
        digits[index] = half * (first_edge < values[index])  # All take this step at one edge, so it runs on vectors.
    n_possible -= half
    while n_possible > 1:
        half = n_possible >> 1
        probed_edges = edges[half - 1 :]
        for index in range(len(values)):
            digits[index] += half * (probed_edges[digits[index]] < values[index])
        n_possible -= half
    for index in range(len(values)):
        digits[index] = len(edges) + 1 if values[index] != values[index] else digits[index]


@helper
def copy_column(cells: HostArray, row_stride: int, values: HostArray) -> None:
    if row_stride == 1:
        for index in range(len(values)):
            values[index] = cells[index]
    else:
        for index in range(len(values)):
            values[index] = cells[unsigned(index * row_stride)]


@helper
def add_to_pack(digits: HostArray, stride: int, pack: int, row: int, by_tile: HostArray, by_pack: HostArray) -> None:
    """Put a feature's digits into the bytes of the rows from `row` on."""
    tile, offset = divmod(pack, by_tile.shape[2])
    tile_bytes = by_tile[tile, row:]
    for index in range(len(digits)):
        tile_bytes[index, offset] += digits[index] * stride
    if len(by_pack):
        pack_bytes = by_pack[pack, row:]
        for index in range(len(digits)):
            pack_bytes[index] += digits[index] * stride


@helper
def flag_rare_values(edges: HostArray, common_digit: int, values: HostArray, is_rare: HostArray) -> None:
    """Set `is_rare` to 1 for the values outside a feature's common bin, and to 0 for the others."""
    if common_digit > len(edges):
        for index in range(len(values)):
            is_rare[index] = values[index] == values[index]
        return
    is_lowest = common_digit == 0
    lower = -np.inf if is_lowest else edges[common_digit - 1]
    upper = np.inf if common_digit == len(edges) else edges[common_digit]
    for index in range(len(values)):
        is_rare[index] = not ((is_lowest | (lower < values[index])) & (values[index] <= upper))


@helper
def sort_by_row(rows: HostArray, bins: HostArray, row_starts: HostArray, sorted_bins: HostArray) -> None:
    """A counting sort of entries, which keeps their order within a row. `row_starts` must come as zeros."""
    for index in range(len(rows)):
        row_starts[rows[index]] += 1
    for row in range(1, len(row_starts)):
        row_starts[row] += row_starts[row - 1]
    for index in range(len(rows) - 1, -1, -1):
        row_starts[rows[index]] -= 1
        sorted_bins[row_starts[rows[index]]] = bins[index]


class Scratch(NamedTuple):
    """The room that `bin_cells` needs."""

    values: HostArray  # [row of a chunk]
    digits: HostArray
    flags: HostArray
    flag_words: HostArray  # the same memory as uint64
    entry_rows: HostArray  # [entry], in the order in which they are found
    entry_bins: HostArray


@helper
def find_entries(
    coding: Coding, feature: int, values: HostArray, first_row: int, scratch: Scratch, n_found: int
) -> int:
    """Add a sparse feature's entries in a chunk to the `n_found` in the scratch, and return how many it then has."""
    edges = edges_of(coding, feature)
    flag_rare_values(edges, widen(coding.base_digits[feature]), values, scratch.flags)
    for word in range((len(values) + 7) >> 3):
        flags = scratch.flag_words[word]
        while flags:
            index = 8 * word + (lowest_bit(flags) >> 3)
            flags &= flags - unsigned(1)
            if index < len(values):  # The flags after the last are leftovers.
                scratch.entry_rows[n_found] = first_row + index
                scratch.entry_bins[n_found] = coding.first_bins[feature] + find_digit(edges, values[index])
                n_found += 1
    return n_found


@kernel
def bin_cells(
    block: tuple[HostArray, int, int],
    coding: Coding,
    first_row: int,
    by_tile: HostArray,
    by_pack: HostArray,
    scratch: Scratch,
    row_starts: HostArray,
    entries: HostArray,
) -> None:
    """Write a flattened block's packs from `first_row` on, and its entries to the last two arrays."""
    cells, row_stride, column_stride = block
    n_rows = len(row_starts) - 1
    n_found = 0
    for start in range(0, n_rows, CHUNK_ROWS):
        values = scratch.values[: min(CHUNK_ROWS, n_rows - start)]
        digits = scratch.digits[: len(values)]
        for feature in range(len(coding.packs)):
            copy_column(cells[start * row_stride + feature * column_stride :], row_stride, values)
            pack = widen(coding.packs[feature])
            if pack == NOT_DENSE:
                n_found = find_entries(coding, feature, values, start, scratch, n_found)
            else:
                find_digits(edges_of(coding, feature), values, digits)
                add_to_pack(digits, widen(coding.strides[feature]), pack, first_row + start, by_tile, by_pack)
    sort_by_row(scratch.entry_rows[:n_found], scratch.entry_bins, row_starts, entries)


def bin_dense_block(block: HostArray, coding: Coding, bins: Bins, first_row: int) -> Ragged:
    """Write the packs of a block, which is [row, feature], from `first_row` on. Return its entries."""
    n_rows, n_features = block.shape
    most_entries = n_rows * (n_features - len(bins.packing.packs))
    entry_rows, entry_bins, entries = np.empty((3, most_entries), np.int32)
    flags = np.zeros(CHUNK_ROWS, np.uint8)
    values = np.empty(CHUNK_ROWS, block.dtype)
    scratch = Scratch(values, np.empty(CHUNK_ROWS, np.uint32), flags, flags.view("<u8"), entry_rows, entry_bins)
    row_starts = np.zeros(n_rows + 1, np.int32)
    bin_cells(flatten(block), coding, first_row, bins.by_tile, bins.by_pack, scratch, row_starts, entries)
    return Ragged(entries[: row_starts[-1]].copy(), row_starts) if most_entries else NO_ENTRIES


@kernel
def bin_stored_values(
    value_starts: HostArray,
    features: HostArray,
    values: HostArray,
    coding: Coding,
    pack_bytes: HostArray,
    row_starts: HostArray,
    entries: HostArray,
) -> None:
    """Bin a CSR block. `pack_bytes` is [row, pack], and comes with what a row of zeros would have."""
    n_found = 0
    for row in range(len(value_starts) - 1):
        for index in range(unsigned(value_starts[row]), unsigned(value_starts[row + 1])):
            feature = unsigned(features[index])
            digit = find_digit(edges_of(coding, widen(feature)), values[index])
            change = digit - widen(coding.base_digits[feature])
            pack = coding.packs[feature]
            if pack != NOT_DENSE:
                pack_bytes[row, pack] += change * coding.strides[feature]
            elif change:
                entries[n_found] = coding.first_bins[feature] + digit
                n_found += 1
        row_starts[row + 1] = n_found


def bin_sparse_block(block: csr_array, coding: Coding, bins: Bins, first_row: int, zero_bytes: HostArray) -> Ragged:
    """The same for a block that `BinLayout.read_sparse` gave. `zero_bytes` has the packs of a row of zeros."""
    n_rows = block.shape[0]
    pack_bytes = np.tile(zero_bytes, (n_rows, 1))
    row_starts = np.zeros(n_rows + 1, np.int32)
    entries = np.empty(block.nnz, np.int32)
    # These are copies, so that Numba compiles for one type of index, and not again for read-only arrays.
    stored = block.indptr.astype(np.int64), block.indices.astype(np.int32), block.data.copy()
    bin_stored_values(*stored, coding, pack_bytes, row_starts, entries)

    rows = slice(first_row, first_row + n_rows)
    tile_width = bins.by_tile.shape[2]
    for tile, tile_bytes in enumerate(bins.by_tile):
        own_bytes = pack_bytes[:, tile * tile_width : (tile + 1) * tile_width]
        tile_bytes[rows, : own_bytes.shape[1]] = own_bytes
    if len(bins.by_pack):
        bins.by_pack[:, rows] = pack_bytes.T
    has_sparse_features = len(bins.packing.packs) < block.shape[1]
    return Ragged(entries[: row_starts[-1]].copy(), row_starts) if has_sparse_features else NO_ENTRIES
