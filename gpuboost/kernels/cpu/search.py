"""The best split of each new node, from its histogram.

The round's dense features are cut into groups. A thread takes one group for two siblings, gets the histogram that comes
by subtraction, has `scans.py` scan each feature, and leaves the group's best splits in `State.candidates`. Nodes
without a histogram go to `small_nodes.py`, and `sparse_search.py` adds a candidate for each band of the sparse
features. `tree_builder.accept_split` then picks among a node's candidates.
"""

from gpuboost.kernels.cells import TOTAL_CELL
from gpuboost.kernels.cpu.chunks import is_small, reset_part_status
from gpuboost.kernels.cpu.compiler import helper, hot_helper
from gpuboost.kernels.cpu.scans import FeatureBins, add_bin, bins_at, clear_candidate, count_dense_groups, offer_feature
from gpuboost.kernels.cpu.small_nodes import count_parts, search_part
from gpuboost.kernels.cpu.sparse_histogram import has_sparse_sums, sums_of
from gpuboost.kernels.cpu.state import State
from gpuboost.kernels.cpu.team import next_item
from gpuboost.kernels.records import BY_SUBTRACTION
from gpuboost.kernels.split_rules import Sums
from gpuboost.kernels.tree_builder import ROOT, log_row, sibling

FEATURES_PER_GROUP = 4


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
    is_read_later = record.depth + 1 < state.tree_state[0].max_depth and record.count > state.small_count[0]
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
def count_items(state: State, node: int) -> int:
    """The items of work in a node's search: the groups of its features, or if it is small the parts."""
    if node >= state.tree_state[0].n_nodes or not state.nodes[log_row(state), node].needs_search:
        return 0
    return count_parts(state, node) if is_small(state, node) else count_dense_groups(state)


@helper
def search_item(state: State, thread: int, node: int, root_total: Sums, item: int) -> None:
    n_items = count_items(state, node)
    if item >= n_items:
        return
    # A small node has fewer items than candidates.
    for group in range(item, count_dense_groups(state), n_items):
        clear_candidate(state, node, group)
    record = state.nodes[log_row(state), node]
    total = root_total if node == ROOT else Sums(record.count, record.gradient, record.hessian)
    if is_small(state, node):
        search_part(state, thread, node, total, item)
    elif record.count > 0:  # A round may draw no row at all.
        search_dense_group(state, thread, node, total, item)


def search_splits(state: State, thread: int) -> None:
    tree_state = state.tree_state[0]
    if tree_state.n_tasks == 0:
        return
    root = state.nodes[log_row(state), ROOT]
    is_root = tree_state.first_new == ROOT
    # No parent has told the root its sums. The threads run at the same time, so each finds them, and one keeps them.
    root_total = sum_root(state) if is_root and root.count > 0 else Sums(0, 0, 0)
    if thread == 0:
        reset_part_status(state)
        if is_root:
            root.gradient = root_total.gradient
            root.hessian = root_total.hessian

    first_item = 0
    item = thread
    for first_node in range(tree_state.first_new, tree_state.n_nodes, 2):
        n_items = max(count_items(state, first_node), count_items(state, first_node + 1))
        while item < first_item + n_items:
            for node in range(first_node, first_node + 2):
                search_item(state, thread, node, root_total, item - first_item)
            item = next_item(state.team)
        first_item += n_items
