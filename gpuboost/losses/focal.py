"""The focal loss of Lin et al. (2017), for two classes or for each of several labels."""

from numbers import Real
from typing import Any

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.data.targets import Targets
from gpuboost.exact.functions import exp
from gpuboost.exact.values import Value, where
from gpuboost.losses.base import Loss, Row
from gpuboost.losses.classification import Logistic, class_weights, log_loss_at
from gpuboost.losses.links import sigmoid_pair

LARGEST_GAMMA = 50  # An undecided row counts 2**−gamma, and float32 must have room below that.


class Focal(Logistic):
    """The focal loss: a log loss in which rows count less the better they are predicted. It is for a classifier.

    It takes two classes, or a 0/1 matrix of labels. `predict_proba` gives the sigmoid of the score. That ranks the rows
    and is above 0.5 for the predicted class, but it is not calibrated: the larger `gamma`, the nearer it stays to 0.5.

    Parameters
    ----------
    gamma : float, default=2.0
        How fast a row's weight falls as the probability of its own class rises, from 0 to 50. 0 gives the log loss.
    alpha : float or None, default=None
        The weight of the second class, or of a label's 1, strictly between 0 and 1. The other rows get ``1 - alpha``.
        None gives all rows the weight 1. Any `class_weight` and `sample_weight` multiply it.

    Attributes
    ----------
    gamma : float
        The exponent.
    alpha : float or None
        The weight.

    Notes
    -----
    With p as the probability of a row's own class, the loss is ``-(1 - p)**gamma * log(p)``. Its second derivative is
    negative where p is small. So the hessian is at least p times the gradient's magnitude, as the log loss's is.

    Examples
    --------
    >>> from gpuboost import BoostingClassifier, losses
    >>> X = [[0]] * 100 + [[1]] * 100
    >>> y = [0] * 90 + [1] * 10 + [0] * 10 + [1] * 90
    >>> model = BoostingClassifier(loss=losses.Focal(2.0), n_estimators=100).fit(X, y)
    >>> model.predict_proba([[0], [1]]).round(1)
    array([[0.7, 0.3],
           [0.3, 0.7]])
    """

    name = "focal"
    gamma: float
    alpha: float | None

    def __init__(self, gamma: float = 2.0, alpha: float | None = None) -> None:
        if not (isinstance(gamma, Real) and 0 <= gamma <= LARGEST_GAMMA):
            raise ValueError(f"gamma must be a number from 0 to {LARGEST_GAMMA}, not {gamma!r}.")
        if alpha is not None and not (isinstance(alpha, Real) and 0 < alpha < 1):
            raise ValueError(f"alpha must be a number between 0 and 1, or None, not {alpha!r}.")
        self.gamma = float(gamma)
        self.alpha = None if alpha is None else float(alpha)

    def defining_parameters(self) -> dict[str, Any]:
        return {"gamma": self.gamma, "alpha": self.alpha}

    @property
    def is_log_loss(self) -> bool:
        return self.gamma == 0 and self.alpha is None

    @property
    def has_unknown_scale(self) -> bool:
        return not self.is_log_loss

    def row_parameters(self, rows: Targets, target_shift: int) -> HostArray:
        """Gamma, for each output."""
        return np.full(self.n_outputs, self.gamma)

    def focus(self, row: Row) -> Value:
        """The factor on the row's log loss, as float32: (1 − p)**gamma, times the weight of its class."""
        factor = exp(-row.parameter.astype("float32") * log_loss_at(-self.margin(row)))
        if self.alpha is None:
            return factor
        return factor * where(row.target > 0, self.alpha, 1 - self.alpha).astype("float32")

    def row_value(self, row: Row) -> Value:
        return self.focus(row) * log_loss_at(self.margin(row))

    def row_derivatives(self, row: Row) -> tuple[Value, Value]:
        gamma = row.parameter.astype("float32")
        other, own = sigmoid_pair(self.margin(row))  # the probabilities of the two classes
        scaled_log_loss = gamma * log_loss_at(self.margin(row))
        # The first derivative's magnitude is focus × slope, and the second derivative is focus × own × bend.
        slope = other + own * scaled_log_loss
        bend = other * (1 + 2 * gamma) + scaled_log_loss * (gamma * own - other)
        focus = self.focus(row)
        gradient = focus * where(row.target > 0, -slope, slope)
        hessian = focus * (own * where(bend < slope, slope, bend))
        return gradient, hessian

    def best_constant(self, rows: Targets, parameter: float) -> float:
        if self.is_log_loss:
            return super().best_constant(rows, parameter)
        if rows.offset is None:  # Then one row can stand for each class.
            rows = Targets(np.array([0.0, 1.0]), class_weights(rows, 2))
        return Loss.best_constant(self, rows, parameter)
