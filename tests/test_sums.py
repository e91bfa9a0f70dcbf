"""Sums and differences of numeric columns as features, and the portfolio's use of them."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy.sparse import csr_array

import gpuboost
from gpuboost.export.descriptions import describe_inputs
from tests.support import CPU, assert_same_outcome, fit_everywhere, make_data, outcome, regressor

NUMBERS, _ = make_data(800, 4)
# The target steps along a diagonal of two columns whose units are far apart.
X = pd.DataFrame({"far": 1e9 + 1000 * NUMBERS[:, 0], "other": NUMBERS[:, 2], "near": NUMBERS[:, 1] / 1000})
y = (NUMBERS[:, 0] > NUMBERS[:, 1]) + 0.1 * NUMBERS[:, 2]
SUMMED = ["far", "near"]


@pytest.fixture(scope="module")
def model():
    return fit_everywhere(regressor(max_depth=2, n_estimators=8, summed_columns=SUMMED), X, y, is_costly=True)


def test_one_split_follows_a_diagonal():
    stump = regressor(max_depth=1, n_estimators=1, learning_rate=1, summed_columns=SUMMED).fit(X, y)
    root = pd.DataFrame(stump.tree_table()).iloc[0]
    assert (root["feature_name"], root["paired_with"], root["sum_sign"]) == ("far", "near", -1)
    assert stump.score(X, y) > 0.85


def test_credit_goes_to_both_columns(model):
    values = model.shap_values(X)
    assert values.sum(axis=1) + model.expected_value_ == pytest.approx(model.predict(X))
    assert np.abs(values).mean(axis=0) == pytest.approx([0.23, 0.06, 0.23], abs=0.05)
    assert model.feature_importances_[[0, 2]] == pytest.approx(0.48, abs=0.05)


def test_partial_dependence(model):
    grids = (1e9 + np.array([-1500.0, 0, 1500]), [-0.001, 0.001])
    by_far = [model.predict(X.assign(far=far)).mean() for far in grids[0]]
    by_both = np.array([[model.predict(X.assign(far=far, near=near)).mean() for near in grids[1]] for far in grids[0]])
    assert model.partial_dependence("far", grids[0], X).values == pytest.approx(by_far)
    assert model.partial_dependence(SUMMED, grids, X).values == pytest.approx(by_both)
    assert model.partial_dependence("far", grids[0]).values == pytest.approx(by_far, abs=0.06)
    assert model.partial_dependence(SUMMED, grids).values == pytest.approx(by_both, abs=0.03)


def test_a_server_can_compute_them_from_the_description(model):
    rows = X[:30].mask(np.eye(30, 3, dtype=bool))
    description = json.loads(describe_inputs(model.model_))["features"][-1]
    terms = (rows[[description["column"], description["paired_with"]]] - description["centres"]) * description[
        "factors"
    ]
    np.testing.assert_array_equal(terms.sum(axis=1, skipna=False).astype("float32"), model.encode(rows)[:, -1])


def test_saved_and_trained_further_as_in_one_fit(model, tmp_path):
    regressor(max_depth=2, n_estimators=3, summed_columns=SUMMED).fit(X, y).save(tmp_path / "model")
    continued = gpuboost.load(tmp_path / "model").set_params(n_estimators=8, warm_start=True).fit(X, y)
    assert_same_outcome(outcome(model, X), outcome(continued, X))


def test_same_model_from_any_form_of_the_rows():
    rows, target = make_data(400, 4, missing=0.1, dtype=np.float32)
    rows[:5, 0] = np.inf
    estimator = regressor(summed_columns=[0, 1, 3])
    expected = estimator.fit(rows, target).fingerprint_
    assert estimator.fit(rows.astype(np.float64), target).fingerprint_ == expected
    assert estimator.fit(csr_array(rows), target).fingerprint_ == expected
    assert estimator.fit_batches([(rows[:90], target[:90]), (rows[90:], target[90:])]).fingerprint_ == expected


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"summed_columns": ["far"]}, "from 2 to 16 columns"),
        ({"summed_columns": ["far", "gone"]}, "In summed_columns"),
        ({"summed_columns": ["far", "town"]}, "'town' holds categories"),
        ({"summed_columns": SUMMED, "monotonic_cst": {"near": -1}}, "cannot hold for 'near'"),
    ],
)
def test_refusals(parameters, message):
    with pytest.raises(ValueError, match=message):
        regressor(**parameters).fit(X.assign(town="Ely"), y)


def test_portfolio_sums_the_telling_columns_that_are_free_to_vary():
    search = gpuboost.BoostingRegressorCV(**CPU, cv=2, n_estimators=20, monotonic_cst={"other": 1})
    search.fit(X.assign(flag=np.arange(len(y)) % 2), y)
    assert search.best_params_["summed_columns"] == SUMMED
    plain = gpuboost.BoostingRegressor(**CPU, monotonic_cst={"other": 1}, **search.best_params_)
    assert plain.fit(X.assign(flag=0), y).score(X.assign(flag=0), y) > 0.9
    assert (np.diff(search.partial_dependence("other").values) >= 0).all()


def test_portfolio_passes_over_a_column_whose_name_reads_as_anothers():
    search = gpuboost.BoostingRegressorCV(**CPU, cv=2, n_estimators=5).fit(X.set_axis([1, "1", "near"], axis=1), y)
    assert search.cv_results_["params"][-1]["summed_columns"] == ["1", "near"]
