"""Agreement between kernel sets does not show that they are right, so each faces an exhaustive search."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests import oracle
from tests.support import KERNEL_SETS, make_data, model_for, on_each_kernel_set, regressor


def assert_same_tree(X, y, weight, depth, leaves, min_leaf=1, l2=0, min_gain=0, min_weight=0):
    limits = {
        "max_depth": depth,
        "max_leaves": leaves,
        "min_leaf": min_leaf,
        "min_gain": min_gain,
        "min_weight": min_weight,
    }
    nodes = oracle.exact_tree(X, y, weight, l2, **limits)
    expected = [nodes[path] for path in sorted(nodes, key=lambda path: (len(path), path))]
    for kernel_set in KERNEL_SETS.values():
        model = regressor(
            **kernel_set,
            n_estimators=1,
            init="zero",
            max_depth=depth,
            max_leaf_nodes=leaves,
            min_samples_leaf=min_leaf,
            l2_regularization=l2,
            min_split_gain=min_gain,
            min_child_weight=min_weight,
        ).fit(X, y, sample_weight=weight)
        reached = model.apply(X)[:, 0]
        assert model.model_.forest.nodes["feature"].tolist() == [
            -1 if feature is None else feature for _, feature in expected
        ]
        for node, (rows, feature) in enumerate(expected):
            assert np.flatnonzero(reached == node).tolist() == (rows if feature is None else [])


@settings(max_examples=60)
@given(
    seed=st.integers(0, 10_000),
    n_rows=st.sampled_from([40, 12]),
    depth=st.sampled_from([None, 2, 4]),
    leaves=st.sampled_from([None, 2, 3, 6, 11]),
    min_leaf=st.sampled_from([1, 3]),
    l2=st.sampled_from([0, 2]),
    min_gain=st.sampled_from([0, 0.77]),
    min_weight=st.sampled_from([0, 4]),
    heaviest=st.sampled_from([1, 3]),
)
def test_first_tree_with_true_ties(seed, n_rows, heaviest, **limits):
    rng = np.random.default_rng(seed)
    X = rng.choice([0, 1, 2, 3, np.nan], (n_rows, 3), p=[0.3, 0.2, 0.2, 0.2, 0.1])
    X = np.c_[X, 3 - X[:, 0], X[:, 1]]
    assert_same_tree(X, rng.integers(-2, 3, n_rows), rng.integers(1, heaviest + 1, n_rows), **limits)


def test_tie_between_features_goes_to_the_lowest():
    x = np.arange(8.0)
    for first in (0, 5, 33):
        X = np.c_[np.zeros((8, first)), np.tile(np.c_[-x, x], 20)]
        assert_same_tree(X, (x > 2).astype(int), np.ones(8), depth=1, leaves=None)


@pytest.mark.parametrize("n_values", [4, 60])
def test_tie_between_bins_goes_to_the_lowest(n_values):
    y = np.r_[5, np.zeros(n_values - 2), 5].astype(int)
    assert_same_tree(np.arange(n_values, dtype=float)[:, None], y, np.ones(n_values), depth=1, leaves=None)


def test_tie_for_missing_values_sends_them_right():
    assert_same_tree(np.array([[0.0], [1], [np.nan]]), np.array([-1, 1, 0]), np.ones(3), depth=1, leaves=None)


@pytest.mark.parametrize("leaves", range(2, 9))
def test_tie_between_nodes_goes_to_the_shallowest_then_the_left(leaves):
    X = np.array([[row >> 2, row >> 1 & 1, row & 1] for row in range(8)], float)
    assert_same_tree(X, (X @ [16, 4, 1]).astype(int), np.ones(8), depth=None, leaves=leaves)


def test_child_that_outgains_its_parent_waits_for_it():
    """Ranking nodes by gain alone would take the hidden interaction's children before their parent."""
    X = np.array([[row >> 3, row >> 2 & 1, row >> 1 & 1, row & 1] for row in range(16)], float)
    y = np.where(X[:, 0], 100 + 8 * X[:, 1] + 4 * X[:, 2], 20 * (X[:, 1] != X[:, 2]) + X[:, 1])
    for leaves in range(3, 9):
        assert_same_tree(X, y.astype(int), np.ones(16), depth=None, leaves=leaves)


@on_each_kernel_set
@pytest.mark.parametrize(
    ("loss", "n_classes"), [("squared_error", 0), ("log_loss", 2), ("exponential", 2), ("log_loss", 3)]
)
def test_rounds_of_each_loss(loss, n_classes, kernel_set):
    X, y = make_data(70, 3, n_classes, seed=3, missing=0.1)
    weight = np.random.default_rng(0).uniform(1, 3, len(y))
    if n_classes:
        start = np.log(np.bincount(y, weight) / weight.sum())
        start = start if n_classes > 2 else np.diff(start) / (2 if loss == "exponential" else 1)
    else:
        start = [np.average(y, weights=weight)]
    limits = {"max_depth": 3, "max_leaves": 5, "min_leaf": 5}
    expected = oracle.boost(X, y, weight, loss, start, n_rounds=3, rate=0.3, l2=1.0, max_step=1.2, **limits)
    model = model_for(
        n_classes, **kernel_set, loss=loss, n_estimators=3, max_depth=3, max_leaf_nodes=5, max_delta_step=1.2
    )
    model.fit(X, y, sample_weight=weight)
    scores = model.decision_function(X) if n_classes else model.predict(X)
    np.testing.assert_allclose(scores.reshape(expected.shape), expected, atol=2e-6)
