"""What many tests share."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
from sklearn.base import clone, is_classifier

from gpuboost import BoostingClassifier, BoostingRegressor
from gpuboost.data.label_features import STATISTIC
from tests import standin
from tests.forks import run_in_fork

ON_STAND_IN = standin.machine.is_installed
ROOT = Path(__file__).parents[1]
PATIENCE_SECONDS = 900  # for any wait. Only a hang lasts so long, even with empty compiler caches on a busy machine.
KERNEL_SETS = {
    "portable": {"device": "cpu", "kernels": "portable"},
    "numba": {"device": "cpu", "kernels": "tuned"},
    "cuda": {"device": "cuda", "kernels": "tuned"},
    "portable on cupy": {"device": "cuda", "kernels": "portable"},
}
GPU_KERNEL_SETS = {name: choice for name, choice in KERNEL_SETS.items() if choice["device"] == "cuda"}
CPU = KERNEL_SETS["numba"]
on_each_kernel_set = pytest.mark.parametrize("kernel_set", KERNEL_SETS.values(), ids=KERNEL_SETS)
on_each_gpu_kernel_set = pytest.mark.parametrize("kernel_set", GPU_KERNEL_SETS.values(), ids=GPU_KERNEL_SETS)

# Every choice that is otherwise automatic, so that tests of one rule do not depend on the defaults.
PLAIN = CPU | {
    "n_estimators": 5,
    "learning_rate": 0.3,
    "max_depth": 4,
    "depth_spread": 0,
    "max_leaf_nodes": None,
    "min_samples_leaf": 5,
    "l2_regularization": 1.0,
    "subsample": 1.0,
    "random_splits": 0.0,
    "max_features": 1.0,
}


def regressor(**parameters):
    return BoostingRegressor(**PLAIN | parameters)


def classifier(**parameters):
    return BoostingClassifier(**PLAIN | parameters)


def model_for(n_classes, **parameters):
    return (classifier if n_classes else regressor)(**parameters)


def make_data(n_rows=600, n_features=6, n_classes=0, seed=0, missing=0.0, dtype=np.float64):
    """Made by exact operations from a generator's raw words, so it is equal on every machine."""
    words = np.random.PCG64(seed).random_raw((3, n_rows, max(n_features, 3)))
    uniform = (words >> 40) / 2.0**24
    X = uniform[0] * 4 - 2
    y = X[:, 0] * X[:, 1] + np.abs(X[:, 2]) + (X[:, 0] > 0.5) + uniform[1, :, 0]
    if n_classes:
        y = np.argsort(np.argsort(y, kind="stable")) * n_classes // n_rows
    return np.where(uniform[2] < missing, np.nan, X)[:, :n_features].astype(dtype), y


def telling_labels(y, n_labels):
    """A column of many labels that earns statistics, as each label's rows are on one side of the target's median."""
    order = np.argsort(y > np.median(y), kind="stable")
    return np.argsort(order) * n_labels // len(y)


def has_statistics(estimator):
    return any(feature.kind == STATISTIC for feature in estimator.model_.schema.label_features.values())


def outcome(model, X):
    """Everything about a fitted model that the promise covers, as bytes."""
    methods = ("predict_proba", "decision_function") if is_classifier(model) else ("predict",)
    found = {name: getattr(model, name)(X).tobytes() for name in methods if hasattr(model, name)}
    found |= {
        "fingerprint": model.fingerprint_,
        "trees": model.model_.forest.nodes.tobytes(),
        "covers": model.model_.forest.covers.tobytes(),
        "rounds": model.n_estimators_,
    }
    history = getattr(model, "history_", {})
    found |= {(part, name): values.tobytes() for part, each in history.items() for name, values in each.items()}
    if hasattr(model, "oob_prediction_"):
        found["out of bag"] = np.append(model.oob_prediction_, model.oob_score_).tobytes()
    if model.model_.is_calibrated:
        coverage = model.model_.calibration.highest_coverage * 0.9
        found |= {name: array.tobytes() for name, array in model.model_.calibration.arrays().items()}
        found["intervals"] = model.predict_interval(X, coverage).tobytes() if coverage > 0 else None
    return found


def assert_same_outcome(first, second):
    assert [key for key in first if first[key] != second[key]] == []


def fit_everywhere(model, X, y, *, is_costly=False, **options):
    """Fit on all kernel sets, check that they give the same bytes, and return the Numba fit.

    On the stand-in driver, the portable kernels on CuPy take ten times as long as all other sets together. So they run
    a costly fit only on a GPU: one with many nodes or rounds, or one of a property test's many examples.
    """
    fitted = {}
    for name, choice in KERNEL_SETS.items():
        if not (name == "portable on cupy" and is_costly and ON_STAND_IN):
            fitted[name] = clone(model).set_params(**choice).fit(X, y, **options)
    expected = outcome(fitted["portable"], X)
    for name, each in fitted.items():
        assert each.kernels_ == name.removesuffix(" on cupy")
        assert each.device_.startswith(KERNEL_SETS[name]["device"])
        assert_same_outcome(expected, outcome(each, X))
    return fitted["numba"]


def is_spared(parameters):
    """Whether a property test counts the example with these parameters as costly, which three in four are."""
    return parameters["random_state"] % 4 != 1


def run_python(code, with_gpu=False, is_fresh=True, **environment):
    """Run code in another interpreter and return what it printed. With `with_gpu` it has this one's GPU or stand-in.

    Without `is_fresh` it starts seconds sooner, with `forks.PRELOADED` imported and nothing else done. That serves
    unless the test is of what gets imported, or of variables that Python or those libraries read as they start.
    """
    preamble = "from tests import backend; backend.choose()\n" if with_gpu else ""
    code = preamble + textwrap.dedent(code)
    options = {"cwd": ROOT, "env": os.environ | environment, "timeout": PATIENCE_SECONDS}
    if is_fresh:
        done = subprocess.run([sys.executable, "-c", code], capture_output=True, encoding="utf-8", **options)
    else:
        done = run_in_fork(code, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout
