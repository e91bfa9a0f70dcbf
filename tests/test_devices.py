"""Choosing a device, living without CuPy or Numba, and how seldom the host talks to the GPU."""

import cupy
import pytest

from gpuboost import __main__ as demonstration
from gpuboost.engine import devices, loop
from gpuboost.kernels import cuda
from gpuboost.kernels.cuda.kernels import CudaKernels
from tests.support import make_data, model_for, regressor, run_python


def predict_any_batch_on_the_gpu(monkeypatch):
    """Otherwise a small batch from the host is predicted on the CPU."""
    monkeypatch.setattr(devices, "GPU_BATCH_SECONDS", 0)


def test_auto_uses_a_working_gpu(fresh_process):
    X, y = make_data()
    model = regressor(device="auto", kernels="auto").fit(X, y)
    assert model.device_ == "cuda:0"
    assert model.kernels_ == "cuda"


def test_without_a_gpu_only_a_cuda_fit_fails(fresh_process, monkeypatch):
    X, y = make_data()
    trained_on_gpu = regressor(device="cuda").fit(X, y)

    # From here on, this is as a new process on a machine without a driver.
    monkeypatch.setattr(devices, "process", devices.Process())
    monkeypatch.setattr(cuda, "driver_version", lambda: None)
    predict_any_batch_on_the_gpu(monkeypatch)

    trained_on_cpu = regressor(device="auto").fit(X, y)
    assert trained_on_cpu.device_ == "cpu"
    assert trained_on_gpu.predict(X).tobytes() == trained_on_cpu.predict(X).tobytes()
    with pytest.raises(RuntimeError, match="no NVIDIA driver"):
        trained_on_gpu.fit(X, y)


def test_missing_gpu_number_is_named():
    X, y = make_data()
    with pytest.raises(RuntimeError, match="cuda:99"):
        regressor(device="cuda:99").fit(X, y)


def test_import_and_tiny_fit_load_neither_cupy_nor_numba():
    printed = run_python("""
        import sys
        import gpuboost
        from tests.support import make_data

        print("import loads cupy:", "cupy" in sys.modules)
        print("import loads numba:", "numba" in sys.modules)

        X, y = make_data(n_rows=100)
        model = gpuboost.BoostingRegressor(n_estimators=10, device="cpu").fit(X, y)
        model.predict(X)
        print("tiny fit runs on:", model.kernels_)
        print("tiny fit loads numba:", "numba" in sys.modules)
        model.set_params(kernels="tuned").predict(X.repeat(1000, axis=0))
        print("tuned prediction loads numba:", "numba" in sys.modules)

        X, y = make_data(n_rows=1000)
        model.set_params(n_estimators=3000, kernels="auto").fit(X, y)
        print("long fit runs on:", model.kernels_)
    """)
    assert printed.splitlines() == [
        "import loads cupy: False",
        "import loads numba: False",
        "tiny fit runs on: portable",
        "tiny fit loads numba: False",
        "tuned prediction loads numba: False",
        "long fit runs on: numba",
    ]


def test_choice_of_kernels_does_not_depend_on_earlier_calls():
    """Otherwise some late request of a service would wait for Numba to load, or to compile."""
    automatic = devices.Placement(device="cpu", kernels="auto", n_jobs=1)
    X, _ = make_data()

    def for_prediction(n_rows, n_trees):
        return devices.prediction_kernels(automatic, X, n_rows, n_trees).name

    def for_shap(n_rows, n_trees, n_nodes=0):
        return devices.shap_kernels(automatic, X, n_rows, n_trees, n_nodes).name

    def for_fit(n_trees):
        return devices.training_kernels(automatic, X, devices.fit_seconds(100, 6, n_trees, 4, 16), []).name

    assert for_fit(n_trees=1000) == "numba"
    assert for_shap(n_rows=1, n_trees=300) == "numba"
    assert for_shap(n_rows=1, n_trees=10, n_nodes=100_000) == "numba"
    assert for_shap(n_rows=10**6, n_trees=10) == "numba"
    assert {for_fit(n_trees=10) for _ in range(1000)} == {"portable"}
    assert {for_shap(n_rows=1, n_trees=10) for _ in range(10_000)} == {"portable"}
    assert {for_prediction(n_rows, n_trees) for n_rows in (1, 10**6) for n_trees in (1, 10**4)} == {"llvm"}


def test_without_cupy_and_numba_it_says_so_once():
    printed = run_python(
        """
        import sys
        import warnings

        sys.modules["numba"] = None  # This makes its import fail.
        from gpuboost.engine import devices
        from tests.support import make_data, regressor

        devices.NUMBA_START_SECONDS = 0  # Even the smallest fit then wants Numba.
        X, y = make_data()
        with warnings.catch_warnings(record=True, action="always") as caught:
            for _ in range(2):
                model = regressor(device="auto", kernels="auto").fit(X, y)
        print(model.fingerprint_)
        print(model.kernels_)
        print("cupy" in sys.modules)
        print(len(caught))
        print(caught[0].message)
        """,
        CUDA_VISIBLE_DEVICES="",
    )
    fingerprint, kernels, has_loaded_cupy, n_warnings, warning = printed.split("\n", maxsplit=4)
    X, y = make_data()
    assert fingerprint == regressor().fit(X, y).fingerprint_
    assert kernels == "portable"
    assert has_loaded_cupy == "False"
    assert n_warnings == "1"
    assert warning.startswith("gpuboost is using its slower")


DEMONSTRATION_ARGUMENTS = ["--rows", "500", "--trees", "2"]


def test_demonstration_finds_that_the_kernel_sets_agree(capsys, no_self_check):
    exit_status = demonstration.main(DEMONSTRATION_ARGUMENTS)
    assert exit_status == 0
    n_problems = 2
    n_gpu_kernel_sets = 2
    assert capsys.readouterr().out.count("cuda:0") == n_problems * n_gpu_kernel_sets


def test_demonstration_notices_an_error_in_the_last_bit(capsys, no_self_check, monkeypatch):
    original_predict = CudaKernels.predict

    def slightly_wrong_predict(*arguments):
        return original_predict(*arguments) * (1 + 2.0**-52)

    monkeypatch.setattr(CudaKernels, "predict", slightly_wrong_predict)
    predict_any_batch_on_the_gpu(monkeypatch)
    exit_status = demonstration.main(DEMONSTRATION_ARGUMENTS)
    assert exit_status == 1
    assert "DIFFER" in capsys.readouterr().out


def counters_per_round(machine, model, X, y):
    """What one more round adds to each of the driver's counters. Two fits' difference leaves out their set-up."""

    def count_fit(n_rounds):
        before = machine.counters.copy()
        model.set_params(n_estimators=n_rounds).fit(X, y)
        return machine.counters - before

    few_rounds = 9
    extra_rounds = 60
    short_fit = count_fit(few_rounds)
    long_fit = count_fit(few_rounds + extra_rounds)
    return {name: count / extra_rounds for name, count in (long_fit - short_fit).items()}


LAUNCHES_PER_WAVE = 4


@pytest.mark.parametrize(
    ("n_classes", "parameters", "most_steps", "waves_per_cycle", "other_launches_per_step"),
    [
        (0, {"max_depth": 4}, 1, 4, 4),
        (5, {"max_depth": 4, "subsample": 0.5, "max_features_per_tree": 0.5}, 1, 4, 7),
        (2, {"max_depth": None, "max_leaf_nodes": 16}, 3, 8, 4),
    ],
    ids=["levels", "classes and samples", "best first"],
)
def test_host_does_not_wait_for_each_tree(
    n_classes, parameters, most_steps, waves_per_cycle, other_launches_per_step, machine, no_self_check, monkeypatch
):
    """A round is at most `most_steps` replays of one CUDA graph, and the host waits only after a batch of rounds."""
    # A GPU does all these rounds within the time of one batch. The stand-in is far slower.
    monkeypatch.setattr(loop, "BURST_SECONDS", 1e9)
    X, y = make_data(n_rows=300, n_features=4, n_classes=n_classes)
    model = model_for(n_classes, device="cuda", **parameters)
    per_round = counters_per_round(machine, model, X, y)

    launches_per_step = waves_per_cycle * LAUNCHES_PER_WAVE + other_launches_per_step
    assert per_round["waits"] <= 0.15
    # A burst has one wait, and one launch that empties the log.
    assert round(per_round["launches"] - per_round["waits"], 6) <= most_steps * launches_per_step
    assert per_round["graph_launches"] <= most_steps
    assert "bytes_to_device" not in per_round
    assert per_round["bytes_to_host"] < 32_000


def test_device_features_stay_on_the_device(machine, no_self_check):
    X, y = make_data(n_rows=12_000, n_features=8)
    device_X = cupy.asarray(X)
    model = regressor(device="cuda", n_estimators=1).fit(device_X, y)
    model.predict(device_X)
    assert machine.counters["bytes_to_host"] < X.nbytes / 10
