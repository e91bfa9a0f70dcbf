"""No text leaves its room or runs into another, with long names and values and in small axes.

To look at the images, set the environment variable PLOT_FOLDER to a folder that exists.
"""

import os
import pickle
from itertools import combinations, pairwise
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

from gpuboost import BoostingRegressorCV, plot
from tests.support import CPU, classifier, make_data, regressor

pytestmark = pytest.mark.filterwarnings("error:constrained_layout not applied")
plt.switch_backend("agg")

N_ROWS = 400
WIDE_LETTERS = "WWW_MMM_" * 9
NUMBERS, TARGET = make_data(N_ROWS, 9)
X = pd.DataFrame(NUMBERS).add_prefix("the distance from the nearest railway station, in kilometres, in year ")
X.insert(0, WIDE_LETTERS, 450_000 + 100_000 * X.pop(X.columns[0]))
X["branch"] = [f"{row % 20} is the number of this branch office" for row in range(N_ROWS)]
Y = 1e7 * (TARGET + np.arange(N_ROWS) % 20 / 5)

# The arguments of `plt.subplots`. The plot is drawn on the last axes.
FIGURES = {
    "small": {"figsize": (3, 2.4), "layout": "constrained"},
    "subplots_without_layout": {"figsize": (8, 3), "ncols": 2},
}


@pytest.fixture(scope="module")
def model():
    return regressor(n_estimators=12, max_depth=3).fit(X, Y)


@pytest.fixture(params=FIGURES)
def ax(request):
    yield np.ravel(plt.subplots(**FIGURES[request.param])[1])[-1]
    if "PLOT_FOLDER" in os.environ:
        plt.savefig(Path(os.environ["PLOT_FOLDER"]) / f"{request.node.name.removeprefix('test_')}.png")
    plt.close("all")


def extent_of(text):
    return (text.get_bbox_patch() or text).get_window_extent()


def is_within(inner, outer):
    return outer.x0 <= inner.x0 and inner.x1 <= outer.x1 and outer.y0 <= inner.y0 and inner.y1 <= outer.y1


def tick_labels(axis, coordinate):
    low, high = axis.get_view_interval()
    return [label for label in axis.get_ticklabels() if low <= label.get_position()[coordinate] <= high]


def overlapping(texts):
    extents = {text: extent_of(text) for text in texts}
    return [(one, other) for one, other in combinations(texts, 2) if extents[one].overlaps(extents[other])]


def check_extents(ax):
    figure = ax.figure
    figure.canvas.draw()
    assert [text for text in ax.texts if not is_within(extent_of(text), ax.bbox)] == []
    assert overlapping(ax.texts) == []
    assert ax.get_legend() is None or is_within(ax.get_legend().get_window_extent(), ax.bbox)
    if not ax.axison:
        return

    below, beside = tick_labels(ax.xaxis, 0), tick_labels(ax.yaxis, 1)
    outside = [text for text in [*below, *beside, ax.xaxis.label, ax.yaxis.label, ax.title] if text.get_text()]
    assert [text for text in outside if not is_within(extent_of(text), figure.bbox)] == []
    assert [text for text in outside for other in figure.axes if extent_of(text).overlaps(other.bbox)] == []
    assert overlapping(beside) == []
    assert not (ax.xaxis.offsetText.get_text() and overlapping([ax.xaxis.offsetText, ax.xaxis.label]))
    assert overlapping([label for label in below if label.get_rotation() == 0]) == []
    for left, right in pairwise(label for label in below if label.get_rotation() > 0):
        distance = (extent_of(right).x1 - extent_of(left).x1) * np.sin(np.radians(left.get_rotation()))
        assert distance >= left.get_fontsize() * figure.dpi / 72
    assert min(ax.bbox.size / figure.dpi) > 0.6  # The labels have left the frame some room.


def test_importance(model, ax):
    ax = plot.importance(model, ax=ax)
    assert len(ax.texts) == len(X.columns)
    check_extents(ax)


def test_interactions(model, ax):
    check_extents(plot.interactions(model, X[:20], ax=ax))


@pytest.mark.parametrize("columns", [0, "branch", (0, "branch")], ids=["numbers", "labels", "map"])
def test_dependence(model, columns, ax):
    check_extents(plot.partial_dependence(model, columns, ax=ax))


def test_a_legend_of_many_classes(ax):
    model = classifier(n_estimators=1, max_depth=1).fit(X.iloc[:, :2], X["branch"])
    check_extents(plot.partial_dependence(model, 1, ax=ax))


def test_a_legend_of_long_candidates(ax):
    grid = {"max_depth": [1, 2], "min_samples_leaf": [10], "l2_regularization": [0.123456789], "max_features": [0.5]}
    search = BoostingRegressorCV(**CPU, param_grid=grid, cv=2, n_estimators=3).fit(NUMBERS, TARGET)
    check_extents(plot.cv_curves(search, ax=ax))


def test_calibration(ax):
    classes = X["branch"].where(np.arange(N_ROWS) % 20 < 7, "another kind of office")
    model = classifier(n_estimators=1, max_depth=1).fit(NUMBERS, classes)
    check_extents(plot.calibration(model, NUMBERS, classes, ax=ax))


def test_tree(model, ax):
    check_extents(plot.tree(model, max_depth=2, ax=ax))


def test_a_new_figure_can_be_pickled_and_then_made_smaller(model):
    figure = pickle.loads(pickle.dumps(plot.importance(model).figure))
    check_extents(figure.axes[0])
    figure.set_size_inches(4.5, 2)
    check_extents(figure.axes[0])
    plt.close("all")
