"""Check and time gpuboost on this machine's GPU, and write report.md and report.json as the results arrive.

The exit status is 0 if every step passed or was skipped, 1 if any failed, and 3 if none failed but some work was
left out for lack of time.
"""

import argparse
import math
import signal
import sys
from pathlib import Path

from benchmarks.hardware import ROOT
from benchmarks.hardware.report import Report
from benchmarks.hardware.runner import run_steps
from benchmarks.hardware.steps import CARD, DEFAULT_BUDGET, STEPS


def parse_options() -> argparse.Namespace:
    names = [step.name for step in STEPS]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.hardware", description=__doc__)
    parser.add_argument(
        "--steps",
        nargs="+",
        choices=names,
        default=names,
        metavar="STEP",
        help=f"any of {', '.join(names)}; {CARD.name} always runs (default: all)",
    )
    parser.add_argument(
        "--folder", type=Path, default=ROOT / "build/hardware", help="for the reports and logs (default: %(default)s)"
    )
    parser.add_argument(
        "--budget", type=float, default=DEFAULT_BUDGET, help="seconds for all steps together (default: %(default)s)"
    )
    parser.add_argument("--tiny", action="store_true", help="use a few hundred rows, to test the command itself")
    options = parser.parse_args()
    if not 0 < options.budget < math.inf:
        parser.error("--budget must be a positive number of seconds")
    try:
        options.folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"--folder cannot be made: {error}")
    return options


def interrupt_on_termination() -> None:
    """A step's process group does not get the command's signals, so the command must live to kill it."""
    for name in ("SIGTERM", "SIGHUP"):
        number = getattr(signal, name, None)  # Windows has no SIGHUP.
        if number is not None and signal.getsignal(number) != signal.SIG_IGN:  # nohup ignores SIGHUP on purpose.
            signal.signal(number, signal.default_int_handler)


def main() -> int:
    options = parse_options()
    interrupt_on_termination()
    sys.stdout.reconfigure(errors="replace")  # An error message may hold characters that the console lacks.

    steps = [step for step in STEPS if step == CARD or step.name in options.steps]
    report = Report(steps, options.folder, options.budget, options.tiny)
    print(f"Results go to {report.folder / 'report.md'} and report.json as they arrive.")
    run_steps(report)

    print("", *report.warnings(), report.verdict(), sep="\n")
    print(f"The report is {report.folder / 'report.md'}")
    return report.exit_status()


if __name__ == "__main__":
    sys.exit(main())
