"""Keeping text within its room, however long it is and however small the axes are.

A user's text is first wrapped and cut to suit the size that the axes have when the plot is made. Their final size is
known only after the figure's layout, so the invisible artists here look again just before each drawing.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import matplotlib.pyplot as plt
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.backend_bases import RendererBase
from matplotlib.font_manager import FontProperties
from matplotlib.layout_engine import ConstrainedLayoutEngine, TightLayoutEngine
from matplotlib.text import Text
from matplotlib.textpath import text_to_path
from matplotlib.ticker import MaxNLocator
from matplotlib.transforms import Bbox

from gpuboost.plot.canvas import plain_text

POINTS_PER_INCH = 72
LINE_HEIGHT = 1.25  # in font sizes
SHRINKAGE = 0.9  # of a font or of a line's characters, in each try at making them fit
MOST_TRIES = 20
SHORTEST_NAME = 8  # A line of a name keeps so many characters, however little room there is,
SHORTEST_TITLE = 20  # and one of a title so many.
LONGEST_LINE = 36

# These are shares of the frame's width or height.
NAME_SHARE = 0.45  # for names beside or below it
LEGEND_SHARE = 0.75  # A layout may yet make the frame smaller.
SMALLEST_FRAME = 0.4  # that is left when it gives way to its labels

LEGEND_ROW_HEIGHT = 1.6  # in font sizes
GAP_POINTS = 2  # between neighbouring texts


def pixels_per_point(ax: Axes) -> float:
    return ax.figure.dpi / POINTS_PER_INCH


def frame_points(ax: Axes) -> tuple[float, float]:
    """The width and the height that the axes have now."""
    return ax.bbox.width / pixels_per_point(ax), ax.bbox.height / pixels_per_point(ax)


def font_points(size: float | str) -> float:
    """A font's size, which matplotlib also takes as a word such as "small"."""
    return FontProperties(size=size).get_size_in_points()


def width_in_points(text: str, size: float | str) -> float:
    font = FontProperties(size=size)
    widths = [text_to_path.get_text_width_height_descent(line, font, ismath=False)[0] for line in text.split("\n")]
    return max(widths)


def fitted_text(
    value: object, points: float, size: float | str, lines: int, widths: range = range(SHORTEST_NAME, LONGEST_LINE)
) -> str:
    """`plain_text` with as many characters to a line, among `widths`, as fit into so many points."""
    width = widths.stop
    while width > widths.start and width_in_points(plain_text(value, width, lines), size) > points:
        width = max(int(SHRINKAGE * width), widths.start)
    return plain_text(value, width, lines)


class Fitter(Artist):
    """It draws nothing. Its turn comes after the figure's layout and before all else in its axes, which it adjusts."""

    zorder = -math.inf

    def __init__(self, ax: Axes) -> None:
        super().__init__()
        self.ax = ax
        self.set_in_layout(False)
        ax.add_artist(self)


class TextLimit(Fitter):
    """Shrinks some texts alike until each fits into shares of the frame's width and height.

    A slanted text may pass its neighbours, so it is limited by `line`: the share of the width for its line's height.
    """

    def __init__(
        self, ax: Axes, texts: Sequence[Text], width: float = math.inf, height: float = math.inf, line: float = math.inf
    ) -> None:
        super().__init__(ax)
        self.texts = list(texts)
        self.shares = (width, height, line)

    def draw(self, renderer: RendererBase) -> None:
        texts = [text for text in self.texts if text.figure is not None]  # The user may have removed some.
        for _ in range(MOST_TRIES):
            if all(self.has_room(text, renderer) for text in texts):
                return
            for text in texts:
                text.set_fontsize(SHRINKAGE * font_points(text.get_fontsize()))

    def has_room(self, text: Text, renderer: RendererBase) -> bool:
        width_share, height_share, line_share = self.shares
        extent = text.get_window_extent(renderer)
        line_height = LINE_HEIGHT * font_points(text.get_fontsize()) * pixels_per_point(self.ax)
        return bool(
            extent.width <= width_share * self.ax.bbox.width
            and extent.height <= height_share * self.ax.bbox.height
            and line_height <= line_share * self.ax.bbox.width
        )


class TickSpacer(Fitter):
    """Parts the numbers or dates under the frame. Matplotlib counts on short ones when it chooses the ticks."""

    def draw(self, renderer: RendererBase) -> None:
        locator = self.ax.xaxis.get_major_locator()
        for _ in range(MOST_TRIES):
            labels = self.level_labels()
            extents = sorted((label.get_window_extent(renderer) for label in labels), key=lambda extent: extent.x0)
            gaps = [right.x0 - left.x1 for left, right in pairwise(extents)]
            if min(gaps, default=math.inf) >= GAP_POINTS * pixels_per_point(self.ax):
                return
            if isinstance(locator, MaxNLocator) and len(labels) > 3:
                locator.set_params(nbins=len(labels) - 2)
            else:
                self.ax.xaxis.set_tick_params(labelsize=SHRINKAGE * font_points(labels[0].get_fontsize()))

    def level_labels(self) -> list[Text]:
        """Those that are drawn, and not turned."""
        low, high = sorted(self.ax.xaxis.get_view_interval())
        labels = self.ax.xaxis.get_ticklabels()
        return [label for label in labels if low <= label.get_position()[0] <= high and label.get_rotation() == 0]


def set_axis_title(ax: Axes, axis: Axis, title: object) -> None:
    """The title is any text, and will be no longer than its side of the frame."""
    width, height = frame_points(ax)
    is_below = axis is ax.xaxis
    length = width if is_below else height
    widths = range(SHORTEST_TITLE, LONGEST_LINE)
    axis.set_label_text(fitted_text(title, length, axis.label.get_fontsize(), lines=2, widths=widths))
    if is_below:
        TextLimit(ax, [axis.label], width=1)
    else:
        TextLimit(ax, [axis.label], height=1)


def add_legend(
    ax: Axes, handles: Sequence[Artist], labels: Sequence[str], size: float | str | None = None, place: Any = None
) -> None:
    """A legend within the frame, with as many columns and as small a font as that takes."""
    _, height = frame_points(ax)
    points = font_points(size or plt.rcParams["legend.fontsize"])
    for _ in range(MOST_TRIES):
        n_columns = math.ceil(len(labels) * LEGEND_ROW_HEIGHT * points / (LEGEND_SHARE * height))
        # The search for the best place is slow, so a legend is measured in a fixed one.
        legend = ax.legend(handles, labels, fontsize=points, ncols=n_columns, loc="upper right")
        extent = legend.get_window_extent()
        excess = max(extent.width / ax.bbox.width, extent.height / ax.bbox.height) / LEGEND_SHARE
        if excess <= 1:
            break
        points *= min(SHRINKAGE, 1 / math.sqrt(excess))
    legend.set_loc(place or plt.rcParams["legend.loc"])


def finish(ax: Axes) -> Axes:
    """The last step of a plot that has a frame."""
    TickSpacer(ax)
    formatter = ax.xaxis.get_major_formatter()
    formatter.format_ticks(ax.get_xticks().tolist())
    if formatter.get_offset():  # A common factor such as 1e6, or a year, would stand on the line of the title.
        ax.xaxis.labelpad = plt.rcParams["axes.labelpad"] + LINE_HEIGHT * font_points(
            ax.xaxis.offsetText.get_fontsize()
        )

    figure: Any = ax.get_figure(root=True)
    has_layout = isinstance(figure.get_layout_engine(), ConstrainedLayoutEngine | TightLayoutEngine)
    if not has_layout or ax.get_subplotspec() is None:
        give_way_to_labels(ax)
    return ax


def give_way_to_labels(ax: Axes) -> None:
    """Move the frame's left and lower sides in, until its labels are within the figure and clear of other axes."""
    frame = ax.bbox.frozen()
    others = [other.bbox for other in ax.figure.axes if other is not ax]
    beside = [other.x1 for other in others if other.x1 <= frame.x0 and other.y0 < frame.y1 and other.y1 > frame.y0]
    below = [other.y1 for other in others if other.y1 <= frame.y0 and other.x0 < frame.x1 and other.x1 > frame.x0]
    gap = GAP_POINTS * pixels_per_point(ax)
    left_limit = max(beside, default=ax.figure.bbox.x0) + gap
    lower_limit = max(below, default=ax.figure.bbox.y0) + gap

    with_labels = ax.get_tightbbox(bbox_extra_artists=[], for_layout_only=True) or frame
    to_the_right = min(max(left_limit - with_labels.x0, 0), (1 - SMALLEST_FRAME) * frame.width)
    upwards = min(max(lower_limit - with_labels.y0, 0), (1 - SMALLEST_FRAME) * frame.height)
    if to_the_right or upwards:
        smaller = Bbox.from_extents(frame.x0 + to_the_right, frame.y0 + upwards, frame.x1, frame.y1)
        ax.set_position(smaller.transformed(ax.figure.transSubfigure.inverted()))
        ax.set_in_layout(True)  # `set_position` takes the axes out of any layout that the user asks for later.
