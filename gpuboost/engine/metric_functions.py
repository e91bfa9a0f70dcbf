"""A user's metric: a function of targets and predictions, or one of scikit-learn's scorers.

A scorer is higher for better predictions. A function does not say, so it is asked about trial predictions: some that
are right, and others that are wrong in several ways.
"""

import inspect
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.stats import rankdata
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.metrics import get_scorer

from gpuboost.array_types import HostArray
from gpuboost.data.target_matrix import has_gaps
from gpuboost.data.targets import Targets
from gpuboost.engine.metrics import ScoredRows
from gpuboost.engine.training_data import Objective
from gpuboost.kernels.arrays import to_host
from gpuboost.losses.classification import ClassLoss
from gpuboost.model.model import MULTILABEL
from gpuboost.model.rows import squeeze

SCORER_CLASS = type(get_scorer("r2"))  # scikit-learn gives it no public name.

# Trial predictions are moved this share of the way to the middle of their range, at whose ends a loss may be infinite.
INWARD_SHARE = 2.0**-30
# A trial whose value differs from the right predictions' by less than this share of the largest difference is a tie.
TIE_SHARE = 1e-4

CALLING_CONVENTION = (
    "A function in `metrics` is called as function(y, prediction), and must return one number. A classifier's "
    "prediction is of probabilities: for a function of classes, such as f1_score, pass make_scorer(function). "
    "A function of (estimator, X, y) cannot be used, since there is no estimator until the fit ends."
)


class Predicted(NamedTuple):
    """A model's results for some rows, on the host, as [row] or as [row, output or class]."""

    predictions: HostArray  # as `predict` gives them, or `predict_proba` for a classifier
    scores: HostArray


class FixedRegressor(BaseEstimator):
    """What a scorer is given in place of an estimator. Its results are known, so it needs no features."""

    def __init__(self, predicted: Predicted) -> None:
        self.predicted = predicted

    def predict(self, _: None) -> HostArray:
        return self.predicted.predictions


class FixedClassifier(ClassifierMixin, BaseEstimator):
    """The same for a classifier."""

    def __init__(self, predicted: Predicted, classes_: HostArray) -> None:
        self.predicted = predicted
        self.classes_ = classes_

    def predict(self, _: None) -> HostArray:
        scores = self.predicted.scores
        class_numbers = scores.argmax(axis=1) if scores.ndim == 2 else (scores > 0).astype(np.intp)
        return self.classes_[class_numbers]

    def predict_proba(self, _: None) -> HostArray:
        return self.predicted.predictions

    def decision_function(self, _: None) -> HostArray:
        return self.predicted.scores


class FixedMultilabel(FixedClassifier):
    """The same for several labels. scikit-learn would take the classes 0 and 1, of two labels, for those of one."""

    def __init__(self, predicted: Predicted) -> None:
        super().__init__(predicted, classes_=np.tile([0, 1], (2, 1)))

    def predict(self, _: None) -> HostArray:
        return (self.predicted.scores > 0).astype(np.int64)


def mean_of_defined(values: Iterable[float]) -> float:
    """An output for which a metric is undefined, as the AUC is for a label without positive rows, does not count."""
    defined = [value for value in values if not math.isnan(value)]
    return math.fsum(defined) / len(defined) if defined else math.nan


def function_within(metric: Callable[..., float]) -> Callable[..., float]:
    return metric._score_func if isinstance(metric, SCORER_CLASS) else metric


def name_of_function(metric: Callable[..., float]) -> str:
    function = function_within(metric)
    name = getattr(function, "__name__", type(function).__name__)
    is_negated = isinstance(metric, SCORER_CLASS) and metric._sign < 0
    return f"neg_{name}" if is_negated else name


def parameters_of(function: Callable[..., float]) -> dict[str, inspect.Parameter]:
    try:
        return dict(inspect.signature(function).parameters)
    except ValueError:  # Some compiled functions do not tell.
        return {}


def present_by_column(rows: Targets, predicted: Predicted) -> Iterator[tuple[Targets, Predicted]]:
    """For each column of targets that has any, those rows' targets and results, as matrices of one column."""
    for column, own in enumerate(rows._replace(label_weights=None).by_column()):
        if own.n_rows:
            own_results = (values[rows.rows_with(column), column, None] for values in predicted)
            yield own._replace(target=own.target[:, None]), Predicted(*own_results)


def join_columns(columns: Sequence[tuple[Targets, Predicted]]) -> tuple[Targets, Predicted]:
    """One below the other."""
    all_rows, all_results = zip(*columns, strict=True)
    weight = None if all_rows[0].weight is None else np.concatenate([rows.weight for rows in all_rows])
    joined = Targets(np.concatenate([rows.target for rows in all_rows]), weight)
    return joined, Predicted(*map(np.concatenate, zip(*all_results, strict=True)))


def repeat_column(rows: Targets, predicted: Predicted, n_copies: int) -> tuple[Targets, Predicted]:
    target, *results = (np.repeat(values, n_copies, axis=1) for values in (rows.target, *predicted))
    return rows._replace(target=target), Predicted(*results)


class MetricFunction:
    """The `compute` of a `ScoreMetric` that calls the user's code."""

    def __init__(self, metric: Callable[..., float]) -> None:
        self.metric = metric
        self.name = name_of_function(metric)
        self.is_scorer = isinstance(metric, SCORER_CLASS)
        parameters = parameters_of(function_within(metric))
        takes_any_keyword = any(each.kind == each.VAR_KEYWORD for each in parameters.values())
        weight_parameter = parameters.get("sample_weight")
        self.takes_weights = weight_parameter is not None or takes_any_keyword
        self.needs_weights = weight_parameter is not None and weight_parameter.default is weight_parameter.empty

    def __call__(self, scored: ScoredRows) -> float:
        predictions = to_host(squeeze(scored.loss.prediction_link().predictions(scored.scores)))
        scores = to_host(squeeze(scored.scores)) if self.is_scorer else predictions
        rows = Targets(scored.rows.target, scored.given_weight)
        with scored.kernels.paused():
            if rows.target.ndim == 2 and isinstance(scored.loss, ClassLoss):
                return self.call_on_labels(rows, Predicted(predictions, scores))
            return self.call(rows, Predicted(predictions, scores), scored.classes)

    def call(self, rows: Targets, predicted: Predicted, classes: HostArray | None) -> float:
        """The function gets labels in place of class numbers, and copies, since it may change its arguments."""
        if has_gaps(rows.target):
            return mean_of_defined(self.call(*column, classes) for column in present_by_column(rows, predicted))
        if classes is None:
            return self.evaluate(rows.target.copy(), rows, FixedRegressor(predicted), predicted.predictions)
        predictions = predicted.predictions[:, 1] if len(classes) == 2 else predicted.predictions
        return self.evaluate(classes[rows.target], rows, FixedClassifier(predicted, classes), predictions)

    def call_on_labels(self, rows: Targets, predicted: Predicted) -> float:
        """The same for a matrix of labels."""
        if not has_gaps(rows.target):
            return self.evaluate(rows.target.astype(np.int64), rows, FixedMultilabel(predicted), predicted.predictions)
        columns = list(present_by_column(rows, predicted))
        average = self.metric._kwargs.get("average") if isinstance(self.metric, SCORER_CLASS) else None
        if average in ("samples", "weighted"):
            raise ValueError(f"The metric {self.name!r} cannot have average={average!r} where labels are missing.")
        if average == "micro":
            columns = [join_columns(columns)]
        # In one column scikit-learn would see two classes, and average over those. In two equal ones it sees a label.
        n_copies = 2 if average in ("micro", "macro") else 1
        return mean_of_defined(self.call_on_labels(*repeat_column(*column, n_copies)) for column in columns)

    def evaluate(self, target: HostArray, rows: Targets, estimator: BaseEstimator, predictions: HostArray) -> float:
        """A scorer is given the estimator, and a function the predictions."""
        options = self.weight_options(rows)
        if self.is_scorer:
            return float(self.metric(estimator, None, target, **options))
        try:
            return float(self.metric(target, predictions, **options))
        except Exception as error:
            error.add_note(CALLING_CONVENTION)
            raise

    def weight_options(self, rows: Targets) -> dict[str, Any]:
        if rows.weight is None:
            return {"sample_weight": np.ones(rows.n_rows)} if self.needs_weights else {}
        if self.takes_weights:
            return {"sample_weight": rows.weight.copy()}
        if rows.weight.min() != rows.weight.max():
            raise ValueError(
                f"The rows have weights, from sample_weight or class_weight, but the metric {self.name!r} cannot take "
                "them. Give it a parameter sample_weight=None."
            )
        return {}

    def trial_values(self, objective: Objective, rows: Targets) -> list[float]:
        """The metric of the right predictions, and then of each of the wrong ones."""
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("ignore")  # They would be about predictions that the user's model never made.
            trials = make_trials(objective, rows.target)
            if objective.task == MULTILABEL:
                return [self.call_on_labels(rows, predicted) for predicted in trials]
            return [self.call(rows, predicted, objective.classes) for predicted in trials]

    def prefers_higher(self, objective: Objective, rows: Targets) -> bool:
        """Whether higher is better. All wrong predictions that the function tells from the right ones must agree."""
        of_right, *of_wrong = self.trial_values(objective, rows)
        differences = [of_right - value for value in of_wrong if not math.isnan(of_right - value)]
        largest = max(map(abs, differences), default=0)
        answers = {difference > 0 for difference in differences if abs(difference) >= TIE_SHARE * largest > 0}
        if len(answers) != 1:
            wrong_values = ", ".join(f"{value:.3g}" for value in of_wrong)
            raise ValueError(
                f"Cannot tell whether higher or lower is better for the metric {self.name!r}: it gives {of_right:.3g} "
                f"for the right predictions, and {wrong_values} for wrong ones. Say which with "
                "sklearn.metrics.make_scorer(function, greater_is_better=...), or put another metric first."
            )
        return answers.pop()


def right_predictions(objective: Objective, target: HostArray) -> HostArray:
    """The best that a model could predict for these targets, as float64 [row, output or class]."""
    if objective.classes is not None:
        return (target[:, None] == np.arange(len(objective.classes))).astype(np.float64)
    if objective.task == "ranking":
        return target[:, :1]
    if objective.task == "survival":
        return -rankdata(target[:, :1], axis=0) / len(target)  # The earlier the time, the higher the risk.
    by_column = np.nan_to_num(target.reshape(len(target), -1).astype(np.float64), nan=np.nanmin(target))
    if objective.loss.prediction_link().has_spread:
        return by_column
    return np.broadcast_to(by_column, (len(target), objective.loss.n_outputs))


def make_trials(objective: Objective, target: HostArray) -> list[Predicted]:
    """Predictions that are right, that are given to the wrong rows, and that are too high or too low as well."""
    right = right_predictions(objective, target)
    lowest, highest = right.min(), right.max()
    if objective.task == MULTILABEL:
        lowest, highest = 0.0, 1.0
    elif lowest == highest:
        margin = abs(highest) / 2 or 1.0
        lowest, highest = lowest - margin, highest + margin

    order = np.lexsort(right.T)
    mixed_up = np.empty(right.shape)
    mixed_up[order] = right[np.roll(order, max(len(order) // 3, 1))]
    too_high = 0.25 * mixed_up + 0.75 * highest
    too_low = 0.25 * mixed_up + 0.75 * lowest
    if objective.classes is not None:
        # Probabilities cannot all be too high, so these favour the last class and the first.
        one_hot = np.eye(len(objective.classes))
        too_high = 0.25 * mixed_up + 0.75 * one_hot[-1]
        too_low = 0.25 * mixed_up + 0.75 * one_hot[0]

    middle = (lowest + highest) / 2 if objective.classes is None else 1 / len(objective.classes)
    trials = [values + INWARD_SHARE * (middle - values) for values in (right, mixed_up, too_high, too_low)]
    return [with_scores(squeeze(predictions), objective) for predictions in trials]


def with_scores(predictions: HostArray, objective: Objective) -> Predicted:
    """Only a classifier's scores are ever read."""
    if objective.task == MULTILABEL:
        return Predicted(predictions, np.log(predictions / (1 - predictions)))
    if objective.classes is None:
        return Predicted(predictions, predictions)
    scores = np.log(predictions)
    return Predicted(predictions, scores[:, 1] - scores[:, 0] if len(objective.classes) == 2 else scores)
