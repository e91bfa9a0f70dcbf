"""One tree, drawn from left to right so that long names have room."""

from dataclasses import replace
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from gpuboost.array_types import HostArray
from gpuboost.data.columns import in_user_units
from gpuboost.estimators.rules import integer
from gpuboost.explain.trees import tree_table
from gpuboost.plot.canvas import axes_or_new, text


def question(model: Any, table: dict[str, HostArray], node: int) -> str:
    name, labels = text(table["feature_name"][node], 26), table["left_categories"][node]
    if labels is not None:
        more = f" and {len(labels) - 3} more" if len(labels) > 3 else ""
        return (
            f"{name}\n{text('in ' + ', '.join(map(str, labels[:3])) + more, 26)}" if labels else f"{name}\nis missing"
        )
    threshold = table["threshold"][node]
    if threshold == np.inf:
        return f"{name}\nis present"
    if table["on_statistic"][node]:
        return f"{name}\nstatistic ≤ {threshold:.4g}"
    value = in_user_units(model.model_.schema.kinds[table["feature"][node]], np.array(threshold))
    return f"{name}\n≤ {value:.6g}" if value.dtype.kind == "f" else f"{name}\n≤ {value.item()}"


def tree(model: Any, index: int = 0, *, max_depth: int = 4, ax: Axes | None = None) -> Axes:
    """The tree that `tree_table` numbers `index`, down to `max_depth`."""
    forest = model.model_.forest
    integer(0, len(forest.sizes) - 1).check("index", index)
    integer(1).check("max_depth", max_depth)
    number, output = divmod(index, forest.n_outputs)
    table = tree_table(replace(model.model_, forest=forest.rounds(number, number + 1)))
    table = {name: values[table["tree"] == output] for name, values in table.items()}
    depth, heights = table["depth"], {}
    ends: list[int] = []

    def lay_out(node: int) -> float:
        if table["left"][node] < 0 or depth[node] == max_depth:
            heights[node] = -float(len(ends))
            ends.append(node)
        else:
            heights[node] = (lay_out(table["left"][node]) + lay_out(table["right"][node])) / 2
        return heights[node]

    lay_out(0)
    deepest = depth[ends].max()
    ax = axes_or_new(ax, 2.4 * (deepest + 1), 0.8 + 0.55 * len(ends))
    for node, height in heights.items():
        if node in ends:
            label = f"{table['value'][node]:+.4g}\n{table['count'][node]:,} rows" + ", more splits" * int(
                table["left"][node] > 0
            )
        else:
            label = question(model, table, node)
            for child, answer in [(table["left"][node], True), (table["right"][node], False)]:
                ax.plot(
                    depth[node] + np.array([0, 0, 1]),
                    [height, heights[child], heights[child]],
                    color="0.55",
                    linewidth=1,
                )
                words = ("yes" if answer else "no") + (
                    "\nor missing" if answer == table["missing_left"][node] else "\n"
                )
                ax.text(depth[node] + 0.62, heights[child], words, ha="right", va="center", fontsize=7, linespacing=1.7)
        box = {"boxstyle": "round", "facecolor": "#e4f0e0" if node in ends else "#e3ecf7", "edgecolor": "0.55"}
        ax.text(depth[node], height, label, ha="center", va="center", fontsize=8, bbox=box)
    ax.set(xlim=(-0.5, deepest + 0.5), ylim=(0.3 - len(ends), 0.7), title=f"tree {index}")
    ax.set_axis_off()
    return ax
