"""Fits to data that one process never holds whole.

`parquet`: peak memory of a fit to 4 GB of features in row groups. `dask`: two workers beside XGBoost's.
"""

import argparse
import resource
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING

import numpy as np

from benchmarks.peers import MAX_BINS, Task, gpuboost_model, xgboost_parameters
from benchmarks.timing import WARM_UP_TREES, in_fresh_process, seconds_of
from benchmarks.workloads import WORKLOADS, Workload, generate

# Each command imports only the libraries that it needs.
if TYPE_CHECKING:
    import dask.array
    import distributed
    import pyarrow

PARQUET_WORKLOAD = Workload(rows=5_000_000, features=200, classes=2, trees=20, depth=6)
ROWS_PER_GROUP = 25_000
FLOAT32_BYTES = 4
DASK_REPEATS = 3


def make_row_group(seed: int) -> "pyarrow.Table":
    import pyarrow

    X, y = generate(PARQUET_WORKLOAD, ROWS_PER_GROUP, seed)
    columns = {"y": y}
    for index, column in enumerate(X.T):
        columns[f"x{index}"] = column
    return pyarrow.table(columns)


def write_parquet(path: Path) -> None:
    from pyarrow.parquet import ParquetWriter

    schema = make_row_group(seed=0).schema
    n_groups = PARQUET_WORKLOAD.rows // ROWS_PER_GROUP
    with ParquetWriter(path, schema, compression="none", use_dictionary=False) as writer:
        for seed in range(n_groups):
            writer.write_table(make_row_group(seed))


def fit_parquet(path: Path) -> str:
    """Fit to the file's row groups, and describe the time and this process's peak memory."""
    from pyarrow.parquet import ParquetFile

    def read_batches() -> Iterator[tuple["pyarrow.Table", "pyarrow.ChunkedArray"]]:
        file = ParquetFile(path)
        for index in range(file.num_row_groups):
            table = file.read_row_group(index)
            yield table.drop_columns("y"), table["y"]

    task = Task(PARQUET_WORKLOAD, "cpu", threads=2)
    began = time.perf_counter()
    model = gpuboost_model(task).fit_batches(read_batches)
    seconds = time.perf_counter() - began

    peak_bytes = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # Linux counts in KiB.
    feature_bytes = PARQUET_WORKLOAD.rows * PARQUET_WORKLOAD.features * FLOAT32_BYTES
    return (
        f"{feature_bytes / 1e9:.1f} GB of features, {model.n_estimators_} rounds: "
        f"{seconds:.0f} s, and a peak of {peak_bytes / 1e9:.2f} GB for the whole process"
    )


def run_parquet() -> None:
    """The file is written by another process than the fit's, so that writing it adds nothing to the peak."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "rows.parquet"
        in_fresh_process(write_parquet, path)
        print(in_fresh_process(fit_parquet, path))


def give_each_worker_half(client: "distributed.Client", array: np.ndarray) -> "dask.array.Array":
    """A Dask array whose two halves are already in the two workers' memory."""
    import dask.array
    from distributed import wait

    middle = len(array) // 2
    halves = [array[:middle], array[middle:]]
    workers = sorted(client.nthreads())
    chunks = []
    for half, worker in zip(halves, workers, strict=True):
        future = client.scatter(half, workers=[worker])
        wait(future)
        chunks.append(dask.array.from_delayed(future, half.shape, array.dtype))
    return dask.array.concatenate(chunks)


def run_dask() -> None:
    import xgboost.dask
    from distributed import Client
    from xgboost.collective import Config

    import gpuboost.dask

    task = Task(WORKLOADS["cpu-tall"], "cpu", threads=1)
    X, y = generate(task.workload)
    with Client(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0") as client:
        features = give_each_worker_half(client, X)
        target = give_each_worker_half(client, y)

        def fit_gpuboost(trees: int = task.workload.trees) -> None:
            gpuboost.dask.fit(gpuboost_model(task, n_estimators=trees), features, target)

        def fit_xgboost(trees: int = task.workload.trees) -> None:
            data = xgboost.dask.DaskQuantileDMatrix(client, features, target, max_bin=MAX_BINS)
            tracker = Config(tracker_host_ip="127.0.0.1")
            xgboost.dask.train(client, xgboost_parameters(task), data, trees, coll_cfg=tracker)

        fit_gpuboost(WARM_UP_TREES)
        fit_xgboost(WARM_UP_TREES)
        runs_by_library: dict[str, list[float]] = {"gpuboost": [], "xgboost": []}
        for _ in range(DASK_REPEATS):
            runs_by_library["gpuboost"].append(seconds_of(fit_gpuboost))
            runs_by_library["xgboost"].append(seconds_of(fit_xgboost))
        for library, runs in runs_by_library.items():
            print(f"{library}: {median(runs):.2f} s ({min(runs):.2f} to {max(runs):.2f})")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.beyond_memory", description=__doc__)
    parser.add_argument("which", choices=["parquet", "dask"])
    if parser.parse_args().which == "parquet":
        run_parquet()
    else:
        run_dask()


if __name__ == "__main__":
    main()
