"""What a distributed fit needs of an estimator: whether it can be sharded, and one worker's part of the fit."""

from collections.abc import Sequence

from gpuboost.data.sources import Source
from gpuboost.engine.checkpoint import Checkpointer
from gpuboost.engine.metric_functions import name_of_function
from gpuboost.engine.metrics import ScoreMetric
from gpuboost.engine.result import FitResult
from gpuboost.estimators.base import BaseBoosting, BaseEnsemble
from gpuboost.estimators.classifier import BoostingClassifier
from gpuboost.estimators.fitting import check_parameters, fit_sources
from gpuboost.estimators.forests import BaseForest
from gpuboost.estimators.regressor import BoostingRegressor
from gpuboost.estimators.rules import as_list


def check_shardable(estimator: object) -> None:
    """Refuse, by name, whatever needs all rows in one place."""
    if isinstance(estimator, BaseForest):
        estimator._check_parameters()
        return
    if not isinstance(estimator, BoostingRegressor | BoostingClassifier):
        raise ValueError(
            f"{type(estimator).__name__} cannot be sharded: use BoostingRegressor, BoostingClassifier or a forest."
        )
    task = estimator._make_task()
    check_parameters(estimator, task)

    for metric in as_list(estimator.metrics):
        if callable(metric) or isinstance(task.find_metric(metric), ScoreMetric):
            name = name_of_function(metric) if callable(metric) else metric
            raise ValueError(f"The metric {name!r} cannot be sharded: it needs all scores in one place.")

    if estimator.warm_start:
        raise ValueError("warm_start cannot be used in a sharded fit. To go on after a break, use checkpoint.")


def fit_shard(
    estimator: BaseEnsemble, sources: Sequence[Source], checkpointer: Checkpointer | None = None
) -> FitResult:
    """One worker's part of a fit. All workers call this at the same time, and all get the same result.

    `sources` has the worker's training batches, and then any validation batches, with the communicator to its peers.
    A forest keeps no checkpoint, since its out-of-bag sums would lack the earlier trees.
    """
    if not isinstance(estimator, BaseBoosting):
        return estimator._train(sources)
    return fit_sources(estimator, estimator._make_task(), sources, checkpointer=checkpointer)
