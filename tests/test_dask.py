"""Fits and predictions with Dask equal the local ones. They run on a real cluster of processes, bound to 127.0.0.1."""

import logging
import os
import signal
from functools import partial
from unittest import mock

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster
from scipy.sparse import csc_array
from sklearn.base import clone

import gpuboost.dask
from gpuboost import BoostingRanker, BoostingRegressorCV
from gpuboost.dask.partitions import row_partitions
from tests.forks import start_fork_server
from tests.support import PATIENCE_SECONDS, assert_same_outcome, classifier, make_data, outcome, regressor
from tests.test_batches import as_validation, cut, make_table

N_WORKERS = 3
MODEL = classifier(
    n_estimators=25, learning_rate=1.0, n_iter_no_change=2, subsample=0.7, max_features=0.6, max_leaf_nodes=9
)
TRAINING = make_table(n_classes=3)
VALIDATION = make_table(n_classes=3, n_rows=90, seed=1)
FEATURES = TRAINING[0]
WITHOUT_SHOP = (FEATURES.drop(columns="shop"), *TRAINING[1:])  # Its statistics take most of a short fit's exchanges.

CLUSTER_SETTINGS = {
    # Some time after a worker is lost, a cluster closes its replacement for good unless that is running just then. A
    # later test may have killed that one too.
    "distributed.deploy.lost-worker-timeout": "1 day",
    # An idle worker would take partitions from a slow one, and a killed worker might then have none, or all.
    "distributed.scheduler.work-stealing": False,
    # The others only save time.
    "distributed.worker.multiprocessing-method": "forkserver",
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "1s",
    "distributed.admin.system-monitor.interval": "1 day",
}


@pytest.fixture(scope="module")
def client():
    start_fork_server()
    # A cluster sets OMP_NUM_THREADS and the like in this process, where they would change the later tests.
    with mock.patch.dict(os.environ), dask.config.set(CLUSTER_SETTINGS):
        cluster = LocalCluster(
            n_workers=N_WORKERS,
            threads_per_worker=1,
            memory_limit=0,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
            silence_logs=logging.CRITICAL,
        )
        with cluster, Client(cluster) as client:
            yield client


def worker_addresses(client):
    return sorted(client.nthreads())


def distribute(client, arrays, bounds, n_workers):
    """A data frame and its further arrays as Dask collections, whose partitions lie on the workers in turn.

    A task makes each partition, so that Dask can make it again if its worker is lost.
    """
    frame, *others = arrays
    other_columns = {f"_{index}": values for index, values in enumerate(others)}
    table = frame.assign(**other_columns)

    addresses = worker_addresses(client)
    partitions = []
    for position, (rows,) in enumerate(cut([table], bounds)):
        address = addresses[position % n_workers]
        partition = client.submit(lambda rows: rows, rows, workers=[address], allow_other_workers=True, pure=False)
        partitions.append(partition)
    with dask.config.set({"dataframe.convert-string": False}):
        collection = dd.from_delayed(partitions, meta=table[:0], verify_meta=False)
    return collection[list(frame)], *(collection[name] for name in other_columns)


@pytest.mark.parametrize(
    ("n_workers", "bounds"),
    [(1, [300]), (2, [350]), (2, [0, 10, 10, 600]), (3, [100, 400]), (3, range(70, 700, 70))],
    ids=str,
)
def test_any_workers_and_partitions_give_the_local_fit(client, n_workers, bounds):
    """The validation rows lie on all workers, so some must move when fewer of them train."""
    expected = clone(MODEL).fit(*TRAINING, **as_validation(VALIDATION))
    assert expected.n_estimators_ < 20  # It stops early.

    training = distribute(client, TRAINING, bounds, n_workers)
    validation = distribute(client, VALIDATION, [0, 40], N_WORKERS)
    model = gpuboost.dask.fit(clone(MODEL), *training, **as_validation(validation), client=client)
    assert_same_outcome(outcome(expected, FEATURES), outcome(model, FEATURES))


def test_frames_of_labels_go_by_name_however_they_are_partitioned(client):
    X, _ = make_data(90, 3)
    frame = pd.DataFrame(X)
    labels = pd.DataFrame(X[:, :2] > 0, columns=["cat", "dog"]).astype("boolean").mask(X[:, 1:] > 1)
    model = classifier(n_estimators=2, kernels="portable")
    expected = clone(model).fit(frame, labels, X_val=frame, y_val=labels)
    features = dd.from_pandas(frame, npartitions=3)
    turned = dd.from_pandas(labels[["dog", "cat"]], npartitions=3)
    gpuboost.dask.fit(model, features, dd.from_pandas(labels, npartitions=2), X_val=features, y_val=turned)
    assert_same_outcome(outcome(expected, frame), outcome(model, frame))
    assert model.summary() == expected.summary()


def test_random_splits_and_depths_are_the_local_fits(client):
    """A threshold is drawn from the range of all workers' rows, and not of a worker's own."""
    model = classifier(n_estimators=3, random_splits=0.7, depth_spread=2)
    expected = clone(model).fit(*WITHOUT_SHOP)
    training = distribute(client, WITHOUT_SHOP, [5, 100], N_WORKERS)
    assert gpuboost.dask.fit(model, *training, client=client).fingerprint_ == expected.fingerprint_


def test_refitted_loss_gives_the_local_fit_and_resumes(client, tmp_path):
    """After the break there are fewer workers, which must work out the widths that were in use."""
    X, y, weight = make_table(n_classes=0)
    training = (X.drop(columns="shop"), y, weight)
    model = regressor(loss="huber", n_estimators=3, subsample=0.7, max_leaf_nodes=4)
    expected = outcome(clone(model).fit(*training), training[0])

    model.set_params(checkpoint=tmp_path / "state", callbacks=[partial(fail_at, 3)])
    with pytest.raises(KeyError, match="the cause"):
        gpuboost.dask.fit(model, *distribute(client, training, [100, 400], N_WORKERS))
    model.set_params(callbacks=[partial(fail_at, 1)])  # A fit that started from nothing would fail.
    gpuboost.dask.fit(model, *distribute(client, training, [350], n_workers=2))
    assert_same_outcome(expected, outcome(model, training[0]))


def test_sparse_chunks(client):
    """They are cut across the columns too, and one row of them is empty."""
    X, y = make_data(300, 6, missing=0.03)
    X[np.abs(X) < 1.2] = 0
    model = regressor(kernels="portable", n_estimators=2, early_stopping=True)
    expected = clone(model).fit(X, y)
    chunks = da.from_array(X, chunks=((100, 0, 200), (2, 4))).map_blocks(csc_array)
    assert gpuboost.dask.fit(model, chunks, da.from_array(y), client=client).fingerprint_ == expected.fingerprint_
    assert gpuboost.dask.predict(model, chunks).compute().tobytes() == expected.predict(X).tobytes()


@pytest.mark.parametrize("method", ["predict", "predict_proba", "shap_values", "shap_interaction_values"])
def test_prediction_of_frames_with_empty_partitions(client, method):
    model = clone(MODEL).fit(*TRAINING)
    expected = getattr(model, method)(FEATURES.query("wood == 'yew'"))

    frame = dd.from_pandas(FEATURES, npartitions=4)
    last_third = frame[frame["wood"] == "yew"]
    predicted = gpuboost.dask.predict(model, last_third, method=method).compute()
    assert predicted.tobytes() == expected.tobytes()


@pytest.fixture(scope="module")
def parquet(tmp_path_factory):
    """A folder of files with many spare columns, which Dask would join in other groups for each selection."""
    folder = tmp_path_factory.mktemp("parquet")
    X, y = make_data(240, 16)
    frame = pd.DataFrame(X, columns=list("abcdefghijklmnop")).assign(y=y, weight=1 + X[:, 5] ** 2, row=range(240))
    frame["wood"] = np.repeat(["ash", "elm", None, "yew"], 60)
    for part in range(6):
        rows = frame[40 * part : 40 * (part + 1)]
        rows.astype({"wood": pd.CategoricalDtype(pd.Index(rows["wood"].dropna().unique(), "str"))}).to_parquet(
            folder / f"{part}.parquet"
        )
    return folder, frame


def test_frames_from_parquet_files(client, parquet):
    """Each file has categories of its own, and the filter leaves some partitions empty."""
    folder, frame = parquet
    model = regressor(n_estimators=2, offset_column="b")
    lazy = dd.read_parquet(folder)
    query = "a > -1 and (row > 170 or 45 < row < 110)"
    lazy, local = lazy[lazy.eval(query)], frame.query(query)
    columns = ["a", "b", "c", "wood"]
    expected = clone(model).fit(local[columns], local["y"], local["weight"])
    gpuboost.dask.fit(model, lazy[columns], lazy["y"], lazy["weight"])
    assert model.fingerprint_ == expected.fingerprint_
    assert gpuboost.dask.predict(model, lazy[columns]).compute().tolist() == expected.predict(local[columns]).tolist()


def test_arguments_that_are_partitioned_differently(client, parquet):
    folder, frame = parquet
    columns = list("abcde")
    expected = regressor(n_estimators=2).fit(frame[columns], frame["y"], frame["weight"], offset=frame["f"])
    lazy = dd.read_parquet(folder)
    weight = da.from_array(frame["weight"].to_numpy(), chunks=((1, 0, 150, 9, 40, 40),))
    offset = dd.from_pandas(frame["f"], npartitions=5)
    model = gpuboost.dask.fit(
        regressor(n_estimators=2), lazy[columns], lazy["y"].repartition(npartitions=2), weight, offset=offset
    )
    assert model.fingerprint_ == expected.fingerprint_

    predicted = gpuboost.dask.predict(model, lazy[columns], offset=lazy["f"])
    assert predicted.compute().tolist() == expected.predict(frame[columns], offset=frame["f"]).tolist()
    with pytest.raises(ValueError, match="offset has 5 partitions and X has 6"):
        gpuboost.dask.predict(model, lazy[columns], offset=offset)
    with pytest.raises(ValueError, match="y has 239 values for 240 rows"):
        gpuboost.dask.fit(model, lazy[columns], lazy[lazy["row"] > 0]["y"])


def test_features_and_targets_share_one_shuffle(parquet):
    """Two runs of a shuffle need not leave a partition's rows in one order."""
    folder, frame = parquet
    shuffled = dd.read_parquet(folder).shuffle("c", shuffle_method="tasks")
    partitions = row_partitions({"X": shuffled[["a", "b"]], "y": shuffled["y"]})
    graph = dict(partitions["X"][0].dask) | dict(partitions["y"][0].dask)
    assert len({key[0] for key in graph if key[0].startswith("taskshuffle")}) == 1
    features, target = dask.compute(partitions["X"][0], partitions["y"][0], scheduler="sync")
    assert target.tolist() == frame["y"][features.index].tolist()


def test_delayed_partitions_whose_types_differ_from_their_meta(client):
    """As the pieces of a CSV file would be: each has the narrowest types, and one has its columns in another order."""
    large = 2**63 + 1
    pieces = [
        pd.DataFrame({"rooms": [1, 2] * 10, "size": range(20), "note": np.nan, "y": [1, 2] * 10}),
        pd.DataFrame({"rooms": [], "size": [], "note": [], "y": []}),
        pd.DataFrame(
            {"y": [large, large + 1] * 10, "note": "new", "size": np.arange(20) / 2, "rooms": ["1", "4+"] * 10}
        ),
        pd.DataFrame({"rooms": ["2", "4+"] * 10, "size": None, "note": "old", "y": [2, 1] * 10}),
    ]
    meta = {"rooms": "f8", "size": "f8", "note": "f8", "y": "f8"}
    lazy = dd.from_delayed([dask.delayed(piece) for piece in pieces], meta=meta, verify_meta=False)
    columns = ["rooms", "size", "note"]
    records = [record for piece in pieces for record in piece[columns].to_dict("records")]
    model = classifier(n_estimators=2, categorical_features=["rooms"])
    expected = clone(model).fit(records, [label for piece in pieces for label in piece["y"].tolist()])

    gpuboost.dask.fit(model, lazy[columns], lazy["y"])
    assert model.classes_.tolist() == [1, 2, large, large + 1]
    assert model.fingerprint_ == expected.fingerprint_
    assert gpuboost.dask.predict(model, lazy[columns]).compute().tolist() == expected.predict(records).tolist()


def test_means_and_standard_deviations(client):
    X, y, _ = make_table(n_classes=0)
    model = regressor(loss="normal", kernels="portable", n_estimators=2).fit(X, y)
    (features,) = distribute(client, [X], [0, 100], N_WORKERS)
    lazy_pair = gpuboost.dask.predict(model, features, return_std=True)
    np.testing.assert_array_equal(dask.compute(*lazy_pair), model.predict(X, return_std=True))


def test_arrays_with_offsets(client):
    """The arrays are cut at different rows, and the features between their columns too."""
    n_rows = 3000
    X, y = make_data(n_rows, 40, missing=0.05)
    y = np.abs(y)
    offset = np.arange(n_rows) % 3 / 2
    model = regressor(loss="poisson", early_stopping=True)
    expected = clone(model).fit(X, y, offset=offset)

    X_dask = da.from_array(X, chunks=(500, 25))
    y_dask = da.from_array(y, chunks=700)
    offset_dask = da.from_array(offset, chunks=1100)
    gpuboost.dask.fit(model, X_dask, y_dask, offset=offset_dask)
    assert model.fingerprint_ == expected.fingerprint_
    assert model.model_.has_offset

    predicted = gpuboost.dask.predict(model, X_dask, offset=offset_dask)
    assert predicted.shape == (n_rows,)
    assert predicted.compute().tobytes() == expected.predict(X, offset=offset).tobytes()


def note_round_and_kill(folder, process_id, n_done, _):
    """A callback that kills a worker of this test's own cluster, once. Without a `process_id` it kills its own."""
    with open(folder / "rounds", "a", encoding="utf-8") as file:
        print(n_done, file=file)
    if n_done == 4 and not (folder / "killed").exists():
        (folder / "killed").touch()
        os.kill(os.getpid() if process_id is None else process_id, signal.SIGKILL)


@pytest.mark.parametrize("victim", ["another", "the first"])
def test_fit_goes_on_when_a_worker_is_killed(client, victim, tmp_path):
    """The first worker is the one that runs the callbacks and returns the result."""
    process_id = None
    if victim == "another":
        process_id = client.run(os.getpid)[worker_addresses(client)[1]]
    model = clone(MODEL).set_params(n_estimators=10, max_depth=2)
    expected = clone(model).fit(*TRAINING)

    model.set_params(callbacks=[partial(note_round_and_kill, tmp_path, process_id)])
    gpuboost.dask.fit(model, *distribute(client, TRAINING, [100, 400], N_WORKERS), client=client)
    assert_same_outcome(outcome(expected, FEATURES), outcome(model, FEATURES))
    assert (tmp_path / "killed").exists()
    rounds_seen = (tmp_path / "rounds").read_text(encoding="utf-8").split()
    assert rounds_seen.count("1") == 1  # It did not start again from nothing.
    client.wait_for_workers(N_WORKERS, timeout=PATIENCE_SECONDS)


def fail_at(round_number, n_done, _):
    if n_done == round_number:
        raise KeyError("the cause")


def test_workers_error_reaches_the_caller_and_the_checkpoint_resumes(client, tmp_path):
    path = tmp_path / "state"
    X, y, weight = distribute(client, TRAINING, [350], n_workers=2)
    model = clone(MODEL).set_params(n_estimators=8, max_depth=2)
    expected = clone(model).fit(*TRAINING).fingerprint_

    model.set_params(checkpoint=path, callbacks=[partial(fail_at, 5)])
    with pytest.raises(KeyError, match="the cause"):
        gpuboost.dask.fit(model, X, y, weight)
    halfway = path.read_bytes()

    # From here on, a fit that started from nothing would fail.
    model.set_params(callbacks=[partial(fail_at, 2)])
    with pytest.raises(ValueError, match="other data"):
        gpuboost.dask.fit(model, X, y)
    assert path.read_bytes() == halfway

    on_more_workers = distribute(client, TRAINING, [100, 400], N_WORKERS)
    assert gpuboost.dask.fit(model, *on_more_workers).fingerprint_ == expected

    # A local fit can go on from the cluster's checkpoint too.
    path.write_bytes(halfway)
    assert model.fit(*TRAINING).fingerprint_ == expected


def test_bad_rows_on_one_worker_are_named(client):
    X, y, _ = make_table(n_classes=0)
    y[-1] = np.nan
    with pytest.raises(ValueError, match="y must be finite"):
        gpuboost.dask.fit(regressor(), *distribute(client, (X, y), [350], n_workers=2))


NOT_SHARDABLE = {
    "auc": classifier(metrics=["auc"]),
    "BoostingRanker": BoostingRanker(),
    "BoostingRegressorCV": BoostingRegressorCV(),
}


@pytest.mark.parametrize("name", NOT_SHARDABLE)
def test_what_cannot_be_sharded_is_refused_by_name(name):
    with pytest.raises(ValueError, match=f"{name}.*cannot be sharded"):
        gpuboost.dask.fit(NOT_SHARDABLE[name], da.zeros((4, 1)), da.zeros(4))
