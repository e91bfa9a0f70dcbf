"""Every CUDA kernel keeps CUDA's rules on races, bounds and alignment. standin/native/checker.c states them."""

import re
from importlib.resources import files

import cupy
import numpy as np
import pytest

from benchmarks import shards
from gpuboost.kernels.cuda.launch import DECLARATION
from gpuboost.kernels.cuda.source import OPTIONS
from tests.cases import CASES, changed_kernel
from tests.standin.modules import KernelError
from tests.support import KERNEL_SETS, make_data, regressor
from tests.test_batches import cut
from tests.test_sparse import make_table, sparse_on_gpu

N_INTERACTION_ROWS = 3


@pytest.fixture
def checker(machine, no_self_check, monkeypatch):
    """Kernels are checked, and each array is an allocation of its own, so that its bounds are exact."""
    monkeypatch.setattr(machine, "checks_accesses", True)
    with cupy.cuda.using_allocator(cupy.cuda.memory._malloc):
        yield machine


def run_case(case, monkeypatch):
    """Fit, predict and explain on the GPU, and compare all that with the CPU."""
    case.apply_limits(monkeypatch)
    model = case.fit(**KERNEL_SETS["cuda"])
    assert model.fingerprint_ == case.fit().fingerprint_
    rows = case.data()[0][:200]
    if case.is_sparse_input:
        rows = rows.toarray()
    on_gpu = cupy.asarray(rows.T.copy()).T
    assert model.apply(on_gpu).get().tobytes() == model.apply(rows).tobytes()
    assert model.shap_values(on_gpu).get().tobytes() == model.shap_values(rows).tobytes()
    few = slice(N_INTERACTION_ROWS)
    interactions = model.shap_interaction_values(rows[few])
    assert model.shap_interaction_values(on_gpu[few]).get().tobytes() == interactions.tobytes()


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_kernels_keep_the_rules(case, checker, monkeypatch):
    run_case(case, monkeypatch)
    assert checker.launched["build_histograms"] + checker.launched["build_entry_histograms"] > 0


def test_sparse_rows_keep_the_rules(checker):
    """Some rows have no entries, and the last one's search ends beyond all of them."""
    X, y = make_table()
    X[-1] = np.eye(1, X.shape[1])
    model = regressor(n_estimators=2, max_depth=3).fit(X, y)
    assert model.apply(sparse_on_gpu(X)).get().tobytes() == model.apply(X).tobytes()
    assert model.shap_values(sparse_on_gpu(X)).get().tobytes() == model.shap_values(X).tobytes()
    assert model.strongest_interactions(sparse_on_gpu(X)) == model.strongest_interactions(X)
    assert [checker.launched[kernel] for kernel in ("add_trees", "add_credits", "add_interactions")] == [1, 1, 1]


def run_shards():
    """A distributed fit on two GPUs."""
    X, y = make_data(100, 3)
    model = regressor(loss="huber", n_estimators=1, max_depth=3, max_features_per_tree=0.7)
    workers = [{"device": "cuda:0"}, {"device": "cuda:1"}]
    fitted = shards.fit_on_threads(model, cut((X, y), [30]), [], [0, 1], workers, shards.DeviceCommunicator)
    assert [each.fingerprint_ for each in fitted] == [model.fit(X, y).fingerprint_] * 2


def test_workers_keep_the_rules(checker, monkeypatch):
    fit_shard = shards.fit_shard

    def fit_with_exact_bounds(*arguments):
        with cupy.cuda.using_allocator(cupy.cuda.memory._malloc):  # The fixture's holds only for its own thread.
            return fit_shard(*arguments)

    monkeypatch.setattr(shards, "fit_shard", fit_with_exact_bounds)
    run_shards()
    assert checker.launched["unpack_lines"] > 0


def fit_columns_of_many_types():
    """The rows and the columns each end within a patch."""
    X, y = make_data(150, 35)
    types = ["f4", "i1", "?", "u2", "f8", "i8", "i4"]
    columns = {f"x{index}": (column * 50 + 100).astype(types[index % 7]) for index, column in enumerate(X.T)}
    model = regressor(n_estimators=1, max_depth=2, max_bins=16, early_stopping=True)
    assert model.fit(columns, y).fingerprint_ == model.set_params(device="cuda").fit(columns, y).fingerprint_


def test_columns_of_many_types_keep_the_rules(checker):
    fit_columns_of_many_types()
    assert checker.launched["read_stored"] > 0
    assert checker.launched["read_quantiles"] > 0


def test_the_cases_reach_every_kernel(machine, no_self_check):
    run_shards()
    sorting_cases = ("ranking", "survival", "AUC of several classes")
    growing_cases = ("refitted and constrained", "classes in two turns", "a forest whose last round is not full")
    for name in (*growing_cases, "sparse input, in folds", *sorting_cases):
        with pytest.MonkeyPatch.context() as patch:
            run_case(CASES[name], patch)
    fit_columns_of_many_types()
    paths = [path for path in files("gpuboost.kernels.cuda").iterdir() if path.name.endswith(".cu")]
    declared = {name for path in paths for name, _ in DECLARATION.findall(path.read_text(encoding="ascii"))}
    assert declared - set(machine.launched) == set()


MISTAKES = {
    "removed barrier": (
        "histogram",
        "__syncthreads();\n    flush_lone_features(",
        "flush_lone_features(",
        r"build_histograms: .* at \w+\.cu:\d+ races with .* at \w+\.cu:\d+ by another thread",
    ),
    "plain cursor": (
        "routing",
        "block_counts[task] = atomicAdd(cursors + task, block_counts[task]);",
        "block_counts[task] = (cursors[task] += block_counts[task]) - block_counts[task];",
        r"route_rows: the load at routing\.cu:\d+ races with the store at routing\.cu:\d+ by another block",
    ),
    "plain load beside atomics": (
        "binning",
        "(const volatile Cell*)cell",
        "cell",
        r"collect_distinct: .*atomic update at binning\.cu",
    ),
}


@pytest.mark.parametrize(("file", "old", "new", "message"), MISTAKES.values(), ids=MISTAKES)
def test_mistake_in_a_kernel_is_caught(file, old, new, message, checker, monkeypatch):
    with changed_kernel(file, old, new), pytest.raises(KernelError, match=message):
        run_case(CASES["outliers, in several blocks"], monkeypatch)


# Each body runs in two blocks of 64 threads. `cells` has 128 entries, and `tile` has 64.
BODIES = {
    "cells[own] = 1;": None,
    "atomicAdd(cells, 1);": None,
    "tile[thread] = 1; __syncthreads(); cells[own] = tile[63 - thread];": None,
    "cells[own] = 1; __syncthreads(); tile[thread] = cells[own ^ 1];": None,
    "cells[own + 1] = 1;": "out of bounds",
    "cells[own - 1] = 1;": "out of bounds",
    "tile[thread + 1] = 1;": "out of bounds",
    "if (own == 0) *(long long*)(cells + 1) = 1;": "misaligned",
    "cells[thread] = 1;": "by another block",
    "cells[own] = 1; __syncthreads(); tile[thread] = cells[own ^ 64];": "by another block",
    "tile[thread] = 1; cells[own] = tile[63 - thread];": "no barrier between",
    "tile[thread] = __shfl_up_sync(~0u, own, 1); cells[own] = tile[__shfl_up_sync(~0u, thread, 1)];": "no barrier",
    "if (own == 5) cells[0] = 1; else atomicAdd(cells, 1);": "races with",
    "cells[own] = __ldg(cells + own) + 1;": "in the same launch",
    "if (thread < 32) __syncthreads();": "not all threads reach the barrier",
    "if (thread != 3) cells[own] = __shfl_sync(~0u, own, 0);": "never reach a shuffle",
}
KERNEL = """
extern "C" __global__ void rule_{number}(int* cells) {{
  extern __shared__ int tile[];
  const int thread = threadIdx.x, own = blockIdx.x * blockDim.x + thread;
  {body}
}}"""


@pytest.mark.parametrize(("number", "message"), list(enumerate(BODIES.values())), ids=BODIES)
def test_each_rule_of_the_checker(number, message, checker):
    code = "".join(KERNEL.format(number=index, body=body) for index, body in enumerate(BODIES))
    kernel = cupy.RawModule(code=code, options=OPTIONS).get_function(f"rule_{number}")
    cells = cupy.zeros(128, np.int32)
    kernel((2,), (64,), (cells,), shared_mem=64 * 4)
    if message is None:
        assert cells.get().sum() == 128
    else:
        with pytest.raises(KernelError, match=re.escape(message)):
            cells.get()
