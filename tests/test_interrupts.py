"""Ctrl-C, wherever it lands, is not lost, leaves no thread behind, and leaves a fit its finished rounds.

These tests choose the moment. `python -m benchmarks.interrupts` leaves it to chance.
"""

import gc
import signal
import sys
import threading
import weakref
from contextlib import closing, contextmanager, suppress

import numpy as np
import pytest

from gpuboost.engine import monitor, training
from gpuboost.kernels import interrupts, threads
from gpuboost.kernels.cpu import team
from gpuboost.kernels.cpu.workspace import CpuWorkspace
from gpuboost.kernels.interrupts import holding_signals
from gpuboost.kernels.threads import map_in_threads
from tests.support import PATIENCE_SECONDS, make_data, regressor, run_python

pytestmark = pytest.mark.usefixtures("ctrl_c_raises")

X, y = make_data(n_rows=200, n_features=3)


def press(*_):
    signal.raise_signal(signal.SIGINT)


def own_threads():
    return [thread for thread in threading.enumerate() if thread.name == "gpuboost"]


@contextmanager
def pressing_from(first_line, modules):
    """Press Ctrl-C before the nth line that this thread runs in these modules. Gives a list of the presses."""
    files = {module.__file__ for module in modules}
    n_lines = 0
    presses = []

    def trace(frame, event, _):
        nonlocal n_lines
        if frame.f_code.co_filename not in files:
            return None
        n_lines += event == "line"
        if event == "line" and n_lines >= first_line:  # If the signal is held, every later line has one too.
            presses.append(frame.f_lineno)
            press()
        return trace

    earlier_trace = sys.gettrace()
    gc.disable()  # The finaliser of another test's garbage could run one of these lines, and swallow the interrupt.
    sys.settrace(trace)
    try:
        yield presses
    finally:
        sys.settrace(earlier_trace)
        gc.enable()


def test_no_thread_is_left_whichever_line_is_interrupted():
    for line in range(1, 10_000):
        is_interrupted = False
        with pressing_from(line, [threads, threading]) as presses:
            try:
                results = map_in_threads(np.sort, [np.arange(20_000)] * 6, n_threads=3)
            except KeyboardInterrupt:
                is_interrupted = True
        assert is_interrupted == bool(presses)
        assert own_threads() == []
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        if not presses:
            break
    assert len(results) == 6
    assert line > 30


def test_ctrl_c_does_not_wait_for_items_that_nobody_has_begun():
    done = []
    caller_has_pressed = threading.Event()

    def work(item):
        if threading.current_thread() is threading.main_thread():
            press()
            caller_has_pressed.set()
        caller_has_pressed.wait()
        done.append(item)
        np.sort(np.arange(100_000))  # The other thread can run meanwhile.

    with pytest.raises(KeyboardInterrupt):
        map_in_threads(work, range(100_000), n_threads=2)
    assert len(done) < 100_000


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_programs_own_handler_gets_the_signal_and_the_work_goes_on(number):
    events = []
    earlier_handler = signal.signal(number, lambda *_: events.append("handled"))
    try:
        with holding_signals():
            signal.raise_signal(number)
            events.append("went on")
    finally:
        signal.signal(number, earlier_handler)
    assert events == ["went on", "handled"]


def test_earliest_items_error_is_raised():
    later_item_has_failed = threading.Event()

    def fail(item):
        if item == 0:
            later_item_has_failed.wait()
        later_item_has_failed.set()
        raise ValueError(f"item {item}")

    with pytest.raises(ValueError, match="item 0"):
        map_in_threads(fail, range(2), n_threads=2)


def test_pool_keeps_its_threads_between_calls():
    all_are_working = threading.Barrier(3)

    def meet(_):
        all_are_working.wait(timeout=PATIENCE_SECONDS)
        return threading.current_thread()

    with closing(threads.ThreadPool(3)) as pool:
        assert set(pool.map(meet, range(3))) == set(pool.map(meet, range(3)))
    assert own_threads() == []


def test_fit_goes_on_when_no_thread_can_be_started(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    features, target = make_data(n_rows=6000)
    expected = regressor(n_jobs=1).fit(features, target).fingerprint_
    monkeypatch.setattr(threading.Thread, "start", refuse)
    with pytest.warns(RuntimeWarning, match="fewer threads"):
        assert regressor(n_jobs=3).fit(features, target).fingerprint_ == expected


def test_a_thread_keeps_the_workspace_even_if_nobody_waits_for_it(monkeypatch):
    """An exception that a debugger injects is no signal, and so cannot be held."""
    workspaces = []
    abandoned_work = []
    adopt_packs = CpuWorkspace.adopt_packs

    def note_workspace(workspace, binned):
        workspaces.append(weakref.ref(workspace))
        adopt_packs(workspace, binned)

    def abandon(function, *_):
        abandoned_work.append(function)
        raise SystemExit

    monkeypatch.setattr(CpuWorkspace, "adopt_packs", note_workspace)
    monkeypatch.setattr(team, "map_in_threads", abandon)
    with pytest.raises(SystemExit):
        regressor().fit(X, y)
    gc.collect()
    assert workspaces[0]() is not None
    abandoned_work.clear()
    assert workspaces[0]() is None


def test_second_ctrl_c_does_not_cost_the_finished_rounds(monkeypatch):
    make_model = training.make_model

    def press_again(*arguments):
        press()
        return make_model(*arguments)

    expected = regressor(n_estimators=3).fit(X, y).fingerprint_
    monkeypatch.setattr(training, "make_model", press_again)
    model = regressor(n_estimators=9, callbacks=[lambda n_done, _: n_done == 3 and press()])
    with pytest.raises(KeyboardInterrupt):
        model.fit(X, y)
    assert model.fingerprint_ == expected


def test_ctrl_c_is_heard_by_a_fit_within_the_handling_of_an_earlier_one():
    model = regressor(callbacks=[press])
    try:
        press()
    except KeyboardInterrupt:
        with pytest.raises(KeyboardInterrupt):
            model.fit(X, y)
    assert model.n_estimators_ == 1


def test_ctrl_c_before_the_first_round_keeps_the_earlier_model(monkeypatch):
    model = regressor().fit(X, y)
    expected = model.fingerprint_
    monkeypatch.setattr(training.Booster, "close_burst", press)
    with pytest.raises(KeyboardInterrupt):
        model.fit(X, -y)
    assert model.fingerprint_ == expected


def test_interrupted_fit_keeps_the_best_round_of_its_history():
    n_fitted = 0
    for line in range(1, 10_000):
        model = regressor(n_estimators=2)
        with pressing_from(line, [monitor]) as presses, suppress(KeyboardInterrupt):
            model.fit(X, y, X_val=X, y_val=y)
        if not presses:
            break
        if model.__sklearn_is_fitted__():
            n_fitted += 1
            assert model.n_estimators_ == np.argmin(model.history_["validation"]["loss"]) + 1
    assert n_fitted > 5


def test_imports_survive_ctrl_c_and_threads_work_after_the_main_one():
    """Both need a new process, and so share one."""
    printed = run_python("""
        import signal, sys, threading
        from tests.support import make_data, regressor

        signal.signal(signal.SIGINT, signal.default_int_handler)
        X, y = make_data(n_rows=8000)
        to_interrupt = {"numba.core.decorators", "cupy._core"}

        def press_in_import(event, arguments):
            if event == "import" and arguments[0] in to_interrupt:
                to_interrupt.remove(arguments[0])
                signal.raise_signal(signal.SIGINT)

        sys.addaudithook(press_in_import)
        from gpuboost.kernels import loading
        for load in (lambda: regressor().fit(X, y), loading.load_cuda_kernels):
            try:
                load()
            except KeyboardInterrupt:
                print("interrupted")
        print("cupy" in sys.modules and loading.load_cuda_kernels().name)

        def serve():
            threading.main_thread().join()
            for kernels in ("tuned", "portable"):
                model = regressor(kernels=kernels, n_jobs=2).fit(X, y)
                print(model.fingerprint_, model.predict(X.repeat(10, axis=0))[-1])

        threading.Thread(target=serve).start()
    """)
    features, target = make_data(n_rows=8000)
    model = regressor().fit(features, target)
    served = f"{model.fingerprint_} {model.predict(features)[-1]}"
    assert printed.splitlines() == ["interrupted", "interrupted", "cuda", served, served]


def test_ctrl_c_as_a_fit_ends_leaves_the_users_handler_in_place(monkeypatch):
    get_handler = signal.getsignal

    def press_and_get_handler(number):
        monkeypatch.undo()
        signal.raise_signal(signal.SIGINT)
        return get_handler(number)

    with pytest.raises(KeyboardInterrupt), interrupts.undisturbed_clean_up():
        monkeypatch.setattr(signal, "getsignal", press_and_get_handler)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
