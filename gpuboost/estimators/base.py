"""Fitting, as regressors and classifiers share it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import partial
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from gpuboost.data.matrix import RowSubset
from gpuboost.data.schema import Schema
from gpuboost.data.tables import Table, read_table
from gpuboost.engine import devices
from gpuboost.engine.booster import Booster
from gpuboost.engine.fitted import Fitted
from gpuboost.engine.loop import PARTS, Monitor, boost
from gpuboost.engine.metrics import Metric, ScoreMetric
from gpuboost.engine.plan import Parameters, tree_bounds
from gpuboost.engine.problem import Dataset, Problem
from gpuboost.estimators.defaults import resolve_parameters
from gpuboost.estimators.fitted import FittedMethods
from gpuboost.estimators.inputs import as_column, check_weights, hold_out
from gpuboost.estimators.parameters import check_parameters, one_of
from gpuboost.exact import Array, HostArray
from gpuboost.kernels.protocol import Kernels, Matrix
from gpuboost.losses import ClassLoss, Loss


class Rows(NamedTuple):
    """Checked input. `target` and `weight` are of the `kept` rows, those whose weight is not zero."""

    table: Table
    kept: HostArray | None
    target: HostArray
    weight: HostArray | None

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.target), self.table.shape[1]

    def dataset(self, matrix: Matrix) -> Dataset:
        return Dataset(matrix if self.kept is None else RowSubset(matrix, self.kept), self.target, self.weight)


class BaseBoosting(FittedMethods, ABC):
    _losses: ClassVar[tuple[str, ...]]
    _known_metrics: ClassVar[Mapping[str, Metric]]

    @abstractmethod
    def _make_loss(self) -> Loss: ...

    def _learn_target(self, values: HostArray) -> None:
        self._loss = self._make_loss()

    @abstractmethod
    def _encode_target(self, values: HostArray, name: str) -> HostArray:
        """The targets as numbers."""

    @abstractmethod
    def _call_metric(self, function: Callable[..., float], scores: Array, target: HostArray) -> float: ...

    def _weigh(self, parts: Sequence[Dataset]) -> Sequence[Dataset]:
        """Training and validation data with their final weights."""
        return parts

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        return tags

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        X_val: Any = None,
        y_val: Any = None,
        sample_weight_val: Any = None,
    ) -> Self:
        """Fit to `X` and `y`. With `X_val` and `y_val`, also track their metrics and by default stop early.

        After an error the estimator is as it was before. After Ctrl-C it holds the finished rounds.
        """
        if (X_val is None) != (y_val is None) or (X_val is None and sample_weight_val is not None):
            raise ValueError("Validation data needs both X_val and y_val.")
        with self._fitting():
            start = self._model if self.warm_start and self.__sklearn_is_fitted__() else None
            parts = [self._read_rows(X, y, sample_weight, learn=start is None)]
            if X_val is not None:
                parts.append(self._read_rows(X_val, y_val, sample_weight_val, learn=False, suffix="_val"))
            schema = self._learn_schema(parts[0]) if start is None else start.schema
            stops = bool(X_val is not None if self.early_stopping is None else self.early_stopping)
            parameters = resolve_parameters(self, self._loss, parts[0].shape, stops)
            if start is not None and self.n_estimators == "auto":
                parameters = replace(parameters, n_estimators=max(parameters.n_estimators, start.forest.n_rounds))
            kernels = self._training_kernels(parts[0], parameters)
            with kernels.scope():
                datasets = [rows.dataset(schema.matrix(rows.table, kernels, type(self).__name__)) for rows in parts]
                self._fit_datasets(kernels, schema, datasets, parameters, stops, start)
        return self

    @contextmanager
    def _fitting(self) -> Iterator[None]:
        """Check the parameters, and undo a fit that ends without a model."""
        check_parameters(self, loss=one_of(*self._losses))
        self._resolve_metrics()
        before = dict(vars(self))
        try:
            yield
        except BaseException as error:
            if not isinstance(error, KeyboardInterrupt) or vars(self).get("_model") is before.get("_model"):
                self.__dict__ = before
            raise

    def _read_rows(self, features: Any, targets: Any, weights: Any, learn: bool, suffix: str = "") -> Rows:
        if targets is None:
            raise ValueError(f"{type(self).__name__} requires y to be passed, but the target y is None.")
        table = read_table(features, f"X{suffix}")
        values = as_column(targets, f"y{suffix}", table.shape[0])
        weight, kept = check_weights(weights, f"sample_weight{suffix}", len(values)), None
        if weight is not None and not weight.all():
            kept = np.flatnonzero(weight)
            values, weight = values[kept], weight[kept]
        if learn:
            self._learn_target(values)
        return Rows(table, kept, self._encode_target(values, f"y{suffix}"), weight)

    def _learn_schema(self, rows: Rows) -> Schema:
        return Schema.learn(rows.table, rows.kept, self.categorical_features, self._loss.n_outputs)

    def _resolve_metrics(self) -> list[Metric]:
        def call(function: Callable[..., float], _: Loss, scores: Array, target: HostArray, __: object) -> float:
            return float(self._call_metric(function, scores, target))

        metrics: dict[str, Metric] = {}
        for each in self.metrics:
            if callable(each):
                name = getattr(each, "__name__", type(each).__name__)
                name = f"{name}_{len(metrics)}" if name in metrics or name in self._known_metrics else name
                metrics[name] = ScoreMetric(name, partial(call, each))
            elif isinstance(each, str) and each in self._known_metrics:
                metrics[each] = self._known_metrics[each]
            else:
                raise ValueError(f"metrics must be among {list(self._known_metrics)} or functions, not {each!r}.")
        return list(metrics.values())

    def _training_kernels(self, rows: Rows, parameters: Parameters, n_fits: int = 1) -> Kernels:
        depth, leaves, _ = tree_bounds(parameters, len(rows.target))
        n_trees = n_fits * parameters.n_estimators * self._loss.n_outputs
        seconds = devices.fit_seconds(*rows.shape, n_trees, depth, leaves)
        return devices.training_kernels(self.device, self.kernels, self.n_jobs, rows.table.data_like, seconds)

    def _monitor(self, parameters: Parameters, stops: bool, done: int = 0) -> Monitor:
        if parameters.n_estimators < done:
            raise ValueError(f"With warm_start, n_estimators is the total: it must be at least the {done} rounds done.")
        patience = self.n_iter_no_change if stops else None
        return Monitor(self._resolve_metrics(), parameters.n_estimators, patience, self.callbacks, self.verbose, done)

    def _fit_datasets(
        self,
        kernels: Kernels,
        schema: Schema,
        parts: Sequence[Dataset],
        parameters: Parameters,
        stops: bool,
        start: Fitted | None = None,
    ) -> None:
        monitor = self._monitor(parameters, stops, 0 if start is None else start.forest.n_rounds)
        if stops and len(parts) == 1:
            has_classes = isinstance(self._loss, ClassLoss)
            is_held = hold_out(parts[0].target, self.validation_fraction, parameters.random_state, has_classes)
            parts = [parts[0].take(np.flatnonzero(~is_held)), parts[0].take(np.flatnonzero(is_held))]
        problem = Problem(kernels, self._loss, schema, self._weigh(parts), parameters.binning)
        booster = Booster(problem, parameters, monitor.metrics, None if start is None else start.forest)
        try:
            boost([booster], monitor)
        finally:
            self._keep(booster, monitor, schema, parameters)

    def _keep(self, booster: Booster, monitor: Monitor, schema: Schema, parameters: Parameters) -> None:
        (forest, values), problem, n_old = booster.result(), booster.problem, booster.start.n_rounds
        old = self.history_ if n_old else {}
        self.history_ = {part: {} for part in PARTS[: values.shape[1]]}
        for part_index, (part, curves) in enumerate(self.history_.items()):
            for index, metric in enumerate(monitor.metrics):
                earlier = old.get(part, {}).get(metric.name, np.full(n_old, np.nan))[:n_old]
                curves[metric.name] = np.concatenate([earlier, values[: monitor.done - n_old, part_index, index]])
        self.device_, self.kernels_, self.parameters_ = problem.kernels.device, problem.kernels.name, asdict(parameters)
        statistics = problem.statistics
        if n_old:  # labels that the new rows lack keep their values
            statistics = {
                key: np.where(np.isnan(new), self._model.statistics[key], new) for key, new in statistics.items()
            }
        self._model = Fitted(forest.rounds(0, max(monitor.kept_rounds, n_old)), schema, statistics, problem.landmarks)
