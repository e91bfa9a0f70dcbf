"""Held-out predictions, and how a fit keeps those of the round that it chooses.

The kernels log the scores of some validation rows after each round, beside the metrics. So they cost no walk down the
trees, no pass over the features, and no wait of their own.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.engine.monitor import Monitor
from gpuboost.engine.training_data import VALIDATION, TrainingData
from gpuboost.exact.hashing import HOLD_OUT, MASK, combine, derive_key

MOST_ROWS = 20_000  # So many tell a coverage of 0.9 to within 0.002, and reach one of 0.9999.
MOST_SCORES = 1 << 17  # With many outputs there are fewer rows,
FEWEST_ROWS = 2000  # but no fewer than these.
MOST_MEASURED_SCORES = 1 << 19  # A metric needs whole queries, and all of a rare class. So many hold a trial's fold.


class HeldOut(NamedTuple):
    """Rows of all workers, with the raw scores of trees that have not learnt from them. All are in the user's units."""

    scores: HostArray  # [row, output], with any offset. A row with a NaN has no prediction, and is left out.
    target: HostArray  # [row], or [row, target] with NaN for a missing one
    weight: HostArray | None  # [row], above zero

    @classmethod
    def join(cls, parts: Sequence["HeldOut"]) -> "HeldOut":
        scores, targets, weights = zip(*parts, strict=True)
        weight = None if weights[0] is None else np.concatenate(weights)
        return cls(np.concatenate(scores), np.concatenate(targets), weight)

    def take(self, rows: HostArray) -> "HeldOut":
        return HeldOut(self.scores[rows], self.target[rows], None if self.weight is None else self.weight[rows])

    def sampled(self) -> "HeldOut":
        """The rows that have a prediction, or a sample of them if they are more than are wanted."""
        rows = np.flatnonzero(np.isfinite(self.scores).all(axis=1))
        return self.take(rows[sample_held_rows(rows, len(rows), count_wanted_rows(self.scores.shape[1]))])


def count_wanted_rows(n_outputs: int) -> int:
    return max(min(MOST_ROWS, MOST_SCORES // n_outputs), FEWEST_ROWS)


def sample_held_rows(row_numbers: HostArray, n_rows: int, n_wanted: int) -> HostArray:
    """Where the rows of a sample stand in `row_numbers`. It has about `n_wanted` of all workers' `n_rows`."""
    share = n_wanted / max(n_rows, n_wanted)
    return np.flatnonzero(combine(derive_key(0, HOLD_OUT, 2), row_numbers) <= int(share * MASK))


class ScoreLog:
    """The scores of a sample of one booster's validation rows, after the rounds that may yet be chosen.

    Attributes
    ----------
    rows : ndarray
        This worker's rows of the sample, counted among its training and validation rows.
    logged_rows : ndarray
        Any training rows that are logged too, and then those. They rise.
    n_rows : int
        The logged rows of all workers.
    by_round : dict
        The scaled scores as [output, logged row], by the number of rounds done.
    """

    def __init__(self, data: TrainingData, n_folds: int = 1, wants_many_rows: bool = False) -> None:
        """The `n_folds` boosters that advance together share the rows that are wanted."""
        self.data = data
        validation = data.parts[VALIDATION]
        numbers = validation.numbers_of(slice(0, validation.n_rows))
        n_held_rows = data.communicator.total_count(validation.n_rows)
        n_wanted = count_wanted_rows(data.loss.n_outputs) // n_folds
        if wants_many_rows:
            n_wanted = max(n_wanted, MOST_MEASURED_SCORES // data.loss.n_outputs)
        sampled = sample_held_rows(numbers, n_held_rows, n_wanted)
        self.sample = validation.take(sampled)
        self.rows = data.n_train + sampled
        self.logged_rows = self.rows
        self.n_rows = data.communicator.total_count(len(sampled))
        self.by_round: dict[int, HostArray] = {}

    def follow(self, training_rows: HostArray) -> None:
        """Log these rows too. It must be called before the booster is made."""
        self.logged_rows = np.concatenate([training_rows, self.rows])
        self.n_rows = self.data.communicator.total_count(len(self.logged_rows))

    def add(self, n_rounds_before: int, scores: HostArray) -> None:
        """Take in a burst's scores, as [round, output, row]."""
        for n_rounds, own_scores in enumerate(scores, start=n_rounds_before + 1):
            self.by_round[n_rounds] = own_scores.copy()

    def forget(self, monitor: Monitor) -> None:
        """Drop the rounds that the monitor is done with, apart from the first and the best."""
        wanted = (1, monitor.best_round)
        self.by_round = {
            n_rounds: scores
            for n_rounds, scores in self.by_round.items()
            if n_rounds in wanted or n_rounds >= monitor.n_done
        }

    def part_way(self, n_rounds: float, best_round: int) -> HostArray:
        """The scores for a choice that doubts the best round, and so has that much less of what the rounds added."""
        first, best = self.by_round[1], self.by_round[best_round]
        if n_rounds == best_round:
            return best
        return first + (best - first) * ((n_rounds - 1) / (best_round - 1))

    def split(self, scaled_scores: HostArray) -> tuple[HostArray, HostArray]:
        """From the form of `by_round` to the user's units as [row, output]: of the sample, and of the training rows."""
        scores = self.data.score_scale.in_users_units(scaled_scores.T)
        n_training_rows = len(self.logged_rows) - len(self.rows)
        return scores[n_training_rows:], scores[:n_training_rows]

    def held_out(self, scaled_scores: HostArray) -> HeldOut:
        """All workers' rows, given this worker's scores in the form of `by_round`."""
        sample = self.sample
        scores, _ = self.split(scaled_scores)
        weight = None if sample.targets.weight is None else sample.gather(sample.targets.weight).astype(np.float64)
        return HeldOut(sample.gather(scores), sample.gather(sample.targets.target).astype(np.float64), weight)
