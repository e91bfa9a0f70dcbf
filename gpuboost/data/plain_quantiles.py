"""A short cut to the edges of `quantiles.py`, which most continuous features can take.

A sorted column is plain if it has no sentinel, and no value has more than half a bin's rows. Its edges then follow from
a few values at its ends and beside its quantiles, and only those leave the device. All columns take each step together.
"""

from typing import NamedTuple

import numpy as np
from array_api_compat import array_namespace

from gpuboost.array_types import HostArray
from gpuboost.data.quantiles import edges_between, spare_edges
from gpuboost.data.sentinels import HEAVY_FACTOR, MOST_NEGATIVE_SENTINELS, N_NEIGHBOURS, WIDE_FACTOR, guards_of_cluster
from gpuboost.kernels.arrays import to_host
from gpuboost.kernels.protocol import Kernels, Smoothness, SortedColumns
from gpuboost.kernels.ragged import Ragged, starts_of

LONGEST_RUN = HEAVY_FACTOR - 1  # A value with more rows may be heavy.
MOST_NEGATIVE_SENTINEL_ROWS = MOST_NEGATIVE_SENTINELS * LONGEST_RUN
N_END_ROWS = (N_NEIGHBOURS + 1) * LONGEST_RUN  # They hold all distinct values that a guard goes by.
SAFE_WIDE_FACTOR = 0.99 * WIDE_FACTOR  # It allows for the rounding of float32. Ties only shorten the spans.


class PlainEdges(NamedTuple):
    """The plain columns, and a list for each of them as in `ColumnEdges`."""

    columns: HostArray
    edges: Ragged
    quantiles: Ragged


def plain_edges(columns: SortedColumns, kernels: Kernels, max_bins: int, needs_guards: bool) -> PlainEdges:
    """The edges of the plain columns, as `edges_of_rows` would give them."""
    smooth = find_smooth_columns(columns, kernels, max_bins)
    end_rows = np.arange(N_END_ROWS) if needs_guards else np.array([0, MOST_NEGATIVE_SENTINEL_ROWS])
    lowest, highest = fetch_ends(columns, smooth, end_rows, kernels)

    # Negative values may be sentinels if there are some, but none beyond the rows that sentinels could have.
    beyond_sentinels = lowest[:, np.searchsorted(end_rows, MOST_NEGATIVE_SENTINEL_ROWS)]
    is_plain = (lowest[:, 0] >= 0) | (beyond_sentinels < 0)
    plain = smooth[is_plain]
    if len(plain) == 0:
        return PlainEdges(plain, Ragged.of_lists([]), Ragged.of_lists([]))
    if not needs_guards:
        quantiles = find_quantiles(columns, plain, np.full(len(plain), max_bins), kernels)
        return PlainEdges(plain, quantiles, quantiles)

    guards = find_guards(lowest[is_plain], highest[is_plain], max_bins)
    quantiles = find_quantiles(columns, plain, max_bins - guards.lengths, kernels)
    return PlainEdges(plain, merge_lists(quantiles, guards, max_bins - 1), quantiles)


def find_smooth_columns(columns: SortedColumns, kernels: Kernels, max_bins: int) -> HostArray:
    half_bins = columns.n_present // (2 * max_bins)
    is_smooth = (half_bins > 0) & (columns.n_present >= N_END_ROWS)
    if is_smooth.any():
        rule = Smoothness(np.clip(half_bins, 1, LONGEST_RUN), N_NEIGHBOURS, SAFE_WIDE_FACTOR)
        is_smooth &= kernels.are_smooth(columns, rule)
    return np.flatnonzero(is_smooth)


def fetch_ends(columns: SortedColumns, chosen: HostArray, end_rows: HostArray, kernels: Kernels) -> HostArray:
    """The values so many rows in from either end, as [lower or upper end, chosen column, row]."""
    first_cells = chosen[:, None] * columns.values.shape[1]
    last_cells = first_cells + columns.n_present[chosen, None] - 1
    cells = np.stack([first_cells + end_rows, last_cells - end_rows])
    if cells.size == 0:
        return np.empty(cells.shape)
    all_cells = array_namespace(columns.values).reshape(columns.values, (-1, 1))
    return to_host(kernels.take_rows(all_cells, cells.ravel())).reshape(cells.shape)


def find_guards(lowest: HostArray, highest: HostArray, max_bins: int) -> Ragged:
    """The `guard_edges` of each column, from its rows at both ends. A plain column is one cluster."""
    bounds = np.column_stack([lowest[:, 0], inner_values(lowest), inner_values(highest), highest[:, 0]])
    most_guards = spare_edges(max_bins)
    guards = [guards_of_cluster(*own_bounds)[:most_guards] for own_bounds in bounds.tolist()]
    return Ragged(np.concatenate(guards), starts_of(np.array([len(each) for each in guards])))


def inner_values(ends: HostArray) -> HostArray:
    """For each column's rows from one end inwards, the value that has N_NEIGHBOURS distinct ones before it."""
    n_before = np.cumulative_sum(ends[:, 1:] != ends[:, :-1], axis=1, include_initial=True)
    return ends[np.arange(len(ends)), np.argmax(n_before == N_NEIGHBOURS, axis=1)]


def find_quantiles(columns: SortedColumns, plain: HostArray, n_bins: HostArray, kernels: Kernels) -> Ragged:
    """For each of those columns, the edges between its own number of equal bins."""
    below, above = kernels.values_beside_quantiles(columns, plain, n_bins, LONGEST_RUN)
    return Ragged(edges_between(below, above), starts_of(n_bins - 1))


def merge_lists(quantiles: Ragged, guards: Ragged, n_edges: int) -> Ragged:
    """Each column's quantiles and guards, of which it has `n_edges` in all, in rising order."""
    is_quantile = np.arange(n_edges) < quantiles.lengths[:, None]
    edges = np.empty(is_quantile.shape)
    edges[is_quantile] = quantiles.values
    edges[~is_quantile] = guards.values
    edges.sort(axis=1)
    return Ragged(edges.ravel(), n_edges * np.arange(len(edges) + 1))
