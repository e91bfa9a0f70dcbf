"""The scalar rules of a tree: which splits a node may take, which is best, what a leaf is worth, and where a row goes.

Each rule is a function of a few numbers or records. They run as plain Python, and the CPU kernels compile the same
text with Numba. `cuda/split_rules.cu` has the rules under the same names for a GPU, and `portable/split_rules.py` for
whole arrays. All three must round alike, so the order of floating-point operations is part of each rule.

Sums of gradients and hessians arrive as integers: each term was multiplied by a power of two, its tree's scale, and
rounded. A "step" is a leaf's value before the learning rate shrinks it.

The split score
---------------
Let g and h be a node's sums of gradients and hessians, gl, hl, gr and hr those of its children, and λ the L2 penalty.
With Hl = hl + λ and Hr = hr + λ, the usual gain of a split is

    gain = gl² / Hl + gr² / Hr − g² / (h + λ).

That subtracts large and nearly equal numbers, so rounding could decide between splits. Multiplying out shows that

    (gl² / Hl + gr² / Hr) × (Hl + Hr) = (gl + gr)² + score,   where   score = (gl × Hr − gr × Hl)² / (Hl × Hr).

For every split of the node, gl + gr is g and Hl + Hr is h + 2λ. So

    gain = (g² + score) / (h + 2λ) − g² / (h + λ) = (score − g² × λ / (h + λ)) / (h + 2λ).

Only the score depends on the split, and the gain rises with it. A search therefore compares scores, which cost one
division each, and `split_gain` applies the last formula once, to the winner.

The identity needs plain Newton steps. With L1 or monotone constraints (`Settings.constrained`), the score is the gain
itself, from `loss_reduction`. `max_delta_step` alone clips the leaves, and does not change the score.
"""

from typing import NamedTuple

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.exact.hashing import RANDOM_CUT, RANDOM_NODE, derive_key, shuffle
from gpuboost.kernels.records import (
    FEW_CATEGORIES,
    LAST_VALUE_BIN,
    MISSING_BIN,
    MISSING_LEFT,
    N_BINS,
    Node,
    RecordArray,
    Settings,
    Split,
    TreeState,
)

NO_SPLIT = -1.0  # the score of a split that is not allowed, or that cannot win
NEARLY_ONE = 1 - 2.0**-40  # It is further from 1 than rounding can move a product of three numbers.
AFTER_ALL_FEATURES = 1 << 30


class Sums(NamedTuple):
    """The scaled integer sums over the rows of a node, of one side of a split, or of a bin."""

    n_rows: int
    gradient: int
    hessian: int


class SplitRules(NamedTuple):
    """What scoring the splits of one node on one feature needs, copied out of the records before the scan."""

    min_samples_leaf: int
    min_hessian: int  # scaled, like the sums
    gradient_unit: float  # the gradient that 1 in a scaled sum stands for
    hessian_unit: float
    l2: float
    first_feature: int  # as `first_in_ties` gives it
    centres_thresholds: bool
    constrained: bool  # The remaining fields matter only if this is set.
    l1: float
    lower: float  # the node's bounds on steps
    upper: float
    monotone: int  # the feature's constraint: −1, 0 or 1


# What a leaf is worth


def newton_step(gradient: float, hessian: float, l1: float) -> float:
    """The step that minimises the loss's quadratic model. `hessian` includes L2, and L1 moves the gradient to zero."""
    absorbed_by_l1 = min(max(gradient, -l1), l1)
    excess = gradient - absorbed_by_l1
    return (0.0 - excess) / hessian  # Unlike negation, subtracting from zero never gives −0.


def clip_step(step: float, lower: float, upper: float) -> float:
    return min(max(step, lower), upper)


def leaf_step(node: Node, parent: Node, settings: Settings, tree_state: TreeState) -> float:
    """A node's Newton step within its parent's bounds. Without any hessian, the Newton step counts as 0."""
    step = 0.0
    if node.hessian > 0:
        gradient = node.gradient / tree_state.gradient_scale
        step = newton_step(gradient, node.sum_hessians + settings.l2, settings.l1)
    return clip_step(step, parent.lower, parent.upper)


def bound_children(parent: Node, left: Node, right: Node, split: Split, monotone: int) -> None:
    """Give two children, whose values are still steps, the bounds on all steps below them.

    After a split on a monotone feature, the middle of the two steps parts the two subtrees. So a node's bounds depend
    on its ancestors only, and not on the order in which nodes are expanded. Missing values have no place in the
    feature's order, so a split that parts them off alone sets no bound.
    """
    lower = parent.lower
    upper = parent.upper
    left.lower = lower
    left.upper = upper
    right.lower = lower
    right.upper = upper
    parts_off_missing = split.bin == LAST_VALUE_BIN
    if monotone == 0 or parts_off_missing:
        return
    middle = 0.5 * clip_step(left.value, lower, upper) + 0.5 * clip_step(right.value, lower, upper)
    if monotone > 0:
        left.upper = middle
        right.lower = middle
    else:
        left.lower = middle
        right.upper = middle


# Which splits a node may take


def may_interact(
    settings: Settings,
    nodes: RecordArray[Node],
    splits: RecordArray[Split],
    interaction_sets: HostArray,
    node: int,
    feature: int,
) -> bool:
    """Whether one interaction set has a feature and all those on a node's path.

    `interaction_sets` is [feature, word], with a bit for each set.
    """
    if settings.interaction_words == 0:
        return True
    for word in range(settings.interaction_words):
        shared_sets = interaction_sets[feature, word]
        ancestor = nodes[node].parent
        while shared_sets and ancestor >= 0:
            shared_sets &= interaction_sets[splits[ancestor].feature, word]
            ancestor = nodes[ancestor].parent
        if shared_sets:
            return True
    return False


def is_within_draw(settings: Settings, node: Node, draw_position: int) -> bool:
    """Whether a node's draw gets as far as the feature that the round drew after `draw_position` others.

    A node shuffles the round's features by the hash of its path, and takes the first `node_features` of those that
    `may_interact` allows. So it may split on a feature for which both rules hold.
    """
    if settings.node_features == settings.tree_features:
        return True
    place = shuffle(node.path_hash, draw_position, settings.tree_features)
    return place < settings.node_features + node.n_passed_over


def has_random_splits(settings: Settings, node: Node) -> bool:
    """Whether each feature offers this node one random split, and not its best."""
    if settings.random_node_limit == 0:
        return False
    return derive_key(node.path_hash, RANDOM_NODE, 0) < settings.random_node_limit


def draw_cut(node: Node, feature: int, n_cuts: int) -> int:
    """Which of its `n_cuts` cuts a feature offers a node with random splits, counted from 0. Without any, it is 0."""
    return derive_key(node.path_hash, RANDOM_CUT, feature) % max(n_cuts, 1)


def draw_threshold(node: Node, feature: int, first_bin: int, last_bin: int, has_missing: bool) -> int:
    """The bin after which a numeric feature offers its random split, given the node's outermost occupied value bins.

    The bin may be empty, so that thresholds spread over the gaps between the node's values. A cut after the last one
    parts off the missing values, and so counts only if there are some.
    """
    n_cuts = last_bin - first_bin + (1 if has_missing else 0)
    return first_bin + draw_cut(node, feature, n_cuts)


def children_are_large_enough(left: Sums, right: Sums, rules: SplitRules) -> bool:
    have_enough_rows = min(left.n_rows, right.n_rows) >= rules.min_samples_leaf
    have_enough_hessian = min(left.hessian, right.hessian) >= rules.min_hessian
    return have_enough_rows and have_enough_hessian


# Which split is best


def loss_reduction(sums: Sums, rules: SplitRules) -> tuple[float, float]:
    """Twice what the best allowed step takes off these rows' penalised loss, and that step.

    For a plain Newton step, the reduction is the g² / (h + λ) of the usual gain.
    """
    gradient = sums.gradient * rules.gradient_unit
    hessian = sums.hessian * rules.hessian_unit + rules.l2
    step = clip_step(newton_step(gradient, hessian, rules.l1), rules.lower, rules.upper)
    loss_change = (2.0 * gradient + hessian * step) * step + 2.0 * rules.l1 * abs(step)
    return -loss_change, step


def split_score(left: Sums, total: Sums, rules: SplitRules, score_to_reach: float, parts_off_missing: bool) -> float:
    """The score of the split that sends `left` of a node's `total` to the left, as the module's docstring derives it.

    It is NO_SPLIT if the split is not allowed, and may also be if the score is below `score_to_reach`. A split that
    `parts_off_missing` sends all other values left, so it is monotone whichever child has the higher step.
    """
    right = Sums(total.n_rows - left.n_rows, total.gradient - left.gradient, total.hessian - left.hessian)
    if rules.constrained:
        if not children_are_large_enough(left, right, rules):
            return NO_SPLIT
        left_reduction, left_step = loss_reduction(left, rules)
        right_reduction, right_step = loss_reduction(right, rules)
        breaks_monotone_order = rules.monotone * (right_step - left_step) < 0
        if breaks_monotone_order and not parts_off_missing:
            return NO_SPLIT
        node_reduction, _ = loss_reduction(total, rules)
        return left_reduction + right_reduction - node_reduction

    # The gradients stay scaled, which multiplies all the scores of a tree alike.
    left_hessian = float(left.hessian) * rules.hessian_unit + rules.l2
    right_hessian = float(right.hessian) * rules.hessian_unit + rules.l2
    imbalance = float(left.gradient) * right_hessian - float(right.gradient) * left_hessian
    numerator = imbalance * imbalance
    denominator = left_hessian * right_hessian
    falls_short = numerator < score_to_reach * NEARLY_ONE * denominator  # Most splits do, which saves their division.
    if falls_short or not children_are_large_enough(left, right, rules):
        return NO_SPLIT
    return numerator / denominator


def split_gain(score: float, node: Node, settings: Settings, tree_state: TreeState) -> float:
    """The usual gain of a node's split with this score, by the last formula of the module's docstring."""
    if settings.constrained:
        return score
    gradient = float(node.gradient)
    l2 = settings.l2
    cost_of_second_leaf = gradient * gradient * l2 / (node.sum_hessians + l2)
    scaled_gain = (score - cost_of_second_leaf) / (node.sum_hessians + 2.0 * l2)
    return scaled_gain / (tree_state.gradient_scale * tree_state.gradient_scale)


def first_in_ties(settings: Settings, node: Node) -> int:
    """The feature that wins any tie at a node. In boosting it is the lowest.

    A forest has countless tiny nodes that most features split equally well. Each draws its own, or the first columns
    would get all those splits, which makes the trees alike and the importances wrong.
    """
    return (node.path_hash * settings.n_features) >> 32 if settings.is_forest else 0


def tie_rank(feature: int, first_feature: int) -> int:
    """The lower rank wins a tie. The features rise from the first one, and those below it come last."""
    return feature + AFTER_ALL_FEATURES if 0 <= feature < first_feature else feature


def is_better_split(score: float, feature: int, last_bin: int, best: Split, first_feature: int) -> bool:
    """The higher score wins, then the lower `tie_rank`, and then the lower threshold.

    In a full tie `best` stays. So a search tries missing values on the right first, for that side to win.
    """
    if score != best.split_score:
        return score > best.split_score
    if feature != best.feature:
        return tie_rank(feature, first_feature) < tie_rank(best.feature, first_feature)
    return last_bin < best.bin


def category_order_key(category: Sums, total: Sums, settings: Settings) -> float:
    """The key that sorts a categorical feature's categories. The splits that are tried send the first categories left.

    It is the category's gradient per hessian, less the node's. It shrinks towards zero as if the category also had
    `category_smoothing` of the node's average rows, so that rare categories stay away from both ends of the order.
    """
    node_hessian = float(max(total.hessian, 1))
    node_ratio = float(total.gradient) / node_hessian
    centred_gradient = float(category.gradient) - float(category.hessian) * node_ratio
    prior_hessian = node_hessian / float(total.n_rows) * settings.category_smoothing + 1.0  # The 1 rules out 0 / 0.
    return centred_gradient / (float(category.hessian) + prior_hessian)


def groups_are_large_enough(n_categories: int, left: Sums, total: Sums, settings: Settings) -> bool:
    """Whether a split of a node's categories leaves `min_samples_group` rows on each side, or need not.

    A small group can be picked to fit noise. But with few categories there is little choice: one is set apart.
    """
    smaller_count = min(left.n_rows, total.n_rows - left.n_rows)
    return n_categories <= FEW_CATEGORIES or smaller_count >= settings.min_samples_group


def category_penalty(n_categories: int, total: Sums, settings: Settings, tree_state: TreeState) -> float:
    """What a categorical split's score loses, because sorting many categories finds a gain even in pure noise."""
    noise = tree_state.noise
    if not settings.constrained:
        # The noise is a gain, and a unit of gain is h + 2λ units of score.
        hessian_unit = 1.0 / tree_state.hessian_scale
        noise *= float(total.hessian) * hessian_unit + 2.0 * settings.l2
    return max(n_categories - 2, 0) * settings.category_penalty * noise


# Where a row goes


def centre_threshold(last_left_bin: int, first_right_bin: int) -> int:
    """A forest's best threshold lies in the middle of the bins that are empty between its two sides.

    In a tiny node that gap is wide, and a threshold at its lower end would send all new values within it right.
    """
    return (last_left_bin + first_right_bin) // 2


def missing_goes_left(left_count: int, node_count: int) -> bool:
    """The side of missing values at a node that had none in training: the larger child, or in a tie the left one."""
    return 2 * left_count >= node_count


def bin_goes_left(split: Split, code: int) -> bool:
    """Whether a growing tree's split sends the rows of the bin with this code to the left."""
    if split.categorical:
        word = split.left_bins[code >> 5]
        return (word >> (code & 31)) & 1 != 0
    if code == MISSING_BIN:
        return split.missing_left != 0
    return code <= split.bin


def value_goes_left(branch: np.void, sets: HostArray, value: float) -> bool:
    """Whether a fitted tree's branch, a BRANCH record, sends a feature's value to the left.

    `sets` is [set, word], with a bit for each category code that goes left. A processor cannot guess where a row will
    go, so every case is computed, and `&` and `|` join them without the jumps of `and` and `or`.
    """
    rule = branch["rule"]
    goes_left = value <= branch["threshold"]  # This is false for a missing value.
    forest_has_sets = len(sets) > 1
    if forest_has_sets:
        set_number = rule >> 1
        # The look-up is made for every value, so one that is missing or no code must not lead outside the set.
        code = np.uint8(min(max(0.0, value), N_BINS - 1.0))
        is_member = (sets[set_number, code >> 5] >> (code & 31)) & 1 != 0
        left_by_set = (set_number != 0) & (value == value) & is_member
        left_by_threshold = (set_number == 0) & goes_left
        goes_left = left_by_set | left_by_threshold
    left_as_missing = (value != value) & (rule & MISSING_LEFT != 0)
    return goes_left | left_as_missing
