"""An ONNX graph with an input for each column does all that `encode` does. test_export.py has the links."""

import datetime
import json

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest

from gpuboost import BoostingRegressorCV
from gpuboost.data.label_features import LABEL_FEATURE_KINDS
from tests.support import CPU, classifier, regressor

N_ROWS = 2000


def open_session(model):
    """A session, and the metadata's description of its inputs."""
    exported = model.to_onnx(inputs="columns")
    onnx.checker.check_model(exported, full_check=True)
    session = onnxruntime.InferenceSession(exported.SerializeToString(), providers=["CPUExecutionProvider"])
    return session, json.loads(session.get_modelmeta().custom_metadata_map["gpuboost"])["inputs"]


def run(model, frame, output="prediction"):
    """Do what docs/serving.md asks of a server."""
    session, inputs = open_session(model)
    feed = {}
    for each in inputs:
        values = frame[each["column"]]
        if each["kind"] == "dates":
            values = (values - pd.Timestamp(0)).dt.total_seconds()
        cells = [each["missing"] if pd.isna(value) else value for value in values]
        feed[each["name"]] = np.array(cells, each["type"])
    return session.run([output], feed)[0]


def assert_predicts_alike(model, frame):
    np.testing.assert_allclose(run(model, frame)[:, 0], model.predict(frame), rtol=0, atol=1e-9)


def make_sales(seed):
    """Another seed gives some labels and pairs that are new."""
    generator = np.random.default_rng(seed)
    shop = (generator.random(N_ROWS) ** 3 * (300 + 20 * seed)).astype(int)
    item, day = generator.integers(0, 25 + seed, (2, N_ROWS))
    width, height, exposure = generator.normal(size=(3, N_ROWS))
    frame = pd.DataFrame(
        {
            "shop": [f"Shop {each}" for each in shop],
            "exposure": exposure,
            "item": pd.Categorical(item),
            "day": [f"d{each}" for each in day],
            "width": np.where(shop % 50 == 3, -9999, width),
            "height": height,
            "sold": pd.Timestamp("2024-01-01") + pd.to_timedelta(day * 30 + item, "h"),
            "unused": np.nan,
        }
    )
    for position, name in enumerate(["shop", "item", "height", "sold"]):
        frame.loc[position :: 31 + position, name] = None
    target = (
        np.sin(shop * 2.0) + 2 * np.sin(item * 37.0 + day * day * item) + (width + height > 0) + day / 10 + exposure
    )
    return frame, target


def test_every_kind_of_feature():
    model = regressor(offset_column="exposure", summed_columns=["width", "height"], max_label_pairs=1)
    model.fit(*make_sales(0))
    schema = model.model_.schema
    assert {each.kind for each in schema.label_features.values()} == set(LABEL_FEATURE_KINDS)
    table = model.tree_table()
    assert (table["on_statistic"] & pd.notna(table["paired_with"])).any() and table["sum_sign"].any()
    frame, _ = make_sales(1)
    for rows in (frame, frame[:1], frame[:0]):
        assert_predicts_alike(model, rows)


def test_blend_of_a_search():
    search = BoostingRegressorCV(**CPU, n_estimators=10, learning_rate=0.5, cv=2).fit(*make_sales(0))
    assert len(search.members_) > 1
    assert_predicts_alike(search, make_sales(1)[0])


def fit_to_labels(labels):
    """A model that predicts another value for each label, and for missing values."""
    column = pd.Series([*labels, None] * 5, dtype=object)
    model = regressor(categorical_features=["label"], category_smoothing=0, max_depth=None, n_estimators=1)
    return model.fit(column.to_frame("label"), np.arange(len(column)) % (len(labels) + 1))


@pytest.mark.parametrize(
    ("labels", "dtype", "others"),
    [
        (["Ely", "St Ives", "None"], "str", ["ELY ", " st  IVES", "stives", "", "nan", "Ayr", "E l y x" * 9]),
        (["Köln", "Straße", "Орёл"], "str", ["KÖLN", "Ko\u0308ln", "STRASSE", "орёл", "Koln"]),
        (["", "?", "a", "A"], "str", ["b"]),
        ([False, True], "float64", [0, 1.0, 2]),
        ([-1, 0, 7], "float64", [7.0, -0.0, 0.5, np.inf]),
        ([0.1, float(np.float32(0.3)), 2, 1e300], "float64", [np.float32(0.1), 0.3, 0.2]),
        ([-(2**63), 2**53 + 1, 2**53 + 2], "int64", [2**53, -1]),
        ([0, 2**64 - 1, 2**64 - 2], "uint64", [2**63]),
    ],
)
def test_labels_match_as_in_predict(labels, dtype, others):
    model = fit_to_labels(labels)
    assert len(set(model.predict({"label": [*labels, None]}))) == len(labels) + 1
    assert open_session(model)[1][0]["type"] == dtype
    assert_predicts_alike(model, pd.DataFrame({"label": pd.Series([*labels, *others, None], dtype=object)}))


@pytest.mark.parametrize(
    ("labels", "texts"),
    [
        ([7, 0.5, "seven"], ["7", "0.5", "Seven", "8"]),
        ([2**70, 1], [str(2**70), "1", "2"]),
        (
            [datetime.date(2024, 3, 1), datetime.datetime(2024, 3, 1, 17, 30)],
            ["2024-03-01", "2024-03-01T00:00:00", "2024-03-01 17:30:00", "2024-03-02"],
        ),
    ],
)
def test_other_labels_are_passed_as_text(labels, texts):
    assert_predicts_alike(fit_to_labels(labels), pd.DataFrame({"label": texts}))


def test_ambiguous_spelling_is_unseen():
    model = fit_to_labels(["Ely", "ELY"])
    assert run(model, {"label": ["ely"]})[0] == model.predict({"label": None})


@pytest.mark.parametrize(
    "classes", [["no", "yes"], ["a", "b", "ç"], [False, True], [-1.0, 1.0], [2**60, 2**60 + 1, 5]], ids=str
)
def test_predicted_label(classes):
    frame = pd.DataFrame({"x": np.arange(30.0) % len(classes)})
    target = [classes[int(number)] for number in frame["x"]]
    assert run(classifier().fit(frame, target), frame, "label").tolist() == target


def test_names_never_clash():
    frame = pd.DataFrame(np.arange(120.0).reshape(20, 6), columns=["score", "offset", "", "Add", 1, "größe\n"])
    offset = np.arange(20.0)
    model = regressor().fit(frame, offset**2, offset=offset)
    session, inputs = open_session(model)
    names = ["score", "offset", "x2", "Add", "1", "größe\n", "offset_2"]
    assert [each["name"] for each in inputs] == [each.name for each in session.get_inputs()] == names
    (score,) = session.run(["score_2"], dict(zip(names, [*frame.to_numpy().T, offset], strict=True)))
    np.testing.assert_allclose(score[:, 0], model.predict(frame, offset=offset))


def test_columns_of_unequal_length_are_refused():
    session, _ = open_session(regressor().fit({"a": [0, 1], "b": [0, 1]}, [0, 1]))
    with pytest.raises(Exception, match="dimensions must match"):
        session.run(None, {"a": np.zeros(1), "b": np.zeros(3)})


def test_wrong_inputs_argument():
    with pytest.raises(ValueError, match="inputs must be 'matrix' or 'columns', not 'frame'"):
        fit_to_labels(["a"]).to_onnx(inputs="frame")
