"""Threads, forks, joblib and Ctrl-C."""

import gc
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import joblib
import pytest

from gpuboost.kernels.threads import count_threads
from tests.support import make_data, on_each_kernel_set, regressor, run_python

X, y = make_data(8000, 8)


def fit_and_predict(**parameters):
    model = regressor(n_jobs=2, n_estimators=3, **parameters).fit(X, y)
    return model.fingerprint_, model.predict(X).tobytes()


@on_each_kernel_set
def test_threads(kernel_set):
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(lambda _: fit_and_predict(**kernel_set), range(6))) == {fit_and_predict()}


def test_joblib_workers():
    expected = fit_and_predict()
    assert joblib.Parallel(2)(joblib.delayed(fit_and_predict)() for _ in range(2)) == [expected] * 2


def test_forked_child_fits_and_predicts_on_the_cpu():
    printed = run_python(
        """
        import multiprocessing
        from tests.test_processes import *
        expected, model = fit_and_predict(), regressor(device="cuda", n_estimators=3).fit(X, y)
        from gpuboost.engine import devices
        devices.GPU_BATCH_SECONDS = 0

        def work(_):
            same = fit_and_predict(device="auto") == expected and model.predict(X).tobytes() == expected[1]
            return same, regressor(device="auto").fit(X, y).device_

        with multiprocessing.get_context("fork").Pool(2) as pool:
            print(set(pool.map(work, range(2))))
    """,
        with_gpu=True,
    )
    assert printed.strip() == "{(True, 'cpu')}"


@pytest.mark.parametrize("kernels", ["tuned", "portable"])
def test_ctrl_c_leaves_the_finished_rounds(kernels):
    printed = run_python(f"""
        import os, signal, threading
        from tests.test_processes import *
        signal.signal(signal.SIGINT, signal.default_int_handler)

        def press_soon(done, _):
            if done == 3:
                threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()

        model = regressor(kernels={kernels!r}, n_jobs=2, n_estimators=10**8, callbacks=[press_soon])
        try:
            model.fit(X, y)
        except KeyboardInterrupt:
            again = regressor(n_estimators=model.n_estimators_).fit(X, y)
            print(model.fingerprint_ == again.fingerprint_, len(model.history_["train"]["loss"]) == model.n_estimators_)
    """)
    assert printed.split() == ["True", "True"]


@on_each_kernel_set
def test_repeated_fits_leak_nothing(kernel_set):
    sizes = []
    tracemalloc.start()
    for _ in range(5):
        fit_and_predict(**kernel_set)
        gc.collect()
        sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert sizes[-1] - sizes[1] < 20_000  # one byte a row of one fit would be more


def test_thread_count_follows_the_environment(monkeypatch):
    monkeypatch.setattr(joblib, "cpu_count", lambda only_physical_cores=False: 4 if only_physical_cores else 8)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert [count_threads(each) for each in (None, 3, -1, -2)] == [4, 3, 8, 7]
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    assert [count_threads(each) for each in (None, 3)] == [2, 3]
