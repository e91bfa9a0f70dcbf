"""What the LightGBM export must get right besides the links, which test_export.py has."""

import json

import lightgbm
import numpy as np
import pandas as pd
import pytest
import shap

from gpuboost.export.near_zero import OUTSIDE, ZONE
from tests.support import classifier, has_statistics, make_data, regressor, telling_labels

X, Y = make_data(600, 4, missing=0.1)
X[:, 3] = np.floor(X[:, 3] * 3)
Y += np.nan_to_num(X[:, 3] % 2, nan=1.0)
WEIGHT = np.exp(2 * np.sin(np.arange(len(Y))))
WITH_RARE_LABELS = np.column_stack([X[:, :3], np.floor(telling_labels(Y, 300) ** 2 / 450)])
OPTIONS = {"categorical_features": [3], "category_smoothing": 0}


def assert_predicts_alike(model, rows):
    np.testing.assert_allclose(model.to_lightgbm().predict(model.encode(rows)), model.predict(rows), rtol=0, atol=1e-9)


def assert_explains_alike(model, rows, atol=1e-9):
    """By shap and by LightGBM itself."""
    booster = model.to_lightgbm()
    matrix = model.encode(rows)
    n_rows, n_features = matrix.shape
    expected = model.shap_values(rows).reshape(n_rows, n_features, -1)

    explainer = shap.TreeExplainer(booster)
    if model.model_.n_outputs == 1:  # shap first finds it from the dumped trees, and later asks LightGBM.
        np.testing.assert_allclose(explainer.expected_value, model.expected_value_, atol=atol)
    np.testing.assert_allclose(explainer(matrix).values.reshape(expected.shape), expected, rtol=0, atol=atol)
    np.testing.assert_allclose(explainer.expected_value, model.expected_value_, atol=atol)
    contributions = booster.predict(matrix, pred_contrib=True).reshape(n_rows, -1, n_features + 1)
    np.testing.assert_allclose(contributions[:, :, :-1].transpose(0, 2, 1), expected, rtol=0, atol=atol)


# SHAP values


@pytest.mark.parametrize("weight", [None, np.ceil(WEIGHT)], ids=["no weights", "whole weights"])
def test_shap_values(weight):
    assert_explains_alike(regressor(**OPTIONS).fit(X, Y, weight), X[:50])


@pytest.mark.parametrize("unit", [1e-9, 1.0, 1e12])
def test_shap_values_with_covers_that_are_no_counts(unit):
    assert_explains_alike(regressor(**OPTIONS).fit(X, Y, unit * WEIGHT), X[:50], atol=1e-7)


@pytest.mark.parametrize("target", [Y > 2, np.digitize(Y, [1, 3])], ids=["two classes", "three classes"])
def test_shap_values_of_classes(target):
    assert_explains_alike(classifier(**OPTIONS).fit(X, target), X[:50])


def test_shap_values_with_trees_of_one_leaf():
    model = regressor(min_split_gain=40.0, n_estimators=8).fit(X, Y)
    assert model.model_.forest.sizes[0] > 1 == model.model_.forest.sizes[-1]
    assert_explains_alike(model, X[:50])


def test_shap_values_with_many_common_labels():
    rows = np.column_stack([X[:, :3], telling_labels(Y, 25)])
    model = regressor(categorical_features=[3]).fit(rows, Y)
    rows[::9, 3] = 99
    assert_explains_alike(model, rows[:50])


def test_shap_values_of_derived_features_add_up():
    rows = WITH_RARE_LABELS
    model = regressor(categorical_features=[3], summed_columns=[0, 1]).fit(rows, Y)
    assert has_statistics(model)
    booster = model.to_lightgbm()
    assert {"x3_statistic", "x3_count", "x0_plus_x1", "x0_minus_x1"} < set(booster.feature_name())
    assert_predicts_alike(model, rows)
    contributions = booster.predict(model.encode(rows), pred_contrib=True)
    np.testing.assert_allclose(contributions[:, -1], model.expected_value_, atol=1e-9)
    np.testing.assert_allclose(contributions.sum(axis=1), model.predict(rows), atol=1e-9)


def test_shap_values_of_derived_features_sum_to_their_columns_at_depth_two():
    """With three or more features on a path, it matters that we take those of one column for one player."""
    rows = WITH_RARE_LABELS
    model = regressor(categorical_features=[3], max_depth=2).fit(rows, Y)
    contributions = model.to_lightgbm().predict(model.encode(rows), pred_contrib=True)[:, :-1]
    assert contributions[:, 4:].any()
    by_column = np.column_stack([contributions[:, :3], contributions[:, 3:].sum(axis=1)])
    np.testing.assert_allclose(by_column, model.shap_values(rows), atol=1e-9)


# Numbers near zero


@pytest.mark.parametrize("values", [[-1, 1], [0, 1e-40, 1], [-1, -1e-40, 0], [-ZONE, 0, ZONE], [1, 2 * ZONE, 0]])
def test_numbers_near_zero(values):
    rows = np.tile(values, 10)[:, None]
    model = regressor().fit(rows, np.arange(len(rows)) % len(values))
    magnitudes = np.array([0, 5e-324, 5e-41, 1e-40, 2.0**-126, 1e-35, ZONE, OUTSIDE, 1e-30])
    assert_predicts_alike(model, np.concatenate([magnitudes, -magnitudes])[:, None])


def test_encode_moves_only_what_lightgbm_would_misread():
    rows = np.tile([[-1.0, 1], [1, 1], [1, 2]], (10, 1))
    model = regressor().fit(rows, rows.sum(axis=1))
    assert model.encode([[1e-40, 1e-40], [-1e-40, 0]]).tolist() == [[OUTSIDE, 1e-40], [-1e-40, 0]]


def test_several_splits_near_zero_are_refused():
    model = regressor().fit({"p": np.tile([1e-60, 1e-50, 1e-40], 10)}, np.tile([0, 1, 2], 10))
    with pytest.raises(ValueError, match="column 'p' is split at 5e-51 and at 5e-41"):
        model.to_lightgbm()


# What else carries over


def test_counts_weights_and_gains():
    model = regressor(**OPTIONS).fit(X, Y)
    booster = model.to_lightgbm()
    ours = pd.DataFrame(model.tree_table()).sort_values(["tree", "depth", "count", "weight", "gain"])
    theirs = booster.trees_to_dataframe().sort_values(["tree_index", "node_depth", "count", "weight", "split_gain"])
    assert theirs["count"].tolist() == ours["count"].tolist()
    np.testing.assert_allclose(theirs["weight"], ours["weight"])
    gains = booster.feature_importance("gain")
    np.testing.assert_allclose(gains / gains.sum(), model.feature_importances_, atol=1e-6)
    np.testing.assert_allclose(booster.predict(model.encode(X), num_iteration=2), model.predict(X, n_estimators=2))


def test_names_cannot_corrupt_the_text(tmp_path):
    name_of_column = {
        "a b": "a_b_2",
        "a_b": "a_b",
        'x,"y"\\': "x__y__",
        "two\nTree=0\r\0": "two_Tree_0__",
        "größe[m²]": "größe_m²_",
        "": "x5",
        7: "7",
    }
    frame = pd.DataFrame(make_data(100, len(name_of_column))[0], columns=list(name_of_column))
    model = regressor().fit(frame, frame.sum(axis=1))
    model.to_lightgbm().save_model(tmp_path / "model.txt")
    booster = lightgbm.Booster(model_file=tmp_path / "model.txt")
    assert booster.feature_name() == list(name_of_column.values())
    assert json.loads(json.dumps(booster.dump_model()))["feature_names"] == booster.feature_name()
    np.testing.assert_allclose(booster.predict(model.encode(frame)), model.predict(frame), atol=1e-9)


def test_a_frames_own_codes_are_not_taken_for_ours():
    frame = pd.DataFrame({"size": pd.Categorical(["small", "large"] * 20)})
    model = regressor().fit(frame, [0, 1] * 20)
    booster = model.to_lightgbm()
    with pytest.raises(ValueError, match="categorical_feature do not match"):
        booster.predict(frame[:1].astype(str).astype("category"))
    encoded = pd.DataFrame(model.encode(frame), columns=booster.feature_name())
    np.testing.assert_allclose(booster.predict(encoded), model.predict(frame), atol=1e-9)


def test_offset_column_is_refused():
    with pytest.raises(ValueError, match="LightGBM cannot add an offset_column"):
        regressor(offset_column=0).fit(np.nan_to_num(X), Y).to_lightgbm()
