"""CUDA kernels, launched through CuPy. This file itself imports without CuPy."""

import ctypes
import re
import sys

# Statuses that CuPy's errors carry. The driver and the runtime number these alike.
OUT_OF_MEMORY = 2
DRIVER_TOO_OLD = 35
DEVICE_BUSY = 46  # Another process holds a GPU that is in exclusive mode.

OUT_OF_MEMORY_WORDS = re.compile("CUDA out of memory|bad_alloc: out_of_memory")


def driver_version() -> int | None:
    """The NVIDIA driver's major CUDA version, or None without a driver and a visible GPU."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None
    count = ctypes.c_int()
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)) or not count.value:
        return None
    version = ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000


def status_of(error: BaseException) -> int | None:
    return getattr(error, "status", None) if type(error).__module__.startswith("cupy") else None


def is_out_of_memory(error: BaseException) -> bool:
    """Whether CUDA, CuPy's pool or the caller's allocator has no more of a GPU's memory to give."""
    is_from_pool = isinstance(error, MemoryError) and type(error).__module__.startswith("cupy")
    # RMM raises a plain MemoryError and torch a RuntimeError, so only their words tell.
    says_so = isinstance(error, MemoryError | RuntimeError) and OUT_OF_MEMORY_WORDS.search(str(error)) is not None
    return is_from_pool or says_so or status_of(error) == OUT_OF_MEMORY
