"""The best split of each new node, from its histogram.

The round's dense features are cut into groups, and each band of the sparse features is a group too. A thread takes one
group for two siblings, gets the histogram that comes by subtraction, has `scans.py` scan each feature, and leaves the
group's best splits in `State.candidates`. `tree_builder.accept_split` then picks among a node's candidates.
"""

from gpuboost.kernels.cells import TOTAL_CELL
from gpuboost.kernels.cpu.chunks import reset_part_status
from gpuboost.kernels.cpu.compiler import helper, hot_helper, unsigned, widen
from gpuboost.kernels.cpu.intrinsics import count_bits_set
from gpuboost.kernels.cpu.sampling import find_draw_position
from gpuboost.kernels.cpu.scans import FeatureBins, add_bin, bins_at, read_rules, scan_feature
from gpuboost.kernels.cpu.sparse_histogram import WORD_BITS, has_sparse_sums, list_of, subtract_lists, sums_of
from gpuboost.kernels.cpu.state import COUNTS, GRADIENTS, HESSIANS, NOT_DRAWN, CellSums, State
from gpuboost.kernels.cpu.team import next_item
from gpuboost.kernels.records import BY_SUBTRACTION, MISSING_BIN, RecordArray, Split
from gpuboost.kernels.split_rules import NO_SPLIT, Sums, is_within_draw, may_interact, split_score
from gpuboost.kernels.tree_builder import ROOT, log_row, sibling

FEATURES_PER_GROUP = 4
NO_FEATURE = -1  # of a candidate without a split
BINS_PER_DRAW = 32  # Scanning so many bins takes about as long as finding out whether a node has drawn their feature.


@helper
def may_use(state: State, node: int, feature: int) -> bool:
    settings = state.settings[0]
    nodes = state.nodes[log_row(state)]
    draw_position = find_draw_position(state, feature)
    if draw_position == NOT_DRAWN or not is_within_draw(settings, nodes[node], draw_position):
        return False
    return may_interact(settings, nodes, state.splits[log_row(state)], state.interaction_sets, node, feature)


@helper
def offer_feature(state: State, thread: int, node: int, bins: FeatureBins, total: Sums, group: int) -> None:
    """Improve a group's candidate with a feature's splits, if the node may use the feature."""
    record = state.nodes[log_row(state), node]
    candidates = state.candidates[node - state.tree_state[0].first_new]
    asks_first = len(bins.counts) > BINS_PER_DRAW
    if asks_first and not may_use(state, node, bins.feature):
        return
    earlier = state.earlier_splits[thread]
    earlier[0] = candidates[group]
    scan_feature(state, thread, record, bins, total, candidates[group])
    if not asks_first and candidates[group].feature == bins.feature and not may_use(state, node, bins.feature):
        candidates[group] = earlier[0]


# Dense features


@hot_helper
def dense_bins(state: State, node: int, position: int) -> FeatureBins:
    start = state.first_cells[position]
    histogram = state.pool[node % len(state.pool)]
    return bins_at(
        state, state.dense_features[position], state.all_codes, histogram, start, start + state.radixes[position]
    )


@helper
def subtract_bins(state: State, thread: int, node: int, position: int) -> FeatureBins:
    """A node's bins of one dense feature, as its parent's less its sibling's."""
    record = state.nodes[log_row(state), node]
    n_slots = len(state.pool)
    start = state.first_cells[position]
    n_bins = state.radixes[position]
    # The pool may be far larger than the cache, so it gets only what the node's children will need.
    is_read_later = record.depth + 1 < state.tree_state[0].max_depth
    histogram = state.pool[node % n_slots] if is_read_later else state.feature_sums[thread]
    own_start = start if is_read_later else 0
    for channel in range(state.pool.shape[1]):
        own_sums = histogram[channel, own_start:]
        parent_sums = state.pool[record.parent % n_slots, channel, start:]
        sibling_sums = state.pool[sibling(node) % n_slots, channel, start:]
        for place in range(n_bins):
            own_sums[place] = parent_sums[place] - sibling_sums[place]
    return bins_at(state, state.dense_features[position], state.all_codes, histogram, own_start, own_start + n_bins)


@helper
def search_dense_group(state: State, thread: int, node: int, total: Sums, group: int) -> None:
    is_by_subtraction = state.nodes[log_row(state), node].histogram_source == BY_SUBTRACTION
    first = group * FEATURES_PER_GROUP
    for drawn in range(first, min(first + FEATURES_PER_GROUP, state.n_drawn_dense[0])):
        position = state.drawn_dense[drawn]
        # Its children may need even a feature that the node may not use.
        bins = subtract_bins(state, thread, node, position) if is_by_subtraction else dense_bins(state, node, position)
        offer_feature(state, thread, node, bins, total, group)


# Sparse features


@hot_helper
def find_owner(state: State, cell: int) -> int:
    """The position in `sparse_features` of a cell's feature. A table by cell would not stay in the cache."""
    word = unsigned(cell) // unsigned(WORD_BITS)
    n_later_bits = unsigned(WORD_BITS - 1) - unsigned(cell) % unsigned(WORD_BITS)
    return state.owners_before[word] + count_bits_set(state.first_cell_bits[word] << n_later_bits) - 1


@hot_helper
def append_bin(state: State, thread: int, place: int, code: int, sums: Sums) -> None:
    state.feature_codes[thread, unsigned(place)] = code
    state.feature_sums[thread, COUNTS, unsigned(place)] = sums.n_rows
    state.feature_sums[thread, GRADIENTS, unsigned(place)] = sums.gradient
    state.feature_sums[thread, HESSIANS, unsigned(place)] = sums.hessian


@helper
def sparse_bins(state: State, thread: int, feature: int, items: RecordArray[CellSums], common: Sums) -> FeatureBins:
    """A sparse feature's bins in the thread's scratch: its items of a list, with its common bin in its place."""
    common_code = widen(state.common_codes[feature])
    n_below = 0
    while n_below < len(items) and state.cell_codes[items[n_below].cell] < common_code:
        n_below += 1
    append_bin(state, thread, n_below, common_code, common)
    for index in range(len(items)):
        item = items[index]
        append_bin(state, thread, index + (index >= n_below), state.cell_codes[unsigned(item.cell)], sums_of(item))

    n_places = len(items) + 1
    if state.feature_codes[thread, n_places - 1] != MISSING_BIN:
        append_bin(state, thread, n_places, MISSING_BIN, Sums(0, 0, 0))
        n_places += 1
    return bins_at(state, feature, state.feature_codes[thread], state.feature_sums[thread], 0, n_places)


@helper
def search_band(state: State, thread: int, node: int, total: Sums, band: int, best: Split) -> None:
    record = state.nodes[log_row(state), node]
    if record.histogram_source == BY_SUBTRACTION:
        subtract_lists(state, thread, node, widen(record.parent), band)
    items = list_of(state, node % len(state.pool), band)
    group = len(state.candidates[0]) - state.list_lengths.shape[1] + band
    free_rules = read_rules(state, record, 0)
    stop = 1 if band == 0 else 0  # The first item has the totals.
    while stop < len(items):
        start = stop
        rare = sums_of(items[unsigned(start)])
        position = find_owner(state, items[unsigned(start)].cell)
        stop_cell = state.sparse_starts[unsigned(position + 1)]
        stop += 1
        while stop < len(items) and items[unsigned(stop)].cell < stop_cell:
            item = items[unsigned(stop)]
            rare = Sums(rare.n_rows + item.count, rare.gradient + item.gradient, rare.hessian + item.hessian)
            stop += 1
        if rare.n_rows < free_rules.min_samples_leaf:
            continue
        # With one rare bin there is one way to part the rows. Its score does not depend on which side is the left, and
        # a constraint or a penalty can only lower it. So most one-hot columns end here.
        score_to_reach = max(best.split_score, 0.0)
        if stop - start == 1 and split_score(rare, total, free_rules, score_to_reach, True) <= score_to_reach:
            continue
        feature = state.sparse_features[position]
        common = Sums(total.n_rows - rare.n_rows, total.gradient - rare.gradient, total.hessian - rare.hessian)
        offer_feature(state, thread, node, sparse_bins(state, thread, feature, items[start:stop], common), total, group)


# All features


@helper
def sum_root(state: State) -> Sums:
    """The root's sums. The sparse part has a cell for them, and any dense feature's bins add up to them."""
    total = Sums(0, 0, 0)
    if has_sparse_sums(state):
        return sums_of(state.sparse_pool[ROOT, TOTAL_CELL])
    bins = dense_bins(state, ROOT, state.drawn_dense[0])
    for place in range(len(bins.counts)):
        total = add_bin(total, bins, place)
    return total


@helper
def search_group(state: State, thread: int, node: int, total: Sums, group: int) -> None:
    """Find a node's best split among one group of features."""
    record = state.nodes[log_row(state), node]
    if not record.needs_search:
        return
    best = state.candidates[node - state.tree_state[0].first_new, group]
    best.split_score = NO_SPLIT
    best.feature = NO_FEATURE
    if record.count == 0:  # A round may draw no row at all.
        return
    band = group - (len(state.candidates[0]) - state.list_lengths.shape[1])
    if band < 0:
        search_dense_group(state, thread, node, total, group)
    elif has_sparse_sums(state):
        search_band(state, thread, node, total, band, best)


def search_splits(state: State, thread: int) -> None:
    tree_state = state.tree_state[0]
    if tree_state.n_tasks == 0:
        return
    nodes = state.nodes[log_row(state)]
    is_root = tree_state.first_new == ROOT
    # No parent has told the root its sums. The threads run at the same time, so each finds them, and one keeps them.
    root_total = sum_root(state) if is_root and nodes[ROOT].count > 0 else Sums(0, 0, 0)
    if thread == 0:
        reset_part_status(state)
        if is_root:
            nodes[ROOT].gradient = root_total.gradient
            nodes[ROOT].hessian = root_total.hessian

    n_pairs = (tree_state.n_nodes - tree_state.first_new + 1) // 2
    n_groups = len(state.candidates[0])
    item = thread
    while item < n_pairs * n_groups:
        pair, group = divmod(item, n_groups)
        first_node = tree_state.first_new + 2 * pair
        for node in range(first_node, min(first_node + 2, tree_state.n_nodes)):
            total = root_total if is_root else Sums(nodes[node].count, nodes[node].gradient, nodes[node].hessian)
            search_group(state, thread, node, total, group)
        item = next_item(state.team)
