"""What the workers of a distributed fit exchange: it can stay on their GPUs, and it gives the local fit's leaves."""

import cupy
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.base import clone

from benchmarks.counts import exchange
from benchmarks.shards import MIXED_WORKERS, DeviceCommunicator, ThreadCommunicator, fit_on_threads, run_workers
from gpuboost.communicator import ALONE
from gpuboost.kernels import cpu
from gpuboost.kernels.cpu import shard as cpu_shard
from gpuboost.kernels.cuda import kernels as cuda_kernels
from gpuboost.kernels.cuda import shard as cuda_shard
from gpuboost.kernels.cuda.declarations import OUTLINE
from gpuboost.losses import Huber, Quantile
from gpuboost.losses.residuals import weighted_quantile
from tests.support import KERNEL_SETS, assert_same_outcome, make_data, outcome, regressor
from tests.test_batches import cut
from tests.test_storage import force_layout
from tests.test_storage import make_table as make_sparse_table

pytestmark = pytest.mark.usefixtures("no_self_check")


def make_rows(n_rows=400):
    """Features, targets, weights and offsets. They are sorted by the target, so a worker has no rows in most leaves."""
    X, y = make_data(n_rows, 4, missing=0.05)
    by_target = np.argsort(y)
    rows = np.arange(n_rows)
    return X[by_target], y[by_target] - 1.5, 0.3 + rows % 5 / 7, rows % 3 / 4


def assert_shards_give_local_fit(model, arrays, bounds=(3, 150), workers=MIXED_WORKERS, transport=ThreadCommunicator):
    """Each worker in turn has one batch. The result is the local fit."""
    expected = clone(model).fit(**dict(zip(("X", "y", "sample_weight", "offset"), arrays, strict=False)))
    for fitted in fit_on_threads(model, cut(arrays, bounds), [], range(len(workers)), workers, transport):
        assert fitted.fingerprint_ == expected.fingerprint_
        assert fitted.model_.forest.nodes.tobytes() == expected.model_.forest.nodes.tobytes()
        assert fitted.history_["train"]["loss"].tobytes() == expected.history_["train"]["loss"].tobytes()
    return expected


# The way of a message


@pytest.mark.usefixtures("machine")
def test_only_the_outline_of_a_wave_reaches_the_host():
    wave = exchange.count_wave(DeviceCommunicator)
    assert wave["message_bytes"] == 2 * 8 * (1 + exchange.N_COLUMNS * 256)
    assert (wave["waits"], wave["blocking_downloads"]) == (1, 0)
    assert (wave["bytes_to_host"], wave["bytes_to_device"]) == (OUTLINE.itemsize, 0)


@pytest.mark.usefixtures("machine")
def test_staging_adds_one_wait_and_one_copy_each_way():
    wave = exchange.count_wave(ThreadCommunicator)
    assert wave["waits"] == 2
    assert wave["bytes_to_host"] == OUTLINE.itemsize + wave["message_bytes"]
    assert wave["bytes_to_device"] == wave["message_bytes"]


@pytest.mark.usefixtures("machine")
def test_gpu_has_work_when_a_wait_ends_and_finished_trees_wait_no_more(monkeypatch):
    """The trees end after their root's wave, and the second wave's outline shows that."""
    had_work = []
    read = cuda_shard.Outline.read

    def read_and_look(outline, field):
        waits = outline.arrival is not None
        value = read(outline, field)
        if waits and cupy.cuda.Device().id == 0:
            had_work.append(not cupy.cuda.get_current_stream().done)
        return value

    monkeypatch.setattr(cuda_shard.Outline, "read", read_and_look)
    model = regressor(loss="huber", n_estimators=2, max_depth=5, min_split_gain=1e9)
    assert_shards_give_local_fit(model, make_rows()[:2], [150], exchange.WORKERS, DeviceCommunicator)
    waits_per_tree = 2 + 1  # The last is for the leaves.
    assert had_work == [True] * 2 * waits_per_tree


@pytest.mark.parametrize("peer", ["cuda", "portable on cupy", "numba"])
def test_kernel_sets_agree_with_a_transport_that_sums_on_the_gpus(peer):
    workers = [KERNEL_SETS["cuda"] | {"device": f"cuda:{cupy.cuda.runtime.getDeviceCount() - 1}"}, KERNEL_SETS[peer]]
    model = regressor(loss="huber", n_estimators=2, max_depth=2, max_features_per_tree=0.6)
    assert_shards_give_local_fit(model, make_rows()[:3], [150], workers, DeviceCommunicator)


def test_more_tasks_and_leaves_than_a_block_has_threads(monkeypatch):
    """The tree halves its 128 values at each level, so the last wave has 64 tasks."""
    one_warp = cuda_kernels.device_shapes(0)._replace(choose_threads=32)
    monkeypatch.setattr(cuda_kernels, "device_shapes", lambda _: one_warp)
    y = np.arange(256.0) * 77 % 256
    model = regressor(loss=Huber(delta=1000), n_estimators=1, max_depth=8, min_samples_leaf=1, l2_regularization=0.0)
    local = assert_shards_give_local_fit(model, (y[:, None] // 2, y), [100], MIXED_WORKERS[1:])
    assert len(local.model_.forest.nodes) == 2 * 128 - 1


# Leaves that are refitted

LEVELS = Quantile([0.1, 0.95])
REFITTED = {
    "sampled": {"loss": LEVELS, "subsample": 0.6, "max_features_per_tree": 0.7},
    "with replacement": {"loss": Huber(delta=0.2), "subsample": 0.9, "bootstrap": True},
    "leaf budget": {"loss": "absolute_error", "max_leaf_nodes": 9, "max_depth": None, "min_samples_leaf": 2},
    "constrained": {"loss": "huber", "monotonic_cst": [1, 0, -1, 0], "interaction_cst": [[0, 1], [2, 3]]},
    "held-out rows": {"loss": "huber", "early_stopping": True, "max_delta_step": 0.5},
    "no row is drawn": {"loss": "huber", "subsample": 1e-9},
}


@pytest.mark.parametrize(("number", "options"), list(enumerate(REFITTED.values())), ids=REFITTED)
def test_refitted_losses_with_weights_and_offsets(number, options):
    """The kernel sets take turns at having only three rows."""
    model = regressor(**{"n_estimators": 3, "max_depth": 3} | options)
    assert_shards_give_local_fit(model, make_rows(), workers=list(np.roll(MIXED_WORKERS, number)))


def test_refitted_leaves_below_splits_on_sparse_features(monkeypatch):
    X, y = make_sparse_table(300)
    force_layout(monkeypatch, 1, 0.7)
    assert_shards_give_local_fit(regressor(loss="absolute_error", n_estimators=1), (X, y), bounds=[90, 200])


def test_rows_of_surplus_nodes_count_for_their_leaf(monkeypatch):
    """The Numba workers have several threads and blocks of rows, and share their leaves out in several jobs."""
    monkeypatch.setattr(cpu, "CELLS_PER_THREAD", 1)
    monkeypatch.setattr(cpu_shard, "DRAWS_PER_JOB", 50)
    has_rows_in_surplus_nodes = []
    refit_leaves = cpu_shard.CpuShard.refit_leaves

    def look_and_refit(workspace):
        leaves = cpu_shard.list_leaves_to_refit(workspace)
        has_rows_in_surplus_nodes.extend(workspace.nodes[0]["moves_rows"][leaves])
        refit_leaves(workspace)

    monkeypatch.setattr(cpu_shard.CpuShard, "refit_leaves", look_and_refit)
    model = regressor(loss="huber", n_estimators=3, max_leaf_nodes=25, max_depth=None, min_samples_leaf=2, n_jobs=3)
    assert_shards_give_local_fit(model, make_rows(800)[:3], bounds=[200, 600])
    assert any(has_rows_in_surplus_nodes)


@pytest.mark.parametrize("empty_rank", range(len(MIXED_WORKERS)))
def test_worker_whose_rows_all_have_weight_zero(empty_rank):
    X, y, weight, _ = make_rows(150)
    weight[50 * empty_rank : 50 * (empty_rank + 1)] = 0
    assert_shards_give_local_fit(regressor(loss="huber", n_estimators=2, max_depth=2), (X, y, weight), [50, 100])


def test_ties_and_zeros_of_both_signs():
    X, y, *_ = make_rows()
    y = np.round(y / 2)
    assert np.signbit(y[y == 0]).any()
    model = regressor(loss="absolute_error", n_estimators=2, learning_rate=1.0)
    local = assert_shards_give_local_fit(model, (X, y))
    assert local.model_.forest.intercept.tobytes() == np.zeros(1).tobytes()


def test_validation_rows_stop_a_sharded_quantile_fit():
    X, y = make_data(400, 4)
    model = regressor(loss=Quantile(0.8), n_estimators=30, learning_rate=1.5, n_iter_no_change=1, max_depth=2)
    expected = clone(model).fit(X[:300], y[:300], X_val=X[300:], y_val=y[300:])
    assert expected.n_estimators_ < 20
    for fitted in fit_on_threads(model, cut((X[:300], y[:300]), [100, 200]), [(X[300:], y[300:])], [1, 0, 2]):
        assert_same_outcome(outcome(expected, X), outcome(fitted, X))


def test_no_worker_gathers_targets_weights_or_residuals():
    """A Poisson fit gathers none of them, so its arrays of floats are those that serve the bin edges."""
    X, y, weight, _ = make_rows()
    gathered = []

    class Listening(ThreadCommunicator):
        def allgather(self, value):
            if isinstance(value, np.ndarray) and value.dtype.kind == "f":
                gathered.append(value.shape)
            return super().allgather(value)

    def list_gathered(n_estimators, loss):
        gathered.clear()
        model = regressor(loss=loss, n_estimators=n_estimators, max_depth=1)
        fit_on_threads(model, cut((X, y + 5, weight), [150]), [], [0, 1], MIXED_WORKERS[:2], Listening)
        return sorted(gathered)

    assert list_gathered(3, "huber") == list_gathered(2, LEVELS) == list_gathered(1, "poisson")


VALUES = st.floats(allow_nan=False) | st.sampled_from([0.0, -0.0, 1.0, 5e-324, -5e-324])


@settings(max_examples=40)
@given(
    rows=st.lists(st.tuples(VALUES, st.integers(1, 8), st.integers(0, 2)), min_size=1, max_size=12),
    level=st.sampled_from([1e-9, 0.3, 0.5, 1 - 1e-9]),
    is_weighted=st.booleans(),
)
def test_quantile_over_workers_is_that_of_the_repeated_values(rows, level, is_weighted):
    values, repeats, owners = (np.array(column) for column in zip(*rows, strict=True))
    in_order = np.sort(np.repeat(values, repeats) if is_weighted else values)
    expected = in_order[int(np.ceil(level * len(in_order))) - 1] + 0.0

    def find(communicator):
        is_own = (owners == communicator.rank) | (communicator is ALONE)
        return weighted_quantile(values[is_own], repeats[is_own] / 8 if is_weighted else None, level, communicator)

    found = [find(ALONE), *run_workers(find, n_workers=3)]
    assert np.array(found).tobytes() == np.full(4, expected).tobytes()
