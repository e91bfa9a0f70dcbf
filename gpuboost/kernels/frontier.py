"""A growing tree's bookkeeping on the host: which nodes wait, which expand, and what they are worth.

The portable kernels run this as plain Python, and the CPU kernels compile the same text with Numba. Both
grow one tree at a time. `cuda/frontier.cu` is its form for a block of GPU threads.

The queue holds the nodes that have a worthwhile split. Without a leaf budget it is a stack of those not yet
expanded. With one it lists the first `max_splits` of them, expanded or not, in the order in which a
best-first search would pop them. Two nodes' order depends only on their ancestors, so a node that falls off
the end never returns, and once every listed node is expanded the list is exactly the best-first tree.
"""

import math
from typing import Any

import numpy as np

from gpuboost.exact import HostArray
from gpuboost.exact.hashing import NODE_COLUMNS, combine, derive_key
from gpuboost.exact.sums import HIGHEST_SHIFT, N_BUCKETS, NON_FINITE
from gpuboost.kernels.protocol import Job, Log
from gpuboost.kernels.records import BUILT, DERIVED, GROWING, GROWN, GROWTH, IDLE, NO_HISTOGRAM, NODE, SPLIT, TASK


class HostState:
    """The arrays that this module works on, and the part of a workspace that only reads them."""

    def __init__(self, job: Job, candidates_per_node: int) -> None:
        settings = job.settings[0]
        log_shape = (job.log_rounds * int(settings["n_outputs"]), settings["node_capacity"])
        self.settings, self.monotone, self.groups = job.settings, job.monotone, job.groups
        self.progress = job.first_progress()
        self.growth = np.zeros(1, GROWTH)
        self.nodes = np.zeros(log_shape, NODE)
        self.splits = np.zeros(log_shape, SPLIT)
        self.candidates = np.zeros((2 * settings["wave_width"], candidates_per_node), SPLIT)  # by new node
        self.tasks = np.zeros(2 * settings["wave_width"], TASK)
        self.queue = np.zeros(settings["node_capacity"], np.int32)
        self.chosen = np.zeros(settings["wave_width"], np.int32)  # the nodes that the last wave expanded
        self.buckets = np.zeros((job.log_rounds + 1, 2, job.n_metrics, N_BUCKETS), np.int64)

    def open_log(self, first_tree: int, stop_tree: int) -> None:
        self.progress["first_tree"], self.progress["stop_tree"] = first_tree, stop_tree
        self.buckets[:] = 0

    def next_tree(self) -> int:
        return int(self.progress[0]["tree"])

    def read_log(self, n_rounds: int) -> Log:
        n_trees = n_rounds * int(self.settings[0]["n_outputs"])
        return Log(self.nodes[:n_trees], self.splits[:n_trees], self.buckets[: n_rounds + 1])


def log_row(state: HostState) -> int:
    return state.progress[0]["tree"] - state.progress[0]["first_tree"]


def current_output(state: HostState) -> int:
    return state.progress[0]["tree"] % state.settings[0]["n_outputs"]


def current_round(state: HostState) -> int:
    return state.progress[0]["tree"] // state.settings[0]["n_outputs"]


def may_plant(state: HostState) -> bool:
    progress = state.progress[0]
    return progress["may_plant"] != 0 and progress["tree"] < progress["stop_tree"]


def sibling(node: int) -> int:
    return ((node - 1) ^ 1) + 1


def start_node(node: Any, parent: int, depth: int, path: int) -> None:
    node["parent"], node["depth"], node["path"] = parent, depth, path
    node["gain"], node["left"] = 0.0, 0
    node["histogram"], node["searched"], node["routed"], node["kept"] = NO_HISTOGRAM, 0, 0, 0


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
    settings, growth, root = state.settings[0], state.growth[0], state.nodes[log_row(state), 0]
    count, finite = exponents[0].sum(), exponents[0, NON_FINITE] + exponents[1, NON_FINITE] == 0
    if settings["n_categorical"]:
        noise = estimate_noise(exponents, count, settings["constant_hessian"])
        growth["noise"] = noise if settings["constrained"] else noise * gradient_scale * gradient_scale
    start_node(root, -1, 0, derive_key(settings["seed"], NODE_COLUMNS, state.progress[0]["tree"]))
    root["count"], root["value"], root["histogram"], root["searched"] = count, np.nan, BUILT, 1
    root["lower"], root["upper"] = -settings["max_step"], settings["max_step"]
    growth["gradient_scale"], growth["hessian_scale"] = gradient_scale, hessian_scale
    growth["min_hessian"] = int(min(max(np.ceil(settings["min_child_weight"] * hessian_scale), 1.0), 2.0**62))
    growth["status"] = GROWING if finite else GROWN
    growth["n_nodes"], growth["first_new"], growth["n_queued"] = 1, 0, 0
    growth["n_tasks"], growth["n_listed"] = 1 if finite else 0, count
    state.tasks[0]["node"], state.tasks[0]["start"], state.tasks[0]["count"] = 0, 0, count


def free_step(gradient: float, weight: float, l1: float) -> float:
    """The Newton step, with the gradient moved towards zero by `l1`. `weight` includes L2."""
    return (0.0 - (gradient - min(max(gradient, -l1), l1))) / weight


def clip(step: float, node: Any) -> float:
    return min(max(step, node["lower"]), node["upper"])


def set_step(node: Any, parent: Any, settings: Any, growth: Any) -> None:
    """Give a node its weight, and as its value the step within its parent's bounds, not yet shrunken."""
    node["weight"], step = float(node["hessian"]) / growth["hessian_scale"], 0.0
    if node["hessian"] > 0:
        step = free_step(node["gradient"] / growth["gradient_scale"], node["weight"] + settings["l2"], settings["l1"])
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


def split_gain(node: Any, rank: float, settings: Any, growth: Any) -> float:
    """From a split's rank, the usual gl²/(hl + λ) + gr²/(hr + λ) − g²/(h + λ)."""
    if settings["constrained"]:
        return rank
    gradient, l2, scale = float(node["gradient"]), settings["l2"], growth["gradient_scale"]
    penalty = gradient * gradient * l2 / (node["weight"] + l2)
    return (rank - penalty) / (node["weight"] + 2.0 * l2) / (scale * scale)


def shared_groups(state: HostState, node: int, word: int) -> int:
    """One word of the interaction groups that have every feature on a node's path."""
    nodes, splits, shared = state.nodes[log_row(state)], state.splits[log_row(state)], 0xFFFFFFFF
    while node:
        node = nodes[node]["parent"] + 0
        shared &= state.groups[splits[node]["feature"], word]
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
    growth, queue, max_splits = state.growth[0], state.queue, state.settings[0]["max_splits"]
    length = place = int(growth["n_queued"])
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
    growth["n_queued"] = min(length + 1, max_splits) if max_splits else length + 1


def beats(rank: float, feature: int, split: Any) -> bool:
    return rank > split["rank"] or (rank == split["rank"] and feature < split["feature"])


def accept_splits(state: HostState, nodes: HostArray, splits: HostArray) -> None:
    """Give each new node its best candidate, and queue it if the gain is worthwhile."""
    settings, growth = state.settings[0], state.growth[0]
    if growth["first_new"] == 0:
        set_step(nodes[0], nodes[0], settings, growth)
        nodes[0]["value"] *= settings["learning_rate"]
    for node in range(growth["first_new"], growth["n_nodes"]):
        if not nodes[node]["searched"]:
            continue
        candidates, best = state.candidates[node - growth["first_new"]], 0
        for index in range(1, len(candidates)):
            if beats(candidates[index]["rank"], candidates[index]["feature"], candidates[best]):
                best = index
        if candidates[best]["rank"] > 0:
            gain = split_gain(nodes[node], candidates[best]["rank"], settings, growth)
            if gain > settings["min_gain"]:
                nodes[node]["gain"], splits[node] = gain, candidates[best]
                enqueue(state, nodes, node)


def pick_nodes(state: HostState, nodes: HostArray) -> tuple[int, int]:
    """Fill `chosen`. Return how many nodes it holds, and how many still wait."""
    settings, growth = state.settings[0], state.growth[0]
    if not settings["max_splits"]:
        # The newest first, while their histograms are still in the pool.
        n_chosen = min(growth["n_queued"], settings["wave_width"])
        growth["n_queued"] -= n_chosen
        for index in range(n_chosen):
            state.chosen[index] = state.queue[growth["n_queued"] + index]
        return n_chosen, growth["n_queued"]
    # Only the first waiting node is sure to be kept. The others may use the room that sure ones never need.
    spare = (settings["node_capacity"] - growth["n_nodes"]) // 2 - settings["max_splits"]
    allowed, n_waiting = min(max(spare, 1), settings["wave_width"]), 0
    for position in range(growth["n_queued"]):
        if not nodes[state.queue[position]]["left"]:
            if n_waiting < allowed:
                state.chosen[n_waiting] = state.queue[position]
            n_waiting += 1
    return min(n_waiting, allowed), max(n_waiting - allowed, 0)


def expand(state: HostState, nodes: HostArray, split: Any, node: int, left: int) -> None:
    """Make a node's children, and decide which of them need a histogram and how they get it."""
    settings, growth, parent = state.settings[0], state.growth[0], nodes[node]
    parent["left"], parent["kept"] = left, 1
    nodes[left]["count"], nodes[left + 1]["count"] = (split["left_count"], parent["count"] - split["left_count"])
    nodes[left]["gradient"], nodes[left]["hessian"] = split["left_gradient"], split["left_hessian"]
    nodes[left + 1]["gradient"] = parent["gradient"] - split["left_gradient"]
    nodes[left + 1]["hessian"] = parent["hessian"] - split["left_hessian"]
    may_split = parent["depth"] + 1 < settings["max_depth"] and parent["position"] + 1 != settings["max_splits"]
    for side in range(2):
        child = nodes[left + side]
        start_node(child, node, parent["depth"] + 1, combine(parent["path"], side))
        set_step(child, parent, settings, growth)
        if may_split and child["count"] // 2 >= settings["min_samples_leaf"]:
            child["searched"], child["histogram"], parent["routed"] = 1, BUILT, 1
    bound_children(parent, nodes[left], nodes[left + 1], state.monotone[split["feature"]])
    nodes[left]["value"] *= settings["learning_rate"]
    nodes[left + 1]["value"] *= settings["learning_rate"]
    if parent["routed"] and growth["n_nodes"] - node <= settings["n_slots"]:  # its slot is not yet reused
        smaller = left + 1 if nodes[left + 1]["count"] < nodes[left]["count"] else left
        nodes[smaller]["histogram"], nodes[sibling(smaller)]["histogram"] = BUILT, DERIVED


def list_tasks(state: HostState, nodes: HostArray) -> None:
    growth = state.growth[0]
    growth["n_tasks"], growth["n_listed"] = 0, 0
    for node in range(growth["first_new"], growth["n_nodes"]):
        if nodes[node]["histogram"] == BUILT:
            task = state.tasks[growth["n_tasks"]]
            task["node"], task["start"], task["count"] = node, growth["n_listed"], nodes[node]["count"]
            growth["n_tasks"] += 1
            growth["n_listed"] += nodes[node]["count"]


def prune(state: HostState, nodes: HostArray) -> None:
    """Drop the expansions that fell out of the budget. Rows below one get the value of the surviving leaf."""
    for node in range(state.growth[0]["n_nodes"]):
        if nodes[node]["position"] >= state.settings[0]["max_splits"]:
            nodes[node]["kept"] = 0
        if node and not nodes[nodes[node]["parent"]]["kept"]:
            nodes[node]["value"] = nodes[nodes[node]["parent"]]["value"]


def choose_splits(state: HostState) -> None:
    growth = state.growth[0]
    if growth["status"] != GROWING:
        return
    nodes, splits = state.nodes[log_row(state)], state.splits[log_row(state)]
    accept_splits(state, nodes, splits)
    n_chosen, n_waiting = pick_nodes(state, nodes)
    growth["first_new"] = growth["n_nodes"]
    growth["n_nodes"] += 2 * n_chosen
    for index in range(n_chosen):
        node = int(state.chosen[index])
        expand(state, nodes, splits[node], node, growth["first_new"] + 2 * index)
    list_tasks(state, nodes)
    if growth["n_tasks"] == 0 and n_waiting == 0:
        growth["status"] = GROWN
        if state.settings[0]["max_splits"]:
            prune(state, nodes)


def settle_values(state: HostState) -> None:
    """From refitted steps in the leaves, all nodes' values. The bounds are found anew, in the steps' units."""
    settings, growth = state.settings[0], state.growth[0]
    if growth["status"] != GROWN or growth["first_new"] == 0:
        return
    nodes, splits = state.nodes[log_row(state)], state.splits[log_row(state)]
    for index in range(growth["n_nodes"] - 1, -1, -1):
        if nodes[index]["kept"]:
            left, right = nodes[nodes[index]["left"]], nodes[nodes[index]["left"] + 1]
            nodes[index]["value"] = (left["value"] * left["count"] + right["value"] * right["count"]) / nodes[index][
                "count"
            ]
    for index in range(growth["n_nodes"]):
        node = nodes[index]
        if node["kept"]:
            bound_children(node, nodes[node["left"]], nodes[node["left"] + 1], state.monotone[splits[index]["feature"]])
        is_surplus = index > 0 and not nodes[node["parent"]]["kept"]
        node["value"] = (
            nodes[node["parent"]]["value"] if is_surplus else clip(node["value"], node) * settings["learning_rate"]
        )


def close_trees(state: HostState) -> None:
    progress, growth = state.progress[0], state.growth[0]
    progress["new_round"] = 0
    if growth["status"] == GROWN:
        growth["status"] = IDLE
        progress["tree"] += 1
        progress["new_round"] = current_output(state) == 0
    progress["may_plant"] = growth["status"] == IDLE
