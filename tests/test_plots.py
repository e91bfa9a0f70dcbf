"""Every plot draws, with names that matplotlib would take for mathematics. PLOT_FOLDER keeps the images."""

import os
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

from gpuboost import BoostingRegressorCV, plot
from tests.support import CPU, classifier, make_data, regressor

PRICE = r"price in $ (or $\bad{ before tax)"
LONG = "the distance from the nearest railway station, in kilometres as the crow flies (2021)"
plt.switch_backend("agg")


@pytest.fixture(scope="module")
def data():
    X, y = make_data(3000, 4, missing=0.02)
    frame = pd.DataFrame({PRICE: X[:, 0], LONG: X[:, 1]})
    frame["_band"] = pd.cut(
        X[:, 2], [-2, -1, 0, 1, 2], labels=["$5 to $_10", "_low", "a rather long label, too long", "top"]
    )
    frame["day"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(np.arange(3000) % 500, "D")
    frame["shop"] = [f"shop {row % 300}" for row in range(3000)]
    return frame, y + np.sin(np.arange(3000) % 500 / 80) + np.arange(3000) % 300 % 3 / 3


@pytest.fixture(scope="module")
def model(data):
    X, y = data
    return regressor(n_estimators=200, n_iter_no_change=30).fit(X[:2400], y[:2400], X_val=X[2400:], y_val=y[2400:])


@pytest.fixture(autouse=True)
def draw(request):
    yield
    figure = plt.gcf()
    figure.canvas.draw()  # where broken mathematics would raise
    if "PLOT_FOLDER" in os.environ:
        figure.savefig(Path(os.environ["PLOT_FOLDER"]) / f"{request.node.name[5:50].replace(chr(92), '')}.png", dpi=70)
    plt.close("all")


def test_learning_curves(model):
    ax = plot.learning_curves(model)
    assert ax.lines[1].get_ydata().tolist() == model.history_["validation"]["loss"].tolist()
    assert ax.lines[2].get_xdata()[0] == model.n_estimators_


def test_cv_curves(data):
    grid = {"max_leaf_nodes": [2, 3, 5]}
    model = BoostingRegressorCV(**CPU, param_grid=grid, cv=3, n_estimators=400, learning_rate=0.4).fit(*data)
    labels = [each.get_text() for each in plot.cv_curves(model).get_legend().get_texts()]
    assert f"d = {model.best_params_['max_leaf_nodes'] - 1} (chosen)" in labels
    assert f"B = {model.n_estimators_}" in labels


def test_importance_on_given_axes(model):
    _, ax = plt.subplots(layout="constrained")
    assert plot.importance(model, ax=ax) is ax
    assert [bar.get_width() for bar in ax.patches] == pytest.approx(100 * np.sort(model.feature_importances_))
    assert any(r"\$" in label.get_text() for label in ax.get_yticklabels())


@pytest.mark.parametrize("column", [0, 2, 3, 4])
def test_dependence(model, column):
    drawn = plot.partial_dependence(model, column).lines[0].get_ydata()
    assert set(drawn) <= set(model.partial_dependence(column).values)


@pytest.mark.parametrize("pair", [(0, 1), (3, 2)], ids=["numbers", "mixed"])
def test_dependence_of_pair(model, pair):
    drawn = plot.partial_dependence(model, pair).collections[0].get_array()
    assert np.sort(drawn, axis=None).tolist() == np.sort(model.partial_dependence(pair).values, axis=None).tolist()


def test_classes(data):
    X, y = data
    model = classifier(n_estimators=20).fit(X, np.array(["$a$", "_b", r"$\c{$"])[np.digitize(y, [1.5, 3])])
    assert len(plot.partial_dependence(model, PRICE).get_legend().get_texts()) == 3
    with pytest.raises(ValueError, match="output"):
        plot.partial_dependence(model, (0, 1))


def test_coordinate_functions(data):
    assert len(plot.coordinate_functions(regressor(n_estimators=300, max_depth=1).fit(*data))) == 5


def test_tree(model):
    boxes = [each for each in plot.tree(model, 3).texts if each.get_bbox_patch()]
    assert len(boxes) == (model.tree_table()["tree"] == 3).sum()
