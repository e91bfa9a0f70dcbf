"""Bin edges from a feature's sampled values, such that the bins hold about equal weight.

The edges depend only on the distinct values and their shares of the weight. So a weight of 3 counts as three rows do,
and below a "count" is a value's weight in whole units. An edge lies in a gap between distinct values. Gap i follows the
i-th distinct value, counting from 0:

    sorted values   2 2 2 | 5 | 7 7 | 8
    gap                   0   1     2
    counts            3     1    2    1

Plain quantiles fail where one value is common. If nine rows in ten are zero, nine edges in ten fall on zero, and the
other values share the few bins that are left. `gaps_among_ties` prevents that. They also fail where a rare value has a
meaning of its own, so some edges go where `sentinels.py` asks for them.
"""

from typing import NamedTuple

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.data.sentinels import are_wide, gaps_around_sentinels, guard_edges
from gpuboost.kernels.portable.columns import ends_of_equal_bins

BINS_PER_ISOLATED_VALUE = 16  # Isolating a value costs an edge, and at most one edge in this many is spent so.

# Sentinels take at most one edge in so many, and at most so many in all.
BINS_PER_SENTINEL_EDGE = 4
MOST_SENTINEL_EDGES = 32

NO_EDGES = np.empty(0)


class ColumnEdges(NamedTuple):
    """One feature's edges, each rising."""

    edges: HostArray
    quantiles: HostArray  # those that share out the weight, and so show where the values are


def edges_between(lower: HostArray, upper: HostArray) -> HostArray:
    """A float64 edge for each pair of values: their midpoint, or else the lower value.

    The midpoint fails to separate them if it rounds to the upper value, or if that is infinite.
    """
    lower = lower.astype(np.float64, copy=False)
    upper = upper.astype(np.float64, copy=False)
    with np.errstate(all="ignore"):
        midpoint = lower * 0.5 + upper * 0.5  # Their sum could overflow.
    separates = (lower <= midpoint) & (midpoint < upper)
    return np.where(separates, midpoint, lower)


def edges_of_rows(sorted_values: HostArray, max_bins: int, needs_guards: bool) -> ColumnEdges:
    """The edges for rows of equal weight, none of them missing. With `needs_guards` they are a sample of more rows."""
    starts = starts_of_runs(sorted_values)
    counts = np.append(starts[1:], len(sorted_values)) - starts
    return edges_of_values(sorted_values[starts], counts, max_bins, needs_guards)


def edges_of_weighted_rows(values: HostArray, weights: HostArray, max_bins: int, needs_guards: bool) -> ColumnEdges:
    """The edges for rows in any order, with whole weights."""
    n_present = np.count_nonzero(~np.isnan(values))
    order = np.argsort(values)[:n_present]  # NumPy sorts NaN last.
    sorted_values = values[order]
    starts = starts_of_runs(sorted_values)
    counts = np.add.reduceat(weights[order], starts)
    return edges_of_values(sorted_values[starts], counts, max_bins, needs_guards)


def starts_of_runs(sorted_values: HostArray) -> HostArray:
    """The first row of each distinct value."""
    is_first = np.empty(len(sorted_values), bool)
    is_first[:1] = True
    np.greater(sorted_values[1:], sorted_values[:-1], out=is_first[1:])
    return is_first.nonzero()[0]


def sorted_union(*arrays: HostArray) -> HostArray:
    """As `np.unique` of all of them, which for short arrays takes several times as long."""
    values = np.concatenate(arrays)
    values.sort()
    return values[starts_of_runs(values)]


def spare_edges(max_bins: int) -> int:
    """The most edges that sentinels may take from the quantiles."""
    return min(max_bins // BINS_PER_SENTINEL_EDGE, MOST_SENTINEL_EDGES)


def edges_of_values(values: HostArray, counts: HostArray, max_bins: int, needs_guards: bool) -> ColumnEdges:
    """The edges for distinct rising values."""
    values = values.astype(np.float64, copy=False)
    wide_gaps = are_wide(values).nonzero()[0]
    sentinel_gaps = gaps_around_sentinels(values, counts, wide_gaps)[: spare_edges(max_bins)]
    guards = NO_EDGES
    if needs_guards:
        guards = guard_edges(values, wide_gaps)[: spare_edges(max_bins) - len(sentinel_gaps)]

    n_bins = max_bins - len(guards)
    gaps = choose_gaps(counts, n_bins)
    if len(sorted_union(gaps, sentinel_gaps)) >= n_bins:
        gaps = choose_gaps(counts, n_bins - len(sentinel_gaps))
    all_gaps = np.concatenate([gaps, sentinel_gaps])
    edges = edges_between(values[all_gaps], values[all_gaps + 1])
    return ColumnEdges(sorted_union(edges, guards), quantiles=edges[: len(gaps)])


def choose_gaps(counts: HostArray, max_bins: int) -> HostArray:
    """Fewer than `max_bins` rising gaps, given the count of each distinct value."""
    if len(counts) <= max_bins:
        return np.arange(len(counts) - 1)
    counts_so_far = counts.cumsum()
    bin_ends = ends_of_equal_bins(counts_so_far[-1], np.arange(1, max_bins), max_bins)
    # A plain quantile is the last gap before which the bins so far are not overfull.
    n_values_below = counts_so_far.searchsorted(bin_ends, side="right")
    quantiles_are_distinct = (n_values_below[:1] > 1).all() and (n_values_below[1:] > n_values_below[:-1]).all()
    if quantiles_are_distinct:
        return n_values_below - 1
    return gaps_among_ties(counts, max_bins)


def gaps_among_ties(counts: HostArray, max_bins: int) -> HostArray:
    """Quantiles in which no value counts for more than one bin, so that a common value wastes none."""
    isolating_gaps = gaps_before_common_values(counts, max_bins)
    n_bins = max_bins - len(isolating_gaps)
    largest_counts = np.sort(counts)[::-1][:n_bins]
    return sorted_union(gaps_between_equal_bins(counts, largest_counts, n_bins), isolating_gaps)


def gaps_before_common_values(counts: HostArray, max_bins: int) -> HostArray:
    """The gaps that give the commonest values a bin of their own.

    A value that fills a bin always ends one, but may share it with the rare values before it. These gaps part them.
    """
    (overfilling,) = (counts * max_bins > counts.sum()).nonzero()
    commonest_first = overfilling[(-counts[overfilling]).argsort(kind="stable")]
    candidates = commonest_first[: max_bins // BINS_PER_ISOLATED_VALUE]
    has_a_gap_before = candidates > 0
    return candidates[has_a_gap_before] - 1


def gaps_between_equal_bins(counts: HostArray, largest_counts: HostArray, n_bins: int) -> HostArray:
    """The gaps that make `n_bins` bins of equal size, where no value counts for more rows than one bin holds."""
    shared_rows, shared_bins = size_of_shared_bins(largest_counts, counts.sum(), n_bins)
    # A bin holds shared_rows / shared_bins rows. Multiplying all sizes by shared_bins keeps them whole numbers.
    bin_size = shared_rows
    capped_sizes = np.minimum(counts * shared_bins, bin_size)
    bin_ends = np.arange(1, n_bins) * bin_size
    last_value_of_bin = capped_sizes.cumsum().searchsorted(bin_ends)
    last_gap = len(counts) - 2  # No gap follows the highest value.
    return np.minimum(last_value_of_bin, last_gap)


def size_of_shared_bins(largest_counts: HostArray, n_rows: int, n_bins: int) -> tuple[int, int]:
    """The rows and the bins that are left once each value that overfills a bin has taken one whole.

    `largest_counts` are the `n_bins` largest, falling. Taking a value out makes the remaining bins smaller, so that the
    next may overfill one too. Entry j of each array below is the state after the j commonest have been taken out.
    """
    rows_taken = largest_counts.cumsum() - largest_counts
    rows_left = n_rows - rows_taken
    bins_left = np.arange(n_bins, 0, -1)
    next_value_fits = largest_counts * bins_left <= rows_left  # With one bin left, it always does.
    n_taken = next_value_fits.argmax()
    return int(rows_left[n_taken]), int(bins_left[n_taken])
