"""Batches, bins in host memory, shards on threads, and checkpoints: all give the fingerprint of one plain fit."""

import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.base import clone

from gpuboost.communicator import Communicator
from gpuboost.data import binning
from gpuboost.data.batches import Batch
from gpuboost.data.sources import Source
from gpuboost.estimators.sharding import fit_shard
from tests.support import (
    KERNEL_SETS,
    assert_same_outcome,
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
    """Sorted by the target, so that batches differ in their classes, labels and ranges."""
    X, y = make_data(n_rows, 4, n_classes, seed, missing=0.1)
    X, y, rows = X[np.argsort(y, kind="stable")], np.sort(y), np.arange(n_rows)
    frame = pd.DataFrame(
        {"a": X[:, 0], "b": X[:, 1], "few": np.floor(X[:, 2] * 3), "late": np.where(rows > 400, X[:, 3], np.nan)}
    )
    frame["wood"] = pd.array(np.where(rows < 40, None, np.array(["ash", "oak", "yew"])[rows * 3 // n_rows]), "str")
    frame["shop"] = [f"s{row // 2}" for row in rows]
    return frame, y, rows % 5 / 7


def cut(arrays, bounds):
    return [
        tuple(each[start:stop] for each in arrays) for start, stop in zip([0, *bounds], [*bounds, None], strict=True)
    ]


@on_each_kernel_set
@pytest.mark.parametrize("n_classes", [0, 3])
@pytest.mark.parametrize("bounds", [[], [1, 1, 30, 333], range(50, 700, 50)], ids=["one", "uneven", "many"])
def test_any_batch_size(bounds, n_classes, kernel_set, monkeypatch):
    monkeypatch.setattr(binning, "SAMPLE_ROWS", 200)
    training, validation = make_table(n_classes), make_table(n_classes, 90, seed=1)
    model = model_for(n_classes, n_estimators=6, learning_rate=1.0, n_iter_no_change=1, subsample=0.7, max_bins=32)
    expected = clone(model).fit(
        *training, **dict(zip(("X_val", "y_val", "sample_weight_val"), validation, strict=True))
    )
    model.set_params(**kernel_set).fit_batches(lambda: iter(cut(training, bounds)), validation=cut(validation, [20]))
    assert_same_outcome(outcome(expected, training[0]), outcome(model, training[0]))


def test_parquet_row_groups_with_offsets_and_held_out_rows(tmp_path):
    X, y, offset = make_table(0)
    pq.write_table(pa.table(X.assign(y=y, offset=offset)), tmp_path / "rows.parquet", row_group_size=128)

    def batches():
        for batch in pq.ParquetFile(tmp_path / "rows.parquet").iter_batches(128):
            table = pa.table(batch)
            yield {"X": table.drop_columns(["y", "offset"]), "y": table["y"], "offset": table["offset"]}

    model = regressor(loss="huber", early_stopping=True)
    expected = clone(model).fit(X, y, offset=offset)
    assert model.fit_batches(batches).fingerprint_ == expected.fingerprint_
    predicted = model.predict_batches(batch["X"] for batch in batches())
    assert np.concatenate(list(predicted)).tobytes() == expected.predict(X).tobytes()


def test_memory_map_and_only_a_few_batches_alive(tmp_path):
    X, y = make_data(2000, dtype=np.float32)
    np.save(tmp_path / "rows.npy", np.c_[X, y.astype(np.float32)])
    mapped, alive = np.load(tmp_path / "rows.npy", mmap_mode="r"), []

    def batches():
        for start in range(0, 2000, 100):
            block = np.array(mapped[start : start + 100])
            alive.append(weakref.ref(block))
            assert sum(each() is not None for each in alive) <= 4
            yield block[:, :-1], block[:, -1]

    expected = regressor().fit(X, y.astype(np.float32)).fingerprint_
    assert regressor().fit_batches(batches).fingerprint_ == expected
    assert len(alive) == 3 * 20
    assert regressor().fit_batches(cut((mapped[:, :-1], mapped[:, -1]), [700])).fingerprint_ == expected


CHANGES = {
    "a value": lambda X, y: [(X.assign(a=X["a"].shift()), y)],
    "a label": lambda X, y: [(X.replace({"wood": {"oak": "elm"}}), y)],
    "a target": lambda X, y: [(X, y[::-1])],
    "fewer batches": lambda X, y: [],
    "more batches": lambda X, y: [(X, y), (X, y)],
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize("good_passes", [1, 3])
def test_source_that_changes_is_refused(change, good_passes):
    X, y, _ = make_table(0)
    passes = iter([[(X, y)]] * good_passes + [change(X, y)] * 9)
    with pytest.raises(ValueError, match="different rows on a later pass"):
        regressor().fit_batches(lambda: next(passes))


def test_bad_sources():
    X, y, weight = make_table(0)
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


class ThreadCommunicator(Communicator):
    def __init__(self, rank, board, barrier):
        self.rank, self.size, self.board, self.barrier = rank, len(board), board, barrier

    def allgather(self, value):
        self.board[self.rank] = value
        self.barrier.wait(60)
        values = list(self.board)
        self.barrier.wait(60)
        return values

    def allreduce(self, integers):
        return sum(self.allgather(integers.copy()))


def fit_on_threads(model, parts, owners):
    """Each of three shards has another kernel set."""
    board, barrier = [None] * 3, threading.Barrier(3)

    def fit(rank, choice):
        communicator, sources = ThreadCommunicator(rank, board, barrier), []
        for batches, suffix in zip(parts, ("", "_val"), strict=False):
            places = [place for place in range(len(batches)) if owners[place] == rank]
            sources.append(Source([Batch(*batches[place]) for place in places], suffix, communicator, places))
        try:
            estimator = clone(model).set_params(**choice)
            estimator.fit_result_ = fit_shard(estimator, sources)
            return estimator
        except threading.BrokenBarrierError:
            return None
        except BaseException:
            barrier.abort()
            raise

    with ThreadPoolExecutor(3) as pool:
        return list(pool.map(fit, range(3), KERNEL_SETS.values()))


@settings(max_examples=30)
@given(
    parameters=PARAMETERS,
    loss=st.sampled_from(["squared_error", "poisson", LogCosh(), 2, 3]),
    owners=st.permutations([0, 1, 2, 0, 2]),
    weighted=st.booleans(),
    stopping=st.sampled_from([None, "validation", "held out"]),
)
def test_shards_with_different_kernel_sets(parameters, loss, owners, weighted, stopping):
    n_classes = loss if isinstance(loss, int) else 0
    training, validation = (list(make_table(n_classes, n_rows, n_rows))[: 2 + weighted] for n_rows in (640, 60))
    for arrays in (training, validation):
        arrays[1] = np.abs(arrays[1])
    parameters = parameters | {"max_depth": parameters["max_depth"] or 5, "early_stopping": stopping is not None}
    model = model_for(n_classes, **parameters, **{"class_weight": "balanced"} if n_classes else {"loss": loss})
    names = ("X_val", "y_val", "sample_weight_val") if stopping == "validation" else ()
    expected = outcome(clone(model).fit(*training, **dict(zip(names, validation, strict=False))), training[0])
    parts = [cut(training, [9, 200, 220, 500]), *[cut(validation, [25])] * bool(names)]
    for fitted in fit_on_threads(model, parts, owners):
        assert_same_outcome(expected, outcome(fitted, training[0]))


class Cut(Exception):
    pass


def cut_off_at(round_number):
    def callback(done, _):
        if done == round_number:
            raise Cut

    return [callback]


@on_each_kernel_set
@pytest.mark.parametrize("stop_at", [2, 9])
def test_checkpoint_resumes_on_any_kernels_and_from_batches(stop_at, kernel_set, tmp_path):
    (X, y, weight), seen = make_table(0), []
    model = regressor(n_estimators=60, learning_rate=1.0, subsample=0.7, early_stopping=True, n_iter_no_change=8)
    expected = outcome(clone(model).fit(X, y, weight), X)
    with pytest.raises(Cut):
        model.set_params(checkpoint=tmp_path / "state", callbacks=cut_off_at(stop_at)).fit(X, y, weight)
    model.set_params(**kernel_set, callbacks=[lambda done, _: seen.append(done)])
    assert_same_outcome(expected, outcome(model.fit_batches(cut((X, y, weight), [300])), X))
    assert min(seen, default=99) > stop_at
    assert_same_outcome(expected, outcome(model.fit(X, y, weight), X))


def test_checkpoint_survives_a_kill(tmp_path):
    printed = run_python(f"""
        import multiprocessing, os
        from gpuboost.engine import checkpoint
        from tests.support import make_data, regressor

        checkpoint.SAVE_SECONDS, seen = 0, []
        model = regressor(n_estimators=700, subsample=0.5, checkpoint={str(tmp_path / "state")!r})
        model.set_params(callbacks=[lambda done, _: done == 600 and os.kill(os.getpid(), 9)])
        child = multiprocessing.get_context("fork").Process(target=model.fit, args=make_data())
        child.start(), child.join()
        model.set_params(callbacks=[lambda done, _: seen.append(done)]).fit(*make_data())
        print(child.exitcode, 1 < seen[0] <= 600, model.fingerprint_)
    """)
    assert printed.split() == ["-9", "True", regressor(n_estimators=700, subsample=0.5).fit(*make_data()).fingerprint_]


def test_checkpoint_of_something_else_is_refused_and_kept(tmp_path):
    X, y = make_data()
    path, changed = tmp_path / "state", X.copy()
    changed[77, 5] = np.nextafter(X[77, 5], 9)
    model = regressor(checkpoint=path).fit(X, y)
    before = path.read_bytes()
    for other, arguments, message in [
        (model, (changed, y), "other data"),
        (model, (X, -y), "other data"),
        (model, (X[::-1], y[::-1]), "other data"),
        (regressor(checkpoint=path, max_depth=3), (X, y), "other parameters"),
        (regressor(checkpoint=path, loss="huber"), (X, y), "other parameters"),
    ]:
        with pytest.raises(ValueError, match=message):
            other.fit(*arguments)
        assert path.read_bytes() == before
    for write in (model.save, lambda target: target.write_text("notes", encoding="utf-8")):
        write(path)
        before = path.read_bytes()
        with pytest.raises(ValueError, match="left as it is"):
            model.fit(X, y)
        assert path.read_bytes() == before


def test_checkpoint_goes_on_from_where_a_callback_stopped(tmp_path):
    model = regressor(n_estimators=40, checkpoint=tmp_path / "state", callbacks=[lambda done, _: done >= 3])
    assert [model.fit(*make_data()).n_estimators_ for _ in range(2)] == [3, 4]
