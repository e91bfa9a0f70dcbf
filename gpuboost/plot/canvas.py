"""What all plots share."""

import textwrap
from collections.abc import Hashable
from typing import Any

import matplotlib.pyplot as plt
from matplotlib.axes import Axes

from gpuboost.estimators.rules import integer


def axes_or_new(ax: Axes | None, width: float = 6.4, height: float = 4.2) -> Axes:
    return plt.subplots(figsize=(width, height), layout="constrained")[1] if ax is None else ax


def text(value: Any, width: int = 30, lines: int = 2) -> str:
    """A user's text, wrapped, with no dollar sign read as mathematics.

    Too long a text loses its middle, since names tend to differ at their ends.
    """
    words, room = " ".join(str(value).split()), width * lines - 5 * (lines - 1)
    if len(words) > room:
        words = f"{words[: room // 2]}…{words[-((room - 1) // 2) :]}"
    return textwrap.fill(words, width).replace("$", r"\$")


def feature_text(feature: Hashable, width: int = 30, lines: int = 2) -> str:
    return text(f"x{feature}" if isinstance(feature, int) else feature, width, lines)


def output_names(model: Any, n_outputs: int) -> list[str]:
    classes = getattr(model, "classes_", ())
    return [text(each, 20, 1) for each in (classes if len(classes) == n_outputs else range(n_outputs))]


def check_output(output: int | None, n_outputs: int) -> int:
    if output is None and n_outputs == 1:
        return 0
    integer(0, n_outputs - 1).check("output, the position of a class,", output)
    return int(output or 0)
