"""The steps, most important first, and the time that each may take."""

from typing import NamedTuple


class Step(NamedTuple):
    name: str
    title: str
    target: str  # "module:function". The function takes a `Recorder`.
    seconds: float  # Its share of the default budget. Another budget is divided in the same proportions.
    lists_passes: bool = True  # If False, the Markdown report only counts the results that passed.


# This step always runs, so that every report says which card its results are from.
CARD = Step("card", "Versions and card", "benchmarks.hardware.card:run", 35)
STEPS = [
    CARD,
    Step("fingerprints", "Every kernel set on real data", "benchmarks.hardware.fingerprints:run", 70),
    Step("stored", "The stored fingerprints", "benchmarks.hardware.suite:run_stored", 60, lists_passes=False),
    Step("agreement", "The agreement tests", "benchmarks.hardware.suite:run_agreement", 110, lists_passes=False),
    Step("speed", "Speed, by stage and beside peers", "benchmarks.hardware.speed:run", 125),
    Step("sanitizer", "compute-sanitizer", "benchmarks.hardware.sanitizer:run", 60),
    Step("sweep", "The launch constants", "benchmarks.hardware.sweep:run", 40),
    Step("large-table", "A table past 2^31 cells", "benchmarks.hardware.large_table:run", 50),
    Step("host-bins", "Bins in host memory", "benchmarks.hardware.host_bins:run", 20),
]
DEFAULT_BUDGET = sum(step.seconds for step in STEPS)
