"""The first step: versions, the card, and whether gpuboost can use it. Without a card, it stops the command."""

import os
import platform
import shutil
import subprocess
from importlib import metadata
from typing import Any

from benchmarks.hardware import ROOT
from benchmarks.hardware.free_memory import GIB, free_host_bytes
from benchmarks.hardware.recorder import Outcome, Recorder
from benchmarks.peers import LIBRARIES

PACKAGE_PREFIXES = ("cupy", "nvidia-cuda-", "numba", "numpy", "scikit-learn", "pytest", *LIBRARIES)
TOOL_SECONDS = 5


def run(recorder: Recorder) -> None:
    with recorder.attempt("Host") as result:
        result.note = describe_host()
    with recorder.attempt("Versions") as result:
        result.note = describe_versions()
    with recorder.attempt("nvidia-smi") as result:
        query = "--query-gpu=name,driver_version,power.limit,display_active,utilization.gpu"
        result.note = output_of("nvidia-smi", query, "--format=csv")
        if not result.note:
            result.skip("It is not on the PATH.")

    with recorder.attempt("Card") as result:
        name, description = describe_card()
        recorder.send("card", name=name)
        result.note = f"{name}: {description}"
    if result.outcome == Outcome.FAILED:
        recorder.send("stop", reason=f"No GPU can be used, so no other step ran. {result.note}")
        return

    # A failure here does not stop the command, because the later steps are what can find its cause.
    with recorder.attempt("Self-check") as result:
        from gpuboost import BoostingRegressor

        model = BoostingRegressor(n_estimators=1, max_depth=1, device="cuda", kernels="tuned")
        model.fit([[0.0], [1.0]], [0.0, 1.0])
        result.note = f"A tiny fit on {model.device_} equals the CPU's."


def output_of(*command: str) -> str:
    """What a tool prints, on one line, or an empty string if it is not installed."""
    if shutil.which(command[0]) is None:
        return ""
    done = subprocess.run(
        command, cwd=ROOT, capture_output=True, encoding="utf-8", errors="replace", timeout=TOOL_SECONDS, check=False
    )
    return "; ".join((done.stdout + done.stderr).strip().splitlines())


def describe_host() -> str:
    return f"{platform.platform()}, {os.cpu_count()} logical cores, {free_host_bytes() / GIB:.1f} GiB of memory free"


def describe_versions() -> str:
    packages = set()
    for package in metadata.distributions():
        name = package.name or ""  # A damaged installation may have no name.
        if name.lower().startswith(PACKAGE_PREFIXES):
            packages.add(f"{name} {package.version}")
    versions = [f"Python {platform.python_version()}", *sorted(packages)]
    if (ROOT / ".git").exists():
        versions.append(f"commit {output_of('git', 'describe', '--always', '--dirty')}")
    return ", ".join(versions)


def describe_card() -> tuple[str, str]:
    """The current card's name and properties. Without a card, this raises CuPy's or the driver's own error."""
    import cupy

    runtime = cupy.cuda.runtime
    try:
        n_cards = runtime.getDeviceCount()
    except runtime.CUDARuntimeError as error:
        # The runtime calls a driver that is absent "insufficient", which would send the reader to update it.
        if runtime.driverGetVersion() == 0:
            raise RuntimeError(f"No NVIDIA driver was found. CUDA says: {error}") from error
        raise

    device = cupy.cuda.Device()
    properties: dict[str, Any] = runtime.getDeviceProperties(device.id)
    free_bytes, total_bytes = runtime.memGetInfo()
    nvrtc_major, nvrtc_minor = cupy.cuda.nvrtc.getVersion()
    facts = [
        f"device {device.id} of {n_cards}",
        f"sm_{device.compute_capability}",
        f"{device.attributes['MultiProcessorCount']} processors",
        f"{device.attributes['MaxSharedMemoryPerBlockOptin'] // 1024} KiB of shared memory a block",
        f"{free_bytes / GIB:.1f} of {total_bytes / GIB:.1f} GiB free",
        f"driver for CUDA {format_version(runtime.driverGetVersion())}",
        f"runtime {format_version(runtime.runtimeGetVersion())}",
        f"NVRTC {nvrtc_major}.{nvrtc_minor}",
    ]
    return properties["name"].decode("utf-8"), ", ".join(facts)


def format_version(number: int) -> str:
    """CUDA writes 12.4 as 12040."""
    return f"{number // 1000}.{number % 1000 // 10}"
