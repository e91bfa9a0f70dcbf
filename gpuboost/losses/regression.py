"""Losses for numeric targets.

They come in three families: the squared error; the robust losses, whose leaves are refitted to a quantile of their
residuals; and the Tweedie deviances, with a log link. Each gives a model with several outputs through `for_targets`.

A loss's parameters are its constructor's arguments, and its repr and a model file are made from them. So a subclass
that fixes an argument, as `Poisson` does, sets it on the class and has an empty constructor.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from numbers import Real
from typing import Any, Self

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.data.targets import Targets
from gpuboost.exact.functions import exp, log
from gpuboost.exact.values import Value, as_value, clip_magnitude, where
from gpuboost.losses.base import LARGEST_MEAN, SMALLEST_MEAN, Loss, Row
from gpuboost.losses.curvature import SMALLEST_HESSIAN_EXPONENT
from gpuboost.losses.links import Link
from gpuboost.losses.normal import Normal
from gpuboost.losses.residuals import target_less_offset, typical_magnitude, weighted_quantile

UNIT_HESSIAN = as_value(1, "float32")

# The range of Huber's delta beside the scaled targets, in which its square is still a normal float32.
SMALLEST_DELTA = 2.0**-60
LARGEST_DELTA = 2.0**60

# A robust loss turns linear at this many median residuals, which is 1.35 standard deviations of normal ones.
DELTA_PER_MEDIAN = 2
# The pinball loss's smoothing has faded to half when the learning rate times the rounds reaches this.
SMOOTHING_HALF_LIFE = 16.0
# A refitted leaf follows its outliers all the way if they are half of its rows, and splits seek out such small leaves.
ROBUST_LEAF_ROWS = 20
TAIL_ROWS_PER_LEAF = 1.5  # the rows that a leaf should have beyond its quantile


def score_error(row: Row) -> Value:
    """The score less the target, as float32. Subtracting in float64 keeps a small error between large numbers."""
    return (row.score - row.target).astype("float32")


def log_target(row: Row) -> Value:
    """The target's logarithm. It is finite even at zero, so that target × log(target) is zero there."""
    capped = where(row.target < LARGEST_MEAN, row.target, LARGEST_MEAN)
    return log(where(row.target > SMALLEST_MEAN, capped, SMALLEST_MEAN))


class SquaredError(Loss):
    """The squared error, which predicts the mean. It is the same as ``loss="squared_error"``.

    Notes
    -----
    The loss is ``(score - y)**2``. The trees are fitted to the derivatives of half of that: the gradient is
    ``score - y``, and the hessian is 1.

    Examples
    --------
    >>> from gpuboost import BoostingRegressor, losses
    >>> X = [[0]] * 50 + [[1]] * 50
    >>> y = [1.0] * 50 + [3.0] * 50
    >>> model = BoostingRegressor(loss=losses.SquaredError(), n_estimators=100).fit(X, y)
    >>> model.predict([[0], [1]]).round(1)
    array([1., 3.])
    """

    name = "squared_error"
    constant_hessian = True
    degree = 2

    def row_value(self, row: Row) -> Value:
        return score_error(row) ** 2

    def row_derivatives(self, row: Row) -> tuple[Value, Value]:
        return score_error(row), UNIT_HESSIAN

    def best_constant(self, rows: Targets, parameter: float) -> float:
        return rows.mean(target_less_offset(rows))


def are_rising_levels(levels: HostArray) -> bool:
    """Whether an array of objects is a list of one or more rising numbers, all strictly between 0 and 1."""
    if levels.ndim != 1 or len(levels) == 0:
        return False
    if not all(isinstance(level, Real) and 0 < float(level) < 1 for level in levels):
        return False
    return all(lower < higher for lower, higher in pairwise(levels))


class Quantile(Loss):
    """The pinball loss, which predicts one quantile of the target or several.

    Parameters
    ----------
    quantile : float or sequence of float, default=0.5
        The level, strictly between 0 and 1, or several levels in rising order. Each level gets its own trees, and a
        column of the predictions. Each row's predictions are sorted, so they never cross.

    Attributes
    ----------
    quantile : float or list of float
        The level or levels.

    Notes
    -----
    At the level q, the loss is ``(1 - q) * (score - y)`` where the score is above y, and ``q * (y - score)`` elsewhere.
    The gradient is ``1 - q`` above y, ``-q`` below it, and 0 at y. The second derivative is zero, so 1 serves as the
    hessian. These only choose the splits: each leaf is then refitted to the weighted quantile of its residuals.

    At a level far from 0.5 nearly all rows have the same gradient, however far they are from their targets. So the
    splits see the step from ``-q`` to ``1 - q`` as a ramp, which is at first as wide as the residuals and then narrows.

    Examples
    --------
    >>> from gpuboost import BoostingRegressor, losses
    >>> X = [[0]] * 100
    >>> y = [1.0, 2.0, 3.0, 4.0, 5.0] * 20
    >>> model = BoostingRegressor(loss=losses.Quantile([0.1, 0.5, 0.9]), n_estimators=100).fit(X, y)
    >>> model.predict([[0]]).round()
    array([[1., 3., 5.]])
    """

    name = "quantile"
    constant_hessian = True
    degree = 1
    refits = "quantile"

    def __init__(self, quantile: float | Sequence[float] = 0.5) -> None:
        levels = np.atleast_1d(np.array(quantile, object))
        if not are_rising_levels(levels):
            raise ValueError(f"quantile must be a number between 0 and 1, or a rising list of such, not {quantile!r}.")
        self.quantile = np.array(quantile, float).tolist()  # A single number stays one.
        self.n_outputs = len(levels)

    def row_parameters(self, rows: Targets, target_shift: int) -> HostArray:
        """Each output's level."""
        return np.broadcast_to(self.quantile, self.n_outputs).astype(np.float64)

    def slope(self, row: Row) -> Value:
        """The loss's slope on the score's side of the target."""
        level = row.parameter
        return where(row.score > row.target, 1 - level, -level).astype("float32")

    def row_value(self, row: Row) -> Value:
        return score_error(row) * self.slope(row)

    def row_derivatives(self, row: Row) -> tuple[Value, Value]:
        gradient = where(row.score == row.target, 0, self.slope(row))
        return gradient, UNIT_HESSIAN

    def tree_derivatives(self, row: Row) -> tuple[Value, Value]:
        gradient, hessian = self.row_derivatives(row)
        if not self.follows_residuals:
            return gradient, hessian
        error = row.score - row.target
        on_ramp = (error / row.smoothing + 1) * 0.5 - row.parameter
        return where(abs(error) < row.smoothing, on_ramp.astype("float32"), gradient), hessian

    @property
    def follows_residuals(self) -> bool:
        """The median's gradients part the rows in halves, which tells the splits enough."""
        return bool(np.any(np.not_equal(self.quantile, 0.5)))

    def follow_residuals(self, parameter: Value, typical_residual: Value, total_rate: Value) -> tuple[Value, Value]:
        """The levels stay, and the ramp narrows: with it the splits would never settle on the quantile's own shape."""
        distance_from_median = abs(2 * parameter - 1)
        half_lives = total_rate / SMOOTHING_HALF_LIFE
        fading = 1 / (1 + half_lives * half_lives)
        return parameter, DELTA_PER_MEDIAN * typical_residual * distance_from_median * fading

    def fewest_leaf_rows(self) -> int:
        """The largest of ten residuals is their 0.99 quantile too, so small leaves pull extreme levels inwards."""
        levels = np.atleast_1d(self.quantile)
        thinnest_tail = float(min(levels[0], 1 - levels[-1]))
        return max(round(min(TAIL_ROWS_PER_LEAF / thinnest_tail, 2**31 - 1)), ROBUST_LEAF_ROWS)

    def defining_parameters(self) -> dict[str, Any]:
        return {"quantile": np.atleast_1d(self.quantile).tolist()}

    def best_constant(self, rows: Targets, parameter: float) -> float:
        return weighted_quantile(target_less_offset(rows), rows.weight, parameter, rows.communicator)

    def prediction_link(self) -> Link:
        has_several_levels = np.size(self.quantile) > 1
        return Link(self.link, sorts_outputs=has_several_levels)


class AbsoluteError(Quantile):
    """The absolute error, which predicts the median. It is the same as ``loss="absolute_error"``.

    Notes
    -----
    The loss is ``abs(score - y)``, which is twice the pinball loss at the level 0.5. The gradient is the sign of
    ``score - y``, and 1 serves as the hessian. Each leaf is refitted to the weighted median of its residuals.

    Examples
    --------
    >>> from gpuboost import BoostingRegressor, losses
    >>> X = [[0]] * 90
    >>> y = [1.0, 2.0, 1000.0] * 30
    >>> model = BoostingRegressor(loss=losses.AbsoluteError(), n_estimators=100).fit(X, y)
    >>> model.predict([[0]]).round()
    array([2.])
    """

    name = "absolute_error"
    quantile = 0.5

    def __init__(self) -> None:
        pass

    def slope(self, row: Row) -> Value:
        return 2 * super().slope(row)


def default_huber_delta(rows: Targets) -> float:
    """The delta for one output's intercept, from the targets' deviations from their median."""
    values = target_less_offset(rows)
    median = weighted_quantile(values, rows.weight, 0.5, rows.communicator)
    return DELTA_PER_MEDIAN * typical_magnitude(values - median, rows.weight, rows.communicator)


class Huber(Loss):
    """Huber's loss: quadratic near the target, and linear far from it. It predicts a mean that resists outliers.

    Parameters
    ----------
    delta : float or None, default=None
        The error, in the unit of y, at which the loss turns linear. None takes twice the training residuals' median
        magnitude, which is 1.35 standard deviations if they are normal, and follows it as the fit goes on. Values of
        the loss at different deltas cannot be compared, so the metric "loss" is then the mean absolute error.

    Attributes
    ----------
    delta : float or None
        The argument as it was given. Fitting does not change it.

    Notes
    -----
    With ``e = score - y``, the loss is ``e**2 / 2`` where ``abs(e) <= delta``, and ``delta * (abs(e) - delta / 2)``
    elsewhere. The gradient is e clipped to ±delta, and 1 serves as the hessian. Each leaf is refitted by Friedman's
    rule: the median of its residuals, plus the mean of their deviations from that median, clipped to ±delta.

    Examples
    --------
    >>> from gpuboost import BoostingRegressor, losses
    >>> X = [[0]] * 100
    >>> y = [1.0, 2.0, 3.0] * 33 + [1e6]
    >>> model = BoostingRegressor(loss=losses.Huber(delta=2.0), n_estimators=100).fit(X, y)
    >>> model.predict([[0]]).round()
    array([2.])
    """

    name = "huber"
    constant_hessian = True
    degree = 2
    refits = "huber"

    def __init__(self, delta: float | None = None) -> None:
        is_positive_number = isinstance(delta, Real) and 0 < delta < math.inf
        if delta is not None and not is_positive_number:
            raise ValueError(f"delta must be a finite number above 0, or None, not {delta!r}.")
        self.delta = None if delta is None else float(delta)

    def row_parameters(self, rows: Targets, target_shift: int) -> HostArray:
        """Each output's delta, in the unit of the scaled targets."""
        if self.delta is None:
            return np.array([default_huber_delta(own) for own in rows.by_column()])
        scaled_delta = self.delta * 2.0**target_shift
        return np.full(self.n_outputs, min(max(scaled_delta, SMALLEST_DELTA), LARGEST_DELTA))

    @property
    def follows_residuals(self) -> bool:
        return self.delta is None

    def follow_residuals(self, parameter: Value, typical_residual: Value, total_rate: Value) -> tuple[Value, Value]:
        delta = clip_magnitude(DELTA_PER_MEDIAN * typical_residual, LARGEST_DELTA)
        return where(delta < SMALLEST_DELTA, SMALLEST_DELTA, delta), as_value(0, "float64")

    def fewest_leaf_rows(self) -> int:
        return ROBUST_LEAF_ROWS

    def defining_parameters(self) -> dict[str, Any]:
        return {"delta": self.delta}

    @property
    def value_degree(self) -> int:
        return 1 if self.delta is None else self.degree

    def row_value(self, row: Row) -> Value:
        if self.delta is None:
            return abs(score_error(row))
        # With c as the clipped error, c (e − c / 2) is both branches of the loss.
        clipped_error, _ = self.row_derivatives(row)
        return clipped_error * (score_error(row) - clipped_error * 0.5)

    def row_derivatives(self, row: Row) -> tuple[Value, Value]:
        delta = row.parameter
        clipped_error = clip_magnitude(row.score - row.target, delta)
        return clipped_error.astype("float32"), UNIT_HESSIAN

    def first_guess(self, rows: Targets) -> float:
        """The median, since outliers can take the mean far from the answer."""
        return weighted_quantile(target_less_offset(rows), rows.weight, 0.5, rows.communicator)


class Tweedie(Loss):
    """Half the Tweedie deviance, with a log link. It predicts the mean of targets that are zero or positive.

    It suits totals of a random number of amounts, such as a policy's insurance claims, many of which are exactly zero.

    Parameters
    ----------
    power : float, default=1.5
        The variance of y is taken to grow as its mean to this power, which is strictly between 1 and 2. `Poisson` and
        `Gamma` are the two ends.

    Attributes
    ----------
    power : float
        The power.

    Notes
    -----
    With the power p and the predicted mean ``m = exp(score)``::

        loss     = m**(2 - p) / (2 - p) + y * m**(1 - p) / (p - 1) - y**(2 - p) / ((2 - p) * (p - 1))
        gradient = m**(2 - p) - y * m**(1 - p)
        hessian  = (2 - p) * m**(2 - p) + (p - 1) * y * m**(1 - p)

    Examples
    --------
    >>> from gpuboost import BoostingRegressor, losses
    >>> X = [[0]] * 100 + [[1]] * 100
    >>> y = [0.0, 2.0] * 50 + [0.0, 6.0] * 50
    >>> model = BoostingRegressor(loss=losses.Tweedie(power=1.3), n_estimators=100).fit(X, y)
    >>> model.predict([[0], [1]]).round()
    array([1., 3.])
    """

    name = "tweedie"
    link = "log"
    allows_zero_target = True
    power: float

    def __init__(self, power: float = 1.5) -> None:
        if not (isinstance(power, Real) and 1 < power < 2):
            raise ValueError(f"power must be between 1 and 2, not {power!r}. For these, use 'poisson' or 'gamma'.")
        self.power = float(power)

    def defining_parameters(self) -> dict[str, Any]:
        return {"power": self.power}

    def check_target(self, y: HostArray, name: str) -> None:
        lowest = y.min(initial=1)
        if self.allows_zero_target:
            is_refused = lowest < 0
            requirement = "at least 0"
        else:
            is_refused = lowest <= 0
            requirement = "above 0"
        if is_refused:
            raise ValueError(f"The {self.name} loss needs {name} to be {requirement}, but it has {lowest}.")

    def first_guess(self, rows: Targets) -> float:
        if rows.communicator.max_magnitude(rows.target) == 0:
            raise ValueError(f"The {self.name} loss needs some y above 0, but all are 0.")
        return super().first_guess(rows)

    def row_parameters(self, rows: Targets, target_shift: int) -> HostArray:
        """The power, for each output."""
        return np.full(self.n_outputs, self.power)

    def hessian_unit(self, rows: Targets, weight_shift: int) -> int:
        """About log2 of the weighted hessian of a typical row with y above 0, or 0 if that hessian is 1 or more.

        A row that is predicted well has the hessian weight × y**(2 − p). For counts, that is at least 1 wherever y is
        above 0, and the penalties keep their plain meaning. For the same data in a unit that makes y tiny, they shrink
        with it. Rows with y = 0 are left out, so that rare events alone do not weaken the penalties.
        """
        target = rows.target if rows.target.ndim == 1 else np.nanmax(rows.target, axis=1)
        positive_share = rows.mean((target > 0).astype(np.float64))
        n_positive = rows.communicator.total_count(np.count_nonzero(target))
        if positive_share == 0:
            return 0
        mean_positive_target = rows.mean(target) / positive_share
        mean_positive_weight = positive_share * float(rows.total_weight) / n_positive

        # A float's exponent serves as its log2. It is exact, whereas a library's logarithm varies by machine.
        _, target_exponent = math.frexp(mean_positive_target)
        _, weight_exponent = math.frexp(mean_positive_weight)
        hessian_exponent = math.floor((2 - self.power) * target_exponent)
        if hessian_exponent < SMALLEST_HESSIAN_EXPONENT:
            raise ValueError(
                f"y is about {mean_positive_target:.0e}, too small for the {self.name} loss. Give it in a smaller unit."
            )
        return min(hessian_exponent + weight_exponent - weight_shift, 0)

    def gradient_terms(self, row: Row) -> tuple[Value, Value]:
        """m**(2 − p) and y × m**(1 − p) as float64, from which the loss and both derivatives are made."""
        power = row.parameter
        mean_term = exp((2 - power) * row.score)
        target_term = row.target * exp((1 - power) * row.score)
        return mean_term, target_term

    def row_value(self, row: Row) -> Value:
        power = row.parameter
        mean_term, target_term = self.gradient_terms(row)
        # Both terms are y**(2 − p) where m = y. Taking that from each makes the loss zero there.
        term_at_target = where(row.target > 0, exp((2 - power) * log_target(row)), 0)
        half_deviance = (mean_term - term_at_target) / (2 - power) + (target_term - term_at_target) / (power - 1)
        return half_deviance.astype("float32")

    def row_derivatives(self, row: Row) -> tuple[Value, Value]:
        power = row.parameter
        mean_term, target_term = self.gradient_terms(row)
        gradient = mean_term - target_term
        hessian = (2 - power) * mean_term + (power - 1) * target_term
        return gradient.astype("float32"), hessian.astype("float32")


class Poisson(Tweedie):
    """Half the Poisson deviance, with a log link. It is the same as ``loss="poisson"``.

    It predicts the mean of counts, or of any targets that are zero or positive. For rates, pass the logarithm of each
    row's exposure as `offset`.

    Notes
    -----
    With the predicted mean ``m = exp(score)``, the loss is ``y * log(y / m) + m - y``, the gradient is ``m - y``, and
    the hessian is ``m``.

    Examples
    --------
    >>> from gpuboost import BoostingRegressor, losses
    >>> X = [[0]] * 100 + [[1]] * 100
    >>> y = [0, 2] * 50 + [3, 5] * 50
    >>> model = BoostingRegressor(loss=losses.Poisson(), n_estimators=100).fit(X, y)
    >>> model.predict([[0], [1]]).round()
    array([1., 4.])
    """

    name = "poisson"
    power = 1.0

    def __init__(self) -> None:
        pass

    def gradient_terms(self, row: Row) -> tuple[Value, Value]:
        return exp(row.score), row.target

    def row_value(self, row: Row) -> Value:
        log_ratio = log_target(row) - row.score
        half_deviance = row.target * log_ratio + (exp(row.score) - row.target)
        return half_deviance.astype("float32")


class Gamma(Tweedie):
    """Half the gamma deviance, with a log link. It is the same as ``loss="gamma"``.

    It predicts the mean of targets that are above zero, and depends only on the ratio of target to prediction.

    Notes
    -----
    With the predicted mean ``m = exp(score)``, the loss is ``log(m / y) + y / m - 1``, the gradient is ``1 - y / m``,
    and the hessian is ``y / m``.

    Examples
    --------
    >>> from gpuboost import BoostingRegressor, losses
    >>> X = [[0]] * 100 + [[1]] * 100
    >>> y = [1.0, 3.0] * 50 + [4.0, 6.0] * 50
    >>> model = BoostingRegressor(loss=losses.Gamma(), n_estimators=100).fit(X, y)
    >>> model.predict([[0], [1]]).round()
    array([2., 5.])
    """

    name = "gamma"
    power = 2.0
    allows_zero_target = False

    def __init__(self) -> None:
        pass

    def gradient_terms(self, row: Row) -> tuple[Value, Value]:
        return as_value(1, "float64"), row.target * exp(-row.score)

    def row_value(self, row: Row) -> Value:
        _, target_over_mean = self.gradient_terms(row)
        half_deviance = (row.score - log_target(row)) + (target_over_mean - 1)
        return half_deviance.astype("float32")


class Restored(Loss):
    """What a model file keeps of a user's loss: its name and link. That is enough to predict, but not to fit."""

    def __init__(self, label: str, link: str) -> None:
        self.label = label
        self.link = link

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        return {}

    def set_params(self, **params: Any) -> Self:
        raise self.missing_code()

    def missing_code(self) -> ValueError:
        return ValueError(f"A model file holds no code: to fit again, pass your {self.label} object as `loss`.")

    @property
    def name(self) -> str:
        return self.label

    def row_derivatives(self, row: Row) -> tuple[Value, Value]:
        raise self.missing_code()


# The losses that a regressor's `loss` and a model file may give by name.
NAMED_LOSSES: dict[str, type[Loss]] = {
    loss_class.name: loss_class
    for loss_class in (SquaredError, AbsoluteError, Huber, Quantile, Poisson, Gamma, Tweedie, Normal)
}
