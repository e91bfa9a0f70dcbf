"""The boosting loop.

Rounds run in bursts, without the host in between. A few times a second the loop looks at their metrics, to stop early,
to report progress and to hear Ctrl-C.
"""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext

import numpy as np
from tqdm import tqdm

from gpuboost.array_types import HostArray
from gpuboost.engine.booster import Booster
from gpuboost.engine.monitor import PART_NAMES, Monitor

BURST_SECONDS = 0.25  # the time that a burst of rounds should take
BURST_GROWTH = 8  # A burst has at most this many times the rounds of the one before it.
QUIET_SECONDS = 2.0  # before an automatic progress bar shows

ShowRound = Callable[[HostArray], None]


def mean_over_folds(values_by_fold: Sequence[HostArray]) -> HostArray:
    """The mean of arrays whose first axis is the round, for the rounds that all have.

    The folds are added in order, and a fold in which a metric is undefined does not count.
    """
    n_rounds = min(len(values) for values in values_by_fold)
    total = np.zeros_like(values_by_fold[0][:n_rounds])
    n_defined = np.zeros(total.shape, np.int64)
    for values in values_by_fold:
        is_defined = ~np.isnan(values[:n_rounds])
        total += np.where(is_defined, values[:n_rounds], 0)
        n_defined += is_defined
    with np.errstate(invalid="ignore"):
        return total / n_defined


def is_watched() -> bool:
    """Whether this is a notebook or a terminal, as opposed to a log."""
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())


def shows_progress(verbose: bool | str) -> bool:
    return is_watched() if verbose == "auto" else bool(verbose)


@contextmanager
def progress_bar(monitor: Monitor) -> Iterator[ShowRound]:
    """Gives a function to call with each round's metrics."""
    is_automatic = monitor.verbose == "auto"
    if not shows_progress(monitor.verbose):
        yield lambda values: None
        return

    delay = QUIET_SECONDS if is_automatic else 0
    with tqdm(total=monitor.n_rounds, initial=monitor.n_done, unit="round", delay=delay) as bar:

        def show_round(values: HostArray) -> None:
            last_part = PART_NAMES[len(values) - 1]
            bar.set_postfix_str(f"{last_part} {monitor.metrics[0].name} {values[-1, 0]:.5g}", refresh=False)
            bar.update()

        yield show_round


def review_rounds(rounds: HostArray, monitor: Monitor, show_round: ShowRound) -> None:
    """Show the monitor each round's metrics. A burst may have run past the round at which it stops the fit."""
    for values in rounds:
        if not monitor.n_left:
            return
        monitor.review(values)
        show_round(values)


def next_burst_size(planned_rounds: int, seconds_per_round: float, boosters: Sequence[Booster]) -> int:
    rounds_that_fit = int(BURST_SECONDS / seconds_per_round)
    most_rounds = min(booster.most_rounds for booster in boosters)
    return max(min(rounds_that_fit, BURST_GROWTH * planned_rounds, most_rounds), 1)


def boost(boosters: Sequence[Booster], monitor: Monitor, after_burst: Callable[[], None] = lambda: None) -> None:
    """Advance one booster, or those of several folds in step, until the monitor is done."""
    is_warm_start = monitor.n_done > 0 and monitor.best_round == 0
    if is_warm_start and monitor.stops_early:
        # The model as it was is the one to beat.
        (start_values,) = mean_over_folds([booster.measure_start()[None] for booster in boosters])
        monitor.track_best(start_values)

    kernels = boosters[0].data.kernels
    burst_size = 1
    with progress_bar(monitor) as show_round:
        while monitor.n_left:
            began = time.perf_counter()
            n_rounds = min(burst_size, monitor.n_left)
            rounds = mean_over_folds([booster.advance(n_rounds) for booster in boosters])
            with kernels.paused() if monitor.callbacks else nullcontext():
                review_rounds(rounds, monitor, show_round)
            if monitor.n_left and any(booster.has_diverged for booster in boosters):
                raise ValueError(
                    f"The fit diverged: a gradient or leaf in round {monitor.n_done + 1} is not finite. "
                    "Lower learning_rate or max_delta_step."
                )
            after_burst()
            seconds = max(time.perf_counter() - began, 1e-6)
            burst_size = next_burst_size(burst_size, seconds / n_rounds, boosters)
