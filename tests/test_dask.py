"""On a real cluster of processes, bound to 127.0.0.1."""

import os
import time
from functools import partial

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pytest
from distributed import Client, LocalCluster
from sklearn.base import clone

import gpuboost.dask
from gpuboost import BoostingRanker, BoostingRegressorCV
from tests.support import assert_same_outcome, classifier, make_data, outcome, regressor
from tests.test_batches import cut, make_table

pytestmark = pytest.mark.xdist_group("dask")


@pytest.fixture(scope="module")
def client():
    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None, "silence_logs": 50}
    with (
        LocalCluster(n_workers=3, scheduler_kwargs={"dashboard_address": "127.0.0.1:0"}, **options) as cluster,
        Client(cluster) as client,
    ):
        yield client


def place(client, arrays, bounds, n_workers):
    """A frame and series whose partitions lie on the workers in turn, and can be computed again if one is lost."""
    workers, (frame, *others) = sorted(client.nthreads())[:n_workers], arrays
    table = frame.assign(**{f"_{index}": each for index, each in enumerate(others)})
    parts = [
        client.submit(
            lambda part: part, part, workers=[workers[index % n_workers]], allow_other_workers=True, pure=False
        )
        for index, (part,) in enumerate(cut([table], bounds))
    ]
    with dask.config.set({"dataframe.convert-string": False}):
        table = dd.from_delayed(parts, meta=table[:0], verify_meta=False)
    return table[list(frame)], *(table[f"_{index}"] for index in range(len(others)))


MODEL = classifier(
    n_estimators=25, learning_rate=1.0, n_iter_no_change=2, subsample=0.7, max_features=0.6, max_leaf_nodes=9
)
TRAINING, VALIDATION = make_table(3), make_table(3, 90, seed=1)
NAMES = ("X_val", "y_val", "sample_weight_val")


@pytest.mark.parametrize(
    ("n_workers", "bounds"),
    [(1, [300]), (2, [350]), (2, [0, 10, 10, 600]), (3, [100, 400]), (3, range(70, 700, 70))],
    ids=str,
)
def test_any_workers_and_partitions_give_the_local_fit(client, n_workers, bounds):
    expected = clone(MODEL).fit(*TRAINING, **dict(zip(NAMES, VALIDATION, strict=True)))
    assert expected.n_estimators_ < 20
    training, validation = place(client, TRAINING, bounds, n_workers), place(client, VALIDATION, [0, 40], 3)
    model = gpuboost.dask.fit(clone(MODEL), *training, **dict(zip(NAMES, validation, strict=True)), client=client)
    assert_same_outcome(outcome(expected, TRAINING[0]), outcome(model, TRAINING[0]))


@pytest.mark.parametrize("method", ["predict", "predict_proba", "shap_values"])
def test_prediction_of_frames_with_empty_partitions(client, method):
    model, X = clone(MODEL).fit(*TRAINING), dd.from_pandas(TRAINING[0], npartitions=4)
    predicted = gpuboost.dask.predict(model, X[X["wood"] == "yew"], method=method).compute()
    assert predicted.tobytes() == getattr(model, method)(TRAINING[0].query("wood == 'yew'")).tobytes()


def test_arrays_with_offsets(client):
    X, y = make_data(3000, 40, missing=0.05)
    y, offset, model = np.abs(y), np.arange(3000) % 3 / 2, regressor(loss="poisson", early_stopping=True)
    expected = clone(model).fit(X, y, offset=offset)
    X_dask, offset_dask = da.from_array(X, (500, 25)), da.from_array(offset, 1100)
    gpuboost.dask.fit(model, X_dask, da.from_array(y, 700), offset=offset_dask)
    assert model.fingerprint_ == expected.fingerprint_
    predicted = gpuboost.dask.predict(model, X_dask, offset=offset_dask)
    assert (predicted.shape, predicted.compute().tobytes()) == ((3000,), expected.predict(X, offset=offset).tobytes())


def note_and_kill(folder, victim, done, _):
    """Runs on the first worker. It kills a worker of this test's own cluster, once."""
    with open(folder / "rounds", "a", encoding="utf-8") as file:
        print(done, file=file)
    if done == 4 and not (folder / "killed").exists():
        (folder / "killed").touch()
        os.kill(victim or os.getpid(), 9)


@pytest.mark.parametrize("victim", ["another", "the first"])
def test_fit_goes_on_when_a_worker_is_killed(client, victim, tmp_path):
    process = client.run(os.getpid)[sorted(client.nthreads())[1]] if victim == "another" else None
    model = clone(MODEL).set_params(n_estimators=10)
    expected = outcome(clone(model).fit(*TRAINING), TRAINING[0])
    model.set_params(callbacks=[partial(note_and_kill, tmp_path, process)])
    gpuboost.dask.fit(model, *place(client, TRAINING, [100, 400], 3), client=client)
    assert_same_outcome(expected, outcome(model, TRAINING[0]))
    assert (tmp_path / "killed").exists()
    rounds_seen = (tmp_path / "rounds").read_text(encoding="utf-8").split()
    assert rounds_seen.count("1") == 1  # It did not start again from nothing.
    deadline = time.monotonic() + 60
    while len(client.nthreads()) < 3 and time.monotonic() < deadline:  # for its replacement
        time.sleep(0.1)


def fail_at(round_number, done, _):
    if done == round_number:
        raise KeyError("the cause")


def test_workers_error_reaches_the_caller_and_the_checkpoint_resumes(client, tmp_path):
    training, model = place(client, TRAINING, [350], 2), clone(MODEL).set_params(n_estimators=8)
    expected = clone(model).fit(*TRAINING).fingerprint_
    model.set_params(checkpoint=tmp_path / "state", callbacks=[partial(fail_at, 5)])
    with pytest.raises(KeyError, match="the cause"):
        gpuboost.dask.fit(model, *training)
    halfway = (tmp_path / "state").read_bytes()
    model.set_params(callbacks=[partial(fail_at, 2)])
    with pytest.raises(ValueError, match="other data"):
        gpuboost.dask.fit(model, *training[:2])
    assert (tmp_path / "state").read_bytes() == halfway
    assert gpuboost.dask.fit(model, *place(client, TRAINING, [100, 400], 3)).fingerprint_ == expected
    (tmp_path / "state").write_bytes(halfway)
    assert model.fit(*TRAINING).fingerprint_ == expected


def test_bad_rows_on_one_worker_are_named(client):
    X, y, _ = make_table(0)
    with pytest.raises(ValueError, match="y must be finite"):
        gpuboost.dask.fit(regressor(), *place(client, (X, np.r_[y[:-1], np.nan]), [350], 2))


@pytest.mark.parametrize(
    ("model", "name"),
    [
        (regressor(loss="huber"), "huber"),
        (regressor(loss="quantile", quantile=0.9), "quantile"),
        (regressor(loss=gpuboost.losses.AbsoluteError()), "absolute_error"),
        (classifier(metrics=["auc"]), "auc"),
        (BoostingRanker(), "BoostingRanker"),
        (BoostingRegressorCV(), "BoostingRegressorCV"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_what_cannot_be_sharded_is_refused_by_name(model, name):
    with pytest.raises(ValueError, match=f"{name}.*cannot be sharded"):
        gpuboost.dask.fit(model, da.zeros((4, 1)), da.zeros(4))
