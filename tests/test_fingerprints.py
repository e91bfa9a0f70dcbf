"""Stored results, so that a change in any bit is deliberate, and shows on any other machine.

After a deliberate change, run `python -m tests.test_fingerprints` and say why in CHANGELOG.md.
"""

import hashlib
import json

import numpy as np
import pytest

from gpuboost import BoostingClassifier, BoostingRanker, BoostingRegressor, BoostingSurvival
from tests.support import CPU, PLAIN, ROOT, classifier, make_data, on_each_kernel_set, regressor
from tests.test_saving import make_table

STORED = ROOT / "tests/stored/fingerprints.json"
X, Y = make_data(800, 8, missing=0.05)
GRADES = np.digitize(Y, [1, 2, 3])
CASES = {
    "squared error": (regressor(), X, Y, {}),
    "best first, float32": (regressor(max_depth=None, max_leaf_nodes=12), X.astype(np.float32), Y, {}),
    "logistic, weighted": (classifier(), X, GRADES > 1, {"sample_weight": GRADES / 7}),
    "softmax, sampled": (classifier(subsample=0.7, bootstrap=True, max_features=0.5), X, GRADES, {}),
    "table": (classifier(), *make_table(), {}),
    "defaults": (BoostingRegressor(n_estimators=4), X, Y, {}),
    "defaults, two classes": (BoostingClassifier(n_estimators=4), X, GRADES > 1, {}),
    "tweedie, monotone": (regressor(loss="tweedie", monotonic_cst={0: 1}), X, np.abs(Y), {"offset": GRADES / 9}),
    "huber": (regressor(loss="huber"), X, Y, {}),
    "survival": (BoostingSurvival(**PLAIN), X, Y, {"event": GRADES != 1}),
    "ranking": (BoostingRanker(**PLAIN), X, GRADES, {"qid": np.arange(800) // 40}),
}


def results(name, kernel_set):
    model, features, target, options = CASES[name]
    model.set_params(**kernel_set).fit(features, target, **options)
    outputs = [getattr(model, "predict_proba", model.predict)(features), *model.history_["train"].values()]
    outputs.append(model.shap_values(features[:20]))
    return [model.fingerprint_, hashlib.sha256(b"".join(each.tobytes() for each in outputs)).hexdigest()]


@on_each_kernel_set
@pytest.mark.parametrize("name", CASES)
def test_results_are_the_stored_ones(name, kernel_set):
    assert results(name, kernel_set) == json.loads(STORED.read_text(encoding="utf-8"))[name]


if __name__ == "__main__":
    STORED.write_text(json.dumps({name: results(name, CPU) for name in CASES}, indent=1) + "\n", encoding="utf-8")
