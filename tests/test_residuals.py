"""Losses whose widths follow the residuals: Huber's default, extreme quantiles, and a user's loss without curvature."""

import numpy as np
import pytest
from sklearn.base import clone

import gpuboost
from benchmarks.shards import fit_on_threads
from gpuboost import losses
from gpuboost.engine import following
from tests.support import assert_same_outcome, fit_everywhere, make_data, outcome, regressor
from tests.test_batches import cut

NORMAL_99_PERCENT = 2.326


class PseudoHuber(losses.Loss):
    def value(self, y, score):
        return losses.sqrt(1 + (score - y) ** 2) - 1

    def derivatives(self, y, score):
        root = losses.sqrt(1 + (score - y) ** 2)
        return (score - y) / root, 1 / root**3


class Straight(losses.Loss):
    def __init__(self, hessian=0.0):
        self.hessian = hessian

    def value(self, y, score):
        return abs(score - y)

    def derivatives(self, y, score):
        return losses.where(score > y, 1.0, -1.0), self.hessian


class Squared(losses.Loss):
    def __init__(self, factor):
        self.factor = factor

    def value(self, y, score):
        return self.factor * (score - y) ** 2 / 2

    def derivatives(self, y, score):
        return self.factor * (score - y), self.factor


class OwnPoisson(losses.Loss):
    link = "log"

    def __init__(self, curvature=1.0):
        self.curvature = curvature

    def value(self, y, score):
        return losses.exp(score) - y * score

    def derivatives(self, y, score):
        return losses.exp(score) - y, self.curvature * losses.exp(score)


def strong_signal(n_rows=2000):
    """Features, a mean whose standard deviation is about 30, and targets with standard normal noise."""
    rng = np.random.default_rng(0)
    X = rng.random((n_rows, 2))
    mean = 100 * X[:, 0] + 10 * np.sin(6 * X[:, 1])
    return X, mean, mean + rng.normal(size=n_rows)


def test_huber_resists_outliers_beside_a_strong_signal():
    """A delta of the targets' spread would let these outliers raise every prediction by about 6."""
    X, mean, y = strong_signal()
    y[::10] += 1000
    model = regressor(loss="huber", n_estimators=50, min_samples_leaf="auto").fit(X, y)
    assert abs(np.median(model.predict(X) - mean)) < 0.5

    # The metric does not change its meaning as the delta shrinks.
    mean_errors = [np.abs(predicted - y).mean() for predicted in model.staged_predict(X)]
    np.testing.assert_allclose(model.history_["train"]["loss"], mean_errors, rtol=1e-6)


@pytest.mark.parametrize("level", [0.01, 0.99])
def test_extreme_quantiles_follow_the_signal(level):
    X, mean, y = strong_signal(6000)
    model = regressor(loss="quantile", quantile=level, n_estimators=30, min_samples_leaf="auto").fit(X, y)
    assert model.parameters_["min_samples_leaf"] == 150
    true_quantile = mean + np.sign(level - 0.5) * NORMAL_99_PERCENT
    assert np.abs(model.predict(X) - true_quantile).mean() < 2


@pytest.mark.parametrize(
    ("loss", "scale"), [(PseudoHuber(), 1), (PseudoHuber(), 1e6), (Straight(), 1e-6), (Straight(1.0), 1e6)], ids=repr
)
def test_own_loss_learns_with_tiny_hessians_or_none(loss, scale):
    X, mean, y = strong_signal()
    model = regressor(loss=loss, n_estimators=100).fit(X, scale * y)
    assert np.abs(model.predict(X) / scale - mean).mean() < 0.04 * mean.std()


@pytest.mark.parametrize("factor", [1, 2.0**-40])
def test_own_squared_error_is_the_built_in_at_any_scale(factor):
    X, y = make_data()
    own = regressor(loss=Squared(factor)).fit(X, y)
    built_in = regressor(l2_regularization=1 if factor == 1 else 2).fit(X, y)  # The unit is the next power of two.
    np.testing.assert_allclose(own.predict(X), built_in.predict(X), atol=1e-6)


def test_own_log_link_learns_tiny_targets():
    X, mean, _ = strong_signal()
    y = 1e-9 * np.exp(mean / 50)
    assert regressor(loss=OwnPoisson(), n_estimators=30).fit(X, y).score(X, y) > 0.99


@pytest.mark.parametrize("loss", [OwnPoisson(curvature=0.0), Squared(1e-30), Squared(0.0)], ids=repr)
def test_own_loss_that_cannot_learn_is_refused(loss):
    X, y = make_data()
    with pytest.raises(ValueError, match="hessian"):
        regressor(loss=loss).fit(X, np.abs(y))


@pytest.mark.parametrize("loss", [losses.Huber(), losses.Quantile([0.5, 0.9]), PseudoHuber()], ids=repr)
def test_followed_widths_are_the_same_everywhere_and_after_a_break(loss, monkeypatch):
    monkeypatch.setattr(following, "SAMPLE_ROWS", 70)
    X, y = make_data(200, 3)
    weight = 1 + np.arange(200) % 3
    fit_everywhere(regressor(loss=loss, n_estimators=3, max_depth=2), X, y, sample_weight=weight, is_costly=True)

    expected = outcome(regressor(loss=loss, n_estimators=20).fit(X, y, weight), X)
    model = regressor(loss=loss, warm_start=True)
    for n_rounds in (1, 12, 14, 20):  # The residuals are read after 12 rounds and after 15.
        model.set_params(n_estimators=n_rounds).fit(X, y, weight)
    assert_same_outcome(expected, outcome(model, X))


def test_shards_follow_the_same_residuals(monkeypatch):
    """The last worker's rows all have weight zero."""
    monkeypatch.setattr(following, "SAMPLE_ROWS", 70)
    X, y = make_data(200, 3)
    weight = 1.0 + np.arange(200) % 3
    weight[110:120] = 0
    model = regressor(loss=PseudoHuber(), n_estimators=3, max_depth=2)
    batches = cut((X, 100 * y, weight), [9, 110, 120])
    expected = outcome(clone(model).fit(X, 100 * y, weight), X)
    for fitted in fit_on_threads(model, batches, [], owners=[1, 0, 2, 1]):
        assert_same_outcome(expected, outcome(fitted, X))


@pytest.mark.parametrize(
    ("first", "second", "name"),
    [
        (losses.Quantile(0.1), losses.Quantile(0.9), "quantile"),
        (losses.Quantile([0.1, 0.9]), losses.Quantile([0.2, 0.9]), "quantile"),
        (losses.Huber(), losses.Huber(2.0), "delta"),
        ("tweedie", losses.Tweedie(1.2), "power"),
        (Squared(1), Squared(2), "derivatives"),
    ],
    ids=repr,
)
def test_warm_start_cannot_change_the_losss_parameters(first, second, name, tmp_path):
    X, y = make_data(100, 3)
    model = regressor(loss=first, n_estimators=1, warm_start=True, kernels="portable").fit(X, y + 5)
    model.save(tmp_path / "model")
    for fitted in (model, gpuboost.load(tmp_path / "model")):
        with pytest.raises(ValueError, match=f"cannot change the {name}"):
            fitted.set_params(loss=second, n_estimators=2).fit(X, y + 5)
        assert fitted.set_params(loss=first).fit(X, y + 5).n_estimators_ == 2
