"""How the workers of a distributed fit, which each hold some of its rows, reduce over all of them.

Every reduction is exact, so its result does not depend on how the rows are shared out. An ordinary fit is the case of
one worker, `ALONE`, and runs the same code.
"""

from collections.abc import Callable
from fractions import Fraction
from typing import Any, Generic, SupportsInt, TypeVar

import numpy as np

from gpuboost.array_types import Array, HostArray
from gpuboost.exact.selection import Contenders, Selection, values_of
from gpuboost.exact.sums import fixed_point_sum

Message = TypeVar("Message")
Value = TypeVar("Value")


class Communicator:
    """A worker on its own. A transport sets `rank` and `size`, and overrides the first three methods.

    All workers must make the same calls in the same order, and all get the same answers.
    """

    rank: int = 0  # this worker's number
    size: int = 1  # the number of workers

    def allgather(self, value: Message) -> list[Message]:
        """Every worker's value, by rank. It takes whatever can be pickled, and serves to set up a fit."""
        return [value]

    def allreduce(self, integers: HostArray) -> HostArray:
        """The elementwise sum of every worker's int64 array. It serves the set-up and the metrics."""
        return integers

    def allreduce_in_place(self, message: Array) -> None:
        """Replace a contiguous int64 array by the elementwise sum of every worker's. It is all that a tree needs.

        The workers' arrays have one size, but may differ in shape. Each is NumPy's, or CuPy's on the current GPU. For
        the latter the exchange takes its place in the current stream, as NCCL's does: work that was queued before it
        may still be writing the array, work that is queued after it must see the sum, and the host need not wait.
        """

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

    def select(
        self, sum_digits: Callable[[Selection], HostArray], n_groups: int, want: Callable[[HostArray], HostArray]
    ) -> tuple[HostArray, HostArray]:
        """Each group's least value that has a wanted weight at or below it, and its total weight, over all workers.

        `sum_digits` is as that of `Contenders`, for this worker's values. `want` gives the wanted weights from the
        totals, each a whole number from 1 to its total. The workers exchange only sums of weights.
        """
        selection = Selection(n_groups)

        def sum_over_workers() -> HostArray:
            digit_sums = sum_digits(selection)
            self.allreduce_in_place(digit_sums)
            return digit_sums

        first_sums = sum_over_workers()
        total_weights = first_sums.sum(axis=1)
        wanted_weights = selection.pick_digits(first_sums, want(total_weights).astype(np.int64))
        while not selection.is_finished:
            wanted_weights = selection.pick_digits(sum_over_workers(), wanted_weights)
        return values_of(selection.prefixes), total_weights

    def order_statistic(self, values: HostArray, place: int, repeats: HostArray | None = None) -> float:
        """`sorted(values)[place]` over all workers' float64 values, each as often as its int64 in `repeats` says.

        −0.0 counts as 0.0, since a sort may put the two in either order.
        """
        if self.size > 1:
            weights = np.ones(len(values)) if repeats is None else repeats
            own_values = Contenders(values, weights, groups=np.zeros(len(values), np.intp))
            (value,), _ = self.select(own_values.sum_digits, n_groups=1, want=lambda _: np.array([place + 1]))
        elif repeats is None:
            value = np.partition(values, place)[place]
        else:
            order = np.argsort(values)
            value = values[order[np.searchsorted(np.cumsum(repeats[order]), place + 1)]]
        return float(value) + 0.0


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
