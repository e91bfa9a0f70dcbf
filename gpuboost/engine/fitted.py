"""A fitted model without its estimator."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from gpuboost.array_types import Array, HostArray
from gpuboost.data.schema import Schema
from gpuboost.kernels.protocol import Kernels, Matrix
from gpuboost.model.forest import Forest


def squeeze(values: Array) -> Array:
    """Drop the axis of outputs if there is one output."""
    return values[..., 0] if values.shape[-1] == 1 else values


@dataclass(frozen=True)
class Fitted:
    forest: Forest
    schema: Schema
    statistics: dict[int, HostArray]  # by feature, [level]
    landmarks: HostArray  # [feature, landmark]
    # Of a survival model: the event times, and the logarithm of the cumulative hazard at each.
    baseline: HostArray = field(default_factory=lambda: np.empty((2, 0)))


class Opened(NamedTuple):
    """Rows to predict."""

    kernels: Kernels
    matrix: Matrix
    deliver: Callable[[Array], Array]  # moves a result to the input's library and device

    def add_trees(self, forest: Forest, start: Array) -> Array:
        return self.kernels.predict(self.matrix, forest.packed(self.matrix.dtype), start)
