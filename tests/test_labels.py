"""Labels match by value: with all their digits, in any container, and in any spelling that leaves no doubt."""

import datetime

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import gpuboost
from gpuboost.data import spellings
from gpuboost.data.columns import CATEGORY
from gpuboost.data.matching import FittedColumn
from gpuboost.data.tables import read_column
from tests.support import PLAIN, classifier, make_data, regressor

SIGNED = [-(2**63) + 1, 2**60, 2**60 + 1, 2**63 - 1]
UNSIGNED = [3, 2**63, 2**63 + 1, 2**64 - 1]
TYPES = {"signed": (SIGNED, "Int64"), "unsigned": (UNSIGNED, "UInt64")}


def arrow(values, name):
    return pa.array(values, name.lower())


def masked(values, name):
    data = np.array([value or 0 for value in values], name.lower())
    return np.ma.array(data, mask=[value is None for value in values])


# Each takes integers or None, and pandas' name of their type. The tables have a second column, of fractions.
COLUMN_MAKERS = {
    "list": lambda values, name: values,
    "objects": lambda values, name: np.array(values, object),
    "masked": masked,
    "pandas": lambda values, name: pd.Series(pd.array(values, name)),
    "pandas array": pd.array,
    "pandas index": lambda values, name: pd.Index(pd.array(values, name)),
    "pandas category": lambda values, name: pd.Series(pd.array(values, name)).astype("category"),
    "pandas on Arrow": lambda values, name: pd.Series(pd.arrays.ArrowExtensionArray(arrow(values, name))),
    "polars": lambda values, name: pl.Series(values, dtype=getattr(pl, name)),
    "polars wide": lambda values, name: pl.Series(values, dtype=pl.Int128),
    "arrow": arrow,
    "arrow dictionary": lambda values, name: pa.chunked_array([arrow(values, name).dictionary_encode()]),
}
TABLE_MAKERS = {
    form: lambda values, name, make=make: {"id": make(values, name), "x": [0.5] * len(values)}
    for form, make in COLUMN_MAKERS.items()
} | {
    "dicts": lambda values, name: [{"id": value, "x": 0.5} for value in values],
    "rows": lambda values, name: [[np.nan if value is None else value, 0.5] for value in values],
    "arrow batch": lambda values, name: pa.record_batch({"id": arrow(values, name), "x": [0.5] * len(values)}),
}


@pytest.mark.parametrize(("ids", "type_name"), TYPES.values(), ids=TYPES)
@pytest.mark.parametrize("make_table", TABLE_MAKERS.values(), ids=TABLE_MAKERS)
def test_integer_labels_keep_all_their_bits(make_table, ids, type_name):
    model = regressor(categorical_features=[0], n_estimators=1).fit(make_table([*ids, None], type_name), range(5))
    assert model.partial_dependence(0).grid.tolist() == ids
    for values, codes in [(ids, [0, 1, 2, 3]), ([None, ids[2], ids[2] + 1], [np.nan, 2, np.nan])]:
        np.testing.assert_array_equal(model.encode(make_table(values, type_name))[:, 0], codes)


@pytest.mark.parametrize(("ids", "type_name"), TYPES.values(), ids=TYPES)
@pytest.mark.parametrize("make_column", COLUMN_MAKERS.values(), ids=COLUMN_MAKERS)
def test_classes_keep_all_their_bits(make_column, ids, type_name):
    """The row without a class has no weight."""
    X = np.arange(21)[:, None] % 4
    y = ids * 5
    model = classifier(n_estimators=1).fit(X, make_column([*y, None], type_name), [1] * 20 + [0])
    assert model.predict(X[:20]).tolist() == y
    swapped = [ids[0], ids[2], ids[1], ids[3]]
    assert model.score(X[:4], make_column(swapped, type_name)) == 0.5


def test_numbers_are_not_scored_as_all_wrong_against_classes_that_are_text():
    X = np.arange(10)[:, None] % 2
    model = classifier(n_estimators=1).fit(X, ["0", "1"] * 5)
    with pytest.raises(ValueError, match=r"mix of|Mix of|not supported"):
        model.score(X, np.array([0, 1] * 5, object))


def test_large_classes_in_batches_of_different_types_and_in_a_file(tmp_path):
    X = np.arange(10)[:, None] % 2
    batches = [(X, np.array(SIGNED[1:3] * 5, np.int64)), (X + 2, np.array(UNSIGNED[1:3] * 5, np.uint64))]
    classifier().fit_batches(batches).save(tmp_path / "model")
    assert gpuboost.load(tmp_path / "model").predict([[0], [1], [2], [3]]).tolist() == SIGNED[1:3] + UNSIGNED[1:3]


def test_queries_and_groups_keep_all_their_bits():
    X, y = make_data(40)
    numbers = np.arange(40) % 4
    ids = [UNSIGNED[number] for number in numbers]
    ranker = gpuboost.BoostingRanker(**PLAIN)
    assert ranker.fit(X, y > 1, qid=ids).fingerprint_ == ranker.fit(X, y > 1, qid=numbers).fingerprint_
    search = gpuboost.BoostingRegressorCV(**PLAIN, cv=4, param_grid={})
    by_ids = search.fit(X, y, groups=ids).oof_prediction_
    assert by_ids.tolist() == search.fit(X, y, groups=numbers).oof_prediction_.tolist()


def codes_for(trained, given):
    """The position in `trained` of the label that each given one matches, or None."""
    labels = read_column("k", trained).as_categories()
    column = FittedColumn("k", CATEGORY, [labels.labels[code] for code in labels.values])
    return [None if np.isnan(code) else int(code) for code in column.encode(read_column("k", given))]


DAYS = pd.date_range("2020-01-01", periods=2)
TOKYO_DAYS = DAYS.tz_localize("Asia/Tokyo")
TIMES = [datetime.time(17, 30), datetime.time(9, 0, 0, 500)]
WAITS = pd.to_timedelta(["1 day", "-90s"])


@pytest.mark.parametrize(
    ("trained", "given", "expected"),
    [
        (["Wye", "ayr", "St Ives"], ["wye", " AYR\t", "st\xa0 ives", "StIves", "Rye"], [0, 1, 2, 2, None]),
        (["Straße", "Caf\xe9", "a\0B"], ["STRASSE", "cafe\u0301", "A\0b", "cafe"], [0, 1, 2, None]),
        (["ayr", "Ayr", "Ely"], ["Ayr", "ayr", "ELY"], [1, 0, 2]),
        ([2, 1, 0.5, "4+"], ["1", " 2.0", ".5", "4+", "3"], [1, 0, 2, 3, None]),
        ([2, 1], ["3"], [None]),
        ([2, 1], [""], [None]),
        (["2", "007", "0.1", "4+"], [7, 2.0, 0.1, np.float32(0.1), 3], [1, 0, 2, 2, None]),
        (["007", "1.10"], ["7", "1.1"], [None, None]),
        ([True, False], ["false", "TRUE"], [1, 0]),
        (["True", "False"], [False, True], [1, 0]),
        (SIGNED, [str(2**60 + 1), str(2**60 + 2)], [2, None]),
        ([str(2**60 + 1), "none"], [2**60 + 1, 2**60], [0, None]),
        ([2**60 + 1, 2**61 + 1], np.array([2**61 + 1, 2**62], float), [1, None]),
        (np.array([2**60 + 1, 2**61 + 1], float), [2**61 + 1, 2**62], [1, None]),
        (DAYS, ["2020-01-02", "2020-01-01 00:00", "2020-01-03", "unknown"], [1, 0, None, None]),
        (DAYS, [datetime.date(2020, 1, 2)], [1]),
        (["2020-01-02", "2020-01-01", "never"], DAYS, [1, 0]),
        (TOKYO_DAYS, ["2020-01-01T15:00Z", "2020-01-01 00:00:00+09:00", "2020-01-01T00:00Z"], [1, 0, None]),
        (TIMES, [*TIMES[::-1], datetime.time(3)], [1, 0, None]),
        (TIMES, ["17:30", "09:00:00.0005"], [0, 1]),
        (WAITS, [str(wait) for wait in WAITS], [0, 1]),
        # This is how format 1 spells instants and times of day.
        (["2020-01-01 15:00:00"], TOKYO_DAYS, [None, 0]),
        (["32400.0005", "63000.0"], pd.Categorical(TIMES), [1, 0]),
    ],
)
def test_other_spellings_match(trained, given, expected):
    assert codes_for(trained, given) == expected


@pytest.mark.parametrize(
    ("trained", "given", "message"),
    [
        (["ayr", "Ayr"], ["AYR"], "'AYR', which may mean 'Ayr' or 'ayr'"),
        (["Ayr ", "Ely", " Ayr"], ["Ely", "Ayr"], "'Ayr', which may mean ' Ayr' or 'Ayr '"),
        (["7", "007"], [7], "7, which may mean '007' or '7'"),
        (SIGNED, [float(2**60)], f"may mean {2**60} or {2**60 + 1}"),
        ([2**24, 2**24 + 1], np.array([2**24 + 1], np.float32), "like 16777217.*float32 cannot hold"),
        (TOKYO_DAYS, DAYS, "Give it a time zone"),
        (DAYS, TOKYO_DAYS, "without a time zone"),
        (DAYS, ["2020-01-01", "02/01/2020"], "'02/01/2020'.*ISO 8601"),
        ([1, 1500], ["1", "1,500"], "'1,500'.*Convert it"),
        ([1, 2], ["one"], "like 1 in training, but now has 'one'"),
        ([1, 2], DAYS, "like 1 in training"),
        (DAYS, [20200101], "now has 20200101"),
    ],
)
def test_doubtful_spellings_are_refused(trained, given, message):
    with pytest.raises(ValueError, match=f"Column 'k'.*{message}"):
        codes_for(trained, given)


@pytest.mark.parametrize("labels", [TIMES, list(DAYS), list(TOKYO_DAYS), list(WAITS)], ids=lambda each: str(each[0]))
def test_dates_and_times_are_labels_in_every_container(labels, tmp_path):
    frame = pd.DataFrame({"k": labels * 10})
    regressor(categorical_features=["k"], n_estimators=40).fit(frame, [0, 1] * 10).save(tmp_path / "model")
    model = gpuboost.load(tmp_path / "model")
    for X in (frame[:2], frame[:2].astype("category"), frame[:2].astype(str), pl.from_pandas(frame[:2]), {"k": labels}):
        assert model.predict(X) == pytest.approx([0, 1], abs=1e-3)


def test_a_label_that_is_a_number_in_one_batch_and_text_in_another_is_one_label():
    model = regressor(categorical_features=["rooms"])
    y = [1, 2] * 10
    batches = [({"rooms": [1, 2] * 10}, y), ({"rooms": []}, []), ({"rooms": ["1", "2", "4+", "4+"] * 5}, y)]
    as_text = {"rooms": ["1", "2"] * 10 + ["1", "2", "4+", "4+"] * 5}
    assert model.fit_batches(batches).fingerprint_ == model.fit(as_text, y + y).fingerprint_


def test_so_is_one_that_is_a_date_in_one_batch_and_text_in_another():
    model = regressor(categorical_features=["day"])
    texts = ["2020-01-01", "2020-01-02"] * 10
    y = [1, 2] * 10
    batches = [({"day": list(DAYS) * 10}, y), ({"day": texts}, y)]
    assert model.fit_batches(batches).fingerprint_ == model.fit({"day": texts * 2}, y + y).fingerprint_


def test_an_unseen_label_does_not_go_through_the_known_ones_again(monkeypatch):
    column = FittedColumn("k", CATEGORY, [f"User {number}" for number in range(1000)])
    unseen = read_column("k", ["nobody", 5, 0.25, "2020-01-01"])
    column.encode(unseen)

    calls = []
    for name in ("fold", "read_value", "read_number"):
        function = getattr(spellings, name)
        monkeypatch.setattr(spellings, name, lambda text, function=function: calls.append(text) or function(text))
    assert np.isnan(column.encode(unseen)).all()
    assert set(calls) == {"nobody", "2020-01-01"}
