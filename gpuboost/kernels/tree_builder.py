"""A growing tree's bookkeeping on the host: which nodes wait, which are expanded next, and when the tree is done.

The portable kernels run this as plain Python, and the CPU kernels compile the same text with Numba. Both grow one tree
at a time. `cuda/tree_builder.cu` does the same with a block of GPU threads, under the same names, except that it
queues a whole wave at once. The arithmetic of leaf steps and gains is in `split_rules.py`.

A tree starts with `plant_root` and grows in waves. In each wave the kernels sum the histograms that `tasks` lists, and
leave the new nodes' best splits in `candidates`. Then `choose_splits` queues the new nodes, expands some queued ones
into two children each, and lists the next wave's tasks. When nothing is left to do, `close_trees` moves on.

The queue holds the nodes that have a worthwhile split. Without a leaf budget it is a stack of those not yet expanded.
With one it holds the first `max_splits` of them, expanded or not, in the order of `best_first.py`. Two nodes' order
depends only on their ancestors, so a node that drops out never returns, and once every queued node is expanded the
queue is exactly the best-first tree. If an expanded node drops out, its split is undone, and the nodes below it are
"surplus". The queue is then a heap with the next to drop out on top, and `waiting` a heap with the next to expand on
top, so the work for one node grows only with the logarithm of the budget.
"""

import math
from typing import cast

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.exact.hashing import NODE_FEATURES, TREE_DEPTH, combine, derive_key
from gpuboost.exact.sums import HIGHEST_SHIFT, N_BUCKETS, NON_FINITE
from gpuboost.kernels.best_first import FIRST_ON_TOP, LAST_ON_TOP, link_weaker_ancestor, pops_before, push, replace_top
from gpuboost.kernels.protocol import FinishedTrees
from gpuboost.kernels.records import (
    BY_SUBTRACTION,
    FROM_ROWS,
    GROWING,
    GROWN,
    IDLE,
    NO_HISTOGRAM,
    SPECULATION_PARTS,
    HistogramTask,
    LoopState,
    Node,
    RecordArray,
    RecordTable,
    Settings,
    Split,
    TreeState,
)
from gpuboost.kernels.split_rules import (
    bound_children,
    clip_step,
    first_in_ties,
    is_better_split,
    leaf_step,
    split_gain,
)
from gpuboost.kernels.training_inputs import TrainingInputs

ROOT = 0
NO_PARENT = -1
EXPONENT_BIAS = 127  # A float32 with the exponent field e is at least 2**(e − 127), and less than twice that.
LOWEST_USED_EXPONENT = EXPONENT_BIAS - 1 - HIGHEST_SHIFT  # Values with a lower field round to zero at every scale.
LARGEST_MIN_HESSIAN = 2.0**62  # It is above every sum, and still fits in an int64.


class HostState:
    """The arrays that this module works on, and the part of a workspace that only reads them.

    A single record is kept as an array of one, because compiled code can share only arrays. Trees grow in place in the
    log, which is `nodes`, `splits`, `buckets` and `score_log`, and stay there until the engine reads them.
    """

    settings: RecordArray[Settings]
    loop_state: RecordArray[LoopState]
    tree_state: RecordArray[TreeState]
    monotone: HostArray  # [feature]
    interaction_sets: HostArray  # [feature, word]
    nodes: RecordTable[Node]  # [logged tree, node]
    splits: RecordTable[Split]  # [logged tree, node]: the best split of each node that has a gain
    buckets: HostArray  # [logged round, training or validation, metric sum, bucket]
    score_log: HostArray  # [logged round, output, logged row]
    candidates: RecordTable[Split]  # [new node, group of features]: the best split within each group
    tasks: RecordArray[HistogramTask]  # the histograms that the next wave sums from rows
    queue: HostArray  # [position]: a node's number
    waiting: HostArray  # [position]: under a leaf budget, the nodes that were queued and are not expanded
    chosen: HostArray  # the nodes that the last wave expanded

    def __init__(self, inputs: TrainingInputs, candidates_per_node: int) -> None:
        settings = inputs.settings
        log_shape = (inputs.log_trees, settings.node_capacity)
        most_new_nodes = 2 * settings.wave_width
        self.settings = cast(RecordArray[Settings], settings.as_array())
        self.loop_state = cast(RecordArray[LoopState], inputs.first_loop_state())
        self.tree_state = cast(RecordArray[TreeState], np.zeros(1, TreeState.struct))
        self.monotone = inputs.monotone
        self.interaction_sets = inputs.interaction_sets
        self.nodes = cast(RecordTable[Node], np.zeros(log_shape, Node.struct))
        self.splits = cast(RecordTable[Split], np.zeros(log_shape, Split.struct))
        self.buckets = np.zeros((inputs.log_rounds + 1, 2, inputs.n_metric_sums, N_BUCKETS), np.int64)
        self.score_log = np.zeros(inputs.score_log_shape)
        self.candidates = cast(RecordTable[Split], np.zeros((most_new_nodes, candidates_per_node), Split.struct))
        self.tasks = cast(RecordArray[HistogramTask], np.zeros(most_new_nodes, HistogramTask.struct))
        self.queue = np.zeros(settings.node_capacity, np.int64)
        self.waiting = np.zeros(settings.node_capacity, np.int64)
        self.chosen = np.zeros(settings.wave_width, np.int32)

    @property
    def current_tasks(self) -> HostArray:
        return np.asarray(self.tasks[: self.tree_state[0].n_tasks])

    def open_log(self, first_tree: int, stop_tree: int) -> None:
        loop_state = self.loop_state[0]
        loop_state.first_tree = first_tree
        loop_state.stop_tree = stop_tree
        self.buckets[:] = 0

    def next_tree(self) -> int:
        return self.loop_state[0].tree

    def read_log(self, n_trees: int) -> FinishedTrees:
        n_rounds = math.ceil(n_trees / self.settings[0].n_outputs)
        rounds = slice(n_rounds + 1)
        return FinishedTrees(self.nodes[:n_trees], self.splits[:n_trees], self.buckets[rounds], self.score_log[rounds])


# Where the fit stands


def log_row(state: HostState) -> int:
    """The growing tree's row in `state.nodes` and `state.splits`."""
    loop_state = state.loop_state[0]
    return loop_state.tree - loop_state.first_tree


def current_output(state: HostState) -> int:
    return state.loop_state[0].tree % state.settings[0].n_outputs


def is_free_output(state: HostState) -> bool:
    """Whether the growing tree is exempt from the monotone constraints."""
    return current_output(state) >= state.settings[0].n_outputs - state.settings[0].n_free_outputs


def monotone_direction(state: HostState, feature: int) -> int:
    """A feature's constraint in the growing tree: −1, 0 or 1."""
    if state.monotone[feature] != 0 and is_free_output(state):
        return 0
    return state.monotone[feature]


def current_round(state: HostState) -> int:
    return state.loop_state[0].tree // state.settings[0].n_outputs


def draw_number(state: HostState, sample: int) -> int:
    """The number by which one of the present round's samples draws its rows. In boosting it is the round's own."""
    settings = state.settings[0]
    return (current_round(state) * settings.n_outputs + sample) // settings.trees_per_draw


def logged_round(state: HostState) -> int:
    """The present round's row in `state.buckets`. The log may begin in the middle of a round."""
    return current_round(state) - state.loop_state[0].first_tree // state.settings[0].n_outputs


def may_plant(state: HostState) -> bool:
    """Whether no tree is growing, and the log allows another."""
    loop_state = state.loop_state[0]
    return loop_state.may_plant != 0 and loop_state.tree < loop_state.stop_tree


def sibling(node: int) -> int:
    """The other child of a node's parent. Children are made in pairs after the root, so left ones have odd numbers."""
    is_left_child = node % 2 == 1
    return node + 1 if is_left_child else node - 1


# Starting a tree


def start_node(node: Node, parent: int, depth: int, path_hash: int) -> None:
    """Make a record, which an earlier tree may have used, into a leaf that needs no work."""
    node.parent = parent
    node.depth = depth
    node.path_hash = path_hash
    node.gain = 0.0
    node.left = 0
    node.weaker_ancestor = NO_PARENT
    node.n_passed_over = 0
    node.histogram_source = NO_HISTOGRAM
    node.needs_search = False
    node.is_searched = False
    node.moves_rows = False
    node.is_split = False


def estimate_noise(exponent_counts: HostArray, count: int, constant_hessian: int) -> float:
    """About the gain of one split on pure noise, which is the sum of squared gradients over the sum of hessians.

    Float sums would depend on the rows' order, so both come from `exponent_counts`, which is [gradient or hessian,
    exponent]. Each value counts as the power of two below it. For values that are spread evenly on a logarithmic
    scale, that makes the quotient 1.5 times too small.
    """
    sum_squares = 0.0
    sum_hessians = 0.0
    for exponent in range(LOWEST_USED_EXPONENT, NON_FINITE):
        n_gradients = exponent_counts[0, exponent]
        n_hessians = exponent_counts[1, exponent]
        if n_gradients or n_hessians:
            power = exponent - EXPONENT_BIAS
            sum_squares += n_gradients * math.ldexp(1.0, 2 * power)
            sum_hessians += n_hessians * math.ldexp(1.0, power)
    if constant_hessian:
        sum_hessians = float(count)
    if sum_hessians > 0:
        return 1.5 * sum_squares / sum_hessians
    return 0.0


def draw_depth(settings: Settings, round_number: int) -> int:
    """The depth limit of a round's trees."""
    levels_off = derive_key(settings.seed, TREE_DEPTH, round_number) % (settings.depth_spread + 1)
    return min(max(settings.given_depth - levels_off, 1), settings.max_depth)


def plant_root(state: HostState, exponent_counts: HostArray, gradient_scale: float, hessian_scale: float) -> None:
    """Start a tree, given the drawn rows' counts as [gradient or hessian, exponent].

    With a non-finite derivative the tree is one NaN leaf, which the engine reports.
    """
    settings = state.settings[0]
    count = exponent_counts[0].sum()
    root = state.nodes[log_row(state), ROOT]
    start_node(root, NO_PARENT, 0, derive_key(settings.seed, NODE_FEATURES, state.loop_state[0].tree))
    root.count = count
    root.value = np.nan
    root.lower = -settings.max_step
    root.upper = settings.max_step
    root.histogram_source = FROM_ROWS
    root.needs_search = True

    task = state.tasks[0]
    task.node = ROOT
    task.start = 0
    task.count = count

    tree_state = state.tree_state[0]
    tree_state.gradient_scale = gradient_scale
    tree_state.hessian_scale = hessian_scale
    min_hessian = max(np.ceil(settings.min_child_weight * hessian_scale), 1.0)
    tree_state.min_hessian = int(min(min_hessian, LARGEST_MIN_HESSIAN))
    if settings.n_categorical:
        noise = estimate_noise(exponent_counts, count, settings.constant_hessian)
        tree_state.noise = noise if settings.constrained else noise * gradient_scale * gradient_scale
    tree_state.max_depth = draw_depth(settings, current_round(state))
    tree_state.n_nodes = 1
    tree_state.first_new = ROOT
    tree_state.n_queued = 0
    tree_state.n_waiting = 0
    tree_state.n_listed = count
    is_finite = exponent_counts[0, NON_FINITE] + exponent_counts[1, NON_FINITE] == 0
    tree_state.status = GROWING if is_finite else GROWN
    tree_state.n_tasks = 1 if is_finite else 0


# The queue


def widen_draws(state: HostState) -> None:
    """After a forest's search, prepare a second one, in which the nodes that have found no split may use all features.

    The features that a node has drawn may all be constant in it. In boosting the next tree makes up for that, but a
    forest's tree would keep a large leaf.
    """
    settings = state.settings[0]
    tree_state = state.tree_state[0]
    if tree_state.n_tasks == 0:
        return
    for index in range(tree_state.first_new, tree_state.n_nodes):
        node = state.nodes[log_row(state), index]
        if not node.needs_search:
            continue
        candidates = state.candidates[index - tree_state.first_new]
        has_split = False
        for group in range(len(candidates)):
            has_split |= candidates[group].split_score > 0
        if has_split:
            node.needs_search = False
            node.is_searched = True
        else:
            node.n_passed_over = settings.tree_features - settings.node_features


def accept_split(state: HostState, node: int) -> bool:
    """Give a new node the best of its candidates if that one's gain is worthwhile, and say whether it was."""
    settings = state.settings[0]
    tree_state = state.tree_state[0]
    candidates = state.candidates[node - tree_state.first_new]
    record = state.nodes[log_row(state), node]
    first_feature = first_in_ties(settings, record)
    best = candidates[0]
    for group in range(1, len(candidates)):
        candidate = candidates[group]
        if is_better_split(candidate.split_score, candidate.feature, candidate.bin, best, first_feature):
            best = candidate
    if best.split_score > 0:
        gain = split_gain(best.split_score, record, settings, tree_state)
        noise = settings.noise_share * record.value * record.value * record.sum_hessians
        if gain > settings.min_gain and gain > noise:
            record.gain = gain
            state.splits[log_row(state)][node] = best
            return True
    return False


def enqueue(state: HostState, node: int) -> None:
    """Put a node on top of the stack or, if the leaf budget has room for it, in both heaps."""
    nodes = state.nodes[log_row(state)]
    tree_state = state.tree_state[0]
    queue = state.queue
    max_splits = state.settings[0].max_splits
    if max_splits == 0:
        queue[tree_state.n_queued] = node
        tree_state.n_queued += 1
        return

    link_weaker_ancestor(nodes, node)
    if tree_state.n_queued < max_splits:
        push(nodes, queue, tree_state.n_queued, node, LAST_ON_TOP)
        tree_state.n_queued += 1
    else:
        last = queue[0]
        if pops_before(nodes, last, node):
            return
        nodes[last].is_split = False
        replace_top(nodes, queue, tree_state.n_queued, node, LAST_ON_TOP)
    push(nodes, state.waiting, tree_state.n_waiting, node, FIRST_ON_TOP)
    tree_state.n_waiting += 1


def pick_newest_nodes(state: HostState) -> tuple[int, bool]:
    """Fill `state.chosen` from the top of the stack. Return how many nodes are chosen, and whether others still wait.

    The newest nodes go first because their histograms are the likeliest to be still in the pool.
    """
    tree_state = state.tree_state[0]
    n_chosen = min(tree_state.n_queued, state.settings[0].wave_width)
    tree_state.n_queued -= n_chosen
    for index in range(n_chosen):
        state.chosen[index] = state.queue[tree_state.n_queued + index]
    return n_chosen, tree_state.n_queued > 0


def has_waiting_node(state: HostState) -> bool:
    """Whether a node within the leaf budget is not yet expanded. Those that have dropped out stay in `waiting`."""
    if state.tree_state[0].n_waiting == 0:
        return False
    has_dropped_out = pops_before(state.nodes[log_row(state)], state.queue[0], state.waiting[0])
    return not has_dropped_out


def pick_best_nodes(state: HostState) -> tuple[int, bool]:
    """Fill `state.chosen` with the first nodes that wait. Return how many are chosen, and whether others still wait.

    Only the first of them is sure to stay within the leaf budget. The others are expanded on speculation, so they may
    only use the room that is left if the whole budget is still to be spent on sure ones. A wave takes only a part
    of that room, for once it is gone, each further node costs a whole wave.
    """
    settings = state.settings[0]
    tree_state = state.tree_state[0]
    nodes = state.nodes[log_row(state)]
    room_for_expansions = (settings.node_capacity - tree_state.n_nodes) // 2
    spare_expansions = room_for_expansions - settings.max_splits
    most_chosen = min(max(spare_expansions, 0) // SPECULATION_PARTS + 1, settings.wave_width)
    n_chosen = 0
    while n_chosen < most_chosen and has_waiting_node(state):
        state.chosen[n_chosen] = state.waiting[0]
        n_chosen += 1
        tree_state.n_waiting -= 1
        replace_top(nodes, state.waiting, tree_state.n_waiting, state.waiting[tree_state.n_waiting], FIRST_ON_TOP)
    return n_chosen, has_waiting_node(state)


# A wave


def spends_last_leaf(state: HostState, node: int) -> bool:
    """Whether a node is the last in a full leaf budget, so that there will never be room for its children's splits."""
    max_splits = state.settings[0].max_splits
    is_full = max_splits != 0 and state.tree_state[0].n_queued == max_splits
    return is_full and state.queue[0] == node


def can_split(child: Node, settings: Settings, tree_state: TreeState) -> bool:
    """Whether a new node could be split at all, so that it is worth a histogram and a search."""
    is_at_max_depth = child.depth >= tree_state.max_depth
    has_too_few_rows = child.count < 2 * settings.min_samples_leaf
    is_pure = child.value <= settings.lowest_step or child.value >= settings.highest_step
    return not (is_at_max_depth or has_too_few_rows or is_pure)


def expand(state: HostState, node: int, first_child: int) -> None:
    """Make a node's two children from its split, and decide which of them need a histogram and how they get it."""
    settings = state.settings[0]
    tree_state = state.tree_state[0]
    nodes = state.nodes[log_row(state)]
    split = state.splits[log_row(state), node]
    parent = nodes[node]
    parent.left = first_child
    parent.is_split = True

    left = nodes[first_child]
    left.count = split.left_count
    left.gradient = split.left_gradient
    left.hessian = split.left_hessian
    right = nodes[first_child + 1]
    right.count = parent.count - split.left_count
    right.gradient = parent.gradient - split.left_gradient
    right.hessian = parent.hessian - split.left_hessian
    for side in range(2):
        child = nodes[first_child + side]
        start_node(child, node, parent.depth + 1, combine(parent.path_hash, side))
        child.sum_hessians = child.hessian / tree_state.hessian_scale
        child.value = leaf_step(child, parent, settings, tree_state)
        if can_split(child, settings, tree_state) and not spends_last_leaf(state, node):
            child.needs_search = True
            child.histogram_source = FROM_ROWS
            parent.moves_rows = True
    bound_children(parent, left, right, split, monotone_direction(state, split.feature))
    left.value *= settings.learning_rate
    right.value *= settings.learning_rate

    # The pool is a ring, so a histogram lasts until the node that is `n_histogram_slots` later takes its slot.
    has_parent_histogram = node + settings.n_histogram_slots >= tree_state.n_nodes
    if parent.moves_rows and has_parent_histogram:
        right_is_smaller = right.count < left.count
        left.histogram_source = BY_SUBTRACTION if right_is_smaller else FROM_ROWS
        right.histogram_source = FROM_ROWS if right_is_smaller else BY_SUBTRACTION


def list_tasks(state: HostState) -> None:
    """List the new nodes whose histograms are summed from rows, with their rows laid end to end."""
    tree_state = state.tree_state[0]
    nodes = state.nodes[log_row(state)]
    tree_state.n_tasks = 0
    tree_state.n_listed = 0
    for node in range(tree_state.first_new, tree_state.n_nodes):
        record = nodes[node]
        if record.histogram_source == FROM_ROWS:
            task = state.tasks[tree_state.n_tasks]
            task.node = node
            task.start = tree_state.n_listed
            task.count = record.count
            tree_state.n_tasks += 1
            tree_state.n_listed += task.count


def prune(state: HostState) -> None:
    """Rows may have moved on to surplus nodes, so give those the value of the leaf above them."""
    nodes = state.nodes[log_row(state)]
    for index in range(state.tree_state[0].n_nodes):  # A parent comes before its children.
        node = nodes[index]
        is_surplus = index != ROOT and not nodes[node.parent].is_split
        if is_surplus:
            node.value = nodes[node.parent].value


def choose_splits(state: HostState) -> None:
    """End a wave: queue the new nodes, expand the next ones, and finish the tree if that leaves no work."""
    settings = state.settings[0]
    tree_state = state.tree_state[0]
    if tree_state.status != GROWING:
        return
    nodes = state.nodes[log_row(state)]
    if tree_state.first_new == ROOT:
        # The root's sums are known only now, from its histogram.
        root = nodes[ROOT]
        root.sum_hessians = root.hessian / tree_state.hessian_scale
        root.value = leaf_step(root, root, settings, tree_state) * settings.learning_rate
    for node in range(tree_state.first_new, tree_state.n_nodes):
        has_candidates = nodes[node].needs_search or nodes[node].is_searched
        if has_candidates and accept_split(state, node):
            enqueue(state, node)

    if settings.max_splits:
        n_chosen, some_wait = pick_best_nodes(state)
    else:
        n_chosen, some_wait = pick_newest_nodes(state)
    tree_state.first_new = tree_state.n_nodes
    tree_state.n_nodes += 2 * n_chosen
    for index in range(n_chosen):
        expand(state, int(state.chosen[index]), tree_state.first_new + 2 * index)
    list_tasks(state)

    if tree_state.n_tasks == 0 and not some_wait:
        tree_state.status = GROWN
        if settings.max_splits:
            prune(state)


# Finishing a tree


def settle_values(state: HostState) -> None:
    """Turn the refitted steps that the leaves hold into all nodes' values.

    The bounds of monotone constraints came from the Newton steps, so they are found anew from the refitted ones.
    """
    tree_state = state.tree_state[0]
    has_non_finite_root = tree_state.first_new == ROOT  # Only such a tree is grown without a wave.
    if tree_state.status != GROWN or has_non_finite_root:
        return
    nodes = state.nodes[log_row(state)]
    splits = state.splits[log_row(state)]

    # From the leaves up, an inner node's step is the mean over its rows.
    for index in range(tree_state.n_nodes - 1, -1, -1):
        node = nodes[index]
        if node.is_split:
            left = nodes[node.left]
            right = nodes[node.left + 1]
            node.value = (left.value * left.count + right.value * right.count) / node.count

    # From the root down, each step is bounded and shrunk.
    for index in range(tree_state.n_nodes):
        node = nodes[index]
        if node.is_split:
            split = splits[index]
            bound_children(
                node, nodes[node.left], nodes[node.left + 1], split, monotone_direction(state, split.feature)
            )
        is_surplus = index != ROOT and not nodes[node.parent].is_split
        if is_surplus:
            node.value = nodes[node.parent].value
        else:
            node.value = clip_step(node.value, node.lower, node.upper) * state.settings[0].learning_rate


def close_trees(state: HostState) -> None:
    """End a cycle. If its tree is grown, move on to the next tree, which may open a new round."""
    loop_state = state.loop_state[0]
    tree_state = state.tree_state[0]
    loop_state.new_round = False
    if tree_state.status == GROWN:
        tree_state.status = IDLE
        loop_state.tree += 1
        loop_state.new_round = current_output(state) == 0
    loop_state.may_plant = tree_state.status == IDLE
