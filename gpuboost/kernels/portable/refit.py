"""New steps for a finished tree's leaves, for the losses whose best step is a quantile of the residuals.

Weights are whole numbers here, so a quantile is found by exact sums, and is always one of the residuals.
"""

from typing import NamedTuple

import numpy as np
from array_api_compat import array_namespace

from gpuboost.array_types import Array, HostArray
from gpuboost.kernels.arrays import convert_like, to_host
from gpuboost.kernels.portable.scatter import sum_by_key
from gpuboost.kernels.records import Node, RecordArray


class LeafRows(NamedTuple):
    """A tree's training rows, with an entry for each draw of each."""

    n_nodes: int
    leaf: Array
    residuals: Array
    weights: Array  # whole numbers, as float64


def surviving_leaves(nodes: RecordArray[Node]) -> HostArray:
    """For each node, itself, or if pruning has dropped it, the leaf of the finished tree that is above it."""
    leaf_of_node = np.arange(len(nodes))
    for node in range(1, len(nodes)):  # A parent comes before its children.
        parent = nodes[node].parent
        if not nodes[parent].is_split:
            leaf_of_node[node] = leaf_of_node[parent]
    return leaf_of_node


def leaf_steps(rows: LeafRows, level: float, huber_delta: float) -> HostArray:
    """By node: the residuals' quantile at `level`, or 0 without rows.

    Unless `huber_delta` is 0, Friedman's step for the Huber loss is added: the residuals' mean deviation from the
    quantile, each clipped at ±`huber_delta`.
    """
    leaf_weights = sum_by_leaf(rows, rows.weights)
    if not leaf_weights.any():
        return np.zeros(rows.n_nodes)
    quantiles = leaf_quantiles(rows, leaf_weights, level)
    steps = to_host(quantiles)
    if huber_delta != 0:
        deviation_sums = sum_clipped_deviations(rows, quantiles, huber_delta)
        steps = steps + deviation_sums / np.maximum(leaf_weights, 1) * huber_delta
    return np.where(leaf_weights > 0, steps, 0)


def sum_by_leaf(rows: LeafRows, whole_numbers: Array) -> HostArray:
    (sums,) = sum_by_key(rows.leaf, [whole_numbers], rows.n_nodes)
    return to_host(sums)


def leaf_quantiles(rows: LeafRows, leaf_weights: HostArray, level: float) -> Array:
    """By node: the least residual that has a share `level` of the leaf's weight at or below it."""
    xp = array_namespace(rows.leaf)
    by_residual = xp.argsort(rows.residuals, stable=False)
    by_leaf_then_residual = xp.take(by_residual, xp.argsort(xp.take(rows.leaf, by_residual), stable=True))
    running_weight = xp.cumulative_sum(xp.astype(xp.take(rows.weights, by_leaf_then_residual), xp.int64))

    weight_of_earlier_leaves = np.cumsum(leaf_weights) - leaf_weights
    wanted_weight = weight_of_earlier_leaves + np.ceil(level * leaf_weights).astype(np.int64)
    place = xp.searchsorted(running_weight, convert_like(wanted_weight, rows.leaf))
    quantiles = xp.take(rows.residuals, xp.take(by_leaf_then_residual, place))
    return quantiles + 0.0  # A sort may put −0 and 0 in either order, so this turns the one into the other.


def sum_clipped_deviations(rows: LeafRows, quantiles: Array, delta: float) -> HostArray:
    """By node: the weighted sum of the residuals' deviations from its quantile, in units of `delta` and within ±1."""
    xp = array_namespace(rows.leaf)
    divisor = convert_like(np.array(delta), rows.leaf)  # Some libraries divide by a Python float through its inverse.
    deviations = (rows.residuals - xp.take(quantiles, rows.leaf)) / divisor
    clipped = xp.where(deviations < -1, -1.0, deviations)
    clipped = xp.where(deviations > 1, 1.0, clipped)
    return sum_by_leaf(rows, xp.round(clipped * rows.weights))
