"""Peak memory of a piece of work, in bytes beyond what was in use before it. Linux with glibc only."""

import ctypes
import re
import threading
from collections.abc import Callable
from pathlib import Path

RESET_PEAK = "5"  # Written to /proc/self/clear_refs, this sets the peak resident size to the present one.
POLL_SECONDS = 0.002


def status_bytes(field: str) -> int:
    """One of the sizes in /proc/self/status, which gives them in KiB."""
    status = Path("/proc/self/status").read_text(encoding="utf-8")
    (kibibytes,) = re.findall(rf"{field}:\s+(\d+)", status)
    return 1024 * int(kibibytes)


def process_peak() -> int:
    """The most that this process has held in all, since it began or `host_peak` last did."""
    return status_bytes("VmHWM")


def host_peak(work: Callable[[], object]) -> int:
    """The peak of this process's resident memory."""
    # The C library keeps some of the memory that earlier work has freed, and the work could use that unseen.
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text(RESET_PEAK, encoding="utf-8")
    resident_before = status_bytes("VmRSS")
    work()
    return process_peak() - resident_before


def device_peak(work: Callable[[], object]) -> int:
    """The GPU's peak, polled from the driver so that every library's allocator counts. Nothing else may use the GPU."""
    import cupy

    def free_bytes() -> int:
        free, _total = cupy.cuda.runtime.memGetInfo()
        return free

    cupy.get_default_memory_pool().free_all_blocks()
    free_before = free_bytes()
    least_free = free_before
    is_done = threading.Event()

    def poll() -> None:
        nonlocal least_free
        while not is_done.wait(POLL_SECONDS):
            least_free = min(least_free, free_bytes())

    watcher = threading.Thread(target=poll)
    watcher.start()
    try:
        work()
    finally:
        is_done.set()
        watcher.join()
    return free_before - least_free
