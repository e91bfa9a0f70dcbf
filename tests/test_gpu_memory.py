"""Whose memory a fit on a GPU uses, what happens when there is too little, and that it all comes back."""

import gc

import cupy
import numpy as np
import pytest

from gpuboost import BoostingRegressorCV
from gpuboost.kernels.cuda.kernels import CudaKernels
from tests.cases import Case
from tests.standin import memory
from tests.support import PLAIN, make_data, on_each_gpu_kernel_set, regressor

pytestmark = pytest.mark.usefixtures("no_self_check")

STUMP = {"n_estimators": 1, "max_depth": 1}


@pytest.fixture
def leave_free(machine, monkeypatch):
    """A function that shrinks the card until it has so many bytes free."""
    return lambda n_bytes: monkeypatch.setattr(machine, "device_bytes", memory.bytes_in_use[0] + n_bytes)


@pytest.fixture
def small_buffers(monkeypatch):
    """So that the bins of a small table are most of a fit's memory."""
    monkeypatch.setattr(CudaKernels, "limits", CudaKernels.limits._replace(block_cells=4096, pool_bytes=800_000))


def test_host_features_that_do_not_fit_are_streamed(machine, leave_free, monkeypatch):
    monkeypatch.setattr(CudaKernels, "limits", CudaKernels.limits._replace(block_cells=20_000, pool_bytes=1_600_000))
    X, y = make_data(12_000, 64)
    leave_free(int(0.7 * X.nbytes))
    model = regressor(n_estimators=1, max_depth=2)
    assert model.fit(X, y).fingerprint_ == model.set_params(device="cuda").fit(X, y).fingerprint_
    assert machine.counters["bytes_to_device"] > 2 * X.nbytes  # once as the sample, and once to be binned


def test_out_of_memory_says_what_to_do_and_memory_comes_back(machine, monkeypatch):
    X, y = make_data(3000, 40)
    model = regressor(device="cuda", n_estimators=1)
    in_use = memory.bytes_in_use[0]
    with monkeypatch.context() as patch, pytest.raises(MemoryError, match=r"needs about \d+ MiB.*device='cpu'") as held:
        patch.setattr(machine, "device_bytes", in_use + 3_000_000)
        model.fit(X, y)
    assert memory.bytes_in_use[0] == in_use, held
    assert model.fit(X, y).fingerprint_ == regressor(n_estimators=1).fit(X, y).fingerprint_


@pytest.mark.parametrize("has_checkpoint", [False, True])
def test_memory_comes_back_without_the_collector(has_checkpoint, machine, fresh_process, tmp_path):
    model = regressor(device="cuda", n_estimators=1, checkpoint=tmp_path / "fit" if has_checkpoint else None)
    in_use = memory.bytes_in_use[0]
    gc.disable()
    try:
        model.fit(*make_data())
        assert memory.bytes_in_use[0] == in_use
    finally:
        gc.enable()


@on_each_gpu_kernel_set
def test_fit_takes_its_memory_from_the_callers_allocator(kernel_set, leave_free):
    """As with RMM, the caller's pool has taken all of the card."""
    X, y = make_data()
    pool = cupy.cuda.MemoryPool()
    pool.malloc(50_000_000)
    leave_free(0)
    with cupy.cuda.using_allocator(pool.malloc):
        model = regressor(**kernel_set).fit(X, y)
    assert model.fingerprint_ == regressor().fit(X, y).fingerprint_
    assert pool.free_bytes() == pool.total_bytes() >= 50_000_000


def test_shortage_without_a_pool_is_a_memory_error(leave_free):
    leave_free(100_000)
    with cupy.cuda.using_allocator(cupy.cuda.memory._malloc), pytest.raises(MemoryError, match="cuda:0 ran out"):
        regressor(device="cuda").fit(*make_data())


@pytest.mark.parametrize("error", [MemoryError("std::bad_alloc: out_of_memory"), RuntimeError("CUDA out of memory.")])
def test_shortage_in_the_words_of_rmm_or_torch_is_explained(error):
    def allocate(n_bytes):
        raise error

    with cupy.cuda.using_allocator(allocate), pytest.raises(MemoryError, match=r"cuda:0 ran out.*device='cpu'"):
        regressor(device="cuda").fit(*make_data())


def test_bins_that_do_not_fit_are_read_from_the_host(small_buffers, leave_free):
    X, y = make_data(30_000, 32, dtype=np.float32)
    batches = [(X[:10_000], y[:10_000]), (X[10_000:], y[10_000:])]
    leave_free(2_200_000)  # The bins alone are 1.9 MB.
    with pytest.warns(RuntimeWarning, match="read them from host memory") as caught:
        model = regressor(device="cuda", **STUMP).fit_batches(batches)
    assert len(caught) == 1
    assert model.fingerprint_ == regressor(**STUMP).fit(X, y).fingerprint_


def test_entries_that_do_not_fit_are_read_from_the_host(small_buffers, leave_free):
    case = Case(
        parameters=STUMP | {"max_bins": 32}, n_rows=20_000, n_features=48, n_rare_columns=48, is_sparse_input=True
    )
    leave_free(1_900_000)  # The rows and the histograms are reckoned at 1.6 MB, and the entries at 0.5.
    with pytest.warns(RuntimeWarning, match="read them from host memory"):
        model = case.fit(device="cuda")
    assert model.fingerprint_ == case.fit().fingerprint_


def test_limit_of_cupys_pool_is_honoured(small_buffers):
    X, y = make_data(30_000, 32, dtype=np.float32)
    pool = cupy.get_default_memory_pool()
    gc.collect()
    pool.free_all_blocks()
    pool.set_limit(size=pool.total_bytes() + 2_200_000)
    try:
        with pytest.warns(RuntimeWarning, match="read them from host memory"):
            model = regressor(device="cuda", **STUMP).fit(X, y)
    finally:
        pool.set_limit(size=0)
    assert model.fingerprint_ == regressor(**STUMP).fit(X, y).fingerprint_


def test_room_is_reckoned_for_all_folds_together(small_buffers, leave_free):
    X, y = make_data(10_000, 32, dtype=np.float32)
    search = BoostingRegressorCV(**PLAIN | STUMP, cv=5, param_grid={})
    expected = search.fit(X, y).fingerprint_
    leave_free(X.nbytes + 6_000_000)  # One fold needs 1.8 MB, of which its bins are 0.64.
    with pytest.warns(RuntimeWarning, match="read them from host memory"):
        assert search.set_params(device="cuda").fit(X, y).fingerprint_ == expected


@pytest.mark.parametrize("bins_on_host", [False, True])
@pytest.mark.filterwarnings("ignore:The bins", "ignore:Using synchronous transfer")
def test_host_memory_that_cannot_be_pinned_is_a_memory_error(bins_on_host, machine, leave_free, monkeypatch):
    X, y = make_data(30_000, 32, dtype=np.float32)
    if bins_on_host:
        monkeypatch.setattr(CudaKernels, "limits", CudaKernels.limits._replace(block_cells=4096, pool_bytes=800_000))
        leave_free(2_200_000)
    cupy.cuda.alloc_pinned_memory(1)  # This makes CuPy release the buffers of finished copies.
    cupy.get_default_pinned_memory_pool().free_all_blocks()
    monkeypatch.setattr(machine, "pinned_bytes", memory.bytes_in_use[memory.HOST] + 700_000)
    with pytest.raises(MemoryError, match=r"cannot pin \d.\d MiB"):
        regressor(device="cuda", **STUMP).fit(X, y)
