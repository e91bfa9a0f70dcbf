"""The metrics that need all scores, for a matrix of labels. A label counts with the rows that have an entry for it."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
from array_api_compat import array_namespace

from gpuboost.array_types import HostArray
from gpuboost.data.targets import Targets
from gpuboost.engine.average_precision import AVERAGE_PRECISION
from gpuboost.engine.metric_functions import mean_of_defined
from gpuboost.engine.metrics import (
    ACCURACY,
    AUC,
    MeanMetric,
    Metric,
    QueuedRows,
    ScoredRows,
    ScoreMetric,
    count_pairs,
    queue_mean,
    whole_weights,
)
from gpuboost.kernels.arrays import convert_like, to_host
from gpuboost.kernels.round_queue import ReadMetric

CLASSES_OF_A_LABEL = np.array([0, 1])


def by_label(scored: ScoredRows) -> Iterator[ScoredRows]:
    """Each label that has entries, as if it had been fitted alone."""
    loss = scored.loss.for_targets(1)
    xp = array_namespace(scored.scores)
    for label, own in enumerate(scored.rows.by_column()):
        if own.n_rows == 0:
            continue
        scores = scored.scores[:, label : label + 1]
        rows = scored.rows.rows_with(label)
        if not isinstance(rows, slice):
            scores = xp.take(scores, convert_like(rows, scores), axis=0)
        yield scored._replace(loss=loss, scores=scores, rows=own, classes=CLASSES_OF_A_LABEL, given_weight=None)


def mean_area(scored: ScoredRows) -> float:
    return mean_of_defined(map(AUC.compute, by_label(scored)))


def mean_precision(scored: ScoredRows) -> float:
    """As in scikit-learn, a label without a positive row counts as 0, if any other has one."""
    values = np.array([AVERAGE_PRECISION.compute(own) for own in by_label(scored)])
    return math.nan if np.isnan(values).all() else math.fsum(np.nan_to_num(values)) / len(values)


def label_tables(rows: Targets) -> tuple[HostArray, HostArray]:
    """Both are [label, row]: whether an entry is 1, and its whole weight, which is 0 if it is missing."""
    whole_weight = np.zeros((rows.n_columns, rows.n_rows), np.int64)
    for label, own in enumerate(rows.by_column()):
        whole_weight[label, rows.rows_with(label)] = whole_weights(own.weight, own.n_rows)
    return rows.target.T == 1, whole_weight


def queue_areas(queued: QueuedRows) -> ReadMetric:
    is_positive, whole_weight = label_tables(queued.rows)
    half_wins_of_all_pairs = [2 * n_pairs for n_pairs in map(count_pairs, whole_weight, is_positive)]
    add_sums = partial(queued.queue.add_areas, queued.positions, is_positive, whole_weight)
    return queue_mean(add_sums, dict(enumerate(half_wins_of_all_pairs)))


def queue_precisions(queued: QueuedRows) -> ReadMetric:
    is_positive, whole_weight = label_tables(queued.rows)
    supports = (whole_weight * is_positive).sum(axis=1)
    n_without_positives = int(np.count_nonzero(whole_weight.any(axis=1) & (supports == 0)))
    add_sums = partial(queued.queue.add_precisions, queued.positions, is_positive, whole_weight)
    return queue_mean(add_sums, dict(enumerate(supports.tolist())), n_zeros=n_without_positives)


def are_all_right(target: HostArray, predicted: HostArray) -> HostArray:
    """[row]: whether it is predicted right for each label that it has an entry for."""
    return ((target == predicted) | np.isnan(target)).all(axis=1)


def share_all_right(scored: ScoredRows) -> float:
    is_right = are_all_right(scored.rows.target, to_host(scored.scores > 0))
    return scored.rows.mean(is_right.astype(np.float64))


def for_several_labels(metric: Metric) -> Metric:
    """A classifier's metric for a matrix of labels, as scikit-learn defines it. Most serve as they are."""
    if isinstance(metric, MeanMetric) and metric.term is ACCURACY.term:
        return ScoreMetric(metric.name, share_all_right, higher_is_better=True)
    if isinstance(metric, ScoreMetric) and metric.compute is AUC.compute:
        return replace(metric, compute=mean_area, enqueue=queue_areas)
    if isinstance(metric, ScoreMetric) and metric.compute is AVERAGE_PRECISION.compute:
        return replace(metric, compute=mean_precision, enqueue=queue_precisions)
    return metric
