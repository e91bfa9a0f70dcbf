"""What regressors and classifiers share: fitting, and raw scores."""

import hashlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields
from functools import partial
from numbers import Integral
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from array_api_compat import array_namespace
from sklearn.exceptions import NotFittedError
from sklearn.utils import check_random_state
from sklearn.utils.validation import validate_data

from gpuboost.data.matrix import ArrayMatrix, RowSubset
from gpuboost.engine import devices
from gpuboost.engine.booster import Booster
from gpuboost.engine.loop import PARTS, Monitor, boost
from gpuboost.engine.metrics import Metric, ScoreMetric
from gpuboost.engine.plan import Parameters, tree_bounds
from gpuboost.engine.problem import Dataset, Problem
from gpuboost.estimators.inputs import as_column, check_features, check_weights, hold_out
from gpuboost.estimators.parameters import BoostingParameters, check_parameters, integer, one_of
from gpuboost.exact import Array, HostArray
from gpuboost.kernels.arrays import convert_like, to_host
from gpuboost.kernels.protocol import Kernels, Matrix
from gpuboost.losses import ClassLoss, Loss
from gpuboost.model.forest import Forest


class Rows(NamedTuple):
    """Checked input. `target` and `weight` are of the `kept` rows, those whose weight is not zero."""

    features: Array
    kept: HostArray | None
    target: HostArray
    weight: HostArray | None

    def dataset(self, kernels: Kernels) -> Dataset:
        matrix = ArrayMatrix(kernels.adopt(self.features))
        return Dataset(
            matrix if self.kept is None else RowSubset(matrix, self.kept), self.target, self.weight
        )


class BaseBoosting(BoostingParameters, ABC):
    _losses: ClassVar[tuple[str, ...]]
    _known_metrics: ClassVar[Mapping[str, Metric]]

    @abstractmethod
    def _learn_target(
        self, values: HostArray, weight: HostArray | None
    ) -> tuple[HostArray, HostArray | None]:
        """Set `_loss` and what else the targets decide. Return them as float64, with their final weights."""

    @abstractmethod
    def _encode_target(
        self, values: HostArray, weight: HostArray | None, name: str
    ) -> tuple[HostArray, HostArray | None]:
        """The same for validation rows, by what was learnt."""

    @abstractmethod
    def _call_metric(self, function: Callable[..., float], scores: Array, target: HostArray) -> float: ...

    _loss: Loss
    _forest: Forest

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_forest")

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
            start = self._forest if self.warm_start and self.__sklearn_is_fitted__() else None
            rows = self._read_rows(X, y, sample_weight, reset=start is None)
            validation_rows = (
                None if X_val is None else self._read_rows(X_val, y_val, sample_weight_val, False, "_val")
            )
            parameters = self._resolve_parameters()
            kernels = self._training_kernels(rows, parameters)
            with kernels.scope():
                validation = None if validation_rows is None else validation_rows.dataset(kernels)
                self._fit_datasets(kernels, rows.dataset(kernels), validation, parameters, start)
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
            if not isinstance(error, KeyboardInterrupt) or vars(self).get("_forest") is before.get("_forest"):
                self.__dict__ = before
            raise

    def _read_rows(self, features: Any, targets: Any, weights: Any, reset: bool, suffix: str = "") -> Rows:
        if targets is None:
            raise ValueError(f"{type(self).__name__} requires y to be passed, but the target y is None.")
        checked = self._read_features(features, reset, f"X{suffix}")
        values = as_column(targets, f"y{suffix}", checked.shape[0])
        weight, kept = check_weights(weights, f"sample_weight{suffix}", len(values)), None
        if weight is not None and not weight.all():
            kept = np.flatnonzero(weight)
            values, weight = values[kept], weight[kept]
        encoded = (
            self._learn_target(values, weight) if reset else self._encode_target(values, weight, f"y{suffix}")
        )
        return Rows(checked, kept, *encoded)

    def _read_features(self, features: Any, reset: bool = False, name: str = "X") -> Array:
        checked = check_features(features, name)
        validate_data(
            self, features if hasattr(features, "columns") else checked, reset=reset, skip_check_array=True
        )
        return checked

    def _resolve_parameters(self) -> Parameters:
        values = {each.name: getattr(self, each.name) for each in fields(Parameters) if each.name != "seed"}
        values = {
            name: value.item() if isinstance(value, np.generic) else value for name, value in values.items()
        }
        if self.max_delta_step in ("auto", None):
            values["max_delta_step"] = (
                self._loss.step_bound(values["learning_rate"]) if self.max_delta_step else math.inf
            )
        state = self.random_state
        seed = state if isinstance(state, Integral) else check_random_state(state).randint(2**31 - 1)
        return Parameters(**values, seed=int(seed))

    def _resolve_metrics(self) -> list[Metric]:
        def call(
            function: Callable[..., float], _: Loss, scores: Array, target: HostArray, __: object
        ) -> float:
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
                raise ValueError(
                    f"metrics must be among {list(self._known_metrics)} or functions, not {each!r}."
                )
        return list(metrics.values())

    def _training_kernels(self, rows: Rows, parameters: Parameters, n_fits: int = 1) -> Kernels:
        depth, leaves, _ = tree_bounds(parameters, len(rows.target))
        n_trees = n_fits * parameters.n_estimators * self._loss.n_outputs
        seconds = devices.fit_seconds(len(rows.target), rows.features.shape[1], n_trees, depth, leaves)
        return devices.training_kernels(self.device, self.kernels, self.n_jobs, rows.features, seconds)

    def _fit_datasets(
        self,
        kernels: Kernels,
        training: Dataset,
        validation: Dataset | None,
        parameters: Parameters,
        start: Forest | None = None,
    ) -> None:
        done = 0 if start is None else start.n_rounds
        if parameters.n_estimators < done:
            raise ValueError(
                f"With warm_start, n_estimators is the total, and must be at least the {done} rounds done."
            )
        if self.early_stopping and validation is None:
            is_held = hold_out(
                training.target, self.validation_fraction, parameters.seed, isinstance(self._loss, ClassLoss)
            )
            training, validation = (
                training.take(np.flatnonzero(~is_held)),
                training.take(np.flatnonzero(is_held)),
            )
        stops = validation is not None and (self.early_stopping is None or self.early_stopping)
        metrics, patience = self._resolve_metrics(), self.n_iter_no_change if stops else None
        monitor = Monitor(metrics, parameters.n_estimators, patience, self.callbacks, self.verbose, done)
        problem = Problem(kernels, self._loss, training, validation, self.max_bins, parameters.seed)
        booster = Booster(problem, parameters, metrics, start)
        try:
            boost([booster], monitor)
        finally:
            self._keep(booster, monitor)

    def _keep(self, booster: Booster, monitor: Monitor) -> None:
        forest, values = booster.result()
        n_old, old = booster.start.n_rounds, getattr(self, "history_", {})
        self.history_: dict[str, dict[str, HostArray]] = {
            part: {
                metric.name: np.concatenate(
                    [
                        old.get(part, {}).get(metric.name, np.full(n_old, np.nan))[:n_old],
                        values[: monitor.done - n_old, part_index, index],
                    ]
                )
                for index, metric in enumerate(monitor.metrics)
            }
            for part_index, part in enumerate(PARTS[: values.shape[1]])
        }
        self.device_, self.kernels_ = booster.problem.kernels.device, booster.problem.kernels.name
        self.n_estimators_ = max(monitor.kept_rounds, n_old)
        self._forest = forest.rounds(0, self.n_estimators_)

    def _fitted_forest(self, n_estimators: int | None = None) -> Forest:
        if not self.__sklearn_is_fitted__():
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet. Call `fit` first.")
        if n_estimators is None:
            return self._forest
        rule = integer(0, self._forest.n_rounds)
        if not rule.accepts(n_estimators):
            raise ValueError(
                f"n_estimators must be {rule.wording}, the model's rounds, not {n_estimators!r}."
            )
        return self._forest.rounds(0, n_estimators)

    @property
    def fingerprint_(self) -> str:
        """The hexadecimal SHA-256 of all that decides predictions. It is equal on every device."""
        return hashlib.sha256(self._fitted_forest().digest() + repr(self._describe()).encode()).hexdigest()

    def _describe(self) -> list[Any]:
        """What decides predictions besides the trees."""
        return [self._loss.name, self.n_features_in_]

    def _open(self, features: Any, forest: Forest) -> tuple[Kernels, Matrix, Array]:
        """The kernels and matrix for a prediction, and an array of the library that results belong in."""
        checked = self._read_features(features)
        seconds = devices.prediction_seconds(checked.shape[0], len(forest.sizes))
        kernels = devices.prediction_kernels(self.device, self.kernels, self.n_jobs, checked, seconds)
        return kernels, ArrayMatrix(kernels.adopt(checked)), checked

    def _scores(self, features: Any, n_estimators: int | None) -> Array:
        """Raw scores as [row, output], in the input's library."""
        forest = self._fitted_forest(n_estimators)
        kernels, matrix, like = self._open(features, forest)
        return convert_like(
            kernels.predict(matrix, forest.packed(matrix.dtype), forest.intercept[None, :]), like
        )

    def _staged_scores(self, features: Any) -> Iterator[Array]:
        forest = self._fitted_forest()
        kernels, matrix, like = self._open(features, forest)
        scores = forest.intercept[None, :]
        for done in range(forest.n_rounds):
            scores = kernels.predict(matrix, forest.rounds(done, done + 1).packed(matrix.dtype), scores)
            yield array_namespace(like).asarray(convert_like(scores, like), copy=True)

    def apply(self, X: Any) -> Array:
        """The node that each row reaches in each tree, as `tree_table` numbers it: int32 [row, tree]."""
        forest = self._fitted_forest()
        kernels, matrix, like = self._open(X, forest)
        numbers = np.arange(len(forest.nodes), dtype=np.float64) - forest.starts[forest.tree_of_node]
        trees = forest.packed(matrix.dtype)._replace(values=numbers)
        leaves = kernels.predict(matrix, trees, np.zeros((1, len(forest.sizes))))  # each tree its own output
        xp = array_namespace(leaves)
        return convert_like(xp.astype(leaves, xp.int32), like)

    def _score(self, metric: Callable[..., float], features: Any, targets: Any, weights: Any) -> float:
        predicted = to_host(self.predict(features))
        weight = check_weights(weights, "sample_weight", len(predicted))
        return metric(as_column(targets, "y", len(predicted)), predicted, sample_weight=weight)
