"""Gradient-boosted trees that give the same model, bit for bit, on a GPU and on a CPU.

The estimators follow scikit-learn. `gpuboost.losses` has the loss objects, `gpuboost.plot` the plots, and
`gpuboost.dask` the distributed fit.
"""

from gpuboost import losses
from gpuboost.estimators.classifier import BoostingClassifier
from gpuboost.estimators.loading import load
from gpuboost.estimators.ranker import BoostingRanker
from gpuboost.estimators.regressor import BoostingRegressor
from gpuboost.estimators.search import BoostingClassifierCV, BoostingRegressorCV
from gpuboost.estimators.survival import BoostingSurvival

__version__ = "0.1.0"

__all__ = [
    "BoostingClassifier",
    "BoostingClassifierCV",
    "BoostingRanker",
    "BoostingRegressor",
    "BoostingRegressorCV",
    "BoostingSurvival",
    "__version__",
    "load",
    "losses",
]
