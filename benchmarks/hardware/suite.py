"""The two steps that run parts of the test suite: the stored fingerprints, and the agreement tests."""

import os
from importlib.util import find_spec

from benchmarks.hardware.free_memory import GIB, free_card_bytes, free_host_bytes
from benchmarks.hardware.recorder import Outcome, Recorder, Result

STORED_TESTS = ["tests/test_fingerprints.py"]
# The lockstep test is first, because it says the most when something differs.
AGREEMENT_TESTS = [
    "tests/test_lockstep.py",
    "tests/test_streams.py",
    "tests/test_several_gpus.py",
    "tests/test_agreement.py",
]
TINY_STORED_SELECTION = "squared and cuda and not portable"
TINY_AGREEMENT_SELECTION = "test_memory_layouts and strided and cuda and not portable"

TEST_MODULES = ["pytest", "xdist", "hypothesis"]
MOST_WORKERS = 6
WORKER_HOST_BYTES = 3 * GIB // 2
WORKER_CARD_BYTES = 3 * GIB // 2  # A CUDA context, and the largest pool of histograms.


def run_stored(recorder: Recorder) -> None:
    run_tests(recorder, STORED_TESTS, TINY_STORED_SELECTION)


def run_agreement(recorder: Recorder) -> None:
    run_tests(recorder, AGREEMENT_TESTS, TINY_AGREEMENT_SELECTION)


def count_workers() -> int:
    """With cold caches the tests mostly wait for compilers, so several processes can share one card."""
    by_cores = (os.cpu_count() or 1) // 2
    by_host = free_host_bytes() // WORKER_HOST_BYTES
    by_card = free_card_bytes() // WORKER_CARD_BYTES
    return max(min(by_cores, by_host, by_card, MOST_WORKERS), 1)


def run_tests(recorder: Recorder, files: list[str], tiny_selection: str) -> None:
    missing = [name for name in TEST_MODULES if find_spec(name) is None]
    if missing:
        note = f"{', '.join(missing)} cannot be imported. gpuboost's `test` extra installs what the tests need."
        recorder.record(Result("pytest", outcome=Outcome.SKIPPED, note=note))
        return

    import pytest

    arguments = [*files, "-p", "benchmarks.hardware.pytest_plugin", "-p", "no:cacheprovider"]
    arguments += ["--tb=short", "--color=no", "--continue-on-collection-errors"]
    if recorder.tiny:
        arguments += ["-k", tiny_selection]
    else:
        # Even one worker is of use: if a test crashes it, xdist records that and starts another.
        arguments += ["-n", str(count_workers()), "--dist", "load"]
    status = pytest.main(arguments)
    # The plugin has recorded each failed test. Any other status means that pytest itself could not do its work.
    if status not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
        raise SystemExit(int(status))
