"""A GPU has its next rounds queued while the host reads the last, and that changes no result."""

import cupy
import numpy as np
import pytest
from sklearn.base import clone
from sklearn.metrics import mean_absolute_error

from benchmarks.counts.queueing import FITS, count_idle_gaps, run_fit
from gpuboost import BoostingRanker, BoostingSurvival
from gpuboost.engine import loop, plan
from gpuboost.kernels.cuda import hazards
from gpuboost.kernels.cuda.declarations import SPAN_PLACES
from gpuboost.kernels.cuda.kernels import CudaKernels
from gpuboost.kernels.cuda.round_queue import CudaRoundQueue
from gpuboost.losses import Quantile
from tests.support import PLAIN, assert_same_outcome, classifier, make_data, outcome, regressor

pytestmark = pytest.mark.usefixtures("no_self_check")

N_ROWS = 3 * SPAN_PLACES + 77  # Their sort takes two merges, and the last run has no partner.
STUMPS = PLAIN | {"n_estimators": 2, "max_depth": 2}


def assert_gpu_agrees(model, X, y, **options):
    expected = outcome(clone(model).fit(X, y, **options), X)
    assert_same_outcome(expected, outcome(model.set_params(device="cuda").fit(X, y, **options), X))


def uneven_weights(n_rows):
    return 1 / (1.0 + np.arange(n_rows) % 7)


@pytest.mark.parametrize("fit", FITS.values(), ids=FITS)
def test_card_never_runs_out_of_rounds(fit, machine):
    n_gaps, on_gpu = count_idle_gaps(fit)
    X, _ = make_data(50, 3)
    assert n_gaps == 0
    assert_same_outcome(outcome(run_fit(fit, "cpu"), X), outcome(on_gpu, X))


def test_metric_function_makes_the_card_wait_and_sees_each_rounds_scores(machine):
    X, y = make_data(200, 3)
    model = regressor(n_estimators=4, max_depth=None, max_leaf_nodes=24, metrics=[mean_absolute_error])
    assert_gpu_agrees(model, X, y)
    assert machine.counters["idle_starts"] >= 4


def test_few_rounds_run_past_an_early_stop(machine, monkeypatch):
    monkeypatch.setattr(loop, "BURST_SECONDS", 1e9)
    X, y = make_data(100, 3)
    model = regressor(n_estimators=1000, max_depth=1, n_iter_no_change=16, device="cuda")
    model.fit(X, y, X_val=X, y_val=-y)
    n_needed = len(model.history_["validation"]["loss"])
    assert n_needed < machine.counters["graph_launches"] <= n_needed + 2


def test_rounds_past_a_callbacks_stop_are_dropped_and_have_finished_when_it_runs(machine):
    seen = []

    def stop_after_three(n_done, _):
        assert cupy.cuda.get_current_stream().done
        seen.append((n_done, machine.counters["graph_launches"]))
        return n_done == 3

    X, y = make_data(100, 3)
    model = regressor(n_estimators=50, callbacks=[stop_after_three], device="cuda").fit(X, y)
    assert [n_done for n_done, _ in seen] == [1, 2, 3]
    assert all(n_queued > n_done for n_done, n_queued in seen)
    assert model.fingerprint_ == regressor(n_estimators=3).fit(X, y).fingerprint_


def test_ctrl_c_keeps_the_finished_rounds_and_leaves_no_copy_under_way(machine, monkeypatch):
    queues = []
    collect = CudaRoundQueue.collect

    def press_at_third_burst(queue):
        queues.append(queue)
        if len(queues) == 3:
            raise KeyboardInterrupt
        return collect(queue)

    monkeypatch.setattr(CudaRoundQueue, "collect", press_at_third_burst)
    X, y = make_data(100, 3)
    model = regressor(n_estimators=50, max_depth=2, device="cuda")
    with pytest.raises(KeyboardInterrupt):
        model.fit(X, y)
    assert not queues[-1].uncollected
    assert model.fingerprint_ == regressor(n_estimators=2, max_depth=2).fit(X, y).fingerprint_


@pytest.mark.parametrize("log_bytes", [plan.MOST_LOG_BYTES, 1], ids=["whole rounds", "one turn"])
def test_trees_go_on_growing_while_the_log_is_emptied(log_bytes, monkeypatch):
    """Five classes take turns of two, two and one trees, and a turn takes several cycles."""
    monkeypatch.setattr(plan, "MOST_LOG_BYTES", log_bytes)
    monkeypatch.setattr(plan, "WAVES_IN_A_PARTIAL_STEP", 2)
    monkeypatch.setattr(loop, "BURST_SECONDS", 1e9)
    monkeypatch.setattr(CudaKernels, "limits", CudaKernels.limits._replace(tree_slots=2))
    model = classifier(n_estimators=4, max_depth=None, max_leaf_nodes=7, metrics=["loss", "auc"])
    assert_gpu_agrees(model, *make_data(150, 3, n_classes=5))


@pytest.mark.parametrize("n_classes", [2, 3])
def test_auc_of_many_weighted_rows_with_and_without_ties(n_classes):
    X, y = make_data(N_ROWS, 3, n_classes)
    options = {"sample_weight": uneven_weights(N_ROWS), "X_val": X[:SPAN_PLACES], "y_val": y[:SPAN_PLACES]}
    if n_classes == 2:
        options |= {"offset": X[:, 2], "offset_val": np.zeros(SPAN_PLACES)}
    assert_gpu_agrees(classifier(**STUMPS, metrics=["auc"]), X, y, **options)


def test_ranking_of_short_and_long_queries():
    sizes = [1, 2, SPAN_PLACES + 300, 40, SPAN_PLACES - 40, 31, 7]
    qid = np.random.default_rng(0).permutation(np.repeat(np.arange(len(sizes)), sizes))
    X, y = make_data(len(qid), 3, n_classes=4)
    model = BoostingRanker(**STUMPS, metrics=["ndcg@5", "ndcg"])
    assert_gpu_agrees(model, X, y, qid=qid, sample_weight=1.0 + qid % 3, X_val=X[:99], y_val=y[:99], qid_val=qid[:99])


@pytest.mark.parametrize(
    ("time_unit", "wide_iterations"), [(2.0**-30, 6), (1, 6), (1, 1)], ids=["no ties", "ties", "ties, in one block"]
)
def test_survival_of_many_weighted_rows(time_unit, wide_iterations, monkeypatch):
    monkeypatch.setattr(hazards, "WIDE_ITERATIONS", wide_iterations)
    X, y = make_data(N_ROWS, 3)
    time = np.rint((y + 5) / time_unit)
    model = BoostingSurvival(**STUMPS | {"learning_rate": 1.0}, metrics=["loss", "concordance"])
    event = np.arange(N_ROWS) % 5 > 0
    assert_gpu_agrees(model, X, time, event=event, sample_weight=uneven_weights(N_ROWS))


def test_metrics_that_are_undefined_on_the_validation_rows():
    X, y = make_data(100, 3, n_classes=2)
    assert_gpu_agrees(classifier(**STUMPS, metrics=["loss", "auc"]), X, y, X_val=X[y == 0], y_val=y[y == 0])
    survival = BoostingSurvival(**STUMPS, metrics=["loss", "concordance"])
    assert_gpu_agrees(survival, X, np.ones(100), X_val=X, time_val=np.ones(100))


def test_readings_of_weighted_residuals_for_several_outputs():
    X, y = make_data(300, 3)
    model = regressor(n_estimators=11, max_depth=1, loss=Quantile([0.1, 0.8]))
    assert_gpu_agrees(model, X, np.rint(y), sample_weight=uneven_weights(300))
