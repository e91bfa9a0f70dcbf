"""How the score depends on each column: partial dependence and coordinate functions."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes

from gpuboost.array_types import HostArray
from gpuboost.estimators.rules import integer
from gpuboost.explain.coordinates import StepFunction
from gpuboost.explain.dependence import find_columns, is_pair
from gpuboost.explain.grids import default_grid
from gpuboost.losses.links import MEAN_AND_SPREAD
from gpuboost.model.model import Model
from gpuboost.plot.bars import most_important
from gpuboost.plot.canvas import Estimator, axes_or_new, plain_text
from gpuboost.plot.column_axis import ColumnAxis
from gpuboost.plot.fitting import TextLimit, add_legend, finish, set_axis_title

DEPENDENCE_TITLE = "partial dependence (raw score)"
MOST_DEFAULT_PANELS = 12
PANELS_ACROSS = 3
PANEL_WIDTH = 3.8  # inches
PANEL_HEIGHT = 3.1


def partial_dependence(
    model: Estimator,
    feature_or_pair: Hashable | Sequence[Hashable],
    grid: Any = None,
    X: Any = None,
    *,
    sample_weight: Any = None,
    output: int | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the mean raw score as a curve over one column, or as a coloured map over a pair.

    Labels are ordered by their effect. Of more than 20, the ten lowest and the ten highest are shown.

    Parameters
    ----------
    model : estimator or search
        It must be fitted.
    feature_or_pair : str, int or a pair of them
        The column's name or position.
    grid : array-like or a pair of them, optional
        The values to set. By default they are the labels, or typical training values.
    X : array, data frame, sparse matrix or dict of shape (n_rows, n_columns), optional
        The rows to take the exact mean over. Without them the mean comes from walking the trees.
    sample_weight : array-like of shape (n_rows,), optional
        The weights of the rows of `X` in that mean.
    output : int, optional
        Of several classes or outputs, the position of the one to draw. A map needs it. Without it, there is a curve
        for each.
    ax : matplotlib.axes.Axes, optional
        Where to draw. By default a new figure is made.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.
    """
    result = model.partial_dependence(feature_or_pair, grid, X, sample_weight=sample_weight)
    fitted = model.model_
    is_map = is_pair(feature_or_pair)
    values = result.values
    if is_map or output is not None:
        values = select_output(values, output, fitted.n_outputs)

    columns = find_columns(fitted, feature_or_pair)
    ax = axes_or_new(ax)
    if is_map:
        across = column_axis(fitted, columns[0], result.grid[0])
        upwards = column_axis(fitted, columns[1], result.grid[1])
        draw_map(ax, across, upwards, values)
    else:
        draw_effect(ax, fitted, column_axis(fitted, columns[0], result.grid), values, marker=".")
        set_axis_title(ax, ax.yaxis, DEPENDENCE_TITLE)
    return finish(ax)


def select_output(values: HostArray, output: int | None, n_outputs: int) -> HostArray:
    """One output's values. They have a last axis for the outputs only if there are several."""
    if output is None and n_outputs == 1:
        return values
    integer(0, n_outputs - 1).check("output, the position of a class or of another output,", output)
    if n_outputs == 1:
        return values
    return values[..., output]


def column_axis(model: Model, column: int, grid: HostArray) -> ColumnAxis:
    return ColumnAxis(model.schema.name_of(column), grid, is_categorical=column in model.schema.labels)


def draw_map(ax: Axes, across: ColumnAxis, upwards: ColumnAxis, values: HostArray) -> None:
    """`values` is [point across, point upwards]."""
    shown_across = across.points_to_show(values.mean(axis=1))
    shown_upwards = upwards.points_to_show(values.mean(axis=0))
    x = across.lay_out(ax, ax.xaxis, shown_across)
    y = upwards.lay_out(ax, ax.yaxis, shown_upwards)
    shown_values = values[np.ix_(shown_across, shown_upwards)]
    mesh = ax.pcolormesh(x, y, shown_values.T, shading="nearest")
    scale = ax.figure.colorbar(mesh, ax=ax).ax
    set_axis_title(scale, scale.yaxis, DEPENDENCE_TITLE)


def draw_effect(ax: Axes, model: Model, across: ColumnAxis, values: HostArray, **line_style: Any) -> None:
    """Draw `values`, which are [point] or [point, output], as a line for each output, or as dots over labels."""
    n_points = len(across.grid)
    values = values.reshape(n_points, -1)
    shown = across.points_to_show(values[:, 0])
    if len(shown) < n_points:
        title = ax.set_title(f"lowest and highest of {n_points:,} labels", fontsize="small")
        TextLimit(ax, [title], width=1)
    if across.is_categorical:
        line_style = {"marker": "o", "linestyle": ""}
    x = across.lay_out(ax, ax.xaxis, shown)
    lines = ax.plot(x, values[shown], **line_style)
    ax.grid(alpha=0.3)
    if len(lines) > 1:
        add_legend(ax, lines, output_names(model), size="small")


def output_names(model: Model) -> list[str]:
    """For a model with several outputs: its classes, its targets' names, its mean and spread, or else numbers."""
    if model.link.has_spread:
        return list(MEAN_AND_SPREAD)
    names = model.output_names if model.classes is None else list(model.classes)
    return [plain_text(name, width=20, lines=1) for name in names or range(model.n_outputs)]


def coordinate_functions(
    model: Estimator, features: Sequence[Hashable] | None = None, *, ax: Axes | Sequence[Axes] | HostArray | None = None
) -> HostArray:
    """Draw the step functions of a model without interactions, each in a panel of its own.

    Parameters
    ----------
    model : estimator or search
        It must be fitted, and each of its trees must split on one column only, as with `max_depth=1`.
    features : list of str or int, optional
        The columns' names or positions. By default they are the most important of those with splits, up to twelve.
    ax : matplotlib.axes.Axes or an array of them, optional
        Where to draw, with at least as many axes as there are features. By default a new figure is made, whose panels
        share their y axis.

    Returns
    -------
    ndarray of matplotlib.axes.Axes
        The panels, in one dimension.
    """
    functions = model.coordinate_functions()
    fitted = model.model_
    if features is None:
        shares = model.feature_importances_
        n_columns_used = int(np.count_nonzero(shares))
        n_panels = min(max(n_columns_used, 1), MOST_DEFAULT_PANELS)
        columns = most_important(shares, n_panels)
    else:
        columns = [fitted.schema.find(feature) for feature in features]
    if ax is None:
        ax = new_panels(len(columns))
    panels = np.asarray(ax).ravel()
    if len(panels) < len(columns):
        raise ValueError(f"ax has {len(panels)} axes for {len(columns)} features.")

    for panel, column in zip(panels, columns, strict=False):
        draw_steps(panel, fitted, column, functions.functions[column])
        set_axis_title(panel, panel.yaxis, "part of the raw score")
        finish(panel)
    return panels


def new_panels(n_panels: int) -> list[Axes]:
    """Axes in the rows of a new figure. They share their y axis, so that the columns' effects can be compared."""
    n_across = min(n_panels, PANELS_ACROSS)
    n_down = math.ceil(n_panels / PANELS_ACROSS)
    figure = plt.figure(figsize=(PANEL_WIDTH * n_across, PANEL_HEIGHT * n_down), layout="constrained")
    panels = [figure.add_subplot(n_down, n_across, index + 1) for index in range(n_panels)]
    for panel in panels[1:]:
        panel.sharey(panels[0])
    return panels


def draw_steps(ax: Axes, model: Model, column: int, function: StepFunction) -> None:
    if function.categories is not None:
        draw_effect(ax, model, column_axis(model, column, function.categories), function.values)
        return
    # The thresholds put each step in its exact place, and the typical values extend the line over the column's range.
    grid = np.union1d(default_grid(model, column), np.asarray(function.thresholds))
    grid = grid[np.isfinite(grid)]
    overhang = (grid[-1] - grid[0]) / 50  # The last point may be a threshold, and the step after it should show.
    grid = np.append(grid, grid[-1] + overhang)
    draw_effect(ax, model, column_axis(model, column, grid), function(grid), drawstyle="steps-pre")
