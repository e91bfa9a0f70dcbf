"""Boosting as a textbook writes it: no bins, histograms, waves or integer sums, and no code of the engine.

A node is a list of row numbers. It is known by its path from the root, a tuple of 0 for left and 1 for right.
"""

import heapq
import math
from fractions import Fraction
from functools import partial
from typing import NamedTuple

import numpy as np

LEFT = 0
RIGHT = 1
UNBOUNDED = (-math.inf, math.inf)


class Rules(NamedTuple):
    """These have the names and meanings of the estimators' parameters."""

    max_depth: int | None
    max_leaf_nodes: int | None
    min_samples_leaf: int = 1
    l2_regularization: float = 0
    min_split_gain: float = 0
    min_child_weight: float = 0
    monotonic_cst: list | None = None
    interaction_cst: list | None = None  # Each feature must be in some set.


class Split(NamedTuple):
    gain: float
    feature: int
    left_rows: list
    right_rows: list
    left_bounds: tuple
    right_bounds: tuple


class Node(NamedTuple):
    rows: list
    feature: int | None  # None in a leaf
    bounds: tuple  # the lowest and the highest step that monotone splits above it allow


def goes_left(value, threshold, missing_left):
    if math.isnan(value):
        return missing_left
    return value <= threshold


def possible_thresholds(column, rows):
    """The column's values from the rows' lowest on, whether or not these rows have them, if they split the rows."""
    values = [value for value in column[rows] if not math.isnan(value)]
    if not values:
        return []
    thresholds = sorted({value for value in column if min(values) <= value <= max(values)})
    has_missing = len(values) < len(rows)
    return thresholds if has_missing else thresholds[:-1]


def offer_all(path, feature, thresholds):
    return thresholds


def all_partitions(X, rows, features, offer):
    """Each feature with its left and right rows, at every offered value and with missing values on each side."""
    for feature in sorted(features):
        thresholds = possible_thresholds(X[:, feature], rows)
        for threshold in offer(feature, thresholds):
            for missing_left in (False, True):
                left = [row for row in rows if goes_left(X[row, feature], threshold, missing_left)]
                right = [row for row in rows if not goes_left(X[row, feature], threshold, missing_left)]
                yield feature, left, right


def best_step(sum_gradients, sum_hessians, bounds):
    lower, upper = bounds
    return min(max(-sum_gradients / sum_hessians, lower), upper)


def required_direction(X, feature, left, right, rules):
    """1 if the right child may not be below the left one, −1 if not above it, and else 0.

    Missing values have no place in a feature's order, so it says nothing of a child that has only those.
    """
    has_only_missing = np.isnan(X[left, feature]).all() or np.isnan(X[right, feature]).all()
    if rules.monotonic_cst is None or has_only_missing:
        return 0
    return rules.monotonic_cst[feature]


def bound_children(bounds, direction, middle):
    """The bounds of the left and the right child."""
    lower, upper = bounds
    if direction > 0:
        return (lower, middle), (middle, upper)
    if direction < 0:
        return (middle, upper), (lower, middle)
    return bounds, bounds


def best_split(X, node, features, offer, gradient, hessian, rules):
    """The first split with the highest gain, or None if no gain is above `min_split_gain`."""

    def sum_hessians(rows):
        return sum(hessian[row] for row in rows)

    def step_and_loss_reduction(rows):
        sum_gradients = sum(gradient[row] for row in rows)
        curvature = sum_hessians(rows) + rules.l2_regularization
        step = best_step(sum_gradients, curvature, node.bounds)
        return step, -(2 * sum_gradients + curvature * step) * step

    def is_large_enough(child):
        return len(child) >= rules.min_samples_leaf and sum_hessians(child) >= rules.min_child_weight

    best = None
    gain_to_beat = rules.min_split_gain
    _, node_reduction = step_and_loss_reduction(node.rows)
    for feature, left, right in all_partitions(X, node.rows, features, offer):
        if not (is_large_enough(left) and is_large_enough(right)):
            continue
        left_step, left_reduction = step_and_loss_reduction(left)
        right_step, right_reduction = step_and_loss_reduction(right)
        gain = left_reduction + right_reduction - node_reduction
        direction = required_direction(X, feature, left, right, rules)
        if gain > gain_to_beat and direction * (right_step - left_step) >= 0:
            children_bounds = bound_children(node.bounds, direction, (left_step + right_step) / 2)
            best = Split(gain, feature, left, right, *children_bounds)
            gain_to_beat = gain
    return best


def allowed_features(n_features, features_above, rules):
    """The features that share an interaction set with all those that are split on above a node."""
    if rules.interaction_cst is None:
        return set(range(n_features))
    return set().union(*(features for features in rules.interaction_cst if features_above <= set(features)))


def draw_all(path, allowed):
    return allowed


def grow_tree(X, gradient, hessian, rules, draw=draw_all, offer=offer_all):
    """The nodes by their paths. The highest gain is split first, then the shorter path, then the one further left.

    `draw` takes a node's path and its allowed features, and returns those that the node tries. `offer` takes its path,
    a feature and that one's possible thresholds, and does the same for those.
    """
    nodes = {}
    queue = []

    def add_leaf(path, rows, bounds):
        nodes[path] = Node(rows, feature=None, bounds=bounds)
        if len(path) == rules.max_depth:
            return
        features_above = {nodes[path[:depth]].feature for depth in range(len(path))}
        features = draw(path, allowed_features(X.shape[1], features_above, rules))
        split = best_split(X, nodes[path], features, partial(offer, path), gradient, hessian, rules)
        if split is not None:
            heapq.heappush(queue, (-split.gain, len(path), path, split))

    add_leaf((), list(range(len(X))), UNBOUNDED)
    n_leaves = 1
    while queue and n_leaves != rules.max_leaf_nodes:
        _, _, path, split = heapq.heappop(queue)
        nodes[path] = nodes[path]._replace(feature=split.feature)
        add_leaf((*path, LEFT), split.left_rows, split.left_bounds)
        add_leaf((*path, RIGHT), split.right_rows, split.right_bounds)
        n_leaves += 1
    return nodes


def exact_tree(X, y, weight, rules, draw=draw_all, offer=offer_all):
    """The first tree of the squared error from scores of 0, for whole targets and weights.

    The arithmetic is rational, so that ties are true ties.
    """
    gradient = [-Fraction(int(value)) for value in y * weight]
    hessian = [Fraction(int(value)) for value in weight]
    exact_rules = rules._replace(l2_regularization=Fraction(rules.l2_regularization))
    return grow_tree(X, gradient, hessian, exact_rules, draw, offer)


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
            leaves = [node for node in nodes.values() if node.feature is None]
            for rows, _, bounds in leaves:
                step = best_step(gradient[rows].sum(), hessian[rows].sum() + rules.l2_regularization, bounds)
                scores[rows, output] += learning_rate * np.clip(step, -max_step, max_step)
    return scores
