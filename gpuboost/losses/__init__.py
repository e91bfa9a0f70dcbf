"""Losses. Each is written once, as formulas that every kernel set runs."""

from gpuboost.losses.base import Loss, Row
from gpuboost.losses.classification import ClassLoss, Exponential, Logistic, Softmax
from gpuboost.losses.regression import SquaredError

__all__ = ["ClassLoss", "Exponential", "Logistic", "Loss", "Row", "Softmax", "SquaredError"]
