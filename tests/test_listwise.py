"""Survival and ranking, against their definitions written out."""

import itertools

import numpy as np
import pytest
from sklearn.metrics import ndcg_score

import gpuboost
from gpuboost import BoostingRanker, BoostingSurvival
from gpuboost.data.targets import Targets
from gpuboost.exact.sums import running_sums
from gpuboost.kernels import loading
from gpuboost.kernels.arrays import to_host
from gpuboost.losses.ranking import TOP_RANKS, Rankings
from gpuboost.losses.survival import RiskSets
from tests.support import PLAIN, fit_everywhere, make_data


def survival_data(n_rows=300, seed=0):
    (X, y), rng = make_data(n_rows, 3, seed=seed), np.random.default_rng(seed)
    return X, np.ceil(20 * rng.exponential(np.exp(1 - y))) / 20, rng.random(n_rows) < 0.7  # with many ties


def ranking_data(n_rows=400, seed=0):
    X, y = make_data(n_rows, 3, n_classes=4, seed=seed)
    qid = np.random.default_rng(seed).choice(9, n_rows, p=np.arange(1, 10) / 45)
    return X, y * (qid != 2), qid


def test_running_sums():
    for length in (1, 2, 7, 100):
        np.testing.assert_allclose(running_sums(np.arange(length) / 7), np.cumsum(np.arange(length) / 7))


def test_cox_derivatives_are_those_of_breslows_likelihood():
    (_, time, event), weight = survival_data(40), np.float32([0.5, 1.5] * 20)
    scores, risk_sets = np.sin(np.arange(40)), RiskSets(Targets(np.c_[time, event], weight), loading.numpy_kernels())

    def loss(f):
        return sum(
            weight[i] * (np.log((weight * np.exp(f))[time >= time[i]].sum()) - f[i]) for i in np.flatnonzero(event)
        )

    assert risk_sets.loss(scores) == pytest.approx(loss(scores) / weight[event].sum())
    above, below = (np.array([loss(scores + step) for step in sign * 1e-3 * np.eye(40)]) for sign in (1, -1))
    expected = (above - below) / 2e-3, (above + below - 2 * loss(scores)) / 1e-6
    np.testing.assert_allclose(risk_sets.derivatives(scores), expected, atol=1e-5)
    assert np.isfinite(risk_sets.derivatives(scores * 1e4)).all()


def test_concordance_counts_every_comparable_pair():
    X, time, event = survival_data(120)
    model = BoostingSurvival(**PLAIN | {"n_estimators": 2}, metrics=["concordance"]).fit(X, time, event=event)
    risk = model.predict(X)
    pairs = [
        np.sign(risk[i] - risk[j]) / 2 + 0.5
        for i, j in itertools.permutations(range(120), 2)
        if event[i] and (time[i] < time[j] or (time[i] == time[j] and not event[j]))
    ]
    assert (
        model.score(X, time, event=event) == model.history_["train"]["concordance"][-1] == pytest.approx(np.mean(pairs))
    )


def test_survival_curves_without_splits_are_nelson_aalen():
    _, time, event = survival_data()
    model = BoostingSurvival(**PLAIN).fit(np.zeros((300, 1)), time, event=event)
    hazard = np.cumsum([(event & (time == each)).sum() / (time >= each).sum() for each in model.event_times_])
    np.testing.assert_allclose(model.predict_survival_function([[0]])[0], np.exp(-hazard))
    assert model.predict_survival_function([[0]], [-1, 1e9])[0] == pytest.approx([1, np.exp(-hazard[-1])])


def test_survival_learns_the_same_bytes_everywhere(tmp_path):
    (X, time, event), (X_val, time_val, event_val) = survival_data(), survival_data(seed=1)
    model = BoostingSurvival(
        **PLAIN | {"n_estimators": 10, "subsample": 0.8, "max_leaf_nodes": 6}, metrics=["loss", "concordance"]
    )
    validation = {"X_val": X_val, "time_val": time_val, "event_val": event_val}
    model = fit_everywhere(model, X, time, event=event, sample_weight=np.arange(300) % 4, **validation)
    assert model.score(X_val, time_val, event=event_val) > 0.7
    curves = model.predict_survival_function(X[np.argsort(model.predict(X))])
    assert (np.diff(curves, axis=0) <= 1e-15).all()
    assert (np.diff(curves, axis=1) <= 1e-15).all()
    model.save(tmp_path / "model")
    assert (
        gpuboost.load(tmp_path / "model").predict_survival_function(X).tobytes()
        == model.predict_survival_function(X).tobytes()
    )


@pytest.mark.parametrize(
    "make_kernels", [loading.numpy_kernels, loading.numba_kernels, lambda n: loading.cuda_kernels(0, n)]
)
def test_lambdas_are_pair_pulls_times_the_change_in_ndcg(make_kernels):
    (_, y, qid), kernels = ranking_data(250), make_kernels(2)
    scores, expected = np.round(np.sin(np.arange(250)), 1), np.zeros((2, 250))
    for rows in (np.flatnonzero(qid == each) for each in np.unique(qid)):
        rows, discount = rows[np.argsort(-scores[rows], kind="stable")], 1 / np.log2(2 + np.arange(len(rows)))
        ideal = (np.sort(2.0 ** y[rows] - 1)[::-1] * discount)[:TOP_RANKS].sum()
        for (a, i), (b, j) in itertools.permutations(enumerate(rows), 2):
            if y[i] > y[j] and min(a, b) < TOP_RANKS:
                change, wrong = (
                    (2.0 ** y[i] - 2.0 ** y[j]) * abs(discount[a] - discount[b]) / ideal,
                    1 / (1 + np.exp(scores[i] - scores[j])),
                )
                expected[0, [i, j]] += -change * wrong, change * wrong
                expected[1, [i, j]] += change * wrong * (1 - wrong)
    with kernels.scope():
        found = [
            to_host(each) for each in Rankings(Targets(np.c_[y, qid], None), kernels).derivatives(kernels.load(scores))
        ]
    np.testing.assert_allclose(found, expected, atol=1e-6)


def test_ranker_learns_the_same_bytes_everywhere(tmp_path):
    (X, y, qid), (X_val, y_val, qid_val) = ranking_data(), ranking_data(seed=1)
    model = BoostingRanker(**PLAIN | {"n_estimators": 12, "l2_regularization": 0.01}, metrics=["ndcg@5", "ndcg"])
    model = fit_everywhere(model, X, y, qid=qid, sample_weight=1 + qid % 2, X_val=X_val, y_val=y_val, qid_val=qid_val)
    assert model.history_["validation"]["ndcg@5"].max() == model.score(X_val, y_val, qid=qid_val, k=5) > 0.85
    tie_free = model.predict(X_val) - 1e-12 * np.arange(400)
    by_query = [
        ndcg_score([2.0 ** y_val[qid_val == q] - 1], [tie_free[qid_val == q]], k=5) if q != 2 else 1 for q in range(9)
    ]
    assert model.score(X_val, y_val, qid=qid_val, k=5) == pytest.approx(np.mean(by_query))
    model.save(tmp_path / "model")
    assert gpuboost.load(tmp_path / "model").fingerprint_ == model.fingerprint_


def test_queries_may_be_interleaved_and_named():
    X, y, qid = ranking_data()
    order, model = np.argsort(qid, kind="stable"), BoostingRanker(**PLAIN)
    grouped = model.fit(X[order], y[order], qid=qid[order]).fingerprint_
    assert model.fit(X, y, qid=[f"query {9 - each}" for each in qid]).fingerprint_ == grouped


def test_whole_queries_are_held_out():
    X, y, qid = ranking_data()
    model = BoostingRanker(**PLAIN, early_stopping=True).fit(X, y, qid=qid)
    assert 400 - model.tree_table()["count"][0] in np.bincount(qid)


def test_bad_input():
    X, y, qid = ranking_data()
    for changes, message in [
        ({"qid": None}, "needs qid"),
        ({"y": y + 0.5}, "whole grades"),
        ({"sample_weight": 1 + y}, "same for all"),
    ]:
        with pytest.raises(ValueError, match=message):
            BoostingRanker(**PLAIN).fit(**{"X": X, "y": y, "qid": qid} | changes)
    for event in (y, 0 * y):
        with pytest.raises(ValueError, match="event must be"):
            BoostingSurvival(**PLAIN).fit(X, y, event=event)


def test_censored_model_is_not_scored_without_events():
    X, time = make_data()
    with pytest.raises(ValueError, match="needs `event`"):
        BoostingSurvival(**PLAIN).fit(X, time, event=X[:, 1] > np.median(X[:, 1])).score(X, time)
