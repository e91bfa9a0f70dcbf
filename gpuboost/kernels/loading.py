"""Making kernel sets. Numba, llvmlite and CuPy are optional, and each is imported only when it is asked for.

None can be imported again after an import that was cut short, so Ctrl-C waits until it is over.
"""

import sys
import warnings
from collections.abc import Callable
from functools import cache

import numpy as np

from gpuboost.kernels.cuda.compiler import load_cupy
from gpuboost.kernels.interrupts import holding_signals
from gpuboost.kernels.portable import PortableKernels
from gpuboost.kernels.protocol import Kernels


@cache
def load_numba_kernels() -> Callable[[int | None], Kernels]:
    with holding_signals():
        from gpuboost.kernels.cpu import CpuKernels
    return CpuKernels


def numba_kernels(n_jobs: int | None) -> Kernels:
    return load_numba_kernels()(n_jobs)


@cache
def has_numba() -> bool:
    """Whether Numba can be imported, and compiles. If not, the first call warns."""
    try:
        with holding_signals():
            import numba
    except ImportError as error:
        reason = f"Numba cannot be imported: {error}"
    else:
        if not numba.config.DISABLE_JIT:
            return True
        reason = "NUMBA_DISABLE_JIT is set"
    warnings.warn(f"gpuboost is using its slower portable kernels, because {reason}", RuntimeWarning, stacklevel=2)
    return False


@cache
def load_llvm_kernels() -> Callable[[int | None], Kernels]:
    with holding_signals():
        from gpuboost.kernels.llvm.kernels import LlvmKernels
    return LlvmKernels


def llvm_kernels(n_jobs: int | None) -> Kernels:
    return load_llvm_kernels()(n_jobs)


@cache
def has_llvm() -> bool:
    """Whether llvmlite can be imported, and may run code. If not, the first call warns."""
    try:
        load_llvm_kernels()
    except (ImportError, OSError) as error:
        message = f"gpuboost is predicting with its slower portable kernels, because llvmlite cannot be used: {error}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return False
    return True


def numpy_kernels(n_jobs: int | None = 1) -> Kernels:
    """The portable kernels on the CPU."""
    return PortableKernels(np.empty(0), n_jobs)


@cache
def load_cuda_kernels() -> Callable[[int, int | None, Callable[[], object]], Kernels]:
    load_cupy()
    with holding_signals():
        from gpuboost.kernels.cuda.kernels import CudaKernels
    return CudaKernels


def cuda_kernels(index: int, n_jobs: int | None, check_sparse_kernels: Callable[[], object] = lambda: None) -> Kernels:
    return load_cuda_kernels()(index, n_jobs, check_sparse_kernels)


def cupy_kernels(index: int) -> Kernels:
    """The portable kernels on a GPU."""
    load_cupy()
    import cupy

    with cupy.cuda.Device(index):
        return PortableKernels(cupy.empty(1))


def current_gpu() -> int:
    """The device that the user has made current in CuPy, else the first."""
    cupy = sys.modules.get("cupy")
    if cupy is None:  # Without having imported CuPy, the user cannot have chosen a device in it.
        return 0
    runtime = cupy.cuda.runtime
    try:
        return int(runtime.getDevice())
    except runtime.CUDARuntimeError:  # The self-check meets the same error, and explains it.
        return 0
