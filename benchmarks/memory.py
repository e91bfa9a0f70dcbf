"""Peak memory of a piece of work, beyond what was in use before it. Linux only."""

import re
import threading
from collections.abc import Callable
from pathlib import Path


def status_bytes(field: str) -> int:
    status = Path("/proc/self/status").read_text(encoding="utf-8")
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", status)[0])


def host_peak(work: Callable[[], object]) -> int:
    Path("/proc/self/clear_refs").write_text("5", encoding="utf-8")  # resets the high-water mark
    before = status_bytes("VmRSS")
    work()
    return status_bytes("VmHWM") - before


def device_peak(work: Callable[[], object]) -> int:
    """Polled from the driver, so that every library's allocator counts. Nothing else may use the GPU."""
    import cupy

    cupy.get_default_memory_pool().free_all_blocks()
    free, done = [cupy.cuda.runtime.memGetInfo()[0]], threading.Event()

    def poll() -> None:
        while not done.wait(0.002):
            free.append(cupy.cuda.runtime.memGetInfo()[0])

    watcher = threading.Thread(target=poll)
    watcher.start()
    try:
        work()
    finally:
        done.set()
        watcher.join()
    return free[0] - min(free)
