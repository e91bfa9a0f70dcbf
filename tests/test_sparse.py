"""Sparse input gives the bytes of its dense table, whatever its form, and its cost follows its entries."""

import tracemalloc
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import cupy
import cupyx.scipy.sparse
import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.base import clone

from gpuboost import BoostingRegressor, BoostingRegressorCV, load
from gpuboost.data.batches import Batch
from gpuboost.data.columns import NUMBER
from gpuboost.data.copies import CopyFinder
from gpuboost.data.schema import Schema
from gpuboost.data.sources import Source
from gpuboost.data.tables import read_table
from gpuboost.engine.identity import hash_dataset
from gpuboost.estimators.fitting import Fit
from gpuboost.kernels.cuda.kernels import CudaKernels
from gpuboost.kernels.loading import numpy_kernels
from gpuboost.kernels.portable import PortableKernels
from gpuboost.kernels.sparse import SparseMatrix
from tests.support import (
    CPU,
    PLAIN,
    assert_same_outcome,
    fit_everywhere,
    has_statistics,
    make_data,
    model_for,
    on_each_kernel_set,
    outcome,
    regressor,
    telling_labels,
)
from tests.test_copies import COINS, FLAGS, LABELS, MEASURED, NOISE, find_originals, twice

PORTABLE = {"kernels": "portable"}
WIDE = 1_000_000


def make_table(n_classes=0, n_rows=300):
    """Mostly zeros, with missing values, some rows without entries, and a last column without any."""
    table, target = make_data(n_rows, 8, n_classes, missing=0.03, dtype=np.float32)
    table[np.abs(table) < 1.2] = 0
    table[::25] = 0
    table[:, -1] = 0
    return table, target


X, Y = make_table()


def matrix_of(features):
    """What the trees of a model of plain numbers would read."""
    table = read_table(features, "X")
    return Schema(None, [NUMBER] * table.shape[1], {}).matrix(table, numpy_kernels(), "the model")


def assert_holds(matrix, dense):
    assert isinstance(matrix, SparseMatrix)
    entries = matrix.read_sparse(slice(None))
    assert sparse.csr_array((entries.data, entries.indices, entries.indptr), entries.shape).has_canonical_format
    np.testing.assert_array_equal(entries.toarray(), dense)


def changed(matrix, **arrays):
    for name, values in arrays.items():
        setattr(matrix, name, values)
    return matrix


# Reading


@pytest.mark.parametrize("kind", ["array", "matrix"])
@pytest.mark.parametrize("form", ["csr", "csc", "coo", "bsr", "lil", "dok", "dia"])
def test_every_format(form, kind):
    assert_holds(matrix_of(getattr(sparse, f"{form}_{kind}")(X[:40])), X[:40])


@pytest.mark.parametrize("index_type", [np.int32, np.int64, np.uint16, ">i4"])
@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int64, np.float16, ">f8", np.longdouble])
def test_every_type(dtype, index_type):
    dense = np.nan_to_num(np.abs(X[:40]) * 50).astype(dtype)
    given = sparse.csr_array(dense.astype(np.float64))
    indices, indptr = given.indices.astype(index_type), given.indptr.astype(index_type)
    matrix = matrix_of(changed(given, data=given.data.astype(dtype), indices=indices, indptr=indptr))
    assert matrix.dtype == matrix_of(dense).dtype
    assert_holds(matrix, dense)


def test_untidy_entries_are_read_and_left_as_they_are():
    """They are unsorted, repeated and zero, and the matrix wrongly remembers that they are not."""
    given = sparse.csr_array(([1.0, 2, 0, 4, np.nan, 5, -5], [2, 0, 1, 2, 1, 0, 0], [0, 4, 4, 7]), (3, 3))
    given.has_canonical_format = True
    for array in (given.data, given.indices, given.indptr):
        array.flags.writeable = False
    assert_holds(matrix_of(given), [[2, 0, 5], [0, 0, 0], [0, np.nan, 0]])
    assert given.indices.tolist() == [2, 0, 1, 2, 1, 0, 0]


def test_memory_mapped_entries_are_not_copied(tmp_path):
    given = sparse.csr_array(X)
    for name in ("data", "indices", "indptr"):
        np.save(tmp_path / name, getattr(given, name))
        setattr(given, name, np.load(tmp_path / f"{name}.npy", mmap_mode="r"))
    block = matrix_of(given).read_sparse(slice(10, 20))
    assert np.shares_memory(block.data, given.data) and np.shares_memory(block.indices, given.indices)
    assert_same_outcome(outcome(regressor().fit(X, Y), X), outcome(regressor().fit(given, Y), given))


@pytest.mark.parametrize(
    ("form", "name", "values"),
    [
        ("csr", "indices", [0, 1, 3]),
        ("csr", "indices", [0, -1, 2]),
        ("csr", "indices", [0, 1.5, 2]),
        ("csr", "indices", [0, 1]),
        ("csr", "indptr", [0, 2, 1, 3]),
        ("csr", "indptr", [0, 9, 9, 0]),
        ("csr", "indptr", [0, 1, 2, 4]),
        ("csr", "indptr", [1, 1, 2, 3]),
        ("csr", "indptr", [0, 3]),
        ("csc", "indices", [0, 1, 2**40]),
        ("bsr", "indices", [0, 1, 3]),
        ("coo", "col", [0, 1, 3]),
        ("coo", "data", [1.0]),
        ("dia", "offsets", [0, 1]),
    ],
)
def test_malformed_matrix_is_refused(form, name, values):
    given = changed(sparse.csr_array(np.eye(3)).asformat(form), **{name: np.array(values)})
    with pytest.raises(ValueError, match="X is a malformed sparse matrix"):
        regressor().fit(given, [1, 2, 3])


def test_other_refusals():
    with pytest.raises(ValueError, match="Complex data"):
        regressor().fit(sparse.csr_array(X * 1j), Y)
    with pytest.raises(ValueError, match="Expected a 2D array"):
        regressor().fit(sparse.coo_array(Y), Y)
    with pytest.raises(TypeError, match="cannot have categorical columns"):
        regressor(categorical_features=[7]).fit(sparse.csr_array(X), Y)
    with pytest.raises(TypeError, match="cannot have categorical columns"):
        regressor(categorical_features=[7]).fit(X, Y).predict(sparse.csr_array(X))


@on_each_kernel_set
def test_no_entries_at_all(kernel_set):
    empty = sparse.csr_array((4, 3), dtype=np.float32)
    model = regressor(**kernel_set, n_estimators=1).fit(empty, [1, 2, 3, 6])
    assert model.predict(empty).tolist() == [3] * 4
    assert model.shap_values(empty, sparse_output=True).nnz == 0


# CuPy


def sparse_on_gpu(dense, form="csr"):
    """CuPy's constructors load cuSPARSE, which gpuboost neither installs nor needs."""
    host = sparse.csr_array(dense).asformat(form)
    if form == "coo":
        arrays = (cupy.asarray(host.data), (cupy.asarray(host.row), cupy.asarray(host.col)))
    elif form == "dia":
        arrays = (cupy.asarray(host.data), cupy.asarray(host.offsets))
    else:
        arrays = tuple(map(cupy.asarray, (host.data, host.indices, host.indptr)))
    with mock.patch.dict(vars(cupyx), cusparse=mock.Mock()):
        return getattr(cupyx.scipy.sparse, f"{form}_matrix")(arrays, shape=host.shape)


@pytest.mark.parametrize("form", ["csr", "csc", "coo", "dia"])
def test_every_format_of_cupy(form):
    assert_holds(matrix_of(sparse_on_gpu(X[:40], form)), X[:40])


@pytest.mark.parametrize("kernels", ["tuned", "portable"])
def test_cupys_matrices_are_fitted_and_predicted_on_their_gpu(kernels, monkeypatch):
    """The rows come in several blocks."""
    dense, target = make_table(n_classes=2, n_rows=150)
    expected = model_for(2, n_estimators=1, max_depth=2).fit(dense, target)
    given = sparse_on_gpu(dense)
    model = clone(expected).set_params(device="auto", kernels=kernels).fit(given, target)
    assert (model.device_, model.fingerprint_) == ("cuda:0", expected.fingerprint_)

    monkeypatch.setattr(CudaKernels, "limits", CudaKernels.limits._replace(block_cells=300))
    monkeypatch.setattr(PortableKernels, "limits", PortableKernels.limits._replace(block_cells=5000))
    for method in ("predict_proba", "apply", "shap_values"):
        assert getattr(model, method)(given).get().tobytes() == getattr(expected, method)(dense).tobytes()
    np.testing.assert_array_equal(model.shap_values(given, sparse_output=True).toarray(), expected.shap_values(dense))


# Data frames


def make_frame(with_labels=False):
    """Dense columns beside sparse ones, of which one has no value, and one has another fill value than zero."""
    frame = pd.DataFrame({"size": X[:, 0], "day": pd.date_range("2024-01-01", periods=len(X))})
    frame["nothing"] = pd.arrays.SparseArray(np.full(len(X), np.nan), fill_value=0.0)
    frame["gaps"] = pd.arrays.SparseArray(X[:, 1], fill_value=np.nan)
    frame["amount"] = pd.arrays.SparseArray(X[:, 2], fill_value=0.0)
    if with_labels:
        frame["shop"] = pd.Categorical(telling_labels(Y, 100))
        frame["town"] = np.where(X[:, 2] > 0, "Ayr", "Ely")
    return frame.join(pd.get_dummies(telling_labels(Y, 12), prefix="kind", sparse=True))


def made_dense(frame):
    sparse_types = {name: dtype.subtype for name, dtype in frame.dtypes.items() if isinstance(dtype, pd.SparseDtype)}
    return frame.assign(**{name: np.asarray(frame[name], dtype) for name, dtype in sparse_types.items()})


@pytest.mark.parametrize("with_labels", [False, True])
def test_frame_with_sparse_columns_stays_sparse(with_labels):
    frame = make_frame(with_labels)
    dense = made_dense(frame)
    model = regressor(n_estimators=1, max_depth=3, categorical_features=["kind_3"] if with_labels else "from_dtype")
    expected = clone(model).fit(dense, Y)
    model = fit_everywhere(model, frame, Y, is_costly=True)
    assert has_statistics(model) == with_labels
    reordered = frame[frame.columns[::-1]]
    assert isinstance(model._encode_rows(reordered).matrix, SparseMatrix)
    assert_same_outcome(outcome(expected, dense), outcome(model, reordered))
    assert model.shap_values(reordered).tobytes() == expected.shap_values(dense).tobytes()


def test_frame_that_is_mostly_stored_is_read_as_dense():
    assert not isinstance(matrix_of(make_frame()[["size", "gaps", "amount"]]), SparseMatrix)


# Fitting


def test_batches_of_any_form():
    def batches():
        yield sparse.dok_array(X[:50]), Y[:50]
        yield sparse.csr_array((0, 8)), Y[:0]
        yield X[50:100], Y[50:100]
        yield sparse_on_gpu(X[100:200], "coo"), Y[100:200]
        yield pd.DataFrame(X[200:]).astype(pd.SparseDtype(np.float32, 0)), Y[200:]

    model = regressor(early_stopping=True)
    assert clone(model).fit_batches(batches).fingerprint_ == model.fit(X, Y).fingerprint_


def test_stream_may_overwrite_a_batchs_entries():
    dense, target = make_data(600, 3)
    batch = sparse.csr_array(np.ones((300, 3)))

    def batches():
        for rows in (slice(0, 300), slice(300, 600)):
            batch.data[:] = dense[rows].ravel()
            yield batch, target[rows]

    assert regressor().fit_batches(batches).fingerprint_ == regressor().fit(dense, target).fingerprint_


@pytest.mark.parametrize("form", [sparse.csr_array, lambda dense: pd.DataFrame(dense).astype(pd.SparseDtype(float, 0))])
def test_stream_whose_entries_change_is_refused(form):
    tables = iter([X, X[::-1]])
    with pytest.raises(ValueError, match="different rows on a later pass"):
        regressor().fit_batches(lambda: [(form(next(tables)), Y)])


@pytest.mark.parametrize(
    ("features", "target", "are_copies"),
    [
        (twice(np.where(MEASURED > 0, 0, MEASURED) + np.eye(600, 4)), twice(NOISE), True),
        (twice(FLAGS), twice(COINS), True),
        (FLAGS[:, :8], FLAGS[:, :8] @ NOISE[:8], False),
        (np.eye(100)[LABELS[:, 0] % 100], NOISE[LABELS[:, 0] % 100], False),
    ],
)
def test_copies_are_those_of_the_dense_table(features, target, are_copies):
    originals = find_originals(sparse.csr_array(features), target)
    assert originals == find_originals(features, target)
    assert (originals != list(range(len(target)))) == are_copies


def test_checkpoint_of_the_dense_table_resumes_on_its_entries(tmp_path):
    weight = np.arange(len(Y)) % 3
    model = regressor(**PORTABLE, n_estimators=3, checkpoint=tmp_path / "state")
    clone(model).set_params(callbacks=[lambda n_done, _: n_done == 2]).fit(X, Y, weight)
    moved = sparse.csr_array(X[:, ::-1])
    with pytest.raises(ValueError, match="data"):
        model.fit(moved, Y, weight)

    with_stored_zeros = sparse.csr_array(np.where(X == 0, np.eye(*X.shape, dtype=np.float32) * 7, X))
    with_stored_zeros.data[with_stored_zeros.data == 7] = -0.0
    rounds = []
    model.set_params(callbacks=[lambda n_done, _: rounds.append(n_done)]).fit(with_stored_zeros, Y, weight)
    assert rounds == [3]


def test_warm_start_fills_a_column_that_was_empty():
    frame = pd.DataFrame(X).assign(extra=np.nan)
    filled = np.column_stack([X, Y > 1])
    models = [regressor(**PORTABLE, n_estimators=1, warm_start=True).fit(frame, Y) for _ in range(2)]
    for model, features in zip(models, [filled, sparse.csr_array(filled)], strict=True):
        model.set_params(n_estimators=2).fit(features, Y)
    assert models[0].fingerprint_ == models[1].fingerprint_


def test_search_with_sums():
    search = BoostingRegressorCV(**PLAIN, param_grid={"summed_columns": [[], [0, 1]]}, cv=2)
    found = clone(search).fit(sparse.csc_array(X), Y)
    search.fit(X, Y)
    assert found.oof_prediction_.tobytes() == search.oof_prediction_.tobytes()
    assert found.best_estimator_.fingerprint_ == search.best_estimator_.fingerprint_


# Explanations


@pytest.mark.parametrize("kernels", ["tuned", "portable"])
@pytest.mark.parametrize(("n_classes", "offset_column"), [(0, 3), (3, None)])
def test_explanations_with_sums_and_an_offset(n_classes, offset_column, kernels):
    dense, target = make_table(n_classes)
    dense[:, 3] = np.nan_to_num(dense[:, 3])
    dense[:, 4] += 1  # Its sums are not zero where both columns are.
    given = sparse.csr_array(dense)
    model = model_for(n_classes, n_estimators=1, summed_columns=[0, 1, 4], offset_column=offset_column, kernels=kernels)
    assert clone(model).fit(given, target).fingerprint_ == model.fit(dense, target).fingerprint_
    assert any(model.tree_table()["sum_sign"])
    assert isinstance(model._encode_rows(given).matrix, SparseMatrix)
    for method in ("predict", "apply", "encode", "shap_values"):
        assert getattr(model, method)(given).tobytes() == getattr(model, method)(dense).tobytes()
    for columns, grid in [(2, [0, 1.5]), (0, [-1.5, 0, np.nan]), ((0, 1), ([0, 1.3], [-1.3, 1.3]))]:
        expected = model.partial_dependence(columns, grid, dense).values
        assert model.partial_dependence(columns, grid, given).values.tobytes() == expected.tobytes()

    result = model.shap_values(given, sparse_output=True)
    by_output = result if n_classes else [result]
    expected = np.atleast_3d(model.shap_values(dense))
    np.testing.assert_array_equal(np.dstack([each.toarray() for each in by_output]), expected)
    assert sum(each.nnz for each in by_output) == np.count_nonzero(expected)


# Very wide tables


def spread_out(dense):
    """The columns, evenly spaced among a million that are zero."""
    entries = sparse.csr_array(dense)
    return sparse.csr_array((entries.data, entries.indices * (WIDE // 8), entries.indptr), (len(dense), WIDE))


def widened(estimator):
    """The estimator that `spread_out` of its table would have given, apart from the typical values."""
    model = estimator.model_
    nodes = model.forest.nodes.copy()
    nodes["feature"][~model.forest.is_leaf] *= WIDE // 8
    wide_model = replace(model, forest=replace(model.forest, nodes=nodes), schema=Schema(None, [NUMBER] * WIDE, {}))
    wide = clone(estimator)
    wide.fit_result_ = replace(estimator.fit_result_, model=wide_model)
    return wide


@contextmanager
def taking_at_most(n_bytes):
    tracemalloc.start()
    try:
        yield
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak <= n_bytes


@pytest.mark.parametrize("kernels", ["tuned", "portable"])
def test_a_prediction_takes_less_than_a_byte_for_each_column(kernels):
    narrow = regressor(kernels=kernels, n_estimators=2).fit(X, Y)
    wide, given = widened(narrow), spread_out(X)
    assert wide.apply(given).tobytes() == narrow.apply(X).tobytes()
    wide.predict(given)  # The first call may compile, and prepares the model.
    with taking_at_most(WIDE):
        predictions = wide.predict(given)
    assert predictions.tobytes() == narrow.predict(X).tobytes()


@pytest.mark.parametrize("kernels", ["tuned", "portable"])
def test_sparse_shap_values_follow_the_trees(kernels):
    narrow = regressor(kernels=kernels, n_estimators=2).fit(X, Y)
    wide, given, expected = widened(narrow), spread_out(X), spread_out(narrow.shap_values(X))
    with taking_at_most(40 * WIDE):  # That is five rows of the dense result.
        values = wide.shap_values(given, sparse_output=True)
    assert (values != expected).nnz == 0


def test_dense_shap_values_that_cannot_fit_name_the_way_out():
    wide = widened(regressor(**PORTABLE, n_estimators=1).fit(X, Y))
    beyond_any_address_space = sparse.csr_array((20_000_000, WIDE), dtype=np.float32)
    with pytest.raises(MemoryError, match="sparse_output=True"):
        wide.shap_values(beyond_any_address_space)


def test_copies_and_digests_of_a_wide_table():
    given = spread_out(twice(X))
    model = regressor()
    fit = Fit(model, model._make_task(), [Source([Batch(given, twice(Y))])])
    (dataset,) = fit.datasets(numpy_kernels())
    with taking_at_most(WIDE):
        hash_dataset(dataset)
    with taking_at_most(100 * WIDE):  # The 64 sampled rows alone would take 512 bytes for each column.
        originals = CopyFinder(dataset, fit.schema).find_originals(twice(Y))
    assert len(set(originals)) < len(originals)


def test_coordinate_functions_of_a_wide_model():
    narrow = regressor(**PORTABLE, max_depth=1).fit(X, Y)
    functions = widened(narrow).coordinate_functions()
    assert len(functions) == WIDE
    assert functions[2 * WIDE // 8].values.tolist() == narrow.coordinate_functions()[2].values.tolist()


def test_a_wide_table_from_fit_to_shap(tmp_path):
    """Its cells alone would be 4,000 bytes for each column, even as bins."""
    dense, target = make_table(n_rows=4000)
    entries = sparse.csr_array(dense)
    n_columns = 40_000
    given = sparse.csr_array((entries.data, entries.indices * (n_columns // 8), entries.indptr), (4000, n_columns))
    model = regressor(early_stopping=True, summed_columns=[0, 1]).fit(entries, target)  # This compiles.
    expected = model.predict(dense), model.shap_values(entries)
    # So does this, for sparse features and for a trial. Compiling must not count as the fit's memory.
    with mock.patch("gpuboost.estimators.defaults.MOST_CHOSEN_ROUNDS", 1):
        BoostingRegressor(**CPU).fit(given, target)

    with taking_at_most(2000 * n_columns):
        model.set_params(summed_columns=[0, n_columns // 8], checkpoint=tmp_path / "state").fit(given, target)
        model.save(tmp_path / "model")
        loaded = load(tmp_path / "model")
        predictions = loaded.predict(given)
        values = loaded.shap_values(given, sparse_output=True)
        with mock.patch("gpuboost.estimators.defaults.MOST_CHOSEN_ROUNDS", 3):
            BoostingRegressor(**CPU).fit(given, target)
        BoostingRegressorCV(**CPU, n_estimators=2, param_grid={}, cv=2).fit(given, target)
    assert predictions.tobytes() == expected[0].tobytes()
    np.testing.assert_array_equal(values[:, :: n_columns // 8].toarray(), expected[1])
