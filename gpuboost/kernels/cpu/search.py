"""The best split of each new node, from its histogram.

The round's dense features are cut into groups, and each band of the sparse features is a group too. A thread takes one
group for two siblings, gets the histogram that comes by subtraction, has `scans.py` scan each feature, and leaves the
group's best splits in `State.candidates`. `tree_builder.accept_split` then picks among a node's candidates.
"""

from gpuboost.kernels.cells import TOTAL_CELL
from gpuboost.kernels.cpu.chunks import reset_part_status
from gpuboost.kernels.cpu.compiler import helper, hot_helper
from gpuboost.kernels.cpu.scans import FeatureBins, add_bin, bins_at, offer_feature
from gpuboost.kernels.cpu.sparse_histogram import has_sparse_sums, sums_of
from gpuboost.kernels.cpu.sparse_search import search_band
from gpuboost.kernels.cpu.state import State
from gpuboost.kernels.cpu.team import next_item
from gpuboost.kernels.records import BY_SUBTRACTION
from gpuboost.kernels.split_rules import NO_SPLIT, Sums
from gpuboost.kernels.tree_builder import ROOT, log_row, sibling

FEATURES_PER_GROUP = 4
NO_FEATURE = -1  # of a candidate without a split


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


@helper
def sum_root(state: State) -> Sums:
    """The root's sums. The sparse part has a cell for them, and any dense feature's bins add up to them."""
    if has_sparse_sums(state):
        return sums_of(state.sparse_pool[ROOT, TOTAL_CELL])
    total = Sums(0, 0, 0)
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
    n_dense_groups = len(state.candidates[0]) - (len(state.band_starts) - 1)
    if group < n_dense_groups:
        search_dense_group(state, thread, node, total, group)
    elif has_sparse_sums(state):
        search_band(state, thread, node, total, group - n_dense_groups, group)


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
