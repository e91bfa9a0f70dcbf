"""A GPU for machines without one: the real `.cu` source and launch code run on the CPU.

`install` replaces the parts of the real CuPy that need a driver. It checks logic, not speed.
"""

from tests.emulator import arrays, kernels, runtime
from tests.emulator.runtime import counters

__all__ = ["counters", "install"]


def install():
    import cupy
    import cupyx

    import gpuboost.kernels.cuda

    arrays.install(cupy)
    cupyx.empty_pinned = runtime.empty_pinned
    cupy.get_default_memory_pool = runtime.MemoryPool
    cupy.RawModule = kernels.RawModule
    for name in ("Device", "Stream", "MemoryPool", "get_current_stream", "using_allocator"):
        assert hasattr(cupy.cuda, name)
        setattr(cupy.cuda, name, getattr(runtime, name))
    gpuboost.kernels.cuda.driver_version = lambda: 13
