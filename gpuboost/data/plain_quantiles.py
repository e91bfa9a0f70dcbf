"""A short cut to the edges of `quantiles.py`, which most continuous features can take.

A sorted column is plain if it has no sentinel, and no value has more than half a bin's rows. Its edges then follow from
a few values at its ends and beside its quantiles, and only those leave the device.
"""

import numpy as np
from array_api_compat import array_namespace

from gpuboost.array_types import HostArray
from gpuboost.data.quantiles import NO_EDGES, ColumnEdges, edges_between, ends_of_equal_bins, sorted_union, spare_edges
from gpuboost.data.sentinels import HEAVY_FACTOR, MOST_NEGATIVE_SENTINELS, N_NEIGHBOURS, WIDE_FACTOR, guard_edges
from gpuboost.kernels.arrays import to_host
from gpuboost.kernels.protocol import Kernels, Smoothness, SortedColumns
from gpuboost.kernels.ragged import Ragged, places_in_lists, starts_of

LONGEST_RUN = HEAVY_FACTOR - 1  # A value with more rows may be heavy.
MOST_NEGATIVE_SENTINEL_ROWS = MOST_NEGATIVE_SENTINELS * LONGEST_RUN
N_END_ROWS = (N_NEIGHBOURS + 1) * LONGEST_RUN  # They hold all distinct values that a guard goes by.
SAFE_WIDE_FACTOR = 0.99 * WIDE_FACTOR  # It allows for the rounding of float32. Ties only shorten the spans.
NO_GAPS = np.empty(0, np.intp)


def plain_edges(columns: SortedColumns, kernels: Kernels, max_bins: int, needs_guards: bool) -> dict[int, ColumnEdges]:
    """By column: the edges of the plain ones, as `edges_of_rows` would give them."""
    plain = find_plain_columns(columns, kernels, max_bins)
    if len(plain) == 0:
        return {}
    guards = find_guards(columns, plain, kernels, max_bins) if needs_guards else [NO_EDGES] * len(plain)
    n_bins = max_bins - np.array([len(each) for each in guards])
    quantiles = find_quantiles(columns, plain, n_bins, kernels)

    found = {}
    for index, column in enumerate(plain.tolist()):
        edges = np.concatenate([quantiles[index], guards[index]])
        edges.sort()
        found[column] = ColumnEdges(edges, quantiles[index])
    return found


def find_plain_columns(columns: SortedColumns, kernels: Kernels, max_bins: int) -> HostArray:
    half_bins = columns.n_present // (2 * max_bins)
    is_plain = (half_bins > 0) & (columns.n_present >= N_END_ROWS)
    if is_plain.any():
        rule = Smoothness(np.clip(half_bins, 1, LONGEST_RUN), N_NEIGHBOURS, SAFE_WIDE_FACTOR)
        is_plain &= kernels.are_smooth(columns, rule)
    smooth = np.flatnonzero(is_plain)

    # Negative values may be sentinels if there are some, but none beyond the rows that sentinels could have.
    lowest, later = fetch(columns, smooth, np.array([[0], [MOST_NEGATIVE_SENTINEL_ROWS]]), kernels)
    may_have_sentinels = (lowest < 0) & (later >= 0)
    return smooth[~may_have_sentinels]


def find_guards(columns: SortedColumns, plain: HostArray, kernels: Kernels, max_bins: int) -> list[HostArray]:
    """The `guard_edges` of each of those columns. A plain column is one cluster, so only its two ends matter."""
    lowest_rows = np.tile(np.arange(N_END_ROWS), (len(plain), 1))
    highest_rows = lowest_rows + columns.n_present[plain, None] - N_END_ROWS
    ends_by_column = fetch(columns, plain[:, None], np.hstack([lowest_rows, highest_rows]), kernels)
    return [guard_edges(sorted_union(ends), NO_GAPS)[: spare_edges(max_bins)] for ends in ends_by_column]


def find_quantiles(columns: SortedColumns, plain: HostArray, n_bins: HostArray, kernels: Kernels) -> Ragged:
    """For each of those columns, the edges between its own number of equal bins."""
    n_edges = n_bins - 1
    column_of_edge = np.repeat(plain, n_edges)
    bins_below = places_in_lists(n_edges) + 1
    rows_above = ends_of_equal_bins(columns.n_present[column_of_edge], bins_below, np.repeat(n_bins, n_edges))

    # The value below an edge is the highest that differs from the one above it, and so is at most a run away.
    steps_back = np.arange(LONGEST_RUN + 1)[:, None]
    values = fetch(columns, column_of_edge, np.maximum(rows_above - steps_back, 0), kernels)
    above = values[0]
    below = np.where(values < above, values, -np.inf).max(axis=0)
    return Ragged(edges_between(below, above), starts_of(n_edges))


def fetch(sorted_columns: SortedColumns, columns: HostArray, rows: HostArray, kernels: Kernels) -> HostArray:
    """The values at these columns and rows, which broadcast. Seen as one long column, all come in a single call."""
    values = sorted_columns.values
    cells = columns * values.shape[1] + rows
    if cells.size == 0:
        return np.empty(cells.shape)
    all_cells = array_namespace(values).reshape(values, (-1, 1))
    return to_host(kernels.take_rows(all_cells, cells.ravel())).reshape(cells.shape)
