"""Gradient-boosted trees that give the same model, bit for bit, on a GPU and on a CPU."""

import os
from typing import Any

from gpuboost import losses
from gpuboost.estimators.classifier import BoostingClassifier
from gpuboost.estimators.cross_validation import BoostingClassifierCV, BoostingRegressorCV
from gpuboost.estimators.ranker import BoostingRanker
from gpuboost.estimators.regressor import BoostingRegressor
from gpuboost.estimators.saving import load_estimator
from gpuboost.estimators.survival import BoostingSurvival

__all__ = [
    "BoostingClassifier",
    "BoostingClassifierCV",
    "BoostingRanker",
    "BoostingRegressor",
    "BoostingRegressorCV",
    "BoostingSurvival",
    "load",
    "losses",
]


def load(path: str | os.PathLike[str]) -> Any:
    """Read a model that `save` wrote. A cut, altered or newer file raises ValueError."""
    kinds = (BoostingRegressor, BoostingClassifier, BoostingRanker, BoostingSurvival)
    return load_estimator({kind._task: kind for kind in kinds}, path)
