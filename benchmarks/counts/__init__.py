"""What the CUDA path asks of a GPU, as counts that need none. They are not speeds.

Each module in `__main__.TOPICS` has a function `count` that yields `Count`s. The tests call the same functions.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from tests.standin import machine


class Count(NamedTuple):
    """A row of the table."""

    what: str
    value: float
    goal: str = ""  # in words, such as "at most 20"


@contextmanager
def counting() -> Iterator[Counter[str]]:
    """Give a counter that, once the block has ended, holds what the stand-in driver has counted during it."""
    before = machine.counters.copy()
    during: Counter[str] = Counter()
    try:
        yield during
    finally:
        during.update(machine.counters - before)
