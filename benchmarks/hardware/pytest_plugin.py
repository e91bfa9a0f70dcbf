"""A pytest plugin that records each test as it ends, and begins no test when the step's time is nearly over."""

import pytest

from benchmarks.hardware.recorder import Outcome, Recorder, Result

TEST_SECONDS = 12  # For the tests under way to end, and for pytest to close its workers.
NO_TIME_REASON = "too little time is left"


def pytest_configure(config: pytest.Config) -> None:
    # xdist's workers send their reports to the controlling process, which alone records them.
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(OutcomeRecorder(Recorder.from_environment()))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup() -> None:
    if Recorder.from_environment().seconds_left() < TEST_SECONDS:
        pytest.skip(NO_TIME_REASON)


def note_failure(result: Result, report: pytest.TestReport | pytest.CollectReport) -> None:
    crash = getattr(report.longrepr, "reprcrash", None)
    message = crash.message if crash else report.longreprtext.rpartition("\n")[2]
    result.fail(message.partition("\n")[0])
    result.detail += report.longreprtext


class OutcomeRecorder:
    """Joins a test's set-up, call and tear-down into one result."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.under_way: dict[str, Result] = {}

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            result = Result(report.nodeid)
            note_failure(result, report)
            self.recorder.record(result)

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self.recorder.begin(nodeid)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        result = self.under_way.setdefault(report.nodeid, Result(report.nodeid, values={"Seconds": 0.0}))
        result.values["Seconds"] += report.duration
        if report.failed:
            note_failure(result, report)
        elif report.skipped and NO_TIME_REASON in report.longreprtext:
            result.outcome = Outcome.NO_TIME
        elif report.skipped and hasattr(report, "wasxfail"):
            result.skip(f"Expected to fail: {report.wasxfail}")
        elif report.skipped:
            _path, _line, reason = report.longrepr
            result.skip(reason)

        # A test's last report is its tear-down, or else xdist's report, of no phase, that its worker crashed.
        if report.when not in ("setup", "call"):
            self.recorder.record(self.under_way.pop(report.nodeid))
