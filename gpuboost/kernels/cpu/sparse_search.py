"""The search of the sparse features, which goes through a node's lists and so meets only the bins with rows."""

from gpuboost.kernels.cpu.compiler import helper, hot_helper, unsigned, widen
from gpuboost.kernels.cpu.intrinsics import count_bits_set
from gpuboost.kernels.cpu.scans import (
    FeatureBins,
    append_bin,
    bins_at,
    clear_candidate,
    count_dense_groups,
    offer_feature,
    read_rules,
)
from gpuboost.kernels.cpu.sparse_histogram import WORD_BITS, has_sparse_sums, list_of, subtract_lists, sums_of
from gpuboost.kernels.cpu.state import CellSums, State
from gpuboost.kernels.cpu.team import next_item
from gpuboost.kernels.records import BY_SUBTRACTION, MISSING_BIN, RecordArray
from gpuboost.kernels.split_rules import Sums, split_score
from gpuboost.kernels.tree_builder import log_row


@hot_helper
def find_owner(state: State, cell: int) -> int:
    """The position in `sparse_features` of a cell's feature. A table by cell would not stay in the cache."""
    word = unsigned(cell) // unsigned(WORD_BITS)
    n_later_bits = unsigned(WORD_BITS - 1) - unsigned(cell) % unsigned(WORD_BITS)
    return state.owners_before[word] + count_bits_set(state.first_cell_bits[word] << n_later_bits) - 1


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
def search_band(state: State, thread: int, node: int, band: int, group: int) -> None:
    """Find a node's best split in one band, and leave it as the candidate of this group."""
    record = state.nodes[log_row(state), node]
    total = Sums(record.count, record.gradient, record.hessian)
    if record.histogram_source == BY_SUBTRACTION:
        subtract_lists(state, thread, node, widen(record.parent), band)
    items = list_of(state, node % len(state.pool), band)
    best = state.candidates[node - state.tree_state[0].first_new, group]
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
        if stop - start == 1:
            score = split_score(rare, total, free_rules, score_to_reach, True)
            may_win_tie = score > 0 and free_rules.first_feature > 0  # Otherwise the earlier feature would.
            if score < score_to_reach or (score == score_to_reach and not may_win_tie):
                continue
        feature = state.sparse_features[position]
        common = Sums(total.n_rows - rare.n_rows, total.gradient - rare.gradient, total.hessian - rare.hessian)
        offer_feature(state, thread, node, sparse_bins(state, thread, feature, items[start:stop], common), total, group)


def search_bands(state: State, thread: int) -> None:
    """A thread takes one band for two siblings. This follows `search.search_splits`, which gives the root its sums."""
    tree_state = state.tree_state[0]
    if tree_state.n_tasks == 0:
        return
    nodes = state.nodes[log_row(state)]
    n_pairs = (tree_state.n_nodes - tree_state.first_new + 1) // 2
    n_bands = len(state.band_starts) - 1
    item = thread
    while item < n_pairs * n_bands:
        pair, band = divmod(item, n_bands)
        group = count_dense_groups(state) + band
        first_node = tree_state.first_new + 2 * pair
        for node in range(first_node, min(first_node + 2, tree_state.n_nodes)):
            if not nodes[node].needs_search:
                continue
            clear_candidate(state, node, group)
            if nodes[node].count > 0 and has_sparse_sums(state):
                search_band(state, thread, node, band, group)
        item = next_item(state.team)
