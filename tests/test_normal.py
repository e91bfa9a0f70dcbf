"""The normal loss: a mean and a spread from one fit."""

import copy
import pickle
from dataclasses import replace

import numpy as np
import pytest
from scipy import stats
from sklearn import metrics
from sklearn.base import clone
from sklearn.model_selection import TimeSeriesSplit

import gpuboost
from benchmarks.shards import fit_on_threads
from gpuboost.estimators import defaults
from gpuboost.model.model import Model
from tests.support import CPU, KERNEL_SETS, assert_same_outcome, fit_everywhere, make_data, outcome, regressor


def noisy_data(n_rows, seed=0):
    """Features, targets and their true spreads. The mean rises with the first column, and the spread falls with it."""
    rng = np.random.default_rng(seed)
    X = rng.uniform(-1, 1, (n_rows, 3))
    spread = np.exp(-X[:, 0]) / 2
    return X, 3 * X[:, 0] + 2 * (X[:, 1] > 0) + spread * rng.normal(size=n_rows), spread


X, y, SPREAD = noisy_data(1000)
NEW_X, NEW_Y, NEW_SPREAD = noisy_data(2000, seed=1)
WEIGHT = 1.0 + np.arange(len(y)) % 3
OFFSET = 10 * np.sin(np.arange(len(y)))


def normal(**parameters):
    return regressor(**{"loss": "normal", "n_estimators": 25, "max_depth": 2} | parameters)


@pytest.fixture(scope="module")
def fitted():
    return normal(loss=gpuboost.losses.Normal()).fit(X, y)


def test_equal_bytes_everywhere():
    X, y = make_data(200, 3, missing=0.05)
    model = normal(
        n_estimators=4,
        learning_rate=1.0,
        monotonic_cst=[1, 0, 0],
        metrics=["loss", "rmse", "r2"],
        subsample=0.8,
        early_stopping=False,
    )
    rows = {"sample_weight": WEIGHT[:200], "offset": OFFSET[:200] / 10}
    fit_everywhere(model, X, y, is_costly=True, X_val=X[:50], y_val=y[:50], offset_val=OFFSET[:50] / 10, **rows)


def test_learns_the_spread(fitted):
    mean, std = fitted.predict(NEW_X, return_std=True)
    assert mean.shape == std.shape == NEW_Y.shape
    assert np.corrcoef(std, NEW_SPREAD)[0, 1] > 0.9
    assert 0.9 < np.std((NEW_Y - mean) / std) < 1.1


@pytest.mark.parametrize("options", [{}, {"X_val": NEW_X[:500], "y_val": NEW_Y[:500]}], ids=["folds", "validation"])
def test_given_rounds_that_overfit_are_calibrated(options, monkeypatch):
    monkeypatch.setattr(defaults, "MOST_SAMPLED_ROWS", 100)  # Folds of such a sample would overfit far more.
    model = normal(n_estimators=30, max_depth=6, early_stopping=False).fit(X, y, **options)
    mean, std = model.predict(NEW_X, return_std=True)
    assert 0.9 < np.std((NEW_Y - mean) / std) < 1.1
    factor = np.exp(model.model_.calibration.shifts[1])
    assert factor > 1.3
    assert f"multiplied by {factor:.3g}" in dict(model.summary().entries)["Intervals"]


def test_spread_that_no_held_out_rows_have_checked_warns(fitted):
    models = [
        normal(n_estimators=2, early_stopping=False).fit(X, y, X_val=NEW_X[:3], y_val=NEW_Y[:3]),
        copy.copy(fitted).set_params(warm_start=True, n_estimators=26).fit(X[:500], y[:500]),
        copy.copy(fitted).set_params(warm_start=True, n_estimators=26, max_depth=3).fit(X, y),
    ]
    for model in models:
        with pytest.warns(UserWarning, match="only the training residuals"):
            model.predict(X, return_std=True)


def test_intercept_and_metrics_with_weights_and_offsets():
    model = normal(metrics=["loss", "rmse", "r2"]).fit(X, y + OFFSET, WEIGHT, offset=OFFSET)
    first_mean = np.average(y, weights=WEIGHT)
    first_variance = np.average((y - first_mean) ** 2, weights=WEIGHT)
    np.testing.assert_allclose(
        model.model_.fitted_forest.intercept, [first_mean, np.log(first_variance) / 2], rtol=1e-6
    )

    mean, std = model.predict(X, offset=OFFSET, return_std=True)
    plain_mean, plain_std = model.predict(X, return_std=True)
    np.testing.assert_allclose(mean - plain_mean, OFFSET, atol=1e-12)
    np.testing.assert_array_equal(std, plain_std)
    history = model.history_["train"]
    log_densities = stats.norm.logpdf(y + OFFSET, mean, std / np.exp(model.model_.calibration.shifts[1]))
    assert history["loss"][-1] == pytest.approx(-np.average(log_densities, weights=WEIGHT))
    assert history["rmse"][-1] == pytest.approx(metrics.root_mean_squared_error(y, plain_mean, sample_weight=WEIGHT))
    assert history["r2"][-1] == pytest.approx(metrics.r2_score(y + OFFSET, mean, sample_weight=WEIGHT))
    assert model.score(X, y + OFFSET, offset=OFFSET) == pytest.approx(metrics.r2_score(y + OFFSET, mean))


def test_metric_functions_see_the_mean():
    model = normal(n_estimators=3, metrics=[metrics.mean_absolute_error], kernels="portable", early_stopping=False).fit(
        X, y, X_val=NEW_X, y_val=NEW_Y
    )
    expected = metrics.mean_absolute_error(NEW_Y, model.predict(NEW_X))
    assert model.history_["validation"]["mean_absolute_error"][-1] == pytest.approx(expected)


@pytest.mark.parametrize(("scale", "shift"), [(1e-200, 0), (1e200, 0), (3.0, 1e8)])
def test_any_scale_and_shift(scale, shift, fitted):
    expected_mean, expected_std = fitted.predict(X, return_std=True)
    mean, std = normal().fit(X, y * scale + shift).predict(X, return_std=True)
    np.testing.assert_allclose((mean - shift) / scale, expected_mean, atol=1e-4)
    np.testing.assert_allclose(std / scale, expected_std, rtol=1e-4)


@pytest.mark.parametrize("constant", [0.0, 0.1, -3e12])
def test_constant_target(constant):
    with pytest.warns(UserWarning, match="only the training residuals"):
        mean, std = normal().fit(X, np.full(len(X), constant)).predict(X, return_std=True)
    np.testing.assert_allclose(mean, constant, rtol=1e-12)
    assert 0 < std.min() <= std.max() < 1e-9 * (abs(constant) + 1)


def test_an_outlier_widens_only_its_own_neighbourhood():
    spoilt = np.where(np.arange(len(y)) == 0, 1e3, y)
    mean, std = normal().fit(X, spoilt).predict(NEW_X, return_std=True)
    assert np.median(np.abs(mean - NEW_Y)) < 1
    assert np.median(std) < 2 < std.max()


def test_monotone_constraints_leave_the_spread_free():
    model = normal(monotonic_cst=[1, 0, 0]).fit(X, y)
    mean, log_spread = model.partial_dependence(0).values.T
    assert (np.diff(mean) >= -1e-12).all()
    assert log_spread[0] - log_spread[-1] > 1


def test_warm_start_and_stages_equal_one_fit(fitted):
    continued = normal(n_estimators=12, warm_start=True).fit(X, y)
    twelfth_stage = list(fitted.staged_predict(X, return_std=True))[11]
    np.testing.assert_array_equal(twelfth_stage, fitted.predict(X, n_estimators=12, return_std=True))
    np.testing.assert_array_equal(twelfth_stage[0], continued.predict(X))
    assert_same_outcome(outcome(fitted, X), outcome(continued.set_params(n_estimators=25).fit(X, y), X))


def test_shap_values_by_output_with_an_offset_column():
    table = np.column_stack([X, OFFSET])
    model = normal(offset_column=3).fit(table, y + OFFSET)
    mean, std = model.predict(table, return_std=True)
    values = model.shap_values(table)
    np.testing.assert_allclose(values.sum(axis=1) + model.expected_value_, np.c_[mean, np.log(std)], atol=1e-9)
    sparse_values = np.stack([each.toarray() for each in model.shap_values(table, sparse_output=True)], axis=-1)
    np.testing.assert_allclose(sparse_values, values, atol=1e-12)


def test_saving(fitted, tmp_path):
    fitted.save(tmp_path / "model")
    for loaded in (gpuboost.load(tmp_path / "model"), pickle.loads(pickle.dumps(fitted))):
        np.testing.assert_array_equal(loaded.predict(X, return_std=True), fitted.predict(X, return_std=True))

    without_spread = replace(regressor().fit(X, y).model_, link=fitted.model_.link)
    with pytest.raises(ValueError, match="number of outputs"):
        Model.from_contents(without_spread.to_contents())


def test_refusals():
    with pytest.raises(ValueError, match=r"return_std needs loss='normal'.*squared_error.*predict_interval"):
        regressor().fit(X, y).predict(X, return_std=True)
    with pytest.raises(ValueError, match="needs a single target, but y has 2 columns"):
        normal().fit(X, np.column_stack([y, y]))


# With held-out errors

# Deep trees on so few rows leave training residuals of less than half the noise.
OVERFITTING = {"n_estimators": "auto", "learning_rate": 0.2, "max_depth": 6, "min_samples_leaf": 2, "subsample": 0.8}
QUIET_Y = 30 * X[:, 0] * X[:, 2] + y
NEW_QUIET_Y = 30 * NEW_X[:, 0] * NEW_X[:, 2] + NEW_Y


def assert_honest(model, plain_model):
    """The spread is as wide as the errors of new rows, and the mean is about as good as the squared error's."""
    mean, std = model.predict(NEW_X, return_std=True)
    # It errs on the wide side, since the folds' models have fewer rows.
    assert 0.75 < np.std((NEW_QUIET_Y - mean) / std) < 1.25
    assert np.std(NEW_QUIET_Y - mean) < 1.1 * np.std(NEW_QUIET_Y - plain_model.predict(NEW_X))


@pytest.fixture(scope="module")
def squared_error_model():
    return regressor(**OVERFITTING).fit(X, QUIET_Y)


def test_default_fit_finds_the_true_spread():
    model = gpuboost.BoostingRegressor(loss="normal", **CPU).fit(X, y)
    mean, std = model.predict(NEW_X, return_std=True)
    assert np.corrcoef(std, NEW_SPREAD)[0, 1] > 0.9
    assert -model.best_score_ == pytest.approx(-stats.norm.logpdf(NEW_Y, mean, std).mean(), abs=0.1)


@pytest.mark.parametrize(
    "options", [{}, {"X_val": NEW_X[:300], "y_val": NEW_QUIET_Y[:300]}], ids=["trial", "validation"]
)
def test_overfitting_mean_leaves_the_spread_honest(options, squared_error_model):
    model = normal(**OVERFITTING).fit(X, QUIET_Y, **options)
    assert_honest(model, squared_error_model)

    _, std = model.predict(NEW_X, return_std=True)
    model.set_params(warm_start=True, n_estimators=model.n_estimators_ + 5).fit(X, QUIET_Y)
    np.testing.assert_array_equal(model.predict(NEW_X, return_std=True)[1], std)


@pytest.mark.parametrize("grid", [None, {"max_depth": [1, 6]}], ids=["portfolio", "grid"])
def test_searches_leave_the_spread_honest(grid, squared_error_model):
    search = gpuboost.BoostingRegressorCV(loss="normal", param_grid=grid, cv=4, learning_rate=0.2, **CPU)
    search.set_params(n_estimators=60).fit(X, QUIET_Y)
    assert_honest(search, squared_error_model)
    assert search.oof_prediction_.shape == y.shape
    if grid is None:  # A blend has smaller errors than its members.
        assert search.model_.calibration.shifts[1] < 0


def test_rows_that_no_fold_holds_out_teach_only_the_mean():
    search = gpuboost.BoostingRegressorCV(**normal().get_params(), param_grid={}, cv=TimeSeriesSplit(2))
    mean, std = search.set_params(l2_regularization=0.0).fit(X, y).predict(NEW_X, return_std=True)
    assert 0.8 < np.std((NEW_Y - mean) / std) < 1.25


def test_trial_with_any_scale_and_offset():
    model = normal(n_estimators="auto")
    expected_mean, expected_std = model.fit(X, y + OFFSET, offset=OFFSET).predict(X, return_std=True)
    mean, std = model.fit(X, (y + OFFSET) * 1e200, offset=OFFSET * 1e200).predict(X, return_std=True)
    np.testing.assert_allclose(mean / 1e200, expected_mean, atol=1e-4)
    np.testing.assert_allclose(std / 1e200, expected_std, rtol=1e-4)


def test_held_out_errors_give_equal_bytes_everywhere():
    X, y = make_data(120, 3)
    search = gpuboost.BoostingRegressorCV(**normal(n_estimators=2).get_params(), param_grid={}, cv=2)
    fit_everywhere(search, X, y, is_costly=True)


@pytest.mark.parametrize("n_estimators", ["auto", 3])
def test_folds_in_batches_on_workers_and_from_a_checkpoint(n_estimators, tmp_path, monkeypatch):
    monkeypatch.setattr(defaults, "MOST_CHOSEN_ROUNDS", 3)
    monkeypatch.setattr(defaults, "ENOUGH_HELD_ROWS", 1)  # Then the fewest folds are run.
    monkeypatch.setattr(defaults, "ENOUGH_HELD_TELLING_ROWS", 1)
    model = normal(n_estimators=n_estimators, learning_rate=0.5, max_depth=1, kernels="portable")
    rows = (X[:300], y[:300])
    expected = outcome(clone(model).fit(*rows), X)
    batches = [(X[:100], y[:100]), (X[100:300], y[100:300])]
    for each in (
        clone(model).fit_batches(batches),
        *fit_on_threads(model, batches, [], [1, 0], workers=[KERNEL_SETS["portable"]] * 2),
    ):
        assert_same_outcome(expected, outcome(each, X))

    model.set_params(checkpoint=tmp_path / "state", callbacks=lambda n_done, _: n_done == 1).fit(*rows)
    assert_same_outcome(expected, outcome(model.set_params(callbacks=()).fit(*rows), X))
