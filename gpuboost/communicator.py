"""The processes that each hold some of a fit's rows, and exact reductions over all of them."""

from fractions import Fraction
from typing import Any

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.exact.sums import fixed_point_sum


class Communicator:
    """A process on its own. A transport sets `rank` and `size`, and overrides `allgather` and `allreduce`.

    All peers make the same calls in the same order, and get the same answers.
    """

    rank, size = 0, 1

    def allgather(self, value: Any) -> list[Any]:
        """Every peer's value, by rank. For setting up a fit."""
        return [value]

    def allreduce(self, integers: HostArray) -> HostArray:
        """The all-reduce: the sum of every peer's int64 array. It is all that rounds need."""
        return integers

    def total_count(self, number: Any) -> int:
        return sum(self.allgather(int(number)))

    def max_magnitude(self, values: HostArray) -> float:
        """The largest magnitude."""
        return max(self.allgather(max(float(values.max(initial=0)), -float(values.min(initial=0)))))

    def exact_sum(self, values: HostArray) -> Fraction:
        return sum(self.allgather(fixed_point_sum(values, self.max_magnitude(values))), Fraction())

    def order_statistic(self, values: HostArray, place: int) -> float:
        """The value at a place in the order of all peers' float64 values, none of which is negative."""
        if self.size == 1:
            return float(np.partition(values, place)[place])
        keys, found = np.sort(values + 0.0).view(np.int64), 0  # such floats sort as their bits do
        for shift in range(56, -1, -8):
            bounds = found + (np.arange(128 if shift == 56 else 256) << shift)
            found = int(bounds[self.allreduce(np.searchsorted(keys, bounds)) <= place][-1])
        return float(np.int64(found).view(np.float64))


ALONE = Communicator()
