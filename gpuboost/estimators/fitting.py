"""One fit, from the user's arguments to a `FitResult`. Nothing here changes the estimator."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gpuboost.array_types import Array, HostArray
from gpuboost.data.batches import Batch
from gpuboost.data.dataset import Dataset
from gpuboost.data.offsets import OffsetReader
from gpuboost.data.sources import Source
from gpuboost.data.targets import Targets
from gpuboost.engine import devices
from gpuboost.engine.checkpoint import Checkpointer, FileCheckpointer
from gpuboost.engine.constraints import interaction_sets_by_feature, monotone_directions
from gpuboost.engine.monitor import Monitor
from gpuboost.engine.parameters import Parameters
from gpuboost.engine.plan import allows_large_trees, has_constant_hessian, is_constrained, tree_bounds
from gpuboost.engine.result import FitResult
from gpuboost.engine.self_check import Variant
from gpuboost.engine.training import train
from gpuboost.engine.training_data import Objective, TrainingData
from gpuboost.estimators.defaults import resolve_parameters
from gpuboost.estimators.parameters import BoostingParameters, placement_of
from gpuboost.estimators.rules import RULES
from gpuboost.estimators.task import Task
from gpuboost.kernels.protocol import Kernels
from gpuboost.model.model import Model, refuse_shared_offset


def check_parameters(estimator: BoostingParameters, task: Task) -> None:
    """Raise ValueError for any value that is wrong whatever the data."""
    for name, rule in RULES.items():
        rule.check(name, getattr(estimator, name))
    task.loss_rule.check("loss", estimator.loss)
    for metric in estimator.metrics:
        if not callable(metric):
            task.find_metric(metric)


def open_checkpointer(estimator: BoostingParameters) -> FileCheckpointer | None:
    if estimator.checkpoint is None:
        return None
    if estimator.warm_start:
        raise ValueError("checkpoint and warm_start cannot be used together: each says where a fit starts.")
    return FileCheckpointer(estimator.checkpoint)


class Fit:
    """A fit whose sources have had their first pass.

    Attributes
    ----------
    objective : Objective
    schema : Schema
    targets : list of Targets
        Those of the training source, and then of any validation source, encoded for the loss.
    n_rows : int
        The training rows of all workers whose weight is above zero.
    """

    def __init__(
        self, estimator: BoostingParameters, task: Task, sources: Sequence[Source], start: Model | None = None
    ) -> None:
        """`sources` is the training source, and then any validation source. `start` is a warm start's model."""
        self.estimator = estimator
        self.task = task
        self.sources = sources
        self.owner = type(estimator).__name__
        self.offsets = OffsetReader(estimator.offset_column, self.owner, None if start is None else start.schema)
        training, *validation = sources

        if start is None:
            targets = training.scan(self.read_target, self.offsets, estimator.categorical_features)
            self.objective = task.choose_objective(targets.target, training.communicator)
        else:
            self.objective = task.continue_objective(start)
            require_same_loss(self.objective, start)
            targets = training.scan(self.read_target, self.offsets, categorical_features=None)
        self.targets = [self.encode(targets, training)]
        for source in validation:
            validation_targets = source.scan(self.read_target, self.offsets, categorical_features=None)
            self.targets.append(self.encode(validation_targets, source))

        if start is None:
            assert training.summary is not None
            self.schema = training.summary.schema(self.objective.loss.n_outputs)
        else:
            self.schema = start.schema
        self.n_rows = training.communicator.total_count(targets.n_rows)

    def read_target(self, batch: Batch, n_rows: int, suffix: str) -> HostArray:
        if batch.target is None:
            raise ValueError(f"{self.owner} requires y to be passed, but the target y is None.")
        return self.task.read_target(batch, n_rows, suffix)

    def encode(self, targets: Targets, source: Source) -> Targets:
        refuse_shared_offset(targets.offset, len(self.objective.class_labels))
        return targets._replace(target=self.task.encode_target(targets.target, self.objective, f"y{source.suffix}"))

    def resolve_parameters(self, estimator: BoostingParameters, stops_early: bool) -> Parameters:
        """An estimator's parameters for these rows, with its constraints checked against the columns."""
        interaction_sets_by_feature(estimator.interaction_cst, self.schema)
        is_monotone = monotone_directions(estimator.monotonic_cst, self.schema).any()
        if is_monotone and len(self.objective.class_labels) > 2:
            raise ValueError("monotonic_cst needs at most two classes: more probabilities cannot all rise together.")
        n_columns = len(self.schema.feature_columns)
        return resolve_parameters(estimator, self.objective.loss, self.n_rows, n_columns, stops_early)

    def choose_kernels(self, candidates: Sequence[Parameters], n_folds: int = 1) -> Kernels:
        """One kernel set for training each of these candidates so many times."""
        seconds = n_folds * sum(self.portable_seconds(parameters) for parameters in candidates)
        variants = {self.kernel_variant(parameters) for parameters in candidates}
        data_like: Array = self.sources[0].data_like
        return devices.training_kernels(placement_of(self.estimator), data_like, seconds, sorted(variants))

    def portable_seconds(self, parameters: Parameters) -> float:
        depth, leaves, _ = tree_bounds(parameters, self.n_rows)
        n_trees = parameters.n_estimators * self.objective.loss.n_outputs
        return devices.fit_seconds(self.n_rows, len(self.schema.kinds), n_trees, depth, leaves)

    def kernel_variant(self, parameters: Parameters) -> Variant:
        monotone = monotone_directions(parameters.monotonic_cst, self.schema)
        return Variant(
            constant_hessian=has_constant_hessian(self.objective.loss, self.targets[0]),
            constrained=is_constrained(parameters, monotone),
            has_large_trees=allows_large_trees(parameters),
        )

    def make_monitor(self, parameters: Parameters, stops_early: bool, n_done: int = 0) -> Monitor:
        estimator = self.estimator
        return Monitor(
            metrics=self.task.make_metrics(estimator.metrics, self.objective),
            n_rounds=parameters.n_estimators,
            patience=estimator.n_iter_no_change if stops_early else None,
            callbacks=estimator.callbacks,
            verbose=estimator.verbose,
            n_done=n_done,
        )

    def datasets(self, kernels: Kernels) -> list[Dataset]:
        pairs = zip(self.sources, self.targets, strict=True)
        return [source.dataset(targets, self.schema, kernels, self.owner) for source, targets in pairs]

    def split_off_validation(self, whole: Dataset, seed: int) -> list[Dataset]:
        """The rows to train on, and those held out."""
        is_held = self.task.hold_out(whole.all_workers_target(), self.estimator.validation_fraction, seed)
        if whole.row_numbers is not None:
            is_held = is_held[whole.row_numbers]
        return [whole.take(np.flatnonzero(~is_held)), whole.take(np.flatnonzero(is_held))]

    def reserve(self, kernels: Kernels, folds: Sequence[Sequence[Dataset]]) -> None:
        """Tell the kernel set of the folds, each as its parts, that will be held at the same time."""
        row_counts = [sum(part.n_rows for part in parts) for parts in folds]
        kernels.reserve(row_counts, len(self.schema.column_of_feature), self.objective.loss.n_outputs)

    def prepare(
        self, kernels: Kernels, parts: Sequence[Dataset], parameters: Parameters, start: Model | None = None
    ) -> TrainingData:
        weighted_parts = self.task.weigh(parts, self.objective)
        earlier_statistics = None if start is None else start.statistics
        return TrainingData(
            kernels, self.objective, self.schema, weighted_parts, parameters.binning, earlier_statistics
        )


def require_same_loss(objective: Objective, model: Model) -> None:
    loss = objective.loss
    is_same = loss.name == model.loss_name and loss.prediction_link() == model.link
    if not is_same or loss.n_outputs != model.n_outputs:
        raise ValueError(
            "warm_start cannot change the loss or its outputs: "
            f"the model has the {model.loss_name} loss, and {model.n_outputs} output(s)."
        )


def parameters_for_warm_start(parameters: Parameters, given_rounds: Any, n_done: int) -> Parameters:
    if parameters.n_estimators >= n_done:
        return parameters
    if given_rounds == "auto":
        return replace(parameters, n_estimators=n_done)
    raise ValueError(f"With warm_start, n_estimators is the total: it must be at least the {n_done} rounds done.")


def fit_sources(
    estimator: BoostingParameters,
    task: Task,
    sources: Sequence[Source],
    start: FitResult | None = None,
    checkpointer: Checkpointer | None = None,
) -> FitResult:
    """Train with an estimator's parameters on a training source, and any validation source after it."""
    check_parameters(estimator, task)
    if checkpointer is None:
        checkpointer = open_checkpointer(estimator)
    start_model = None if start is None else start.model
    n_done = 0 if start_model is None else start_model.forest.n_rounds

    fit = Fit(estimator, task, sources, start_model)
    has_validation = len(sources) > 1
    stops_early = has_validation if estimator.early_stopping is None else bool(estimator.early_stopping)
    parameters = fit.resolve_parameters(estimator, stops_early)
    parameters = parameters_for_warm_start(parameters, estimator.n_estimators, n_done)
    monitor = fit.make_monitor(parameters, stops_early, n_done)
    kernels = fit.choose_kernels([parameters])

    # Whatever holds the device's memory lives in this function, and so is gone when the scope gives that memory back.
    def train_on_device() -> FitResult:
        parts = fit.datasets(kernels)
        if stops_early and not has_validation:
            parts = fit.split_off_validation(parts[0], parameters.random_state)
        fit.reserve(kernels, [parts])
        data = fit.prepare(kernels, parts, parameters, start_model)
        return train(data, parameters, monitor, start, checkpointer)

    with kernels.scope():
        return train_on_device()
