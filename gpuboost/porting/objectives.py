"""The losses that `translate` gives for objectives of XGBoost and LightGBM that are not among our own.

They step as those libraries do, since a configuration was tuned for such steps. Our own robust losses learn faster:
`losses.Huber` refits its leaves, and `losses.Quantile` rounds off its kink.
"""

import math
from typing import Any

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.data.targets import Targets
from gpuboost.exact.functions import log1p
from gpuboost.exact.values import Value, clip_magnitude
from gpuboost.losses.base import Loss, Row
from gpuboost.losses.classification import log_loss_at
from gpuboost.losses.links import sigmoid_pair
from gpuboost.losses.operations import sqrt
from gpuboost.losses.regression import UNIT_HESSIAN, Quantile
from gpuboost.losses.residuals import target_less_offset


class Pinball(Quantile):
    """Both libraries' quantile loss, whose splits see only which side of its target a score is on."""

    @property
    def follows_residuals(self) -> bool:
        return False


class RobustLoss(Loss):
    """A loss that is quadratic for errors well below `delta`, and linear well above. It starts from the mean."""

    def __init__(self, delta: float) -> None:
        if not 0 < delta < math.inf:
            raise ValueError(f"delta must be a finite number above 0, not {delta!r}.")
        self.delta = delta

    def row_parameters(self, rows: Targets, target_shift: int) -> HostArray:
        return np.full(self.n_outputs, self.delta, np.float64)

    def defining_parameters(self) -> dict[str, Any]:
        return {"delta": self.delta}

    def best_constant(self, rows: Targets, parameter: float) -> float:
        return rows.mean(target_less_offset(rows))


class ClippedError(RobustLoss):
    """LightGBM's "huber": the gradient is the error clipped to ±delta, and the hessian is 1."""

    constant_hessian = True

    def row_value(self, row: Row) -> Value:
        error = row.score - row.target
        clipped_error = clip_magnitude(error, row.parameter)
        return (clipped_error * (error - clipped_error * 0.5)).astype("float32")

    def row_derivatives(self, row: Row) -> tuple[Value, Value]:
        return clip_magnitude(row.score - row.target, row.parameter).astype("float32"), UNIT_HESSIAN


class Fair(RobustLoss):
    """LightGBM's "fair": delta² (r − log(1 + r)), where r is the error's magnitude over delta."""

    def row_value(self, row: Row) -> Value:
        delta = row.parameter
        ratio = abs(row.score - row.target) / delta
        return (delta * delta * (ratio - log1p(ratio))).astype("float32")

    def row_derivatives(self, row: Row) -> tuple[Value, Value]:
        error = row.score - row.target
        damping = row.parameter / (abs(error) + row.parameter)
        return (error * damping).astype("float32"), (damping * damping).astype("float32")


class PseudoHuber(RobustLoss):
    """XGBoost's "reg:pseudohubererror": delta² (sqrt(1 + (error / delta)²) − 1)."""

    def root(self, row: Row) -> Value:
        return sqrt(1 + ((row.score - row.target) / row.parameter) ** 2)

    def row_value(self, row: Row) -> Value:
        # This form does not subtract 1 from a root that is nearly 1.
        return ((row.score - row.target) ** 2 / (self.root(row) + 1)).astype("float32")

    def row_derivatives(self, row: Row) -> tuple[Value, Value]:
        root = self.root(row)
        return ((row.score - row.target) / root).astype("float32"), (1 / root**3).astype("float32")


class CrossEntropy(Loss):
    """XGBoost's "reg:logistic" and LightGBM's "cross_entropy": the log loss of targets anywhere from 0 to 1."""

    link = "logit"

    def check_target(self, y: HostArray, name: str) -> None:
        if ((y < 0) | (y > 1)).any():
            raise ValueError(f"The cross-entropy needs {name} to be from 0 to 1.")

    def row_value(self, row: Row) -> Value:
        return (log_loss_at(-row.score) - row.target * row.score).astype("float32")

    def row_derivatives(self, row: Row) -> tuple[Value, Value]:
        complement, probability = sigmoid_pair(row.score)
        return (probability - row.target).astype("float32"), (probability * complement).astype("float32")
