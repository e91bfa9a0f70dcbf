"""Gradient-boosted trees that give the same model, bit for bit, on a GPU and on a CPU.

The estimators follow scikit-learn. `gpuboost.losses` has the loss objects, `gpuboost.plot` the plots, and
`gpuboost.dask` the distributed fit.
"""

from typing import TYPE_CHECKING

from gpuboost import losses
from gpuboost.estimators.classifier import BoostingClassifier
from gpuboost.estimators.forests import ForestClassifier, ForestRegressor
from gpuboost.estimators.loading import load
from gpuboost.estimators.ranker import BoostingRanker
from gpuboost.estimators.regressor import BoostingRegressor
from gpuboost.estimators.search import BoostingClassifierCV, BoostingRegressorCV
from gpuboost.estimators.survival import BoostingSurvival
from gpuboost.porting.advice import missing_from_package
from gpuboost.porting.translation import translate
from gpuboost.version import __version__

__all__ = [
    "BoostingClassifier",
    "BoostingClassifierCV",
    "BoostingRanker",
    "BoostingRegressor",
    "BoostingRegressorCV",
    "BoostingSurvival",
    "ForestClassifier",
    "ForestRegressor",
    "__version__",
    "load",
    "losses",
    "translate",
]

if not TYPE_CHECKING:  # A type checker that saw this would allow any name.

    def __getattr__(name: str) -> object:
        raise missing_from_package(name, __all__)
