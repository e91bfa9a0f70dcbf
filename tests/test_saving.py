import contextlib
import hashlib
import json
import os
import pickle
import struct

import numpy as np
import pandas as pd
import pytest

import gpuboost
from gpuboost.model import container
from tests.support import PLAIN, ROOT, assert_same_outcome, classifier, make_data, outcome, regressor, run_python


def make_table():
    X, y = make_data(600, 3, n_classes=3, missing=0.05)
    frame = pd.DataFrame({"x": X[:, 0], "wood": np.array(["ash", "oak", "yew"])[(y + np.arange(600) % 2) % 3]})
    frame["shop"] = [f"s{row}" for row in np.argsort(np.argsort(y, kind="stable")) // 2]
    frame["day"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(np.floor(X[:, 1] * 9), "D")
    return frame, np.array(["low", "mid", "top"])[y]


@pytest.fixture(scope="module")
def model():
    return classifier(device="cuda", n_estimators=2, max_depth=3, class_weight={"low": 2}).fit(*make_table())


@pytest.fixture
def saved(model, tmp_path):
    model.save(tmp_path / "model.gpuboost")
    return tmp_path / "model.gpuboost"


def test_everything_comes_back(model, saved):
    loaded, (X, y) = gpuboost.load(saved), make_table()
    assert_same_outcome(outcome(model, X), outcome(loaded, X))
    assert (loaded.get_params(), loaded.parameters_, loaded.device_) == (
        model.get_params(),
        model.parameters_,
        "cuda:0",
    )
    assert loaded.predict(X).dtype == y.dtype
    assert loaded.partial_dependence("day").values.tolist() == model.partial_dependence("day").values.tolist()
    unbroken = classifier(n_estimators=4, max_depth=3, class_weight={"low": 2}).fit(X, y)
    assert loaded.set_params(warm_start=True, n_estimators=4).fit(X, y).fingerprint_ == unbroken.fingerprint_


@pytest.mark.parametrize(
    "labels",
    [
        np.array([True, False]),
        np.uint8([3, 1]),
        np.array([b"\xff", b"y"]),
        np.array(["a", "b"], object),
        np.array([0, 9], "M8[ns]"),
    ],
    ids=str,
)
def test_label_types_come_back(labels, tmp_path):
    X, codes = make_data(n_classes=2)
    model = classifier().fit(X, labels[codes])
    model.save(tmp_path / "m")
    loaded = gpuboost.load(tmp_path / "m")
    assert (loaded.classes_.dtype, loaded.fingerprint_) == (labels.dtype, model.fingerprint_)


def test_search_is_saved_as_its_best_model_and_functions_are_left_out(tmp_path):
    model = gpuboost.BoostingRegressorCV(**PLAIN, cv=2, param_grid={}, metrics=[lambda y, p: abs(y - p).max()])
    model.fit(*make_data())
    model.save(tmp_path / "m")
    loaded = gpuboost.load(tmp_path / "m")
    assert (type(loaded), loaded.fingerprint_, loaded.metrics) == (
        gpuboost.BoostingRegressor,
        model.fingerprint_,
        ("loss",),
    )


def test_gpu_model_predicts_the_same_bits_without_cupy(model, saved):
    saved.with_suffix(".pickle").write_bytes(pickle.dumps(model))
    printed = run_python(f"""
        import hashlib, importlib.abc, pickle, sys

        class NoCupy(importlib.abc.MetaPathFinder):
            def find_spec(self, name, *_):
                if name.startswith("cupy"):
                    raise ImportError(name)

        sys.meta_path.insert(0, NoCupy())
        import gpuboost
        from tests.test_saving import make_table
        for model in gpuboost.load({str(saved)!r}), pickle.load(open({str(saved.with_suffix(".pickle"))!r}, "rb")):
            print(hashlib.sha256(model.predict_proba(make_table()[0])).hexdigest())
    """)
    assert printed.split() == [hashlib.sha256(model.predict_proba(make_table()[0])).hexdigest()] * 2


def test_format_1_still_opens():
    loaded, expected = (
        gpuboost.load(ROOT / "tests/stored/format_1.gpuboost"),
        json.loads((ROOT / "tests/stored/format_1.json").read_text(encoding="utf-8")),
    )
    assert loaded.fingerprint_ == expected["fingerprint"]
    assert hashlib.sha256(loaded.predict_proba(make_table()[0])).hexdigest() == expected["probabilities"]


def test_failed_save_keeps_the_old_file(saved, monkeypatch):
    def full_disk(_):
        raise OSError(28, "No space left on device")

    before = saved.read_bytes()
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match=r"No space.*model\.gpuboost"):
        regressor().fit(*make_data()).save(saved)
    assert saved.read_bytes() == before
    assert list(saved.parent.iterdir()) == [saved]


def test_foreign_and_newer_files(saved):
    data = saved.read_bytes()
    for content, message in [
        (b"", "not a gpuboost"),
        (pickle.dumps(1), "not a gpuboost"),
        (data[:8] + struct.pack("<I", container.VERSION + 1) + data[12:], "newer"),
    ]:
        saved.write_bytes(content)
        with pytest.raises(ValueError, match=message):
            gpuboost.load(saved)


def test_cut_and_altered_files(saved):
    data, rng = saved.read_bytes(), np.random.default_rng(0)
    for place in [*range(40), *rng.integers(0, len(data), 100), len(data) - 1]:
        for content in (data[:place], data[:place] + bytes([data[place] ^ 4]) + data[place + 1 :]):
            saved.write_bytes(content)
            with pytest.raises(ValueError, match="Cannot load"):
                gpuboost.load(saved)


ODD_VALUES = [None, -1, 0, 1, 3, 2**31, 10**30, 0.5, "x", "f8", [], [[]], [2**40, 2**40], {}, {"pairs": 3}]


def spoil(value, rng):
    """Replace one part of a JSON value."""
    if not isinstance(value, list | dict) or not value or rng.random() < 0.1:
        return ODD_VALUES[rng.integers(len(ODD_VALUES))]
    key = (list(value) if isinstance(value, dict) else range(len(value)))[rng.integers(len(value))]
    value[key] = spoil(value[key], rng)
    return value


def test_forged_files_are_refused_or_safe(saved):
    """With a valid checksum. The portable kernels check every index, so what loads must predict on them."""
    data, rng, X, n_refused = saved.read_bytes(), np.random.default_rng(0), make_table()[0][:20], 0
    length = container.PREFIX.unpack_from(data)[2]
    for case in range(600):
        header, arrays = data[20 : 20 + length], bytearray(data[20 + length : -32])
        if case % 2:
            header = json.dumps(spoil(json.loads(header), rng)).encode()
        else:
            arrays[rng.integers(3500)] = rng.choice([0, 1, 2, 7, 127, 255])
        body = container.PREFIX.pack(container.MAGIC, container.VERSION, len(header)) + header + arrays
        saved.write_bytes(body + hashlib.sha256(body).digest())
        try:
            loaded = gpuboost.load(saved)
        except ValueError:
            n_refused += 1
            continue
        with contextlib.suppress(ValueError):  # a changed schema may not fit the table
            results = [loaded.set_params(kernels=each).decision_function(X) for each in ("portable", "tuned")]
            assert results[0].tobytes() == results[1].tobytes()
    assert 150 < n_refused < 550


@pytest.mark.parametrize(("n_classes", "change"), [(0, "poisson"), (0, "quantile"), (2, "exponential")])
def test_file_has_the_loss_that_was_fitted(n_classes, change, tmp_path):
    X, y = make_data(n_classes=n_classes)
    model = (classifier if n_classes else regressor)().fit(X, y)
    for _ in range(2):
        expected = outcome(model, X)
        model.set_params(loss=change).save(tmp_path / "model")
        model = gpuboost.load(tmp_path / "model")
        assert_same_outcome(expected, outcome(model, X))
    with pytest.raises(ValueError, match="max_depth"):
        model.set_params(max_depth=-1).save(tmp_path / "model")
