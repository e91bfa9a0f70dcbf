"""Boosting for numeric targets."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.metrics import r2_score

from gpuboost.array_types import Array, HostArray
from gpuboost.communicator import Communicator
from gpuboost.engine.metrics import REGRESSION_METRICS
from gpuboost.estimators.base import PointwiseBoosting
from gpuboost.estimators.inputs import as_column, as_finite_floats
from gpuboost.estimators.labels import MAX_CLASSES
from gpuboost.estimators.parameters import Rule, one_of
from gpuboost.estimators.sources import Inputs
from gpuboost.losses import Loss, Quantile
from gpuboost.losses.links import LINKS
from gpuboost.losses.regression import NAMED_LOSSES


@dataclass(kw_only=True, eq=False, repr=False)
class BoostingRegressor(RegressorMixin, PointwiseBoosting):
    """Gradient-boosted regression trees, equal bit for bit on every device.

    Parameters are keyword-only, and described in docs/parameters.md.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> X, y = load_diabetes(return_X_y=True)
    >>> BoostingRegressor(n_estimators=20).fit(X, y).predict(X).shape
    (442,)
    """

    loss: str | Loss = "squared_error"
    quantile: float | Sequence[float] | None = None

    _task = "regression"
    _losses = tuple(NAMED_LOSSES)
    _known_metrics = REGRESSION_METRICS

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def _loss_rule(self) -> Rule:
        return super()._loss_rule() | Rule("a gpuboost.losses.Loss object", lambda value: isinstance(value, Loss))

    def _make_loss(self) -> Loss:
        if (self.quantile is not None) != (self.loss == "quantile"):
            raise ValueError("loss='quantile' and quantile, a number between 0 and 1 or a list of such, go together.")
        if self.quantile is not None:
            return Quantile(self.quantile)
        loss = NAMED_LOSSES[self.loss]() if isinstance(self.loss, str) else copy.copy(self.loss)
        one_of(*LINKS).check(f"The link of {loss.name}", loss.link)
        return loss

    def _has_several_targets(self) -> bool:
        return self._loss.n_outputs > 1 and np.size(getattr(self._loss, "quantile", 0)) == 1

    def _read_target(self, inputs: Inputs, n_rows: int, suffix: str) -> HostArray:
        return as_column(inputs.target, f"y{suffix}", n_rows, may_be_matrix=True)

    def _learn_target(self, values: HostArray, communicator: Communicator) -> None:
        super()._learn_target(values, communicator)
        if values.ndim == 2 and self._loss.n_outputs > 1:
            raise ValueError(f"Several quantiles need a single target, but y has {values.shape[1]} columns.")
        if values.ndim == 2:
            self._loss = self._loss.for_targets(values.shape[1])
        if self._loss.n_outputs > MAX_CLASSES:
            raise ValueError(
                f"The model would have {self._loss.n_outputs:,} outputs, and the limit is {MAX_CLASSES:,}."
            )

    def _encode_target(self, values: HostArray, name: str) -> HostArray:
        expected = (self._loss.n_outputs,) if self._has_several_targets() else ()
        if values.shape[1:] != expected:
            raise ValueError(f"{name} has shape {values.shape}, but the model needs {(len(values), *expected)}.")
        target = as_finite_floats(values, name)
        self._loss.check_target(target, name)
        return target

    def predict(self, X: Any, *, offset: Any = None, n_estimators: int | None = None) -> Array:
        """Float64 predictions in the library and on the device of `X`, from all rounds or the first few."""
        return self._scores(X, n_estimators, self._predictions, offset)

    def staged_predict(self, X: Any, *, offset: Any = None) -> Iterator[Array]:
        """The predictions after each round."""
        return self._staged_scores(X, self._predictions, offset)

    def score(self, X: Any, y: Any, sample_weight: Any = None, *, offset: Any = None) -> float:
        """The coefficient of determination, R². With several quantiles, that of the one nearest the median."""
        predicted, levels = self.predict(X, offset=offset), np.atleast_1d(getattr(self._loss, "quantile", 0.5))
        predicted = predicted[:, int(np.abs(levels - 0.5).argmin())] if len(levels) > 1 else predicted
        return self._score(r2_score, predicted, y, sample_weight, offset)
