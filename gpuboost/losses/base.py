"""What a loss provides.

A loss has two kinds of method. Those that take a `Row` are formulas: they are called on traced values, and what they
compute is compiled into the kernels. Those that take `Targets` run on the host before the first round, and find such
things as the intercept.

A user's loss writes only `value` and `derivatives`, in float64. A built-in loss overrides `row_value` and
`row_derivatives` instead, which lets it work in float32, read a parameter, or couple several outputs.
"""

import copy
import hashlib
import json
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.data.targets import Targets
from gpuboost.exact.functions import log
from gpuboost.exact.interpreter import run_in_blocks
from gpuboost.exact.program import Program, trace
from gpuboost.exact.values import Value, as_value, inexact_error, variable
from gpuboost.kernels.program_inputs import ROW_INPUTS
from gpuboost.losses import curvature
from gpuboost.losses.arguments import kept_arguments, rebuild
from gpuboost.losses.links import INVERSE_LINKS, Link, apply

# The default bound on a leaf in log-odds, after shrinkage. A rare class's Newton step is about 1 / its frequency.
LARGEST_LOG_ODDS_STEP = 2.0

USUAL_LEAF_ROWS = 5

# A mean is clipped to this range before its logarithm is taken.
SMALLEST_MEAN = 1e-300
LARGEST_MEAN = 1e300
SMALLEST_PROBABILITY = 1e-12  # It stands in for a probability of zero, whose log-odds are infinite.

MAX_NEWTON_ITERATIONS = 100
NEWTON_TOLERANCE = 1e-7  # about the precision of the float32 derivatives


class Row(NamedTuple):
    """One output of one row, as traced values; `ROW_INPUTS` explains the fields. The engine applies the weight."""

    score: Value
    other_score: Value
    target: Value
    weight: Value
    output: Value
    parameter: Value
    smoothing: Value
    max_score: Value
    argmax: Value
    sum_exp: Value
    gradient: Value
    hessian: Value


ROW = Row(**{name: variable(name, dtype) for name, dtype in ROW_INPUTS.items()})


class Loss:
    """The base of all losses. For a pointwise loss of your own, subclass it and write `value` and `derivatives`.

    Neither method is called on your data. Both are called on traced float64 values, which stand for one row's target
    and score and record what is done with them, and that record is compiled into the CPU and CUDA kernels.

    They may use ``+ - * /``, ``abs``, whole powers, comparisons, ``&``, ``|``, and `exp`, `log`, `sqrt`, `where`,
    `minimum` and `maximum` from `gpuboost.losses`. Anything else could round differently on another device, and
    raises a TypeError that names it.

    Attributes
    ----------
    link : {"identity", "log", "logit"}, default="identity"
        What a raw score is: the prediction itself, its logarithm, or its log-odds. Set it in your class. `value` and
        `derivatives` see the raw score, and `predict` returns ``score``, ``exp(score)`` or ``1 / (1 + exp(-score))``.
        A classifier needs "logit". Its `y` is then 1 for the second of two classes, or for a label, and else 0.

    Notes
    -----
    A saved model keeps your loss's name and link, and predicts without your code. A pickle needs the class.

    The arguments of your constructor can be tuned, as ``loss__<name>``, if it keeps each as an attribute of that name.

    The built-in losses have their own float32 formulas, so a subclass of one of them cannot replace `value` or
    `derivatives`.

    Examples
    --------
    >>> from gpuboost import BoostingRegressor, losses
    >>> class PseudoHuber(losses.Loss):
    ...     def value(self, y, score):
    ...         return losses.sqrt(1 + (score - y) ** 2) - 1
    ...
    ...     def derivatives(self, y, score):
    ...         root = losses.sqrt(1 + (score - y) ** 2)
    ...         return (score - y) / root, 1 / root**3
    >>> X = [[0]] * 50 + [[1]] * 50
    >>> y = [1.0] * 50 + [2.0] * 50
    >>> model = BoostingRegressor(loss=PseudoHuber(), n_estimators=100).fit(X, y)
    >>> model.predict([[0], [1]]).round(1)
    array([1., 2.])
    """

    link = "identity"

    # The engine reads these four. A user's loss leaves them as they are.

    # The scores of a row, and so the trees of a round.
    n_outputs = 1
    # Every hessian is 1, so without weights a count of rows serves as their sum.
    constant_hessian = False
    # If above 0, the loss is homogeneous of this degree: doubling targets and scores multiplies it by 2**degree, and
    # its gradient by 2**(degree − 1). The engine may then multiply the targets by a power of two that suits float32,
    # and undo that exactly in the leaves and metrics. With 0, it leaves the targets in the user's units.
    degree = 0
    # What replaces the Newton step in a finished tree's leaves: a "quantile" of their residuals, or for "huber" their
    # median with Friedman's correction.
    refits: str | None = None

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        for method, formula in [("value", "row_value"), ("derivatives", "row_derivatives")]:
            inherits_built_in_formula = formula not in vars(cls) and getattr(cls, formula) is not getattr(Loss, formula)
            if method in vars(cls) and inherits_built_in_formula:
                raise TypeError(
                    f"{cls.__name__}.{method} would never be called, since a built-in loss has its own formula. "
                    "Derive your loss from gpuboost.losses.Loss."
                )

    def value(self, y: Value, score: Value) -> Value:
        """The loss of one row. Its weighted mean is the metric "loss", which early stopping watches by default.

        Parameters
        ----------
        y : traced value
            The row's target.
        score : traced value
            The row's raw score, with any offset added. `link` says how it relates to the prediction.

        Returns
        -------
        traced value
            The loss, without the row's sample weight. It is rounded to float32.
        """
        raise NotImplementedError(f"{self.name} needs a method value(self, y, score).")

    def derivatives(self, y: Value, score: Value) -> tuple[Value | float, Value | float]:
        """The first and second derivative of one row's loss with respect to its raw score.

        The trees are fitted to these. Both are rounded to float32, and then multiplied by the row's sample weight.

        Parameters
        ----------
        y : traced value
            The row's target.
        score : traced value
            The row's raw score, with any offset added.

        Returns
        -------
        gradient : traced value or float
            The first derivative. If it is not finite, the fit ends with an error.
        hessian : traced value or float
            The second derivative. Under the identity link it may be tiny, zero or negative: it is raised until the
            row's Newton step is no longer than the row's error, or than the median error if that is larger. If the
            gradient is a step function, that bound alone serves. Under the other links a negative one counts as zero,
            and a loss whose hessians are all about zero is refused.
        """
        raise NotImplementedError(f"{self.name} needs a method derivatives(self, y, score).")

    def check_target(self, y: HostArray, name: str) -> None:
        """Refuse targets that are outside the loss's range. Unless you override this, any finite target passes.

        This method is not traced, so it may use all of NumPy.

        Parameters
        ----------
        y : ndarray of shape (n_rows,) or (n_rows, n_targets)
            The training or the validation targets. If some are missing, it is called for each column without those.
        name : str
            The argument that they were passed as, such as "y" or "y_val", for use in the message.

        Raises
        ------
        ValueError
            If the loss cannot take these targets.
        """

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """List the loss's own parameters. An estimator shows them as ``loss__<name>``.

        Parameters
        ----------
        deep : bool, default=True
            It changes nothing, and is there for scikit-learn.

        Returns
        -------
        dict
            The arguments of the constructor that are kept as attributes of their names.
        """
        return kept_arguments(self)

    def set_params(self, **params: Any) -> Self:
        """Change the loss's own parameters. The constructor checks the values, and after an error none is set.

        Parameters
        ----------
        **params : dict
            The new values, by name.

        Returns
        -------
        self
            The loss. An estimator's `set_params` changes a copy, since other estimators may share this one.
        """
        rebuilt = rebuild(self, params)
        for name, value in (vars(rebuilt) | rebuilt.get_params()).items():
            object.__setattr__(self, name, value)  # This suits a frozen dataclass too.
        return self

    def __sklearn_clone__(self) -> Self:
        """Without this, `clone` would demand that the constructor keep each of its arguments untouched."""
        return copy.deepcopy(self)

    @property
    def name(self) -> str:
        """What messages and model files call this loss."""
        return type(self).__name__

    @property
    def is_users_own(self) -> bool:
        """Whether the formulas are `value` and `derivatives`, of which nothing more is known."""
        return type(self).row_derivatives is Loss.row_derivatives

    @property
    def has_unknown_scale(self) -> bool:
        """Whether the derivatives may have any size, so that `hessian_unit` must measure them."""
        return self.is_users_own

    @property
    def value_degree(self) -> int:
        """As `degree`, for `row_value`."""
        return self.degree

    @property
    def n_terms(self) -> int:
        """The terms of a metric that a row has. Separate outputs have one each, and coupled ones share one."""
        return self.n_outputs if self.coupling(ROW) is None else 1

    def defining_parameters(self) -> dict[str, Any]:
        """What tells this loss from others of its name, as JSON values. A warm start must keep them."""
        if not self.is_users_own:
            return {}
        program = trace(self.row_derivatives(ROW))
        return {"derivatives": hashlib.sha256(json.dumps(program).encode()).hexdigest()}

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in vars(self).items() if name != "n_outputs")
        return f"{type(self).__name__}({arguments})"

    # The formulas that the engine traces.

    def row_value(self, row: Row) -> Value:
        """The loss as float32."""
        return to_float32(self.value(row.target, row.score))

    def row_derivatives(self, row: Row) -> tuple[Value, Value]:
        """The gradient and hessian as float32, up to a factor that they share."""
        gradient, hessian = self.derivatives(row.target, row.score)
        return to_float32(gradient), to_float32(hessian)

    def tree_derivatives(self, row: Row) -> tuple[Value, Value]:
        """The gradient and hessian that the trees are fitted to. Only these may read `row.smoothing`."""
        gradient, hessian = self.row_derivatives(row)
        if self.is_users_own and self.link == "identity":
            return gradient, curvature.raise_hessian(gradient, hessian, row.score - row.target, row.smoothing)
        return gradient, hessian

    def row_prediction(self, row: Row) -> Value:
        """The prediction as float64, for metrics that compare it with the target."""
        if self.link == "identity":
            return row.score
        return INVERSE_LINKS[self.link](row.score)

    def coupling(self, row: Row) -> Value | None:
        """The term whose sum over a row's outputs is `row.sum_exp`, or None if the outputs are independent."""
        return None

    # What the engine asks before the first round.

    def for_targets(self, n_targets: int) -> Self:
        """A copy that has an output for each column of a 2-D target. No other code changes `n_outputs`."""
        widened = copy.copy(self)
        widened.n_outputs = n_targets
        return widened

    def continuing(self, fitted_parameters: Mapping[str, Any]) -> "Loss":
        """The loss for a warm start, given the `defining_parameters` of the fit that it adds to."""
        return self

    def row_parameters(self, rows: Targets, target_shift: int) -> HostArray:
        """The value of `row.parameter` for each output, given targets that were multiplied by 2**target_shift.

        A number such as a quantile's level travels this way because, as a constant in the formula, each new value
        of it would compile the kernels again.
        """
        return np.zeros(self.n_outputs)

    def hessian_unit(self, rows: Targets, weight_shift: int) -> int:
        """The exponent k for which `l2_regularization` and `min_child_weight` count in units of 2**k.

        Both are compared with sums of hessians, and their usual values suppose that a row's hessian is not far below
        1. A loss whose hessians shrink with the unit of y returns a negative k where they are tiny, since the penalty
        would otherwise flatten every leaf. The weights in `rows` were multiplied by 2**weight_shift.
        """
        if not self.has_unknown_scale:
            return 0
        # Equal targets may leave nothing to learn, which is no fault of the loss.
        hessians = [self.first_hessian(output) for output in rows.by_column() if not curvature.are_all_equal(output)]
        return curvature.penalty_exponent(min(hessians, default=1.0), self.name)

    def first_hessian(self, rows: Targets) -> float:
        """The size of the hessians before the first round, for one output, whose targets are [row]."""
        parameter = self.row_parameters(rows, target_shift=0)[:1]
        score = self.best_constant(rows, parameter[0]) + (np.zeros(1) if rows.offset is None else rows.offset)
        mean_error = rows.mean(np.abs(rows.target - score))
        inputs = {
            "score": score,
            "target": rows.target,
            "parameter": parameter,
            "smoothing": np.array([mean_error or 1.0]),
        }
        gradients, hessians = self.run_derivatives(trace(self.tree_derivatives(ROW)), inputs)
        return curvature.typical_hessian(rows, gradients, hessians, self.link, self.name)

    def run_derivatives(self, program: Program, inputs: dict[str, HostArray]) -> tuple[HostArray, HostArray]:
        """Run a program of this loss's derivatives on the host. Both results are float64 [row]."""
        # A derivative that does not depend on the target, such as a constant hessian, is a single number.
        shape = inputs["target"].shape
        gradients, hessians = (np.broadcast_to(result, shape) for result in run_in_blocks(program, inputs))
        if not (np.isfinite(gradients).all() and np.isfinite(hessians).all()):
            row = np.argmin(np.isfinite(gradients) & np.isfinite(hessians))
            score = np.broadcast_to(inputs["score"], shape)[row]
            raise ValueError(f"The derivatives of {self.name} are not finite at the score {score:.6g}.")
        return gradients.astype(np.float64), hessians.astype(np.float64)

    @property
    def follows_residuals(self) -> bool:
        """Whether the engine is to call `follow_residuals` as the fit goes on."""
        return self.is_users_own and self.link == "identity"

    def follow_residuals(self, parameter: Value, typical_residual: Value, total_rate: Value) -> tuple[Value, Value]:
        """The formula for an output's new `row.parameter` and `row.smoothing`, in float64.

        `parameter` is from `row_parameters`, `typical_residual` is the median magnitude of the training residuals, and
        `total_rate` is the learning rate times the rounds so far.
        """
        return parameter, typical_residual

    def step_bound(self, learning_rate: float) -> float | None:
        """What `max_delta_step="auto"` stands for: the largest leaf value before shrinkage, or None for no bound."""
        bound_by_link = {
            "identity": None,
            # Under Poisson's loss, a leaf with r times its expected total has the Newton step r − 1, though the best
            # step is log r. So a large step overshoots badly.
            "log": 1.0,
            "logit": LARGEST_LOG_ODDS_STEP / learning_rate,
        }
        return bound_by_link[self.link]

    def fewest_leaf_rows(self) -> int:
        """What `min_samples_leaf="auto"` stands for, given enough rows."""
        return USUAL_LEAF_ROWS

    def prediction_link(self) -> Link:
        """What a model that is fitted with this loss does with its scores."""
        return Link(self.link)

    def intercept(self, rows: Targets, parameters: HostArray) -> HostArray:
        """The constant scores with the least loss, as [output]. `parameters` is from `row_parameters`."""
        # Either each output has its own column of targets, or all share one, as several quantiles do.
        constants = [self.best_constant(rows.of_column(output), each) for output, each in enumerate(parameters)]
        return np.array(constants)

    def first_guess(self, rows: Targets) -> float:
        """Where `best_constant` starts: the score that predicts the mean target, less the mean offset."""
        mean = rows.mean(rows.target)
        if self.link == "identity":
            score = mean
        elif self.link == "log":
            score = clipped_log(mean)
        else:
            odds = mean / max(1 - mean, SMALLEST_PROBABILITY)
            score = clipped_log(odds)
        if rows.offset is None:
            return score
        return score - rows.mean(rows.offset)

    def best_constant(self, rows: Targets, parameter: float) -> float:
        """The constant score with the least loss, for one output, whose targets are [row].

        It is the score at which the mean gradient is zero, and `find_minimum` searches for it. The means are exact
        sums, so every worker takes the same steps. A loss that has a closed form overrides this.
        """
        program = trace(self.row_derivatives(ROW))
        offset = np.zeros(1) if rows.offset is None else rows.offset

        def mean_derivatives(score: float) -> tuple[float, float]:
            inputs = {"score": score + offset, "target": rows.target, "parameter": np.array([parameter])}
            gradients, hessians = self.run_derivatives(program, inputs)
            return rows.mean(gradients), rows.mean(hessians)

        start = self.first_guess(rows)
        # A step of 1 is a fair one in logarithms or log-odds. Other scores have the targets' unit, whatever that is.
        max_step = 1.0
        if self.link == "identity":
            farthest_target = rows.communicator.max_magnitude(rows.target - start)
            if farthest_target != 0:
                max_step = farthest_target
        return find_minimum(mean_derivatives, start, max_step)


def find_minimum(derivatives_at: Callable[[float], tuple[float, float]], start: float, max_step: float) -> float:
    """The score at which a convex function is least, by Newton's method with two safeguards.

    Newton's step, −gradient / hessian, is far too long where the function is nearly straight, as a robust loss is far
    from the targets. So:

    - No step is longer than `max_step`. That bound grows to twice the longest step so far, so that even a distant
      minimum is soon reached.
    - Each gradient's sign says on which side the minimum lies, which narrows a bracket around it. A step that would
      leave the bracket goes to its middle instead, so the search cannot swing back and forth for ever.
    """
    score = start
    low = -math.inf
    high = math.inf
    for _ in range(MAX_NEWTON_ITERATIONS):
        gradient, hessian = derivatives_at(score)
        if gradient == 0:
            break
        if gradient > 0:
            high = score
        else:
            low = score

        # Written as a product, this test also fails for a hessian that is zero or negative.
        is_newton_step_short = abs(gradient) < hessian * max_step
        step = -gradient / hessian if is_newton_step_short else -math.copysign(max_step, gradient)

        # The tolerance is relative to the score, but shrinks with `max_step` for targets that lie close together.
        tolerance = NEWTON_TOLERANCE * min(max_step, 1 + abs(score))
        if abs(step) <= tolerance or high - low <= tolerance:
            break

        is_step_lost_in_rounding = score + step == score
        if is_step_lost_in_rounding and math.isinf(high - low):
            break  # The score is as near as a float can be, and an open bracket has no middle.
        if low < score + step < high:
            score += step
        else:
            score = (low + high) / 2
        max_step = max(max_step, 2 * abs(step))
    return score


def clipped_log(number: float) -> float:
    """The logarithm by the traced `log`, which is the same on every machine, of a number that may be zero."""
    clipped = np.clip([number], SMALLEST_MEAN, LARGEST_MEAN)
    return float(apply(log, clipped)[0])


def to_float32(result: Value | float) -> Value:
    """The result of a user's formula as float32. Within the formula that type is refused: GPUs flush its subnormals."""
    value = as_value(result, "float64")
    if any(step.dtype == "float32" for step in trace([value]).steps):
        raise inexact_error("astype('float32')")
    return value.astype("float32")
