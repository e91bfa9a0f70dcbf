"""Lists of unequal length in two arrays, so that a million short ones take no more room than their values."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from gpuboost.array_types import HostArray


def starts_of(lengths: HostArray) -> HostArray:
    """Where each list begins if they are laid end to end, and then where the last one ends."""
    return np.cumulative_sum(lengths, dtype=np.int64, include_initial=True)


def join_ranges(starts: HostArray, lengths: HostArray) -> HostArray:
    """The numbers of all these ranges, one range after another."""
    places = starts_of(lengths)
    return np.repeat(starts - places[:-1], lengths) + np.arange(places[-1])


def places_in_lists(lengths: HostArray) -> HostArray:
    """For each value of lists of these lengths, its position within its list."""
    return join_ranges(np.zeros_like(lengths), lengths)


def cut_lists(lengths: HostArray, n_values: int) -> list[slice]:
    """Cut lists of these lengths into blocks of about so many values. A list counts as one more than it has."""
    places = starts_of(1 + lengths)
    bounds = np.searchsorted(places, np.append(np.arange(0, places[-1], n_values), places[-1]))
    return [slice(start, stop) for start, stop in pairwise(np.unique(bounds).tolist())]


@dataclass(frozen=True, eq=False)
class Ragged:
    """List i is `values[starts[i] : starts[i + 1]]`."""

    values: HostArray
    starts: HostArray  # from 0, as int64 or, where lists are many and short, as int32

    @classmethod
    def of_lists(cls, lists: Sequence[HostArray]) -> "Ragged":
        values = np.concatenate(lists) if lists else np.empty(0)
        return cls(values, starts_of(np.array([len(each) for each in lists], np.int64)))

    @classmethod
    def join(cls, parts: Sequence["Ragged"]) -> "Ragged":
        """The lists of all parts, in order. Their starts stay int32 if all parts' are, and that type can hold them."""
        n_values = sum(len(part.values) for part in parts)
        dtype = np.result_type(np.min_scalar_type(-n_values - 1), *{part.starts.dtype for part in parts})
        starts = np.zeros(1 + sum(map(len, parts)), dtype)
        n_joined = 0
        for part in parts:
            starts[n_joined : n_joined + len(part) + 1] = starts[n_joined] + part.starts
            n_joined += len(part)
        return cls(np.concatenate([part.values for part in parts]), starts)

    def __len__(self) -> int:
        return len(self.starts) - 1

    def __getitem__(self, index: int) -> HostArray:
        return self.values[self.starts[index] : self.starts[index + 1]]

    @property
    def lengths(self) -> HostArray:
        return np.diff(self.starts)

    @property
    def owners(self) -> HostArray:
        """[value]: the number of its list."""
        return np.repeat(np.arange(len(self)), self.lengths)

    def where(self, is_kept: HostArray) -> "Ragged":
        """The same lists with only the marked values."""
        return Ragged(self.values[is_kept], starts_of(is_kept)[self.starts])

    def take(self, indices: HostArray) -> "Ragged":
        """A copy of these lists, in this order."""
        lengths = self.starts[indices + 1] - self.starts[indices]
        return Ragged(self.values[join_ranges(self.starts[indices], lengths)], starts_of(lengths))

    def padded(self, width: int, filler: float) -> HostArray:
        """The lists as [list, width], each filled up at its end."""
        table = np.full((len(self), width), filler, self.values.dtype)
        table[np.arange(width) < self.lengths[:, None]] = self.values
        return table
