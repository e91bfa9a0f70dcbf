"""Fitting, as all estimators share it."""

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
from gpuboost.engine.constraints import interaction_groups, monotone_directions
from gpuboost.engine.fitted import Fitted
from gpuboost.engine.loop import PARTS, Monitor, boost
from gpuboost.engine.metrics import Metric, Scored, ScoreMetric
from gpuboost.engine.plan import Parameters, tree_bounds
from gpuboost.engine.problem import Dataset, Problem
from gpuboost.estimators.defaults import resolve_parameters
from gpuboost.estimators.fitted import FittedMethods
from gpuboost.estimators.inputs import as_column, check_offset, check_weights, hold_out
from gpuboost.estimators.parameters import Rule, check_parameters, one_of
from gpuboost.exact import HostArray
from gpuboost.kernels.arrays import to_host
from gpuboost.kernels.protocol import Kernels, Matrix
from gpuboost.losses import Loss


class Inputs(NamedTuple):
    """Training or validation data as the user gave it."""

    features: Any
    target: Any
    weight: Any = None
    offset: Any = None
    companion: Any = None  # of the target: queries, or events


class Rows(NamedTuple):
    """Checked input. The arrays are of the `kept` rows, those whose weight is not zero."""

    table: Table
    kept: HostArray | None
    target: HostArray
    weight: HostArray | None
    offset: HostArray | None

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.target), self.table.shape[1]

    def dataset(self, matrix: Matrix) -> Dataset:
        matrix = matrix if self.kept is None else RowSubset(matrix, self.kept)
        return Dataset(matrix, self.target, self.weight, self.offset)


class BaseBoosting(FittedMethods, ABC):
    _task: ClassVar[str]  # in model files
    _losses: ClassVar[tuple[str, ...]]
    _known_metrics: ClassVar[Mapping[str, Metric]]

    @abstractmethod
    def _make_loss(self) -> Loss: ...

    def _read_target(self, inputs: Inputs, n_rows: int, suffix: str) -> HostArray:
        return as_column(inputs.target, f"y{suffix}", n_rows)

    def _learn_target(self, values: HostArray) -> None:
        self._loss = self._make_loss()

    def _encode_target(self, values: HostArray, name: str) -> HostArray:
        """The targets as numbers."""
        return values

    def _decode_target(self, target: HostArray) -> HostArray:
        return target.copy()

    def _weigh(self, parts: Sequence[Dataset]) -> Sequence[Dataset]:
        """Training and validation data with their final weights."""
        return parts

    def _hold_out(self, target: HostArray, seed: int) -> HostArray:
        return hold_out(target, self.validation_fraction, seed, keep_each_value=bool(self._class_labels()))

    def _finish_model(self, booster: Booster) -> None:
        """Add what depends on the final trees."""

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = tags.target_tags.required = True
        return tags

    def _fit(self, training: Inputs, validation: Inputs) -> Self:
        is_validated = any(each is not None for each in validation)
        if is_validated and (validation.features is None or validation.target is None):
            raise ValueError("Validation data needs both X_val and y_val (for survival, time_val).")
        if is_validated and (training.offset is None) != (validation.offset is None):
            raise ValueError("With validation data, give both offset and offset_val, or neither.")
        with self._fitting():
            start = self._model if self.warm_start and self.__sklearn_is_fitted__() else None
            if start is not None:
                self._continue_loss()
            parts = [self._read_rows(training, learn=start is None)]
            if is_validated:
                parts.append(self._read_rows(validation, learn=False, suffix="_val"))
            schema = self._learn_schema(parts[0]) if start is None else start.schema
            stops = bool(is_validated if self.early_stopping is None else self.early_stopping)
            parameters = self._resolve_parameters(schema, parts[0].shape, stops)
            if start is not None and self.n_estimators == "auto":
                parameters = replace(parameters, n_estimators=max(parameters.n_estimators, start.forest.n_rounds))
            kernels = self._training_kernels(parts[0], parameters)
            with kernels.scope():
                datasets = [rows.dataset(schema.matrix(rows.table, kernels, type(self).__name__)) for rows in parts]
                self._fit_datasets(kernels, schema, datasets, parameters, stops, start)
        return self

    def _continue_loss(self) -> None:
        old, new = self._loss, self._make_loss()
        is_per_target = self._has_several_targets()
        if (new.name, new.link) != (old.name, old.link) or new.n_outputs != (1 if is_per_target else old.n_outputs):
            raise ValueError(f"warm_start cannot change the loss or its outputs: the model has {old!r}.")
        new.n_outputs, self._loss = old.n_outputs, new

    def _has_several_targets(self) -> bool:
        return False

    def _resolve_parameters(self, schema: Schema, shape: tuple[int, int], stops: bool) -> Parameters:
        interaction_groups(self.interaction_cst, schema)
        if monotone_directions(self.monotonic_cst, schema).any() and len(self._class_labels()) > 2:
            raise ValueError("monotonic_cst needs at most two classes: more probabilities cannot all rise together.")
        return resolve_parameters(self, self._loss, shape, stops)

    def _loss_rule(self) -> Rule:
        return one_of(*self._losses)

    @contextmanager
    def _fitting(self) -> Iterator[None]:
        """Check the parameters, and undo a fit that ends without a model."""
        check_parameters(self, loss=self._loss_rule())
        self._resolve_metrics()
        before = dict(vars(self))
        try:
            yield
        except BaseException as error:
            if not isinstance(error, KeyboardInterrupt) or vars(self).get("_model") is before.get("_model"):
                self.__dict__ = before
            raise

    def _read_rows(self, inputs: Inputs, learn: bool, suffix: str = "") -> Rows:
        if inputs.target is None:
            raise ValueError(f"{type(self).__name__} requires y to be passed, but the target y is None.")
        table = read_table(inputs.features, f"X{suffix}")
        values, kept = self._read_target(inputs, table.shape[0], suffix), None
        weight = check_weights(inputs.weight, f"sample_weight{suffix}", len(values))
        offset = check_offset(inputs.offset, f"offset{suffix}", len(values))
        if weight is not None and not weight.all():
            kept = np.flatnonzero(weight)
            values, weight, offset = values[kept], weight[kept], None if offset is None else offset[kept]
        if learn:
            self._learn_target(values)
        self._refuse_shared_offset(offset)
        return Rows(table, kept, self._encode_target(values, f"y{suffix}"), weight, offset)

    def _learn_schema(self, rows: Rows) -> Schema:
        return Schema.learn(rows.table, rows.kept, self.categorical_features, self._loss.n_outputs)

    def _call_metric(self, function: Callable[..., float], scored: Scored) -> float:
        predictions = to_host(self._predictions(scored.scores))
        is_binary = len(self._class_labels()) == 2
        return float(function(self._decode_target(scored.rows.target), predictions[:, 1] if is_binary else predictions))

    def _find_metric(self, name: Any) -> Metric:
        if not isinstance(name, str) or name not in self._known_metrics:
            raise ValueError(f"metrics must be among {list(self._known_metrics)} or functions, not {name!r}.")
        return self._known_metrics[name]

    def _resolve_metrics(self) -> list[Metric]:
        metrics: dict[str, Metric] = {}
        for each in self.metrics:
            if callable(each):
                name = getattr(each, "__name__", type(each).__name__)
                name = f"{name}_{len(metrics)}" if name in metrics or name in self._known_metrics else name
                metrics[name] = ScoreMetric(name, partial(self._call_metric, each))
            else:
                metrics[str(each)] = self._find_metric(each)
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
            is_held = self._hold_out(parts[0].target, parameters.random_state)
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
        self._finish_model(booster)


class PointwiseBoosting(BaseBoosting):
    """An estimator whose loss is a sum over rows."""

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        offset: Any = None,
        X_val: Any = None,
        y_val: Any = None,
        sample_weight_val: Any = None,
        offset_val: Any = None,
    ) -> Self:
        """Fit to `X` and `y`. With `X_val` and `y_val`, also track their metrics and by default stop early.

        `offset` is added to each row's raw score: with a log link, pass the logarithm of the exposure.
        After an error the estimator is as it was before. After Ctrl-C it holds the finished rounds.
        """
        return self._fit(Inputs(X, y, sample_weight, offset), Inputs(X_val, y_val, sample_weight_val, offset_val))
