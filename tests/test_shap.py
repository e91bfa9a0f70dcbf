"""SHAP values: against the shap library, against Shapley's definition, and between the kernel sets."""

import itertools
import math

import cupy
import matplotlib.pyplot as plt
import numpy as np
import pytest
import shap

from gpuboost.explain import shapley
from gpuboost.kernels.arrays import to_host
from tests.support import has_statistics, make_data, model_for, regressor, telling_labels
from tests.test_reading import make_frame, raw_scores


@pytest.mark.parametrize("n_classes", [0, 2, 3])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_values_sum_to_the_score_in_the_same_bytes_everywhere(n_classes, dtype, monkeypatch):
    """The trees are deep and split on many columns, and they are taken in several parts."""
    monkeypatch.setattr(shapley, "NODES_AT_ONCE", 150)
    X, y = make_data(400, 14, n_classes, missing=0.1, dtype=dtype)
    X[:, 2] = np.floor(X[:, 2] * 2)  # a few labels
    X[:, 3] = telling_labels(y, 250)
    deep_trees = {"max_depth": None, "max_leaf_nodes": 40, "min_samples_leaf": 1, "max_features": 0.2}
    model = model_for(n_classes, **deep_trees, n_estimators=2, categorical_features=[2, 3]).fit(X, y)
    assert has_statistics(model)

    rows = X[:150]
    values = model.shap_values(rows)
    np.testing.assert_allclose(values.sum(axis=1) + model.expected_value_, raw_scores(model, rows), atol=1e-12)
    for kernels, as_array in [("tuned", cupy.asarray), ("portable", cupy.asarray), ("portable", np.asarray)]:
        model.set_params(kernels=kernels)
        assert to_host(model.shap_values(as_array(rows))).tobytes() == values.tobytes()


def tree_for_shap_library(table, tree):
    """One tree of a tree table, in the form that `shap.TreeExplainer` takes."""
    is_in_tree = table["tree"] == tree
    nodes = {name: values[is_in_tree] for name, values in table.items()}
    return {
        "children_left": nodes["left"],
        "children_right": nodes["right"],
        "children_default": np.where(nodes["missing_left"], nodes["left"], nodes["right"]),
        "features": nodes["feature"],
        "thresholds": nodes["threshold"],
        "values": nodes["value"][:, None],
        "node_sample_weight": nodes["count"].astype(float),
    }


def test_agrees_with_the_shap_library():
    X, y = make_data(2000, 25, missing=0.1)
    model = regressor(max_depth=14, min_samples_leaf=1, max_features=0.1).fit(X, y)
    table = model.tree_table()
    trees = [tree_for_shap_library(table, tree) for tree in range(model.n_estimators_)]
    expected = shap.TreeExplainer({"trees": trees}).shap_values(X[:30], check_additivity=False)
    np.testing.assert_allclose(model.shap_values(X[:30]), expected, atol=1e-11)


def goes_left(forest, node, row):
    record = forest.nodes[node]
    value = row[record["feature"]]
    if np.isnan(value):
        return record["missing_left"]
    if not record["categorical"]:
        return value <= record["threshold"]
    word, bit = divmod(int(value), 32)
    return (forest.sets[forest.sets_before[node], word] >> bit) & 1


def expectation(model, node, row, known_columns):
    """The mean value below a node, given only some columns of an encoded row."""
    forest = model.forest
    record = forest.nodes[node]
    if forest.is_leaf[node]:
        return record["value"]
    left = forest.left[node]
    right = left + 1
    if model.schema.column_of_feature[record["feature"]] in known_columns:
        child = left if goes_left(forest, node, row) else right
        return expectation(model, child, row, known_columns)
    total = sum(forest.nodes["count"][child] * expectation(model, child, row, known_columns) for child in (left, right))
    return total / record["count"]


def shapley_sum(model, root, row, column):
    """Shapley's definition for one tree: what knowing the column changes, averaged over the sets of other columns."""
    n_columns = len(model.schema.kinds)
    others = set(range(n_columns)) - {column}
    total = 0.0
    for size in range(n_columns):
        for known in itertools.combinations(others, size):
            change = expectation(model, root, row, {*known, column}) - expectation(model, root, row, known)
            total += change / n_columns / math.comb(len(others), size)
    return total


def test_agrees_with_the_shapley_sum_on_categories():
    """The three statistics and the count of "shop" are four features, but must count as one column."""
    n_classes = 3
    X, y = make_frame(n_classes)
    X = X[["b", "c", "shop", "day"]]
    estimator = model_for(n_classes, n_estimators=1, max_depth=5).fit(X, y)
    model = estimator.model_
    assert model.schema.column_of_feature.tolist() == [0, 1, 2, 3, 2, 2, 2]
    assert has_statistics(estimator)

    rows = X[:12]
    encoded = estimator.encode(rows)
    expected = np.zeros((*rows.shape, n_classes))
    for row, column, output in np.ndindex(expected.shape):
        root = model.forest.starts[output]  # There is one round, so each output has one tree.
        expected[row, column, output] = shapley_sum(model, root, encoded[row], column)
    np.testing.assert_allclose(estimator.shap_values(rows), expected, atol=1e-13)


def test_trees_without_splits():
    y = np.arange(9)
    model = regressor().fit(np.zeros((9, 2)), y)
    assert model.shap_values(cupy.zeros((1, 2))).get().tolist() == [[0, 0]]
    assert model.expected_value_ == y.mean()


@pytest.mark.parametrize("n_classes", [0, 3])
def test_shaps_own_plots_accept_the_explanation(n_classes):
    plt.switch_backend("agg")
    X, y = make_frame(n_classes)
    X = X.rename(columns={"a": r"$\bad{$"})  # Read as mathematics, this name would raise an error.
    explanation = model_for(n_classes).fit(X, y).explain(X[:40])
    if n_classes:
        explanation = explanation[:, :, "2"]
    assert explanation.shape == (40, 6)
    for draw, part in [
        (shap.plots.beeswarm, explanation),
        (shap.plots.bar, explanation),
        (shap.plots.waterfall, explanation[0]),
        (shap.plots.scatter, explanation[:, "c"]),
    ]:
        draw(part, show=False)
        plt.gcf().canvas.draw()
        plt.close("all")
