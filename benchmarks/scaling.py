"""gpuboost against itself on the CPU: threads, sizes, sampling, validation, portable kernels and start-up.

Each row of the printed table compares a fit that has one change with the same fit without it.
"""

import os
import subprocess
import sys
import tempfile
from dataclasses import replace
from typing import Any

from benchmarks.peers import Task, gpuboost_model
from benchmarks.timing import WARM_UP_ROWS, WARM_UP_TREES, Work, medians_in_turn
from benchmarks.workloads import WORKLOADS, Workload, generate

THREADS = 2
SMALL_WORKLOAD = Workload(rows=100_000, features=28, classes=2, trees=50, depth=6)

START_UP_SCRIPT = """
import time
import numpy
import gpuboost

X = numpy.random.default_rng(0).random(({rows}, 10))
began = time.perf_counter()
model = gpuboost.BoostingClassifier(n_estimators={trees}, device="cpu").fit(X, X[:, 0] > 0.5)
model.predict(X)
print(time.perf_counter() - began)
"""


def prepare_fit(workload: Workload, has_validation: bool = False, **parameters: Any) -> Work:
    """Generate the data and warm up, and return the fit that is to be timed."""
    task = Task(workload, "cpu", THREADS)
    X, y = generate(workload)
    validation = {}
    if has_validation:
        X_val, y_val = generate(workload, workload.rows // 5, seed=1)
        validation = {"X_val": X_val, "y_val": y_val}
    gpuboost_model(task, **parameters, n_estimators=WARM_UP_TREES).fit(X[:WARM_UP_ROWS], y[:WARM_UP_ROWS])
    return lambda: gpuboost_model(task, **parameters).fit(X, y, **validation)


def compare(base: Workload, variants: dict[str, Work], repeats: int = 3) -> None:
    """Print each variant's median time, and its ratio to that of a plain fit of the base workload."""
    fits = [prepare_fit(base), *variants.values()]
    base_seconds, *variant_seconds = medians_in_turn(fits, repeats)
    for name, seconds in zip(variants, variant_seconds, strict=True):
        print(f"| {name} | {seconds:.2f} s against {base_seconds:.2f} s | {seconds / base_seconds:.2f} |", flush=True)


def compare_options(workload: Workload) -> None:
    variants = {
        "one thread": prepare_fit(workload, n_jobs=1),
        "validation rows, a fifth": prepare_fit(workload, has_validation=True),
        "subsample=0.5": prepare_fit(workload, subsample=0.5),
        "max_features_per_tree=0.5": prepare_fit(workload, max_features_per_tree=0.5),
    }
    compare(workload, variants)


def compare_sizes(workload: Workload) -> None:
    variants = {
        "ten times the rows": prepare_fit(replace(workload, rows=10 * workload.rows)),
        "ten times the features": prepare_fit(replace(workload, features=10 * workload.features)),
        "ten times the trees": prepare_fit(replace(workload, trees=10 * workload.trees)),
    }
    compare(workload, variants)


def time_new_process(name: str, numba_cache: str, rows: int, trees: int) -> None:
    """Print the time of a new interpreter's first fit and prediction."""
    script = START_UP_SCRIPT.format(rows=rows, trees=trees)
    environment = os.environ | {"NUMBA_CACHE_DIR": numba_cache}
    seconds = float(subprocess.check_output([sys.executable, "-c", script], env=environment))
    print(f"| {name}, with a prediction | {seconds:.2f} s | |", flush=True)


def time_start_up() -> None:
    """The tiny fit does without Numba. The next one compiles its kernels, and the last finds them in the cache."""
    with tempfile.TemporaryDirectory() as numba_cache:
        time_new_process("tiny fit, empty cache", numba_cache, rows=200, trees=20)
        time_new_process("first fit", numba_cache, rows=20_000, trees=200)
        time_new_process("later process", numba_cache, rows=20_000, trees=200)


def main() -> None:
    tall = WORKLOADS["cpu-tall"]
    wide = WORKLOADS["cpu-wide"]
    print("| Change | Time | Ratio |\n|---|---|---|")
    compare_options(tall)
    compare(tall, {"portable kernels": prepare_fit(tall, kernels="portable")}, repeats=1)
    compare(wide, {"max_features=0.3, cpu-wide": prepare_fit(wide, max_features=0.3)}, repeats=1)
    compare_sizes(SMALL_WORKLOAD)
    time_start_up()


if __name__ == "__main__":
    main()
