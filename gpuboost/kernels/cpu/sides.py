"""Which way a split sends each of a node's rows, in the form `left_table[bytes[row * stride]]`.

For a dense feature the bytes are its pack's. For a sparse one they are marks: all rows have 0, and while a node is
being worked on, those that do not go the way of the common bin have 1. Threads work on different blocks of rows, and so
share one array of marks.
"""

from typing import NamedTuple

from gpuboost.array_types import HostArray
from gpuboost.kernels.binned import NOT_DENSE
from gpuboost.kernels.cpu.compiler import helper, hot_helper, unsigned, widen
from gpuboost.kernels.cpu.entries import count_below
from gpuboost.kernels.cpu.sparse_histogram import entries_of_row
from gpuboost.kernels.cpu.state import N_LISTS, START, STOP, State
from gpuboost.kernels.records import MISSING_BIN, Split
from gpuboost.kernels.split_rules import bin_goes_left
from gpuboost.kernels.tree_builder import log_row

SEARCH_COST = 16  # A binary search takes about as long as marking so many rows.


class Sides(NamedTuple):
    left_table: HostArray  # [byte]: 1 if it goes left, and else 0
    bytes: HostArray
    stride: int


class FeatureCells(NamedTuple):
    """Where a sparse feature's cells are."""

    stripe: int
    first: int
    stop: int


@hot_helper
def goes_left(sides: Sides, row: int) -> int:
    return widen(sides.left_table[sides.bytes[unsigned(row) * unsigned(sides.stride)]])


@helper
def sides_of_pack(state: State, thread: int, split: Split) -> Sides:
    """For a split on a dense feature."""
    position = state.dense_positions[split.feature]
    pack = state.packs[position]
    codes = state.byte_codes[position, : state.pack_sizes[pack]]
    left_table = state.left_table[thread]
    if split.categorical:
        for byte in range(len(codes)):
            left_table[byte] = bin_goes_left(split, codes[byte])
    else:
        # This is the rule's other case on its own, so that it takes only a few vector instructions.
        last_bin = split.bin
        missing_left = split.missing_left != 0
        for byte in range(len(codes)):
            left_table[byte] = (codes[byte] <= last_bin) | (missing_left & (codes[byte] == MISSING_BIN))
    return Sides(left_table, state.routing_bytes[state.pack_offsets[pack] :], state.row_stride[0])


@helper
def cells_of_feature(state: State, feature: int) -> FeatureCells:
    position = count_below(state.sparse_features, 0, len(state.sparse_features), feature)
    first = state.sparse_starts[position]
    band = count_below(state.band_starts, 0, len(state.band_starts), first + 1) - 1
    stripe = count_below(state.stripe_bands, 0, len(state.stripe_bands), band + 1) - 1
    return FeatureCells(stripe, first, state.sparse_starts[position + 1])


@helper
def entry_goes_left(state: State, split: Split, cells: FeatureCells, row: int) -> bool:
    """For a split on the sparse feature that has these cells, by a search in the row's entries."""
    start, stop = entries_of_row(state, cells.stripe, row)
    entry = count_below(state.row_cells, start, stop, cells.first)
    has_entry = entry < stop and state.row_cells[entry] < cells.stop
    code = state.cell_codes[state.row_cells[entry]] if has_entry else state.common_codes[split.feature]
    return bin_goes_left(split, code)


@helper
def mark_by_rows(state: State, row_block: int, node: int, cells: FeatureCells, mark: int) -> None:
    """Look the feature up in each of the node's rows. Clearing the marks needs no look-up."""
    split = state.splits[log_row(state), node]
    common_goes_left = bin_goes_left(split, state.common_codes[split.feature])
    order = state.order[state.nodes[log_row(state), node].depth % 2]
    for row_list in range(N_LISTS):
        ranges = state.node_ranges[row_block, row_list]
        for row in order[ranges[node, START] : ranges[node, STOP]]:
            is_parted = mark != 0 and entry_goes_left(state, split, cells, widen(row)) != common_goes_left
            state.marks[row] = is_parted


@helper
def mark_by_cells(state: State, row_block: int, split: Split, cells: FeatureCells, mark: int) -> None:
    """Go through the block's rows of each cell that is parted from the common bin, whichever node has them."""
    common_goes_left = bin_goes_left(split, state.common_codes[split.feature])
    first_row = state.block_first_rows[row_block]
    stop_row = state.block_first_rows[row_block + 1]
    for cell in range(cells.first, cells.stop):
        if bin_goes_left(split, state.cell_codes[cell]) == common_goes_left:
            continue
        stop = state.cell_starts[cell + 1]
        entry = count_below(state.cell_rows, state.cell_starts[cell], stop, first_row)
        while entry < stop and state.cell_rows[unsigned(entry)] < stop_row:
            state.marks[state.cell_rows[unsigned(entry)]] = mark
            entry += 1


@helper
def set_marks(state: State, row_block: int, node: int, mark: int) -> None:
    """Give a mark to the rows that a node's split parts from the common bin, within a block. Other rows may get it."""
    split = state.splits[log_row(state), node]
    cells = cells_of_feature(state, widen(split.feature))
    ranges = state.node_ranges[row_block]
    n_rows = 0
    for row_list in range(N_LISTS):
        n_rows += widen(ranges[row_list, node, STOP]) - widen(ranges[row_list, node, START])
    entries_per_block = (state.cell_starts[cells.stop] - state.cell_starts[cells.first]) // len(state.node_ranges)

    cost_by_rows = n_rows * SEARCH_COST
    cost_by_cells = entries_per_block + (cells.stop - cells.first) * SEARCH_COST
    if cost_by_rows < cost_by_cells:
        mark_by_rows(state, row_block, node, cells, mark)
    else:
        mark_by_cells(state, row_block, split, cells, mark)


@helper
def is_on_sparse_feature(state: State, split: Split) -> bool:
    return state.dense_positions[split.feature] == NOT_DENSE


@helper
def open_sides(state: State, thread: int, row_block: int, node: int) -> Sides:
    """The sides of a block's rows at an expanded node. They hold until `close_sides`."""
    split = state.splits[log_row(state), node]
    if not is_on_sparse_feature(state, split):
        return sides_of_pack(state, thread, split)
    set_marks(state, row_block, node, 1)
    left_table = state.left_table[thread]
    left_table[0] = bin_goes_left(split, state.common_codes[split.feature])
    left_table[1] = 1 - left_table[0]
    return Sides(left_table, state.marks, 1)


@helper
def close_sides(state: State, row_block: int, node: int) -> None:
    if is_on_sparse_feature(state, state.splits[log_row(state), node]):
        set_marks(state, row_block, node, 0)
