"""The boosting loop. It looks at the device a few times a second, to stop, report and hear Ctrl-C."""

import math
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
from tqdm import tqdm

from gpuboost.array_types import HostArray
from gpuboost.engine.booster import Booster
from gpuboost.engine.metrics import Metric

PARTS = ("train", "validation")
BATCH_SECONDS = 0.25
QUIET_SECONDS = 2.0  # before an automatic progress bar shows

# Called with the number of rounds so far and that round's {part: {metric: value}}. True stops the fit.
Callback = Callable[[int, dict[str, dict[str, float]]], bool | None]


@dataclass
class Monitor:
    """Sees each round's metrics in order, so its decisions do not depend on how rounds are batched."""

    metrics: Sequence[Metric]
    n_rounds: int  # the total to reach
    patience: int | None = None  # None: no early stopping
    callbacks: Sequence[Callback] = ()
    verbose: bool | str = False
    done: int = 0
    best_round: int = 0
    best_value: float = math.inf

    @property
    def horizon(self) -> int:
        """The round at which the fit ends unless it improves."""
        return self.n_rounds if self.patience is None else min(self.n_rounds, self.best_round + self.patience)

    @property
    def kept_rounds(self) -> int:
        return self.done if self.patience is None else self.best_round

    def consider(self, values: HostArray) -> None:
        value = -values[-1, 0] if self.metrics[0].higher_is_better else values[-1, 0]
        if math.isnan(value) and not self.best_round and self.patience is not None:
            raise ValueError(
                f"Early stopping cannot go by {self.metrics[0].name!r}: it is undefined on the validation rows. "
                "Do they lack a class, or an event? Give more of them, or choose another metric."
            )
        if value < self.best_value or not self.best_round:
            self.best_round, self.best_value = self.done, math.inf if math.isnan(value) else value

    def catch_up(self, values: HostArray) -> None:
        """Take in the rounds of a checkpoint, which callbacks have seen before."""
        for each in values:
            if self.done < self.horizon:
                self.done += 1
                self.consider(each)

    def review(self, values: HostArray) -> None:
        """Take in the next round's [part, metric]."""
        self.done += 1
        self.consider(values)
        if self.callbacks:
            names = [metric.name for metric in self.metrics]
            report = {
                part: dict(zip(names, row, strict=True)) for part, row in zip(PARTS, values.tolist(), strict=False)
            }
            if any([callback(self.done, report) for callback in self.callbacks]):  # noqa: C419 (all are called)
                self.n_rounds = self.done


def mean_over_folds(values: Sequence[HostArray]) -> HostArray:
    """Added in order, for the rounds that all have. Folds where a metric is undefined do not count."""
    parts = [each[: min(map(len, values))] for each in values]
    with np.errstate(invalid="ignore"):
        return np.divide(
            sum(np.where(np.isnan(each), 0, each) for each in parts), sum(~np.isnan(each) for each in parts)
        )


def review_rounds(rounds: HostArray, monitor: Monitor, bar: Any) -> None:
    """Show the monitor, and any progress bar, the metrics of each round until the monitor is done."""
    for values in rounds:
        if monitor.done >= monitor.horizon:
            return
        monitor.review(values)
        if bar is not None:
            label = f"{PARTS[len(values) - 1]} {monitor.metrics[0].name}"
            bar.set_postfix_str(f"{label} {values[-1, 0]:.5g}", refresh=False)
            bar.update()


def boost(boosters: Sequence[Booster], monitor: Monitor, after_batch: Callable[[], None] = lambda: None) -> None:
    """Advance one booster, or those of several folds in step, until the monitor is done."""
    if monitor.done and not monitor.best_round and monitor.patience is not None:
        monitor.consider(mean_over_folds([booster.measure_start()[None] for booster in boosters])[0])
    is_watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    is_shown = is_watched if monitor.verbose == "auto" else monitor.verbose
    delay, bar, batch = QUIET_SECONDS if monitor.verbose == "auto" else 0, None, 1
    try:
        if is_shown:
            bar = tqdm(total=monitor.n_rounds, initial=monitor.done, unit="round", delay=delay)
        while monitor.done < monitor.horizon:
            began, n_rounds = time.perf_counter(), min(batch, monitor.horizon - monitor.done)
            rounds = mean_over_folds([booster.advance(n_rounds) for booster in boosters])
            with boosters[0].problem.kernels.paused() if monitor.callbacks else nullcontext():
                review_rounds(rounds, monitor, bar)
            if monitor.done < monitor.horizon and any(booster.diverged for booster in boosters):
                raise ValueError(
                    f"The fit diverged: a gradient or leaf in round {monitor.done + 1} is not finite. "
                    "Lower learning_rate or max_delta_step."
                )
            after_batch()
            fitting = int(n_rounds * BATCH_SECONDS / max(time.perf_counter() - began, 1e-6))
            batch = max(min(fitting, 8 * batch, *(booster.most_rounds for booster in boosters)), 1)
    finally:
        if bar is not None:
            bar.close()
