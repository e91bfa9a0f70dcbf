"""Survival and ranking, against their definitions written out as loops over rows and pairs."""

import itertools
from functools import partial

import numpy as np
import pytest
import sklearn
from scipy.optimize import minimize_scalar
from sklearn.base import clone
from sklearn.metrics import ndcg_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import gpuboost
from gpuboost import BoostingRanker, BoostingSurvival
from gpuboost.data.targets import Targets
from gpuboost.exact.sums import running_sums
from gpuboost.kernels import loading
from gpuboost.kernels.arrays import to_host
from gpuboost.losses.ranking import TRUNCATION_LEVEL, Rankings
from gpuboost.losses.survival import RiskSets
from tests.support import PLAIN, assert_same_outcome, fit_everywhere, make_data, outcome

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


def grouped_likelihood_loss(scores, time, event, weight):
    """The negative log-likelihood, with each time's baseline hazard found by a search of its own."""
    risk = np.exp(scores)
    total = 0.0
    for event_time in np.unique(time[event]):
        has_event = event & (time == event_time)
        outlasts = (time >= event_time) & ~has_event
        if not outlasts.any():
            continue

        def loss_at(log_baseline, has_event=has_event, outlasts=outlasts):
            hazard = np.exp(log_baseline) * risk
            return weight[outlasts] @ hazard[outlasts] - weight[has_event] @ np.log(-np.expm1(-hazard[has_event]))

        total += minimize_scalar(loss_at, bounds=(-12, 6), options={"xatol": 1e-7}).fun
    return total


@pytest.mark.parametrize("time_unit", [1e-9, 0.5], ids=["no ties", "heavy ties"])
def test_cox_loss_and_gradients_are_those_of_the_grouped_likelihood(time_unit):
    n_rows = 24
    rng = np.random.default_rng(0)
    time = np.ceil(rng.exponential(size=n_rows) / time_unit)
    event = rng.random(n_rows) < 0.7
    weight = np.tile(np.float32([0.5, 1.5]), n_rows // 2)
    scores = np.sin(np.arange(n_rows))
    risk_sets = RiskSets(Targets(np.column_stack([time, event]), weight), loading.numpy_kernels())
    total_loss = partial(grouped_likelihood_loss, time=time, event=event, weight=weight)
    assert risk_sets.loss(scores) == pytest.approx(total_loss(scores) / weight[event].sum())

    step = 1e-2
    above = np.array([total_loss(scores + step * direction) for direction in np.eye(n_rows)])
    below = np.array([total_loss(scores - step * direction) for direction in np.eye(n_rows)])
    gradients, hessians = risk_sets.derivatives(scores)
    np.testing.assert_allclose(gradients, (above - below) / (2 * step), atol=1e-3)
    # The hessians hold the baseline fixed, which can only raise them.
    curvatures = (above + below - 2 * total_loss(scores)) / step**2
    assert (hessians > curvatures - 1e-5).all()
    assert hessians.sum() < 1.4 * curvatures.sum()
    assert np.isfinite(risk_sets.derivatives(scores * 1e4)).all()
    assert np.isfinite(risk_sets.loss(scores * 1e4))


def test_survival_curves_and_risks_are_right_under_heavy_ties():
    """The rows are counts: each year, 10% of one group have the event and 80% of the other."""
    yearly_survival = np.array([[0.9], [0.2]])
    survival = yearly_survival ** np.arange(4)
    weight = np.column_stack([-np.diff(survival), survival[:, -1]]).ravel()
    X = np.repeat([[0], [1]], 4, axis=0)
    time = np.tile([0, 1, 2, 2], 2)
    event = np.tile([True, True, True, False], 2)
    model = BoostingSurvival(**PLAIN | {"n_estimators": 40, "min_samples_leaf": 1})
    model.fit(X, time, 1000 * weight, event=event)
    np.testing.assert_allclose(model.predict_survival_function([[0], [1]]), survival[:, 1:], atol=1e-4)
    low_risk, high_risk = model.predict([[0], [1]])
    assert np.exp(high_risk - low_risk) == pytest.approx(np.log(0.2) / np.log(0.9), rel=1e-3)


def test_survival_weight_of_three_is_three_copies():
    X, time, event = survival_data(100)
    n_copies = np.arange(100) % 4
    model = BoostingSurvival(**PLAIN | {"min_samples_leaf": 1, "max_depth": 1}, metrics=["loss", "concordance"])
    weighted = model.fit(X, time, n_copies, event=event).history_["train"]
    copied_X, copied_time, copied_event = (each.repeat(n_copies, axis=0) for each in (X, time, event))
    assert model.score(X, time, n_copies, event=event) == pytest.approx(
        model.score(copied_X, copied_time, event=copied_event)
    )
    repeated = model.fit(copied_X, copied_time, event=copied_event).history_["train"]
    for name in weighted:
        np.testing.assert_allclose(repeated[name], weighted[name], rtol=1e-6)


def test_events_that_all_share_one_time_teach_nothing():
    X, _ = make_data(20, 3)
    model = BoostingSurvival(**PLAIN).fit(X, np.full(20, 3))
    np.testing.assert_allclose(model.predict_survival_function(X, [2, 3]), [[1, 0]] * 20, atol=1e-12)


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


def test_survival_curves_without_splits_are_kaplan_meier():
    _, time, event = survival_data()
    model = BoostingSurvival(**PLAIN).fit(np.zeros((len(time), 1)), time, event=event)
    n_events = np.array([np.sum(event & (time == event_time)) for event_time in model.event_times_])
    n_at_risk = np.array([np.sum(time >= event_time) for event_time in model.event_times_])
    survival = np.cumprod(1 - n_events / n_at_risk)
    np.testing.assert_allclose(model.predict_survival_function([[0]])[0], survival, atol=1e-12)

    before_and_after_all_events = [-1, 1e9]
    assert model.predict_survival_function([[0]], before_and_after_all_events)[0] == pytest.approx([1, survival[-1]])


def test_survival_learns_the_same_bytes_everywhere(tmp_path):
    X, time, event = survival_data()
    X_val, time_val, event_val = survival_data(seed=1)
    parameters = PLAIN | {"n_estimators": 10, "subsample": 0.8, "max_leaf_nodes": 6}
    model = BoostingSurvival(**parameters, metrics=["loss", "concordance"])
    validation = {"X_val": X_val, "time_val": time_val, "event_val": event_val}
    weight = np.arange(len(time)) % 4
    fit_everywhere(clone(model).set_params(n_estimators=2), X, time, event=event, sample_weight=weight, **validation)
    model = fit_everywhere(model, X, time, event=event, sample_weight=weight, is_costly=True, **validation)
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
        ranked_rows = rows[np.lexsort((gain[rows], -scores[rows]))]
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
    """The mean over the queries, under gpuboost's rule for a query without relevant rows."""
    gain = 2.0**relevance - 1
    by_query = []
    for query in range(N_QUERIES):
        in_query = qid == query
        if query == QUERY_WITHOUT_RELEVANT_ROWS:
            by_query.append(1.0)
        else:
            by_query.append(ndcg_score([gain[in_query]], [scores[in_query]], k=k))
    return np.mean(by_query)


def test_ranker_learns_the_same_bytes_everywhere(tmp_path):
    X, y, qid = ranking_data()
    X_val, y_val, qid_val = ranking_data(seed=1)
    model = BoostingRanker(**PLAIN | {"n_estimators": 12, "l2_regularization": 0.01}, metrics=["ndcg@5", "ndcg"])
    arguments = {"qid": qid, "sample_weight": 1 + qid % 2, "X_val": X_val, "y_val": y_val, "qid_val": qid_val}
    fit_everywhere(clone(model).set_params(n_estimators=2), X, y, **arguments)
    model = fit_everywhere(model, X, y, is_costly=True, **arguments)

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
    X, time, _ = survival_data()
    event = X[:, 1] > np.median(X[:, 1])
    with pytest.raises(ValueError, match="needs `event`"):
        BoostingSurvival(**PLAIN).fit(X, time, event=event).score(X, time)


@pytest.mark.parametrize("direction", [1, -1], ids=["worst first", "best first"])
def test_sorting_by_relevance_changes_neither_the_ranker_nor_its_ndcg(direction):
    X, y, qid = ranking_data()
    stump = BoostingRanker(**PLAIN | {"n_estimators": 2, "max_depth": 1})  # It leaves most scores tied.
    expected_fingerprint = stump.fit(X, y, qid=qid).fingerprint_
    expected_ndcg = scikit_learn_ndcg(stump.predict(X), y, qid, k=10)

    order = np.argsort(direction * y, kind="stable")
    stump.fit(X[order], y[order], qid=qid[order])
    assert stump.fingerprint_ == expected_fingerprint
    assert stump.score(X[order], y[order], qid=qid[order]) == stump.history_["train"]["ndcg@10"][-1]
    assert stump.history_["train"]["ndcg@10"][-1] == pytest.approx(expected_ndcg)


def test_rankers_and_survival_models_score_in_a_routed_pipeline():
    X, y, qid = ranking_data()
    cases = [(BoostingRanker, {"qid": qid}), (BoostingSurvival, {"event": qid > 2})]
    for (estimator, metadata), weight in itertools.product(cases, [None, qid % 3]):
        requests = dict.fromkeys(metadata, True)
        with sklearn.config_context(enable_metadata_routing=True):
            model = estimator(**PLAIN).set_fit_request(**requests).set_score_request(sample_weight=True, **requests)
            pipeline = make_pipeline(StandardScaler(), model).fit(X, y, **metadata)
            found = pipeline.score(X, y, sample_weight=weight, **metadata)
        rows = np.arange(len(y)) if weight is None else np.arange(len(y)).repeat(weight)
        copies = {name: values[rows] for name, values in metadata.items()}
        if "qid" in copies:  # A copy of a query is another query.
            copies["qid"] = copies["qid"] + N_QUERIES * (np.diff(rows, prepend=-1) == 0)
        assert found == pytest.approx(model.score(pipeline[0].transform(X[rows]), y[rows], **copies))


def test_negative_times_are_refused_with_a_pointer_to_event():
    X, time, event = survival_data()
    signed = np.where(event, time, -time)
    model = BoostingSurvival(**PLAIN)
    with pytest.raises(ValueError, match=r"time must not be negative.*event="):
        model.fit(X, signed)
    with pytest.raises(ValueError, match=r"time_val must not be negative.*event_val="):
        model.fit(X, time, X_val=X, time_val=signed)
    with pytest.raises(ValueError, match="must not be negative"):
        model.fit(X, time).score(X, signed)


@pytest.mark.parametrize("fields", [["Status", "days"], ["days", "Status"]])
def test_structured_y_is_the_time_and_the_event(fields):
    X, time, event = survival_data()
    y = np.rec.fromarrays([event, time], names=["Status", "days"])[fields]
    expected = BoostingSurvival(**PLAIN).fit(
        X, time, event=event, X_val=X[:99], time_val=time[:99], event_val=event[:99]
    )
    model = BoostingSurvival(**PLAIN).fit(X, y, X_val=X[:99], time_val=y[:99])
    assert_same_outcome(outcome(expected, X), outcome(model, X))
    assert model.score(X, y) == expected.score(X, time, event=event)

    with pytest.raises(ValueError, match="omit event"):
        model.fit(X, y, event=event)
    with pytest.raises(ValueError, match="needs event_val"):
        model.fit(X, y, X_val=X, time_val=time)
    with pytest.raises(ValueError, match="a boolean one for the event"):
        model.fit(X, np.rec.fromarrays([1.0 * event, time]))
