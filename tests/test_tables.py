"""Data as users bring it: every form of a table gives one model, and a wrong column is named in the error.

Most tests share one table, which has a column of each type. Each column holds two values and some missing ones.
"""

import datetime
import io
import sqlite3
import sys
from contextlib import closing
from decimal import Decimal
from types import SimpleNamespace

import cupy
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import sparse

from gpuboost.kernels.arrays import to_host
from gpuboost.kernels.cpu import CpuKernels
from tests.support import (
    KERNEL_SETS,
    fit_everywhere,
    has_statistics,
    make_data,
    on_each_kernel_set,
    regressor,
    telling_labels,
)

TEXT_COLUMN = 'größe: "cm" <5]'  # Other libraries refuse some of these characters in a name.
MOMENT = datetime.datetime(2024, 3, 1, 12, 0, 0, 1000)
VALUES_OF_COLUMN = {
    "count": (0, 5, None),
    "size": (0.25, 2.5, None),
    "flag": (False, True, None),
    TEXT_COLUMN: ("ash", "oak", None),
    "moment": (MOMENT, MOMENT + datetime.timedelta(milliseconds=1), None),
    "day": (datetime.date(1960, 1, 1), datetime.date(2024, 1, 2), None),
    "wait": (datetime.timedelta(0), datetime.timedelta(seconds=90), None),
    "price": (Decimal("1.5"), Decimal("2.25"), None),
    "time": (datetime.time(9), datetime.time(17, 30), None),
}

# [column, row]: which of its column's three values a cell has. The target is their sum, so it depends on every column.
CHOICES = np.random.default_rng(0).integers(0, 3, (len(VALUES_OF_COLUMN), 400))
TARGET = CHOICES.sum(axis=0).astype(float)


def make_columns():
    columns = {}
    for name, choices in zip(VALUES_OF_COLUMN, CHOICES, strict=True):
        columns[name] = [VALUES_OF_COLUMN[name][choice] for choice in choices]
    return columns


COLUMNS = make_columns()


def pandas_in_other_units():
    with_an_unused_label = pd.CategoricalDtype(["yew", "oak", "ash"])
    dtypes = {"moment": "M8[ns]", "day": "M8[s]", "wait": "m8[ms]", TEXT_COLUMN: with_an_unused_label}
    return pd.DataFrame(COLUMNS).astype(dtypes)


def polars_in_other_units():
    dtypes = {"moment": pl.Datetime("ms"), "wait": pl.Duration("ns"), TEXT_COLUMN: pl.Categorical}
    return pl.DataFrame(COLUMNS).cast(dtypes)


def arrow_in_two_chunks():
    encoded_text = pa.array(COLUMNS[TEXT_COLUMN]).dictionary_encode()
    table = pa.table(COLUMNS | {TEXT_COLUMN: encoded_text})
    return pa.concat_tables([table[:9], table[9:]])


def arrow_with_string_views():
    views = pa.array(COLUMNS[TEXT_COLUMN], pa.string_view())
    return pa.table(COLUMNS | {TEXT_COLUMN: views})


TABLE_MAKERS = {
    "pandas": lambda: pd.DataFrame(COLUMNS),
    "pandas objects": lambda: pd.DataFrame(COLUMNS, dtype=object),
    "pandas nullable": lambda: pd.DataFrame(COLUMNS).convert_dtypes().astype({"count": "Int8", "size": "Float32"}),
    "pandas on Arrow": lambda: pa.table(COLUMNS).to_pandas(types_mapper=pd.ArrowDtype),
    "pandas other units": pandas_in_other_units,
    "polars": lambda: pl.DataFrame(COLUMNS),
    "polars other units": polars_in_other_units,
    "polars enum": lambda: pl.DataFrame(COLUMNS).cast({TEXT_COLUMN: pl.Enum(["oak", "ash"]), "count": pl.Int128}),
    "arrow": lambda: pa.table(COLUMNS),
    "arrow chunks": arrow_in_two_chunks,
    "arrow views": arrow_with_string_views,
    "arrow batch": lambda: pa.record_batch(COLUMNS),
    "dict of arrow arrays": lambda: {name: pa.array(values) for name, values in COLUMNS.items()},
    "dict of lists": lambda: COLUMNS,
    "list of dicts": lambda: pa.table(COLUMNS).to_pylist(),
    "object array": lambda: np.array(list(COLUMNS.values()), object).T,
    "list of rows": lambda: list(zip(*COLUMNS.values(), strict=True)),
}
TARGET_MAKERS = {
    "pandas": lambda: pd.Series(TARGET),
    "pandas nullable": lambda: pd.Series(TARGET, dtype="Int64"),
    "polars": lambda: pl.Series(TARGET),
    "arrow": lambda: pa.array(TARGET),
    "arrow chunks": lambda: pa.chunked_array([TARGET]),
    "list": lambda: list(TARGET),
}


def fit_stumps(X, y):
    return regressor(n_estimators=150, max_depth=1).fit(X, y)


@pytest.fixture(scope="module")
def model():
    return fit_stumps(pd.DataFrame(COLUMNS), TARGET)


def test_every_type_is_learnt_with_missing_as_its_own_value(model):
    errors = model.predict(COLUMNS) - TARGET
    assert np.abs(errors).max() < 0.3
    assert model.feature_names_in_.tolist() == list(COLUMNS)


@pytest.mark.parametrize("make_table", TABLE_MAKERS.values(), ids=TABLE_MAKERS)
def test_one_table_in_any_form_gives_one_model(make_table, model):
    assert fit_stumps(make_table(), TARGET).fingerprint_ == model.fingerprint_
    assert model.predict(make_table()).tobytes() == model.predict(COLUMNS).tobytes()


@pytest.mark.parametrize("make_target", TARGET_MAKERS.values(), ids=TARGET_MAKERS)
def test_target_in_any_form(make_target, model):
    assert fit_stumps(COLUMNS, make_target()).fingerprint_ == model.fingerprint_


def test_single_rows_and_other_orders(model):
    """A single row cannot show the type of a column in which it has a missing value."""
    expected = model.predict(COLUMNS)
    frame = pd.DataFrame(COLUMNS)
    reversed_frame = frame[frame.columns[::-1]]
    assert model.predict(reversed_frame).tolist() == expected.tolist()

    for row in range(20):
        record = {name: values[row] for name, values in reversed(COLUMNS.items())}
        forms_of_the_row = [record, pd.DataFrame([record]), pl.DataFrame([record]), frame.iloc[row].to_dict()]
        for X in forms_of_the_row:
            assert model.predict(X).tolist() == [expected[row]]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda X: X.drop(columns="size"), r"lacks the columns \['size'\]"),
        (lambda X: X.assign(extra=1), r"unknown columns \['extra'\]"),
        (lambda X: X.rename(columns={"size": "Size "}), "'size'.*'Size '"),
        (lambda X: X.to_numpy()[:, 1:], "8 features.*expecting 9"),
        (lambda X: X.assign(size="big"), "'size' held numbers.*categories such as 'big'"),
        (lambda X: X.assign(moment=3), "'moment' held dates.*numbers"),
        (lambda X: X.assign(moment="1/3/2024"), "'moment' held dates.*'1/3/2024'.*like '2024-03-01"),
        (lambda X: X.assign(moment="2024-02-30"), "'moment' held dates.*'2024-02-30'"),
        (lambda X: X.assign(moment="2024-03-01T12:00Z"), "'moment' held dates.*'2024-03-01T12:00Z'"),
        (lambda X: X.assign(moment=X["moment"].dt.tz_localize("UTC")), "'moment'.*time zone"),
        (lambda X: X.assign(**{TEXT_COLUMN: 1}), "größe.*labels like 'ash'"),
        (lambda X: X.assign(size=1j), "Complex.*'size'"),
        (lambda X: [{"a": 1, "b": 2}, {"a": 1}], r"Rows 0 and 1.*\['b'\]"),
        (lambda X: {"a": [1, 2], "b": [1]}, "differ in length"),
        (lambda X: pd.concat([X, X["size"]], axis=1), "size"),
    ],
)
def test_wrong_columns_are_named(spoil, message, model):
    X = spoil(pd.DataFrame(COLUMNS))
    with pytest.raises(ValueError, match=message):
        model.predict(X)


def test_nested_and_lazy_frames_are_refused():
    with pytest.raises(TypeError, match="'tags'"):
        regressor().fit(pl.DataFrame({"tags": [[1], [2]]}), [0, 1])
    with pytest.raises(TypeError, match="lazy"):
        regressor().fit(pl.LazyFrame({"a": [1, 2]}), [0, 1])


def test_time_zones_mean_the_same_instant():
    moments = pd.Series(pd.date_range("2024-03-30", periods=100, freq="h", tz="Europe/Paris"))  # Summer time begins.
    paris = moments.to_frame("at")
    tokyo = moments.dt.tz_convert("Asia/Tokyo").to_frame("at")
    model = regressor().fit(paris, np.arange(100))
    expected = model.predict(paris).tolist()
    for X in (tokyo, pl.from_pandas(tokyo), pa.table(tokyo), {"at": list(tokyo["at"])}):
        assert model.predict(X).tolist() == expected


@pytest.mark.parametrize(
    "template", ["{}", " {}", "{},5", "1.{:03},25", "${}", "{} %", "−{}e3", "({})", "2024-01-{:02}", "{}/1/24"]
)
def test_numbers_and_dates_as_text_are_refused_unless_declared(template):
    days_of_month = [1 + row % 28 for row in range(99)]
    texts = [template.format(day) for day in days_of_month]
    X = pd.DataFrame({"amount": [*texts, "n/a"]})
    y = np.arange(100)
    with pytest.raises(ValueError, match=r"'amount' is text, but holds (numbers|dates).*categorical_features"):
        regressor().fit(X, y)

    declared_by_parameter = regressor(categorical_features=["amount"]).fit(X, y)
    declared_by_type = regressor().fit(X.astype("category"), y)
    assert declared_by_parameter.fingerprint_ == declared_by_type.fingerprint_


@pytest.mark.parametrize(
    ("kind", "form"),
    [("dates", form) for form in ("%d %b %Y", "%B %d, %Y", "%d-%b-%y", "%d%b%Y:%H:%M:%S", "%b %Y", "%Y-%m", "%d %B")]
    + [("dates", form) for form in ("%a, %d %b %Y %H:%M:%S GMT", "%a %b %d %H:%M:%S %Y", "%Y-%b-%d", "%b-%y")]
    + [("times of day", form) for form in ("%H:%M", "%H:%M:%S.%f", "%I:%M %p", "%I%p", "%H:%M:%S+01:00")]
    + [("dates", form) for form in ("%m/%Y", "%b'%y", "%b%y", "%Y%m%dT%H%M%SZ")]
    + [("times of day", "%H:%M CEST"), ("durations", "%d days %H:%M:%S")],
)
def test_dates_and_times_as_text_are_refused(kind, form):
    texts = pd.date_range("2000-01-01", periods=60, freq="43267min").strftime(form)
    with pytest.raises(ValueError, match=f"'sold' is text, but holds {kind} such as"):
        regressor().fit({"sold": texts}, np.arange(60))


@pytest.mark.parametrize(
    "words", ["Jan Feb Mar May", "MARCH1 SEPT2 DEC1 OCT4", "4:3 16:9 21:9", "2019-20 2020-21 2021-22"]
)
def test_words_that_only_resemble_dates_are_labels(words):
    model = regressor().fit({"word": words.split()}, np.arange(len(words.split())))
    assert model.partial_dependence("word").grid.tolist() == sorted(words.split())


def test_iso_text_is_read_as_the_dates_and_times_that_were_fitted(model):
    frame = pd.DataFrame(COLUMNS)
    names = ["moment", "day", "wait", "time"]
    from_csv = pd.read_csv(io.StringIO(frame[names].to_csv(index=False)), dtype=str)
    assert model.encode(frame.assign(**from_csv)).tobytes() == model.encode(frame).tobytes()

    instants = pd.date_range("1969-12-31", periods=40, freq="7654321987654ns", tz="Asia/Tokyo")
    zoned = regressor().fit({"at": instants}, np.arange(40))
    texts = [instant.isoformat() for instant in instants.tz_convert("America/Lima")]
    assert zoned.encode({"at": texts}).tobytes() == zoned.encode({"at": instants}).tobytes()
    assert np.isnan(zoned.encode({"at": ["", "NaT"]})).all()
    with pytest.raises(ValueError, match=r"'at' held dates with a time zone.*'1970-01-01'"):
        zoned.predict({"at": "1970-01-01"})


@pytest.mark.parametrize("categorical_features", ["from_dtype", [0]], ids=["values", "labels"])
@pytest.mark.parametrize(
    ("values", "texts"),
    [
        (pd.period_range("2020-01", periods=3, freq="M"), ["2020-01", "2020-02", "2020-03"]),
        (pd.to_datetime(["2020-01-31 00:00", "2020-02-01 17:30"]), ["20200131", "20200201T173000"]),
        (pd.to_datetime(["2020-01-31 16:00Z", "2020-02-01 17:30Z"]), ["2020-01-31T17+01", "20200201T173000Z"]),
        (pd.to_timedelta([-2, 1, 3], "D"), ["-2 days", "1 day", "3 days"]),
    ],
    ids=["months", "without hyphens", "with zones", "whole days"],
)
def test_short_forms_of_dates_are_read_too(values, texts, categorical_features):
    model = regressor(n_estimators=1, categorical_features=categorical_features).fit({"at": values}, range(len(texts)))
    assert model.encode({"at": texts}).tolist() == model.encode({"at": values}).tolist()


def test_names_never_give_way_to_positions():
    X, y = make_data(100, 3)
    numbered = regressor().fit(pd.DataFrame(X), y)
    after_json = {"2": X[:, 2], "0": X[:, 0], "1": X[:, 1]}
    assert numbered.predict(after_json).tolist() == numbered.predict(X).tolist()
    for names in ([1, 2, 3], ["c", "b", "a"]):
        with pytest.raises(ValueError, match="lacks the columns"):
            numbered.predict(pd.DataFrame(X, columns=names))
    with pytest.raises(ValueError, match=r"lacks the columns \[3\]"):
        regressor().fit(pd.DataFrame(X, columns=[1, 2, 3]), y).predict(pd.DataFrame(X))
    with pytest.raises(ValueError, match="numbered out of order"):
        regressor().fit(X, y).predict(after_json)

    frame = pd.DataFrame(X, columns=["a", "b", "c"])
    named = regressor().fit(frame, y)
    backwards = frame.iloc[:, ::-1]
    series_rows = [row for _, row in backwards.iterrows()]
    for rows in (pd.DataFrame(X), series_rows, list(backwards.itertuples(index=False)), pa.record_batch(backwards)):
        assert named.predict(rows).tolist() == named.predict(X).tolist()
    batches = [(X[:30], y[:30]), (frame[30:60], y[30:60]), (backwards[60:], y[60:])]
    assert regressor().fit_batches(batches).fingerprint_ == named.fingerprint_


def test_rows_of_a_database_and_tuples_with_lost_names_are_not_misread():
    X, y = make_data(100, 3)
    frame = pd.DataFrame(X, columns=["a", "floor area", "c"])
    model = regressor().fit(frame, y)
    expected = model.predict(frame).tolist()
    with closing(sqlite3.connect(":memory:")) as database:
        frame.to_sql("homes", database, index=False)
        database.row_factory = sqlite3.Row
        assert model.predict(database.execute('SELECT c, a, "floor area" FROM homes').fetchall()).tolist() == expected

    assert model.predict(list(frame.itertuples(index=False))).tolist() == expected
    with pytest.raises(ValueError, match="lacks the columns"):
        model.predict(list(frame.iloc[:, ::-1].itertuples(index=False)))


def test_a_number_that_names_one_column_and_places_another_is_refused():
    """These are the names of a file without a header, whose first column was the target."""
    X, y = make_data(100, 3)
    frame = pd.DataFrame(X, columns=[1, 2, 3])
    for parameter in ({"monotonic_cst": {1: -1}}, {"offset_column": 1}, {"categorical_features": [1]}):
        with pytest.raises(ValueError, match="'1' for the former, or '2' for the latter"):
            regressor(**parameter).fit(frame, y)

    expected = regressor(monotonic_cst=[-1, 0, 1]).fit(X, y).predict(X).tolist()
    for constraint in ([-1, 0, 1], {"1": -1, 3: 1}, {0: -1, "3": 1}):
        assert regressor(monotonic_cst=constraint).fit(frame, y).predict(frame).tolist() == expected


def test_masked_dates_are_missing():
    days = np.arange(40).astype("M8[D]").astype("M8[ns]")
    is_masked = np.arange(40) % 3 == 0
    model = regressor().fit({"day": days}, np.arange(40))
    expected = np.where(is_masked, np.nan, np.arange(40) * 86400)
    np.testing.assert_array_equal(model.encode({"day": np.ma.array(days, mask=is_masked)})[:, 0], expected)


def test_a_stray_word_among_numbers_is_named():
    X = pd.DataFrame({"amount": [*range(99), "unknown"]})
    with pytest.raises(ValueError, match=r"'amount'.*besides \['unknown'\]"):
        regressor().fit(X, np.arange(100))


def test_a_few_numbers_beside_a_word_are_labels():
    X = {"rooms": ["1", "2", "3", "4+"] * 25}
    assert regressor().fit(X, np.arange(100)).n_features_in_ == 1


@pytest.mark.parametrize("dtype", [np.int64, np.uint64, np.float64])
def test_neighbouring_large_numbers_stay_distinct(dtype):
    """These are timestamps in milliseconds, of which float32 would make one value."""
    milliseconds = np.tile(np.arange(8), 50)
    X = (1_700_000_000_000 + milliseconds).astype(dtype)[:, None]
    y = milliseconds % 2
    model = regressor(n_estimators=60).fit(X, y)
    assert np.abs(model.predict(X) - y).max() < 0.05


@on_each_kernel_set
@pytest.mark.parametrize("to_sparse", [sparse.csr_matrix, sparse.csc_array, sparse.coo_array, sparse.lil_matrix])
def test_sparse_zeros_are_zeros(to_sparse, kernel_set):
    """An absent entry is not a missing value: the data has both."""
    X, y = make_data(missing=0.05)
    X[np.abs(X) < 1.2] = 0
    sparse_model = regressor(**kernel_set).fit(to_sparse(X), y)
    dense_model = regressor().fit(X, y)
    assert sparse_model.fingerprint_ == dense_model.fingerprint_
    assert sparse_model.predict(to_sparse(X)).tobytes() == dense_model.predict(X).tobytes()


def test_bins_that_cannot_fit_in_memory_are_refused(monkeypatch):
    reserve = CpuKernels.reserve
    monkeypatch.setattr(CpuKernels, "reserve", lambda kernels, _, n_outputs: reserve(kernels, [2**55], n_outputs))
    with pytest.raises(MemoryError, match="GiB or more, at 6 bytes a row"):
        regressor().fit(*make_data())


def test_masked_and_structured_arrays():
    X, y = make_data(n_rows=200, n_features=3, missing=0.2)
    expected = regressor().fit(X, y).fingerprint_
    masked = np.ma.array(np.nan_to_num(X, nan=9), mask=np.isnan(X))
    structured = np.rec.fromarrays(X.T, names="a,b,c")
    assert regressor().fit(masked, y).fingerprint_ == expected
    assert regressor().fit(structured, y).fingerprint_ == expected


def test_object_that_only_speaks_dlpack():
    X, y = make_data()
    expected = regressor().fit(X, y).predict(X)
    exporter = SimpleNamespace(__dlpack__=X.__dlpack__, __dlpack_device__=X.__dlpack_device__)
    model = regressor().fit(exporter, y)
    assert model.predict(exporter).tobytes() == expected.tobytes()


def test_device_columns_beside_host_labels():
    """A cuDF table is read so: its numbers stay on the GPU, and its labels are coded on the host."""
    n_rows = 900
    X, y = make_data(n_rows, n_features=2)
    on_host = {
        "number": X[:, 0],
        "few labels": ["abc"[row % 3] for row in range(n_rows)],
        "many labels": [f"s{label}" for label in telling_labels(y, 300)],
    }
    mixed = on_host | {"number": cupy.asarray(X[:, 0])}
    host_model = regressor().fit(on_host, y)
    assert has_statistics(host_model)
    for kernel_set in [*KERNEL_SETS.values(), {"device": "auto", "kernels": "portable"}]:
        model = regressor(**kernel_set).fit(mixed, y)
        assert model.fingerprint_ == host_model.fingerprint_
        assert to_host(model.predict(mixed)).tobytes() == host_model.predict(on_host).tobytes()


def test_callers_data_is_left_alone():
    """The fit replaces a column with target statistics and scales the weights, and must do both on copies."""
    n_rows = 900
    X, y = make_data(n_rows, n_features=3, dtype=np.float32)
    X[:, 2] = telling_labels(y, 300)
    weight = np.full(n_rows, 0.01)
    arrays = [X, y, weight]
    originals = [array.copy() for array in arrays]

    assert has_statistics(fit_everywhere(regressor(categorical_features=[2]), X, y, sample_weight=weight))
    for array, original in zip(arrays, originals, strict=True):
        assert np.array_equal(array, original)
        assert array.flags.writeable


def test_float32_subnormals_are_zero_beside_float64_columns():
    """Widened to float64 they would be ordinary numbers on the host, but zero on a GPU."""
    X, y = make_data()
    subnormals = np.where(y > np.median(y), 1e-40, 0).astype(np.float32)
    zeros = np.zeros_like(subnormals)
    with_zeros = regressor().fit({"a": zeros, "b": X[:, 0]}, y)
    with_subnormals = fit_everywhere(regressor(), {"a": subnormals, "b": X[:, 0]}, y)
    assert with_subnormals.fingerprint_ == with_zeros.fingerprint_


def test_tensor_of_an_old_torch_reaches_the_host(monkeypatch):
    """Before version 2.9, `Tensor.__dlpack__` took nothing but a stream. test_torch.py has the real tensors."""

    class Tensor:
        def __dlpack__(self, stream=None):
            return np.arange(3.0).__dlpack__()

        def numpy(self, *, force=False):
            assert force, "a tensor on a GPU, or one that needs gradients, is refused without it"
            return np.arange(3.0)

    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(Tensor=Tensor))
    assert to_host(Tensor()).tolist() == [0, 1, 2]
