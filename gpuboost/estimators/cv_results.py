"""A search's `cv_results_`, in scikit-learn's form: a higher score is better, so a loss has its sign turned."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.stats import rankdata

from gpuboost.array_types import HostArray
from gpuboost.estimators.cross_validation import Candidate, SearchResult
from gpuboost.estimators.loss_grid import is_of_loss


def as_array(values: Sequence[Any]) -> HostArray:
    """An entry for each value, even if those are lists. Only numbers get a type of their own."""
    if all(isinstance(value, int | float | np.number) for value in values):
        return np.array(values)
    return np.fromiter(values, object, len(values))


def as_score(value: Any, found: SearchResult) -> Any:
    return value if found.higher_is_better else 0.0 - value


def used_value(candidate: Candidate, name: str) -> Any:
    """It is None for a parameter that only other candidates' losses have."""
    if name in candidate.changes:
        return candidate.changes[name]
    if is_of_loss(name):
        return candidate.fit.estimator.get_params().get(name)
    return getattr(candidate.parameters, name)


def tabulate(found: SearchResult) -> dict[str, HostArray]:
    """Arrays as [candidate], which docs/training.md describes."""
    trials = found.trials
    table = {"params": as_array([trial.candidate.changes for trial in trials])}
    for name in sorted({name for trial in trials for name in trial.candidate.changes}):
        table[f"param_{name}"] = as_array([used_value(trial.candidate, name) for trial in trials])
    table["n_estimators"] = np.array([trial.n_rounds for trial in trials])

    scores = as_score(np.array([trial.curve.folds[:, trial.n_rounds - 1] for trial in trials]), found)
    for fold, own_scores in enumerate(scores.T):
        table[f"split{fold}_test_score"] = own_scores
    means = as_score(np.array([trial.curve.mean[trial.n_rounds - 1] for trial in trials]), found)
    table["mean_test_score"] = means
    with np.errstate(all="ignore"):
        # As in the mean, a fold in which the metric is undefined does not count.
        table["std_test_score"] = np.ma.masked_array(scores, np.isnan(scores)).std(axis=1).filled(np.nan)
    table["rank_test_score"] = rankdata([trial.loss for trial in trials], method="min").astype(np.int32)
    table["weight"] = np.array(found.weights)
    return table
