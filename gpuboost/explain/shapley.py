"""Exact path-dependent TreeSHAP, in time linear in the size of the trees.

Let z be the share of training rows that follow a leaf's conditions on one column, and o be 1 if the row in
question does, else 0. The leaf gives that column its value times (o − z) times the integral over t from 0 to 1
of the product of z + t(o − z) over its other columns. That is a polynomial, so Gauss-Legendre quadrature is
exact. A walk keeps the product over all columns so far at N_POINTS values of t, and an edge multiplies it by a
factor. On the way back, the edge's column is credited with a multiple of the sum of the leaves below.
Both depend on the row only through the edge's case: it left the path at an earlier split on this column (0),
leaves it here (1), or follows it (2).
"""

import math
from collections.abc import Iterator
from decimal import Decimal, localcontext
from functools import cache

import numpy as np

from gpuboost.array_types import Array, HostArray
from gpuboost.explain.dependence import traverse
from gpuboost.kernels.protocol import Walk, spans
from gpuboost.kernels.records import N_POINTS, Edge
from gpuboost.model.forest import LEAF, Forest
from gpuboost.model.model import Model
from gpuboost.model.rows import EncodedRows

NODES_AT_ONCE = 1 << 17


@cache
def quadrature(n_points: int) -> HostArray:
    """Points in (0, 1) and their weights. In decimal arithmetic, so that no library's last bit shows."""
    rule = []
    with localcontext(prec=60):
        for index in range(n_points):
            x = Decimal(math.cos(math.pi * (index + 0.75) / (n_points + 0.5)))
            for _ in range(8):
                value, before = x, Decimal(1)
                for degree in range(2, n_points + 1):
                    value, before = ((2 * degree - 1) * x * value - (degree - 1) * before) / degree, value
                slope = n_points * (x * value - before) / (x * x - 1)
                x -= value / slope
            rule.append((float((1 + x) / 2), float(1 / ((1 - x * x) * slope * slope))))
    return np.array(rule).T


def earlier_edges(parent: HostArray, column: HostArray) -> HostArray:
    """An edge is named by the node that it enters. For each, the last one above on the same column, or −1."""
    earlier, edges = np.full(len(parent), -1), np.flatnonzero(parent >= 0)
    above = parent[edges]
    while len(edges):
        edges, above = edges[parent[above] >= 0], above[parent[above] >= 0]
        found = column[parent[above]] == column[parent[edges]]
        earlier[edges[found]] = above[found]
        edges, above = edges[~found], parent[above[~found]]
    return earlier


def make_walks(forest: Forest, sources: HostArray, first_node: int) -> Iterator[Walk]:
    """A walk for every N_POINTS points that the longest path needs."""
    nodes, left, n_nodes = forest.nodes, forest.left, len(forest.nodes)
    splits, parent = np.flatnonzero(nodes["feature"] != LEAF), np.full(n_nodes, -1)
    parent[left[splits]] = parent[left[splits] + 1] = splits
    column, is_right = sources[nodes["feature"]], left[parent] != np.arange(n_nodes)
    earlier, size = earlier_edges(parent, column), np.ones(n_nodes, np.int64)
    for level in reversed(forest.levels[1:]):
        np.add.at(size, parent[level], size[level])
    place, closed, n_columns = forest.starts[forest.tree_of_node], np.zeros(n_nodes, int), np.zeros(n_nodes, int)
    fraction, share = nodes["count"] / np.maximum(nodes["count"][parent], 1), np.ones(n_nodes + 1)  # share[-1] is 1
    for level in forest.levels[1:]:
        place[level] = place[parent[level]] + 1 + is_right[level] * size[level - 1]
        closed[level] = 1 + is_right[level] * closed[parent[level]]
        n_columns[level] = n_columns[parent[level]] + (earlier[level] < 0)
        share[level] = fraction[level] * share[earlier[level]]

    order = np.argsort(place)
    order = order[parent[order] >= 0]
    edges, is_leaf = np.zeros(len(order), Edge.struct), nodes["feature"][order] == LEAF
    edges["parent"], edges["right"], edges["depth"] = first_node + parent[order], is_right[order], forest.depth[order]
    edges["earlier"] = np.append(forest.depth, 0)[earlier[order]]
    edges["value"], edges["n_closed"] = is_leaf * nodes["value"][order], is_leaf * closed[order]
    edges["credited"] = column[parent[order]] * forest.n_outputs + forest.tree_of_node[order] % forest.n_outputs
    z, z_before = share[order, None], share[earlier[order], None]
    rule = quadrature(math.ceil(n_columns.max() / (2 * N_POINTS)) * N_POINTS)
    for points in spans(rule.shape[-1], N_POINTS):
        t, weight = rule[:, points]
        inside, before = z + t * (1 - z), z_before + t * (1 - z_before)
        factors = np.stack(np.broadcast_arrays(fraction[order, None], z * (1 - t) / before, inside / before), axis=1)
        undone = (1 - z_before) / before  # what the earlier edge credits to these leaves
        credits = np.stack([0 * undone, -1 / (1 - t) - undone, (1 - z) / inside - undone], axis=1) * weight
        yield Walk(edges, factors, credits, forest.starts - np.arange(len(forest.starts)))


def shap_values(model: Model, rows: EncodedRows) -> Array:
    """As [row, column, output]."""
    forest, sources = model.forest, model.schema.sources
    parts = spans(forest.n_rounds, forest.n_rounds * NODES_AT_ONCE // max(len(forest.nodes), 1))
    walks = (
        walk
        for part in parts
        for walk in make_walks(
            forest.rounds(part.start, part.stop), sources, forest.starts[part.start * forest.n_outputs]
        )
    )
    shape = (len(model.schema.kinds), forest.n_outputs)
    return rows.kernels.add_shap_values(rows.matrix, forest.packed(rows.matrix.dtype), walks, shape)


def expected_value(forest: Forest) -> HostArray | float:
    """The mean raw score of the training rows, as the trees counted them."""
    values = forest.intercept + traverse(forest, [])
    return float(values[0]) if len(values) == 1 else values
