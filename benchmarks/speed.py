"""Time gpuboost and whichever peers are installed on the standard workloads, each in a process of its own."""

import argparse
import json
import math
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from importlib.util import find_spec
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import memory, report, stages
from benchmarks.peers import LIBRARIES, Task
from benchmarks.workloads import DEFAULTS, WORKLOADS, generate

FRESH_ROWS = 200_000


def timed(work: Callable[[], Any], repeats: int, device: str) -> dict[str, float]:
    seconds = []
    for _ in range(repeats):
        began = time.perf_counter()
        work()
        if device == "cuda":
            import cupy

            cupy.cuda.Device().synchronize()
        seconds.append(time.perf_counter() - began)
    return {"median": statistics.median(seconds), "low": min(seconds), "high": max(seconds)}


def fresh_loss(task: Task, y: np.ndarray, predicted: Any) -> float:
    """RMSE, or log loss."""
    values = np.asarray(predicted, np.float64).reshape(len(y), -1)
    if not task.workload.classes:
        return math.sqrt(np.mean((values[:, 0] - y) ** 2))
    values = np.hstack([1 - values, values]) if values.shape[1] == 1 else values
    return float(-np.log(values[np.arange(len(y)), y.astype(int)]).mean())


def measure(name: str, task: Task, folder: Path, repeats: int) -> dict[str, Any]:
    library, fits = LIBRARIES[name], []
    x, y, fresh_x, fresh_y = (np.load(folder / f"{index}.npy") for index in range(4))
    library.fit(task._replace(workload=replace(task.workload, trees=2)), x[:5000], y[:5000])(fresh_x[:5000])

    def fit(features: Any = x) -> None:
        fits[:] = [library.fit(task, features, y)]

    result: dict[str, Any] = {}
    result["host_bytes"] = memory.host_peak(lambda: result.update(fit_host=timed(fit, repeats, task.device)))
    (predict,) = fits
    result["loss"] = fresh_loss(task, fresh_y, predict(fresh_x))
    result["predict_host"] = timed(lambda: predict(fresh_x), repeats, task.device)
    result["predict_row"] = timed(lambda: predict(fresh_x[:1]), 200, "cpu")
    if task.device == "cuda":
        import cupy

        result["device_bytes"] = memory.device_peak(fit)
        if library.fits_device_data:
            device_x = cupy.asarray(x)
            result["fit_device"] = timed(lambda: fit(device_x), repeats, task.device)
        if library.predicts_device_data:
            device_fresh = cupy.asarray(fresh_x)
            predict(device_fresh)
            result["predict_device"] = timed(lambda: predict(device_fresh), repeats, task.device)
    return result


def run_workload(name: str, options: argparse.Namespace) -> list[dict[str, Any]]:
    workload = replace(WORKLOADS[name], rows=max(int(WORKLOADS[name].rows * options.scale), 100))
    task, results = Task(workload, options.device, options.threads), []
    with tempfile.TemporaryDirectory() as folder:
        fresh_rows = min(FRESH_ROWS, workload.rows)
        for index, array in enumerate([*generate(workload), *generate(workload, fresh_rows, seed=1)]):
            np.save(Path(folder) / f"{index}.npy", array)
        for library in options.libraries:
            with ProcessPoolExecutor(1, get_context("spawn")) as process:
                try:
                    result = process.submit(measure, library, task, Path(folder), options.repeats).result()
                except Exception as error:  # one library's failure is a result, and the others still run
                    result = {"error": repr(error)[:200]}
            results.append({"workload": name, "library": library} | result)
            print(report.table_row(results[-1], results), flush=True)
    if options.stages:
        results[0]["stages"] = stages.profile(task, *generate(workload))
    return results


def main(arguments: list[str] | None = None) -> None:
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
    installed = [
        name for name, each in LIBRARIES.items() if options.device in each.default_on and find_spec(each.module)
    ]
    options.libraries = options.libraries or installed
    os.environ["OMP_NUM_THREADS"] = os.environ["RAYON_NUM_THREADS"] = str(options.threads)

    print(report.TABLE_HEAD)
    results = [each for name in options.workloads or DEFAULTS[options.device] for each in run_workload(name, options)]
    print(report.summary(results))
    if options.json:
        document = {"device": options.device, "threads": options.threads, "results": results}
        options.json.write_text(json.dumps(document), encoding="utf-8")
    if options.plot:
        report.plot(results, f"{options.device}, {options.threads} host threads", options.plot)


if __name__ == "__main__":
    main()
