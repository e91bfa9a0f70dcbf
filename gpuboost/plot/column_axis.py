"""A column's values along an axis of a plot: which of them are shown, in what order, and how they are labelled."""

import math
from collections.abc import Hashable
from typing import NamedTuple

import matplotlib.dates as dates
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis

from gpuboost.array_types import HostArray
from gpuboost.plot.canvas import column_title
from gpuboost.plot.fitting import NAME_SHARE, SHORTEST_NAME, TextLimit, fitted_text, frame_points, set_axis_title

MOST_LABELS = 20  # on an axis of categories
CROWDED_LABELS = 8  # From this many on, labels under the x axis are turned more steeply.
LONGEST_LABEL = 22  # characters


class ColumnAxis(NamedTuple):
    """A column, and the values of it at which an effect is known."""

    name: Hashable
    grid: HostArray  # [point]: numbers, dates, durations or labels
    is_categorical: bool

    def points_to_show(self, effects: HostArray) -> HostArray:
        """Positions in the grid, in their order along the axis. `effects` is [point].

        Labels have no order of their own, so they go by rising effect. Of too many, those at both ends are shown.
        """
        if not self.is_categorical:
            return np.argsort(self.grid, kind="stable")
        order = np.argsort(effects, kind="stable")
        if len(order) <= MOST_LABELS:
            return order
        n_at_each_end = MOST_LABELS // 2
        return np.concatenate([order[:n_at_each_end], order[-n_at_each_end:]])

    def lay_out(self, ax: Axes, axis: Axis, shown: HostArray) -> HostArray:
        """Give a plot's axis its title and ticks, and return the coordinates on it of the points in `shown`."""
        values = self.grid[shown]
        holds_dates = values.dtype.kind == "M"
        holds_durations = values.dtype.kind == "m"

        title = column_title(self.name)
        if holds_durations:
            title += " (seconds)"
        set_axis_title(ax, axis, title)

        if self.is_categorical:
            tick_each_label(ax, axis, values)
            return np.arange(len(values))
        if holds_durations:
            return values / np.timedelta64(1, "s")
        if holds_dates:
            locator = dates.AutoDateLocator(minticks=3, maxticks=7)
            axis.set(major_locator=locator, major_formatter=dates.ConciseDateFormatter(locator))
        return values


def tick_each_label(ax: Axes, axis: Axis, labels: HostArray) -> None:
    ticks = range(len(labels))
    width, height = frame_points(ax)
    widths = range(SHORTEST_NAME, LONGEST_LABEL)
    tick_share = 0.9 / len(labels)  # The frame has margins beyond its first and last ticks.
    if axis is ax.yaxis:
        texts = [fitted_text(label, NAME_SHARE * width, "small", lines=1, widths=widths) for label in labels]
        axis.set_ticks(ticks, texts, size="small")
        TextLimit(ax, axis.get_ticklabels(), height=tick_share)
        return

    degrees = 30 if len(labels) < CROWDED_LABELS else 70
    angle = math.radians(degrees)
    points = NAME_SHARE * min(height / math.sin(angle), width / math.cos(angle))
    texts = [fitted_text(label, points, "small", lines=1, widths=widths) for label in labels]
    axis.set_ticks(ticks, texts, size="small", rotation=degrees, ha="right", rotation_mode="anchor")
    TextLimit(ax, axis.get_ticklabels(), line=tick_share * math.sin(angle))
