"""Losses whose targets are class numbers."""

from abc import abstractmethod

import numpy as np
from array_api_compat import array_namespace

from gpuboost.exact import Array, HostArray
from gpuboost.exact.expression import Value, where
from gpuboost.exact.functions import exp, log, log1p
from gpuboost.losses.base import Loss, Row, apply, total_weight

LARGEST_STEP = 2.0  # in log-odds, after shrinkage. A rare class's Newton step is about 1 / its frequency.
RAREST_CLASS = 1e-12  # the share given to a class without rows


def class_weights(target: HostArray, weight: HostArray | None, n_classes: int) -> HostArray:
    """Each class's exact total weight."""
    codes = target.astype(np.uint16)
    n_positive = np.count_nonzero(codes)
    counts = np.array([len(codes) - n_positive, n_positive]) if n_classes == 2 else np.bincount(codes, None, n_classes)
    if weight is None:
        return counts.astype(np.float64)
    parts = np.split(weight[np.argsort(codes, kind="stable")], np.cumsum(counts)[:-1])
    return np.array([float(total_weight(part, 0)) if len(part) else 0.0 for part in parts])


def log_priors(target: HostArray, weight: HostArray | None, n_classes: int) -> HostArray:
    shares = class_weights(target, weight, n_classes) / float(total_weight(weight, len(target)))
    return apply(log, np.maximum(shares, RAREST_CLASS))


def sigmoid_pair(score: Value) -> tuple[Value, Value]:
    """The probabilities of no and yes. Neither is 1 minus the other, which would lose a small one."""
    odds = exp(-abs(score))
    likely = 1 / (odds + 1)
    unlikely = odds * likely
    return where(score > 0, unlikely, likely), where(score > 0, likely, unlikely)


class ClassLoss(Loss):
    @abstractmethod
    def is_correct(self, row: Row) -> Value:
        """1 for a row whose class has the highest score, in one of its outputs; else 0."""

    @abstractmethod
    def probabilities(self, scores: Array) -> Array:
        """[row, class] from scores as [row, output]."""

    def step_bound(self, learning_rate: float) -> float:
        return LARGEST_STEP / learning_rate


class Logistic(ClassLoss):
    name = "log_loss"
    log_odds_per_score = 1.0

    def margin(self, row: Row) -> Value:
        return where(row.target > 0, row.score, -row.score).astype("float32")

    def value(self, row: Row) -> Value:
        margin = self.margin(row)
        return log1p(exp(-abs(margin))) + where(margin < 0, -margin, 0)

    def derivatives(self, row: Row) -> tuple[Value, Value]:
        miss, hit = sigmoid_pair(self.margin(row))
        return where(row.target > 0, -miss, miss), miss * hit

    def intercept(self, target: HostArray, weight: HostArray | None) -> HostArray:
        return np.diff(log_priors(target, weight, 2)) / self.log_odds_per_score

    def is_correct(self, row: Row) -> Value:
        return where(row.score > 0, row.target, 1 - row.target).astype("float32")

    def probabilities(self, scores: Array) -> Array:
        return apply(sigmoid_pair, scores * self.log_odds_per_score)


class Exponential(Logistic):
    """AdaBoost's loss. A row's hessian is its AdaBoost weight, and the score is half the log-odds."""

    name = "exponential"
    log_odds_per_score = 2.0

    def value(self, row: Row) -> Value:
        return exp(-self.margin(row))

    def derivatives(self, row: Row) -> tuple[Value, Value]:
        weight = self.value(row)
        return where(row.target > 0, -weight, weight), weight


class Softmax(ClassLoss):
    name = "log_loss"

    def __init__(self, n_classes: int) -> None:
        self.n_outputs = n_classes

    def coupling(self, row: Row) -> Value:
        return exp((row.score - row.peak).astype("float32"))

    def value(self, row: Row) -> Value:
        return where(row.target.equals(row.output), log(row.total) - (row.score - row.peak).astype("float32"), 0)

    def derivatives(self, row: Row) -> tuple[Value, Value]:
        probability = self.coupling(row) / row.total
        # Friedman's factor: all K trees step at once, though only K − 1 directions are free.
        hessian = probability * (1 - probability) * (self.n_outputs / (self.n_outputs - 1))
        return where(row.target.equals(row.output), probability - 1, probability), hessian

    def intercept(self, target: HostArray, weight: HostArray | None) -> HostArray:
        return log_priors(target, weight, self.n_outputs)

    def is_correct(self, row: Row) -> Value:
        return where(row.target.equals(row.output), where(row.top.equals(row.output), 1, 0), 0)

    def probabilities(self, scores: Array) -> Array:
        terms = apply(exp, scores - array_namespace(scores).max(scores, axis=1, keepdims=True))
        total = terms[:, :1]
        for output in range(1, self.n_outputs):  # a library's sum has its own order
            total = total + terms[:, output : output + 1]
        return terms / total
