"""The rules that decide a split, each applied to whole arrays at once.

The same rules stand under the same names in `kernels/split_rules.py`, for one split at a time, and in
`kernels/cuda/split_rules.cu`. A change to a rule is made in all three, with the same floating-point operations in the
same order. `kernels/split_rules.py` also derives the split score from the usual gain.

Four rules have no array form. `leaf_step`, `bound_children` and `split_gain` apply once to a node, so the portable
kernels get them through `kernels/tree_builder.py`. In place of `is_better_split`, a scan takes the first of the
highest scores, with `first_best` in `search.py`.

"Sums" are int64 arrays as [channel, node, feature, bin], whose channels are COUNT, GRADIENT and HESSIAN. A node's own
sums, `total`, are [channel, node, 1, 1]. Gradients and hessians in them are scaled and rounded; see `TreeState`.
"""

from typing import NamedTuple

import numpy as np
from array_api_compat import array_namespace

from gpuboost.array_types import Array, HostArray
from gpuboost.exact.hashing import RANDOM_CUT, RANDOM_NODE, derive_key, shuffle
from gpuboost.kernels.arrays import convert_like
from gpuboost.kernels.portable.histograms import COUNT, GRADIENT, HESSIAN
from gpuboost.kernels.records import (
    FEW_CATEGORIES,
    MISSING_BIN,
    N_BINS,
    Node,
    RecordArray,
    Settings,
    Split,
    TreeState,
    unpack_sets,
)
from gpuboost.kernels.split_rules import AFTER_ALL_FEATURES, NO_SPLIT


class SplitContext(NamedTuple):
    """What the rules need to know besides the sums, for the nodes and features that are searched together."""

    settings: Settings
    tree_state: TreeState
    nodes: RecordArray[Node]
    features: HostArray  # [feature]: its number among all of the fit's
    monotone: HostArray  # [feature]: −1, 0 or 1
    may_use: HostArray  # [node, feature]: whether `may_interact` and `is_within_draw` both hold


# Which features a node may split on


def may_interact(
    nodes: RecordArray[Node],
    splits: RecordArray[Split],
    interaction_sets: HostArray,
    searched: HostArray,
    features: HostArray,
) -> HostArray:
    """As [searched node, feature], whether one interaction set has the feature and all those on the node's path.

    `searched` has numbers of `nodes`, which is the tree so far. `interaction_sets` is [any feature, word].
    """
    is_allowed = np.ones((len(searched), len(features)), bool)
    has_constraints = interaction_sets.shape[1] > 0
    if has_constraints:
        sets_of_feature = interaction_sets[features]
        for index, node in enumerate(searched.tolist()):
            sets_of_path = np.bitwise_and.reduce(interaction_sets[features_above(node, nodes, splits)], axis=0)
            is_allowed[index] = (sets_of_feature & sets_of_path).any(axis=1)
    return is_allowed


def is_within_draw(settings: Settings, nodes: RecordArray[Node], draw_positions: HostArray) -> HostArray:
    """As [node, feature], whether the node's draw gets as far as the feature that the round drew at that position.

    A node shuffles the round's features by the hash of its path, and takes the first `node_features` of those that
    `may_interact` allows. So it may split on a feature for which both rules hold.
    """
    if settings.node_features == settings.tree_features:
        return np.ones((len(nodes), len(draw_positions)), bool)
    places = shuffle(nodes["path_hash"][:, None], draw_positions, settings.tree_features)
    return places < settings.node_features + nodes["n_passed_over"][:, None]


def features_above(node: int, nodes: RecordArray[Node], splits: RecordArray[Split]) -> list[int]:
    """The features that a node's ancestors split on."""
    features = []
    while node != 0:
        node = nodes[node].parent
        features.append(splits[node].feature)
    return features


# Which splits a feature offers


def has_random_splits(settings: Settings, nodes: RecordArray[Node]) -> HostArray:
    """As [node], whether each feature offers the node one random split, and not its best."""
    return derive_key(nodes["path_hash"], RANDOM_NODE, 0) < settings.random_node_limit


def draw_cut(context: SplitContext, n_cuts: HostArray) -> HostArray:
    """As [node, feature], which of its `n_cuts` cuts the feature offers, counted from 0. Without any, it is 0."""
    draws = derive_key(context.nodes["path_hash"][:, None], RANDOM_CUT, context.features.astype(np.int64))
    return draws % np.maximum(n_cuts, 1)


def draw_threshold(
    context: SplitContext, first_bin: HostArray, last_bin: HostArray, has_missing: HostArray
) -> HostArray:
    """As [node, feature], the bin after which a numeric feature offers its random split.

    `first_bin` and `last_bin` are the node's outermost occupied value bins. The drawn one may be empty, so that
    thresholds spread over the gaps between the node's values. A cut after the last one parts off the missing values,
    and so counts only if there are some.
    """
    return first_bin + draw_cut(context, last_bin - first_bin + has_missing)


# How good a split is


def split_score(left: Array, total: Array, context: SplitContext, parts_off_missing: Array | bool = False) -> Array:
    """As [node, feature, bin], the score of each split whose left child has the sums `left`, or NO_SPLIT.

    The score orders a node's splits as their gains do. With G for a child's gradient and H for its hessian plus L2,
    it is (Gl·Hr − Gr·Hl)² / (Hl·Hr), which avoids the gain's subtraction of nearly equal terms. A split that
    `parts_off_missing` sends all other values left, so it is monotone whichever child has the higher step.
    """
    xp = array_namespace(left)
    right = total - left
    is_allowed = children_are_large_enough(left, right, context)
    if context.settings.constrained:
        gain, is_monotone = constrained_gain(left, right, total, context)
        return xp.where(is_allowed & (is_monotone | parts_off_missing), gain, NO_SPLIT)

    left_gradient = xp.astype(left[GRADIENT, ...], xp.float64)
    right_gradient = xp.astype(right[GRADIENT, ...], xp.float64)
    left_hessian = unscaled_hessian(left, context) + context.settings.l2
    right_hessian = unscaled_hessian(right, context) + context.settings.l2
    imbalance = left_gradient * right_hessian - right_gradient * left_hessian
    divisor = xp.where(is_allowed, left_hessian * right_hessian, 1.0)  # An empty child could make it zero.
    return xp.where(is_allowed, imbalance * imbalance / divisor, NO_SPLIT)


def children_are_large_enough(left: Array, right: Array, context: SplitContext) -> Array:
    xp = array_namespace(left)
    smaller_count = xp.minimum(left[COUNT, ...], right[COUNT, ...])
    smaller_hessian = xp.minimum(left[HESSIAN, ...], right[HESSIAN, ...])
    return (smaller_count >= context.settings.min_samples_leaf) & (smaller_hessian >= context.tree_state.min_hessian)


def unscaled_hessian(sums: Array, context: SplitContext) -> Array:
    xp = array_namespace(sums)
    return xp.astype(sums[HESSIAN, ...], xp.float64) * (1.0 / context.tree_state.hessian_scale)


def constrained_gain(left: Array, right: Array, total: Array, context: SplitContext) -> tuple[Array, Array]:
    """Each split's gain at the steps that L1 and the node's bounds allow, and whether they obey its direction.

    Such a step is not −G / H, so the shorter formula does not hold, and the gain itself serves as the score.
    """
    left_reduction, left_step = loss_reduction(left, context)
    right_reduction, right_step = loss_reduction(right, context)
    unsplit_reduction, _ = loss_reduction(total, context)
    direction = convert_like(context.monotone[:, None].astype(float), left)
    is_monotone = direction * (right_step - left_step) >= 0
    return left_reduction + right_reduction - unsplit_reduction, is_monotone


def loss_reduction(sums: Array, context: SplitContext) -> tuple[Array, Array]:
    """Twice what the best allowed step takes off these rows' penalised loss, and that step.

    For a plain Newton step, the reduction is G² / H.
    """
    xp = array_namespace(sums)
    l1 = context.settings.l1
    gradient = xp.astype(sums[GRADIENT, ...], xp.float64) * (1.0 / context.tree_state.gradient_scale)
    hessian = unscaled_hessian(sums, context) + context.settings.l2
    step = clip_step(newton_step(gradient, hessian, l1), context.nodes)
    loss_change = (2.0 * gradient + hessian * step) * step + 2.0 * l1 * xp.abs(step)
    return -loss_change, step


def newton_step(gradient: Array, hessian: Array, l1: float) -> Array:
    """−G / H, after L1 has moved the gradient G towards zero. The hessian H includes L2."""
    xp = array_namespace(gradient)
    absorbed_by_l1 = xp.where(gradient < -l1, -l1, gradient)
    absorbed_by_l1 = xp.where(gradient > l1, l1, absorbed_by_l1)
    divisor = xp.where(hessian > 0, hessian, 1.0)  # A child without a hessian is not allowed, whatever its step.
    return -(gradient - absorbed_by_l1) / divisor


def clip_step(step: Array, nodes: RecordArray[Node]) -> Array:
    """Steps as [node, feature, bin], within the bounds that `max_delta_step` and monotone splits above have set."""
    xp = array_namespace(step)
    lower = convert_like(nodes["lower"][:, None, None], step)
    upper = convert_like(nodes["upper"][:, None, None], step)
    return xp.minimum(xp.maximum(step, lower), upper)


# Categorical features


def category_order_key(histograms: Array, total: Array, settings: Settings) -> Array:
    """As [node, feature, bin], the key that sorts a feature's categories. A split sends the first few of them left.

    It is how far the category's G / H lies from the node's, as if it had `category_smoothing` more rows that are
    average for the node. So a rare category sorts near the middle.
    """
    xp = array_namespace(histograms)
    category_sums = xp.astype(histograms, xp.float64)
    node_sums = xp.astype(total, xp.float64)
    node_count = xp.where(node_sums[COUNT, ...] == 0, 1.0, node_sums[COUNT, ...])
    node_hessian = xp.where(node_sums[HESSIAN, ...] == 0, 1.0, node_sums[HESSIAN, ...])

    expected_gradient = category_sums[HESSIAN, ...] * (node_sums[GRADIENT, ...] / node_hessian)
    prior_hessian = node_hessian / node_count * settings.category_smoothing + 1.0  # The 1 rules out 0 / 0.
    key = (category_sums[GRADIENT, ...] - expected_gradient) / (category_sums[HESSIAN, ...] + prior_hessian)
    return key + 0.0  # This turns −0 into 0. Some sorts would put it first, and others see a tie.


def groups_are_large_enough(n_categories: Array, left: Array, total: Array, settings: Settings) -> Array:
    """As [node, feature, place], whether a split of categories leaves `min_samples_group` rows a side, or need not.

    A small group can be picked to fit noise. But with few categories there is little choice: one is set apart.
    """
    xp = array_namespace(left)
    smaller_count = xp.minimum(left[COUNT, ...], total[COUNT, ...] - left[COUNT, ...])
    return (n_categories <= FEW_CATEGORIES) | (smaller_count >= settings.min_samples_group)


def category_penalty(n_categories: Array, total: Array, context: SplitContext) -> Array:
    """What is taken off the scores of a feature that has `n_categories` in a node, both as [node, feature, 1].

    Sorting the categories finds some gain even in pure noise, and more with each category beyond two.
    """
    xp = array_namespace(total)
    settings = context.settings
    extra_categories = xp.where(n_categories > 2, n_categories - 2, 0.0)
    score_of_noise = context.tree_state.noise
    if not settings.constrained:
        # The noise is a gain, and here a unit of gain is H + 2·L2 units of score.
        score_of_noise = score_of_noise * (unscaled_hessian(total, context) + 2.0 * settings.l2)
    return extra_categories * settings.category_penalty * score_of_noise


# Which way a row goes


def first_in_ties(settings: Settings, nodes: RecordArray[Node]) -> HostArray:
    """As [node], the feature that wins any tie. In boosting it is the lowest, and a forest's node draws it."""
    return (nodes["path_hash"] * settings.n_features >> 32) * settings.is_forest


def tie_rank(features: HostArray, first_feature: HostArray) -> HostArray:
    """The lower rank wins a tie. The features rise from the first one, and those below it come last."""
    return np.where(features < first_feature, features + AFTER_ALL_FEATURES, features)


def centre_threshold(last_left_bin: HostArray, first_right_bin: HostArray) -> HostArray:
    """A forest's best threshold lies in the middle of the bins that are empty between its two sides."""
    return (last_left_bin + first_right_bin) // 2


def missing_goes_left(left_count: HostArray, node_count: HostArray) -> HostArray:
    """The side for missing values at a node whose training rows have none: the larger child, or the left of equals."""
    return 2 * left_count >= node_count


def bin_goes_left(splits: RecordArray[Split]) -> HostArray:
    """In a growing tree: whether each split sends each bin left, as [split, N_BINS]."""
    by_threshold = np.arange(N_BINS) <= splits["bin"][:, None]
    by_threshold[:, MISSING_BIN] = splits["missing_left"]
    by_subset = unpack_sets(splits["left_bins"])
    return np.where(splits["categorical"][:, None], by_subset, by_threshold)


def value_goes_left(
    values: Array, threshold: Array, missing_left: Array, set_start: Array | None, code_goes_left: Array
) -> Array:
    """In a fitted tree: whether each value goes left at its branch. A categorical value is its category's code.

    The other arguments are as in `Branches`, but the first three have an entry for each value, or one for all values.
    `set_start` may be None if no branch is categorical.
    """
    xp = array_namespace(values)
    is_missing = xp.isnan(values)
    goes_left = values <= threshold
    if set_start is not None:
        has_no_code = is_missing | (set_start == 0)
        code = xp.astype(xp.where(has_no_code, 0.0, values), xp.int64)
        goes_left = xp.where(set_start > 0, xp.take(code_goes_left, set_start + code), goes_left)
    return xp.where(is_missing, missing_left, goes_left)
