"""What keeps a user's loss learning, whatever the size of its hessians.

Tiny hessians do harm in two ways. Beside the gradients, they make Newton's steps overshoot. Beside `l2_regularization`
and `min_child_weight`, they flatten every leaf and forbid every split. Most built-in losses are known to do
neither.
"""

import math

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.data.targets import Targets
from gpuboost.exact.program import trace
from gpuboost.exact.values import Value, where
from gpuboost.losses.residuals import typical_magnitude

# A typical hessian must be above 2 to this power, which leaves float32 room for the smaller ones.
SMALLEST_HESSIAN_EXPONENT = -64
SMALL_HESSIAN = 1 / 16  # Below this, the penalties count in units of the typical hessian.
LONGEST_LOG_STEP = 1000  # Hessians that ask for a longer step in logarithms or log-odds are as good as zero.
NEARLY_ONE = 1 - 2.0**-20  # It is further from 1 than rounding to float32 can move a number.


def is_step_function(gradient: Value) -> bool:
    """Whether the score enters a formula only through comparisons."""
    program = trace([gradient])
    varies_smoothly: list[bool] = []
    for step in program.steps:
        is_score = step.operation == "input" and step.literal == "score"
        has_smooth_operand = any(varies_smoothly[operand] for operand in step.operands)
        varies_smoothly.append(is_score or (has_smooth_operand and step.dtype != "bool"))
    return not varies_smoothly[program.results[0]]


def raise_hessian(gradient: Value, hessian: Value, error: Value, typical_error: Value) -> Value:
    """A float32 hessian of at least gradient / error, as in iteratively reweighted least squares.

    So no row asks for a step beyond its target. An error counts as at least the typical one, or else rows that happen
    to be predicted well would hold their leaves still.
    """
    longest_step = where(abs(error) < typical_error, typical_error, abs(error))
    # The margin keeps rounding from raising a hessian that equals this bound, as the squared error's does.
    least_hessian = (abs(gradient.astype("float64")) / longest_step * NEARLY_ONE).astype("float32")
    if is_step_function(gradient):
        return least_hessian  # The loss has no curvature. A stand-in such as 1 would suit only one unit of y.
    return where(hessian < least_hessian, least_hessian, hessian)


def are_all_equal(rows: Targets) -> bool:
    own_extremes = (rows.target.min(initial=math.inf), rows.target.max(initial=-math.inf))
    lowest, highest = zip(*rows.communicator.allgather(own_extremes), strict=True)
    return bool(min(lowest) == max(highest))


def typical_hessian(rows: Targets, gradients: HostArray, hessians: HostArray, link: str, name: str) -> float:
    """The size of one output's hessians, from its derivatives as [row]. `name` is the loss's."""
    magnitudes = np.abs(gradients)
    mean_gradient = rows.mean(magnitudes)
    mean_hessian = rows.mean(np.maximum(hessians, 0))
    if link == "identity":
        # A few rows can make the mean large, as the targets near zero do under a relative error.
        return min(mean_hessian, typical_magnitude(np.maximum(hessians, 0), rows.weight, rows.communicator))
    if mean_gradient == 0:
        return mean_hessian
    if mean_gradient > LONGEST_LOG_STEP * mean_hessian:
        raise ValueError(
            f"The hessians of {name} are about zero beside its gradients ({mean_hessian:.2g} and {mean_gradient:.2g} "
            "on average), so no tree can take a step. If the loss has no curvature, return the gradient's magnitude "
            "as the hessian."
        )
    # Steps are about 1 here, so gradients measure hessians too. Weighting them by their own size leaves out the many
    # rows without an event, so that rare events alone do not weaken the penalties.
    return rows.mean(magnitudes * magnitudes) / mean_gradient


def penalty_exponent(hessian: float, name: str) -> int:
    """`Loss.hessian_unit` for a loss with this typical hessian."""
    if hessian < 2.0**SMALLEST_HESSIAN_EXPONENT:
        raise ValueError(
            f"The gradients and hessians of {name} are zero, or too small to learn from: a typical hessian is "
            f"{hessian:.0e}. Multiply the loss by a large number, or give y in another unit."
        )
    return math.frexp(hessian)[1] if hessian < SMALL_HESSIAN else 0
