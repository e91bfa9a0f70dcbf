"""Time gpuboost and whichever peers are installed on the standard workloads, each in a process of its own."""

import argparse
import json
import math
import os
import tempfile
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks import memory, report, stages
from benchmarks.peers import LIBRARIES, Array, Library, Predict, Task
from benchmarks.report import Result
from benchmarks.timing import WARM_UP_ROWS, WARM_UP_TREES, in_fresh_process, timed
from benchmarks.workloads import DEFAULTS, WORKLOADS, Workload, generate

FRESH_ROWS = 200_000  # the most rows on which prediction is timed and the loss is measured
FEWEST_ROWS = 100  # however small `--scale` is
ONE_ROW_REPEATS = 200
ERROR_CHARACTERS = 200


class Data(NamedTuple):
    """A workload's training rows, and fresh rows of the same problem. Files carry them to each library's process."""

    X: np.ndarray
    y: np.ndarray
    fresh_X: np.ndarray
    fresh_y: np.ndarray


def save_data(workload: Workload, folder: Path) -> None:
    X, y = generate(workload)
    fresh_X, fresh_y = generate(workload, min(FRESH_ROWS, workload.rows), seed=1)
    for name, array in Data(X, y, fresh_X, fresh_y)._asdict().items():
        np.save(folder / f"{name}.npy", array)


def load_data(folder: Path) -> Data:
    return Data._make(np.load(folder / f"{name}.npy") for name in Data._fields)


def fresh_loss(task: Task, y: np.ndarray, predicted: Array) -> float:
    """The RMSE of predicted values, or the log loss of predicted probabilities."""
    predictions = np.asarray(predicted, np.float64).reshape(len(y), -1)
    if not task.workload.classes:
        return math.sqrt(np.mean((predictions[:, 0] - y) ** 2))
    if predictions.shape[1] == 1:  # Of two classes, some libraries give only the second one's probability.
        predictions = np.hstack([1 - predictions, predictions])
    probability_of_label = predictions[np.arange(len(y)), y.astype(int)]
    return float(-np.log(probability_of_label).mean())


def warm_up(library: Library, task: Task, data: Data) -> None:
    short_task = task._replace(workload=replace(task.workload, trees=WARM_UP_TREES))
    predict = library.fit(short_task, data.X[:WARM_UP_ROWS], data.y[:WARM_UP_ROWS])
    predict(data.fresh_X[:WARM_UP_ROWS])


def measure_from_host(library: Library, task: Task, data: Data, repeats: int) -> tuple[Result, Predict]:
    """The measurements with NumPy input, and the prediction function of the last fit."""
    result = Result()
    predict: Predict

    def fit() -> None:
        nonlocal predict
        predict = library.fit(task, data.X, data.y)

    def time_fits() -> None:
        result["fit_host"] = timed(fit, repeats, task.device)

    result["host_bytes"] = memory.host_peak(time_fits)
    result["loss"] = fresh_loss(task, data.fresh_y, predict(data.fresh_X))
    result["predict_host"] = timed(lambda: predict(data.fresh_X), repeats, task.device)
    # One row's prediction is on the host when it returns, and waiting for the GPU as well would add to its time.
    result["predict_row"] = timed(lambda: predict(data.fresh_X[:1]), ONE_ROW_REPEATS, "cpu")
    return result, predict


def measure_on_device(library: Library, task: Task, data: Data, repeats: int, predict: Predict) -> Result:
    """The GPU's peak memory, and the times with CuPy input where the library takes it."""
    import cupy

    result = Result()
    result["device_bytes"] = memory.device_peak(lambda: library.fit(task, data.X, data.y))
    if library.fits_device_data:
        device_X = cupy.asarray(data.X)
        result["fit_device"] = timed(lambda: library.fit(task, device_X, data.y), repeats, task.device)
    if library.predicts_device_data:
        device_fresh_X = cupy.asarray(data.fresh_X)
        predict(device_fresh_X)  # The first call may compile.
        result["predict_device"] = timed(lambda: predict(device_fresh_X), repeats, task.device)
    return result


def measure(library_name: str, task: Task, folder: Path, repeats: int) -> Result:
    """All measurements of one library, on the data that is saved in a folder."""
    library = LIBRARIES[library_name]
    data = load_data(folder)
    warm_up(library, task, data)
    result, predict = measure_from_host(library, task, data, repeats)
    if task.device == "cuda":
        result.update(measure_on_device(library, task, data, repeats, predict))
    return result


def run_workload(name: str, options: argparse.Namespace) -> list[Result]:
    """Measure each library in turn, and print its row of the table."""
    n_rows = max(int(WORKLOADS[name].rows * options.scale), FEWEST_ROWS)
    workload = replace(WORKLOADS[name], rows=n_rows)
    task = Task(workload, options.device, options.threads)

    results = []
    with tempfile.TemporaryDirectory() as folder:
        save_data(workload, Path(folder))
        for library in options.libraries:
            result = Result(workload=name, library=library)
            try:
                result.update(in_fresh_process(measure, library, task, Path(folder), options.repeats))
            except Exception as error:  # One library's failure is a result, and the others still run.
                result["error"] = repr(error)[:ERROR_CHARACTERS]
            results.append(result)
            print(report.table_row(result, reference=results[0]), flush=True)

    if options.stages:
        X, y = generate(workload)
        results[0]["stages"] = stages.profile(task, X, y)
    return results


def default_libraries(device: str) -> list[str]:
    return [name for name, library in LIBRARIES.items() if device in library.default_on and find_spec(library.module)]


def parse_options(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument("device", choices=DEFAULTS)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument("--libraries", nargs="+", choices=LIBRARIES, help="ratios are to the first")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--scale", type=float, default=1.0, help="a factor on the number of rows")
    parser.add_argument("--stages", action="store_true", help="also split gpuboost's time by stage")
    parser.add_argument("--json", type=Path, help="write the results here")
    parser.add_argument("--plot", type=Path, help="draw the fit times here")
    options = parser.parse_args(arguments)
    if options.workloads is None:
        options.workloads = DEFAULTS[options.device]
    if options.libraries is None:
        options.libraries = default_libraries(options.device)
    return options


def main(arguments: list[str] | None = None) -> None:
    options = parse_options(arguments)
    # The libraries' processes inherit these, which limit the thread pools that no parameter reaches.
    os.environ["OMP_NUM_THREADS"] = str(options.threads)
    os.environ["RAYON_NUM_THREADS"] = str(options.threads)

    print(report.TABLE_HEAD)
    results = []
    for name in options.workloads:
        results += run_workload(name, options)
    print(report.summary(results))

    if options.json:
        document = {"device": options.device, "threads": options.threads, "results": results}
        options.json.write_text(json.dumps(document), encoding="utf-8")
    if options.plot:
        report.plot(results, f"{options.device}, {options.threads} host threads", options.plot)


if __name__ == "__main__":
    main()
