"""The sparse features' entries as they are binned: finding, counting and copying them."""

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.kernels.cpu.compiler import hot_helper, kernel, unsigned, widen
from gpuboost.kernels.ragged import Ragged, starts_of


@hot_helper
def count_below(numbers: HostArray, start: int, stop: int, bound: int) -> int:
    """The first place from `start` on whose number is at least `bound`, or `stop`. The numbers there must rise."""
    while start < stop:
        middle = (start + stop) >> 1
        is_below = widen(numbers[unsigned(middle)]) < bound
        start = middle + 1 if is_below else start
        stop = stop if is_below else middle
    return start


@kernel
def count_bins(entries: HostArray, counts: HostArray) -> None:
    for index in range(len(entries)):
        counts[unsigned(entries[index])] += 1


@kernel
def copy_rows(entries: HostArray, starts: HostArray, rows: HostArray, copied: HostArray) -> None:
    n_copied = 0
    for row in rows:
        for entry in range(unsigned(starts[row]), unsigned(starts[row + 1])):
            copied[unsigned(n_copied)] = entries[entry]
            n_copied += 1


def take_entries(entries: Ragged, rows: HostArray) -> Ragged:
    """`Ragged.take`, without its temporaries of several times the entries' size. No row may come twice."""
    starts = starts_of(entries.starts[rows + 1] - entries.starts[rows]).astype(entries.starts.dtype)
    taken = Ragged(np.empty(starts[-1], np.int32), starts)
    copy_rows(entries.values, entries.starts, rows.astype(np.int64), taken.values)
    return taken
