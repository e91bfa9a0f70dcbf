"""Which kernel set does a piece of work. All give the same bytes, so only speed is at stake."""

import os
import threading
import warnings

import numpy as np

from gpuboost.data.columns import CATEGORY, NUMBER
from gpuboost.data.matrix import ArrayMatrix
from gpuboost.data.pieces import Pieces
from gpuboost.data.schema import Schema
from gpuboost.engine.booster import Booster
from gpuboost.engine.metrics import LOSS
from gpuboost.engine.plan import Parameters
from gpuboost.engine.problem import Binning, Dataset, Problem
from gpuboost.exact import Array
from gpuboost.exact.hashing import combine
from gpuboost.kernels import cuda, loading
from gpuboost.kernels.arrays import cuda_index, to_host
from gpuboost.kernels.portable import PortableKernels
from gpuboost.kernels.protocol import Kernels
from gpuboost.losses.classification import Logistic

NO_GPU = "no NVIDIA driver with a visible GPU was found"
FORKED = "CUDA cannot be used in a child forked after its parent used it; start workers with 'spawn'"

# Loading Numba takes about this long, so small jobs run on the portable kernels until they have cost as much.
NUMBA_START_SECONDS = 1.0
# A host batch goes to the GPU if the portable kernels would take this long, and so Numba's some milliseconds.
GPU_BATCH_SECONDS = 2.0


class Process:
    """What this process has found out."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.gpu_faults: dict[int, str | None] = {}
        self.driver: int | None = None
        self.asked_driver = self.forked = self.warned = False
        self.portable_seconds = 0.0

    def after_fork(self) -> None:
        self.lock, self.forked = threading.RLock(), self.driver is not None


process = Process()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: process.after_fork())


def tiny_fit(kernels: Kernels) -> bytes:
    """A fit and a prediction with missing values, subnormals, ties, categories and sampling."""
    noise = combine(np.arange(600)[:, None], np.arange(6)) / 2.0**32
    features = np.where(noise > 0.95, np.nan, noise * [1, 4, 1e-37, 1, 1, 0]).astype(np.float32)
    features[:, 3], features[:, [1, 4]] = features[:, 0], np.rint(features[:, [1, 4]])
    target = (noise[:, 0] + noise[:, 1] * noise[:, 2] > 0.7).astype(np.float64)
    matrix = ArrayMatrix(features)
    schema = Schema(None, [NUMBER, CATEGORY, *[NUMBER] * 4], {1: [0, 1, 2, 3, 4]}, 1)
    with kernels.scope():
        problem = Problem(
            kernels, Logistic(), schema, [Dataset(Pieces.whole(matrix), target, None)], Binning(32, 10.0, 0)
        )
        booster = Booster(problem, Parameters(max_leaf_nodes=6, subsample=0.8, max_features=0.8), [LOSS])
        booster.advance(2)
        forest, values = booster.result()
        scores = to_host(kernels.predict(matrix, forest.packed("float32"), forest.intercept[None, :]))
    return forest.nodes.tobytes() + values.tobytes() + scores.tobytes()


def check_gpu(index: int) -> str | None:
    try:
        is_equal = tiny_fit(loading.cuda_kernels(index, 1)) == tiny_fit(loading.numpy_kernels())
    except Exception as error:  # CuPy, NVRTC and the driver each raise their own kinds
        extra = "cuda13" if (process.driver or 0) >= 13 else "cuda12"
        return f"{type(error).__name__}: {error}. gpuboost's `{extra}` extra installs all that this driver needs"
    return None if is_equal else "it failed the self-check: a tiny fit on it differs from the CPU's"


def find_gpu(index: int | None) -> tuple[int, str | None]:
    """The GPU's number, and why it cannot be used, if so."""
    with process.lock:
        if not process.asked_driver:
            process.driver, process.asked_driver = cuda.driver_version(), True
        if process.driver is None or process.forked:
            return index or 0, FORKED if process.forked else NO_GPU
        index = loading.current_gpu() if index is None else index
        if index not in process.gpu_faults:
            process.gpu_faults[index] = check_gpu(index)
        return index, process.gpu_faults[index]


def working_gpu(index: int | None) -> int | None:
    """The GPU's number if it works. Warns once about one that is there but does not."""
    index, fault = find_gpu(index)
    if fault not in (None, NO_GPU, FORKED) and not process.warned:
        process.warned = True
        warnings.warn(f"gpuboost is using the CPU, because cuda:{index} is unusable: {fault}.", RuntimeWarning, 2)
    return None if fault else index


def cpu_kernels(kernels: str, n_jobs: int | None, portable_seconds: float) -> Kernels:
    if kernels == "auto":
        process.portable_seconds += portable_seconds
        is_tiny = process.portable_seconds < NUMBA_START_SECONDS and not loading.numba_is_loaded()
        if is_tiny or not loading.has_numba():
            return loading.numpy_kernels(n_jobs)
    return loading.numba_kernels(n_jobs)


def named_gpu(device: str, array: Array) -> int | None:
    return int(device[5:]) if device.startswith("cuda:") else cuda_index(array)


def training_kernels(device: str, kernels: str, n_jobs: int | None, array: Array, portable_seconds: float) -> Kernels:
    """`array` is of the input's library and device; `portable_seconds` estimates the work."""
    index = None
    if device.startswith("cuda"):
        index, fault = find_gpu(named_gpu(device, array))
        if fault:
            raise RuntimeError(f"device={device!r} cannot be used: {fault}.")
    if kernels == "portable":
        if device == "auto" or index == cuda_index(array):
            return PortableKernels(array, n_jobs)
        return loading.numpy_kernels(n_jobs) if index is None else loading.cupy_kernels(index)
    if device == "auto":
        index = working_gpu(cuda_index(array))
    return cpu_kernels(kernels, n_jobs, portable_seconds) if index is None else loading.cuda_kernels(index, n_jobs)


def prediction_kernels(device: str, kernels: str, n_jobs: int | None, array: Array, portable_seconds: float) -> Kernels:
    """Device input stays on its device. A missing GPU is no error here."""
    if kernels == "portable":
        return PortableKernels(array, n_jobs)
    index = cuda_index(array)
    if index is not None:
        index = working_gpu(index)
    elif device != "cpu" and portable_seconds > GPU_BATCH_SECONDS:
        index = working_gpu(named_gpu(device, array))
    return cpu_kernels(kernels, n_jobs, portable_seconds) if index is None else loading.cuda_kernels(index, n_jobs)


def fit_seconds(n_rows: int, n_features: int, n_trees: int, depth: int, leaves: int) -> float:
    """Roughly what the portable kernels take on NumPy."""
    return n_trees * (min(depth, 20) * (5e-4 + 5e-9 * n_rows * (n_features + 10)) + 1e-5 * leaves * n_features)


def prediction_seconds(n_rows: int, n_trees: int) -> float:
    return 3e-4 + n_trees * (2e-6 + 1e-7 * n_rows)
