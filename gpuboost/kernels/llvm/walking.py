"""Rows walking down fitted trees, a node at a time. This needs no preparation, and reads only the values on the way.

One walk is a chain of loads, each of which waits for the last. So several walks step together, and their loads overlap.
A leaf is its own left child and sends every row left, so a walk that arrives early stays there.

`protocol.PackedTrees` describes the trees. `sets` is None if they have no categorical split. The kernels add the trees,
in order, to `scores`, which is [row, output].
"""

from collections.abc import Sequence
from functools import reduce
from operator import and_
from typing import NamedTuple, Protocol, TypeVar

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.kernels.llvm.compiler import Kernel
from gpuboost.kernels.llvm.language import Buffer, Code, Term, Variable
from gpuboost.kernels.protocol import PackedTrees
from gpuboost.kernels.records import MISSING_LEFT, N_BINS

N_WALKS = 8  # that step together
CHUNK_ROWS = 64  # that go down some trees one after another, while those trees stay in the cache
STEPS_BETWEEN_LOOKS = 4  # at whether all those walks have ended. It is a power of two.

Row = TypeVar("Row", contravariant=True)


class Walkable(Protocol[Row]):
    def is_leaf(self, node: Term) -> Term: ...

    def step(self, node: Term, row: Row) -> Term: ...


class Trees(NamedTuple):
    """`PackedTrees` within a kernel."""

    branches: Buffer
    values: Buffer
    roots: Buffer
    depths: Buffer
    sets: Buffer | None

    def is_leaf(self, node: Term) -> Term:
        return self.branches.field("left")[node].equals(node)

    def step(self, node: Term, row: Buffer) -> Term:
        """The child that a row goes to, as `split_rules.value_goes_left` says, and without a jump."""
        value = row[self.branches.field("feature")[node]]
        rule = self.branches.field("rule")[node]
        goes_right = value > self.branches.field("threshold")[node]
        if self.sets is not None:
            set_number = rule >> 1
            # The look-up is made for every value, so one that is missing or no code must not lead outside the set.
            category = value.at_least(0.0).at_most(N_BINS - 1.0).as_integer()
            bit = (self.sets[set_number, category >> 5] >> (category & 31)) & 1
            is_categorical = set_number > 0
            goes_right = (goes_right & ~is_categorical) | (bit.equals(0) & is_categorical & ~value.is_nan())
        goes_right = goes_right | (value.is_nan() & (rule & MISSING_LEFT).equals(0))
        return self.branches.field("left")[node] + goes_right.as_integer()


def arrays_of(trees: PackedTrees) -> tuple[HostArray | None, ...]:
    """What a kernel takes as its `Trees`."""
    return trees.branches, trees.values, trees.roots, trees.depths, trees.sets if len(trees.sets) > 1 else None


def find_leaves(
    code: Code, trees: Walkable[Row], starts: Sequence[Term], rows: Sequence[Row], depth: Term
) -> list[Term]:
    """The leaf that each row reaches from its starting node. No walk is longer than `depth`."""
    nodes = [Variable(start) for start in starts]
    steps_left = Variable(depth)
    with code.repeat_while(lambda: steps_left.get() > 0):
        for node, row in zip(nodes, rows, strict=True):
            node.set(trees.step(node.get(), row))
        remaining = steps_left.get() - 1
        steps_left.set(remaining)
        # In a deep tree, most walks are far shorter than the longest.
        with code.when((remaining > 0) & (remaining & (STEPS_BETWEEN_LOOKS - 1)).equals(0)):
            have_arrived = reduce(and_, [trees.is_leaf(node.get()) for node in nodes])
            steps_left.set(remaining.replace_where(have_arrived, 0))
    return [node.get() for node in nodes]


def add_some_trees(code: Code, trees: Trees, first_tree: Term, row: Buffer, scores: Buffer) -> None:
    """One row walks down N_WALKS trees, or those that are left. `scores` is its own, as [output]."""
    n_trees = trees.roots.shape[0]
    numbers = [(first_tree + walk).at_most(n_trees - 1) for walk in range(N_WALKS)]  # Spare walks repeat the last tree.
    depth = reduce(Term.at_least, [trees.depths[tree] for tree in numbers])
    leaves = find_leaves(code, trees, [trees.roots[tree] for tree in numbers], [row] * N_WALKS, depth)
    n_outputs = scores.shape[0]
    output = first_tree % n_outputs
    for walk, leaf in enumerate(leaves):
        with code.when(first_tree + walk < n_trees):
            scores[output] = scores[output] + trees.values[leaf]
        output = (output + 1).replace_where(output.equals(n_outputs - 1), 0)


@Kernel
def walk_rows(code: Code, rows: Buffer, scores: Buffer, *packed_trees: Buffer) -> None:
    trees = Trees(*packed_trees)
    n_rows = rows.shape[0]
    with (
        code.loop(n_rows, step=CHUNK_ROWS) as start,
        code.loop(trees.roots.shape[0], step=N_WALKS) as first_tree,
        code.loop((start + CHUNK_ROWS).at_most(n_rows), start=start) as index,
    ):
        add_some_trees(code, trees, first_tree, rows.row(index), scores.row(index))


def narrow_to_tested_columns(trees: PackedTrees) -> tuple[PackedTrees, HostArray, int]:
    """The trees and `place_of_column` for `walk_sparse_rows`, and the number of places. Place 0 is never read."""
    features = trees.branches["feature"]
    tested = np.unique(features)
    place_of_column = np.zeros(tested[-1] + 2, np.int32)
    place_of_column[tested] = np.arange(1, len(tested) + 1)
    branches = trees.branches.copy()
    branches["feature"] = place_of_column[features]
    return trees._replace(branches=branches), place_of_column, 1 + len(tested)


@Kernel
def walk_sparse_rows(
    code: Code,
    row_starts: Buffer,
    columns: Buffer,
    entries: Buffer,
    place_of_column: Buffer,
    row: Buffer,
    scores: Buffer,
    *packed_trees: Buffer,
) -> None:
    """The first three arrays are those of a CSR matrix. Each row's entries are spread into `row`, and then cleared.

    `row` is all zeros, and has a place for each column that the trees test. Their features are those places. The last
    entry of `place_of_column` stands for all later columns too.
    """
    trees = Trees(*packed_trees)
    last_column = place_of_column.shape[0] - 1

    def place_of(entry: Term) -> Term:
        return place_of_column[columns[entry].at_least(0).at_most(last_column)]

    with code.loop(scores.shape[0]) as index:
        start = row_starts[index].at_least(0)
        stop = row_starts[index + 1].at_most(entries.shape[0]).at_most(columns.shape[0])
        with code.loop(stop, start=start) as entry:
            row[place_of(entry)] = entries[entry]
        with code.loop(trees.roots.shape[0], step=N_WALKS) as first_tree:
            add_some_trees(code, trees, first_tree, row, scores.row(index))
        with code.loop(stop, start=start) as entry:
            row[place_of(entry)] = 0.0
