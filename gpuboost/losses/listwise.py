"""Losses in which a row's gradient depends on other rows. Array code computes them on the device each round."""

from abc import ABC, abstractmethod
from typing import Any, Protocol

import numpy as np

from gpuboost.exact import Array, HostArray
from gpuboost.exact.expression import Value
from gpuboost.kernels.protocol import Kernels
from gpuboost.losses.base import LARGEST_STEP, Loss, Row, Targets


class Arrangement(Protocol):
    """Rows put in the order that a loss needs, with their tables on the device."""

    def derivatives(self, scores: Array) -> tuple[Array, Array]:
        """The weighted gradients and hessians as float64 [row]."""


class ListLoss(Loss, ABC):
    """Its target is [row, 2]. The kernels get each round's gradients in place of targets, and hessians of weights."""

    @abstractmethod
    def arrange(self, rows: Targets, kernels: Kernels) -> Any:
        """An `Arrangement`, which also serves this loss's metrics."""

    def row_derivatives(self, row: Row) -> tuple[Value, Value]:
        return row.target.astype("float32"), row.weight

    def intercept(self, rows: Targets, parameters: HostArray) -> HostArray:
        return np.zeros(1)  # only differences of scores matter

    def step_bound(self, learning_rate: float) -> float:
        return LARGEST_STEP / learning_rate
