"""Boosting for numeric targets."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from sklearn.base import RegressorMixin
from sklearn.metrics import r2_score

from gpuboost.engine.metrics import REGRESSION_METRICS
from gpuboost.estimators.base import BaseBoosting
from gpuboost.estimators.inputs import as_finite_floats
from gpuboost.exact import Array, HostArray
from gpuboost.kernels.arrays import to_host
from gpuboost.losses import Loss, SquaredError


@dataclass(kw_only=True, eq=False, repr=False)
class BoostingRegressor(RegressorMixin, BaseBoosting):
    """Gradient-boosted regression trees, equal bit for bit on every device.

    Parameters are keyword-only, and described in docs/parameters.md.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> X, y = load_diabetes(return_X_y=True)
    >>> BoostingRegressor(n_estimators=20).fit(X, y).predict(X).shape
    (442,)
    """

    loss: str = "squared_error"

    _losses = ("squared_error",)
    _known_metrics = REGRESSION_METRICS

    def _make_loss(self) -> Loss:
        return SquaredError()

    def _encode_target(self, values: HostArray, name: str) -> HostArray:
        return as_finite_floats(values, name)

    def _call_metric(self, function: Callable[..., float], scores: Array, target: HostArray) -> float:
        return function(target.copy(), to_host(self._finish(scores)))

    def _finish(self, scores: Array) -> Array:
        return scores[:, 0]

    def predict(self, X: Any, *, n_estimators: int | None = None) -> Array:
        """Float64 predictions in the library and on the device of `X`, from all rounds or the first few."""
        return self._scores(X, n_estimators, self._finish)

    def staged_predict(self, X: Any) -> Iterator[Array]:
        """The predictions after each round."""
        return self._staged_scores(X, self._finish)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The coefficient of determination, R²."""
        return self._score(r2_score, X, y, sample_weight)
