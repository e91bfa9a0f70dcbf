"""The options that the commands which time whole fits have in common."""

import argparse
import os
from dataclasses import replace

from benchmarks.measuring import Effort
from benchmarks.peers import Task
from benchmarks.workloads import DEFAULTS, Workload

FEWEST_ROWS = 100  # however small `--scale` is


def add_common_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("device", choices=DEFAULTS)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument(
        "--enough-seconds", type=float, default=30.0, help="a fit whose runs have taken this long is not repeated"
    )
    parser.add_argument("--scale", type=float, default=1.0, help="a factor on the number of rows")


def make_task(workload: Workload, options: argparse.Namespace) -> Task:
    n_rows = max(int(workload.rows * options.scale), FEWEST_ROWS)
    return Task(replace(workload, rows=n_rows), options.device, options.threads)


def make_effort(options: argparse.Namespace, fits_only: bool) -> Effort:
    return Effort(options.repeats, options.enough_seconds, fits_only)


def limit_thread_pools(n_threads: int) -> None:
    """The libraries' processes inherit these variables, which limit the thread pools that no parameter reaches."""
    os.environ["OMP_NUM_THREADS"] = str(n_threads)
    os.environ["RAYON_NUM_THREADS"] = str(n_threads)
