"""Which kernel set does a piece of work. All give the same bytes, so only speed is at stake."""

import os
import threading
import warnings

from gpuboost.array_types import Array
from gpuboost.engine.self_check import Fault, Variant, check_gpu
from gpuboost.kernels import cuda, loading
from gpuboost.kernels.arrays import cuda_index
from gpuboost.kernels.portable import PortableKernels
from gpuboost.kernels.protocol import Kernels

NO_GPU = Fault("no NVIDIA driver with a visible GPU was found")
FORKED = Fault("CUDA cannot be used in a child forked after its parent used it; start workers with 'spawn'")

# Loading Numba takes about this long, so small jobs run on the portable kernels until they have cost as much.
NUMBA_START_SECONDS = 1.0
# A host batch goes to the GPU if the portable kernels would take this long, and so Numba's some milliseconds.
GPU_BATCH_SECONDS = 2.0


class Process:
    """What this process has found out."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.gpu_faults: dict[int, Fault] = {}  # those that will not pass, by the GPU's number
        self.passed_checks: dict[int, set[Variant]] = {}
        self.reported_gpus: set[int] = set()
        self.driver: int | None = None
        self.asked_driver = self.forked = False
        self.portable_seconds = 0.0

    def after_fork(self) -> None:
        self.lock, self.forked = threading.RLock(), self.driver is not None


process = Process()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: process.after_fork())


def check_once(index: int, variant: Variant | None, driver_version: int) -> Fault | None:
    if index in process.gpu_faults:
        return process.gpu_faults[index]
    passed = process.passed_checks.setdefault(index, set())
    if variant is None:
        variant = next(iter(passed), Variant())
    if variant in passed:
        return None
    fault = check_gpu(index, variant, driver_version)
    if fault is None:
        passed.add(variant)
    elif not fault.may_pass:
        process.gpu_faults[index] = fault
    return fault


def find_gpu(index: int | None, variant: Variant | None = None) -> tuple[int, Fault | None]:
    """The GPU's number, and why it cannot be used, if so. Without a variant, a check of any will do."""
    with process.lock:
        if not process.asked_driver:
            process.driver, process.asked_driver = cuda.driver_version(), True
        if process.driver is None or process.forked:
            return index or 0, FORKED if process.forked else NO_GPU
        index = loading.current_gpu() if index is None else index
        return index, check_once(index, variant, process.driver)


def working_gpu(index: int | None, variant: Variant | None = None) -> int | None:
    """The GPU's number if it works. Warns about one that is there but does not: once, unless the fault may pass."""
    index, fault = find_gpu(index, variant)
    if fault is None:
        return index
    if fault not in (NO_GPU, FORKED) and index not in process.reported_gpus:
        if not fault.may_pass:
            process.reported_gpus.add(index)
        warnings.warn(f"gpuboost is using the CPU, because cuda:{index} is unusable: {fault}", RuntimeWarning, 2)
    return None


def cpu_kernels(kernels: str, n_jobs: int | None, portable_seconds: float) -> Kernels:
    if kernels == "auto":
        process.portable_seconds += portable_seconds
        is_tiny = process.portable_seconds < NUMBA_START_SECONDS and not loading.numba_is_loaded()
        if is_tiny or not loading.has_numba():
            return loading.numpy_kernels(n_jobs)
    return loading.numba_kernels(n_jobs)


def named_gpu(device: str, array: Array) -> int | None:
    return int(device[5:]) if device.startswith("cuda:") else cuda_index(array)


def training_kernels(
    device: str, kernels: str, n_jobs: int | None, array: Array, portable_seconds: float, variant: Variant
) -> Kernels:
    """`array` is of the input's library and device; `portable_seconds` estimates the work."""
    index = None
    if device.startswith("cuda"):
        index, fault = find_gpu(named_gpu(device, array), variant if kernels != "portable" else None)
        if fault:
            raise RuntimeError(f"device={device!r} cannot be used: {fault.reason}.") from fault.cause
    if kernels == "portable":
        if device == "auto" or index == cuda_index(array):
            return PortableKernels(array, n_jobs)
        return loading.numpy_kernels(n_jobs) if index is None else loading.cupy_kernels(index)
    if device == "auto":
        index = working_gpu(cuda_index(array), variant)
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
