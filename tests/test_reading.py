"""Importance, partial dependence, coordinate functions and the tree table."""

import itertools

import array_api_strict
import cupy
import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import GradientBoostingRegressor
from sklearn.inspection import partial_dependence

from tests.support import KERNEL_SETS, make_data, model_for, regressor


def make_frame(n_classes):
    X, y = make_data(900, 3, n_classes, missing=0.05)
    frame = pd.DataFrame({"a": X[:, 0], "b": pd.cut(X[:, 1], 5), "c": X[:, 2], "unused": 1.0})
    frame["shop"] = [f"s{int(value * 80)}" if value == value else None for value in X[:, 0]]
    frame["day"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(np.round(X[:, 1] * 9), "D")
    return frame, y


def raw(model, X):
    return getattr(model, "decision_function", model.predict)(X)


def test_importance_and_traversal_agree_with_scikit_learn():
    X, y = make_data(200, 4, dtype=np.float32)
    limits = {"n_estimators": 10, "learning_rate": 0.3, "max_depth": 3, "min_samples_leaf": 20}
    ours, theirs = regressor(**limits, l2_regularization=0).fit(X, y), GradientBoostingRegressor(**limits).fit(X, y)
    np.testing.assert_allclose(ours.feature_importances_, theirs.feature_importances_, atol=1e-6)
    limits["max_depth"] = 1  # deeper down, the two place a threshold differently within a gap
    ours, theirs = regressor(**limits, l2_regularization=0).fit(X, y), GradientBoostingRegressor(**limits).fit(X, y)
    expected = partial_dependence(theirs, X, [0], method="brute", custom_values={0: X[:20, 0]})["average"][0]
    np.testing.assert_allclose(ours.partial_dependence(0, X[:20, 0]).values, expected, atol=1e-6)


def test_model_without_splits():
    model = regressor().fit(np.zeros((30, 2)), np.arange(30))
    assert model.feature_importances_.tolist() == [0, 0]
    assert model.partial_dependence((0, 1)).values.tolist() == [[14.5]]
    assert model.coordinate_functions().intercept == 14.5


def walk(table, node, fixed):
    if table["left"][node] < 0:
        return table["value"][node]
    left = node - table["node"][node] + table["left"][node]
    if table["feature"][node] in fixed:
        value = fixed[table["feature"][node]]
        goes_left = table["missing_left"][node] if np.isnan(value) else value <= table["threshold"][node]
        return walk(table, left + (not goes_left), fixed)
    return sum(table["count"][child] * walk(table, child, fixed) for child in (left, left + 1)) / table["count"][node]


def test_traversal_is_friedmans_weighted_walk():
    model = regressor(init="zero").fit(*make_data(missing=0.1))
    table, grids = model.tree_table(), ([-1, 0.2, np.nan], [-0.5, 1.5])
    expected = [
        sum(walk(table, root, {2: first, 0: second}) for root in np.flatnonzero(table["node"] == 0))
        for first, second in itertools.product(*grids)
    ]
    np.testing.assert_allclose(model.partial_dependence((2, 0), grids).values.ravel(), expected)


@pytest.mark.parametrize("n_classes", [0, 3])
@pytest.mark.parametrize("pair", [("a", "b"), ("shop", "day")])
def test_average_over_rows_is_the_mean_prediction(pair, n_classes, monkeypatch):
    X, y = make_frame(n_classes)
    model = model_for(n_classes).fit(X, y)
    grids = [[*X[name].dropna()[:2], None] for name in pair]
    result = model.partial_dependence(pair, grids, X)
    for (i, first), (j, second) in itertools.product(*map(enumerate, grids)):
        changed = X.assign(**{pair[0]: [first] * len(X), pair[1]: [second] * len(X)})
        changed = changed.astype({"b": str}) if second is not None else changed
        np.testing.assert_allclose(result.values[i, j], raw(model, changed).mean(axis=0))
    monkeypatch.setattr("gpuboost.engine.devices.GPU_BATCH_SECONDS", 0)
    for choice in KERNEL_SETS.values():
        assert model.set_params(**choice).partial_dependence(pair, grids, X).values.tobytes() == result.values.tobytes()


def test_default_grids_are_in_the_users_terms():
    X, y = make_frame(0)
    model = regressor().fit(X, y)
    assert set(model.partial_dependence("b").grid) == set(map(str, X["b"].dropna()))
    assert set(model.partial_dependence("day").grid) == set(X["day"].dropna().to_numpy())
    with pytest.raises(ValueError, match="no column 'z'"):
        model.partial_dependence("z")


@pytest.mark.parametrize("n_classes", [0, 2, 3])
def test_coordinate_functions_sum_to_the_prediction(n_classes):
    X, y = make_frame(n_classes)
    model = model_for(n_classes, n_estimators=60, max_depth=1, max_features=0.3).fit(X, y)
    functions = model.coordinate_functions()
    parts = [function(X[function.feature]) for function in functions]
    np.testing.assert_allclose(functions.intercept + sum(parts), raw(model, X), atol=1e-12)
    steps = functions["a"]
    np.testing.assert_allclose(steps.values[np.searchsorted(steps.thresholds, X["a"].dropna())], steps(X["a"].dropna()))
    np.testing.assert_allclose(parts[0].mean(axis=0), 0, atol=1e-12)
    assert not functions["unused"].values.any()


def test_interactions_point_to_partial_dependence():
    with pytest.raises(ValueError, match=r"interactions.*partial_dependence"):
        regressor().fit(*make_data()).coordinate_functions()


@pytest.mark.parametrize("n_splits", [1, 2, 3])
def test_d_splits_give_no_interaction_among_more_than_d_features(n_splits):
    corners = np.array(list(itertools.product([0, 1], repeat=5)), float)
    y = np.random.default_rng(0).normal(size=32)
    model = regressor(n_estimators=200, max_leaf_nodes=n_splits + 1, max_depth=None, min_samples_leaf=1).fit(corners, y)
    # The Walsh coefficient of a set of features is their interaction.
    coefficients = np.abs((-1) ** (corners @ corners.T) @ model.predict(corners))
    assert coefficients[corners.sum(axis=1) > n_splits].max() < 1e-12
    assert coefficients[corners.sum(axis=1) == n_splits].max() > 0.1


def test_tree_table_is_the_model():
    X, y = make_frame(3)
    X = X[["a", "b", "c"]]
    model = model_for(3).fit(X, y)
    table = pd.DataFrame(model.tree_table()).set_index(["tree", "node"])
    for row, leaves in zip(X[:25].to_dict("records"), model.apply(X[:25]), strict=True):
        for tree, leaf in enumerate(leaves):
            node = table.loc[tree, 0]
            while node["left"] >= 0:
                value, labels = row[node["feature_name"]], node["left_categories"]
                left = (
                    node["missing_left"]
                    if pd.isna(value)
                    else value <= node["threshold"]
                    if labels is None
                    else str(value) in labels
                )
                node = table.loc[tree, node["left" if left else "right"]]
            assert node.name == (tree, leaf)
    assert table.loc[0].query("left < 0")["count"].sum() == 900


@pytest.mark.parametrize("place", [cupy.asarray, array_api_strict.asarray], ids=["cupy", "strict"])
def test_grid_may_be_an_array_of_any_library(place):
    model = regressor().fit(*make_data())
    grid = np.array([-1.0, 0.0, 1.5])
    single = model.partial_dependence(0, place(grid))
    assert single.grid.tobytes() == grid.tobytes()
    assert single.values.tobytes() == model.partial_dependence(0, grid).values.tobytes()
    expected = model.partial_dependence((0, 1), (grid, grid)).values.tobytes()
    assert model.partial_dependence((0, 1), (place(grid), grid)).values.tobytes() == expected
    assert model.partial_dependence((0, 1), place(np.stack([grid, grid]))).values.tobytes() == expected
