"""Data as users bring it."""

import datetime
import sys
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
from tests.support import KERNEL_SETS, fit_everywhere, make_data, on_each_kernel_set, regressor

STATES = np.random.default_rng(0).integers(0, 3, (9, 400))  # 2 stands for missing
MOMENT = datetime.datetime(2024, 3, 1, 12, 0, 0, 1000)
PAIRS = {
    "count": (0, 5),
    "size": (0.25, 2.5),
    "flag": (False, True),
    'größe: "cm" <5]': ("ash", "oak"),
    "moment": (MOMENT, MOMENT + datetime.timedelta(milliseconds=1)),
    "day": (datetime.date(1960, 1, 1), datetime.date(2024, 1, 2)),
    "wait": (datetime.timedelta(0), datetime.timedelta(seconds=90)),
    "price": (Decimal("1.5"), Decimal("2.25")),
    "time": (datetime.time(9), datetime.time(17, 30)),
}
COLUMNS = {
    name: [(*pair, None)[state] for state in states] for (name, pair), states in zip(PAIRS.items(), STATES, strict=True)
}
TEXT, TARGET = list(PAIRS)[3], STATES.sum(axis=0).astype(float)
FORMS = {
    "pandas": lambda: pd.DataFrame(COLUMNS),
    "pandas objects": lambda: pd.DataFrame(COLUMNS, dtype=object),
    "pandas nullable": lambda: pd.DataFrame(COLUMNS).convert_dtypes().astype({"count": "Int8", "size": "Float32"}),
    "pandas on Arrow": lambda: pa.table(COLUMNS).to_pandas(types_mapper=pd.ArrowDtype),
    "pandas other units": lambda: pd.DataFrame(COLUMNS).astype(
        {"moment": "M8[ns]", "day": "M8[s]", "wait": "m8[ms]", TEXT: pd.CategoricalDtype(["yew", "oak", "ash"])}
    ),
    "polars": lambda: pl.DataFrame(COLUMNS),
    "polars other units": lambda: pl.DataFrame(COLUMNS).cast(
        {"moment": pl.Datetime("ms"), "wait": pl.Duration("ns"), TEXT: pl.Categorical}
    ),
    "polars enum": lambda: pl.DataFrame(COLUMNS).cast({TEXT: pl.Enum(["oak", "ash"]), "count": pl.Int128}),
    "arrow": lambda: pa.table(COLUMNS),
    "arrow chunks": lambda: pa.concat_tables(
        pa.table(COLUMNS | {TEXT: pa.array(COLUMNS[TEXT]).dictionary_encode()})[rows]
        for rows in (slice(9), slice(9, None))
    ),
    "arrow views": lambda: pa.table(COLUMNS | {TEXT: pa.array(COLUMNS[TEXT], pa.string_view())}),
    "dict of lists": lambda: COLUMNS,
    "list of dicts": lambda: pa.table(COLUMNS).to_pylist(),
    "object array": lambda: np.array(list(COLUMNS.values()), object).T,
    "list of rows": lambda: list(zip(*COLUMNS.values(), strict=True)),
}


@pytest.fixture(scope="module")
def model():
    return regressor(n_estimators=150, max_depth=1).fit(FORMS["pandas"](), TARGET)


def test_every_type_is_learnt_with_missing_as_its_own_value(model):
    assert np.abs(model.predict(COLUMNS) - TARGET).max() < 0.3
    assert model.feature_names_in_.tolist() == list(COLUMNS)


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_one_table_in_any_form_gives_one_model(form, model):
    assert regressor(n_estimators=150, max_depth=1).fit(form(), TARGET).fingerprint_ == model.fingerprint_
    assert model.predict(form()).tobytes() == model.predict(COLUMNS).tobytes()


@pytest.mark.parametrize(
    "target", [pd.Series, pl.Series, pa.array, pa.chunked_array, list, lambda y: pd.Series(y, dtype="Int64")]
)
def test_target_in_any_form(target, model):
    y = target([TARGET] if target is pa.chunked_array else TARGET)
    assert regressor(n_estimators=150, max_depth=1).fit(COLUMNS, y).fingerprint_ == model.fingerprint_


def test_single_rows_and_other_orders(model):
    expected, frame = model.predict(COLUMNS), FORMS["pandas"]()
    assert model.predict(frame[frame.columns[::-1]]).tolist() == expected.tolist()
    for row in range(20):
        record = {name: values[row] for name, values in reversed(COLUMNS.items())}
        for one in (record, pd.DataFrame([record]), pl.DataFrame([record]), frame.iloc[row].to_dict()):
            assert model.predict(one).tolist() == [expected[row]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda X: X.drop(columns="size"), r"lacks the columns \['size'\]"),
        (lambda X: X.assign(extra=1), r"unknown columns \['extra'\]"),
        (lambda X: X.rename(columns={"size": "Size "}), "'size'.*'Size '"),
        (lambda X: X.to_numpy()[:, 1:], "8 features.*expecting 9"),
        (lambda X: X.assign(size="big"), "'size' held numbers.*categories such as 'big'"),
        (lambda X: X.assign(moment=3), "'moment' held dates.*numbers"),
        (lambda X: X.assign(moment=X["moment"].dt.tz_localize("UTC")), "'moment'.*time zone"),
        (lambda X: X.assign(**{TEXT: 1}), "größe.*labels like 'ash'"),
        (lambda X: X.assign(size=1j), "Complex.*'size'"),
        (lambda X: [{"a": 1, "b": 2}, {"a": 1}], r"Rows 0 and 1.*\['b'\]"),
        (lambda X: {"a": [1, 2], "b": [1]}, "differ in length"),
        (lambda X: pd.concat([X, X["size"]], axis=1), "size"),
    ],
)
def test_wrong_columns_are_named(change, message, model):
    with pytest.raises(ValueError, match=message):
        model.predict(change(FORMS["pandas"]()))


def test_nested_and_lazy_frames_are_refused():
    with pytest.raises(TypeError, match="'tags'"):
        regressor().fit(pl.DataFrame({"tags": [[1], [2]]}), [0, 1])
    with pytest.raises(TypeError, match="lazy"):
        regressor().fit(pl.LazyFrame({"a": [1, 2]}), [0, 1])


def test_time_zones_mean_the_same_instant():
    moments = pd.Series(pd.date_range("2024-03-30", periods=100, freq="h", tz="Europe/Paris"))
    model = regressor().fit(moments.to_frame("at"), np.arange(100))
    tokyo = moments.dt.tz_convert("Asia/Tokyo").to_frame("at")
    for X in (tokyo, pl.from_pandas(tokyo), pa.table(tokyo), {"at": list(tokyo["at"])}):
        assert model.predict(X).tolist() == model.predict(moments.to_frame("at")).tolist()


@pytest.mark.parametrize(
    "form", ["{}", " {}", "{},5", "1.{:03},25", "${}", "{} %", "−{}e3", "({})", "2024-01-{:02}", "{}/1/24"]
)
def test_numbers_and_dates_as_text_are_refused_unless_declared(form):
    X = pd.DataFrame({"amount": [form.format(1 + row % 28) for row in range(99)] + ["n/a"]})
    with pytest.raises(ValueError, match=r"'amount' is text, but holds (numbers|dates).*categorical_features"):
        regressor().fit(X, np.arange(100))
    declared = regressor(categorical_features=["amount"]).fit(X, np.arange(100))
    assert declared.fingerprint_ == regressor().fit(X.astype("category"), np.arange(100)).fingerprint_


def test_a_stray_word_among_numbers_is_named():
    with pytest.raises(ValueError, match=r"'amount'.*besides \['unknown'\]"):
        regressor().fit(pd.DataFrame({"amount": [*range(99), "unknown"]}), np.arange(100))
    assert regressor().fit({"rooms": ["1", "2", "3", "4+"] * 25}, np.arange(100)).n_features_in_ == 1


@pytest.mark.parametrize("dtype", [np.int64, np.uint64, np.float64])
def test_neighbouring_large_numbers_stay_distinct(dtype):
    x = np.tile(np.arange(8), 50)
    X = (1_700_000_000_000 + x).astype(dtype)[:, None]
    assert np.abs(regressor(n_estimators=60).fit(X, x % 2).predict(X) - x % 2).max() < 0.05


@on_each_kernel_set
@pytest.mark.parametrize("form", [sparse.csr_matrix, sparse.csc_array, sparse.coo_array, sparse.lil_matrix])
def test_sparse_zeros_are_zeros(form, kernel_set):
    X, y = make_data(missing=0.05)
    X[np.abs(X) < 1.2] = 0
    model, dense = regressor(**kernel_set).fit(form(X), y), regressor().fit(X, y)
    assert model.fingerprint_ == dense.fingerprint_
    assert model.predict(form(X)).tobytes() == dense.predict(X).tobytes()


def test_sparse_input_is_never_dense_whole(monkeypatch):
    X, sizes, to_dense = (
        sparse.random_array((9000, 60), density=0.05, rng=0, format="csr"),
        [],
        sparse.csr_array.toarray,
    )
    monkeypatch.setattr(CpuKernels, "limits", CpuKernels.limits._replace(block_cells=30_000))
    for kind in (sparse.csr_array, sparse.csc_array):
        monkeypatch.setattr(kind, "toarray", lambda part: sizes.append(np.prod(part.shape)) or to_dense(part))
    regressor().fit(X, X.sum(axis=1)).predict(X)
    assert 0 < max(sizes) < 9000 * 60 / 2


def test_sparse_input_too_large_for_its_bins_is_refused():
    with pytest.raises(MemoryError, match="GiB"):
        regressor().fit(sparse.csr_array((3_000_000, 1_000_000)), np.zeros(3_000_000))


def test_masked_and_structured_arrays():
    X, y = make_data(200, 3, missing=0.2)
    expected = regressor().fit(X, y).fingerprint_
    assert regressor().fit(np.ma.array(np.nan_to_num(X, nan=9), mask=np.isnan(X)), y).fingerprint_ == expected
    assert regressor().fit(np.rec.fromarrays(X.T, names="a,b,c"), y).fingerprint_ == expected


def test_object_that_only_speaks_dlpack():
    X, y = make_data()
    exporter = SimpleNamespace(__dlpack__=X.__dlpack__, __dlpack_device__=X.__dlpack_device__)
    assert regressor().fit(exporter, y).predict(exporter).tobytes() == regressor().fit(X, y).predict(X).tobytes()


def test_device_columns_beside_host_labels():
    X, y = make_data(900, 2)
    columns = {
        "a": X[:, 0],
        "few": ["abc"[row % 3] for row in range(900)],
        "many": [f"s{row % 300}" for row in range(900)],
    }
    mixed, expected = columns | {"a": cupy.asarray(X[:, 0])}, regressor().fit(columns, y)
    for choice in [*KERNEL_SETS.values(), {"device": "auto", "kernels": "portable"}]:
        model = regressor(**choice).fit(mixed, y)
        assert model.fingerprint_ == expected.fingerprint_
        assert to_host(model.predict(mixed)).tobytes() == expected.predict(columns).tobytes()


def test_callers_data_is_left_alone():
    X, y = make_data(900, 3, dtype=np.float32)
    X[:, 2], weight = np.arange(900) % 300, np.full(900, 0.01)
    copies = X.copy(), y.copy(), weight.copy()
    fit_everywhere(regressor(categorical_features=[2]), X, y, sample_weight=weight)
    assert all(np.array_equal(a, b) and a.flags.writeable for a, b in zip((X, y, weight), copies, strict=True))


def test_float32_subnormals_are_zero_beside_float64_columns():
    X, y = make_data()
    tiny = np.where(y > np.median(y), 1e-40, 0).astype(np.float32)
    expected = regressor().fit({"a": np.zeros(600, np.float32), "b": X[:, 0]}, y).fingerprint_
    assert fit_everywhere(regressor(), {"a": tiny, "b": X[:, 0]}, y).fingerprint_ == expected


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
