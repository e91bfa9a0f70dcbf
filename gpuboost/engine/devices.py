"""Which kernel set does a piece of work. All give the same bytes, so only speed is at stake.

The choice goes by the work at hand, never by earlier calls. Otherwise some late call would pay for loading Numba.
"""

import os
import threading
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from gpuboost.array_types import Array
from gpuboost.engine.self_check import Fault, Variant, check_gpu
from gpuboost.kernels import cuda, loading
from gpuboost.kernels.arrays import cuda_index
from gpuboost.kernels.portable import PortableKernels
from gpuboost.kernels.protocol import Kernels

NO_GPU = Fault("no NVIDIA driver with a visible GPU was found")
FORKED = Fault("CUDA cannot be used in a child forked after its parent used it; start workers with 'spawn'")

# Loading Numba takes about half a second, which a few fits or some tens of explanations of these lengths repay.
NUMBA_START_SECONDS = 0.25  # what a fit would take on the portable kernels
NUMBA_SHAP_SECONDS = 0.02
EXPLANATION_PASSES = 50  # SHAP, or a partial dependence, costs about as much as this many predictions.
USUAL_TREE_NODES = 128  # That holds for SHAP with trees of up to about this size.
# A host batch is predicted on the GPU if the portable kernels would take this long, and so LLVM's some milliseconds.
GPU_BATCH_SECONDS = 2.0


class Placement(NamedTuple):
    """The estimators' parameters that say where work runs."""

    device: str
    kernels: str
    n_jobs: int | None


# Gives the kernel set for applying a model, from an array like the data, and the numbers of rows and of trees.
ChooseKernels = Callable[[Placement, Array, int, int], Kernels]


class Process:
    """What this process has found out."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.has_asked_driver = False
        self.driver_version: int | None = None
        self.is_forked_from_cuda = False
        self.gpu_faults: dict[int, Fault] = {}  # those that will not pass, by the GPU's number
        self.passed_checks: dict[int, set[Variant]] = {}
        self.reported_gpus: set[int] = set()

    def after_fork(self) -> None:
        self.lock = threading.RLock()  # Another thread of the parent may have held it.
        self.is_forked_from_cuda = self.driver_version is not None


process = Process()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: process.after_fork())


def check_once(index: int, variants: Sequence[Variant], driver_version: int) -> Fault | None:
    """Run the self-check for those variants that this GPU has not passed yet."""
    if index in process.gpu_faults:
        return process.gpu_faults[index]
    passed = process.passed_checks.setdefault(index, set())
    if not variants and not passed:
        variants = [Variant()]
    for variant in variants:
        fault = None if variant in passed else check_gpu(index, variant, driver_version)
        if fault is None:
            passed.add(variant)
            continue
        if not fault.may_pass:
            process.gpu_faults[index] = fault
        return fault
    return None


def find_gpu(index: int | None, variants: Sequence[Variant] = ()) -> tuple[int, Fault | None]:
    """The GPU's number, and why it cannot be used, if so.

    Without an index it is the current GPU. Without variants, a check of any one will do.
    """
    with process.lock:
        if not process.has_asked_driver:
            process.driver_version = cuda.driver_version()
            process.has_asked_driver = True
        if process.is_forked_from_cuda:
            return index or 0, FORKED
        if process.driver_version is None:
            return index or 0, NO_GPU
        if index is None:
            index = loading.current_gpu()
        return index, check_once(index, variants, process.driver_version)


def working_gpu(index: int | None, variants: Sequence[Variant] = ()) -> int | None:
    """The GPU's number if it works. Warns about one that is there but does not: once, unless the fault may pass."""
    index, fault = find_gpu(index, variants)
    if fault is None:
        return index
    if fault not in (NO_GPU, FORKED) and index not in process.reported_gpus:
        if not fault.may_pass:
            process.reported_gpus.add(index)
        warnings.warn(f"gpuboost is using the CPU, because cuda:{index} is unusable: {fault}", RuntimeWarning, 2)
    return None


def cpu_kernels(placement: Placement, is_worth_numba: bool) -> Kernels:
    if placement.kernels == "auto" and not (is_worth_numba and loading.has_numba()):
        return loading.numpy_kernels(placement.n_jobs)
    return loading.numba_kernels(placement.n_jobs)


def named_gpu(device: str, data_like: Array) -> int | None:
    """The GPU that `device` names, else the one that holds the data, else None."""
    _, _, number = device.partition(":")
    return int(number) if number else cuda_index(data_like)


def require_gpu(device: str, data_like: Array, variants: Sequence[Variant]) -> int:
    index, fault = find_gpu(named_gpu(device, data_like), variants)
    if fault is not None:
        raise RuntimeError(f"device={device!r} cannot be used: {fault.reason}.") from fault.cause
    return index


def require_sparse_kernels(index: int, variants: Sequence[Variant]) -> None:
    """Only binning shows that a fit needs these, and by then its rows may be on the GPU. So a fault ends the fit."""
    _, fault = find_gpu(index, [variant._replace(has_entries=True) for variant in variants])
    if fault is not None:
        raise RuntimeError(
            f"cuda:{index} cannot train on sparse features: {fault.reason}. Set device='cpu' for the same model."
        ) from fault.cause


def portable_training_kernels(placement: Placement, data_like: Array) -> Kernels:
    """They work in the data's own library if that is on the device asked for, and else in NumPy or CuPy."""
    index = require_gpu(placement.device, data_like, ()) if placement.device.startswith("cuda") else None
    if placement.device == "auto" or index == cuda_index(data_like):
        return PortableKernels(data_like, placement.n_jobs)
    if index is None:
        return loading.numpy_kernels(placement.n_jobs)
    return loading.cupy_kernels(index)


def training_kernels(
    placement: Placement, data_like: Array, portable_seconds: float, variants: Sequence[Variant]
) -> Kernels:
    """`data_like` is of the features' library and device, and `portable_seconds` estimates the work."""
    if placement.kernels == "portable":
        return portable_training_kernels(placement, data_like)
    index = None
    if placement.device == "auto":
        index = working_gpu(cuda_index(data_like), variants)
    elif placement.device != "cpu":
        index = require_gpu(placement.device, data_like, variants)
    if index is None:
        return cpu_kernels(placement, is_worth_numba=portable_seconds >= NUMBA_START_SECONDS)
    return loading.cuda_kernels(index, placement.n_jobs, partial(require_sparse_kernels, index, variants))


def predicting_gpu(placement: Placement, data_like: Array, portable_seconds: float) -> int | None:
    """Device input stays on its device, and long work on host input moves to a GPU. A missing one is no error here."""
    index = cuda_index(data_like)
    if index is not None:
        return working_gpu(index)
    if placement.device != "cpu" and portable_seconds > GPU_BATCH_SECONDS:
        return working_gpu(named_gpu(placement.device, data_like))
    return None


def prediction_kernels(placement: Placement, data_like: Array, n_rows: int, n_trees: int) -> Kernels:
    """On a CPU they start so fast that even one row is worth them."""
    if placement.kernels == "portable":
        return PortableKernels(data_like, placement.n_jobs)
    index = predicting_gpu(placement, data_like, prediction_seconds(n_rows, n_trees))
    if index is not None:
        return loading.cuda_kernels(index, placement.n_jobs)
    if placement.kernels == "auto" and not loading.has_llvm():
        return loading.numpy_kernels(placement.n_jobs)
    return loading.llvm_kernels(placement.n_jobs)


def dependence_kernels(placement: Placement, data_like: Array, n_rows: int, n_trees: int) -> Kernels:
    return prediction_kernels(placement, data_like, EXPLANATION_PASSES * n_rows, n_trees)


def shap_kernels(placement: Placement, data_like: Array, n_rows: int, n_trees: int, n_nodes: int = 0) -> Kernels:
    """A row visits every node of the trees, so a large tree counts as several."""
    if placement.kernels == "portable":
        return PortableKernels(data_like, placement.n_jobs)
    n_usual_trees = max(n_trees, n_nodes // USUAL_TREE_NODES)
    portable_seconds = EXPLANATION_PASSES * prediction_seconds(n_rows, n_usual_trees)
    index = predicting_gpu(placement, data_like, portable_seconds)
    if index is not None:
        return loading.cuda_kernels(index, placement.n_jobs)
    return cpu_kernels(placement, is_worth_numba=portable_seconds >= NUMBA_SHAP_SECONDS)


def encoding_kernels(placement: Placement, data_like: Array, n_rows: int, n_trees: int) -> Kernels:
    """For rows that go through no tree."""
    return prediction_kernels(placement, data_like, 0, 0)


# These two are rough estimates of what the portable kernels take on NumPy.


def fit_seconds(n_rows: int, n_features: int, n_trees: int, depth: int, leaves: int) -> float:
    seconds_per_level = 5e-4 + 5e-9 * n_rows * (n_features + 10)
    search_seconds = 1e-5 * leaves * n_features
    return n_trees * (min(depth, 20) * seconds_per_level + search_seconds)


def prediction_seconds(n_rows: int, n_trees: int) -> float:
    return 3e-4 + n_trees * (2e-6 + 1e-7 * n_rows)
