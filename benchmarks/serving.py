"""Time prediction on the CPU beside LightGBM and hessboost: one row, batches, and a fresh process's first answer.

    python -m benchmarks.serving [rows] [batches] [start]

Each library predicts with a model of its own, fitted to the same rows with matched settings, and the libraries take
turns. gpuboost predicts under its default `device` and `kernels`. Where it gets labels, the peers get an array of
their codes, unless the case says otherwise.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import joblib
import numpy as np
import pandas as pd

from benchmarks.peers import Predict, Task, fit_hessboost, fit_lightgbm, gpuboost_model
from benchmarks.report import markdown_row
from benchmarks.timing import medians_in_turn
from benchmarks.workloads import CPU_DENSE, WORKLOADS, Workload, generate
from gpuboost import BoostingClassifier

REFERENCE = Workload(rows=30_000, features=57, classes=0, trees=300, depth=6)
LARGE = replace(REFERENCE, rows=5000, trees=2000, depth=8)
DEEP = Workload(rows=100_000, features=28, classes=0, trees=50, depth=10)
MANY_LEAVES = replace(DEEP, trees=30, depth=0, leaves=1023)
TEXT = replace(WORKLOADS["cpu-text"], rows=5000)
MOST_TRAINING_ROWS = 20_000  # of a standard workload. That is enough to fill its trees.
LABELS = replace(WORKLOADS["cpu-labels"], rows=MOST_TRAINING_ROWS)
BATCH_ROWS = 230_000
MOST_BATCH_CELLS = 25_000_000
MISSING_SHARE = 0.1
N_REQUESTS = 200  # different rows, which one run asks for in turn
REPEATS = 7

GPUBOOST_SERVICE = "import gpuboost; gpuboost.load({path!r}).predict({rows})"
LIGHTGBM_SERVICE = "import lightgbm; lightgbm.Booster(model_file={path!r}).predict({rows})"


class Case(NamedTuple):
    """The same work for gpuboost and for a peer."""

    name: str
    own_work: Callable[[], object]
    peer_work: Callable[[], object]
    n_calls: int = 1  # that a piece of work makes


def task_of(workload: Workload) -> Task:
    return Task(workload, "cpu", joblib.cpu_count(only_physical_cores=True))


def fit_own(workload: Workload, X: Any, y: np.ndarray) -> Predict:
    model = gpuboost_model(task_of(workload)).fit(X, y).set_params(device="auto", kernels="auto", n_jobs=None)
    return model.predict_proba if workload.classes else model.predict


def with_gaps(X: np.ndarray) -> np.ndarray:
    is_missing = np.random.default_rng(0).random(X.shape, np.float32) < MISSING_SHARE
    return np.where(is_missing, np.nan, X)


def as_codes(frame: pd.DataFrame, dtype: type) -> np.ndarray:
    """An array with codes in place of labels, which is the fastest form that the peers take."""
    codes = frame.apply(lambda column: column.cat.codes if column.dtype == "category" else column)
    return np.ascontiguousarray(codes.to_numpy(dtype))


def ask_in_turn(predict: Predict, requests: list[Any]) -> None:
    for request in requests:
        predict(request)


def single_rows(X: Any) -> list[Any]:
    return [X[row : row + 1] for row in range(N_REQUESTS)]


def row_case(name: str, own: Predict, requests: list[Any], peer: Predict, peer_requests: list[Any]) -> Case:
    return Case(name, partial(ask_in_turn, own, requests), partial(ask_in_turn, peer, peer_requests), N_REQUESTS)


def array_row_cases() -> Iterator[Case]:
    workloads = {
        "300 trees of depth 6, 57 columns": REFERENCE,
        "10 trees": replace(REFERENCE, trees=10),
        "2,000 trees of depth 8": LARGE,
        "Two classes, `predict_proba`": replace(REFERENCE, classes=2),
        "Seven classes, `predict_proba`": replace(REFERENCE, classes=7, trees=30),
        "Sparse text, 50,000 columns": TEXT,
    }
    for name, workload in workloads.items():
        X, y = generate(workload)
        own = fit_own(workload, X, y)
        peer = fit_lightgbm(task_of(workload), X, y)
        forms = {name: X}
        if workload == REFERENCE:
            forms |= {"The same as float64": X.astype(np.float64), "The same with missing values": with_gaps(X)}
        for title, form in forms.items():
            yield row_case(title, own, single_rows(form), peer, single_rows(form))


def labelled_row_cases() -> Iterator[Case]:
    numbers, target = generate(REFERENCE)
    wide = pd.DataFrame(numbers).add_prefix("x")
    for name in wide.columns[5::7]:
        wide[name] = wide[name].map("label {:.0f}".format).astype("category")
    flights, is_late = generate(LABELS)
    by_default = BoostingClassifier(verbose=False).fit(flights, is_late)
    like_default = replace(LABELS, trees=by_default.n_estimators_, depth=by_default.parameters_["max_depth"])

    for title, own, workload, frame, y in [
        ("57 columns, 8 of labels", fit_own(REFERENCE, wide, target), REFERENCE, wide, target),
        ("A default fit to `cpu-labels`", by_default.predict_proba, like_default, flights, is_late),
    ]:
        peer = fit_lightgbm(task_of(workload), frame, y)
        peer_rows = single_rows(as_codes(frame, np.float64))
        records = frame[:N_REQUESTS].to_dict("records")
        yield row_case(f"{title}: a dict", own, records, peer, peer_rows)
        yield row_case(f"{title}: a list of one dict", own, [[record] for record in records], peer, peer_rows)
        yield row_case(f"{title}: a pandas frame, for both", own, single_rows(frame), peer, single_rows(frame))


def row_cases() -> Iterator[Case]:
    yield from array_row_cases()
    yield from labelled_row_cases()


def batch_case(name: str, workload: Workload, change: Callable[[Any], Any] = lambda X: X) -> Case:
    X, y = generate(workload)
    X = change(X)
    n_rows = min(BATCH_ROWS, MOST_BATCH_CELLS // workload.values_per_row)
    batch = change(generate(workload, n_rows, seed=1)[0])
    return Case(name, partial(fit_own(workload, X, y), batch), partial(fit_hessboost(task_of(workload), X, y), batch))


def labelled_batch_case() -> Case:
    X, y = generate(LABELS)
    batch, _ = generate(LABELS, BATCH_ROWS, seed=1)
    peer_work = partial(fit_hessboost(task_of(LABELS), X, y), as_codes(batch, np.float32))
    return Case("`cpu-labels`, as a pandas frame", partial(fit_own(LABELS, X, y), batch), peer_work)


def batch_cases() -> Iterator[Case]:
    yield batch_case("300 trees of depth 6, 57 columns", REFERENCE)
    yield batch_case("The same as float64", REFERENCE, lambda X: X.astype(np.float64))
    yield batch_case("The same with missing values", REFERENCE, with_gaps)
    yield batch_case("50 trees of depth 10", DEEP)
    yield batch_case("30 trees of 1,023 leaves", MANY_LEAVES)
    yield batch_case("Sparse text, 50,000 columns", TEXT)
    yield labelled_batch_case()
    for name in CPU_DENSE:
        workload = WORKLOADS[name]
        yield batch_case(f"`{name}`", replace(workload, rows=min(workload.rows, MOST_TRAINING_ROWS)))


def run_service(code: str) -> None:
    with tempfile.TemporaryDirectory() as empty_cache:
        subprocess.run([sys.executable, "-c", code], env=os.environ | {"NUMBA_CACHE_DIR": empty_cache}, check=True)


def start_cases(folder: Path) -> Iterator[Case]:
    for name, workload in {"300 trees of depth 6": REFERENCE, "2,000 trees of depth 8": LARGE}.items():
        X, y = generate(workload)
        own_path = str(folder / f"{workload.trees}.gpuboost")
        peer_path = str(folder / f"{workload.trees}.txt")
        fit_own(workload, X, y).__self__.save(own_path)
        fit_lightgbm(task_of(workload), X, y).__self__.save_model(peer_path)
        for title, n_rows in {"one row": 1, "1,000 rows": 1000}.items():
            rows = f"{json.dumps(X[:1].tolist())} * {n_rows}"
            own_service = partial(run_service, GPUBOOST_SERVICE.format(path=own_path, rows=rows))
            peer_service = partial(run_service, LIGHTGBM_SERVICE.format(path=peer_path, rows=rows))
            yield Case(f"{name}, {title}", own_service, peer_service)


def print_table(title: str, peer: str, cases: Iterable[Case], unit: str, repeats: int = REPEATS) -> None:
    units_per_second, digits = {"μs": (1e6, 0), "ms": (1e3, 0), "s": (1, 2)}[unit]
    print(markdown_row([title, f"gpuboost, {unit}", f"{peer}, {unit}", "Ratio"]))
    print("|---|---|---|---|")
    for case in cases:
        works = [case.own_work, case.peer_work]
        medians_in_turn(works, repeats=1)  # This prepares the models.
        own_seconds, peer_seconds = medians_in_turn(works, repeats)
        times = [f"{each * units_per_second / case.n_calls:,.{digits}f}" for each in (own_seconds, peer_seconds)]
        print(markdown_row([case.name, *times, f"{own_seconds / peer_seconds:.2f}"]), flush=True)
    print()


def main() -> None:
    all_parts = ["rows", "batches", "start"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="part", help=f"any of {', '.join(all_parts)}; by default all")
    parts = parser.parse_args().parts or all_parts
    if not set(parts) <= set(all_parts):
        parser.error(f"the parts are {', '.join(all_parts)}")
    if "rows" in parts:
        print_table("One row", "LightGBM", row_cases(), "μs")
    if "batches" in parts:
        print_table("A batch", "hessboost", batch_cases(), "ms")
    if "start" in parts:
        with tempfile.TemporaryDirectory() as folder:
            print_table("A fresh process", "LightGBM", start_cases(Path(folder)), "s", repeats=3)


if __name__ == "__main__":
    main()
