"""Missing entries in a regressor's 2-D target. test_multilabel.py has those of a matrix of labels."""

from functools import partial

import numpy as np
import pytest
from sklearn import metrics

import gpuboost
from gpuboost import BoostingRegressor, BoostingRegressorCV
from tests import support
from tests.support import CPU, fit_everywhere, has_statistics, make_data

# The portable kernels compile nothing for each loss and metric. `test_kernel_sets_agree` has the others.
regressor = partial(support.regressor, kernels="portable", n_estimators=3, max_depth=3)

N_ROWS = 400
RAW, y = make_data(N_ROWS, n_features=4)
X = np.round(RAW)  # Any of the rows then give the same bins.
WHOLE = np.column_stack([np.abs(y), 3 + RAW[:, 1], 50 + 10 * RAW[:, 3]])
IS_KNOWN = make_data(N_ROWS, seed=1)[0][:, :3] < [0.5, 1.0, -0.5]
Y = np.where(IS_KNOWN, WHOLE, np.nan)
WEIGHT = 1.0 + np.arange(N_ROWS) % 3


@pytest.mark.parametrize(
    ("parameters", "weight"),
    [
        ({}, None),
        ({"loss": "huber"}, None),
        ({"loss": "quantile", "quantile": 0.8}, WEIGHT),
        ({"loss": "poisson"}, WEIGHT),
    ],
    ids=["squared", "huber", "quantile", "poisson"],
)
def test_an_outputs_trees_are_those_of_its_own_rows(parameters, weight):
    model = regressor(**parameters).fit(X, Y, weight)
    table = model.tree_table()
    for output, rows in enumerate(IS_KNOWN.T):
        alone = regressor(**parameters).fit(X[rows], Y[rows, output], None if weight is None else weight[rows])
        is_own = table["output"] == output
        for name in ("feature", "threshold", "count", "cover"):
            np.testing.assert_array_equal(table[name][is_own], alone.tree_table()[name])
        np.testing.assert_allclose(model.predict(X)[:, output], alone.predict(X), rtol=1e-6)


def test_kernel_sets_agree():
    model = regressor(n_estimators=2, loss="huber", subsample=0.7)
    fit_everywhere(model, X, Y, sample_weight=WEIGHT, X_val=X[:50], y_val=Y[:50] * [1, 1, np.nan], is_costly=True)


def test_rows_without_a_target_change_nothing():
    has_any = IS_KNOWN.any(axis=1)
    assert not has_any.all()
    model = regressor(subsample=0.5)
    assert model.fit(RAW, Y).fingerprint_ == model.fit(RAW[has_any], Y[has_any]).fingerprint_


def test_metrics_and_score_count_the_entries_that_are_there():
    model = regressor(metrics=["loss", "mae", "r2", metrics.median_absolute_error]).fit(X, Y, WEIGHT)
    last = {name: values[-1] for name, values in model.history_["train"].items()}
    predicted = model.predict(X)
    errors = (predicted - Y)[IS_KNOWN]
    entry_weights = np.broadcast_to(WEIGHT[:, None], Y.shape)[IS_KNOWN]

    def over_outputs(function):
        pairs = enumerate(IS_KNOWN.T)
        return np.mean([function(Y[rows, k], predicted[rows, k], sample_weight=WEIGHT[rows]) for k, rows in pairs])

    expected = {
        "loss": np.average(errors**2, weights=entry_weights),
        "mae": np.average(np.abs(errors), weights=entry_weights),
        "r2": over_outputs(metrics.r2_score),
        "median_absolute_error": over_outputs(metrics.median_absolute_error),
    }
    assert last == pytest.approx(expected, rel=1e-5)
    assert model.score(X, Y, WEIGHT) == pytest.approx(expected["r2"])


def test_label_statistics_leave_missing_entries_out():
    """Whether an entry is there depends on the label, and its value does not. Filling the gaps would show an effect."""
    labels = np.arange(N_ROWS) % 100
    features = np.column_stack([RAW[:, 0], labels])
    noise = 100 + RAW[:, 1:3]
    is_known = np.column_stack([labels < 50, labels >= 50])
    model = regressor(categorical_features=[1])
    assert not has_statistics(model.fit(features, np.where(is_known, noise, np.nan)))
    assert has_statistics(model.fit(features, np.where(is_known, noise + 9 * (labels[:, None] % 2), np.nan)))


@pytest.mark.parametrize(
    "model",
    [
        BoostingRegressor(learning_rate=0.5, max_depth=2, **CPU),
        regressor(early_stopping=True, validation_fraction=0.9),
        BoostingRegressorCV(cv=3, n_estimators=4, **CPU),
    ],
    ids=["trial", "early stopping", "search"],
)
def test_held_out_rows_never_take_an_outputs_only_target(model):
    target = Y.copy()
    target[:, 2] = np.where(np.arange(N_ROWS) == 5, 42.0, np.nan)
    model.fit(X, target)
    np.testing.assert_allclose(model.predict(X)[:, 2], 42)
    assert np.isfinite(model.shap_values(X[:5])).all()


def test_trees_that_draw_no_row_of_their_output_are_saved_and_explained(tmp_path):
    target = Y.copy()
    target[:, 2] = np.where(np.arange(N_ROWS) == 5, 42.0, np.nan)
    regressor(subsample=0.3).fit(X, target, np.full(N_ROWS, 2.0)).save(tmp_path / "model")
    model = gpuboost.load(tmp_path / "model")
    assert (model.tree_table()["cover"] == 0).any()
    np.testing.assert_allclose(model.shap_values(X).sum(axis=1) + model.expected_value_, model.predict(X))
    assert model.score(X, target) == model.score(X, target * [1, 1, np.nan])


@pytest.mark.parametrize(
    ("target", "parameters", "message"),
    [
        (Y[:, 0], {}, "y must be finite"),
        (Y * [1, np.nan, 1], {}, "column 1 is missing in all training rows"),
        (Y * [1, 1, np.inf], {}, "finite or missing, but its column 2 has inf"),
        (Y * [1, -1, 1], {"loss": "poisson"}, "needs y to be at least 0"),
        (np.where(np.arange(N_ROWS)[:, None] == 0, 1e30, Y), {}, "y has outliers"),
    ],
)
def test_refusals(target, parameters, message):
    with pytest.raises(ValueError, match=message):
        regressor(**parameters).fit(X, target)
