"""Exact path-dependent TreeSHAP, in time linear in the size of the trees.

Take a row, a leaf, and one of the columns that are tested on the way to that leaf. Let z be the share of the training
rows, by weight, that pass those tests, and let o be 1 if our row passes them, and 0 if not. Call z + t(o − z) the
column's term. The leaf's part of the column's Shapley value is

    the leaf's value × (o − z) × the integral, over t from 0 to 1, of the product of all other columns' terms.

That product is a polynomial in t, so Gauss-Legendre quadrature gives the integral exactly.

The kernels walk a tree's edges depth first, and keep the product of all terms so far at N_POINTS values of t:

- On the way down, an edge changes its column's term. So it multiplies the product by a *factor*, which is the new term
  over the old one. Before the first edge on a column, the term is 1.
- On the way up, the walk has the sum of value × product over the leaves below the edge. The column is due that sum
  times (o − z) / term. But an earlier edge on the same column will count these leaves too, with its own z and o. So an
  edge's *credit*, which multiplies the sum, is its own ratio less that of the earlier edge.

Factors and credits depend on the row only through the edge's *case*:

    0   The row has failed an earlier test on this column, so o was 0 already.
    1   It fails for the first time here, so o falls from 1 to 0.
    2   It passes, so o stays 1.

This module tabulates them by edge, case and point, on the host. An edge has the number of the node that it enters.
A pair of columns with features of its own counts as one more column here, and its two columns then share its value.
"""

import math
from collections.abc import Iterator
from decimal import Decimal, localcontext
from functools import cache
from typing import NamedTuple

import numpy as np

from gpuboost.array_types import Array, HostArray
from gpuboost.explain.dependence import mean_by_traversal
from gpuboost.explain.pairs import count_players, players_of, share_among_columns
from gpuboost.kernels.arrays import convert_like
from gpuboost.kernels.blocks import spans
from gpuboost.kernels.protocol import Walk
from gpuboost.kernels.records import N_POINTS, Edge
from gpuboost.model.forest import Forest
from gpuboost.model.model import Model
from gpuboost.model.rows import EncodedRows

NODES_AT_ONCE = 1 << 17  # The tables are made for about this many nodes at a time, which bounds their memory.
NONE = -1  # in place of a root's parent, or of the earlier edge of the first one on its column

QUADRATURE_DIGITS = 60
NEWTON_STEPS = 8  # Each doubles the correct digits of a root, so these are ample.


def shap_values(model: Model, rows: EncodedRows) -> Array:
    """The values as [row, column, output], on the kernels' device. It needs `rows.kernels.active()`."""
    schema, forest = model.schema, model.forest
    shape = (count_players(schema), model.n_outputs)
    slot_of_node = player_of_node(model) * model.n_outputs + forest.output_of_node
    walks = all_walks(model, slot_of_node)
    try:
        values = rows.kernels.add_shap_values(rows.matrix, forest.packed(rows.matrix.dtype), walks, shape)
        values = share_among_columns(schema, values)
    except MemoryError as error:
        n_rows = rows.matrix.shape[0]
        n_bytes = n_rows * math.prod(shape) * np.dtype(np.float64).itemsize
        raise MemoryError(
            f"The SHAP values of {n_rows:,} rows by {len(schema.kinds):,} columns need {n_bytes / 2**30:,.1f} GiB. "
            "Pass fewer rows, or call shap_values with sparse_output=True to leave out the columns that no tree tests."
        ) from error
    if rows.offset is not None:
        values[:, model.schema.offset_column, :] = convert_like(
            model.link.offset_by_output(rows.offset, model.n_outputs), values
        )
    return values


def expected_value(forest: Forest) -> HostArray | float:
    """The weighted mean raw score of the training rows, by the covers: a number, or [output] for several."""
    values = forest.intercept + mean_by_traversal(forest, axes=[])
    if forest.n_outputs == 1:
        return float(values[0])
    return values


def player_of_node(model: Model) -> HostArray:
    """[node]: who is credited for its split. A leaf's means nothing."""
    return players_of(model.schema, model.forest.nodes["feature"])


def all_walks(model: Model, slot_of_node: HostArray) -> Iterator[Walk]:
    """The walks whose credits add up to the SHAP values. Each is made only when the kernels ask for it.

    The edges that leave a node credit its slot, which is a place among a row's values.
    """
    players = player_of_node(model)
    for part, first_node in forest_parts(model.forest):
        edges = list_edges(part, players[first_node:], slot_of_node[first_node:], first_node)
        for points, coefficients in quadrature_parts(edges.most_columns):
            yield make_walk(edges, points, coefficients)


def forest_parts(forest: Forest) -> Iterator[tuple[Forest, int]]:
    """Runs of whole rounds with about NODES_AT_ONCE nodes, each with the number of its first node."""
    for part, first_tree in forest.parts(NODES_AT_ONCE):
        yield part, forest.starts[first_tree]


class EdgeList(NamedTuple):
    """The edges of some trees in depth-first order, with all that does not depend on the quadrature's points."""

    nodes: HostArray  # [edge]: the node that it enters
    records: HostArray  # [edge]: its `Edge`
    tree_starts: HostArray  # each tree's first edge, and then the number of edges
    fraction: HostArray  # [edge, 1]: the share of its parent's cover that took it
    z_before: HostArray  # [edge, 1]: its column's z above it
    z: HostArray  # [edge, 1]: that times the fraction
    most_columns: int  # on a path


def list_edges(forest: Forest, columns: HostArray, slots: HostArray, first_node: int) -> EdgeList:
    """`forest` is a part of the model's, and begins at its node `first_node`. `columns` and `slots` are [node]."""
    links = link_nodes(forest, columns)
    order = depth_first_edges(forest, links)
    covers = forest.covers
    fraction_of_parent = np.divide(covers, covers[links.parent], out=np.ones(len(covers)), where=links.parent != NONE)
    shares = shares_passing(forest, links, fraction_of_parent)
    return EdgeList(
        nodes=order,
        records=edge_records(forest, links, order, slots, first_node),
        tree_starts=forest.starts - np.arange(len(forest.starts)),  # Each tree has one edge fewer than it has nodes.
        fraction=fraction_of_parent[order, None],
        z_before=shares[links.earlier[order], None],
        z=shares[order, None],
        most_columns=most_columns_on_a_path(forest, links),
    )


def make_walk(edges: EdgeList, t: HostArray, coefficients: HostArray) -> Walk:
    """Tabulate the factors and the credits at N_POINTS of the quadrature's points."""
    z, z_before = edges.z, edges.z_before
    term_before = z_before + t * (1 - z_before)  # of a row that has passed so far
    term_if_failing = z * (1 - t)
    term_if_passing = z + t * (1 - z)
    # In case 0 the term goes from z_before × (1 − t) to z × (1 − t), so only the fraction is left.
    factors = np.broadcast_arrays(edges.fraction, term_if_failing / term_before, term_if_passing / term_before)

    # With o = 0 the ratio is the same for any z, so in case 0 the earlier edge has done it all.
    _, ratio_before = ratios_of(t, z_before)
    ratio_if_failing, ratio_if_passing = ratios_of(t, z)
    credits = [np.zeros_like(ratio_before), ratio_if_failing - ratio_before, ratio_if_passing - ratio_before]
    return Walk(edges.records, np.stack(factors, axis=1), np.stack(credits, axis=1) * coefficients, edges.tree_starts)


def ratios_of(t: HostArray, z: HostArray) -> tuple[HostArray, HostArray]:
    """(o − z) / term: as [point] for o = 0, and as [edge, point] for o = 1. `z` is [edge, 1]."""
    return -1 / (1 - t), (1 - z) / (z + t * (1 - z))


# The shape of the trees


class Links(NamedTuple):
    """Arrays as [node] about the edge that enters each node. A root has no edge: it has NONE, or else any value."""

    parent: HostArray
    is_right: HostArray  # The node is its parent's right child.
    column: HostArray  # the column that the parent tests
    earlier: HostArray  # the nearest edge above it on the same column, or NONE


def link_nodes(forest: Forest, columns: HostArray) -> Links:
    n_nodes = len(forest.nodes)
    splits = np.flatnonzero(~forest.is_leaf)
    parent = np.full(n_nodes, NONE)
    parent[forest.left[splits]] = splits
    parent[forest.left[splits] + 1] = splits
    is_right = forest.left[parent] != np.arange(n_nodes)
    column = columns[parent]
    return Links(parent, is_right, column, earlier_edges(parent, column))


def earlier_edges(parent: HostArray, column: HostArray) -> HostArray:
    """`Links.earlier`. All edges look upwards together, a step at a time, until they find one or come to the root."""
    earlier = np.full(len(parent), NONE)
    searching = np.flatnonzero(parent != NONE)
    above = parent[searching]
    while len(searching):
        is_an_edge = parent[above] != NONE
        searching = searching[is_an_edge]
        above = above[is_an_edge]

        is_found = column[above] == column[searching]
        earlier[searching[is_found]] = above[is_found]
        searching = searching[~is_found]
        above = parent[above[~is_found]]
    return earlier


def depth_first_edges(forest: Forest, links: Links) -> HostArray:
    """[edge]: the nodes other than roots, each before those below it, and left children before right ones."""
    subtree_size = np.ones(len(forest.nodes), np.int64)
    for level in reversed(forest.levels[1:]):
        np.add.at(subtree_size, links.parent[level], subtree_size[level])

    # A root keeps its place. A left child comes straight after its parent, and a right one after its sibling's subtree.
    place = forest.starts[forest.tree_of_node]
    for level in forest.levels[1:]:
        n_between = np.where(links.is_right[level], subtree_size[level - 1], 0)
        place[level] = place[links.parent[level]] + 1 + n_between

    order = np.argsort(place)
    return order[links.parent[order] != NONE]


def edge_records(forest: Forest, links: Links, order: HostArray, slots: HostArray, first_node: int) -> HostArray:
    """[edge]: `Edge` records for the nodes in `order`."""
    # When the walk is done below a right child, it is done below the parent too, and so closes the parent's edge.
    n_closed = np.zeros(len(forest.nodes), int)
    for level in forest.levels[1:]:
        n_closed_above = np.where(links.is_right[level], n_closed[links.parent[level]], 0)
        n_closed[level] = 1 + n_closed_above

    enters_leaf = forest.is_leaf[order]
    earlier = links.earlier[order]
    edges = np.zeros(len(order), Edge.struct)
    edges["value"] = np.where(enters_leaf, forest.nodes["value"][order], 0.0)
    edges["parent"] = first_node + links.parent[order]
    edges["right"] = links.is_right[order]
    edges["depth"] = forest.depth[order]
    edges["earlier"] = np.where(earlier == NONE, 0, forest.depth[earlier])
    edges["n_closed"] = np.where(enters_leaf, n_closed[order], 0)
    edges["credited"] = slots[links.parent[order]]
    return edges


def shares_passing(forest: Forest, links: Links, fraction_of_parent: HostArray) -> HostArray:
    """[node + 1]: z for the column of each edge, from that edge and all earlier ones. NONE picks the last entry, 1."""
    shares = np.ones(len(forest.nodes) + 1)
    for level in forest.levels[1:]:
        shares[level] = fraction_of_parent[level] * shares[links.earlier[level]]
    return shares


def most_columns_on_a_path(forest: Forest, links: Links) -> int:
    n_columns = np.zeros(len(forest.nodes), int)
    for level in forest.levels[1:]:
        n_new_columns = np.where(links.earlier[level] == NONE, 1, 0)
        n_columns[level] = n_columns[links.parent[level]] + n_new_columns
    return int(n_columns.max())


# The quadrature


def quadrature_parts(most_columns: int) -> Iterator[tuple[HostArray, HostArray]]:
    """The points and coefficients that paths with so many columns need, N_POINTS for each walk."""
    # With d columns on a path the polynomial's degree is d − 1, and n points are exact up to the degree 2n − 1.
    n_walks = math.ceil(most_columns / (2 * N_POINTS))
    points, coefficients = gauss_legendre(n_walks * N_POINTS)
    for span in spans(len(points), N_POINTS):
        yield points[span], coefficients[span]


@cache
def gauss_legendre(n_points: int) -> tuple[HostArray, HostArray]:
    """Points in (0, 1), and the coefficients by which a polynomial's values at them sum to its integral.

    The points come from the roots of a Legendre polynomial. Newton's method finds those in decimal arithmetic, to far
    more digits than float64 has, so that the result does not depend on the last bit of any library's cosine.
    """
    points = np.empty(n_points)
    coefficients = np.empty(n_points)
    with localcontext(prec=QUADRATURE_DIGITS):
        for index in range(n_points):
            root = Decimal(math.cos(math.pi * (index + 0.75) / (n_points + 0.5)))  # the usual first guess
            for _ in range(NEWTON_STEPS):
                value, slope = legendre(n_points, root)
                root -= value / slope
            # The textbook's rule is for (−1, 1). Moving it to (0, 1) halves its coefficients.
            points[index] = float((1 + root) / 2)
            coefficients[index] = float(1 / ((1 - root * root) * slope * slope))
    return points, coefficients


def legendre(degree: int, x: Decimal) -> tuple[Decimal, Decimal]:
    """The value and the slope at `x` of a Legendre polynomial, by Bonnet's recursion."""
    previous = Decimal(1)
    value = x
    for n in range(2, degree + 1):
        following = ((2 * n - 1) * x * value - (n - 1) * previous) / n
        previous = value
        value = following
    slope = degree * (x * value - previous) / (x * x - 1)
    return value, slope
