"""Loss objects in a classifier, losses with tiny derivatives, and a loss's own parameters."""

import pickle
from dataclasses import dataclass

import numpy as np
import pytest
from sklearn import metrics
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

import gpuboost
from gpuboost import losses
from tests.support import KERNEL_SETS, PLAIN, classifier, make_data, regressor

# These kernels compile nothing for a new loss. test_losses.py compares the kernel sets.
PORTABLE = KERNEL_SETS["portable"] | {"max_depth": 3}

X, y = make_data(300, 3)
IS_HIGH = y > np.quantile(y, 0.8)
LABELS = np.column_stack([IS_HIGH, X[:, 1] > 0]).astype(float)
COUNTS = np.floor(np.maximum(y, 0))


@dataclass(frozen=True)
class ScaledLogLoss(losses.Loss):
    factor: float = 1.0

    link = "logit"

    def value(self, y, score):
        return self.factor * (losses.log(1 + losses.exp(score)) - y * score)

    def derivatives(self, y, score):
        probability = 1 / (1 + losses.exp(-score))
        return self.factor * (probability - y), self.factor * probability * (1 - probability)


class RelativeError(losses.Loss):
    def value(self, y, score):
        return ((score - y) / y) ** 2 / 2

    def derivatives(self, y, score):
        return (score - y) / y**2, 1 / y**2


def fit_classifier(loss, target=IS_HIGH, **parameters):
    return classifier(loss=loss, **PORTABLE | parameters).fit(X, target)


# In a classifier


@pytest.mark.parametrize("target", [np.where(IS_HIGH, "yes", "no"), LABELS], ids=["classes", "labels"])
def test_focal_without_focus_and_an_own_log_loss_are_the_log_loss(target):
    options = {"target": target, "class_weight": "balanced", "metrics": ["loss", "accuracy"]}
    expected = fit_classifier("log_loss", **options)
    np.testing.assert_array_equal(
        fit_classifier(losses.Focal(0), **options).predict_proba(X), expected.predict_proba(X)
    )
    own = fit_classifier(ScaledLogLoss(), **options)
    np.testing.assert_allclose(own.predict_proba(X), expected.predict_proba(X), atol=1e-6)
    np.testing.assert_array_equal(own.predict(X), expected.predict(X))
    np.testing.assert_array_equal(own.history_["train"]["accuracy"], expected.history_["train"]["accuracy"])


def test_focal_history_is_the_papers_loss():
    model = fit_classifier(losses.Focal(2.0, alpha=0.25))
    own_probability = model.predict_proba(X)[np.arange(len(X)), IS_HIGH.astype(int)]
    terms = -np.where(IS_HIGH, 0.25, 0.75) * (1 - own_probability) ** 2 * np.log(own_probability)
    assert model.history_["train"]["loss"][-1] == pytest.approx(terms.mean(), rel=1e-5)


def test_focal_learns_each_label_as_it_would_alone():
    labels = np.where(np.arange(len(X))[:, None] % 5 == [0, 1], np.nan, LABELS)
    scores = fit_classifier(losses.Focal(1.0), labels).decision_function(X)
    is_known = ~np.isnan(labels[:, 0])
    alone = classifier(loss=losses.Focal(1.0), **PORTABLE).fit(X[is_known], IS_HIGH[is_known])
    assert scores.shape == labels.shape
    assert np.corrcoef(scores[:, 0], alone.decision_function(X))[0, 1] > 0.99


@pytest.mark.parametrize("loss", [losses.Focal(3.0, 0.4), ScaledLogLoss(2.0)], ids=["focal", "own"])
def test_saving_and_warm_start(loss, tmp_path):
    model = fit_classifier(loss, n_estimators=3)
    model.save(tmp_path / "model")
    loaded = gpuboost.load(tmp_path / "model")
    for copy in (loaded, pickle.loads(pickle.dumps(model))):
        np.testing.assert_array_equal(copy.predict_proba(X), model.predict_proba(X))
    if isinstance(loss, losses.Focal):
        assert loaded.loss.get_params() == {"gamma": 3.0, "alpha": 0.4}
    else:
        with pytest.raises(ValueError, match="pass your ScaledLogLoss"):
            loaded.fit(X, IS_HIGH)

    loaded.set_params(loss=loss, warm_start=True, n_estimators=5).fit(X, IS_HIGH)
    assert loaded.fingerprint_ == fit_classifier(loss, n_estimators=5).fingerprint_
    first_name = next(iter(loss.get_params()))
    with pytest.raises(ValueError, match="warm_start cannot change"):
        loaded.set_params(n_estimators=6, **{f"loss__{first_name}": 1.0}).fit(X, IS_HIGH)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: fit_classifier(losses.Focal(), COUNTS), "needs two classes, but y has .*0/1 matrix"),
        (lambda: fit_classifier(ScaledLogLoss(), COUNTS), "needs two classes"),
        (lambda: fit_classifier(RelativeError()), "RelativeError has the link 'identity'"),
        (lambda: regressor(loss=losses.Focal()).fit(X, y), "BoostingClassifier"),
        (lambda: losses.Focal(-1), "gamma must be"),
        (lambda: losses.Focal(2, alpha=1), "alpha must be"),
    ],
)
def test_loss_that_does_not_suit_is_refused(attempt, message):
    with pytest.raises(ValueError, match=message):
        attempt()


# Tiny derivatives


@pytest.mark.parametrize("loss", [ScaledLogLoss(1e-9), losses.Focal(25.0)], ids=["own", "focal"])
def test_penalties_do_not_swamp_tiny_derivatives(loss):
    model = fit_classifier(loss, l1_regularization=0.1, min_split_gain=1e-3, n_estimators=10)
    assert metrics.roc_auc_score(IS_HIGH, model.decision_function(X)) > 0.95
    first_loss, *_, last_loss = model.history_["train"]["loss"]
    assert last_loss < 0.7 * first_loss


def test_a_few_large_hessians_do_not_hide_that_the_others_are_tiny():
    target = np.where(X[:, 0] > 1.9, 0.1, 1000 + 100 * y)
    model = regressor(loss=RelativeError(), n_estimators=20, **PORTABLE).fit(X, target)
    assert np.median(np.abs(model.predict(X) / target - 1)) < 0.1


# A loss's own parameters


def test_setting_parameters_leaves_a_shared_loss_alone():
    shared = losses.Tweedie(1.2)
    first, second = regressor(loss=shared), regressor(loss=shared)
    assert first.set_params(**first.get_params()).loss is shared
    make_pipeline(first).set_params(boostingregressor__loss__power=1.7)
    assert (first.get_params()["loss__power"], second.get_params()["loss__power"], shared.power) == (1.7, 1.2, 1.2)
    assert clone(first).loss.power == 1.7
    assert "loss__power" not in first.get_params(deep=False)


def test_parameters_of_named_and_own_losses():
    assert regressor(loss="tweedie").set_params(loss__power=1.1).loss.power == 1.1
    assert regressor().set_params(loss__delta=2, loss="huber").loss.delta == 2
    assert classifier(loss=ScaledLogLoss()).set_params(loss__factor=3).loss == ScaledLogLoss(3)
    one_level = clone(regressor(loss=losses.Quantile([0.1, 0.9]), **PORTABLE)).set_params(loss__quantile=0.3)
    assert one_level.fit(X, y).predict(X).shape == y.shape


class Forgetful(RelativeError):
    def __init__(self, width=1.0, height=2.0):
        self.width = width
        self.height = height**2


@pytest.mark.parametrize(
    ("loss", "changes", "message"),
    [
        (losses.Tweedie(), {"loss__power": 2.5}, "between 1 and 2"),
        ("tweedie", {"loss__powr": 1.5}, r"no parameter 'powr', only \['power'\]"),
        ("poisson", {"loss__power": 1.5}, "no parameter 'power', nor any other"),
        ("quantile", {"loss__quantile": 0.5}, "own `quantile`"),
        ("log_loss", {"loss__gamma": 2}, "Focal"),
        (Forgetful(), {"loss__width": 2}, r"does not keep \['height'\]"),
    ],
)
def test_wrong_parameters_change_nothing(loss, changes, message):
    model = regressor(loss=loss)
    before = repr(model)
    with pytest.raises(ValueError, match=message):
        model.set_params(max_depth=1, **changes)
    assert repr(model) == before


def test_constructors_take_the_parameters_of_the_loss():
    model = gpuboost.BoostingRegressor(loss="tweedie", loss__power=1.2)
    assert model.loss.power == 1.2
    assert gpuboost.BoostingRegressor(**model.get_params()).loss is model.loss
    assert gpuboost.BoostingClassifierCV(loss=losses.Focal(), loss__gamma=3).loss.gamma == 3


def test_searches_vary_the_power():
    grid = {"loss__power": [1.1, 1.9]}
    folds = [(np.arange(200), np.arange(200, 300))]
    plain = regressor(loss="tweedie", **PORTABLE)
    theirs = GridSearchCV(plain, grid, cv=folds, scoring="neg_root_mean_squared_error").fit(X, COUNTS)
    ours = gpuboost.BoostingRegressorCV(**plain.get_params(), param_grid=grid, cv=folds).fit(X, COUNTS)
    assert ours.cv_curves_[0].metric == "rmse"
    assert ours.cv_results_["param_loss__power"].tolist() == grid["loss__power"]
    np.testing.assert_allclose(ours.cv_results_["mean_test_score"], theirs.cv_results_["mean_test_score"], rtol=1e-5)
    assert ours.best_estimator_.loss.power == theirs.best_params_["loss__power"]
    assert ours.fingerprint_ == plain.set_params(**ours.best_params_).fit(X, COUNTS).fingerprint_
    assert f"loss__power={ours.best_params_['loss__power']}" in dict(ours.summary().entries)["Searched"]


@pytest.mark.parametrize(("given", "deciding"), [("loss", "auc"), ("f1", "f1")])
def test_search_compares_losses_by_a_common_metric(given, deciding):
    grid = [{"loss": ["log_loss"]}, {"loss": [losses.Focal()], "loss__gamma": [1, 5]}]
    search = gpuboost.BoostingClassifierCV(
        **PLAIN | PORTABLE | {"n_estimators": 2}, param_grid=grid, cv=2, metrics=given
    )
    search.fit(X, np.where(IS_HIGH, "yes", "no"))
    assert {curve.metric for curve in search.cv_curves_} == {deciding}
    assert search.cv_results_["param_loss__gamma"].tolist() == [None, 1, 5]
    assert search.classes_.tolist() == ["no", "yes"]


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ({"loss": [losses.Quantile(0.1), losses.Quantile(0.9)]}, "first of `metrics`"),
        ({"loss": ["squared_error", "gamma"]}, "gamma loss needs y to be above 0"),
        ({"loss": ["nonsense"]}, "loss must be"),
    ],
)
def test_search_refuses_losses_that_it_cannot_fit_or_compare(grid, message):
    with pytest.raises(ValueError, match=message):
        gpuboost.BoostingRegressorCV(param_grid=grid).fit(X, y)
