"""The step that fits a table of more than 2^31 cells, where an index of 32 bits would wrap.

The target is zero except in the last rows, and there it depends only on the last two columns. Those cells lie
beyond 2^31 whether the bins are stored by row or by column, so a fit that misreads them cannot learn the target.
"""

from typing import Any

import cupy
import numpy as np

from benchmarks.hardware import fits
from benchmarks.hardware.free_memory import fit_bytes, shortage
from benchmarks.hardware.recorder import Outcome, Recorder, Result
from gpuboost import BoostingRegressor

# As bytes, the table and its bins fit on a host with 16 GB, and the bins on a card with 8 GB.
SHAPE = (8_600_000, 256)
TINY_SHAPE = (800, 40)
SIGNAL_SHARE = 0.02  # Of the rows. Of the full table, the last 2.4% lie beyond cell 2^31.
LARGEST_ERROR = 0.01
FIT_SECONDS = 12


def make_table(n_rows: int, n_features: int) -> tuple[np.ndarray, np.ndarray]:
    random_words = np.random.PCG64(0).random_raw(n_rows * n_features // 8)
    features = random_words.view(np.uint8).reshape(n_rows, n_features)
    first_signal_row = n_rows - int(SIGNAL_SHARE * n_rows)
    has_signal = np.arange(n_rows) >= first_signal_row
    features[:, -2] = has_signal
    features[:, -1] %= 2
    target = has_signal * (1.0 + features[:, -1])
    return features, target


def make_model(kernel_set: dict[str, str]) -> Any:
    """Its first tree can fit the target, and the penalty leaves a little for the second."""
    return BoostingRegressor(
        n_estimators=2,
        learning_rate=1.0,
        max_depth=3,
        min_samples_leaf=1,
        l2_regularization=0.1,
        subsample=1.0,
        max_features=1.0,
        verbose=False,
        **kernel_set,
    )


def run(recorder: Recorder) -> None:
    n_rows, n_features = TINY_SHAPE if recorder.tiny else SHAPE
    n_cells = n_rows * n_features
    table = f"{n_rows:,} rows of {n_features} columns: {n_cells:,} cells"
    needed = fit_bytes(n_rows, n_features)
    if reason := shortage(host_bytes=n_cells + 64 * n_rows, card_bytes=needed):
        recorder.record(Result("every fit", table, Outcome.SKIPPED, note=reason))
        return
    features, target = make_table(n_rows, n_features)

    # The GPU goes first. Its fit is checked against the target, so it tells something even if the CPU's is cut off.
    # Each variant has a kernel set, a function that places the input, and its further bytes on host and card.
    variants = {
        "GPU, from host data": (fits.CUDA_TUNED, np.asarray, 0, needed),
        "CPU": (fits.CPU_TUNED, np.asarray, needed, 0),
        "GPU, from device data": (fits.CUDA_TUNED, cupy.asarray, 0, needed + n_cells),
    }
    expected = None
    with fits.always_on_the_gpu():
        for name, (kernel_set, place, host_bytes, card_bytes) in variants.items():
            if not recorder.has_time_for(name, FIT_SECONDS, table):
                continue
            with recorder.attempt(name, table) as result:
                if reason := shortage(host_bytes, card_bytes):
                    result.skip(reason)
                    continue
                found = fit_and_check(make_model(kernel_set), place(features), target, result)
                expected = expected or found
                fits.compare(result, found, expected)


def fit_and_check(model: Any, features: Any, target: np.ndarray, result: Result) -> fits.Digests:
    result.values["Fit, s"] = fits.timed_fit(model, features, target)
    predictions = fits.predict(model, features)
    error = float(np.abs(predictions - target).max())
    result.values["Largest error"] = error
    if not error < LARGEST_ERROR:  # NaN fails too.
        result.fail("The model has not learnt the signal in the last rows and columns.")
    return fits.digests_of(model, predictions)
