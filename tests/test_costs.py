"""Memory keeps its bounds, and work grows with the trees. Bytes and steps are counted, and nothing is timed."""

import math
import tracemalloc

import numpy as np
import pytest

from gpuboost import BoostingRegressorCV
from gpuboost.engine import plan
from gpuboost.kernels import best_first, tree_builder
from gpuboost.kernels.cpu import CpuKernels
from gpuboost.kernels.cuda.kernels import CudaKernels
from gpuboost.kernels.cuda.round_queue import CudaRoundQueue
from gpuboost.kernels.portable import PortableKernels
from tests.cases import changed_kernel
from tests.standin import memory
from tests.support import KERNEL_SETS, PLAIN, assert_same_outcome, classifier, make_data, outcome, regressor

pytestmark = pytest.mark.usefixtures("no_self_check")

MEBIBYTE = 2**20
UNLIMITED = {"n_estimators": 1, "max_depth": None, "min_samples_leaf": 1, "l2_regularization": 0.0}


def set_limits(monkeypatch, **changes):
    for kernels in (PortableKernels, CpuKernels, CudaKernels):
        monkeypatch.setattr(kernels, "limits", kernels.limits._replace(**changes))


def bound_log(monkeypatch, n_bytes):
    set_limits(monkeypatch, log_bytes=n_bytes)
    monkeypatch.setattr(plan, "MOST_LOG_BYTES", n_bytes)


def peak_host_bytes(model, X, y):
    model.fit(X, y)  # Compiling takes memory too.
    tracemalloc.start()
    try:
        model.fit(X, y)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def peak_device_bytes(model, X, y):
    memory.peak_bytes.clear()
    model.set_params(device="cuda").fit(X, y)
    return memory.peak_bytes[0] - memory.bytes_in_use[0]


def test_histograms_have_only_the_drawn_columns(monkeypatch):
    """With all columns, the pool's 40 histograms would take 75 MiB."""
    set_limits(monkeypatch, pool_bytes=8 * MEBIBYTE)
    X, y = make_data(100, 320)
    model = regressor(**UNLIMITED, max_features_per_tree=0.1)
    assert peak_host_bytes(model, X, y) < 14 * MEBIBYTE


def test_folds_share_the_bytes_for_histograms(monkeypatch):
    """With a pool of its own, each of the five folds would take 7.5 MiB."""
    set_limits(monkeypatch, pool_bytes=8 * MEBIBYTE, log_bytes=0)
    X, y = make_data(100, 32)
    search = BoostingRegressorCV(**PLAIN | UNLIMITED, cv=5, param_grid={})
    assert peak_host_bytes(search, X, y) < 14 * MEBIBYTE


def test_candidates_are_only_for_the_drawn_categorical_columns(machine, monkeypatch):
    """A candidate for each column in each of a wave's nodes would take 1.4 MiB more."""
    set_limits(monkeypatch, pool_bytes=8 * MEBIBYTE, log_bytes=0)
    X, y = make_data(50, 1000, dtype=np.float32)
    X = np.sign(X)
    numeric = regressor(**UNLIMITED | {"max_depth": 6, "min_split_gain": 1e9}, max_features_per_tree=0.02)
    peak_of_numeric = peak_device_bytes(numeric, X, y)
    categorical = numeric.set_params(categorical_features=list(range(X.shape[1])))
    assert peak_device_bytes(categorical, X, y) < peak_of_numeric + MEBIBYTE / 2


def many_classes():
    """Trees that stay small, but could have a leaf for each row. Room for that in all 20 would take 13 MiB."""
    X, y = make_data(2000, 3, n_classes=20)
    return classifier(**UNLIMITED, min_split_gain=1e9), X, y


def test_many_classes_do_not_multiply_the_room_for_trees(monkeypatch):
    set_limits(monkeypatch, pool_bytes=2 * MEBIBYTE)
    bound_log(monkeypatch, 2 * MEBIBYTE)
    assert peak_host_bytes(*many_classes()) < 10 * MEBIBYTE


def test_many_classes_do_not_multiply_the_room_for_trees_on_a_gpu(machine, monkeypatch):
    set_limits(monkeypatch, pool_bytes=2 * MEBIBYTE)
    bound_log(monkeypatch, 2 * MEBIBYTE)
    assert peak_device_bytes(*many_classes()) < 10 * MEBIBYTE


@pytest.mark.parametrize("name", ["portable", "numba", "cuda"])
def test_round_that_is_read_in_parts_gives_the_same_trees_and_metrics(name, monkeypatch):
    X, y = make_data(200, 4, n_classes=5)
    X[:, 3] = np.rint(X[:, 0])
    model = classifier(n_estimators=2, max_depth=None, max_leaf_nodes=4, subsample=0.8, categorical_features=[3])
    expected = outcome(model.fit(X, y, X_val=X[:50], y_val=y[:50]), X)
    bound_log(monkeypatch, 0)
    monkeypatch.setattr(CudaKernels, "limits", CudaKernels.limits._replace(tree_slots=2))
    model.set_params(**KERNEL_SETS[name]).fit(X, y, X_val=X[:50], y_val=y[:50])
    assert_same_outcome(expected, outcome(model, X))


LEAF_BUDGET = 512
# Each new node costs a few binary searches, or a few walks through a heap.
MOST_COMPARISONS = 10 * LEAF_BUDGET * math.log2(LEAF_BUDGET)


def fit_noise(**kernel_set):
    """Noise is the hard case: children often gain more than their parents, and push other nodes out of the budget."""
    rng = np.random.default_rng(0)
    model = regressor(**UNLIMITED, **kernel_set, max_leaf_nodes=LEAF_BUDGET, max_bins=32)
    model.fit(rng.normal(size=(3000, 3)), rng.normal(size=3000))
    assert model.model_.forest.is_leaf.sum() == LEAF_BUDGET
    return model


def count_calls(monkeypatch, name, *modules):
    """A list that gets an entry for each call of the function that these modules know by this name."""
    calls = []
    original = getattr(modules[0], name)

    def counted(*arguments):
        calls.append(name)
        return original(*arguments)

    for module in modules:
        monkeypatch.setattr(module, name, counted)
    return calls


def test_work_under_a_leaf_budget_on_the_host(monkeypatch):
    """The Numba kernels compile the text that the portable ones run, and a GPU takes the same waves."""
    expected = fit_noise().fingerprint_
    comparisons = count_calls(monkeypatch, "pops_before", best_first, tree_builder)
    waves = count_calls(monkeypatch, "pick_best_nodes", tree_builder)
    model = fit_noise(kernels="portable")
    assert model.fingerprint_ == expected
    assert LEAF_BUDGET < len(comparisons) < MOST_COMPARISONS
    assert len(waves) <= model.model_.forest.depth.max() + 3


def test_work_under_a_leaf_budget_on_a_gpu(monkeypatch):
    """Each comparison of two nodes counts itself in a field of the root that this fit does not use."""
    logs = []
    collect = CudaRoundQueue.collect
    monkeypatch.setattr(CudaRoundQueue, "collect", lambda queue: logs.append(collect(queue)) or logs[-1])
    comparison = "  while (nodes[first].weaker_ancestor != nodes[second].weaker_ancestor) {"
    counted = "  atomicAdd((int*)&nodes[ROOT].n_passed_over, 1);\n" + comparison
    with changed_kernel("best_first", comparison, counted):
        model = fit_noise(device="cuda")
    assert model.fingerprint_ == fit_noise().fingerprint_
    assert LEAF_BUDGET < logs[-1].trees.nodes["n_passed_over"][0, 0] < MOST_COMPARISONS
