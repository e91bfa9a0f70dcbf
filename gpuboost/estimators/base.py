"""The bases of the estimators.

`BaseEnsemble` holds a `FitResult`, and gives its model the user's verbs. `BaseBoosting` adds what a forest lacks.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Self

import numpy as np
from sklearn.exceptions import NotFittedError

from gpuboost.array_types import Array, HostArray
from gpuboost.data.batches import Batch, has_no_rows, is_validation_given, open_batches
from gpuboost.data.checks import check_weights
from gpuboost.data.requests import read_request
from gpuboost.data.sources import VALIDATION, Source, StreamedSource
from gpuboost.data.tables import require_rows
from gpuboost.data.target_matrix import as_target, column_names, in_order, require_columns
from gpuboost.engine import devices
from gpuboost.engine.progress import shows_progress
from gpuboost.engine.result import FitResult, History
from gpuboost.engine.training import TrainingInterrupt
from gpuboost.estimators.fitting import check_parameters, fit_sources
from gpuboost.estimators.parameters import BoostingParameters, EnsembleParameters, placement_of
from gpuboost.estimators.recording import record_of, recorded
from gpuboost.estimators.rules import FLAG, NONE, integer, one_of
from gpuboost.estimators.saving import save_estimator
from gpuboost.estimators.summary import summarize
from gpuboost.estimators.task import Task
from gpuboost.explain import coordinates, dependence, interactions, shapley, trees
from gpuboost.explain.page import Summary
from gpuboost.explain.sparse_values import sparse_shap_values
from gpuboost.export.near_zero import move_out_of_zone
from gpuboost.extras import needing_extra
from gpuboost.kernels.arrays import flush, to_host
from gpuboost.kernels.blocks import row_blocks
from gpuboost.kernels.interrupts import undisturbed_clean_up
from gpuboost.kernels.loading import numpy_kernels
from gpuboost.kernels.notice import announcing_compilation
from gpuboost.model.model import Finish, Model
from gpuboost.model.rows import EncodedRows, squeeze

ROUTING_HINT = "scikit-learn's searches pass it to `score` only with metadata routing and `set_score_request`."
NO_BEST_SCORE = (
    "This model has no best_score_, which needs held-out rows. Pass X_val and y_val, set early_stopping=True, or with "
    "enough rows leave n_estimators 'auto'. If the first metric is a function, wrap it in make_scorer."
)
ENCODING_BLOCK_CELLS = 1 << 22


def not_fitted(estimator: object) -> NotFittedError:
    return NotFittedError(f"This {type(estimator).__name__} is not fitted yet. Call `fit` first.")


class BaseEnsemble(EnsembleParameters, ABC):
    """A fit sets `fit_result_` and nothing else. The other fitted attributes are views of it."""

    fit_result_: FitResult

    @abstractmethod
    def _make_task(self) -> Task:
        """The kind of target, with this estimator's parameters that bear on it."""

    @abstractmethod
    def _check_parameters(self) -> None:
        """Raise ValueError for any value that is wrong whatever the data."""

    @abstractmethod
    def _train(self, sources: Sequence[Source]) -> FitResult:
        """Fit a training source, and any validation source after it, without changing the estimator."""

    # Fitting

    def _fit(self, training: Batch, validation: Batch) -> Self:
        sources = [Source([training])]
        if is_validation_given(validation):
            sources.append(Source([validation], VALIDATION))
        return self._fit_sources(sources)

    def _fit_batches(self, batches: Any, validation: Any) -> Self:
        sources = [StreamedSource(batches)]
        if validation is not None:
            sources.append(StreamedSource(validation, VALIDATION))
        try:
            return self._fit_sources(sources)
        finally:
            for source in sources:
                source.close()

    def _fit_sources(self, sources: Sequence[Source]) -> Self:
        with undisturbed_clean_up(), announcing_compilation(shows_progress(self.verbose)):
            try:
                self.fit_result_ = recorded(self._train(sources), self)
            except TrainingInterrupt as interrupt:
                self.fit_result_ = recorded(interrupt.result, self)
                raise KeyboardInterrupt().with_traceback(interrupt.__traceback__) from None
        return self

    # Fitted attributes. parameter_text.py describes them for the classes' docstrings.

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "fit_result_")

    def _result(self) -> FitResult:
        try:
            return self.fit_result_
        except AttributeError:
            raise not_fitted(self) from None

    @property
    def model_(self) -> Model:
        """The fitted model itself."""
        return self._result().model

    @property
    def parameters_(self) -> dict[str, Any]:
        """The values that were used, with nothing left automatic."""
        return self._result().parameters

    @property
    def device_(self) -> str:
        """Where the model was trained."""
        return self._result().device

    @property
    def kernels_(self) -> str:
        """The kernel set that trained the model."""
        return self._result().kernels

    @property
    def n_estimators_(self) -> int:
        """The rounds that were kept."""
        return self.model_.forest.n_rounds

    @property
    def n_features_in_(self) -> int:
        """The number of columns."""
        return len(self.model_.schema.kinds)

    @property
    def feature_names_in_(self) -> HostArray:
        """The columns' names, if all of them are text."""
        names = self.model_.schema.names
        if names is None or not all(isinstance(name, str) for name in names):
            raise AttributeError("The model was fitted without text column names.")
        return np.array(names, object)

    @property
    def fingerprint_(self) -> str:
        """The model's hexadecimal SHA-256, which is the same on every device."""
        return self.model_.fingerprint

    @property
    def feature_importances_(self) -> HostArray:
        """Each column's share of the gain of all splits."""
        return trees.feature_importances(self.model_)

    @property
    def expected_value_(self) -> HostArray | float:
        """The training rows' weighted mean raw score, for each output."""
        return shapley.expected_value(self.model_.forest)

    # Prediction

    def _encode_rows(
        self, features: Any, choose_kernels: devices.ChooseKernels = devices.prediction_kernels, offset: Any = None
    ) -> EncodedRows:
        model = self.model_
        table = read_request(features, model.schema)
        n_rows = table.shape[0]
        if n_rows == 0:
            kernels = numpy_kernels()
        else:
            kernels = choose_kernels(placement_of(self), table.data_like, n_rows, model.forest.n_trees)
        return model.encode(table, kernels, type(self).__name__, offset)

    def _encode_rows_for_shap(self, features: Any) -> EncodedRows:
        return self._encode_rows(features, partial(devices.shap_kernels, n_nodes=len(self.model_.forest.nodes)))

    def _predict(self, features: Any, finish: Finish, offset: Any = None, n_estimators: int | None = None) -> Array:
        model = self.model_
        if n_estimators is not None:
            integer(0, model.forest.n_rounds).check("n_estimators", n_estimators)
            model = model.first_rounds(n_estimators)
        return model.predict(self._encode_rows(features, offset=offset), finish)

    def _staged_predict(self, features: Any, finish: Finish, offset: Any) -> Iterator[Array]:
        return self.model_.staged_predict(self._encode_rows(features, offset=offset), finish)

    def _score(self, metric: Callable[..., float], predicted: Array, y: Any, sample_weight: Any, offset: Any) -> float:
        needs_offset = self.model_.has_offset and self.model_.schema.offset_column is None
        if needs_offset and offset is None:
            raise ValueError(
                f"The model was fitted with an offset, so `score` needs `offset`. {ROUTING_HINT} "
                "With `offset_column` the offset travels inside X, and nothing can drop it."
            )
        require_rows(predicted.shape, "X")
        n_rows = predicted.shape[0]
        weight = check_weights(sample_weight, "sample_weight", n_rows)
        target = in_order(as_target(y, "y", n_rows), column_names(y), self.model_.output_names)
        if predicted.ndim == 2:
            require_columns(target, "y", predicted.shape[1])
        return metric(target, to_host(predicted), sample_weight=weight)

    def predict_batches(self, batches: Any, method: str = "predict") -> Iterator[Array]:
        """Apply a method to rows that come in batches.

        Parameters
        ----------
        batches : iterable, or function that returns one
            Each item is an `X`. Those without rows are passed over.
        method : str, default="predict"
            The name of one of this estimator's methods, such as "predict_proba".

        Yields
        ------
        array
            The method's result for each batch.
        """
        function = getattr(self, method)
        return (function(features) for features in open_batches(batches) if not has_no_rows(features))

    # Reading the model

    def summary(self) -> Summary:
        """Describe the fitted model on one page. It needs no data.

        Returns
        -------
        Summary
            The task, loss, data, parameters, constraints, metrics, top features, fingerprint, and the version that
            fitted it. `print` and `repr` give it as text, and a notebook shows it as HTML.
        """
        result = self._result()
        return summarize(type(self).__name__, result, result.record or record_of(result, self))

    def apply(self, X: Any) -> Array:
        """Find the leaf that each row reaches in each tree.

        Parameters
        ----------
        X : array, data frame, sparse matrix or dict of shape (n_rows, n_columns)
            The features, with the columns of the fit.

        Returns
        -------
        array of int32, of shape (n_rows, n_trees)
            The leaves as `tree_table` numbers nodes, in the library and on the device of `X`.
        """
        return self.model_.leaves(self._encode_rows(X))

    def partial_dependence(
        self, feature_or_pair: Any, grid: Any = None, X: Any = None, *, sample_weight: Any = None
    ) -> dependence.PartialDependence:
        """Compute the mean raw score with a column, or a pair, set to each value of a grid, and any offset to zero.

        Parameters
        ----------
        feature_or_pair : str, int or a pair of them
            The column's name or position.
        grid : array-like or a pair of them, optional
            The values to set. By default they are the labels, or typical training values.
        X : array, data frame, sparse matrix or dict of shape (n_rows, n_columns), optional
            The rows to take the exact mean over. Without them the mean comes from walking the trees, which assumes
            that the other columns are independent of these, and follows the weights of the fit.
        sample_weight : array-like of shape (n_rows,), optional
            The weights of the rows of `X` in that mean.

        Returns
        -------
        PartialDependence
            It has `feature`, `grid` and `values`.
        """
        rows = None if X is None else self._encode_rows(X, devices.dependence_kernels)
        return dependence.partial_dependence(self.model_, feature_or_pair, grid, rows, sample_weight)

    def coordinate_functions(self) -> coordinates.CoordinateFunctions:
        """Take a model without interactions apart into a step function for each column.

        Returns
        -------
        CoordinateFunctions
            The `intercept` and, by column, the functions. Together they sum to the raw score.
        """
        return coordinates.coordinate_functions(self.model_)

    def tree_table(self) -> dict[str, HostArray]:
        """List the nodes of all trees.

        Returns
        -------
        dict of ndarray
            Columns with an entry for each node, which any data frame library accepts.
        """
        return trees.tree_table(self.model_)

    def shap_values(self, X: Any, *, sparse_output: bool = False) -> Array:
        """Compute exact path-dependent TreeSHAP values.

        Parameters
        ----------
        X : array, data frame, sparse matrix or dict of shape (n_rows, n_columns)
            The features, with the columns of the fit.
        sparse_output : bool, default=False
            Whether to leave out the zeros, as of all columns that no tree tests. The result is then a
            `scipy.sparse.csr_array` of shape (n_rows, n_columns), or with several outputs a list of one for each.

        Returns
        -------
        array of shape (n_rows, n_columns) or (n_rows, n_columns, n_outputs)
            With `expected_value_`, a row's values sum to its raw score. The value of an `offset_column` is the offset
            itself.
        """
        FLAG.check("sparse_output", sparse_output)
        rows = self._encode_rows_for_shap(X)
        with rows.kernels.active():
            if sparse_output:
                by_output = sparse_shap_values(self.model_, rows)
                return by_output if len(by_output) > 1 else by_output[0]
            return rows.deliver(squeeze(shapley.shap_values(self.model_, rows)))

    def shap_interaction_values(self, X: Any, *, columns: Any = None) -> Array:
        """Compute exact path-dependent SHAP interaction values, in the form that shap and XGBoost give.

        Parameters
        ----------
        X : array, data frame, sparse matrix or dict of shape (n_rows, n_columns)
            The features, with the columns of the fit.
        columns : list of str or int, optional
            The names or positions of the columns to keep, in their order along both axes. No value depends on this
            choice. By default all are kept.

        Returns
        -------
        array of shape (n_rows, n_columns, n_columns) or (n_rows, n_columns, n_columns, n_outputs)
            A symmetric matrix for each row. The two entries of a pair each have half of its interaction, and the
            diagonal has the main effects. With all columns, a sum over either axis gives `shap_values`.
        """
        rows = self._encode_rows_for_shap(X)
        with rows.kernels.active():
            return rows.deliver(squeeze(interactions.interaction_values(self.model_, rows, columns)))

    def strongest_interactions(
        self, X: Any, top: int = 20, *, sample_weight: Any = None, output: int | None = None
    ) -> list[interactions.Interaction]:
        """Find the pairs of columns that interact most. This never holds a matrix for each row, so it suits any table.

        Parameters
        ----------
        X : array, data frame, sparse matrix or dict of shape (n_rows, n_columns)
            The rows to take the mean over, with the columns of the fit.
        top : int, default=20
            The most pairs to give.
        sample_weight : array-like of shape (n_rows,), optional
            The weights of the rows in that mean.
        output : int, optional
            Of several classes or outputs, the position of the one to go by. By default their strengths are added.

        Returns
        -------
        list of Interaction
            The strongest first, and none of strength zero. Each has the columns `first` and `second`, and their
            `strength`: the mean magnitude of the sum of their two entries in `shap_interaction_values`.
        """
        integer(1).check("top", top)
        (integer(0, self.model_.n_outputs - 1) | NONE).check("output", output)
        rows = self._encode_rows_for_shap(X)
        with rows.kernels.active():
            return interactions.strongest_interactions(self.model_, rows, top, sample_weight, output)

    def explain(self, X: Any) -> Any:
        """Compute the SHAP values for the shap library's plots. This needs the `shap` extra.

        Parameters
        ----------
        X : array, data frame, sparse matrix or dict of shape (n_rows, n_columns)
            The features, with the columns of the fit.

        Returns
        -------
        shap.Explanation
            The values, with the rows' labels and dates for display.
        """
        with needing_extra("shap"):
            from gpuboost.explain.for_shap import explanation

        return explanation(self.model_, read_request(X, self.model_.schema), to_host(self.shap_values(X)))

    # Export

    def encode(self, X: Any) -> HostArray:
        """Give rows the form that the exports read.

        Parameters
        ----------
        X : array, data frame, sparse matrix or dict of shape (n_rows, n_columns)
            The features, with the columns of the fit.

        Returns
        -------
        ndarray of float64, of shape (n_rows, n_features)
            Dates are seconds, and missing numbers are NaN. A column of labels may give several. An `offset_column`
            follows the features. A number within 1e-35 of zero, which LightGBM takes for zero, is moved just beyond
            that if a split parts it from zero.
        """
        encoded = self._encode_rows(X, devices.encoding_kernels)
        matrix = encoded.matrix
        blocks = [flush(to_host(matrix.read(rows))) for _, rows, _ in row_blocks([matrix], ENCODING_BLOCK_CELLS)]
        features = np.concatenate([np.empty((0, matrix.shape[1])), *blocks], dtype=np.float64)
        move_out_of_zone(features, self.model_.forest)
        return features if encoded.offset is None else np.column_stack([features, encoded.offset])

    def to_lightgbm(self) -> Any:
        """Export the model to LightGBM, and so to every tool that reads its format. This needs the `lightgbm` extra.

        Returns
        -------
        lightgbm.Booster
            It reads what `encode` gives.

        Raises
        ------
        ValueError
            If the format cannot express the model, as with an `offset_column` or several quantiles.
        """
        with needing_extra("lightgbm"):
            from gpuboost.export.to_lightgbm import to_lightgbm

        return to_lightgbm(self.model_)

    def to_onnx(self, *, inputs: str = "matrix") -> Any:
        """Export the model to ONNX. This needs the `onnx` extra.

        Parameters
        ----------
        inputs : {"matrix", "columns"}, default="matrix"
            The graph takes either the one input "X", as `encode` gives it, or an input for each column, under its name
            and with its labels as they are.

        Returns
        -------
        onnx.ModelProto
            A graph with the outputs "prediction" and the raw "score", and under the normal loss "std". With
            `inputs="columns"`, a classifier's also has the predicted "label".
        """
        one_of("matrix", "columns").check("inputs", inputs)
        with needing_extra("onnx"):
            from gpuboost.export.to_onnx import to_onnx, to_onnx_of_columns

        return to_onnx(self.model_) if inputs == "matrix" else to_onnx_of_columns(self.model_)

    def to_treelite(self) -> Any:
        """Export the model to Treelite. This needs the `treelite` extra.

        Returns
        -------
        treelite.Model
            It reads what `encode` gives.
        """
        with needing_extra("treelite"):
            from gpuboost.export.to_treelite import to_treelite

        return to_treelite(self.model_)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model in a format that holds no code. `gpuboost.load` reads it, in every later release too.

        Parameters
        ----------
        path : str or path-like
            The file is written beside it and then renamed, so the path never holds half a file.
        """
        result = self._result()
        self._check_parameters()  # With a wrong value the file would not load.
        save_estimator(self, result, path)


class BaseBoosting(BaseEnsemble, BoostingParameters):
    def _check_parameters(self) -> None:
        check_parameters(self, self._make_task())

    def _train(self, sources: Sequence[Source]) -> FitResult:
        start = self.fit_result_ if self.warm_start and self.__sklearn_is_fitted__() else None
        return fit_sources(self, self._make_task(), sources, start)

    @property
    def history_(self) -> History:
        """Each metric's values for every round that was run, as {part: {metric: array}}."""
        return self._result().history

    @property
    def best_score_(self) -> float:
        """The first metric on held-out rows, with the sign by which higher is better."""
        best_score = self._result().best_score
        if best_score is None:
            raise AttributeError(NO_BEST_SCORE)
        return best_score

    @property
    def members_(self) -> list[dict[str, Any]]:
        """The weight and the parameters of each model that a search combined into this one, if it did."""
        return list(self._result().members)
