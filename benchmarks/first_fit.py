"""The CPU time that NVRTC takes before a process's first model on a GPU, and for a later fit of another shape.

Each fit runs in a new process, with no compiler cache. Without a GPU, run this over the tests' stand-in driver.
"""

import argparse
import os
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any
from unittest import mock

import numpy as np

import gpuboost

ARCHITECTURE = "sm_90"
FITS: dict[str, tuple[str, dict[str, Any]]] = {
    "Regression": ("BoostingRegressor", {}),
    "Two classes": ("BoostingClassifier", {}),
    "Seven classes, with categories": ("BoostingClassifier", {"categorical_features": [1]}),
    "Huber loss, monotone": ("BoostingRegressor", {"loss": "huber", "monotonic_cst": {0: 1}}),
    "Sparse features": ("BoostingRegressor", {}),
    "Ranking": ("BoostingRanker", {}),
    "Survival": ("BoostingSurvival", {}),
}


def fit(title: str, n_rows: int, n_features: int) -> None:
    estimator_name, parameters = FITS[title]
    random = np.random.default_rng(0)
    features = random.normal(size=(n_rows, n_features))
    features[:, 1] = random.integers(0, 9, n_rows)
    if title == "Sparse features":
        features = np.column_stack([features, random.random((n_rows, 20 * n_features)) < 0.02])
    target = random.integers(0, 2 if title == "Two classes" else 7, n_rows)
    options = {"qid": np.arange(n_rows) // 20} if estimator_name == "BoostingRanker" else {}
    estimator = getattr(gpuboost, estimator_name)(n_estimators=2, device="cuda", **parameters)
    estimator.fit(features, target, **options)


def measure(title: str) -> tuple[list[float], list[float]]:
    """The seconds of each compilation in a first fit, and in a later one."""
    os.environ["CUPY_CACHE_IN_MEMORY"] = "1"
    os.environ["CUDA_CACHE_DISABLE"] = "1"  # NVRTC has a cache of its own, in the driver.
    from cupy.cuda import nvrtc

    compile_program = nvrtc.compileProgram
    seconds: list[float] = []

    def compile_timed(program: int, options: tuple[str, ...]) -> None:
        # The stand-in asks only for PTX, but a GPU's user also waits for that to become machine code.
        other_options = [option for option in options if not option.startswith("-arch=")]
        asks_for_ptx = any(option.startswith("-arch=compute") for option in options)
        began = time.process_time()
        compile_program(program, [*other_options, f"-arch={ARCHITECTURE}"] if asks_for_ptx else options)
        seconds.append(time.process_time() - began)

    with mock.patch.object(nvrtc, "compileProgram", compile_timed):
        fit(title, 200, 5)
        n_first = len(seconds)
        fit(title, 3001, 40)
    return seconds[:n_first], seconds[n_first:]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.first_fit", description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args(arguments)

    print("| Fit | Compilations | NVRTC, s (range) | Compilations for another shape |\n|---|---|---|---|")
    for title in FITS:
        totals = []
        for _ in range(options.repeats):
            with ProcessPoolExecutor(1, get_context("spawn")) as process:
                first, later = process.submit(measure, title).result()
            totals.append(sum(first))
        spread = f"{statistics.median(totals):.1f} ({min(totals):.1f} to {max(totals):.1f})"
        print(f"| {title} | {len(first)} | {spread} | {len(later)} |", flush=True)


if __name__ == "__main__":
    main()
