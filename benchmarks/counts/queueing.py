"""Whether the card has work while the host reads a burst of rounds.

The stand-in runs nothing until the host waits for it. So if a cycle is launched and finds no earlier one unfinished,
the host has waited for all that it had queued, and a real card would have stood idle. Only a run's first cycle must.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

from benchmarks.counts import Count, counting
from gpuboost import BoostingClassifier, BoostingRanker, BoostingRegressor, BoostingRegressorCV, BoostingSurvival
from gpuboost.engine import loop
from gpuboost.estimators import defaults
from tests.support import PLAIN, make_data

N_ROWS = 200
N_TRAINING_ROWS = 150  # of a fit with validation rows
N_ROUNDS = 12
ROWS_PER_QUERY = 10
SMALL_MODEL = PLAIN | {"n_estimators": N_ROUNDS, "max_depth": 2}


class Fit(NamedTuple):
    estimator: type
    parameters: dict[str, Any]  # changes to SMALL_MODEL
    n_classes: int = 0
    has_validation: bool = False


FITS = {
    "a plain fit": Fit(BoostingRegressor, {}),
    "early stopping": Fit(
        BoostingRegressor, {"n_estimators": 100, "learning_rate": 1.5, "n_iter_no_change": 2}, has_validation=True
    ),
    "a trial and its fit": Fit(BoostingRegressor, {"n_estimators": "auto", "max_depth": 1}),
    "a search": Fit(BoostingRegressorCV, {"cv": 2, "param_grid": {"max_depth": [1, 2]}, "n_estimators": 6}),
    "leaf-wise trees": Fit(BoostingRegressor, {"max_depth": None, "max_leaf_nodes": 24, "n_estimators": 6}),
    "Huber's loss": Fit(BoostingRegressor, {"loss": "huber"}),
    "ranking with NDCG and MAP": Fit(
        BoostingRanker, {"metrics": ["ndcg@10", "map@5"]}, n_classes=4, has_validation=True
    ),
    "survival with concordance": Fit(BoostingSurvival, {"metrics": ["loss", "concordance"]}, has_validation=True),
    "AUC and average precision": Fit(
        BoostingClassifier, {"metrics": ["roc_auc", "average_precision"]}, n_classes=2, has_validation=True
    ),
}


def run_fit(fit: Fit, device: str) -> Any:
    X, y = make_data(N_ROWS, 3, fit.n_classes)
    arrays = {"X": X, "time": np.rint(y + 5)} if fit.estimator is BoostingSurvival else {"X": X, "y": y}
    if fit.estimator is BoostingRanker:
        arrays["qid"] = np.arange(N_ROWS) // ROWS_PER_QUERY
    if fit.has_validation:
        validation = {f"{name}_val": array[N_TRAINING_ROWS:] for name, array in arrays.items()}
        arrays = {name: array[:N_TRAINING_ROWS] for name, array in arrays.items()} | validation
    with mock.patch.object(defaults, "MOST_CHOSEN_ROUNDS", N_ROUNDS // 2):
        return fit.estimator(**SMALL_MODEL | fit.parameters | {"device": device}).fit(**arrays)


def count_idle_gaps(fit: Fit) -> tuple[int, Any]:
    """How often the card runs out of cycles within a run of the boosting loop, and the fitted estimator."""
    # A GPU does all these rounds within the time of one burst. The stand-in is far slower, and its speed varies.
    as_fast_as_a_gpu = mock.patch.object(loop, "BURST_SECONDS", 1e9)
    counting_runs = mock.patch.object(loop, "run_bursts", wraps=loop.run_bursts)
    with as_fast_as_a_gpu, counting_runs as run_bursts, counting() as counters:
        estimator = run_fit(fit, "cuda")
    n_runs = sum(call.args[0][0].data.kernels.name == "cuda" for call in run_bursts.call_args_list)
    return counters["idle_starts"] - n_runs, estimator


def count() -> Iterator[Count]:
    for name, fit in FITS.items():
        n_gaps, _ = count_idle_gaps(fit)
        yield Count(f"Times that the card runs out of rounds, in {name}", n_gaps, "0")
