"""The best split of each new node, from its histogram.

The round's features are cut into groups. A thread takes one node and one group, gets the histograms that come by
subtraction, scans each feature, and leaves the group's best split in `State.candidates`. `tree_builder.accept_split`
then picks among a node's candidates. This module only enumerates splits: `split_rules.py` judges them.

One feature's histogram is [channel, code]. Only its first `n_value_bins` codes and MISSING_BIN are written. The pool
has only the round's features, and `drawn` is where one of them stands in it and in `State.drawn_features`.
"""

from gpuboost.array_types import HostArray
from gpuboost.kernels.cpu.compiler import helper, hot_helper, widen
from gpuboost.kernels.cpu.histogram import reset_tile_status
from gpuboost.kernels.cpu.state import COUNTS, GRADIENTS, HESSIANS, State
from gpuboost.kernels.cpu.team import next_item
from gpuboost.kernels.records import BY_SUBTRACTION, LAST_VALUE_BIN, MISSING_BIN, SET_WORDS, Node, Split
from gpuboost.kernels.split_rules import (
    NO_SPLIT,
    SplitRules,
    Sums,
    category_order_key,
    category_penalty,
    draw_cut,
    draw_threshold,
    has_random_splits,
    is_better_split,
    is_within_draw,
    may_interact,
    missing_goes_left,
    split_score,
)
from gpuboost.kernels.tree_builder import ROOT, log_row, sibling

FEATURES_PER_GROUP = 8
NO_FEATURE = -1  # of a candidate without a split
SHELL_SORT_GAPS = (57, 23, 10, 4, 1)  # Ciura's sequence
FULL_WORD = 0xFFFFFFFF


@helper
def read_rules(state: State, node: Node, feature: int) -> SplitRules:
    settings = state.settings[0]
    tree_state = state.tree_state[0]
    return SplitRules(
        min_samples_leaf=widen(settings.min_samples_leaf),
        min_hessian=tree_state.min_hessian,
        gradient_unit=1.0 / tree_state.gradient_scale,
        hessian_unit=1.0 / tree_state.hessian_scale,
        l2=settings.l2,
        constrained=settings.constrained != 0,
        l1=settings.l1,
        lower=node.lower,
        upper=node.upper,
        monotone=widen(state.monotone[feature]),
    )


@hot_helper
def add_bin(sums: Sums, histogram: HostArray, hessian_channel: int, code: int) -> Sums:
    return Sums(
        sums.n_rows + histogram[COUNTS, code],
        sums.gradient + histogram[GRADIENTS, code],
        sums.hessian + histogram[hessian_channel, code],
    )


@helper
def find_hessian_channel(state: State) -> int:
    return COUNTS if state.settings[0].constant_hessian else HESSIANS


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
def search_thresholds(
    state: State, histogram: HostArray, feature: int, total: Sums, rules: SplitRules, best: Split
) -> None:
    """Improve `best` with a numeric feature's splits: each threshold with missing values on the right, then left."""
    hessian_channel = find_hessian_channel(state)
    n_missing = histogram[COUNTS, MISSING_BIN]
    score_to_reach = max(best.split_score, 0.0)
    n_scans = 2 if n_missing else 1
    for missing_left in range(n_scans):
        left = Sums(0, 0, 0)
        if missing_left:
            left = add_bin(left, histogram, hessian_channel, MISSING_BIN)
        for last_bin in range(state.n_value_bins[feature]):
            left = add_bin(left, histogram, hessian_channel, last_bin)
            # These two tests only save time: `split_score` would refuse the same splits.
            if left.n_rows < rules.min_samples_leaf:
                continue
            if total.n_rows - left.n_rows < rules.min_samples_leaf:
                break
            parts_off_missing = missing_left == 0 and left.n_rows + n_missing == total.n_rows
            score = split_score(left, total, rules, score_to_reach, parts_off_missing)
            if score < score_to_reach:
                continue
            ends_in_occupied_bin = histogram[COUNTS, last_bin] > 0
            if score > 0 and ends_in_occupied_bin and is_better_split(score, feature, last_bin, best):
                score_to_reach = score
                replace_best(best, score, feature, left)
                best.bin = last_bin
                best.missing_left = missing_left
                best.categorical = False

    if best.feature == feature:
        place_unseen_values(best, n_missing, total)


@helper
def find_occupied_range(histogram: HostArray, n_value_bins: int) -> tuple[int, int]:
    """The first and the last value bin that have rows. If none has, both are the same empty bin."""
    first_bin = 0
    last_bin = n_value_bins - 1
    while first_bin < last_bin and histogram[COUNTS, first_bin] == 0:
        first_bin += 1
    while last_bin > first_bin and histogram[COUNTS, last_bin] == 0:
        last_bin -= 1
    return first_bin, last_bin


@helper
def try_random_threshold(
    state: State, node: Node, histogram: HostArray, feature: int, total: Sums, rules: SplitRules, best: Split
) -> None:
    """Improve `best` with a numeric feature's one drawn threshold, with missing values on the right, then left."""
    hessian_channel = find_hessian_channel(state)
    n_missing = histogram[COUNTS, MISSING_BIN]
    first_bin, last_bin = find_occupied_range(histogram, widen(state.n_value_bins[feature]))
    drawn_bin = draw_threshold(node, feature, first_bin, last_bin, n_missing > 0)
    left = Sums(0, 0, 0)
    for code in range(first_bin, drawn_bin + 1):
        left = add_bin(left, histogram, hessian_channel, code)

    n_sides = 2 if n_missing else 1
    for missing_left in range(n_sides):
        if missing_left:
            left = add_bin(left, histogram, hessian_channel, MISSING_BIN)
        parts_off_missing = missing_left == 0 and left.n_rows + n_missing == total.n_rows
        score = split_score(left, total, rules, max(best.split_score, 0.0), parts_off_missing)
        if score > 0 and is_better_split(score, feature, drawn_bin, best):
            replace_best(best, score, feature, left)
            best.bin = drawn_bin
            best.missing_left = missing_left
            best.categorical = False
    if best.feature == feature:
        place_unseen_values(best, n_missing, total)


@helper
def sort_categories(categories: HostArray, keys: HostArray) -> None:
    """Sort both arrays by key, and then by category. This is a Shell sort, which needs no memory."""
    for gap in SHELL_SORT_GAPS:
        for index in range(gap, len(categories)):
            category = categories[index]
            key = keys[index]
            place = index
            while place >= gap:
                earlier = place - gap
                is_out_of_order = keys[earlier] > key or (keys[earlier] == key and categories[earlier] > category)
                if not is_out_of_order:
                    break
                categories[place] = categories[earlier]
                keys[place] = keys[earlier]
                place = earlier
            categories[place] = category
            keys[place] = key


@helper
def write_subset(split: Split, categories: HostArray, n_left: int, total: Sums) -> None:
    """Make a split send the first `n_left` of the node's sorted categories to the left.

    A category that training never brought to the node goes where missing values go.
    """
    missing_left = missing_goes_left(split.left_count, total.n_rows)
    for index in range(len(categories)):
        if categories[index] == MISSING_BIN:
            missing_left = index < n_left
    split.categorical = True
    split.missing_left = missing_left
    # Start with every bin on the side of missing values, and flip those that belong on the other.
    for word in range(SET_WORDS):
        split.left_bins[word] = FULL_WORD if missing_left else 0
    for index in range(len(categories)):
        goes_left = index < n_left
        if goes_left != missing_left:
            code = categories[index]
            split.left_bins[code >> 5] ^= 1 << (code & 31)


@helper
def search_subsets(
    state: State,
    thread: int,
    node: Node,
    histogram: HostArray,
    feature: int,
    total: Sums,
    rules: SplitRules,
    best: Split,
) -> None:
    """Improve `best` with a categorical feature's splits: sort the node's categories, and cut that order at each place.

    Missing values are a category like any other. A node with random splits tries only one of the cuts.
    """
    settings = state.settings[0]
    hessian_channel = find_hessian_channel(state)
    n_value_bins = state.n_value_bins[feature]
    no_rows = Sums(0, 0, 0)
    n_categories = 0
    for index in range(n_value_bins + 1):
        code = index if index < n_value_bins else MISSING_BIN
        category = add_bin(no_rows, histogram, hessian_channel, code)
        if category.n_rows > 0:
            state.categories[thread, n_categories] = code
            state.category_keys[thread, n_categories] = category_order_key(category, total, settings)
            n_categories += 1
    categories = state.categories[thread, :n_categories]
    sort_categories(categories, state.category_keys[thread, :n_categories])

    penalty = category_penalty(n_categories, total, settings, state.tree_state[0])
    is_random = has_random_splits(settings, node)
    drawn_cut = draw_cut(node, feature, n_categories - 1) if is_random else 0
    left = no_rows
    best_n_left = 0
    for index in range(n_categories):
        left = add_bin(left, histogram, hessian_channel, categories[index])
        if is_random and index != drawn_cut:
            continue
        score = split_score(left, total, rules, best.split_score, parts_off_missing=False) - penalty
        if score > best.split_score:  # Features and cuts come in rising order, so in a tie the earlier one stays.
            replace_best(best, score, feature, left)
            best_n_left = index + 1
    if best_n_left > 0:
        write_subset(best, categories, best_n_left, total)


@helper
def sum_root(state: State, drawn: int) -> Sums:
    """The root's sums, which any feature's bins add up to."""
    feature = state.drawn_features[drawn]
    histogram = state.pool[ROOT, drawn]
    hessian_channel = find_hessian_channel(state)
    total = add_bin(Sums(0, 0, 0), histogram, hessian_channel, MISSING_BIN)
    for code in range(state.n_value_bins[feature]):
        total = add_bin(total, histogram, hessian_channel, code)
    return total


@helper
def subtract_histogram(state: State, node: int, parent: int, drawn: int) -> None:
    """Write a node's histogram of one feature as its parent's less its sibling's."""
    feature = state.drawn_features[drawn]
    n_slots = len(state.pool)
    n_channels = 2 if state.settings[0].constant_hessian else 3
    for channel in range(n_channels):
        own_sums = state.pool[node % n_slots, drawn, channel]
        parent_sums = state.pool[parent % n_slots, drawn, channel]
        sibling_sums = state.pool[sibling(node) % n_slots, drawn, channel]
        for code in range(state.n_value_bins[feature]):
            own_sums[code] = parent_sums[code] - sibling_sums[code]
        own_sums[MISSING_BIN] = parent_sums[MISSING_BIN] - sibling_sums[MISSING_BIN]


@helper
def search_group(state: State, thread: int, node: int, group: int, best: Split) -> None:
    """Make `best` a node's best split among one group of the round's features."""
    settings = state.settings[0]
    nodes = state.nodes[log_row(state)]
    splits = state.splits[log_row(state)]
    record = nodes[node]
    first = group * FEATURES_PER_GROUP
    best.split_score = NO_SPLIT
    best.feature = NO_FEATURE

    total = Sums(record.count, record.gradient, record.hessian)
    if node == ROOT:
        # No parent has told the root its sums. Groups run at the same time, so each finds them, and one keeps them.
        has_histogram = record.count > 0  # A round may draw no row at all.
        total = sum_root(state, first) if has_histogram else Sums(0, 0, 0)
        if group == 0:
            record.gradient = total.gradient
            record.hessian = total.hessian
        if not has_histogram:
            return

    is_random = has_random_splits(settings, record)
    for drawn in range(first, min(first + FEATURES_PER_GROUP, settings.tree_features)):
        feature = state.drawn_features[drawn]
        if record.histogram_source == BY_SUBTRACTION:  # Its children may need even a feature that it may not use.
            subtract_histogram(state, node, record.parent, drawn)
        is_drawn = is_within_draw(settings, record, state.draw_positions[feature])
        if not (is_drawn and may_interact(settings, nodes, splits, state.interaction_sets, node, feature)):
            continue
        histogram = state.pool[node % len(state.pool), drawn]
        rules = read_rules(state, record, feature)
        if state.categorical[feature]:
            search_subsets(state, thread, record, histogram, feature, total, rules, best)
        elif is_random:
            try_random_threshold(state, record, histogram, feature, total, rules, best)
        else:
            search_thresholds(state, histogram, feature, total, rules, best)


def search_splits(state: State, thread: int) -> None:
    tree_state = state.tree_state[0]
    if tree_state.n_tasks == 0:
        return
    if thread == 0:
        reset_tile_status(state)
    n_new_nodes = tree_state.n_nodes - tree_state.first_new
    n_groups = len(state.candidates[0])
    item = thread
    while item < n_new_nodes * n_groups:
        new_node, group = divmod(item, n_groups)
        node = tree_state.first_new + new_node
        if state.nodes[log_row(state), node].needs_search:
            search_group(state, thread, node, group, state.candidates[new_node, group])
        item = next_item(state.team)
