"""What bin edges need to know of a block's columns: their sorted and distinct values, smoothness and quantiles."""

from collections.abc import Sequence

import numpy as np
from array_api_compat import array_namespace

from gpuboost.array_types import Array, HostArray
from gpuboost.exact.reductions import any_true, count_true
from gpuboost.kernels.arrays import convert_like, flush, take_rows, to_host
from gpuboost.kernels.binned import BinLayout
from gpuboost.kernels.blocks import HEAD_ROWS, Matrix, read_flushed, spans
from gpuboost.kernels.protocol import Smoothness, SortedColumns
from gpuboost.kernels.ragged import Ragged, places_in_lists, starts_of

BLOCKS_PER_LOT = 16


def lots_of_blocks(n_rows: int, block_rows: int) -> list[list[slice]]:
    """Blocks of rows in lots: the head alone, then several at a time. Between lots, closed columns drop out."""
    head = slice(0, min(n_rows, HEAD_ROWS))
    rest = [slice(head.stop + rows.start, head.stop + rows.stop) for rows in spans(n_rows - head.stop, block_rows)]
    return [[head], *(rest[lot] for lot in spans(len(rest), BLOCKS_PER_LOT))]


def sort_columns(block: Array, columns: HostArray) -> SortedColumns:
    """As `Kernels.sort_columns`, for a block on the device."""
    xp = array_namespace(block)
    values = flush(xp.take(block.T, convert_like(columns, block), axis=0))
    n_present = np.full(len(columns), block.shape[0])
    is_missing = xp.isnan(values)
    if any_true(is_missing):
        values = xp.where(is_missing, xp.inf, values)  # The standard leaves open where NaN sorts.
        n_present -= to_host(count_true(is_missing, axis=1))
    return SortedColumns(xp.sort(values, axis=1, stable=False), n_present)


def list_distinct(columns: SortedColumns, limit: int) -> tuple[Ragged, HostArray]:
    """Each column's distinct values on the host, and whether it has more than `limit`. Then none is listed."""
    values, n_present = columns
    xp = array_namespace(values)
    is_first = convert_like(np.arange(values.shape[1]), values) < convert_like(n_present[:, None], values)
    is_first[:, 1:] &= values[:, 1:] > values[:, :-1]
    n_distinct = to_host(count_true(is_first, axis=1))
    are_too_many = n_distinct > limit
    is_listed = xp.logical_and(is_first, convert_like(~are_too_many[:, None], values))
    return Ragged(to_host(values[is_listed]), starts_of(np.where(are_too_many, 0, n_distinct))), are_too_many


def is_smooth(values: Array, longest_run: int, rule: Smoothness) -> bool:
    """As `Kernels.are_smooth`, for one column's present values."""
    if any_true(values == 0):
        return False
    n_values = values.shape[0]
    if n_values > longest_run and any_true(values[longest_run:] == values[:-longest_run]):
        return False
    n_neighbours = rule.n_neighbours
    if n_values <= n_neighbours + 1:  # No gap has enough neighbours to be wide.
        return True

    with np.errstate(all="ignore"):  # An infinite width compares as it should.
        widths = values[1:] - values[:-1]
        limits = (values[n_neighbours:] - values[:-n_neighbours]) * rule.wide_factor
    is_wide_beside_left = widths[n_neighbours:] >= limits[:-1]
    is_wide_beside_right = widths[:-n_neighbours] >= limits[1:]
    return not any_true(is_wide_beside_left | is_wide_beside_right)


def ends_of_equal_bins(total_count: HostArray, bins_so_far: HostArray, n_bins: HostArray | int) -> HostArray:
    """The count in the first so many of `n_bins` equal bins, rounded down."""
    return total_count * bins_so_far // n_bins


def values_beside_quantiles(
    columns: SortedColumns, chosen: HostArray, n_bins: HostArray, longest_run: int
) -> HostArray:
    """As `Kernels.values_beside_quantiles`."""
    values = columns.values
    n_edges = n_bins - 1
    column_of_edge = np.repeat(chosen, n_edges)
    bins_below = places_in_lists(n_edges) + 1
    rows_above = ends_of_equal_bins(columns.n_present[column_of_edge], bins_below, np.repeat(n_bins, n_edges))

    # The value below an edge is the highest that differs from the one above it, and so is at most a run away.
    steps_back = np.arange(longest_run + 1)[:, None]
    cells = column_of_edge * values.shape[1] + np.maximum(rows_above - steps_back, 0)
    all_cells = array_namespace(values).reshape(values, (-1,))
    nearby = to_host(take_rows(all_cells, cells.ravel())).reshape(cells.shape)
    above = nearby[0]
    below = np.where(nearby < above, nearby, -np.inf).max(axis=0)
    return np.stack([below, above])


def count_by_bin(matrices: Sequence[Matrix], layout: BinLayout, features: slice) -> HostArray:
    """As `Kernels.count_by_bin`, for the bins of these features. It seeks their edges among their sorted values."""
    by_feature = np.ascontiguousarray(np.concatenate(read_flushed(matrices, features)).T)
    by_feature.sort(axis=1)  # NumPy sorts NaN last.
    range_starts = layout.range_starts[features.start : features.stop + 1]
    first_bins = range_starts[:-1] - range_starts[0]
    last_value_bins = first_bins + layout.n_value_bins[features] - 1

    rows_up_to_bin = np.full(range_starts[-1] - range_starts[0], by_feature.shape[1], np.int32)
    rows_up_to_bin[last_value_bins] -= np.count_nonzero(np.isnan(by_feature), axis=1)
    for column, first_bin in enumerate(first_bins.tolist()):
        edges = layout.edges[features.start + column]
        rows_up_to_bin[first_bin : first_bin + len(edges)] = by_feature[column].searchsorted(edges, side="right")
    rows_before_bin = np.roll(rows_up_to_bin, 1)
    rows_before_bin[first_bins] = 0
    return rows_up_to_bin - rows_before_bin
