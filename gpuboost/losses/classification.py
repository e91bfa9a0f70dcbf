"""Losses for classification. A row's target is the number of its class, from 0, as a float.

Two classes have one output, whose score speaks for class 1. More classes have an output each. A matrix of
labels has an output for each column, under a loss for two classes.
"""

from abc import ABC, abstractmethod

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.data.targets import Targets
from gpuboost.exact.functions import exp, log, log1p
from gpuboost.exact.sums import fixed_point_sum
from gpuboost.exact.values import Value, where
from gpuboost.losses.base import SMALLEST_PROBABILITY, Loss, Row
from gpuboost.losses.links import Link, apply, sigmoid_pair


def count_classes(codes: HostArray, n_classes: int) -> HostArray:
    """The number of rows in each class."""
    if n_classes == 2:  # This is much faster than `bincount`.
        n_positive = np.count_nonzero(codes)
        return np.array([len(codes) - n_positive, n_positive])
    return np.bincount(codes, minlength=n_classes)


def class_weights(rows: Targets, n_classes: int) -> HostArray:
    """Each class's total sample weight over all workers, as float64 [class]. It does not depend on the rows' order."""
    communicator = rows.communicator
    codes = rows.target.astype(np.uint16)
    counts = count_classes(codes, n_classes)
    if rows.weight is None:
        return communicator.allreduce(counts).astype(np.float64)

    sorted_weights = rows.weight[np.argsort(codes, kind="stable")].astype(np.float64)
    weights_by_class = np.split(sorted_weights, np.cumsum(counts)[:-1])
    # This is `Communicator.exact_sum` for all classes at once, in two exchanges rather than two for each class.
    own_maxima = [weights.max(initial=0) for weights in weights_by_class]
    maxima = np.max(communicator.allgather(own_maxima), axis=0)
    own_sums = [fixed_point_sum(weights, largest) for weights, largest in zip(weights_by_class, maxima, strict=True)]
    sums_by_worker = communicator.allgather(own_sums)
    sums_by_class = zip(*sums_by_worker, strict=True)
    return np.array([float(sum(sums)) for sums in sums_by_class])


def log_priors(rows: Targets, n_classes: int) -> HostArray:
    """The logarithm of each class's share of the weight. It is finite even for a class without rows."""
    shares = class_weights(rows, n_classes) / float(rows.total_weight)
    return apply(log, np.maximum(shares, SMALLEST_PROBABILITY))


def log_loss_at(margin: Value) -> Value:
    """log(1 + exp(−margin)), in a form whose `exp` cannot overflow."""
    return log1p(exp(-abs(margin))) + where(margin < 0, -margin, 0)


class ClassLoss(Loss, ABC):
    """A loss whose predictions are probabilities, as [row, class]."""

    link = "logit"

    @abstractmethod
    def is_correct(self, row: Row) -> Value:
        """The float32 term of the accuracy. Over a row's outputs it adds up to 1 if its class is predicted, else 0."""


class Logistic(ClassLoss):
    """The log loss for two classes. The score is the log-odds of class 1.

    With p = 1 / (1 + exp(−score)), the loss is −log(p) for y = 1 and −log(1 − p) for y = 0. The gradient is p − y, and
    the hessian is p (1 − p).
    """

    name = "log_loss"
    log_odds_per_score = 1.0

    def margin(self, row: Row) -> Value:
        """The score in favour of the row's own class, as float32."""
        return where(row.target > 0, row.score, -row.score).astype("float32")

    def row_value(self, row: Row) -> Value:
        return log_loss_at(self.margin(row))

    def row_derivatives(self, row: Row) -> tuple[Value, Value]:
        other_probability, own_probability = sigmoid_pair(self.margin(row))
        gradient = where(row.target > 0, -other_probability, other_probability)
        hessian = other_probability * own_probability
        return gradient, hessian

    def intercept(self, rows: Targets, parameters: HostArray) -> HostArray:
        if rows.target.ndim == 1:
            return super().intercept(rows, parameters)
        pairs = zip(rows.by_column(), parameters, strict=True)
        return np.array([self.intercept_of_label(own, parameter) for own, parameter in pairs])

    def intercept_of_label(self, rows: Targets, parameter: float) -> float:
        """A label that is all 0 or all 1 has no best constant. It starts as if half a row had the other value."""
        counts = rows.communicator.allreduce(count_classes(rows.target, 2))
        if counts.all():
            return self.best_constant(rows, parameter)
        log_of_no, log_of_yes = apply(log, counts + 0.5)
        mean_offset = 0.0 if rows.offset is None else rows.mean(rows.offset)
        return float(log_of_yes - log_of_no) / self.log_odds_per_score - mean_offset

    def best_constant(self, rows: Targets, parameter: float) -> float:
        if rows.offset is not None:  # There is no closed form then.
            return super().best_constant(rows, parameter)
        log_of_no, log_of_yes = log_priors(rows, 2)
        return float(log_of_yes - log_of_no) / self.log_odds_per_score

    def is_correct(self, row: Row) -> Value:
        return where(row.score > 0, row.target, 1 - row.target).astype("float32")

    def prediction_link(self) -> Link:
        return Link(self.link, gives_classes=self.n_outputs == 1, score_factor=self.log_odds_per_score)


class Exponential(Logistic):
    """AdaBoost's loss, for two classes. The score is half the log-odds of class 1.

    With s = 1 for y = 1 and s = −1 for y = 0, the loss is exp(−s × score). The gradient is −s times the loss, and the
    hessian is the loss itself, which is the weight that AdaBoost gives the row.
    """

    name = "exponential"
    log_odds_per_score = 2.0

    def row_value(self, row: Row) -> Value:
        return exp(-self.margin(row))

    def row_derivatives(self, row: Row) -> tuple[Value, Value]:
        loss = self.row_value(row)
        gradient = where(row.target > 0, -loss, loss)
        return gradient, loss


class OwnClassLoss(Logistic):
    """A user's loss with a logit link, in a classifier. It has that loss's formulas, and all else of the log loss."""

    is_users_own = True

    def __init__(self, formulas: Loss) -> None:
        self.formulas = formulas
        self.name = formulas.name

    def check_target(self, y: HostArray, name: str) -> None:
        self.formulas.check_target(y, name)

    def row_value(self, row: Row) -> Value:
        return self.formulas.row_value(row)

    def row_derivatives(self, row: Row) -> tuple[Value, Value]:
        return self.formulas.row_derivatives(row)

    def best_constant(self, rows: Targets, parameter: float) -> float:
        return self.formulas.best_constant(rows, parameter)


class Softmax(ClassLoss):
    """The log loss for K classes, each with an output of its own.

    With p[k] = exp(score[k]) / sum(exp(score)), the loss is −log(p[y]). The gradient of output k is p[k] − 1 for the
    row's own class and p[k] for the others. Its hessian is p[k] (1 − p[k]) × K / (K − 1). The last factor is
    Friedman's: it shortens the steps, because all K trees step at once though only K − 1 directions are free. The
    damped form has XGBoost's factor, 2, whatever K is.
    """

    name = "log_loss"

    def __init__(self, n_classes: int, is_damped: bool = False) -> None:
        self.n_outputs = n_classes
        self.hessian_factor = 2.0 if is_damped else n_classes / (n_classes - 1)

    def shifted_score(self, row: Row) -> Value:
        """The score less the row's highest, as float32. The shift leaves p as it is, and `exp` cannot overflow."""
        return (row.score - row.max_score).astype("float32")

    def coupling(self, row: Row) -> Value:
        return exp(self.shifted_score(row))

    def row_value(self, row: Row) -> Value:
        # The terms of all outputs are added up, so only that of the row's own class carries the loss.
        is_own_class = row.target == row.output
        return where(is_own_class, log(row.sum_exp) - self.shifted_score(row), 0)

    def row_derivatives(self, row: Row) -> tuple[Value, Value]:
        is_own_class = row.target == row.output
        probability = self.coupling(row) / row.sum_exp
        hessian_factor = row.parameter.astype("float32")
        gradient = where(is_own_class, probability - 1, probability)
        hessian = probability * (1 - probability) * hessian_factor
        return gradient, hessian

    def row_parameters(self, rows: Targets, target_shift: int) -> HostArray:
        """The hessian's factor. As a parameter, it lets one compiled kernel serve any number of classes."""
        return np.full(self.n_outputs, self.hessian_factor)

    def intercept(self, rows: Targets, parameters: HostArray) -> HostArray:
        return log_priors(rows, self.n_outputs)

    def is_correct(self, row: Row) -> Value:
        is_own_class = row.target == row.output
        is_predicted_class = row.argmax == row.output
        return where(is_own_class & is_predicted_class, 1, 0).astype("float32")

    def prediction_link(self) -> Link:
        return Link(self.link, gives_classes=True)
