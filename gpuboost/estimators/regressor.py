"""Boosting for numeric targets."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from sklearn.metrics import r2_score

from gpuboost.array_types import Array, HostArray
from gpuboost.communicator import Communicator
from gpuboost.data.batches import Batch
from gpuboost.data.checks import as_finite_floats
from gpuboost.data.target_matrix import as_target, has_gaps, refuse_entries, refuse_too_many, require_columns
from gpuboost.data.targets import Targets
from gpuboost.engine.evidence import Evidence
from gpuboost.engine.matching import FoldScores
from gpuboost.engine.metric_names import DEVIANCE, REGRESSION_METRICS, REGRESSION_SPELLINGS
from gpuboost.engine.metrics import Metric
from gpuboost.engine.training_data import Objective
from gpuboost.estimators.base import BaseBoosting
from gpuboost.estimators.intervals import predict_interval
from gpuboost.estimators.parameter_text import Text, documented
from gpuboost.estimators.parameters import takes_loss_parameters
from gpuboost.estimators.rules import FLAG, one_of
from gpuboost.estimators.several_targets import r2_with_gaps, strata_with_gaps
from gpuboost.estimators.sklearn_bases import RegressorMixin
from gpuboost.estimators.task import LOSS_OBJECT, Task
from gpuboost.losses import Gamma, Loss, Poisson, Quantile
from gpuboost.losses.classification import ClassLoss
from gpuboost.losses.links import LINKS
from gpuboost.losses.regression import NAMED_LOSSES
from gpuboost.model.model import Model

MISSING_KIND = 2  # in `Task.kinds`, beside the targets that are above zero and those that are not
LOSS_TEXT = Text(
    "str or gpuboost.losses.Loss",
    'One of "squared_error", "absolute_error", "huber", "quantile", "poisson", "gamma", "tweedie" and "normal", or a '
    "loss object.",
)
HOW_TO_HOLD_OUT = (
    "To get them, let a fit with n_estimators='auto' finish, pass X_val and y_val to fit, set early_stopping=True, or "
    "use BoostingRegressorCV. After a warm start only X_val and y_val serve. Of under ten rows, or of a constant y, "
    "a default fit holds none out."
)
UNCHECKED_SPREAD = (
    "This model's standard deviation has seen only the training residuals, and may be far too narrow. Held-out rows "
    "correct it: let a new fit to ten or more distinct rows finish, or pass as many as X_val and y_val."
)


@dataclass(frozen=True)
class Regression(Task):
    loss: str | Loss
    quantile: float | Sequence[float] | None
    calibrate_quantiles: bool = True

    name = "regression"
    loss_rule = one_of(*NAMED_LOSSES) | LOSS_OBJECT
    named_metrics = REGRESSION_METRICS

    def list_spellings(self) -> Mapping[str, Metric]:
        loss = self.make_loss() if self.loss_rule.accepts(self.loss) else None  # A wrong loss has its own complaint.
        if isinstance(loss, Poisson | Gamma):
            return REGRESSION_SPELLINGS | {f"mean_{loss.name}_deviance": DEVIANCE}
        return REGRESSION_SPELLINGS

    def make_loss(self) -> Loss:
        """The loss for a single target. It has several outputs only for several quantiles, or with a spread."""
        FLAG.check("calibrate_quantiles", self.calibrate_quantiles)
        if (self.quantile is not None) != (self.loss == "quantile"):
            raise ValueError("loss='quantile' and quantile, a number between 0 and 1 or a list of such, go together.")
        if self.quantile is not None:
            return Quantile(self.quantile)
        loss = NAMED_LOSSES[self.loss]() if isinstance(self.loss, str) else self.loss
        if isinstance(loss, ClassLoss):
            raise ValueError(f"The {loss.name} loss is for classes. Use it in a BoostingClassifier.")
        one_of(*LINKS).check(f"The link of {loss.name}", loss.link)
        return loss

    def evidence(self, trial: Sequence[FoldScores] = (), has_unseen_validation: bool = False) -> Evidence:
        return Evidence(bool(self.calibrate_quantiles), trial, has_unseen_validation)

    def read_target(self, batch: Batch, n_rows: int, suffix: str) -> HostArray:
        return as_target(batch.target, f"y{suffix}", n_rows)

    def choose_objective(self, target: HostArray, communicator: Communicator) -> Objective:
        loss = self.make_loss()
        if target.ndim == 2:
            if loss.prediction_link().sorts_outputs:
                raise ValueError(f"Several quantiles need a single target, but y has {target.shape[1]} columns.")
            loss = loss.for_targets(target.shape[1])
        refuse_too_many(loss.n_outputs)
        return Objective(self.name, loss)

    def continue_objective(self, model: Model) -> Objective:
        loss = self.make_loss().continuing(model.loss_parameters)
        has_several_targets = model.n_outputs > 1 and not model.link.shares_target
        if has_several_targets and loss.n_outputs == 1:
            loss = loss.for_targets(model.n_outputs)
        return Objective(self.name, loss)

    def encode_target(self, target: HostArray, objective: Objective, name: str) -> HostArray:
        loss = objective.loss
        has_several_targets = loss.n_outputs > 1 and not loss.prediction_link().shares_target
        require_columns(target, name, loss.n_outputs if has_several_targets else 1)
        if has_gaps(target):
            refuse_entries(target, np.isinf(target), f"{name} must be finite or missing", objective.output_names)
            for own in Targets(target, None).by_column():
                if own.n_rows:
                    loss.check_target(own.target, name)
            return target
        floats = as_finite_floats(target, name)
        loss.check_target(floats, name)
        return floats

    def strata(self, target: HostArray) -> HostArray:
        return strata_with_gaps(target) if has_gaps(target) else super().strata(target)

    def kinds(self, target: HostArray) -> HostArray:
        if target.ndim == 1:
            return super().kinds(target)
        return np.where(np.isnan(target), np.uint8(MISSING_KIND), super().kinds(target))


def r2(y: HostArray, predicted: HostArray, sample_weight: HostArray | None) -> float:
    if has_gaps(y):
        return r2_with_gaps(y, predicted, sample_weight)
    return r2_score(y, predicted, sample_weight=sample_weight)


def as_pair(means_and_spreads: Array) -> tuple[Array, Array]:
    return means_and_spreads[0, :], means_and_spreads[1, :]


@documented(loss=LOSS_TEXT)
@takes_loss_parameters
@dataclass(kw_only=True, eq=False, repr=False)
class BoostingRegressor(RegressorMixin, BaseBoosting):
    """Gradient-boosted regression trees, equal bit for bit on every device.

    Parameters
    ----------
    {parameters}

    Attributes
    ----------
    {attributes}

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from gpuboost import BoostingRegressor
    >>> X, y = load_diabetes(return_X_y=True)
    >>> model = BoostingRegressor(n_estimators=20).fit(X, y)
    >>> model.predict(X).shape
    (442,)
    """

    loss: str | Loss = "squared_error"
    quantile: float | Sequence[float] | None = None
    calibrate_quantiles: bool = True

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def _make_task(self) -> Task:
        return Regression(self.loss, self.quantile, self.calibrate_quantiles)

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
        y : array-like of shape (n_rows,) or (n_rows, n_targets)
            The targets. Each column gets its own trees, which leave out the rows whose entry in it is missing.
        sample_weight : array-like of shape (n_rows,), optional
            Each row's weight, which must not be negative.
        offset : array-like of shape (n_rows,), optional
            Added to each row's raw score. Under a log link, pass the logarithm of the exposure.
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

    def predict(
        self, X: Any, *, offset: Any = None, n_estimators: int | None = None, return_std: bool = False
    ) -> Array:
        """Predict the targets.

        Parameters
        ----------
        X : array, data frame, sparse matrix or dict of shape (n_rows, n_columns)
            The features, with the columns of the fit.
        offset : array-like of shape (n_rows,), optional
            Added to each row's raw score.
        n_estimators : int, optional
            Use only so many of the first rounds.
        return_std : bool, default=False
            Whether to give each row's standard deviation too. It needs ``loss="normal"``.

        Returns
        -------
        prediction : array of float64, of shape (n_rows,) or (n_rows, n_outputs)
            It is in the library and on the device of `X` if that is an array, and else in NumPy. Under the normal
            loss it is the mean, of shape (n_rows,).
        std : array of float64, of shape (n_rows,)
            Only with `return_std`.
        """
        if self._wants_std(return_std):
            return as_pair(self._predict(X, self.model_.means_and_spreads, offset, n_estimators))
        return self._predict(X, self.model_.predictions, offset, n_estimators)

    def predict_interval(self, X: Any, coverage: float = 0.9, *, offset: Any = None) -> Array:
        """Predict a range for each target, from the errors that the fit has seen on held-out rows.

        Those are the rows of a default fit's trial, of a search's folds, or the validation rows.

        Parameters
        ----------
        X : array, data frame, sparse matrix or dict of shape (n_rows, n_columns)
            The features, with the columns of the fit.
        coverage : float, default=0.9
            The share of new rows that are to lie within their intervals, ends included, or after a weighted fit the
            share of their weight. At most half of the others are to lie on either side.
        offset : array-like of shape (n_rows,), optional
            Added to each row's raw score.

        Returns
        -------
        array of float64, of shape (n_rows, 2) or (n_rows, n_targets, 2)
            The lower and the upper bounds, where `predict` puts its result. If the held-out rows are too few for the
            coverage, they are the ends of the link's range, and a warning says so.

        Raises
        ------
        ValueError
            If the fit had no held-out rows.
        """
        return predict_interval(self, X, coverage, offset, HOW_TO_HOLD_OUT)

    def staged_predict(self, X: Any, *, offset: Any = None, return_std: bool = False) -> Iterator[Array]:
        """Predict the targets after each round.

        Parameters
        ----------
        X : array, data frame, sparse matrix or dict of shape (n_rows, n_columns)
            The features, with the columns of the fit.
        offset : array-like of shape (n_rows,), optional
            Added to each row's raw score.
        return_std : bool, default=False
            As for `predict`.

        Yields
        ------
        array of float64, or a pair of them
            What `predict` gives with one round, with two, and so on.
        """
        if self._wants_std(return_std):
            return map(as_pair, self._staged_predict(X, self.model_.means_and_spreads, offset))
        return self._staged_predict(X, self.model_.predictions, offset)

    def _wants_std(self, return_std: bool) -> bool:
        FLAG.check("return_std", return_std)
        if not return_std:
            return False
        model = self.model_
        if not model.link.has_spread:
            raise ValueError(
                f"return_std needs loss='normal', but the model has the {model.loss_name} loss. "
                "For a range around the predictions of any loss, use predict_interval."
            )
        if not model.has_taught_spread and not model.is_shifted:
            warnings.warn(UNCHECKED_SPREAD, UserWarning, stacklevel=4)  # past the method, and its wrapper
        return True

    def score(self, X: Any, y: Any, sample_weight: Any = None, *, offset: Any = None) -> float:
        """Compute the coefficient of determination, R².

        Parameters
        ----------
        X : array, data frame, sparse matrix or dict of shape (n_rows, n_columns)
            The features, with the columns of the fit.
        y : array-like of shape (n_rows,) or (n_rows, n_targets)
            The targets.
        sample_weight : array-like of shape (n_rows,), optional
            Each row's weight, which must not be negative.
        offset : array-like of shape (n_rows,), optional
            Added to each row's raw score.

        Returns
        -------
        float
            With several quantiles, it is that of the one nearest the median.
        """
        predicted = self.predict(X, offset=offset)
        levels = np.array(self.model_.quantiles)
        if len(levels) > 1:
            nearest_to_median = int(np.abs(levels - 0.5).argmin())
            predicted = predicted[:, nearest_to_median]
        return self._score(r2, predicted, y, sample_weight, offset)
