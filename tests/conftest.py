"""Settings and fixtures of the whole suite."""

import compileall
import gc
import signal

import pytest
from hypothesis import HealthCheck, settings

from gpuboost.engine import devices
from tests import backend, standin

backend.choose()

WITHOUT_NUMBA = ("test_formats.py", "test_nvrtc.py", "test_structure.py")

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_sessionstart(session):
    """Dozens of tests start an interpreter. With PYTHONDONTWRITEBYTECODE each would compile the package anew."""
    if not hasattr(session.config, "workerinput"):  # The processes of pytest-xdist leave it to their parent.
        for folder in ("gpuboost", "tests/standin"):
            compileall.compile_dir(session.config.rootpath / folder, quiet=2)


def pytest_collection_finish():
    """What has been imported stays to the end, so the garbage collector need not go through it again and again."""
    gc.collect()
    gc.freeze()


def pytest_collection_modifyitems(items):
    """Start with tests that need no Numba. Meanwhile the process with Dask's tests fills its cache for all."""
    items.sort(key=lambda item: item.path.name not in WITHOUT_NUMBA)


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(backend.describe())


@pytest.fixture
def machine():
    """The stand-in's machine, with no cached memory and its counters at zero. Change it with `monkeypatch`."""
    if not standin.machine.is_installed:
        pytest.skip("only the stand-in driver can be watched and changed")
    import cupy

    gc.collect()
    cupy.get_default_memory_pool().free_all_blocks()
    standin.machine.counters.clear()
    standin.machine.launched.clear()
    return standin.machine


@pytest.fixture
def fresh_process(monkeypatch):
    """Forget which GPUs have passed or failed the self-check."""
    monkeypatch.setattr(devices, "process", devices.Process())


@pytest.fixture
def no_self_check(fresh_process, monkeypatch):
    """For tests that count a fit's work, or that break a kernel on purpose."""
    monkeypatch.setattr(devices, "check_gpu", lambda *_: None)


@pytest.fixture
def ctrl_c_raises():
    """A process that was started in the background may have inherited that SIGINT is ignored."""
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, inherited)
