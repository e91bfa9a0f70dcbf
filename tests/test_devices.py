"""Choosing a device, living without CuPy or Numba, and how seldom the host talks to the GPU."""

import gc
import warnings

import cupy
import numpy as np
import pytest

from gpuboost import __main__ as demonstration
from gpuboost.engine import devices, loop
from gpuboost.kernels import cuda, loading
from gpuboost.kernels.cuda import launch
from gpuboost.kernels.cuda.kernels import CudaKernels
from tests.emulator.arrays import Memory
from tests.support import make_data, model_for, regressor, run_python


@pytest.fixture
def fresh_process(monkeypatch):
    monkeypatch.setattr(devices, "process", devices.Process())


def test_auto_uses_a_working_gpu(fresh_process):
    model = regressor(device="auto", kernels="auto").fit(*make_data())
    assert (model.device_, model.kernels_) == ("cuda:0", "cuda")


def test_without_a_gpu_only_a_cuda_fit_fails(fresh_process, monkeypatch):
    X, y = make_data()
    trained_on_gpu = regressor(device="cuda").fit(X, y)
    monkeypatch.setattr(devices, "process", devices.Process())
    monkeypatch.setattr(cuda, "driver_version", lambda: None)
    monkeypatch.setattr(devices, "GPU_BATCH_SECONDS", 0)
    on_cpu = regressor(device="auto").fit(X, y)
    assert on_cpu.device_ == "cpu"
    assert trained_on_gpu.predict(X).tobytes() == on_cpu.predict(X).tobytes()
    with pytest.raises(RuntimeError, match="no NVIDIA driver"):
        trained_on_gpu.fit(X, y)


def test_missing_gpu_number_is_named():
    with pytest.raises(RuntimeError, match="cuda:99"):
        regressor(device="cuda:99").fit(*make_data())


def one_bit_off(monkeypatch):
    predict = CudaKernels.predict
    monkeypatch.setattr(CudaKernels, "predict", lambda *arguments: predict(*arguments) * (1 + 2.0**-52))


def no_cupy(monkeypatch):
    monkeypatch.setattr(loading, "cuda_kernels", lambda *_: __import__("cupy_is_not_installed"))


@pytest.mark.parametrize(("spoil", "advice"), [(one_bit_off, "self-check"), (no_cupy, "cuda1[23]` extra")])
def test_unusable_gpu_is_passed_over_with_one_warning(spoil, advice, fresh_process, monkeypatch):
    spoil(monkeypatch)
    with pytest.warns(RuntimeWarning, match=advice):
        assert regressor(device="auto").fit(*make_data()).device_ == "cpu"
    with warnings.catch_warnings(action="error"):
        regressor(device="auto").fit(*make_data())
    with pytest.raises(RuntimeError, match=advice):
        regressor(device="cuda").fit(*make_data())


def test_import_and_tiny_fit_load_neither_cupy_nor_numba():
    printed = run_python("""
        import sys, gpuboost
        from tests.support import make_data
        print("cupy" in sys.modules, "numba" in sys.modules)
        model = gpuboost.BoostingRegressor(n_estimators=10, device="cpu")
        model.fit(*make_data(100)).predict(make_data(100)[0])
        print(model.kernels_, "numba" in sys.modules)
        print(model.set_params(n_estimators=3000).fit(*make_data(1000)).kernels_)
    """)
    assert printed.split() == ["False", "False", "portable", "False", "numba"]


def test_without_cupy_and_numba_it_says_so_once():
    printed = run_python(
        """
        import sys, warnings
        sys.modules["numba"] = None
        from tests.support import make_data, regressor
        from gpuboost.engine import devices
        devices.NUMBA_START_SECONDS = 0
        with warnings.catch_warnings(record=True, action="always") as caught:
            fits = [regressor(device="auto", kernels="auto").fit(*make_data()) for _ in range(2)]
        print(fits[1].fingerprint_, fits[1].kernels_, len(caught), caught[0].message, "cupy" in sys.modules)
        """,
        CUDA_VISIBLE_DEVICES="",
    )
    assert printed.startswith(f"{regressor().fit(*make_data()).fingerprint_} portable 1 gpuboost is using its slower")
    assert printed.split()[-1] == "False"


def test_demonstration(capsys, monkeypatch):
    assert demonstration.main(["--rows", "500", "--trees", "2"]) == 0
    assert capsys.readouterr().out.count("cuda:0") == 4
    monkeypatch.setattr(devices, "check_gpu", lambda _: None)
    one_bit_off(monkeypatch)
    monkeypatch.setattr(devices, "GPU_BATCH_SECONDS", 0)
    assert demonstration.main(["--rows", "500", "--trees", "2"]) == 1
    assert "DIFFER" in capsys.readouterr().out


def test_launcher_checks_what_cupy_does_not():
    kernel = launch.load_kernels("binning", Feature=np.dtype("float32"))["bin_block"]
    block = cupy.zeros((4, 4), np.float32)
    good = {"block": block, "n_rows": 4, "n_features": 4, "edges": block, "first_row": 0, "column_length": 4}
    for bad in (cupy.zeros((4, 4), np.float64), block[:, :2], np.zeros((4, 4), np.float32)):
        with pytest.raises(TypeError, match="`block` as a contiguous array of float32"):
            kernel.launch((1,), 32, good | {"block": bad})
    with pytest.raises(OverflowError):
        kernel.launch((1,), 32, good | {"n_rows": 2**31})


@pytest.mark.parametrize(
    ("n_classes", "parameters", "most_launches"),
    [
        (0, {"max_depth": 4}, 4 * 4 + 4),
        (5, {"max_depth": 4, "subsample": 0.5, "max_features_per_tree": 0.5}, 4 * 4 + 7),
        (2, {"max_depth": None, "max_leaf_nodes": 16}, 3 * (8 * 4 + 4)),
    ],
    ids=["levels", "classes and samples", "best first"],
)
def test_host_does_not_wait_for_each_tree(n_classes, parameters, most_launches, counters, monkeypatch):
    monkeypatch.setattr(loop, "BATCH_SECONDS", 1e9)  # on hardware, these rounds are within one batch's time
    X, y = make_data(300, 4, n_classes)
    devices.find_gpu(0)
    totals = []
    for n_rounds in (9, 69):
        before = counters.copy()
        model_for(n_classes, device="cuda", n_estimators=n_rounds, **parameters).fit(X, y)
        totals.append(counters - before)
    each_round = {name: count / 60 for name, count in (totals[1] - totals[0]).items()}
    assert each_round["waits"] <= 0.15
    assert each_round["launches"] <= most_launches
    assert each_round["graph_launches"] <= (3 if "max_leaf_nodes" in parameters else 1)
    assert each_round["bytes_to_device"] < 1
    assert each_round["bytes_to_host"] < 32_000


def test_host_features_are_never_whole_on_the_device(counters, monkeypatch):
    monkeypatch.setattr(CudaKernels, "limits", CudaKernels.limits._replace(block_cells=20_000))
    X, y = make_data(12_000, 64)
    devices.find_gpu(0)
    counters["peak_bytes"] = 0
    regressor(device="cuda", n_estimators=1, max_depth=2).fit(X, y)
    assert counters["peak_bytes"] - counters["bytes_in_use"] < 0.7 * X.nbytes


def test_device_features_stay_on_the_device(counters):
    X, y = make_data(12_000, 8)
    on_device, model = cupy.asarray(X), regressor(device="cuda", n_estimators=1)
    devices.find_gpu(0)
    counters["bytes_to_host"] = 0
    model.fit(on_device, y).predict(on_device)
    assert counters["bytes_to_host"] < X.nbytes / 10


def test_out_of_memory_says_what_to_do_and_memory_comes_back(counters, monkeypatch):
    X, y = make_data(3000, 40)
    model = regressor(device="cuda", n_estimators=1)
    expected = model.fit(X, y).fingerprint_
    gc.collect()
    in_use = counters["bytes_in_use"]
    with monkeypatch.context() as patch, pytest.raises(MemoryError, match=r"needs about \d+ MiB.*device='cpu'") as held:
        patch.setattr(Memory, "limit", in_use + 3_000_000)
        model.fit(X, y)
    assert counters["bytes_in_use"] == in_use, held
    gc.disable()  # the memory must not wait for the collector
    try:
        assert model.fit(X, y).fingerprint_ == expected
        assert counters["bytes_in_use"] == in_use
    finally:
        gc.enable()
