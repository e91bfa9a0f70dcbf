"""The benchmarks' data has the structure that it claims, and their summaries say what was measured."""

from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

from benchmarks import measuring, report
from benchmarks.peers import LIBRARIES, Library, Task
from benchmarks.timing import timing_of
from benchmarks.workloads import CPU_SHAPES, GPU_SHAPES, WIDE_SPARSE, WORKLOADS, Form, generate

N_ROWS = 400
TYPES = {Form.ARRAY: np.ndarray, Form.FRAME: pd.DataFrame, Form.SPARSE: scipy.sparse.csr_matrix}


@pytest.mark.parametrize("name", CPU_SHAPES + GPU_SHAPES)
def test_each_shape_has_its_size_and_form_and_follows_its_seed(name):
    workload = WORKLOADS[name]
    X, y = generate(workload, N_ROWS)
    assert type(X) is TYPES[workload.shape.form]
    assert X.shape == (N_ROWS, workload.features)
    assert np.unique(y).tolist() == list(range(workload.classes))
    assert generate(workload, N_ROWS)[1].tolist() == y.tolist()
    assert generate(workload, N_ROWS, seed=1)[1].tolist() != y.tolist()


@pytest.mark.parametrize(("name", "bounds"), [("flags", [10, 14, 52]), ("dummies", [6, 22, 25, 128])])
def test_flags_come_in_groups_with_one_set_in_each(name, bounds):
    X, _ = generate(WORKLOADS[name], N_ROWS)
    assert X.flags.f_contiguous
    for group in np.split(X, bounds, axis=1)[1:-1]:
        assert (np.count_nonzero(group, axis=1) == 1).all()


@pytest.mark.parametrize("workload", [WORKLOADS["one-hot"], WIDE_SPARSE], ids=["one-hot", "wide"])
def test_one_hot_rows_have_equally_many_ones(workload):
    X, _ = generate(workload, N_ROWS)
    assert X.shape == (N_ROWS, workload.features)
    assert X.has_canonical_format
    assert (X.data == 1).all()
    assert (np.diff(X.indptr) == workload.values_per_row).all()


def test_fits_take_turns_and_a_failure_spares_the_others(monkeypatch, tmp_path):
    fits = []

    def library(name, n_good_fits):
        def fit(task, X, y):
            fits.append(name)
            if fits.count(name) > n_good_fits:
                raise ValueError("broken")
            return lambda rows: np.full(len(rows), 0.5)

        return Library(name, fit, default_on=())

    monkeypatch.setitem(LIBRARIES, "a", library("a", n_good_fits=2))
    monkeypatch.setitem(LIBRARIES, "b", library("b", n_good_fits=4))
    monkeypatch.setattr(measuring, "fresh_process", PretendedProcess)
    task = Task(replace(WORKLOADS["cpu-dummies"], rows=N_ROWS), "cpu", threads=1)
    effort = measuring.Effort(repeats=3, enough_seconds=np.inf, fits_only=True)
    measuring.save_data(task.workload, tmp_path / "data", effort)

    failed, finished = measuring.measure([measuring.Entry("", name, task, tmp_path / "data") for name in "ab"], effort)
    assert "".join(fits) == "abababb"  # The first of each is its warm-up.
    assert failed["error"] == "ValueError('broken')"
    assert finished["fit_host"]["runs"] == 3
    assert finished["loss"] == pytest.approx(np.log(2))
    assert "predict_host" not in finished


class PretendedProcess(ExitStack):
    """Runs each call at once, with a measurement of its own."""

    measurement = None

    def submit(self, function, *arguments):
        call = Future()
        measuring.measurement = self.measurement
        try:
            call.set_result(function(*arguments))
        except ValueError as error:
            call.set_exception(error)
        self.measurement = measuring.measurement
        return call


def test_summary_compares_each_family_with_its_best_peers():
    seconds_and_megabytes = {
        ("cpu-tall", "gpuboost"): (1, 30),
        ("cpu-tall", "portable"): (0.5, 5),
        ("cpu-tall", "xgboost"): (3, 10),
        ("cpu-tall", "lightgbm"): (2, 20),
        ("cpu-text", "gpuboost"): (1, 10),
        ("cpu-text", "lightgbm"): (9, 40),
        ("cpu-flags", "gpuboost"): (2, 10),
        ("cpu-flags", "lightgbm"): (2, 10),
    }
    results = [{"workload": "cpu-text", "library": "xgboost", "error": "broken"}]
    for (workload, library), (seconds, megabytes) in seconds_and_megabytes.items():
        measured = {"fit_host": timing_of([seconds]), "host_bytes": megabytes * 10**6}
        results.append({"workload": workload, "library": library} | measured)

    assert report.summary(results).splitlines()[1:] == [
        "shapes, the fastest peer's fit over ours: geometric mean 3.00 (cpu-text 9.00, cpu-flags 1.00)",
        "shapes, our memory over the leanest peer's: geometric mean 0.50 (cpu-text 0.25, cpu-flags 1.00)",
        "dense, the fastest peer's fit over ours: geometric mean 2.00 (cpu-tall 2.00)",
        "dense, our memory over the leanest peer's: geometric mean 3.00 (cpu-tall 3.00)",
    ]
