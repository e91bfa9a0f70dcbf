"""What a service asks of a model: a few rows in any form, no rows, and many threads."""

import copy
import datetime
import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from decimal import Decimal
from functools import cache

import cupy
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import sparse

from gpuboost import BoostingRanker, BoostingSurvival
from gpuboost.data import columns, derived, schema
from gpuboost.data.label_features import SET, STATISTIC, LabelFeature, pair_keys
from gpuboost.data.requests import read_request
from gpuboost.data.schema import Schema
from gpuboost.data.sum_features import SumFeature, Term
from gpuboost.data.tables import RowTable, read_table
from gpuboost.kernels.arrays import flush
from gpuboost.kernels.loading import numpy_kernels
from tests.support import PLAIN, classifier, make_data, on_each_kernel_set, regressor

PORTABLE = {"kernels": "portable", "n_estimators": 2}
X, Y = make_data(n_rows=120, n_features=3, missing=0.1)
NAMES = ["a", "b", "c"]

# A few rows take a short cut, which must give what reading by columns gives

N_EXAMPLES = 60
NOON = datetime.datetime(2024, 3, 1, 12)
SCHEMA = Schema(
    names=["size", "town", "shop", "sold", "blank", "age"],
    kinds=[columns.NUMBER, columns.CATEGORY, columns.CATEGORY, columns.DATE, columns.EMPTY, columns.NUMBER],
    labels={1: ["Ely", "Bath", "7", "york", "York"], 2: [0, 1, 0.1, 7, 2**24 + 1, 2**60 + 1]},
    label_features={
        1: LabelFeature(SET, (1,), np.array([2, 0, 1, 3, np.nan, np.nan], "f4")),
        6: LabelFeature(STATISTIC, (1, 2), np.array([0.1, 0.2, 0.3, 9], "f4"), pair_keys(*np.array([[-1, 0, 1]] * 2))),
    },
    sum_features={7: SumFeature((Term(0, 0.0, 1e3, ()), Term(5, 0.0, -0.3, ())))},
)
NUMBERS = [0.0, -0.0, 1.5, -3, True, 1e-40, 3e38, np.inf, np.nan, None, np.float32(0.1), np.uint8(200), 2**60 + 1]
USUAL_VALUES = {
    "size": NUMBERS,
    "town": ["Ely", "Bath", "7", " ELY", "Hull", "", None],
    "shop": [0, 1.0, True, 0.1, np.float32(0.1), np.int64(7), 8, 2**24 + 1, 2**60 + 1, 2**60, None, np.nan],
    "sold": [NOON, NOON.date(), pd.Timestamp(NOON) + pd.Timedelta(1), "2024-03-01", "n/a", None, pd.NaT],
    "blank": [None, 1.0, "text"],
    "age": NUMBERS,
}
ODD_VALUES = [7, "7", "YORK", "1,500", 2.0**24, 2.0**60, Decimal("1.5"), pd.NA, NOON.time(), b"Ely", np.str_("Ely"), 1j]
ODD_VALUES += [NOON.replace(tzinfo=datetime.UTC), np.datetime64(NOON), np.nan, np.float16(2), {}, 10**30]
PANDAS_TYPES = ["category", "float32", "Int64", "Float32", "string", "object", "Sparse[float]"]
POLARS_TYPES = [pl.Categorical, pl.Float32, pl.String, pl.Int8]


def draw_records(rng):
    def pick(values):
        return values[rng.integers(len(values))]

    names = list(rng.permutation(SCHEMA.names).tolist() if rng.random() < 0.5 else SCHEMA.names)
    if rng.random() < 0.05:
        names.pop()
    n_rows = pick([1, 1, 3])
    return [
        {name: pick(ODD_VALUES if rng.random() < 0.04 else USUAL_VALUES[name]) for name in names} for _ in range(n_rows)
    ]


def forms_of(records, rng):
    """Functions that give the rows in each container, and fail if it cannot hold them."""
    by_name = {name: [record[name] for record in records] for name in records[0]}
    retyped = rng.choice(list(by_name))
    as_lists = [[record.get(name) for name in SCHEMA.names] for record in records]
    numbers = {name: [value if name != "sold" else None for value in by_name[name]] for name in by_name}
    return {
        "dict": lambda: records[0],
        "records": lambda: records,
        "columns": lambda: by_name,
        "lists": lambda: as_lists,
        "array": lambda: np.array(
            [[row[0], 7, row[2], np.nan, 0, row[5]] for row in as_lists], rng.choice(["f4", "f8"])
        ),
        "pandas": lambda: pd.DataFrame(by_name).astype({retyped: rng.choice(PANDAS_TYPES)}),
        "polars": lambda: (
            pl.DataFrame(numbers, strict=False)
            .cast({pl.Null: pl.Float64})
            .cast({retyped: POLARS_TYPES[rng.integers(len(POLARS_TYPES))]}, strict=False)
        ),
    }


def features_or_error(read):
    try:
        matrix = SCHEMA.features(SCHEMA.matrix(read(), numpy_kernels(), "the model"))
        features = flush(matrix.read(slice(0, matrix.shape[0]))).astype(np.float64)
    except (ValueError, TypeError, OverflowError):
        return "refused"
    return np.where(np.isnan(features), np.nan, features).tobytes()


@pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::numpy.exceptions.ComplexWarning")
def test_a_few_rows_are_encoded_as_many_would_be(monkeypatch):
    rng = np.random.default_rng(0)
    served_forms = set()
    for _ in range(N_EXAMPLES):
        for form, make in forms_of(draw_records(rng), rng).items():
            try:
                given = make()
            except Exception:  # Each library has its own errors for values that it cannot hold.
                continue
            found = features_or_error(lambda given=given: read_request(given, SCHEMA))
            with monkeypatch.context() as patch:
                patch.setattr(derived, "FEW_ROWS", 0)
                assert found == features_or_error(lambda given=given: read_table(given, "X")), given
            if found != "refused" and isinstance(read_request(given, SCHEMA), RowTable):
                served_forms.add(form)
    assert served_forms == {"dict", "records", "columns", "lists", "array", "pandas", "polars"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"size": "big"}, "'size' held numbers in training, but now holds categories such as 'big'"),
        ({"town": "YORK"}, "may mean 'York' or 'york'"),
        ({"shop": "north"}, "No label of that type can match"),
        ({"sold": "1/3/24"}, "write it like"),
        ({"floor": 1}, r"unknown columns \['floor'\]"),
    ],
)
def test_one_wrong_row_is_explained(change, message):
    record = {name: values[0] for name, values in USUAL_VALUES.items()} | change
    for given in (record, [record], pd.DataFrame([record])):
        with pytest.raises(ValueError, match=message):
            SCHEMA.matrix(read_request(given, SCHEMA), numpy_kernels(), "the model")


def test_usual_values_need_no_column_to_be_read(monkeypatch):
    monkeypatch.setattr(schema.Schema, "encode", None)
    record = {"age": None, "size": 2, "town": "Hull", "shop": 7, "sold": "1970-01-02", "blank": None}
    for given in (record, [record], pd.DataFrame([record]).astype({"shop": "category"})):
        matrix = SCHEMA.matrix(read_request(given, SCHEMA), numpy_kernels(), "the model")
        np.testing.assert_array_equal(matrix.read(slice(0, 1)), [[2, np.nan, 3, 86_400, np.nan, np.nan]])


@cache
def fitted():
    return regressor(**PORTABLE | {"n_estimators": 6}).fit(pd.DataFrame(X, columns=NAMES), Y)


def served():
    return copy.copy(fitted()).set_params(kernels="auto")


def test_one_row_gets_its_place_in_a_batch():
    expected = fitted().predict(X)
    for row in range(5):
        one = X[row : row + 1]
        frame = pd.DataFrame(one, columns=NAMES)
        for given in (one, one.astype(">f8"), one.tolist(), frame, frame[NAMES[::-1]], sparse.csr_matrix(one)):
            assert served().predict(given).tobytes() == expected[row].tobytes()


@pytest.mark.parametrize(
    ("indices", "dense"), [([2, 0], [2, 0, 1]), ([1, 1], [0, 3, 0]), ([0, 3], None), ([-1, 0], None)]
)
def test_one_sparse_row_is_checked_like_any_other(indices, dense):
    row = sparse.csr_array([[1.0, 2.0, 0.0]])
    row.indices[:] = indices
    if dense is None:
        with pytest.raises(ValueError, match="malformed sparse matrix"):
            served().predict(row)
    else:
        assert read_request(row, served().model_.schema).array.data.tolist() == [value for value in dense if value]


@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_an_array_with_labels_gives_the_same_in_either_order(dtype):
    by_row = np.column_stack([np.nan_to_num(10 * X), np.arange(len(X)) % 5]).repeat(3, axis=0).astype(dtype)
    by_column = np.asfortranarray(by_row)
    model = regressor(**PORTABLE, categorical_features=[3], offset_column=1)
    target = Y.repeat(3) + (by_row[:, 3] == 2)
    fingerprint = model.fit(by_column, target).fingerprint_
    assert model.fit(by_row, target).fingerprint_ == fingerprint
    assert model.predict(by_row).tobytes() == model.predict(by_column).tobytes()


# No rows

EMPTY_BATCHES = {
    "array": X[:0],
    "pandas": pd.DataFrame(columns=NAMES),
    "polars": pl.DataFrame(schema={"a": pl.String, "b": pl.Categorical, "c": pl.Float32}),
    "arrow": pa.table({name: pa.array([], pa.string()) for name in NAMES}),
    "dict": {name: [] for name in NAMES},
    "sparse": sparse.csr_array((0, 3)),
    "list": [],
    "array of an empty list": np.array([]),
    "frame of an empty list": pd.DataFrame([]),
}


@cache
def all_methods():
    """Pairs of a fitted estimator and the name of one of its methods that take rows."""
    frame = pd.DataFrame({"a": X[:, 0], "b": np.where(X[:, 1] > 0, "up", "down"), "c": Y})
    grades = np.argsort(np.argsort(Y)) % 3
    methods = {
        regressor(**PORTABLE, offset_column="c", loss="poisson").fit(frame, abs(Y)): [
            "predict",
            "shap_values",
            "encode",
        ],
        regressor(**PORTABLE, loss="quantile", quantile=[0.1, 0.9]).fit(frame, Y): ["predict", "apply"],
        classifier(**PORTABLE).fit(frame, grades > 0): ["predict", "predict_proba", "decision_function"],
        classifier(**PORTABLE).fit(frame, grades.astype(str)): ["predict", "predict_proba", "shap_values"],
        BoostingRanker(**PLAIN | PORTABLE).fit(frame, grades, qid=np.arange(len(Y)) // 10): ["predict"],
        BoostingSurvival(**PLAIN | PORTABLE).fit(frame, abs(Y)): ["predict", "predict_survival_function"],
    }
    return [(model, name, getattr(model, name)(frame[:1])) for model, names in methods.items() for name in names]


@on_each_kernel_set
def test_no_rows_give_an_empty_result(kernel_set):
    for model, name, of_one_row in all_methods():
        method = getattr(copy.copy(model).set_params(**kernel_set), name)
        for form, batch in EMPTY_BATCHES.items():
            result = method(batch)
            assert (result.shape, result.dtype) == (of_one_row[:0].shape, of_one_row.dtype), (name, form)


def test_no_rows_in_the_other_methods():
    model = served()
    assert [stage.shape for stage in model.staged_predict([], offset=[])] == [(0,)] * 6
    assert model.shap_values([], sparse_output=True).shape == (0, 3)
    on_gpu = model.predict(cupy.empty((0, 3)))
    assert (type(on_gpu), on_gpu.shape) == (cupy.ndarray, (0,))
    with pytest.raises(ValueError, match="has 2 features"):
        model.predict(X[:0, :2])
    with pytest.raises(ValueError, match="lacks the columns"):
        model.predict({"a": [], "b": [], "d": []})
    for needs_a_mean in (lambda: model.score([], []), lambda: model.partial_dependence("a", X=[])):
        with pytest.raises(ValueError, match="0 sample"):
            needs_a_mean()


# What is prepared for a model


def test_prepared_trees_follow_the_model_and_stay_out_of_its_pickle():
    model = served()
    model.fit_result_ = replace(model.fit_result_, model=pickle.loads(pickle.dumps(model.model_)))
    fresh_pickle = pickle.dumps(model)

    def check():
        reference = copy.deepcopy(model).set_params(kernels="portable")
        for given in (X, X[:1], sparse.csr_array(X)):
            for n_rounds in (None, 2, 3, 2):
                found = model.set_params(kernels="auto").predict(given, n_estimators=n_rounds)
                assert found.tobytes() == reference.predict(given, n_estimators=n_rounds).tobytes()

    check()
    assert pickle.dumps(model) == fresh_pickle
    model.set_params(kernels="portable", warm_start=True, n_estimators=8).fit(X, Y)
    check()
    model.set_params(kernels="portable", warm_start=False, n_estimators=3).fit(X, -Y)
    check()


def test_threads_share_a_model_that_has_not_predicted_yet():
    model = pickle.loads(pickle.dumps(served()))
    expected = fitted().predict(X)
    parts = [slice(start, start + length) for start in range(20) for length in (1, 100)]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda rows: model.predict(X[rows]).tobytes(), parts))
    assert results == [expected[rows].tobytes() for rows in parts]
