"""A growing tree's bookkeeping on the host: which nodes wait, which expand, and what they are worth.

The portable kernels run this as plain Python, and the CPU kernels compile the same text with Numba. Both
grow one tree at a time. `cuda/tree_builder.cu` is its form for a block of GPU threads.

The queue holds the nodes that have a worthwhile split. Without a leaf budget it is a stack of those not yet
expanded. With one it lists the first `max_splits` of them, expanded or not, in the order in which a
best-first search would pop them. Two nodes' order depends only on their ancestors, so a node that falls off
the end never returns, and once every listed node is expanded the list is exactly the best-first tree.
"""

import math
from typing import Any

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.exact.hashing import NODE_COLUMNS, combine, derive_key
from gpuboost.exact.sums import HIGHEST_SHIFT, N_BUCKETS, NON_FINITE
from gpuboost.kernels.protocol import FinishedTrees, TrainingInputs
from gpuboost.kernels.records import (
    BY_SUBTRACTION,
    FROM_ROWS,
    GROWING,
    GROWN,
    IDLE,
    NO_HISTOGRAM,
    Node,
    Split,
    Task,
    TreeState,
)


class HostState:
    """The arrays that this module works on, and the part of a workspace that only reads them."""

    def __init__(self, inputs: TrainingInputs, candidates_per_node: int) -> None:
        settings = inputs.settings
        log_shape = (inputs.log_rounds * int(settings.n_outputs), settings.node_capacity)
        self.settings, self.monotone, self.interaction_sets = (
            inputs.settings.as_array(),
            inputs.monotone,
            inputs.interaction_sets,
        )
        self.loop_state = inputs.first_loop_state()
        self.tree_state = np.zeros(1, TreeState.struct)
        self.nodes = np.zeros(log_shape, Node.struct)
        self.splits = np.zeros(log_shape, Split.struct)
        self.candidates = np.zeros((2 * settings.wave_width, candidates_per_node), Split.struct)  # by new node
        self.tasks = np.zeros(2 * settings.wave_width, Task.struct)
        self.queue = np.zeros(settings.node_capacity, np.int32)
        self.chosen = np.zeros(settings.wave_width, np.int32)  # the nodes that the last wave expanded
        self.buckets = np.zeros((inputs.log_rounds + 1, 2, inputs.n_metrics, N_BUCKETS), np.int64)

    @property
    def current_tasks(self) -> HostArray:
        return self.tasks[: self.tree_state[0]["n_tasks"]]

    def open_log(self, first_tree: int, stop_tree: int) -> None:
        self.loop_state["first_tree"], self.loop_state["stop_tree"] = first_tree, stop_tree
        self.buckets[:] = 0

    def next_tree(self) -> int:
        return int(self.loop_state[0]["tree"])

    def read_log(self, n_rounds: int) -> FinishedTrees:
        n_trees = n_rounds * int(self.settings[0].n_outputs)
        return FinishedTrees(self.nodes[:n_trees], self.splits[:n_trees], self.buckets[: n_rounds + 1])


def log_row(state: HostState) -> int:
    return state.loop_state[0]["tree"] - state.loop_state[0]["first_tree"]


def current_output(state: HostState) -> int:
    return state.loop_state[0]["tree"] % state.settings[0].n_outputs


def current_round(state: HostState) -> int:
    return state.loop_state[0]["tree"] // state.settings[0].n_outputs


def may_plant(state: HostState) -> bool:
    loop_state = state.loop_state[0]
    return loop_state["may_plant"] != 0 and loop_state["tree"] < loop_state["stop_tree"]


def sibling(node: int) -> int:
    return ((node - 1) ^ 1) + 1


def start_node(node: Any, parent: int, depth: int, path: int) -> None:
    node["parent"], node["depth"], node["path"] = parent, depth, path
    node["gain"], node["left"] = 0.0, 0
    node["histogram_source"], node["needs_search"], node["moves_rows"], node["is_split"] = NO_HISTOGRAM, 0, 0, 0


def estimate_noise(exponents: HostArray, count: int, constant_hessian: bool) -> float:
    """The sum of squared gradients over the sum of hessians, roughly, from their counts by exponent."""
    squares = hessians = 0.0
    for field in range(126 - HIGHEST_SHIFT, NON_FINITE):
        if exponents[0, field] or exponents[1, field]:
            squares += exponents[0, field] * math.ldexp(1.0, 2 * (field - 127))
            hessians += exponents[1, field] * math.ldexp(1.0, field - 127)
    hessians = float(count) if constant_hessian else hessians
    return 1.5 * squares / hessians if hessians > 0 else 0.0


def plant_root(state: HostState, exponents: HostArray, gradient_scale: float, hessian_scale: float) -> None:
    """Start a tree, given the counts of gradients and hessians by exponent.

    With a non-finite gradient it is one NaN leaf, which the engine reports.
    """
    settings, tree_state, root = state.settings[0], state.tree_state[0], state.nodes[log_row(state), 0]
    count, finite = exponents[0].sum(), exponents[0, NON_FINITE] + exponents[1, NON_FINITE] == 0
    if settings.n_categorical:
        noise = estimate_noise(exponents, count, settings.constant_hessian)
        tree_state["noise"] = noise if settings.constrained else noise * gradient_scale * gradient_scale
    start_node(root, -1, 0, derive_key(settings.seed, NODE_COLUMNS, state.loop_state[0]["tree"]))
    root["count"], root["value"], root["histogram_source"], root["needs_search"] = count, np.nan, FROM_ROWS, 1
    root["lower"], root["upper"] = -settings.max_step, settings.max_step
    tree_state["gradient_scale"], tree_state["hessian_scale"] = gradient_scale, hessian_scale
    tree_state["min_hessian"] = int(min(max(np.ceil(settings.min_child_weight * hessian_scale), 1.0), 2.0**62))
    tree_state["status"] = GROWING if finite else GROWN
    tree_state["n_nodes"], tree_state["first_new"], tree_state["n_queued"] = 1, 0, 0
    tree_state["n_tasks"], tree_state["n_listed"] = 1 if finite else 0, count
    state.tasks[0]["node"], state.tasks[0]["start"], state.tasks[0]["count"] = 0, 0, count


def newton_step(gradient: float, weight: float, l1: float) -> float:
    """The Newton step, with the gradient moved towards zero by `l1`. `weight` includes L2."""
    return (0.0 - (gradient - min(max(gradient, -l1), l1))) / weight


def clip(step: float, node: Any) -> float:
    return min(max(step, node["lower"]), node["upper"])


def set_step(node: Any, parent: Any, settings: Any, tree_state: Any) -> None:
    """Give a node its weight, and as its value the step within its parent's bounds, not yet shrunken."""
    node["sum_hessians"], step = float(node["hessian"]) / tree_state["hessian_scale"], 0.0
    if node["hessian"] > 0:
        step = newton_step(
            node["gradient"] / tree_state["gradient_scale"], node["sum_hessians"] + settings.l2, settings.l1
        )
    node["value"] = clip(step, parent)


def bound_children(parent: Any, left: Any, right: Any, direction: int) -> None:
    """On a monotone feature the middle of the two steps parts the children, so that depends on ancestors only."""
    middle = 0.5 * clip(left["value"], parent) + 0.5 * clip(right["value"], parent)
    left["lower"], right["lower"] = (
        middle if direction < 0 else parent["lower"],
        middle if direction > 0 else parent["lower"],
    )
    left["upper"], right["upper"] = (
        middle if direction > 0 else parent["upper"],
        middle if direction < 0 else parent["upper"],
    )


def split_gain(node: Any, rank: float, settings: Any, tree_state: Any) -> float:
    """From a split's rank, the usual gl²/(hl + λ) + gr²/(hr + λ) − g²/(h + λ)."""
    if settings.constrained:
        return rank
    gradient, l2, scale = float(node["gradient"]), settings.l2, tree_state["gradient_scale"]
    penalty = gradient * gradient * l2 / (node["sum_hessians"] + l2)
    return (rank - penalty) / (node["sum_hessians"] + 2.0 * l2) / (scale * scale)


def shared_interaction_sets(state: HostState, node: int, word: int) -> int:
    """One word of the interaction interaction_sets that have every feature on a node's path."""
    nodes, splits, shared = state.nodes[log_row(state)], state.splits[log_row(state)], 0xFFFFFFFF
    while node:
        node = nodes[node]["parent"] + 0
        shared &= state.interaction_sets[splits[node]["feature"], word]
    return shared


def precedes(nodes: HostArray, first: int, second: int) -> bool:
    """Best-first order: the higher gain, then the shorter path from the root, then the path further left."""
    if nodes[first]["gain"] != nodes[second]["gain"]:
        return nodes[first]["gain"] > nodes[second]["gain"]
    if nodes[first]["depth"] != nodes[second]["depth"]:
        return nodes[first]["depth"] < nodes[second]["depth"]
    while nodes[first]["parent"] != nodes[second]["parent"]:
        first, second = nodes[first]["parent"], nodes[second]["parent"]
    return first < second


def enqueue(state: HostState, nodes: HostArray, node: int) -> None:
    tree_state, queue, max_splits = state.tree_state[0], state.queue, state.settings[0].max_splits
    length = place = int(tree_state["n_queued"])
    if max_splits and node:
        # A node is popped after its parent, and then before the first node that it precedes.
        place = int(nodes[nodes[node]["parent"]]["position"]) + 1
        while place < length and precedes(nodes, queue[place], node):
            place += 1
        if place >= max_splits:
            return
    for position in range(length, place, -1):
        queue[position] = queue[position - 1]
        nodes[queue[position]]["position"] = position
    queue[place], nodes[node]["position"] = node, place
    tree_state["n_queued"] = min(length + 1, max_splits) if max_splits else length + 1


def beats(rank: float, feature: int, split: Any) -> bool:
    return rank > split["split_score"] or (rank == split["split_score"] and feature < split["feature"])


def accept_splits(state: HostState, nodes: HostArray, splits: HostArray) -> None:
    """Give each new node its best candidate, and queue it if the gain is worthwhile."""
    settings, tree_state = state.settings[0], state.tree_state[0]
    if tree_state["first_new"] == 0:
        set_step(nodes[0], nodes[0], settings, tree_state)
        nodes[0]["value"] *= settings.learning_rate
    for node in range(tree_state["first_new"], tree_state["n_nodes"]):
        if not nodes[node]["needs_search"]:
            continue
        candidates, best = state.candidates[node - tree_state["first_new"]], 0
        for index in range(1, len(candidates)):
            if beats(candidates[index]["split_score"], candidates[index]["feature"], candidates[best]):
                best = index
        if candidates[best]["split_score"] > 0:
            gain = split_gain(nodes[node], candidates[best]["split_score"], settings, tree_state)
            if gain > settings.min_gain:
                nodes[node]["gain"], splits[node] = gain, candidates[best]
                enqueue(state, nodes, node)


def pick_nodes(state: HostState, nodes: HostArray) -> tuple[int, int]:
    """Fill `chosen`. Return how many nodes it holds, and how many still wait."""
    settings, tree_state = state.settings[0], state.tree_state[0]
    if not settings.max_splits:
        # The newest first, while their histograms are still in the pool.
        n_chosen = min(tree_state["n_queued"], settings.wave_width)
        tree_state["n_queued"] -= n_chosen
        for index in range(n_chosen):
            state.chosen[index] = state.queue[tree_state["n_queued"] + index]
        return n_chosen, tree_state["n_queued"]
    # Only the first waiting node is sure to be kept. The others may use the room that sure ones never need.
    spare = (settings.node_capacity - tree_state["n_nodes"]) // 2 - settings.max_splits
    allowed, n_waiting = min(max(spare, 1), settings.wave_width), 0
    for position in range(tree_state["n_queued"]):
        if not nodes[state.queue[position]]["left"]:
            if n_waiting < allowed:
                state.chosen[n_waiting] = state.queue[position]
            n_waiting += 1
    return min(n_waiting, allowed), max(n_waiting - allowed, 0)


def expand(state: HostState, nodes: HostArray, split: Any, node: int, left: int) -> None:
    """Make a node's children, and decide which of them need a histogram and how they get it."""
    settings, tree_state, parent = state.settings[0], state.tree_state[0], nodes[node]
    parent["left"], parent["is_split"] = left, 1
    nodes[left]["count"], nodes[left + 1]["count"] = (split["left_count"], parent["count"] - split["left_count"])
    nodes[left]["gradient"], nodes[left]["hessian"] = split["left_gradient"], split["left_hessian"]
    nodes[left + 1]["gradient"] = parent["gradient"] - split["left_gradient"]
    nodes[left + 1]["hessian"] = parent["hessian"] - split["left_hessian"]
    may_split = parent["depth"] + 1 < settings.max_depth and parent["position"] + 1 != settings.max_splits
    for side in range(2):
        child = nodes[left + side]
        start_node(child, node, parent["depth"] + 1, combine(parent["path"], side))
        set_step(child, parent, settings, tree_state)
        if may_split and child["count"] // 2 >= settings.min_samples_leaf:
            child["needs_search"], child["histogram_source"], parent["moves_rows"] = 1, FROM_ROWS, 1
    bound_children(parent, nodes[left], nodes[left + 1], state.monotone[split["feature"]])
    nodes[left]["value"] *= settings.learning_rate
    nodes[left + 1]["value"] *= settings.learning_rate
    if (
        parent["moves_rows"] and tree_state["n_nodes"] - node <= settings.n_histogram_slots
    ):  # its slot is not yet reused
        smaller = left + 1 if nodes[left + 1]["count"] < nodes[left]["count"] else left
        nodes[smaller]["histogram_source"], nodes[sibling(smaller)]["histogram_source"] = FROM_ROWS, BY_SUBTRACTION


def list_tasks(state: HostState, nodes: HostArray) -> None:
    tree_state = state.tree_state[0]
    tree_state["n_tasks"], tree_state["n_listed"] = 0, 0
    for node in range(tree_state["first_new"], tree_state["n_nodes"]):
        if nodes[node]["histogram_source"] == FROM_ROWS:
            task = state.tasks[tree_state["n_tasks"]]
            task["node"], task["start"], task["count"] = node, tree_state["n_listed"], nodes[node]["count"]
            tree_state["n_tasks"] += 1
            tree_state["n_listed"] += nodes[node]["count"]


def prune(state: HostState, nodes: HostArray) -> None:
    """Drop the expansions that fell out of the budget. Rows below one get the value of the surviving leaf."""
    for node in range(state.tree_state[0]["n_nodes"]):
        if nodes[node]["position"] >= state.settings[0].max_splits:
            nodes[node]["is_split"] = 0
        if node and not nodes[nodes[node]["parent"]]["is_split"]:
            nodes[node]["value"] = nodes[nodes[node]["parent"]]["value"]


def choose_splits(state: HostState) -> None:
    tree_state = state.tree_state[0]
    if tree_state["status"] != GROWING:
        return
    nodes, splits = state.nodes[log_row(state)], state.splits[log_row(state)]
    accept_splits(state, nodes, splits)
    n_chosen, n_waiting = pick_nodes(state, nodes)
    tree_state["first_new"] = tree_state["n_nodes"]
    tree_state["n_nodes"] += 2 * n_chosen
    for index in range(n_chosen):
        node = int(state.chosen[index])
        expand(state, nodes, splits[node], node, tree_state["first_new"] + 2 * index)
    list_tasks(state, nodes)
    if tree_state["n_tasks"] == 0 and n_waiting == 0:
        tree_state["status"] = GROWN
        if state.settings[0].max_splits:
            prune(state, nodes)


def settle_values(state: HostState) -> None:
    """From refitted steps in the leaves, all nodes' values. The bounds are found anew, in the steps' units."""
    settings, tree_state = state.settings[0], state.tree_state[0]
    if tree_state["status"] != GROWN or tree_state["first_new"] == 0:
        return
    nodes, splits = state.nodes[log_row(state)], state.splits[log_row(state)]
    for index in range(tree_state["n_nodes"] - 1, -1, -1):
        if nodes[index]["is_split"]:
            left, right = nodes[nodes[index]["left"]], nodes[nodes[index]["left"] + 1]
            nodes[index]["value"] = (left["value"] * left["count"] + right["value"] * right["count"]) / nodes[index][
                "count"
            ]
    for index in range(tree_state["n_nodes"]):
        node = nodes[index]
        if node["is_split"]:
            bound_children(node, nodes[node["left"]], nodes[node["left"] + 1], state.monotone[splits[index]["feature"]])
        is_surplus = index > 0 and not nodes[node["parent"]]["is_split"]
        node["value"] = (
            nodes[node["parent"]]["value"] if is_surplus else clip(node["value"], node) * settings.learning_rate
        )


def close_trees(state: HostState) -> None:
    loop_state, tree_state = state.loop_state[0], state.tree_state[0]
    loop_state["new_round"] = 0
    if tree_state["status"] == GROWN:
        tree_state["status"] = IDLE
        loop_state["tree"] += 1
        loop_state["new_round"] = current_output(state) == 0
    loop_state["may_plant"] = tree_state["status"] == IDLE
