"""Boosting as a textbook writes it: no bins, histograms, waves or integer sums, and no code of the engine."""

import heapq
import math
from fractions import Fraction

import numpy as np


def goes_left(value, threshold, missing_left):
    return missing_left if math.isnan(value) else value <= threshold


def best_split(X, rows, gradient, hessian, min_leaf, l2, min_weight):
    """Try every value of every feature, with missing values on each side. The first best wins."""

    def quality(part):
        return sum(gradient[row] for row in part) ** 2 / (sum(hessian[row] for row in part) + l2)

    best = (0, None)
    for feature in range(X.shape[1]):
        for threshold in sorted({X[row, feature] for row in rows if not math.isnan(X[row, feature])}):
            for missing_left in (False, True):
                left = [row for row in rows if goes_left(X[row, feature], threshold, missing_left)]
                right = [row for row in rows if not goes_left(X[row, feature], threshold, missing_left)]
                if all(
                    len(part) >= min_leaf and sum(hessian[row] for row in part) >= min_weight for part in (left, right)
                ):
                    gain = quality(left) + quality(right) - quality(rows)
                    if gain > best[0]:
                        best = (gain, (feature, left, right))
    return best


def grow_tree(X, gradient, hessian, max_depth, max_leaves, min_leaf, l2, min_gain=0, min_weight=0):
    """Best first. Returns {path: (rows, feature or None)}, where a path is a tuple of 0 (left) and 1."""
    nodes, queue = {}, []

    def add(path, rows):
        nodes[path] = (rows, None)
        if max_depth is None or len(path) < max_depth:
            gain, split = best_split(X, rows, gradient, hessian, min_leaf, l2, min_weight)
            if gain > min_gain:
                heapq.heappush(queue, (-gain, len(path), path, split))

    add((), list(range(len(X))))
    while queue and (max_leaves is None or len(nodes) // 2 + 1 < max_leaves):
        _, _, path, (feature, left, right) = heapq.heappop(queue)
        nodes[path] = (nodes[path][0], feature)
        add((*path, 0), left)
        add((*path, 1), right)
    return nodes


def exact_tree(X, y, weight, l2, **limits):
    """The first tree from f = 0, in rational arithmetic, so that ties are true ties."""
    gradient = [-Fraction(int(each)) for each in y * weight]
    return grow_tree(X, gradient, [Fraction(int(each)) for each in weight], l2=Fraction(l2), **limits)


def derivatives(loss, scores, y):
    if loss == "squared_error":
        return scores - y[:, None], np.ones_like(scores)
    if loss == "exponential":
        sign = 2 * y[:, None] - 1
        return -sign * np.exp(-sign * scores), np.exp(-sign * scores)
    n_outputs = scores.shape[1]
    if n_outputs == 1:
        p = 1 / (1 + np.exp(-scores))
        return p - y[:, None], p * (1 - p)
    p = np.exp(scores) / np.exp(scores).sum(axis=1, keepdims=True)
    return p - np.eye(n_outputs)[y], p * (1 - p) * n_outputs / (n_outputs - 1)


def boost(X, y, weight, loss, start, n_rounds, rate, l2, max_step=math.inf, **limits):
    """The training rows' scores as [row, output]."""
    scores = np.tile(np.asarray(start, float), (len(X), 1))
    for _ in range(n_rounds):
        gradients, hessians = (each * weight[:, None] for each in derivatives(loss, scores, y))
        for output, (gradient, hessian) in enumerate(zip(gradients.T, hessians.T, strict=True)):
            for rows, feature in grow_tree(X, gradient, hessian, l2=l2, **limits).values():
                if feature is None:
                    step = -gradient[rows].sum() / (hessian[rows].sum() + l2)
                    scores[rows, output] += rate * np.clip(step, -max_step, max_step)
    return scores
