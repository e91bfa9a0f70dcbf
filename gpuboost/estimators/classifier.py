"""Boosting for class labels."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from array_api_compat import array_namespace
from sklearn.base import ClassifierMixin
from sklearn.metrics import accuracy_score

from gpuboost.array_types import Array, HostArray
from gpuboost.communicator import Communicator
from gpuboost.data.targets import Targets
from gpuboost.engine.fitted import squeeze
from gpuboost.engine.metrics import CLASSIFICATION_METRICS
from gpuboost.engine.problem import Dataset
from gpuboost.estimators.base import PointwiseBoosting
from gpuboost.estimators.labels import distinct_labels, encode_labels, find_classes, weigh_classes
from gpuboost.exact.reductions import first_largest
from gpuboost.kernels.arrays import convert_like, device_of, to_host
from gpuboost.losses.classification import ClassLoss, Exponential, Logistic, Softmax


def accuracy(y: HostArray, predicted: HostArray, sample_weight: HostArray | None) -> float:
    if y.dtype == object and y.ndim == 1 and not isinstance(y[0], str):  # scikit-learn refuses such labels
        return float(np.average(y == predicted, weights=sample_weight))
    return accuracy_score(y, predicted, sample_weight=sample_weight)


@dataclass(kw_only=True, eq=False, repr=False)
class BoostingClassifier(ClassifierMixin, PointwiseBoosting):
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

    _task = "classification"
    _losses = ("log_loss", "exponential")
    _known_metrics = CLASSIFICATION_METRICS

    def _make_loss(self) -> ClassLoss:
        if len(self.classes_) == 2:
            return Exponential() if self.loss == "exponential" else Logistic()
        if self.loss == "exponential":
            raise ValueError(f"loss='exponential' needs two classes, but y has {len(self.classes_)}.")
        return Softmax(len(self.classes_))

    def _learn_target(self, values: HostArray, communicator: Communicator) -> None:
        self.classes_ = find_classes(np.concatenate(communicator.allgather(distinct_labels(values, "y"))))
        super()._learn_target(values, communicator)

    def _encode_target(self, values: HostArray, name: str) -> HostArray:
        return encode_labels(values, self.classes_, name)

    def _weigh(self, parts: Sequence[Dataset]) -> Sequence[Dataset]:
        if self.class_weight is None:
            return parts
        rows = Targets(parts[0].target, parts[0].weight, communicator=parts[0].pieces.communicator)
        factors = weigh_classes(self.class_weight, self.classes_, rows)
        weights = [factors[part.target.astype(np.intp)] * (1 if part.weight is None else part.weight) for part in parts]
        return [replace(part, weight=weight) for part, weight in zip(parts, weights, strict=True)]

    def _decode_target(self, target: HostArray) -> HostArray:
        return self.classes_[target]

    def _class_labels(self) -> list[Any]:
        return self.classes_.tolist()

    def _likeliest(self, scores: Array) -> Array:
        xp = array_namespace(scores)
        return xp.astype(scores[:, 0] > 0, xp.int64) if scores.shape[1] == 1 else first_largest(scores)

    def _labels(self, codes: Array) -> Array:
        if self.classes_.dtype.kind in "biuf":
            with device_of(codes):
                return array_namespace(codes).take(convert_like(self.classes_, codes), codes)
        return self.classes_[to_host(codes)]

    def decision_function(self, X: Any, *, offset: Any = None, n_estimators: int | None = None) -> Array:
        """Raw scores: one for each row with two classes, else [row, class]."""
        return self._scores(X, n_estimators, squeeze, offset)

    def predict_proba(self, X: Any, *, offset: Any = None, n_estimators: int | None = None) -> Array:
        """Float64 probabilities as [row, class], in the order of `classes_`."""
        return self._scores(X, n_estimators, self._predictions, offset)

    def predict(self, X: Any, *, offset: Any = None, n_estimators: int | None = None) -> Array:
        """The likeliest labels: numbers in the library and on the device of `X`, others in NumPy."""
        return self._labels(self._scores(X, n_estimators, self._likeliest, offset))

    def staged_predict(self, X: Any, *, offset: Any = None) -> Iterator[Array]:
        """The labels after each round."""
        return map(self._labels, self._staged_scores(X, self._likeliest, offset))

    def staged_predict_proba(self, X: Any, *, offset: Any = None) -> Iterator[Array]:
        """The probabilities after each round."""
        return self._staged_scores(X, self._predictions, offset)

    def score(self, X: Any, y: Any, sample_weight: Any = None, *, offset: Any = None) -> float:
        """The share of rows predicted right."""
        return self._score(accuracy, self.predict(X, offset=offset), y, sample_weight, offset)
