"""Boosting for class labels."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from array_api_compat import array_namespace
from sklearn.base import ClassifierMixin
from sklearn.metrics import accuracy_score

from gpuboost.engine.metrics import CLASSIFICATION_METRICS
from gpuboost.engine.problem import Dataset
from gpuboost.estimators.base import BaseBoosting
from gpuboost.estimators.labels import encode_labels, find_classes, weigh_classes
from gpuboost.exact import Array, HostArray
from gpuboost.kernels.arrays import convert_like, to_host
from gpuboost.losses import ClassLoss, Exponential, Logistic, Softmax


@dataclass(kw_only=True, eq=False, repr=False)
class BoostingClassifier(ClassifierMixin, BaseBoosting):
    """Gradient-boosted classification trees, equal bit for bit on every device.

    Two classes grow one tree a round; more grow one for each class. Parameters are keyword-only, and
    described in docs/parameters.md.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> X, y = load_iris(return_X_y=True)
    >>> BoostingClassifier(n_estimators=20).fit(X, y).predict_proba(X).shape
    (150, 3)
    """

    loss: str = "log_loss"
    class_weight: Mapping[Any, float] | str | None = None

    _losses = ("log_loss", "exponential")
    _known_metrics = CLASSIFICATION_METRICS

    if TYPE_CHECKING:  # an annotation alone would make it a parameter
        _loss: ClassLoss = field(init=False)

    def _make_loss(self) -> ClassLoss:
        if len(self.classes_) == 2:
            return Exponential() if self.loss == "exponential" else Logistic()
        if self.loss == "exponential":
            raise ValueError(f"loss='exponential' needs two classes, but y has {len(self.classes_)}.")
        return Softmax(len(self.classes_))

    def _learn_target(self, values: HostArray) -> None:
        self.classes_ = find_classes(values)
        super()._learn_target(values)

    def _encode_target(self, values: HostArray, name: str) -> HostArray:
        return encode_labels(values, self.classes_, name)

    def _weigh(self, parts: Sequence[Dataset]) -> Sequence[Dataset]:
        if self.class_weight is None:
            return parts
        factors = weigh_classes(self.class_weight, self.classes_, parts[0].target, parts[0].weight)
        weights = [factors[part.target.astype(np.intp)] * (1 if part.weight is None else part.weight) for part in parts]
        return [replace(part, weight=weight) for part, weight in zip(parts, weights, strict=True)]

    def _call_metric(self, function: Callable[..., float], scores: Array, target: HostArray) -> float:
        probabilities = to_host(self._loss.probabilities(scores))
        labels = self.classes_[target.astype(np.intp)]
        return function(labels, probabilities[:, 1] if len(self.classes_) == 2 else probabilities)

    def _class_labels(self) -> list[Any]:
        return self.classes_.tolist()

    def _probabilities(self, scores: Array) -> Array:
        return self._loss.probabilities(scores)

    def _likeliest(self, scores: Array) -> Array:
        xp = array_namespace(scores)
        return xp.astype(scores[:, 0] > 0, xp.int64) if scores.shape[1] == 1 else xp.argmax(scores, axis=1)

    def _labels(self, codes: Array) -> Array:
        if self.classes_.dtype.kind in "biuf":
            return array_namespace(codes).take(convert_like(self.classes_, codes), codes)
        return self.classes_[to_host(codes)]

    def decision_function(self, X: Any, *, n_estimators: int | None = None) -> Array:
        """Raw scores: one for each row with two classes, else [row, class]."""
        return self._scores(X, n_estimators, lambda scores: scores[:, 0] if scores.shape[1] == 1 else scores)

    def predict_proba(self, X: Any, *, n_estimators: int | None = None) -> Array:
        """Float64 probabilities as [row, class], in the order of `classes_`."""
        return self._scores(X, n_estimators, self._probabilities)

    def predict(self, X: Any, *, n_estimators: int | None = None) -> Array:
        """The likeliest labels: numbers in the library and on the device of `X`, others in NumPy."""
        return self._labels(self._scores(X, n_estimators, self._likeliest))

    def staged_predict(self, X: Any) -> Iterator[Array]:
        """The labels after each round."""
        return map(self._labels, self._staged_scores(X, self._likeliest))

    def staged_predict_proba(self, X: Any) -> Iterator[Array]:
        """The probabilities after each round."""
        return self._staged_scores(X, self._probabilities)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The share of rows predicted right."""
        return self._score(accuracy_score, X, y, sample_weight)
