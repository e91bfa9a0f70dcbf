"""SHAP values: each row walks all the edges of each tree, depth first. `explain/shapley.py` has the method.

`protocol.Walk` describes the edges, and their factors and credits for each case. The edges from the root down to the
current one are "open". Once all that lies below an edge has been walked, it is closed and credits its column.
"""

from typing import NamedTuple

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.kernels.cpu.compiler import hot_helper, kernel, unsigned
from gpuboost.kernels.protocol import PackedTrees
from gpuboost.kernels.records import N_POINTS, Edge, RecordArray
from gpuboost.kernels.sparse import SparseMatrix
from gpuboost.kernels.split_rules import value_goes_left

# An edge's case counts what the row follows: first the earlier edges on the same column, and then the edge itself.
FOLLOWS = 2
ONE = unsigned(1)  # Subtracting a plain 1 from an unsigned depth would give a float.


def only_tested_features(matrix: SparseMatrix, trees: PackedTrees) -> tuple[SparseMatrix, PackedTrees]:
    """The matrix without the features that no tree tests, and the trees renumbered for it.

    A row walks every edge, so it costs little more to write out its values of all the remaining features.
    """
    tested = np.union1d(trees.branches["feature"], 0)  # Even without a tree, a matrix needs a feature.
    branches = trees.branches.copy()
    branches["feature"] = np.searchsorted(tested, branches["feature"])
    entries = matrix.read_sparse(slice(None))[:, tested]
    return SparseMatrix(entries, matrix.dtype), trees._replace(branches=branches)


class OpenEdges(NamedTuple):
    """A walk's stack, indexed by depth. Depth 0 stands for the empty path above the root."""

    numbers: HostArray  # [depth]: the edge's number in the walk
    cases: HostArray  # [depth]
    products: HostArray  # [depth, point]: of the factors from the root down to this edge
    leaf_sums: HostArray  # [depth, point]: of value times product, over the leaves so far below this edge


def make_stack(max_depth: int) -> OpenEdges:
    return OpenEdges(
        numbers=np.zeros(max_depth + 1, np.uint64),
        cases=np.full(max_depth + 1, FOLLOWS, np.uint64),
        products=np.ones((max_depth + 1, N_POINTS)),
        leaf_sums=np.zeros((max_depth + 1, N_POINTS)),
    )


@hot_helper
def open_edge(stack: OpenEdges, edge: Edge, number: int, goes_left: bool, factors: HostArray) -> None:
    """Put an edge on the stack, given where the row goes at the node that the edge leaves."""
    follows_earlier = stack.cases[np.uint32(edge.earlier)] == FOLLOWS
    follows_this = goes_left != (edge.right != 0)
    case = unsigned(follows_earlier) + unsigned(follows_earlier & follows_this)
    depth = unsigned(edge.depth)
    value = edge.value
    stack.numbers[depth] = number
    stack.cases[depth] = case
    for point in range(N_POINTS):
        product = stack.products[depth - ONE, point] * factors[number, case, point]
        stack.products[depth, point] = product
        stack.leaf_sums[depth, point] = product * value


@hot_helper
def close_edge(stack: OpenEdges, depth: int, credits: HostArray) -> float:
    """Pass the leaves below the deepest open edge on to the edge above, and return what its column is credited with."""
    own = credits[stack.numbers[depth], stack.cases[depth]]
    below = stack.leaf_sums[depth]
    # All kernel sets add the four points in these pairs.
    credit = (own[0] * below[0] + own[1] * below[1]) + (own[2] * below[2] + own[3] * below[3])
    for point in range(N_POINTS):
        stack.leaf_sums[depth - ONE, point] += below[point]
    return credit


@kernel
def add_credits(
    block: HostArray,
    branches: HostArray,
    sets: HostArray,
    edges: RecordArray[Edge],
    factors: HostArray,
    credits: HostArray,
    tree_starts: HostArray,
    shap_values: HostArray,
    stack: OpenEdges,
) -> None:
    """Add a walk's credits for a block, which is [row, feature], to `shap_values`, as [row, column and output]."""
    for tree in range(len(tree_starts) - 1):
        for row in range(len(block)):
            for number in range(unsigned(tree_starts[tree]), unsigned(tree_starts[tree + 1])):
                edge = edges[number]
                branch = branches[np.uint32(edge.parent)]
                goes_left = value_goes_left(branch, sets, block[row, np.uint32(branch["feature"])])
                open_edge(stack, edge, number, goes_left, factors)
                depth = unsigned(edge.depth)
                for _ in range(edge.n_closed):
                    credited = np.uint32(edges[stack.numbers[depth]].credited)
                    shap_values[row, credited] += close_edge(stack, depth, credits)
                    depth -= ONE
