"""One tree, drawn from left to right so that long names have room.

A node's x is its depth. The tips, which are the leaves and the splits at which the drawing stops, have a line each:
the first is at y = 0, the next at y = −1, and so on. Every other node stands midway between its children.
"""

from dataclasses import replace
from typing import TypeAlias

import numpy as np
from matplotlib.axes import Axes
from matplotlib.text import Text

from gpuboost.array_types import HostArray
from gpuboost.data.columns import in_user_units
from gpuboost.data.schema import Schema
from gpuboost.estimators.rules import integer
from gpuboost.explain.trees import NO_CHILD, tree_table
from gpuboost.model.model import Model
from gpuboost.plot.canvas import Estimator, axes_or_new, plain_text
from gpuboost.plot.fitting import TextLimit

NodeTable: TypeAlias = dict[str, HostArray]  # one tree's part of the tree table

INCHES_PER_DEPTH = 2.6
INCHES_PER_TIP = 0.55
BOX_CHARACTERS = 26  # in a line of a box
MOST_LISTED_LABELS = 3
LINE_COLOR = "0.55"
SPLIT_COLOR = "#e3ecf7"
TIP_COLOR = "#e4f0e0"

# The room for each kind of text, as a width in depths and a height in tips. A box's padding comes on top of it.
TIP_ROOM = (0.68, 0.72)
SPLIT_ROOM = (0.68, 1.3)
ANSWER_ROOM = (0.24, 0.9)


def tree(model: Estimator, index: int = 0, *, max_depth: int = 4, ax: Axes | None = None) -> Axes:
    """Draw one tree, with a question at each split, and at each leaf its value and its number of training rows.

    Parameters
    ----------
    model : estimator or search
        It must be fitted.
    index : int, default=0
        The tree's number, as in `model.tree_table()`.
    max_depth : int, default=4
        The depth at which the drawing stops. A split at that depth is drawn like a leaf, with the words "more splits".
    ax : matplotlib.axes.Axes, optional
        Where to draw. By default a new figure is made, of a size that suits the tree.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.
    """
    fitted = model.model_
    integer(0, fitted.forest.n_trees - 1).check("index", index)
    integer(1).check("max_depth", max_depth)
    table = table_of_tree(fitted, index)
    heights, tips = lay_out(table, max_depth)
    deepest = table["depth"][tips].max()

    ax = axes_or_new(ax, width=INCHES_PER_DEPTH * (deepest + 1), height=0.8 + INCHES_PER_TIP * len(tips))
    ax.set(xlim=(-0.5, deepest + 0.5), ylim=(0.3 - len(tips), 0.7), title=f"tree {index}")
    ax.set_axis_off()
    tip_boxes, split_boxes, answers = [], [], []
    for node, height in heights.items():
        place = (table["depth"][node], height)
        if node in tips:
            tip_boxes.append(draw_box(ax, place, tip_text(table, node), TIP_COLOR))
        else:
            answers += draw_branches(ax, table, node, heights)
            split_boxes.append(draw_box(ax, place, question_text(fitted.schema, table, node), SPLIT_COLOR))
    for texts, (width, height) in [(tip_boxes, TIP_ROOM), (split_boxes, SPLIT_ROOM), (answers, ANSWER_ROOM)]:
        TextLimit(ax, texts, width=width / np.ptp(ax.get_xlim()), height=height / np.ptp(ax.get_ylim()))
    return ax


def draw_box(ax: Axes, place: tuple[float, float], label: str, color: str) -> Text:
    box = {"boxstyle": "round", "facecolor": color, "edgecolor": LINE_COLOR}
    return ax.text(*place, label, ha="center", va="center", fontsize=8, bbox=box)


def table_of_tree(model: Model, index: int) -> NodeTable:
    """Only the tree's own round is tabulated, since the whole table of a large model is slow to make."""
    round_number, tree_in_round = divmod(index, model.n_outputs)
    own_round = model.forest.rounds(round_number, round_number + 1)
    table = tree_table(replace(model, forest=own_round))
    is_in_tree = table["tree"] == tree_in_round
    return {name: values[is_in_tree] for name, values in table.items()}


def lay_out(table: NodeTable, max_depth: int) -> tuple[dict[int, float], list[int]]:
    """The y of each node that is drawn, and the tips from top to bottom."""
    heights: dict[int, float] = {}
    tips: list[int] = []

    def place(node: int) -> None:
        left = table["left"][node]
        right = table["right"][node]
        if left == NO_CHILD or table["depth"][node] == max_depth:
            heights[node] = -float(len(tips))
            tips.append(node)
            return
        place(left)
        place(right)
        heights[node] = (heights[left] + heights[right]) / 2

    place(0)
    return heights, tips


def draw_branches(ax: Axes, table: NodeTable, node: int, heights: dict[int, float]) -> list[Text]:
    """Draw an elbow from a split to each child, and return the answers that lead there."""
    answers = []
    depth = table["depth"][node]
    side_of_missing = "left" if table["missing_left"][node] else "right"
    for side, answer in [("left", "yes"), ("right", "no")]:
        child_height = heights[table[side][node]]
        ax.plot([depth, depth, depth + 1], [heights[node], child_height, child_height], color=LINE_COLOR, linewidth=1)
        # The text always has two lines, so that the branch runs between them.
        second_line = "or missing" if side == side_of_missing else ""
        words = f"{answer}\n{second_line}"
        answers.append(ax.text(depth + 0.62, child_height, words, ha="right", va="center", fontsize=7, linespacing=1.7))
    return answers


def tip_text(table: NodeTable, node: int) -> str:
    label = f"{table['value'][node]:+.4g}\n{table['count'][node]:,} rows"
    if table["left"][node] != NO_CHILD:
        label += ", more splits"
    return label


def question_text(schema: Schema, table: NodeTable, node: int) -> str:
    """The column's name, and under it what is true of the rows that go left."""
    names = [table[key][node] for key in ("feature_name", "paired_with") if table[key][node] is not None]
    name = plain_text(" & ".join(names), BOX_CHARACTERS)
    labels = table["left_categories"][node]
    if labels is None:
        return f"{name}\n{threshold_text(schema, table, node)}"
    return f"{name}\n{labels_text(labels)}"


def threshold_text(schema: Schema, table: NodeTable, node: int) -> str:
    threshold = table["threshold"][node]
    if threshold == np.inf:
        return "is present"
    if table["on_statistic"][node]:
        return f"statistic ≤ {threshold:.4g}"
    if table["sum_sign"][node]:
        return f"{'sum' if table['sum_sign'][node] > 0 else 'difference'} ≤ {threshold:.4g}"
    if table["on_count"][node]:
        return f"rows ≤ {threshold:.4g}"
    kind = schema.kinds[table["feature"][node]]
    value = in_user_units(kind, np.array(threshold))
    if value.dtype.kind == "f":
        return f"≤ {value:.6g}"
    return f"≤ {value.item()}"  # a date or a duration


def labels_text(labels: list[object]) -> str:
    if not labels:
        return "is missing"
    words = "in " + ", ".join(str(label) for label in labels[:MOST_LISTED_LABELS])
    n_unlisted = len(labels) - MOST_LISTED_LABELS
    if n_unlisted > 0:
        words += f" and {n_unlisted} more"
    return plain_text(words, BOX_CHARACTERS)
