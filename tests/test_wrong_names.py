"""Other libraries' names, and near misses of ours, get an error that says what to write. Nothing else changes."""

import copy
import functools
import inspect
import pickle
from dataclasses import dataclass
from typing import Any

import lightgbm
import numpy as np
import pytest
import xgboost
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV

import gpuboost
from gpuboost import BoostingClassifier, BoostingRanker, BoostingRegressor, BoostingRegressorCV

EXPORTED = [getattr(gpuboost, name) for name in gpuboost.__all__]
ESTIMATORS = [each for each in EXPORTED if inspect.isclass(each) and hasattr(each, "fit")]
X = np.random.default_rng(0).normal(size=(40, 2))
Y = X[:, 0]


def message_of(error_type, function, *arguments, **options):
    with pytest.raises(error_type) as caught:
        function(*arguments, **options)
    assert type(caught.value) is error_type
    return str(caught.value)


@pytest.fixture(scope="module")
def model():
    return BoostingRegressor(n_estimators=2, kernels="portable").fit(X, Y)


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_every_estimator_explains_in_every_place(estimator):
    assert "Write `min_samples_leaf`" in message_of(TypeError, estimator, min_child_samples=5)
    assert "Write `min_samples_leaf`" in message_of(ValueError, estimator().set_params, min_child_samples=5)
    assert "`X_val`" in message_of(TypeError, estimator().fit, X, Y, eval_set=[(X, Y)])
    assert "Write `apply(X)`" in message_of(TypeError, estimator().predict, X, pred_leaf=True)
    assert "Write `save(path)`" in message_of(AttributeError, getattr, estimator(), "save_model")
    assert "Write `None` for no limit" in message_of(ValueError, estimator(max_depth=-1).fit, X, Y)


def test_all_wrong_names_and_foreign_values_of_a_call_come_together():
    given = {"reg_lambda": 1, "depth": 3, "tree_method": "hist", "path_smooth": 1, "learning_rat": 0.1, "verbose": -1}
    heading, *lines, hint = message_of(TypeError, BoostingRegressor, **given, max_bins=63, loss="poisson").split("\n")
    assert heading == (
        "BoostingRegressor() got unexpected keyword arguments 'reg_lambda', 'depth', 'tree_method', 'path_smooth' and "
        "'learning_rat'."
    )
    expected = [
        "- `reg_lambda`: This is XGBoost's, LightGBM's and CatBoost's name. Write `l2_regularization`.",
        "- `depth`: This is CatBoost's name. Write `max_depth`.",
        "- `tree_method`: This is XGBoost's name. Leave it out. Trees always",
        "- `path_smooth`: This is LightGBM's name. It has no equivalent. A leaf is",
        "- `learning_rat`: Did you mean `learning_rate`?",
        "- `verbose=-1`: Write `False` for silence.",
    ]
    assert [line[: len(start)] for line, start in zip(lines, expected, strict=True)] == expected
    assert "gpuboost.translate" in hint


def test_a_name_with_two_meanings_gets_both():
    message = message_of(TypeError, BoostingRegressor, alpha=0.9)
    assert "XGBoost's name. Write `l1_regularization`" in message
    assert "LightGBM's name. Write `quantile`" in message


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (lambda: BoostingRegressor().fit(X, Y, early_stopping_rounds=5), "`n_iter_no_change`, which is a parameter"),
        (lambda: BoostingRegressor().fit(X, Y, verbose=False), "It is a parameter of the estimator"),
        (lambda: BoostingRegressor().fit(X, Y, xgb_model=None), "`warm_start=True`, which is a parameter"),
        (lambda: BoostingRegressor().fit(X, Y, sample_weights=Y), "Did you mean `sample_weight`?"),
        (lambda: BoostingRegressor(sample_weight=Y), "It is an argument of `fit`"),
        (lambda: BoostingRegressor(scale_pos_weight=2), "not available here. Only classifiers"),
        (lambda: gpuboost.ForestRegressor(subsample=0.5), "`subsample`: A forest has `max_samples`"),
        (lambda: gpuboost.ForestRegressor().predict(X, num_iteration=1), "`n_estimators`, which is not available"),
        (lambda: BoostingRegressor(boost_from_average=True), "Write `init`. The default starts from the best"),
        (lambda: BoostingRegressor(boosting_type="gbdt"), 'Leave out "gbtree", "gbdt"'),
        (lambda: gpuboost.ForestRegressor(oob_score=True), "A forest always has `oob_score_`"),
        (lambda: gpuboost.ForestRegressor(min_samples_split=10), "Write `min_samples_leaf`. With about half"),
        (lambda: gpuboost.ForestRegressor(warm_start=True), "A forest is grown in one go"),
        (lambda: BoostingRegressor(nfold=3), "It belongs to the searches"),
        (lambda: BoostingRanker().fit(X, Y, group=[40]), "Write `qid`"),
        (lambda: BoostingRegressorCV().fit(X, Y, eval_set=[]), "A search validates on its folds"),
        (lambda: BoostingRegressorCV().predict(X, num_iteration=1), "BoostingRegressorCV.predict() got"),
        (lambda: BoostingClassifier().predict_proba(X, iteration_range=(0, 1)), "Write `n_estimators`"),
        (lambda: BoostingClassifier().predict(X, output_margin=True), "Write `decision_function(X)`"),
        (lambda: BoostingRegressor().predict(X, output_margin=True), "`predict` gives the raw score"),
        (lambda: BoostingRegressor().predict(X, thread_count=1), "`n_jobs`, which is a parameter"),
        (lambda: BoostingRanker().score(X, Y, group=[40]), "Write `qid`"),
        (lambda: BoostingRegressor().predict(X, colour=1), "The names are `X`, `offset`"),
        (lambda: BoostingRegressor().fit(xgboost.DMatrix(X, Y)), "XGBoost's DMatrix cannot be read"),
        (lambda: BoostingRegressor().fit(lightgbm.Dataset(X), Y), "LightGBM's Dataset cannot be read"),
    ],
)
def test_the_advice_fits_the_estimator_and_the_place(call, expected):
    assert expected in message_of(TypeError, call)


def test_all_wrong_values_come_together():
    wrong = {"loss": "reg:squarederror", "max_depth": -1, "device": "gpu", "verbose": -1, "subsample": None}
    callbacks = [lightgbm.early_stopping(5), xgboost.callback.EvaluationMonitor()]
    estimator = BoostingRegressor(**wrong, metrics=["rmse", "tweedie-nloglik@1.5"], callbacks=callbacks)
    lines = message_of(ValueError, estimator.fit, X, Y).split("\n")
    advice = ['`"squared_error"`', "`None`", '`"cuda"`', "`False`", '`"loss"`', "`n_iter_no_change`", "`history_`"]
    for text in [*(f"Write {each}" for each in advice), "Leave it out"]:
        assert sum(text in line for line in lines) == 1, text
    assert len(lines) == 8


def test_an_objective_function_is_pointed_to_loss_objects():
    estimator = BoostingRegressor(loss=lambda y, score: (score - y, 1))
    assert "Subclass `gpuboost.losses.Loss`" in message_of(ValueError, estimator.fit, X, Y)


def test_searches_explain_their_grids():
    search = BoostingRegressorCV(param_grid=[{"eta": [0.1]}, {"num_leaves": [4], "n_jobs": [1]}])
    message = message_of(ValueError, search.fit, X, Y)
    assert message.startswith("param_grid cannot vary ['eta', 'n_jobs', 'num_leaves']")
    assert "Write `learning_rate`" in message
    assert "Write `max_leaf_nodes`" in message
    search = GridSearchCV(BoostingRegressor(), {"gamma": [0, 1]})
    assert "Write `min_split_gain`" in message_of(ValueError, search.fit, X, Y)


def test_set_params_sets_nothing_if_a_name_is_wrong():
    estimator = BoostingRegressor()
    message_of(ValueError, estimator.set_params, max_depth=2, eta=0.1)
    assert estimator.max_depth == "auto"


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("best_iteration_", "Write `n_estimators_`"),
        ("get_booster", "The estimator itself predicts"),
        ("reg_lambda", "Write `l2_regularization`"),
        ("feature_importance_", "Did you mean `feature_importances_`?"),
        ("predict_proba", "Only classifiers"),
        ("feature_names_in_", "without text column names"),
    ],
)
def test_missing_attributes(model, name, expected):
    assert expected in message_of(AttributeError, getattr, model, name)
    assert not hasattr(model, name)
    assert name == "feature_names_in_" or name not in dir(model)


@pytest.mark.parametrize(
    ("name", "expected"),
    [("train", ".fit(X, y)"), ("DMatrix", "take arrays"), ("LGBMRanker", "`BoostingRanker`"), ("Load", "`load`?")],
)
def test_missing_names_of_the_package(name, expected):
    assert expected in message_of(AttributeError, getattr, gpuboost, name)


def test_other_errors_and_protocols_are_untouched(model):
    message_of(NotFittedError, getattr, BoostingRegressor(), "n_estimators_")
    message_of(NotFittedError, BoostingRegressorCV().predict, X)
    assert "It is set by `fit`" in message_of(AttributeError, getattr, BoostingRegressorCV(), "best_params_")
    assert "missing 1 required positional argument: 'y'" in message_of(TypeError, BoostingRegressor().fit, X)
    assert set(inspect.signature(BoostingRegressor).parameters) == set(model.get_params())
    assert list(inspect.signature(model.predict).parameters)[:2] == ["X", "offset"]
    assert "X_val" in model.get_metadata_routing().fit.requests
    for twin in (pickle.loads(pickle.dumps(model)), copy.deepcopy(model), clone(model).fit(X, Y)):
        assert twin.fingerprint_ == model.fingerprint_


def test_a_subclass_inherits_the_advice_and_keeps_its_own_names():
    @dataclass(kw_only=True, eq=False, repr=False)
    class Own(BoostingRegressor):
        gamma: float = 0.0

        def predict(self, X, *, pred_leaf=False):
            return pred_leaf

    class Open(BoostingRegressor):
        def __init__(self, eta=0.1, **others):
            super().__init__(learning_rate=eta, **others)

    assert Own(gamma=1).set_params(gamma=2).predict(X, pred_leaf=True)
    assert "Write `learning_rate`" in message_of(TypeError, Own, eta=1)
    assert "Write `X_val`" in message_of(TypeError, Own().fit, X, Y, eval_set=[])
    assert Open(eta=0.5, max_depth=2).learning_rate == 0.5


def test_the_functions_of_a_subclass_stay_as_they_are():
    def largest_error(y, prediction):
        return abs(y - prediction).max()

    @dataclass(kw_only=True, eq=False, repr=False)
    class Own(BoostingRegressor):
        metrics: Any = largest_error

        async def answer(self, X):
            return self.predict(X)

    class Renamed(BoostingRegressor):
        @functools.wraps(BoostingRegressor.__init__)
        def __init__(self, eta):
            super().__init__(learning_rate=eta)

    assert Own().metrics is largest_error
    assert inspect.iscoroutinefunction(Own.answer)
    assert Renamed(eta=0.5).learning_rate == 0.5
