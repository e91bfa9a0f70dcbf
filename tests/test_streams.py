"""Our work is ordered with the caller's, whichever streams the caller uses.

The stand-in's streams run work as late as they may, so a missing wait gives another result here every time.
"""

from contextlib import nullcontext

import cupy
import cupyx
import numpy as np
import pytest

from tests.support import make_data, on_each_gpu_kernel_set, regressor

X, y = make_data(600, 5)
BATCH_ROWS = 200
EXPECTED = regressor(kernels="portable", n_estimators=2).fit(X, y)

STREAMS = {
    "default": nullcontext,
    "blocking": cupy.cuda.Stream,
    "non-blocking": lambda: cupy.cuda.Stream(non_blocking=True),
}
on_each_stream = pytest.mark.parametrize("make_stream", STREAMS.values(), ids=STREAMS)


class Exporter:
    """An array of another library, which has its own stream and speaks only DLPack."""

    def __init__(self, array, stream):
        self.array = array
        self.stream = stream

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self, **options):
        with self.stream:
            return self.array.__dlpack__(**options)


def batch_spans():
    return [slice(start, start + BATCH_ROWS) for start in range(0, len(X), BATCH_ROWS)]


def reuse_a_device_buffer():
    buffer = cupy.empty((BATCH_ROWS, X.shape[1]))
    for rows in batch_spans():
        buffer.set(X[rows])
        yield buffer, y[rows]


def reuse_a_buffer_within_an_own_stream():
    with cupy.cuda.Stream(non_blocking=True):
        yield from reuse_a_device_buffer()


def reuse_another_librarys_buffer():
    stream = cupy.cuda.Stream(non_blocking=True)
    with stream:
        buffer = cupy.empty((BATCH_ROWS, X.shape[1]))
    for rows in batch_spans():
        buffer.set(X[rows], stream)
        stream.synchronize()
        yield Exporter(buffer, stream), y[rows]


def reuse_a_pinned_buffer():
    buffer = cupyx.empty_pinned((BATCH_ROWS, X.shape[1]), np.float64)
    for rows in batch_spans():
        buffer[...] = X[rows]
        yield buffer, y[rows]


@on_each_gpu_kernel_set
@on_each_stream
@pytest.mark.parametrize(
    "source",
    [reuse_a_device_buffer, reuse_a_buffer_within_an_own_stream, reuse_another_librarys_buffer, reuse_a_pinned_buffer],
)
def test_source_may_overwrite_a_batch_to_make_the_next(source, make_stream, kernel_set):
    with make_stream():
        model = regressor(n_estimators=2, **kernel_set).fit_batches(source)
    assert model.fingerprint_ == EXPECTED.fingerprint_


def unfinished_copy(values):
    """An array whose content is still on its way in the current stream."""
    array = cupy.zeros(values.shape)
    cupy.cuda.get_current_stream().synchronize()
    array += cupy.asarray(values)
    return array


@on_each_gpu_kernel_set
@on_each_stream
def test_input_may_still_be_on_its_way(make_stream, kernel_set):
    with make_stream():
        model = regressor(n_estimators=2, **kernel_set).fit(unfinished_copy(X), unfinished_copy(y))
        predicted = model.predict(unfinished_copy(X)).get()
    assert model.fingerprint_ == EXPECTED.fingerprint_
    assert predicted.tobytes() == EXPECTED.predict(X).tobytes()


@on_each_gpu_kernel_set
@pytest.mark.parametrize("method", ["predict", "apply", "shap_values"])
def test_another_library_may_overwrite_its_array_after_a_call(method, kernel_set):
    model = regressor(n_estimators=2, **kernel_set).fit(X, y)
    stream = cupy.cuda.Stream(non_blocking=True)
    with stream:
        features = unfinished_copy(X)
    result = getattr(model, method)(Exporter(features, stream))
    with stream:
        features.fill(0)
    stream.synchronize()
    assert result.get().tobytes() == getattr(EXPECTED, method)(X).tobytes()


@on_each_gpu_kernel_set
def test_stages_may_be_taken_in_different_streams(kernel_set):
    model = regressor(n_estimators=2, **kernel_set).fit(X, y)
    stages = model.staged_predict(cupy.asarray(X, blocking=True))
    streams = [cupy.cuda.Stream(non_blocking=True) for _ in range(2)]
    results = []
    for stream in streams:
        with stream:
            results.append(next(stages))
    assert results[1].get(streams[1]).tobytes() == EXPECTED.predict(X).tobytes()


@on_each_gpu_kernel_set
def test_callback_may_change_the_stream(kernel_set):
    streams = []

    def use_a_new_stream(*_):
        streams.append(cupy.cuda.Stream(non_blocking=True).use())

    try:
        model = regressor(n_estimators=2, callbacks=[use_a_new_stream], **kernel_set).fit(X, y)
    finally:
        cupy.cuda.Stream.null.use()
    assert model.fingerprint_ == EXPECTED.fingerprint_
