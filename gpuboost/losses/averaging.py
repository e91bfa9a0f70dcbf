"""What the trees of a forest are fitted to.

Boosting fits each tree to what the earlier ones have left. The derivatives here read no score, so every tree is fitted
to the targets themselves, and a leaf's Newton step is their weighted mean, less the intercept.
"""

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.data.targets import Targets
from gpuboost.exact.values import Value, where
from gpuboost.losses.base import Loss, Row
from gpuboost.losses.links import SHARE, Link
from gpuboost.losses.regression import UNIT_HESSIAN, SquaredError

FARTHEST_FROM_ZERO = 16  # in mean deviations. Targets whose median is further off would waste too many bits of float32.


class AveragedLoss(Loss):
    """The loss of a forest. Each output's gradient is minus what `averaged_values` gives."""

    constant_hessian = True

    def averaged_values(self, rows: Targets, output: int, parameter: float) -> Targets:
        """The rows of an output, whose targets are the values that its leaves average."""
        raise NotImplementedError


def choose_centre(rows: Targets) -> float:
    """What is taken off a target, as [row], before it is narrowed to float32.

    Zero is preferred, since it keeps the signs: targets that are never negative then give no negative prediction.
    """
    communicator = rows.communicator
    median = communicator.order_statistic(rows.target, (communicator.total_count(rows.n_rows) - 1) // 2)
    mean_deviation = rows.mean(np.abs(rows.target - median))
    return median if abs(median) > FARTHEST_FROM_ZERO * mean_deviation else 0.0


class TargetMeans(AveragedLoss, SquaredError):
    """The squared error. An output's parameter is its centre, and so its intercept."""

    def row_derivatives(self, row: Row) -> tuple[Value, Value]:
        return (row.parameter - row.target).astype("float32"), UNIT_HESSIAN

    def row_parameters(self, rows: Targets, target_shift: int) -> HostArray:
        return np.array([choose_centre(own) for own in rows.by_column()])

    def intercept(self, rows: Targets, parameters: HostArray) -> HostArray:
        return parameters

    def averaged_values(self, rows: Targets, output: int, parameter: float) -> Targets:
        own = rows.of_column(output)
        return own._replace(target=own.target - parameter)


class ClassShares(AveragedLoss):
    """The squared error of a flag for each class, by which splits are chosen as by Gini's impurity.

    An output's parameter is the number of its class. Two classes need only one output, which is that of class 1.
    """

    name = "gini"

    def __init__(self, n_classes: int) -> None:
        self.n_classes = n_classes
        self.n_outputs = 1 if n_classes == 2 else n_classes

    def row_derivatives(self, row: Row) -> tuple[Value, Value]:
        return where(row.target == row.parameter, -1.0, 0.0).astype("float32"), UNIT_HESSIAN

    def row_parameters(self, rows: Targets, target_shift: int) -> HostArray:
        return np.ones(self.n_outputs) if self.n_classes == 2 else np.arange(self.n_outputs, dtype=np.float64)

    def intercept(self, rows: Targets, parameters: HostArray) -> HostArray:
        return np.zeros(self.n_outputs)

    def averaged_values(self, rows: Targets, output: int, parameter: float) -> Targets:
        own = rows.of_column(output)
        return own._replace(target=(own.target == parameter).astype(np.float64))

    def prediction_link(self) -> Link:
        are_labels = self.n_classes == 2 and self.n_outputs > 1
        return Link(SHARE, gives_classes=not are_labels)
