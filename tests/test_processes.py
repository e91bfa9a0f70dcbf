"""Fits give the same model in threads, forks and joblib's workers, survive Ctrl-C, and leave no memory behind."""

import gc
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import joblib
import numpy as np
import pytest

from gpuboost.kernels.threads import count_threads
from tests.support import KERNEL_SETS, ON_STAND_IN, ROOT, make_data, on_each_kernel_set, regressor, run_python

N_ROWS = 8000
X, y = make_data(N_ROWS, 8)


def fit_and_predict(features=X, **parameters):
    model = regressor(n_jobs=2, n_estimators=3, **parameters).fit(features, y)
    return model.fingerprint_, model.predict(features).tobytes()


def affordable_options(kernel_set):
    """The stand-in driver runs the portable kernels slowly, so there they get fewer columns and smaller trees."""
    if ON_STAND_IN and kernel_set == KERNEL_SETS["portable on cupy"]:
        return {"features": X[:, :2], "max_depth": 2}
    return {}


@on_each_kernel_set
def test_threads(kernel_set):
    options = affordable_options(kernel_set)
    with ThreadPoolExecutor(4) as pool:
        fits = [pool.submit(fit_and_predict, **options, **kernel_set) for _ in range(6)]
    assert {fit.result() for fit in fits} == {fit_and_predict(**options)}


def test_joblib_workers():
    expected = fit_and_predict()
    results = joblib.Parallel(2)(joblib.delayed(fit_and_predict)() for _ in range(2))
    assert results == [expected, expected]


def test_forked_child_fits_and_predicts_on_the_cpu():
    """A forked child cannot use CUDA once its parent has, so "auto" must not choose the GPU there."""
    code = """
        import multiprocessing
        from gpuboost.engine import devices
        from tests.support import regressor
        from tests.test_processes import X, fit_and_predict, y

        fingerprint, predictions = fit_and_predict()
        fitted_on_gpu = regressor(device="cuda", n_estimators=3).fit(X, y)
        devices.GPU_BATCH_SECONDS = 0  # Even the smallest prediction would now be worth a GPU.

        def work(_):
            fits_alike = fit_and_predict(device="auto") == (fingerprint, predictions)
            predicts_alike = fitted_on_gpu.predict(X).tobytes() == predictions
            device = regressor(device="auto").fit(X, y).device_
            return fits_alike, predicts_alike, device

        with multiprocessing.get_context("fork").Pool(2) as pool:
            print(set(pool.map(work, range(2))))
    """
    assert run_python(code, with_gpu=True, is_fresh=False).strip() == "{(True, True, 'cpu')}"


@pytest.mark.parametrize("kernels", ["tuned", "portable"])
def test_ctrl_c_leaves_the_finished_rounds(kernels):
    code = f"""
        import os, signal, threading
        from tests.support import regressor
        from tests.test_processes import X, y

        # A process that was started in the background may have inherited that SIGINT is ignored.
        signal.signal(signal.SIGINT, signal.default_int_handler)

        def press_soon(n_done, _):
            if n_done == 3:
                threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()

        model = regressor(kernels={kernels!r}, n_jobs=2, n_estimators=10**8, callbacks=[press_soon])
        try:
            model.fit(X, y)
        except KeyboardInterrupt:
            unbroken = regressor(n_estimators=model.n_estimators_).fit(X, y)
            print(model.fingerprint_ == unbroken.fingerprint_)
            print(len(model.history_["train"]["loss"]) == model.n_estimators_)
    """
    assert run_python(code, is_fresh=False).split() == ["True", "True"]


def traced_bytes():
    """Without the stand-in driver's table of handles, whose reallocation now and then would look like growth."""
    # The interpreter's bounded cache of attribute lookups keeps thousands of names alive, and fills only slowly.
    getattr(sys, "_clear_internal_caches", sys._clear_type_cache)()  # The former is new in Python 3.13.
    not_handles = tracemalloc.Filter(inclusive=False, filename_pattern=str(ROOT / "tests/standin/api.py"))
    snapshot = tracemalloc.take_snapshot().filter_traces([not_handles])
    return sum(trace.size for trace in snapshot.traces)


@on_each_kernel_set
def test_repeated_fits_leak_nothing(kernel_set):
    options = affordable_options(kernel_set)
    bytes_in_use = []
    tracemalloc.start()
    for _ in range(5):
        fit_and_predict(**options, **kernel_set)
        gc.collect()
        bytes_in_use.append(traced_bytes())
    tracemalloc.stop()

    # The first two fits fill caches, and any later one may happen to enlarge one of the interpreter's tables. If each
    # kept one byte a row, that would be over the limit.
    growth_by_fit = np.diff(bytes_in_use[1:])
    assert np.median(growth_by_fit) < 0.8 * N_ROWS


def test_thread_count_follows_the_environment(monkeypatch):
    def cpu_count(only_physical_cores=False):
        return 4 if only_physical_cores else 8

    monkeypatch.setattr(joblib, "cpu_count", cpu_count)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert count_threads(None) == 4
    assert count_threads(3) == 3
    assert count_threads(-1) == 8
    assert count_threads(-2) == 7

    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    assert count_threads(None) == 2
    assert count_threads(3) == 3
