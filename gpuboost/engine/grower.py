"""The grower, which drives a workspace through the rounds, and the reading of the trees that it leaves.

Trees grow in waves. A wave routes the rows of the nodes that were just expanded, builds the children's histograms,
searches them for splits, and chooses the nodes to expand next. A cycle is a fixed number of waves, between the
operations that start and finish trees. An operation with nothing to do does nothing, so the same cycle serves every
stage of a fit: it is recorded once, and replayed without waiting for the device.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from gpuboost.array_types import Array, HostArray
from gpuboost.kernels.binned import BinLayout
from gpuboost.kernels.blocks import spans
from gpuboost.kernels.protocol import FinishedTrees, Workspace
from gpuboost.kernels.records import SET_WORDS
from gpuboost.kernels.round_queue import RoundSums
from gpuboost.kernels.training_inputs import TrainingInputs
from gpuboost.model.forest import LEAF, TREE_NODE

# From the scores as [output, row] to the training rows' gradients and hessians.
Derivatives = Callable[[Array], tuple[Array, Array]]
CollectedTrees = tuple[HostArray, HostArray, HostArray]  # the first fields of `GrownRounds`

CYCLE_MARGIN = 1.1  # A few idle cycles cost less than waiting for the device once more.
NODES_IN_CACHE = 1 << 12  # Records are converted field by field, which is quick only while they stay there.


class GrownRounds(NamedTuple):
    """A burst's trees as a `Forest` holds them, but in the kernels' units, and their metrics."""

    nodes: HostArray
    sizes: HostArray
    sets: HostArray
    buckets: HostArray  # as in `FinishedTrees`
    scores: HostArray  # the same
    sums: Sequence[RoundSums] = ()  # [round]: of the metrics that a `RoundQueue` has measured


def join_trees(parts: Sequence[CollectedTrees]) -> CollectedTrees:
    if len(parts) == 1:
        return parts[0]
    nodes, sizes, sets = (np.concatenate(arrays) for arrays in zip(*parts, strict=True))
    return nodes, sizes, sets


def open_round(workspace: Workspace) -> None:
    workspace.draw_samples()
    workspace.compute_gradients()


def run_cycle(workspace: Workspace, n_waves: int, opens_next_round: bool) -> None:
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
    """Drives a workspace. One cycle grows whole trees if their depth is known, and else some waves of them."""

    def __init__(
        self, workspace: Workspace, inputs: TrainingInputs, n_waves: int, derivatives: Derivatives | None
    ) -> None:
        """`derivatives` is for a loss whose gradients come from array code, which cannot be recorded."""
        self.workspace = workspace
        self.derivatives = derivatives
        self.n_outputs = inputs.settings.n_outputs
        self.n_tree_slots = inputs.settings.n_tree_slots
        self.log_trees = inputs.log_trees
        self.next_tree = inputs.first_tree
        self.stop_tree = inputs.first_tree  # the first after those of the present burst
        self.log_stop = inputs.first_tree  # the first after those of them that the log now has room for
        # A round takes at least a cycle for each set of trees that grow side by side. Bursts correct this estimate.
        self.cycles_per_round: float = math.ceil(self.n_outputs / self.n_tree_slots)

        opens_own_rounds = derivatives is None
        if opens_own_rounds:
            open_round(workspace)
        # A bound method here would make a cycle, and the device's memory would wait for the garbage collector.
        cycle = partial(run_cycle, workspace, n_waves, opens_next_round=opens_own_rounds)
        self.replay = workspace.record(cycle)

    def open_burst(self, n_rounds: int) -> None:
        """Allow these rounds. `queue_cycles` and `close_burst` follow. With `derivatives`, `n_rounds` must be 1."""
        self.stop_tree = self.next_tree + n_rounds * self.n_outputs
        self.open_log()
        if self.derivatives is not None:
            gradients, hessians = self.derivatives(self.workspace.read_scores())
            self.workspace.write_derivatives(gradients, hessians)
            open_round(self.workspace)

    def open_log(self) -> None:
        self.log_stop = min(self.next_tree + self.log_trees, self.stop_tree)
        self.workspace.open_log(self.next_tree, self.log_stop)

    def count_cycles_left(self) -> int:
        """An estimate, for the log's trees that are not known to be finished."""
        rounds_left = (self.log_stop - self.next_tree) / self.n_outputs
        return math.ceil(rounds_left * self.cycles_per_round)

    def queue_cycles(self) -> None:
        """Queue the cycles that the log's trees should take, without waiting for the device."""
        self.replay(self.count_cycles_left())

    def close_burst(self, collect: Callable[[FinishedTrees], CollectedTrees]) -> GrownRounds:
        """Finish the burst. `collect` reads the log, as `collect_trees` or `collect_roots` does.

        If the log holds only a part of a round, it is filled several times, and the metrics come with the last part.
        """
        parts = []
        while True:
            log = self.wait_for_log()
            parts.append(collect(log))
            if self.next_tree >= self.stop_tree:
                return GrownRounds(*join_trees(parts), log.buckets, log.scores)
            self.open_log()
            self.queue_cycles()

    def finish(self) -> None:
        """Nothing outlasts a burst."""

    def wait_for_log(self) -> FinishedTrees:
        """Wait for the queued cycles, and run more for as long as they were not enough."""
        first_tree = self.next_tree
        n_cycles_run = 0
        while True:
            n_cycles_run += self.count_cycles_left()
            self.next_tree = self.workspace.next_tree()
            if self.next_tree >= self.log_stop:
                return self.workspace.read_log(self.log_stop - first_tree)
            n_trees_grown = max(self.next_tree - first_tree, self.n_tree_slots)
            self.cycles_per_round = CYCLE_MARGIN * n_cycles_run * self.n_outputs / n_trees_grown
            self.queue_cycles()


def list_breadth_first(logged_nodes: HostArray) -> tuple[HostArray, HostArray]:
    """The nodes that pruning has kept, tree by tree and level by level, as their trees and their places in the log."""
    n_trees, capacity = logged_nodes.shape
    all_nodes = logged_nodes.reshape(-1)
    tree = np.arange(n_trees)
    place = tree * capacity
    levels = []  # Each has that level of all trees.
    while len(tree):
        levels.append((tree, place))
        is_split = all_nodes["is_split"][place] != 0
        tree = tree[is_split]
        left_child = tree * capacity + all_nodes["left"][place[is_split]]
        tree = np.repeat(tree, 2)
        place = np.column_stack([left_child, left_child + 1]).ravel()
    tree, place = np.concatenate(levels, axis=1)
    by_tree = np.argsort(tree, kind="stable")
    return tree[by_tree], place[by_tree]


def convert_nodes(log: FinishedTrees, places: HostArray, layout: BinLayout, nodes: HostArray) -> HostArray:
    """Fill in TREE_NODE records, which are zero, from these places of the log. Return their category sets."""
    logged = log.nodes.reshape(-1).take(places)
    nodes["feature"] = LEAF
    nodes["value"] = logged["value"]
    nodes["count"] = logged["count"]
    nodes["weight"] = logged["sum_hessians"]

    inner = np.flatnonzero(logged["is_split"])
    splits = log.splits.reshape(-1).take(places[inner])
    is_categorical = splits["categorical"] != 0
    nodes["feature"][inner] = splits["feature"]
    nodes["missing_left"][inner] = splits["missing_left"]
    nodes["categorical"][inner] = splits["categorical"]
    nodes["threshold"][inner] = np.where(is_categorical, 0, layout.upper_edges(splits["feature"], splits["bin"]))
    nodes["gain"][inner] = logged["gain"][inner]
    return splits["left_bins"][is_categorical]


def collect_trees(log: FinishedTrees, layout: BinLayout) -> CollectedTrees:
    """The logged trees as a `Forest` holds them: its nodes, each tree's size, and the category sets."""
    tree, places = list_breadth_first(log.nodes)
    nodes = np.zeros(len(places), TREE_NODE)
    sets = [convert_nodes(log, places[block], layout, nodes[block]) for block in spans(len(places), NODES_IN_CACHE)]
    return nodes, np.bincount(tree), np.concatenate(sets)


def collect_roots(log: FinishedTrees) -> CollectedTrees:
    """The same with each tree cut down to its root. That is cheap, and still shows whether the fit has diverged."""
    roots = np.zeros(len(log.nodes), TREE_NODE)
    roots["feature"] = LEAF
    roots["value"] = log.nodes["value"][:, 0]
    return roots, np.ones(len(roots), np.int64), np.zeros((0, SET_WORDS), np.uint32)
