"""Sample weights as whole numbers, whose sums are exact in any order and on any number of workers."""

import math
from typing import NamedTuple

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.communicator import Communicator


class WholeWeights(NamedTuple):
    """A row's weight is its units times 2**exponent."""

    units: HostArray  # [row]: int64, at least 1
    exponent: int


def common_weight(weight: HostArray, communicator: Communicator) -> float | None:
    """The one weight that all workers' rows have, or None if their weights differ."""
    heaviest = communicator.max_magnitude(weight)
    n_lighter = communicator.total_count(np.count_nonzero(weight < heaviest))
    return None if n_lighter else heaviest


def whole_weights(weight: HostArray, communicator: Communicator, total_bits: int) -> WholeWeights:
    """Round positive weights to so many bits below their total over all workers, which then is below 2**(bits + 1).

    The unit is the largest power of two that divides them all. So weights such as 1, 2 and 3 stay as they are.
    """
    _, exponent_of_heaviest = math.frexp(communicator.max_magnitude(weight))
    with np.errstate(under="ignore"):
        below_one = np.ldexp(weight, -exponent_of_heaviest, dtype=np.float64)  # Their total cannot overflow.
    _, exponent_of_total = math.frexp(communicator.exact_sum(below_one))
    shift = total_bits - exponent_of_total
    units = np.maximum(np.rint(below_one * 2.0**shift), 1).astype(np.int64)

    bits_in_use = int(np.bitwise_or.reduce(communicator.allgather(np.bitwise_or.reduce(units))))
    n_trailing_zeros = (bits_in_use & -bits_in_use).bit_length() - 1
    return WholeWeights(units >> n_trailing_zeros, exponent_of_heaviest - shift + n_trailing_zeros)


def units_before_rows(units: HostArray, row_numbers: HostArray | None, communicator: Communicator) -> HostArray:
    """[row]: the units of all workers' rows that have lower numbers. `row_numbers` is as in `Dataset`."""
    own_units_before = np.cumsum(units) - units
    if row_numbers is None:
        return own_units_before
    # A worker's rows come in a few runs of consecutive numbers, so workers need only exchange the totals of those.
    run_starts = np.flatnonzero(np.diff(row_numbers, prepend=-2) > 1)
    own_first_numbers = row_numbers[run_starts]
    first_numbers = np.concatenate(communicator.allgather(own_first_numbers))
    totals = np.concatenate(communicator.allgather(np.add.reduceat(units, run_starts)))
    order = np.argsort(first_numbers)
    units_before_run = np.cumulative_sum(totals[order], include_initial=True)
    own_runs = np.searchsorted(first_numbers[order], own_first_numbers)
    others_units_before = units_before_run[own_runs] - own_units_before[run_starts]
    return own_units_before + np.repeat(others_units_before, np.diff(run_starts, append=len(units)))
