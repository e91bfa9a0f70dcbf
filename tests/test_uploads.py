"""A host table crosses the bus once, in whatever form it comes, and set-up seldom waits for the GPU."""

import warnings

import cupy
import numpy as np
import pandas as pd
import pytest
from scipy.sparse import csr_array

from benchmarks.counts import counting
from benchmarks.counts.set_up import FORMS, MOST_UPLOADED, MOST_WAITS, count_set_up
from benchmarks.hardware.fits import always_on_the_gpu
from gpuboost import BoostingRegressor, BoostingRegressorCV
from gpuboost.data.binning import find_edges
from gpuboost.data.dataset import Dataset
from gpuboost.data.matrix import ArrayMatrix, ColumnMatrix
from gpuboost.data.targets import Targets
from gpuboost.engine.booster import Booster
from gpuboost.estimators.labels import GUESSING_ROWS, distinct_labels
from gpuboost.explain import shapley
from gpuboost.kernels import loading
from gpuboost.kernels.arrays import flush
from gpuboost.kernels.cuda import launch, prediction, reading
from gpuboost.kernels.cuda.kernels import CudaKernels
from gpuboost.kernels.cuda.memory import give_back_cached_memory
from tests.standin import memory
from tests.support import PLAIN, has_statistics, make_data, regressor, telling_labels

pytestmark = pytest.mark.usefixtures("no_self_check")

STUMP = {"n_estimators": 1, "max_depth": 1, "max_bins": 16}


@pytest.fixture
def small_blocks(monkeypatch):
    """A small table then takes as many blocks and buffers as a large one does."""
    monkeypatch.setattr(CudaKernels, "limits", CudaKernels.limits._replace(block_cells=2048, pool_bytes=200_000))


def make_table(n_rows=2000, n_features=64):
    """Continuous columns, flags, and columns with many ties."""
    X, y = make_data(n_rows, n_features, dtype=np.float32)
    X[:, 3::7] = X[:, 3::7] > 1
    X[:, 5::7] = np.rint(X[:, 5::7] * 20)
    return X, y.astype(np.float32)


def extreme_columns():
    columns = [np.array([True, False, True, True])]
    for name in ("i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", ">i4"):
        limits = np.iinfo(name)
        columns.append(np.array([limits.min, limits.max, limits.max // 3, 1], name))
    for name in ("f2", "f4", "f8"):
        limits = np.finfo(name)
        columns.append(np.array([limits.smallest_subnormal, limits.min, np.nan, -np.inf], name))
    return [np.tile(column, 50).astype(column.dtype) for column in columns]


CELLS = np.arange(200 * 36, dtype=np.float32).reshape(200, 36)
MATRICES = {
    "row-major": ArrayMatrix(CELLS),
    "odd size": ArrayMatrix(CELLS[:7, :3]),
    "column-major": ArrayMatrix(np.asfortranarray(CELLS)),
    "backwards": ArrayMatrix(CELLS[::-2, ::-1]),
    "narrow integers": ArrayMatrix(CELLS.astype(np.int16)),
    "one column": ArrayMatrix(CELLS[:, :1].astype(np.uint8)),
    "long rows": ArrayMatrix(CELLS.reshape(3, -1)),
    "views of one array": ColumnMatrix([CELLS[:, index] for index in (0, 1, 2, 4, 3, 5, 6)]),
    "all types": ColumnMatrix(extreme_columns()),
    "narrow types": ColumnMatrix([column for column in extreme_columns() if column.itemsize <= 2]),
}


@pytest.mark.parametrize("matrix", MATRICES.values(), ids=MATRICES)
def test_copy_on_the_gpu_has_the_hosts_values(matrix, small_blocks):
    kernels = loading.cuda_kernels(0, n_jobs=2)
    with kernels.scope():
        (copy,) = kernels.upload([matrix])
        for rows in (slice(1, matrix.shape[0]), np.array([2, 0, 2])):
            for columns in (slice(None), slice(matrix.shape[1] // 2, matrix.shape[1])):
                found = flush(copy.read(rows, columns).get())
                assert found.tobytes() == flush(matrix.read(rows, columns)).tobytes()


@pytest.mark.parametrize("convert", [np.asarray, *FORMS.values()], ids=["float32", *FORMS])
def test_table_is_uploaded_once_in_few_waits(convert, machine, small_blocks):
    X, y = make_table()
    uploaded, n_waits = count_set_up(regressor(device="cuda", **STUMP), convert(X), y)
    assert 1 <= uploaded <= MOST_UPLOADED
    assert n_waits <= MOST_WAITS


def test_sparse_table_is_uploaded_once(machine):
    X, y = make_table()
    uploaded, n_waits = count_set_up(regressor(device="cuda", **STUMP), csr_array(np.where(X > 1, X, 0)), y)
    assert 0.9 <= uploaded <= MOST_UPLOADED
    assert n_waits <= MOST_WAITS


def test_validation_rows_and_trials_need_no_second_upload(machine):
    X, y = make_table(n_features=128)
    for uploaded, n_waits in [
        count_set_up(regressor(device="cuda", **STUMP), X[:1500], y[:1500], X_val=X[1500:], y_val=y[1500:]),
        count_set_up(regressor(device="cuda", early_stopping=True, **STUMP), X, y),
        count_set_up(BoostingRegressor(device="cuda", max_bins=16), X.astype(np.float64), y),
    ]:
        assert 1 <= uploaded <= MOST_UPLOADED
        assert n_waits <= MOST_WAITS


def test_search_uploads_a_frame_once(machine):
    X, y = make_table(n_features=128)
    frame = pd.DataFrame(X.astype(np.float64)).astype({3: bool})
    search = BoostingRegressorCV(**PLAIN | STUMP, cv=2, param_grid={})
    expected = search.fit(frame, y).fingerprint_
    assert search.set_params(device="cuda").fit(frame, y).fingerprint_ == expected
    assert machine.counters["bytes_to_device"] <= MOST_UPLOADED * frame.memory_usage().sum()


def test_search_keeps_no_copy_that_would_take_the_room_of_its_folds(machine, small_blocks, monkeypatch):
    """The card has room for the table or for the folds, but not for both."""
    monkeypatch.setattr(reading, "LARGE_BLOCK_CELLS", 0)
    monkeypatch.setattr(CudaKernels, "limits", CudaKernels.limits._replace(log_bytes=1))
    X, y = make_data(2000, 64)
    search = BoostingRegressorCV(**PLAIN | STUMP, cv=5, param_grid={})
    expected = search.fit(X, y).fingerprint_
    monkeypatch.setattr(machine, "device_bytes", memory.bytes_in_use[0] + 2_900_000)
    with warnings.catch_warnings(action="error"):
        assert search.set_params(device="cuda").fit(X, y).fingerprint_ == expected


def test_folds_of_a_trial_do_not_hold_on_to_the_block_of_the_copy(machine):
    X, y = make_data(2000, 64)
    dataset = Dataset.of_matrix(ArrayMatrix(X), Targets(y, None))
    layout, _ = find_edges(dataset, np.zeros(64, int), loading.numpy_kernels(), 16, seed=0)
    kernels = loading.cuda_kernels(0, n_jobs=1)
    before = memory.bytes_in_use[0]
    with kernels.scope():
        binned = kernels.bin(kernels.upload([ArrayMatrix(X)], X.size), layout, len(X), compact=False)
        fold = kernels.take_bins(binned, np.arange(len(X)))
        give_back_cached_memory()
        assert fold.storage.by_column.nbytes <= memory.bytes_in_use[0] - before < X.nbytes / 2


def test_waits_do_not_grow_with_the_width(machine, small_blocks):
    for n_features in (32, 512):
        X, y = make_table(300, n_features)
        X[:, 4::7] = X[:, 4::7] > 1.95  # These are stored as entries.
        assert count_set_up(regressor(device="cuda", **STUMP), X, y)[1] <= MOST_WAITS


def test_copy_is_gone_before_training(machine, small_blocks, monkeypatch):
    X, y = make_table()
    in_use = []
    start_booster = Booster.__init__

    def note_memory(*arguments, **options):
        in_use.append(cupy.get_default_memory_pool().used_bytes())
        start_booster(*arguments, **options)

    monkeypatch.setattr(Booster, "__init__", note_memory)
    before = cupy.get_default_memory_pool().used_bytes()
    regressor(device="cuda", **STUMP).fit(X, y)
    assert in_use[0] - before < X.nbytes / 3


def test_table_that_only_just_fits_changes_nothing_else(machine, small_blocks, monkeypatch):
    """The card has the least room with which the table is uploaded, and the bins must still get their place."""
    X, y = make_table(n_features=16)
    model = regressor(**STUMP)
    expected = model.fit(X, y).fingerprint_
    n_bytes = X.nbytes + loading.cuda_kernels(0, n_jobs=1).reader.room_for_binning([ArrayMatrix(X)], X.size)
    monkeypatch.setattr(machine, "device_bytes", memory.bytes_in_use[0] + n_bytes + 512)
    with warnings.catch_warnings(action="error"):
        assert model.set_params(device="cuda").fit(X, y).fingerprint_ == expected
    assert machine.counters["bytes_to_device"] < 1.5 * X.nbytes


def test_copy_does_not_drive_the_bins_to_the_host(machine, monkeypatch):
    """The card has room for the training or for the copy, but not for both."""
    X, _ = make_table(20_000, 16)
    dataset = Dataset.of_matrix(ArrayMatrix(X), Targets(X[:, 0], None))
    layout, _ = find_edges(dataset, np.zeros(16, int), loading.numpy_kernels(), 255, seed=0)
    kernels = loading.cuda_kernels(0, n_jobs=1)
    with kernels.scope():
        kernels.reserve([len(X)], n_outputs=1)
        kernels.memory.place_bins(layout, 16, kernels.limits)
        give_back_cached_memory()
        copies = kernels.upload([ArrayMatrix(X)], X.size)
        monkeypatch.setattr(machine, "device_bytes", memory.bytes_in_use[0] + kernels.memory.needed_bytes - 500_000)
        kernels.reserve([len(X)], n_outputs=1)
        kernels.bin(copies, layout, len(X), compact=False)
    assert not kernels.memory.bins_on_host


def test_float32_target_keeps_its_subnormals():
    X, y = make_data(200, 3)
    tiny = ((y - 1) * 2.0**-128).astype(np.float32)
    assert regressor(device="cuda").fit(X, tiny).fingerprint_ == regressor().fit(X, tiny).fingerprint_


def test_class_that_the_guess_misses_is_found():
    y = np.arange(4 * GUESSING_ROWS) // 7 % 2.0
    assert distinct_labels(y, "y").tolist() == [0, 1]
    y[1] = 5
    assert distinct_labels(y, "y").tolist() == [0, 1, 5]
    y[1] = np.nan
    with pytest.raises(ValueError, match="row 1 is nan"):
        distinct_labels(y, "y")


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize(("method", "kernel"), [("predict", "add_trees"), ("shap_values", "add_credits")])
def test_wide_rows_are_uploaded_once_and_launched_together(method, kernel, order, machine, small_blocks, monkeypatch):
    monkeypatch.setattr(shapley, "NODES_AT_ONCE", 1)  # Each tree is then a walk of its own.
    X, y = make_table(500, 200)
    model = regressor(n_estimators=3, max_depth=2).fit(X, y)
    expected = getattr(model, method)(X)
    with always_on_the_gpu():
        found = getattr(model.set_params(device="cuda"), method)(np.asarray(X, order=order))
    assert found.tobytes() == expected.tobytes()
    assert machine.launched[kernel] == (3 if method == "shap_values" else 1)
    assert X.nbytes <= machine.counters["bytes_to_device"] <= MOST_UPLOADED * X.nbytes


def test_shap_reads_the_rows_anew_if_they_do_not_fit(machine, small_blocks, monkeypatch):
    monkeypatch.setattr(shapley, "NODES_AT_ONCE", 1)
    X, y = make_table(300, 16)
    model = regressor(n_estimators=2, max_depth=2).fit(X, y)
    expected = model.shap_values(X)
    monkeypatch.setattr(machine, "device_bytes", memory.bytes_in_use[0] + 200_000)
    with always_on_the_gpu():
        assert model.set_params(device="cuda").shap_values(X).tobytes() == expected.tobytes()
    assert machine.counters["bytes_to_device"] > 2 * X.nbytes


def test_few_rows_are_spread_over_the_processors():
    shapes = launch.Shapes(processors=132, shared_bytes=0)
    assert [prediction.threads_for(n_rows, shapes) for n_rows in (1, 4224, 4225, 10**6)] == [32, 32, 64, 128]


def test_labels_of_device_rows_are_looked_up_there(machine):
    X, y = make_data(1000, 3)
    X[:, 2] = telling_labels(y, 300)
    model = regressor(n_estimators=2, max_depth=2, categorical_features=[2]).fit(X, y)
    assert has_statistics(model)
    schema = model.model_.schema
    codes = np.where(X[:, 0] > 1.5, np.nan, X[:, 2])
    inputs = np.column_stack([X[:, :2], codes])
    with counting() as counts:
        on_gpu = schema.features(ArrayMatrix(cupy.asarray(inputs))).read(slice(0, 1000))
    assert counts["bytes_to_host"] == 0
    assert on_gpu.get().tobytes() == schema.features(ArrayMatrix(inputs)).read(slice(0, 1000)).tobytes()
