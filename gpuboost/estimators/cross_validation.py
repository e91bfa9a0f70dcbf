"""Choosing the number of rounds and other parameters by cross-validation."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from numbers import Integral
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from sklearn.model_selection import GroupKFold, ParameterGrid, check_cv

from gpuboost.array_types import HostArray
from gpuboost.data.matrix import RowSubset, on_device
from gpuboost.data.pieces import Pieces
from gpuboost.data.schema import Schema
from gpuboost.data.statistics import with_statistics
from gpuboost.engine.booster import Booster
from gpuboost.engine.fitted import Opened, squeeze
from gpuboost.engine.loop import boost, mean_over_folds
from gpuboost.engine.plan import Parameters
from gpuboost.engine.problem import Binning, Dataset, Problem
from gpuboost.estimators.base import BaseBoosting
from gpuboost.estimators.classifier import BoostingClassifier
from gpuboost.estimators.defaults import default_grid, resolve_parameters
from gpuboost.estimators.inputs import as_column, check_offset, stratified_order
from gpuboost.estimators.parameters import check_parameters
from gpuboost.estimators.regressor import BoostingRegressor
from gpuboost.estimators.rows import Rows
from gpuboost.estimators.sources import Inputs, Source
from gpuboost.kernels.arrays import cuda_index, to_host
from gpuboost.kernels.protocol import Kernels, Matrix

SEARCHABLE = [each.name for each in fields(Parameters)]


class Curve(NamedTuple):
    """One candidate's deciding metric on the held-out rows, for each round."""

    params: dict[str, Any]
    metric: str
    mean: HostArray  # [round]
    folds: HostArray  # [fold, round]
    best_round: int  # counted from 1


class Fold(NamedTuple):
    parts: list[Dataset]  # training and held out, without rows of weight zero
    held: HostArray  # as rows of the input


class Trial(NamedTuple):
    curve: Curve
    value: float  # lower is better
    parameters: Parameters
    estimators: list[Any]


@dataclass(kw_only=True, eq=False, repr=False)
class CrossValidation(BaseBoosting):
    param_grid: Any = None
    cv: Any = 5

    _plain: ClassVar[Any]

    def fit(self, X: Any, y: Any, sample_weight: Any = None, *, groups: Any = None, offset: Any = None) -> Self:
        """Try each candidate on each fold, and refit the best on all rows."""
        with self._fitting():
            if self.warm_start or self.checkpoint is not None:
                raise ValueError("Cross-validation cannot use warm_start or checkpoint, which are for one fit.")
            rows = self._read_rows(Source([Inputs(X, y, sample_weight, offset)], ""), learn=True)
            schema, table = self._learn_schema(rows), rows.source.tables[0]
            shape = len(rows.target), table.shape[1]
            own = resolve_parameters(self, self._loss, shape, stops=True)
            candidates = list(self._candidates(schema, shape, own.random_state))
            splits = list(self._split(rows, y, groups, own.random_state))
            kernels = self._training_kernels(shape, schema, rows, own, len(candidates) * len(splits))
            with kernels.scope():
                self._search(kernels, schema, rows, candidates, splits, check_offset(offset, "offset", table.shape[0]))
        return self

    def fit_batches(self, batches: Any, *, validation: Any = None) -> Self:
        raise ValueError("Cross-validation needs all rows at once. Fit an ordinary estimator with validation batches.")

    def _copy(self, **changes: Any) -> Any:
        """An ordinary estimator with this one's parameters, and what it has learnt of the targets."""
        estimator = self._plain(**{each.name: getattr(self, each.name) for each in fields(self._plain)} | changes)
        vars(estimator).update({name: vars(self)[name] for name in ("_loss", "classes_") if name in vars(self)})
        return estimator

    def _candidates(
        self, schema: Schema, shape: tuple[int, int], seed: int
    ) -> Iterator[tuple[dict[str, Any], Parameters]]:
        for changes in ParameterGrid(default_grid(self, shape[0]) if self.param_grid is None else self.param_grid):
            if not set(changes) <= set(SEARCHABLE):
                raise ValueError(f"param_grid cannot vary {sorted(set(changes) - set(SEARCHABLE))}, only {SEARCHABLE}.")
            estimator = self._copy(**{"random_state": seed} | changes)
            check_parameters(estimator)
            yield changes, estimator._resolve_parameters(schema, shape, stops=True)

    def _split(self, rows: Rows, y: Any, groups: Any, seed: int) -> Iterator[tuple[HostArray, HostArray]]:
        n_rows = rows.source.tables[0].shape[0]
        if isinstance(self.cv, Integral) and groups is None:
            if not 2 <= int(self.cv) <= len(rows.target):
                raise ValueError(f"cv must be from 2 to n_samples={len(rows.target)}, not {self.cv}.")
            order, fold = stratified_order(rows.target, seed), np.arange(n_rows) % int(self.cv)
            fold[order if rows.kept[0] is None else rows.kept[0][order]] = np.arange(len(order)) % int(self.cv)
            return ((np.flatnonzero(fold != each), np.flatnonzero(fold == each)) for each in range(self.cv))
        splitter = GroupKFold(self.cv) if isinstance(self.cv, Integral) else check_cv(self.cv)
        groups = None if groups is None else as_column(groups, "groups", n_rows)
        return splitter.split(np.empty((n_rows, 0)), as_column(y, "y", n_rows, may_be_matrix=True), groups)

    def _make_fold(self, rows: Rows, whole: Dataset, split: Sequence[HostArray]) -> Fold:
        numbers = np.arange(rows.source.tables[0].shape[0])
        parts = [numbers[each if cuda_index(each) is None else to_host(each)] for each in split]
        held = parts[1]
        if rows.kept[0] is not None:
            parts = [np.searchsorted(rows.kept[0], part[np.isin(part, rows.kept[0])]) for part in parts]
        if not all(map(len, parts)):
            raise ValueError("A fold of cv has no training rows, or no held-out rows, whose weight is above zero.")
        return Fold(list(self._weigh([whole.take(part) for part in parts])), held)

    def _search(
        self,
        kernels: Kernels,
        schema: Schema,
        rows: Rows,
        candidates: Sequence[tuple[dict[str, Any], Parameters]],
        splits: Sequence[Sequence[HostArray]],
        offset: HostArray | None,
    ) -> None:
        if not candidates or not splits:
            raise ValueError("param_grid must have a candidate, and cv a fold.")
        matrix = on_device(schema.matrix(rows.source.tables[0], kernels, type(self).__name__), kernels)
        kept = matrix if rows.kept[0] is None else RowSubset(matrix, rows.kept[0])
        whole = Dataset(Pieces.whole(kept), rows.target, rows.weight, rows.offset)
        folds = [self._make_fold(rows, whole, split) for split in splits]
        row_counts = [sum(len(part.target) for part in fold.parts) for fold in folds]
        kernels.reserve(row_counts, len(schema.sources), self._loss.n_outputs)
        curves: dict[int, Curve] = {}
        best: Trial | None = None
        binnings: dict[Binning, list[int]] = {}
        for index, (_, parameters) in enumerate(candidates):
            binnings.setdefault(parameters.binning, []).append(index)
        for binning, indices in binnings.items():
            problems = [Problem(kernels, self._loss, schema, fold.parts, binning) for fold in folds]
            for index in indices:
                trial = self._try(problems, schema, *candidates[index])
                curves[index], best = trial.curve, trial if best is None or trial.value < best.value else best
            del problems
        assert best is not None

        self.cv_curves_ = [curves[index] for index in range(len(candidates))]
        self.best_params_ = best.curve.params | {"n_estimators": best.curve.best_round}
        self.best_params_["learning_rate"] = best.parameters.learning_rate  # "auto" would depend on n_estimators
        self.fold_estimators_ = best.estimators
        self.oof_prediction_ = self._predict_out_of_fold(kernels, matrix, folds, offset)
        self.best_estimator_ = self._copy(**{"random_state": best.parameters.random_state} | self.best_params_)
        self.best_estimator_.set_params(early_stopping=False, callbacks=())
        parameters = replace(best.parameters, n_estimators=best.curve.best_round)
        self.best_estimator_._fit_datasets(kernels, schema, [whole], parameters, stops=False)
        for name in ("history_", "parameters_", "device_", "kernels_", "_model"):
            setattr(self, name, getattr(self.best_estimator_, name))

    def _try(
        self, problems: Sequence[Problem], schema: Schema, changes: dict[str, Any], parameters: Parameters
    ) -> Trial:
        """The folds advance in step, and stop together when their mean has stopped improving."""
        monitor = self._monitor(parameters, stops=self.early_stopping is None or bool(self.early_stopping))
        boosters = [Booster(problem, parameters, monitor.metrics) for problem in problems]
        boost(boosters, monitor)
        monitor.patience = monitor.patience or 0  # keep the best round, even if all were run
        chosen = changes | {"n_estimators": monitor.best_round, "learning_rate": parameters.learning_rate}
        estimators = [self._copy(**chosen) for _ in boosters]
        for estimator, booster in zip(estimators, boosters, strict=True):
            estimator._keep(booster, monitor, schema, replace(parameters, n_estimators=monitor.best_round))
        name = monitor.metrics[0].name
        folds = [estimator.history_["validation"][name] for estimator in estimators]
        curve = Curve(changes, name, mean_over_folds(folds), np.array(folds), monitor.best_round)
        return Trial(curve, monitor.best_value, parameters, estimators)

    def _predict_out_of_fold(self, kernels: Kernels, matrix: Matrix, folds: Sequence[Fold], offset: Any) -> HostArray:
        """The mean over the folds that hold a row out; NaN if none does."""
        width = len(self._class_labels()) or self._loss.n_outputs
        sums, counts = np.zeros((matrix.shape[0], width)), np.zeros((matrix.shape[0], 1))
        for estimator, fold in zip(self.fold_estimators_, folds, strict=True):
            model = estimator._model
            rows = Opened(kernels, with_statistics(RowSubset(matrix, fold.held), model.statistics), to_host)
            scores = rows.add_trees(
                model.forest, estimator._start_scores(rows, None if offset is None else offset[fold.held])
            )
            sums[fold.held] += to_host(estimator._loss.prediction_link().predictions(scores))
            counts[fold.held] += 1
        with np.errstate(invalid="ignore"):
            return squeeze(sums / counts)


@dataclass(kw_only=True, eq=False, repr=False)
class BoostingRegressorCV(CrossValidation, BoostingRegressor):  # type: ignore[misc]
    """A `BoostingRegressor` whose rounds, and the parameters in `param_grid`, are chosen by cross-validation.

    `n_estimators` is the most rounds to try. `cv` is a number of folds or any scikit-learn splitter.
    """

    loss: Any = "squared_error"

    _plain = BoostingRegressor


@dataclass(kw_only=True, eq=False, repr=False)
class BoostingClassifierCV(CrossValidation, BoostingClassifier):  # type: ignore[misc]
    """A `BoostingClassifier` whose rounds, and the parameters in `param_grid`, are chosen by cross-validation.

    `n_estimators` is the most rounds to try. `cv` is a number of folds or any scikit-learn splitter.
    """

    loss: str = "log_loss"

    _plain = BoostingClassifier
