"""One feature's best split in one node. This module only enumerates splits: `split_rules.py` judges them."""

from collections.abc import Callable
from typing import NamedTuple, cast

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.kernels.cpu.compiler import helper, hot_helper, unsigned, widen
from gpuboost.kernels.cpu.intrinsics import double_bits, float_bits
from gpuboost.kernels.cpu.sampling import find_draw_position
from gpuboost.kernels.cpu.state import COUNTS, GRADIENTS, HESSIANS, NOT_DRAWN, State
from gpuboost.kernels.records import LAST_VALUE_BIN, N_BINS, SET_WORDS, Node, Split
from gpuboost.kernels.split_rules import (
    NO_SPLIT,
    SplitRules,
    Sums,
    category_order_key,
    category_penalty,
    centre_threshold,
    draw_cut,
    draw_threshold,
    first_in_ties,
    groups_are_large_enough,
    has_random_splits,
    is_better_split,
    is_within_draw,
    may_interact,
    missing_goes_left,
    split_score,
)
from gpuboost.kernels.tree_builder import log_row, monotone_direction

BINS_PER_DRAW = 32  # Scanning so many bins takes about as long as finding out whether a node has drawn their feature.
INDEX_BITS = 8  # They can number a feature's categories.
MAGNITUDE_MASK = 0x7FFFFFFF  # all but the sign of 32 bits
KEYS_AT_ONCE = 32  # A loop over a multiple of this many runs wholly on vectors.
FULL_WORD = 0xFFFFFFFF
NO_FEATURE = -1  # of a candidate without a split

# Sums are below 2**53, so floats hold them and their differences exactly, and can stand for them in the rules.
as_float = cast(Callable[[int], int], np.float64)


class FeatureBins(NamedTuple):
    """A feature's sums, at places of rising code. Empty value bins may be left out. The missing values come last."""

    feature: int
    codes: HostArray  # [place], but the last place stands for MISSING_BIN whatever is here
    counts: HostArray  # [place]
    gradients: HostArray
    hessians: HostArray


@hot_helper
def bins_at(state: State, feature: int, codes: HostArray, histogram: HostArray, start: int, stop: int) -> FeatureBins:
    """The bins that stand from `start` up to `stop` in an array as [channel, place]."""
    hessian_channel = COUNTS if state.settings[0].constant_hessian else HESSIANS
    return FeatureBins(
        feature=feature,
        codes=codes,
        counts=histogram[COUNTS, start:stop],
        gradients=histogram[GRADIENTS, start:stop],
        hessians=histogram[hessian_channel, start:stop],
    )


@hot_helper
def append_bin(state: State, thread: int, place: int, code: int, sums: Sums) -> None:
    """Write a bin to the thread's scratch for one feature."""
    state.feature_codes[thread, unsigned(place)] = code
    state.feature_sums[thread, COUNTS, unsigned(place)] = sums.n_rows
    state.feature_sums[thread, GRADIENTS, unsigned(place)] = sums.gradient
    state.feature_sums[thread, HESSIANS, unsigned(place)] = sums.hessian


@hot_helper
def add_bin(sums: Sums, bins: FeatureBins, place: int) -> Sums:
    index = unsigned(place)
    return Sums(
        sums.n_rows + bins.counts[index], sums.gradient + bins.gradients[index], sums.hessian + bins.hessians[index]
    )


@hot_helper
def missing_place(bins: FeatureBins) -> int:
    return len(bins.counts) - 1


@hot_helper
def read_rules(state: State, node: Node, monotone: int) -> SplitRules:
    settings = state.settings[0]
    tree_state = state.tree_state[0]
    return SplitRules(
        min_samples_leaf=widen(settings.min_samples_leaf),
        min_hessian=tree_state.min_hessian,
        gradient_unit=1.0 / tree_state.gradient_scale,
        hessian_unit=1.0 / tree_state.hessian_scale,
        l2=settings.l2,
        first_feature=first_in_ties(settings, node),
        centres_thresholds=settings.is_forest != 0,
        constrained=settings.constrained != 0,
        l1=settings.l1,
        lower=node.lower,
        upper=node.upper,
        monotone=monotone,
    )


@hot_helper
def unconstrained(rules: SplitRules) -> SplitRules:
    """The same rules, where they have no constraints. Given these constants, the compiler drops the other case."""
    return SplitRules(
        min_samples_leaf=rules.min_samples_leaf,
        min_hessian=rules.min_hessian,
        gradient_unit=rules.gradient_unit,
        hessian_unit=rules.hessian_unit,
        l2=rules.l2,
        first_feature=rules.first_feature,
        centres_thresholds=rules.centres_thresholds,
        constrained=False,
        l1=0.0,
        lower=0.0,
        upper=0.0,
        monotone=0,
    )


@helper
def replace_best(best: Split, score: float, feature: int, left: Sums) -> None:
    """Write what thresholds and subsets have in common."""
    best.split_score = score
    best.feature = feature
    best.left_count = left.n_rows
    best.left_gradient = left.gradient
    best.left_hessian = left.hessian


@helper
def place_unseen_values(best: Split, n_missing: int, total: Sums) -> None:
    """Settle a threshold's side for the values that training never brought to the node."""
    only_missing_go_right = not best.missing_left and best.left_count + n_missing == total.n_rows
    if only_missing_go_right:
        best.bin = LAST_VALUE_BIN
    if n_missing == 0:
        best.missing_left = missing_goes_left(best.left_count, total.n_rows)


@helper
def accumulate(bins: FeatureBins, left: Sums, running_sums: HostArray) -> None:
    """Write the left child of a threshold after each value bin, starting from `left`."""
    for place in range(missing_place(bins)):
        left = add_bin(left, bins, place)
        running_sums[COUNTS, place] = left.n_rows
        running_sums[GRADIENTS, place] = left.gradient
        running_sums[HESSIANS, place] = left.hessian


@hot_helper
def score_thresholds(
    bins: FeatureBins, running_sums: HostArray, total: Sums, rules: SplitRules, n_missing_right: int, scores: HostArray
) -> int:
    """Score a threshold after each value bin, and return the `double_bits` of the highest score, or else 0.

    This loop runs on vectors. For that it takes its sums as floats, and its maximum as an integer.
    """
    float_total = Sums(as_float(total.n_rows), as_float(total.gradient), as_float(total.hessian))
    highest = 0
    for place in range(missing_place(bins)):
        left = Sums(running_sums[COUNTS, place], running_sums[GRADIENTS, place], running_sums[HESSIANS, place])
        parts_off_missing = left.n_rows + n_missing_right == float_total.n_rows
        score = split_score(left, float_total, rules, 0.0, parts_off_missing)
        ends_in_occupied_bin = bins.counts[place] > 0
        score = score if ends_in_occupied_bin & (score > 0) else NO_SPLIT
        scores[place] = score
        highest = max(highest, double_bits(score))
    return highest


@helper
def centre_in_gap(bins: FeatureBins, best: Split) -> None:
    """Apply `centre_threshold` to a split on this feature, unless it sends all values left."""
    for place in range(missing_place(bins)):
        if bins.codes[place] > best.bin and bins.counts[place] > 0:
            best.bin = centre_threshold(best.bin, widen(bins.codes[place]))
            return


@helper
def search_thresholds(
    state: State, thread: int, bins: FeatureBins, total: Sums, rules: SplitRules, best: Split
) -> None:
    """Improve `best` with a numeric feature's splits: each threshold with missing values on the right, then left."""
    running_sums = state.running_sums[thread]
    scores = state.split_scores[thread]
    missing = add_bin(Sums(0, 0, 0), bins, missing_place(bins))
    n_scans = 2 if missing.n_rows else 1
    for missing_left in range(n_scans):
        accumulate(bins, missing if missing_left else Sums(0, 0, 0), running_sums)
        n_missing_right = 0 if missing_left else missing.n_rows
        if rules.constrained:
            highest = score_thresholds(bins, running_sums, total, rules, n_missing_right, scores)
        else:
            highest = score_thresholds(bins, running_sums, total, unconstrained(rules), n_missing_right, scores)
        if highest == 0 or highest < double_bits(best.split_score):
            continue
        place = 0
        while double_bits(scores[unsigned(place)]) != highest:
            place += 1
        last_bin = widen(bins.codes[place])
        if is_better_split(scores[place], bins.feature, last_bin, best, rules.first_feature):
            sums = running_sums[:, place]
            left = Sums(widen(sums[COUNTS]), widen(sums[GRADIENTS]), widen(sums[HESSIANS]))
            replace_best(best, scores[place], bins.feature, left)
            best.bin = last_bin
            best.missing_left = missing_left
            best.categorical = False

    if best.feature == bins.feature:
        if rules.centres_thresholds:
            centre_in_gap(bins, best)
        place_unseen_values(best, missing.n_rows, total)


@helper
def find_occupied_range(bins: FeatureBins) -> tuple[int, int]:
    """The places of the first and the last value bin that have rows. If none has, both are the same."""
    first = 0
    last = max(missing_place(bins) - 1, 0)
    while first < last and bins.counts[first] == 0:
        first += 1
    while last > first and bins.counts[last] == 0:
        last -= 1
    return first, last


@helper
def try_random_threshold(node: Node, bins: FeatureBins, total: Sums, rules: SplitRules, best: Split) -> None:
    """Improve `best` with a numeric feature's one drawn threshold, with missing values on the right, then left."""
    n_missing = bins.counts[missing_place(bins)]
    place, last = find_occupied_range(bins)
    drawn_bin = draw_threshold(node, bins.feature, widen(bins.codes[place]), widen(bins.codes[last]), n_missing > 0)
    left = Sums(0, 0, 0)
    while place < missing_place(bins) and bins.codes[unsigned(place)] <= drawn_bin:
        left = add_bin(left, bins, place)
        place += 1

    n_sides = 2 if n_missing else 1
    for missing_left in range(n_sides):
        if missing_left:
            left = add_bin(left, bins, missing_place(bins))
        parts_off_missing = missing_left == 0 and left.n_rows + n_missing == total.n_rows
        score = split_score(left, total, rules, max(best.split_score, 0.0), parts_off_missing)
        if score > 0 and is_better_split(score, bins.feature, drawn_bin, best, rules.first_feature):
            replace_best(best, score, bins.feature, left)
            best.bin = drawn_bin
            best.missing_left = missing_left
            best.categorical = False
    if best.feature == bins.feature:
        place_unseen_values(best, n_missing, total)


@hot_helper
def rough_key(key: float, index: int) -> int:
    """An int32 with an index below the leading bits of a key. It never falls as the key rises, and no two are equal."""
    bits = float_bits(np.float32(key))
    magnitude = (bits & MAGNITUDE_MASK) >> INDEX_BITS
    return ((-magnitude if key < 0 else magnitude) << INDEX_BITS) + index


@helper
def sort_categories(keys: HostArray, rough_keys: HostArray, order: HostArray) -> None:
    """Write the indices of the keys to `order`, by rising key and then by index.

    The usual sorts lose most of their time to mispredicted jumps. So each rough key counts those below it, which runs
    on vectors, and an insertion sort then moves the few that the exact keys put elsewhere.
    """
    n_padded = (len(keys) + KEYS_AT_ONCE - 1) // KEYS_AT_ONCE * KEYS_AT_ONCE
    for index in range(n_padded):
        rough_keys[index] = rough_key(keys[index], index) if index < len(keys) else MAGNITUDE_MASK
    for index in range(len(keys)):
        own_key = rough_keys[index]
        rank = np.int32(0)
        for other in range(n_padded):
            rank = np.int32(rank + (rough_keys[other] < own_key))
        order[rank] = index

    for start in range(1, len(keys)):
        index = order[start]
        place = start
        # Equal keys have equal leading bits, and so are in the order of their indices already.
        while place > 0 and keys[order[place - 1]] > keys[index]:
            order[place] = order[place - 1]
            place -= 1
        order[place] = index


@helper
def write_subset(split: Split, bins: FeatureBins, categories: HostArray, n_left: int, total: Sums) -> None:
    """Make a split send the first `n_left` of the node's sorted categories to the left.

    A category that training never brought to the node goes where missing values go.
    """
    missing_left = missing_goes_left(split.left_count, total.n_rows)
    for index in range(len(categories)):
        if categories[index] == missing_place(bins):
            missing_left = index < n_left
    split.categorical = True
    split.missing_left = missing_left
    # Start with every bin on the side of missing values, and flip those that belong on the other.
    for word in range(SET_WORDS):
        split.left_bins[word] = FULL_WORD if missing_left else 0
    for index in range(len(categories)):
        goes_left = index < n_left
        if goes_left != missing_left:
            code = widen(bins.codes[categories[index]])
            split.left_bins[code >> 5] ^= 1 << (code & 31)


@helper
def search_subsets(
    state: State, thread: int, node: Node, bins: FeatureBins, total: Sums, rules: SplitRules, best: Split
) -> None:
    """Improve `best` with a categorical feature's splits: sort the node's categories, and cut that order at each place.

    A category is known by its place in `bins`, and missing values are one like any other. A node with random splits
    tries only one of the cuts.
    """
    settings = state.settings[0]
    no_rows = Sums(0, 0, 0)
    unsorted = state.categories[thread, 0]
    n_categories = 0
    for place in range(len(bins.counts)):
        category = add_bin(no_rows, bins, place)
        if category.n_rows > 0:
            unsorted[n_categories] = place
            state.category_keys[thread, n_categories] = category_order_key(category, total, settings)
            n_categories += 1
    categories = state.categories[thread, 1, :n_categories]
    sort_categories(state.category_keys[thread, :n_categories], state.rough_keys[thread], categories)
    for index in range(n_categories):
        categories[index] = unsorted[categories[index]]

    penalty = category_penalty(n_categories, total, settings, state.tree_state[0])
    is_random = has_random_splits(settings, node)
    drawn_cut = draw_cut(node, bins.feature, n_categories - 1) if is_random else 0
    left = no_rows
    best_n_left = 0
    for index in range(n_categories):
        left = add_bin(left, bins, categories[index])
        if is_random and index != drawn_cut:
            continue
        if not groups_are_large_enough(n_categories, left, total, settings):
            continue
        score = split_score(left, total, rules, best.split_score, parts_off_missing=False) - penalty
        # In a tie of two cuts the earlier one stays.
        if is_better_split(score, bins.feature, N_BINS, best, rules.first_feature):
            replace_best(best, score, bins.feature, left)
            best_n_left = index + 1
    if best_n_left > 0:
        write_subset(best, bins, categories, best_n_left, total)


@hot_helper
def scan_feature(state: State, thread: int, node: Node, bins: FeatureBins, total: Sums, best: Split) -> None:
    """Improve `best` with the splits that a feature offers a node."""
    rules = read_rules(state, node, monotone_direction(state, bins.feature))
    if state.categorical[bins.feature]:
        search_subsets(state, thread, node, bins, total, rules, best)
    elif has_random_splits(state.settings[0], node):
        try_random_threshold(node, bins, total, rules, best)
    else:
        search_thresholds(state, thread, bins, total, rules, best)


@helper
def may_use(state: State, node: int, feature: int) -> bool:
    settings = state.settings[0]
    nodes = state.nodes[log_row(state)]
    draw_position = find_draw_position(state, feature)
    if draw_position == NOT_DRAWN or not is_within_draw(settings, nodes[node], draw_position):
        return False
    return may_interact(settings, nodes, state.splits[log_row(state)], state.interaction_sets, node, feature)


@hot_helper
def count_dense_groups(state: State) -> int:
    """A node has a candidate for each group of dense features, and then one for each band of sparse ones."""
    return len(state.candidates[0]) - (len(state.band_starts) - 1)


@hot_helper
def clear_candidate(state: State, node: int, group: int) -> None:
    candidate = state.candidates[node - state.tree_state[0].first_new, group]
    candidate.split_score = NO_SPLIT
    candidate.feature = NO_FEATURE


@helper
def offer_feature(state: State, thread: int, node: int, bins: FeatureBins, total: Sums, group: int) -> None:
    """Improve a group's candidate with a feature's splits, if the node may use the feature."""
    record = state.nodes[log_row(state), node]
    candidates = state.candidates[node - state.tree_state[0].first_new]
    # Most narrow features lose anyway, so only a winner is asked about, and is undone if it was not allowed.
    asks_first = len(bins.counts) > BINS_PER_DRAW
    if asks_first and not may_use(state, node, bins.feature):
        return
    earlier = state.earlier_splits[thread]
    earlier[0] = candidates[group]
    scan_feature(state, thread, record, bins, total, candidates[group])
    if not asks_first and candidates[group].feature == bins.feature and not may_use(state, node, bins.feature):
        candidates[group] = earlier[0]
