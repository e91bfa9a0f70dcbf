"""The CPU time that the host spends on a fit's set-up, beside that of another version of gpuboost.

Run it as: python -m tests.standin -m benchmarks.counts.host_time OTHER_CLONE

Set-up lasts until the round is recorded. The time within the stand-in driver stands for the card's, and is left out.
Each version runs in a process of its own, on one thread.
"""

import argparse
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks.workloads import WORKLOADS, generate
from tests.standin import api, machine

SCALED_ROWS = {"tall": 2_000_000, "wide": 20_000, "big": 500_000}
OWN_CLONE = Path(__file__).parents[2]


class HostClock:
    """This process's CPU time outside the calls that go through `call_driver`."""

    def __init__(self) -> None:
        self.call_alone = machine.call_alone
        self.driver_seconds = 0.0

    def call_driver(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        began = self.read()
        try:
            return self.call_alone(function, *arguments, **options)
        finally:
            self.driver_seconds += self.read() - began

    def read(self) -> float:
        return time.process_time() - self.driver_seconds


def measure(clone: Path, name: str, n_rows: int, repeats: int) -> float:
    """The least seconds of some set-ups, after one that compiles whatever their shape needs."""
    sys.path.insert(0, str(clone))
    import gpuboost  # noqa: F401

    sys.path.pop(0)  # The benchmarks must still be this clone's.
    from benchmarks.counts.set_up import make_estimator, until_call, warm_up

    warm_up(name)
    features, target = generate(WORKLOADS[name], n_rows)
    clock = HostClock()
    seconds = []
    with mock.patch.object(machine, "call_alone", clock.call_driver):
        for _ in range(1 + repeats):
            began = clock.read()
            with until_call(api.streamBeginCapture):
                make_estimator(name, n_jobs=1).fit(features, target)
            seconds.append(clock.read() - began)
    return min(seconds[1:])


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m tests.standin -m benchmarks.counts.host_time", description=__doc__)
    parser.add_argument("other_clone", type=Path)
    parser.add_argument("--workloads", nargs="+", choices=SCALED_ROWS, default=list(SCALED_ROWS))
    parser.add_argument("--repeats", type=int, default=1)
    options = parser.parse_args(arguments)
    if not machine.is_installed:
        parser.error("This needs the stand-in driver, so start it with `python -m tests.standin`.")
    if not (options.other_clone / "gpuboost").is_dir():
        parser.error(f"{options.other_clone} has no folder gpuboost.")

    print("| Workload | Rows | Host's CPU time, s | The other version's | Ratio |\n|---|---|---|---|---|")
    for name in options.workloads:
        n_rows = SCALED_ROWS[name]
        seconds = []
        for clone in (OWN_CLONE, options.other_clone):
            with ProcessPoolExecutor(1, get_context("spawn")) as process:
                seconds.append(process.submit(measure, clone, name, n_rows, options.repeats).result())
        own, other = seconds
        print(f"| `{name}` | {n_rows:,} | {own:.3f} | {other:.3f} | {own / other:.2f} |", flush=True)


if __name__ == "__main__":
    main()
