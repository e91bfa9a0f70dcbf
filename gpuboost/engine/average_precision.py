"""Average precision, as scikit-learn defines it.

Each positive row has the precision of the rows that score at least as high as it does, so tied rows count together.
The metric is the weighted mean of those precisions.
"""

import math
from functools import partial

import numpy as np
from array_api_compat import array_namespace

from gpuboost.array_types import Array, HostArray
from gpuboost.engine.metrics import QueuedRows, ScoredRows, ScoreMetric, positive_class, queue_mean, whole_weights
from gpuboost.exact.sums import fixed_point_sum
from gpuboost.kernels.arrays import convert_like
from gpuboost.kernels.round_queue import ReadMetric


def sort_with_weights(scores: Array, whole_weight: HostArray | None) -> tuple[Array, Array]:
    """The scores in rising order, and their int64 weights. Sorting the scores alone is several times as fast."""
    xp = array_namespace(scores)
    if whole_weight is None:
        return xp.sort(scores, stable=False), xp.ones_like(scores, dtype=xp.int64)
    order = xp.argsort(scores, stable=False)
    return xp.take(scores, order), xp.take(convert_like(whole_weight, scores), order)


def weight_at_or_above(thresholds: Array, sorted_scores: Array, sorted_weights: Array) -> Array:
    """[threshold], as float64, which holds sums of whole weights exactly."""
    xp = array_namespace(thresholds)
    weight_before = xp.cumulative_sum(sorted_weights, include_initial=True)
    weight_below = xp.take(weight_before, xp.searchsorted(sorted_scores, thresholds, side="left"))
    return xp.astype(weight_before[-1] - weight_below, xp.float64)


def average_precision(scores: Array, is_positive: HostArray, weight: HostArray | None) -> float:
    """All arrays are [row]. Without a positive row, the result is NaN."""
    xp = array_namespace(scores)
    positive_rows = np.flatnonzero(is_positive)
    if len(positive_rows) == 0:
        return math.nan
    whole_weight = None if weight is None else whole_weights(weight, len(weight))
    positive_scores = xp.take(scores, convert_like(positive_rows, scores))
    thresholds, own_weights = sort_with_weights(
        positive_scores, None if whole_weight is None else whole_weight[positive_rows]
    )
    hits = weight_at_or_above(thresholds, thresholds, own_weights)
    precisions = hits / weight_at_or_above(thresholds, *sort_with_weights(scores, whole_weight))
    return float(fixed_point_sum(precisions * xp.astype(own_weights, xp.float64)) / int(xp.sum(own_weights)))


def mean_average_precision(scored: ScoredRows) -> float:
    """With several classes, the mean over the classes present of each one's probability against the rest."""
    assert scored.classes is not None
    target = scored.rows.target
    weight = scored.rows.weight
    if scored.loss.n_outputs == 1:
        positive = positive_class(scored.classes)
        scores = scored.scores[:, 0]
        return average_precision(scores if positive == 1 else 0.0 - scores, target == positive, weight)
    probabilities = scored.loss.prediction_link().predictions(scored.scores)
    values = [average_precision(probabilities[:, int(code)], target == code, weight) for code in np.unique(target)]
    return math.fsum(values) / len(values)


def queue_average_precision(queued: QueuedRows) -> ReadMetric:
    assert queued.classes is not None
    target = queued.rows.target
    whole_weight = whole_weights(queued.rows.weight, len(target))
    has_one_output = queued.loss.n_outputs == 1
    positives = [positive_class(queued.classes)] if has_one_output else np.unique(target).astype(int).tolist()
    supports = {code: int(whole_weight[target == code].sum()) for code in positives}
    return queue_mean(partial(queued.queue.add_precisions, queued.positions, target, whole_weight), supports)


AVERAGE_PRECISION = ScoreMetric(
    "average_precision", mean_average_precision, higher_is_better=True, enqueue=queue_average_precision
)
