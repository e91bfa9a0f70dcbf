"""A metric against the number of rounds: of one fit, or of each candidate of a search.

The labels use the tutorial's letters: B is the number of rounds, and d the number of splits in a tree.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from gpuboost.array_types import HostArray
from gpuboost.estimators.base import BaseBoosting
from gpuboost.estimators.cross_validation import Curve
from gpuboost.estimators.rules import one_of
from gpuboost.estimators.search import BaseSearch
from gpuboost.plot.canvas import Estimator, axes_or_new
from gpuboost.plot.fitting import LEGEND_SHARE, add_legend, finish, fitted_text, frame_points, set_axis_title

# The room below and above a search's curves, as shares of their range. The legend needs some.
MARGIN_BELOW = 0.08
MARGIN_ABOVE = 0.3

CANDIDATE_WIDTHS = range(40, 80)  # the characters in a line of the legend


def learning_curves(model: Estimator, metric: str | None = None, *, ax: Axes | None = None) -> Axes:
    """Draw a metric after each round, on the training rows and on any validation rows.

    If early stopping dropped the last rounds, a dotted line marks the last that was kept.

    Parameters
    ----------
    model : estimator or search
        It must be fitted.
    metric : str, optional
        One of the metrics in `model.history_`. By default it is the first.
    ax : matplotlib.axes.Axes, optional
        Where to draw. By default a new figure is made.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.
    """
    if not isinstance(model, BaseBoosting | BaseSearch):
        raise ValueError(f"{type(model).__name__} has no learning curves: only boosting measures its rounds.")
    history = model.history_
    metric_names = list(history["train"])
    one_of(*metric_names, None).check("metric", metric)
    if metric is None:
        metric = metric_names[0]

    ax = axes_or_new(ax)
    for part, curves in history.items():
        is_measured = ~np.isnan(curves[metric])
        ax.plot(round_numbers(curves[metric])[is_measured], curves[metric][is_measured], label=part)
    n_kept = model.n_estimators_
    n_run = len(history["train"][metric])
    if n_kept < n_run:
        mark_round(ax, n_kept, f"kept: {n_kept} rounds")
    label_axes(ax, metric)
    return finish(ax)


def cv_curves(search: BaseSearch[Any], *, ax: Axes | None = None) -> Axes:
    """Draw each candidate's held-out metric after each round, as the mean over the folds.

    A dot marks each candidate's best round. The chosen candidate is drawn thicker, with a dotted line at its round.
    If several were combined, each of those is drawn thicker, and the legend has its weight.

    Parameters
    ----------
    search : BoostingRegressorCV or BoostingClassifierCV
        It must be fitted.
    ax : matplotlib.axes.Axes, optional
        Where to draw. By default a new figure is made.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.
    """
    if not hasattr(search, "cv_curves_"):
        raise ValueError("cv_curves needs a fitted BoostingRegressorCV or BoostingClassifierCV.")
    ax = axes_or_new(ax)
    curves = search.cv_curves_
    for curve, weight in zip(curves, search.cv_results_["weight"], strict=True):
        draw_candidate(ax, curve, weight)
    if not search.members_:
        mark_round(ax, search.n_estimators_, f"B = {search.n_estimators_}")
    zoom_to_late_rounds(ax, curves)
    label_axes(ax, f"held-out {curves[0].metric}")
    return finish(ax)


def draw_candidate(ax: Axes, curve: Curve, weight: float) -> None:
    width, _ = frame_points(ax)
    label = fitted_text(candidate_text(curve.params), LEGEND_SHARE * width, "small", lines=4, widths=CANDIDATE_WIDTHS)
    if weight == 1:
        label += " (chosen)"
    elif weight > 0:
        label += f" (weight {weight:.2f})"
    line_width = 2.2 if weight > 0 else 1.1
    (line,) = ax.plot(round_numbers(curve.mean), curve.mean, label=label, linewidth=line_width)
    best_value = curve.mean[curve.best_round - 1]
    ax.plot(curve.best_round, best_value, "o", color=line.get_color(), markersize=5)


def candidate_text(parameters: Mapping[str, Any]) -> str:
    if not parameters:
        return "defaults"
    sets_only_tree_size = list(parameters) == ["max_leaf_nodes"]
    if sets_only_tree_size and parameters["max_leaf_nodes"] is not None:
        n_splits = parameters["max_leaf_nodes"] - 1
        return f"d = {n_splits}"
    return ", ".join(f"{name}={value}" for name, value in parameters.items())


def zoom_to_late_rounds(ax: Axes, curves: Sequence[Curve]) -> None:
    """Fit the y axis to each curve from a quarter of its best round on. The steep start would flatten the rest."""
    values = np.concatenate([curve.mean[curve.best_round // 4 :] for curve in curves])
    values = values[np.isfinite(values)]
    if len(values) == 0:
        return
    spread = np.ptp(values)
    if spread > 0:
        ax.set_ylim(values.min() - MARGIN_BELOW * spread, values.max() + MARGIN_ABOVE * spread)


def round_numbers(values: HostArray) -> HostArray:
    return np.arange(1, len(values) + 1)


def mark_round(ax: Axes, round_number: int, label: str) -> None:
    ax.axvline(round_number, color="0.4", linestyle=":", label=label)


def label_axes(ax: Axes, metric_text: str) -> None:
    set_axis_title(ax, ax.xaxis, "rounds (B)")
    set_axis_title(ax, ax.yaxis, metric_text)
    ax.xaxis.set_major_locator(MaxNLocator(nbins="auto", steps=[1, 2, 5, 10], integer=True))
    add_legend(ax, *ax.get_legend_handles_labels())
