"""Sibling subtraction and split search; `portable/search.py` has the definition."""

from typing import Any, NamedTuple

from gpuboost.array_types import HostArray
from gpuboost.exact.hashing import shuffle
from gpuboost.kernels import tree_builder
from gpuboost.kernels.cpu.compiler import helper, widen
from gpuboost.kernels.cpu.histogram import UNWRITTEN
from gpuboost.kernels.cpu.state import State
from gpuboost.kernels.cpu.team import next_item
from gpuboost.kernels.records import BY_SUBTRACTION, LAST_VALUE_BIN, MISSING_BIN, SET_WORDS

GROUP = 8  # columns searched for one candidate
NEARLY_ONE = 1 - 2.0**-40  # far more than rounding can move a product


Sums = tuple[int, int, int]  # count, gradient, hessian


class Rules(NamedTuple):
    min_count: int
    min_hessian: int
    hessian_unit: float
    l2: float
    # For constrained splits only:
    constrained: bool
    gradient_unit: float
    l1: float
    lower: float
    upper: float
    direction: int


@helper
def read_rules(state: State, node: Any, feature: int) -> Rules:
    settings, tree_state = state.settings[0], state.tree_state[0]
    return Rules(
        widen(settings.min_samples_leaf),
        tree_state["min_hessian"],
        1.0 / tree_state["hessian_scale"],
        settings.l2,
        settings.constrained != 0,
        1.0 / tree_state["gradient_scale"],
        settings.l1,
        node["lower"],
        node["upper"],
        widen(state.monotone[feature]),
    )


@helper
def step_and_quality(gradient_sum: int, hessian_sum: int, rules: Rules) -> tuple[float, float]:
    gradient, weight = gradient_sum * rules.gradient_unit, hessian_sum * rules.hessian_unit + rules.l2
    step = min(max(tree_builder.newton_step(gradient, weight, rules.l1), rules.lower), rules.upper)
    return step, -((2.0 * gradient + weight * step) * step + 2.0 * rules.l1 * abs(step))


@helper
def constrained_gain(left: Sums, total: Sums, rules: Rules) -> float:
    left_step, left_quality = step_and_quality(left[1], left[2], rules)
    right_step, right_quality = step_and_quality(total[1] - left[1], total[2] - left[2], rules)
    if rules.direction * (right_step - left_step) < 0:
        return -1.0
    return left_quality + right_quality - step_and_quality(total[1], total[2], rules)[1]


@helper
def rank_split(left: Sums, total: Sums, rules: Rules, best_rank: float) -> float:
    """The split's rank if it is allowed and could reach `best_rank`, else −1."""
    left_hessian = float(left[2]) * rules.hessian_unit + rules.l2
    right_hessian = float(total[2] - left[2]) * rules.hessian_unit + rules.l2
    gap = float(left[1]) * right_hessian - float(total[1] - left[1]) * left_hessian
    if gap * gap < best_rank * NEARLY_ONE * (left_hessian * right_hessian) and not rules.constrained:
        return -1.0  # which saves most divisions
    if min(left[0], total[0] - left[0]) < rules.min_count or min(left[2], total[2] - left[2]) < rules.min_hessian:
        return -1.0
    return constrained_gain(left, total, rules) if rules.constrained else gap * gap / (left_hessian * right_hessian)


@helper
def may_use(state: State, node: int, feature: int) -> bool:
    settings, path = state.settings[0], state.nodes[tree_builder.log_row(state), node]["path"]
    n_columns, shared = widen(settings.tree_features), 0 if settings.interaction_words else 1
    for word in range(settings.interaction_words):
        shared |= tree_builder.shared_interaction_sets(state, node, word) & state.interaction_sets[feature, word]
    return shared != 0 and (
        settings.node_features == n_columns
        or shuffle(path, state.positions[feature], n_columns) < settings.node_features
    )


@helper
def search_thresholds(state: State, histogram: HostArray, feature: int, total: Sums, rules: Rules, best: Any) -> None:
    """Improve `best` with a feature's splits."""
    counts, gradients = histogram[0], histogram[1]
    hessians = histogram[0 if state.settings[0].constant_hessian else 2]
    n_missing, best_rank = counts[MISSING_BIN], max(best["split_score"], 0.0)
    for missing_left in range(2 if n_missing else 1):
        count, gradient = missing_left * n_missing, missing_left * gradients[MISSING_BIN]
        hessian = missing_left * hessians[MISSING_BIN]
        for last_bin in range(state.bin_counts[feature]):
            count += counts[last_bin]
            gradient += gradients[last_bin]
            hessian += hessians[last_bin]
            if count < rules.min_count:
                continue
            if total[0] - count < rules.min_count:
                break
            rank = rank_split((count, gradient, hessian), total, rules, best_rank)
            if rank < best_rank or counts[last_bin] == 0:
                continue
            if rank > best_rank or (best["feature"] == feature and last_bin < best["bin"]):
                best_rank, best["bin"], best["missing_left"], best["categorical"] = rank, last_bin, missing_left, 0
                best["split_score"], best["feature"] = rank, feature
                best["left_count"], best["left_gradient"], best["left_hessian"] = count, gradient, hessian
    if best["feature"] == feature:
        if not best["missing_left"] and best["left_count"] + n_missing == total[0]:
            best["bin"] = LAST_VALUE_BIN
        if n_missing == 0:
            best["missing_left"] = 2 * best["left_count"] >= total[0]


@helper
def sort_levels(levels: HostArray, ratios: HostArray) -> None:
    """Shell sort by ratio, then level."""
    for gap in (57, 23, 10, 4, 1):
        for index in range(gap, len(levels)):
            level, ratio, place = levels[index], ratios[index], index
            while place >= gap and (
                ratios[place - gap] > ratio or (ratios[place - gap] == ratio and levels[place - gap] > level)
            ):
                levels[place], ratios[place] = levels[place - gap], ratios[place - gap]
                place -= gap
            levels[place], ratios[place] = level, ratio


@helper
def search_subsets(
    state: State, thread: int, histogram: HostArray, feature: int, total: Sums, rules: Rules, best: Any
) -> None:
    counts, gradients, levels, ratios = histogram[0], histogram[1], state.levels[thread], state.ratios[thread]
    hessians = histogram[0 if state.settings[0].constant_hessian else 2]
    node_ratio = float(total[1]) / float(max(total[2], 1))
    prior = float(max(total[2], 1)) / float(total[0]) * state.settings[0].category_smoothing + 1.0
    n_levels = 0
    for index in range(state.bin_counts[feature] + 1):
        level = index if index < state.bin_counts[feature] else MISSING_BIN
        if counts[level]:
            centred = float(gradients[level]) - float(hessians[level]) * node_ratio
            levels[n_levels], ratios[n_levels] = level, centred / (float(hessians[level]) + prior)
            n_levels += 1
    sort_levels(levels[:n_levels], ratios)
    left, n_left = (0, 0, 0), 0
    noise = state.tree_state[0]["noise"] * (
        1.0 if rules.constrained else float(total[2]) * rules.hessian_unit + 2.0 * rules.l2
    )
    penalty = max(n_levels - 2, 0) * state.settings[0].category_penalty * noise
    for index in range(n_levels):
        level = levels[index]
        left = (left[0] + counts[level], left[1] + gradients[level], left[2] + hessians[level])
        rank = rank_split(left, total, rules, best["split_score"]) - penalty
        if rank > best["split_score"]:
            best["split_score"], best["feature"], best["categorical"], n_left = rank, feature, 1, index + 1
            best["left_count"], best["left_gradient"], best["left_hessian"] = left
    if n_left:
        missing_left = 2 * best["left_count"] >= total[0]
        for index in range(n_levels):
            missing_left = index < n_left if levels[index] == MISSING_BIN else missing_left
        best["missing_left"] = missing_left
        for word in range(SET_WORDS):
            best["left_bins"][word] = 0xFFFFFFFF * missing_left
        for index in range(n_levels):
            if (index < n_left) != missing_left:
                best["left_bins"][levels[index] >> 5] ^= 1 << (levels[index] & 31)


@helper
def sum_bins(sums: HostArray, n_bins: int) -> int:
    total = sums[MISSING_BIN]
    for index in range(n_bins):
        total += sums[index]
    return total


@helper
def search_group(state: State, thread: int, node: int, group: int, best: Any) -> None:
    settings, pool, record = state.settings[0], state.pool, state.nodes[tree_builder.log_row(state), node]
    n_columns, n_channels = widen(settings.tree_features), 2 if settings.constant_hessian else 3
    best["split_score"], best["feature"] = -1.0, -1
    total = (record["count"], record["gradient"], record["hessian"])
    if node == 0:  # nobody knows its sums yet
        feature = state.columns[group * GROUP]
        n_bins, histogram = state.bin_counts[feature], pool[0, feature]
        total = (total[0], sum_bins(histogram[1], n_bins), sum_bins(histogram[2 if n_channels == 3 else 0], n_bins))
        if group == 0:
            record["gradient"], record["hessian"] = (total[1], total[2]) if total[0] else (0, 0)
    for column in range(group * GROUP, min((group + 1) * GROUP, n_columns) if total[0] else 0):
        feature = state.columns[column]
        histogram = pool[node % len(pool), feature]
        if record["histogram_source"] == BY_SUBTRACTION:
            parent, built = (
                pool[record["parent"] % len(pool), feature],
                pool[tree_builder.sibling(node) % len(pool), feature],
            )
            for channel in range(n_channels):
                own, whole, part = histogram[channel], parent[channel], built[channel]
                for index in range(state.bin_counts[feature]):
                    own[index] = whole[index] - part[index]
                own[MISSING_BIN] = whole[MISSING_BIN] - part[MISSING_BIN]
        if may_use(state, node, feature):
            rules = read_rules(state, record, feature)
            if state.categorical[feature]:
                search_subsets(state, thread, histogram, feature, total, rules, best)
            else:
                search_thresholds(state, histogram, feature, total, rules, best)


def search_splits(state: State, thread: int) -> None:
    tree_state, n_groups = state.tree_state[0], state.candidates.shape[1]
    if tree_state["n_tasks"] == 0:
        return
    if thread == 0:
        for task in range(tree_state["n_tasks"]):
            for tile in range(state.flushes.shape[1]):
                state.flushes[task, tile] = UNWRITTEN
    item = thread
    while item < (tree_state["n_nodes"] - tree_state["first_new"]) * n_groups:
        index, group = divmod(item, n_groups)
        if state.nodes[tree_builder.log_row(state), tree_state["first_new"] + index]["needs_search"]:
            search_group(state, thread, tree_state["first_new"] + index, group, state.candidates[index, group])
        item = next_item(state.team)


def choose_splits(state: State, thread: int) -> None:
    if thread == 0:
        tree_builder.choose_splits(state)


def close_trees(state: State, thread: int) -> None:
    if thread == 0:
        tree_builder.close_trees(state)
