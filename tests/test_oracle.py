"""Agreement between kernel sets does not show that they are right, so each faces the exhaustive search of oracle.py."""

import functools
import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuboost.exact.hashing import (
    NODE_FEATURES,
    RANDOM_CUT,
    RANDOM_NODE,
    TREE_DEPTH,
    TREE_FEATURES,
    combine,
    derive_key,
    shuffle,
)
from gpuboost.model.forest import LEAF
from tests import oracle
from tests.support import KERNEL_SETS, make_data, model_for, on_each_kernel_set, regressor

STUMP = oracle.Rules(max_depth=1, max_leaf_nodes=None)


def hash_of_path(seed, path):
    """In the first tree."""
    return functools.reduce(combine, path, derive_key(seed, NODE_FEATURES, 0))


def assert_same_tree(X, y, rules, weight=None, draw=oracle.draw_all, offer=oracle.offer_all, **sampling):
    """On every kernel set, the first tree splits on the oracle's features, and its leaves have the oracle's rows."""
    if weight is None:
        weight = np.ones(len(y))
    nodes_by_path = oracle.exact_tree(X, y, weight, rules, draw, offer)
    breadth_first = sorted(nodes_by_path, key=lambda path: (len(path), path))
    nodes = [nodes_by_path[path] for path in breadth_first]
    expected_features = [LEAF if node.feature is None else node.feature for node in nodes]

    for kernel_set in KERNEL_SETS.values():
        model = regressor(**kernel_set, **rules._asdict() | sampling, n_estimators=1, init="zero")
        model.fit(X, y, sample_weight=weight)
        assert model.model_.forest.nodes["feature"].tolist() == expected_features
        leaf_of_row = model.apply(X)[:, 0]
        for number, node in enumerate(nodes):
            expected_rows = node.rows if node.feature is None else []
            assert np.flatnonzero(leaf_of_row == number).tolist() == expected_rows


def random_offer(seed, random_splits):
    def offer(path, feature, thresholds):
        path_hash = hash_of_path(seed, path)
        is_random = derive_key(path_hash, RANDOM_NODE, 0) / 2**32 < random_splits
        if not (is_random and thresholds):
            return thresholds
        return [thresholds[derive_key(path_hash, RANDOM_CUT, feature) % len(thresholds)]]

    return offer


def all_bit_patterns(n_bits):
    """A row for each number below 2**n_bits, with a feature for each bit, the highest first."""
    return np.array(list(itertools.product([0.0, 1.0], repeat=n_bits)))


@settings(max_examples=60)
@given(
    seed=st.integers(0, 10_000),
    n_rows=st.sampled_from([40, 12]),
    max_depth=st.sampled_from([None, 2, 4]),
    max_leaf_nodes=st.sampled_from([None, 2, 3, 6, 11]),
    min_samples_leaf=st.sampled_from([1, 3]),
    l2_regularization=st.sampled_from([0, 2]),
    min_split_gain=st.sampled_from([0, 0.77]),
    min_child_weight=st.sampled_from([0, 4]),
    max_weight=st.sampled_from([1, 3]),
    random_splits=st.sampled_from([0, 0, 0.5, 1]),
    depth_spread=st.sampled_from([0, 0, 2]),
)
def test_first_tree_with_true_ties(seed, n_rows, max_weight, random_splits, depth_spread, **rules):
    """Few distinct values, and a mirror image and a copy of a feature, make many splits exactly as good as others."""
    rng = np.random.default_rng(seed)
    drawn = rng.choice([0, 1, 2, 3, np.nan], (n_rows, 3), p=[0.3, 0.2, 0.2, 0.2, 0.1])
    mirror_image = 3 - drawn[:, 0]
    copy = drawn[:, 1]
    X = np.column_stack([drawn, mirror_image, copy])
    y = rng.integers(-2, 3, n_rows)
    weight = rng.integers(1, max_weight + 1, n_rows)
    sampling = {"random_state": seed, "random_splits": random_splits}
    if rules["max_depth"] is not None:
        sampling |= {"max_depth": rules["max_depth"], "depth_spread": depth_spread}
        levels_off = derive_key(seed, TREE_DEPTH, 0) % (depth_spread + 1)
        rules["max_depth"] = max(rules["max_depth"] - levels_off, 1)
    assert_same_tree(X, y, oracle.Rules(**rules), weight, offer=random_offer(seed, random_splits), **sampling)


def test_random_splits_under_constraints():
    """The many values leave gaps in the deeper nodes, and fill several of a GPU's runs of bins."""
    rng = np.random.default_rng(0)
    X = np.where(rng.random((120, 4)) < 0.15, np.nan, rng.integers(0, 70, (120, 4)))
    y = np.nan_to_num(X[:, 0], nan=-40) - np.nan_to_num(X[:, 1], nan=-40) + rng.integers(0, 60, len(X))
    rules = oracle.Rules(
        5,
        None,
        min_samples_leaf=2,
        min_split_gain=1e-3,
        monotonic_cst=[1, -1, 0, 0],
        interaction_cst=[[0, 1, 2], [0, 3]],
    )
    assert_same_tree(X, y, rules, offer=random_offer(3, 0.8), random_state=3, random_splits=0.8)


def test_tie_between_features_goes_to_the_lowest():
    """The constant features in front move the winner through the groups of features that the tuned kernels search."""
    x = np.arange(8.0)
    equally_good = np.tile(np.column_stack([-x, x]), 20)
    y = (x > 2).astype(int)
    for n_constant_features in (0, 5, 33):
        X = np.column_stack([np.zeros((len(x), n_constant_features)), equally_good])
        assert_same_tree(X, y, STUMP)


@pytest.mark.parametrize("n_values", [4, 60])
def test_tie_between_bins_goes_to_the_lowest(n_values):
    X = np.arange(n_values, dtype=float)[:, None]
    y = np.zeros(n_values, int)
    y[[0, -1]] = 5
    assert_same_tree(X, y, STUMP)


def test_tie_for_missing_values_sends_them_right():
    X = np.array([[0.0], [1.0], [np.nan]])
    y = np.array([-1, 1, 0])
    assert_same_tree(X, y, STUMP)


@pytest.mark.parametrize("max_leaf_nodes", range(2, 9))
def test_tie_between_nodes_goes_to_the_shallowest_then_the_left(max_leaf_nodes):
    X = all_bit_patterns(3)
    y = (X @ [16, 4, 1]).astype(int)
    assert_same_tree(X, y, oracle.Rules(max_depth=None, max_leaf_nodes=max_leaf_nodes))


def test_child_that_outgains_its_parent_waits_for_it():
    """Ranking nodes by gain alone would take the hidden interaction's children before their parent."""
    X = all_bit_patterns(4)
    additive = 100 + 8 * X[:, 1] + 4 * X[:, 2]
    hidden_interaction = 20 * (X[:, 1] != X[:, 2]) + X[:, 1]
    y = np.where(X[:, 0] == 1, additive, hidden_interaction).astype(int)
    for max_leaf_nodes in range(3, 9):
        assert_same_tree(X, y, oracle.Rules(max_depth=None, max_leaf_nodes=max_leaf_nodes))


@pytest.mark.parametrize(("n_tree_features", "n_node_features"), [(12, 3), (8, 2)])
def test_node_draws_the_first_allowed_features_of_its_shuffle(n_tree_features, n_node_features):
    n_features = 12
    seed = 4
    round_features = shuffle(derive_key(seed, TREE_FEATURES, 0), np.arange(n_tree_features), n_features)
    if n_tree_features == n_features:
        round_features = np.arange(n_features)

    def draw(path, allowed):
        places = shuffle(hash_of_path(seed, path), np.arange(n_tree_features), n_tree_features)
        shuffled = round_features[np.argsort(places)].tolist()
        return [feature for feature in shuffled if feature in allowed][:n_node_features]

    rng = np.random.default_rng(0)
    X = rng.integers(0, 5, (50, n_features)).astype(float)
    y = rng.integers(-50, 50, len(X))
    interaction_sets = [[0, 1, 2, 3, 4], [3, 4, 5, 6, 7], [7, 8, 9, 10, 11], [0, 11]]
    rules = oracle.Rules(max_depth=4, max_leaf_nodes=None, interaction_cst=interaction_sets)
    shares = {"max_features_per_tree": n_tree_features / n_features, "max_features": n_node_features / n_tree_features}
    assert_same_tree(X, y, rules, draw=draw, random_state=seed, **shares)


@on_each_kernel_set
def test_monotone_rounds_with_missing_values(kernel_set):
    """In each monotone feature, the missing values belong at the end that is opposite their bin."""
    X, noise = make_data(80, 3, seed=1, missing=0.25)
    y = np.nan_to_num(X[:, 0], nan=-6) + np.nan_to_num(-X[:, 1], nan=5) + noise / 2
    # Children at the same bound gain nothing, and the least gain keeps rounding from making a split of that.
    rules = oracle.Rules(4, None, min_samples_leaf=3, min_split_gain=1e-3, monotonic_cst=[1, -1, 0])
    weight = np.ones(len(y))
    expected = oracle.boost(X, y, weight, "squared_error", [0], rules, n_rounds=2, learning_rate=0.5, max_step=np.inf)
    model = regressor(**kernel_set, **rules._asdict(), n_estimators=2, learning_rate=0.5, init="zero").fit(X, y)
    np.testing.assert_allclose(model.predict(X), expected[:, 0], atol=2e-6)


def best_intercept(loss, y, weight):
    if loss == "squared_error":
        return [np.average(y, weights=weight)]
    log_shares = np.log(np.bincount(y, weight) / weight.sum())
    if len(log_shares) > 2:
        return log_shares
    log_odds = np.diff(log_shares)
    return log_odds / 2 if loss == "exponential" else log_odds


@on_each_kernel_set
@pytest.mark.parametrize(
    ("loss", "n_classes"), [("squared_error", 0), ("log_loss", 2), ("exponential", 2), ("log_loss", 3)]
)
def test_rounds_of_each_loss(loss, n_classes, kernel_set):
    X, y = make_data(70, 3, n_classes, seed=3, missing=0.1)
    weight = np.random.default_rng(0).uniform(1, 3, len(y))
    rules = oracle.Rules(max_depth=3, max_leaf_nodes=5, min_samples_leaf=5, l2_regularization=1.0)
    intercept = best_intercept(loss, y, weight)
    expected = oracle.boost(X, y, weight, loss, intercept, rules, n_rounds=3, learning_rate=0.3, max_step=1.2)

    model = model_for(n_classes, **kernel_set, loss=loss, n_estimators=3, learning_rate=0.3, max_delta_step=1.2)
    model.set_params(max_depth=rules.max_depth, max_leaf_nodes=rules.max_leaf_nodes)
    model.fit(X, y, sample_weight=weight)
    scores = model.decision_function(X) if n_classes else model.predict(X)
    np.testing.assert_allclose(scores.reshape(expected.shape), expected, atol=2e-6)
