"""Count what the CUDA path asks of a GPU. Run it as: python -m tests.standin -m benchmarks.counts"""

import argparse
from importlib import import_module

from benchmarks.report import markdown_row
from tests.standin import machine

# The modules of this package that count, in the order of the table.
TOPICS = ["set_up", "queueing", "exchange", "launches", "machine_code"]


def format_value(value: float) -> str:
    return f"{value:,.2f}" if isinstance(value, float) else f"{value:,}"


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m tests.standin -m benchmarks.counts", description=__doc__)
    parser.add_argument("--topics", nargs="+", choices=TOPICS, default=TOPICS)
    options = parser.parse_args(arguments)
    if not machine.is_installed:
        parser.error("The counts come from the stand-in driver, so start this with `python -m tests.standin`.")

    print("| What is counted | Count | Goal |\n|---|---|---|")
    for topic in options.topics:
        for count in import_module(f"benchmarks.counts.{topic}").count():
            print(markdown_row([count.what, format_value(count.value), count.goal]), flush=True)


if __name__ == "__main__":
    main()
