"""Boosting as a textbook writes it: no bins, histograms, waves or integer sums, and no code of the engine.

A node is a list of row numbers. It is known by its path from the root, a tuple of 0 for left and 1 for right.
"""

import heapq
import math
from fractions import Fraction
from typing import NamedTuple

import numpy as np

LEFT = 0
RIGHT = 1


class Rules(NamedTuple):
    """These have the names and meanings of the estimators' parameters."""

    max_depth: int | None
    max_leaf_nodes: int | None
    min_samples_leaf: int = 1
    l2_regularization: float = 0
    min_split_gain: float = 0
    min_child_weight: float = 0


class Split(NamedTuple):
    gain: float
    feature: int
    left_rows: list
    right_rows: list


class Node(NamedTuple):
    rows: list
    feature: int | None  # None in a leaf


def goes_left(value, threshold, missing_left):
    if math.isnan(value):
        return missing_left
    return value <= threshold


def all_partitions(X, rows):
    """Each feature with its left and right rows, at every value and with missing values on each side."""
    for feature in range(X.shape[1]):
        values = {X[row, feature] for row in rows if not math.isnan(X[row, feature])}
        for threshold in sorted(values):
            for missing_left in (False, True):
                left = [row for row in rows if goes_left(X[row, feature], threshold, missing_left)]
                right = [row for row in rows if not goes_left(X[row, feature], threshold, missing_left)]
                yield feature, left, right


def best_split(X, rows, gradient, hessian, rules):
    """The first split with the highest gain, or None if no gain is above `min_split_gain`."""

    def sum_hessians(some_rows):
        return sum(hessian[row] for row in some_rows)

    def loss_reduction(some_rows):
        sum_gradients = sum(gradient[row] for row in some_rows)
        return sum_gradients**2 / (sum_hessians(some_rows) + rules.l2_regularization)

    def is_large_enough(child):
        return len(child) >= rules.min_samples_leaf and sum_hessians(child) >= rules.min_child_weight

    best = None
    gain_to_beat = rules.min_split_gain
    for feature, left, right in all_partitions(X, rows):
        if is_large_enough(left) and is_large_enough(right):
            gain = loss_reduction(left) + loss_reduction(right) - loss_reduction(rows)
            if gain > gain_to_beat:
                best = Split(gain, feature, left, right)
                gain_to_beat = gain
    return best


def grow_tree(X, gradient, hessian, rules):
    """The nodes by their paths. The highest gain is split first, then the shorter path, then the one further left."""
    nodes = {}
    queue = []

    def add_leaf(path, rows):
        nodes[path] = Node(rows, feature=None)
        if len(path) == rules.max_depth:
            return
        split = best_split(X, rows, gradient, hessian, rules)
        if split is not None:
            heapq.heappush(queue, (-split.gain, len(path), path, split))

    add_leaf((), list(range(len(X))))
    n_leaves = 1
    while queue and n_leaves != rules.max_leaf_nodes:
        _, _, path, split = heapq.heappop(queue)
        nodes[path] = nodes[path]._replace(feature=split.feature)
        add_leaf((*path, LEFT), split.left_rows)
        add_leaf((*path, RIGHT), split.right_rows)
        n_leaves += 1
    return nodes


def exact_tree(X, y, weight, rules):
    """The first tree of the squared error from scores of 0, for whole targets and weights.

    The arithmetic is rational, so that ties are true ties.
    """
    gradient = [-Fraction(int(value)) for value in y * weight]
    hessian = [Fraction(int(value)) for value in weight]
    exact_rules = rules._replace(l2_regularization=Fraction(rules.l2_regularization))
    return grow_tree(X, gradient, hessian, exact_rules)


def derivatives(loss, scores, y):
    """The gradients and the hessians, like the scores as [row, output]."""
    if loss == "squared_error":
        return scores - y[:, None], np.ones_like(scores)
    if loss == "exponential":
        sign = 2 * y[:, None] - 1
        row_loss = np.exp(-sign * scores)
        return -sign * row_loss, row_loss
    n_outputs = scores.shape[1]
    if n_outputs == 1:
        probability = 1 / (1 + np.exp(-scores))
        return probability - y[:, None], probability * (1 - probability)
    probability = np.exp(scores) / np.exp(scores).sum(axis=1, keepdims=True)
    is_true_class = np.eye(n_outputs)[y]
    # Friedman's multiclass step is Newton's times (K − 1) / K.
    return probability - is_true_class, probability * (1 - probability) * n_outputs / (n_outputs - 1)


def boost(X, y, weight, loss, intercept, rules, n_rounds, learning_rate, max_step):
    """The training rows' scores as [row, output]."""
    scores = np.tile(np.asarray(intercept, float), (len(X), 1))
    for _ in range(n_rounds):
        gradients, hessians = derivatives(loss, scores, y)
        for output in range(scores.shape[1]):
            gradient = gradients[:, output] * weight
            hessian = hessians[:, output] * weight
            nodes = grow_tree(X, gradient, hessian, rules)
            leaves = [node.rows for node in nodes.values() if node.feature is None]
            for rows in leaves:
                step = -gradient[rows].sum() / (hessian[rows].sum() + rules.l2_regularization)
                scores[rows, output] += learning_rate * np.clip(step, -max_step, max_step)
    return scores
