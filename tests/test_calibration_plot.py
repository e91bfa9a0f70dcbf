"""The points of the calibration plot. PLOT_FOLDER keeps the images, as in test_plots.py."""

import numpy as np
import pandas as pd
import pytest

from gpuboost import BoostingRanker, BoostingRegressorCV, plot
from tests.support import PLAIN, classifier, make_data, regressor
from tests.test_plots import BANDS, legend_texts, render_afterwards  # noqa: F401

X, Y = make_data(3000, 4)
Y += np.random.default_rng(0).normal(size=3000)
WEIGHT = np.arange(1000) % 3
TRAINING, VALIDATION, TEST = slice(1000), slice(1000, 2000), slice(2000, None)


def fit(model, target):
    model.set_params(n_estimators=15, early_stopping=False)
    return model.fit(X[TRAINING], target[TRAINING], X_val=X[VALIDATION], y_val=target[VALIDATION])


def test_coverage_is_that_of_predict_interval_by_weight():
    search = BoostingRegressorCV(**PLAIN, param_grid={}, cv=2).fit(X[TRAINING], Y[TRAINING])
    ax = plot.calibration(search, X[TEST], Y[TEST], sample_weight=WEIGHT)
    for coverage, observed in ax.lines[0].get_xydata():
        lower, upper = search.predict_interval(X[TEST], coverage).T
        assert observed == pytest.approx(np.average((lower <= Y[TEST]) & (Y[TEST] <= upper), weights=WEIGHT))
    assert legend_texts(ax) == ["within the interval", "calibrated"]


def test_quantiles_have_their_levels_and_shares():
    model = fit(regressor(loss="quantile", quantile=[0.05, 0.25, 0.75, 0.95]), Y)
    levels, observed = plot.calibration(model, X[TEST], Y[TEST]).lines[0].get_data()
    assert levels.tolist() == [0.05, 0.25, 0.75, 0.95]
    assert observed == pytest.approx((Y[TEST, None] <= model.predict(X[TEST])).mean(axis=0))


def test_normal_loss_has_a_curve_of_its_own():
    model = fit(regressor(loss="normal"), Y)
    mean, std = model.predict(X[TEST], return_std=True)
    observed = dict(plot.calibration(model, X[TEST], Y[TEST]).lines[1].get_xydata())
    assert observed[0.95] == pytest.approx(np.mean(abs(Y[TEST] - mean) <= 1.959964 * std))


@pytest.mark.parametrize(
    ("n_targets", "names"), [(2, ["within the interval of _0", r"within the interval of \$1"]), (9, None)]
)
def test_several_targets_leave_out_their_gaps(n_targets, names):
    targets = pd.DataFrame({f"{'_$'[number % 2]}{number}": Y * (number + 1) for number in range(n_targets)})
    targets.iloc[::2, 0] = np.nan
    ax = plot.calibration(fit(regressor(), targets), X[TEST], targets[TEST].iloc[:, ::-1])
    assert legend_texts(ax)[:-1] == (names or ["within the interval of all 9 targets"])
    stated, observed = ax.lines[0].get_data()
    assert observed == pytest.approx(stated, abs=0.08)


@pytest.mark.parametrize("edges", [[4.5], [0, 1.5, 3]], ids=["rare", "four"])
def test_one_bin_has_the_mean_probability_and_the_rate_of_each_class(edges):
    labels = np.array(BANDS)[np.digitize(Y, edges)]
    model = fit(classifier(), labels)
    lines = plot.calibration(model, X[TEST], labels[TEST], sample_weight=WEIGHT, n_bins=1).lines[:-1]
    probabilities = np.average(model.predict_proba(X[TEST]), axis=0, weights=WEIGHT)
    rates = np.average(labels[TEST, None] == model.classes_, axis=0, weights=WEIGHT)
    assert len(lines) == (1 if len(edges) == 1 else 4)
    expected = np.column_stack([probabilities, rates])[-len(lines) :]
    assert np.concatenate([line.get_xydata() for line in lines]) == pytest.approx(expected)
    assert len(plot.calibration(model, X[TEST], labels[TEST]).lines[0].get_xdata()) > 5


def test_each_label_has_a_curve_of_its_known_entries():
    labels = np.column_stack([Y > 0, Y > 2]).astype(float)
    labels[::3, 1] = np.nan
    model = fit(classifier(), labels)
    lines = plot.calibration(model, X[TEST], labels[TEST], n_bins=1).lines[:-1]
    assert [line.get_ydata()[0] for line in lines] == pytest.approx(np.nanmean(labels[TEST], axis=0))
    with pytest.raises(ValueError, match="must hold 0, 1"):
        plot.calibration(model, X[TEST], 2 * labels[TEST])


def test_what_cannot_be_drawn_is_refused():
    with pytest.raises(ValueError, match="held-out predictions"):
        plot.calibration(regressor().fit(X, Y), X, Y)
    with pytest.raises(ValueError, match="needs `offset`"):
        plot.calibration(regressor(early_stopping=True).fit(X, Y, offset=X[:, 0]), X, Y)
    with pytest.raises(ValueError, match="not a BoostingRanker"):
        plot.calibration(
            BoostingRanker(n_estimators=1, kernels="portable").fit(X[:50], Y[:50] > 1, qid=np.arange(50) // 5), X, Y
        )
