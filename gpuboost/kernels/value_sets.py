"""The distinct values of many features at once, kept as pairs of a feature and a value.

So time and memory follow the values, and no feature costs a call of its own.
"""

from typing import NamedTuple

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.kernels.ragged import Ragged, starts_of

FEWEST_PAIRS_TO_MERGE = 1 << 16
CODE_BITS = 32  # A pair is sorted as one int64: its feature, and below that a code for its value.
MAGNITUDE_BITS = 0x7FFFFFFF  # of a float32


class Pairs(NamedTuple):
    features: HostArray  # int32
    values: HostArray  # flushed, and never NaN


NO_PAIRS = Pairs(np.empty(0, np.int32), np.empty(0, np.float32))


class ValueSets:
    """A growing set of values for each feature that is open. A feature is closed once it has more than `limit`."""

    def __init__(self, is_open: HostArray, limit: int) -> None:
        self.is_open = is_open.copy()  # [feature]. Until `merge` is called, one may be open with too many values.
        self.limit = limit
        self.merged = NO_PAIRS
        self.unmerged: list[Pairs] = []
        self.n_unmerged = 0

    def add(self, features: HostArray, values: HostArray) -> None:
        """Add each value to its feature's set. They must be flushed, and not NaN.

        A merge waits until the new pairs are as many as the old, so that all merges together cost little more than one.
        """
        self.unmerged.append(Pairs(features.astype(np.int32, copy=False), values))
        self.n_unmerged += len(values)
        if self.n_unmerged >= max(len(self.merged.values), FEWEST_PAIRS_TO_MERGE):
            self.merge()

    def add_lists(self, features: HostArray, lists: Ragged, are_too_many: HostArray) -> None:
        """Add a list of values for each of these features, and close those that are marked."""
        self.is_open[features[are_too_many]] = False
        self.add(np.repeat(features, lists.lengths), lists.values)

    def update(self, other: "ValueSets") -> None:
        """Add what other rows have shown of the same features."""
        self.is_open &= other.is_open
        for pairs in (other.merged, *other.unmerged):
            self.add(*pairs)

    def merge(self) -> None:
        """Drop repeated pairs, and close the features that have too many."""
        features, values = unique_pairs(self.take_all_pairs())
        is_beyond_limit = features[self.limit :] == features[: -self.limit]
        self.is_open[features[self.limit :][is_beyond_limit]] = False
        is_kept = self.is_open[features]
        self.merged = Pairs(features[is_kept], values[is_kept])

    def take_all_pairs(self) -> Pairs:
        """Join the pairs, and let go of the parts, so that they take no room during the sort."""
        parts = [self.merged, *self.unmerged]
        self.merged = NO_PAIRS
        self.unmerged = []
        self.n_unmerged = 0
        return Pairs(np.concatenate([part.features for part in parts]), np.concatenate([part.values for part in parts]))

    def lists(self) -> Ragged:
        """[feature]: its values as rising float64, or none if it is closed. This merges first."""
        self.merge()
        lengths = np.bincount(self.merged.features, minlength=len(self.is_open))
        return Ragged(self.merged.values.astype(np.float64), starts_of(lengths))


def unique_pairs(pairs: Pairs) -> Pairs:
    """Each pair once, ordered by feature and then by value. This is several times faster than `np.lexsort`."""
    features, values = pairs
    if values.dtype == np.float32:
        features, codes = unique_coded_pairs(features, flip_negatives(values.view(np.int32)))
        return Pairs(features, flip_negatives(codes).view(np.float32))
    levels, ranks = np.unique(values, return_inverse=True)
    features, ranks = unique_coded_pairs(features, ranks)
    return Pairs(features, levels[ranks])


def flip_negatives(bits: HostArray) -> HostArray:
    """From the bits of float32 values to int32 that sort as those do, or back."""
    return np.where(bits < 0, bits ^ MAGNITUDE_BITS, bits)


def unique_coded_pairs(features: HostArray, codes: HostArray) -> tuple[HostArray, HostArray]:
    """As `unique_pairs`, for whole numbers that fit in an int32."""
    keys = features.astype(np.int64)
    keys <<= CODE_BITS
    keys += codes
    keys.sort()
    is_first = np.ones(len(keys), bool)
    is_first[1:] = keys[1:] != keys[:-1]
    keys = keys[is_first]
    codes = keys.astype(np.int32)  # This keeps the low bits.
    keys -= codes
    keys >>= CODE_BITS
    return keys.astype(np.int32), codes
