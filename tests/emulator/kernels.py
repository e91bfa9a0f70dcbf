"""`cupy.RawModule`, built by the host's C++ compiler."""

import ctypes
import hashlib
import os
import re
import shlex
import subprocess
from pathlib import Path

import numpy as np

from tests.emulator.arrays import DeviceArray
from tests.emulator.runtime import Device, counters, get_current_stream

HEADER = Path(__file__).with_name("device.h")
CACHE = Path(__file__).with_name("__pycache__")
FLAGS = ["-O1", "-std=c++17", "-shared", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing", "-U_FORTIFY_SOURCE"]
FAULTS = ["", "a barrier that not all threads reach", "a write past its shared memory", "the wrong arguments"]
DECLARATION = r"__global__ void\s+(?:__launch_bounds__\((\w+)[^)]*\)\s+)?(\w+)"


class RawModule:
    def __init__(self, code, options):
        code = code.replace("extern __shared__", "extern")
        for bound, name in re.findall(DECLARATION, code):
            code += f"""
extern "C" __attribute__((visibility("default"))) int launch_{name}(const int* shape, void** values) {{
  return shape[2] > {bound or 1024} ? fibers::WRONG_ARGUMENTS : fibers::launch<{name}>({name}, shape, values);
}}"""
        # Like NVRTC, the emulator fuses multiplies and adds unless told not to.
        flags = [*FLAGS, "-ffp-contract=off" if "--fmad=false" in options else "-ffp-contract=fast"]
        flags += shlex.split(os.environ.get("CXXFLAGS", ""))
        source = HEADER.read_text() + code
        path = CACHE / f"{hashlib.sha256(repr([source, flags]).encode()).hexdigest()[:24]}.so"
        if not path.exists():
            CACHE.mkdir(exist_ok=True)
            partial = path.with_suffix(f".{os.getpid()}")
            command = [os.environ.get("CXX", "g++"), *flags, "-xc++", "-", "-o", partial]
            subprocess.run(command, input=source, text=True, check=True)
            partial.replace(path)
        self.library = ctypes.CDLL(str(path))

    def get_function(self, name):
        return RawKernel(name, getattr(self.library, f"launch_{name}"))


class RawKernel:
    def __init__(self, name, entry):
        self.name, self.entry, self.max_dynamic_shared_size_bytes = name, entry, 48 * 1024

    def __call__(self, grid, block, arguments, shared_mem=0):
        grid = (*grid, 1)[:2]
        assert 1 <= grid[0] < 2**31
        assert 1 <= grid[1] < 2**16
        assert block[0] % 32 == 0
        assert shared_mem <= self.max_dynamic_shared_size_bytes <= Device().attributes["MaxSharedMemoryPerBlockOptin"]
        values = [
            np.array(np.uint64(each.host.ctypes.data) if isinstance(each, DeviceArray) else each) for each in arguments
        ]
        assert all(value.size == 1 for value in values), "only a host array of size one is passed by value"
        shape = (ctypes.c_int * (len(values) + 5))(*grid, block[0], shared_mem, *(value.nbytes for value in values), 0)
        addresses = (ctypes.c_void_p * len(values))(*(value.ctypes.data for value in values))

        def run(keep_alive=(arguments, values)):
            counters["launches"] += 1
            fault = self.entry(shape, addresses)
            assert not fault, f"{self.name} has {FAULTS[fault]}"

        get_current_stream().submit(run)
