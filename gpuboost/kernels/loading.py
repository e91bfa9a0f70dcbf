"""Making kernel sets. Numba and CuPy are optional and slow to import, so each is imported only when it is asked for."""

import sys
import warnings
from functools import cache

import numpy as np

from gpuboost.kernels.portable import PortableKernels
from gpuboost.kernels.protocol import Kernels


def numba_is_loaded() -> bool:
    return "gpuboost.kernels.cpu" in sys.modules


def numba_kernels(n_jobs: int | None) -> Kernels:
    from gpuboost.kernels.cpu import CpuKernels

    return CpuKernels(n_jobs)


@cache
def has_numba() -> bool:
    """Whether Numba can be imported. If not, the first call warns."""
    try:
        import numba  # noqa: F401
    except ImportError as error:
        message = f"gpuboost is using its slower portable kernels, because Numba cannot be imported: {error}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return False
    return True


def numpy_kernels(n_jobs: int | None = 1) -> Kernels:
    """The portable kernels on the CPU."""
    return PortableKernels(np.empty(0), n_jobs)


def cuda_kernels(index: int, n_jobs: int | None) -> Kernels:
    from gpuboost.kernels.cuda.kernels import CudaKernels

    return CudaKernels(index, n_jobs)


def cupy_kernels(index: int) -> Kernels:
    """The portable kernels on a GPU."""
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
