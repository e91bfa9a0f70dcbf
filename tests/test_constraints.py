"""Monotone and interaction constraints hold on every kernel set, and L1 gives the best stump there is."""

import itertools

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuboost import losses
from tests.support import classifier, fit_everywhere, is_spared, make_data, model_for, on_each_kernel_set, regressor
from tests.test_agreement import PARAMETERS

LOSSES = st.sampled_from(["squared_error", "log_loss", "absolute_error", "huber", losses.Quantile([0.2, 0.8])])
N_COLUMNS = 5
CATEGORICAL_COLUMN = 4  # The columns before it are numeric.


def fit_constrained(parameters, loss, **constraints):
    """A model on which all kernel sets agree, and its training features."""
    n_classes = 2 if loss == "log_loss" else 0
    X, y = make_data(250, N_COLUMNS, n_classes, seed=parameters["random_state"], missing=0.1)
    X[:, CATEGORICAL_COLUMN] = np.floor(X[:, CATEGORICAL_COLUMN] * 2)
    model = model_for(n_classes, **parameters, **constraints, loss=loss, categorical_features=[CATEGORICAL_COLUMN])
    return fit_everywhere(model, X, y, is_costly=is_spared(parameters)), X


@settings(max_examples=50)
@given(
    parameters=PARAMETERS,
    loss=LOSSES,
    directions=st.lists(st.sampled_from([1, -1, 0]), min_size=4, max_size=4),
    l1=st.sampled_from([0, 0.5]),
)
def test_predictions_are_monotone_for_every_input(parameters, loss, directions, l1):
    """A score changes only at thresholds, so moving a column through all of them sees every change."""
    model, X = fit_constrained(parameters, loss, monotonic_cst=[*directions, 0], l1_regularization=l1)
    predict_scores = model.decision_function if loss == "log_loss" else model.predict
    thresholds = np.unique(model.model_.forest.nodes["threshold"])
    grid = np.concatenate([[-np.inf], thresholds, [np.inf]])
    n_rows = 40
    for column in np.flatnonzero(directions):
        probes = np.repeat(X[:n_rows], len(grid), axis=0)
        probes[:, column] = np.tile(grid, n_rows)
        scores = predict_scores(probes).reshape(n_rows, len(grid), -1)
        changes = np.diff(scores, axis=1)
        assert (changes * directions[column] >= 0).all()


@pytest.mark.parametrize(("loss", "slope"), [("squared_error", 1), ("absolute_error", 0)])
@pytest.mark.parametrize("direction", [1, -1])
@pytest.mark.parametrize("of_missing", [-5.0, 5.0])
def test_missing_values_split_off_alone_at_either_end(of_missing, direction, loss, slope):
    """The absolute error refits its leaves. Its gradients are only signs, so one tree cannot find a slope as well."""
    x = np.tile([-np.inf, 1, 2, np.nan], 10)[:, None]
    y = np.tile([0, slope * direction, 2 * slope * direction, of_missing], 10)
    model = regressor(loss=loss, monotonic_cst=[direction], n_estimators=1, learning_rate=1.0, l2_regularization=0.0)
    model = fit_everywhere(model, x, y, is_costly=True)
    np.testing.assert_allclose(model.predict(x), y, atol=1e-6)
    np.testing.assert_allclose(model.predict([[np.inf]]), 2 * slope * direction, atol=1e-6)
    np.testing.assert_allclose(model.shap_values(x)[:, 0], y - y.mean(), atol=1e-6)
    np.testing.assert_allclose(model.coordinate_functions()[0].missing, of_missing - y.mean(), atol=1e-6)


@pytest.mark.parametrize("max_features_per_tree", [1.0, 0.95])
def test_additive_trees_grow_fully_however_few_columns_a_node_draws(max_features_per_tree):
    """There are more columns than a block has GPU threads, and more categorical ones than a round draws."""
    n_columns = 300
    X = np.random.default_rng(0).integers(0, 16, (200, n_columns))  # More labels would get further features.
    model = regressor(
        interaction_cst=[[column] for column in range(n_columns)],
        max_features=0.01,
        max_features_per_tree=max_features_per_tree,
        categorical_features=list(range(10, n_columns)),
        category_smoothing=0.0,
        n_estimators=1,
        max_depth=2,
        min_samples_leaf=1,
        l2_regularization=0.0,
    )
    model = fit_everywhere(model, X, X.sum(axis=1), is_costly=True)
    table = model.tree_table()
    assert len(table["node"]) == 7
    assert len(columns_on_paths(table)) == 1


def columns_on_paths(table):
    """From a `tree_table`, the distinct sets of columns that are split on between a root and a node."""
    columns_above = {}
    for tree, node, left, column in zip(table["tree"], table["node"], table["left"], table["feature"], strict=True):
        is_split = left > 0
        if is_split:
            columns = columns_above.get((tree, node), frozenset()) | {column}
            columns_above[tree, left] = columns
            columns_above[tree, left + 1] = columns
    return set(columns_above.values())


@settings(max_examples=30)
@given(
    parameters=PARAMETERS,
    loss=LOSSES,
    interaction_sets=st.lists(st.sets(st.integers(0, N_COLUMNS - 1), max_size=3), max_size=3),
    n_empty_sets=st.sampled_from([0, 40]),
)
def test_columns_interact_only_within_a_set(parameters, loss, interaction_sets, n_empty_sets):
    """Forty empty sets in front push the real ones into the second word of a feature's mask."""
    empty_sets = [[]] * n_empty_sets
    model, _ = fit_constrained(parameters, loss, interaction_cst=empty_sets + interaction_sets)
    unlisted_columns = set(range(N_COLUMNS)).difference(*interaction_sets)
    allowed_sets = [*interaction_sets, unlisted_columns]
    for columns in columns_on_paths(model.tree_table()):
        assert any(columns <= allowed for allowed in allowed_sets)


@pytest.mark.parametrize("loss", ["squared_error", "absolute_error"])
def test_true_constraints_by_name_cost_nothing(loss):
    X, _ = make_data(2000, 3)
    frame = pd.DataFrame(X, columns=["a", "b", "c"])
    a, b, c = X.T
    y = 100 * (np.exp(a / 2) * (3 - b) + np.abs(c))
    model = regressor(
        loss=loss, n_estimators=200, learning_rate=0.1, monotonic_cst={"a": 1, "b": -1}, interaction_cst=[["a", "b"]]
    )
    model.fit(frame, y)
    assert model.score(frame, y) > 0.99
    assert frozenset({0, 1}) in columns_on_paths(model.tree_table())


def best_l1_stump(X, y, l1, l2, min_samples_leaf):
    """The predictions of the best stump from scores of 0, by trying every split."""

    def shrunken_sum(targets):
        return np.sign(targets.sum()) * max(abs(targets.sum()) - l1, 0)

    def leaf_value(targets):
        return shrunken_sum(targets) / (len(targets) + l2)

    def loss_reduction(targets):
        return shrunken_sum(targets) ** 2 / (len(targets) + l2)

    def loss_reduction_of_children(goes_left):
        return loss_reduction(y[goes_left]) + loss_reduction(y[~goes_left])

    allowed_splits = []
    for column, threshold in itertools.product(range(X.shape[1]), X.ravel()):
        goes_left = X[:, column] <= threshold
        if min_samples_leaf <= goes_left.sum() <= len(y) - min_samples_leaf:
            allowed_splits.append(goes_left)
    goes_left = max(allowed_splits, key=loss_reduction_of_children)
    if loss_reduction_of_children(goes_left) <= loss_reduction(y):
        return leaf_value(y)
    return np.where(goes_left, leaf_value(y[goes_left]), leaf_value(y[~goes_left]))


@on_each_kernel_set
@pytest.mark.parametrize("l1", [3.0, 40.0, 1e4])
def test_l1_stump_is_the_best_of_all(l1, kernel_set):
    X, y = make_data(100, 3)
    model = regressor(**kernel_set, n_estimators=1, max_depth=1, learning_rate=1, init="zero", l1_regularization=l1)
    expected = best_l1_stump(X, y, l1, model.l2_regularization, model.min_samples_leaf)
    np.testing.assert_allclose(model.fit(X, y).predict(X), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"monotonic_cst": [1]}, "1 entries for 2 columns"),
        ({"monotonic_cst": {"size": 2}}, "-1, 0 or 1 for 'size'"),
        ({"monotonic_cst": {"Size": 1}}, "monotonic_cst.*no column 'Size'"),
        ({"monotonic_cst": {"wood": 1}}, "'wood'.*no order"),
        ({"monotonic_cst": {"size": 1}}, "at most two classes"),
        ({"interaction_cst": ["size", "wood"]}, "list of groups"),
        ({"interaction_cst": [[0, 2]]}, "interaction_cst.*no column 2"),
    ],
)
def test_bad_constraints(parameters, message):
    with pytest.raises(ValueError, match=message):
        classifier(**parameters).fit({"size": [1, 2, 3], "wood": ["ash", "oak", "ash"]}, [0, 1, 2])
