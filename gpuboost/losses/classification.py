"""Losses whose targets are class numbers."""

from abc import ABC, abstractmethod

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.data.targets import Targets
from gpuboost.exact.expression import Value, where
from gpuboost.exact.functions import exp, log, log1p
from gpuboost.exact.sums import fixed_point_sum
from gpuboost.losses.base import Loss, Row
from gpuboost.losses.links import Link, apply, sigmoid_pair

RAREST_CLASS = 1e-12  # the share given to a class without rows


def class_weights(rows: Targets, n_classes: int) -> HostArray:
    """Each class's exact total weight."""
    codes = rows.target.astype(np.uint16)
    n_positive = np.count_nonzero(codes)
    counts = np.array([len(codes) - n_positive, n_positive]) if n_classes == 2 else np.bincount(codes, None, n_classes)
    if rows.weight is None:
        return rows.communicator.allreduce(counts).astype(np.float64)
    parts = np.split(rows.weight[np.argsort(codes, kind="stable")].astype(np.float64), np.cumsum(counts)[:-1])
    heaviest = np.max(rows.communicator.allgather([part.max(initial=0) for part in parts]), axis=0)
    totals = rows.communicator.allgather([fixed_point_sum(*each) for each in zip(parts, heaviest, strict=True)])
    return np.array([float(sum(each)) for each in zip(*totals, strict=True)])


def log_priors(rows: Targets, n_classes: int) -> HostArray:
    return apply(log, np.maximum(class_weights(rows, n_classes) / float(rows.total_weight), RAREST_CLASS))


class ClassLoss(Loss, ABC):
    """Its predictions are probabilities as [row, class]."""

    link = "logit"

    @abstractmethod
    def is_correct(self, row: Row) -> Value:
        """1 for a row whose class has the highest score, in one of its outputs; else 0."""


class Logistic(ClassLoss):
    name = "log_loss"
    log_odds_per_score = 1.0

    def margin(self, row: Row) -> Value:
        return where(row.target > 0, row.score, -row.score).astype("float32")

    def row_value(self, row: Row) -> Value:
        margin = self.margin(row)
        return log1p(exp(-abs(margin))) + where(margin < 0, -margin, 0)

    def row_derivatives(self, row: Row) -> tuple[Value, Value]:
        miss, hit = sigmoid_pair(self.margin(row))
        return where(row.target > 0, -miss, miss), miss * hit

    def intercept(self, rows: Targets, parameters: HostArray) -> HostArray:
        if rows.offset is not None:
            return super().intercept(rows, parameters)
        return np.diff(log_priors(rows, 2)) / self.log_odds_per_score

    def is_correct(self, row: Row) -> Value:
        return where(row.score > 0, row.target, 1 - row.target).astype("float32")

    def prediction_link(self) -> Link:
        return Link(self.link, gives_classes=True, score_factor=self.log_odds_per_score)


class Exponential(Logistic):
    """AdaBoost's loss. A row's hessian is its AdaBoost weight, and the score is half the log-odds."""

    name = "exponential"
    log_odds_per_score = 2.0

    def row_value(self, row: Row) -> Value:
        return exp(-self.margin(row))

    def row_derivatives(self, row: Row) -> tuple[Value, Value]:
        weight = self.row_value(row)
        return where(row.target > 0, -weight, weight), weight


class Softmax(ClassLoss):
    name = "log_loss"

    def __init__(self, n_classes: int) -> None:
        self.n_outputs = n_classes

    def coupling(self, row: Row) -> Value:
        return exp((row.score - row.max_score).astype("float32"))

    def row_value(self, row: Row) -> Value:
        return where(row.target == row.output, log(row.sum_exp) - (row.score - row.max_score).astype("float32"), 0)

    def row_derivatives(self, row: Row) -> tuple[Value, Value]:
        probability = self.coupling(row) / row.sum_exp
        # Friedman's factor: all K trees step at once, though only K − 1 directions are free.
        hessian = probability * (1 - probability) * (self.n_outputs / (self.n_outputs - 1))
        return where(row.target == row.output, probability - 1, probability), hessian

    def statistic_target(self, rows: Targets, copy: int) -> HostArray:
        """The classes, from the heaviest down."""
        heaviest = np.argsort(-class_weights(rows, self.n_outputs), kind="stable")
        return (rows.target == heaviest[copy]).astype(np.float64)

    def intercept(self, rows: Targets, parameters: HostArray) -> HostArray:
        return log_priors(rows, self.n_outputs)

    def is_correct(self, row: Row) -> Value:
        return where((row.target == row.output) & (row.argmax == row.output), 1, 0).astype("float32")

    def prediction_link(self) -> Link:
        return Link(self.link, gives_classes=True)
