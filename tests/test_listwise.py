"""Survival and ranking, against their definitions written out as loops over rows and pairs."""

import itertools
from functools import partial

import numpy as np
import pytest
from sklearn.metrics import ndcg_score

import gpuboost
from gpuboost import BoostingRanker, BoostingSurvival
from gpuboost.data.targets import Targets
from gpuboost.exact.sums import running_sums
from gpuboost.kernels import loading
from gpuboost.kernels.arrays import to_host
from gpuboost.losses.ranking import TRUNCATION_LEVEL, Rankings
from gpuboost.losses.survival import RiskSets
from tests.support import PLAIN, fit_everywhere, make_data

N_QUERIES = 9
QUERY_WITHOUT_RELEVANT_ROWS = 2


def survival_data(n_rows=300, seed=0):
    """Features, times with many ties, and whether each row had its event."""
    X, y = make_data(n_rows, 3, seed=seed)
    rng = np.random.default_rng(seed)
    time = np.ceil(20 * rng.exponential(np.exp(1 - y))) / 20
    event = rng.random(n_rows) < 0.7
    return X, time, event


def ranking_data(n_rows=400, seed=0):
    """Features, relevance and interleaved queries, some shorter than the truncation level and some longer."""
    X, relevance = make_data(n_rows, 3, n_classes=4, seed=seed)
    relative_sizes = np.arange(1, N_QUERIES + 1)
    qid = np.random.default_rng(seed).choice(N_QUERIES, n_rows, p=relative_sizes / relative_sizes.sum())
    relevance[qid == QUERY_WITHOUT_RELEVANT_ROWS] = 0
    return X, relevance, qid


def test_running_sums():
    for length in (1, 2, 7, 100):
        values = np.arange(length) / 7
        np.testing.assert_allclose(running_sums(values), np.cumsum(values))


def test_cox_derivatives_are_those_of_breslows_likelihood():
    n_rows = 40
    _, time, event = survival_data(n_rows)
    weight = np.tile(np.float32([0.5, 1.5]), n_rows // 2)
    scores = np.sin(np.arange(n_rows))
    risk_sets = RiskSets(Targets(np.column_stack([time, event]), weight), loading.numpy_kernels())

    def total_loss(scores):
        risk = weight * np.exp(scores)
        total = 0.0
        for row in np.flatnonzero(event):
            is_at_risk = time >= time[row]
            total += weight[row] * (np.log(risk[is_at_risk].sum()) - scores[row])
        return total

    assert risk_sets.loss(scores) == pytest.approx(total_loss(scores) / weight[event].sum())

    step = 1e-3
    above = np.array([total_loss(scores + step * direction) for direction in np.eye(n_rows)])
    below = np.array([total_loss(scores - step * direction) for direction in np.eye(n_rows)])
    slopes = (above - below) / (2 * step)
    curvatures = (above + below - 2 * total_loss(scores)) / step**2
    np.testing.assert_allclose(risk_sets.derivatives(scores), [slopes, curvatures], atol=1e-5)
    assert np.isfinite(risk_sets.derivatives(scores * 1e4)).all()


def test_concordance_counts_every_comparable_pair():
    X, time, event = survival_data(120)
    model = BoostingSurvival(**PLAIN | {"n_estimators": 2}, metrics=["concordance"]).fit(X, time, event=event)
    risk = model.predict(X)  # Two trees leave many of these tied.

    credits = []
    for first, second in itertools.permutations(range(len(time)), 2):
        is_later = time[second] > time[first]
        is_censored_then = time[second] == time[first] and not event[second]
        if event[first] and (is_later or is_censored_then):
            credits.append(0.5 + 0.5 * np.sign(risk[first] - risk[second]))

    concordance = model.score(X, time, event=event)
    assert concordance == model.history_["train"]["concordance"][-1]
    assert concordance == pytest.approx(np.mean(credits))


def test_survival_curves_without_splits_are_nelson_aalen():
    _, time, event = survival_data()
    model = BoostingSurvival(**PLAIN).fit(np.zeros((len(time), 1)), time, event=event)
    n_events = np.array([np.sum(event & (time == event_time)) for event_time in model.event_times_])
    n_at_risk = np.array([np.sum(time >= event_time) for event_time in model.event_times_])
    survival = np.exp(-np.cumsum(n_events / n_at_risk))
    np.testing.assert_allclose(model.predict_survival_function([[0]])[0], survival)

    before_and_after_all_events = [-1, 1e9]
    assert model.predict_survival_function([[0]], before_and_after_all_events)[0] == pytest.approx([1, survival[-1]])


def test_survival_learns_the_same_bytes_everywhere(tmp_path):
    X, time, event = survival_data()
    X_val, time_val, event_val = survival_data(seed=1)
    parameters = PLAIN | {"n_estimators": 10, "subsample": 0.8, "max_leaf_nodes": 6}
    model = BoostingSurvival(**parameters, metrics=["loss", "concordance"])
    validation = {"X_val": X_val, "time_val": time_val, "event_val": event_val}
    model = fit_everywhere(model, X, time, event=event, sample_weight=np.arange(len(time)) % 4, **validation)
    assert model.score(X_val, time_val, event=event_val) > 0.7

    # Survival falls both with the risk and with time.
    by_rising_risk = np.argsort(model.predict(X))
    curves = model.predict_survival_function(X[by_rising_risk])
    assert (np.diff(curves, axis=0) <= 1e-15).all()
    assert (np.diff(curves, axis=1) <= 1e-15).all()

    model.save(tmp_path / "model")
    loaded = gpuboost.load(tmp_path / "model")
    assert loaded.predict_survival_function(X).tobytes() == model.predict_survival_function(X).tobytes()


def lambdarank_derivatives(scores, relevance, qid):
    """The gradients and hessians by their definition, one pair at a time."""
    gain = 2.0**relevance - 1
    gradients = np.zeros(len(scores))
    hessians = np.zeros(len(scores))
    for query in np.unique(qid):
        rows = np.flatnonzero(qid == query)
        ranked_rows = rows[np.argsort(-scores[rows], kind="stable")]
        discount = 1 / np.log2(2 + np.arange(len(rows)))
        ideal_gain = np.sort(gain[rows])[::-1]
        ideal_dcg = (ideal_gain * discount)[:TRUNCATION_LEVEL].sum()
        for better_position, worse_position in itertools.permutations(range(len(rows)), 2):
            better = ranked_rows[better_position]
            worse = ranked_rows[worse_position]
            is_near_top = min(better_position, worse_position) < TRUNCATION_LEVEL
            if gain[better] > gain[worse] and is_near_top:
                discount_change = abs(discount[better_position] - discount[worse_position])
                ndcg_change = (gain[better] - gain[worse]) * discount_change / ideal_dcg
                wrong_order_probability = 1 / (1 + np.exp(scores[better] - scores[worse]))
                pair_lambda = ndcg_change * wrong_order_probability
                gradients[better] -= pair_lambda
                gradients[worse] += pair_lambda
                hessians[[better, worse]] += pair_lambda * (1 - wrong_order_probability)
    return gradients, hessians


@pytest.mark.parametrize(
    "make_kernels",
    [loading.numpy_kernels, loading.numba_kernels, partial(loading.cuda_kernels, 0)],
    ids=["portable", "numba", "cuda"],
)
def test_lambdas_are_logistic_gradients_times_the_change_in_ndcg(make_kernels):
    _, relevance, qid = ranking_data(250)
    scores = np.round(np.sin(np.arange(len(qid))), 1)  # Rounding makes many of them tie.
    n_threads = 2
    kernels = make_kernels(n_threads)
    with kernels.scope():
        rankings = Rankings(Targets(np.column_stack([relevance, qid]), None), kernels)
        gradients, hessians = rankings.derivatives(kernels.load(scores))
        found = [to_host(gradients), to_host(hessians)]
    np.testing.assert_allclose(found, lambdarank_derivatives(scores, relevance, qid), atol=1e-6)


def scikit_learn_ndcg(scores, relevance, qid, k):
    """The mean over the queries, under gpuboost's rules for ties and for a query without relevant rows."""
    untied_scores = scores - 1e-12 * np.arange(len(scores))
    gain = 2.0**relevance - 1
    by_query = []
    for query in range(N_QUERIES):
        in_query = qid == query
        if query == QUERY_WITHOUT_RELEVANT_ROWS:
            by_query.append(1.0)
        else:
            by_query.append(ndcg_score([gain[in_query]], [untied_scores[in_query]], k=k))
    return np.mean(by_query)


def test_ranker_learns_the_same_bytes_everywhere(tmp_path):
    X, y, qid = ranking_data()
    X_val, y_val, qid_val = ranking_data(seed=1)
    model = BoostingRanker(**PLAIN | {"n_estimators": 12, "l2_regularization": 0.01}, metrics=["ndcg@5", "ndcg"])
    model = fit_everywhere(model, X, y, qid=qid, sample_weight=1 + qid % 2, X_val=X_val, y_val=y_val, qid_val=qid_val)

    ndcg = model.score(X_val, y_val, qid=qid_val, k=5)
    assert ndcg > 0.85
    assert ndcg == model.history_["validation"]["ndcg@5"].max()
    assert ndcg == pytest.approx(scikit_learn_ndcg(model.predict(X_val), y_val, qid_val, k=5))

    model.save(tmp_path / "model")
    assert gpuboost.load(tmp_path / "model").fingerprint_ == model.fingerprint_


def test_queries_may_be_interleaved_and_named():
    X, y, qid = ranking_data()
    order = np.argsort(qid, kind="stable")
    grouped = BoostingRanker(**PLAIN).fit(X[order], y[order], qid=qid[order])
    names = [f"query {N_QUERIES - query}" for query in qid]  # They sort in the opposite order.
    interleaved = BoostingRanker(**PLAIN).fit(X, y, qid=names)
    assert interleaved.fingerprint_ == grouped.fingerprint_


def test_whole_queries_are_held_out():
    X, y, qid = ranking_data()
    model = BoostingRanker(**PLAIN, early_stopping=True).fit(X, y, qid=qid)
    n_training_rows = model.tree_table()["count"][0]
    query_sizes = np.bincount(qid)
    assert len(y) - n_training_rows in query_sizes


def test_bad_queries_and_grades_are_refused():
    X, y, qid = ranking_data()
    ranker = BoostingRanker(**PLAIN)
    with pytest.raises(ValueError, match="needs qid"):
        ranker.fit(X=X, y=y, qid=None)
    with pytest.raises(ValueError, match="whole grades"):
        ranker.fit(X=X, y=y + 0.5, qid=qid)
    with pytest.raises(ValueError, match="same for all"):
        ranker.fit(X=X, y=y, qid=qid, sample_weight=1 + y)


def test_bad_events_are_refused():
    X, grades, _ = ranking_data()
    no_events = np.zeros_like(grades)
    for event in (grades, no_events):
        with pytest.raises(ValueError, match="event must be"):
            BoostingSurvival(**PLAIN).fit(X, grades, event=event)


def test_censored_model_is_not_scored_without_events():
    X, time = make_data()
    event = X[:, 1] > np.median(X[:, 1])
    with pytest.raises(ValueError, match="needs `event`"):
        BoostingSurvival(**PLAIN).fit(X, time, event=event).score(X, time)
