"""Loading PTX and launching its kernels."""

import ctypes
import json
from functools import cache, cached_property
from typing import NamedTuple

from tests.standin import memory
from tests.standin.build import build_library
from tests.standin.ptx import translate
from tests.standin.state import INVALID_HANDLE, INVALID_VALUE, cuda_error, machine

DEFAULT_SHARED_BYTES = 48 * 1024
MAX_GRID = (2**31 - 1, 65535, 65535)
POINTER_BYTES = 8


class KernelError(Exception):
    """A kernel broke one of CUDA's rules. Like a real fault, it is raised by the call that waits for the kernel."""


class Launch(ctypes.Structure):
    """The struct of the same name in native/kernel.h."""

    _fields_ = (
        ("grid", ctypes.c_uint32 * 3),
        ("block", ctypes.c_uint32 * 3),
        ("static_shared_bytes", ctypes.c_uint32),
        ("dynamic_shared_bytes", ctypes.c_uint32),
        ("threads_wait", ctypes.c_uint32),
        ("is_checked", ctypes.c_uint32),
        ("n_ranges", ctypes.c_uint32),
        ("ranges", ctypes.POINTER(ctypes.c_uint64)),
        ("parameters", ctypes.POINTER(ctypes.c_char_p)),
    )


class Shape(NamedTuple):
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    shared_bytes: int


@cache
def load_scheduler():
    """The library that runs a kernel's threads. Kernels call back into it, so its symbols are global."""
    path = build_library('#include "scheduler.c"\n#include "checker.c"\n', flags=("-O2",))
    library = ctypes.CDLL(path, ctypes.RTLD_GLOBAL)
    library.run_grid.argtypes = (ctypes.c_void_p, ctypes.POINTER(Launch))
    library.run_grid.restype = ctypes.c_char_p
    return library


class Module:
    """The kernels of one PTX text, loaded on one device."""

    def __init__(self, ptx, device):
        load_scheduler()
        self.ptx = ptx
        self.device = device
        # This tells our kernels from CuPy's own, which follow pointers that the checker knows nothing of.
        self.has_line_info = ".loc\t" in ptx
        self.library = ctypes.CDLL(build_library(ptx, translate))
        self.descriptions = json.loads(ctypes.c_char_p.in_dll(self.library, "descriptions").value)

    @cached_property
    def checked_library(self):
        """The same kernels, reporting each load and store to the checker."""
        return ctypes.CDLL(build_library(self.ptx, translate, flags=("-DCHECKED",)))


class Function:
    def __init__(self, module, name):
        description = module.descriptions[name]
        self.module = module
        self.name = name
        self.symbol = description["symbol"]
        self.parameter_sizes = description["parameter_sizes"]
        self.max_threads = description["max_threads"]
        self.threads_wait = description["threads_wait"]
        self.static_shared_bytes = description["static_shared_bytes"]
        self.max_dynamic_shared_bytes = DEFAULT_SHARED_BYTES - self.static_shared_bytes
        self.unchecked_launches = {}  # by shape. Describing one takes longer than most kernels run.

    def allow_shared_bytes(self, n_bytes):
        if self.static_shared_bytes + n_bytes > machine.shared_bytes:
            raise cuda_error(INVALID_VALUE, f"{self.name} asks for more shared memory than the card has.")
        self.max_dynamic_shared_bytes = n_bytes
        self.unchecked_launches.clear()

    def check_shape(self, shape):
        n_threads = shape.block[0] * shape.block[1] * shape.block[2]
        grid_fits = all(1 <= length <= limit for length, limit in zip(shape.grid, MAX_GRID, strict=True))
        if not (grid_fits and 1 <= n_threads <= self.max_threads):
            raise cuda_error(INVALID_VALUE, f"{self.name} cannot be launched with {shape}.")
        if shape.shared_bytes > self.max_dynamic_shared_bytes:
            raise cuda_error(INVALID_VALUE, f"{self.name} has not been allowed {shape.shared_bytes} shared bytes.")

    def describe_launch(self, shape, checked_allocations=None):
        self.check_shape(shape)
        launch = Launch(shape.grid, shape.block, self.static_shared_bytes, shape.shared_bytes, self.threads_wait)
        if checked_allocations is not None:
            ranges = [bound for each in checked_allocations for bound in (each.start, each.start + each.size)]
            launch.is_checked = True
            launch.n_ranges = len(checked_allocations)
            launch.ranges = (ctypes.c_uint64 * len(ranges))(*ranges)
        return launch

    def prepare(self, shape, arguments_address):
        """Copy the arguments now, as the driver does, and return the work of one launch."""
        if self.module.device != machine.current_device:
            raise cuda_error(INVALID_HANDLE, f"{self.name} was loaded on device {self.module.device}.")
        addresses = (ctypes.c_size_t * len(self.parameter_sizes)).from_address(arguments_address)[:]
        values = list(map(ctypes.string_at, addresses, self.parameter_sizes))
        allocations = self.find_allocations(values)

        if machine.checks_accesses and self.module.has_line_info:
            launch = self.describe_launch(shape, allocations)
        elif (launch := self.unchecked_launches.get(shape)) is None:
            launch = self.unchecked_launches[shape] = self.describe_launch(shape)
        return lambda: self.run(launch, values, allocations)

    def find_allocations(self, values):
        """Those that the arguments point into. CuPy's own arrays are structs that begin with their pointer."""
        found = []
        for value in values:
            if len(value) >= POINTER_BYTES:
                address = int.from_bytes(value[:POINTER_BYTES], "little")
                allocation = memory.use_on_device(address, self.module.device, self.name)
                if allocation is not None and allocation not in found:
                    found.append(allocation)
        return found

    def run(self, launch, values, allocations):
        # A graph keeps its pointers, and may be launched after their memory is gone.
        if any(allocation.is_freed for allocation in allocations):
            raise KernelError(f"{self.name} is given memory that has been freed.")
        machine.counters["launches"] += 1
        machine.launched[self.name] += 1
        library = self.module.checked_library if launch.is_checked else self.module.library
        launch.parameters = (ctypes.c_char_p * len(values))(*values)
        fault = load_scheduler().run_grid(getattr(library, self.symbol), launch)
        if fault:
            raise KernelError(f"{self.name}: {fault.decode()}")
