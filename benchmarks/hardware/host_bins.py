"""The step that limits CuPy's pool until the bins must stay in host memory, and checks that the model is the same."""

import warnings
from typing import Any
from unittest import mock

import cupy
import numpy as np

from benchmarks.hardware import fits
from benchmarks.hardware.free_memory import fit_bytes, shortage
from benchmarks.hardware.recorder import Outcome, Recorder, Result
from benchmarks.peers import Task, gpuboost_model
from benchmarks.workloads import Workload, generate
from gpuboost.kernels.cuda.memory import FitMemory
from gpuboost.kernels.threads import count_threads

WORKLOAD = Workload(2_000_000, 128, classes=0, trees=10, depth=6)
TINY_WORKLOAD = Workload(1000, 32, classes=0, trees=1, depth=2)
WARNING = "read them from host memory"
PREDICTED_ROWS = 10_000


def run(recorder: Recorder) -> None:
    workload = TINY_WORKLOAD if recorder.tiny else WORKLOAD
    n_cells = workload.rows * workload.features
    needed = fit_bytes(workload.rows, workload.features)
    if reason := shortage(host_bytes=4 * n_cells + needed, card_bytes=needed):
        recorder.record(Result("both fits", outcome=Outcome.SKIPPED, note=reason))
        return
    features, target = generate(workload)
    model = gpuboost_model(Task(workload, "cuda", count_threads(None)))

    with fits.always_on_the_gpu():
        with recorder.attempt("bins on the card") as on_card:
            estimated_bytes = estimate_need(model, features, target)  # This fit also compiles the kernels.
            on_card.values["Fit, s"] = fits.timed_fit(model, features, target)
            expected = fits.digests_of(model, fits.predict(model, features[:PREDICTED_ROWS]))
            fits.compare(on_card, expected, expected)
        if on_card.outcome != Outcome.PASSED:
            return

        with recorder.attempt("bins in host memory") as on_host:
            # The limit is only a little too low for the bins, so all else has ample room once they are on the host.
            fit_within(estimated_bytes - n_cells // 8, model, features, target, on_host)
            found = fits.digests_of(model, fits.predict(model, features[:PREDICTED_ROWS]))
            fits.compare(on_host, found, expected)
            on_host.values["Time over the card's"] = on_host.values["Fit, s"] / on_card.values["Fit, s"]


def estimate_need(model: Any, features: np.ndarray, target: np.ndarray) -> int:
    """Fit, and return gpuboost's own estimate of the fit's bytes on the card, by which it places the bins."""
    with mock.patch.object(FitMemory, "reserve", autospec=True, side_effect=FitMemory.reserve) as reserve:
        model.fit(features, target)
    memory = reserve.call_args.args[0]
    return memory.needed_bytes


def fit_within(limit_bytes: int, model: Any, features: np.ndarray, target: np.ndarray, result: Result) -> None:
    pool = cupy.get_default_memory_pool()
    pool.free_all_blocks()
    usual_limit = pool.get_limit()
    pool.set_limit(size=limit_bytes)
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            result.values["Fit, s"] = fits.timed_fit(model, features, target)
    finally:
        pool.set_limit(size=usual_limit)
    if not any(WARNING in str(warning.message) for warning in caught):
        result.fail("The fit gave no warning that its bins are in host memory.")
