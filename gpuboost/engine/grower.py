"""The grower: trees grow in waves, each of which serves all open nodes."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from gpuboost.array_types import Array, HostArray
from gpuboost.kernels.protocol import FinishedTrees, TrainingInputs, Workspace
from gpuboost.model.forest import LEAF, TREE_NODE

Derivatives = Callable[[Array], tuple[Array, Array]]


def open_round(workspace: Workspace) -> None:
    workspace.draw_samples()
    workspace.compute_gradients()


def take_step(workspace: Workspace, n_waves: int, opens_next_round: bool) -> None:
    workspace.plant_roots()
    for _ in range(n_waves):
        workspace.route_rows()
        workspace.build_histograms()
        workspace.search_splits()
        workspace.choose_splits()
    workspace.refit_leaves()
    workspace.update_scores()
    workspace.close_trees()
    if opens_next_round:
        open_round(workspace)


class Grower:
    """Drives a workspace. One step grows whole trees if their depth is known, and else some waves of them."""

    def __init__(
        self, workspace: Workspace, inputs: TrainingInputs, n_waves: int, derivatives: Derivatives | None
    ) -> None:
        """`derivatives` is for a loss whose gradients come from array code, which cannot be recorded."""
        self.workspace, self.tree, self.n_outputs = workspace, inputs.first_tree, len(inputs.scores)
        self.derivatives = derivatives
        if derivatives is None:
            open_round(workspace)
        # A bound method here would make a cycle, and the device's memory would wait for the garbage collector.
        step = partial(take_step, workspace, n_waves, opens_next_round=derivatives is None)
        self.replay = workspace.record(step)
        self.steps_per_round = float(-(-self.n_outputs // inputs.settings.n_tree_slots))  # at least; then as observed

    def grow(self, n_rounds: int) -> FinishedTrees:
        """Queue the steps that these rounds should take, and only then look. Spare steps do nothing."""
        first, stop, n_steps = self.tree, self.tree + n_rounds * self.n_outputs, 0
        self.workspace.open_log(first, stop)
        if self.derivatives is not None:  # one round at a time
            self.workspace.write_derivatives(*self.derivatives(self.workspace.read_scores()))
            open_round(self.workspace)
        while self.tree < stop:
            steps = math.ceil((stop - self.tree) / self.n_outputs * self.steps_per_round)
            self.replay(steps)
            self.tree, n_steps = self.workspace.next_tree(), n_steps + steps
            if self.tree < stop:
                self.steps_per_round = 1.1 * n_steps * self.n_outputs / max(self.tree - first, 1)
        return self.workspace.read_log(n_rounds)


def collect_trees(log: FinishedTrees, edges: HostArray) -> tuple[HostArray, HostArray, HostArray]:
    """The logged trees' kept nodes in breadth-first order, each tree's size, and the category sets."""
    tree, node = np.arange(len(log.nodes)), np.zeros(len(log.nodes), np.intp)
    levels = []
    while len(tree):
        levels.append((tree, node))
        splits = log.nodes["is_split"][tree, node] != 0
        tree, node = (np.repeat(tree[splits], 2), (log.nodes["left"][tree, node][splits, None] + [0, 1]).ravel())
    tree, node = np.concatenate(levels, axis=1)
    order = np.argsort(tree, kind="stable")
    tree, node = tree[order], node[order]

    nodes, kept = np.zeros(len(node), TREE_NODE), np.flatnonzero(log.nodes["is_split"][tree, node])
    nodes["value"] = log.nodes["value"][tree, node]
    nodes["count"] = log.nodes["count"][tree, node]
    nodes["weight"] = log.nodes["sum_hessians"][tree, node]
    split = log.splits[tree[kept], node[kept]]
    nodes["feature"] = LEAF
    nodes["feature"][kept], nodes["missing_left"][kept] = split["feature"], split["missing_left"]
    nodes["categorical"][kept] = split["categorical"]
    nodes["threshold"][kept] = np.where(split["categorical"], 0, edges[split["feature"], split["bin"]])
    nodes["gain"][kept] = log.nodes["gain"][tree[kept], node[kept]]
    return nodes, np.bincount(tree), split["left_bins"][split["categorical"] != 0]
