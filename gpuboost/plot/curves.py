"""A metric against the number of rounds."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from gpuboost.array_types import HostArray
from gpuboost.estimators.rules import one_of
from gpuboost.plot.canvas import axes_or_new, text


def rounds_of(values: HostArray) -> HostArray:
    return np.arange(1, len(values) + 1)


def finish(ax: Axes, metric: str) -> Axes:
    ax.set(xlabel="rounds (B)", ylabel=metric)
    ax.xaxis.set_major_locator(MaxNLocator(nbins="auto", steps=[1, 2, 5, 10], integer=True))
    ax.legend()
    return ax


def learning_curves(model: Any, metric: str | None = None, *, ax: Axes | None = None) -> Axes:
    """A metric of `history_`, by default the first, on the training and validation rows."""
    kept, names = model.n_estimators_, list(model.history_["train"])
    one_of(*names, None).check("metric", metric)
    metric, ax = metric or names[0], axes_or_new(ax)
    for part, curves in model.history_.items():
        ax.plot(rounds_of(curves[metric]), curves[metric], label=part)
    if kept < len(model.history_["train"][metric]):
        ax.axvline(kept, color="0.4", linestyle=":", label=f"kept: {kept} rounds")
    return finish(ax, text(metric))


def candidate_text(parameters: dict[str, Any]) -> str:
    if list(parameters) == ["max_leaf_nodes"] and parameters["max_leaf_nodes"]:
        return f"d = {parameters['max_leaf_nodes'] - 1}"
    return text(", ".join(f"{name}={value}" for name, value in parameters.items()) or "defaults", 50)


def cv_curves(model: Any, *, ax: Axes | None = None) -> Axes:
    """Each candidate's mean held-out metric, with a dot at its best round and a line at the chosen one."""
    if not hasattr(model, "cv_curves_"):
        raise ValueError("cv_curves needs a fitted BoostingRegressorCV or BoostingClassifierCV.")
    ax, curves = axes_or_new(ax), model.cv_curves_
    for curve in curves:
        is_chosen = all(
            model.best_params_[name] == value for name, value in curve.params.items() if name != "n_estimators"
        )
        label = candidate_text(curve.params) + (" (chosen)" if is_chosen else "")
        (line,) = ax.plot(rounds_of(curve.mean), curve.mean, label=label, linewidth=2.2 if is_chosen else 1.1)
        ax.plot(curve.best_round, curve.mean[curve.best_round - 1], "o", color=line.get_color(), markersize=5)
    ax.axvline(model.n_estimators_, color="0.4", linestyle=":", label=f"B = {model.n_estimators_}")
    # The first rounds would flatten the part that matters.
    late = np.concatenate([curve.mean[curve.best_round // 4 :] for curve in curves])
    late = late[np.isfinite(late)]
    if len(late) and np.ptp(late):
        ax.set_ylim(late.min() - 0.08 * np.ptp(late), late.max() + 0.3 * np.ptp(late))
    return finish(ax, f"held-out {text(curves[0].metric)}")
