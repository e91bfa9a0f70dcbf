"""Deciding when a fit ends: by its number of rounds, by early stopping, or by a callback."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from gpuboost.array_types import HostArray
from gpuboost.engine.metrics import Metric
from gpuboost.engine.progress import Progress

PART_NAMES = ("train", "validation")

# It gets the number of rounds so far and that round's {part: {metric: value}}. If it returns True, the fit stops.
Callback = Callable[[int, dict[str, dict[str, float]]], bool | None]


@dataclass
class Monitor:
    """Sees each round's metrics in order, so its decisions do not depend on how many rounds the device runs at once.

    Metrics come as [part, metric]. The first metric on the last part decides which round is the best.
    """

    metrics: Sequence[Metric]
    n_rounds: int  # the total to reach
    patience: int | None = None  # the rounds to go on without improvement; None for no early stopping
    # An improvement makes a new best round if it is above this share of all that the rounds have gained.
    relative_tolerance: float = 0.0
    tol: float = 0.0  # The fit stops when the `patience` rounds after some round have not beaten it by more than this.
    callbacks: Sequence[Callback] = ()
    progress: Progress = field(default_factory=Progress)
    n_done: int = 0
    best_round: int = 0  # counted from 1
    best_value: float = math.inf  # with its sign turned if need be, so that lower is better
    first_value: float = math.inf  # the same of the first round
    # The round and the value of each that was the best in its time, until a later one beats it by more than `tol`.
    unbeaten: deque[tuple[int, float]] = field(default_factory=deque)

    @property
    def stops_early(self) -> bool:
        return self.patience is not None

    @property
    def n_left(self) -> int:
        """The rounds that are still to come, unless the deciding metric improves."""
        last_round = self.n_rounds
        if self.patience is not None:
            first_unbeaten = self.unbeaten[0][0] if self.unbeaten else 0
            last_round = min(last_round, first_unbeaten + self.patience)
        return max(last_round - self.n_done, 0)

    def track_best(self, values: HostArray) -> None:
        """Take the present round as the best if it is the first, or better than the best so far."""
        deciding_metric = self.metrics[0]
        value = -values[-1, 0] if deciding_metric.higher_is_better else values[-1, 0]
        is_first = self.best_round == 0
        if is_first and self.stops_early and math.isnan(value):
            raise ValueError(
                f"Early stopping cannot go by {deciding_metric.name!r}: it is undefined on the validation rows. "
                "Do they lack a class or an event, or have only one value of y? "
                "Give more of them, or choose another metric."
            )
        gained = self.first_value - self.best_value
        least_improvement = self.relative_tolerance * gained if math.isfinite(gained) else 0.0
        if is_first or value < self.best_value - least_improvement:
            self.best_round = self.n_done
            self.best_value = math.inf if math.isnan(value) else float(value)
            self.unbeaten.append((self.best_round, self.best_value))
            while self.best_value < self.unbeaten[0][1] - self.tol:
                self.unbeaten.popleft()
        if is_first:
            self.first_value = self.best_value

    def catch_up(self, rounds: HostArray) -> None:
        """Take in the rounds of a checkpoint, which the callbacks have seen before."""
        for values in rounds:
            if self.n_left:
                self.n_done += 1
                self.track_best(values)

    def review(self, values: HostArray) -> None:
        """Take in the next round."""
        self.n_done += 1
        self.track_best(values)
        last_part = PART_NAMES[len(values) - 1]
        self.progress.show_round(f"{last_part} {self.metrics[0].name}", values[-1, 0])
        if not self.callbacks:
            return
        names = [metric.name for metric in self.metrics]
        report = {}
        for part_name, own_values in zip(PART_NAMES, values.tolist(), strict=False):
            report[part_name] = dict(zip(names, own_values, strict=True))
        # Every callback sees the round, even after one has asked to stop.
        wishes_to_stop = [callback(self.n_done, report) for callback in self.callbacks]
        if any(wishes_to_stop):
            self.n_rounds = self.n_done
