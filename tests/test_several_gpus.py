"""Data, a fit and the caller may each be on another GPU."""

from contextlib import ExitStack

import cupy
import numpy as np
import pytest
from sklearn.base import clone

from gpuboost import BoostingRanker, BoostingRegressorCV, BoostingSurvival
from gpuboost.engine import devices
from gpuboost.kernels.arrays import cuda_index, to_host
from tests.support import PLAIN, classifier, has_statistics, make_data, regressor, telling_labels
from tests.test_streams import Exporter

pytestmark = [
    pytest.mark.skipif(cupy.cuda.runtime.getDeviceCount() < 2, reason="the machine has one GPU"),
    pytest.mark.parametrize("kernels", ["tuned", "portable"]),
]

X, y = make_data(400, 4, missing=0.05, dtype=np.float32)
X[:, 3] = telling_labels(y, 150)
GRADES = np.digitize(y, [1, 2])
SMALL = {"n_estimators": 2, "max_depth": 2}


@pytest.fixture(autouse=True)
def first_gpu_stays_current():
    assert cupy.cuda.Device().id == 0
    yield
    assert cupy.cuda.Device().id == 0


def on_gpu(index, values):
    """An array whose content is still on its way in that GPU's stream."""
    with cupy.cuda.Device(index):
        return cupy.asarray(values).copy(order="K")


LAYOUTS = {
    "array": lambda: on_gpu(1, X),
    "strided": lambda: on_gpu(1, np.repeat(X, 2, axis=1))[:, ::2],
    "halves": lambda: on_gpu(1, X.astype(np.float16)),
    "integers": lambda: on_gpu(1, np.nan_to_num(X * 8).astype(np.int16)),
    "columns": lambda: {0: X[:, 0], 1: on_gpu(1, X[:, 1].astype(np.float64)), 2: on_gpu(0, X[:, 2])},
}


def host_copy(features):
    if isinstance(features, dict):
        return {name: to_host(column) for name, column in features.items()}
    return features.get()


@pytest.mark.parametrize(("device", "used"), [("auto", "cuda:1"), ("cuda:0", "cuda:0"), ("cpu", "cpu")])
@pytest.mark.parametrize("make_features", LAYOUTS.values(), ids=LAYOUTS)
def test_fit_to_data_on_the_second_gpu(make_features, device, used, kernels):
    model = regressor(device=device, kernels=kernels, **SMALL).fit(make_features(), on_gpu(1, y))
    on_host = host_copy(make_features())
    expected = regressor(**SMALL).fit(on_host, y)
    assert model.device_ == used
    assert model.fingerprint_ == expected.fingerprint_
    assert to_host(model.predict(make_features())).tobytes() == expected.predict(on_host).tobytes()


TASKS = {
    "statistics and weights": (regressor(categorical_features=[3]), y, {"sample_weight": np.arange(400) % 4}),
    "held-out rows and AUC": (classifier(early_stopping=True, metrics=["auc"]), GRADES, {}),
    "ranking": (BoostingRanker(**PLAIN), GRADES, {"qid": np.arange(400) // 20}),
    "survival": (BoostingSurvival(**PLAIN), y + 5, {"event": GRADES > 0}),
    "search": (BoostingRegressorCV(**PLAIN, cv=2, param_grid={}), y, {}),
}


@pytest.mark.parametrize("data_gpu", [0, 1])
@pytest.mark.parametrize(("model", "target", "options"), TASKS.values(), ids=TASKS)
def test_each_task_on_the_second_gpu(model, target, options, data_gpu, kernels):
    model = clone(model).set_params(**SMALL)
    expected = model.fit(X, target, **options).fingerprint_
    assert model.categorical_features != [3] or has_statistics(model)
    on_device = {name: on_gpu(data_gpu, values) for name, values in options.items()}
    model.set_params(device="cuda:1", kernels=kernels).fit(on_gpu(data_gpu, X), target, **on_device)
    assert model.device_ == "cuda:1"
    assert model.fingerprint_ == expected


@pytest.mark.parametrize("method", ["predict", "predict_proba", "decision_function", "apply", "shap_values", "encode"])
def test_results_are_on_the_gpu_of_the_input(method, kernels):
    model = classifier(categorical_features=[3], **SMALL).fit(X, GRADES).set_params(kernels=kernels)
    result = getattr(model, method)(on_gpu(1, X))
    assert cuda_index(result) == (None if method == "encode" else 1)
    assert to_host(result).tobytes() == getattr(model, method)(X).tobytes()


def test_stages_scores_and_dependence(kernels):
    model = classifier(**SMALL).fit(X, GRADES).set_params(kernels=kernels)
    *_, last_stage = model.staged_predict_proba(on_gpu(1, X))
    assert last_stage.get().tobytes() == model.predict_proba(X).tobytes()
    assert model.score(on_gpu(1, X), on_gpu(1, GRADES)) == model.score(X, GRADES)
    dependence = model.partial_dependence(0, [0.0, 1.0], on_gpu(1, X))
    assert dependence.values.tobytes() == model.partial_dependence(0, [0.0, 1.0], X).values.tobytes()


def test_survival_curves(kernels):
    model = BoostingSurvival(**PLAIN | SMALL).fit(X, y + 5).set_params(kernels=kernels)
    curves = model.predict_survival_function(on_gpu(1, X), on_gpu(0, np.array([5.0, 7.0])))
    assert curves.get().tobytes() == model.predict_survival_function(X, [5.0, 7.0]).tobytes()


def test_large_host_batch_goes_to_the_named_gpu(kernels, monkeypatch):
    model = classifier(**SMALL).fit(X, GRADES)
    expected = model.predict_proba(X)
    monkeypatch.setattr(devices, "GPU_BATCH_SECONDS", 0)
    assert model.set_params(device="cuda:1", kernels=kernels).predict_proba(X).tobytes() == expected.tobytes()


def test_users_code_runs_with_the_users_gpu_current(kernels):
    seen = set()

    def note_device(*_):
        seen.add(cupy.cuda.Device().id)
        return 0.0

    def batches():
        for rows in (slice(0, 150), slice(150, 400)):
            note_device()
            yield cupy.asarray(X[rows]) * 1, y[rows]

    model = regressor(device="cuda:1", kernels=kernels, callbacks=[note_device], metrics=[note_device], **SMALL)
    assert model.fit_batches(batches).fingerprint_ == regressor(**SMALL).fit(X, y).fingerprint_
    assert seen == {0}


def test_source_may_yield_from_within_each_gpu(kernels):
    def batches():
        for index, rows in [(0, slice(0, 150)), (1, slice(150, 400))]:
            with cupy.cuda.Device(index):
                yield cupy.asarray(X[rows]) * 1, y[rows]

    model = regressor(device="cuda:0", kernels=kernels, **SMALL).fit_batches(batches)
    assert model.fingerprint_ == regressor(**SMALL).fit(X, y).fingerprint_


def test_current_gpu_trains_on_host_data(kernels):
    with cupy.cuda.Device(1):
        model = regressor(device="cuda", kernels=kernels, **SMALL).fit(X, y)
    assert model.device_ == "cuda:1"
    assert model.fingerprint_ == regressor(**SMALL).fit(X, y).fingerprint_


@pytest.mark.parametrize("failing_pass", [1, 2])
def test_error_while_a_source_is_within_another_gpu(failing_pass, kernels):
    open_passes = []  # They keep each generator alive, as a notebook's traceback would.

    def batches(n_columns):
        yield X[:200], y[:200]
        with cupy.cuda.Device(1):
            yield X[200:, :n_columns], y[200:]

    def source():
        is_failing = len(open_passes) + 1 == failing_pass
        open_passes.append(batches(2 if is_failing else 4))
        return open_passes[-1]

    with pytest.raises(ValueError, match=r"features|columns|different rows"):
        regressor(device="cuda:0", kernels=kernels, **SMALL).fit_batches(source)
    assert cupy.cuda.Device().id == 0


def new_stream(index):
    with cupy.cuda.Device(index):
        return cupy.cuda.Stream(non_blocking=True)


@pytest.fixture(params=[[0], [1], [0, 1]], ids=str)
def own_streams(request):
    """Some of the GPUs have a current stream that is not ordered with their default one."""

    def use_on(index, stream):
        with cupy.cuda.Device(index):
            cupy.cuda.Device().synchronize()
            stream.use()

    with ExitStack() as stack:
        for index in request.param:
            use_on(index, new_stream(index))
            stack.callback(use_on, index, cupy.cuda.Stream.null)
        yield


@pytest.mark.usefixtures("own_streams")
@pytest.mark.parametrize("device", ["cpu", "cuda:0", "cuda:1"])
def test_each_gpu_may_have_its_own_stream(device, kernels):
    integers = np.nan_to_num(X * 8).astype(np.int32)
    expected = regressor(categorical_features=[0], **SMALL).fit(integers, y)
    strided_target = on_gpu(1, np.column_stack([y, -y]))[:, 0]
    model = clone(expected).set_params(device=device, kernels=kernels).fit(on_gpu(1, integers), strided_target)
    assert model.fingerprint_ == expected.fingerprint_
    assert model.encode(on_gpu(1, integers)).tobytes() == expected.encode(integers).tobytes()
    assert to_host(model.predict(on_gpu(1, integers))).tobytes() == expected.predict(integers).tobytes()


def test_another_librarys_array_and_stream_on_the_second_gpu(kernels):
    stream = new_stream(1)

    def unfinished_export():
        with cupy.cuda.Device(1), stream:
            return Exporter(cupy.asarray(X).copy(), stream)

    expected = regressor(**SMALL).fit(X, y)
    model = regressor(device="auto", kernels=kernels, **SMALL).fit(unfinished_export(), y)
    assert model.device_ == "cuda:1"
    assert model.fingerprint_ == expected.fingerprint_
    assert to_host(model.predict(unfinished_export())).tobytes() == expected.predict(X).tobytes()
