"""Boosting for class labels."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from sklearn.metrics import accuracy_score

from gpuboost.array_types import Array, HostArray
from gpuboost.communicator import Communicator
from gpuboost.data.batches import Batch
from gpuboost.data.dataset import Dataset
from gpuboost.data.integers import concatenate_exactly
from gpuboost.data.target_matrix import as_target, require_columns
from gpuboost.data.targets import Targets
from gpuboost.engine.label_metrics import CLASSES_OF_A_LABEL, for_several_labels
from gpuboost.engine.metric_names import CLASSIFICATION_METRICS, CLASSIFICATION_SPELLINGS
from gpuboost.engine.metrics import Metric
from gpuboost.engine.training_data import Objective
from gpuboost.estimators import multilabel
from gpuboost.estimators.base import BaseBoosting
from gpuboost.estimators.labels import distinct_labels, encode_labels, find_classes, weigh_classes
from gpuboost.estimators.parameter_text import Text, documented
from gpuboost.estimators.parameters import takes_loss_parameters
from gpuboost.estimators.rules import one_of
from gpuboost.estimators.sklearn_bases import ClassifierMixin
from gpuboost.estimators.task import LOSS_OBJECT, Task
from gpuboost.losses import Loss
from gpuboost.losses.classification import Exponential, Logistic, OwnClassLoss, Softmax
from gpuboost.model.model import MULTILABEL, Model

ClassWeight = Mapping[Any, float] | Sequence[Mapping[Any, float]] | str | None

LOSS_TEXT = Text(
    '"log_loss", "damped_log_loss", "exponential" or gpuboost.losses.Loss',
    "The log loss gives logistic or softmax probabilities. With over two classes, the damped one takes XGBoost's "
    "shorter steps. The exponential loss is AdaBoost's. An object is `Focal`, or your own with a logit link.",
)


@dataclass(frozen=True)
class Classification(Task):
    loss: str | Loss
    class_weight: ClassWeight

    name = "classification"
    loss_rule = one_of("log_loss", "damped_log_loss", "exponential") | LOSS_OBJECT
    named_metrics = CLASSIFICATION_METRICS

    def list_spellings(self) -> Mapping[str, Metric]:
        return CLASSIFICATION_SPELLINGS

    def loss_of_two_classes(self) -> Logistic:
        if isinstance(self.loss, str):
            return Exponential() if self.loss == "exponential" else Logistic()
        if isinstance(self.loss, Logistic):
            return self.loss
        if self.loss.link != "logit":
            raise ValueError(
                f"A classifier needs a loss whose score is the log-odds, but {self.loss.name} has the link "
                f"{self.loss.link!r}. A loss of your own says so by link = 'logit' in its class."
            )
        return OwnClassLoss(self.loss)

    def objective_for(self, classes: HostArray) -> Objective:
        loss = self.loss_of_two_classes()
        if len(classes) == 2:
            return Objective(self.name, loss, classes)
        if self.loss not in ("log_loss", "damped_log_loss"):
            raise ValueError(
                f"loss={self.loss!r} needs two classes, but y has {len(classes)}. Only the log loss has a softmax "
                "form. To learn each class against the rest, give y as a 0/1 matrix with a column for each."
            )
        return Objective(self.name, Softmax(len(classes), is_damped=self.loss == "damped_log_loss"), classes)

    def multilabel_objective(self, n_labels: int) -> Objective:
        return Objective(MULTILABEL, self.objective_for(CLASSES_OF_A_LABEL).loss.for_targets(n_labels))

    def read_target(self, batch: Batch, n_rows: int, suffix: str) -> HostArray:
        return as_target(batch.target, f"y{suffix}", n_rows)

    def choose_objective(self, target: HostArray, communicator: Communicator) -> Objective:
        if target.ndim == 2:
            return self.multilabel_objective(target.shape[1])
        labels_by_worker = communicator.allgather(distinct_labels(target, "y"))
        return self.objective_for(find_classes(concatenate_exactly(labels_by_worker)))

    def continue_objective(self, model: Model) -> Objective:
        if model.classes is None:
            return self.multilabel_objective(model.n_outputs)
        return self.objective_for(model.classes)

    def encode_target(self, target: HostArray, objective: Objective, name: str) -> HostArray:
        if objective.classes is None:
            encoded = multilabel.encode_label_matrix(target, objective, name)
        else:
            require_columns(target, name, 1)
            encoded = encode_labels(target, objective.classes, name)
        if objective.loss.is_users_own:
            for own in Targets(encoded, None).by_column():
                objective.loss.check_target(own.target.astype(np.float64), name)
        return encoded

    def weigh(self, parts: Sequence[Dataset], objective: Objective) -> Sequence[Dataset]:
        if self.class_weight is None:
            return parts
        if objective.classes is None:
            return multilabel.with_label_weights(parts, self.class_weight)
        factor_of_class = weigh_classes(self.class_weight, objective.classes, parts[0].targets)
        return [replace(part, targets=part.targets.weighted_by_class(factor_of_class)) for part in parts]

    def strata(self, target: HostArray) -> HostArray:
        return target if target.ndim == 1 else multilabel.label_strata(target)

    def kinds(self, target: HostArray) -> HostArray:
        return target[:, None] if target.ndim == 1 else multilabel.label_kinds(target)

    def make_metrics(self, given: Any, objective: Objective, deciding_rows: Targets | None) -> list[Metric]:
        metrics = super().make_metrics(given, objective, deciding_rows)
        return list(map(for_several_labels, metrics)) if objective.task == MULTILABEL else metrics


def classes_of(model: Model) -> HostArray:
    """For a 0/1 matrix, scikit-learn expects the positions of its columns."""
    if model.classes is not None:
        return model.classes
    if model.n_outputs == 2:  # Its scorers would take two positions for two classes, and drop the first label.
        return np.array([CLASSES_OF_A_LABEL, CLASSES_OF_A_LABEL])
    return np.arange(model.n_outputs)


def accuracy(y: HostArray, predicted: HostArray, sample_weight: HostArray | None) -> float:
    if predicted.ndim == 2:
        return multilabel.subset_accuracy(y, predicted, sample_weight)
    # scikit-learn refuses labels that are objects other than text, and compares some integer types as floats.
    has_objects = y.dtype == object and not isinstance(y[0], str) and not isinstance(predicted[0], str)
    are_integers = y.dtype.kind in "iu" and isinstance(predicted[0], int | np.integer)
    if y.ndim == 1 and (has_objects or are_integers):
        return float(np.average(y == predicted, weights=sample_weight))
    return accuracy_score(y, predicted, sample_weight=sample_weight)


@documented(loss=LOSS_TEXT)
@takes_loss_parameters
@dataclass(kw_only=True, eq=False, repr=False)
class BoostingClassifier(ClassifierMixin, BaseBoosting):
    """Gradient-boosted classification trees, equal bit for bit on every device.

    Two classes grow one tree a round. More grow one for each class, and a 0/1 matrix one for each label.

    Parameters
    ----------
    {parameters}

    Attributes
    ----------
    {attributes}

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from gpuboost import BoostingClassifier
    >>> X, y = load_iris(return_X_y=True)
    >>> model = BoostingClassifier(n_estimators=20).fit(X, y)
    >>> model.predict_proba(X).shape
    (150, 3)
    """

    loss: str | Loss = "log_loss"
    class_weight: ClassWeight = None

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        tags.target_tags.multi_output = True
        return tags

    def _make_task(self) -> Task:
        return Classification(self.loss, self.class_weight)

    @property
    def classes_(self) -> HostArray:
        """The labels, sorted, or the positions of a 0/1 matrix's columns. Two columns each have their own 0 and 1."""
        return classes_of(self.model_)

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
        """Grow the trees.

        Parameters
        ----------
        X : array, data frame, sparse matrix or dict of shape (n_rows, n_columns)
            The features. Text, categories, dates and missing values are taken as they are.
        y : array-like of shape (n_rows,), or array-like or sparse matrix of shape (n_rows, n_labels)
            The class labels, or a 0/1 matrix. A missing entry of that leaves its row out for that label.
        sample_weight : array-like of shape (n_rows,), optional
            Each row's weight, which must not be negative.
        offset : array-like of shape (n_rows,), optional
            Added to each row's raw score. It needs two classes, or a 0/1 matrix.
        X_val, y_val, sample_weight_val, offset_val : optional
            The same for validation rows. Their metrics are tracked, and by default the fit stops early by them.

        Returns
        -------
        self
            After an error the estimator is as it was before. After Ctrl-C it holds the finished rounds.
        """
        return self._fit(Batch(X, y, sample_weight, offset), Batch(X_val, y_val, sample_weight_val, offset_val))

    def fit_batches(self, batches: Any, *, validation: Any = None) -> Self:
        """Grow the trees from rows that come in batches. The model is that of one `fit` to all of them.

        Only the bins and a few numbers for each row are kept in memory.

        Parameters
        ----------
        batches : list, or function that returns an iterator
            Each batch is (X, y), (X, y, sample_weight), or a dict with those keys and "offset". They are read several
            times, and must give the same rows each time.
        validation : list, or function that returns an iterator, optional
            The same for validation rows.

        Returns
        -------
        self
            After an error the estimator is as it was before. After Ctrl-C it holds the finished rounds.
        """
        return self._fit_batches(batches, validation)

    def decision_function(self, X: Any, *, offset: Any = None, n_estimators: int | None = None) -> Array:
        """Compute the raw scores.

        Parameters
        ----------
        X : array, data frame, sparse matrix or dict of shape (n_rows, n_columns)
            The features, with the columns of the fit.
        offset : array-like of shape (n_rows,), optional
            Added to each row's raw score.
        n_estimators : int, optional
            Use only so many of the first rounds.

        Returns
        -------
        array of float64, of shape (n_rows,) for two classes, and else (n_rows, n_classes or n_labels)
            Under the log loss, a score is the log-odds of the second of two classes, or of a label.
        """
        return self._predict(X, self.model_.raw_scores, offset, n_estimators)

    def predict_proba(self, X: Any, *, offset: Any = None, n_estimators: int | None = None) -> Array:
        """Predict each class's probability.

        Parameters
        ----------
        X : array, data frame, sparse matrix or dict of shape (n_rows, n_columns)
            The features, with the columns of the fit.
        offset : array-like of shape (n_rows,), optional
            Added to each row's raw score.
        n_estimators : int, optional
            Use only so many of the first rounds.

        Returns
        -------
        array of float64, of shape (n_rows, n_classes or n_labels)
            In the order of `classes_`, and in the library and on the device of `X` if that is an array.
        """
        return self._predict(X, self.model_.predictions, offset, n_estimators)

    def predict(self, X: Any, *, offset: Any = None, n_estimators: int | None = None) -> Array:
        """Predict the likeliest class.

        Parameters
        ----------
        X : array, data frame, sparse matrix or dict of shape (n_rows, n_columns)
            The features, with the columns of the fit.
        offset : array-like of shape (n_rows,), optional
            Added to each row's raw score.
        n_estimators : int, optional
            Use only so many of the first rounds.

        Returns
        -------
        array of shape (n_rows,) or (n_rows, n_labels)
            The labels, or a 0/1 matrix: numbers in the library and on the device of `X`, and others in NumPy.
        """
        model = self.model_
        if model.task == MULTILABEL:
            return self._predict(X, model.likely_labels, offset, n_estimators)
        return model.labels_of(self._predict(X, model.likeliest_classes, offset, n_estimators))

    def staged_predict(self, X: Any, *, offset: Any = None) -> Iterator[Array]:
        """Predict the likeliest class after each round.

        Parameters
        ----------
        X : array, data frame, sparse matrix or dict of shape (n_rows, n_columns)
            The features, with the columns of the fit.
        offset : array-like of shape (n_rows,), optional
            Added to each row's raw score.

        Yields
        ------
        array of shape (n_rows,) or (n_rows, n_labels)
            What `predict` gives with one round, with two, and so on.
        """
        model = self.model_
        if model.task == MULTILABEL:
            return self._staged_predict(X, model.likely_labels, offset)
        return map(model.labels_of, self._staged_predict(X, model.likeliest_classes, offset))

    def staged_predict_proba(self, X: Any, *, offset: Any = None) -> Iterator[Array]:
        """Predict each class's probability after each round.

        Parameters
        ----------
        X : array, data frame, sparse matrix or dict of shape (n_rows, n_columns)
            The features, with the columns of the fit.
        offset : array-like of shape (n_rows,), optional
            Added to each row's raw score.

        Yields
        ------
        array of float64, of shape (n_rows, n_classes or n_labels)
            What `predict_proba` gives with one round, with two, and so on.
        """
        return self._staged_predict(X, self.model_.predictions, offset)

    def score(self, X: Any, y: Any, sample_weight: Any = None, *, offset: Any = None) -> float:
        """Compute the accuracy.

        Parameters
        ----------
        X : array, data frame, sparse matrix or dict of shape (n_rows, n_columns)
            The features, with the columns of the fit.
        y : array-like of shape (n_rows,), or array-like or sparse matrix of shape (n_rows, n_labels)
            The class labels, or a 0/1 matrix.
        sample_weight : array-like of shape (n_rows,), optional
            Each row's weight, which must not be negative.
        offset : array-like of shape (n_rows,), optional
            Added to each row's raw score.

        Returns
        -------
        float
            The weighted share of the rows that are predicted right, in all labels that are not missing.
        """
        return self._score(accuracy, self.predict(X, offset=offset), y, sample_weight, offset)
