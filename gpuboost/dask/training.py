"""`fit`: it puts the rows into batches on the workers, and makes attempts until one ends with a `FitResult`."""

import time
from collections.abc import Sequence
from typing import TypeVar

from distributed import Client, Future, default_client
from sklearn.base import clone

from gpuboost.dask.attempt import Attempt, rounds_in
from gpuboost.dask.partitions import DaskCollection, assign_shards, start_batches
from gpuboost.data.batches import Batch, is_validation_given
from gpuboost.engine.checkpoint import Checkpointer
from gpuboost.engine.result import FitResult
from gpuboost.estimators.base import BaseBoosting, BaseEnsemble
from gpuboost.estimators.classifier import BoostingClassifier
from gpuboost.estimators.defaults import draw_seed
from gpuboost.estimators.fitting import open_checkpointer
from gpuboost.estimators.forests import BaseForest
from gpuboost.estimators.recording import recorded
from gpuboost.estimators.regressor import BoostingRegressor
from gpuboost.estimators.sharding import check_shardable

Estimator = TypeVar("Estimator", bound=BoostingRegressor | BoostingClassifier | BaseForest)

MAX_ATTEMPTS_WITHOUT_PROGRESS = 3
RETRY_SECONDS = 0.5  # The pause before the next attempt grows by this much with each that made no progress.


def fit(
    estimator: Estimator,
    X: DaskCollection,
    y: DaskCollection,
    sample_weight: "DaskCollection | None" = None,
    *,
    offset: "DaskCollection | None" = None,
    X_val: "DaskCollection | None" = None,
    y_val: "DaskCollection | None" = None,
    sample_weight_val: "DaskCollection | None" = None,
    offset_val: "DaskCollection | None" = None,
    client: Client | None = None,
) -> Estimator:
    """Fit a regressor or classifier on a Dask cluster. The model is that of a local `fit` to the same rows.

    The training features stay on their workers, apart from the sample that decides the bins. If a worker is lost,
    Dask computes its partitions again, and the fit goes on from the last finished round. A forest starts anew.

    Parameters
    ----------
    estimator : BoostingRegressor, BoostingClassifier, ForestRegressor or ForestClassifier
        It is fitted in place. Its callbacks run on one worker, and its checkpoint is written by the client. With
        `n_jobs=None` each worker uses as many threads as Dask gave it.
    X : Dask array or data frame of shape (n_rows, n_columns)
        The features. Partitions may be uneven or empty.
    y : Dask array, series or data frame of shape (n_rows,) or (n_rows, n_targets or n_labels)
        The targets. This and the next two are paired with the rows of `X` by their order, however they are partitioned.
    sample_weight : Dask array or series of shape (n_rows,), optional
        Each row's weight, which must not be negative.
    offset : Dask array or series of shape (n_rows,), optional
        Added to each row's raw score.
    X_val, y_val, sample_weight_val, offset_val : Dask collections, optional
        The same for validation rows. Their metrics are tracked, and by default the fit stops early by them.
    client : distributed.Client, optional
        The cluster's client. By default it is the current one.

    Returns
    -------
    estimator
        `estimator` itself, which no longer needs the cluster. After an error it is as it was before.

    Raises
    ------
    ValueError
        If the fit needs all rows in one place: with "auc", "average_precision" or a function as a metric, with
        `warm_start`, and for any other kind of estimator.
    RuntimeError
        If workers are lost in three attempts in a row without a finished round.
    """
    check_shardable(estimator)
    has_validation = is_validation_given(Batch(X_val, y_val, sample_weight_val, offset_val))
    if client is None:
        client = default_client()

    # All workers and attempts need the same seed, so it is drawn here. Only the client writes the checkpoint file.
    seed = draw_seed(estimator.random_state)
    for_workers = clone(estimator).set_params(random_state=seed, verbose=False)
    checkpointer = Checkpointer()  # Without a file, the rounds still pass from one attempt to the next.
    if isinstance(estimator, BaseBoosting):
        checkpointer = open_checkpointer(estimator) or checkpointer
        for_workers.set_params(checkpoint=None)
    elif has_validation:
        raise ValueError("A forest takes no validation rows. Its oob_score_ needs none.")

    training = start_batches(client, {"X": X, "y": y, "sample_weight": sample_weight, "offset": offset})
    validation = []
    if has_validation:
        collections = {"X_val": X_val, "y_val": y_val, "sample_weight_val": sample_weight_val, "offset_val": offset_val}
        validation = start_batches(client, collections)
    result = fit_with_retries(client, for_workers, training, validation, checkpointer)
    estimator.fit_result_ = recorded(result, estimator)
    return estimator


def fit_with_retries(
    client: Client,
    estimator: BaseEnsemble,
    training: Sequence[Future],
    validation: Sequence[Future],
    checkpointer: Checkpointer,
) -> FitResult:
    """Make another attempt whenever a worker is lost, for as long as the attempts finish rounds."""
    n_without_progress = 0
    while n_without_progress < MAX_ATTEMPTS_WITHOUT_PROGRESS:
        rounds_before = rounds_in(checkpointer.earlier)
        shards = assign_shards(client, training, validation)
        if shards is not None:
            result = Attempt(client, shards, checkpointer).run(estimator, has_validation=bool(validation))
            if result is not None:
                return result

        if rounds_in(checkpointer.earlier) > rounds_before:
            n_without_progress = 0
        else:
            n_without_progress += 1
            time.sleep(RETRY_SECONDS * n_without_progress)  # The scheduler may not have noticed the loss yet.
    raise RuntimeError(
        f"Workers were lost in {MAX_ATTEMPTS_WITHOUT_PROGRESS} attempts in a row without a finished round. "
        "Their logs have the cause; often it is a memory limit."
    )
