"""Dense features with few bins share a byte, and so one add to a histogram serves them all.

A pack is a byte for each row. It is a number whose digits are its features' bins, each counted from 0 with the one for
missing values last. A feature's radix is its number of bins, and its stride is what a unit of its digit is worth:

    pack = 1 × weekday + 8 × is_holiday + 24 × is_raining        with the radixes 8, 3 and 3

A feature's histogram follows exactly from its pack's, by adding up the cells in which it has the same digit. A feature
with many bins is alone in its pack, with a stride of 1.
"""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.kernels.binned import BinLayout
from gpuboost.kernels.records import MISSING_BIN, N_BINS


@dataclass(frozen=True, eq=False)
class Packing:
    """A feature's number here is its position in `BinLayout.dense_features`."""

    packs: HostArray  # [dense feature]: the pack that has it
    strides: HostArray  # [dense feature]
    radixes: HostArray  # [dense feature]
    sizes: HostArray  # [pack]: how many values its byte can have, which is the product of its radixes

    @property
    def n_packs(self) -> int:
        return len(self.sizes)

    @property
    def byte_codes(self) -> HostArray:
        """[dense feature, byte]: the feature's code in each value of its pack."""
        return self.unpack(np.broadcast_to(np.arange(N_BINS), (self.n_packs, N_BINS)))

    def pack(self, codes: HostArray) -> HostArray:
        """From one row's codes as [dense feature] to its bytes as [pack]."""
        terms = np.minimum(codes, self.radixes - 1) * self.strides
        return np.bincount(self.packs, terms, minlength=self.n_packs).astype(np.uint8)

    def unpack(self, by_pack: HostArray) -> HostArray:
        """From bytes as [pack, row] to codes as [dense feature, row]."""
        radixes = self.radixes[:, None]
        digits = by_pack[self.packs] // self.strides[:, None] % radixes
        return np.where(digits == radixes - 1, MISSING_BIN, digits).astype(np.uint8)


def group_features(radixes: list[int], largest_size: int) -> list[list[int]]:
    """Each pack begins with the feature that has the most bins, and then takes the largest ones that still fit."""
    waiting: dict[int, list[int]] = defaultdict(list)  # by radix, with the lowest feature last
    groups = []
    largest_sharing_radix = largest_size // min(radixes, default=1)
    for feature, radix in reversed(list(enumerate(radixes))):
        if radix > largest_sharing_radix:
            groups.append([feature])
        else:
            waiting[radix].append(feature)

    while waiting:
        members = []
        size = 1
        fitting = list(waiting)
        while fitting:
            radix = max(fitting)
            members.append(waiting[radix].pop())
            if not waiting[radix]:
                del waiting[radix]
            size *= radix
            fitting = [each for each in waiting if size * each <= largest_size]
        groups.append(members)
    return sorted(groups)


def pack_features(layout: BinLayout, largest_size: int = N_BINS) -> Packing:
    """Share out the dense features among few packs. Those with several features have at most `largest_size` values."""
    radixes = layout.n_value_bins[layout.dense_features] + 1
    groups = group_features(radixes.tolist(), largest_size)
    packs = np.empty_like(radixes)
    strides = np.empty_like(radixes)
    sizes = np.ones(len(groups), np.int64)
    for pack, members in enumerate(groups):
        for feature in members:
            packs[feature] = pack
            strides[feature] = sizes[pack]
            sizes[pack] *= radixes[feature]
    return Packing(packs, strides, radixes, sizes)
