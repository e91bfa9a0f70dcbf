"""gpuboost against itself on the CPU: threads, sizes, sampling, validation, portable kernels and start-up."""

import os
import statistics
import subprocess
import sys
import tempfile
from dataclasses import replace
from functools import partial
from typing import Any

from benchmarks.peers import Task, gpuboost_model
from benchmarks.speed import timed
from benchmarks.workloads import WORKLOADS, Workload, generate

START_UP = """
import time, numpy, gpuboost
x = numpy.random.default_rng(0).random(({rows}, 10))
began = time.perf_counter()
gpuboost.BoostingClassifier(n_estimators={trees}, device="cpu").fit(x, x[:, 0] > 0.5).predict(x)
print(time.perf_counter() - began)
"""


def compare(base: Workload, variants: dict[str, dict[str, Any]], repeats: int = 3) -> None:
    """Print each variant's median time over the base's. Runs take turns, since the machine's speed drifts."""

    def prepare(workload: Workload = base, validated: bool = False, **parameters: Any) -> Any:
        x, y = generate(workload)
        options = (
            dict(zip(("X_val", "y_val"), generate(workload, workload.rows // 5, 1), strict=True)) if validated else {}
        )
        model = partial(gpuboost_model, Task(workload, "cpu", 2), **parameters)
        model(n_estimators=2).fit(x[:5000], y[:5000])
        return lambda: model().fit(x, y, **options)

    fits = [prepare(), *(prepare(**each) for each in variants.values())]
    runs = [[timed(fit, 1, "cpu")["median"] for fit in fits] for _ in range(repeats)]
    base_seconds, *seconds = map(statistics.median, zip(*runs, strict=True))
    for name, each in zip(variants, seconds, strict=True):
        print(f"| {name} | {each:.2f} s against {base_seconds:.2f} s | {each / base_seconds:.2f} |", flush=True)


def start_up() -> None:
    with tempfile.TemporaryDirectory() as cache:
        for name, rows, trees in [
            ("tiny fit, empty cache", 200, 20),
            ("first fit", 20_000, 200),
            ("later process", 20_000, 200),
        ]:
            command = [sys.executable, "-c", START_UP.format(rows=rows, trees=trees)]
            seconds = subprocess.check_output(command, env=os.environ | {"NUMBA_CACHE_DIR": cache})
            print(f"| {name}, with a prediction | {float(seconds):.2f} s | |", flush=True)


def main() -> None:
    tall, small = WORKLOADS["cpu-tall"], Workload(100_000, 28, 2, 50, 6)
    print("| Change | Time | Ratio |\n|---|---|---|")
    compare(
        tall,
        {
            "one thread": {"n_jobs": 1},
            "validation rows, a fifth": {"validated": True},
            "subsample=0.5": {"subsample": 0.5},
            "max_features_per_tree=0.5": {"max_features_per_tree": 0.5},
        },
    )
    compare(tall, {"portable kernels": {"kernels": "portable"}}, repeats=1)
    compare(WORKLOADS["cpu-wide"], {"max_features=0.3, cpu-wide": {"max_features": 0.3}}, repeats=1)
    sizes = {
        name: {"workload": replace(small, **{name: 10 * getattr(small, name)})}
        for name in ("rows", "features", "trees")
    }
    compare(small, {f"ten times the {name}": each for name, each in sizes.items()})
    start_up()


if __name__ == "__main__":
    main()
