"""CUDA kernels, launched through CuPy. This file only asks the driver, so it imports without CuPy."""

import ctypes
import sys


def driver_version() -> int | None:
    """The NVIDIA driver's major CUDA version, or None without a driver and a visible GPU."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None
    count, version = ctypes.c_int(), ctypes.c_int()
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)) or not count.value:
        return None
    driver.cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000
