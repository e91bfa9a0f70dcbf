import itertools
import math

import cupy
import matplotlib.pyplot as plt
import numpy as np
import pytest
import shap

from gpuboost.explain import shapley
from gpuboost.kernels.arrays import to_host
from tests.support import make_data, model_for, regressor
from tests.test_reading import make_frame, raw


@pytest.mark.parametrize("n_classes", [0, 2, 3])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_values_sum_to_the_score_in_the_same_bytes_everywhere(n_classes, dtype, monkeypatch):
    monkeypatch.setattr(shapley, "NODES_AT_ONCE", 150)
    X, y = make_data(400, 14, n_classes, missing=0.1, dtype=dtype)
    X[:, 2], X[:, 3] = np.floor(X[:, 2] * 2), np.arange(400) % 300
    model = model_for(
        n_classes, max_depth=None, max_leaf_nodes=40, min_samples_leaf=1, max_features=0.2, n_estimators=2
    )
    values = model.set_params(categorical_features=[2, 3]).fit(X, y).shap_values(X[:150])
    np.testing.assert_allclose(values.sum(axis=1) + model.expected_value_, raw(model, X[:150]), atol=1e-12)
    for kernels, place in [("tuned", cupy.asarray), ("portable", cupy.asarray), ("portable", np.asarray)]:
        assert to_host(model.set_params(kernels=kernels).shap_values(place(X[:150]))).tobytes() == values.tobytes()


def test_agrees_with_the_shap_library():
    X, y = make_data(2000, 25, missing=0.1)
    model = regressor(max_depth=14, min_samples_leaf=1, max_features=0.1).fit(X, y)
    table, trees = model.tree_table(), []
    for tree in range(5):
        own = {name: values[table["tree"] == tree] for name, values in table.items()}
        trees.append(
            {
                "children_left": own["left"],
                "children_right": own["right"],
                "children_default": np.where(own["missing_left"], own["left"], own["right"]),
                "features": own["feature"],
                "thresholds": own["threshold"],
                "values": own["value"][:, None],
                "node_sample_weight": own["count"].astype(float),
            }
        )
    expected = shap.TreeExplainer({"trees": trees}).shap_values(X[:30], check_additivity=False)
    np.testing.assert_allclose(model.shap_values(X[:30]), expected, atol=1e-11)


def expectation(model, node, row, known):
    """A tree's mean value given only the known columns."""
    forest, sources = model.forest, model.schema.sources
    record, left = forest.nodes[node], forest.left[node]
    if left == node:
        return record["value"]
    if sources[record["feature"]] not in known:
        return (
            sum(forest.nodes[child]["count"] * expectation(model, child, row, known) for child in (left, left + 1))
            / record["count"]
        )
    value = row[record["feature"]]
    if np.isnan(value) or not record["categorical"]:
        goes_left = record["missing_left"] if np.isnan(value) else value <= record["threshold"]
    else:
        goes_left = forest.sets[forest.sets_before[node], int(value) // 32] >> int(value) % 32 & 1
    return expectation(model, left + (not goes_left), row, known)


def test_agrees_with_the_shapley_sum_on_categories():
    X, y = make_frame(3)
    X = X[["b", "c", "shop", "day"]]
    model = model_for(3, n_estimators=1, max_depth=5).fit(X, y)
    assert len(model.model_.schema.sources) == 6
    expected = np.zeros((12, 4, 3))
    for (index, row), column, output in itertools.product(enumerate(model.encode(X[:12])), range(4), range(3)):
        root = model.model_.forest.starts[output]
        for size in range(4):
            for known in itertools.combinations(set(range(4)) - {column}, size):
                change = expectation(model.model_, root, row, {*known, column}) - expectation(
                    model.model_, root, row, known
                )
                expected[index, column, output] += change / 4 / math.comb(3, size)
    np.testing.assert_allclose(model.shap_values(X[:12]), expected, atol=1e-13)


def test_trees_without_splits():
    model = regressor().fit(np.zeros((9, 2)), np.arange(9))
    assert (model.shap_values(cupy.zeros((1, 2))).get().tolist(), model.expected_value_) == ([[0, 0]], 4)


@pytest.mark.parametrize("n_classes", [0, 3])
def test_shaps_own_plots_accept_the_explanation(n_classes):
    plt.switch_backend("agg")
    X, y = make_frame(n_classes)
    X = X.rename(columns={"a": r"$\bad{$"})
    explanation = model_for(n_classes).fit(X, y).explain(X[:40])
    explanation = explanation[:, :, "2"] if n_classes else explanation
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
