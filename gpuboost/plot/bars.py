"""Rankings as bars: the most important columns, and the pairs that interact most."""

from collections.abc import Hashable, Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.text import Text

from gpuboost.array_types import HostArray
from gpuboost.estimators.rules import integer
from gpuboost.plot.canvas import Estimator, axes_or_new, column_title
from gpuboost.plot.fitting import (
    LINE_HEIGHT,
    NAME_SHARE,
    TextLimit,
    finish,
    fitted_text,
    font_points,
    frame_points,
    set_axis_title,
    width_in_points,
)

INCHES_PER_BAR = 0.38
FEWEST_ROWS = 3  # A new figure is at least as high as for so many bars.
BAR_HEIGHT = 0.8  # rows
MARGIN_SHARE = 0.04  # of the longest bar, between it and the frame
ROW_MARGIN = 0.6  # rows between the middle of an outer bar and the frame
SMALLEST_TWO_LINE_FONT = 6  # points
VALUE_PADDING = 3  # points between the end of a bar and its value
VALUE_SHARE = 0.38  # of the frame's width. With its padding, a value fits into either half.


def importance(model: Estimator, top: int = 20, *, ax: Axes | None = None) -> Axes:
    """Draw a bar for each of the most important columns, with its share of the gain of all splits.

    Parameters
    ----------
    model : estimator or search
        It must be fitted.
    top : int, default=20
        The most columns to show.
    ax : matplotlib.axes.Axes, optional
        Where to draw. By default a new figure is made.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.
    """
    integer(1).check("top", top)
    shares = model.feature_importances_
    columns = most_important(shares, top)
    names = [[model.model_.schema.name_of(column)] for column in columns]
    ax = draw_bars(ax, names, 100 * shares[columns], value_format=".1f")
    set_axis_title(ax, ax.xaxis, "share of the loss reduction (%)")
    return finish(ax)


def most_important(shares: HostArray, n_columns: int) -> list[int]:
    """The columns with the largest shares, the largest first."""
    return np.argsort(-shares, kind="stable")[:n_columns].tolist()


def interactions(
    model: Estimator,
    X: Any,
    top: int = 10,
    *,
    sample_weight: Any = None,
    output: int | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw a bar for each of the pairs of columns that interact most, as `model.strongest_interactions` finds them.

    Parameters
    ----------
    model : estimator or search
        It must be fitted.
    X : array, data frame, sparse matrix or dict of shape (n_rows, n_columns)
        The rows to take the mean over.
    top : int, default=10
        The most pairs to show.
    sample_weight : array-like of shape (n_rows,), optional
        The weights of the rows in that mean.
    output : int, optional
        Of several classes or outputs, the position of the one to draw. By default their strengths are added.
    ax : matplotlib.axes.Axes, optional
        Where to draw. By default a new figure is made.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.
    """
    pairs = model.strongest_interactions(X, top, sample_weight=sample_weight, output=output)
    names = [[pair.first, pair.second] for pair in pairs]
    ax = draw_bars(ax, names, np.array([pair.strength for pair in pairs]), value_format=".3g")
    if not pairs:
        note = ax.text(0.5, 0.5, "no interactions", ha="center", va="center", transform=ax.transAxes)
        TextLimit(ax, [note], width=0.9)
        ax.set_xticks([])
    set_axis_title(ax, ax.xaxis, "mean |interaction| (raw score)")
    return finish(ax)


def draw_bars(ax: Axes | None, names: Sequence[Sequence[Hashable]], values: HostArray, value_format: str) -> Axes:
    """A bar for each value, the first at the top. Each has the names of one column or of two."""
    n_rows = max(len(values), 1)
    ax = axes_or_new(ax, height=1 + INCHES_PER_BAR * max(n_rows, FEWEST_ROWS))
    names, values = names[::-1], values[::-1]  # Bars are drawn from the bottom up.
    ax.barh(range(len(values)), values, height=BAR_HEIGHT)
    longest = values.max(initial=0)
    ax.set_xlim(0, (1 + MARGIN_SHARE) * longest if longest > 0 else 1)
    ax.set_ylim(-ROW_MARGIN, n_rows - 1 + ROW_MARGIN)
    row_share = 1 / np.ptp(ax.get_ylim())  # of the frame's height

    name_bars(ax, names, row_share)
    labels = [label_bar(ax, position, value, value_format) for position, value in enumerate(values)]
    TextLimit(ax, labels, width=VALUE_SHARE, height=BAR_HEIGHT * row_share)
    return ax


def name_bars(ax: Axes, names: Sequence[Sequence[Hashable]], row_share: float) -> None:
    """Long names get a smaller font and a second line, as far as the rows' height allows, before they are cut."""
    titles = [[column_title(name) for name in each] for each in names]
    width, height = frame_points(ax)
    points = NAME_SHARE * width
    size = font_points(plt.rcParams["ytick.labelsize"])
    lines = 1
    if any(width_in_points(" × ".join(each), size) > points for each in titles):
        one_line_size = row_share * height / LINE_HEIGHT
        lines = 2 if one_line_size >= 2 * SMALLEST_TWO_LINE_FONT else 1
        size = min(size, font_points("small"), one_line_size / lines)
    ax.set_yticks(range(len(titles)), [bar_name(each, points, size, lines) for each in titles], fontsize=size)
    TextLimit(ax, ax.get_yticklabels(), height=row_share)


def bar_name(titles: Sequence[str], points: float, size: float, lines: int) -> str:
    """The name of a column or of a pair, for a width of so many points and a font of this size."""
    if len(titles) == 1:
        return fitted_text(titles[0], points, size, lines)
    first, second = (fitted_text(title, points, size, lines=1) for title in titles)
    if width_in_points(f"{first} × {second}", size) <= points:
        return f"{first} × {second}"
    if lines > 1:
        return f"{first}\n× {second}"
    return " × ".join(fitted_text(title, points / 2, size, lines=1) for title in titles)


def label_bar(ax: Axes, position: int, value: float, value_format: str) -> Text:
    """Write a value on whichever side of its bar's end has more room, so that it needs no margin of its own."""
    _, limit = ax.get_xlim()
    style: dict[str, Any] = {"xytext": (VALUE_PADDING, 0), "ha": "left"}
    if value > limit / 2:
        style = {"xytext": (-VALUE_PADDING, 0), "ha": "right", "color": "white"}
    text = format(value, value_format)
    return ax.annotate(text, (value, position), textcoords="offset points", va="center", fontsize="small", **style)
