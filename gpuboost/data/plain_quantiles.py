"""A short cut to the edges of `quantiles.py`, which most continuous features can take.

A sorted column is plain if it has no sentinel, and no value has more than half a bin's rows. Its edges then follow from
a few values at its ends and beside its quantiles, and only those leave the device.
"""

import numpy as np
from array_api_compat import array_namespace

from gpuboost.array_types import HostArray
from gpuboost.data.quantiles import NO_EDGES, ColumnEdges, edges_between, ends_of_equal_bins, spare_edges
from gpuboost.data.sentinels import HEAVY_FACTOR, MOST_NEGATIVE_SENTINELS, N_NEIGHBOURS, WIDE_FACTOR, guard_edges
from gpuboost.kernels.arrays import to_host
from gpuboost.kernels.protocol import Kernels, Smoothness, SortedColumns

LONGEST_RUN = HEAVY_FACTOR - 1  # A value with more rows may be heavy.
MOST_NEGATIVE_SENTINEL_ROWS = MOST_NEGATIVE_SENTINELS * LONGEST_RUN
N_END_ROWS = (N_NEIGHBOURS + 1) * LONGEST_RUN  # They hold all distinct values that a guard goes by.
SAFE_WIDE_FACTOR = 0.99 * WIDE_FACTOR  # It allows for the rounding of float32. Ties only shorten the spans.
NO_GAPS = np.empty(0, np.intp)


def plain_edges(columns: SortedColumns, kernels: Kernels, max_bins: int, needs_guards: bool) -> dict[int, ColumnEdges]:
    """By column: the edges of the plain ones, as `edges_of_rows` would give them."""
    plain = find_plain_columns(columns, kernels, max_bins)
    guards = find_guards(columns, plain, kernels, max_bins) if needs_guards else dict.fromkeys(plain, NO_EDGES)

    # The value below an edge is the highest that differs from the one above it, and so is at most a run away.
    steps_back = np.arange(LONGEST_RUN + 1)[:, None]
    rows_by_column = {}
    for column in plain:
        rows_above = ends_of_equal_bins(columns.n_present[column], max_bins - len(guards[column]))
        rows_by_column[column] = np.maximum(rows_above - steps_back, 0)

    found = {}
    for column, values in fetch(columns, rows_by_column, kernels).items():
        above = values[0]
        below = np.where(values < above, values, -np.inf).max(axis=0)
        quantiles = edges_between(below, above)
        found[column] = ColumnEdges(np.sort(np.append(quantiles, guards[column])), quantiles)
    return found


def find_plain_columns(columns: SortedColumns, kernels: Kernels, max_bins: int) -> list[int]:
    half_bins = columns.n_present // (2 * max_bins)
    is_plain = (half_bins > 0) & (columns.n_present >= N_END_ROWS)
    if is_plain.any():
        rule = Smoothness(np.clip(half_bins, 1, LONGEST_RUN), N_NEIGHBOURS, SAFE_WIDE_FACTOR)
        is_plain &= kernels.are_smooth(columns, rule)

    # Negative values may be sentinels if there are some, but none beyond the rows that sentinels could have.
    rows_by_column = dict.fromkeys(np.flatnonzero(is_plain).tolist(), np.array([0, MOST_NEGATIVE_SENTINEL_ROWS]))
    low_values = fetch(columns, rows_by_column, kernels)
    return [column for column, (lowest, later) in low_values.items() if not lowest < 0 <= later]


def find_guards(columns: SortedColumns, plain: list[int], kernels: Kernels, max_bins: int) -> dict[int, HostArray]:
    """By column: its `guard_edges`. A plain column is one cluster, so only its two ends matter."""
    lowest_rows = np.arange(N_END_ROWS)
    end_rows = {
        column: np.append(lowest_rows, lowest_rows + columns.n_present[column] - N_END_ROWS) for column in plain
    }
    return {
        column: guard_edges(np.unique(ends), NO_GAPS)[: spare_edges(max_bins)]
        for column, ends in fetch(columns, end_rows, kernels).items()
    }


def fetch(columns: SortedColumns, rows_by_column: dict[int, HostArray], kernels: Kernels) -> dict[int, HostArray]:
    """By column: its values at these rows, in the same shape. Seen as one long column, all come in a single call."""
    if not rows_by_column:
        return {}
    n_rows = columns.values.shape[1]
    all_cells = array_namespace(columns.values).reshape(columns.values, (-1, 1))
    cells = [column * n_rows + rows.ravel() for column, rows in rows_by_column.items()]
    values = to_host(kernels.take_rows(all_cells, np.concatenate(cells)))
    parts = np.split(values, np.cumsum([len(each) for each in cells[:-1]], dtype=np.intp))
    return {
        column: part.reshape(rows.shape) for (column, rows), part in zip(rows_by_column.items(), parts, strict=True)
    }
