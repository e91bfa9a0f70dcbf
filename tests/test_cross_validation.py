"""The cross-validating estimators: they agree with separate fits, leak no targets, and share work between fits."""

import cupy
import numpy as np
import pytest
from sklearn.model_selection import GroupKFold, KFold, TimeSeriesSplit

from gpuboost import BoostingClassifierCV, BoostingRegressorCV
from gpuboost.kernels.cpu import CpuKernels
from tests.support import KERNEL_SETS, PLAIN, fit_everywhere, has_statistics, make_data, regressor, telling_labels

LEAF_BUDGETS = [2, 4]
N_FOLDS = 3
SPLITTER = KFold(N_FOLDS)
SEARCH_PARAMETERS = PLAIN | {"n_estimators": 12, "param_grid": {"max_leaf_nodes": LEAF_BUDGETS}, "cv": SPLITTER}

# These overfit, so that the best round comes before the last.
OVERFITTING = {"n_estimators": 60, "learning_rate": 0.9, "early_stopping": False}


def regressor_search(**parameters):
    return BoostingRegressorCV(**SEARCH_PARAMETERS | parameters)


def classifier_search(**parameters):
    return BoostingClassifierCV(**SEARCH_PARAMETERS | parameters)


@pytest.fixture(scope="module")
def searched():
    """A fitted search, with its features and target."""
    X, y = make_data(n_rows=240, n_features=4)
    return regressor_search(**OVERFITTING).fit(X, y), X, y


def test_curves_are_those_of_separate_fits(searched):
    search, X, y = searched
    for curve, n_leaves in zip(search.cv_curves_, LEAF_BUDGETS, strict=True):
        losses_by_fold = []
        for train, held_out in SPLITTER.split(X):
            model = regressor(**OVERFITTING, max_leaf_nodes=n_leaves)
            model.fit(X[train], y[train], X_val=X[held_out], y_val=y[held_out])
            losses_by_fold.append(model.history_["validation"]["loss"].tolist())
        assert curve.folds.tolist() == losses_by_fold


def test_best_parameters_have_the_lowest_mean_loss(searched):
    search, _, _ = searched
    mean_losses = {}
    for curve, n_leaves in zip(search.cv_curves_, LEAF_BUDGETS, strict=True):
        for n_rounds, mean_loss in enumerate(curve.folds.mean(axis=0), start=1):
            mean_losses[n_leaves, n_rounds] = mean_loss

    best_leaves, best_rounds = min(mean_losses, key=mean_losses.get)
    assert 1 < best_rounds < OVERFITTING["n_estimators"]
    assert search.best_params_ == {"max_leaf_nodes": best_leaves, "n_estimators": best_rounds, "learning_rate": 0.9}


def test_models_are_those_of_separate_fits(searched):
    search, X, y = searched
    on_all_rows = regressor(**search.best_params_).fit(X, y)
    assert search.fingerprint_ == on_all_rows.fingerprint_
    assert search.best_estimator_.fingerprint_ == on_all_rows.fingerprint_

    for estimator, (train, held_out) in zip(search.fold_estimators_, SPLITTER.split(X), strict=True):
        on_fold = regressor(**search.best_params_).fit(X[train], y[train])
        assert estimator.fingerprint_ == on_fold.fingerprint_
        assert search.oof_prediction_[held_out].tolist() == estimator.predict(X[held_out]).tolist()


def test_same_bytes_on_every_kernel_set():
    X, y = make_data(n_rows=150, n_features=4, n_classes=3)
    weight = np.arange(len(y)) % 5
    search = classifier_search(n_estimators=2, cv=2, subsample=0.8)
    on_cpu = fit_everywhere(search, X, y, sample_weight=weight)
    # Rows of weight zero are not trained on, but they too get a prediction.
    assert not np.isnan(on_cpu.oof_prediction_).any()

    on_gpu = search.set_params(**KERNEL_SETS["cuda"]).fit(X, y, weight)
    assert on_gpu.oof_prediction_.tobytes() == on_cpu.oof_prediction_.tobytes()


def test_held_out_targets_do_not_reach_training():
    """They could do so through a category's target statistics, or through balanced class weights."""
    X, y = make_data(n_rows=900, n_features=4, n_classes=2)
    X[:, 3] = telling_labels(y, 280)
    _, held_out_of_first_fold = next(SPLITTER.split(X))
    changed_y = y.copy()
    changed_y[held_out_of_first_fold] = 1

    parameters = {"n_estimators": 1, "param_grid": {}, "categorical_features": [3], "class_weight": "balanced"}
    original_folds = classifier_search(**parameters).fit(X, y).fold_estimators_
    changed_folds = classifier_search(**parameters).fit(X, changed_y).fold_estimators_
    assert has_statistics(original_folds[0])
    assert original_folds[0].fingerprint_ == changed_folds[0].fingerprint_
    assert original_folds[1].fingerprint_ != changed_folds[1].fingerprint_


@pytest.mark.parametrize("cv", [N_FOLDS, GroupKFold(N_FOLDS)], ids=str)
def test_groups_stay_together(cv):
    """Each group has a random target, which can be predicted only from other rows of that group."""
    n_groups = 30
    groups = np.repeat(np.arange(n_groups), 20)
    target_of_group = np.random.default_rng(0).normal(size=n_groups)
    feature_of_group = np.random.default_rng(1).permutation(n_groups)
    X = feature_of_group[groups, None]
    y = target_of_group[groups]

    search = regressor_search(cv=cv).fit(X, y, groups=groups)
    squared_error = np.mean((search.oof_prediction_ - y) ** 2)
    assert squared_error > 0.7 * y.var()


def test_rows_that_no_fold_holds_out_have_no_prediction():
    X, y = make_data(n_rows=200)
    search = regressor_search(cv=TimeSeriesSplit(3)).fit(X, y)
    is_in_first_quarter = np.arange(200) < 50
    assert np.isnan(search.oof_prediction_).tolist() == is_in_first_quarter.tolist()


@pytest.mark.parametrize("metric", ["loss", "auc"])
def test_class_missing_from_a_fold(metric):
    X, y = make_data(n_rows=150, n_features=4, n_classes=2)
    y[0] = 2  # This class has one row, so each fold lacks it either in training or in validation.
    search = classifier_search(metrics=[metric], class_weight="balanced").fit(X, y)
    np.testing.assert_allclose(search.oof_prediction_.sum(axis=1), 1)
    assert search.oof_prediction_.shape == (150, 3)
    assert np.isfinite(search.cv_curves_[0].mean).all()


def test_candidates_with_the_same_bins_share_each_folds_binning(monkeypatch):
    n_binnings = 0
    original_bin = CpuKernels.bin

    def counted_bin(*arguments):
        nonlocal n_binnings
        n_binnings += 1
        return original_bin(*arguments)

    monkeypatch.setattr(CpuKernels, "bin", counted_bin)
    X, y = make_data()
    grid = {"max_depth": [1, 2, 3], "max_bins": [8, 255]}
    regressor_search(param_grid=grid).fit(X, y)
    n_refits = 1
    assert n_binnings == len(grid["max_bins"]) * N_FOLDS + n_refits


def test_features_go_to_the_device_once(machine, no_self_check):
    X, y = make_data(n_rows=3000, n_features=64)
    regressor_search(device="cuda", n_estimators=1, max_bins=16).fit(X, y)
    assert X.nbytes < machine.counters["bytes_to_device"] < 2 * X.nbytes


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"param_grid": {"depth": [1]}}, "cannot vary.*depth"),
        ({"param_grid": {"max_depth": [0]}}, "max_depth"),
        ({"cv": 1}, "cv must"),
    ],
)
def test_bad_search_parameter_is_named(parameters, message):
    X, y = make_data()
    with pytest.raises(ValueError, match=message):
        regressor_search(**parameters).fit(X, y)


def test_default_search_tries_several_candidates_and_generalises():
    X, y = make_data(n_rows=300, n_features=4)
    X_test, y_test = make_data(n_rows=300, n_features=4, seed=1)
    search = BoostingRegressorCV(device="cpu", cv=3, learning_rate=0.2).fit(X, y)
    assert len(search.cv_curves_) > 1
    assert search.score(X_test, y_test) > 0.85


def test_folds_may_be_given_as_device_arrays():
    X, y = make_data(n_rows=200)
    train = np.arange(100)
    held_out = np.arange(100, 200)
    on_host = regressor_search(cv=[(train, held_out)]).fit(X, y)
    on_device = regressor_search(cv=[(cupy.asarray(train), cupy.asarray(held_out))]).fit(X, y)
    assert on_device.fingerprint_ == on_host.fingerprint_


@pytest.mark.parametrize(("metric", "sign"), [("loss", -1), ("r2", 1)])
def test_higher_scores_are_better_and_a_grid_picks_one_candidate(metric, sign):
    X, y = make_data(n_rows=240, n_features=4)
    grid = [{"max_leaf_nodes": [2, 8]}, {"monotonic_cst": [[1, 1, 1, 1]]}]
    search = regressor_search(param_grid=grid, metrics=[metric], n_estimators=4).fit(X, y)
    results = search.cv_results_
    assert results["mean_test_score"].tolist() == [(sign * curve.mean).max() for curve in search.cv_curves_]
    assert search.best_score_ == results["mean_test_score"].max()
    assert (search.best_index_, results["rank_test_score"][1]) == (1, 1)
    assert results["weight"].tolist() == [0, 1, 0]
    assert results["param_monotonic_cst"].tolist() == [None, None, [1, 1, 1, 1]]
    assert search.members_ == []
