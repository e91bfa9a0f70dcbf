"""How much each column matters, and how."""

from collections.abc import Hashable, Sequence
from typing import Any

import matplotlib.dates as dates
import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis

from gpuboost.array_types import HostArray
from gpuboost.estimators.rules import integer
from gpuboost.explain.coordinates import StepFunction
from gpuboost.explain.dependence import default_grid
from gpuboost.plot.canvas import axes_or_new, check_output, feature_text, output_names, text

MOST_LABELS = 20  # on an axis of categories


def importance(model: Any, top: int = 20, *, ax: Axes | None = None) -> Axes:
    """The columns with the largest shares of the loss reduction."""
    integer(1).check("top", top)
    shares = model.feature_importances_
    order = np.argsort(-shares, kind="stable")[:top][::-1].tolist()
    ax = axes_or_new(ax, height=1 + 0.36 * len(order))
    bars = ax.barh(range(len(order)), 100 * shares[order])
    ax.bar_label(bars, fmt="%.1f", padding=3, fontsize="small")
    ax.set_yticks(range(len(order)), [feature_text(model.model_.schema.name_of(each), 36) for each in order])
    ax.set_xlabel("share of the loss reduction (%)")
    ax.margins(x=0.1, y=0.02)
    return ax


def place(axis: Axis, feature: Hashable, values: HostArray, is_categorical: bool) -> HostArray:
    """Label an axis, and return where the values lie on it."""
    name = feature_text(feature, 36)
    axis.set_label_text(f"{name} (seconds)" if values.dtype.kind == "m" else name)
    if is_categorical:
        is_x = axis is axis.axes.xaxis
        rotation: Any = {"rotation": 30 if len(values) < 8 else 70, "ha": "right", "rotation_mode": "anchor"}
        axis.set_ticks(
            range(len(values)), [text(each, 22, 1) for each in values], size="small", **(rotation if is_x else {})
        )
        return np.arange(len(values))
    if values.dtype.kind == "M":
        locator = dates.AutoDateLocator(minticks=3, maxticks=7)
        axis.set(major_locator=locator, major_formatter=dates.ConciseDateFormatter(locator))
    return values / np.timedelta64(1, "s") if values.dtype.kind == "m" else values


def extremes(strengths: HostArray) -> HostArray:
    """Categories by rising strength; of too many, those at both ends."""
    order = np.argsort(strengths, kind="stable")
    return order if len(order) <= MOST_LABELS else np.r_[order[: MOST_LABELS // 2], order[-MOST_LABELS // 2 :]]


def draw_effect(
    ax: Axes, model: Any, feature: Hashable, grid: HostArray, values: HostArray, is_categorical: bool, **style: Any
) -> None:
    """`values` is [point] or [point, output]."""
    values = values.reshape(len(grid), -1)
    shown = extremes(values[:, 0]) if is_categorical else np.argsort(grid, kind="stable")
    if len(shown) < len(grid):
        ax.set_title(f"lowest and highest of {len(grid):,} labels", fontsize="small")
    style = {"marker": "o", "linestyle": ""} if is_categorical else style
    lines = ax.plot(place(ax.xaxis, feature, grid[shown], is_categorical), values[shown], **style)
    ax.grid(alpha=0.3)
    if len(lines) > 1:
        ax.legend(lines, output_names(model, len(lines)), fontsize="small")


def partial_dependence(
    model: Any,
    feature_or_pair: Any,
    grid: Any = None,
    X: Any = None,
    *,
    output: int | None = None,
    ax: Axes | None = None,
) -> Axes:
    """A curve for one column, or a map for a pair. With several classes, a map needs `output`."""
    result, schema = model.partial_dependence(feature_or_pair, grid, X), model.model_.schema
    n_outputs = model.model_.forest.n_outputs
    is_pair = isinstance(feature_or_pair, tuple | list)
    are_labels = [schema.find(each) in schema.labels for each in (feature_or_pair if is_pair else [feature_or_pair])]
    values = result.values
    if is_pair or output is not None:
        output = check_output(output, n_outputs)
        values = values[..., output] if n_outputs > 1 else values
    ax, title = axes_or_new(ax), "partial dependence (raw score)"
    if not is_pair:
        draw_effect(ax, model, result.feature, result.grid, values, are_labels[0], marker=".")
        ax.set_ylabel(title)
        return ax
    shown = [
        extremes(values.mean(axis=1 - index)) if are_labels[index] else np.argsort(result.grid[index])
        for index in (0, 1)
    ]
    axes = zip((ax.xaxis, ax.yaxis), result.feature, result.grid, shown, are_labels, strict=True)
    places = [place(axis, name, points[own], is_label) for axis, name, points, own, is_label in axes]
    ax.figure.colorbar(ax.pcolormesh(*places, values[np.ix_(*shown)].T, shading="nearest"), ax=ax, label=title)
    return ax


def draw_steps(ax: Axes, model: Any, column: int, function: StepFunction) -> None:
    if function.categories is not None:
        draw_effect(ax, model, function.feature, function.categories, function.values, is_categorical=True)
        return
    points = np.union1d(default_grid(model.model_, column), np.asarray(function.thresholds))
    points = points[np.isfinite(points)]
    points = np.append(points, points[-1] + (points[-1] - points[0]) / 50)  # so that the last step shows
    draw_effect(ax, model, function.feature, points, function(points), is_categorical=False, drawstyle="steps-pre")


def coordinate_functions(model: Any, features: Sequence[Any] | None = None, *, ax: Any = None) -> HostArray:
    """A panel for each of `features`, by default the twelve most important. `ax` holds as many axes."""
    functions, shares = model.coordinate_functions(), model.feature_importances_
    if features is None:
        features = np.argsort(-shares, kind="stable")[: min(max(np.count_nonzero(shares), 1), 12)].tolist()
    if ax is None:
        n_rows, n_columns = -(-len(features) // 3), min(len(features), 3)
        figure = plt.figure(figsize=(3.8 * n_columns, 3.1 * n_rows), layout="constrained")
        ax = [figure.add_subplot(n_rows, n_columns, index + 1) for index in range(len(features))]
        for panel in ax[1:]:
            panel.sharey(ax[0])
    panels = np.ravel(ax)
    if len(panels) < len(features):
        raise ValueError(f"ax has {len(panels)} axes for {len(features)} features.")
    for panel, feature in zip(panels, features, strict=False):
        draw_steps(panel, model, model.model_.schema.find(feature), functions[feature])
        panel.set_ylabel("part of the raw score")
    return panels
