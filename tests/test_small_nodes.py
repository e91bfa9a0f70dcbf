"""On a CPU, a node that is searched straight from its rows gets the split that its histogram would give."""

import numpy as np
import pytest

from gpuboost import ForestRegressor
from gpuboost.exact.hashing import unshuffle, unshuffle_range
from gpuboost.kernels.cpu import small_nodes
from gpuboost.kernels.cpu.chunks import CHUNK_ROWS
from tests.support import CPU, classifier, make_data, regressor

DEEP = {"n_estimators": 3, "max_depth": None, "min_samples_leaf": 1, "categorical_features": [3, 4], "n_jobs": 2}
CASES = {
    "all features": {"l2_regularization": 0.0},
    "few features, with repeated rows": {"max_features": 0.1, "bootstrap": True, "l2_regularization": 0.0},
    "most features of half": {"max_features": 0.9, "max_features_per_tree": 0.5, "subsample": 0.7},
    "random splits": {"random_splits": 0.5, "max_features": 0.5},
    "constraints": {"monotonic_cst": {0: 1, 1: -1}, "l1_regularization": 0.01},
    "barred features": {"interaction_cst": [range(0, 90, 2), range(1, 9)], "max_features": 0.3},
    "leaf budget": {"max_leaf_nodes": 200, "min_samples_leaf": 3},
}


def make_table(n_classes):
    """It has more than two parts of dense features, and categories, gaps, shared packs, sparse features and ties."""
    X, y = make_data(n_rows=2500, n_features=90, n_classes=n_classes)
    X[::7, 1:4] = np.nan
    X[:, 3] = np.floor((X[:, 3] + 2) * 5)
    X[:, 4] = X[:, 3]
    X[:, 5:10] = X[:, 5:10] > 0
    X[:, 10:15] *= X[:, 10:15] > 1.9
    X[:, 60] = X[:, 0]
    return X, y


@pytest.mark.parametrize("parameters", CASES.values(), ids=CASES)
@pytest.mark.parametrize(("make_model", "n_classes"), [(regressor, 0), (classifier, 2)])
def test_trees_do_not_depend_on_which_nodes_are_small(make_model, n_classes, parameters, monkeypatch):
    X, y = make_table(n_classes)
    fingerprints = set()
    for small_count in (0, 20, CHUNK_ROWS):
        monkeypatch.setattr(small_nodes, "choose_small_count", lambda *_, count=small_count: count)
        model = make_model(**DEEP | parameters).fit(X, y)
        fingerprints.add(model.fingerprint_)
    assert model.tree_table()["depth"].max() > 10
    assert len(fingerprints) == 1


def test_forest_widens_the_draws_of_small_nodes(monkeypatch):
    X, y = make_table(n_classes=0)
    X[:, 15:80] = X[:, 15:80] > 0  # Deep down, a node often draws only features that are constant in it.
    fingerprints = set()
    for small_count in (0, CHUNK_ROWS):
        monkeypatch.setattr(small_nodes, "choose_small_count", lambda *_, count=small_count: count)
        fingerprints.add(ForestRegressor(n_estimators=2, max_features=2, **CPU).fit(X, y).fingerprint_)
    assert len(fingerprints) == 1


def test_range_of_places_is_unshuffled_as_each_place_is():
    indices = np.empty(7, np.int64)
    unshuffle_range(12345, 3, 11, indices)
    assert indices.tolist() == [unshuffle(12345, place, 11) for place in range(3, 10)]
