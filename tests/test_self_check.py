"""A GPU that fails its self-check is passed over, and the user learns the real cause."""

import itertools
import sys
import warnings
from dataclasses import replace

import cupy
import numpy as np
import pytest
from cuda.pathfinder import DynamicLibNotFoundError

from gpuboost import ForestRegressor
from gpuboost.engine import devices, self_check
from gpuboost.engine.self_check import Variant, installation_advice
from gpuboost.kernels import cuda, loading, tree_builder
from gpuboost.kernels.cuda.workspace import CudaWorkspace
from tests.cases import CASES, changed_kernel
from tests.standin import memory
from tests.support import classifier, make_data, regressor

pytestmark = pytest.mark.usefixtures("fresh_process")

X, y = make_data(100)


def fail_both_ways(pattern):
    """Check that "auto" warns once and uses the CPU, and that "cuda" raises. Return the warning and the error."""
    with pytest.warns(RuntimeWarning, match=pattern) as caught:
        assert regressor(device="auto").fit(X, y).device_ == "cpu"
    with warnings.catch_warnings(action="error"):
        regressor(device="auto").fit(X, y)
    with pytest.raises(RuntimeError, match=pattern) as raised:
        regressor(device="cuda").fit(X, y)
    return str(caught[0].message), raised.value


def test_wrong_kernel_is_named_by_its_operation():
    with changed_kernel("descent", "return score + tree", "return score - tree"):
        warning, _ = fail_both_ways(r"self-check.* after `update_scores`, in `scores`: entry \[0, 0\] is")
    assert "install" not in warning


@pytest.mark.parametrize(
    ("file", "old", "new", "operation"),
    [
        ("sparse_binning", "is_stored ? block[found] : 0", "is_stored ? block[found] : 1", "bin"),
        ("codes", "? bin : locator.common_bin;", "? bin : locator.n_value_bins - 1;", "update_scores"),
    ],
)
def test_sparse_kernels_are_checked_once_a_fit_needs_them(file, old, new, operation):
    case = CASES["sparse features"]
    with changed_kernel(file, old, new):
        assert regressor(device="auto").fit(X, y).device_ == "cuda:0"
        with pytest.raises(RuntimeError, match=f"cannot train on sparse features.* after `{operation}`.*device='cpu'"):
            case.fit(device="auto")
        with pytest.warns(RuntimeWarning, match="failed the self-check"):
            assert case.fit(device="auto").device_ == "cpu"


def test_forests_kernels_are_checked_once_a_forest_needs_them():
    with (
        changed_kernel("averaging", "times_left_out[row] += 1;", "times_left_out[row] += 2;"),
        pytest.warns(RuntimeWarning, match="failed the self-check.* after `update_scores`, in `times left out`"),
    ):
        assert ForestRegressor(n_estimators=1, max_depth=2).fit(X, y).device_ == "cpu"


@pytest.mark.parametrize("options", [[False] * 4, [True, False, True, False], [True] * 4])
def test_check_of_a_forest_has_a_node_that_searches_again(options, monkeypatch):
    variant = Variant(*options, is_forest=True)
    with_second_search = self_check.tiny_fit(loading.numpy_kernels(), variant)
    monkeypatch.setattr(tree_builder, "widen_draws", lambda *_: None)
    assert self_check.tiny_fit(loading.numpy_kernels(), variant)["trees"] != with_second_search["trees"]


@pytest.mark.parametrize("options", list(itertools.product([False, True], repeat=3)))
def test_every_check_of_the_sparse_kernels_splits_on_a_sparse_feature(options, monkeypatch):
    boosters = []
    boost = self_check.boost
    monkeypatch.setattr(self_check, "boost", lambda *given: boosters.extend(given[0]) or boost(*given))
    self_check.tiny_fit(loading.numpy_kernels(), Variant(*options, has_entries=True))
    forest, _ = boosters[0].result()
    assert boosters[0].data.binned.layout.is_sparse[forest.nodes["feature"][~forest.is_leaf]].any()


@pytest.mark.parametrize("min_samples_group", [1, self_check.N_ROWS], ids=["any split", "no split"])
def test_check_has_splits_of_labels_that_its_groups_limit(min_samples_group, monkeypatch):
    usual = self_check.tiny_fit(loading.numpy_kernels(), Variant())["trees"]
    monkeypatch.setattr(self_check, "PARAMETERS", replace(self_check.PARAMETERS, min_samples_group=min_samples_group))
    assert self_check.tiny_fit(loading.numpy_kernels(), Variant())["trees"] != usual


def test_fault_of_the_graph_alone_is_told_apart(monkeypatch):
    record = CudaWorkspace.record

    def record_wrongly(workspace, operations):
        return record(workspace, lambda: (operations(), workspace.values["buckets"].fill(0)))

    monkeypatch.setattr(CudaWorkspace, "record", record_wrongly)
    fail_both_ways("agree when they run one at a time, but as a CUDA graph they give other metrics")


def test_exception_comes_with_its_traceback_and_no_advice():
    with changed_kernel("search", "constexpr int EVERY_BIN = -1;", "constexpr int EVERY_BIN = sixteen;"):
        warning, error = fail_both_ways('identifier "sixteen" is undefined')
    assert "Traceback (most recent call last)" in warning
    assert "in load_kernels" in warning
    assert "extra" not in str(error)
    assert isinstance(error.__cause__, cupy.cuda.compiler.CompileException)
    assert error.__cause__.__traceback__ is not None


@pytest.mark.parametrize(("driver", "extra"), [(12, "cuda12"), (13, "cuda13")])
def test_missing_cupy_gets_advice_for_the_driver(driver, extra, monkeypatch):
    monkeypatch.setattr(cuda, "driver_version", lambda: driver)
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.delitem(sys.modules, "gpuboost.kernels.cuda.kernels")
    fail_both_ways(f"`{extra}` extra installs CuPy")


def wrapped(error):
    outer = RuntimeError("CuPy failed to load a library")
    outer.__cause__ = error
    return outer


@pytest.mark.parametrize(
    ("error", "driver", "advice"),
    [
        (DynamicLibNotFoundError("libnvrtc.so.13"), 13, "`cuda13` extra installs NVIDIA's compiler"),
        (wrapped(DynamicLibNotFoundError("libnvrtc.so.12")), 12, "`cuda12` extra installs NVIDIA's compiler"),
        (RuntimeError("Failed to find CUDA headers."), 13, "and its headers"),
        (cupy.cuda.runtime.CUDARuntimeError(cuda.DRIVER_TOO_OLD), 12, "uninstall cupy-cuda13x"),
        (cupy.cuda.runtime.CUDARuntimeError(cuda.DRIVER_TOO_OLD), 11, "driver for CUDA 12 or later"),
        (RuntimeError("nvrtc: error: invalid value for --gpu-architecture (-arch)"), 13, "older than Turing"),
    ],
)
def test_advice_fits_the_cause(error, driver, advice):
    assert advice in installation_advice(error, driver)


@pytest.mark.parametrize(
    "error", [cupy.cuda.runtime.CUDARuntimeError(700), MemoryError(), ModuleNotFoundError(name="other"), TypeError()]
)
def test_other_causes_get_no_advice(error):
    assert installation_advice(error, 13) is None


def test_lack_of_memory_is_not_remembered(machine, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(machine, "device_bytes", memory.bytes_in_use[0] + 10_000)
        for _ in range(2):
            with pytest.warns(RuntimeWarning, match="ran out of memory") as caught:
                assert regressor(device="auto").fit(X, y).device_ == "cpu"
            assert "install" not in str(caught[0].message)
    assert regressor(device="auto").fit(X, y).device_ == "cuda:0"


def test_full_allocator_of_another_library_is_not_remembered():
    def allocate(n_bytes):
        raise RuntimeError(f"CUDA out of memory. Tried to allocate {n_bytes} bytes.")

    with cupy.cuda.using_allocator(allocate), pytest.warns(RuntimeWarning, match="ran out of memory"):
        assert regressor(device="auto").fit(X, y).device_ == "cpu"
    assert regressor(device="auto").fit(X, y).device_ == "cuda:0"


def test_numpys_error_state_has_no_say():
    with np.errstate(all="raise"):
        assert devices.find_gpu(0) == (0, None)


def test_each_variant_of_the_kernels_is_checked_once(monkeypatch):
    checked = []
    check_gpu = devices.check_gpu
    monkeypatch.setattr(devices, "check_gpu", lambda *arguments: checked.append(arguments[1]) or check_gpu(*arguments))
    for _ in range(2):
        regressor(device="cuda", n_estimators=1).fit(X, y).predict(cupy.asarray(X))
        classifier(device="cuda", n_estimators=1, monotonic_cst={0: 1}).fit(X, y > 1)
        regressor(device="cuda", n_estimators=1, max_depth=None).fit(X, y)
    assert checked == [
        Variant(constant_hessian=True),
        Variant(constrained=True),
        Variant(constant_hessian=True, has_large_trees=True),
    ]
