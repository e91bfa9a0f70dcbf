"""`parquet`: peak memory of a fit to 4 GB of features in row groups. `dask`: two workers beside XGBoost's."""

import argparse
import resource
import statistics
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

from benchmarks.peers import Task, gpuboost_model, xgboost_parameters
from benchmarks.workloads import WORKLOADS, Workload, generate

LARGE = Workload(5_000_000, 200, 2, 20, 6)
GROUP_ROWS = 25_000


def write_parquet(path: Path) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    def group(seed: int) -> Any:
        x, y = generate(LARGE, GROUP_ROWS, seed)
        return pa.table({"y": y} | {f"x{index}": column for index, column in enumerate(x.T)})

    with pq.ParquetWriter(path, group(0).schema, compression="none", use_dictionary=False) as writer:
        for seed in range(LARGE.rows // GROUP_ROWS):
            writer.write_table(group(seed))


def fit_parquet(path: Path) -> str:
    import pyarrow.parquet as pq

    def batches() -> Iterator[tuple[Any, Any]]:
        file = pq.ParquetFile(path)
        for index in range(file.num_row_groups):
            table = file.read_row_group(index)
            yield table.drop_columns("y"), table["y"]

    began = time.perf_counter()
    model = gpuboost_model(Task(LARGE, "cpu", 2)).fit_batches(batches)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return (
        f"{LARGE.rows * LARGE.features * 4 / 1e9:.1f} GB of features, {model.n_estimators_} rounds: "
        f"{time.perf_counter() - began:.0f} s, and a peak of {peak / 1e9:.2f} GB for the whole process"
    )


def parquet() -> None:
    with tempfile.TemporaryDirectory() as folder:
        for work in (write_parquet, fit_parquet):
            with ProcessPoolExecutor(1, get_context("spawn")) as process:
                report = process.submit(work, Path(folder) / "rows.parquet").result()
        print(report)


def dask() -> None:
    import dask.array as da
    import xgboost.dask
    from distributed import Client, wait
    from xgboost.collective import Config

    import gpuboost.dask

    task = Task(WORKLOADS["cpu-tall"], "cpu", 1)
    x, y = generate(task.workload)
    with Client(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0") as client:

        def place(array: Any) -> Any:
            halves = zip((array[: len(array) // 2], array[len(array) // 2 :]), sorted(client.nthreads()), strict=True)
            parts = [(client.scatter(half, workers=[worker]), half.shape) for half, worker in halves]
            wait([part for part, _ in parts])
            return da.concatenate([da.from_delayed(part, shape, array.dtype) for part, shape in parts])

        def ours(trees: int) -> Any:
            return gpuboost.dask.fit(gpuboost_model(task, n_estimators=trees), features, target)

        def theirs(trees: int) -> Any:
            data = xgboost.dask.DaskQuantileDMatrix(client, features, target, max_bin=255)
            tracker = Config(tracker_host_ip="127.0.0.1")
            return xgboost.dask.train(client, xgboost_parameters(task), data, trees, coll_cfg=tracker)

        features, target = place(x), place(y)
        seconds: dict[Any, list[float]] = {ours: [], theirs: []}
        for trees in (2, *[task.workload.trees] * 3):
            for fit, runs in seconds.items():
                began = time.perf_counter()
                fit(trees)
                runs.append(time.perf_counter() - began)
        for name, runs in zip(("gpuboost", "xgboost"), seconds.values(), strict=True):
            print(f"{name}: {statistics.median(runs[1:]):.2f} s ({min(runs[1:]):.2f} to {max(runs[1:]):.2f})")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.beyond_memory", description=__doc__)
    parser.add_argument("which", choices=["parquet", "dask"])
    {"parquet": parquet, "dask": dask}[parser.parse_args().which]()
