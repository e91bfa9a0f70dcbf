"""The normal likelihood, whose two outputs are the mean and the logarithm of the standard deviation.

The formulas here see targets that the engine has scaled to a standard deviation of about 1, and the mean and the spread
in that unit.

A mean comes closer to its training rows than to any others, so their residuals understate the spread, and ever more so
as the rounds go on. So where held-out rows choose the rounds, the spread learns from their errors. With given rounds it
learns from the residuals, but only in the early ones, and is calibrated afterwards. estimators/spread.py arranges both.
"""

import math
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.data.targets import Targets
from gpuboost.exact.functions import exp
from gpuboost.exact.values import Value, as_value, where
from gpuboost.losses.base import Loss, Row, clipped_log
from gpuboost.losses.links import Link
from gpuboost.losses.operations import maximum, minimum
from gpuboost.losses.residuals import standard_deviation, target_less_offset

HALF_LOG_TWO_PI = 0.9189385332046728

# Every squared error counts as this much larger, so that the spread of a noiseless target stays above zero.
LEAST_VARIANCE = 2.0**-60
# These bounds keep the derivatives within what float32 and exact sums can hold.
LARGEST_MEAN_WEIGHT = 2.0**12
LARGEST_SQUARED_DEVIATE = 2.0**30

# A row says little about a spread. So its derivatives count this much beside the penalties, which damps small leaves.
SPREAD_WEIGHT = 1 / 32
# The spread learns until the learning rate times the rounds is this factor times the root of the rows, or the least.
LEARNING_PER_ROOT_OF_ROWS = 1 / 6
LEAST_SPREAD_LEARNING = 6.0

NO_ERROR = -1.0  # A row that no fold holds out has this in place of its error's magnitude.
TAUGHT_SPREAD = {"spread": "from held-out errors"}  # the `loss_parameters` of a model whose spread has learnt so


def is_taught(loss_parameters: Mapping[str, Any]) -> bool:
    return "spread" in loss_parameters


def above_zero(spread: float) -> float:
    return math.sqrt(spread * spread + LEAST_VARIANCE)


def log_spread(row: Row) -> Value:
    """The row's, whichever output is at work."""
    return where(row.output == 0, row.other_score, row.score)


def inverse_spread(row: Row) -> Value:
    return exp(-log_spread(row))


def squared_deviate(error: Value, row: Row) -> Value:
    """The square of z, which is an error over the row's spread."""
    return minimum((error * error + LEAST_VARIANCE) * inverse_spread(row) ** 2, LARGEST_SQUARED_DEVIATE)


def negative_log_likelihood(error: Value, row: Row) -> Value:
    return log_spread(row) + 0.5 * squared_deviate(error, row) + HALF_LOG_TWO_PI


class Normal(Loss):
    """The normal likelihood, which predicts a mean and a standard deviation. It is the same as ``loss="normal"``.

    Notes
    -----
    In a default fit, a search, and a fit that stops early, the spread is learnt from errors on held-out rows. With a
    given number of rounds it is learnt from the training residuals, and then scaled to fit such errors.

    The model has two outputs: the mean m, and the logarithm of the standard deviation s. With ``z = (y - m) / s``,
    the loss is ``log(s) + z**2 / 2 + log(2 * pi) / 2``.

    The mean is fitted to the squared error with weights in proportion to ``1 / s``. The likelihood's own ``1 / s**2``
    would neglect the rows that are not yet predicted well. The gradient of ``log(s)`` is ``1 - z**2``, and its hessian
    is ``1 + z**2``, halfway between Fisher's information and the second derivative. A leaf's step is then the
    hyperbolic tangent of the best one, so no outlier can make it longer than 1.

    Examples
    --------
    >>> import numpy as np
    >>> from gpuboost import BoostingRegressor, losses
    >>> X = [[0], [1]] * 200
    >>> y = np.random.default_rng(0).normal([1, 5] * 200, [1, 3] * 200)
    >>> model = BoostingRegressor(loss=losses.Normal(), n_estimators=50).fit(X, y)
    >>> mean, std = model.predict([[0], [1]], return_std=True)
    >>> mean.round(), std.round()
    (array([1., 5.]), array([1., 3.]))
    """

    name = "normal"
    n_outputs = 2
    degree = 2  # That is the mean's. To L1 and the bounds, the log spread is as if multiplied by the unit.
    n_terms = 1
    follows_residuals = True

    def for_targets(self, n_targets: int) -> Self:
        raise ValueError(f"The normal loss needs a single target, but y has {n_targets} columns. Fit a model to each.")

    def prediction_link(self) -> Link:
        return Link(self.link, has_spread=True)

    def row_parameters(self, rows: Targets, target_shift: int) -> HostArray:
        """For the mean, the spread at which a row has the weight 1. For the spread, when its learning ends."""
        n_rows = rows.communicator.total_count(rows.n_rows)
        spread_learning = max(LEARNING_PER_ROOT_OF_ROWS * math.sqrt(n_rows), LEAST_SPREAD_LEARNING)
        return np.array([above_zero(standard_deviation(rows)), spread_learning])

    def follow_residuals(self, parameter: Value, typical_residual: Value, total_rate: Value) -> tuple[Value, Value]:
        """The smoothing is the spread's pace: 1 for the first half of its learning, and then falling to 0."""
        return parameter, minimum(maximum(2 * (1 - total_rate / parameter), 0), 1)

    def intercept(self, rows: Targets, parameters: HostArray) -> HostArray:
        return np.array([rows.mean(target_less_offset(rows)), clipped_log(parameters[0])])

    def row_prediction(self, row: Row) -> Value:
        """The spread's output has no error of its own, so that a metric is that of the mean."""
        return where(row.output == 0, row.score, row.target)

    def row_value(self, row: Row) -> Value:
        """The mean's output carries all of the loss."""
        loss = negative_log_likelihood(row.score - row.target, row)
        return where(row.output == 0, loss, 0).astype("float32")

    def spread_error(self, row: Row) -> Value:
        """The error that the spread's output learns from."""
        return row.other_score - row.target

    def spread_weight(self, row: Row) -> Value:
        return as_value(SPREAD_WEIGHT, "float64")

    def spread_pace(self, row: Row) -> Value:
        """What the spread's steps are multiplied by."""
        return row.smoothing

    def row_derivatives(self, row: Row) -> tuple[Value, Value]:
        mean_weight = minimum(row.parameter * inverse_spread(row), LARGEST_MEAN_WEIGHT)
        squared = squared_deviate(self.spread_error(row), row)
        is_mean = row.output == 0
        gradient = where(is_mean, (row.score - row.target) * mean_weight, (1 - squared) * self.spread_weight(row))
        hessian = where(is_mean, mean_weight, (1 + squared) * self.spread_weight(row))
        return gradient.astype("float32"), hessian.astype("float32")

    def tree_derivatives(self, row: Row) -> tuple[Value, Value]:
        gradient, hessian = self.row_derivatives(row)
        return where(row.output == 0, gradient, gradient * self.spread_pace(row).astype("float32")), hessian

    def continuing(self, fitted_parameters: Mapping[str, Any]) -> Loss:
        return SettledNormal() if is_taught(fitted_parameters) else self


class SettledNormal(Normal):
    """For rounds that are added to a spread that was learnt from held-out errors. Residuals could only spoil it."""

    def defining_parameters(self) -> dict[str, Any]:
        return TAUGHT_SPREAD

    def follow_residuals(self, parameter: Value, typical_residual: Value, total_rate: Value) -> tuple[Value, Value]:
        return parameter, as_value(0, "float64")


class TaughtNormal(Normal):
    """The normal loss whose spread has a target of its own: the magnitude of the row's held-out error, or NO_ERROR."""

    follows_residuals = False

    def __init__(self, typical_error: float, pace: float) -> None:
        """As in `Lesson` of estimators/spread.py."""
        self.typical_error = typical_error
        self.pace = pace

    def defining_parameters(self) -> dict[str, Any]:
        return TAUGHT_SPREAD

    def row_parameters(self, rows: Targets, target_shift: int) -> HostArray:
        """For the mean, the spread at which a row has the weight 1. For the spread, its pace."""
        return np.array([above_zero(math.ldexp(self.typical_error, target_shift)), self.pace])

    def spread_error(self, row: Row) -> Value:
        return row.target

    def spread_weight(self, row: Row) -> Value:
        return where(row.target < 0, 0, SPREAD_WEIGHT)

    def spread_pace(self, row: Row) -> Value:
        return row.parameter


def held_error_term(loss: Loss, row: Row) -> Value:
    """The term of a metric of `TaughtNormal`'s spread alone: the loss at the held-out error."""
    has_error = (row.output == 1) & (row.target >= 0)
    return where(has_error, negative_log_likelihood(row.target, row), 0).astype("float32")
