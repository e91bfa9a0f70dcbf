"""What an estimator can do once it is fitted: give raw scores, be read, and be saved."""

import hashlib
import json
import os
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from array_api_compat import array_namespace
from sklearn.exceptions import NotFittedError

from gpuboost.array_types import Array, HostArray
from gpuboost.data.statistics import with_statistics
from gpuboost.data.tables import read_table
from gpuboost.engine import devices
from gpuboost.engine.fitted import Fitted, Opened, squeeze
from gpuboost.estimators.inputs import as_column, check_offset, check_weights
from gpuboost.estimators.parameters import BoostingParameters, integer
from gpuboost.estimators.saving import save_estimator
from gpuboost.estimators.sources import is_empty, open_batches
from gpuboost.explain import coordinates, dependence, shapley, trees
from gpuboost.kernels.arrays import convert_like, flush, to_host
from gpuboost.kernels.protocol import row_blocks
from gpuboost.losses import Loss
from gpuboost.model.forest import Forest

Finish = Callable[[Array], Array]
ROUTING_HINT = "scikit-learn's searches pass it to `score` only with metadata routing and `set_score_request`."


class FittedMethods(BoostingParameters):
    _model: Fitted
    _loss: Loss
    history_: dict[str, dict[str, HostArray]]
    parameters_: dict[str, Any]
    device_: str
    kernels_: str
    _had_offset = False

    def _remember_loss_parameters(self) -> None:
        """A later `set_params` must not change what a saved model predicts."""
        self._fitted_loss_parameters = {name: vars(self)[name] for name in ("loss", "quantile") if name in vars(self)}

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_model")

    def _fitted(self) -> Fitted:
        if not self.__sklearn_is_fitted__():
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet. Call `fit` first.")
        return self._model

    @property
    def n_estimators_(self) -> int:
        """The rounds that the model has."""
        return self._fitted().forest.n_rounds

    @property
    def n_features_in_(self) -> int:
        return len(self._fitted().schema.kinds)

    @property
    def feature_names_in_(self) -> HostArray:
        names = self._fitted().schema.names
        if names is None or not all(isinstance(name, str) for name in names):
            raise AttributeError("The model was fitted without text column names.")
        return np.array(names, object)

    @property
    def fingerprint_(self) -> str:
        """The hexadecimal SHA-256 of all that decides predictions. It is equal on every device."""
        model = self._fitted()
        description = [self._loss.name, self._loss.link, self._class_labels(), model.schema.kinds, model.schema.labels]
        digest = hashlib.sha256(model.forest.digest() + json.dumps(description, default=str).encode())
        for table in model.statistics.values():
            digest.update(table.astype("<f4").tobytes())
        digest.update(model.baseline.astype("<f8").tobytes())
        return digest.hexdigest()

    def _class_labels(self) -> list[Any]:
        return []

    def _open(self, features: Any, n_passes: int = 1) -> Opened:
        model, table = self._fitted(), read_table(features, "X")
        seconds = n_passes * devices.prediction_seconds(table.shape[0], len(model.forest.sizes))
        kernels = devices.prediction_kernels(self.device, self.kernels, self.n_jobs, table.data_like, seconds)
        matrix = with_statistics(model.schema.matrix(table, kernels, type(self).__name__), model.statistics)
        return Opened(kernels, matrix, partial(convert_like, like=table.result_like))

    def _first_rounds(self, n_estimators: int | None) -> Forest:
        forest = self._fitted().forest
        if n_estimators is None:
            return forest
        integer(0, forest.n_rounds).check("n_estimators", n_estimators)
        return forest.rounds(0, n_estimators)

    def _refuse_shared_offset(self, offset: HostArray | None) -> None:
        if offset is not None and len(self._class_labels()) > 2:
            raise ValueError("offset needs at most two classes: added to the scores of all, it would change nothing.")

    def _start_scores(self, rows: Opened, offset: Any) -> HostArray:
        checked, intercept = check_offset(offset, "offset", rows.matrix.shape[0]), self._model.forest.intercept[None, :]
        self._refuse_shared_offset(checked)
        return intercept if checked is None else intercept + checked[:, None]

    def _predictions(self, scores: Array) -> Array:
        return squeeze(self._loss.prediction_link().predictions(scores))

    def _scores(self, features: Any, n_estimators: int | None, finish: Finish, offset: Any = None) -> Array:
        """Apply `finish` to the raw scores as [row, output], where they are, and deliver the result."""
        forest, rows = self._first_rounds(n_estimators), self._open(features)
        start = self._start_scores(rows, offset)
        with rows.kernels.active():
            return rows.deliver(finish(rows.add_trees(forest, start)))

    def _staged_scores(self, features: Any, finish: Finish, offset: Any) -> Iterator[Array]:
        forest, rows = self._fitted().forest, self._open(features)
        scores = self._start_scores(rows, offset)
        for done in range(forest.n_rounds):
            with rows.kernels.active():
                scores = rows.add_trees(forest.rounds(done, done + 1), scores)
                result = rows.deliver(finish(array_namespace(scores).asarray(scores, copy=True)))
            yield result

    def _score(self, metric: Callable[..., float], predicted: Array, targets: Any, weights: Any, offset: Any) -> float:
        if self._had_offset and offset is None:
            message = f"The model was fitted with an offset, but is scored without one. {ROUTING_HINT}"
            warnings.warn(message, stacklevel=3)
        weight = check_weights(weights, "sample_weight", predicted.shape[0])
        return metric(as_column(targets, "y", predicted.shape[0], True), to_host(predicted), sample_weight=weight)

    def predict_batches(self, batches: Any, method: str = "predict") -> Iterator[Array]:
        """A method's results for each X of an iterable, or of a function that returns one."""
        function = getattr(self, method)
        return (function(features) for features in open_batches(batches) if not is_empty(features))

    def apply(self, X: Any) -> Array:
        """The leaf that each row reaches in each tree, as `tree_table` numbers nodes: int32 [row, tree]."""
        forest, rows = self._fitted().forest, self._open(X)
        numbers = np.arange(len(forest.nodes), dtype=np.float64) - forest.starts[forest.tree_of_node]
        packed = forest.packed(rows.matrix.dtype)._replace(values=numbers)
        with rows.kernels.active():
            leaves = rows.kernels.predict(rows.matrix, packed, np.zeros((1, len(forest.sizes))))  # an output a tree
            xp = array_namespace(leaves)
            return rows.deliver(xp.astype(leaves, xp.int32))

    @property
    def feature_importances_(self) -> HostArray:
        """Each column's share of the loss reduction of all splits."""
        return trees.feature_importances(self._fitted())

    def partial_dependence(self, feature_or_pair: Any, grid: Any = None, X: Any = None) -> dependence.PartialDependence:
        """The mean raw score with a column, or a pair, set to each value of `grid`.

        Without `X` the mean is taken by walking the trees, which assumes that the other columns are
        independent of these. With `X` it is the exact mean over its rows.
        """
        rows = None if X is None else self._open(X, n_passes=50)
        return dependence.partial_dependence(self._fitted(), feature_or_pair, grid, rows)

    def coordinate_functions(self) -> coordinates.CoordinateFunctions:
        """For a model of stumps: the intercept and a step function for each column, which sum to the raw score."""
        return coordinates.coordinate_functions(self._fitted())

    def tree_table(self) -> dict[str, HostArray]:
        """A row for each node, as a dict of columns that any data frame library accepts."""
        return trees.tree_table(self._fitted())

    def shap_values(self, X: Any) -> Array:
        """Exact path-dependent TreeSHAP, as [row, column] or [row, column, output].

        With `expected_value_`, a row's values sum to its raw score without any offset.
        """
        rows = self._open(X, n_passes=50)
        with rows.kernels.active():
            return rows.deliver(squeeze(shapley.shap_values(self._model, rows)))

    @property
    def expected_value_(self) -> HostArray | float:
        """The mean raw score of the training rows, for each output."""
        return shapley.expected_value(self._fitted().forest)

    def explain(self, X: Any) -> Any:
        """The SHAP values as a `shap.Explanation`, for shap's plots. Needs the `shap` extra."""
        from gpuboost.explain.for_shap import explanation

        return explanation(self._fitted(), read_table(X, "X"), to_host(self.shap_values(X)), self._class_labels())

    def encode(self, X: Any) -> HostArray:
        """The float64 matrix that exports read: labels as numbers, dates as seconds, NaN for missing values."""
        matrix = self._open(X, n_passes=0).matrix
        blocks = [flush(to_host(matrix.read(rows))) for _, rows, _ in row_blocks([matrix], 1 << 22)]
        return np.concatenate(blocks, dtype=np.float64)

    def to_onnx(self) -> Any:
        """An `onnx.ModelProto` from the input "X", as `encode` gives it, to "prediction" and the raw "score"."""
        from gpuboost.export.to_onnx import to_onnx

        return to_onnx(self._fitted(), self._loss, self._class_labels())

    def to_treelite(self) -> Any:
        """A `treelite.Model` that reads what `encode` gives."""
        from gpuboost.export.to_treelite import to_treelite

        return to_treelite(self._fitted(), self._loss, self._class_labels())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model atomically, in a format that holds no code. `gpuboost.load` reads it."""
        self._fitted()
        save_estimator(getattr(self, "best_estimator_", self), path)
