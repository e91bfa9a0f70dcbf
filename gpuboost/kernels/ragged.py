"""Lists of unequal length in two arrays, so that a million short ones take no more room than their values."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gpuboost.array_types import HostArray


def starts_of(lengths: HostArray) -> HostArray:
    """Where each list begins if they are laid end to end, and then where the last one ends."""
    return np.cumulative_sum(lengths, dtype=np.int64, include_initial=True)


def join_ranges(starts: HostArray, lengths: HostArray) -> HostArray:
    """The numbers of all these ranges, one range after another."""
    places = starts_of(lengths)
    return np.repeat(starts - places[:-1], lengths) + np.arange(places[-1])


@dataclass(frozen=True, eq=False)
class Ragged:
    """List i is `values[starts[i] : starts[i + 1]]`."""

    values: HostArray
    starts: HostArray  # int64, from 0

    @classmethod
    def of_lists(cls, lists: Sequence[HostArray]) -> "Ragged":
        return cls(np.concatenate(lists), starts_of(np.array([len(each) for each in lists])))

    @classmethod
    def join(cls, parts: Sequence["Ragged"]) -> "Ragged":
        """The lists of all parts, in order."""
        lengths = np.concatenate([part.lengths for part in parts])
        return cls(np.concatenate([part.values for part in parts]), starts_of(lengths))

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

    def take(self, indices: HostArray) -> "Ragged":
        """A copy of these lists, in this order."""
        lengths = self.starts[indices + 1] - self.starts[indices]
        return Ragged(self.values[join_ranges(self.starts[indices], lengths)], starts_of(lengths))

    def padded(self, width: int, filler: float) -> HostArray:
        """The lists as [list, width], each filled up at its end."""
        table = np.full((len(self), width), filler, self.values.dtype)
        table[np.arange(width) < self.lengths[:, None]] = self.values
        return table
