"""A model's trees in one flat table."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.kernels.arrays import narrow_thresholds
from gpuboost.kernels.protocol import PackedTrees
from gpuboost.kernels.records import BRANCH, SET_WORDS

LEAF = -1  # as a node's feature
TABLES = ("intercept", "nodes", "sizes", "sets")

TREE_NODE = np.dtype(
    [
        ("feature", "<i4"),
        ("missing_left", "u1"),
        ("categorical", "u1"),  # its rule is the next of the forest's category sets
        ("threshold", "<f8"),  # values up to it go left
        ("value", "<f8"),  # what the node adds, or would add as a leaf
        ("count", "<i8"),  # of training rows
        ("weight", "<f8"),  # their hessian sum
        ("gain", "<f8"),
    ]
)


@dataclass(frozen=True, eq=False)
class Forest:
    """Tree t adds to output t % n_outputs.

    A tree's nodes are in breadth-first order, so the children of its j-th split are its nodes 2j + 1 and
    2j + 2, and no links are stored.
    """

    intercept: HostArray  # [output]
    nodes: HostArray  # TREE_NODE
    sizes: HostArray  # [tree]
    sets: HostArray  # [categorical split, word]: a bit for each category code that goes left
    _packed: dict[str, PackedTrees] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def empty(cls, intercept: HostArray) -> "Forest":
        return cls(intercept, np.zeros(0, TREE_NODE), np.zeros(0, np.int64), np.zeros((0, SET_WORDS), "<u4"))

    @classmethod
    def join(cls, parts: Sequence["Forest"]) -> "Forest":
        tables = zip(*((part.nodes, part.sizes, part.sets) for part in parts), strict=True)
        return cls(parts[0].intercept, *map(np.concatenate, tables))

    @classmethod
    def from_tables(cls, arrays: Mapping[str, HostArray]) -> "Forest":
        return cls(*(arrays[name] for name in TABLES))

    def tables(self) -> dict[str, HostArray]:
        return {name: getattr(self, name) for name in TABLES}

    def __reduce__(self) -> tuple[Any, ...]:
        return Forest, tuple(self.tables().values())  # without the caches

    @property
    def n_outputs(self) -> int:
        return len(self.intercept)

    @property
    def n_rounds(self) -> int:
        return len(self.sizes) // self.n_outputs

    @cached_property
    def starts(self) -> HostArray:
        """Each tree's root, and after them the number of nodes."""
        return np.cumulative_sum(self.sizes, include_initial=True)

    @cached_property
    def tree_of_node(self) -> HostArray:
        return np.repeat(np.arange(len(self.sizes)), self.sizes)

    @cached_property
    def left(self) -> HostArray:
        """Each node's left child in the table, or the node itself if it is a leaf."""
        splits = self.nodes["feature"] != LEAF
        return np.where(splits, self.tree_of_node + 2 * np.cumsum(splits) - 1, np.arange(len(splits)))

    @cached_property
    def levels(self) -> list[HostArray]:
        """The nodes at each depth."""
        levels, level = [], self.starts[:-1]
        while len(level):
            levels.append(level)
            left = self.left[level[self.left[level] != level]]
            level = np.concatenate([left, left + 1])
        return levels

    @cached_property
    def depth(self) -> HostArray:
        depth = np.zeros(len(self.nodes), np.int32)
        for number, level in enumerate(self.levels):
            depth[level] = number
        return depth

    @cached_property
    def sets_before(self) -> HostArray:
        """For each node, and for the table's end, the number of categorical splits before it."""
        return np.cumulative_sum(self.nodes["categorical"], dtype=np.int64, include_initial=True)

    def rounds(self, start: int, stop: int) -> "Forest":
        trees = slice(start * self.n_outputs, stop * self.n_outputs)
        first, last = self.starts[trees.start], self.starts[trees.stop]
        sets = self.sets[self.sets_before[first] : self.sets_before[last]]
        return Forest(self.intercept, self.nodes[first:last], self.sizes[trees], sets)

    def only(self, trees: HostArray) -> "Forest":
        """The rounds that have a marked tree. Their other trees become a leaf of zero."""
        in_round = np.repeat(trees.reshape(-1, self.n_outputs).any(axis=1), self.n_outputs)
        is_marked = trees[self.tree_of_node]
        is_kept = is_marked | (in_round[self.tree_of_node] & (self.depth == 0))
        nodes = self.nodes[is_kept]
        nodes[~is_marked[is_kept]] = np.array((LEAF, 0, 0, 0, 0, 0, 0, 0), TREE_NODE)
        sets = self.sets[is_marked[self.nodes["categorical"] != 0]]
        return Forest(self.intercept, nodes, np.where(trees, self.sizes, 1)[in_round], sets)

    def packed(self, dtype: str) -> PackedTrees:
        if dtype not in self._packed:
            leaves = self.nodes["feature"] == LEAF
            branches = np.zeros(len(self.nodes), BRANCH[dtype])
            branches["threshold"] = narrow_thresholds(np.where(leaves, np.inf, self.nodes["threshold"]), dtype)
            branches["feature"], branches["left"] = np.where(leaves, 0, self.nodes["feature"]), self.left
            own_set = np.where(self.nodes["categorical"], self.sets_before[1:], 0)
            branches["rule"] = own_set << 1 | leaves | self.nodes["missing_left"]
            values, roots = self.nodes["value"].astype(np.float64), self.starts[:-1].astype(np.int32)
            sets = np.concatenate([np.zeros((1, SET_WORDS), np.uint32), self.sets])
            self._packed[dtype] = PackedTrees(branches, values, roots, self.depth[self.starts[1:] - 1], sets)
        return self._packed[dtype]

    def digest(self) -> bytes:
        """A hash of what decides the scores."""
        leaves = self.nodes["feature"] == LEAF
        parts = [np.array([self.n_outputs, len(self.sizes)], "<i8"), self.intercept.astype("<f8")]
        parts += [self.nodes["feature"], self.nodes["value"][leaves]]
        parts += [self.nodes["threshold"][~leaves], self.nodes["missing_left"][~leaves]]
        parts += [self.nodes["categorical"], self.sets]
        return hashlib.sha256(b"".join(part.tobytes() for part in parts)).digest()

    def check(self, is_categorical: HostArray) -> None:
        """Raise unless this is a forest over such features, which any kernel may then walk unchecked."""
        nodes, sizes = self.nodes, self.sizes
        require((self.intercept.dtype, nodes.dtype, sizes.dtype, self.sets.dtype) == TABLE_TYPES, "array types")
        require(self.intercept.ndim == nodes.ndim == sizes.ndim == 1 and self.n_outputs > 0, "array shapes")
        require(len(sizes) % self.n_outputs == 0 and len(nodes) < 2**31, "number of trees")
        require(((sizes > 0) & (sizes <= len(nodes))).all() and sizes.sum() == len(nodes), "tree sizes")
        require(((nodes["feature"] >= LEAF) & (nodes["feature"] < len(is_categorical))).all(), "feature numbers")
        splits, place = nodes["feature"] != LEAF, np.arange(len(nodes))
        require((2 * np.bincount(self.tree_of_node[splits], minlength=len(sizes)) + 1 == sizes).all(), "tree shapes")
        require((self.left > place)[splits].all(), "node order")
        require((nodes["categorical"] == splits & is_categorical[nodes["feature"]]).all(), "categorical splits")
        require(self.sets.shape == (self.sets_before[-1], SET_WORDS), "category sets")
        require((nodes["missing_left"] <= 1).all() and not np.isnan(nodes["threshold"]).any(), "split rules")
        require(np.isfinite(nodes["value"]).all() and np.isfinite(self.intercept).all(), "leaf values")
        children = nodes["count"][self.left[splits]], nodes["count"][self.left[splits] + 1]
        require((np.minimum(*children) > 0).all() and (sum(children) == nodes["count"][splits]).all(), "row counts")


TABLE_TYPES = (np.dtype("f8"), TREE_NODE, np.dtype("i8"), np.dtype("u4"))


def require(condition: object, what: str) -> None:
    if not condition:
        raise ValueError(f"it has invalid {what}")
