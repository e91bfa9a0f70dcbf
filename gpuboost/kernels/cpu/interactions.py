"""SHAP interaction values: the walk of `shapley.py`, in which each split also credits its partners.

`explain/pair_walks.py` has the method. A block of rows takes each edge together, so every inner loop here runs over the
rows, has no jumps, and compiles to vector instructions.
"""

from typing import NamedTuple

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.kernels.cpu.compiler import helper, hot_helper, kernel
from gpuboost.kernels.cpu.shapley import FOLLOWS
from gpuboost.kernels.protocol import PairWalk
from gpuboost.kernels.records import N_POINTS, Edge
from gpuboost.kernels.split_rules import value_goes_left

# The other two cases of an edge. Like FOLLOWS, they count what the row follows.
STRAYED_EARLIER = 0
STRAYS_HERE = 1


class OpenEdges(NamedTuple):
    """The stack of a block's walk, indexed by depth. Depth 0 stands for the empty path above the root."""

    numbers: HostArray  # [depth]: the edge's number in the walk
    cases: HostArray  # [depth, row]. The rest are [depth, point, row].
    products: HostArray  # of the factors from the root down to this edge
    leaf_sums: HostArray  # of value times product, over the leaves so far below this edge
    ratios: HostArray  # of the edge's column
    split_credits: HostArray  # of the closed edges of the split that this edge leaves


def make_stack(max_depth: int, n_rows: int) -> OpenEdges:
    shape = (max_depth + 1, N_POINTS, n_rows)
    return OpenEdges(
        numbers=np.zeros(max_depth + 1, np.int64),
        cases=np.full((max_depth + 1, n_rows), FOLLOWS, np.int64),
        products=np.ones(shape),
        leaf_sums=np.zeros(shape),
        ratios=np.zeros(shape),
        split_credits=np.zeros(shape),
    )


@hot_helper
def entries_at(table: HostArray, number: int, point: int) -> tuple[float, float, float]:
    """An edge's entry for each case. Choosing among three numbers is faster than looking one up for each row."""
    return table[number, STRAYED_EARLIER, point], table[number, STRAYS_HERE, point], table[number, FOLLOWS, point]


@hot_helper
def entry_for(case: int, entries: tuple[float, float, float]) -> float:
    if_strayed_earlier, if_straying_here, if_following = entries
    if_straying = if_straying_here if case == STRAYS_HERE else if_strayed_earlier
    return if_following if case == FOLLOWS else if_straying


@helper
def find_cases(stack: OpenEdges, edge: Edge, block: HostArray, branches: HostArray, sets: HostArray) -> None:
    """Set each row's case at an edge. A right edge finds those of the left one still in place, and tests no row."""
    cases = stack.cases[edge.depth]
    if edge.right:
        for row in range(len(cases)):
            follows_earlier = cases[row] != STRAYED_EARLIER
            cases[row] = np.int64(follows_earlier) + np.int64(cases[row] == STRAYS_HERE)
        return
    earlier_cases = stack.cases[edge.earlier]
    branch = branches[edge.parent]
    feature = np.uint32(branch["feature"])
    for row in range(len(cases)):
        follows_earlier = earlier_cases[row] == FOLLOWS
        goes_left = value_goes_left(branch, sets, block[row, feature])
        cases[row] = np.int64(follows_earlier) + np.int64(follows_earlier & goes_left)


@helper
def open_edge(stack: OpenEdges, edge: Edge, number: int, factors: HostArray, ratios: HostArray) -> None:
    """Put an edge on the stack, once its cases are there."""
    depth = edge.depth
    value = edge.value
    stack.numbers[depth] = number
    cases = stack.cases[depth]
    for point in range(N_POINTS):
        products_above = stack.products[depth - 1, point]
        products = stack.products[depth, point]
        leaf_sums = stack.leaf_sums[depth, point]
        own_factors = entries_at(factors, number, point)
        for row in range(len(cases)):
            product = products_above[row] * entry_for(cases[row], own_factors)
            products[row] = product
            leaf_sums[row] = product * value

        if edge.n_closed == 0:  # An edge into a leaf is no split's partner.
            row_ratios = stack.ratios[depth, point]
            own_ratios = entries_at(ratios, number, point)
            for row in range(len(cases)):
                row_ratios[row] = entry_for(cases[row], own_ratios)


@helper
def close_edge(stack: OpenEdges, depth: int, is_right: bool, credits: HostArray) -> None:
    """Pass the leaves below the deepest open edge on to the edge above, and its credit on to its split."""
    cases = stack.cases[depth]
    for point in range(N_POINTS):
        leaf_sums = stack.leaf_sums[depth, point]
        leaf_sums_above = stack.leaf_sums[depth - 1, point]
        split_credits = stack.split_credits[depth, point]
        own_credits = entries_at(credits, stack.numbers[depth], point)
        for row in range(len(cases)):
            below = leaf_sums[row]
            credit = entry_for(cases[row], own_credits) * below
            split_credits[row] = split_credits[row] + credit if is_right else credit
            leaf_sums_above[row] += below


@hot_helper
def add_products(totals: HostArray, credits: HostArray, ratios: HostArray) -> None:
    """Add to [row] the sum over the points of credit times ratio. All kernel sets add the four in these pairs."""
    for row in range(len(totals)):
        first_pair = credits[0, row] * ratios[0, row] + credits[1, row] * ratios[1, row]
        second_pair = credits[2, row] * ratios[2, row] + credits[3, row] * ratios[3, row]
        totals[row] += first_pair + second_pair


@helper
def credit_split(stack: OpenEdges, depth: int, pairs: PairWalk, values: HostArray, first_row: int) -> None:
    """Credit the column of a split whose edges are both closed, and its pair with each partner's column."""
    number = stack.numbers[depth]
    credits = stack.split_credits[depth]
    stop_row = first_row + credits.shape[1]
    ones = stack.products[0]
    add_products(values[pairs.walk.edges[number].credited, first_row:stop_row], credits, ones)
    for partner in range(pairs.partner_starts[number], pairs.partner_starts[number + 1]):
        ratios = stack.ratios[pairs.partner_depths[partner]]
        add_products(values[pairs.partner_slots[partner], first_row:stop_row], credits, ratios)


@kernel
def add_interactions(
    block: HostArray,
    branches: HostArray,
    sets: HostArray,
    pairs: PairWalk,
    values: HostArray,
    first_row: int,
    stack: OpenEdges,
) -> None:
    """Add a walk's credits for a block, which is [row, feature], to `values`, as [slot, row], from `first_row` on."""
    walk = pairs.walk
    for number in range(len(walk.edges)):
        edge = walk.edges[number]
        find_cases(stack, edge, block, branches, sets)
        open_edge(stack, edge, number, walk.factors, pairs.ratios)
        for depth in range(edge.depth, edge.depth - edge.n_closed, -1):
            is_right = walk.edges[stack.numbers[depth]].right != 0
            close_edge(stack, depth, is_right, walk.credits)
            if is_right:
                credit_split(stack, depth, pairs, values, first_row)
