"""Whether the host and the card have room for a piece of work."""

import re
from pathlib import Path

GIB = 2**30
# Beyond the estimates of the steps: the interpreter, compilers, CUDA's own buffers and transfer buffers.
SPARE_BYTES = GIB // 2
ASSUMED_HOST_BYTES = 8 * GIB  # Where the system does not say.


def free_host_bytes() -> int:
    memory_info = Path("/proc/meminfo")
    if memory_info.exists():
        (kibibytes,) = re.findall(r"MemAvailable:\s+(\d+)", memory_info.read_text(encoding="utf-8"))
        available = 1024 * int(kibibytes)
        return min(available, container_limit() or available)
    try:
        import psutil
    except ImportError:
        return ASSUMED_HOST_BYTES
    return psutil.virtual_memory().available


def container_limit() -> int | None:
    """In a container, /proc/meminfo describes the whole host. These are the limits of cgroups 2 and 1."""
    for path in (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes")):
        if path.exists():
            limit = path.read_text(encoding="utf-8").strip()
            return int(limit) if limit.isdecimal() else None
    return None


def free_card_bytes() -> int:
    """Also returns what CuPy has cached to the driver, so that other processes can use it."""
    import cupy

    cupy.get_default_memory_pool().free_all_blocks()
    return cupy.cuda.runtime.memGetInfo()[0]


def fit_bytes(n_rows: int, n_features: int, n_outputs: int = 1) -> int:
    """About what a fit holds beside its input, on either device: see "Limits" in docs/data.md."""
    padded_features = -(-n_features // 32) * 32
    bins = n_rows * (n_features + padded_features)
    row_state = n_rows * (20 + 22 * n_outputs)
    histograms = min(64 * n_outputs * padded_features * 256 * 24, GIB)
    return bins + row_state + histograms


def shortage(host_bytes: int, card_bytes: int) -> str:
    """Why work that needs these bytes cannot run now, or an empty string if it can."""
    for place, needed, free in (("host", host_bytes, free_host_bytes()), ("card", card_bytes, free_card_bytes())):
        with_spare = needed + SPARE_BYTES
        if needed and with_spare > free:
            return f"It needs {with_spare / GIB:.1f} GiB on the {place}, which has {free / GIB:.1f} GiB free."
    return ""
