"""Exports are run in their own runtimes."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
import treelite

from gpuboost import BoostingRanker, BoostingSurvival
from tests.support import PLAIN, classifier, make_data, regressor
from tests.test_losses import EveryOperation

X, Y = make_data(900, 5, missing=0.1)
X[:, 1], X[:, 2], X[:, 4] = np.floor(X[:, 1] * 60), np.floor(X[:, 2] * 2), np.arange(900) % 300
Y += 3 * np.isnan(X[:, 3]) + 3 * np.isnan(X[:, 2]) + 4
OPTIONS = {"categorical_features": [1, 2, 4], "category_smoothing": 0}
GRADES = np.digitize(Y, [5, 7])
FITS = {
    "squared": lambda: regressor(**OPTIONS).fit(X, Y),
    "lone leaves": lambda: regressor(min_split_gain=1e9).fit(X, Y),
    "two outputs": lambda: regressor(**OPTIONS).fit(X, np.c_[Y, Y * Y]),
    "poisson": lambda: regressor(**OPTIONS, loss="poisson").fit(X, Y),
    "own loss": lambda: regressor(**OPTIONS, loss=EveryOperation()).fit(X, Y),
    "quantiles": lambda: regressor(**OPTIONS, loss="quantile", quantile=[0.49, 0.5, 0.51]).fit(X, Y),
    "logistic": lambda: classifier(**OPTIONS).fit(X, Y > 6),
    "exponential": lambda: classifier(**OPTIONS, loss="exponential").fit(X, Y > 6),
    "three classes": lambda: classifier(**OPTIONS).fit(X, GRADES),
    "ranker": lambda: BoostingRanker(**PLAIN).fit(X, GRADES, qid=np.arange(900) // 9),
    "survival": lambda: BoostingSurvival(**PLAIN).fit(X, Y),
}


@pytest.fixture(scope="module", params=FITS)
def case(request):
    """A model, rows at and beside its thresholds or with unseen labels, and what it predicts for them."""
    model, probes = FITS[request.param](), X.copy()
    table = model.tree_table()
    for column in (0, 3):
        cuts = np.r_[table["threshold"][table["feature"] == column], -np.inf]
        probes[300:, column] = np.resize(np.r_[cuts, np.nextafter(cuts, np.inf), np.nextafter(cuts, -np.inf)], 600)
    probes[::7, 2] = probes[::11, 4] = 999
    return (
        request.param,
        model,
        model.encode(probes),
        getattr(model, "predict_proba", model.predict)(probes).reshape(900, -1),
    )


def test_onnx(case):
    _, model, matrix, expected = case
    exported = model.to_onnx()
    onnx.checker.check_model(exported, full_check=True)
    session = onnxruntime.InferenceSession(exported.SerializeToString(), providers=["CPUExecutionProvider"])
    np.testing.assert_allclose(session.run(["prediction"], {"X": matrix})[0], expected, rtol=1e-9, atol=1e-9)


def test_treelite(case):
    name, model, matrix, expected = case
    if name == "quantiles":
        with pytest.raises(ValueError, match="cannot sort"):
            model.to_treelite()
        return
    found = treelite.gtil.predict(model.to_treelite(), matrix).reshape(900, -1)
    np.testing.assert_allclose(found, expected[:, -found.shape[1] :], rtol=1e-6, atol=1e-6)


def test_metadata_is_enough_to_encode_labels():
    model = FITS["three classes"]()
    features = json.loads(model.to_onnx().metadata_props[0].value)["features"]
    columns = [
        [dict(each["numbers"]).get(value, np.nan) if "numbers" in each else value for value in X[:50, each["column"]]]
        for each in features
    ]
    np.testing.assert_array_equal(np.transpose(columns), model.encode(X[:50]))
