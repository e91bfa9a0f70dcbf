"""Losses for numeric targets. Each gives a model with several outputs if `n_outputs` is set."""

import math
from collections.abc import Sequence
from numbers import Real

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.data.targets import Targets
from gpuboost.exact.expression import Value, lift, where
from gpuboost.exact.functions import exp, log
from gpuboost.exact.sums import integer_weights
from gpuboost.losses.base import Loss, Row
from gpuboost.losses.links import Link

ONE = lift(1, "float32")
SMALLEST_HESSIAN_EXPONENT = -64  # leaves float32 room for the smaller ones


def residual(row: Row) -> Value:
    """Taken before narrowing, so that a large offset costs no precision."""
    return (row.score - row.target).astype("float32")


def less_offset(rows: Targets) -> HostArray:
    return rows.target if rows.offset is None else rows.target - rows.offset


def weighted_quantile(values: HostArray, weight: HostArray | None, level: float) -> float:
    """The least value that has this share of the weight at or below it. Leaves are refitted by the same rule."""
    if weight is None:
        place = max(math.ceil(level * len(values)), 1) - 1
        return float(np.partition(values, place)[place])
    order = np.argsort(values)
    running = np.cumsum(integer_weights(weight)[order])
    return float(values[order[np.searchsorted(running, math.ceil(level * running[-1]))]])


class SquaredError(Loss):
    name = "squared_error"
    constant_hessian = True
    degree = 2

    def row_value(self, row: Row) -> Value:
        return residual(row) * residual(row)

    def row_derivatives(self, row: Row) -> tuple[Value, Value]:
        return residual(row), ONE

    def best_constant(self, rows: Targets, parameter: float) -> float:
        return rows.mean(less_offset(rows))


class Quantile(Loss):
    """The pinball loss, for one level or for several in rising order."""

    name = "quantile"
    constant_hessian = True
    degree = 1
    refits = "quantile"

    def __init__(self, quantile: float | Sequence[float] = 0.5) -> None:
        levels = np.atleast_1d(np.array(quantile, object))
        are_shares = levels.ndim == 1 and all(isinstance(each, Real) and 0 < float(each) < 1 for each in levels)
        if not are_shares or not len(levels) or (np.diff(levels) <= 0).any():
            raise ValueError(f"quantile must be a number between 0 and 1, or a rising list of such, not {quantile!r}.")
        self.quantile = np.array(quantile, float).tolist()
        if len(levels) > 1:
            self.n_outputs = len(levels)

    def row_parameters(self, rows: Targets, target_shift: int) -> HostArray:
        return np.broadcast_to(self.quantile, self.n_outputs).astype(np.float64)

    def slope(self, row: Row) -> Value:
        return where(row.score > row.target, 1 - row.parameter, -row.parameter).astype("float32")

    def row_value(self, row: Row) -> Value:
        return residual(row) * self.slope(row)

    def row_derivatives(self, row: Row) -> tuple[Value, Value]:
        return where(row.score == row.target, 0, self.slope(row)), ONE

    def best_constant(self, rows: Targets, parameter: float) -> float:
        return weighted_quantile(less_offset(rows), rows.weight, parameter)

    def prediction_link(self) -> Link:
        return Link(self.link, sorts_outputs=np.size(self.quantile) > 1)


class AbsoluteError(Quantile):
    name = "absolute_error"
    quantile = 0.5

    def __init__(self) -> None:
        pass

    def slope(self, row: Row) -> Value:
        return 2 * super().slope(row)


class Huber(Loss):
    """Squared error within `delta` of the target, and linear beyond.

    By default `delta` is twice the targets' median absolute deviation: 1.35 standard deviations if normal.
    """

    name = "huber"
    constant_hessian = True
    degree = 2
    refits = "huber"

    def __init__(self, delta: float | None = None) -> None:
        if delta is not None and not (isinstance(delta, Real) and 0 < delta < math.inf):
            raise ValueError(f"delta must be a finite number above 0, or None, not {delta!r}.")
        self.delta = delta and float(delta)

    def row_parameters(self, rows: Targets, target_shift: int) -> HostArray:
        if self.delta is not None:
            return np.full(self.n_outputs, min(max(self.delta * 2.0**target_shift, 2.0**-60), 2.0**60))
        deltas = []
        for column in np.atleast_2d(rows.target.T):
            values = less_offset(rows._replace(target=column))
            deviations = np.abs(values - weighted_quantile(values, rows.weight, 0.5))
            deltas.append(2 * weighted_quantile(deviations, rows.weight, 0.5) or rows.mean(deviations) or 1.0)
        return np.array(deltas)

    def row_derivatives(self, row: Row) -> tuple[Value, Value]:
        error, delta = row.score - row.target, row.parameter
        return where(error > delta, delta, where(error < -delta, -delta, error)).astype("float32"), ONE

    def row_value(self, row: Row) -> Value:
        clipped = self.row_derivatives(row)[0]
        return clipped * (residual(row) - clipped * 0.5)

    def first_guess(self, rows: Targets) -> float:
        return weighted_quantile(less_offset(rows), rows.weight, 0.5)


class Tweedie(Loss):
    """Half the Tweedie deviance with a log link, for a `power` between Poisson's 1 and gamma's 2."""

    name = "tweedie"
    link = "log"
    lowest = "at least 0"
    power: float

    def __init__(self, power: float = 1.5) -> None:
        if not (isinstance(power, Real) and 1 < power < 2):
            raise ValueError(f"power must be between 1 and 2, not {power!r}. For these, use 'poisson' or 'gamma'.")
        self.power = float(power)

    def check_target(self, y: HostArray, name: str) -> None:
        if y.min(initial=1) < 0 or (y.min(initial=1) == 0 and self.lowest == "above 0"):
            raise ValueError(f"The {self.name} loss needs {name} to be {self.lowest}, but it has {y.min()}.")

    def first_guess(self, rows: Targets) -> float:
        if not rows.communicator.max_magnitude(rows.target):
            raise ValueError(f"The {self.name} loss needs some y above 0, but all are 0.")
        return super().first_guess(rows)

    def row_parameters(self, rows: Targets, target_shift: int) -> HostArray:
        return np.full(self.n_outputs, self.power)

    def hessian_unit(self, rows: Targets, weight_shift: int) -> int:
        """Hessians shrink with y. Where a row above 0 counts for less than one event, the unit shrinks too."""
        target = rows.target if rows.target.ndim == 1 else rows.target.max(axis=1)
        share, n_positive = rows.mean((target > 0) * 1.0), rows.communicator.total_count(np.count_nonzero(target))
        if not share:
            return 0
        size, weight = rows.mean(target) / share, share * float(rows.total_weight) / n_positive
        exponent = math.floor((2 - self.power) * math.frexp(size)[1])
        if exponent < SMALLEST_HESSIAN_EXPONENT:
            raise ValueError(f"y is about {size:.0e}, too small for the {self.name} loss. Give it in a smaller unit.")
        return min(exponent + math.frexp(weight)[1] - weight_shift, 0)

    def terms(self, row: Row) -> tuple[Value, Value]:
        """The mean to the power of 2 − p, and the target times the mean to the power of 1 − p."""
        return exp((2 - row.parameter) * row.score), row.target * exp((1 - row.parameter) * row.score)

    def row_value(self, row: Row) -> Value:
        (rising, falling), power = self.terms(row), row.parameter
        best = where(row.target > 0, exp((2 - power) * log_target(row)), 0)
        return ((rising - best) / (2 - power) + (falling - best) / (power - 1)).astype("float32")

    def row_derivatives(self, row: Row) -> tuple[Value, Value]:
        rising, falling = self.terms(row)
        hessian = (2 - row.parameter) * rising + (row.parameter - 1) * falling
        return (rising - falling).astype("float32"), hessian.astype("float32")


def log_target(row: Row) -> Value:
    return log(where(row.target > 1e-300, where(row.target < 1e300, row.target, 1e300), 1e-300))


class Poisson(Tweedie):
    name = "poisson"
    power = 1.0

    def __init__(self) -> None:
        pass

    def terms(self, row: Row) -> tuple[Value, Value]:
        return exp(row.score), row.target

    def row_value(self, row: Row) -> Value:
        return (row.target * (log_target(row) - row.score) + (exp(row.score) - row.target)).astype("float32")


class Gamma(Tweedie):
    name = "gamma"
    power = 2.0
    lowest = "above 0"

    def __init__(self) -> None:
        pass

    def terms(self, row: Row) -> tuple[Value, Value]:
        return lift(1, "float64"), row.target * exp(-row.score)

    def row_value(self, row: Row) -> Value:
        return ((row.score - log_target(row)) + (self.terms(row)[1] - 1)).astype("float32")


class Restored(Loss):
    """What a model file keeps of a user's loss: enough to predict."""

    def __init__(self, label: str, link: str) -> None:
        self.label, self.link = label, link

    @property
    def name(self) -> str:
        return self.label

    def row_derivatives(self, row: Row) -> tuple[Value, Value]:
        raise ValueError(f"A model file holds no code: to fit again, pass your {self.label} object as `loss`.")


NAMED_LOSSES: dict[str, type[Loss]] = {
    each.name: each for each in (SquaredError, AbsoluteError, Huber, Quantile, Poisson, Gamma, Tweedie)
}
