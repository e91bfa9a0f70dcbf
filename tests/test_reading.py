"""Importance, partial dependence, coordinate functions and the tree table, each against an independent calculation."""

import itertools

import array_api_strict
import cupy
import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import GradientBoostingRegressor
from sklearn.inspection import partial_dependence

from tests.support import KERNEL_SETS, make_data, model_for, regressor

N_ROWS = 900


def make_frame(n_classes):
    """Numbers ("a", "c"), few labels ("b"), enough labels for target statistics ("shop"), dates, and a constant."""
    X, y = make_data(N_ROWS, 3, n_classes, missing=0.05)
    frame = pd.DataFrame({"a": X[:, 0], "b": pd.cut(X[:, 1], 5), "c": X[:, 2], "unused": 1.0})
    frame["shop"] = [None if np.isnan(value) else f"s{int(value * 80)}" for value in X[:, 0]]
    frame["day"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(np.round(X[:, 1] * 9), "D")
    return frame, y


def raw_scores(model, X):
    if hasattr(model, "decision_function"):
        return model.decision_function(X)
    return model.predict(X)


def fit_ours_and_scikit_learns(X, y, max_depth):
    parameters = {"n_estimators": 10, "learning_rate": 0.3, "max_depth": max_depth, "min_samples_leaf": 20}
    ours = regressor(**parameters, l2_regularization=0).fit(X, y)
    theirs = GradientBoostingRegressor(**parameters).fit(X, y)
    return ours, theirs


def test_importance_agrees_with_scikit_learn():
    X, y = make_data(200, 4, dtype=np.float32)
    ours, theirs = fit_ours_and_scikit_learns(X, y, max_depth=3)
    np.testing.assert_allclose(ours.feature_importances_, theirs.feature_importances_, atol=1e-6)


def test_traversal_agrees_with_scikit_learn():
    """The trees are stumps, since deeper down the two libraries place a threshold differently within a gap."""
    X, y = make_data(200, 4, dtype=np.float32)
    ours, theirs = fit_ours_and_scikit_learns(X, y, max_depth=1)
    grid = X[:20, 0]
    expected = partial_dependence(theirs, X, [0], method="brute", custom_values={0: grid})["average"][0]
    np.testing.assert_allclose(ours.partial_dependence(0, grid).values, expected, atol=1e-6)


def test_model_without_splits():
    y = np.arange(30)
    model = regressor().fit(np.zeros((30, 2)), y)
    assert model.feature_importances_.tolist() == [0, 0]
    assert model.partial_dependence((0, 1)).values.tolist() == [[y.mean()]]
    assert model.coordinate_functions().intercept == y.mean()


def weighted_walk(table, node, fixed_values):
    """Friedman's mean below a row of the tree table, with some columns fixed, as {column: value}."""
    if table["left"][node] < 0:
        return table["value"][node]
    root = node - table["node"][node]
    left = root + table["left"][node]
    right = root + table["right"][node]

    column = table["feature"][node]
    if column not in fixed_values:
        total = sum(table["count"][child] * weighted_walk(table, child, fixed_values) for child in (left, right))
        return total / table["count"][node]

    value = fixed_values[column]
    if np.isnan(value):
        goes_left = table["missing_left"][node]
    else:
        goes_left = value <= table["threshold"][node]
    return weighted_walk(table, left if goes_left else right, fixed_values)


def test_traversal_is_friedmans_weighted_walk():
    model = regressor(init="zero").fit(*make_data(missing=0.1))
    table = model.tree_table()
    roots = np.flatnonzero(table["node"] == 0)
    grids = ([-1, 0.2, np.nan], [-0.5, 1.5])
    expected = []
    for first, second in itertools.product(*grids):
        expected.append(sum(weighted_walk(table, root, {2: first, 0: second}) for root in roots))
    np.testing.assert_allclose(model.partial_dependence((2, 0), grids).values.ravel(), expected)


def two_values_and_missing(column):
    return [*column.dropna()[:2], None]


@pytest.mark.parametrize("n_classes", [0, 3])
@pytest.mark.parametrize("pair", [("a", "b"), ("shop", "day")])
def test_average_over_rows_is_the_mean_prediction(pair, n_classes):
    X, y = make_frame(n_classes)
    model = model_for(n_classes).fit(X, y)
    grids = [two_values_and_missing(X[name]) for name in pair]
    result = model.partial_dependence(pair, grids, X)
    for (i, first), (j, second) in itertools.product(enumerate(grids[0]), enumerate(grids[1])):
        changed = X.assign(**{pair[0]: [first] * len(X), pair[1]: [second] * len(X)})
        if second is not None:
            changed = changed.astype({"b": str})  # The model knows the intervals of "b" by their text.
        np.testing.assert_allclose(result.values[i, j], raw_scores(model, changed).mean(axis=0))


@pytest.mark.parametrize("n_classes", [0, 3])
@pytest.mark.parametrize("pair", [("a", "b"), ("shop", "day")])
def test_average_over_rows_has_the_same_bytes_everywhere(pair, n_classes, monkeypatch):
    X, y = make_frame(n_classes)
    model = model_for(n_classes).fit(X, y)
    grids = [two_values_and_missing(X[name]) for name in pair]
    expected = model.partial_dependence(pair, grids, X).values
    monkeypatch.setattr("gpuboost.engine.devices.GPU_BATCH_SECONDS", 0)  # Even so few rows then go to the GPU.
    for kernel_set in KERNEL_SETS.values():
        model.set_params(**kernel_set)
        assert model.partial_dependence(pair, grids, X).values.tobytes() == expected.tobytes()


def test_default_grids_are_in_the_users_terms():
    X, y = make_frame(0)
    model = regressor().fit(X, y)
    assert set(model.partial_dependence("b").grid) == {str(interval) for interval in X["b"].dropna()}
    assert set(model.partial_dependence("day").grid) == set(X["day"].dropna().to_numpy())
    with pytest.raises(ValueError, match="no column 'z'"):
        model.partial_dependence("z")


@pytest.mark.parametrize("n_classes", [0, 2, 3])
def test_coordinate_functions_sum_to_the_prediction(n_classes):
    X, y = make_frame(n_classes)
    model = model_for(n_classes, n_estimators=60, max_depth=1, max_features=0.3).fit(X, y)
    functions = model.coordinate_functions()
    parts = [function(X[function.feature]) for function in functions]
    np.testing.assert_allclose(functions.intercept + sum(parts), raw_scores(model, X), atol=1e-12)
    np.testing.assert_allclose(parts[0].mean(axis=0), 0, atol=1e-12)
    assert not functions["unused"].values.any()

    # Looking values up in a function's table gives what calling it does.
    function = functions["a"]
    present = X["a"].dropna()
    steps = np.searchsorted(function.thresholds, present)
    np.testing.assert_allclose(function.values[steps], function(present))


def test_interactions_point_to_partial_dependence():
    model = regressor().fit(*make_data())
    with pytest.raises(ValueError, match=r"interactions, such as between \d and \d,.*partial_dependence"):
        model.coordinate_functions()


@pytest.mark.parametrize("n_splits", [1, 2, 3])
def test_d_splits_give_no_interaction_among_more_than_d_features(n_splits):
    corners = np.array(list(itertools.product([0, 1], repeat=5)), float)
    y = np.random.default_rng(0).normal(size=len(corners))
    model = regressor(n_estimators=200, max_leaf_nodes=n_splits + 1, max_depth=None, min_samples_leaf=1).fit(corners, y)

    # Each corner of the cube also stands for a set of features, whose Walsh coefficient is their interaction.
    walsh_matrix = (-1) ** (corners @ corners.T)
    interactions = np.abs(walsh_matrix @ model.predict(corners))
    set_sizes = corners.sum(axis=1)
    assert interactions[set_sizes > n_splits].max() < 1e-12
    assert interactions[set_sizes == n_splits].max() > 0.1


def goes_left_in_table(node, row):
    """What a reader of the tree table would conclude for one of its splits."""
    value = row[node["feature_name"]]
    if pd.isna(value):
        return node["missing_left"]
    if node["left_categories"] is None:
        return value <= node["threshold"]
    return str(value) in node["left_categories"]


def test_tree_table_is_the_model():
    """Following the table by hand leads each row to the leaves that `apply` gives."""
    X, y = make_frame(3)
    X = X[["a", "b", "c"]]
    model = model_for(3).fit(X, y)
    table = pd.DataFrame(model.tree_table()).set_index(["tree", "node"])
    for row, leaves in zip(X[:25].to_dict("records"), model.apply(X[:25]), strict=True):
        for tree, leaf in enumerate(leaves):
            node = table.loc[tree, 0]
            while node["left"] >= 0:
                side = "left" if goes_left_in_table(node, row) else "right"
                node = table.loc[tree, node[side]]
            assert node.name == (tree, leaf)
    leaves_of_first_tree = table.loc[0].query("left < 0")
    assert leaves_of_first_tree["count"].sum() == N_ROWS


@pytest.mark.parametrize("as_array", [cupy.asarray, array_api_strict.asarray], ids=["cupy", "strict"])
def test_grid_may_be_an_array_of_any_library(as_array):
    model = regressor().fit(*make_data())
    grid = np.array([-1.0, 0.0, 1.5])
    single = model.partial_dependence(0, as_array(grid))
    assert single.grid.tobytes() == grid.tobytes()
    assert single.values.tobytes() == model.partial_dependence(0, grid).values.tobytes()

    expected = model.partial_dependence((0, 1), (grid, grid)).values.tobytes()
    mixed_pair = (as_array(grid), grid)
    pair_as_one_array = as_array(np.stack([grid, grid]))
    assert model.partial_dependence((0, 1), mixed_pair).values.tobytes() == expected
    assert model.partial_dependence((0, 1), pair_as_one_array).values.tobytes() == expected
