"""Losses to pass as `loss`, and the makings of your own. Each is written once, and every kernel set runs it."""

from gpuboost.exact.expression import where
from gpuboost.losses.base import Loss
from gpuboost.losses.operations import exp, log, maximum, minimum, sqrt
from gpuboost.losses.regression import AbsoluteError, Gamma, Huber, Poisson, Quantile, SquaredError, Tweedie

__all__ = [
    "AbsoluteError",
    "Gamma",
    "Huber",
    "Loss",
    "Poisson",
    "Quantile",
    "SquaredError",
    "Tweedie",
    "exp",
    "log",
    "maximum",
    "minimum",
    "sqrt",
    "where",
]
