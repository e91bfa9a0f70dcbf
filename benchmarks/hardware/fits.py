"""What the steps that fit models share: the kernel sets, and the comparison of two fits."""

import hashlib
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest import mock

import cupy
from sklearn.base import is_classifier

from benchmarks.hardware.recorder import Result
from gpuboost.engine import devices

CPU_PORTABLE = {"device": "cpu", "kernels": "portable"}
CPU_TUNED = {"device": "cpu", "kernels": "tuned"}
CUDA_PORTABLE = {"device": "cuda", "kernels": "portable"}
CUDA_TUNED = {"device": "cuda", "kernels": "tuned"}

SHOWN_DIGITS = 12


@contextmanager
def always_on_the_gpu() -> Iterator[None]:
    """Make `device="cuda"` fit and predict on the GPU in every case.

    gpuboost refuses a GPU that fails its self-check, and the steps are most needed on just such a GPU. It also
    predicts small host batches on the CPU, which would leave the prediction kernel untried.
    """
    with mock.patch.object(devices, "check_gpu", return_value=None), mock.patch.object(devices, "GPU_BATCH_SECONDS", 0):
        yield


class Digests(NamedTuple):
    """SHA-256 digests that are equal on every kernel set."""

    fingerprint: str
    predictions: str


def predict(model: Any, features: Any) -> Any:
    """Probabilities or values, on the host."""
    method = model.predict_proba if is_classifier(model) else model.predict
    return cupy.asnumpy(method(features))


def digests_of(model: Any, predictions: Any) -> Digests:
    return Digests(model.fingerprint_, hashlib.sha256(predictions.tobytes()).hexdigest())


def compare(result: Result, found: Digests, expected: Digests) -> None:
    """Show `found` in the result, and fail the result if that is not what was expected."""
    result.values["Fingerprint"] = found.fingerprint[:SHOWN_DIGITS]
    result.values["Predictions"] = found.predictions[:SHOWN_DIGITS]
    if found.fingerprint != expected.fingerprint:
        result.fail(f"The fingerprint should be {expected.fingerprint[:SHOWN_DIGITS]}.")
    elif found.predictions != expected.predictions:
        result.fail(f"The predictions' digest should be {expected.predictions[:SHOWN_DIGITS]}.")


def timed_fit(model: Any, features: Any, target: Any) -> float:
    """Fit, and return the seconds. A fitted model is host data, so the GPU has finished by then."""
    began = time.perf_counter()
    model.fit(features, target)
    return time.perf_counter() - began
