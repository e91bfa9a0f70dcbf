"""The metrics that need each output's own sums: F1, R², and the mean of the outputs' RMSEs.

Each `prepare_` function reads a part's targets once, over all workers, and returns what finishes the metric. They
follow scikit-learn's definitions.
"""

import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.data.targets import Targets
from gpuboost.engine.metrics import FinishSums, OutputMetric, SummedRows, positive_class, squared_error_term
from gpuboost.exact.values import Value, where
from gpuboost.losses.base import Loss, Row
from gpuboost.losses.classification import class_weights
from gpuboost.losses.curvature import are_all_equal

LARGEST_SQUARED_TARGET = 2.0**500  # The squares of larger deviations could overflow.


def mean_of(values: HostArray) -> float:
    """It is the same on every machine, and NaN if there are no values."""
    return math.fsum(values) / len(values) if len(values) else math.nan


def undefined(_: HostArray) -> float:
    return math.nan


# F1


def hit_term(loss: Loss, row: Row) -> Value:
    """1 if the output's class is predicted, and is the row's."""
    if loss.coupling(row) is None:
        return where((row.score > 0) & (row.target == 1), 1, 0).astype("float32")
    return where((row.argmax == row.output) & (row.target == row.output), 1, 0).astype("float32")


def false_alarm_term(loss: Loss, row: Row) -> Value:
    """1 if the output's class is predicted, and is not the row's."""
    if loss.coupling(row) is None:
        return where((row.score > 0) & (row.target == 0), 1, 0).astype("float32")
    return where((row.argmax == row.output) & (row.target != row.output), 1, 0).astype("float32")


class Confusion(NamedTuple):
    """Sums of weights, each as [class]."""

    hits: HostArray
    false_alarms: HostArray
    support: HostArray  # of the class's own rows

    @property
    def actual_and_predicted(self) -> HostArray:
        return self.support + self.hits + self.false_alarms

    def f1_by_class(self) -> HostArray:
        """It is 0 for a class that has no rows and is never predicted."""
        denominators = self.actual_and_predicted
        return np.divide(2 * self.hits, denominators, out=np.zeros(len(denominators)), where=denominators > 0)


def read_confusion(sums: HostArray, support: HostArray) -> Confusion:
    """From the terms' sums as [term, output]."""
    hits, false_alarms = sums
    if len(hits) == len(support):
        return Confusion(hits, false_alarms, support)
    # Two classes share one output. The first is predicted wherever the second is not.
    first_hits, first_false_alarms = np.maximum(support - [false_alarms[0], hits[0]], 0)
    return Confusion(np.array([first_hits, hits[0]]), np.array([first_false_alarms, false_alarms[0]]), support)


def binary_f1(confusion: Confusion, positive: int) -> float:
    return float(confusion.f1_by_class()[positive]) if confusion.support[positive] else math.nan


def macro_f1(confusion: Confusion) -> float:
    """The mean over the classes that have rows or are predicted."""
    return mean_of(confusion.f1_by_class()[confusion.actual_and_predicted > 0])


def weighted_f1(confusion: Confusion) -> float:
    return math.fsum(confusion.f1_by_class() * confusion.support) / math.fsum(confusion.support)


def micro_f1(confusion: Confusion) -> float:
    return 2 * math.fsum(confusion.hits) / math.fsum(confusion.actual_and_predicted)


F1_AVERAGES = {"macro": macro_f1, "weighted": weighted_f1, "micro": micro_f1}


def prepare_f1_of_labels(rows: Targets, average: str) -> FinishSums:
    """For a matrix of labels. The macro average is over all that have entries, even if none of those is a 1."""
    totals = np.array([class_weights(own, 2) for own in rows.by_column()])  # [label, 0 or 1]
    support = totals[:, 1]
    if not support.any():
        return undefined
    if average == "macro":
        return lambda sums: mean_of(read_confusion(sums, support).f1_by_class()[totals.any(axis=1)])
    return lambda sums: F1_AVERAGES[average](read_confusion(sums, support))


def prepare_f1(summed: SummedRows, average: str | None) -> FinishSums:
    """Without an `average` it is the positive class's F1, or with more than two classes the macro average."""
    if summed.classes is None:
        return prepare_f1_of_labels(summed.rows, average or "macro")
    support = class_weights(summed.rows, len(summed.classes))
    if average is None and summed.loss.n_outputs == 1:
        positive = positive_class(summed.classes)
        return lambda sums: binary_f1(read_confusion(sums, support), positive)
    take_average = F1_AVERAGES[average or "macro"]
    return lambda sums: take_average(read_confusion(sums, support))


def f1_metric(average: str | None) -> OutputMetric:
    name = "f1" if average is None else f"f1_{average}"
    return OutputMetric(name, (hit_term, false_alarm_term), partial(prepare_f1, average=average), higher_is_better=True)


# Squared errors


def rows_by_output(summed: SummedRows) -> Iterator[Targets]:
    """Each output's rows, with its target as [row]. A spread has none."""
    return map(summed.rows.of_column, range(summed.loss.n_terms))


def sum_weights(summed: SummedRows) -> HostArray:
    """[output]. It is 0 for one whose targets are all missing here, which then counts in no mean."""
    return np.array([float(rows.total_weight) for rows in rows_by_output(summed)])


def total_sum_of_squares(rows: Targets) -> float:
    """The weighted sum of squared deviations from the mean. It is exactly 0 for a constant, whose mean may round."""
    if rows.communicator.max_magnitude(rows.target) > LARGEST_SQUARED_TARGET:
        return math.inf
    if rows.total_weight == 0 or are_all_equal(rows):
        return 0.0
    deviations = rows.target - rows.mean(rows.target)
    return rows.mean(deviations * deviations) * float(rows.total_weight)


def prepare_r2(summed: SummedRows) -> FinishSums:
    """The mean over the outputs. Beside others, a constant one counts as 1 if predicted exactly, and else as 0."""
    total_squares = np.array([total_sum_of_squares(rows) for rows in rows_by_output(summed)])
    if not total_squares.any():
        return undefined
    has_rows = sum_weights(summed) > 0

    def finish(sums: HostArray) -> float:
        squared_errors = sums[0, : len(has_rows)]
        with np.errstate(all="ignore"):
            unexplained_shares = np.where(total_squares > 0, squared_errors / total_squares, squared_errors > 0)
        return 1 - mean_of(unexplained_shares[has_rows])

    return finish


def prepare_mean_rmse(summed: SummedRows) -> FinishSums:
    total_weights = sum_weights(summed)
    has_rows = total_weights > 0

    def finish(sums: HostArray) -> float:
        squared_errors = sums[0, : len(has_rows)]
        roots = np.sqrt(squared_errors[has_rows] / total_weights[has_rows])
        with np.errstate(over="ignore"):
            return float(np.ldexp(mean_of(roots), -summed.target_shift))

    return finish


R2 = OutputMetric("r2", (squared_error_term,), prepare_r2, higher_is_better=True)
# With several outputs this differs from "rmse", which is the root of their mean.
MEAN_RMSE = OutputMetric("root_mean_squared_error", (squared_error_term,), prepare_mean_rmse)
