"""A search without a grid: its members, their weights, and the one model that they become."""

import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.metrics import log_loss, mean_pinball_loss, mean_poisson_deviance, mean_squared_error, roc_auc_score
from sklearn.model_selection import KFold

import gpuboost
from gpuboost import BoostingClassifierCV, BoostingRegressor, BoostingRegressorCV
from gpuboost.engine import blending
from gpuboost.estimators import cross_validation, defaults, portfolio
from tests.support import CPU, KERNEL_SETS, fit_everywhere, make_data

SPLITTER = KFold(3)
QUICK = CPU | {"n_estimators": 15, "learning_rate": 0.4, "cv": SPLITTER, "n_jobs": 1}
N_ROWS = 300
WEIGHT = 1.0 + np.arange(N_ROWS) % 4


@pytest.fixture(autouse=True, scope="module")
def fixed_members():
    """So that the tests do not depend on how the table is tuned."""
    members = [
        {},
        {"max_depth": 6, "depth_spread": 0, "random_splits": 1.0, "max_features": 0.7},
        {"max_depth": 3, "depth_spread": 0},
        {"l2_regularization": 3.0},
        {"max_label_pairs": 36},
    ]
    with pytest.MonkeyPatch.context() as patch:
        tuned_members = portfolio.MEMBERS
        patch.setattr(portfolio, "MEMBERS", members)
        patch.setattr(cross_validation, "member_with_pairs", lambda search, best, models, n_rows: best)
        yield tuned_members


@pytest.fixture(scope="module")
def searched(fixed_members):
    """A fitted search of several members, with its features and target. One column has labels."""
    X, y = make_data(N_ROWS, n_features=4, missing=0.05)
    X[:, 3] = np.arange(N_ROWS) % 7
    y += X[:, 3] % 2
    search = BoostingRegressorCV(**QUICK, categorical_features=[3]).fit(X, y, WEIGHT)
    assert len(search.members_) > 1
    return search, X, y


def fit_members(model, X, y, weight=None, **options):
    """Each member of a combined model as a plain fit, after its weight."""
    return [
        (member["weight"], BoostingRegressor(**CPU, **member["parameters"], **options).fit(X, y, weight))
        for member in model.members_
    ]


def test_model_is_the_weighted_sum_of_plain_fits(searched):
    search, X, y = searched
    members = fit_members(search, X, y, WEIGHT, categorical_features=[3])
    assert sum(weight for weight, _ in members) == pytest.approx(1)
    assert search.n_estimators_ == sum(model.n_estimators_ for _, model in members)
    for read in (lambda each: each.predict(X), lambda each: each.shap_values(X), lambda each: each.expected_value_):
        np.testing.assert_allclose(read(search), sum(weight * read(model) for weight, model in members), atol=1e-12)

    gains = sum(
        weight * model.feature_importances_ * model.model_.forest.nodes["gain"].sum() for weight, model in members
    )
    np.testing.assert_allclose(search.feature_importances_, gains / gains.sum())


def test_rounds_are_interleaved(searched):
    """Part of the way through, each member is as far through its own rounds, give or take one."""
    search, X, y = searched
    members = fit_members(search, X, y, WEIGHT, categorical_features=[3])
    own_rounds = [model.n_estimators_ // 2 for _, model in members]
    halves = sum(
        weight * model.predict(X, n_estimators=n) for (weight, model), n in zip(members, own_rounds, strict=True)
    )
    np.testing.assert_allclose(search.predict(X, n_estimators=sum(own_rounds)), halves, atol=1e-12)


def test_folds_have_combined_models_and_the_score_is_theirs(searched):
    search, X, y = searched
    losses = []
    for estimator, (train, held) in zip(search.fold_estimators_, SPLITTER.split(X), strict=True):
        members = fit_members(estimator, X[train], y[train], WEIGHT[train], categorical_features=[3])
        expected = sum(weight * model.predict(X[held]) for weight, model in members)
        np.testing.assert_allclose(search.oof_prediction_[held], expected, atol=1e-12)
        assert search.oof_prediction_[held].tolist() == estimator.predict(X[held]).tolist()
        losses.append(mean_squared_error(y[held], expected, sample_weight=WEIGHT[held]))
        assert estimator.history_["validation"]["loss"][-1] == pytest.approx(losses[-1])
    assert search.best_score_ == pytest.approx(-np.mean(losses))
    assert search.best_score_ > search.cv_results_["mean_test_score"].max()


def test_weights_are_those_of_greedy_selection(searched):
    search, X, y = searched
    results = search.cv_results_
    held_predictions = np.empty((len(results["params"]), N_ROWS))
    for predictions, changes, n_rounds in zip(
        held_predictions, results["params"], results["n_estimators"], strict=True
    ):
        model = BoostingRegressor(**CPU, **changes, n_estimators=n_rounds, learning_rate=0.4, categorical_features=[3])
        for train, held in SPLITTER.split(X):
            predictions[held] = model.fit(X[train], y[train], WEIGHT[train]).predict(X[held])

    def loss_of(picks):
        errors = (held_predictions[picks].mean(axis=0) - y) ** 2
        return np.mean([np.average(errors[held], weights=WEIGHT[held]) for _, held in SPLITTER.split(X)])

    steps = [[]]
    for _ in range(blending.GREEDY_STEPS):
        steps.append(min(([*steps[-1], number] for number in range(len(held_predictions))), key=loss_of))
    best = min(steps[1:], key=loss_of)
    np.testing.assert_allclose(results["weight"], np.bincount(best, minlength=len(held_predictions)) / len(best))


def test_history_is_the_combined_models(searched, monkeypatch):
    search, X, y = searched
    staged = [mean_squared_error(y, each, sample_weight=WEIGHT) for each in search.staged_predict(X)]
    np.testing.assert_allclose(search.history_["train"]["loss"], staged, rtol=1e-6)

    # On large data, rounds are skipped.
    monkeypatch.setattr(blending, "HISTORY_SCORES", 1)
    monkeypatch.setattr(blending, "FEWEST_MEASURED_ROUNDS", 4)
    sparse = clone(search).fit(X, y, WEIGHT).history_["train"]["loss"]
    measured = np.flatnonzero(~np.isnan(sparse))
    assert 3 <= len(measured) <= 4
    assert measured[-1] == search.n_estimators_ - 1
    np.testing.assert_allclose(sparse[measured], np.array(staged)[measured], rtol=1e-6)


def test_best_parameters_and_a_clone_give_the_best_member(searched):
    search, X, y = searched
    (_, best_member), *_ = fit_members(search, X, y, WEIGHT, categorical_features=[3])
    from_parameters = BoostingRegressor(**CPU, **search.best_params_, categorical_features=[3])
    for model in (from_parameters, clone(search.best_estimator_)):
        assert model.fit(X, y, WEIGHT).fingerprint_ == best_member.fingerprint_
    assert search.parameters_ == best_member.parameters_
    assert search.cv_results_["rank_test_score"][search.best_index_] == 1


def test_saved_model_keeps_its_record_and_takes_a_warm_start(searched, tmp_path):
    search, X, y = searched
    search.save(tmp_path / "model")
    loaded = gpuboost.load(tmp_path / "model")
    for model in (loaded, pickle.loads(pickle.dumps(search))):
        assert model.fingerprint_ == search.fingerprint_
        assert (model.members_, model.parameters_) == (search.members_, search.parameters_)
        assert model.history_["train"]["loss"].tolist() == search.history_["train"]["loss"].tolist()

    n_rounds = search.n_estimators_
    loaded.set_params(warm_start=True, n_estimators=n_rounds + 3).fit(X, y, WEIGHT)
    assert loaded.predict(X, n_estimators=n_rounds).tolist() == search.predict(X).tolist()
    assert loaded.members_ == search.members_
    assert (np.diff(loaded.history_["train"]["loss"][n_rounds - 1 :]) < 0).tolist() == [True] * 3


def test_same_bytes_on_every_kernel_set():
    X, y = make_data(n_rows=90, n_features=3, n_classes=3)
    search = BoostingClassifierCV(**QUICK | {"n_estimators": 2, "cv": 2, "learning_rate": 1.0}, max_depth=2, max_bins=8)
    on_cpu = fit_everywhere(search, X, y, sample_weight=WEIGHT[:90], is_costly=True)
    assert len(on_cpu.members_) > 1
    portable = search.set_params(**KERNEL_SETS["portable"]).fit(X, y, WEIGHT[:90])
    assert portable.best_score_ == on_cpu.best_score_


def mean_over_folds(metric, y, predictions, weight):
    return np.mean([metric(y[held], predictions[held], sample_weight=weight[held]) for _, held in SPLITTER.split(y)])


def mean_pinball_of_two(y, predictions, sample_weight):
    pairs = zip(predictions.T, (0.2, 0.8), strict=True)
    return np.mean([mean_pinball_loss(y, each, alpha=level, sample_weight=sample_weight) for each, level in pairs])


def test_score_of_a_loss_with_an_offset():
    X, y = make_data(N_ROWS, n_features=4)
    offset = np.log(WEIGHT[::-1])
    counts = np.floor(np.exp(y / 3 + offset))
    search = BoostingRegressorCV(**QUICK, loss="poisson").fit(X, counts, WEIGHT, offset=offset)
    deviance = mean_over_folds(mean_poisson_deviance, counts, search.oof_prediction_, WEIGHT)
    assert len(search.members_) > 1
    assert search.best_score_ == pytest.approx(-deviance / 2, rel=1e-5)


def test_score_of_several_outputs():
    X, y = make_data(N_ROWS, n_features=4)
    targets = np.column_stack([y, 1000 * X[:, 0] * X[:, 2]])
    search = BoostingRegressorCV(**QUICK).fit(X, targets, WEIGHT)
    assert len(search.members_) > 1
    assert -search.best_score_ == pytest.approx(
        mean_over_folds(mean_squared_error, targets, search.oof_prediction_, WEIGHT)
    )


def test_quantiles_keep_their_large_leaves(fixed_members):
    assert "min_samples_leaf" not in set().union(*fixed_members)
    X, y = make_data(N_ROWS, n_features=4)
    search = BoostingRegressorCV(**QUICK, loss="quantile", quantile=[0.2, 0.8]).fit(X, y, WEIGHT)
    assert "param_min_samples_leaf" not in search.cv_results_
    raw_scores = np.empty((N_ROWS, 2))  # Unlike predictions, these are not sorted.
    for estimator, (_, held) in zip(search.fold_estimators_, SPLITTER.split(X), strict=True):
        raw_scores[held] = estimator.expected_value_ + estimator.shap_values(X[held]).sum(axis=1)
    assert len(search.members_) > 1
    assert -search.best_score_ == pytest.approx(mean_over_folds(mean_pinball_of_two, y, raw_scores, WEIGHT))


def brier(y, probability, sample_weight):
    return np.average((y - probability) ** 2, weights=sample_weight)


@pytest.mark.parametrize(
    ("n_classes", "metric", "reference", "sign"),
    [(3, "loss", log_loss, -1), (2, "auc", roc_auc_score, 1), (2, brier, brier, -1)],
)
def test_score_of_the_deciding_metric_with_class_weights(n_classes, metric, reference, sign):
    X, y = make_data(N_ROWS, n_features=4, n_classes=n_classes)
    search = BoostingClassifierCV(**QUICK | {"n_estimators": 8}, metrics=[metric], class_weight={0: 3.0})
    probabilities = search.fit(X, y, WEIGHT).oof_prediction_
    if n_classes == 2:
        probabilities = probabilities[:, 1]
    expected = mean_over_folds(reference, y, probabilities, WEIGHT * np.where(y == 0, 3, 1))
    assert len(search.members_) > 1
    assert search.best_score_ == pytest.approx(sign * expected, rel=1e-5)


def test_given_values_and_constraints_hold_for_every_member():
    X, y = make_data(N_ROWS, n_features=4)
    given = {"max_depth": 1, "l2_regularization": 2.0, "monotonic_cst": np.array([1, 0, 0, 0])}
    search = BoostingRegressorCV(**QUICK, **given).fit(X, y)
    assert len(search.cv_curves_) > 1
    assert not any(set(curve.params) & set(given) for curve in search.cv_curves_)
    assert search.model_.forest.depth.max() == 1
    assert (np.diff(search.partial_dependence(0).values) >= 0).all()


def make_labels(pairs_matter):
    """Two columns of labels. Each pair of labels has only a few rows."""
    random = np.random.default_rng(0)
    X = random.integers(20, size=(1500, 2))
    effects = random.normal(size=(20, 20))
    y = effects[0, X[:, 0]] + effects[1, X[:, 1]] + random.normal(size=1500)
    return X, (y + effects[X[:, 0], X[:, 1]] if pairs_matter else random.normal(size=1500))


def test_members_with_and_without_pairs_are_combined(tmp_path):
    X, y = make_labels(pairs_matter=True)
    search = BoostingRegressorCV(**QUICK, categorical_features=[0, 1]).fit(X, y)
    assert {member["parameters"]["max_label_pairs"] for member in search.members_} == {0, 36}
    expected = sum(
        weight * model.predict(X) for weight, model in fit_members(search, X, y, categorical_features=[0, 1])
    )
    search.save(tmp_path / "model")
    np.testing.assert_allclose(gpuboost.load(tmp_path / "model").predict(X), expected, atol=1e-12)


def test_noise_earns_few_rounds_and_no_member_with_pairs():
    X, y = make_labels(pairs_matter=False)
    search = BoostingRegressorCV(**CPU, categorical_features=[0, 1], n_jobs=1).fit(X, y)
    assert "param_max_label_pairs" not in search.cv_results_
    assert search.predict(X).std() < 0.05


def test_rounds_are_scaled_for_all_rows_and_bounded(monkeypatch):
    monkeypatch.setattr(defaults, "MOST_CHOSEN_ROUNDS", 30)
    X, y = make_data(N_ROWS, n_features=4)
    bounded = BoostingRegressorCV(**CPU, cv=2, n_jobs=1).fit(X, X[:, 0])
    assert {len(curve.mean) for curve in bounded.cv_curves_} == {30 / defaults.SPEED_UP}
    # The final model spreads the learning of 30 rounds over more.
    assert bounded.best_params_["learning_rate"] == defaults.LOWEST_REFINED_RATE
    assert bounded.best_params_["n_estimators"] == round(30 * defaults.LOWEST_RATE / defaults.LOWEST_REFINED_RATE)

    scaled = BoostingRegressorCV(**QUICK | {"n_estimators": 100, "cv": 4, "learning_rate": 0.6}, n_iter_no_change=5)
    n_fold_rounds = scaled.fit(X, y).cv_results_["n_estimators"][scaled.best_index_]
    assert scaled.best_params_["n_estimators"] == round(n_fold_rounds / 0.75**0.5) > n_fold_rounds


def test_results_make_a_data_frame(searched):
    search, _, _ = searched
    frame = pd.DataFrame(search.cv_results_)
    assert frame["params"].tolist() == [curve.params for curve in search.cv_curves_]
    assert frame["param_max_depth"].tolist() == [6, 6, 3, 6]
    splits = frame[[f"split{fold}_test_score" for fold in range(3)]]
    np.testing.assert_allclose(frame["mean_test_score"], splits.mean(axis=1))
    np.testing.assert_allclose(frame["std_test_score"], splits.std(axis=1, ddof=0))
    assert sorted(frame["weight"][frame["weight"] > 0]) == sorted(member["weight"] for member in search.members_)


def test_real_members_share_their_intercept_and_features(fixed_members):
    automatic = {name for name, value in BoostingRegressor().get_params().items() if value == "auto"}
    assert set().union(*fixed_members) <= automatic
    assert len({member["max_label_pairs"] for member in fixed_members if member.get("max_label_pairs")}) <= 1
