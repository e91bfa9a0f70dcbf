"""Histograms: the count, gradient and hessian of a node's rows, summed for each bin of each feature.

One node's histogram is int64 as [channel, feature, bin]. It has only as many bins as the feature with the most, and
the last of them is for missing values. The sums are of whole numbers, so their order does not matter.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from array_api_compat import array_namespace

from gpuboost.array_types import Array, HostArray
from gpuboost.kernels.arrays import convert_like
from gpuboost.kernels.blocks import spans
from gpuboost.kernels.portable.scatter import sum_by_key
from gpuboost.kernels.records import MISSING_BIN, N_BINS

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


def sum_histograms(codes: Array, features: HostArray, n_bins: int, listed: TaskRows, map_slices: MapSlices) -> Array:
    """The tasks' histograms as [channel, feature, task, bin]. `codes` is the binned matrix, as [feature, row]."""
    xp = array_namespace(codes)
    n_rows = listed.rows.shape[0]
    task_starts = listed.task * n_bins
    sums_per_feature = listed.n_tasks * n_bins
    rows_at_once = max(CELLS_AT_ONCE, FEWEST_ROWS_PER_SUM * sums_per_feature)
    # A worker of a distributed fit may have none of the tasks' rows, and must still give histograms of zeros.
    blocks = list(spans(n_rows, rows_at_once)) if n_rows else [slice(0, 0)]

    def sum_features(group: slice) -> Array:
        own_features = features[group].tolist()
        sums = 0
        for block in blocks:
            bins = read_bins(codes, own_features, listed.rows[block], n_bins)
            derivatives = [values[block] for values in listed.derivatives]
            sums = sums + sum_channels(task_starts[block] + bins, derivatives, sums_per_feature)
        return xp.reshape(sums, (N_CHANNELS, len(own_features), listed.n_tasks, n_bins))

    features_at_once = min(CELLS_AT_ONCE // max(n_rows, 1), MOST_FEATURES_AT_ONCE)
    groups = list(spans(len(features), features_at_once))
    return xp.concat(map_slices(sum_features, groups), axis=1)


def read_bins(codes: Array, features: list[int], rows: Array, n_bins: int) -> Array:
    """The rows' bins in a histogram, as int64 [feature, row]."""
    xp = array_namespace(codes)
    bins = xp.stack([xp.take(codes[feature, :], rows) for feature in features])
    if n_bins < N_BINS:
        # This moves MISSING_BIN, the highest code, to the histogram's last bin.
        bins = xp.minimum(bins, convert_like(np.array(n_bins - 1, np.uint8), codes))
    return xp.astype(bins, xp.int64)


def sum_channels(keys: Array, derivatives: list[Array], n_keys: int) -> Array:
    """Count the rows and sum their derivatives by feature and key, as [channel, feature × n_keys + key].

    `keys` is [feature, row], and each of `derivatives` is [row].
    """
    xp = array_namespace(keys)
    n_features = keys.shape[0]
    if n_features > 1:
        # With a range of keys for each feature, one call sums them all.
        keys = keys + convert_like(np.arange(n_features)[:, None] * n_keys, keys)
        derivatives = [xp.reshape(xp.broadcast_to(values, keys.shape), (-1,)) for values in derivatives]
    sums = sum_by_key(xp.reshape(keys, (-1,)), [None, *derivatives], n_features * n_keys)
    has_constant_hessian = len(derivatives) == 1
    if has_constant_hessian:
        sums.append(sums[COUNT])
    return xp.stack(sums)


def to_shared_layout(histogram: HostArray) -> HostArray:
    """One node's histogram as [feature, channel, code], which is how kernel sets compare and exchange them."""
    _, n_features, n_bins = histogram.shape
    by_code = np.zeros((n_features, N_CHANNELS, N_BINS), np.int64)
    by_bin = histogram.transpose(1, 0, 2)
    by_code[..., : n_bins - 1] = by_bin[..., :-1]
    by_code[..., MISSING_BIN] = by_bin[..., -1]
    return by_code


def from_shared_layout(sums: HostArray, n_bins: int) -> HostArray:
    """From [task, feature, channel, code], perhaps without hessians, to what `sum_histograms` returns."""
    has_constant_hessian = sums.shape[2] < N_CHANNELS
    channels = [COUNT, GRADIENT, COUNT if has_constant_hessian else HESSIAN]
    code_of_bin = [*range(n_bins - 1), MISSING_BIN]
    return sums[..., code_of_bin].transpose(2, 1, 0, 3)[channels]
