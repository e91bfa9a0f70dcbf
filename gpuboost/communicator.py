"""How the workers of a distributed fit, which each hold some of its rows, reduce over all of them.

Every reduction is exact, so its result does not depend on how the rows are shared out. An ordinary fit is the case of
one worker, `ALONE`, and runs the same code.
"""

from collections.abc import Callable
from fractions import Fraction
from typing import Any, Generic, SupportsInt, TypeVar

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.exact.sums import fixed_point_sum

Message = TypeVar("Message")
Value = TypeVar("Value")


class Communicator:
    """A worker on its own. A transport sets `rank` and `size`, and overrides `allgather` and `allreduce`.

    All workers must make the same calls in the same order, and all get the same answers.
    """

    rank: int = 0  # this worker's number
    size: int = 1  # the number of workers

    def allgather(self, value: Message) -> list[Message]:
        """Every worker's value, by rank. It takes whatever can be pickled, and serves to set up a fit."""
        return [value]

    def allreduce(self, integers: HostArray) -> HostArray:
        """The elementwise sum of every worker's int64 array. It is all that the rounds of a fit need."""
        return integers

    def total_count(self, number: SupportsInt) -> int:
        """The sum of every worker's whole number."""
        return sum(self.allgather(int(number)))

    def max_magnitude(self, values: HostArray) -> float:
        """The largest absolute value among all workers' values, or 0 if there are none."""
        highest = float(values.max(initial=0))
        lowest = float(values.min(initial=0))
        return max(self.allgather(max(highest, -lowest)))

    def exact_sum(self, values: HostArray) -> Fraction:
        """The `fixed_point_sum` of all workers' float64 values."""
        own_sum = fixed_point_sum(values, self.max_magnitude(values))
        return sum(self.allgather(own_sum), Fraction())

    def order_statistic(self, values: HostArray, place: int) -> float:
        """`sorted(values)[place]` over all workers' float64 values, none of which is negative.

        Such floats sort as their bits do when read as integers. The answer's bits are the largest integer that has at
        most `place` values below it. That is found a byte at a time, from the top, so workers exchange only counts.
        """
        if self.size == 1:
            return float(np.partition(values, place)[place])
        keys = np.sort(values + 0.0).view(np.int64)  # Adding zero turns −0.0 into 0.0.
        known_bits = 0
        for shift in range(56, -1, -8):
            n_candidates = 128 if shift == 56 else 256  # The top byte holds the sign bit, which is clear.
            candidates = known_bits + (np.arange(n_candidates) << shift)
            n_below = self.allreduce(np.searchsorted(keys, candidates))
            known_bits = int(candidates[n_below <= place][-1])
        return float(np.int64(known_bits).view(np.float64))


ALONE = Communicator()


class CachedCollective(Generic[Value]):
    """As `functools.cached_property`, for a value that all workers work out together.

    In Python 3.11 that holds one lock for all instances. Workers that are threads of one process would then wait for
    each other for ever: one inside for its peers, and the others for the lock.
    """

    def __init__(self, compute: Callable[[Any], Value]) -> None:
        self.compute = compute

    def __get__(self, instance: object, owner: type | None = None) -> Value:
        value = self.compute(instance)
        vars(instance)[self.compute.__name__] = value  # From now on this is found first.
        return value
