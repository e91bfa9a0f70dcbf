"""The launcher's checks, and the limits that a launch must keep to."""

import cupy
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuboost.kernels.cuda import kernels, launch, prediction, workspace
from tests.support import classifier, make_data, regressor


def test_launcher_checks_what_cupy_does_not():
    kernel = launch.load_kernels("packs", Feature=np.dtype("float32"))["pack_block"]
    block = cupy.zeros((4, 4), np.float32)
    good = {"block": block, "n_rows": 4, "n_features": 4}
    for bad in (cupy.zeros((4, 4), np.float64), block[:, :2], np.zeros((4, 4), np.float32)):
        with pytest.raises(TypeError, match="`block` as a contiguous array of float32"):
            kernel.launch((1,), 32, good | {"block": bad})
    with pytest.raises(OverflowError):
        kernel.launch((1,), 32, good | {"n_rows": 2**31})


def test_grid_that_is_too_high_is_refused():
    kernel = launch.load_kernels("gather")["gather_rows"]
    words = cupy.zeros(1, np.uint32)
    values = {"source": words, "target": words, "rows": None, "n_rows": 1, "n_columns": 1}
    values |= {"row_stride": 1, "column_stride": 1, "cell_words": 1}
    with pytest.raises(ValueError, match="gather_rows cannot be launched"):
        kernel.launch((1, 65_536), 32, values)


def test_more_tiles_than_a_grid_is_high(no_self_check, monkeypatch):
    monkeypatch.setattr(launch, "MAX_GRID_HEIGHT", 2)
    monkeypatch.setattr(workspace, "MAX_GRID_HEIGHT", 2)
    X, y = make_data(200, 5 * 32)
    model = regressor(n_estimators=2, max_depth=2, max_features_per_tree=0.9)
    expected = model.fit(X[:, ::-1], y).fingerprint_
    assert model.set_params(device="cuda").fit(X[:, ::-1], y).fingerprint_ == expected


@settings(max_examples=60)
@given(n_rows=st.integers(1, 3_000_000), steps=st.lists(st.integers(0, 60_000), max_size=30))
def test_planned_launches_cover_the_work_in_order_and_within_their_bounds(n_rows, steps):
    shapes = launch.Shapes(processors=20, shared_bytes=0)
    steps_before = np.cumulative_sum(np.array(steps, np.int64), include_initial=True)
    next_unit = np.zeros(n_rows, np.int8)
    for units, rows in prediction.plan_launches(n_rows, steps_before, shapes):
        assert (next_unit[rows] == units.start).all()
        next_unit[rows] = units.stop
        assert sum(steps[units]) <= shapes.steps_per_thread
        assert sum(steps[units]) * (rows.stop - rows.start) <= shapes.processors * shapes.steps_per_processor
    assert (next_unit == len(steps)).all()


@pytest.mark.parametrize(
    ("method", "kernel"),
    [
        ("decision_function", "add_trees"),
        ("apply", "add_trees"),
        ("shap_values", "add_credits"),
        ("shap_interaction_values", "add_interactions"),
    ],
)
def test_long_work_is_cut_into_launches_with_the_same_result(method, kernel, machine, no_self_check, monkeypatch):
    X, y = make_data(400, 4, n_classes=3, missing=0.1)
    model = classifier(n_estimators=4).fit(X, y)
    short_launches = kernels.device_shapes(0)._replace(steps_per_processor=600, steps_per_thread=40)
    monkeypatch.setattr(kernels, "device_shapes", lambda _: short_launches)
    on_gpu = getattr(model, method)(cupy.asarray(X)).get()
    assert on_gpu.tobytes() == getattr(model, method)(X).tobytes()
    assert machine.launched[kernel] >= 4


def test_prediction_without_trees():
    X, y = make_data(50, 3)
    model = regressor().fit(X, y)
    on_gpu = model.predict(cupy.asarray(X), n_estimators=0).get()
    assert on_gpu.tobytes() == model.predict(X, n_estimators=0).tobytes()
