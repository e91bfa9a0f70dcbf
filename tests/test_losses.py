"""The pointwise losses: first the tests that every loss in BATTERY takes, then what is particular to some."""

import math
from functools import partial
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics

import gpuboost
from gpuboost import losses
from gpuboost.data.targets import Targets
from gpuboost.exact.interpreter import run
from gpuboost.exact.program import trace
from gpuboost.losses.base import ROW
from gpuboost.losses.classification import ClassLoss, Exponential, Logistic, Softmax
from tests.support import PLAIN, classifier, fit_everywhere, is_spared, make_data, on_each_kernel_set, regressor
from tests.test_agreement import PARAMETERS

N_ROWS = 300
HUBER_DELTA = 0.7


class LogCosh(losses.Loss):
    """A loss as a user would write it."""

    def value(self, y, score):
        error = abs(score - y)
        return error + losses.log((1 + losses.exp(-2 * error)) / 2)

    def derivatives(self, y, score):
        tanh = 2 / (1 + losses.exp(2 * (y - score))) - 1
        return tanh, 1 - tanh**2


class EveryOperation(losses.Loss):
    """Poisson's loss, written in a roundabout way so that it uses every operation and non-finite constant."""

    link = "log"

    def value(self, y, score):
        never = ((y < 0) & (y != 0)) | (losses.log(y) >= math.inf) | (y == math.nan) | (y <= -math.inf)
        return losses.where(never, losses.log(-y), losses.exp(score) - np.float64(1) * y * score)

    def derivatives(self, y, score):
        mean = losses.sqrt(losses.exp(score)) ** 2
        return mean - y, losses.maximum(losses.minimum(mean, 1e300), 0)


BATTERY = [
    losses.SquaredError(),
    losses.AbsoluteError(),
    losses.Huber(HUBER_DELTA),
    losses.Quantile(0.8),
    losses.Quantile([0.2, 0.9]),
    losses.Poisson(),
    losses.Gamma(),
    losses.Tweedie(1.3),
    Logistic(),
    Exponential(),
    Softmax(3),
    losses.Focal(1.5, alpha=0.3),
    LogCosh(),
    EveryOperation(),
]
for_each_loss = pytest.mark.parametrize("loss", BATTERY, ids=repr)


def data_for(loss, n_rows=N_ROWS):
    """Features, and targets in the loss's range."""
    n_classes = max(loss.n_outputs, 2) if isinstance(loss, ClassLoss) else 0
    X, y = make_data(n_rows, 3, n_classes, missing=0.05)
    if loss.link == "log":
        y = np.exp(y / 3)
    return X, y


def model_with(loss, **parameters):
    if isinstance(loss, ClassLoss):
        return classifier(loss=loss if isinstance(loss, losses.Focal) else loss.name, **parameters)
    return regressor(loss=loss, **parameters)


class Evaluation(NamedTuple):
    value: np.ndarray  # [row]
    gradient: np.ndarray  # [row, output]
    hessian: np.ndarray  # [row, output]


def evaluate(loss, y, scores):
    """Run the loss's formulas on scores as [row, output], with the inputs that a kernel would give them."""
    inputs = {
        "score": scores,
        "target": y[:, None].astype(float),
        "output": np.arange(loss.n_outputs, dtype=float),
        "parameter": loss.row_parameters(Targets(y, None), 0),
        "max_score": scores.max(axis=1, keepdims=True),
    }
    coupling = loss.coupling(ROW)
    if coupling is not None:
        (terms,) = run(trace([coupling]), inputs)
        inputs["sum_exp"] = terms.sum(axis=1, keepdims=True)
    results = run(trace([loss.row_value(ROW), *loss.row_derivatives(ROW)]), inputs)
    value, gradient, hessian = (np.broadcast_to(result, scores.shape).astype(float) for result in results)
    return Evaluation(value.sum(axis=1), gradient, hessian)


@for_each_loss
def test_derivatives_against_finite_differences(loss):
    _, y = data_for(loss)
    scores = np.random.default_rng(0).normal(size=(N_ROWS, loss.n_outputs))
    step = 0.01
    # The robust losses have a kink at an error of zero or of delta, across which a difference means nothing.
    errors = np.abs(scores - y[:, None])
    distance_to_kink = np.minimum(errors, np.abs(errors - HUBER_DELTA)).min(axis=1)
    is_smooth = distance_to_kink > 2 * step

    exact = evaluate(loss, y, scores)
    for output, direction in enumerate(np.eye(loss.n_outputs)):
        above = evaluate(loss, y, scores + step * direction)
        below = evaluate(loss, y, scores - step * direction)
        slope = (above.value - below.value) / (2 * step)
        curvature = (above.gradient - below.gradient)[:, output] / (2 * step)
        if isinstance(loss, losses.SquaredError):  # Its derivatives are those of half the loss.
            slope /= 2
        if isinstance(loss, Softmax):  # Its hessian has Friedman's factor.
            curvature *= loss.n_outputs / (loss.n_outputs - 1)
        if isinstance(loss, losses.Focal):  # Its hessian is raised where the curvature is small or negative.
            own_probability = 1 / (1 + np.exp(np.where(y > 0, -1, 1) * scores[:, 0]))
            curvature = np.maximum(curvature, own_probability * np.abs(slope))
        np.testing.assert_allclose(exact.gradient[is_smooth, output], slope[is_smooth], rtol=1e-3, atol=1e-3)
        if not loss.refits:  # A loss that refits its leaves has 1 in place of a hessian.
            np.testing.assert_allclose(exact.hessian[:, output], curvature, rtol=1e-3, atol=1e-3)


@for_each_loss
@pytest.mark.parametrize("with_offset", [False, True])
def test_intercept_is_optimal(loss, with_offset):
    _, y = data_for(loss)
    # No level's share of these weights' total is a whole number, so each quantile's loss has a single minimum.
    weight = 1.0 + np.arange(N_ROWS) % 7
    offset = None
    if with_offset and not isinstance(loss, Softmax):  # Several classes take no offset.
        offset = np.sin(np.arange(N_ROWS))
    model = model_with(loss, n_estimators=1).fit(np.zeros((N_ROWS, 1)), y, weight, offset=offset)

    def mean_loss(intercept):
        scores = np.tile(intercept, (N_ROWS, 1))
        if offset is not None:
            scores += offset[:, None]
        return np.average(evaluate(loss, y, scores).value, weights=weight)

    best = model.model_.forest.intercept
    for step in 0.03 * np.eye(len(best)):
        assert mean_loss(best) < mean_loss(best + step)
        assert mean_loss(best) < mean_loss(best - step)


@for_each_loss
def test_weights_act_as_multipliers(loss):
    X, y = data_for(loss, 200)
    n_copies = np.arange(200) % 3 + 1
    model = model_with(loss, min_samples_leaf=1, max_depth=1, n_estimators=3)
    weighted = model.fit(X, y, n_copies).history_["train"]["loss"]
    repeated = model.fit(X.repeat(n_copies, axis=0), y.repeat(n_copies)).history_["train"]["loss"]
    np.testing.assert_allclose(repeated, weighted, rtol=1e-5)


@for_each_loss
def test_extreme_scores_stay_finite(loss):
    _, y = data_for(loss)
    extreme = 80 if loss.link == "log" else 1e15  # exp(80) is near the largest float32.
    scores = extreme * np.random.default_rng(0).choice([-1.0, 0, 1], (N_ROWS, loss.n_outputs))
    value, gradient, hessian = evaluate(loss, y, scores)
    assert np.isfinite([value, gradient[:, 0], hessian[:, 0]]).all()
    assert hessian.min() >= 0


@for_each_loss
def test_learns_the_same_bytes_everywhere_and_survives_saving(loss, tmp_path):
    X, y = data_for(loss)
    options = {"sample_weight": 1 + np.arange(N_ROWS) % 2, "X_val": X[:50], "y_val": y[:50]}
    offset = None
    if not isinstance(loss, Softmax):  # Several classes take no offset.
        offset = np.arange(N_ROWS) % 3 / 10
        options["offset_val"] = offset[:50]
    model = fit_everywhere(model_with(loss, subsample=0.8), X, y, offset=offset, **options)
    assert (np.diff(model.history_["train"]["loss"]) < 0).all()

    model.save(tmp_path / "model")
    loaded = gpuboost.load(tmp_path / "model")
    assert loaded.fingerprint_ == model.fingerprint_
    assert loaded.predict(X, offset=offset).tobytes() == model.predict(X, offset=offset).tobytes()


def half_deviance(y, prediction, power):
    return metrics.mean_tweedie_deviance(y, prediction, power=power) / 2


@pytest.mark.parametrize(
    ("parameters", "reference_loss"),
    [
        ({"loss": "absolute_error"}, metrics.mean_absolute_error),
        ({"loss": "quantile", "quantile": 0.9}, partial(metrics.mean_pinball_loss, alpha=0.9)),
        ({"loss": "poisson"}, partial(half_deviance, power=1)),
        ({"loss": "gamma"}, partial(half_deviance, power=2)),
        ({"loss": "tweedie"}, partial(half_deviance, power=1.5)),
    ],
    ids=["absolute", "quantile", "poisson", "gamma", "tweedie"],
)
def test_history_agrees_with_scikit_learn(parameters, reference_loss):
    X, y = make_data()
    lowest_target = 0.1 if parameters["loss"] == "gamma" else 0.0
    y = np.maximum(y, lowest_target)
    offset = np.arange(len(y)) % 5 / 4
    model = regressor(**parameters, metrics=["loss", "rmse"]).fit(X, y, offset=offset)
    stages = list(model.staged_predict(X, offset=offset))
    for name, reference in [("loss", reference_loss), ("rmse", metrics.root_mean_squared_error)]:
        expected = [reference(y, prediction) for prediction in stages]
        np.testing.assert_allclose(model.history_["train"][name], expected, rtol=1e-6)


@on_each_kernel_set
@pytest.mark.parametrize("level", [0.05, 0.5, 0.75])
@pytest.mark.parametrize("max_leaf_nodes", [None, 7])
def test_leaves_are_the_exact_quantile_of_their_residuals(level, max_leaf_nodes, kernel_set):
    X, y = make_data()
    weight = 1 + np.arange(len(y)) % 3
    learning_rate = 0.5  # A power of two shrinks a leaf without rounding it.
    model = regressor(**kernel_set, loss="quantile", quantile=level, max_leaf_nodes=max_leaf_nodes)
    model.set_params(learning_rate=learning_rate, n_estimators=2).fit(X, y, weight)

    table = model.tree_table()
    second_tree_values = table["value"][table["tree"] == 1]
    residuals = y - model.predict(X, n_estimators=1)
    leaf_of_row = model.apply(X)[:, 1]
    for leaf in np.unique(leaf_of_row):
        in_leaf = leaf_of_row == leaf
        quantile = np.quantile(residuals[in_leaf], level, weights=weight[in_leaf], method="inverted_cdf")
        assert second_tree_values[leaf] == learning_rate * quantile


@settings(max_examples=40)
@given(
    parameters=PARAMETERS,
    loss=st.sampled_from([losses.AbsoluteError(), losses.Huber(), losses.Quantile([0.1, 0.5, 0.99])]),
    n_rows=st.sampled_from([300, 5]),
    digits=st.sampled_from([0, 9]),  # Whole targets make many residuals tie.
    weighted=st.booleans(),
)
def test_refitted_leaves_are_the_same_bytes_everywhere(parameters, loss, n_rows, digits, weighted):
    X, y = make_data(n_rows, 4, seed=parameters["random_state"], missing=0.1)
    weight = 0.1 + np.arange(n_rows) % 7 if weighted else None
    model = regressor(**parameters, loss=loss)
    fit_everywhere(model, X, y.round(digits), sample_weight=weight, is_costly=is_spared(parameters))


@pytest.mark.parametrize("loss", ["absolute_error", "huber"])
@pytest.mark.parametrize("scale", [1, 1e-50])
def test_robust_losses_ignore_outliers_at_any_scale(loss, scale):
    X, y = make_data(1500, 3)
    with_outliers = y.copy()
    with_outliers[::40] = 1e15
    model = regressor(loss=loss, n_estimators=60).fit(X, scale * with_outliers)
    assert metrics.r2_score(y, model.predict(X) / scale) > 0.9


def test_quantiles_cover_and_never_cross():
    X, y = make_data(4000, 3)
    X_test, y_test = make_data(4000, 3, seed=1)
    # The middle two are so close that they would often cross. Sorting mixes them, so they are judged together.
    levels = [0.05, 0.49, 0.5, 0.95]
    model = regressor(loss="quantile", quantile=levels, n_estimators=60, min_samples_leaf=50).fit(X, y)
    predicted = model.predict(X_test)
    assert (np.diff(predicted, axis=1) >= 0).all()
    coverage = (y_test[:, None] <= predicted).mean(axis=0)
    np.testing.assert_allclose([coverage[0], coverage[1:3].mean(), coverage[3]], [0.05, 0.495, 0.95], atol=0.05)


def test_exposure_as_offset_gives_rates():
    """Group 1 has the lower rate but ten times the exposure, so a fit without the offset would rank it higher."""
    rng = np.random.default_rng(0)
    n_rows = 20_000
    X = rng.integers(0, 2, (n_rows, 1))
    group = X[:, 0]
    exposure = rng.uniform(0.1, 1, n_rows) * np.where(group == 1, 10, 1)
    claims = rng.poisson(np.where(group == 1, 0.1, 0.4) * exposure)
    rates = np.bincount(group, weights=claims) / np.bincount(group, weights=exposure)

    model = regressor(loss="poisson", n_estimators=50).fit(X, claims, offset=np.log(exposure))
    np.testing.assert_allclose(model.predict([[0], [1]]), rates, rtol=1e-4)
    np.testing.assert_allclose(model.predict([[0], [1]], offset=np.log([3, 3])), 3 * rates, rtol=1e-4)

    search = gpuboost.BoostingRegressorCV(**PLAIN | {"n_estimators": 30}, loss="poisson", cv=2, param_grid={})
    search.fit(X, claims, offset=np.log(exposure))
    assert search.oof_prediction_.sum() == pytest.approx(claims.sum(), rel=0.02)


@pytest.mark.parametrize("loss", ["squared_error", "absolute_error", "gamma"])
def test_several_outputs_are_the_separate_models(loss, tmp_path):
    X, y = make_data()
    targets = np.column_stack([y + 9, 1000 * np.exp(X[:, 3])])  # They are positive, and of very different sizes.
    model = fit_everywhere(regressor(loss=loss), X, targets, X_val=X[:9], y_val=targets[:9])
    predicted = model.predict(X)
    assert predicted.shape == targets.shape
    for output, target in enumerate(targets.T):
        separate = regressor(loss=loss, n_estimators=model.n_estimators_).fit(X, target)
        np.testing.assert_allclose(predicted[:, output], separate.predict(X), rtol=1e-12)

    model.save(tmp_path / "model")
    assert gpuboost.load(tmp_path / "model").score(X, targets) == model.score(X, targets)


@pytest.mark.parametrize(
    ("parameters", "y", "message"),
    [
        ({"loss": "poisson"}, [1, -1], "at least 0.*-1"),
        ({"loss": "tweedie"}, [1, -2], "at least 0"),
        ({"loss": "gamma"}, [1, 0], "above 0"),
        ({"loss": "poisson"}, [0, 0], "all are 0"),
        ({"loss": "quantile"}, [0, 1], "go together"),
        ({"quantile": 0.9}, [0, 1], "go together"),
        ({"loss": "quantile", "quantile": [0.9, 0.1]}, [0, 1], "rising"),
        ({"loss": "quantile", "quantile": 95}, [0, 1], "between 0 and 1"),
        ({"loss": "quantile", "quantile": [0.1, 0.9]}, [[0, 1], [1, 2]], "single target"),
        ({"loss": LogCosh}, [0, 1], "Loss object"),
    ],
)
def test_what_a_loss_cannot_take_is_refused(parameters, y, message):
    with pytest.raises(ValueError, match=message):
        regressor(**parameters).fit([[0], [1]], y)


@pytest.mark.parametrize(
    ("formula", "name"),
    [
        (np.tanh, "numpy.tanh"),
        (lambda x: np.clip(x, 0, 1), "numpy.clip"),
        (math.exp, "math module"),
        (lambda x: x**0.5, r"\*\* 0.5"),
        (lambda x: max(x, 0), "max"),
        (lambda x: x.astype("float32").astype("float64"), "float32"),
        (lambda x: (x > 0) * x, "comparison"),
    ],
)
def test_operation_that_could_differ_is_refused_by_name(formula, name):
    class Inexact(LogCosh):
        def derivatives(self, y, score):
            return formula(score - y), 1

    X, y = make_data()
    with pytest.raises(TypeError, match=name):
        regressor(loss=Inexact()).fit(X, y)


def test_own_loss_is_the_built_in_and_its_file_needs_no_code(tmp_path):
    X, y = data_for(losses.Poisson())
    model = regressor(loss=EveryOperation()).fit(X, y)
    built_in = regressor(loss="poisson").fit(X, y)
    np.testing.assert_allclose(model.predict(X), built_in.predict(X), rtol=1e-6)

    model.save(tmp_path / "model")
    loaded = gpuboost.load(tmp_path / "model")
    assert not isinstance(loaded.loss, EveryOperation)
    with pytest.raises(ValueError, match="pass your EveryOperation"):
        loaded.fit(X, y)

    # Given the code again, the loaded model goes on as if it had never stopped.
    loaded.set_params(loss=EveryOperation(), warm_start=True, n_estimators=7).fit(X, y)
    unbroken = regressor(loss=EveryOperation(), n_estimators=7).fit(X, y)
    assert loaded.fingerprint_ == unbroken.fingerprint_


@pytest.mark.parametrize("loss", ["poisson", "tweedie", "gamma"])
@pytest.mark.parametrize("scale", [1e-4, 1e-15])
def test_log_links_learn_small_targets(loss, scale):
    """Hessians shrink with the targets, so the L2 penalty would flatten every leaf if its unit did not shrink too."""
    X, y = make_data()
    y = np.exp(y / y.std() / 2)
    model = regressor(loss=loss, n_estimators=30)
    usual_r2 = model.fit(X, y).score(X, y)
    small_r2 = fit_everywhere(model, X, y * scale, is_costly=True).score(X, y * scale)
    assert usual_r2 > 0.72
    assert small_r2 > usual_r2 - 0.02


def test_target_too_small_for_float32_is_refused():
    X, y = make_data()
    with pytest.raises(ValueError, match="too small for the poisson loss"):
        regressor(loss="poisson").fit(X, np.abs(y) * 1e-50)


@pytest.mark.parametrize("seed", range(5))
def test_huber_intercept_of_targets_that_differ_only_in_their_last_digits(seed):
    y = 1e12 + np.random.default_rng(seed).exponential(size=500)
    X = np.zeros((len(y), 1))
    predicted = regressor(loss="huber", kernels="portable", n_estimators=1).fit(X, y).predict(X)
    assert predicted[0] == pytest.approx(np.median(y), abs=0.5, rel=0)


@pytest.mark.parametrize("method", ["value", "derivatives"])
def test_subclass_of_a_built_in_loss_cannot_replace_its_formulas(method):
    with pytest.raises(TypeError, match=f"Changed.{method} would never be called"):
        type("Changed", (losses.Huber,), {method: lambda self, y, score: score})
