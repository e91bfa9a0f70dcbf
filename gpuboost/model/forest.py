r"""A model's trees, as one flat table of nodes.

The trees follow one another in the table, a round at a time, and a round has one tree for each output. Each tree's
nodes are in breadth-first order. Every split has two children, so the children of a tree's j-th split, counting from 0,
are its nodes 2j + 1 and 2j + 2, and no links need to be stored:

          0
         / \            node        0      1      2      3      4      5      6
        1   2           is a      split   leaf  split  split   leaf   leaf   leaf
           / \          j           0             1      2
          3   4         children   1, 2          3, 4   5, 6
         / \
        5   6

The arrays of a `Forest` are what a model file stores. All else is derived from them when it is first needed.
Outside this drawing, a node's number is its place in the whole table.
"""

import hashlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.kernels.arrays import narrow_thresholds
from gpuboost.kernels.blocks import spans
from gpuboost.kernels.protocol import PackedTrees
from gpuboost.kernels.records import BRANCH, SET_WORDS

LEAF = -1  # A leaf has this in place of a feature.
NODE_LIMIT = 2**31  # Kernels number the nodes with int32.
NODES_AT_ONCE = 1 << 18  # A forest may fill most of the memory, so what reads all its nodes takes so many at a time.

# A node of a finished tree. The fields' names, types and order are part of the model file.
TREE_NODE = np.dtype(
    [
        ("feature", "<i4"),
        ("missing_left", "u1"),  # 1 if missing values go left
        ("categorical", "u1"),  # 1 if its rule is the next of the forest's category sets, and not its threshold
        ("threshold", "<f8"),  # Values up to and including it go left.
        ("value", "<f8"),  # what a leaf adds to the score, or what a split would add if it were a leaf
        ("count", "<i8"),  # its training rows
        ("weight", "<f8"),  # the sum of their hessians
        ("gain", "<f8"),
    ]
)
NODE_BYTES = np.dtype((np.void, TREE_NODE.itemsize))  # NumPy copies these many times faster than records.

# A forest's arrays, in the order of its fields.
TABLE_TYPES = {
    "intercept": np.dtype("f8"),
    "nodes": TREE_NODE,
    "sizes": np.dtype("i8"),
    "sets": np.dtype("u4"),
    "weight_sums": np.dtype("f8"),
}
# The fields that decide the scores, each with whether it does so in a split, and in a leaf.
HASHED_FIELDS = (
    ("feature", True, True),
    ("value", False, True),
    ("threshold", True, False),
    ("missing_left", True, False),
    ("categorical", True, True),
)
COVER_TOLERANCE = 1e-9  # A cover may differ from its children's sum by this share, which allows for rounding.


@dataclass(frozen=True, eq=False)
class Forest:
    """The trees of a model. An output's raw score is its intercept plus one leaf of each of its trees, in order."""

    intercept: HostArray  # [output]
    nodes: HostArray  # [node]: TREE_NODE records
    sizes: HostArray  # [tree]: its number of nodes
    sets: HostArray  # [categorical split, word]: a bit for each category code that goes left
    weight_sums: HostArray | None = None  # [node]: the sum of its rows' sample weights, if they had any
    _packed_by_dtype: dict[str, PackedTrees] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def empty(cls, intercept: HostArray) -> "Forest":
        """A forest without trees."""
        nodes = np.zeros(0, TREE_NODE)
        sizes = np.zeros(0, np.int64)
        sets = np.zeros((0, SET_WORDS), "<u4")
        return cls(intercept, nodes, sizes, sets)

    @classmethod
    def join(cls, parts: Sequence["Forest"]) -> "Forest":
        """The rounds of all parts, one after another, with the intercept of the first."""
        nodes = np.concatenate([part.nodes.view(NODE_BYTES) for part in parts]).view(TREE_NODE)
        sizes = np.concatenate([part.sizes for part in parts])
        sets = np.concatenate([part.sets for part in parts])
        has_weights = any(part.weight_sums is not None for part in parts)
        weight_sums = np.concatenate([part.covers for part in parts]) if has_weights else None
        return cls(parts[0].intercept, nodes, sizes, sets, weight_sums)

    @classmethod
    def drain(cls, parts: list["Forest"]) -> "Forest":
        """As `join`, but it empties the list, and frees each part as it is copied. All or none must have weights."""
        n_nodes = sum(len(part.nodes) for part in parts)
        whole = cls(
            intercept=parts[0].intercept,
            nodes=np.empty(n_nodes, TREE_NODE),  # Its pages take memory only once they are written.
            sizes=np.concatenate([part.sizes for part in parts]),
            sets=np.concatenate([part.sets for part in parts]),
            weight_sums=None if parts[0].weight_sums is None else np.empty(n_nodes),
        )
        stop = n_nodes
        while parts:
            part = parts.pop()
            own_nodes = slice(stop - len(part.nodes), stop)
            whole.nodes.view(NODE_BYTES)[own_nodes] = part.nodes.view(NODE_BYTES)
            if whole.weight_sums is not None:
                whole.weight_sums[own_nodes] = part.covers
            stop = own_nodes.start
        return whole

    @classmethod
    def weighted_sum(cls, members: Sequence["Forest"], weights: Sequence[float]) -> "Forest":
        """A forest whose scores are the weighted sum of the members'. The weights sum to 1.

        The rounds are interleaved, so that the first tenth of them has the first tenth of each member's.
        """
        joined = cls.join([member.scaled(weight) for member, weight in zip(members, weights, strict=True)])
        progress = np.concatenate([(np.arange(member.n_rounds) + 0.5) / member.n_rounds for member in members])
        intercepts = np.array([member.intercept for member in members])  # [member, output]
        means = [math.fsum(own * weights) for own in intercepts.T]
        # Only those of spreads differ, and the others must not be rounded.
        intercept = np.where((intercepts == intercepts[0]).all(axis=0), intercepts[0], means)
        return replace(joined.take_rounds(np.argsort(progress, kind="stable")), intercept=intercept)

    @classmethod
    def from_tables(cls, arrays: Mapping[str, HostArray]) -> "Forest":
        """The reverse of `tables`. Other arrays are ignored, and nothing is checked: see `check`."""
        return cls(arrays["intercept"], arrays["nodes"], arrays["sizes"], arrays["sets"], arrays.get("weight_sums"))

    def tables(self) -> dict[str, HostArray]:
        """The arrays, under the names that they have in a file."""
        tables = {"intercept": self.intercept, "nodes": self.nodes, "sizes": self.sizes, "sets": self.sets}
        if self.weight_sums is not None:
            tables["weight_sums"] = self.weight_sums
        return tables

    def __reduce__(self) -> tuple[type["Forest"], tuple[HostArray, ...]]:
        """Leave the derived arrays out of a pickle."""
        return Forest, tuple(self.tables().values())

    @property
    def n_outputs(self) -> int:
        return len(self.intercept)

    @property
    def n_trees(self) -> int:
        return len(self.sizes)

    @property
    def n_rounds(self) -> int:
        return self.n_trees // self.n_outputs

    @cached_property
    def covers(self) -> HostArray:
        """[node]: the weight of its training rows, by which explanations weigh it. Rows without weights count as 1."""
        if self.weight_sums is None:
            return self.nodes["count"].astype(np.float64)
        return self.weight_sums

    @cached_property
    def output_of_tree(self) -> HostArray:
        """[tree]: the output to whose score it adds. A round's trees are in the order of the outputs."""
        return np.arange(self.n_trees) % self.n_outputs

    @cached_property
    def output_of_node(self) -> HostArray:
        """[node]: the output to whose score its tree adds."""
        return np.repeat(self.output_of_tree, self.sizes)

    @cached_property
    def tree_of_node(self) -> HostArray:
        """[node]: the tree that it belongs to."""
        return np.repeat(np.arange(self.n_trees), self.sizes)

    @cached_property
    def starts(self) -> HostArray:
        """[tree + 1]: each tree's root, and after them the number of nodes."""
        return np.cumulative_sum(self.sizes, include_initial=True)

    @cached_property
    def is_leaf(self) -> HostArray:
        """[node]: whether it has no children."""
        return self.nodes["feature"] == LEAF

    @cached_property
    def left(self) -> HostArray:
        """[node]: its left child, or itself if it is a leaf. The right child is the node after the left one."""
        # A tree with s splits has 2s + 1 nodes. So if the trees before tree t have S splits, its root is node 2S + t,
        # and the left child of its j-th split is node 2S + t + 2j + 1. That split is the (S + j + 1)-th of the table.
        n_splits_so_far = np.cumsum(~self.is_leaf)
        left_child = self.tree_of_node + 2 * n_splits_so_far - 1
        return np.where(self.is_leaf, np.arange(len(self.nodes)), left_child)

    @cached_property
    def levels(self) -> list[HostArray]:
        """For each depth from the roots down, the nodes of all trees at that depth."""
        levels = []
        level = self.starts[:-1]
        while len(level):
            levels.append(level)
            splits = level[~self.is_leaf[level]]
            left_children = self.left[splits]
            level = np.concatenate([left_children, left_children + 1])
        return levels

    @cached_property
    def depth(self) -> HostArray:
        """[node]: the number of splits above it."""
        depth_of_node = np.zeros(len(self.nodes), np.int32)
        for depth, level in enumerate(self.levels):
            depth_of_node[level] = depth
        return depth_of_node

    @cached_property
    def sets_before(self) -> HostArray:
        """[node + 1]: the number of categorical splits before it. For such a split, that is its row of `sets`."""
        return np.cumulative_sum(self.nodes["categorical"], dtype=np.int64, include_initial=True)

    @cached_property
    def sets_before_tree(self) -> HostArray:
        """[tree + 1]: the same for each root, without an array as long as the table."""
        return np.searchsorted(np.flatnonzero(self.nodes["categorical"]), self.starts)

    @property
    def max_depth(self) -> int:
        return max((int(part.depth.max()) for part, _ in self.parts(NODES_AT_ONCE)), default=0)

    def node_blocks(self) -> Iterator[HostArray]:
        """The nodes in order, in views that cut through trees."""
        return (self.nodes[block] for block in spans(len(self.nodes), NODES_AT_ONCE))

    def parts(self, n_nodes: int) -> Iterator[tuple["Forest", int]]:
        """Runs of whole rounds with about so many nodes, each with the number of its first tree."""
        rounds_at_once = self.n_rounds * n_nodes // max(len(self.nodes), 1)
        for rounds in spans(self.n_rounds, rounds_at_once):
            yield self.rounds(rounds.start, rounds.stop), rounds.start * self.n_outputs

    def rounds(self, start: int, stop: int) -> "Forest":
        """The rounds from `start` to before `stop`, with the same intercept. Its arrays are views of these."""
        trees = slice(start * self.n_outputs, stop * self.n_outputs)
        nodes = slice(self.starts[trees.start], self.starts[trees.stop])
        sets = slice(self.sets_before_tree[trees.start], self.sets_before_tree[trees.stop])
        weight_sums = None if self.weight_sums is None else self.weight_sums[nodes]
        return Forest(self.intercept, self.nodes[nodes], self.sizes[trees], self.sets[sets], weight_sums)

    def take_rounds(self, rounds: HostArray) -> "Forest":
        """The rounds with these numbers, in this order."""
        trees = (rounds[:, None] * self.n_outputs + np.arange(self.n_outputs)).ravel()
        sizes = self.sizes[trees]
        new_roots = np.cumsum(sizes) - sizes
        old_places = np.arange(sizes.sum()) + np.repeat(self.starts[trees] - new_roots, sizes)
        nodes = self.nodes.view(NODE_BYTES)[old_places].view(TREE_NODE)
        sets = self.sets[self.sets_before[old_places[nodes["categorical"] != 0]]]
        weight_sums = None if self.weight_sums is None else self.weight_sums[old_places]
        return Forest(self.intercept, nodes, sizes, sets, weight_sums)

    def scaled(self, factor: float) -> "Forest":
        """The same trees with their values times a factor. So are their gains, by which a column's importance goes."""
        nodes = self.nodes.view(NODE_BYTES).copy().view(TREE_NODE)
        nodes["value"] *= factor
        nodes["gain"] *= factor
        return replace(self, nodes=nodes)

    def only(self, is_chosen: HostArray) -> "Forest":
        """A forest in which only the trees that are marked in `is_chosen`, as [tree], add to the scores.

        Rounds without a chosen tree are dropped. In the rest, each other tree becomes a leaf of zero, so that every
        tree keeps its output.
        """
        round_is_kept = is_chosen.reshape(self.n_rounds, self.n_outputs).any(axis=1)
        tree_is_kept = np.repeat(round_is_kept, self.n_outputs)
        sizes = np.where(is_chosen, self.sizes, 1)[tree_is_kept]

        node_is_chosen = is_chosen[self.tree_of_node]
        is_kept_root = tree_is_kept[self.tree_of_node] & (self.depth == 0)
        node_is_kept = node_is_chosen | is_kept_root
        zero_leaf = np.zeros((), TREE_NODE)
        zero_leaf["feature"] = LEAF
        nodes = self.nodes[node_is_kept]
        nodes[~node_is_chosen[node_is_kept]] = zero_leaf

        set_is_chosen = node_is_chosen[self.nodes["categorical"] != 0]
        weight_sums = None if self.weight_sums is None else self.weight_sums[node_is_kept]
        return Forest(self.intercept, nodes, sizes, self.sets[set_is_chosen], weight_sums)

    def packed(self, dtype: str) -> PackedTrees:
        """The trees as the prediction kernels read them, for features of "float32" or "float64". It is made once."""
        if dtype not in self._packed_by_dtype:
            self._packed_by_dtype[dtype] = self._pack(dtype)
        return self._packed_by_dtype[dtype]

    def _pack(self, dtype: str) -> PackedTrees:
        """It goes by parts, whose derived arrays are dropped. For deep trees those would outweigh the result."""
        branches = np.zeros(len(self.nodes), BRANCH[dtype])
        depths = np.zeros(self.n_trees, np.int32)
        for part, first_tree in self.parts(NODES_AT_ONCE):
            first_node = self.starts[first_tree]
            own_branches = part._branches(dtype, first_node, self.sets_before_tree[first_tree])
            branches[first_node : first_node + len(own_branches)] = own_branches
            last_nodes = part.starts[1:] - 1  # In breadth-first order, no node of a tree is deeper than its last.
            depths[first_tree : first_tree + part.n_trees] = part.depth[last_nodes]

        unused_set = np.zeros((1, SET_WORDS), np.uint32)
        trees = PackedTrees(
            branches=branches,
            values=self.nodes["value"].astype(np.float64),
            roots=self.starts[:-1].astype(np.int32),
            depths=depths,
            sets=np.concatenate([unused_set, self.sets]),
        )
        trees.layouts = {}
        return trees

    def _branches(self, dtype: str, n_earlier_nodes: int, n_earlier_sets: int) -> HostArray:
        """[node]: BRANCH records. A leaf sends every row left, to itself, so that a walk need not test for leaves."""
        nodes = self.nodes
        thresholds = np.where(self.is_leaf, np.inf, nodes["threshold"])
        missing_left = self.is_leaf | nodes["missing_left"]
        # Sets count from 1, and 0 means none.
        set_number = np.where(nodes["categorical"], n_earlier_sets + self.sets_before[1:], 0)

        branches = np.zeros(len(nodes), BRANCH[dtype])
        branches["threshold"] = narrow_thresholds(thresholds, dtype)
        branches["feature"] = np.where(self.is_leaf, 0, nodes["feature"])
        branches["left"] = n_earlier_nodes + self.left
        branches["rule"] = (set_number << 1) | missing_left
        return branches

    def digest(self) -> bytes:
        """A hash of what decides the scores. Counts, covers, hessian sums, gains and the values of splits do not."""
        digest = hashlib.sha256(np.array([self.n_outputs, self.n_trees], "<i8").tobytes())
        digest.update(self.intercept.astype("<f8").tobytes())
        for name, of_splits, of_leaves in HASHED_FIELDS:
            for nodes in self.node_blocks():
                is_hashed = np.where(nodes["feature"] == LEAF, of_leaves, of_splits)
                digest.update(nodes[name][is_hashed].tobytes())
        digest.update(self.sets.tobytes())
        return digest.digest()

    def check(self, is_categorical: HostArray) -> None:
        """Raise ValueError unless this is a sound forest over features that are categorical where marked.

        A kernel may then walk it without testing any index. Each check is safe to compute only once those before it
        have passed, so their order matters.
        """
        self._check_arrays()
        self._check_trees(n_features=len(is_categorical))
        self._check_rules(is_categorical)
        self._check_values()
        self._check_weight_sums()

    def _check_arrays(self) -> None:
        has_right_types = all(array.dtype == TABLE_TYPES[name] for name, array in self.tables().items())
        require(has_right_types, "array types")

        are_one_dimensional = all(array.ndim == 1 for array in (self.intercept, self.nodes, self.sizes))
        require(are_one_dimensional and self.n_outputs > 0, "array shapes")

        n_nodes = len(self.nodes)
        has_whole_rounds = self.n_trees % self.n_outputs == 0
        require(has_whole_rounds and n_nodes < NODE_LIMIT, "number of trees")

        # Without the upper bound, huge sizes could overflow to the right sum.
        sizes_are_in_range = ((self.sizes > 0) & (self.sizes <= n_nodes)).all()
        trees_fill_the_table = self.sizes.sum() == n_nodes
        require(sizes_are_in_range and trees_fill_the_table, "tree sizes")

    def _check_trees(self, n_features: int) -> None:
        features = self.nodes["feature"]
        features_exist = ((features >= LEAF) & (features < n_features)).all()
        require(features_exist, "feature numbers")

        splits = np.flatnonzero(~self.is_leaf)
        n_splits_of_tree = np.bincount(self.tree_of_node[splits], minlength=self.n_trees)
        splits_have_two_children = (2 * n_splits_of_tree + 1 == self.sizes).all()
        require(splits_have_two_children, "tree shapes")

        children_follow_parents = (self.left[splits] > splits).all()  # So every walk ends.
        require(children_follow_parents, "node order")

    def _check_rules(self, is_categorical: HostArray) -> None:
        splits_on_categories = ~self.is_leaf & is_categorical[self.nodes["feature"]]
        flags_match_features = (self.nodes["categorical"] == splits_on_categories).all()
        require(flags_match_features, "categorical splits")

        n_categorical_splits = self.sets_before[-1]
        each_has_a_set = self.sets.shape == (n_categorical_splits, SET_WORDS)
        require(each_has_a_set, "category sets")

        missing_sides_are_flags = (self.nodes["missing_left"] <= 1).all()  # A higher bit would change the set's number.
        thresholds_are_numbers = not np.isnan(self.nodes["threshold"]).any()
        require(missing_sides_are_flags and thresholds_are_numbers, "split rules")

    def _check_values(self) -> None:
        values_are_finite = np.isfinite(self.nodes["value"]).all() and np.isfinite(self.intercept).all()
        require(values_are_finite, "leaf values")

        # Explanations weigh a child by its share of its parent's rows.
        counts = self.nodes["count"]
        splits = np.flatnonzero(~self.is_leaf)
        left_counts = counts[self.left[splits]]
        right_counts = counts[self.left[splits] + 1]
        children_have_rows = (left_counts > 0).all() and (right_counts > 0).all()
        children_add_up = (left_counts + right_counts == counts[splits]).all()
        require(children_have_rows and children_add_up, "row counts")

    def _check_weight_sums(self) -> None:
        sums = self.weight_sums
        if sums is None:
            return
        require(sums.shape == self.nodes.shape and (np.isfinite(sums) & (sums >= 0)).all(), "sums of weights")
        # A tree that drew no row is a single leaf. Explanations divide only by the covers of other trees.
        require((sums[self.sizes[self.tree_of_node] > 1] > 0).all(), "sums of weights")
        splits = np.flatnonzero(~self.is_leaf)
        left_children = self.left[splits]
        right_sums = sums[splits] - sums[left_children]
        errors = np.abs(right_sums - sums[left_children + 1])
        require((errors <= COVER_TOLERANCE * sums[splits]).all(), "sums of weights")


def require(condition: object, what: str) -> None:
    """Check one part of a file that is being read. The caller starts the message with the file's name."""
    if not condition:
        raise ValueError(f"it has invalid {what}")
