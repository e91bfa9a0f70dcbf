"""What a loss provides."""

import copy
import math
from typing import NamedTuple, Self

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.data.targets import Targets
from gpuboost.exact.expression import Value, inexact, lift, run_in_blocks, trace, variable
from gpuboost.exact.functions import log
from gpuboost.kernels.protocol import ROW_INPUTS
from gpuboost.losses.links import INVERSE_LINKS, Link, apply

LARGEST_STEP = 2.0  # in log-odds, after shrinkage. A rare class's Newton step is about 1 / its frequency.


class Row(NamedTuple):
    """One output of one row; `ROW_INPUTS` explains the fields. The engine applies the weight."""

    score: Value
    target: Value
    weight: Value
    output: Value
    parameter: Value
    max_score: Value
    argmax: Value
    sum_exp: Value
    gradient: Value
    hessian: Value


ROW = Row(**{name: variable(name, dtype) for name, dtype in ROW_INPUTS.items()})


class Loss:
    """Subclass this for a pointwise loss of your own, and write `value` and `derivatives`.

    Both are called once, on traced float64 numbers, and what they compute is compiled into the kernels.
    `link` says what a score is: the prediction itself ("identity"), its "log" or its "logit".
    """

    link = "identity"
    n_outputs = 1
    constant_hessian = False
    degree = 0  # if above 0: doubling the targets doubles the scores, and multiplies the loss by 2**degree
    refits: str | None = None  # leaves become their residuals' "quantile", or its "huber" correction

    def value(self, y: Value, score: Value) -> Value:
        """The loss of one row."""
        raise NotImplementedError(f"{self.name} needs a method value(self, y, score).")

    def derivatives(self, y: Value, score: Value) -> tuple[Value | float, Value | float]:
        """Its first and second derivative by the score."""
        raise NotImplementedError(f"{self.name} needs a method derivatives(self, y, score).")

    def check_target(self, y: HostArray, name: str) -> None:
        """Raise ValueError if the targets are outside the loss's range."""

    # The engine calls what follows. Built-in losses override it to work in float32, or on several outputs.

    @property
    def name(self) -> str:
        return type(self).__name__

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"

    def row_value(self, row: Row) -> Value:
        """The loss as float32."""
        return narrow(self.value(row.target, row.score))

    def row_derivatives(self, row: Row) -> tuple[Value, Value]:
        """The gradient and hessian as float32, up to a factor that they share."""
        gradient, hessian = self.derivatives(row.target, row.score)
        return narrow(gradient), narrow(hessian)

    def coupling(self, row: Row) -> Value | None:
        """The term whose sum over outputs is `row.sum_exp`, if the outputs depend on each other."""
        return None

    def row_parameters(self, rows: Targets, target_shift: int) -> HostArray:
        """Each output's `row.parameter`. As a constant in the formula, each new value would be compiled."""
        return np.zeros(self.n_outputs)

    def hessian_unit(self, rows: Targets, weight_shift: int) -> int:
        """The power of two that `l2_regularization` and `min_child_weight` count in."""
        return 0

    def step_bound(self, learning_rate: float) -> float | None:
        """What `max_delta_step="auto"` stands for."""
        # Under a log link, a leaf with r times its expected total has the Newton step r − 1, where log r is right.
        return {"identity": None, "log": 1.0, "logit": LARGEST_STEP / learning_rate}[self.link]

    def prediction_link(self) -> Link:
        """What a model that is fitted with this loss does with its scores."""
        return Link(self.link)

    def for_targets(self, n_targets: int) -> Self:
        """A copy that has an output for each column of a 2-D target. No other code changes `n_outputs`."""
        widened = copy.copy(self)
        widened.n_outputs = n_targets
        return widened

    def row_prediction(self, row: Row) -> Value:
        return row.score if self.link == "identity" else INVERSE_LINKS[self.link](row.score)

    def statistic_target(self, rows: Targets, copy: int) -> HostArray:
        """What a many-level column's labels are given the mean of, for each copy of the column."""
        return rows.target if rows.target.ndim == 1 else rows.target[:, copy]

    def intercept(self, rows: Targets, parameters: HostArray) -> HostArray:
        """The best constant scores."""
        columns = np.broadcast_to(rows.target.T, (self.n_outputs, len(rows.target)))
        return np.array(
            [self.best_constant(rows._replace(target=y), each) for y, each in zip(columns, parameters, strict=True)]
        )

    def first_guess(self, rows: Targets) -> float:
        guess = np.array([rows.mean(rows.target)])
        if self.link != "identity":
            odds = guess if self.link == "log" else guess / np.maximum(1 - guess, 1e-12)
            guess = apply(log, np.clip(odds, 1e-300, 1e300))
        return float(guess[0]) - (0 if rows.offset is None else rows.mean(rows.offset))

    def best_constant(self, rows: Targets, parameter: float) -> float:
        """Newton's method on exact sums, kept within a bracket."""
        program, low, high = trace(self.row_derivatives(ROW)), -math.inf, math.inf
        score, offset = self.first_guess(rows), np.zeros(1) if rows.offset is None else rows.offset
        reach = 1.0 if self.link != "identity" else rows.communicator.max_magnitude(rows.target - score) or 1.0
        for _ in range(100):
            inputs = {"score": score + offset, "target": rows.target, "parameter": np.array([parameter])}
            derivatives = [np.broadcast_to(each, rows.target.shape) for each in run_in_blocks(program, inputs)]
            if not all(np.isfinite(each).all() for each in derivatives):
                raise ValueError(f"The derivatives of {self.name} are not finite at the score {score:.6g}.")
            gradient, hessian = (rows.mean(each.astype(np.float64)) for each in derivatives)
            low, high = (low, score) if gradient > 0 else (score, high)
            step = -gradient / hessian if abs(gradient) < hessian * reach else -math.copysign(reach, gradient)
            if gradient == 0 or min(abs(step), high - low) <= 1e-7 * min(reach, 1 + abs(score)):
                break
            score, reach = score + step if low < score + step < high else (low + high) / 2, max(reach, 2 * abs(step))
        return score


def narrow(result: Value | float) -> Value:
    """A user's formula as float32. Within it that type is refused, since GPUs flush its subnormals."""
    value = lift(result, "float64")
    if any(step.dtype == "float32" for step in trace([value]).steps):
        raise inexact("astype('float32')")
    return value.astype("float32")
