"""Runs the steps within one budget of time, each in a process group that is killed at its limit."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from benchmarks.hardware import ROOT
from benchmarks.hardware.recorder import Outcome, Recorder, Result
from benchmarks.hardware.report import Report, Section
from benchmarks.hardware.steps import Step

POLL_SECONDS = 0.1
# A process that is stuck in the driver may survive being killed, so the wait for it is bounded.
KILL_WAIT_SECONDS = 2.0
LOG_TAIL_LINES = 60


def time_limit(steps_left: Sequence[Step], seconds_left: float) -> float:
    """The first step's share of the time that is left.

    So what earlier steps did not use is spread over all later ones, and no step can take another's time.
    """
    all_shares = sum(step.seconds for step in steps_left)
    return max(seconds_left, 0) * steps_left[0].seconds / all_shares


def run_steps(report: Report) -> None:
    """Fill in the report, saving it whenever it changes."""
    end = time.monotonic() + report.budget
    steps = [section.step for section in report.sections]
    try:
        for position, section in enumerate(report.sections):
            section.limit = time_limit(steps[position:], end - time.monotonic())
            StepRun(report, section).run()
            if report.stop_reason:
                break
    except KeyboardInterrupt:
        report.stop_reason = "The command was interrupted."
    report.is_finished = True
    report.save()


def kill_group(process: subprocess.Popen[bytes]) -> None:
    """End a step's process, and all that it started."""
    if sys.platform != "win32":
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
    elif process.poll() is None:
        subprocess.run(["taskkill", "/F", "/T", "/PID", str(process.pid)], capture_output=True, check=False)
    with suppress(subprocess.TimeoutExpired):
        process.wait(KILL_WAIT_SECONDS)


def describe_exit(status: int) -> str:
    if status < 0:
        return f"The process was ended by signal {-status} ({signal.strsignal(-status)})."
    return f"The process ended with status {status}."


def overall_outcome(results: Sequence[Result]) -> Outcome:
    """The outcome of a step that ran to its end."""
    outcomes = {result.outcome for result in results}
    for outcome in (Outcome.FAILED, Outcome.CRASHED, Outcome.NO_TIME, Outcome.PASSED, Outcome.SKIPPED):
        if outcome in outcomes:
            return outcome
    return Outcome.FAILED  # A step that records nothing has shown nothing.


class StepRun:
    """One step's process, and the passage of its events into the report."""

    def __init__(self, report: Report, section: Section) -> None:
        self.report = report
        self.section = section
        self.log_path = report.folder / f"{section.step.name}.log"
        self.unfinished: list[tuple[str, str]] = []  # The name and table of each result that was begun.
        self.partial_line = b""
        self.began = time.monotonic()

    def run(self) -> None:
        print(f"\n{self.section.step.title} (at most {self.section.limit:.0f} s)", flush=True)
        self.section.outcome = Outcome.RUNNING
        self.report.save()
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            events_path = Path(scratch) / "events.jsonl"
            events_path.touch()
            with events_path.open("rb") as events:
                process = self.start(events_path)
                try:
                    status = self.follow(process, events)
                except KeyboardInterrupt:
                    self.cut_off(Outcome.INTERRUPTED, "The command was interrupted.")
                    raise
                finally:
                    kill_group(process)
                self.read_events(events)
        self.conclude(status)

    def start(self, events_path: Path) -> subprocess.Popen[bytes]:
        deadline = time.time() + self.section.limit
        recorder = Recorder(str(events_path), str(self.report.folder), deadline, self.report.tiny)
        # PYTHONUTF8 would also give a UTF-8 log, but it would hide faults that depend on the locale.
        log_settings = {"PYTHONIOENCODING": "utf-8", "PYTHONUNBUFFERED": "1"}
        with self.log_path.open("wb") as log:
            return subprocess.Popen(
                [sys.executable, "-m", "benchmarks.hardware.worker", self.section.step.target],
                cwd=ROOT,
                env=os.environ | recorder.as_environment() | log_settings,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def follow(self, process: subprocess.Popen[bytes], events: BinaryIO) -> int | None:
        """Pass events on until the process ends. Return its exit status, or None if it reaches its limit first."""
        while process.poll() is None and time.monotonic() - self.began < self.section.limit:
            time.sleep(POLL_SECONDS)
            self.read_events(events)
        return process.poll()

    def read_events(self, events: BinaryIO) -> None:
        text = self.partial_line + events.read()
        *lines, self.partial_line = text.split(b"\n")
        for line in lines:
            self.handle(json.loads(line))
        if lines:
            self.save()

    def handle(self, fields: dict[str, Any]) -> None:
        match fields.pop("event"):
            case "begin":
                self.unfinished.append((fields["name"], fields["table"]))
            case "result":
                fields["outcome"] = Outcome(fields["outcome"])
                self.add(Result(**fields))
            case "card":
                self.report.card = fields["name"]
            case "stop":
                self.report.stop_reason = fields["reason"]

    def add(self, result: Result) -> None:
        key = (result.name, result.table)
        if key in self.unfinished:
            self.unfinished.remove(key)
        self.section.results.append(result)
        is_routine = result.outcome in (Outcome.PASSED, Outcome.NO_TIME)
        if self.section.step.lists_passes or not is_routine:
            label = ": ".join(part for part in (result.table, result.name) if part)
            print(f"  {result.outcome:14}{label}  {result.note}".rstrip(), flush=True)

    def conclude(self, status: int | None) -> None:
        if status is None:
            self.cut_off(Outcome.TIMED_OUT, f"The step was killed at its limit of {self.section.limit:.0f} s.")
        elif status != 0:
            self.cut_off(Outcome.CRASHED, describe_exit(status))
        elif self.unfinished:
            self.cut_off(Outcome.CRASHED, "The step ended without finishing this work.")
        else:
            self.section.outcome = overall_outcome(self.section.results)
        self.save()
        print(f"  => {self.section.outcome}, in {self.section.seconds:.0f} s", flush=True)

    def cut_off(self, outcome: Outcome, note: str) -> None:
        """Record why the step ended early, what it was working on, and the end of its log."""
        log_lines = self.log_path.read_text(encoding="utf-8", errors="replace").splitlines()
        # After a crash, Python lists its hundreds of extension modules, which would bury the stack.
        log_lines = [line for line in log_lines if not line.startswith("Extension modules:")]
        self.section.outcome = outcome
        self.section.note = note
        self.section.log_tail = "\n".join(log_lines[-LOG_TAIL_LINES:])
        for name, table in list(self.unfinished):
            self.add(Result(name, table, outcome))
        print(f"  {note} See {self.log_path}", flush=True)

    def save(self) -> None:
        self.section.seconds = time.monotonic() - self.began
        self.report.save()
