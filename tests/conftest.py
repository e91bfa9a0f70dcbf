"""Settings and fixtures of the whole suite."""

import compileall
import gc
import importlib
import os
import pkgutil
import signal
from contextlib import suppress

import pytest
from hypothesis import HealthCheck, settings

import gpuboost
from gpuboost.engine import devices
from tests import backend, standin

backend.choose()
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"  # No test may touch the network. Child processes inherit this.

# A process of pytest-xdist takes a whole file at a time, since tests that follow each other need the same kernels, and
# would compile them twice if they ran side by side. These long files go first, so that the processes end together.
# While test_dask.py fills Numba's cache, test_nvrtc.py needs none. While test_agreement.py fills CuPy's, the next three
# need little of it.
LONG_FILES = [
    "test_dask.py",
    "test_nvrtc.py",
    "test_agreement.py",
    "test_docs.py",
    "test_structure.py",
    "test_estimators.py",
    "test_hardware.py",
    "test_losses.py",
    "test_training.py",
    "test_sparse.py",
    "test_races.py",
    "test_processes.py",
]

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_sessionstart(session):
    """Dozens of tests start an interpreter. With PYTHONDONTWRITEBYTECODE each would compile the package anew."""
    if not hasattr(session.config, "workerinput"):  # The processes of pytest-xdist leave it to their parent.
        for folder in ("benchmarks", "gpuboost", "tests/standin"):
            compileall.compile_dir(session.config.rootpath / folder, quiet=2)


def import_whole_package():
    """Hypothesis draws on the constants of imported modules, so its examples would depend on the tests before."""
    for module in pkgutil.walk_packages(gpuboost.__path__, "gpuboost."):
        with suppress(ModuleNotFoundError):  # Some modules need an extra.
            importlib.import_module(module.name)


def pytest_collection_finish(session):
    if hasattr(session.config, "workerinput"):  # Which tests a process of pytest-xdist gets is a matter of timing.
        import_whole_package()
    # What has been imported stays to the end, so the garbage collector need not go through it again and again.
    gc.collect()
    gc.freeze()


def pytest_collection_modifyitems(items):
    places = {name: place for place, name in enumerate(LONG_FILES)}
    items.sort(key=lambda item: places.get(item.path.name, len(places)))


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
