"""Making a fold's held-out scores stand for those of the final model.

The two models have other rows and other rounds. Where a few large targets steer a fit, as under squared error with a
skewed target, they can put most rows at levels that differ by far more than those rows' errors do. Intervals from the
fold's errors would then miss most of them. So the models' scores are compared rank by rank, on rows that both have
learnt from, and the held-out scores move by the same differences. No target is read.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.data.dataset import Dataset
from gpuboost.engine.held_out import HeldOut, ScoreLog, count_wanted_rows, sample_held_rows
from gpuboost.engine.tails import group_by_key
from gpuboost.model.calibration import interpolate
from gpuboost.model.forest import require
from gpuboost.model.model import Model

HELD_ROWS_PER_COMPARED_ROW = 10


class FoldScores(NamedTuple):
    """What one fold of a trial has predicted, for the rows of all workers."""

    held_out: HeldOut
    compared_rows: HostArray  # some of its training rows, by their numbers among those of the final fit
    compared_scores: HostArray  # [compared row, output]

    def matched(self, final_scores: HostArray) -> HeldOut:
        """`final_scores` are the final model's for the compared rows."""
        return self.held_out._replace(scores=match_scores(self.held_out.scores, self.compared_scores, final_scores))


def needs_matching(model: Model) -> bool:
    """The shift of a quantile, or of a spread from residuals, is part of the model. It must follow from folds alone."""
    has_untaught_spread = model.link.has_spread and not model.has_taught_spread
    return not model.quantiles and not has_untaught_spread


def sample_compared_rows(row_numbers: HostArray, n_rows: int, n_outputs: int) -> HostArray:
    """Where they stand in `row_numbers`, which are this worker's of a fold's `n_rows` training rows."""
    return sample_held_rows(row_numbers, n_rows, count_wanted_rows(n_outputs) // HELD_ROWS_PER_COMPARED_ROW)


def match_scores(held_scores: HostArray, fold_scores: HostArray, final_scores: HostArray) -> HostArray:
    """All are [row, output]. The last two are for the same rows, in any order."""
    if len(fold_scores) == 0:
        return held_scores
    matched = []
    for held, of_fold, of_final in zip(held_scores.T, np.sort(fold_scores.T), np.sort(final_scores.T), strict=True):
        groups = group_by_key(of_fold)
        knots = np.array([middle_value(of_fold[ranks]) for ranks in groups])
        differences = np.array([middle_value(of_final[ranks] - of_fold[ranks]) for ranks in groups])
        matched.append(held + interpolate(knots, differences, held))
    return np.column_stack(matched)


def middle_value(values: HostArray) -> float:
    return float(np.sort(values)[len(values) // 2])


# In a trial


def follow_compared_rows(log: ScoreLog, whole: Dataset, training_rows: HostArray) -> HostArray:
    """Have a fold log some of its training rows. The result has their numbers in `whole`, for all workers."""
    numbers = training_rows if whole.row_numbers is None else whole.row_numbers[training_rows]
    communicator = whole.communicator
    sampled = sample_compared_rows(numbers, communicator.total_count(len(numbers)), log.data.loss.n_outputs)
    log.follow(sampled)
    return np.concatenate(communicator.allgather(numbers[sampled]))


def read_fold(log: ScoreLog, scaled_scores: HostArray, compared_rows: HostArray) -> FoldScores:
    _, own_scores = log.split(scaled_scores)
    compared_scores = np.concatenate(log.data.communicator.allgather(own_scores))
    return FoldScores(log.held_out(scaled_scores), compared_rows, compared_scores)


# In a checkpoint


def fold_arrays(folds: Sequence[FoldScores]) -> dict[str, HostArray]:
    arrays: dict[str, HostArray] = {}
    for number, (held_out, rows, scores) in enumerate(folds):
        own_arrays = held_out._asdict() | {"compared_rows": rows, "compared_scores": scores}
        arrays |= {f"trial/{number}/{name}": values for name, values in own_arrays.items() if values is not None}
    return arrays


def restore_folds(arrays: Mapping[str, HostArray], n_outputs: int) -> tuple[FoldScores, ...]:
    folds: list[FoldScores] = []
    while f"trial/{len(folds)}/scores" in arrays:
        folds.append(restore_fold(arrays, f"trial/{len(folds)}", n_outputs))
    return tuple(folds)


def restore_fold(arrays: Mapping[str, HostArray], name: str, n_outputs: int) -> FoldScores:
    scores, target, weight = arrays[f"{name}/scores"], arrays[f"{name}/target"], arrays.get(f"{name}/weight")
    n_rows = len(scores)
    require(scores.shape == (n_rows, n_outputs) and target.shape in [(n_rows,), scores.shape], "held-out predictions")
    require(weight is None or (weight.shape == (n_rows,) and (weight > 0).all()), "held-out predictions")
    compared_rows, compared_scores = arrays[f"{name}/compared_rows"], arrays[f"{name}/compared_scores"]
    require(compared_scores.shape == (*compared_rows.shape, n_outputs), "held-out predictions")
    return FoldScores(HeldOut(scores, target, weight), compared_rows, compared_scores)
