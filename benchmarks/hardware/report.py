"""The report, as report.json for programs and report.md for people."""

import json
import os
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from benchmarks.hardware.recorder import Outcome, Result
from benchmarks.hardware.steps import Step

STAND_IN_NAME = "stand-in"  # The test suite's driver gives its devices this name.
STAND_IN_WARNING = "This is not a GPU. The kernels ran on the CPU under a stand-in driver, so no time is a GPU's."
TINY_WARNING = "This run is at tiny scale. It shows that the command works, and little about the card."

ALL_PASSED = 0
SOME_FAILED = 1
SOME_LEFT_OUT = 3  # argparse exits with 2.

LONGEST_DETAIL_LINES = 40
MOST_DETAILS = 10  # Of one step. A single fault can fail hundreds of tests.


@dataclass
class Section:
    """What is known of one step."""

    step: Step
    outcome: Outcome = Outcome.NOT_RUN
    seconds: float = 0.0
    limit: float = 0.0
    note: str = ""  # Why the step was cut off.
    log_tail: str = ""  # The last output of a step that was cut off.
    results: list[Result] = field(default_factory=list)


class Report:
    def __init__(self, steps: Sequence[Step], folder: Path, budget: float, tiny: bool) -> None:
        self.sections = [Section(step) for step in steps]
        self.folder = folder.resolve()
        self.budget = budget
        self.tiny = tiny
        self.started = datetime.now(UTC).isoformat(timespec="seconds")
        self.card: str | None = None
        self.stop_reason = ""
        self.is_finished = False

    def exit_status(self) -> int:
        outcomes = {section.outcome for section in self.sections}
        if outcomes <= {Outcome.PASSED, Outcome.SKIPPED}:
            return ALL_PASSED
        if outcomes <= {Outcome.PASSED, Outcome.SKIPPED, Outcome.NO_TIME}:
            return SOME_LEFT_OUT
        return SOME_FAILED

    def verdict(self) -> str:
        if not self.is_finished:
            return "The run has not ended."
        if self.stop_reason:
            return self.stop_reason
        exceptions = [f"{each.step.name} ({each.outcome})" for each in self.sections if each.outcome != Outcome.PASSED]
        if not exceptions:
            return "Every step passed."
        opening = "Not every step passed" if self.exit_status() == SOME_FAILED else "Nothing failed, but not all ran"
        return f"{opening}: {', '.join(exceptions)}."

    def warnings(self) -> list[str]:
        found = []
        if self.card == STAND_IN_NAME:
            found.append(STAND_IN_WARNING)
        if self.tiny:
            found.append(TINY_WARNING)
        return found

    def save(self) -> None:
        write_atomically(self.folder / "report.json", json.dumps(as_json(self), indent=1) + "\n")
        write_atomically(self.folder / "report.md", as_markdown(self))


def write_atomically(path: Path, text: str) -> None:
    draft = path.with_name(path.name + ".partial")
    draft.write_text(text, encoding="utf-8")
    # Windows cannot replace a file that a reader has open. The next result brings another try.
    tolerated = (PermissionError,) if os.name == "nt" else ()
    with suppress(*tolerated):
        draft.replace(path)


def as_json(report: Report) -> dict[str, Any]:
    steps = {}
    for section in report.sections:
        fields = asdict(section)
        del fields["step"]
        steps[section.step.name] = fields
    return {
        "started": report.started,
        "finished": report.is_finished,
        "verdict": report.verdict(),
        "card": report.card,
        "stand_in": report.card == STAND_IN_NAME,
        "tiny": report.tiny,
        "budget": report.budget,
        "steps": steps,
    }


def as_markdown(report: Report) -> str:
    blocks = [f"# gpuboost on {report.card or 'an unknown card'}"]
    blocks += [f"> **{warning}**" for warning in report.warnings()]
    blocks.append(f"**{report.verdict()}**")
    blocks.append(f"Started at {report.started}, with a budget of {report.budget:.0f} s.")
    blocks.append(summary_table(report.sections))
    for section in report.sections:
        if section.outcome == Outcome.NOT_RUN:
            continue
        blocks.append(f"## {section.step.title}")
        if report.card == STAND_IN_NAME:  # It is repeated so that a section can be quoted alone.
            blocks.append("*On the stand-in, not on a GPU.*")
        blocks += section_blocks(section)
    return "\n\n".join(blocks) + "\n"


def summary_table(sections: Sequence[Section]) -> str:
    rows = []
    for section in sections:
        seconds = f"{section.seconds:.0f} of {section.limit:.0f}"
        if section.outcome == Outcome.NOT_RUN:
            seconds = ""
        rows.append([f"`{section.step.name}`", section.outcome, count_outcomes(section.results), seconds])
    return markdown_table(["Step", "Outcome", "Results", "Seconds"], rows)


def count_outcomes(results: Sequence[Result]) -> str:
    counts = Counter(result.outcome for result in results)
    return ", ".join(f"{count} {outcome}" for outcome, count in counts.items())


def section_blocks(section: Section) -> list[str]:
    blocks = []
    listed = section.results
    if listed and not section.step.lists_passes:
        blocks.append(f"{count_outcomes(listed)}. report.json names each.")
        listed = [result for result in listed if result.outcome not in (Outcome.PASSED, Outcome.NO_TIME)]

    for table in dict.fromkeys(result.table for result in listed):
        if table:
            blocks.append(f"### {table}")
        blocks.append(results_table([result for result in listed if result.table == table]))

    detailed = [result for result in listed if result.detail]
    for result in detailed[:MOST_DETAILS]:
        blocks.append(f"`{result.name}`:")
        blocks.append(code_block(shorten(result.detail)))
    if len(detailed) > MOST_DETAILS:
        blocks.append("report.json has the details of the others.")

    if section.note:
        blocks.append(f"{section.note} The end of {section.step.name}.log:")
        blocks.append(code_block(section.log_tail))
    return blocks


def results_table(results: Sequence[Result]) -> str:
    columns = list(dict.fromkeys(column for result in results for column in result.values))
    rows = []
    for result in results:
        values = [result.values.get(column, "") for column in columns]
        rows.append([result.name, result.outcome, *values, result.note])
    return markdown_table(["", "Outcome", *columns, "Note"], rows)


def markdown_table(headings: Sequence[str], rows: Sequence[Sequence[Any]]) -> str:
    lines = []
    for row in [headings, ["---"] * len(headings), *rows]:
        cells = [format_cell(value) for value in row]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def format_cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.4g}"
    if isinstance(value, int):
        return f"{value:,}"
    return str(value).replace("|", "\\|").replace("\n", " ")


def shorten(text: str) -> str:
    """Keep both ends, since a traceback ends with its cause and a sanitizer's log begins with it."""
    lines = text.rstrip().splitlines()
    if len(lines) > LONGEST_DETAIL_LINES:
        half = LONGEST_DETAIL_LINES // 2
        lines = [*lines[:half], "[report.json has the lines between]", *lines[-half:]]
    return "\n".join(lines)


def code_block(text: str) -> str:
    return f"````text\n{text}\n````"
