"""Stored results, so that a change in any bit is deliberate, and shows on any other machine.

For each fit below, tests/stored/fingerprints.json holds the model's fingerprint and a hash of its outputs.
After a deliberate change, run `python -m tests.test_fingerprints` and say why in CHANGELOG.md.
"""

import hashlib
import json

import numpy as np
import pytest

from gpuboost import BoostingClassifier, BoostingRanker, BoostingRegressor, BoostingSurvival
from tests.support import CPU, PLAIN, ROOT, classifier, make_data, on_each_kernel_set, regressor
from tests.test_saving import make_table

STORED_PATH = ROOT / "tests/stored/fingerprints.json"
N_EXPLAINED_ROWS = 20
ROWS_PER_QUERY = 40

X, Y = make_data(n_rows=800, n_features=8, missing=0.05)
GRADES = np.digitize(Y, [1, 2, 3])  # from 0 to 3
TABLE, TABLE_LABELS = make_table()

# Each has an estimator, the features, the target, and the other arguments of `fit`.
FITS = {
    "squared error": (regressor(), X, Y, {}),
    "best first, float32": (regressor(max_depth=None, max_leaf_nodes=12), X.astype(np.float32), Y, {}),
    "logistic, weighted": (classifier(), X, GRADES > 1, {"sample_weight": GRADES / 7}),
    "softmax, sampled": (classifier(subsample=0.7, bootstrap=True, max_features=0.5), X, GRADES, {}),
    "table": (classifier(), TABLE, TABLE_LABELS, {}),
    "defaults": (BoostingRegressor(n_estimators=4), X, Y, {}),
    "defaults, two classes": (BoostingClassifier(n_estimators=4), X, GRADES > 1, {}),
    "tweedie, monotone": (regressor(loss="tweedie", monotonic_cst={0: 1}), X, np.abs(Y), {"offset": GRADES / 9}),
    "huber": (regressor(loss="huber"), X, Y, {}),
    "survival": (BoostingSurvival(**PLAIN), X, Y + 5, {"event": GRADES != 1}),
    "ranking": (BoostingRanker(**PLAIN), X, GRADES, {"qid": np.arange(len(X)) // ROWS_PER_QUERY}),
}


def hash_outputs(model, features):
    """One SHA-256 of a fitted model's predictions, training metrics and SHAP values."""
    digest = hashlib.sha256()
    predict = getattr(model, "predict_proba", model.predict)
    digest.update(predict(features).tobytes())
    for metric_values in model.history_["train"].values():
        digest.update(metric_values.tobytes())
    digest.update(model.shap_values(features[:N_EXPLAINED_ROWS]).tobytes())
    return digest.hexdigest()


def compute_results(name, kernel_set):
    """A fit's entry in the stored file."""
    model, features, target, fit_arguments = FITS[name]
    model.set_params(**kernel_set)
    model.fit(features, target, **fit_arguments)
    return [model.fingerprint_, hash_outputs(model, features)]


@on_each_kernel_set
@pytest.mark.parametrize("name", FITS)
def test_results_are_the_stored_ones(name, kernel_set):
    stored = json.loads(STORED_PATH.read_text(encoding="utf-8"))
    assert compute_results(name, kernel_set) == stored[name]


def store_results():
    results = {name: compute_results(name, CPU) for name in FITS}
    STORED_PATH.write_text(json.dumps(results, indent=1) + "\n", encoding="utf-8")


if __name__ == "__main__":
    store_results()
