"""One battery that every pointwise loss inherits, and then what is particular to some."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics

import gpuboost
from gpuboost import losses
from gpuboost.data.targets import Targets
from gpuboost.exact.expression import run, trace
from gpuboost.losses.base import ROW
from gpuboost.losses.classification import ClassLoss, Exponential, Logistic, Softmax
from tests.support import PLAIN, classifier, fit_everywhere, make_data, on_each_kernel_set, regressor
from tests.test_agreement import PARAMETERS


class LogCosh(losses.Loss):
    def value(self, y, score):
        error = abs(score - y)
        return error + losses.log((1 + losses.exp(-2 * error)) / 2)

    def derivatives(self, y, score):
        slope = 2 / (1 + losses.exp(2 * (y - score))) - 1
        return slope, 1 - slope**2


class EveryOperation(losses.Loss):
    """Poisson's loss, in a roundabout way."""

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
    losses.Huber(0.7),
    losses.Quantile(0.8),
    losses.Quantile([0.2, 0.9]),
    losses.Poisson(),
    losses.Gamma(),
    losses.Tweedie(1.3),
    Logistic(),
    Exponential(),
    Softmax(3),
    LogCosh(),
    EveryOperation(),
]
for_each_loss = pytest.mark.parametrize("loss", BATTERY, ids=repr)


def data_for(loss, n_rows=300):
    X, y = make_data(n_rows, 3, max(loss.n_outputs, 2) if isinstance(loss, ClassLoss) else 0, missing=0.05)
    return X, np.exp(y / 3) if loss.link == "log" else y


def model_with(loss, **parameters):
    return (
        classifier(loss=loss.name, **parameters) if isinstance(loss, ClassLoss) else regressor(loss=loss, **parameters)
    )


def evaluate(loss, y, scores):
    """Each row's loss, and the gradients and hessians as [row, output]."""
    inputs = {"score": scores, "target": y[:, None].astype(float), "output": np.arange(float(loss.n_outputs))}
    inputs |= {"parameter": loss.row_parameters(Targets(y, None), 0), "max_score": scores.max(axis=1, keepdims=True)}
    if loss.coupling(ROW) is not None:
        inputs["sum_exp"] = run(trace([loss.coupling(ROW)]), inputs)[0].sum(axis=1, keepdims=True)
    results = run(trace([loss.row_value(ROW), *loss.row_derivatives(ROW)]), inputs)
    value, gradient, hessian = (np.broadcast_to(each, scores.shape).astype(float) for each in results)
    return value.sum(axis=1), gradient, hessian


@for_each_loss
def test_derivatives_against_finite_differences(loss):
    _, y = data_for(loss)
    scores = np.random.default_rng(0).normal(size=(300, loss.n_outputs))
    smooth = np.abs(np.abs(scores - y[:, None])[..., None] - [0, 0.7]).min(axis=(1, 2)) > 0.02
    _, gradient, hessian = evaluate(loss, y, scores)
    for output, step in enumerate(0.01 * np.eye(loss.n_outputs)):
        above, below = evaluate(loss, y, scores + step), evaluate(loss, y, scores - step)
        slope = (above[0] - below[0]) / 0.02 / (2 if isinstance(loss, losses.SquaredError) else 1)
        np.testing.assert_allclose(gradient[smooth, output], slope[smooth], rtol=1e-3, atol=1e-3)
        if not loss.refits:
            curvature = (above[1] - below[1])[:, output] / 0.02 * (1.5 if isinstance(loss, Softmax) else 1)
            np.testing.assert_allclose(hessian[:, output], curvature, rtol=1e-3, atol=1e-3)


@for_each_loss
@pytest.mark.parametrize("with_offset", [False, True])
def test_intercept_is_optimal(loss, with_offset):
    (_, y), weight = data_for(loss), 1.0 + np.arange(300) % 7  # whose total leaves no quantile flat
    offset = np.sin(np.arange(300)) * (with_offset and not isinstance(loss, Softmax))
    model = model_with(loss, n_estimators=1).fit(np.zeros((300, 1)), y, weight, offset=offset if offset.any() else None)

    def mean_loss(intercept):
        return np.average(evaluate(loss, y, intercept + offset[:, None])[0], weights=weight)

    best = model.model_.forest.intercept
    assert all(mean_loss(best) < mean_loss(best + step) for step in np.r_[np.eye(len(best)), -np.eye(len(best))] * 0.03)


@for_each_loss
def test_weights_act_as_multipliers(loss):
    (X, y), copies = data_for(loss, 200), np.arange(200) % 3 + 1
    model = model_with(loss, min_samples_leaf=1, max_depth=1, n_estimators=3)
    weighted = model.fit(X, y, copies).history_["train"]["loss"]
    np.testing.assert_allclose(
        model.fit(X.repeat(copies, axis=0), y.repeat(copies)).history_["train"]["loss"], weighted, rtol=1e-5
    )


@for_each_loss
def test_extreme_scores_stay_finite(loss):
    _, y = data_for(loss)
    scores = np.random.default_rng(0).choice([-1.0, 0, 1], (300, loss.n_outputs)) * (80 if loss.link == "log" else 1e15)
    value, gradient, hessian = evaluate(loss, y, scores)
    assert np.isfinite([value, gradient[:, 0], hessian[:, 0]]).all()
    assert hessian.min() >= 0


@for_each_loss
def test_learns_the_same_bytes_everywhere_and_survives_saving(loss, tmp_path):
    X, y = data_for(loss)
    offset = None if isinstance(loss, Softmax) else np.arange(300) % 3 / 10
    validation = {"X_val": X[:50], "y_val": y[:50], "offset_val": None if offset is None else offset[:50]}
    model = fit_everywhere(
        model_with(loss, subsample=0.8), X, y, sample_weight=1 + np.arange(300) % 2, offset=offset, **validation
    )
    assert (np.diff(model.history_["train"]["loss"]) < 0).all()
    model.save(tmp_path / "model")
    loaded = gpuboost.load(tmp_path / "model")
    assert loaded.fingerprint_ == model.fingerprint_
    assert loaded.predict(X, offset=offset).tobytes() == model.predict(X, offset=offset).tobytes()


@pytest.mark.parametrize(
    ("parameters", "reference"),
    [
        ({"loss": "absolute_error"}, metrics.mean_absolute_error),
        ({"loss": "quantile", "quantile": 0.9}, lambda y, p: metrics.mean_pinball_loss(y, p, alpha=0.9)),
        ({"loss": "poisson"}, lambda y, p: metrics.mean_poisson_deviance(y, p) / 2),
        ({"loss": "gamma"}, lambda y, p: metrics.mean_gamma_deviance(y, p) / 2),
        ({"loss": "tweedie"}, lambda y, p: metrics.mean_tweedie_deviance(y, p, power=1.5) / 2),
    ],
    ids=["absolute", "quantile", "poisson", "gamma", "tweedie"],
)
def test_history_agrees_with_scikit_learn(parameters, reference):
    X, y = make_data()
    y, offset = np.maximum(y, 0.1 * (parameters["loss"] == "gamma")), np.arange(600) % 5 / 4
    model = regressor(**parameters, metrics=["loss", "rmse"]).fit(X, y, offset=offset)
    stages = list(model.staged_predict(X, offset=offset))
    for name, function in [("loss", reference), ("rmse", metrics.root_mean_squared_error)]:
        np.testing.assert_allclose(model.history_["train"][name], [function(y, each) for each in stages], rtol=1e-6)


@on_each_kernel_set
@pytest.mark.parametrize("level", [0.05, 0.5, 0.75])
@pytest.mark.parametrize("leaves", [None, 7])
def test_leaves_are_the_exact_quantile_of_their_residuals(level, leaves, kernel_set):
    (X, y), weight = make_data(), 1 + np.arange(600) % 3
    model = regressor(
        **kernel_set, loss="quantile", quantile=level, learning_rate=0.5, max_leaf_nodes=leaves, n_estimators=2
    )
    table = model.fit(X, y, weight).tree_table()
    residuals, leaf = y - model.predict(X, n_estimators=1), model.apply(X)[:, 1]
    for node in np.unique(leaf):
        expected = np.quantile(residuals[leaf == node], level, weights=weight[leaf == node], method="inverted_cdf")
        assert table["value"][table["tree"] == 1][node] == 0.5 * expected


@settings(max_examples=40)
@given(
    parameters=PARAMETERS,
    loss=st.sampled_from([losses.AbsoluteError(), losses.Huber(), losses.Quantile([0.1, 0.5, 0.99])]),
    n_rows=st.sampled_from([300, 5]),
    digits=st.sampled_from([0, 9]),
    weighted=st.booleans(),
)
def test_refitted_leaves_are_the_same_bytes_everywhere(parameters, loss, n_rows, digits, weighted):
    X, y = make_data(n_rows, 4, seed=parameters["random_state"], missing=0.1)
    weight = 0.1 + np.arange(n_rows) % 7 if weighted else None
    fit_everywhere(regressor(**parameters, loss=loss), X, y.round(digits), sample_weight=weight)


@pytest.mark.parametrize("loss", ["absolute_error", "huber"])
@pytest.mark.parametrize("scale", [1, 1e-50])
def test_robust_losses_ignore_outliers_at_any_scale(loss, scale):
    X, y = make_data(1500, 3)
    model = regressor(loss=loss, n_estimators=60).fit(X, scale * np.where(np.arange(1500) % 40, y, 1e15))
    assert metrics.r2_score(y, model.predict(X) / scale) > 0.9


def test_quantiles_cover_and_never_cross():
    (X, y), (fresh, fresh_y) = make_data(4000, 3), make_data(4000, 3, seed=1)
    levels = [0.05, 0.49, 0.5, 0.95]
    predicted = (
        regressor(loss="quantile", quantile=levels, n_estimators=60, min_samples_leaf=50).fit(X, y).predict(fresh)
    )
    assert (np.diff(predicted, axis=1) >= 0).all()
    covered = (fresh_y[:, None] <= predicted).mean(axis=0)
    np.testing.assert_allclose([covered[0], covered[1:3].mean(), covered[3]], [0.05, 0.495, 0.95], atol=0.05)


def test_exposure_as_offset_gives_rates():
    rng = np.random.default_rng(0)
    X, exposure = rng.integers(0, 2, (20_000, 1)), rng.uniform(0.1, 1, 20_000)
    exposure *= 1 + 9 * X[:, 0]
    claims = rng.poisson(np.where(X[:, 0], 0.1, 0.4) * exposure)
    model = regressor(loss="poisson", n_estimators=50).fit(X, claims, offset=np.log(exposure))
    rates = [claims[X[:, 0] == each].sum() / exposure[X[:, 0] == each].sum() for each in (0, 1)]
    np.testing.assert_allclose(model.predict([[0], [1]]), rates, rtol=1e-4)
    np.testing.assert_allclose(model.predict([[0], [1]], offset=np.log([3, 3])), 3 * np.array(rates), rtol=1e-4)
    search = gpuboost.BoostingRegressorCV(**PLAIN | {"n_estimators": 30}, loss="poisson", cv=2)
    assert search.fit(X, claims, offset=np.log(exposure)).oof_prediction_.sum() == pytest.approx(claims.sum(), rel=0.02)


@pytest.mark.parametrize("loss", ["squared_error", "absolute_error", "gamma"])
def test_several_outputs_are_the_separate_models(loss, tmp_path):
    X, y = make_data()
    targets = np.c_[y + 9, 1000 * np.exp(X[:, 3])]
    model = fit_everywhere(regressor(loss=loss), X, targets, X_val=X[:9], y_val=targets[:9])
    separate = [
        regressor(loss=loss, n_estimators=model.n_estimators_).fit(X, column).predict(X) for column in targets.T
    ]
    np.testing.assert_allclose(model.predict(X), np.transpose(separate), rtol=1e-12)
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
    class Odd(LogCosh):
        def derivatives(self, y, score):
            return formula(score - y), 1

    with pytest.raises(TypeError, match=name):
        regressor(loss=Odd()).fit(*make_data())


def test_own_loss_is_the_built_in_and_its_file_needs_no_code(tmp_path):
    X, y = data_for(losses.Poisson())
    model = regressor(loss=EveryOperation()).fit(X, y)
    np.testing.assert_allclose(model.predict(X), regressor(loss="poisson").fit(X, y).predict(X), rtol=1e-6)
    model.save(tmp_path / "model")
    loaded = gpuboost.load(tmp_path / "model")
    assert not isinstance(loaded.loss, EveryOperation)
    with pytest.raises(ValueError, match="pass your EveryOperation"):
        loaded.fit(X, y)
    loaded.set_params(loss=EveryOperation(), warm_start=True, n_estimators=7).fit(X, y)
    assert loaded.fingerprint_ == regressor(loss=EveryOperation(), n_estimators=7).fit(X, y).fingerprint_


@pytest.mark.parametrize("loss", ["poisson", "tweedie", "gamma"])
@pytest.mark.parametrize("scale", [1e-4, 1e-15])
def test_log_links_learn_small_targets(loss, scale):
    X, y = make_data()
    y, model = np.exp(y / y.std() / 2), regressor(loss=loss, n_estimators=30)
    usual = model.fit(X, y).score(X, y)
    assert fit_everywhere(model, X, y * scale).score(X, y * scale) > usual - 0.02 > 0.7


def test_target_too_small_for_float32_is_refused():
    X, y = make_data()
    with pytest.raises(ValueError, match="too small for the poisson loss"):
        regressor(loss="poisson").fit(X, np.abs(y) * 1e-50)


def test_scoring_without_the_offset_warns():
    X, y = make_data()
    with pytest.warns(UserWarning, match="fitted with an offset"):
        regressor().fit(X, y, offset=X[:, 0]).score(X, y)
