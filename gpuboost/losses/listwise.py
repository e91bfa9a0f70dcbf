"""Listwise losses, in which a row's gradient depends on other rows: those of its query, or those at risk with it.

A formula for one row cannot express that. So such a loss sorts the rows once, and builds tables for them on the device.
In each round array code computes all derivatives from those tables, and the engine hands them to the kernels.
A kernel set with a `RoundQueue` is given the tables instead, and does the same within its recorded cycle.
"""

from abc import ABC, abstractmethod
from typing import Protocol

import numpy as np

from gpuboost.array_types import Array, HostArray
from gpuboost.data.targets import Targets
from gpuboost.exact.values import Value
from gpuboost.kernels.protocol import Kernels
from gpuboost.kernels.round_queue import RoundQueue
from gpuboost.losses.base import LARGEST_LOG_ODDS_STEP, Loss, Row


class ListwiseCache(Protocol):
    """The tables that a listwise loss builds once for a set of rows. With them, it needs only the scores."""

    def derivatives(self, scores: Array) -> tuple[Array, Array]:
        """The gradients and hessians, with the sample weights applied. All three arrays are float64 [row]."""

    def queue_derivatives(self, queue: RoundQueue, rows: slice) -> None:
        """Have the queue compute the same, for the fit's training rows. The tables must be on the host."""


class ListwiseLoss(Loss, ABC):
    """A listwise loss with one output. Its target is [row, 2], and each subclass says what the columns are."""

    @abstractmethod
    def make_cache(self, rows: Targets, kernels: Kernels) -> ListwiseCache:
        """Build the tables for these rows on the kernels' device. The result also computes this loss's metrics."""

    def row_derivatives(self, row: Row) -> tuple[Value, Value]:
        """The derivatives that the kernels were handed, as they are."""
        return row.gradient, row.hessian

    def intercept(self, rows: Targets, parameters: HostArray) -> HostArray:
        """Zero, since only differences of scores matter."""
        return np.zeros(1)

    def step_bound(self, learning_rate: float) -> float:
        """That of a classifier, since a difference of two scores is the log-odds that one row comes first."""
        return LARGEST_LOG_ODDS_STEP / learning_rate
