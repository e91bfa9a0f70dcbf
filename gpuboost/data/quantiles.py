"""Bin edges from a feature's sorted values, such that the bins hold about equally many rows.

Plain quantiles fail where one value is common. If nine rows in ten are zero, nine edges in ten fall on zero, and the
other values share the few bins that are left. `edges_among_ties` prevents that.
"""

import numpy as np
from array_api_compat import array_namespace

from gpuboost.array_types import HostArray
from gpuboost.kernels.arrays import to_host
from gpuboost.kernels.protocol import Kernels, SortedColumns

BINS_PER_ISOLATED_VALUE = 16  # Isolating a value costs an edge, and at most one edge in this many is spent so.


def edges_between(lower: HostArray, upper: HostArray) -> HostArray:
    """A float64 edge for each pair of values: their midpoint, or else the lower value.

    The midpoint fails to separate them if it rounds to the upper value, or if that is infinite.
    """
    lower = lower.astype(np.float64)
    upper = upper.astype(np.float64)
    with np.errstate(all="ignore"):
        midpoint = lower * 0.5 + upper * 0.5  # Their sum could overflow.
    separates = (lower <= midpoint) & (midpoint < upper)
    return np.where(separates, midpoint, lower)


def quantile_edges(columns: SortedColumns, kernels: Kernels, max_bins: int) -> list[HostArray]:
    """Each column's edges. Only the values beside them leave the device, unless the column has many ties."""
    below, above = values_around_quantiles(columns, kernels, max_bins)
    edges = []
    for column, n_present in enumerate(columns.n_present.tolist()):
        quantiles_are_distinct = (below[column, 1:] > below[column, :-1]).all()
        if quantiles_are_distinct:
            # The first and last quantiles are the ends of the data, where no edge is needed.
            edges.append(edges_between(below[column, 1:-1], above[column, 1:-1]))
        else:
            sorted_values = to_host(columns.values[column, :n_present])
            edges.append(edges_among_ties(sorted_values, max_bins))
    return edges


def values_around_quantiles(columns: SortedColumns, kernels: Kernels, max_bins: int) -> tuple[HostArray, HostArray]:
    """The values just below and just above each bound of `max_bins` equal bins, as two of [column, max_bins + 1].

    Nothing lies below the first bound, so the lowest value stands in there.
    """
    n_columns, n_rows = columns.values.shape
    n_rows_below = columns.n_present[:, None] * np.arange(max_bins + 1) // max_bins
    row_above = np.maximum(n_rows_below, 1)
    row_below = row_above - 1
    rows = np.minimum([row_below, row_above], n_rows - 1)  # [below or above, column, bound]

    # Seen as one long column, all these cells are fetched in a single call.
    all_cells = array_namespace(columns.values).reshape(columns.values, (-1, 1))
    first_cell_of_column = np.arange(n_columns)[:, None] * n_rows
    wanted_cells = (first_cell_of_column + rows).ravel()
    below, above = to_host(kernels.take_rows(all_cells, wanted_cells)).reshape(rows.shape)
    return below, above


def edges_among_ties(sorted_values: HostArray, max_bins: int) -> HostArray:
    """Quantiles in which no value counts for more than one bin, so that a common value wastes none.

    An edge can lie only in a gap between distinct values. Gap i follows the i-th distinct value, counting from 0:

        sorted values   2 2 2 | 5 | 7 7 | 8
        gap                   0   1     2
        counts            3     1    2    1
    """
    row_after_gap = np.flatnonzero(sorted_values[1:] > sorted_values[:-1]) + 1
    n_distinct = len(row_after_gap) + 1
    if n_distinct > max_bins:
        counts = np.diff(row_after_gap, prepend=0, append=len(sorted_values))
        row_after_gap = row_after_gap[choose_gaps(counts, max_bins)]
    return edges_between(sorted_values[row_after_gap - 1], sorted_values[row_after_gap])


def choose_gaps(counts: HostArray, max_bins: int) -> HostArray:
    """Fewer than `max_bins` rising gaps, given the number of rows of each of more than `max_bins` distinct values."""
    commonest_first = np.argsort(-counts, kind="stable")
    isolating_gaps = gaps_before_common_values(counts, commonest_first, max_bins)
    n_bins = max_bins - len(isolating_gaps)
    largest_counts = counts[commonest_first[:n_bins]]
    return np.union1d(gaps_between_equal_bins(counts, largest_counts, n_bins), isolating_gaps)


def gaps_before_common_values(counts: HostArray, commonest_first: HostArray, max_bins: int) -> HostArray:
    """The gaps that give the commonest values a bin of their own.

    A value that fills a bin always ends one, but may share it with the rare values before it. These gaps part them.
    """
    candidates = commonest_first[: max_bins // BINS_PER_ISOLATED_VALUE]
    overfills_a_bin = counts[candidates] * max_bins > counts.sum()
    has_a_gap_before = candidates > 0
    return candidates[overfills_a_bin & has_a_gap_before] - 1


def gaps_between_equal_bins(counts: HostArray, largest_counts: HostArray, n_bins: int) -> HostArray:
    """The gaps that make `n_bins` bins of equal size, where no value counts for more rows than one bin holds."""
    shared_rows, shared_bins = size_of_shared_bins(largest_counts, counts.sum(), n_bins)
    # A bin holds shared_rows / shared_bins rows. Multiplying all sizes by shared_bins keeps them whole numbers.
    bin_size = shared_rows
    capped_sizes = np.minimum(counts * shared_bins, bin_size)
    bin_ends = np.arange(1, n_bins) * bin_size
    last_value_of_bin = np.searchsorted(np.cumsum(capped_sizes), bin_ends)
    last_gap = len(counts) - 2  # No gap follows the highest value.
    return np.minimum(last_value_of_bin, last_gap)


def size_of_shared_bins(largest_counts: HostArray, n_rows: int, n_bins: int) -> tuple[int, int]:
    """The rows and the bins that are left once each value that overfills a bin has taken one whole.

    `largest_counts` are the `n_bins` largest, falling. Taking a value out makes the remaining bins smaller, so that the
    next may overfill one too. Entry j of each array below is the state after the j commonest have been taken out.
    """
    rows_taken = np.cumsum(largest_counts) - largest_counts
    rows_left = n_rows - rows_taken
    bins_left = n_bins - np.arange(n_bins)
    next_value_fits = largest_counts * bins_left <= rows_left  # With one bin left, it always does.
    n_taken = np.argmax(next_value_fits)
    return int(rows_left[n_taken]), int(bins_left[n_taken])
