"""A user's metric: a function of targets and predictions, or one of scikit-learn's scorers.

A scorer is higher for better predictions. A function does not say, so it is asked about trial predictions: some that
are right, and others that are wrong in several ways.
"""

import inspect
import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy.stats import rankdata
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.metrics import get_scorer

from gpuboost.array_types import HostArray
from gpuboost.data.targets import Targets
from gpuboost.engine.metrics import ScoredRows
from gpuboost.engine.training_data import Objective
from gpuboost.kernels.arrays import to_host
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
            return self.call(rows, Predicted(predictions, scores), scored.classes)

    def call(self, rows: Targets, predicted: Predicted, classes: HostArray | None) -> float:
        """The function gets labels in place of class numbers, and copies, since it may change its arguments."""
        target = rows.target.copy() if classes is None else classes[rows.target]
        options = self.weight_options(rows)
        if self.is_scorer:
            estimator = FixedRegressor(predicted) if classes is None else FixedClassifier(predicted, classes)
            return float(self.metric(estimator, None, target, **options))
        has_two_classes = classes is not None and len(classes) == 2
        predictions = predicted.predictions[:, 1] if has_two_classes else predicted.predictions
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
            return [self.call(rows, predicted, objective.classes) for predicted in make_trials(objective, rows.target)]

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
    by_column = target.reshape(len(target), -1).astype(np.float64)
    return np.broadcast_to(by_column, (len(target), objective.loss.n_outputs))


def make_trials(objective: Objective, target: HostArray) -> list[Predicted]:
    """Predictions that are right, that are given to the wrong rows, and that are too high or too low as well."""
    right = right_predictions(objective, target)
    lowest, highest = right.min(), right.max()
    if lowest == highest:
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
    if objective.classes is None:
        return Predicted(predictions, predictions)
    scores = np.log(predictions)
    return Predicted(predictions, scores[:, 1] - scores[:, 0] if len(objective.classes) == 2 else scores)
