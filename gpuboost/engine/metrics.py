"""The metrics of a fit's history. They are built from exact sums, and so are equal on every device.

A `MeanMetric` is a weighted mean of a term for each row. The term is traced into the loss's program, and the gradient
kernel sums it in passing. An `OutputMetric` has such terms too, but needs each output's sums apart. A `ScoreMetric`
needs all scores at once. So the host computes it after each round, unless the kernel set has a `RoundQueue` and the
metric is one that a queue can measure.

Any metric's value is multiplied by its `factor` at the end. `metric_names.py` lists the metrics of each task.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from array_api_compat import array_namespace

from gpuboost.array_types import Array, HostArray
from gpuboost.data.targets import Targets
from gpuboost.exact.functions import LN_2
from gpuboost.exact.sums import fixed_point_sum, integer_weights
from gpuboost.exact.values import Value
from gpuboost.kernels.arrays import convert_like
from gpuboost.kernels.protocol import Kernels
from gpuboost.kernels.round_queue import ReadMetric, RoundQueue, RoundSums
from gpuboost.losses.base import Loss, Row
from gpuboost.losses.classification import ClassLoss, Logistic
from gpuboost.losses.listwise import ListwiseCache
from gpuboost.losses.ranking import Rankings
from gpuboost.losses.survival import RiskSets

Term = Callable[[Loss, Row], Value]  # one row's float32 term for one output, before its weight
FinishSums = Callable[[HostArray], float]  # It gives a metric from its terms' weighted sums, as [term, output].

WIDEST_METRIC_SHIFT = 960  # A larger power of two could take a mean of scaled terms out of float64's range.


@dataclass(frozen=True)
class MeanMetric:
    """A weighted mean over rows, or its square root."""

    name: str
    term: Term
    degree: int | None  # Doubling targets and scores multiplies the metric by 2**degree. None takes the loss's degree.
    takes_root: bool = False
    higher_is_better: bool = False
    factor: float = 1.0

    @property
    def terms(self) -> tuple[Term]:
        return (self.term,)

    def degree_under(self, loss: Loss) -> int:
        return loss.value_degree if self.degree is None else self.degree

    def finish(self, means: HostArray, loss: Loss, target_shift: int) -> HostArray:
        """The metric in the user's units, from the terms' means on targets that were multiplied by 2**target_shift."""
        scaled_values = np.sqrt(means) if self.takes_root else means
        if self.degree is None and loss.prediction_link().has_spread:
            return scaled_values - target_shift * LN_2  # Scaling the targets adds to a log-likelihood.
        with np.errstate(over="ignore"):
            return np.ldexp(scaled_values, -self.degree_under(loss) * target_shift)


class SummedRows(NamedTuple):
    """The training or the validation rows, as an `OutputMetric` sees them before the first round."""

    loss: Loss
    rows: Targets  # scaled, as the terms see them
    classes: HostArray | None  # as `Objective.classes`
    target_shift: int


@dataclass(frozen=True)
class OutputMetric:
    """A function of each output's weighted sums of some terms."""

    name: str
    terms: tuple[Term, ...]
    prepare: Callable[[SummedRows], FinishSums]
    higher_is_better: bool = False
    factor: float = 1.0


class ScoredRows(NamedTuple):
    """The training or the validation rows with their present scores: all that a `ScoreMetric` may read."""

    loss: Loss
    scores: Array  # [row, output], in the user's units
    rows: Targets
    listwise_cache: ListwiseCache | None  # what a listwise loss has prepared for these rows
    kernels: Kernels  # The scores are on its device.
    classes: HostArray | None  # as `Objective.classes`
    given_weight: HostArray | None  # `rows.weight` in the user's unit


class QueuedRows(NamedTuple):
    """The training or the validation rows of a fit whose kernel set has a queue."""

    queue: RoundQueue
    positions: slice  # among the fit's rows
    loss: Loss
    rows: Targets
    listwise_cache: ListwiseCache | None  # with its tables on the host
    classes: HostArray | None  # as `Objective.classes`


@dataclass(frozen=True)
class ScoreMetric:
    """A function of all scores."""

    name: str
    compute: Callable[[ScoredRows], float]
    higher_is_better: bool = False
    enqueue: Callable[[QueuedRows], ReadMetric] | None = None  # It has a queue measure what `compute` does.
    has_direction: bool = True  # Of a user's function, `higher_is_better` is found out only if it chooses a round.
    factor: float = 1.0


Metric = MeanMetric | OutputMetric | ScoreMetric


def list_terms(metrics: Sequence[Metric]) -> list[Term]:
    """The terms that the gradient kernel has to sum. Metrics share those that they have in common."""
    terms = [term for metric in metrics if not isinstance(metric, ScoreMetric) for term in metric.terms]
    return list(dict.fromkeys(terms))


def is_out_of_range(metric: Metric, loss: Loss, target_shift: int) -> bool:
    """Whether it may be infinite or zero in the user's units, as the squared error of targets near 1e±200 is."""
    degree = metric.degree_under(loss) if isinstance(metric, MeanMetric) else 0
    return degree > 1 and degree * abs(target_shift) > WIDEST_METRIC_SHIFT


def as_best_score(value: float, metric: Metric) -> float | None:
    """A metric's value with the sign by which higher is better, or None if it is not known which sign that is."""
    if isinstance(metric, ScoreMetric) and not metric.has_direction:
        return None
    return float(value if metric.higher_is_better else 0.0 - value)


def loss_term(loss: Loss, row: Row) -> Value:
    return loss.row_value(row)


def prediction_error(loss: Loss, row: Row) -> Value:
    return (loss.row_prediction(row) - row.target).astype("float32")


def squared_error_term(loss: Loss, row: Row) -> Value:
    return prediction_error(loss, row) ** 2


def absolute_error_term(loss: Loss, row: Row) -> Value:
    return abs(prediction_error(loss, row))


def accuracy_term(loss: Loss, row: Row) -> Value:
    assert isinstance(loss, ClassLoss)
    return loss.is_correct(row)


def log_loss_term(loss: Loss, row: Row) -> Value:
    """That of the predicted probabilities, whichever loss they are fitted with."""
    if loss.coupling(row) is not None:
        return loss.row_value(row)
    score_factor = loss.prediction_link().score_factor
    log_odds = row.score if score_factor == 1 else row.score * score_factor
    return Logistic().row_value(row._replace(score=log_odds))


def positive_class(classes: HostArray) -> int:
    """Which of two classes is the positive one: the label 1, as in scikit-learn, or failing that the second."""
    return 0 if classes.tolist()[0] == 1 else 1


def whole_weights(weight: HostArray | None, n_rows: int) -> HostArray:
    return np.ones(n_rows, np.int64) if weight is None else integer_weights(weight)


def count_pairs(whole_weight: HostArray, is_positive: HostArray) -> int:
    """Of a positive row and a negative one, each counting as the product of their weights."""
    positive_weight = int((whole_weight * is_positive).sum())
    return positive_weight * (int(whole_weight.sum()) - positive_weight)


def area_under_curve(scores: Array, is_positive: HostArray, weight: HostArray | None) -> float:
    """The chance that a positive row outscores a negative one, ties counting half. All arrays are [row].

    A pair counts as the product of its rows' weights. Without both kinds of row, the result is NaN.
    """
    xp = array_namespace(scores)
    whole_weight = whole_weights(weight, len(is_positive))
    negative_weight = whole_weight * ~is_positive
    positive_weight = (whole_weight * is_positive).astype(np.float64)
    all_pairs = count_pairs(whole_weight, is_positive)
    if all_pairs == 0:
        return math.nan

    order = xp.argsort(scores, stable=False)
    sorted_scores = xp.take(scores, order)
    negatives_before = xp.cumulative_sum(xp.take(convert_like(negative_weight, scores), order), include_initial=True)
    negatives_below = xp.take(negatives_before, xp.searchsorted(sorted_scores, sorted_scores, side="left"))
    negatives_up_to = xp.take(negatives_before, xp.searchsorted(sorted_scores, sorted_scores, side="right"))
    # A lower negative row is in both sums and a tied one in only the second, so together they count half wins.
    half_wins = xp.astype(negatives_below + negatives_up_to, xp.float64)
    half_wins = half_wins * xp.take(convert_like(positive_weight, scores), order)
    return float(fixed_point_sum(half_wins) / (2 * all_pairs))


def mean_area_under_curve(scored: ScoredRows) -> float:
    """The ROC AUC. With several classes, the mean over the classes present of each against the rest."""
    target = scored.rows.target
    weight = scored.rows.weight
    if scored.loss.n_outputs == 1:
        return area_under_curve(scored.scores[:, 0], target == 1, weight)
    probabilities = scored.loss.prediction_link().predictions(scored.scores)
    areas = [area_under_curve(probabilities[:, int(code)], target == code, weight) for code in np.unique(target)]
    return math.fsum(areas) / len(areas)


def queue_mean(add_sums: Callable[[list[int]], slice], divisors: Mapping[int, int], n_zeros: int = 0) -> ReadMetric:
    """The mean over some classes or labels of each one's sum over its divisor, and over so many more that count as 0.

    Where the divisor is 0 the metric is undefined. Those are left out, and if they are all, the mean is NaN.
    """
    defined = {number: divisor for number, divisor in divisors.items() if divisor}
    if not defined:
        return lambda _: math.nan
    own = add_sums(list(defined))

    def read_mean(sums: RoundSums) -> float:
        values = [float(total / divisor) for total, divisor in zip(sums[own], defined.values(), strict=True)]
        return math.fsum(values) / (len(values) + n_zeros)

    return read_mean


def queue_area_under_curve(queued: QueuedRows) -> ReadMetric:
    classes = queued.rows.target
    whole_weight = whole_weights(queued.rows.weight, len(classes))
    positives = [1] if queued.loss.n_outputs == 1 else np.unique(classes).astype(int).tolist()
    most_half_wins = {code: 2 * count_pairs(whole_weight, classes == code) for code in positives}
    return queue_mean(partial(queued.queue.add_areas, queued.positions, classes, whole_weight), most_half_wins)


def cox_loss(scored: ScoredRows) -> float:
    assert isinstance(scored.listwise_cache, RiskSets)
    return scored.listwise_cache.loss(scored.scores[:, 0])


def queue_cox_loss(queued: QueuedRows) -> ReadMetric:
    assert isinstance(queued.listwise_cache, RiskSets)
    return queued.listwise_cache.queue_loss(queued.queue, queued.positions)


def concordance_index(scored: ScoredRows) -> float:
    assert isinstance(scored.listwise_cache, RiskSets)
    return scored.listwise_cache.concordance(scored.scores[:, 0])


def queue_concordance_index(queued: QueuedRows) -> ReadMetric:
    assert isinstance(queued.listwise_cache, RiskSets)
    return queued.listwise_cache.queue_concordance(queued.queue, queued.positions)


def mean_ndcg(scored: ScoredRows, cutoff: int | None) -> float:
    assert isinstance(scored.listwise_cache, Rankings)
    return scored.listwise_cache.ndcg(scored.scores[:, 0], cutoff)


def queue_mean_ndcg(queued: QueuedRows, cutoff: int | None) -> ReadMetric:
    assert isinstance(queued.listwise_cache, Rankings)
    return queued.listwise_cache.queue_ndcg(queued.queue, queued.positions, cutoff)


def ndcg_metric(cutoff: int | None) -> Metric:
    """The NDCG of each query's first `cutoff` rows, or of all of them."""
    name = "ndcg" if cutoff is None else f"ndcg@{cutoff}"
    enqueue = partial(queue_mean_ndcg, cutoff=cutoff)
    return ScoreMetric(name, partial(mean_ndcg, cutoff=cutoff), higher_is_better=True, enqueue=enqueue)


def mean_precision_of_queries(scored: ScoredRows, cutoff: int | None) -> float:
    assert isinstance(scored.listwise_cache, Rankings)
    return scored.listwise_cache.mean_average_precision(scored.scores[:, 0], cutoff)


def queue_mean_precision_of_queries(queued: QueuedRows, cutoff: int | None) -> ReadMetric:
    assert isinstance(queued.listwise_cache, Rankings)
    return queued.listwise_cache.queue_mean_average_precision(queued.queue, queued.positions, cutoff)


def map_metric(cutoff: int | None) -> Metric:
    """The mean average precision of each query's first `cutoff` rows, or of all of them."""
    name = "map" if cutoff is None else f"map@{cutoff}"
    enqueue = partial(queue_mean_precision_of_queries, cutoff=cutoff)
    return ScoreMetric(name, partial(mean_precision_of_queries, cutoff=cutoff), higher_is_better=True, enqueue=enqueue)


LOSS = MeanMetric("loss", loss_term, degree=None)
MSE = MeanMetric("mean_squared_error", squared_error_term, degree=2)
RMSE = MeanMetric("rmse", squared_error_term, degree=1, takes_root=True)
MAE = MeanMetric("mae", absolute_error_term, degree=1)
LOG_LOSS = MeanMetric("log_loss", log_loss_term, degree=0)
ACCURACY = MeanMetric("accuracy", accuracy_term, degree=0, higher_is_better=True)
AUC = ScoreMetric("auc", mean_area_under_curve, higher_is_better=True, enqueue=queue_area_under_curve)
COX_LOSS = ScoreMetric("loss", cox_loss, enqueue=queue_cox_loss)
CONCORDANCE = ScoreMetric("concordance", concordance_index, higher_is_better=True, enqueue=queue_concordance_index)
