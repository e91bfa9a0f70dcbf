"""The cross-validating estimators. Each wraps a plain estimator, and once fitted delegates to its `best_estimator_`."""

import copy
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, Concatenate, Generic, ParamSpec, Self, TypeVar

from gpuboost.array_types import HostArray
from gpuboost.data.batches import Batch
from gpuboost.engine.progress import shows_progress
from gpuboost.engine.result import FitResult, History
from gpuboost.estimators import classifier, regressor
from gpuboost.estimators.base import BaseBoosting, not_fitted
from gpuboost.estimators.classifier import BoostingClassifier, ClassWeight
from gpuboost.estimators.cross_validation import CrossValidation, Curve, SearchResult
from gpuboost.estimators.cv_results import tabulate
from gpuboost.estimators.fitting import check_parameters
from gpuboost.estimators.parameter_text import PARAMETER_TEXT, Text, documented
from gpuboost.estimators.parameters import BoostingParameters, placement_of, takes_loss_parameters
from gpuboost.estimators.recording import record_of
from gpuboost.estimators.regressor import BoostingRegressor
from gpuboost.estimators.sklearn_bases import ClassifierMixin, RegressorMixin
from gpuboost.explain.page import Summary
from gpuboost.kernels.interrupts import holding_signals, undisturbed_clean_up
from gpuboost.kernels.notice import announcing_compilation
from gpuboost.losses import Loss
from gpuboost.model.model import Model

Plain = TypeVar("Plain", bound=BaseBoosting)
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# A search takes all of the plain estimator's parameters, so that one's `get_params` can make the other.
SEARCH_TEXT = {
    "n_estimators": Text(
        PARAMETER_TEXT["n_estimators"].allowed,
        'The most rounds of each candidate. `"auto"` is 10,000 in a grid, and else the most of a default fit.',
    ),
    "early_stopping": Text("bool or None", "`False` runs all rounds of every candidate before the best is chosen."),
    "warm_start": Text("False", "A search cannot add to a model."),
    "checkpoint": Text("None", "A search cannot be resumed."),
}


def delegate(method: Callable[Concatenate[Any, Arguments], Result]) -> Callable[Concatenate[Any, Arguments], Result]:
    """A search's method that calls a plain estimator's on `best_estimator_`, with its signature and docstring."""

    @functools.wraps(method)
    def call_on_best(search: Any, /, *arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        return method(search._best(), *arguments, **options)

    return call_on_best


@dataclass(kw_only=True, eq=False, repr=False)
class BaseSearch(BoostingParameters, Generic[Plain]):
    param_grid: Any = None
    cv: Any = 5

    _plain_class: ClassVar[type[Any]]

    def _make_plain(self, **changes: Any) -> Plain:
        """An unfitted plain estimator with this one's parameters."""
        parameters = {field.name: getattr(self, field.name) for field in fields(self._plain_class)}
        return self._plain_class(**parameters | changes)

    def _wrap(self, result: FitResult, found: SearchResult, **changes: Any) -> Plain:
        searched = {"n_estimators"}.union(*(trial.candidate.changes for trial in found.trials))
        record = record_of(result, self, searched)
        record = record._replace(n_candidates=len(found.trials), n_folds=len(found.fold_results))
        estimator = self._make_plain(**changes)
        estimator.fit_result_ = replace(result, record=record)
        return estimator

    def fit(self, X: Any, y: Any, sample_weight: Any = None, *, groups: Any = None, offset: Any = None) -> Self:
        """Try each candidate on each fold, and refit the chosen ones on all rows.

        Parameters
        ----------
        X : array, data frame, sparse matrix or dict of shape (n_rows, n_columns)
            The features. Text, categories, dates and missing values are taken as they are.
        y : array-like
            The targets or labels, as for the plain estimator.
        sample_weight : array-like of shape (n_rows,), optional
            Each row's weight, which must not be negative.
        groups : array-like of shape (n_rows,), optional
            Each row's group, for the splitter. A number of folds then keeps each group within one fold.
        offset : array-like of shape (n_rows,), optional
            Added to each row's raw score.

        Returns
        -------
        self
            After an error or Ctrl-C the search is as it was before.
        """
        task = self._make_plain()._make_task()
        check_parameters(self, task)
        if self.warm_start or self.checkpoint is not None:
            raise ValueError("Cross-validation cannot use warm_start or checkpoint, which are for one fit.")
        with undisturbed_clean_up(), announcing_compilation(shows_progress(self.verbose)):
            batch = Batch(X, y, sample_weight, offset)
            found = CrossValidation(self, task, batch, self.param_grid).run(self.cv, groups)

        cv_results = tabulate(found)
        fold_params = found.best_params | {"n_estimators": found.trials[found.best_index].n_rounds}
        # With these, fitting `best_estimator_` anew gives the best candidate's model again.
        to_refit = {"random_state": found.refitted.parameters["random_state"], "early_stopping": False, "callbacks": ()}
        fold_estimators = [self._wrap(each, found, **fold_params) for each in found.fold_results]
        with holding_signals():
            self.best_estimator_: Plain = self._wrap(found.refitted, found, **to_refit | found.best_params)
            self.fold_estimators_: list[Plain] = fold_estimators
            self.best_params_: dict[str, Any] = found.best_params
            self.best_index_: int = found.best_index
            self.best_score_: float = self.best_estimator_.best_score_
            self.cv_results_: dict[str, HostArray] = cv_results
            self.cv_curves_: list[Curve] = [trial.curve for trial in found.trials]
            self.oof_prediction_: HostArray = found.out_of_fold
        return self

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "best_estimator_")

    def _best(self) -> Plain:
        """`best_estimator_`, working where this search's parameters now say."""
        if not self.__sklearn_is_fitted__():
            raise not_fitted(self)
        placement = placement_of(self)
        if placement == placement_of(self.best_estimator_):
            return self.best_estimator_
        return copy.copy(self.best_estimator_).set_params(**placement._asdict())

    def summary(self) -> Summary:
        """Describe the search and its refitted model on one page. It needs no data.

        Returns
        -------
        Summary
            That of `best_estimator_`. `print` and `repr` give it as text, and a notebook shows it as HTML.
        """
        return replace(self._best().summary(), title=type(self).__name__)

    predict_batches = delegate(BaseBoosting.predict_batches)
    apply = delegate(BaseBoosting.apply)
    partial_dependence = delegate(BaseBoosting.partial_dependence)
    coordinate_functions = delegate(BaseBoosting.coordinate_functions)
    tree_table = delegate(BaseBoosting.tree_table)
    shap_values = delegate(BaseBoosting.shap_values)
    shap_interaction_values = delegate(BaseBoosting.shap_interaction_values)
    strongest_interactions = delegate(BaseBoosting.strongest_interactions)
    explain = delegate(BaseBoosting.explain)
    encode = delegate(BaseBoosting.encode)
    to_lightgbm = delegate(BaseBoosting.to_lightgbm)
    to_onnx = delegate(BaseBoosting.to_onnx)
    to_treelite = delegate(BaseBoosting.to_treelite)
    save = delegate(BaseBoosting.save)

    @property
    def model_(self) -> Model:
        """That of `best_estimator_`."""
        return self._best().model_

    @property
    def history_(self) -> History:
        """That of `best_estimator_`."""
        return self._best().history_

    @property
    def parameters_(self) -> dict[str, Any]:
        """That of `best_estimator_`."""
        return self._best().parameters_

    @property
    def members_(self) -> list[dict[str, Any]]:
        """That of `best_estimator_`."""
        return self._best().members_

    @property
    def device_(self) -> str:
        """That of `best_estimator_`."""
        return self._best().device_

    @property
    def kernels_(self) -> str:
        """That of `best_estimator_`."""
        return self._best().kernels_

    @property
    def n_estimators_(self) -> int:
        """That of `best_estimator_`."""
        return self._best().n_estimators_

    @property
    def n_features_in_(self) -> int:
        """That of `best_estimator_`."""
        return self._best().n_features_in_

    @property
    def feature_names_in_(self) -> HostArray:
        """That of `best_estimator_`."""
        return self._best().feature_names_in_

    @property
    def fingerprint_(self) -> str:
        """That of `best_estimator_`."""
        return self._best().fingerprint_

    @property
    def feature_importances_(self) -> HostArray:
        """That of `best_estimator_`."""
        return self._best().feature_importances_

    @property
    def expected_value_(self) -> HostArray | float:
        """That of `best_estimator_`."""
        return self._best().expected_value_


@documented(loss=regressor.LOSS_TEXT, **SEARCH_TEXT)
@takes_loss_parameters
@dataclass(kw_only=True, eq=False, repr=False)
class BoostingRegressorCV(RegressorMixin, BaseSearch[BoostingRegressor]):
    """A `BoostingRegressor` that is chosen by cross-validation.

    Without a `param_grid` it tries a small portfolio, and combines the members by their held-out predictions into one
    model. With one, it picks the best candidate. Each candidate's rounds are chosen too.

    Parameters
    ----------
    {parameters}

    Attributes
    ----------
    best_params_ : dict
        The best single candidate, with its rounds, its rate and all else that the plain estimator needs to fit it.
    best_index_ : int
        That candidate's place in `cv_results_` and `cv_curves_`.
    best_score_ : float
        The first metric of `fold_estimators_` on their held-out rows, as the mean over the folds. Higher is better, so
        a loss has its sign turned.
    cv_results_ : dict of ndarray
        A table of the candidates, with scikit-learn's keys, `n_estimators`, and each one's `weight` in the model.
        Higher scores are better.
    best_estimator_ : BoostingRegressor
        The model that was refitted on all rows. The search's methods and its other attributes are this model's.
    cv_curves_ : list of Curve
        For each candidate: `params`, `metric`, `mean`, `folds` and `best_round`.
    fold_estimators_ : list of BoostingRegressor
        Each fold's model, with the same candidates and weights.
    oof_prediction_ : ndarray
        Their predictions for the held-out rows; NaN for a row that no fold holds out.
    {attributes}

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from gpuboost import BoostingRegressorCV
    >>> X, y = load_diabetes(return_X_y=True)
    >>> search = BoostingRegressorCV(param_grid={"max_depth": [1, 2]}, cv=2, n_estimators=20).fit(X, y)
    >>> sorted(search.best_params_)
    ['learning_rate', 'max_depth', 'n_estimators']
    """

    loss: str | Loss = "squared_error"
    quantile: float | Sequence[float] | None = None
    calibrate_quantiles: bool = True

    _plain_class = BoostingRegressor

    def __sklearn_tags__(self) -> Any:
        return self._make_plain().__sklearn_tags__()

    predict = delegate(BoostingRegressor.predict)
    predict_interval = delegate(BoostingRegressor.predict_interval)
    staged_predict = delegate(BoostingRegressor.staged_predict)
    score = delegate(BoostingRegressor.score)


@documented(loss=classifier.LOSS_TEXT, **SEARCH_TEXT)
@takes_loss_parameters
@dataclass(kw_only=True, eq=False, repr=False)
class BoostingClassifierCV(ClassifierMixin, BaseSearch[BoostingClassifier]):
    """A `BoostingClassifier` that is chosen by cross-validation.

    Without a `param_grid` it tries a small portfolio, and combines the members by their held-out predictions into one
    model. With one, it picks the best candidate. Each candidate's rounds are chosen too.

    Parameters
    ----------
    {parameters}

    Attributes
    ----------
    best_params_ : dict
        The best single candidate, with its rounds, its rate and all else that the plain estimator needs to fit it.
    best_index_ : int
        That candidate's place in `cv_results_` and `cv_curves_`.
    best_score_ : float
        The first metric of `fold_estimators_` on their held-out rows, as the mean over the folds. Higher is better, so
        a loss has its sign turned.
    cv_results_ : dict of ndarray
        A table of the candidates, with scikit-learn's keys, `n_estimators`, and each one's `weight` in the model.
        Higher scores are better.
    best_estimator_ : BoostingClassifier
        The model that was refitted on all rows. The search's methods and its other attributes are this model's.
    cv_curves_ : list of Curve
        For each candidate: `params`, `metric`, `mean`, `folds` and `best_round`.
    fold_estimators_ : list of BoostingClassifier
        Each fold's model, with the same candidates and weights.
    oof_prediction_ : ndarray
        Their probabilities for the held-out rows; NaN for a row that no fold holds out.
    {attributes}

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from gpuboost import BoostingClassifierCV
    >>> X, y = load_iris(return_X_y=True)
    >>> search = BoostingClassifierCV(param_grid={"max_depth": [1, 2]}, cv=2, n_estimators=10).fit(X, y)
    >>> search.oof_prediction_.shape
    (150, 3)
    """

    loss: str | Loss = "log_loss"
    class_weight: ClassWeight = None

    _plain_class = BoostingClassifier

    def __sklearn_tags__(self) -> Any:
        return self._make_plain().__sklearn_tags__()

    decision_function = delegate(BoostingClassifier.decision_function)
    predict_proba = delegate(BoostingClassifier.predict_proba)
    predict = delegate(BoostingClassifier.predict)
    staged_predict = delegate(BoostingClassifier.staged_predict)
    staged_predict_proba = delegate(BoostingClassifier.staged_predict_proba)
    score = delegate(BoostingClassifier.score)

    @property
    def classes_(self) -> HostArray:
        """That of `best_estimator_`."""
        return self._best().classes_
