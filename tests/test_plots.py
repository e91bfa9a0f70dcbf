"""Every plot draws, with names that matplotlib would take for mathematics or hide from a legend.

To look at the images, set the environment variable PLOT_FOLDER to a folder that exists.
"""

import os
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

from gpuboost import BoostingRegressorCV, plot
from tests.support import CPU, classifier, make_data, regressor

N_ROWS = 3000
N_TRAINING_ROWS = 2400
PRICE = r"price in $ (or $\bad{ before tax)"
LONG_NAME = "the distance from the nearest railway station, in kilometres as the crow flies (2021)"
BANDS = ["$5 to $_10", "_low", "a rather long label, too long", "top"]

plt.switch_backend("agg")


@pytest.fixture(scope="module")
def data():
    """Two columns of numbers, one of a few labels, one of dates and one of many labels. All bear on the target."""
    X, y = make_data(N_ROWS, 4, missing=0.02)
    days = np.arange(N_ROWS) % 500
    shops = np.arange(N_ROWS) % 300
    frame = pd.DataFrame({PRICE: X[:, 0], LONG_NAME: X[:, 1]})
    frame["_band"] = pd.cut(X[:, 2], [-2, -1, 0, 1, 2], labels=BANDS)
    frame["day"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(days, "D")
    frame["shop"] = [f"shop {shop}" for shop in shops]
    return frame, y + np.sin(days / 80) + shops % 3


@pytest.fixture(scope="module")
def model(data):
    X, y = data
    training = slice(N_TRAINING_ROWS)
    validation = slice(N_TRAINING_ROWS, None)
    estimator = regressor(n_estimators=200, n_iter_no_change=30)
    return estimator.fit(X[training], y[training], X_val=X[validation], y_val=y[validation])


@pytest.fixture(autouse=True)
def render_afterwards(request):
    """Text is parsed only when a figure is rendered, so that is where broken mathematics would raise an error."""
    yield
    figure = plt.gcf()
    figure.canvas.draw()
    if "PLOT_FOLDER" in os.environ:
        name = request.node.name.removeprefix("test_")
        figure.savefig(Path(os.environ["PLOT_FOLDER"]) / f"{name}.png", dpi=70)
    plt.close("all")


def legend_texts(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_learning_curves(model):
    _, validation_curve, kept_round_line = plot.learning_curves(model).lines
    assert validation_curve.get_ydata().tolist() == model.history_["validation"]["loss"].tolist()
    assert kept_round_line.get_xdata()[0] == model.n_estimators_


def test_cv_curves(data):
    grid = {"max_leaf_nodes": [2, 3, 5]}
    search = BoostingRegressorCV(**CPU, param_grid=grid, cv=3, n_estimators=400, learning_rate=0.4).fit(*data)
    labels = legend_texts(plot.cv_curves(search))
    n_splits = search.best_params_["max_leaf_nodes"] - 1
    assert f"d = {n_splits} (chosen)" in labels
    assert f"B = {search.n_estimators_}" in labels


def test_curves_of_a_combined_model(data):
    search = BoostingRegressorCV(**CPU, cv=2, n_estimators=10, learning_rate=0.5).fit(*data)
    labels = legend_texts(plot.cv_curves(search))
    assert sum("(weight 0." in label for label in labels) == len(search.members_) > 1
    (line,) = plot.learning_curves(search).lines
    assert line.get_xdata()[-1] == search.n_estimators_


def test_importance_on_given_axes(model):
    _, ax = plt.subplots(layout="constrained")
    assert plot.importance(model, ax=ax) is ax
    bar_lengths = [bar.get_width() for bar in ax.patches]
    assert bar_lengths == pytest.approx(100 * np.sort(model.feature_importances_))
    assert any(r"\$" in label.get_text() for label in ax.get_yticklabels())


def test_interactions(model, data):
    rows = data[0][:50]
    ax = plot.interactions(model, rows, top=4)
    pairs = model.strongest_interactions(rows, top=4)
    assert [bar.get_width() for bar in reversed(ax.patches)] == [pair.strength for pair in pairs]
    assert all("×" in label.get_text() for label in ax.get_yticklabels())


def test_no_interactions(data):
    ax = plot.interactions(regressor(max_depth=1).fit(*data), data[0][:5])
    assert [text.get_text() for text in ax.texts] == ["no interactions"]


@pytest.mark.parametrize("column", [0, 2, 3, 4], ids=["numbers", "few_labels", "dates", "many_labels"])
def test_dependence(model, column):
    """Of many labels only some are drawn, so the drawn values are a subset."""
    drawn = plot.partial_dependence(model, column).lines[0].get_ydata()
    assert set(drawn) <= set(model.partial_dependence(column).values)


@pytest.mark.parametrize("pair", [(0, 1), (3, 2)], ids=["numbers", "mixed"])
def test_dependence_of_pair(model, pair):
    drawn = plot.partial_dependence(model, pair).collections[0].get_array()
    expected = model.partial_dependence(pair).values
    assert np.sort(drawn, axis=None).tolist() == np.sort(expected, axis=None).tolist()


def test_classes_get_a_curve_each_but_a_map_needs_one_chosen(data):
    X, y = data
    classes = np.array(["$a$", "_b", r"$\c{$"])
    labels = classes[np.digitize(y, [1.5, 3])]
    model = classifier(n_estimators=20).fit(X, labels)
    assert len(legend_texts(plot.partial_dependence(model, PRICE))) == len(classes)
    with pytest.raises(ValueError, match="output"):
        plot.partial_dependence(model, (0, 1))


def test_coordinate_functions_have_a_panel_each(data):
    X, y = data
    stumps = regressor(n_estimators=300, max_depth=1).fit(X, y)
    assert len(plot.coordinate_functions(stumps)) == len(X.columns)


def test_tree_has_a_box_for_each_node(model):
    index = 3
    boxes = [text for text in plot.tree(model, index).texts if text.get_bbox_patch()]
    n_nodes = np.count_nonzero(model.tree_table()["tree"] == index)
    assert len(boxes) == n_nodes
