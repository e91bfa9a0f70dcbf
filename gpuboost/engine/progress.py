"""The progress bar. One bar covers all runs of a fit: those on held-out rows, and then the final one."""

import sys
from typing import Any

from tqdm import tqdm

QUIET_SECONDS = 2.0  # before an automatic progress bar shows


def is_watched() -> bool:
    """Whether this is a notebook or a terminal, as opposed to a log."""
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())


def shows_progress(verbose: bool | str) -> bool:
    return is_watched() if verbose == "auto" else bool(verbose)


class Progress:
    """Counts a fit's rounds. The total falls whenever a run ends sooner than it might have."""

    def __init__(self, verbose: bool | str = False) -> None:
        self.is_shown = shows_progress(verbose)
        self.delay = QUIET_SECONDS if verbose == "auto" else 0
        self.bar: Any = None
        self.title = ""
        self.later_rounds = 0

    def announce(self, title: str, later_rounds: int) -> None:
        """Name the next run, and give the most rounds that may follow it."""
        self.title = title
        self.later_rounds = later_rounds

    def begin_run(self, n_rounds: int, n_done: int) -> None:
        """`n_done` of the run's rounds are there already, from a warm start or a checkpoint."""
        if not self.is_shown:
            return
        rounds_ahead = n_rounds + self.later_rounds
        if self.bar is None:
            self.bar = tqdm(desc=self.title, total=rounds_ahead, initial=n_done, unit="round", delay=self.delay)
        else:
            self.bar.total = self.bar.n + rounds_ahead
            self.bar.set_description_str(self.title, refresh=False)
        self.announce("", later_rounds=0)

    def show_round(self, metric: str, value: float) -> None:
        if self.bar is not None:
            self.bar.set_postfix_str(f"{metric} {value:.5g}", refresh=False)
        self.count_round()

    def count_round(self) -> None:
        if self.bar is not None:
            self.bar.update()

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()
