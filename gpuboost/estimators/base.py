"""Fitting, as all estimators share it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.communicator import Communicator
from gpuboost.data.schema import Schema
from gpuboost.engine import devices
from gpuboost.engine.booster import Booster
from gpuboost.engine.checkpoint import Checkpoint, Journal
from gpuboost.engine.constraints import interaction_sets_by_feature, monotone_directions
from gpuboost.engine.fitted import Fitted
from gpuboost.engine.loop import PARTS, Monitor, boost
from gpuboost.engine.metrics import Metric, Scored, ScoreMetric
from gpuboost.engine.plan import Parameters, allows_large_trees, tree_bounds
from gpuboost.engine.problem import Dataset, Problem
from gpuboost.engine.self_check import Variant
from gpuboost.estimators.defaults import resolve_parameters
from gpuboost.estimators.fitted import FittedMethods
from gpuboost.estimators.inputs import as_column, hold_out
from gpuboost.estimators.parameters import Rule, check_parameters, one_of
from gpuboost.estimators.rows import Rows, read_rows
from gpuboost.estimators.sources import Inputs, Source, StreamedSource, is_given
from gpuboost.kernels.arrays import to_host
from gpuboost.kernels.protocol import Kernels
from gpuboost.losses import Loss
from gpuboost.losses.regression import NAMED_LOSSES


class BaseBoosting(FittedMethods, ABC):
    _task: ClassVar[str]  # in model files
    _losses: ClassVar[tuple[str, ...]]
    _known_metrics: ClassVar[Mapping[str, Metric]]

    @abstractmethod
    def _make_loss(self) -> Loss: ...

    def _read_target(self, inputs: Inputs, n_rows: int, suffix: str) -> HostArray:
        return as_column(inputs.target, f"y{suffix}", n_rows)

    def _learn_target(self, values: HostArray, communicator: Communicator) -> None:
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
        return self._fit_sources([Source([training], ""), *[Source([validation], "_val")] * is_given(validation)])

    def _fit_sources(self, sources: Sequence[Source], journal: Journal | None = None) -> Self:
        """Training rows, and then any validation rows."""
        with self._fitting():
            journal = journal or self._open_journal()
            start = self._model if self.warm_start and self.__sklearn_is_fitted__() else None
            if start is not None:
                self._continue_loss()
            parts = [self._read_rows(source, learn=start is None and source is sources[0]) for source in sources]
            schema = self._learn_schema(parts[0]) if start is None else start.schema
            stops = bool(len(parts) > 1 if self.early_stopping is None else self.early_stopping)
            shape = sources[0].communicator.total_count(len(parts[0].target)), len(schema.kinds)
            parameters = self._resolve_parameters(schema, shape, stops)
            if start is not None and self.n_estimators == "auto":
                parameters = replace(parameters, n_estimators=max(parameters.n_estimators, start.forest.n_rounds))
            kernels = self._training_kernels(shape, schema, parts[0], parameters)
            with kernels.scope():
                datasets = (rows.dataset(schema, kernels, type(self).__name__) for rows in parts)
                self._fit_datasets(kernels, schema, list(datasets), parameters, stops, start, journal)
        return self

    def _open_journal(self) -> Journal | None:
        if self.checkpoint is not None and self.warm_start:
            raise ValueError("checkpoint and warm_start cannot be used together: each says where a fit starts.")
        return None if self.checkpoint is None else Checkpoint(self.checkpoint)

    def _continue_loss(self) -> None:
        old, new = self._loss, self._make_loss()
        is_per_target = self._has_several_targets()
        if (new.name, new.link) != (old.name, old.link) or new.n_outputs != (1 if is_per_target else old.n_outputs):
            raise ValueError(f"warm_start cannot change the loss or its outputs: the model has {old!r}.")
        new.n_outputs, self._loss = old.n_outputs, new

    def _has_several_targets(self) -> bool:
        return False

    def _resolve_parameters(self, schema: Schema, shape: tuple[int, int], stops: bool) -> Parameters:
        interaction_sets_by_feature(self.interaction_cst, schema)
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

    def _read_rows(self, source: Source, learn: bool) -> Rows:
        rows = read_rows(source, self._read_given_target, self.categorical_features if learn else None)
        if learn:
            self._learn_target(rows.target, source.communicator)
        self._refuse_shared_offset(rows.offset)
        self._had_offset = rows.offset is not None
        return replace(rows, target=self._encode_target(rows.target, f"y{source.suffix}"))

    def _read_given_target(self, inputs: Inputs, n_rows: int, suffix: str) -> HostArray:
        if inputs.target is None:
            raise ValueError(f"{type(self).__name__} requires y to be passed, but the target y is None.")
        return self._read_target(inputs, n_rows, suffix)

    def _learn_schema(self, rows: Rows) -> Schema:
        assert rows.survey is not None
        return rows.survey.schema(self._loss.n_outputs)

    def _call_metric(self, function: Callable[..., float], scored: Scored) -> float:
        predictions = to_host(self._predictions(scored.scores))
        is_binary = len(self._class_labels()) == 2
        target = self._decode_target(scored.rows.target)
        with scored.kernels.paused():
            return float(function(target, predictions[:, 1] if is_binary else predictions))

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

    def _training_kernels(
        self, shape: tuple[int, int], schema: Schema, rows: Rows, parameters: Parameters, n_fits: int = 1
    ) -> Kernels:
        depth, leaves, _ = tree_bounds(parameters, shape[0])
        seconds = devices.fit_seconds(*shape, n_fits * parameters.n_estimators * self._loss.n_outputs, depth, leaves)
        is_monotone = bool(monotone_directions(parameters.monotonic_cst, schema).any())
        variant = Variant(
            constant_hessian=self._loss.constant_hessian and rows.weight is None,
            constrained=is_monotone or parameters.l1_regularization > 0,
            has_large_trees=allows_large_trees(parameters),
        )
        return devices.training_kernels(self.device, self.kernels, self.n_jobs, rows.like, seconds, variant)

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
        journal: Journal | None = None,
    ) -> None:
        monitor = self._monitor(parameters, stops, 0 if start is None else start.forest.n_rounds)
        if stops and len(parts) == 1:
            whole, pieces = parts[0], parts[0].pieces
            is_held = self._hold_out(pieces.in_order(whole.target), parameters.random_state)
            is_held = is_held if pieces.numbers is None else is_held[pieces.numbers]
            parts = [whole.take(np.flatnonzero(~is_held)), whole.take(np.flatnonzero(is_held))]
        statistics = None if start is None else start.statistics
        kernels.reserve([sum(len(part.target) for part in parts)], len(schema.sources), self._loss.n_outputs)
        problem = Problem(kernels, self._loss, schema, self._weigh(parts), parameters.binning, statistics)
        settings = [self._class_labels(), [metric.name for metric in monitor.metrics], monitor.patience]
        earlier = None if journal is None else journal.resume(problem, parameters, settings, len(monitor.metrics))
        booster = Booster(problem, parameters, monitor.metrics, None if start is None else start.forest, earlier)
        monitor.catch_up(booster.result().values)
        journal = journal or Journal()
        try:
            boost([booster], monitor, lambda: journal.note(booster, monitor.done))
        finally:
            self._keep(booster, monitor, schema, parameters)
            journal.note(booster, monitor.done, is_last=True)

    def _keep(self, booster: Booster, monitor: Monitor, schema: Schema, parameters: Parameters) -> None:
        (forest, values), problem, n_old = booster.result(), booster.problem, booster.start.n_rounds
        old = self.history_ if n_old else {}
        self.history_ = {part: {} for part in PARTS[: values.shape[1]]}
        for part_index, (part, curves) in enumerate(self.history_.items()):
            for index, metric in enumerate(monitor.metrics):
                earlier = old.get(part, {}).get(metric.name, np.full(n_old, np.nan))[:n_old]
                curves[metric.name] = np.concatenate([earlier, values[: monitor.done - n_old, part_index, index]])
        self.device_, self.kernels_, self.parameters_ = problem.kernels.device, problem.kernels.name, asdict(parameters)
        kept = forest.rounds(0, max(monitor.kept_rounds, n_old))
        self._model = Fitted(kept, schema, problem.statistics, problem.landmarks)
        self._remember_loss_parameters()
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

    def fit_batches(self, batches: Any, *, validation: Any = None) -> Self:
        """Fit to rows that come in batches, with the fingerprint of one `fit` to all of them.

        `batches` and `validation` are lists, or functions that return an iterator, of (X, y),
        (X, y, sample_weight), or dicts with those keys and "offset". They are read several times, and must
        give the same rows each time. Only the bins and a few numbers for each row are kept.
        """
        validations = [] if validation is None else [StreamedSource(validation, "_val")]
        return self._fit_sources([StreamedSource(batches, ""), *validations])

    def _check_shardable(self) -> None:
        """Refuse by name what needs all rows in one place."""
        check_parameters(self, loss=self._loss_rule())
        loss = NAMED_LOSSES.get(self.loss) if isinstance(self.loss, str) else self.loss
        if loss is not None and loss.refits:
            raise ValueError(f"The {loss.name} loss cannot be sharded: its leaves need a quantile of all their rows.")
        for metric in self._resolve_metrics():
            if isinstance(metric, ScoreMetric):
                raise ValueError(f"The metric {metric.name!r} cannot be sharded: it needs all scores in one place.")
        if self.warm_start:
            raise ValueError("warm_start cannot be used in a sharded fit. To go on after a break, use checkpoint.")
