"""`random_splits` and `depth_spread` draw what the docs say. test_oracle.py checks whole trees, draw by draw."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

import gpuboost
from gpuboost.engine import self_check
from gpuboost.kernels import loading
from gpuboost.kernels.records import unpack_sets
from gpuboost.model.forest import LEAF
from tests.support import ROOT, classifier, fit_everywhere, make_data, regressor

# The rate is so low that each round meets the same residuals, and only its draws differ.
STUMPS = {
    "n_estimators": 600,
    "learning_rate": 1e-9,
    "max_depth": 1,
    "min_samples_leaf": 1,
    "l2_regularization": 0,
    "random_splits": 1.0,
}


def splits_of(model):
    nodes = model.model_.forest.nodes
    return nodes[nodes["feature"] != LEAF]


def tree_depths(model):
    forest = model.model_.forest
    return np.maximum.reduceat(forest.depth, forest.starts[:-1])


def assert_uniform(draws, expected_values):
    counts = Counter(draws)
    assert sorted(counts) == expected_values
    mean_count = len(draws) / len(counts)
    assert all(abs(count - mean_count) < 4 * np.sqrt(mean_count) for count in counts.values())


@pytest.mark.parametrize(("n_missing", "thresholds"), [(0, [0.5, 1.5, 2.5]), (2, [0.5, 1.5, 2.5, np.inf])])
def test_thresholds_are_uniform_and_missing_values_take_their_better_side(n_missing, thresholds):
    x = np.array([0, 0, 0, 0, 0, 1, 2, 3] + [np.nan] * n_missing)
    splits = splits_of(regressor(**STUMPS).fit(x[:, None], np.nan_to_num(x, nan=-1)))
    assert len(splits) == STUMPS["n_estimators"]
    assert_uniform(splits["threshold"].tolist(), thresholds)
    if n_missing:
        assert splits["missing_left"].tolist() == np.isfinite(splits["threshold"]).tolist()


def test_thresholds_spread_over_a_nodes_gaps():
    """The root parts off the rows with the values 2 and 6, so the bins of all other values are empty there."""
    x = np.array([2, 6, *range(10)])
    is_apart = np.arange(len(x)) < 2
    model = regressor(**STUMPS | {"max_depth": 2}).fit(np.column_stack([is_apart, x]), is_apart * (100 + x))
    splits = splits_of(model)
    forest = model.model_.forest
    is_on_flag = forest.nodes["feature"][forest.depth == 0] == 0
    assert is_on_flag.all()
    assert_uniform(splits["threshold"][splits["feature"] == 1].tolist(), [2.5, 3.5, 4.5, 5.5])


def test_categories_are_cut_anywhere_in_their_order():
    labels = np.repeat(np.arange(4), 5)
    y = np.array([3.0, 0.0, 2.0, 1.0])[labels]
    model = regressor(**STUMPS, categorical_features=[0], category_smoothing=0).fit(labels[:, None], y)
    goes_left = unpack_sets(model.model_.forest.sets)[:, :4]
    assert_uniform([tuple(np.flatnonzero(row)) for row in goes_left], [(0,), (0, 2), (0, 2, 3)])


def test_share_of_nodes():
    x = np.arange(200.0)
    splits = splits_of(regressor(**STUMPS | {"random_splits": 0.3}).fit(x[:, None], x >= 100))
    assert np.mean(splits["threshold"] != 99.5) == pytest.approx(0.3, abs=0.06)


def test_flags_offer_their_one_split():
    X, y = make_data(200, 4)
    flags = (X > 0).astype(float)
    flags[flags[:, 2] == 0, 2] = np.nan
    best, random = (regressor(random_splits=share, categorical_features=[1]).fit(flags, y) for share in (0, 1))
    assert random.fingerprint_ == best.fingerprint_


@pytest.mark.parametrize(("max_depth", "depth_spread"), [(4, 2), (2, 3)])
def test_depths_are_uniform_and_at_least_one(max_depth, depth_spread):
    X, y = make_data(200, 3)
    model = regressor(n_estimators=300, learning_rate=1e-9, max_depth=max_depth, depth_spread=depth_spread)
    depths = tree_depths(model.fit(X, y))
    limits = np.maximum(max_depth - np.arange(depth_spread + 1), 1)
    assert np.bincount(depths) / len(depths) == pytest.approx(np.bincount(limits) / len(limits), abs=0.09)


def test_spread_counts_from_the_given_depth_under_a_leaf_budget():
    """Three leaves allow only two levels. So only the limit 1 binds, which is one draw in six."""
    X, y = make_data(200, 3)
    shared = {"n_estimators": 30, "learning_rate": 1e-9, "max_depth": 6, "depth_spread": 5}
    limits = tree_depths(regressor(**shared).fit(X, y))
    assert set(limits) == {1, 2, 3, 4, 5, 6}
    assert tree_depths(regressor(**shared, max_leaf_nodes=3).fit(X, y)).tolist() == np.minimum(limits, 2).tolist()


def test_kernel_sets_agree_and_a_rounds_trees_share_their_depth():
    X, y = make_data(200, 4, n_classes=3, missing=0.1)
    X[:, 3] = np.rint(2 * X[:, 0])
    model = classifier(n_estimators=4, max_depth=3, depth_spread=2, random_splits=0.5, categorical_features=[3])
    depths = tree_depths(fit_everywhere(model, X, y, is_costly=True)).reshape(-1, 3)
    assert (depths == depths[:, :1]).all()
    assert len(set(depths[:, 0])) > 1


def test_warm_start_goes_on_with_the_same_draws():
    X, y = make_data(200, 3)
    model = regressor(n_estimators=8, depth_spread=3, random_splits=0.5, warm_start=True)
    expected = model.fit(X, y).fingerprint_
    resumed = regressor(**model.get_params() | {"n_estimators": 3}).fit(X, y)
    assert resumed.set_params(n_estimators=8).fit(X, y).fingerprint_ == expected


@pytest.mark.parametrize("no_limit", [{"max_depth": None}, {"max_depth": "auto", "max_leaf_nodes": 4}])
def test_spread_needs_a_depth_limit(no_limit):
    X, y = make_data(50, 3)
    with pytest.raises(ValueError, match="depth_spread=1 is taken off max_depth"):
        regressor(**no_limit, depth_spread=1).fit(X, y)

    model = regressor(n_estimators=1, depth_spread=1, warm_start=True).fit(X, y)
    model.set_params(**no_limit, n_estimators=2, depth_spread="auto").fit(X, y)
    assert model.parameters_["depth_spread"] == 0


def test_file_without_these_parameters_has_their_defaults():
    model = gpuboost.load(ROOT / "tests/stored/format_1/poisson.gpuboost")
    assert (model.random_splits, model.depth_spread) == ("auto", "auto")


@pytest.mark.parametrize("change", [{"random_splits": 0.0}, {"random_splits": 1.0}, {"depth_spread": 0}])
def test_self_check_depends_on_the_draws(change, monkeypatch):
    def fit_trees():
        return self_check.tiny_fit(loading.numpy_kernels(), self_check.Variant())["trees"]

    usual = fit_trees()
    monkeypatch.setattr(self_check, "PARAMETERS", replace(self_check.PARAMETERS, **change))
    assert fit_trees() != usual
