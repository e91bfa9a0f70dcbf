"""SHAP values and interaction values: a block of rows walks the trees' edges together, depth first.

`explain/shapley.py` and `explain/pair_walks.py` have the method.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from gpuboost.array_types import Array
from gpuboost.kernels.arrays import convert_like
from gpuboost.kernels.portable.branches import Branches
from gpuboost.kernels.portable.feature_blocks import FeatureBlock
from gpuboost.kernels.portable.split_rules import value_goes_left
from gpuboost.kernels.protocol import PackedTrees, PairWalk, Walk
from gpuboost.kernels.records import MISSING_LEFT, N_POINTS, Edge


@dataclass
class OpenEdge:
    """An edge on the way from the root to where the walk stands."""

    number: int
    follows: Array  # [row]: The row obeys this edge, and every edge above it on the same column.
    case: Array  # [row]: 0 if it broke an earlier one of those, 1 if it first breaks this one, and 2 if it follows
    product: Array  # [row, point]: of the factors of the edges down to this one
    leaf_sum: Array  # [row, point]: of value times product, over the leaves below that the walk has seen


def add_credits(
    block: FeatureBlock, trees: PackedTrees, branches: Branches, walk: Walk, values: Array, rows: slice
) -> None:
    """Add a walk's credits for a block of rows to those `rows` of `values`, which is [column and output, row]."""
    for number, credit, _ in close_edges(block, trees, branches, walk, like=values):
        credited = walk.edges[number].credited
        values[credited, rows] = values[credited, rows] + sum_points(credit)


def add_interactions(
    block: FeatureBlock, trees: PackedTrees, branches: Branches, pairs: PairWalk, values: Array, rows: slice
) -> None:
    """The same for single columns and for pairs, with `values` as [slot, row]."""
    ratios = convert_like(pairs.ratios, values)
    left_credits = []  # of the splits whose right edges are open, from the root down
    for number, credit, path in close_edges(block, trees, branches, pairs.walk, like=values):
        edge = pairs.walk.edges[number]
        if not edge.right:
            left_credits.append(credit)
            continue
        split_credit = left_credits.pop() + credit
        values[edge.credited, rows] = values[edge.credited, rows] + sum_points(split_credit)
        for partner in range(pairs.partner_starts[number], pairs.partner_starts[number + 1]):
            above = path[pairs.partner_depths[partner]]
            ratio = block.xp.take(ratios[above.number, ...], above.case, axis=0)
            slot = int(pairs.partner_slots[partner])
            values[slot, rows] = values[slot, rows] + sum_points(split_credit * ratio)


def close_edges(
    block: FeatureBlock, trees: PackedTrees, branches: Branches, walk: Walk, like: Array
) -> Iterator[tuple[int, Array, list[OpenEdge]]]:
    """Walk the edges. As each closes, give its number, its credit as [row, point], and the path above it."""
    xp = block.xp
    factors = convert_like(walk.factors, like)
    credits = convert_like(walk.credits, like)

    # The path is indexed by depth. Its first entry stands above all roots: every row follows it, and it never closes.
    ones = xp.ones((block.n_rows, N_POINTS), dtype=xp.float64, device=like.device)
    path = [OpenEdge(number=-1, follows=ones[:, 0] > 0, case=None, product=ones, leaf_sum=ones)]
    edge: Edge
    for number, edge in enumerate(walk.edges):
        goes_left = rows_go_left(block, edge.parent, trees, branches)
        leads_left = not edge.right

        followed_earlier = path[edge.earlier].follows
        follows = followed_earlier & (goes_left == leads_left)
        case = xp.astype(followed_earlier, xp.int64) + xp.astype(follows, xp.int64)
        product = path[-1].product * xp.take(factors[number, ...], case, axis=0)
        path.append(OpenEdge(number, follows, case, product, leaf_sum=product * edge.value))

        for _ in range(edge.n_closed):
            closed = path.pop()
            credit = xp.take(credits[closed.number, ...], closed.case, axis=0) * closed.leaf_sum
            yield closed.number, credit, path
            path[-1].leaf_sum = path[-1].leaf_sum + closed.leaf_sum


def rows_go_left(block: FeatureBlock, node: int, trees: PackedTrees, branches: Branches) -> Array:
    """Whether each row of a block would go left at one node."""
    branch = trees.branches[node]
    values = block.column(int(branch["feature"]))
    is_categorical = branch["rule"] > MISSING_LEFT
    set_start = branches.set_start[node] if is_categorical else None
    threshold = branches.threshold[node]
    return value_goes_left(values, threshold, branches.missing_left[node], set_start, branches.code_goes_left)


def sum_points(terms: Array) -> Array:
    """Sum [row, point] over the four points, in the order that all kernel sets use."""
    return (terms[:, 0] + terms[:, 1]) + (terms[:, 2] + terms[:, 3])
