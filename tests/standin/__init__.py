"""A stand-in for the NVIDIA driver, so that the real CuPy runs on a machine without a GPU.

Everything above the driver is real: CuPy's arrays, pools, streams, graphs and argument packing, and NVRTC. The PTX
that NVRTC emits is translated to C and runs on the CPU. There are two devices, and their streams put work off until
someone waits for it, so that a missing wait gives a wrong result.

    api.py         the calls that CuPy makes to the driver
    tables.py      how those calls are diverted
    memory.py      allocations
    streams.py     streams, events and graphs
    modules.py     loading and launching kernels
    ptx/           PTX as C
    native/        the threads of a block, and the race checker
    libraries.py   Thrust and CUB, which CuPy ships as machine code
    headers.py     precompiled headers, for speed

It cannot show speed, faults of ptxas, or every rule of the driver.
"""

import ctypes
import os
import sys

from tests.standin import api, headers, libraries, tables
from tests.standin.build import CACHE, build_library
from tests.standin.state import N_DEVICES, machine

__all__ = ["install", "machine"]


def load_driver_library():
    """gpuboost asks libcuda.so.1 whether there is a GPU. A loaded library of that name answers in its place."""
    flags = ("-Wl,-soname,libcuda.so.1", f"-DN_DEVICES={N_DEVICES}", f"-DCUDA_VERSION={api.CUDA_VERSION}")
    ctypes.CDLL(build_library('#include "libcuda.c"', flags=flags))


def install():
    """Put the stand-in under CuPy. This must come before CuPy is imported; a second call does nothing."""
    if machine.is_installed:
        return
    if "cupy" in sys.modules:
        raise RuntimeError("The stand-in driver must be installed before CuPy is imported.")
    os.environ["CUPY_COMPILE_WITH_PTX"] = "1"
    os.environ["CUPY_ACCELERATORS"] = "cub"  # This is CuPy's default, without the optional cuda.compute.
    os.environ["CUPY_CACHE_DIR"] = str(CACHE / "ptx")

    from cupy_backends.cuda.api import driver, runtime

    tables.divert(runtime, api)
    tables.divert(driver, api)
    libraries.replace_machine_code()
    headers.precompile_headers()
    load_driver_library()
    machine.is_installed = True
