"""The best split of each node, from its histogram.

Both searches work alike. They put a feature's bins in an order, take running sums along it, and so have the left
child of every possible split. `split_rules.py` scores all of those at once, and the first of the highest scores wins.
So a tie goes to the lowest `tie_rank`, then to the lowest bin, and then to missing values on the right. At a node
with random splits, only one drawn place in each feature's order is a candidate.

Histograms are [channel, node, feature, bin], with missing values in the last bin. Each search returns a `Split` for
each node, whose `feature` is a position in the histograms. Its score is below zero if no split is allowed.
"""

import numpy as np
from array_api_compat import array_namespace

from gpuboost.array_types import Array, HostArray
from gpuboost.exact.reductions import any_true, count_true, first_largest
from gpuboost.kernels.arrays import convert_like, to_host
from gpuboost.kernels.portable.histograms import COUNT, GRADIENT, HESSIAN
from gpuboost.kernels.portable.split_rules import (
    SplitContext,
    category_order_key,
    category_penalty,
    centre_threshold,
    draw_cut,
    draw_threshold,
    first_in_ties,
    groups_are_large_enough,
    has_random_splits,
    missing_goes_left,
    split_score,
    tie_rank,
)
from gpuboost.kernels.records import LAST_VALUE_BIN, N_BINS, Split, pack_sets
from gpuboost.kernels.split_rules import NO_SPLIT


def search_thresholds(histograms: Array, context: SplitContext) -> HostArray:
    """For numeric features. A split sends the bins up to some last one left, and missing values to either side."""
    xp = array_namespace(histograms)
    value_bins = histograms[..., :-1]
    missing_bin = histograms[..., -1:]
    left = xp.cumulative_sum(value_bins, axis=3)
    total = left[:, :, :1, -1:] + missing_bin[:, :, :1, :]  # Any feature's bins add up to the node.

    is_candidate = find_candidates(value_bins, context)
    if context.settings.random_node_limit:
        is_candidate = keep_drawn(is_candidate, mark_drawn_thresholds(histograms, context), context)
    if any_true(missing_bin[COUNT, ...] > 0):
        has_all_values = left[COUNT, ...] == left[COUNT, :, :, -1:]
        scores_by_side = [
            split_score(left, total, context, parts_off_missing=has_all_values),
            split_score(left + missing_bin, total, context),
        ]
    else:
        scores_by_side = [split_score(left, total, context)]
    # The scores are [node, feature, bin, missing values right or left].
    scores = xp.stack([xp.where(is_candidate, of_side, NO_SPLIT) for of_side in scores_by_side], axis=3)
    best_score, (feature, last_bin, missing_left) = first_best(scores, context)

    missing_sums = fetch(missing_bin, feature)
    left_sums = fetch(left, feature * left.shape[3] + last_bin) + missing_sums * missing_left
    splits = make_splits(best_score, feature, left_sums)

    if context.settings.is_forest:
        last_bin = centre_in_gaps(value_bins, feature, last_bin, context)

    # A split must also place the values that training never brought to the node: missing ones, and larger ones.
    node_count = to_host(total[COUNT, :, 0, 0])
    has_missing = missing_sums[COUNT] > 0
    splits["missing_left"] = np.where(has_missing, missing_left, missing_goes_left(left_sums[COUNT], node_count))
    only_missing_go_right = (missing_left == 0) & (left_sums[COUNT] + missing_sums[COUNT] == node_count)
    splits["bin"] = np.where(only_missing_go_right, LAST_VALUE_BIN, last_bin)
    return splits


def centre_in_gaps(value_bins: Array, feature: HostArray, last_bin: HostArray, context: SplitContext) -> HostArray:
    """By node, its threshold's bin after `centre_threshold`. A random one stays, and so does one after all values."""
    bins = np.arange(value_bins.shape[3])
    has_rows = fetch(value_bins[COUNT : COUNT + 1, ...], feature[:, None] * len(bins) + bins)[0] > 0
    goes_right = has_rows & (bins > last_bin[:, None])
    moves = goes_right.any(axis=1) & ~has_random_splits(context.settings, context.nodes)
    return np.where(moves, centre_threshold(last_bin, goes_right.argmax(axis=1)), last_bin)


def search_subsets(histograms: Array, context: SplitContext) -> HostArray:
    """For categorical features. A split sends the first few categories left, by `category_order_key`.

    A bin is a category, and "missing" is one like any other. Those with equal keys keep the order of their bins.
    """
    xp = array_namespace(histograms)
    n_bins = histograms.shape[3]
    total = xp.sum(histograms[:, :, :1, :], axis=3, keepdims=True)
    keys = category_order_key(histograms, total, context.settings)
    order = xp.argsort(keys, axis=2, stable=True)
    sorted_bins = xp.take_along_axis(histograms, xp.broadcast_to(order, histograms.shape), axis=3)
    left = xp.cumulative_sum(sorted_bins, axis=3)

    is_candidate = find_candidates(sorted_bins, context)
    n_categories = xp.astype(count_true(is_candidate, axis=2), xp.float64)[:, :, None]
    if context.settings.random_node_limit:
        is_candidate = keep_drawn(is_candidate, mark_drawn_cuts(is_candidate, context), context)
    scores = split_score(left, total, context) - category_penalty(n_categories, total, context)
    is_allowed = is_candidate & groups_are_large_enough(n_categories, left, total, context.settings)
    best_score, (feature, last_place) = first_best(xp.where(is_allowed, scores, NO_SPLIT), context)

    left_sums = fetch(left, feature * n_bins + last_place)
    splits = make_splits(best_score, feature, left_sums)

    bins_of_feature = feature[:, None] * n_bins + np.arange(n_bins)
    place_of_bin = np.argsort(fetch(order[None, ...], bins_of_feature)[0], axis=1)
    goes_left = place_of_bin <= last_place[:, None]
    has_rows = fetch(histograms[COUNT : COUNT + 1, ...], bins_of_feature)[0] > 0
    default_left = missing_goes_left(left_sums[COUNT], to_host(total[COUNT, :, 0, 0]))
    set_subsets(splits, goes_left, has_rows, default_left)
    return splits


def set_subsets(splits: HostArray, goes_left: HostArray, has_rows: HostArray, default_left: HostArray) -> None:
    """Give categorical splits their sets. A category that training never brought to the node goes with missing values.

    `goes_left` and `has_rows` are [node, bin]. `default_left` is [node], for nodes without missing values.
    """
    n_value_bins = goes_left.shape[1] - 1
    missing_left = np.where(has_rows[:, -1], goes_left[:, -1], default_left)
    code_goes_left = np.repeat(missing_left[:, None], N_BINS, axis=1)
    code_goes_left[:, :n_value_bins] = np.where(has_rows, goes_left, missing_left[:, None])[:, :n_value_bins]
    splits["categorical"] = 1
    splits["missing_left"] = missing_left
    splits["left_bins"] = pack_sets(code_goes_left)


def find_candidates(bins: Array, context: SplitContext) -> Array:
    """As [node, feature, bin], whether a bin may be the last that goes left. An empty one would repeat a split."""
    return (bins[COUNT, ...] > 0) & convert_like(context.may_use[:, :, None], bins)


def mark_drawn_thresholds(histograms: Array, context: SplitContext) -> Array:
    """As [node, feature, value bin], whether the feature's random split lies after the bin."""
    xp = array_namespace(histograms)
    has_rows = histograms[COUNT, :, :, :-1] > 0
    n_value_bins = has_rows.shape[2]
    bins = convert_like(np.arange(n_value_bins), histograms)
    first_bin = to_host(xp.min(xp.where(has_rows, bins, n_value_bins), axis=2))
    last_bin = to_host(xp.max(xp.where(has_rows, bins, 0), axis=2))
    has_missing = to_host(histograms[COUNT, :, :, -1]) > 0
    drawn_bin = draw_threshold(context, first_bin, last_bin, has_missing)
    return bins == convert_like(drawn_bin[:, :, None], histograms)


def mark_drawn_cuts(has_rows: Array, context: SplitContext) -> Array:
    """As [node, feature, place in the categories' order], whether the feature's random split lies after the place."""
    xp = array_namespace(has_rows)
    n_categories_so_far = xp.cumulative_sum(xp.astype(has_rows, xp.int64), axis=2)
    n_left = draw_cut(context, to_host(n_categories_so_far[:, :, -1]) - 1) + 1
    return has_rows & (n_categories_so_far == convert_like(n_left[:, :, None], n_categories_so_far))


def keep_drawn(is_candidate: Array, is_drawn: Array, context: SplitContext) -> Array:
    """The candidates as [node, feature, bin], with the drawn ones in their place at the nodes with random splits."""
    xp = array_namespace(is_candidate)
    is_random = convert_like(has_random_splits(context.settings, context.nodes)[:, None, None], is_candidate)
    may_use = convert_like(context.may_use[:, :, None], is_candidate)
    return xp.where(is_random, is_drawn & may_use, is_candidate)


def keep_winning_feature(scores: Array, context: SplitContext) -> Array:
    """Scores as [node, feature, entry], with NO_SPLIT for all features but each node's best, or its first of such."""
    xp = array_namespace(scores)
    highest = to_host(xp.max(scores, axis=2))
    ranks = tie_rank(context.features, first_in_ties(context.settings, context.nodes)[:, None])
    winner = np.lexsort((ranks, -highest))[:, :1]
    is_winner = np.arange(len(context.features)) == winner
    return xp.where(convert_like(is_winner[:, :, None], scores), scores, NO_SPLIT)


def first_best(scores: Array, context: SplitContext) -> tuple[HostArray, tuple[HostArray, ...]]:
    """For scores as [node, feature, ...], each node's highest, and its index along each further axis."""
    xp = array_namespace(scores)
    n_nodes = scores.shape[0]
    contenders = scores
    if context.settings.is_forest:  # Otherwise the features' own order is that of their ranks.
        contenders = keep_winning_feature(xp.reshape(scores, (*scores.shape[:2], -1)), context)
    position = to_host(first_largest(xp.reshape(contenders, (n_nodes, -1))))
    best_score = fetch(scores[None, ...], position)[0]
    return best_score, np.unravel_index(position, scores.shape[1:])


def fetch(array: Array, positions: HostArray) -> HostArray:
    """Bring some entries of an array as [channel, node, ...] to the host, for every channel.

    `positions` is [node] or [node, entry], and counts through the node's own entries as if they were flat.
    """
    xp = array_namespace(array)
    n_nodes = len(positions)
    by_channel = xp.reshape(array, (array.shape[0], -1))
    node_starts = np.arange(n_nodes) * (by_channel.shape[1] // n_nodes)
    flat_positions = (positions.T + node_starts).T
    entries = xp.take(by_channel, convert_like(flat_positions.ravel(), array), axis=1)
    return to_host(entries).reshape(-1, *positions.shape)


def make_splits(score: HostArray, feature: HostArray, left_sums: HostArray) -> HostArray:
    """`Split` records with the fields that thresholds and subsets share. `left_sums` is [channel, node]."""
    splits = np.zeros(len(score), Split.struct)
    splits["split_score"] = score
    splits["feature"] = feature
    splits["left_count"] = left_sums[COUNT]
    splits["left_gradient"] = left_sums[GRADIENT]
    splits["left_hessian"] = left_sums[HESSIAN]
    return splits
