"""What each operation of a workspace has written, reduced to what must be equal on every kernel set.

The sets keep their buffers in different orders, and leave different leftovers in the parts that nothing reads.
"""

from collections.abc import Callable, Sequence

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.exact.sums import N_BUCKETS, bucket_totals
from gpuboost.kernels.arrays import flush, to_host
from gpuboost.kernels.buffers import NOT_KEPT, count_summed_channels
from gpuboost.kernels.protocol import Workspace
from gpuboost.kernels.records import GROWING, IDLE, LoopState, Settings, Split, TreeState
from gpuboost.kernels.split_rules import first_in_ties, tie_rank

Snapshot = dict[str, HostArray]  # by the name of a buffer, or of a field of its records

ROOT_FIELDS = ("count", "path_hash", "lower", "upper", "parent", "depth", "histogram_source", "needs_search")
TREE_COUNTS = ("status", "n_nodes", "first_new", "n_queued", "n_tasks", "n_listed")
OWN_COUNTS = ("n_waiting", "n_settled")  # Only some kernel sets keep these.


def field_names(dtype: np.dtype[np.void], without: Sequence[str] = ()) -> list[str]:
    assert dtype.names is not None
    return [name for name in dtype.names if name not in without]


def fields_of(title: str, records: HostArray, names: Sequence[str] | None = None) -> Snapshot:
    """The named fields of an array of records, or all of them."""
    if names is None:
        names = field_names(records.dtype)
    return {f"{title}.{name}": records[name] for name in names}


def describe_splits(title: str, splits: HostArray) -> Snapshot:
    """A threshold has no set of bins, and a subset has no threshold."""
    splits = splits.copy()
    is_categorical = splits["categorical"] != 0
    splits["bin"][is_categorical] = 0
    splits["left_bins"][~is_categorical] = 0
    return fields_of(title, splits)


class Snapshots:
    """Has a method for binning and for each operation of `Workspace`, to be called after it."""

    def __init__(self, workspace: Workspace, settings: Settings) -> None:
        self.workspace = workspace
        self.buffers = workspace.buffers()
        self.settings = settings

    def after(self, operation: str) -> Snapshot:
        take_snapshot: Callable[[], Snapshot] = getattr(self, operation)
        return take_snapshot()

    @property
    def tree_state(self) -> TreeState:
        return self.buffers.records("tree_state")[0]

    def of_tree(self, name: str) -> HostArray:
        """The growing tree's "nodes" or "splits". Between trees there are none."""
        loop_state: LoopState = self.buffers.records("loop_state")[0]
        log = self.buffers.records(name).reshape(-1, self.settings.node_capacity)
        if self.tree_state.status == IDLE:
            return log[0, :0]
        return log[loop_state.tree - loop_state.first_tree, : self.tree_state.n_nodes]

    def tasks(self) -> HostArray:
        return self.buffers.records("tasks")[: self.tree_state.n_tasks]

    def bin(self) -> Snapshot:
        entries = self.buffers.entries()
        return {"bins": self.buffers.bins(), "starts of entries": entries.starts, "entries": entries.values}

    def draw_samples(self) -> Snapshot:
        return {"draws": self.buffers.draws(), "features": self.buffers.features()}

    def compute_gradients(self) -> Snapshot:
        is_drawn = self.buffers.draws()[..., None] > 0
        # A GPU flushes subnormal derivatives, and they round to zero on any device.
        derivatives = flush(np.where(is_drawn, self.buffers.derivatives(), 0))
        # For the same reason the lowest buckets may differ, so only the totals are compared.
        buckets = self.buffers.buckets().reshape(-1, N_BUCKETS)
        metric_sums = bucket_totals(buckets)
        return {"gradients": derivatives[..., 0], "hessians": derivatives[..., 1], "metric sums": metric_sums}

    def plant_roots(self) -> Snapshot:
        tree_state = self.buffers.records("tree_state")
        if self.tree_state.status != GROWING:
            return fields_of("tree_state", tree_state, ["status"])
        # Only categorical splits read the noise, so the host does not compute it for others.
        unused_fields = OWN_COUNTS if self.settings.n_categorical else (*OWN_COUNTS, "noise")
        snapshot = fields_of("tree_state", tree_state, field_names(tree_state.dtype, without=unused_fields))
        root = self.of_tree("nodes")[:1]
        return snapshot | fields_of("nodes", root, ROOT_FIELDS)

    def route_rows(self) -> Snapshot:
        nodes = self.tasks()["node"]
        return {f"rows of node {node}": np.sort(self.buffers.rows_of(task)) for task, node in enumerate(nodes)}

    def build_histograms(self) -> Snapshot:
        n_channels = count_summed_channels(self.settings)
        snapshot = {}
        for node in self.tasks()["node"].tolist():
            histogram = self.buffers.histogram(node)
            snapshot[f"histogram of node {node}"] = histogram if histogram is NOT_KEPT else histogram[:n_channels]
        return snapshot

    def search_splits(self) -> Snapshot:
        if not self.tree_state.n_tasks:
            return {}
        nodes = self.of_tree("nodes")
        new_nodes = nodes[self.tree_state.first_new :]
        # Each set cuts the features into its own groups, and keeps a candidate for each group.
        candidates = self.buffers.records("candidates").reshape(2 * self.settings.wave_width, -1)
        best = np.zeros(len(new_nodes), Split.struct)
        for index in np.flatnonzero(new_nodes["needs_search"] | new_nodes["is_searched"]):
            own = candidates[index]
            first_feature = first_in_ties(self.settings, new_nodes[index])
            ranks = [tie_rank(feature, first_feature) for feature in own["feature"].tolist()]
            winner: Split = own[np.lexsort((ranks, -own["split_score"]))[0]]
            if winner.split_score > 0:
                best[index] = winner
        root_sums = fields_of("nodes", nodes[:1], ["gradient", "hessian"])
        draws = fields_of("nodes", nodes, ["n_passed_over"])
        return root_sums | draws | describe_splits("candidates", best)

    def choose_splits(self) -> Snapshot:
        nodes = self.of_tree("nodes")
        if self.tree_state.first_new == 0:  # No tree has begun, or a gradient is not finite.
            return fields_of("nodes", nodes, ["value"])
        has_split = nodes["gain"] > 0
        snapshot = fields_of("tree_state", self.buffers.records("tree_state"), TREE_COUNTS)
        snapshot |= fields_of("nodes", nodes)
        snapshot |= describe_splits("splits", self.of_tree("splits")[has_split])
        snapshot |= fields_of("tasks", self.tasks())
        return snapshot

    def refit_leaves(self) -> Snapshot:
        return fields_of("nodes", self.of_tree("nodes"), ["value"])

    def update_scores(self) -> Snapshot:
        snapshot = {"scores": self.buffers.scores()}
        if self.settings.is_forest:
            snapshot["times left out"] = to_host(self.workspace.read_times_left_out())
        return snapshot

    def close_trees(self) -> Snapshot:
        return fields_of("loop_state", self.buffers.records("loop_state"), ["tree", "may_plant", "new_round"])
