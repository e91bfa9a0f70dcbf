"""Metrics that are exact sums, and so equal on every device."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import numpy as np
from array_api_compat import array_namespace

from gpuboost.array_types import Array, HostArray
from gpuboost.data.targets import Targets
from gpuboost.exact.expression import Value
from gpuboost.exact.sums import fixed_point_sum, integer_weights
from gpuboost.kernels.arrays import convert_like
from gpuboost.kernels.protocol import Kernels
from gpuboost.losses.base import Loss, Row
from gpuboost.losses.classification import ClassLoss


@dataclass(frozen=True)
class MeanMetric:
    """A weighted mean over rows, which the gradient kernel sums in passing."""

    name: str
    term: Callable[[Loss, Row], Value]
    degree: int | None  # of the target's unit, where the target is scaled; None: the loss's own
    root: bool = False
    higher_is_better: bool = False

    def finish(self, mean: float, loss: Loss, target_shift: int) -> float:
        degree = loss.degree if self.degree is None else self.degree
        with np.errstate(over="ignore"):
            return float(np.ldexp(math.sqrt(mean) if self.root else mean, -degree * target_shift))


class Scored(NamedTuple):
    loss: Loss
    scores: Array  # [row, output]
    rows: Targets
    arrangement: Any  # of a listwise loss
    kernels: Kernels  # on whose device the scores are


@dataclass(frozen=True)
class ScoreMetric:
    """A function of all scores. It costs a wait each round."""

    name: str
    compute: Callable[[Scored], float]
    higher_is_better: bool = False


Metric = MeanMetric | ScoreMetric


def area_under_curve(scores: Array, positive: HostArray, weight: HostArray | None) -> float:
    """The chance that a positive row outscores a negative one, ties counting half."""
    xp = array_namespace(scores)
    units = np.ones(len(positive), np.int64) if weight is None else integer_weights(weight)
    negatives, positives = units * ~positive, (units * positive).astype(np.float64)
    pairs = 2 * int(negatives.sum()) * int(positives.sum())
    if not pairs:
        return math.nan
    order = xp.argsort(scores, stable=False)
    ordered = xp.take(scores, order)
    running = xp.cumulative_sum(xp.take(convert_like(negatives, scores), order), include_initial=True)
    below, up_to = (xp.take(running, xp.searchsorted(ordered, ordered, side=side)) for side in ("left", "right"))
    wins = xp.astype(below + up_to, xp.float64) * xp.take(convert_like(positives, scores), order)
    return float(fixed_point_sum(wins) / pairs)


def mean_area_under_curve(scored: Scored) -> float:
    """With several classes, the mean over the classes present of each against the rest."""
    target, weight, *_ = scored.rows
    if scored.loss.n_outputs == 1:
        return area_under_curve(scored.scores[:, 0], target == 1, weight)
    probabilities = scored.loss.prediction_link().predictions(scored.scores)
    areas = [area_under_curve(probabilities[:, int(each)], target == each, weight) for each in np.unique(target)]
    return math.fsum(areas) / len(areas)


def error(loss: Loss, row: Row) -> Value:
    return (loss.row_prediction(row) - row.target).astype("float32")


def ndcg_metric(cutoff: int | None) -> Metric:
    name = f"ndcg@{cutoff}" if cutoff else "ndcg"
    return ScoreMetric(name, lambda each: each.arrangement.ndcg(each.scores[:, 0], cutoff), higher_is_better=True)


LOSS = MeanMetric("loss", lambda loss, row: loss.row_value(row), degree=None)
REGRESSION_METRICS: dict[str, Metric] = {
    "loss": LOSS,
    "rmse": MeanMetric("rmse", lambda loss, row: error(loss, row) ** 2, degree=1, root=True),
    "mae": MeanMetric("mae", lambda loss, row: abs(error(loss, row)), degree=1),
}
SURVIVAL_METRICS: dict[str, Metric] = {
    "loss": ScoreMetric("loss", lambda each: each.arrangement.loss(each.scores[:, 0])),
    "concordance": ScoreMetric("concordance", lambda each: each.arrangement.concordance(each.scores[:, 0]), True),
}
CLASSIFICATION_METRICS: dict[str, Metric] = {
    "loss": LOSS,
    "accuracy": MeanMetric(
        "accuracy", lambda loss, row: cast(ClassLoss, loss).is_correct(row), degree=0, higher_is_better=True
    ),
    "auc": ScoreMetric("auc", mean_area_under_curve, higher_is_better=True),
}
