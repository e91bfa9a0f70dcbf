"""Fits from batches, from shards on threads and from checkpoints all give the outcome of one plain fit."""

import signal
import weakref

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.base import clone

from benchmarks.shards import fit_on_threads
from gpuboost.data import row_sample
from tests.support import (
    assert_same_outcome,
    has_statistics,
    make_data,
    model_for,
    on_each_kernel_set,
    outcome,
    regressor,
    run_python,
)
from tests.test_agreement import PARAMETERS
from tests.test_losses import LogCosh


def make_table(n_classes, n_rows=700, seed=0):
    """A data frame, its targets and its weights, of which every fifth is zero.

    The rows are sorted by the target, so that batches differ in their classes, labels and ranges.
    """
    X, y = make_data(n_rows, 4, n_classes, seed, missing=0.1)
    X = X[np.argsort(y, kind="stable")]
    y = np.sort(y)
    rows = np.arange(n_rows)
    wood = np.array(["ash", "oak", "yew"])[rows * 3 // n_rows]
    columns = {
        "a": X[:, 0],
        "b": X[:, 1],
        "few": np.floor(X[:, 2] * 3),  # It has fewer values than there are bins.
        "late": np.where(rows > 400, X[:, 3], np.nan),  # The first batches have no value of it.
        "wood": pd.array(np.where(rows < 40, None, wood), "str"),
        "shop": [f"s{row // 2}" for row in rows],  # It has so many labels that it gets target statistics.
    }
    weight = rows % 5 / 7
    return pd.DataFrame(columns), y, weight


def cut(arrays, bounds):
    """Batches of these arrays. The first starts at row 0, and another at each bound."""
    batches = []
    for start, stop in zip([0, *bounds], [*bounds, None], strict=True):
        batches.append(tuple(array[start:stop] for array in arrays))
    return batches


def as_validation(arrays):
    """Features, targets and any weights as the keyword arguments that make them validation rows."""
    return dict(zip(("X_val", "y_val", "sample_weight_val"), arrays, strict=False))


# Batches


@on_each_kernel_set
@pytest.mark.parametrize("n_classes", [0, 3])
@pytest.mark.parametrize("bounds", [[], [1, 1, 30, 333], range(50, 700, 50)], ids=["one", "uneven", "many"])
def test_any_batch_size(bounds, n_classes, kernel_set, monkeypatch):
    monkeypatch.setattr(row_sample, "SAMPLE_ROWS", 200)  # The bin edges then come from a sample, as with large data.
    training = make_table(n_classes)
    validation = make_table(n_classes, n_rows=90, seed=1)
    model = model_for(n_classes, n_estimators=6, learning_rate=1.0, n_iter_no_change=1, subsample=0.7, max_bins=32)
    expected = clone(model).fit(*training, **as_validation(validation))
    assert has_statistics(expected)

    model.set_params(**kernel_set)
    model.fit_batches(lambda: iter(cut(training, bounds)), validation=cut(validation, [20]))
    X = training[0]
    assert_same_outcome(outcome(expected, X), outcome(model, X))


def test_parquet_row_groups_with_offsets_and_held_out_rows(tmp_path):
    path = tmp_path / "rows.parquet"
    X, y, offset = make_table(n_classes=0)
    pq.write_table(pa.table(X.assign(y=y, offset=offset)), path, row_group_size=128)

    def batches():
        for row_group in pq.ParquetFile(path).iter_batches(128):
            table = pa.table(row_group)
            yield {"X": table.drop_columns(["y", "offset"]), "y": table["y"], "offset": table["offset"]}

    model = regressor(loss="huber", early_stopping=True)
    expected = clone(model).fit(X, y, offset=offset)
    assert model.fit_batches(batches).fingerprint_ == expected.fingerprint_
    predicted = model.predict_batches(batch["X"] for batch in batches())
    assert np.concatenate(list(predicted)).tobytes() == expected.predict(X).tobytes()


def test_memory_map_and_only_a_few_batches_alive(tmp_path):
    n_batches = 20
    batch_size = 100
    n_passes = 3
    X, y = make_data(n_batches * batch_size, dtype=np.float32)
    y = y.astype(np.float32)
    np.save(tmp_path / "rows.npy", np.column_stack([X, y]))
    mapped = np.load(tmp_path / "rows.npy", mmap_mode="r")
    blocks_read = []

    def batches():
        for start in range(0, len(mapped), batch_size):
            block = np.array(mapped[start : start + batch_size])
            blocks_read.append(weakref.ref(block))
            n_alive = sum(reference() is not None for reference in blocks_read)
            assert n_alive <= 4
            yield block[:, :-1], block[:, -1]

    expected = regressor().fit(X, y).fingerprint_
    assert regressor().fit_batches(batches).fingerprint_ == expected
    assert len(blocks_read) == n_passes * n_batches

    views_of_the_file = cut((mapped[:, :-1], mapped[:, -1]), [700])
    assert regressor().fit_batches(views_of_the_file).fingerprint_ == expected


# Each gives the batches of a later pass over a source whose first pass gave [(X, y)].
CHANGES = {
    "a value": lambda X, y: [(X.assign(a=X["a"].shift()), y)],
    "a label": lambda X, y: [(X.replace({"wood": {"oak": "elm"}}), y)],
    "a target": lambda X, y: [(X, y[::-1])],
    "fewer batches": lambda X, y: [],
    "more batches": lambda X, y: [(X, y), (X, y)],
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize("n_good_passes", [1, 3])
def test_source_that_changes_is_refused(change, n_good_passes):
    X, y, _ = make_table(n_classes=0)
    n_passes = 0

    def batches():
        nonlocal n_passes
        n_passes += 1
        if n_passes <= n_good_passes:
            return [(X, y)]
        return change(X, y)

    with pytest.raises(ValueError, match="different rows on a later pass"):
        regressor().fit_batches(batches)


def test_bad_sources():
    X, y, weight = make_table(n_classes=0)
    with pytest.raises(TypeError, match="generator function itself"):
        regressor().fit_batches(iter([(X, y)]))
    with pytest.raises(TypeError, match="A batch must be"):
        regressor().fit_batches([X])
    for batches, message in [
        ([], "have 0 rows"),
        ([(X, y), (X, y, weight)], "sample_weight must be given for all"),
        ([(X, y), (X.assign(a="text"), y)], r"(?s)'a' holds categories.*numbers.*batch 1"),
        ([(X, y), (X.drop(columns="b"), y)], r"lacks the columns \['b'\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            regressor().fit_batches(batches)


# Shards


def make_positive_table(n_classes, n_rows, is_weighted):
    """The targets are not negative, so that they suit the Poisson loss too."""
    X, y, weight = make_table(n_classes, n_rows, seed=n_rows)
    if is_weighted:
        return X, np.abs(y), weight
    return X, np.abs(y)


@settings(max_examples=30)
@given(
    parameters=PARAMETERS,
    loss_or_n_classes=st.sampled_from(["squared_error", "poisson", LogCosh(), 2, 3, "huber", "absolute_error"]),
    owners=st.permutations([0, 1, 2, 0, 2]),
    is_weighted=st.booleans(),
    stopping=st.sampled_from([None, "validation", "held out"]),
)
def test_shards_with_different_kernel_sets(parameters, loss_or_n_classes, owners, is_weighted, stopping):
    parameters = parameters | {"early_stopping": stopping is not None}
    if parameters["max_depth"] is None:
        parameters["max_depth"] = 5
    if isinstance(loss_or_n_classes, int):
        n_classes = loss_or_n_classes
        model = model_for(n_classes, **parameters, class_weight="balanced")
    else:
        n_classes = 0
        model = regressor(**parameters, loss=loss_or_n_classes)

    training = make_positive_table(n_classes, 640, is_weighted)
    training_batches = cut(training, [9, 200, 220, 500])
    validation = ()
    validation_batches = []
    if stopping == "validation":
        validation = make_positive_table(n_classes, 60, is_weighted)
        validation_batches = cut(validation, [25])  # There are two, so at least one worker has none.

    X = training[0]
    expected = outcome(clone(model).fit(*training, **as_validation(validation)), X)
    for fitted in fit_on_threads(model, training_batches, validation_batches, owners):
        assert_same_outcome(expected, outcome(fitted, X))


@pytest.mark.parametrize("heaviest", [1.0, 1e6])
def test_shards_draw_the_same_weighted_sample(heaviest, monkeypatch):
    """The last worker's rows all have weight zero."""
    monkeypatch.setattr(row_sample, "SAMPLE_ROWS", 600)
    X, y = make_data(1000, 3)
    weight = np.where(np.arange(1000) % 300 == 0, heaviest, np.abs(y))
    weight[500:510] = 0
    batches = cut((X, y, weight), [9, 200, 500, 510])
    model = regressor(n_estimators=2, max_depth=2)
    expected = outcome(clone(model).fit(X, y, weight), X)
    for fitted in [clone(model).fit_batches(batches), *fit_on_threads(model, batches, [], owners=[1, 0, 1, 2, 0])]:
        assert_same_outcome(expected, outcome(fitted, X))


# Checkpoints


class Break(Exception):
    """Stands for whatever breaks off a fit."""


def break_at(round_number):
    def callback(n_done, _):
        if n_done == round_number:
            raise Break

    return callback


@on_each_kernel_set
@pytest.mark.parametrize("last_round", [2, 9])
def test_checkpoint_resumes_on_any_kernels_and_from_batches(last_round, kernel_set, tmp_path):
    X, y, weight = make_table(n_classes=0)
    model = regressor(n_estimators=60, learning_rate=1.0, subsample=0.7, early_stopping=True, n_iter_no_change=8)
    expected = outcome(clone(model).fit(X, y, weight), X)

    model.set_params(checkpoint=tmp_path / "state", callbacks=[break_at(last_round)])
    with pytest.raises(Break):
        model.fit(X, y, weight)

    rounds_seen = []
    model.set_params(**kernel_set, callbacks=[lambda n_done, _: rounds_seen.append(n_done)])
    model.fit_batches(cut((X, y, weight), [300]))
    assert_same_outcome(expected, outcome(model, X))
    assert all(round_number > last_round for round_number in rounds_seen)

    # The checkpoint is now that of a finished fit.
    model.fit(X, y, weight)
    assert_same_outcome(expected, outcome(model, X))


def test_checkpoint_survives_a_kill(tmp_path):
    code = f"""
        import multiprocessing, os, signal
        from gpuboost.engine import checkpoint
        from tests.support import make_data, regressor

        def die_late(n_done, _):
            if n_done == 600:
                os.kill(os.getpid(), signal.SIGKILL)

        checkpoint.SAVE_SECONDS = 0
        model = regressor(n_estimators=700, subsample=0.5, checkpoint={str(tmp_path / "state")!r}, callbacks=[die_late])
        child = multiprocessing.get_context("fork").Process(target=model.fit, args=make_data())
        child.start()
        child.join()

        rounds_seen = []
        model.set_params(callbacks=[lambda n_done, _: rounds_seen.append(n_done)])
        model.fit(*make_data())
        print(child.exitcode, rounds_seen[0], model.fingerprint_)
    """
    exit_code, first_resumed_round, fingerprint = run_python(code, is_fresh=False).split()
    assert int(exit_code) == -signal.SIGKILL
    assert 1 < int(first_resumed_round) <= 600
    assert fingerprint == regressor(n_estimators=700, subsample=0.5).fit(*make_data()).fingerprint_


def test_checkpoint_of_something_else_is_refused_and_kept(tmp_path):
    path = tmp_path / "state"
    X, y = make_data()
    one_bit_changed = X.copy()
    one_bit_changed[77, 5] = np.nextafter(X[77, 5], np.inf)
    model = regressor(checkpoint=path).fit(X, y)

    def assert_refused_and_kept(estimator, features, target, message):
        before = path.read_bytes()
        with pytest.raises(ValueError, match=message):
            estimator.fit(features, target)
        assert path.read_bytes() == before

    assert_refused_and_kept(model, one_bit_changed, y, "other data")
    assert_refused_and_kept(model, X, -y, "other data")
    assert_refused_and_kept(model, X[::-1], y[::-1], "other data")
    assert_refused_and_kept(regressor(checkpoint=path, max_depth=3), X, y, "other parameters")
    assert_refused_and_kept(regressor(checkpoint=path, loss="huber"), X, y, "other parameters")

    model.save(path)
    assert_refused_and_kept(model, X, y, "left as it is")
    path.write_text("notes", encoding="utf-8")
    assert_refused_and_kept(model, X, y, "left as it is")


def test_checkpoint_goes_on_from_where_a_callback_stopped(tmp_path):
    X, y = make_data()
    model = regressor(n_estimators=40, checkpoint=tmp_path / "state", callbacks=[lambda n_done, _: n_done >= 3])
    assert model.fit(X, y).n_estimators_ == 3
    assert model.fit(X, y).n_estimators_ == 4
