"""SHAP interaction values: against Shapley's definition, against the shap library, and between the kernel sets."""

import itertools
import math
from types import SimpleNamespace

import array_api_strict
import cupy
import numpy as np
import pandas as pd
import psutil
import pytest
import shap
from scipy.sparse import csr_array

from gpuboost import BoostingRegressorCV, ForestClassifier
from gpuboost.explain import interactions, shapley
from gpuboost.kernels.arrays import to_host
from tests.support import CPU, classifier, has_statistics, make_data, regressor
from tests.test_reading import make_frame
from tests.test_shap import goes_left, tree_for_shap_library
from tests.test_sparse import WIDE, spread_out, taking_at_most, widened
from tests.test_sparse import X as NARROW_X
from tests.test_sparse import Y as NARROW_Y

X, Y = make_data(300, 5, missing=0.1)


@pytest.fixture(scope="module")
def three_classes():
    return classifier(n_estimators=2, max_depth=3).fit(X, np.digitize(Y, [1, 2]))


def columns_of_feature(schema, feature):
    """A player is the set of columns that a feature comes from."""
    return frozenset({int(schema.column_of_feature[feature]), int(schema.last_column_of_feature[feature])})


def expectation(model, node, row, known_players):
    """The mean value below a node, given only some players of an encoded row."""
    forest = model.forest
    if forest.is_leaf[node]:
        return forest.nodes["value"][node]
    left = forest.left[node]
    if columns_of_feature(model.schema, forest.nodes["feature"][node]) in known_players:
        return expectation(model, left if goes_left(forest, node, row) else left + 1, row, known_players)
    total = sum(forest.covers[child] * expectation(model, child, row, known_players) for child in (left, left + 1))
    return total / forest.covers[node]


def subsets(players):
    return [frozenset(each) for size in range(len(players) + 1) for each in itertools.combinations(players, size)]


def shapley_mean(players, group, worth):
    """What a group of one or two adds only when it is whole, averaged over the sets of other players."""
    others = [player for player in players if player not in group]
    total = 0.0
    for known in subsets(others):
        change = sum((-1) ** (len(group) - len(part)) * worth[known | part] for part in subsets(group))
        total += change / (len(others) + 1) / math.comb(len(others), len(known))
    return total


def brute_force(model, row, output):
    """One row's matrix by the definition of Lundberg, Erion and Lee (2018). A pair's columns then share its entries."""
    forest, schema = model.forest, model.schema
    players = list({columns_of_feature(schema, feature) for feature in forest.nodes["feature"][~forest.is_leaf]})
    roots = forest.starts[:-1][forest.output_of_tree == output]
    worth = {known: sum(expectation(model, root, row, known) for root in roots) for known in subsets(players)}

    matrix = np.zeros((len(players), len(players)))
    for first, second in itertools.permutations(range(len(players)), 2):
        matrix[first, second] = shapley_mean(players, {players[first], players[second]}, worth) / 2
    shap_values = [shapley_mean(players, {player}, worth) for player in players]
    matrix += np.diag(shap_values - matrix.sum(axis=1))
    shares = np.array([[(column in each) / len(each) for each in players] for column in range(len(schema.kinds))])
    return shares @ matrix @ shares.T


def check_against_brute_force(estimator, rows):
    model = estimator.model_
    values = estimator.shap_interaction_values(rows)
    np.testing.assert_allclose(values.sum(axis=2), estimator.shap_values(rows), atol=1e-13)
    assert values.tobytes() == values.swapaxes(1, 2).tobytes()
    values = values.reshape(*values.shape[:3], model.n_outputs)
    assert np.abs(values[:, 0, 1:]).max() > 1e-3
    for (number, row), output in itertools.product(enumerate(estimator.encode(rows)), range(model.n_outputs)):
        np.testing.assert_allclose(values[number, :, :, output], brute_force(model, row, output), atol=1e-13)


def test_agrees_with_the_definition_on_labels_gaps_and_weights():
    frame, y = make_frame(n_classes=3)
    frame = frame[["b", "c", "shop", "day"]]
    model = classifier(n_estimators=1, max_depth=5).fit(frame, y, sample_weight=1 + np.arange(len(y)) % 7)
    assert has_statistics(model)
    check_against_brute_force(model, pd.concat([frame[:4], frame[frame["c"].isna()][:1], frame[frame["b"].isna()][:1]]))


def test_the_columns_of_sums_share_their_entries():
    """The sums overlap, and meet their own columns on a path."""
    model = regressor(n_estimators=2, max_depth=5, summed_columns=[0, 1, 2]).fit(X[:, :4], Y)
    assert len(model.model_.schema.pairs) == 3
    check_against_brute_force(model, X[:4, :4])


def test_agrees_with_the_shap_library_on_deep_trees():
    """The target makes a chain whose paths have over 32 columns, so the quadrature takes five walks."""
    n_columns = 36
    rows = np.vstack([np.eye(n_columns), np.zeros(n_columns)])
    y = np.append(1.2 ** np.arange(n_columns), 0)
    deep = {"max_depth": None, "max_leaf_nodes": 40, "min_samples_leaf": 1, "l2_regularization": 0}
    model = regressor(**deep, n_estimators=1).fit(rows, y**3)
    table = model.tree_table()
    assert table["depth"].max() > 32
    explainer = shap.TreeExplainer({"trees": [tree_for_shap_library(table, 0)]})
    explained = np.vstack([rows[[0, 20, -1]], np.arange(n_columns) % 5 == 1])
    expected = explainer.shap_interaction_values(explained)
    tolerance = 1e-9 * np.abs(expected).max()
    np.testing.assert_allclose(model.shap_interaction_values(explained), expected, atol=tolerance)


def test_the_same_bytes_everywhere(monkeypatch):
    """Paths have over eight columns, and the trees and the rows are both taken in parts."""
    monkeypatch.setattr(shapley, "NODES_AT_ONCE", 50)
    monkeypatch.setattr(interactions, "BLOCK_CREDITS", 1)
    rows, y = make_data(200, 30, missing=0.1, dtype=np.float32)
    rows[:, 2] = np.floor(rows[:, 2] * 2)  # a few labels
    deep_trees = {"max_depth": None, "max_leaf_nodes": 24, "min_samples_leaf": 1, "max_features": 0.1}
    model = regressor(**deep_trees, n_estimators=2, categorical_features=[2], summed_columns=[0, 1]).fit(rows, y)
    assert len(list(interactions.PairWalks(model.model_))) > 2

    rows = rows[:70]
    values = model.shap_interaction_values(rows)
    np.testing.assert_allclose(values.sum(axis=2), model.shap_values(rows), atol=1e-13)
    assert model.shap_interaction_values(rows[-1:]).tobytes() == values[-1].tobytes()
    assert model.set_params(n_jobs=3).shap_interaction_values(rows).tobytes() == values.tobytes()
    assert model.set_params(kernels="portable").shap_interaction_values(rows).tobytes() == values.tobytes()
    on_gpu = model.set_params(kernels="tuned").shap_interaction_values(cupy.asarray(rows))
    assert on_gpu.get().tobytes() == values.tobytes()


@pytest.mark.parametrize("kernels", ["tuned", "portable"])
@pytest.mark.parametrize("library", [cupy, array_api_strict])
def test_results_are_in_the_library_of_the_rows(kernels, library):
    model = regressor(n_estimators=1, max_depth=3).fit(X, Y)
    weight = 1 + X[:9, 4] ** 2 > 2
    expected = model.shap_interaction_values(X[:9])
    strongest = model.strongest_interactions(X[:9], sample_weight=weight)
    rows = library.asarray(X[:9])
    values = model.set_params(kernels=kernels).shap_interaction_values(rows)
    assert type(values) is type(rows)
    assert to_host(values).tobytes() == expected.tobytes()
    assert model.strongest_interactions(rows, sample_weight=weight) == strongest


def test_stumps_have_no_interactions():
    model = regressor(n_estimators=20, max_depth=1).fit(X, Y)
    values = model.shap_interaction_values(X)
    assert not values[:, ~np.eye(5, dtype=bool)].any()
    assert model.strongest_interactions(X) == []


def test_without_splits_or_without_rows(three_classes):
    model = regressor().fit(np.zeros((9, 2)), np.arange(9))
    assert model.shap_interaction_values(np.zeros((1, 2))).tolist() == [[[0, 0], [0, 0]]]
    assert model.strongest_interactions(np.zeros((1, 2))) == []
    assert three_classes.shap_interaction_values(X[:0]).shape == (0, 5, 5, 3)


def test_an_offset_column_sits_on_the_diagonal():
    offset = np.arange(len(Y)) / 100
    table = np.insert(X, 1, offset, axis=1)
    model = regressor(offset_column=1).fit(table, Y)
    without_column = regressor().fit(X, Y, offset=offset).shap_interaction_values(X)
    expected = np.insert(np.insert(without_column, 1, 0, axis=1), 1, 0, axis=2)
    expected[:, 1, 1] = offset
    assert model.shap_interaction_values(table).tolist() == expected.tolist()
    assert model.shap_interaction_values(table, columns=[3, 0, 1])[:, 2, 2].tolist() == offset.tolist()


def test_a_combined_model():
    search = BoostingRegressorCV(**CPU, cv=2, n_estimators=10, learning_rate=0.5).fit(X, Y)
    assert search.members_
    values = search.shap_interaction_values(X[:20])
    np.testing.assert_allclose(search.expected_value_ + values.sum(axis=(1, 2)), search.predict(X[:20]), atol=1e-12)


def test_a_forest():
    forest = ForestClassifier(**CPU, n_estimators=2, max_depth=4).fit(X[:, :4], np.digitize(Y, [1, 2]))
    check_against_brute_force(forest, X[:2, :4])


def test_chosen_columns_keep_their_values(three_classes):
    chosen = [2, 0, 4]
    expected = three_classes.shap_interaction_values(X)[:, chosen][:, :, chosen]
    assert three_classes.shap_interaction_values(X, columns=chosen).tobytes() == expected.tobytes()


@pytest.mark.parametrize("output", [None, 1])
def test_strongest_pairs_are_those_of_the_matrices(three_classes, output, monkeypatch):
    monkeypatch.setattr(interactions, "BLOCK_CREDITS", 1)
    weight = np.arange(len(X)) % 4
    by_output = 2 * np.average(np.abs(three_classes.shap_interaction_values(X)), axis=0, weights=weight)
    strengths = by_output.sum(axis=2) if output is None else by_output[:, :, output]
    expected = sorted(itertools.combinations(range(5), 2), key=lambda pair: -strengths[pair])[:3]
    found = three_classes.strongest_interactions(X, top=3, sample_weight=weight, output=output)
    assert [(each.first, each.second) for each in found] == expected
    assert [each.strength for each in found] == pytest.approx([strengths[pair] for pair in expected], rel=1e-12)


@pytest.mark.parametrize("kernels", ["tuned", "portable"])
def test_a_wide_table_is_refused_whole_but_gives_its_strongest_pairs(kernels):
    narrow = regressor(kernels=kernels, n_estimators=2).fit(NARROW_X, NARROW_Y)
    wide, given = widened(narrow), spread_out(NARROW_X)
    with pytest.raises(MemoryError, match=rf"{WIDE:,} by {WIDE:,} columns need [\d,.]+ GiB.*strongest_interactions"):
        wide.shap_interaction_values(given)

    (expected,) = narrow.strongest_interactions(csr_array(NARROW_X), top=1)
    with taking_at_most(40 * WIDE):
        (pair,) = wide.strongest_interactions(given, top=1)
        values = wide.shap_interaction_values(given, columns=[pair.first, pair.second])
    assert pair.strength == expected.strength
    assert values.tobytes() == narrow.shap_interaction_values(NARROW_X, columns=expected[:2]).tobytes()


def test_a_result_beyond_the_free_memory_is_refused_although_it_could_be_allocated(three_classes, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=100_000))
    with pytest.raises(MemoryError, match="300 rows by 5 by 5 columns by 3 outputs"):
        three_classes.shap_interaction_values(X)
    assert len(three_classes.shap_interaction_values(X[:10])) == 10


@pytest.mark.parametrize(
    ("method", "arguments", "message"),
    [
        ("shap_interaction_values", {"columns": "a"}, "columns must be a list"),
        ("shap_interaction_values", {"columns": [0, 5]}, "no column 5"),
        ("shap_interaction_values", {"columns": [0, 2, 2]}, "2 more than once"),
        ("strongest_interactions", {"top": 0}, "top must be"),
        ("strongest_interactions", {"output": 3}, "output must be an integer from 0 to 2"),
        ("strongest_interactions", {"sample_weight": [1]}, "sample_weight"),
    ],
)
def test_bad_arguments(three_classes, method, arguments, message):
    with pytest.raises(ValueError, match=message):
        getattr(three_classes, method)(X, **arguments)
