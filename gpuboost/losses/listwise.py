"""Losses in which a row's gradient depends on other rows. Array code computes them on the device each round."""

from abc import ABC, abstractmethod
from typing import Any, Protocol

import numpy as np

from gpuboost.array_types import Array, HostArray
from gpuboost.data.targets import Targets
from gpuboost.exact.expression import Value
from gpuboost.kernels.protocol import Kernels
from gpuboost.losses.base import LARGEST_STEP, Loss, Row


class Arrangement(Protocol):
    """Rows put in the order that a loss needs, with their tables on the device."""

    def derivatives(self, scores: Array) -> tuple[Array, Array]:
        """The weighted gradients and hessians as float64 [row]."""


class ListLoss(Loss, ABC):
    """Its target is [row, 2]. The kernels are given each round's gradients and hessians."""

    @abstractmethod
    def arrange(self, rows: Targets, kernels: Kernels) -> Any:
        """An `Arrangement`, which also serves this loss's metrics."""

    def row_derivatives(self, row: Row) -> tuple[Value, Value]:
        return row.gradient, row.hessian

    def intercept(self, rows: Targets, parameters: HostArray) -> HostArray:
        return np.zeros(1)  # only differences of scores matter

    def step_bound(self, learning_rate: float) -> float:
        return LARGEST_STEP / learning_rate
