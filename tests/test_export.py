"""Exports are run in their own runtimes, and must predict there what the estimator predicts."""

import json
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import lightgbm
import numpy as np
import onnx
import onnxruntime
import pytest
import treelite
from sklearn.base import is_classifier

from gpuboost import BoostingRanker, BoostingSurvival, ForestClassifier, ForestRegressor
from gpuboost.export.to_lightgbm import to_lightgbm
from gpuboost.export.to_onnx import to_onnx, to_onnx_of_columns
from gpuboost.export.to_treelite import to_treelite
from gpuboost.losses import Focal
from gpuboost.losses.links import Link
from tests.support import CPU, PLAIN, classifier, has_statistics, make_data, regressor, telling_labels
from tests.test_losses import EveryOperation

N_ROWS = 900
NUMERIC_COLUMNS = [0, 3]
UNSEEN_LABEL = 999
EXTREME_VALUES = [np.inf, -np.inf, 0.0, -0.0, 1e-35, -1e-35, 5e-324, 1e308]
FOREST = CPU | {"n_estimators": 4, "categorical_features": [1, 2, 4]}
OPTIONS = {"categorical_features": [1, 2, 4], "category_smoothing": 0}


def make_mixed_data():
    """Numbers and labels, with a target that makes the trees split missing values off in both."""
    X, y = make_data(N_ROWS, 5, missing=0.1)
    X[:, 1] = np.floor(X[:, 1] * 60)  # enough labels to fill most words of a set
    X[:, 2] = np.floor(X[:, 2] * 2)  # a few labels
    y += 3 * np.isnan(X[:, 3]) + 3 * np.isnan(X[:, 2]) + 4  # The constant makes it positive, which some losses need.
    X[:, 4] = telling_labels(y, 320)
    return X, y


X, Y = make_mixed_data()
GRADES = np.digitize(Y, [5, 7])
LABELS = np.column_stack([Y > 6, GRADES == 1])
FITS = {
    "squared": lambda: regressor(**OPTIONS).fit(X, Y),
    "lone leaves": lambda: regressor(min_split_gain=1e9).fit(X, Y),
    "two outputs": lambda: regressor(**OPTIONS).fit(X, np.column_stack([Y, Y * Y])),
    "poisson": lambda: regressor(**OPTIONS, loss="poisson").fit(X, Y),
    "two poisson outputs": lambda: regressor(loss="poisson").fit(X, np.column_stack([Y, Y * Y])),
    "own loss": lambda: regressor(**OPTIONS, loss=EveryOperation()).fit(X, Y),
    # These levels are so close that their raw scores cross.
    "quantiles": lambda: regressor(**OPTIONS, loss="quantile", quantile=[0.49, 0.5, 0.51]).fit(X, Y),
    "calibrated quantile": lambda: regressor(loss="quantile", quantile=0.9).fit(X, Y, X_val=X, y_val=Y + 1),
    "logistic": lambda: classifier(**OPTIONS).fit(X, Y > 6),
    "exponential": lambda: classifier(**OPTIONS, loss="exponential").fit(X, Y > 6),
    "focal": lambda: classifier(loss=Focal(2.0), kernels="portable").fit(X, Y > 6),
    "three classes": lambda: classifier(**OPTIONS).fit(X, GRADES),
    "several labels": lambda: classifier(loss="exponential", kernels="portable").fit(X, LABELS),
    "forest": lambda: ForestRegressor(**FOREST).fit(X, Y),
    "forest of two classes": lambda: ForestClassifier(**FOREST).fit(X, Y > 6),
    "forest of three classes": lambda: ForestClassifier(**FOREST).fit(X, GRADES),
    "forest of labels": lambda: ForestClassifier(**FOREST).fit(X, LABELS),
    "ranker": lambda: BoostingRanker(**PLAIN).fit(X, GRADES, qid=np.arange(N_ROWS) // 9),
    "survival": lambda: BoostingSurvival(**PLAIN).fit(X, np.abs(Y)),
}
REFUSED_BY_TREELITE = {"quantiles": "cannot sort", "forest of three classes": "cannot divide"}
REFUSED_BY_LIGHTGBM = REFUSED_BY_TREELITE | {"two poisson outputs": "exponential .* of several outputs"}


@cache
def fitted(name):
    return FITS[name]()


class Case(NamedTuple):
    name: str
    model: object
    rows: np.ndarray
    encoded_rows: np.ndarray
    predictions: np.ndarray  # [row, output or class]


def awkward_rows(model):
    """The training rows, of which many are moved onto or just beside the model's thresholds, or get unseen labels."""
    rows = X.copy()
    moved_rows = rows[300:]
    table = model.tree_table()
    for column in NUMERIC_COLUMNS:
        thresholds = np.append(table["threshold"][table["feature"] == column], -np.inf)
        just_above = np.nextafter(thresholds, np.inf)
        just_below = np.nextafter(thresholds, -np.inf)
        moved_rows[:, column] = np.resize(np.concatenate([thresholds, just_above, just_below]), len(moved_rows))
    rows[:300:3, 0] = np.resize(EXTREME_VALUES, 100)
    rows[::7, 2] = UNSEEN_LABEL
    rows[::11, 4] = UNSEEN_LABEL
    return rows


@pytest.fixture(scope="module", params=FITS)
def case(request):
    model = fitted(request.param)
    rows = awkward_rows(model)
    if hasattr(model, "predict_proba"):
        predictions = model.predict_proba(rows)
    else:
        predictions = model.predict(rows)
    return Case(request.param, model, rows, model.encode(rows), predictions.reshape(N_ROWS, -1))


def test_onnx(case):
    exported = case.model.to_onnx()
    onnx.checker.check_model(exported, full_check=True)
    session = onnxruntime.InferenceSession(exported.SerializeToString(), providers=["CPUExecutionProvider"])
    (predictions,) = session.run(["prediction"], {"X": case.encoded_rows})
    np.testing.assert_allclose(predictions, case.predictions, rtol=1e-9, atol=1e-9)


def test_onnx_of_columns(case):
    exported = case.model.to_onnx(inputs="columns")
    onnx.checker.check_model(exported, full_check=True)
    session = onnxruntime.InferenceSession(exported.SerializeToString(), providers=["CPUExecutionProvider"])
    predictions, _, *labels = session.run(None, {f"x{column}": values for column, values in enumerate(case.rows.T)})
    np.testing.assert_allclose(predictions, case.predictions, rtol=1e-9, atol=1e-9)
    if is_classifier(case.model):
        np.testing.assert_array_equal(labels[0], case.model.predict(case.rows), strict=True)


def test_lightgbm(case):
    if case.name in REFUSED_BY_LIGHTGBM:
        with pytest.raises(ValueError, match=REFUSED_BY_LIGHTGBM[case.name]):
            case.model.to_lightgbm()
        return
    booster = case.model.to_lightgbm()
    for each in (booster, lightgbm.Booster(model_str=booster.model_to_string())):
        predictions = each.predict(case.encoded_rows).reshape(N_ROWS, -1)
        width = predictions.shape[1]  # Of two classes, LightGBM gives only the second's probability.
        np.testing.assert_allclose(predictions, case.predictions[:, -width:], rtol=1e-9, atol=1e-9)
    assert len(booster.dump_model()["tree_info"]) == case.model.model_.forest.n_trees


def test_treelite(case):
    if case.name in REFUSED_BY_TREELITE:
        with pytest.raises(ValueError, match=REFUSED_BY_TREELITE[case.name]):
            case.model.to_treelite()
        return
    predictions = treelite.gtil.predict(case.model.to_treelite(), case.encoded_rows).reshape(N_ROWS, -1)
    # Of two classes, Treelite gives only the second's probability.
    width = predictions.shape[1]
    np.testing.assert_allclose(predictions, case.predictions[:, -width:], rtol=1e-6, atol=1e-6)


@dataclass(frozen=True)
class LinkWithNewField(Link):
    shift: float = 1.0


@pytest.mark.parametrize("export", [to_lightgbm, to_onnx, to_onnx_of_columns, to_treelite])
@pytest.mark.parametrize(
    ("name", "link"),
    [
        ("squared", Link("cube")),
        ("squared", Link("log", sorts_outputs=True)),
        ("squared", LinkWithNewField()),
        ("logistic", Link("identity", gives_classes=True)),
        ("three classes", Link("logit", gives_classes=True, score_factor=2.0)),
    ],
)
def test_unknown_link_is_refused(export, name, link):
    model = replace(fitted(name).model_, link=link)
    with pytest.raises(ValueError, match=f"name='{link.name}'.* cannot be exported"):
        export(model)


def test_mean_and_spread():
    model = regressor(loss="normal", offset_column=0, kernels="portable").fit(np.nan_to_num(X), Y)
    rows = np.nan_to_num(X[:50])
    mean, std = model.predict(rows, return_std=True)
    session = onnxruntime.InferenceSession(model.to_onnx().SerializeToString(), providers=["CPUExecutionProvider"])
    outputs = session.run(["prediction", "std"], {"X": model.encode(rows)})
    np.testing.assert_allclose(np.hstack(outputs), np.column_stack([mean, std]))

    model.set_params(offset_column=None).fit(X, Y)
    mean, std = model.predict(rows, return_std=True)
    scores = np.column_stack([mean, np.log(std)])
    np.testing.assert_allclose(model.to_lightgbm().predict(rows), scores, rtol=0, atol=1e-9)
    np.testing.assert_allclose(treelite.gtil.predict(model.to_treelite(), rows)[:, :, 0], scores, rtol=0, atol=1e-6)


def test_metadata_is_enough_to_encode_labels():
    model = fitted("three classes")
    assert has_statistics(model)
    metadata = json.loads(model.to_onnx().metadata_props[0].value)
    rows = X[:50]
    features = []
    for description in metadata["features"]:
        values = rows[:, description["column"]]
        if "numbers" in description:
            number_of_label = dict(description["numbers"])
            values = [number_of_label.get(label, description["other"]) for label in values]
        features.append(np.array(values, float))  # None becomes NaN.
    np.testing.assert_array_equal(np.column_stack(features), model.encode(rows))
