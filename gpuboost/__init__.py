"""Gradient-boosted trees that give the same model, bit for bit, on a GPU and on a CPU."""

from gpuboost.estimators.classifier import BoostingClassifier
from gpuboost.estimators.regressor import BoostingRegressor

__all__ = ["BoostingClassifier", "BoostingRegressor"]
