"""Measuring whole fits and predictions, with each library in a process of its own."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import joblib
import numpy as np

from benchmarks import memory
from benchmarks.peers import LIBRARIES, Array, Predict, Task
from benchmarks.report import Result
from benchmarks.shapes import Features
from benchmarks.timing import WARM_UP_ROWS, WARM_UP_TREES, fresh_process, seconds_of, timed, timing_of
from benchmarks.workloads import Form, Workload, generate

FRESH_ROWS = 200_000  # the most rows on which prediction is timed and the loss is measured
FEW_FRESH_ROWS = 20_000  # the same where only fits are timed
ONE_ROW_REPEATS = 200
ERROR_CHARACTERS = 200


class Data(NamedTuple):
    """A workload's training rows, and fresh rows of the same problem. A file carries them to each library's process."""

    X: Features
    y: np.ndarray
    fresh_X: Features
    fresh_y: np.ndarray


class Entry(NamedTuple):
    """One library on one workload."""

    workload_name: str
    library_name: str
    task: Task
    data_path: Path


class Effort(NamedTuple):
    """How much is measured."""

    repeats: int
    enough_seconds: float  # A fit whose runs have taken this long is not repeated.
    fits_only: bool


def save_data(workload: Workload, path: Path, effort: Effort) -> None:
    most_fresh_rows = FEW_FRESH_ROWS if effort.fits_only else FRESH_ROWS
    X, y = generate(workload)
    fresh_X, fresh_y = generate(workload, min(most_fresh_rows, workload.rows), seed=1)
    joblib.dump(Data(X, y, fresh_X, fresh_y), path)


def fresh_loss(task: Task, y: np.ndarray, predicted: Array) -> float:
    """The RMSE of predicted values, or the log loss of predicted probabilities."""
    predictions = np.asarray(predicted, np.float64).reshape(len(y), -1)
    if not task.workload.classes:
        return math.sqrt(np.mean((predictions[:, 0] - y) ** 2))
    if predictions.shape[1] == 1:  # Of two classes, some libraries give only the second one's probability.
        predictions = np.hstack([1 - predictions, predictions])
    probability_of_label = predictions[np.arange(len(y)), y.astype(int)]
    return float(-np.log(probability_of_label).mean())


class Measurement:
    """An entry's data and results, in the library's process."""

    def __init__(self, entry: Entry, effort: Effort) -> None:
        self.library = LIBRARIES[entry.library_name]
        self.task = entry.task
        self.effort = effort
        self.data: Data = joblib.load(entry.data_path)
        self.fit_seconds: list[float] = []
        self.result = Result()
        self.predict: Predict

    def warm_up(self) -> None:
        short_task = self.task._replace(workload=replace(self.task.workload, trees=WARM_UP_TREES))
        predict = self.library.fit(short_task, self.data.X[:WARM_UP_ROWS], self.data.y[:WARM_UP_ROWS])
        predict(self.data.fresh_X[:WARM_UP_ROWS])

    def fit(self) -> None:
        self.predict = self.library.fit(self.task, self.data.X, self.data.y)

    def time_fit(self) -> None:
        if sum(self.fit_seconds) < self.effort.enough_seconds:
            self.fit_seconds.append(seconds_of(self.fit, self.task.device))

    def time_first_fit(self) -> None:
        """Also measure the memory, some of which later fits would find still in the process."""
        earlier_peak = memory.process_peak()
        self.result["host_bytes"] = memory.host_peak(self.time_fit)
        self.result["process_bytes"] = max(earlier_peak, memory.process_peak())

    def time_predictions(self) -> None:
        batch = self.data.fresh_X
        row = batch[:1]
        self.result["predict_host"] = timed(lambda: self.predict(batch), self.effort.repeats, self.task.device)
        # One row's prediction is on the host when it returns, and waiting for the GPU as well would add to its time.
        self.result["predict_row"] = timed(lambda: self.predict(row), ONE_ROW_REPEATS, "cpu")

    def time_device_data(self) -> None:
        """The times with CuPy arrays, where the library takes them."""
        import cupy

        repeats = self.effort.repeats
        if self.library.fits_device_data:
            X = cupy.asarray(self.data.X)
            self.result["fit_device"] = timed(lambda: self.library.fit(self.task, X, self.data.y), repeats, "cuda")
        if self.library.predicts_device_data and not self.effort.fits_only:
            batch = cupy.asarray(self.data.fresh_X)
            self.predict(batch)  # The first call may compile.
            self.result["predict_device"] = timed(lambda: self.predict(batch), repeats, "cuda")

    def finish(self) -> Result:
        """Take the measurements that remain after the timed fits, and return all."""
        self.result["fit_host"] = timing_of(self.fit_seconds)
        self.result["loss"] = fresh_loss(self.task, self.data.fresh_y, self.predict(self.data.fresh_X))
        if not self.effort.fits_only:
            self.time_predictions()
        if self.task.device == "cuda":
            self.result["device_bytes"] = memory.device_peak(self.fit)
            if self.task.workload.shape.form == Form.ARRAY:
                self.time_device_data()
        return self.result


measurement: Measurement  # A library's process keeps it between calls.


def begin_measurement(entry: Entry, effort: Effort) -> None:
    global measurement
    measurement = Measurement(entry, effort)
    measurement.warm_up()


def continue_measurement(method: Callable[[Measurement], Any]) -> Any:
    return method(measurement)


class Contestant:
    """An entry's process, as seen from the command's. Its first failure becomes its result, and the others go on."""

    def __init__(self, entry: Entry, effort: Effort, processes: ExitStack) -> None:
        self.result = Result(workload=entry.workload_name, library=entry.library_name)
        self.process = processes.enter_context(fresh_process())
        self.beginning = self.process.submit(begin_measurement, entry, effort)

    def wait_for(self, call: Future[Result | None]) -> None:
        try:
            self.result.update(call.result() or {})
        except Exception as error:
            self.result["error"] = repr(error)[:ERROR_CHARACTERS]

    def run(self, method: Callable[[Measurement], Result | None]) -> None:
        if "error" not in self.result:
            self.wait_for(self.process.submit(continue_measurement, method))


def measure_in_turns(entries: Sequence[Entry], effort: Effort) -> list[Result]:
    """The entries' fits take turns, so that a drift in the machine's speed affects all alike."""
    steps = [Measurement.time_first_fit, *[Measurement.time_fit] * (effort.repeats - 1), Measurement.finish]
    with ExitStack() as processes:
        contestants = [Contestant(entry, effort, processes) for entry in entries]
        for contestant in contestants:
            contestant.wait_for(contestant.beginning)
        for step in steps:
            for contestant in contestants:
                contestant.run(step)
    return [contestant.result for contestant in contestants]


def measure(entries: Sequence[Entry], effort: Effort) -> list[Result]:
    """The entries' results, in order. On a GPU each has the card's memory to itself, so they cannot take turns."""
    if all(entry.task.device == "cpu" for entry in entries):
        return measure_in_turns(entries, effort)
    return [result for entry in entries for result in measure_in_turns([entry], effort)]
