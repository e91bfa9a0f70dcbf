"""What each row has besides its features."""

from fractions import Fraction
from typing import NamedTuple

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.communicator import ALONE, Communicator


class Targets(NamedTuple):
    """The rows that a loss is fitted to, on the host. In a distributed fit they are one worker's share."""

    target: HostArray  # [row], or [row, column]
    weight: HostArray | None  # [row], above zero
    offset: HostArray | None = None  # [row]
    communicator: Communicator = ALONE  # the way to the workers that hold the other rows

    @property
    def n_rows(self) -> int:
        """Those of this worker."""
        return len(self.target)

    @property
    def total_weight(self) -> Fraction:
        """That of all workers' rows."""
        if self.weight is None:
            return Fraction(self.communicator.total_count(self.n_rows))
        return self.communicator.exact_sum(self.weight.astype(np.float64))

    def mean(self, values: HostArray) -> float:
        """The weighted mean of a value for each row, over all workers."""
        weighted = values if self.weight is None else values * self.weight
        return float(self.communicator.exact_sum(weighted) / self.total_weight)

    def take(self, rows: slice | HostArray) -> "Targets":
        weight = None if self.weight is None else self.weight[rows]
        offset = None if self.offset is None else self.offset[rows]
        return Targets(self.target[rows], weight, offset, self.communicator)
