"""The tolerance of early stopping, and `best_score_`."""

import pickle

import numpy as np
import pytest
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.metrics import get_scorer, make_scorer, mean_squared_error, r2_score

import gpuboost
from gpuboost import BoostingClassifier, BoostingRanker, BoostingRegressor, BoostingRegressorCV
from gpuboost.engine.metrics import LOSS
from gpuboost.engine.monitor import Monitor
from gpuboost.estimators import defaults
from gpuboost.estimators.rounds import RoundsSearch
from tests.support import KERNEL_SETS, PLAIN, make_data, regressor

PORTABLE = KERNEL_SETS["portable"]
X, Y = make_data(200, 3)
X_VAL, Y_VAL = make_data(100, 3, seed=1)
VALIDATION = {"X_val": X_VAL, "y_val": Y_VAL}
STOPPING = {"n_estimators": 100, "learning_rate": 0.5, "n_iter_no_change": 4}


@pytest.mark.parametrize("tol", [0.0, 0.05, 0.5])
def test_tol_stops_where_scikit_learns_does(tol):
    peer = HistGradientBoostingRegressor(n_iter_no_change=4, tol=tol)
    for steps in np.random.default_rng(0).normal(-0.1, 0.2, (40, 200)):
        losses = np.cumsum(steps)
        monitor = Monitor([LOSS], len(losses), patience=4, tol=tol)
        while monitor.n_left:
            monitor.review(losses[monitor.n_done].reshape(1, 1))
        stops = [n_done for n_done in range(1, len(losses)) if peer._should_stop(-losses[:n_done])]
        assert monitor.n_done == min(stops, default=len(losses))
        assert monitor.best_round == 1 + losses[: monitor.n_done].argmin()


@pytest.mark.parametrize("kernel_set", ["numba", "cuda"])
def test_tol_ends_a_fit_sooner_and_keeps_the_best_round(kernel_set):
    whole_curve = regressor(**STOPPING).fit(X, Y, **VALIDATION).history_["validation"]["loss"]
    model = regressor(**STOPPING, **KERNEL_SETS[kernel_set], tol=0.2).fit(X, Y, **VALIDATION)
    curve = model.history_["validation"]["loss"]
    assert len(curve) < len(whole_curve)
    assert curve.tolist() == whole_curve[: len(curve)].tolist()
    assert curve[-5] - curve[-4:].min() <= 0.2 < curve[-6] - curve[-5:-1].min()
    assert model.n_estimators_ == 1 + curve.argmin()


def test_tol_ends_a_searchs_candidates_sooner():
    search = BoostingRegressorCV(**PLAIN | STOPPING, cv=2, param_grid={}, tol=100).fit(X, Y)
    assert len(search.cv_curves_[0].mean) == 1 + STOPPING["n_iter_no_change"]


@pytest.mark.parametrize("early_stopping", [None, False])
def test_best_score_is_that_of_the_kept_model_on_the_validation_rows(early_stopping, tmp_path):
    model = regressor(**STOPPING, early_stopping=early_stopping).fit(X, Y, **VALIDATION)
    assert model.best_score_ == pytest.approx(-mean_squared_error(Y_VAL, model.predict(X_VAL)))
    model.save(tmp_path / "model")
    assert gpuboost.load(tmp_path / "model").best_score_ == model.best_score_
    assert pickle.loads(pickle.dumps(model)).best_score_ == model.best_score_


def test_best_score_of_a_function_needs_its_direction(tmp_path):
    for model in (regressor(metrics=r2_score), regressor(metrics=make_scorer(r2_score), early_stopping=False)):
        assert model.fit(X, Y, **VALIDATION).best_score_ == pytest.approx(model.score(X_VAL, Y_VAL))
        model.save(tmp_path / "model")
        assert gpuboost.load(tmp_path / "model").best_score_ == model.best_score_
    assert not hasattr(regressor(metrics=r2_score, early_stopping=False).fit(X, Y, **VALIDATION), "best_score_")


def test_fit_without_held_out_rows_says_how_to_get_a_best_score():
    model = regressor(warm_start=True).fit(X, Y, **VALIDATION)
    with pytest.raises(AttributeError, match="X_val"):
        _ = model.set_params(n_estimators=8).fit(X, Y).best_score_


def test_warm_start_that_gains_nothing_scores_the_model_on_the_new_rows():
    model = regressor(warm_start=True).fit(X, Y, **VALIDATION)
    best_possible = model.predict(X_VAL)
    model.set_params(**STOPPING).fit(X, Y, X_val=X_VAL, y_val=best_possible)
    assert (model.n_estimators_, model.best_score_) == (PLAIN["n_estimators"], 0)


@pytest.fixture
def short_trials(monkeypatch, no_self_check):
    monkeypatch.setattr(defaults, "MOST_CHOSEN_ROUNDS", 4)


def default_fit(estimator, **parameters):
    """Its trial's folds are the same whatever the metric."""
    return estimator(**PLAIN | PORTABLE | {"n_estimators": "auto", "max_depth": 2} | parameters)


@pytest.mark.parametrize(
    ("n_classes", "name"),
    [(0, "neg_mean_squared_error"), (0, "r2"), (2, "roc_auc"), (2, "average_precision"), (3, "f1_macro")],
)
def test_default_fit_scores_its_trial_by_the_first_metric(n_classes, name, short_trials):
    _, y = make_data(200, 3, n_classes)
    estimator = BoostingClassifier if n_classes else BoostingRegressor
    weight = 1.0 + np.arange(200) % 3
    by_loss, by_name, by_scorer = (
        default_fit(estimator, metrics=metric).fit(X, y, weight) for metric in ("loss", name, get_scorer(name))
    )
    assert by_loss.fingerprint_ == by_name.fingerprint_ == by_scorer.fingerprint_
    assert by_name.best_score_ == pytest.approx(by_scorer.best_score_)
    assert (by_name.best_score_ == by_loss.best_score_) == (name == "neg_mean_squared_error")


def test_default_fit_of_a_ranker_has_one_best_score_everywhere(short_trials):
    _, grades = make_data(200, 3, n_classes=3)
    qid = np.arange(200) // 10
    whole_ndcg = default_fit(BoostingRanker, metrics="ndcg").fit(X, grades, qid=qid).best_score_
    for kernel_set in ("portable", "numba", "cuda"):
        # No query has more than ten rows, so the default cutoff changes nothing.
        assert default_fit(BoostingRanker, **KERNEL_SETS[kernel_set]).fit(X, grades, qid=qid).best_score_ == whole_ndcg
    assert default_fit(BoostingRanker, metrics="ndcg@1").fit(X, grades, qid=qid).best_score_ < whole_ndcg


def test_scorer_that_refuses_a_fold_does_not_end_a_default_fit(short_trials):
    y = np.where(np.arange(200) < 3, 2, Y > 1.5)
    assert 0.5 < default_fit(BoostingClassifier, metrics="roc_auc_ovo").fit(X, y).best_score_ <= 1


def test_resumed_default_fit_has_the_trials_score(short_trials, tmp_path, monkeypatch):
    expected = default_fit(BoostingRegressor, metrics="r2").fit(X, Y).best_score_
    model = default_fit(BoostingRegressor, metrics="r2", checkpoint=tmp_path / "rounds", callbacks=lambda *_: True)
    assert not hasattr(model.fit(X, Y), "best_score_")
    monkeypatch.delattr(RoundsSearch, "choose")
    assert model.set_params(callbacks=()).fit(X, Y).best_score_ == expected


def test_search_passes_its_best_score_on(tmp_path):
    search = BoostingRegressorCV(**PLAIN, cv=2, param_grid={"max_depth": [1, 3]}).fit(X, Y)
    search.save(tmp_path / "model")
    assert search.best_score_ == search.best_estimator_.best_score_ == gpuboost.load(tmp_path / "model").best_score_
    assert search.best_score_ == np.mean([fold.best_score_ for fold in search.fold_estimators_])


def test_one_metric_and_one_callback_need_no_list(tmp_path):
    model = regressor(**PORTABLE, metrics="mae", callbacks=lambda n_rounds, _: n_rounds == 2).fit(X, Y)
    assert {name: len(values) for name, values in model.history_["train"].items()} == {"mae": 2}
    model.save(tmp_path / "model")
    loaded = gpuboost.load(tmp_path / "model")
    assert (loaded.metrics, loaded.callbacks) == ("mae", ())
