"""The step that changes one launch constant at a time, to find faster values and to check that no model changes."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest import mock

import cupy

from benchmarks.hardware import fits
from benchmarks.hardware.free_memory import GIB, shortage
from benchmarks.hardware.recorder import Outcome, Recorder, Result
from benchmarks.peers import Task, gpuboost_model
from benchmarks.workloads import Workload, generate
from gpuboost.kernels.cuda import kernels as cuda
from gpuboost.kernels.threads import count_threads

# These are the speed workloads' shapes, shortened so that each can be fitted some fifty times.
WORKLOADS = {
    "tall": Workload(2_000_000, 28, classes=2, trees=40, depth=6),
    "leafwise": Workload(1_000_000, 28, classes=2, trees=15, depth=0, leaves=255),
    "multiclass": Workload(200_000, 54, classes=7, trees=20, depth=6),
    "small": Workload(50_000, 20, classes=0, trees=200, depth=3),
    "from host": Workload(500_000, 90, classes=0, trees=10, depth=6),
}
TINY_WORKLOADS = {"tiny": Workload(300, 8, classes=0, trees=1, depth=2)}
HOST_WORKLOAD = "from host"  # The others are fitted from device data, so that transfers do not hide the kernels.
NEEDED_BYTES = 2 * GIB
RUNS = 2  # The least time counts, since the first run of a setting may compile.
SETTING_SECONDS = 5

DEFAULTS_TABLE = "Seconds with the default constants"
SETTINGS_TABLE = "Time over the default's"


class Case(NamedTuple):
    model: Any
    features: Any
    target: Any


class Measurement(NamedTuple):
    seconds: float
    fingerprint: str


def list_settings() -> list[tuple[str, int]]:
    """Fields of `Shapes` and of `Limits`, with values to try. The kernels' launch bounds cap the thread counts."""
    processors = cuda.device_shapes(cupy.cuda.Device().id).processors
    values = {
        "histogram_threads": [512, 256],
        "row_threads": [128, 64],
        "choose_threads": [128, 64],
        "min_share": [128, 2048, 8192],
        "search_blocks": [8, 32],
        "processors": [max(processors // 2, 1), 2 * processors],
        "shared_bytes": [48 * 1024],
        "speculation": [16, 64],
        "wave_width": [16],
        "tree_slots": [1],
        "pool_bytes": [1 << 26],
        "block_cells": [1 << 21, 1 << 25],
        "log_bytes": [1 << 20],
    }
    return [(name, value) for name, choices in values.items() for value in choices]


@contextmanager
def changed(name: str, value: int) -> Iterator[int]:
    """Change one constant, and yield its default."""
    shapes = cuda.device_shapes(cupy.cuda.Device().id)
    limits = cuda.CudaKernels.limits
    if name in shapes._fields:
        with mock.patch.object(cuda, "device_shapes", return_value=shapes._replace(**{name: value})):
            yield getattr(shapes, name)
    else:
        with mock.patch.object(cuda.CudaKernels, "limits", limits._replace(**{name: value})):
            yield getattr(limits, name)


def run(recorder: Recorder) -> None:
    if reason := shortage(NEEDED_BYTES, NEEDED_BYTES):
        recorder.record(Result("every setting", outcome=Outcome.SKIPPED, note=reason))
        return
    workloads = TINY_WORKLOADS if recorder.tiny else WORKLOADS
    n_runs = 1 if recorder.tiny else RUNS
    cases = {name: prepare(name, workload) for name, workload in workloads.items()}

    with fits.always_on_the_gpu():
        with recorder.attempt("default", DEFAULTS_TABLE) as result:
            defaults = {name: measure(case, n_runs + 1) for name, case in cases.items()}
            result.values = {name: default.seconds for name, default in defaults.items()}
        if result.outcome != Outcome.PASSED:
            return

        # This row shows how far times differ when nothing has changed.
        with recorder.attempt("default again", SETTINGS_TABLE) as result:
            compare_with_defaults(result, cases, defaults, n_runs)
        for name, value in list_settings():
            label = f"{name} = {value}"
            if recorder.has_time_for(label, SETTING_SECONDS, SETTINGS_TABLE):
                with recorder.attempt(label, SETTINGS_TABLE) as result, changed(name, value) as default_value:
                    compare_with_defaults(result, cases, defaults, n_runs)
                    result.values["Default value"] = default_value


def prepare(name: str, workload: Workload) -> Case:
    features, target = generate(workload)
    if name != HOST_WORKLOAD:
        features = cupy.asarray(features)
    model = gpuboost_model(Task(workload, "cuda", count_threads(None)))
    return Case(model, features, target)


def measure(case: Case, n_runs: int) -> Measurement:
    seconds = []
    fingerprints = set()
    for _ in range(n_runs):
        seconds.append(fits.timed_fit(*case))
        fingerprints.add(case.model.fingerprint_)
    if len(fingerprints) > 1:
        raise AssertionError("Fits with equal data and constants gave different fingerprints.")
    return Measurement(min(seconds), case.model.fingerprint_)


def compare_with_defaults(
    result: Result, cases: dict[str, Case], defaults: dict[str, Measurement], n_runs: int
) -> None:
    for name, case in cases.items():
        found = measure(case, n_runs)
        result.values[name] = round(found.seconds / defaults[name].seconds, 2)
        if found.fingerprint != defaults[name].fingerprint:
            result.fail(f"The fingerprint of {name} changed.")
