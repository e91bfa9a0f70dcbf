"""Device memory and pinned host memory. Both are the host's memory, so an address means the same everywhere."""

import bisect
import ctypes
from collections import Counter

import numpy as np

from tests.standin.state import ILLEGAL_ADDRESS, OUT_OF_MEMORY, cuda_error, machine

HOST = "host"  # as the owner of pinned memory; other owners are the devices' numbers
ALIGNMENT = 512
GARBAGE = 0xA5

bytes_in_use = Counter()  # by owner
peak_bytes = Counter()
_allocations = {}  # by first address
_starts = []  # those addresses, rising


class Allocation:
    def __init__(self, size, owner):
        self.size = size
        self.owner = owner
        # The slack keeps a small overrun out of the next allocation, where the checker would take it for legal.
        self.buffer = np.empty(size + 2 * ALIGNMENT, np.uint8)
        self.start = -(-self.buffer.ctypes.data // ALIGNMENT) * ALIGNMENT
        self.is_touched = False
        self.is_freed = False

    def touch(self):
        """Fill new memory with garbage. That waits for its first use, since much that is allocated never has one."""
        if not self.is_touched:
            ctypes.memset(self.start, GARBAGE, self.size)
            self.is_touched = True


def allocate(size, owner):
    capacity = machine.pinned_bytes if owner == HOST else machine.device_bytes
    if bytes_in_use[owner] + size > capacity:
        raise cuda_error(OUT_OF_MEMORY, f"{size} bytes do not fit beside {bytes_in_use[owner]}.")
    allocation = Allocation(size, owner)
    if owner == HOST:
        allocation.touch()  # The host writes there without telling the driver.
    _allocations[allocation.start] = allocation
    bisect.insort(_starts, allocation.start)
    bytes_in_use[owner] += size
    peak_bytes[owner] = max(peak_bytes[owner], bytes_in_use[owner])
    return allocation.start


def release(address):
    allocation = _allocations.pop(address)
    allocation.is_freed = True
    _starts.remove(address)
    bytes_in_use[allocation.owner] -= allocation.size


def find(address):
    """The allocation that holds an address, or None for pageable host memory."""
    index = bisect.bisect_right(_starts, address) - 1
    if index < 0:
        return None
    allocation = _allocations[_starts[index]]
    return allocation if address < allocation.start + allocation.size else None


def use(address, size):
    """The allocation that a copy is about to read or write, or None for pageable host memory."""
    allocation = find(address)
    if allocation is not None:
        if address + size > allocation.start + allocation.size:
            raise cuda_error(ILLEGAL_ADDRESS, f"{size} bytes pass the end of their allocation.")
        allocation.touch()
    return allocation


def use_on_device(address, device, user):
    """The allocation that a kernel is given a pointer into. The devices have no access to each other's memory."""
    allocation = use(address, 1)
    if allocation is not None and allocation.owner not in (device, HOST):
        raise cuda_error(ILLEGAL_ADDRESS, f"{user} runs on device {device}, with memory of device {allocation.owner}.")
    return allocation


def view(address, dtype, shape, order="C"):
    """A NumPy array over the memory at an address."""
    n_bytes = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.ndarray(shape, dtype, (ctypes.c_char * n_bytes).from_address(address), order=order)
