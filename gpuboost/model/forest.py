"""A model's trees in one flat table."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from gpuboost.exact import HostArray
from gpuboost.kernels.arrays import narrow_thresholds
from gpuboost.kernels.protocol import PackedTrees
from gpuboost.kernels.records import BRANCH

LEAF = -1  # as a node's feature

TREE_NODE = np.dtype(
    [
        ("feature", "<i4"),
        ("missing_left", "u1"),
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
    _packed: dict[str, PackedTrees] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def empty(cls, intercept: HostArray) -> "Forest":
        return cls(intercept, np.zeros(0, TREE_NODE), np.zeros(0, np.int64))

    @classmethod
    def join(cls, parts: Sequence["Forest"]) -> "Forest":
        nodes, sizes = (
            np.concatenate([part.nodes for part in parts]),
            np.concatenate([part.sizes for part in parts]),
        )
        return cls(parts[0].intercept, nodes, sizes)

    def __reduce__(self) -> tuple[Any, ...]:
        return Forest, (self.intercept, self.nodes, self.sizes)  # without the caches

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
    def depth(self) -> HostArray:
        depth, level, number = np.zeros(len(self.nodes), np.int32), self.starts[:-1], 0
        while len(level):
            depth[level], number = number, number + 1
            left = self.left[level[self.left[level] != level]]
            level = np.concatenate([left, left + 1])
        return depth

    def rounds(self, start: int, stop: int) -> "Forest":
        first, last = start * self.n_outputs, stop * self.n_outputs
        return Forest(
            self.intercept, self.nodes[self.starts[first] : self.starts[last]], self.sizes[first:last]
        )

    def packed(self, dtype: str) -> PackedTrees:
        if dtype not in self._packed:
            leaves = self.nodes["feature"] == LEAF
            branches = np.zeros(len(self.nodes), BRANCH[dtype])
            branches["threshold"] = narrow_thresholds(
                np.where(leaves, np.inf, self.nodes["threshold"]), dtype
            )
            branches["feature"], branches["left"] = np.where(leaves, 0, self.nodes["feature"]), self.left
            branches["missing_left"] = leaves | self.nodes["missing_left"]
            values, roots = self.nodes["value"].astype(np.float64), self.starts[:-1].astype(np.int32)
            self._packed[dtype] = PackedTrees(branches, values, roots, self.depth[self.starts[1:] - 1])
        return self._packed[dtype]

    def digest(self) -> bytes:
        """A hash of what decides the scores."""
        leaves = self.nodes["feature"] == LEAF
        parts = [np.array([self.n_outputs, len(self.sizes)], "<i8"), self.intercept.astype("<f8")]
        parts += [self.nodes["feature"], self.nodes["value"][leaves]]
        parts += [self.nodes["threshold"][~leaves], self.nodes["missing_left"][~leaves]]
        return hashlib.sha256(b"".join(part.tobytes() for part in parts)).digest()
