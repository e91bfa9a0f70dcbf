"""Metrics that are exact sums, and so equal on every device."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

import numpy as np
from array_api_compat import array_namespace

from gpuboost.exact import Array, HostArray
from gpuboost.exact.expression import Value
from gpuboost.exact.sums import fixed_point_sum
from gpuboost.kernels.arrays import convert_like
from gpuboost.losses import ClassLoss, Loss, Row, SquaredError
from gpuboost.losses.regression import residual


@dataclass(frozen=True)
class MeanMetric:
    """A weighted mean over rows, which the gradient kernel sums in passing."""

    name: str
    term: Callable[[Loss, Row], Value]
    power: int  # of the target's unit, where the target is scaled
    root: bool = False
    higher_is_better: bool = False

    def finish(self, mean: float, target_shift: int) -> float:
        with np.errstate(over="ignore"):
            return float(np.ldexp(math.sqrt(mean) if self.root else mean, -self.power * target_shift))


@dataclass(frozen=True)
class ScoreMetric:
    """A function of the loss, all scores as [row, output], targets and weights. It costs a wait each round."""

    name: str
    compute: Callable[[Loss, Array, HostArray, HostArray | None], float]
    higher_is_better: bool = False


Metric = MeanMetric | ScoreMetric


def area_under_curve(scores: Array, positive: HostArray, weight: HostArray | None) -> float:
    """The chance that a positive row outscores a negative one, ties counting half."""
    xp = array_namespace(scores)
    # Whole weights whose total stays below 2**53.
    units = np.ones(len(positive)) if weight is None else np.rint(weight * 2.0 ** (52 - len(weight).bit_length()))
    negatives, positives = (
        np.where(positive, 0, units).astype(np.int64),
        np.where(positive, units, 0).astype(np.float64),
    )
    pairs = 2 * int(negatives.sum()) * int(positives.sum())
    if not pairs:
        return math.nan
    order = xp.argsort(scores, stable=False)
    ordered = xp.take(scores, order)
    running = xp.cumulative_sum(xp.take(convert_like(negatives, scores), order), include_initial=True)
    below, up_to = (xp.take(running, xp.searchsorted(ordered, ordered, side=side)) for side in ("left", "right"))
    wins = xp.astype(below + up_to, xp.float64) * xp.take(convert_like(positives, scores), order)
    return float(fixed_point_sum(wins) / pairs)


def mean_area_under_curve(loss: Loss, scores: Array, target: HostArray, weight: HostArray | None) -> float:
    """With several classes, the mean over the classes present of each against the rest."""
    if loss.n_outputs == 1:
        return area_under_curve(scores[:, 0], target == 1, weight)
    probabilities = cast(ClassLoss, loss).probabilities(scores)
    areas = [area_under_curve(probabilities[:, int(each)], target == each, weight) for each in np.unique(target)]
    return math.fsum(areas) / len(areas)


LOSS = MeanMetric("loss", lambda loss, row: loss.value(row), power=2)
REGRESSION_METRICS: dict[str, Metric] = {
    "loss": LOSS,
    "rmse": MeanMetric("rmse", lambda _, row: SquaredError().value(row), power=1, root=True),
    "mae": MeanMetric("mae", lambda _, row: abs(residual(row)), power=1),
}
CLASSIFICATION_METRICS: dict[str, Metric] = {
    "loss": LOSS,
    "accuracy": MeanMetric(
        "accuracy", lambda loss, row: cast(ClassLoss, loss).is_correct(row), power=0, higher_is_better=True
    ),
    "auc": ScoreMetric("auc", mean_area_under_curve, higher_is_better=True),
}
