import itertools

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuboost import losses
from tests.support import classifier, fit_everywhere, make_data, on_each_kernel_set, regressor
from tests.test_agreement import PARAMETERS

LOSSES = st.sampled_from(["squared_error", "log_loss", "absolute_error", "huber", losses.Quantile([0.2, 0.8])])


def fit(parameters, loss, **constraints):
    X, y = make_data(250, 5, 2 * (loss == "log_loss"), seed=parameters["random_state"], missing=0.1)
    X[:, 4] = np.floor(X[:, 4] * 2)
    model = (classifier if loss == "log_loss" else regressor)(
        **parameters, **constraints, loss=loss, categorical_features=[4]
    )
    return fit_everywhere(model, X, y), X


@settings(max_examples=50)
@given(PARAMETERS, LOSSES, st.lists(st.sampled_from([1, -1, 0]), min_size=4, max_size=4), st.sampled_from([0, 0.5]))
def test_predictions_are_monotone_for_every_input(parameters, loss, directions, l1):
    model, X = fit(parameters, loss, monotonic_cst=[*directions, 0], l1_regularization=l1)
    grid = np.r_[-np.inf, np.unique(model.model_.forest.nodes["threshold"]), np.inf]
    for column in np.flatnonzero(directions):
        probes = np.repeat(X[:40], len(grid), axis=0)
        probes[:, column] = np.tile(grid, 40)
        scores = getattr(model, "decision_function", model.predict)(probes).reshape(40, len(grid), -1)
        assert (np.diff(scores, axis=1) * directions[column] >= 0).all()


def paths(table):
    """The set of columns on the way to each node."""
    used = {}
    for tree, node, left, column in zip(table["tree"], table["node"], table["left"], table["feature"], strict=True):
        if left > 0:
            used[tree, left] = used[tree, left + 1] = used.get((tree, node), frozenset()) | {column}
    return set(used.values())


@settings(max_examples=30)
@given(PARAMETERS, LOSSES, st.lists(st.sets(st.integers(0, 4), max_size=3), max_size=3), st.sampled_from([0, 40]))
def test_columns_interact_only_within_a_group(parameters, loss, groups, padding):
    model, _ = fit(parameters, loss, interaction_cst=[[]] * padding + groups)
    allowed = [*groups, set(range(5)).difference(*groups)]
    assert all(any(path <= group for group in allowed) for path in paths(model.tree_table()))


@pytest.mark.parametrize("loss", ["squared_error", "absolute_error"])
def test_true_constraints_by_name_cost_nothing(loss):
    X, _ = make_data(2000, 3)
    frame, y = pd.DataFrame(X, columns=["a", "b", "c"]), 100 * (np.exp(X[:, 0] / 2) * (3 - X[:, 1]) + np.abs(X[:, 2]))
    model = regressor(
        loss=loss, n_estimators=200, learning_rate=0.1, monotonic_cst={"a": 1, "b": -1}, interaction_cst=[["a", "b"]]
    ).fit(frame, y)
    assert model.score(frame, y) > 0.99
    assert frozenset({0, 1}) in paths(model.tree_table())


@on_each_kernel_set
@pytest.mark.parametrize("l1", [3.0, 40.0, 1e4])
def test_l1_stump_is_the_best_of_all(l1, kernel_set):
    X, y = make_data(100, 3)

    def leaf(values):
        total = np.sign(values.sum()) * max(abs(values.sum()) - l1, 0)
        return total / (len(values) + 1), total**2 / (len(values) + 1)

    sides = [X[:, column] <= value for column, value in itertools.product(range(3), X.ravel())]
    best = max((each for each in sides if 5 <= each.sum() <= 95), key=lambda each: leaf(y[each])[1] + leaf(y[~each])[1])
    splits = leaf(y[best])[1] + leaf(y[~best])[1] > leaf(y)[1]
    expected = np.where(best, leaf(y[best])[0], leaf(y[~best])[0]) if splits else leaf(y)[0]
    model = regressor(**kernel_set, n_estimators=1, max_depth=1, learning_rate=1, init="zero", l1_regularization=l1)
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
