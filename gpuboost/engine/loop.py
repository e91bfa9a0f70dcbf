"""The boosting loop.

Rounds run in bursts, without the host in between. A few times a second the loop looks at their metrics, to stop early,
to report progress and to hear Ctrl-C.

A GPU runs one burst ahead: it has the next in its queue while the host reads the last. Rounds that have run past the
end of a fit are dropped, and no result depends on where the bursts are cut.
"""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.engine.booster import Booster
from gpuboost.engine.monitor import Monitor
from gpuboost.kernels.interrupts import holding_signals

BURST_SECONDS = 0.25  # the time that a burst of rounds should take
BURST_GROWTH = 8  # A burst has at most this many times the rounds of the one before it.
BURSTS_IN_QUEUE = 2  # of boosters that run ahead. Together they take BURST_SECONDS.
# While early stopping may end the fit with the rounds in the queue, the next burst is only this share of those.
DOUBTFUL_SHARE = 1 / 8
# A callback may end the fit at any round. So beyond BURST_GROWTH rounds, a burst adds only this share to those done.
WATCHED_SHARE = 1 / 2


class DivergenceError(ValueError):
    """A gradient or a leaf is not finite."""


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


class Pace:
    """Decides how many rounds each burst adds to those that the boosters are allowed."""

    def __init__(self, boosters: Sequence[Booster], monitor: Monitor) -> None:
        self.monitor = monitor
        self.runs_ahead = all(booster.runs_ahead for booster in boosters)
        self.most_rounds = min(booster.most_rounds for booster in boosters)
        self.n_allowed = monitor.n_done
        self.burst_size = 1  # the rounds that would take the right time
        self.rounds_in_queue = 0  # what the last burst was meant to have, while that one is still to be closed

    def next_burst(self) -> int:
        monitor = self.monitor
        n_rounds = min(self.burst_size, self.count_useful_rounds())
        if monitor.callbacks:
            n_rounds = min(n_rounds, max(int(WATCHED_SHARE * monitor.n_done), BURST_GROWTH))
        # Rounds that earlier bursts have left unfinished count towards this one.
        wanted = min(monitor.n_done + self.rounds_in_queue + n_rounds, monitor.n_rounds)
        n_new = max(wanted - self.n_allowed, 0)
        self.n_allowed += n_new
        self.rounds_in_queue = n_rounds if self.runs_ahead else 0
        return n_new

    def count_useful_rounds(self) -> int:
        """The most rounds that the next burst should have, so that few run past an early stop."""
        monitor = self.monitor
        if not self.runs_ahead or monitor.patience is None:
            return monitor.n_left
        n_certain = monitor.n_left - self.rounds_in_queue
        n_doubtful = math.ceil(DOUBTFUL_SHARE * monitor.n_left)
        return min(max(n_certain, n_doubtful), math.ceil(monitor.patience / BURSTS_IN_QUEUE))

    def note_time(self, seconds: float, n_rounds: int) -> None:
        """A burst has taken this long, and has finished so many rounds."""
        burst_seconds = BURST_SECONDS / BURSTS_IN_QUEUE if self.runs_ahead else BURST_SECONDS
        rounds_that_fit = int(burst_seconds * n_rounds / max(seconds, 1e-6))
        self.burst_size = max(min(rounds_that_fit, BURST_GROWTH * self.burst_size, self.most_rounds), 1)


def queue_burst(boosters: Sequence[Booster], n_rounds: int) -> None:
    """Allow each booster so many more rounds, and queue their cycles before the host waits for any."""
    data = boosters[0].data
    for booster in boosters:
        booster.grower.open_burst(n_rounds)
    # The cycles of a distributed fit wait for the other workers, so nothing is gained by queuing them.
    if len(boosters) > 1 and data.communicator.size == 1:
        data.kernels.side_by_side([booster.grower.queue_cycles for booster in boosters])
    else:
        for booster in boosters:
            booster.grower.queue_cycles()


def run_burst(boosters: Sequence[Booster], n_rounds: int) -> list[HostArray]:
    """Queue a burst for each booster, close the oldest that each has, and return its metrics."""
    if len(boosters) > 1 and boosters[0].has_own_threads:
        return boosters[0].data.kernels.map(lambda booster: run_burst([booster], n_rounds)[0], boosters)
    queue_burst(boosters, n_rounds)
    return [booster.close_burst() for booster in boosters]


def run_bursts(boosters: Sequence[Booster], monitor: Monitor, after_burst: Callable[[], None]) -> None:
    kernels = boosters[0].data.kernels
    pace = Pace(boosters, monitor)
    unreviewed = [booster.no_metrics() for booster in boosters]  # Some folds may have come further than others.
    if pace.runs_ahead and monitor.n_left:
        queue_burst(boosters, pace.next_burst())
    while monitor.n_left:
        began = time.perf_counter()
        new_metrics = run_burst(boosters, pace.next_burst())
        metrics = [np.concatenate(pair) for pair in zip(unreviewed, new_metrics, strict=True)]
        rounds = mean_over_folds(metrics)
        unreviewed = [own[len(rounds) :] for own in metrics]
        with kernels.paused() if monitor.callbacks and len(rounds) else nullcontext():
            review_rounds(rounds, monitor)
        has_ended = [each.has_diverged and len(own) == 0 for own, each in zip(unreviewed, boosters, strict=True)]
        if monitor.n_left and any(has_ended):
            raise DivergenceError(
                f"The fit diverged: a gradient or leaf in round {monitor.n_done + 1} is not finite. "
                "Lower learning_rate or max_delta_step."
            )
        for booster in boosters:
            if booster.score_log is not None:
                booster.score_log.forget(monitor)
        after_burst()
        pace.note_time(time.perf_counter() - began, len(rounds))


def boost(boosters: Sequence[Booster], monitor: Monitor, after_burst: Callable[[], None] = lambda: None) -> None:
    """Advance one booster, or those of several folds in step, until the monitor is done."""
    is_warm_start = monitor.n_done > 0 and monitor.best_round == 0
    if is_warm_start and monitor.stops_early:
        # The model as it was is the one to beat.
        (start_values,) = mean_over_folds([booster.measure_start()[None] for booster in boosters])
        monitor.track_best(start_values)

    monitor.progress.begin_run(monitor.n_rounds, monitor.n_done)
    try:
        run_bursts(boosters, monitor, after_burst)
    finally:
        with holding_signals():
            for booster in boosters:
                booster.grower.finish()
