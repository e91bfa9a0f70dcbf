"""One fit, from the user's arguments to a `FitResult`. Nothing here changes the estimator."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cache, partial

import numpy as np

from gpuboost.array_types import Array, HostArray
from gpuboost.data.batches import Batch
from gpuboost.data.copies import CopyFinder
from gpuboost.data.dataset import Dataset
from gpuboost.data.offsets import OffsetReader
from gpuboost.data.sources import TRAINING, Source
from gpuboost.data.target_matrix import column_names, in_order
from gpuboost.data.targets import Targets
from gpuboost.engine import devices
from gpuboost.engine.checkpoint import Checkpointer, FileCheckpointer
from gpuboost.engine.constraints import interaction_sets_by_feature, monotone_directions
from gpuboost.engine.monitor import Monitor
from gpuboost.engine.parameters import Binning, Parameters
from gpuboost.engine.plan import allows_large_trees, has_constant_hessian, is_constrained, tree_bounds
from gpuboost.engine.progress import Progress
from gpuboost.engine.result import FitResult
from gpuboost.engine.self_check import Variant
from gpuboost.engine.summing import refuse_monotone_sums
from gpuboost.engine.training import train
from gpuboost.engine.training_data import Objective, TrainingData
from gpuboost.estimators.defaults import N_FOLDS, refine_schedule, resolve_parameters
from gpuboost.estimators.holdout import find_groups, hold_out, own_values
from gpuboost.estimators.parameters import BoostingParameters, EnsembleParameters, placement_of
from gpuboost.estimators.portfolio import trial_candidates
from gpuboost.estimators.rounds import RoundsSearch, chosen_parameters
from gpuboost.estimators.rules import RULES, as_list
from gpuboost.estimators.spread import FEWEST_FOLDS, choose_with_spread, equals_one_fit, repeat_on_folds, teach_spread
from gpuboost.estimators.task import Task
from gpuboost.estimators.wrong_names import wrong_values
from gpuboost.kernels.protocol import Kernels
from gpuboost.labels.continuing import extend_schema
from gpuboost.model.model import Model, refuse_shared_offset
from gpuboost.porting.advice import sentences, value_advice


def check_parameters(estimator: BoostingParameters, task: Task) -> None:
    """Raise one ValueError for all values that are wrong whatever the data."""
    problems = wrong_values(estimator, RULES | {"loss": task.loss_rule})
    for metric in as_list(estimator.metrics):
        try:
            if not callable(metric):
                task.find_metric(metric)
        except ValueError as error:
            problems.append(sentences(str(error), value_advice("metrics", metric)))
    if problems:
        raise ValueError("\n".join(problems))


def open_checkpointer(estimator: BoostingParameters) -> FileCheckpointer | None:
    if estimator.checkpoint is None:
        return None
    if estimator.warm_start:
        raise ValueError("checkpoint and warm_start cannot be used together: each says where a fit starts.")
    return FileCheckpointer(estimator.checkpoint)


class BaseFit:
    """A fit whose sources have had their first pass.

    Attributes
    ----------
    objective : Objective
    schema : Schema
    targets : list of Targets
        Those of the training source, and then of any validation source, encoded for the loss.
    n_rows : int
        The training rows of all workers whose weight is above zero.
    progress : Progress
        Whoever runs the fit closes it.
    """

    def __init__(
        self,
        estimator: EnsembleParameters,
        task: Task,
        sources: Sequence[Source],
        start: Model | None = None,
        offset_column: str | int | None = None,
    ) -> None:
        """`sources` is the training source, and then any validation source. `start` is a warm start's model."""
        self.estimator = estimator
        self.task = task
        self.sources = sources
        self.owner = type(estimator).__name__
        self.offsets = OffsetReader(offset_column, self.owner, None if start is None else start.schema)
        self.progress = Progress(estimator.verbose)
        self.output_names = () if start is None else start.output_names
        training, *validation = sources

        if start is None:
            targets = training.scan(self.read_target, self.offsets, estimator.categorical_features)
            self.objective = task.choose_objective(targets.target, training.communicator)
        else:
            self.objective = task.continue_objective(start)
            require_same_loss(self.objective, start)
            targets = training.scan(self.read_target, self.offsets, estimator.categorical_features, start.schema)
        self.output_names = max(training.communicator.allgather(self.output_names), key=len)
        self.objective = replace(self.objective, output_names=self.output_names)
        self.targets = [self.encode(targets, training)]
        for source in validation:
            validation_targets = source.scan(self.read_target, self.offsets, categorical_features=None)
            self.targets.append(self.encode(validation_targets, source))

        assert training.summary is not None
        found = training.summary.schema()
        self.schema = found if start is None else extend_schema(start.schema, found)
        self.n_rows = training.communicator.total_count(targets.n_rows)
        if start is not None and start.has_offset and targets.offset is None:
            raise ValueError("The model was fitted with an offset, so a warm start needs `offset` too.")

    def read_target(self, batch: Batch, n_rows: int, suffix: str) -> HostArray:
        if batch.target is None:
            raise ValueError(f"{self.owner} requires y to be passed, but the target y is None.")
        target = self.task.read_target(batch, n_rows, suffix)
        if target.ndim == 1:
            return target
        names = column_names(batch.target)
        if suffix == TRAINING and not self.output_names:
            self.output_names = names
        return in_order(target, names, self.output_names)

    def encode(self, targets: Targets, source: Source) -> Targets:
        refuse_shared_offset(targets.offset, len(self.objective.class_labels))
        return targets._replace(target=self.task.encode_target(targets.target, self.objective, f"y{source.suffix}"))

    def check_constraints(self, estimator: EnsembleParameters) -> None:
        interaction_sets_by_feature(estimator.interaction_cst, self.schema)
        is_monotone = monotone_directions(estimator.monotonic_cst, self.schema).any()
        if is_monotone and len(self.objective.class_labels) > 2:
            raise ValueError("monotonic_cst needs at most two classes: more probabilities cannot all rise together.")

    @property
    def has_spread(self) -> bool:
        return self.objective.loss.prediction_link().has_spread

    def choose_kernels(self, candidates: Sequence[Parameters], n_folds: int = 1) -> Kernels:
        """One kernel set for training each of these candidates so many times."""
        seconds = n_folds * sum(self.portable_seconds(parameters) for parameters in candidates)
        variants = {self.kernel_variant(parameters) for parameters in candidates}
        if self.has_spread and self.targets[0].weight is None:  # Its folds first learn the mean alone.
            variants |= {variant._replace(constant_hessian=True) for variant in variants}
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

    def datasets(self, kernels: Kernels) -> list[Dataset]:
        pairs = zip(self.sources, self.targets, strict=True)
        return [source.dataset(targets, self.schema, kernels, self.owner) for source, targets in pairs]

    def reserve(self, kernels: Kernels, row_counts: Sequence[int]) -> None:
        """Tell the kernel set the rows of each model that will be trained at the same time."""
        kernels.reserve(row_counts, self.objective.loss.n_outputs)

    def prepare(
        self, kernels: Kernels, parts: Sequence[Dataset], binning: Binning, start: Model | None = None
    ) -> TrainingData:
        weighted_parts = self.task.weigh(parts, self.objective)
        is_warm_start = start is not None
        return TrainingData(kernels, self.objective, self.schema, weighted_parts, binning, is_warm_start)


class Fit(BaseFit):
    """Such a fit by boosting."""

    estimator: BoostingParameters

    def __init__(
        self, estimator: BoostingParameters, task: Task, sources: Sequence[Source], start: Model | None = None
    ) -> None:
        super().__init__(estimator, task, sources, start, estimator.offset_column)

    def resolve_parameters(
        self, estimator: BoostingParameters, stops_early: bool, start: FitResult | None = None
    ) -> Parameters:
        """An estimator's parameters for these rows, with its constraints checked against the columns."""
        self.check_constraints(estimator)
        earlier = None if start is None else start.parameters
        n_columns = len(self.schema.feature_columns)
        parameters = resolve_parameters(estimator, self.objective.loss, self.n_rows, n_columns, stops_early, earlier)
        refuse_monotone_sums(parameters.summed_columns, parameters.monotonic_cst, self.schema)
        return parameters

    def make_monitor(
        self, parameters: Parameters, stops_early: bool, n_done: int = 0, chooses_round: bool = False
    ) -> Monitor:
        """With `chooses_round`, the best round is wanted even if the fit does not stop early."""
        estimator = self.estimator
        deciding_rows = self.targets[-1] if stops_early or chooses_round else None
        return Monitor(
            metrics=self.task.make_metrics(estimator.metrics, self.objective, deciding_rows),
            n_rounds=parameters.n_estimators,
            patience=estimator.n_iter_no_change if stops_early else None,
            tol=float(estimator.tol) if stops_early else 0.0,
            callbacks=as_list(estimator.callbacks),
            progress=self.progress,
            n_done=n_done,
        )

    def split_off_validation(self, whole: Dataset, seed: int) -> list[Dataset]:
        """The rows to train on, and those held out."""
        groups = find_groups(self.task, CopyFinder(whole, self.schema))
        is_held = own_values(hold_out(groups, self.estimator.validation_fraction, seed), whole)
        return [whole.take(np.flatnonzero(~is_held)), whole.take(np.flatnonzero(is_held))]

    def train_as_given(
        self,
        kernels: Kernels,
        parameters: Parameters,
        stops_early: bool,
        start: FitResult | None,
        checkpointer: Checkpointer | None,
    ) -> FitResult:
        """Train for the parameters' rounds, or until early stopping."""
        start_model = None if start is None else start.model
        n_done = 0 if start_model is None else start_model.forest.n_rounds
        monitor = self.make_monitor(parameters, stops_early, n_done)
        parts = self.datasets(kernels)
        # A warm start's earlier rounds may have learnt the rows that it splits off.
        has_unseen_validation = len(parts) > 1 or (stops_early and start is None)
        if stops_early and len(parts) == 1:
            parts = self.split_off_validation(parts[0], parameters.random_state)
        folds = []
        if self.has_spread and stops_early and start is None:
            search, prepare = self.set_up_trial(kernels, parts, parameters.random_state)
            data = teach_spread(search, prepare(parameters.binning), parameters, self.progress)
        elif self.has_spread and len(parts) == 1:
            search, prepare = self.set_up_trial(kernels, parts, parameters.random_state, start_model, repeats_fit=True)
            data = prepare(parameters.binning)
            if start is None or equals_one_fit(start, data, parameters):
                folds = repeat_on_folds(search.make_folds(data), parameters, self.progress)
        else:
            self.reserve(kernels, [sum(part.n_rows for part in parts)])
            data = self.prepare(kernels, parts, parameters.binning, start_model)
        evidence = self.task.evidence(folds, has_unseen_validation)
        return train(data, parameters, monitor, start, checkpointer, evidence)

    def set_up_trial(
        self,
        kernels: Kernels,
        datasets: Sequence[Dataset],
        seed: int,
        start: Model | None = None,
        repeats_fit: bool = False,
    ) -> tuple[RoundsSearch, Callable[[Binning], TrainingData]]:
        """The search on the training rows, and what gives all rows with a binning and keeps them.

        With `repeats_fit`, the folds are to overfit as much as the fit does, and so need nearly as many rows.
        """
        training, *validation = datasets
        first_metric, *_ = self.task.make_metrics(self.estimator.metrics, self.objective, deciding_rows=None)
        fewest_folds = FEWEST_FOLDS if self.has_spread and not repeats_fit else 1
        search = RoundsSearch(
            self.task, self.schema, training, seed, first_metric, fewest_folds, uses_all_rows=repeats_fit
        )
        parts = [search.dataset, *validation]
        n_final_rows = sum(part.n_rows for part in parts)
        # A trial on half of the rows takes about the room that the final fit's own buffers will take after it.
        needs_more_room = search.schedule.n_folds_run * search.schedule.sample_share > 0.5
        self.reserve(kernels, [n_final_rows, *search.fold_sizes] if needs_more_room else [n_final_rows])
        return search, cache(partial(self.prepare, kernels, parts, start=start))

    def choose_and_train(
        self, kernels: Kernels, candidates: Sequence[Parameters], checkpointer: Checkpointer | None
    ) -> FitResult:
        """Choose a candidate and its rounds on held-out rows, unless a checkpoint has the choice. Train on all rows."""
        search, prepare = self.set_up_trial(kernels, self.datasets(kernels), candidates[0].random_state)
        choice = None if checkpointer is None or checkpointer.earlier is None else checkpointer.earlier.choice
        if self.has_spread:  # A checkpoint does not hold the rows' errors, so the trial is run again.
            choice, data = choose_with_spread(search, prepare, candidates, self.progress)
        else:
            if choice is None or choice.candidate not in range(len(candidates)):
                choice = search.choose(prepare, candidates, self.progress)
            data = prepare(candidates[choice.candidate].binning)
        if checkpointer is not None:
            checkpointer.choice = choice
        chosen = chosen_parameters(candidates, choice)
        parameters = refine_schedule(self.estimator, chosen, self.objective.loss, self.n_rows)
        monitor = self.make_monitor(parameters, stops_early=False)
        has_validation = len(self.sources) > 1
        evidence = self.task.evidence(choice.folds, has_unseen_validation=has_validation)
        result = train(data, parameters, monitor, checkpointer=checkpointer, evidence=evidence)
        # The trial's score says nothing of a model that a callback has cut short.
        if has_validation or result.model.forest.n_rounds < parameters.n_estimators:
            return result
        return replace(result, best_score=choice.best_score)


def require_same_loss(objective: Objective, model: Model) -> None:
    loss = objective.loss
    is_same = loss.name == model.loss_name and loss.prediction_link() == model.link
    if not is_same or loss.n_outputs != model.n_outputs:
        raise ValueError(
            "warm_start cannot change the loss or its outputs: "
            f"the model has the {model.loss_name} loss, and {model.n_outputs} output(s)."
        )
    for name, value in loss.defining_parameters().items():
        fitted_value = model.loss_parameters.get(name, value)
        if value != fitted_value:
            change = "they are not those of the first fit" if loss.is_users_own else f"{fitted_value} is now {value}"
            raise ValueError(f"warm_start cannot change the {name} of the {loss.name} loss: {change}.")


def rounds_for_warm_start(parameters: Parameters, start: FitResult, keeps_rounds: bool) -> Parameters:
    """The parameters with the total of rounds, which must be above those done.

    With `keeps_rounds` it is the earlier fit's total, since held-out rows cannot judge trees that have learnt them.
    """
    n_done = start.model.forest.n_rounds
    if keeps_rounds:
        # The total of a fit with validation rows was only a bound for early stopping.
        n_planned = n_done if "validation" in start.history else start.parameters["n_estimators"]
        parameters = replace(parameters, n_estimators=n_planned)
    if parameters.n_estimators <= n_done:
        raise ValueError(
            f"This warm start would add no round. n_estimators is the total: set it above the {n_done} rounds done, "
            "or leave it 'auto' and pass validation data to stop early by. To start anew, set warm_start=False."
        )
    return parameters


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
    fit = Fit(estimator, task, sources, None if start is None else start.model)
    has_validation = len(sources) > 1
    stops_early = has_validation if estimator.early_stopping is None else bool(estimator.early_stopping)
    are_rounds_open = estimator.n_estimators == "auto" and not stops_early
    parameters = fit.resolve_parameters(estimator, stops_early, start)
    if start is not None:
        parameters = rounds_for_warm_start(parameters, start, keeps_rounds=are_rounds_open)

    # Whatever holds the device's memory lives in the fit's methods, and so is gone when the scope gives that back.
    if are_rounds_open and start is None:
        candidates = trial_candidates(estimator, parameters, fit.schema, fit.n_rows)
        kernels = fit.choose_kernels(candidates, N_FOLDS)
        with kernels.scope(), closing(fit.progress):
            return fit.choose_and_train(kernels, candidates, checkpointer)
    kernels = fit.choose_kernels([parameters], N_FOLDS if fit.has_spread else 1)
    with kernels.scope(), closing(fit.progress):
        return fit.train_as_given(kernels, parameters, stops_early, start, checkpointer)
