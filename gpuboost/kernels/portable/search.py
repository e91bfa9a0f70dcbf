"""The best split of each node, from its histogram."""

from typing import Any, NamedTuple

import numpy as np
from array_api_compat import array_namespace

from gpuboost.array_types import Array, HostArray
from gpuboost.exact.reductions import any_true, count_true, first_largest
from gpuboost.kernels.arrays import convert_like, to_host
from gpuboost.kernels.records import LAST_VALUE_BIN, N_BINS, Split, pack_sets


class Rules(NamedTuple):
    """What a search needs besides histograms."""

    settings: Any
    tree_state: Any
    usable: HostArray  # [node, feature]
    nodes: HostArray  # [node]
    monotone: HostArray  # [feature]


def step_and_quality(gradient: Array, weight: Array, rules: Rules) -> tuple[Array, Array]:
    """The best allowed step for sums as [node, feature, bin], and twice what it takes off the loss."""
    xp, l1 = array_namespace(gradient), float(rules.settings.l1)
    lower, upper = (convert_like(rules.nodes[name][:, None, None], gradient) for name in ("lower", "upper"))
    gradient = gradient * (1.0 / float(rules.tree_state["gradient_scale"]))
    excess = gradient - xp.where(gradient > l1, l1, xp.where(gradient < -l1, -l1, gradient))
    step = xp.minimum(xp.maximum(-excess / xp.where(weight > 0, weight, 1.0), lower), upper)
    return step, -((2.0 * gradient + weight * step) * step + 2.0 * l1 * xp.abs(step))


def rank_splits(left: Array, total: Array, rules: Rules) -> Array:
    """Rank the splits whose left sums are [count, gradient, hessian] along axis 0; −1 if not allowed.

    Within a node the rank orders splits as the gain does, without the gain's cancelling subtraction.
    """
    xp, (settings, tree_state, *_), right = array_namespace(left), rules, total - left
    allowed = (xp.minimum(left[0, ...], right[0, ...]) >= int(settings.min_samples_leaf)) & (
        xp.minimum(left[2, ...], right[2, ...]) >= int(tree_state["min_hessian"])
    )
    unit, l2 = 1.0 / float(tree_state["hessian_scale"]), float(settings.l2)
    gradients = [xp.astype(each[1, ...], xp.float64) for each in (left, right, total)]
    weights = [xp.astype(each[2, ...], xp.float64) * unit + l2 for each in (left, right, total)]
    if settings.constrained:
        steps, qualities = zip(*map(step_and_quality, gradients, weights, [rules] * 3), strict=True)
        in_order = convert_like(rules.monotone[:, None].astype(float), left) * (steps[1] - steps[0]) >= 0
        return xp.where(allowed & in_order, qualities[0] + qualities[1] - qualities[2], -1.0)
    gap = gradients[0] * weights[1] - gradients[1] * weights[0]
    return xp.where(allowed, gap * gap / xp.where(allowed, weights[0] * weights[1], 1.0), -1.0)


def order_levels(histograms: Array, total: Array, smoothing: float) -> Array:
    """The bins by rising gradient ratio, shrunk towards the node's own. Ties keep their order."""
    xp = array_namespace(histograms)
    sums, total = xp.astype(histograms, xp.float64), xp.astype(total, xp.float64)
    count, gradient, hessian = (xp.where(total[k, ...] == 0, float(k != 1), total[k, ...]) for k in range(3))
    centred = sums[1, ...] - sums[2, ...] * (gradient / hessian)
    ratio = centred / (sums[2, ...] + (hessian / count * smoothing + 1.0))
    return xp.argsort(ratio + 0.0, axis=2, stable=True)  # adding 0 removes −0, which some sorts put first


def pick(array: Array, positions: HostArray) -> HostArray:
    """From [channel, node, ...], each node's entries at flat positions, which are [node, ...]."""
    xp = array_namespace(array)
    flat, n_nodes = xp.reshape(array, (array.shape[0], -1)), len(positions)
    places = (positions.T + np.arange(n_nodes) * (flat.shape[1] // n_nodes)).T
    return to_host(xp.take(flat, convert_like(places.ravel(), array), axis=1)).reshape(-1, *places.shape)


def first_best(ranks: Array) -> tuple[HostArray, tuple[HostArray, ...]]:
    """For ranks as [node, feature, ...], a Split with each node's rank and feature, and its other indices."""
    xp = array_namespace(ranks)
    best = to_host(first_largest(xp.reshape(ranks, (ranks.shape[0], -1))))
    feature, *others = np.unravel_index(best, ranks.shape[1:])
    splits = np.zeros(len(best), Split.struct)
    splits["split_score"], splits["feature"] = pick(ranks[None, ...], best)[0], feature
    return splits, tuple(others)


def best_thresholds(histograms: Array, rules: Rules) -> HostArray:
    """Return a Split for each node, whose `feature` is a position in the histogram.

    `histograms` is [channel, node, feature, bin], with missing values in the last bin.
    The first best split wins: lowest feature, lowest bin, missing values on the right.
    """
    xp = array_namespace(histograms)
    missing = histograms[..., -1:]
    below = xp.cumulative_sum(histograms[..., :-1], axis=3)
    total = below[:, :, :1, -1:] + missing[:, :, :1, :]
    occupied = (histograms[0, :, :, :-1] > 0) & convert_like(rules.usable[:, :, None], histograms)
    ranks = [xp.where(occupied, rank_splits(below, total, rules), -1.0)]
    if any_true(missing[0, ...] > 0):
        ranks.append(xp.where(occupied, rank_splits(below + missing, total, rules), -1.0))
    splits, (last_bin, missing_left) = first_best(xp.stack(ranks, axis=3))

    missing_sums, count = pick(missing, splits["feature"]), to_host(total[0, :, 0, 0])
    left = pick(below, splits["feature"] * below.shape[3] + last_bin) + missing_sums * missing_left
    splits["left_count"], splits["left_gradient"], splits["left_hessian"] = left
    # Values that training never brought to the node: a missing one follows the larger child, and a larger
    # one stays with the other values when only missing ones go right.
    splits["missing_left"] = np.where(missing_sums[0] > 0, missing_left, 2 * left[0] >= count)
    only_missing_go_right = (missing_left == 0) & (left[0] + missing_sums[0] == count)
    splits["bin"] = np.where(only_missing_go_right, LAST_VALUE_BIN, last_bin)
    return splits


def best_subsets(histograms: Array, rules: Rules) -> HostArray:
    """The same for categorical features, among which "missing" is a level like any other."""
    xp, width, (settings, tree_state, *_) = array_namespace(histograms), histograms.shape[3], rules
    total = xp.sum(histograms[:, :, :1, :], axis=3, keepdims=True)
    order = order_levels(histograms, total, float(settings.category_smoothing))
    ordered = xp.take_along_axis(histograms, xp.broadcast_to(order, histograms.shape), axis=3)
    below = xp.cumulative_sum(ordered, axis=3)
    occupied = (ordered[0, ...] > 0) & convert_like(rules.usable[:, :, None], histograms)
    n_levels = xp.astype(count_true(occupied, axis=2), xp.float64)[:, :, None]
    weight = xp.astype(total[2, ...], xp.float64) * (1.0 / float(tree_state["hessian_scale"])) + 2.0 * float(
        settings.l2
    )
    penalty = xp.where(n_levels > 2, n_levels - 2, 0.0) * float(settings.category_penalty)
    noise = float(tree_state["noise"]) * (1.0 if settings.constrained else weight)  # as a rank
    ranks = rank_splits(below, total, rules) - penalty * noise
    splits, (last,) = first_best(xp.where(occupied, ranks, -1.0))

    left = pick(below, splits["feature"] * width + last)
    splits["left_count"], splits["left_gradient"], splits["left_hessian"] = left
    own_bins = splits["feature"][:, None] * width + np.arange(width)
    goes_left = np.argsort(pick(order[None, ...], own_bins)[0], axis=1) <= last[:, None]
    present = pick(histograms[:1, ...], own_bins)[0] > 0
    # A level that training never brought to the node goes where missing values go.
    missing_left = np.where(present[:, -1], goes_left[:, -1], 2 * left[0] >= to_host(total[0, :, 0, 0]))
    members = np.repeat(missing_left[:, None], N_BINS, axis=1)
    members[:, : width - 1] = np.where(present, goes_left, missing_left[:, None])[:, :-1]
    splits["missing_left"], splits["categorical"], splits["left_bins"] = missing_left, 1, pack_sets(members)
    return splits
