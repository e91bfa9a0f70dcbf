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


def axes_or_new(ax: Axes | None, width: float = 6.4, height: float = 4.2) -> Axes:
    """The given axes, or else those of a new figure of this size in inches."""
    if ax is not None:
        return ax
    _, new_axes = plt.subplots(figsize=(width, height), layout="constrained")
    return new_axes


def plain_text(value: object, width: int = 30, lines: int = 2) -> str:
    """A user's text, wrapped to at most so many lines of `width` characters, with its dollar signs escaped.

    Too long a text loses its middle, since names tend to differ at their ends.
    """
    words = " ".join(str(value).split())
    room = width * lines
    while len(wrapped := textwrap.wrap(shorten(words, room), width)) > lines:
        room -= 1  # Wrapping at spaces leaves some of each line unused.
    return "\n".join(wrapped).replace("$", r"\$")


def shorten(words: str, length: int) -> str:
    if len(words) <= length:
        return words
    n_first = length // 2
    n_last = length - n_first - 1  # The ellipsis takes one character.
    return f"{words[:n_first]}…{words[-n_last:]}"


def column_title(name: Hashable) -> str:
    """A column's name, not yet made fit to show. Columns that have only positions are x0, x1 and so on."""
    return f"x{name}" if isinstance(name, int) else str(name)
