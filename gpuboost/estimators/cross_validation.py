"""Cross-validation: trying candidates on folds, and refitting the chosen ones on all rows.

Of a grid, the best candidate is chosen. Of the portfolio, several are, and they are combined into one model.
"""

import math
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, fields, replace
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from sklearn.model_selection import ParameterGrid

from gpuboost.array_types import HostArray
from gpuboost.data.batches import Batch
from gpuboost.data.copies import CopyFinder
from gpuboost.data.dataset import Dataset
from gpuboost.data.matrix import row_subset
from gpuboost.data.sources import Source
from gpuboost.engine.blending import Blend, Member, as_losses, choose_blend, combine
from gpuboost.engine.calibrating import calibrate
from gpuboost.engine.covers import with_covers
from gpuboost.engine.held_out import HeldOut
from gpuboost.engine.loop import mean_over_folds
from gpuboost.engine.matching import match_scores, needs_matching, sample_compared_rows
from gpuboost.engine.metrics import Metric, as_best_score
from gpuboost.engine.parameters import Binning, Parameters
from gpuboost.engine.result import FitResult
from gpuboost.engine.scoring import Scorer
from gpuboost.engine.training import train, train_folds, with_best_score
from gpuboost.engine.training_data import TrainingData
from gpuboost.estimators.defaults import (
    SPEED_UP,
    TRIAL_TOLERANCE,
    automatic_names,
    draw_seed,
    is_schedule_free,
    refine_schedule,
    sped_up,
    trusted_rounds,
)
from gpuboost.estimators.fitting import Fit, check_parameters
from gpuboost.estimators.folds import Fold, GivenRows
from gpuboost.estimators.holdout import find_groups
from gpuboost.estimators.loss_grid import fits_by_candidate, without_loss
from gpuboost.estimators.parameters import BoostingParameters
from gpuboost.estimators.portfolio import FULL_MEMBER_WEIGHT, list_members, member_with_pairs
from gpuboost.estimators.spread import Lesson, prepare_lesson
from gpuboost.estimators.task import Task
from gpuboost.estimators.wrong_names import explain_grid
from gpuboost.kernels.arrays import to_host
from gpuboost.kernels.blocks import Matrix
from gpuboost.kernels.protocol import Kernels
from gpuboost.losses.links import Link
from gpuboost.model.model import Model
from gpuboost.model.rows import EncodedRows, squeeze

SEARCHABLE = [field.name for field in fields(Parameters)]


class Curve(NamedTuple):
    """One candidate's deciding metric on the held-out rows.

    Attributes
    ----------
    params : dict
        The candidate's entry of the grid, or of the portfolio.
    metric : str
        The metric's name.
    mean : ndarray of shape (n_rounds,)
        Its mean over the folds after each round.
    folds : ndarray of shape (n_folds, n_rounds)
        Its value in each fold.
    best_round : int
        The round with the best mean, counted from 1.
    """

    params: dict[str, Any]
    metric: str
    mean: HostArray
    folds: HostArray
    best_round: int


class Candidate(NamedTuple):
    changes: dict[str, Any]  # its entry of the grid, or of the portfolio
    parameters: Parameters
    fit: Fit  # with its loss and its metrics


class Trial(NamedTuple):
    """A candidate that has been trained on all folds."""

    candidate: Candidate
    curve: Curve
    n_rounds: int  # of the folds' models
    final: Parameters  # of a model of all rows
    loss: float  # the mean metric after `n_rounds`, as `as_losses` gives it
    lesson: Lesson | None  # what its spread learns from, if it has one


@dataclass(frozen=True)
class SearchResult:
    trials: list[Trial]  # in the order of the candidates
    weights: list[float]  # [trial]: its weight in the model
    best_index: int  # of the best single trial
    best_params: dict[str, Any]
    higher_is_better: bool
    fold_results: list[FitResult]
    out_of_fold: HostArray
    refitted: FitResult


class CrossValidation:
    """One search. The features go to the device once, and each fold is binned once for each candidate's binning."""

    def __init__(self, search: BoostingParameters, task: Task, batch: Batch, param_grid: Any) -> None:
        self.search = search
        self.batch = batch
        self.source = Source([batch])
        self.fit = Fit(search, task, [self.source])
        (self.table,) = self.source.tables
        (kept_rows,) = self.source.kept_rows
        self.rows = GivenRows(self.table.shape[0], kept_rows)
        self.seed = draw_seed(search.random_state)
        self.is_portfolio = param_grid is None
        self.rows_by_fold: list[list[HostArray]] = []  # [fold][part]: positions among the rows of `fit`
        self.candidates = self.list_portfolio() if self.is_portfolio else self.list_grid(param_grid)

    def list_grid(self, param_grid: Any) -> list[Candidate]:
        grid = list(ParameterGrid(param_grid))
        unknown = sorted({name for changes in grid for name in without_loss(changes)} - set(SEARCHABLE))
        if unknown:
            raise ValueError(explain_grid(self.search, unknown, [*SEARCHABLE, "loss", "loss__<name>"]))
        return list(map(self.make_candidate, grid, fits_by_candidate(self.fit, grid)))

    def list_portfolio(self) -> list[Candidate]:
        candidates: list[Candidate] = []
        for changes in list_members(self.search, self.fit.schema, self.fit.n_rows):
            candidate = self.make_candidate(changes, self.fit)
            if not any(are_same(candidate.parameters, earlier.parameters) for earlier in candidates):
                candidates.append(candidate)
        return candidates

    def make_candidate(self, changes: dict[str, Any], fit: Fit) -> Candidate:
        seeded = replace(fit.estimator, random_state=self.seed)
        changed = replace(seeded, **without_loss(changes))
        check_parameters(changed, fit.task)
        # A member's automatic rounds have the bound of a default fit, which is lower than that of early stopping.
        return Candidate(changes, fit.resolve_parameters(changed, stops_early=not self.is_portfolio), fit)

    def run(self, cv: Any, groups: Any) -> SearchResult:
        # The search's own folds need the features, to find copies, and so are made on the device.
        makes_own_folds = isinstance(cv, Integral) and groups is None
        given_folds = None if makes_own_folds else self.rows.split(cv, self.batch.target, groups)
        n_folds = int(cv) if given_folds is None else len(given_folds)
        if given_folds is None and not 2 <= n_folds <= self.fit.n_rows:
            raise ValueError(f"cv must be from 2 to n_samples={self.fit.n_rows}, not {n_folds}.")
        if not self.candidates or not n_folds:
            raise ValueError("param_grid must have a candidate, and cv a fold.")
        kernels = self.fit.choose_kernels([candidate.parameters for candidate in self.candidates], n_folds)
        with kernels.scope(), closing(self.fit.progress):
            return self.run_on_device(kernels, n_folds if given_folds is None else given_folds)

    def run_on_device(self, kernels: Kernels, folds: int | list[Fold]) -> SearchResult:
        fit = self.fit
        n_folds = folds if isinstance(folds, int) else len(folds)
        fit.reserve(kernels, [fit.n_rows] * n_folds)  # The table stays on a GPU only if it leaves the folds their room.
        (matrix,) = kernels.upload([fit.schema.matrix(self.table, kernels, fit.owner)])
        kept_matrix = matrix if self.rows.kept_rows is None else row_subset(matrix, self.rows.kept_rows)
        whole = Dataset.of_matrix(kept_matrix, fit.targets[0])
        if isinstance(folds, int):
            folds = self.rows.stratified_folds(find_groups(fit.task, CopyFinder(whole, fit.schema)), folds, self.seed)
        self.rows_by_fold = [[self.rows.kept_positions(rows) for rows in fold] for fold in folds]
        parts_by_fold = [[whole.take(rows) for rows in own_rows] for own_rows in self.rows_by_fold]
        fit.reserve(kernels, [sum(part.n_rows for part in parts) for parts in parts_by_fold])

        trials, fold_members = self.try_candidates(kernels, parts_by_fold)
        best = best_of(trials)
        best_fit = trials[best].candidate.fit
        metrics = best_fit.task.make_metrics(best_fit.estimator.metrics, best_fit.objective, fit.targets[0])
        blend = Blend({best: 1.0}, float(trials[best].curve.mean[trials[best].n_rounds - 1]))
        if len(fold_members) > 1:
            blend = better_of(blend, choose_blend(fold_members, metrics[0], best), metrics[0])

        for number, weight in blend.weights.items():
            trials[number] = self.thinned(trials[number], weight)
        weights = list(blend.weights.values())
        members_by_fold = zip(*(fold_members[number] for number in blend.weights), strict=True)
        fold_results = [combine(members, weights, metrics, is_fold=True) for members in members_by_fold]
        del fold_members, members_by_fold  # The refits need the room.
        refitted = combine(self.refit(kernels, whole, [trials[each] for each in blend.weights]), weights, metrics)
        fold_models = [result.model for result in fold_results]
        scores_by_fold = self.score_held_rows(kernels, matrix, folds, fold_models)
        refitted = self.calibrated(refitted, kernels, kept_matrix, folds, fold_models, scores_by_fold)
        numbers = sorted(trials)
        return SearchResult(
            trials=[trials[number] for number in numbers],
            weights=[blend.weights.get(number, 0.0) for number in numbers],
            best_index=numbers.index(best),
            best_params=self.plain_parameters(trials[best]),
            higher_is_better=metrics[0].higher_is_better,
            fold_results=[with_best_score(result, metrics[0]) for result in fold_results],
            out_of_fold=self.predict_out_of_fold(fold_models[0].link, folds, scores_by_fold),
            refitted=replace(refitted, best_score=as_best_score(blend.value, metrics[0])),
        )

    def try_candidates(
        self, kernels: Kernels, parts_by_fold: Sequence[Sequence[Dataset]]
    ) -> tuple[dict[int, Trial], dict[int, list[Member]]]:
        """By the candidates' numbers: the trials, and the folds' models of those that may be chosen."""
        trials: dict[int, Trial] = {}
        fold_members: dict[int, list[Member]] = {}

        def try_group(fit: Fit, binning: Binning, numbers: Sequence[int]) -> None:
            data_by_fold = [fit.prepare(kernels, parts, binning) for parts in parts_by_fold]
            for number in numbers:
                candidate = self.candidates[number]
                if self.is_portfolio and repeats_a_trial(candidate, data_by_fold, trials):
                    continue
                # Each later candidate, and a refit, may have as many rounds as this one.
                later_rounds = (len(self.candidates) - len(trials)) * candidate.parameters.n_estimators
                self.fit.progress.announce(f"candidate {len(trials) + 1}", later_rounds)
                trials[number], results = self.try_candidate(candidate, data_by_fold)
                if not self.is_portfolio and number == best_of(trials):
                    fold_members.clear()
                if self.is_portfolio or number == best_of(trials):
                    fold_members[number] = list(map(self.as_member, results, data_by_fold))

        for (fit, binning), numbers in group_by_data(self.candidates).items():
            try_group(fit, binning, numbers)
        if self.is_portfolio:
            best = best_of(trials)
            models = [member.result.model for member in fold_members[best]]
            changes = member_with_pairs(self.search, self.candidates[best].changes, models, self.fit.n_rows)
            if changes != self.candidates[best].changes:
                self.candidates.append(self.make_candidate(changes, self.fit))
                try_group(self.fit, self.candidates[-1].parameters.binning, [len(self.candidates) - 1])
        return trials, fold_members

    def teach_spread(
        self, folds: Sequence[TrainingData], parameters: Parameters
    ) -> tuple[Lesson | None, Sequence[TrainingData]]:
        """The lesson of a candidate with a spread, and its folds with that lesson."""
        rows_by_fold = list(map(np.concatenate, self.rows_by_fold))
        lesson = prepare_lesson(folds, rows_by_fold, self.fit.n_rows, parameters, self.fit.progress)
        return lesson, folds if lesson is None else list(map(lesson.give_to, folds, rows_by_fold))

    def try_candidate(
        self, candidate: Candidate, data_by_fold: Sequence[TrainingData]
    ) -> tuple[Trial, list[FitResult]]:
        """The folds advance in step, and stop together when their mean has stopped improving."""
        stops_early = self.search.early_stopping is None or bool(self.search.early_stopping)
        parameters = self.fold_parameters(candidate)
        lesson = None
        if candidate.fit.has_spread:
            lesson, data_by_fold = self.teach_spread(data_by_fold, parameters)
        monitor = candidate.fit.make_monitor(parameters, stops_early, chooses_round=True)
        if self.is_portfolio:
            monitor.relative_tolerance = TRIAL_TOLERANCE
        results = train_folds(data_by_fold, parameters, monitor)
        metric = monitor.metrics[0]
        values = [result.history["validation"][metric.name] for result in results]
        curve = Curve(candidate.changes, metric.name, mean_over_folds(values), np.array(values), monitor.best_round)

        n_rounds = curve.best_round
        final = replace(parameters, n_estimators=n_rounds)
        if self.is_portfolio:
            # As in a default fit, a lucky round is doubted, and more rows can bear more rounds.
            n_rounds = round(trusted_rounds(curve.best_round, gains_by_fold(curve, metric), len(results)))
            training_share = sum(data.n_train for data in data_by_fold) / (len(data_by_fold) * self.fit.n_rows)
            final = self.final_parameters(candidate, n_rounds * parameters.learning_rate / math.sqrt(training_share))
        loss = float(as_losses(curve.mean, metric)[n_rounds - 1])
        trial = Trial(candidate, curve, n_rounds, final, loss, lesson)
        return trial, [first_rounds(result, n_rounds) for result in results]

    def fold_parameters(self, candidate: Candidate) -> Parameters:
        """Where the schedule is free, a member's folds learn faster than its final model, as a default fit's do."""
        parameters = candidate.parameters
        if not self.is_portfolio or not is_schedule_free(self.search):
            return parameters
        faster = sped_up(parameters, self.fit.objective.loss, SPEED_UP)
        most_rounds = parameters.n_estimators * parameters.learning_rate / faster.learning_rate
        return replace(faster, n_estimators=math.ceil(most_rounds))

    def final_parameters(self, candidate: Candidate, learning: float) -> Parameters:
        """Those of a member whose learning rate times its rounds is to be about `learning`."""
        parameters = candidate.parameters
        n_rounds = min(max(round(learning / parameters.learning_rate), 1), parameters.n_estimators)
        chosen = replace(parameters, n_estimators=n_rounds)
        return refine_schedule(self.search, chosen, self.fit.objective.loss, self.fit.n_rows)

    def thinned(self, trial: Trial, weight: float) -> Trial:
        """A light member's roughness counts for little, so it gets fewer steps, each up to as large as its folds'."""
        final = trial.final
        fold_rate = self.fold_parameters(trial.candidate).learning_rate
        factor = min(FULL_MEMBER_WEIGHT / weight, fold_rate / final.learning_rate)
        if factor <= 1:
            return trial
        faster = sped_up(final, self.fit.objective.loss, factor)
        n_rounds = max(round(final.n_estimators * final.learning_rate / faster.learning_rate), 1)
        return trial._replace(final=replace(faster, n_estimators=n_rounds))

    def plain_parameters(self, trial: Trial) -> dict[str, Any]:
        """The changes with which the plain estimator fits a trial's final model.

        Beside a given `n_estimators`, "auto" may stand for other values than the trial had. Those are spelt out.
        """
        final = trial.final
        changes = dict(trial.candidate.changes)
        changes.update(n_estimators=final.n_estimators, learning_rate=final.learning_rate)
        fit = trial.candidate.fit
        plain = replace(fit.estimator, **without_loss(changes))
        resolved = fit.resolve_parameters(replace(plain, random_state=self.seed), stops_early=False)
        for name in automatic_names(plain):
            if getattr(resolved, name) != getattr(final, name):
                changes[name] = getattr(final, name)
        return changes

    def as_member(self, result: FitResult, data: TrainingData) -> Member:
        """A fold's model, with all that it needs of the fold's bins."""
        return Member(with_covers(result, data), self.make_scorers(data))

    def make_scorers(self, data: TrainingData) -> list[Scorer]:
        """Only models that may be combined need any."""
        return [Scorer(data, part) for part in range(len(data.parts))] if self.is_portfolio else []

    def refit(self, kernels: Kernels, whole: Dataset, trials: Sequence[Trial]) -> list[Member]:
        """Each trial's model of all rows."""
        chosen = [trial.final for trial in trials]
        later_rounds = sum(parameters.n_estimators for parameters in chosen)
        members = {}
        for (fit, binning), numbers in group_by_data([trial.candidate for trial in trials]).items():
            data = fit.prepare(kernels, [whole], binning)
            scorers = self.make_scorers(data)
            for number in numbers:
                later_rounds -= chosen[number].n_estimators
                self.fit.progress.announce("", later_rounds)
                monitor = replace(fit.make_monitor(chosen[number], stops_early=False), callbacks=())
                lesson = trials[number].lesson
                result = train(data if lesson is None else lesson.give_to(data), chosen[number], monitor)
                members[number] = Member(result, scorers)
            del data
        return [members[number] for number in range(len(chosen))]

    def score_held_rows(
        self, kernels: Kernels, matrix: Matrix, folds: Sequence[Fold], models: Sequence[Model]
    ) -> list[HostArray]:
        """Each fold's raw scores as [held-out row, output], with the rows whose weight is zero."""
        offset = self.fit.offsets.read(self.table, self.batch.offset)
        pairs = zip(folds, models, strict=True)
        return [raw_scores(kernels, matrix, offset, model, fold.held_rows) for fold, model in pairs]

    def predict_out_of_fold(self, link: Link, folds: Sequence[Fold], scores_by_fold: Sequence[HostArray]) -> HostArray:
        """For each of the user's rows, the mean prediction of the folds that hold it out; NaN if none does."""
        width = link.predictions(scores_by_fold[0][:1]).shape[1]
        sums = np.zeros((self.rows.n_rows, width))
        counts = np.zeros((self.rows.n_rows, 1))
        for fold, scores in zip(folds, scores_by_fold, strict=True):
            sums[fold.held_rows] += link.predictions(scores)
            counts[fold.held_rows] += 1
        with np.errstate(invalid="ignore"):
            return squeeze(sums / counts)

    def calibrated(
        self,
        refitted: FitResult,
        kernels: Kernels,
        kept_matrix: Matrix,
        folds: Sequence[Fold],
        fold_models: Sequence[Model],
        scores_by_fold: Sequence[HostArray],
    ) -> FitResult:
        """Each row counts with the last fold that holds it out."""
        evidence = self.fit.task.evidence()
        if evidence is None:
            return refitted
        final = refitted.model
        targets = self.fit.targets[0]

        def predict(model: Model, rows: HostArray) -> HostArray:
            return raw_scores(kernels, kept_matrix, targets.offset, model, rows)

        held_scores = np.full((targets.n_rows, final.n_outputs), np.nan)
        for fold, fold_model, all_scores in zip(folds, fold_models, scores_by_fold, strict=True):
            training_rows, held_rows = map(self.rows.kept_positions, fold)
            scores = all_scores[self.rows.are_kept(fold.held_rows)]
            if needs_matching(final):
                compared_rows = training_rows[sample_compared_rows(training_rows, len(training_rows), final.n_outputs)]
                scores = match_scores(scores, predict(fold_model, compared_rows), predict(final, compared_rows))
            held_scores[held_rows] = scores
        held_out = HeldOut(held_scores, targets.target, targets.weight)
        model = calibrate(final, held_out, evidence.shifts_quantiles, is_blend=bool(refitted.members))
        return replace(refitted, model=model)


def raw_scores(kernels: Kernels, matrix: Matrix, offset: HostArray | None, model: Model, rows: HostArray) -> HostArray:
    """[row, output] for some rows of the matrix and of its offset."""
    features = model.schema.features(row_subset(matrix, rows))
    start = model.start_scores(None if offset is None else offset[rows])
    return to_host(EncodedRows(kernels, features, result_like=start).add_trees(model.forest, start))


def group_by_data(candidates: Sequence[Candidate]) -> dict[tuple[Fit, Binning], list[int]]:
    """The candidates' numbers, in groups that can share their bins. The features of labels depend on the loss."""
    groups: dict[tuple[Fit, Binning], list[int]] = {}
    for number, candidate in enumerate(candidates):
        groups.setdefault((candidate.fit, candidate.parameters.binning), []).append(number)
    return groups


def are_same(first: Parameters, second: Parameters) -> bool:
    """For members of one portfolio. They share the user's constraints, which may be arrays and so have no `==`."""
    unconstrained: dict[str, Any] = {"monotonic_cst": None, "interaction_cst": None}
    return replace(first, **unconstrained) == replace(second, **unconstrained)


def repeats_a_trial(candidate: Candidate, data_by_fold: Sequence[TrainingData], trials: Mapping[int, Trial]) -> bool:
    """Whether a member differs from an earlier one only by pairs of labels, of which the rows show none."""
    if any(data.schema.pairs for data in data_by_fold):
        return False
    without_pairs = replace(candidate.parameters, max_label_pairs=0)
    return any(are_same(without_pairs, trial.candidate.parameters) for trial in trials.values())


def best_of(trials: Mapping[int, Trial]) -> int:
    """Ties go to the lowest number."""
    return min(sorted(trials), key=lambda number: trials[number].loss)


def better_of(single: Blend, combined: Blend, metric: Metric) -> Blend:
    """The single member, unless several beat it. Its own value is exactly that of its curve."""
    single_loss, combined_loss = as_losses(np.array([single.value, combined.value]), metric)
    return combined if len(combined.weights) > 1 and combined_loss < single_loss else single


def gains_by_fold(curve: Curve, metric: Metric) -> list[float]:
    """How much each fold's metric has improved from the first round to the best."""
    sign = -1 if metric.higher_is_better else 1
    return [sign * (values[0] - values[curve.best_round - 1]) for values in curve.folds.tolist()]


def first_rounds(result: FitResult, n_rounds: int) -> FitResult:
    parameters = result.parameters | {"n_estimators": n_rounds}
    return replace(result, model=result.model.first_rounds(n_rounds), parameters=parameters)
