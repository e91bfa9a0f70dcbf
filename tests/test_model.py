"""One `Model` holds all that a fit found, so no way of passing an estimator on can lose a part of it."""

import copy
import dataclasses
import decimal
import pickle
import pickletools

import numpy as np
import pytest

import gpuboost
from gpuboost import losses
from gpuboost.model import container
from tests.support import PLAIN, classifier, make_data, regressor

X, y = make_data(300, 3)
OFFSET = X[:, 0]


@pytest.fixture(params=["file", "pickle", "deep copy"])
def pass_on(request, tmp_path):
    """A function that gives an estimator back by way of a file, a pickle or a copy."""

    def through_file(estimator):
        estimator.save(tmp_path / "model")
        return gpuboost.load(tmp_path / "model")

    def through_pickle(estimator):
        return pickle.loads(pickle.dumps(estimator))

    return {"file": through_file, "pickle": through_pickle, "deep copy": copy.deepcopy}[request.param]


def test_survival_model_remembers_censoring(pass_on):
    time = y + 5
    event = X[:, 1] > 0
    fitted = gpuboost.BoostingSurvival(**PLAIN).fit(X, time, event=event)
    received = pass_on(fitted)
    with pytest.raises(ValueError, match="needs `event`"):
        received.score(X, time)
    assert received.score(X, time, event=event) == fitted.score(X, time, event=event)


def test_survival_model_without_censoring_needs_no_events(pass_on):
    fitted = gpuboost.BoostingSurvival(**PLAIN).fit(X, y + 5)
    assert pass_on(fitted).score(X, y + 5) == fitted.score(X, y + 5)


def assert_asks_for_offset(estimator):
    with pytest.raises(ValueError, match="fitted with an offset"):
        estimator.score(X, y)
    assert np.isfinite(estimator.score(X, y, offset=OFFSET))


def test_model_remembers_its_offset(pass_on):
    assert_asks_for_offset(pass_on(regressor().fit(X, y, offset=OFFSET)))


def test_every_model_of_a_search_remembers_its_offset(pass_on):
    search = gpuboost.BoostingRegressorCV(**PLAIN, cv=2, param_grid={}).fit(X, y, offset=OFFSET)
    for estimator in (search, search.best_estimator_, *search.fold_estimators_):
        assert_asks_for_offset(estimator)
        assert_asks_for_offset(pass_on(estimator))


class Interval(losses.Quantile):
    """Its levels are so close that their raw scores cross."""

    def __init__(self):
        super().__init__([0.45, 0.5, 0.55])


def test_subclass_of_quantile_still_sorts_its_predictions(pass_on):
    fitted = regressor(loss=Interval(), learning_rate=1.0).fit(X, y)
    raw_scores = fitted.shap_values(X).sum(axis=1) + fitted.expected_value_
    assert (np.diff(raw_scores) < -1e-6).any()

    received = pass_on(fitted)
    assert received.fingerprint_ == fitted.fingerprint_
    assert received.predict(X).tobytes() == fitted.predict(X).tobytes()
    assert (np.diff(received.predict(X)) >= 0).all()


def test_model_cannot_be_changed(pass_on):
    model = pass_on(classifier().fit(X, y > 1)).model_
    with pytest.raises(dataclasses.FrozenInstanceError):
        model.has_offset = True
    for array in (model.classes, model.forest.intercept, model.forest.nodes):
        with pytest.raises(ValueError, match="read-only"):
            array[0] = array[-1]


def test_further_training_leaves_the_earlier_model_alone():
    estimator = regressor(warm_start=True, n_estimators=2).fit(X, y)
    earlier = estimator.model_
    fingerprint = earlier.fingerprint
    estimator.set_params(n_estimators=4).fit(X, y)
    assert estimator.fingerprint_ != fingerprint
    assert earlier.fingerprint == fingerprint


def test_search_hands_out_the_model_of_its_best_estimator():
    search = gpuboost.BoostingClassifierCV(**PLAIN, cv=2, param_grid={}).fit(X, y > 1)
    assert type(search.best_estimator_) is gpuboost.BoostingClassifier
    assert search.model_ is search.best_estimator_.model_


def test_pickle_holds_the_file_format_and_names_few_modules():
    """Whatever a pickle names must stay where it is for that pickle to open."""
    pickled = pickle.dumps(regressor().fit(X, y))
    arguments = [argument for _, argument, _ in pickletools.genops(pickled)]
    modules = {argument for argument in arguments if isinstance(argument, str) and argument.startswith("gpuboost")}
    assert modules == {"gpuboost.estimators.regressor", "gpuboost.engine.result", "gpuboost.model.model"}
    assert any(isinstance(argument, bytes) and argument.startswith(container.MAGIC) for argument in arguments)


def test_pickle_keeps_labels_that_a_file_cannot_hold():
    labels = np.array([decimal.Decimal(1), decimal.Decimal(2)])
    fitted = classifier().fit(X, labels[(y > 1).astype(int)])
    unpickled = pickle.loads(pickle.dumps(fitted))
    assert unpickled.fingerprint_ == fitted.fingerprint_
    assert unpickled.predict(X).tolist() == fitted.predict(X).tolist()
