"""Boosting for the time until an event. A target is [row, 2]: the time, and 1 for an event or 0 for censoring."""

from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np

from gpuboost.array_types import Array, HostArray
from gpuboost.communicator import Communicator
from gpuboost.data.batches import Batch
from gpuboost.data.checks import as_finite_floats, as_float_column, as_host_array
from gpuboost.data.tables import require_rows
from gpuboost.engine.metric_names import SURVIVAL_METRICS
from gpuboost.engine.training_data import Objective
from gpuboost.estimators.base import ROUTING_HINT, BaseBoosting
from gpuboost.estimators.parameter_text import Text, documented
from gpuboost.estimators.rules import one_of
from gpuboost.estimators.task import Task, rows_to_score
from gpuboost.kernels.arrays import to_host
from gpuboost.kernels.loading import numpy_kernels
from gpuboost.losses.survival import Cox, RiskSets
from gpuboost.model.model import Model


def is_structured(time: Any) -> bool:
    """Whether this is an array of records, as scikit-survival's `y` is."""
    return isinstance(time, np.ndarray) and time.dtype.names is not None


def split_records(records: HostArray, name: str) -> tuple[HostArray, HostArray]:
    """The times and the events. Their fields may have any names, so the event's is known by being boolean."""
    fields = records.dtype.names or ()
    event_fields = [field for field in fields if records.dtype[field].kind == "b"]
    time_fields = [field for field in fields if field not in event_fields]
    if len(event_fields) != 1 or len(time_fields) != 1:
        raise ValueError(
            f"A structured {name} needs two fields, a boolean one for the event and one for the time, but it has "
            f"{records.dtype}."
        )
    return records[time_fields[0]], records[event_fields[0]]


def has_events(time: Any, event: Any) -> bool:
    return event is not None or is_structured(time)


class Survival(Task):
    name = "survival"
    loss_rule = one_of("cox")
    named_metrics = SURVIVAL_METRICS
    takes_scorer_names = False

    def read_target(self, batch: Batch, n_rows: int, suffix: str) -> HostArray:
        time, event = batch.target, batch.event
        if is_structured(time):
            if event is not None:
                raise ValueError(f"time{suffix} is a structured array that has the events, so omit event{suffix}.")
            time, event = split_records(time, f"time{suffix}")
        time = as_float_column(time, f"time{suffix}", n_rows)
        if time.min() < 0:
            raise ValueError(
                f"time{suffix} must not be negative, but row {time.argmin()} is {time.min()}. If the sign marks "
                f"censored rows, pass abs(time) as the time, and event{suffix}=time > 0."
            )
        event = np.ones(n_rows) if event is None else as_float_column(event, f"event{suffix}", n_rows)
        if not np.isin(event, (0, 1)).all() or not event.any():
            raise ValueError(
                f"event{suffix} must be 1 or True for an event and 0 or False otherwise, with at least one event."
            )
        return np.column_stack([time, event]).astype(np.float64)

    def choose_objective(self, target: HostArray, communicator: Communicator) -> Objective:
        return Objective(self.name, Cox())

    def continue_objective(self, model: Model) -> Objective:
        return Objective(self.name, Cox())

    def strata(self, target: HostArray) -> HostArray:
        """The held-out rows have the same share of events as the others."""
        _, event = target.T
        return event

    def kinds(self, target: HostArray) -> HostArray:
        return self.strata(target)[:, None] > 0


@documented(loss=Text('"cox"', "The likelihood of proportional hazards, which is exact for tied times."))
@dataclass(kw_only=True, eq=False, repr=False)
class BoostingSurvival(BaseBoosting):
    """Cox's proportional hazards, with boosted trees for the logarithm of the relative hazard.

    Its metrics are "loss" and "concordance".

    Parameters
    ----------
    {parameters}

    Attributes
    ----------
    {attributes}

    Examples
    --------
    >>> import numpy as np
    >>> from gpuboost import BoostingSurvival
    >>> rng = np.random.default_rng(0)
    >>> X = rng.normal(size=(200, 3))
    >>> time, event = rng.exponential(np.exp(-X[:, 0])), rng.random(200) < 0.7
    >>> model = BoostingSurvival(n_estimators=20).fit(X, time, event=event)
    >>> model.predict_survival_function(X, times=[0.5, 1, 2]).shape
    (200, 3)
    """

    loss: str = "cox"

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.positive_only = True
        return tags

    def _make_task(self) -> Task:
        return Survival()

    @property
    def event_times_(self) -> HostArray:
        """The distinct times of the training events."""
        event_times, _ = self.model_.baseline
        return event_times.copy()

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
        """Grow the trees, and estimate the baseline hazard.

        Parameters
        ----------
        X : array, data frame, sparse matrix or dict of shape (n_rows, n_columns)
            The features. Text, categories, dates and missing values are taken as they are.
        time : array-like of shape (n_rows,)
            The time of each row's event, or of its censoring, which must not be negative. Or, in place of this and
            `event`, scikit-survival's structured array of both.
        sample_weight : array-like of shape (n_rows,), optional
            Each row's weight, which must not be negative.
        event : array-like of shape (n_rows,), optional
            True where the event was seen at `time`, and False where the row was censored then. By default no
            row is censored.
        X_val, time_val, sample_weight_val, event_val : optional
            The same for validation rows. Their metrics are tracked, and by default the fit stops early by them.

        Returns
        -------
        self
            After an error the estimator is as it was before. After Ctrl-C it holds the finished rounds.
        """
        if has_events(time, event) and X_val is not None and not has_events(time_val, event_val):
            raise ValueError("With event, validation data needs event_val.")
        training = Batch(X, time, sample_weight, event=event)
        validation = Batch(X_val, time_val, sample_weight_val, event=event_val)
        return self._fit(training, validation)

    def predict(self, X: Any, *, n_estimators: int | None = None) -> Array:
        """Compute the risk scores.

        Parameters
        ----------
        X : array, data frame, sparse matrix or dict of shape (n_rows, n_columns)
            The features, with the columns of the fit.
        n_estimators : int, optional
            Use only so many of the first rounds.

        Returns
        -------
        array of float64, of shape (n_rows,)
            The logarithm of each row's hazard relative to the baseline.
        """
        return self._predict(X, self.model_.predictions, n_estimators=n_estimators)

    def predict_survival_function(self, X: Any, times: Any = None) -> Array:
        """Predict the probability that no event has happened up to each of some times.

        Parameters
        ----------
        X : array, data frame, sparse matrix or dict of shape (n_rows, n_columns)
            The features, with the columns of the fit.
        times : array-like of shape (n_times,), optional
            By default they are `event_times_`.

        Returns
        -------
        array of float64, of shape (n_rows, n_times)
            It is in the library and on the device of `X` if that is an array, and else in NumPy.
        """
        times = self.event_times_ if times is None else as_finite_floats(as_host_array(times).reshape(-1), "times")
        return self._predict(X, partial(self.model_.survival_curves, times=times))

    def score(self, X: Any, time: Any, sample_weight: Any = None, *, event: Any = None) -> float:
        """Compute Harrell's concordance index.

        Parameters
        ----------
        X : array, data frame, sparse matrix or dict of shape (n_rows, n_columns)
            The features, with the columns of the fit.
        time : array-like of shape (n_rows,)
            The time of each row's event, or of its censoring, which must not be negative. Or, in place of this and
            `event`, scikit-survival's structured array of both.
        sample_weight : array-like of shape (n_rows,), optional
            Each row's weight, which must not be negative. A pair counts as the product of its rows' weights.
        event : array-like of shape (n_rows,), optional
            True where the event was seen at `time`, and False where the row was censored then. It is needed
            if the model was fitted to censored rows.

        Returns
        -------
        float
            Of the pairs of rows whose first event is known, the share in which that row has the higher risk.
        """
        if self.model_.has_censoring and not has_events(time, event):
            raise ValueError(f"The model was fitted to censored rows, so `score` needs `event`. {ROUTING_HINT}")
        scores = to_host(self.predict(X))
        require_rows(scores.shape, "X")
        target = self._make_task().read_target(Batch(X, time, event=event), len(scores), "")
        return RiskSets(rows_to_score(target, sample_weight), numpy_kernels()).concordance(scores)
