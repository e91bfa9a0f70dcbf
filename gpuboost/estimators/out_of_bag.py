"""What a forest's fit makes of each row's raw score by the trees that have left that row out."""

import math
from dataclasses import replace

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.data.copies import CopyFinder
from gpuboost.data.dataset import Dataset
from gpuboost.data.schema import Schema
from gpuboost.data.target_matrix import has_any_target
from gpuboost.data.targets import Targets
from gpuboost.engine.calibrating import calibrate
from gpuboost.engine.held_out import HeldOut
from gpuboost.engine.label_metrics import are_all_right
from gpuboost.engine.result import FitResult
from gpuboost.engine.scaling import choose_target_shift
from gpuboost.kernels.formulas import ARRAY_FORMULAS
from gpuboost.model.model import MULTILABEL, Model

FEWEST_COPIES = 0.01  # as a share of the rows. Fewer hardly move a score, and are not worth the time that weights take.


def merge_copies(training: Dataset, schema: Schema) -> tuple[Dataset, HostArray | slice]:
    """Replace each set of copies by one row of their total weight, or a tree could learn from a left-out row's copy.

    The second result has, for each of all workers' rows, its place among the merged rows.
    """
    originals = CopyFinder(training, schema).find_originals(training.targets.target)
    is_original = originals == np.arange(len(originals))
    if np.count_nonzero(~is_original) < FEWEST_COPIES * len(originals):
        return training, slice(None)
    own_weight = np.ones(training.n_rows) if training.targets.weight is None else training.targets.weight
    totals = np.zeros(len(originals))
    np.add.at(totals, originals, training.gather(own_weight))  # It adds in the order of the rows.
    numbers = training.numbers_of(slice(0, training.n_rows))
    merged = training.with_weight(totals[numbers]).take(np.flatnonzero(is_original[numbers]))
    return merged, np.searchsorted(np.flatnonzero(is_original), originals)


def with_out_of_bag(result: FitResult, scores: HostArray, training: Dataset, is_kept: HostArray) -> FitResult:
    """The result with its out-of-bag predictions and their score. They also calibrate a regressor's intervals.

    `scores` is [row, output] for all workers' training rows. `is_kept` has a flag for each row that the user gave
    to any worker, which is set if its weight is above zero.
    """
    model = result.model
    rows = gather_targets(training)
    has_scores = ~np.isnan(scores).any(axis=1)

    of_all_rows = model.predictions(np.nan_to_num(scores), ARRAY_FORMULAS)
    predictions = np.full((len(is_kept), *of_all_rows.shape[1:]), np.nan)
    predictions[np.flatnonzero(is_kept)[has_scores]] = of_all_rows[has_scores]
    predictions.flags.writeable = False

    is_judged = has_scores & has_any_target(rows.target) if rows.target.ndim == 2 else has_scores
    judged = np.flatnonzero(is_judged)
    score = score_rows(model, scores[judged], rows.take(judged)) if len(judged) else math.nan
    if model.task == "regression" and len(judged):
        model = calibrate(model, HeldOut(scores, rows.target, rows.weight))
    return replace(result, model=model, out_of_bag_score=score, out_of_bag_predictions=predictions)


def gather_targets(training: Dataset) -> Targets:
    """Those of all workers' rows, as float64 and with weights of at most 1."""
    target = training.gather(training.targets.target).astype(np.float64)
    if training.targets.weight is None:
        return Targets(target, None)
    weight = training.gather(training.targets.weight).astype(np.float64)
    return Targets(target, weight / weight.max())


def score_rows(model: Model, scores: HostArray, rows: Targets) -> float:
    """What the estimator's `score` measures, but by exact sums."""
    if model.task == MULTILABEL:
        is_right = are_all_right(rows.target, model.likely_labels(scores, ARRAY_FORMULAS))
        return rows.mean(is_right.astype(np.float64))
    if model.classes is not None:
        is_right = model.likeliest_classes(scores, ARRAY_FORMULAS) == rows.target
        return rows.mean(is_right.astype(np.float64))
    columns = enumerate(rows.by_column())
    by_column = [r_squared(own, scores[rows.rows_with(column), column]) for column, own in columns if own.n_rows]
    return math.fsum(by_column) / len(by_column)


def r_squared(rows: Targets, predicted: HostArray) -> float:
    """For one target. If that is constant, it is 1 for right predictions and else 0, as in scikit-learn."""
    shift = choose_target_shift(rows)  # Squares in the user's units could overflow.
    target = np.ldexp(rows.target, shift)
    errors = np.ldexp(predicted, shift) - target
    deviations = target - rows.mean(target)
    squared_error = rows.mean(errors * errors)
    variance = rows.mean(deviations * deviations)
    if variance == 0:
        return float(squared_error == 0)
    return 1 - squared_error / variance
