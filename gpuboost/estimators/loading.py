"""Reading an estimator from its file."""

import os
from typing import Any

from gpuboost.estimators.base import BaseBoosting, BaseEnsemble
from gpuboost.estimators.classifier import BoostingClassifier, Classification
from gpuboost.estimators.forests import BaseForest, ForestClassifier, ForestRegressor
from gpuboost.estimators.ranker import BoostingRanker, Ranking
from gpuboost.estimators.regressor import BoostingRegressor, Regression
from gpuboost.estimators.saving import is_forest, restore_parameters, restore_result
from gpuboost.estimators.survival import BoostingSurvival, Survival
from gpuboost.model import container
from gpuboost.model.model import MULTILABEL

ESTIMATOR_OF_TASK: dict[str, type[BaseBoosting]] = {
    Regression.name: BoostingRegressor,
    Classification.name: BoostingClassifier,
    MULTILABEL: BoostingClassifier,
    Ranking.name: BoostingRanker,
    Survival.name: BoostingSurvival,
}
FOREST_OF_TASK: dict[str, type[BaseForest]] = {
    Regression.name: ForestRegressor,
    Classification.name: ForestClassifier,
    MULTILABEL: ForestClassifier,
}


def restore_estimator(contents: container.Contents) -> BaseEnsemble:
    result = restore_result(contents)
    class_of_task = FOREST_OF_TASK if is_forest(contents) else ESTIMATOR_OF_TASK
    estimator = class_of_task[result.model.task](**restore_parameters(contents))
    estimator._check_parameters()
    estimator.fit_result_ = result
    return estimator


def load(path: str | os.PathLike[str]) -> Any:
    """Read a model that `save` wrote, in this release or an earlier one.

    Parameters
    ----------
    path : str or path-like
        The file.

    Returns
    -------
    estimator
        A fitted one of the saved kind, such as a `BoostingRegressor`, which predicts the same bytes.

    Raises
    ------
    ValueError
        If the file is cut short, altered, of a newer format, or no model file.
    """
    path = os.fspath(path)
    try:
        return restore_estimator(container.read(path))
    except ValueError as error:
        raise ValueError(f"Cannot load {path!r}: {error}.") from error
    except (LookupError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise ValueError(f"Cannot load {path!r}: its header is malformed ({type(error).__name__}: {error}).") from error
