"""Choosing the rounds and other parameters by cross-validation, and refitting the best on all rows."""

from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, fields, replace
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from sklearn.model_selection import GroupKFold, ParameterGrid, check_cv

from gpuboost.array_types import HostArray
from gpuboost.data.batches import Batch
from gpuboost.data.checks import as_column
from gpuboost.data.copies import CopyFinder
from gpuboost.data.dataset import Dataset
from gpuboost.data.matrix import RowSubset, on_device
from gpuboost.data.sources import Source
from gpuboost.engine.covers import with_covers
from gpuboost.engine.loop import mean_over_folds
from gpuboost.engine.parameters import Binning, Parameters
from gpuboost.engine.result import FitResult
from gpuboost.engine.training import train, train_folds
from gpuboost.engine.training_data import TrainingData
from gpuboost.estimators.defaults import default_grid, draw_seed
from gpuboost.estimators.fitting import Fit, check_parameters
from gpuboost.estimators.holdout import find_groups
from gpuboost.estimators.parameters import BoostingParameters
from gpuboost.estimators.task import Task
from gpuboost.kernels.arrays import cuda_index, to_host
from gpuboost.kernels.blocks import Matrix
from gpuboost.kernels.protocol import Kernels
from gpuboost.model.rows import EncodedRows, squeeze

SEARCHABLE = [field.name for field in fields(Parameters)]


class Curve(NamedTuple):
    """One candidate's deciding metric on the held-out rows.

    Attributes
    ----------
    params : dict
        The candidate's entry of the grid.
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
    changes: dict[str, Any]  # its entry of the grid
    parameters: Parameters


class Fold(NamedTuple):
    """Rows as the user numbers them, with those whose weight is zero."""

    training_rows: HostArray
    held_rows: HostArray


class Trial(NamedTuple):
    """A candidate that has been trained on all folds."""

    candidate: Candidate
    curve: Curve
    best_value: float  # lower is better
    fold_results: list[FitResult]


@dataclass(frozen=True)
class SearchResult:
    curves: list[Curve]  # in the order of the grid
    best_params: dict[str, Any]
    fold_results: list[FitResult]  # of the best candidate
    out_of_fold: HostArray
    refitted: FitResult


class CrossValidation:
    """One search. The features go to the device once, and each fold is binned once for each binning in the grid."""

    def __init__(self, search: BoostingParameters, task: Task, batch: Batch) -> None:
        self.search = search
        self.batch = batch
        self.source = Source([batch])
        self.fit = Fit(search, task, [self.source])
        (self.table,) = self.source.tables
        self.n_given_rows = self.table.shape[0]
        (self.kept_rows,) = self.source.kept_rows
        self.seed = draw_seed(search.random_state)

    def run(self, param_grid: Any, cv: Any, groups: Any) -> SearchResult:
        candidates = self.list_candidates(param_grid)
        # The search's own folds need the features, to find copies, and so are made on the device.
        given_folds = None if isinstance(cv, Integral) and groups is None else self.split(cv, groups)
        n_folds = int(cv) if given_folds is None else len(given_folds)
        if given_folds is None and not 2 <= n_folds <= self.fit.n_rows:
            raise ValueError(f"cv must be from 2 to n_samples={self.fit.n_rows}, not {n_folds}.")
        if not candidates or not n_folds:
            raise ValueError("param_grid must have a candidate, and cv a fold.")
        kernels = self.fit.choose_kernels([candidate.parameters for candidate in candidates], n_folds)
        with kernels.scope(), closing(self.fit.progress):
            return self.run_on_device(kernels, candidates, n_folds if given_folds is None else given_folds)

    def list_candidates(self, param_grid: Any) -> list[Candidate]:
        grid = default_grid(self.search, self.fit.n_rows) if param_grid is None else param_grid
        candidates = []
        for changes in ParameterGrid(grid):
            unknown = sorted(set(changes) - set(SEARCHABLE))
            if unknown:
                raise ValueError(f"param_grid cannot vary {unknown}, only {SEARCHABLE}.")
            changed = replace(self.search, **{"random_state": self.seed} | changes)
            check_parameters(changed, self.fit.task)
            candidates.append(Candidate(changes, self.fit.resolve_parameters(changed, stops_early=True)))
        return candidates

    def split(self, cv: Any, groups: Any) -> list[Fold]:
        splitter = GroupKFold(cv) if isinstance(cv, Integral) else check_cv(cv)
        no_features = np.empty((self.n_given_rows, 0))
        target = as_column(self.batch.target, "y", self.n_given_rows, may_be_matrix=True)
        if groups is not None:
            groups = as_column(groups, "groups", self.n_given_rows)
        splits = splitter.split(no_features, target, groups)
        return [Fold(self.as_row_numbers(training), self.as_row_numbers(held)) for training, held in splits]

    def as_row_numbers(self, selection: Any) -> HostArray:
        """From whatever NumPy takes as an index: positions, negative ones too, or flags."""
        on_host = selection if cuda_index(selection) is None else to_host(selection)
        return np.arange(self.n_given_rows)[on_host]

    def stratified_folds(self, whole: Dataset, n_folds: int) -> list[Fold]:
        """A row's copies are in its own fold, so there are no more folds than rows besides copies."""
        groups = find_groups(self.fit.task, CopyFinder(whole, self.fit.schema))
        n_folds = min(n_folds, groups.n_groups)
        # Rows of weight zero get a fold too, so that they get an out-of-fold prediction.
        fold_of_row = np.arange(self.n_given_rows) % n_folds
        kept_rows = slice(None) if self.kept_rows is None else self.kept_rows
        fold_of_row[kept_rows] = groups.deal(n_folds, self.seed)[groups.of_row]
        return [
            Fold(np.flatnonzero(fold_of_row != fold), np.flatnonzero(fold_of_row == fold)) for fold in range(n_folds)
        ]

    def take_kept(self, whole: Dataset, rows: HostArray) -> Dataset:
        """Those of the user's rows whose weight is above zero, from the dataset of all such rows."""
        if self.kept_rows is not None:
            rows = np.searchsorted(self.kept_rows, rows[np.isin(rows, self.kept_rows)])
        if not len(rows):
            raise ValueError("A fold of cv has no training rows, or no held-out rows, whose weight is above zero.")
        return whole.take(rows)

    def run_on_device(self, kernels: Kernels, candidates: Sequence[Candidate], cv: int | list[Fold]) -> SearchResult:
        fit = self.fit
        matrix = on_device(fit.schema.matrix(self.table, kernels, fit.owner), kernels)
        kept_matrix = matrix if self.kept_rows is None else RowSubset(matrix, self.kept_rows)
        whole = Dataset.of_matrix(kept_matrix, fit.targets[0])
        folds = self.stratified_folds(whole, cv) if isinstance(cv, int) else cv
        parts_by_fold = [[self.take_kept(whole, rows) for rows in fold] for fold in folds]
        fit.reserve(kernels, [sum(part.n_rows for part in parts) for parts in parts_by_fold])

        curves: dict[int, Curve] = {}
        best: Trial | None = None
        for numbers in group_by_binning(candidates):
            first = candidates[numbers[0]].parameters
            data_by_fold = [fit.prepare(kernels, parts, first.binning) for parts in parts_by_fold]
            for number in numbers:
                # Each later candidate, and the refit, may have as many rounds as this one.
                later_rounds = (len(candidates) - len(curves)) * candidates[number].parameters.n_estimators
                fit.progress.announce(f"candidate {len(curves) + 1} of {len(candidates)}", later_rounds)
                trial = self.try_candidate(candidates[number], data_by_fold)
                curves[number] = trial.curve
                if best is None or trial.best_value < best.best_value:
                    best = trial._replace(fold_results=list(map(with_covers, trial.fold_results, data_by_fold)))
            del data_by_fold  # The next binning needs the room.
        assert best is not None

        parameters = replace(best.candidate.parameters, n_estimators=best.curve.best_round)
        # The rate is among the chosen values because "auto" would mean another rate beside a given n_estimators.
        chosen = {"n_estimators": parameters.n_estimators, "learning_rate": parameters.learning_rate}
        out_of_fold = self.predict_out_of_fold(kernels, matrix, folds, best.fold_results)
        monitor = replace(fit.make_monitor(parameters, stops_early=False), callbacks=())
        return SearchResult(
            curves=[curves[number] for number in range(len(candidates))],
            best_params=best.candidate.changes | chosen,
            fold_results=best.fold_results,
            out_of_fold=out_of_fold,
            refitted=train(fit.prepare(kernels, [whole], parameters.binning), parameters, monitor),
        )

    def try_candidate(self, candidate: Candidate, data_by_fold: Sequence[TrainingData]) -> Trial:
        """The folds advance in step, and stop together when their mean has stopped improving."""
        stops_early = self.search.early_stopping is None or bool(self.search.early_stopping)
        monitor = self.fit.make_monitor(candidate.parameters, stops_early, chooses_round=True)
        results = train_folds(data_by_fold, candidate.parameters, monitor)
        metric = monitor.metrics[0].name
        values = [result.history["validation"][metric] for result in results]
        curve = Curve(candidate.changes, metric, mean_over_folds(values), np.array(values), monitor.best_round)
        return Trial(candidate, curve, monitor.best_value, results)

    def predict_out_of_fold(
        self, kernels: Kernels, matrix: Matrix, folds: Sequence[Fold], results: Sequence[FitResult]
    ) -> HostArray:
        """For each of the user's rows, the mean prediction of the folds that hold it out; NaN if none does."""
        objective = self.fit.objective
        width = objective.loss.n_outputs if objective.classes is None else len(objective.classes)
        sums = np.zeros((self.n_given_rows, width))
        counts = np.zeros((self.n_given_rows, 1))
        offset = self.fit.offsets.read(self.table, self.batch.offset)
        for fold, result in zip(folds, results, strict=True):
            model = result.model
            held = model.schema.features(RowSubset(matrix, fold.held_rows))
            start = model.start_scores(None if offset is None else offset[fold.held_rows])
            scores = EncodedRows(kernels, held, result_like=sums).add_trees(model.forest, start)
            sums[fold.held_rows] += to_host(model.link.predictions(scores))
            counts[fold.held_rows] += 1
        with np.errstate(invalid="ignore"):
            return squeeze(sums / counts)


def group_by_binning(candidates: Sequence[Candidate]) -> Iterable[list[int]]:
    """The candidates' numbers, in groups that can share their binned folds."""
    numbers_by_binning: dict[Binning, list[int]] = {}
    for number, candidate in enumerate(candidates):
        numbers_by_binning.setdefault(candidate.parameters.binning, []).append(number)
    return numbers_by_binning.values()
