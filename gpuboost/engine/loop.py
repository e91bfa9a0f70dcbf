"""The boosting loop.

Rounds run in bursts, without the host in between. A few times a second the loop looks at their metrics, to stop early,
to report progress and to hear Ctrl-C.
"""

import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.engine.booster import Booster
from gpuboost.engine.monitor import Monitor

BURST_SECONDS = 0.25  # the time that a burst of rounds should take
BURST_GROWTH = 8  # A burst has at most this many times the rounds of the one before it.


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


def review_rounds(rounds: HostArray, monitor: Monitor) -> None:
    """Show the monitor each round's metrics. A burst may have run past the round at which it stops the fit."""
    for values in rounds:
        if not monitor.n_left:
            return
        monitor.review(values)


def next_burst_size(planned_rounds: int, seconds_per_round: float, boosters: Sequence[Booster]) -> int:
    rounds_that_fit = int(BURST_SECONDS / seconds_per_round)
    most_rounds = min(booster.most_rounds for booster in boosters)
    return max(min(rounds_that_fit, BURST_GROWTH * planned_rounds, most_rounds), 1)


def run_burst(boosters: Sequence[Booster], n_rounds: int) -> list[HostArray]:
    """Add rounds to each booster, and return each one's metrics. All are queued before the host waits for any."""
    data = boosters[0].data
    for booster in boosters:
        booster.grower.open_burst(n_rounds)
    # The cycles of a distributed fit wait for the other workers, so nothing is gained by queuing them.
    if len(boosters) > 1 and data.communicator.size == 1:
        data.kernels.side_by_side([booster.grower.queue_cycles for booster in boosters])
    else:
        for booster in boosters:
            booster.grower.queue_cycles()
    return [booster.close_burst() for booster in boosters]


def boost(boosters: Sequence[Booster], monitor: Monitor, after_burst: Callable[[], None] = lambda: None) -> None:
    """Advance one booster, or those of several folds in step, until the monitor is done."""
    is_warm_start = monitor.n_done > 0 and monitor.best_round == 0
    if is_warm_start and monitor.stops_early:
        # The model as it was is the one to beat.
        (start_values,) = mean_over_folds([booster.measure_start()[None] for booster in boosters])
        monitor.track_best(start_values)

    kernels = boosters[0].data.kernels
    burst_size = 1
    monitor.progress.begin_run(monitor.n_rounds, monitor.n_done)
    while monitor.n_left:
        began = time.perf_counter()
        n_rounds = min(burst_size, monitor.n_left)
        rounds = mean_over_folds(run_burst(boosters, n_rounds))
        with kernels.paused() if monitor.callbacks else nullcontext():
            review_rounds(rounds, monitor)
        if monitor.n_left and any(booster.has_diverged for booster in boosters):
            raise ValueError(
                f"The fit diverged: a gradient or leaf in round {monitor.n_done + 1} is not finite. "
                "Lower learning_rate or max_delta_step."
            )
        after_burst()
        seconds = max(time.perf_counter() - began, 1e-6)
        burst_size = next_burst_size(burst_size, seconds / n_rounds, boosters)
