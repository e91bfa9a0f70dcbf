"""Bagging and random forests."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from gpuboost.array_types import Array, HostArray
from gpuboost.data.batches import Batch
from gpuboost.data.sources import Source
from gpuboost.engine.result import FitResult
from gpuboost.engine.training_data import Objective
from gpuboost.estimators.base import BaseEnsemble
from gpuboost.estimators.classifier import Classification, ClassWeight, accuracy, classes_of
from gpuboost.estimators.forest_fitting import FOREST_RULES, ForestParameters, fit_forest
from gpuboost.estimators.forest_text import FOREST_TEXT
from gpuboost.estimators.intervals import predict_interval
from gpuboost.estimators.parameter_text import documented
from gpuboost.estimators.regressor import Regression, r2
from gpuboost.estimators.sklearn_bases import ClassifierMixin, RegressorMixin
from gpuboost.estimators.task import Task
from gpuboost.estimators.wrong_names import wrong_values
from gpuboost.losses.averaging import ClassShares, TargetMeans
from gpuboost.model.model import MULTILABEL

HOW_TO_LEAVE_ROWS_OUT = "Fit the forest with bootstrap=True or max_samples, and let the fit finish."


class ForestClassification(Classification):
    def objective_for(self, classes: HostArray) -> Objective:
        return Objective(self.name, ClassShares(len(classes)), classes)


class BaseForest(BaseEnsemble, ForestParameters):
    def _check_parameters(self) -> None:
        if problems := wrong_values(self, FOREST_RULES):
            raise ValueError("\n".join(problems))

    def _train(self, sources: Sequence[Source]) -> FitResult:
        self._check_parameters()
        return fit_forest(self, self._make_task(), sources)

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Grow the trees.

        Parameters
        ----------
        X : array, data frame, sparse matrix or dict of shape (n_rows, n_columns)
            The features. Text, categories, dates and missing values are taken as they are.
        y : array-like of shape (n_rows,) or (n_rows, n_outputs)
            The targets, the class labels, or a 0/1 matrix. Each column gets its own trees, which leave out the rows
            whose entry in it is missing.
        sample_weight : array-like of shape (n_rows,), optional
            Each row's weight in the splits and leaves, which must not be negative. It does not change the draws.

        Returns
        -------
        self
            After an error the estimator is as it was before. After Ctrl-C it is the mean of the finished trees.
        """
        return self._fit_sources([Source([Batch(X, y, sample_weight)])])

    def fit_batches(self, batches: Any) -> Self:
        """Grow the trees from rows that come in batches. The model is that of one `fit` to all of them.

        Only the bins and a few numbers for each row are kept in memory, besides the trees.

        Parameters
        ----------
        batches : list, or function that returns an iterator
            Each batch is (X, y), (X, y, sample_weight), or a dict with those keys. They are read several times, and
            must give the same rows each time.

        Returns
        -------
        self
            After an error the estimator is as it was before. After Ctrl-C it is the mean of the finished trees.
        """
        return self._fit_batches(batches, validation=None)

    @property
    def oob_score_(self) -> float:
        """The score of the out-of-bag predictions."""
        score = self._result().out_of_bag_score
        if score is None:
            raise AttributeError(f"This forest has no oob_score_. {HOW_TO_LEAVE_ROWS_OUT}")
        return score

    @property
    def oob_prediction_(self) -> HostArray:
        """Each training row's prediction, or its probabilities, by the trees that have left it out."""
        result = self._result()
        if result.out_of_bag_predictions is not None:
            return result.out_of_bag_predictions
        if result.out_of_bag_score is not None:
            raise AttributeError("A saved model keeps no rows, so a loaded one has oob_score_ but no oob_prediction_.")
        raise AttributeError(f"This forest has no oob_prediction_. {HOW_TO_LEAVE_ROWS_OUT}")


@documented(**FOREST_TEXT)
@dataclass(kw_only=True, eq=False, repr=False)
class ForestRegressor(RegressorMixin, BaseForest):
    """A random forest of regression trees, equal bit for bit on every device. With all columns it is bagging.

    Parameters
    ----------
    {parameters}

    Attributes
    ----------
    {attributes}

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from gpuboost import ForestRegressor
    >>> X, y = load_diabetes(return_X_y=True)
    >>> model = ForestRegressor(n_estimators=20).fit(X, y)
    >>> model.oob_prediction_.shape
    (442,)
    """

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def _make_task(self) -> Task:
        return Regression(TargetMeans(), quantile=None)

    def predict(self, X: Any) -> Array:
        """Predict the targets, as the mean over the trees.

        Parameters
        ----------
        X : array, data frame, sparse matrix or dict of shape (n_rows, n_columns)
            The features, with the columns of the fit.

        Returns
        -------
        array of float64, of shape (n_rows,) or (n_rows, n_targets)
            It is in the library and on the device of `X` if that is an array, and else in NumPy.
        """
        return self._predict(X, self.model_.predictions)

    def predict_interval(self, X: Any, coverage: float = 0.9) -> Array:
        """Predict a range for each target, from the errors of the out-of-bag predictions.

        Parameters
        ----------
        X : array, data frame, sparse matrix or dict of shape (n_rows, n_columns)
            The features, with the columns of the fit.
        coverage : float, default=0.9
            The share of new rows that are to lie within their intervals, ends included, or after a weighted fit the
            share of their weight. Half of the others are to lie on either side.

        Returns
        -------
        array of float64, of shape (n_rows, 2) or (n_rows, n_targets, 2)
            The lower and the upper bounds, where `predict` puts its result. If the training rows are too few for the
            coverage, they are infinite, and a warning says so.

        Raises
        ------
        ValueError
            If the trees have left no rows out.
        """
        return predict_interval(self, X, coverage, offset=None, remedy=HOW_TO_LEAVE_ROWS_OUT)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Compute the coefficient of determination, R².

        Parameters
        ----------
        X : array, data frame, sparse matrix or dict of shape (n_rows, n_columns)
            The features, with the columns of the fit.
        y : array-like of shape (n_rows,) or (n_rows, n_targets)
            The targets.
        sample_weight : array-like of shape (n_rows,), optional
            Each row's weight, which must not be negative.

        Returns
        -------
        float
            With several targets, it is the mean of theirs.
        """
        return self._score(r2, self.predict(X), y, sample_weight, offset=None)


@documented(**FOREST_TEXT)
@dataclass(kw_only=True, eq=False, repr=False)
class ForestClassifier(ClassifierMixin, BaseForest):
    """A random forest of classification trees, equal bit for bit on every device. With all columns it is bagging.

    Two classes grow one tree for each sample of rows. More grow one for each class, and a 0/1 matrix one for each
    label. A leaf holds its class's share of the leaf's rows, so raw scores and SHAP values are probabilities.

    Parameters
    ----------
    {parameters}

    Attributes
    ----------
    {attributes}

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from gpuboost import ForestClassifier
    >>> X, y = load_iris(return_X_y=True)
    >>> model = ForestClassifier(n_estimators=20).fit(X, y)
    >>> model.oob_score_ > 0.9
    True
    """

    max_features: float | int | str | None = "sqrt"
    class_weight: ClassWeight = None

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        tags.target_tags.multi_output = True
        return tags

    def _make_task(self) -> Task:
        return ForestClassification(ClassShares.name, self.class_weight)

    @property
    def classes_(self) -> HostArray:
        """The labels, sorted, or the positions of a 0/1 matrix's columns. Two columns each have their own 0 and 1."""
        return classes_of(self.model_)

    def predict_proba(self, X: Any) -> Array:
        """Predict each class's probability, as its mean share of the leaves that a row reaches.

        Parameters
        ----------
        X : array, data frame, sparse matrix or dict of shape (n_rows, n_columns)
            The features, with the columns of the fit.

        Returns
        -------
        array of float64, of shape (n_rows, n_classes or n_labels)
            In the order of `classes_`, and in the library and on the device of `X` if that is an array. Over two
            classes have trees of their own, so their shares are divided by their sum.
        """
        return self._predict(X, self.model_.predictions)

    def predict(self, X: Any) -> Array:
        """Predict the likeliest class.

        Parameters
        ----------
        X : array, data frame, sparse matrix or dict of shape (n_rows, n_columns)
            The features, with the columns of the fit.

        Returns
        -------
        array of shape (n_rows,) or (n_rows, n_labels)
            The labels, or a 0/1 matrix: numbers in the library and on the device of `X`, and others in NumPy.
        """
        model = self.model_
        if model.task == MULTILABEL:
            return self._predict(X, model.likely_labels)
        return model.labels_of(self._predict(X, model.likeliest_classes))

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Compute the accuracy.

        Parameters
        ----------
        X : array, data frame, sparse matrix or dict of shape (n_rows, n_columns)
            The features, with the columns of the fit.
        y : array-like of shape (n_rows,), or array-like or sparse matrix of shape (n_rows, n_labels)
            The class labels, or a 0/1 matrix.
        sample_weight : array-like of shape (n_rows,), optional
            Each row's weight, which must not be negative.

        Returns
        -------
        float
            The weighted share of the rows that are predicted right, in all labels that are not missing.
        """
        return self._score(accuracy, self.predict(X), y, sample_weight, offset=None)
