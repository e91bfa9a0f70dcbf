"""Gradient-boosted trees that give the same model, bit for bit, on a GPU and on a CPU."""

import os

from gpuboost.estimators.classifier import BoostingClassifier
from gpuboost.estimators.cross_validation import BoostingClassifierCV, BoostingRegressorCV
from gpuboost.estimators.regressor import BoostingRegressor
from gpuboost.estimators.saving import load_estimator

__all__ = ["BoostingClassifier", "BoostingClassifierCV", "BoostingRegressor", "BoostingRegressorCV", "load"]


def load(path: str | os.PathLike[str]) -> BoostingRegressor | BoostingClassifier:
    """Read a model that `save` wrote. A cut, altered or newer file raises ValueError."""
    return load_estimator({"regression": BoostingRegressor, "classification": BoostingClassifier}, path)
