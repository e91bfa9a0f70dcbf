"""What all plots share: new axes, and a user's names and labels made fit to show.

Any text that comes from the user must pass through `plain_text`, since matplotlib reads what stands between dollar
signs as mathematics, and raises an error if it is none.
"""

import textwrap
from collections.abc import Hashable
from typing import Any, TypeAlias

import matplotlib.pyplot as plt
from matplotlib.axes import Axes

from gpuboost.estimators.base import BaseEnsemble
from gpuboost.estimators.search import BaseSearch

Estimator: TypeAlias = BaseEnsemble | BaseSearch[Any]

LOST_AT_LINE_BREAK = 5  # Wrapping at a space leaves about this many characters of a line unused.


def axes_or_new(ax: Axes | None, width: float = 6.4, height: float = 4.2) -> Axes:
    """The given axes, or else those of a new figure of this size in inches."""
    if ax is not None:
        return ax
    _, new_axes = plt.subplots(figsize=(width, height), layout="constrained")
    return new_axes


def plain_text(value: object, width: int = 30, lines: int = 2) -> str:
    """A user's text, wrapped to about so many lines of `width` characters, with its dollar signs escaped.

    Too long a text loses its middle, since names tend to differ at their ends.
    """
    words = " ".join(str(value).split())
    room = width * lines - LOST_AT_LINE_BREAK * (lines - 1)
    if len(words) > room:
        n_first = room // 2
        n_last = room - n_first - 1  # The ellipsis takes one character.
        words = f"{words[:n_first]}…{words[-n_last:]}"
    return textwrap.fill(words, width).replace("$", r"\$")


def column_text(name: Hashable) -> str:
    """A column's name for an axis. Columns that have only positions are x0, x1 and so on."""
    if isinstance(name, int):
        name = f"x{name}"
    return plain_text(name, width=36)
