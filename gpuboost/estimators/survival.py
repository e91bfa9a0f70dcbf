"""Boosting for the time until an event."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from array_api_compat import array_namespace

from gpuboost.array_types import Array, HostArray
from gpuboost.data.targets import Targets
from gpuboost.engine.booster import Booster
from gpuboost.engine.metrics import SURVIVAL_METRICS
from gpuboost.estimators.base import BaseBoosting
from gpuboost.estimators.fitted import ROUTING_HINT
from gpuboost.estimators.inputs import as_column, as_finite_floats, as_host_array, hold_out
from gpuboost.estimators.sources import Inputs
from gpuboost.exact.expression import Value
from gpuboost.exact.functions import exp
from gpuboost.kernels.arrays import convert_like, to_host
from gpuboost.kernels.loading import numpy_kernels
from gpuboost.losses import Loss
from gpuboost.losses.links import apply
from gpuboost.losses.survival import Cox, RiskSets


def survival_from_log_hazard(log_hazard: Value) -> Value:
    return exp(-exp(log_hazard))


@dataclass(kw_only=True, eq=False, repr=False)
class BoostingSurvival(BaseBoosting):
    """Cox's proportional hazards with boosted trees. docs/losses.md has an example."""

    loss: str = "cox"
    metrics: Sequence[Any] = ("loss",)

    _task = "survival"
    _losses = ("cox",)
    _known_metrics = SURVIVAL_METRICS
    _had_censoring = False

    def fit(
        self,
        X: Any,
        time: Any,
        sample_weight: Any = None,
        *,
        event: Any = None,
        X_val: Any = None,
        time_val: Any = None,
        sample_weight_val: Any = None,
        event_val: Any = None,
    ) -> Self:
        """`event` is true where the event was seen at `time`, and false where the row was censored then.

        Without `event`, no row is censored.
        """
        if event is not None and X_val is not None and event_val is None:
            raise ValueError("With event, validation data needs event_val.")
        validation = Inputs(X_val, time_val, sample_weight_val, None, event_val)
        return self._fit(Inputs(X, time, sample_weight, None, event), validation)

    def _make_loss(self) -> Loss:
        return Cox()

    def _read_target(self, inputs: Inputs, n_rows: int, suffix: str) -> HostArray:
        time = as_finite_floats(as_column(inputs.target, f"time{suffix}", n_rows), f"time{suffix}")
        event = np.ones(n_rows) if inputs.companion is None else as_column(inputs.companion, f"event{suffix}", n_rows)
        event = as_finite_floats(event, f"event{suffix}")
        if not np.isin(event, (0, 1)).all() or not event.any():
            raise ValueError(
                f"event{suffix} must be 1 or True for an event and 0 or False otherwise, with at least one event."
            )
        return np.column_stack([time, event]).astype(np.float64)

    def _hold_out(self, target: HostArray, seed: int) -> HostArray:
        return hold_out(target[:, 1], self.validation_fraction, seed, keep_each_value=True)

    def _finish_model(self, booster: Booster) -> None:
        problem, forest = booster.problem, self._model.forest
        (matrix,) = problem.pieces[0]
        scores = to_host(problem.kernels.predict(matrix, forest.packed(matrix.dtype), forest.intercept[None, :]))
        baseline = RiskSets(problem.rows_of(0), numpy_kernels()).baseline(scores[:, 0])
        self._model = replace(self._model, baseline=np.array(baseline))
        self._had_censoring = not problem.target[:, 1].all()

    @property
    def event_times_(self) -> HostArray:
        """The distinct times of the training events."""
        return self._fitted().baseline[0].copy()

    def predict(self, X: Any, *, n_estimators: int | None = None) -> Array:
        """Risk scores: the logarithm of each row's hazard relative to the baseline."""
        return self._scores(X, n_estimators, self._predictions)

    def predict_survival_function(self, X: Any, times: Any = None) -> Array:
        """The probability of no event up to each of `times`, by default `event_times_`, as [row, time]."""
        event_times, log_hazard = self._fitted().baseline
        times = event_times if times is None else as_finite_floats(as_host_array(times).reshape(-1), "times")
        n_passed = np.searchsorted(event_times, times, side="right")

        def curves(scores: Array) -> Array:
            values = apply(
                survival_from_log_hazard, scores + convert_like(np.append(0.0, log_hazard)[n_passed], scores)
            )
            return array_namespace(scores).where(convert_like(n_passed == 0, scores), 1.0, values)

        return self._scores(X, None, curves)

    def score(self, X: Any, time: Any, *, event: Any = None) -> float:
        """Harrell's concordance index."""
        if self._had_censoring and event is None:
            raise ValueError(f"The model was fitted to censored rows, so `score` needs `event`. {ROUTING_HINT}")
        scores = to_host(self.predict(X))
        target = self._read_target(Inputs(X, time, companion=event), len(scores), "")
        return RiskSets(Targets(target, None), numpy_kernels()).concordance(scores)
