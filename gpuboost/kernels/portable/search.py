"""The best split of each node, from its histogram."""

from typing import Any

import numpy as np
from array_api_compat import array_namespace

from gpuboost.exact import Array, HostArray
from gpuboost.kernels.arrays import convert_like, to_host
from gpuboost.kernels.records import LAST_VALUE_BIN, SPLIT


def rank_splits(left: Array, total: Array, settings: Any, growth: Any) -> Array:
    """Rank the splits whose left sums are [count, gradient, hessian] along axis 0; −1 if not allowed.

    Within a node the rank orders splits as the gain does, without the gain's cancelling subtraction.
    """
    xp = array_namespace(left)
    right = total - left
    allowed = (xp.minimum(left[0, ...], right[0, ...]) >= int(settings["min_samples_leaf"])) & (
        xp.minimum(left[2, ...], right[2, ...]) >= int(growth["min_hessian"])
    )
    unit, l2 = 1.0 / float(growth["hessian_scale"]), float(settings["l2"])
    left_hessian = xp.astype(left[2, ...], xp.float64) * unit + l2
    right_hessian = xp.astype(right[2, ...], xp.float64) * unit + l2
    gap = (
        xp.astype(left[1, ...], xp.float64) * right_hessian
        - xp.astype(right[1, ...], xp.float64) * left_hessian
    )
    return xp.where(allowed, gap * gap / xp.where(allowed, left_hessian * right_hessian, 1.0), -1.0)


def best_splits(histograms: Array, usable: HostArray, settings: Any, growth: Any) -> HostArray:
    """Return a SPLIT for each node, whose `feature` is a position in the histogram.

    `histograms` is [channel, node, feature, bin], with missing values in the last bin, and `usable` is
    [node, feature]. The first best split wins: lowest feature, lowest bin, missing values on the right.
    """
    xp = array_namespace(histograms)
    _, n_nodes, n_features, width = histograms.shape
    missing = histograms[..., -1:]
    below = xp.cumulative_sum(histograms[..., :-1], axis=3)
    total = below[:, :, :1, -1:] + missing[:, :, :1, :]
    occupied = (histograms[0, :, :, :-1] > 0) & convert_like(usable[:, :, None], histograms)
    ranks = [xp.where(occupied, rank_splits(below, total, settings, growth), -1.0)]
    if bool(xp.any(missing[0, ...] > 0)):
        ranks.append(xp.where(occupied, rank_splits(below + missing, total, settings, growth), -1.0))
    flat_ranks = xp.reshape(xp.stack(ranks, axis=3), (n_nodes, -1))
    best = to_host(xp.argmax(flat_ranks, axis=1))
    feature, last_bin, missing_left = np.unravel_index(best, (n_features, width - 1, len(ranks)))

    def pick(array: Array, positions: HostArray) -> HostArray:
        """From [channel, node, ...], each node's entry at a flat position."""
        flat = xp.reshape(array, (array.shape[0], -1))
        positions = positions + np.arange(n_nodes) * (flat.shape[1] // n_nodes)
        return to_host(xp.take(flat, convert_like(positions, array), axis=1))

    missing_sums, count = pick(missing, feature), to_host(total[0, :, 0, 0])
    left = pick(below, feature * (width - 1) + last_bin) + missing_sums * missing_left
    splits = np.zeros(n_nodes, SPLIT)
    splits["rank"], splits["feature"] = pick(flat_ranks[None, ...], best)[0], feature
    splits["left_count"], splits["left_gradient"], splits["left_hessian"] = left
    # Values that training never brought to the node: a missing one follows the larger child, and a larger
    # one stays with the other values when only missing ones go right.
    splits["missing_left"] = np.where(missing_sums[0] > 0, missing_left, 2 * left[0] >= count)
    splits["bin"] = np.where(
        (missing_left == 0) & (left[0] + missing_sums[0] == count), LAST_VALUE_BIN, last_bin
    )
    return splits
