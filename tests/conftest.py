"""With a GPU the CUDA tests run on it. Without one they run under the emulator; they are never skipped."""

import cupy
import pytest
from hypothesis import HealthCheck, settings

from tests import emulator

EMULATED = not cupy.is_available()
if EMULATED:
    emulator.install()

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_report_header():
    return "CUDA kernels: " + ("emulated" if EMULATED else cupy.cuda.runtime.getDeviceProperties(0)["name"].decode())


@pytest.fixture
def counters():
    """What the emulator has seen since the test began."""
    if not EMULATED:
        pytest.skip("only the emulator counts launches and copies")
    in_use = emulator.counters["bytes_in_use"]
    emulator.counters.clear()
    emulator.counters["bytes_in_use"] = in_use
    return emulator.counters
