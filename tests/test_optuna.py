"""The manual's Optuna study prunes its trials, and a pruned fit ends soon and leaves nothing behind."""

import threading

import cupy
import optuna
import pytest
from sklearn.datasets import load_breast_cancer

from gpuboost import BoostingClassifier, BoostingRegressorCV
from gpuboost.engine import loop
from gpuboost.engine.booster import Booster
from tests.support import KERNEL_SETS, PLAIN, make_data, regressor
from tests.test_docs import EXAMPLES

PRUNED_ROUND = 20


def prune(n_rounds, metrics):
    assert set(metrics) == {"train", "validation"}
    if n_rounds == PRUNED_ROUND:
        raise optuna.TrialPruned


@pytest.fixture
def grown_rounds(monkeypatch):
    """By booster, the rounds that it has finished. The bursts are as long as on the fastest machine."""
    counts = {}
    close_burst = Booster.close_burst

    def counting(booster):
        values = close_burst(booster)
        counts[id(booster)] = counts.get(id(booster), 0) + len(values)
        return values

    monkeypatch.setattr(Booster, "close_burst", counting)
    monkeypatch.setattr(loop, "BURST_SECONDS", 1e9)
    return counts


def test_recipe_prunes_trials():
    (recipe,) = [block for block in EXAMPLES["training.md"] if "optuna" in block]
    X, y = load_breast_cancer(return_X_y=True)
    names = {"X": X, "y": y, "BoostingClassifier": BoostingClassifier}
    exec(recipe, names)
    study = names["study"]
    pruned = study.get_trials(states=[optuna.trial.TrialState.PRUNED])
    assert min(trial.last_step for trial in pruned) == 10
    assert study.best_trial.last_step == 60
    assert study.best_value >= max(study.best_trial.intermediate_values.values())


@pytest.mark.parametrize("is_search", [False, True])
def test_pruned_fit_grows_few_more_rounds_and_leaves_no_thread(is_search, grown_rounds):
    parameters = PLAIN | {"n_estimators": 10_000, "n_iter_no_change": 10_000, "callbacks": prune, "n_jobs": 2}
    model = BoostingRegressorCV(**parameters, param_grid={}, cv=2) if is_search else regressor(**parameters)
    threads = set(threading.enumerate())
    with pytest.raises(optuna.TrialPruned):
        model.set_params(early_stopping=True).fit(*make_data(200, 3))
    assert PRUNED_ROUND <= max(grown_rounds.values()) <= 1.5 * PRUNED_ROUND
    assert set(threading.enumerate()) <= threads


@pytest.mark.usefixtures("no_self_check", "grown_rounds")
def test_pruned_fit_leaves_the_gpu_idle_and_empty(machine):
    model = regressor(**KERNEL_SETS["cuda"], n_estimators=10_000, max_depth=1, early_stopping=True, callbacks=prune)
    used_bytes = cupy.get_default_memory_pool().used_bytes()
    with pytest.raises(optuna.TrialPruned):
        model.fit(*make_data(200, 3))
    assert cupy.cuda.get_current_stream().done
    assert PRUNED_ROUND <= machine.counters["graph_launches"] <= 2 * PRUNED_ROUND
    assert cupy.get_default_memory_pool().used_bytes() == used_bytes
