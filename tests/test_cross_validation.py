import cupy
import numpy as np
import pytest
from sklearn.model_selection import GroupKFold, KFold, TimeSeriesSplit

from gpuboost import BoostingClassifierCV, BoostingRegressorCV
from gpuboost.kernels.cpu import CpuKernels
from tests.support import KERNEL_SETS, PLAIN, fit_everywhere, make_data, regressor

GRID = {"max_leaf_nodes": [2, 4]}
SETTINGS = PLAIN | {"n_estimators": 12, "param_grid": GRID, "cv": KFold(3)}


def test_agrees_with_separate_fits():
    X, y = make_data(240, 4)
    settings = {"n_estimators": 60, "learning_rate": 0.9, "early_stopping": False}
    model = BoostingRegressorCV(**SETTINGS | settings).fit(X, y)
    means = {}
    for curve, leaves in zip(model.cv_curves_, GRID["max_leaf_nodes"], strict=True):
        fits = [
            regressor(**settings, max_leaf_nodes=leaves).fit(X[a], y[a], X_val=X[b], y_val=y[b])
            for a, b in KFold(3).split(X)
        ]
        assert curve.folds.tolist() == [each.history_["validation"]["loss"].tolist() for each in fits]
        means |= {(leaves, done): mean for done, mean in enumerate(curve.folds.mean(axis=0), 1)}
    leaves, rounds = min(means, key=means.get)
    assert 1 < rounds < 60
    assert model.best_params_ == {"max_leaf_nodes": leaves, "n_estimators": rounds, "learning_rate": 0.9}
    assert (
        model.fingerprint_
        == model.best_estimator_.fingerprint_
        == regressor(**model.best_params_).fit(X, y).fingerprint_
    )
    for estimator, (training, held) in zip(model.fold_estimators_, KFold(3).split(X), strict=True):
        assert estimator.fingerprint_ == regressor(**model.best_params_).fit(X[training], y[training]).fingerprint_
        assert model.oof_prediction_[held].tolist() == estimator.predict(X[held]).tolist()


def test_same_bytes_on_every_kernel_set():
    X, y = make_data(150, 4, n_classes=3)
    model = BoostingClassifierCV(**SETTINGS | {"n_estimators": 4, "cv": 2, "subsample": 0.8})
    expected = fit_everywhere(model, X, y, sample_weight=np.arange(150) % 5)
    assert not np.isnan(expected.oof_prediction_).any()
    model.set_params(**KERNEL_SETS["cuda"]).fit(X, y, np.arange(150) % 5)
    assert model.oof_prediction_.tobytes() == expected.oof_prediction_.tobytes()


def test_held_out_targets_do_not_reach_training():
    X, y = make_data(900, 4, n_classes=2)
    X[:, 3] = np.arange(900) % 280
    settings = SETTINGS | {"n_estimators": 1, "param_grid": {}, "categorical_features": [3], "class_weight": "balanced"}
    fits = [BoostingClassifierCV(**settings).fit(X, labels) for labels in (y, np.r_[np.ones(300, int), y[300:]])]
    assert fits[0].fold_estimators_[0].fingerprint_ == fits[1].fold_estimators_[0].fingerprint_
    assert fits[0].fold_estimators_[1].fingerprint_ != fits[1].fold_estimators_[1].fingerprint_


@pytest.mark.parametrize("cv", [3, GroupKFold(3)], ids=str)
def test_groups_stay_together(cv):
    groups = np.arange(600) // 20
    y = np.random.default_rng(0).normal(size=30)[groups]
    X, model = np.random.default_rng(1).permutation(30)[groups, None], BoostingRegressorCV(**SETTINGS | {"cv": cv})
    assert np.mean((model.fit(X, y, groups=groups).oof_prediction_ - y) ** 2) > 0.7 * y.var()


def test_rows_that_no_fold_holds_out_have_no_prediction():
    model = BoostingRegressorCV(**SETTINGS | {"cv": TimeSeriesSplit(3)}).fit(*make_data(200))
    assert np.isnan(model.oof_prediction_).tolist() == [True] * 50 + [False] * 150


@pytest.mark.parametrize("metric", ["loss", "auc"])
def test_class_missing_from_a_fold(metric):
    X, y = make_data(150, 4, n_classes=2)
    y[0] = 2
    model = BoostingClassifierCV(**SETTINGS, metrics=[metric], class_weight="balanced").fit(X, y)
    np.testing.assert_allclose(model.oof_prediction_.sum(axis=1), 1)
    assert model.oof_prediction_.shape == (150, 3)
    assert np.isfinite(model.cv_curves_[0].mean).all()


def test_bins_once_a_fold(monkeypatch):
    calls, bin_rows = [], CpuKernels.bin
    monkeypatch.setattr(CpuKernels, "bin", lambda *arguments: calls.append(1) or bin_rows(*arguments))
    BoostingRegressorCV(**SETTINGS | {"param_grid": {"max_depth": [1, 2, 3], "max_bins": [8, 255]}}).fit(*make_data())
    assert len(calls) == 2 * 3 + 1


def test_features_go_to_the_device_once(machine, no_self_check):
    X, y = make_data(3000, 64)
    BoostingRegressorCV(**SETTINGS | {"device": "cuda", "n_estimators": 1, "max_bins": 16}).fit(X, y)
    assert X.nbytes < machine.counters["bytes_to_device"] < 2 * X.nbytes


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"param_grid": {"depth": [1]}}, "cannot vary.*depth"),
        ({"param_grid": {"max_depth": [0]}}, "max_depth"),
        ({"cv": 1}, "cv must"),
    ],
)
def test_bad_search(changes, message):
    with pytest.raises(ValueError, match=message):
        BoostingRegressorCV(**SETTINGS | changes).fit(*make_data())


def test_no_arguments():
    (X, y), fresh = make_data(300, 4), make_data(300, 4, seed=1)
    model = BoostingRegressorCV(device="cpu").fit(X, y)
    assert len(model.cv_curves_) > 1
    assert model.score(*fresh) > 0.85


def test_folds_may_be_given_as_device_arrays():
    X, y = make_data(200)
    halves = np.arange(100), np.arange(100, 200)
    on_host = BoostingRegressorCV(**SETTINGS | {"cv": [halves]}).fit(X, y)
    on_device = BoostingRegressorCV(**SETTINGS | {"cv": [tuple(map(cupy.asarray, halves))]}).fit(X, y)
    assert on_device.fingerprint_ == on_host.fingerprint_
