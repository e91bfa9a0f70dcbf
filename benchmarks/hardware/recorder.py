"""How a step hands its results to the command: as lines of JSON, appended to a file.

A line is complete as soon as it is written, so it outlives a process that crashes or is killed. The step's child
processes append to the same file. A line is one of these events:

- `begin`: work on the named result has begun. If the result never follows, the step was cut off there.
- `result`: a `Result`.
- `card`: the name of the GPU.
- `stop`: the reason why no later step can run.
"""

import json
import os
import time
import traceback
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import asdict, dataclass, field
from enum import StrEnum
from typing import Any

ENVIRONMENT_VARIABLE = "GPUBOOST_HARDWARE_STEP"


class Outcome(StrEnum):
    """Of a result or of a whole step."""

    PASSED = "passed"
    FAILED = "failed"
    CRASHED = "crashed"  # The process ended by a signal, or with an exit status other than 0.
    TIMED_OUT = "timed out"  # The process was killed at its time limit.
    INTERRUPTED = "interrupted"  # The user stopped the command.
    NO_TIME = "short of time"  # The work was not begun, because it was unlikely to end within the limit.
    SKIPPED = "skipped"  # This machine lacks the memory or the tool.
    PEER_FAILED = "peer failed"  # Another library's failure is no fault of gpuboost's.
    RUNNING = "running"
    NOT_RUN = "not run"


@dataclass
class Result:
    """One row of the report."""

    name: str
    table: str = ""  # The heading of the row's table, in a step that has several.
    outcome: Outcome = Outcome.PASSED
    values: dict[str, Any] = field(default_factory=dict)  # By column heading.
    note: str = ""  # One line.
    detail: str = ""  # A traceback, or a tool's output.

    def fail(self, note: str) -> None:
        self.outcome = Outcome.FAILED
        self.note = f"{self.note} {note}".strip()

    def skip(self, note: str) -> None:
        self.outcome = Outcome.SKIPPED
        self.note = note


def describe_error(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"


@dataclass(frozen=True)
class Recorder:
    """What a step is told, and its means of answering."""

    events_path: str
    folder: str  # The report's folder, where a step may keep further logs.
    deadline: float  # The `time.time()` at which the step is killed.
    tiny: bool

    def as_environment(self) -> dict[str, str]:
        return {ENVIRONMENT_VARIABLE: json.dumps(asdict(self))}

    @classmethod
    def from_environment(cls) -> "Recorder":
        return cls(**json.loads(os.environ[ENVIRONMENT_VARIABLE]))

    def seconds_left(self) -> float:
        return self.deadline - time.time()

    def send(self, event: str, **fields: Any) -> None:
        line = json.dumps({"event": event} | fields) + "\n"
        # One unbuffered write keeps the lines of several processes from mixing.
        with open(self.events_path, "ab", buffering=0) as file:
            file.write(line.encode("utf-8"))

    def begin(self, name: str, table: str = "") -> None:
        self.send("begin", name=name, table=table)

    def record(self, result: Result) -> None:
        self.send("result", **asdict(result))

    def has_time_for(self, name: str, seconds: float, table: str = "") -> bool:
        """Whether work that may take `seconds` should begin. If not, it is recorded as left out."""
        if self.seconds_left() >= seconds:
            return True
        self.record(Result(name, table, Outcome.NO_TIME))
        return False

    def attempt(self, name: str, table: str = "") -> AbstractContextManager[Result]:
        """Announce a piece of work, so that the report names it even if it never ends, and `catch` its result."""
        self.begin(name, table)
        return self.catch(Result(name, table), on_error=Outcome.FAILED)

    @contextmanager
    def catch(self, result: Result, on_error: Outcome) -> Iterator[Result]:
        """Yield the result to fill in, and record it. An exception is recorded with it, and goes no further."""
        try:
            yield result
        except Exception as error:
            result.outcome = on_error
            result.note = describe_error(error)
            result.detail = traceback.format_exc()
        self.record(result)
