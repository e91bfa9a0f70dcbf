"""Ctrl-C at random moments of fits and predictions on four threads: `python -m benchmarks.interrupts`.

Another process sends the signals, and follows every other one with a second, as an impatient user would. After each
interrupt no thread may be left, and a fitted model must be the start of the unbroken one. Run it on a busy machine.
"""

import argparse
import faulthandler
import multiprocessing
import os
import random
import signal
import sys
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from types import FrameType
from typing import Any

import numpy as np
from sklearn.base import clone

import gpuboost

PACKAGE = str(Path(gpuboost.__file__).parent)
N_ROWS = 8000
N_PREDICTED_ROWS = 100_000
LONGEST_GAP_SECONDS = 0.002  # between two presses


def press_on_request(connection: Connection, target: int) -> None:
    """For each list of delays that arrives, send a signal after each delay, and then answer."""
    while delays := connection.recv():
        for delay in delays:
            time.sleep(delay)
            os.kill(target, signal.SIGINT)
        connection.send(None)


class Keyboard:
    """Interrupts gpuboost's code, and spares this script's own."""

    def __init__(self) -> None:
        self.connection, other_end = multiprocessing.Pipe()
        self.presser = multiprocessing.Process(target=press_on_request, args=(other_end, os.getpid()), daemon=True)
        self.presser.start()
        self.n_raised = 0
        signal.signal(signal.SIGINT, self.interrupt)

    def interrupt(self, number: int, frame: FrameType | None) -> None:
        if any(each.f_code.co_filename.startswith(PACKAGE) for each, _ in traceback.walk_stack(frame)):
            self.n_raised += 1
            raise KeyboardInterrupt

    def press_during(self, call: Callable[[], object], delays: list[float]) -> str:
        """What became of the call."""
        self.n_raised = 0
        self.connection.send(delays)
        try:
            call()
        except KeyboardInterrupt:
            return "interrupted"
        finally:
            n_threads = threading.active_count()
            self.connection.recv()
            assert n_threads == 1, "A thread has outlived the call."
        return "lost" if self.n_raised else "missed"


def check_finished_rounds(model: Any, unbroken: Any) -> None:
    if not model.__sklearn_is_fitted__():
        return
    n_rounds = model.n_estimators_
    assert n_rounds > 0
    assert model.model_.forest.digest() == unbroken.model_.forest.rounds(0, n_rounds).digest()
    part = list(model.history_)[-1]
    losses = model.history_[part]["loss"]
    assert np.array_equal(losses, unbroken.history_[part]["loss"][: len(losses)])
    assert n_rounds == (np.argmin(losses) + 1 if part == "validation" else len(losses))


class Case:
    """A fit, or a call on a fitted model, with the time that it takes unbroken."""

    def __init__(self, model: Any, method: str, *arguments: Any) -> None:
        self.model = model
        self.method = method
        self.arguments = arguments
        self.prepare()()  # This compiles.
        began = time.perf_counter()
        self.expected = self.prepare()()
        self.seconds = time.perf_counter() - began

    def prepare(self) -> Callable[[], Any]:
        if self.method == "fit":
            self.model = clone(self.model)
        return partial(getattr(self.model, self.method), *self.arguments)

    def interrupt(self, keyboard: Keyboard, draw: random.Random) -> str:
        delays = [draw.uniform(0, self.seconds), draw.uniform(0, LONGEST_GAP_SECONDS)]
        outcome = keyboard.press_during(self.prepare(), delays[: draw.choice([1, 2])])
        if self.method == "fit":
            check_finished_rounds(self.model, self.expected)
        return outcome

    def gives_the_same_as_before(self) -> bool:
        found = self.prepare()()
        if self.method == "fit":
            return found.fingerprint_ == self.expected.fingerprint_
        return found.tobytes() == self.expected.tobytes()


def make_cases(n_threads: int) -> dict[str, Case]:
    rows = np.random.default_rng(0).normal(size=(N_PREDICTED_ROWS, 8))
    X = rows[:N_ROWS]
    y = X[:, 0] * X[:, 1]
    common = {"device": "cpu", "kernels": "tuned", "n_jobs": n_threads, "max_depth": 3, "verbose": False}
    regressor = gpuboost.BoostingRegressor(n_estimators=20, random_state=0, **common)
    stopping = clone(regressor).set_params(early_stopping=True)
    automatic = clone(regressor).set_params(n_estimators="auto", learning_rate=1.0, n_iter_no_change=2, max_depth=1)
    portable = clone(regressor).set_params(kernels="portable", n_estimators=4)
    fitted = clone(regressor).fit(X, y)
    return {
        "fit": Case(regressor, "fit", X, y),
        "fit with early stopping": Case(stopping, "fit", X, y),
        "fit with automatic rounds": Case(automatic, "fit", X, y),
        "set-up of a large fit": Case(clone(regressor).set_params(n_estimators=1), "fit", rows, rows[:, 0]),
        "portable fit": Case(portable, "fit", X, y),
        "prediction": Case(fitted, "predict", rows),
        "SHAP values": Case(fitted, "shap_values", X),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--interrupts", type=int, default=1000)
    parser.add_argument("--threads", type=int, default=4)
    options = parser.parse_args()
    faulthandler.enable()
    keyboard = Keyboard()
    cases = make_cases(options.threads)
    draw = random.Random()
    outcomes = {name: Counter[str]() for name in cases}
    while sum(counts["interrupted"] for counts in outcomes.values()) < options.interrupts:
        name = draw.choice(list(cases))
        outcomes[name][cases[name].interrupt(keyboard, draw)] += 1

    print("| Call | Interrupted | Lost | Ended before the signal |\n|---|---|---|---|")
    for name, counts in outcomes.items():
        print(f"| {name} | {counts['interrupted']} | {counts['lost']} | {counts['missed']} |")
    assert all(case.gives_the_same_as_before() for case in cases.values())
    return int(any(counts["lost"] for counts in outcomes.values()))


if __name__ == "__main__":
    sys.exit(main())
