"""Choosing a device, living without CuPy or Numba, and how seldom the host talks to the GPU."""

import cupy
import pytest

from gpuboost import __main__ as demonstration
from gpuboost.engine import devices, loop
from gpuboost.kernels import cuda
from gpuboost.kernels.cuda.kernels import CudaKernels
from tests.support import make_data, model_for, regressor, run_python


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


def test_demonstration(capsys, no_self_check, monkeypatch):
    assert demonstration.main(["--rows", "500", "--trees", "2"]) == 0
    assert capsys.readouterr().out.count("cuda:0") == 4
    predict = CudaKernels.predict
    monkeypatch.setattr(CudaKernels, "predict", lambda *arguments: predict(*arguments) * (1 + 2.0**-52))
    monkeypatch.setattr(devices, "GPU_BATCH_SECONDS", 0)
    assert demonstration.main(["--rows", "500", "--trees", "2"]) == 1
    assert "DIFFER" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("n_classes", "parameters", "most_launches"),
    [
        (0, {"max_depth": 4}, 4 * 4 + 4),
        (5, {"max_depth": 4, "subsample": 0.5, "max_features_per_tree": 0.5}, 4 * 4 + 7),
        (2, {"max_depth": None, "max_leaf_nodes": 16}, 3 * (8 * 4 + 4)),
    ],
    ids=["levels", "classes and samples", "best first"],
)
def test_host_does_not_wait_for_each_tree(n_classes, parameters, most_launches, machine, no_self_check, monkeypatch):
    monkeypatch.setattr(loop, "BATCH_SECONDS", 1e9)  # on hardware, these rounds are within one batch's time
    X, y = make_data(300, 4, n_classes)
    totals = []
    for n_rounds in (9, 69):
        before = machine.counters.copy()
        model_for(n_classes, device="cuda", n_estimators=n_rounds, **parameters).fit(X, y)
        totals.append(machine.counters - before)
    each_round = {name: count / 60 for name, count in (totals[1] - totals[0]).items()}
    assert each_round["waits"] <= 0.15
    assert each_round["launches"] <= most_launches
    assert each_round["graph_launches"] <= (3 if "max_leaf_nodes" in parameters else 1)
    assert each_round["bytes_to_device"] < 1
    assert each_round["bytes_to_host"] < 32_000


def test_device_features_stay_on_the_device(machine, no_self_check):
    X, y = make_data(12_000, 8)
    on_device = cupy.asarray(X)
    regressor(device="cuda", n_estimators=1).fit(on_device, y).predict(on_device)
    assert machine.counters["bytes_to_host"] < X.nbytes / 10
