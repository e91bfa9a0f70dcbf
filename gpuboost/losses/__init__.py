"""Losses to pass as an estimator's `loss`, and the makings of your own.

`SquaredError`, `AbsoluteError`, `Huber`, `Quantile`, `Poisson`, `Gamma`, `Tweedie` and `Normal` are for a regressor,
and `Focal` is for a classifier. For another, subclass `Loss`, and write its formulas with Python's operators and `exp`,
`log`, `sqrt`, `where`, `minimum` and `maximum` from here. Each loss is written once, and every kernel set runs it.
"""

from gpuboost.losses.base import Loss
from gpuboost.losses.focal import Focal
from gpuboost.losses.normal import Normal
from gpuboost.losses.operations import exp, log, maximum, minimum, sqrt, where
from gpuboost.losses.regression import AbsoluteError, Gamma, Huber, Poisson, Quantile, SquaredError, Tweedie

__all__ = [
    "AbsoluteError",
    "Focal",
    "Gamma",
    "Huber",
    "Loss",
    "Normal",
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
