"""What each training row says about its label's effect on the score.

That is the loss's gradient and hessian before the first round, so it follows the loss, the weights and the offset: for
counts it compares claims with exposure, and for survival it compares events with the time at risk.
"""

import math
from collections.abc import Iterator
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.data.dataset import Dataset
from gpuboost.data.targets import Targets
from gpuboost.exact.interpreter import run_in_blocks
from gpuboost.exact.program import trace
from gpuboost.kernels.loading import numpy_kernels
from gpuboost.losses.averaging import ClassShares
from gpuboost.losses.base import ROW, Loss
from gpuboost.losses.classification import ClassLoss, Softmax, class_weights
from gpuboost.losses.listwise import ListwiseLoss
from gpuboost.losses.normal import Normal
from gpuboost.losses.ranking import LambdaRank
from gpuboost.losses.regression import SquaredError
from gpuboost.losses.residuals import target_less_offset

MOST_SIGNALS = 16
RANK_SAMPLE_ROWS = 10_000


class Signal(NamedTuple):
    """Both arrays are [row], with the sample weights applied. A set of rows calls for the step residual / hessian."""

    residual: HostArray  # the negative gradient
    hessian: HostArray


def label_signals(loss: Loss, dataset: Dataset, rows: Targets, target_shift: int) -> Iterator[Signal]:
    """About one signal for each output. `rows` are the dataset's targets, multiplied by 2**target_shift."""
    is_multilabel = isinstance(loss, ClassLoss | ClassShares) and rows.target.ndim == 2
    if is_multilabel or rows.differs_by_column:
        yield from signals_by_column(loss, dataset, rows, target_shift)
        return
    for residual, hessian in islice(unweighted_signals(loss, dataset, rows, target_shift), MOST_SIGNALS):
        yield standardize(residual, hessian, rows)


def signals_by_column(loss: Loss, dataset: Dataset, rows: Targets, target_shift: int) -> Iterator[Signal]:
    """The signals of a fit to each column of targets alone. A row without that target says nothing in them."""
    if isinstance(loss, ClassLoss | ClassShares):
        own_counts = np.array([np.count_nonzero(rows.target == value, axis=0) for value in (0, 1)])
        n_telling_rows = rows.communicator.allreduce(own_counts).min(axis=0)
    else:
        n_telling_rows = rows.communicator.allreduce(np.count_nonzero(~np.isnan(rows.target), axis=0))
    most_telling = np.argsort(-n_telling_rows, kind="stable")[:MOST_SIGNALS]
    columns = sorted(most_telling[n_telling_rows[most_telling] > 0].tolist())

    def signals_of(column: int) -> Iterator[Signal]:
        for own in label_signals(loss.for_targets(1), dataset.having(column), rows.of_column(column), target_shift):
            of_all_rows = np.zeros((len(own), rows.n_rows))
            of_all_rows[:, rows.rows_with(column)] = own
            yield Signal(*of_all_rows)

    # Each column's first signal comes before any column's second.
    return islice(chain.from_iterable(zip(*map(signals_of, columns), strict=True)), MOST_SIGNALS)


def unweighted_signals(loss: Loss, dataset: Dataset, rows: Targets, target_shift: int) -> Iterator[Signal]:
    ones = np.ones(rows.n_rows)
    if isinstance(loss, Softmax) or (isinstance(loss, ClassShares) and loss.n_classes > 2):
        # At the priors, a class's gradient is its flag less a constant, and its hessian is a constant.
        for code in np.argsort(-class_weights(rows, loss.n_outputs), kind="stable"):
            yield Signal((rows.target == code).astype(np.float64), ones)
    elif isinstance(loss, LambdaRank):
        # Before the first round all scores tie, and the gradients would say more about the ties than about the rows.
        yield Signal(relevance_within_query(rows), ones)
    elif isinstance(loss, ListwiseLoss):
        yield listwise_signal(loss, rows)
    elif isinstance(loss, Normal):
        values = target_less_offset(rows)
        deviations = values - rows.mean(values)
        yield Signal(deviations, ones)
        yield Signal(rough_ranks(np.abs(deviations), dataset), ones)  # This is for the spread.
    elif loss.link != "identity" or isinstance(loss, SquaredError | ClassShares):
        yield from derivatives_at_intercept(loss, rows, target_shift)
    else:
        # A robust loss's gradient tells only on which side of the intercept a target lies. Its rank tells how far.
        for target in np.atleast_2d(rows.target.T):
            yield Signal(rough_ranks(target_less_offset(rows._replace(target=target)), dataset), ones)
        for residual, _ in derivatives_at_intercept(loss, rows, target_shift):
            yield Signal(residual, ones)


def derivatives_at_intercept(loss: Loss, rows: Targets, target_shift: int) -> Iterator[Signal]:
    program = trace(loss.row_derivatives(ROW))
    parameters = loss.row_parameters(rows, target_shift)
    offset = np.zeros(1) if rows.offset is None else rows.offset
    target_by_output = np.broadcast_to(rows.target.T, (loss.n_outputs, rows.n_rows))
    for target, intercept, parameter in zip(
        target_by_output, loss.intercept(rows, parameters), parameters, strict=True
    ):
        inputs = {"score": intercept + offset, "target": target, "parameter": np.array([parameter])}
        gradient, hessian = (np.broadcast_to(each, target.shape) for each in run_in_blocks(program, inputs))
        # A derivative that is not finite ends the first round with an error, which says more than one from here could.
        is_finite = np.isfinite(gradient) & np.isfinite(hessian)
        residual = np.where(is_finite, -gradient, 0).astype(np.float64)
        yield Signal(residual, np.where(is_finite & (hessian > 0), hessian, 0).astype(np.float64))


def listwise_signal(loss: ListwiseLoss, rows: Targets) -> Signal:
    scores = np.zeros(rows.n_rows) if rows.offset is None else rows.offset
    gradient, hessian = loss.make_cache(rows, numpy_kernels()).derivatives(scores)
    weight = 1.0 if rows.weight is None else rows.weight  # The loss has applied it.
    return Signal(-gradient / weight, np.maximum(hessian, 0) / weight)


def relevance_within_query(rows: Targets) -> HostArray:
    """Each row's relevance less the mean of its query. Grades are whole numbers, so their sums are exact."""
    relevance, query_ids = rows.target.T
    _, query, sizes = np.unique(query_ids, return_inverse=True, return_counts=True)
    return relevance - (np.bincount(query, weights=relevance) / sizes)[query]


def rough_ranks(values: HostArray, dataset: Dataset) -> HostArray:
    """Each value's rank from 0 to 1, among those of evenly spaced rows. Equal values share their middle rank."""
    stride = 1 + dataset.communicator.total_count(len(values)) // RANK_SAMPLE_ROWS
    is_sampled = dataset.numbers_of(slice(0, len(values))) % stride == 0
    own_sample = values[is_sampled & ~np.isnan(values)]
    sample = np.sort(np.concatenate(dataset.communicator.allgather(own_sample)))
    twice_the_ranks = np.searchsorted(sample, values, side="left") + np.searchsorted(sample, values, side="right")
    return twice_the_ranks / (2 * max(len(sample), 1))


def standardize(residual: HostArray, hessian: HostArray, rows: Targets) -> Signal:
    """Weigh a signal, after giving its hessians the mean 1, and its residuals the mean 0 and the variance 1.

    Statistics then have no unit, so float32 holds them, and those of two sets of rows can be compared.
    """
    mean_hessian = rows.mean(hessian)
    hessian = hessian / mean_hessian if mean_hessian > 0 else np.ones(len(hessian))
    residual = residual - hessian * rows.mean(residual)
    deviation = math.sqrt(rows.mean(residual * residual))
    if deviation > 0:
        residual = residual / deviation
    if rows.weight is None:
        return Signal(residual, hessian)
    return Signal(residual * rows.weight, hessian * rows.weight)
