"""Histograms: the count, gradient and hessian of a node's rows, summed for each cell of `kernels/cells.py`.

One node's histogram is int64 as [channel, cell]. The sums are of whole numbers, so their order does not matter.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from array_api_compat import array_namespace

from gpuboost.array_types import Array, HostArray
from gpuboost.kernels.arrays import convert_like
from gpuboost.kernels.binned import BinLayout
from gpuboost.kernels.blocks import spans
from gpuboost.kernels.cells import NO_CELL, TOTAL_CELL, CellLayout
from gpuboost.kernels.portable.scatter import sum_by_key
from gpuboost.kernels.ragged import Ragged, starts_of

# The channels.
COUNT = 0
GRADIENT = 1
HESSIAN = 2
N_CHANNELS = 3

CELLS_AT_ONCE = 1 << 16  # Enough that small nodes take few calls, and few enough that temporaries stay in the cache.
MOST_FEATURES_AT_ONCE = 512  # A feature's sums are below 2**53, so a running sum over this many fits in int64.
FEWEST_ROWS_PER_SUM = 4  # Each block of rows makes a whole new array of sums, so it should be larger than that.

# Applies a function to slices of the features, perhaps on several threads.
MapSlices = Callable[[Callable[[slice], Array], Sequence[slice]], list[Array]]


class TaskRows(NamedTuple):
    """The rows that a wave sums, with an entry for each draw of each. A task is one node's histogram."""

    n_tasks: int
    rows: Array
    task: Array
    derivatives: list[Array]  # the scaled and rounded gradients, and then the hessians unless they are all 1


class EntryCells(NamedTuple):
    """The entries that have cells, by row, on the device."""

    cells: Array  # [entry]
    starts: Array  # [row and one more]

    @classmethod
    def of(cls, entries: Ragged, layout: CellLayout, like: Array) -> "EntryCells":
        cells = layout.cell_of_bin[entries.values]
        has_cell = cells != NO_CELL
        return cls(convert_like(cells[has_cell], like), convert_like(starts_of(has_cell)[entries.starts], like))


def sum_channels(keys: Array, derivatives: list[Array], n_keys: int) -> Array:
    """Count the keys and sum their derivatives, as [channel, key]."""
    sums = sum_by_key(keys, [None, *derivatives], n_keys)
    has_constant_hessian = len(derivatives) == 1
    if has_constant_hessian:
        sums.append(sums[COUNT])
    return array_namespace(keys).stack(sums)


def sum_sparse_cells(entries: EntryCells, n_cells: int, listed: TaskRows) -> Array:
    """The tasks' totals and sparse cells, as [channel, task, cell]."""
    xp = array_namespace(listed.rows)
    n_keys = listed.n_tasks * n_cells
    task_starts = listed.task * n_cells
    sums = sum_channels(task_starts + TOTAL_CELL, listed.derivatives, n_keys)
    if entries.cells.shape[0] and listed.rows.shape[0]:
        # The listed rows' entries are laid end to end, and each place there finds the draw that it belongs to.
        first_entries = xp.take(entries.starts, listed.rows)
        lengths = xp.take(entries.starts, listed.rows + 1) - first_entries
        stops = xp.cumulative_sum(lengths)
        entry_less_place = first_entries - (stops - lengths)
        for block in spans(int(stops[-1]), max(CELLS_AT_ONCE, FEWEST_ROWS_PER_SUM * n_keys)):
            places = xp.arange(block.start, block.stop, dtype=xp.int64, device=stops.device)
            draws = xp.searchsorted(stops, places, side="right")
            cells = xp.astype(xp.take(entries.cells, xp.take(entry_less_place, draws) + places), xp.int64)
            derivatives = [xp.take(values, draws) for values in listed.derivatives]
            sums = sums + sum_channels(xp.take(task_starts, draws) + cells, derivatives, n_keys)
    return xp.reshape(sums, (N_CHANNELS, listed.n_tasks, n_cells))


def sum_dense_cells(
    codes: Array, layout: BinLayout, features: HostArray, listed: TaskRows, map_slices: MapSlices
) -> list[Array]:
    """The cells of these dense features, in parts that are each [channel, task, cell]."""
    xp = array_namespace(codes)
    n_rows = listed.rows.shape[0]

    def sum_features(group: slice) -> Array:
        own_features = features[group]
        starts = starts_of(layout.n_value_bins[own_features] + 1)
        n_cells = int(starts[-1])
        first_cells = convert_like(starts[:-1, None], codes)
        rows_at_once = max(CELLS_AT_ONCE, FEWEST_ROWS_PER_SUM * listed.n_tasks * n_cells // len(own_features))
        # A worker of a distributed fit may have none of the tasks' rows, and must still give histograms of zeros.
        blocks = list(spans(n_rows, rows_at_once)) if n_rows else [slice(0, 0)]
        sums = 0
        for block in blocks:
            keys = read_bins(codes, layout, own_features, listed.rows[block]) + first_cells
            keys += listed.task[block] * n_cells
            derivatives = [xp.reshape(xp.broadcast_to(each[block], keys.shape), (-1,)) for each in listed.derivatives]
            sums = sums + sum_channels(xp.reshape(keys, (-1,)), derivatives, listed.n_tasks * n_cells)
        return xp.reshape(sums, (N_CHANNELS, listed.n_tasks, n_cells))

    features_at_once = min(CELLS_AT_ONCE // max(n_rows, 1), MOST_FEATURES_AT_ONCE)
    return map_slices(sum_features, list(spans(len(features), features_at_once)))


def read_bins(codes: Array, layout: BinLayout, features: HostArray, rows: Array) -> Array:
    """The rows' bins within these dense features, as int64 [feature, row]. The last is that of missing values."""
    xp = array_namespace(codes)
    own_codes = xp.stack([xp.take(codes[position, :], rows) for position in layout.dense_positions[features].tolist()])
    last_bins = convert_like(layout.n_value_bins[features, None].astype(np.uint8), codes)
    return xp.astype(xp.minimum(own_codes, last_bins), xp.int64)
