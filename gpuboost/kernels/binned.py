"""Features as bins: which bins each feature has, and the binned rows."""

from dataclasses import dataclass
from functools import cached_property
from typing import Generic, TypeVar

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.kernels.ragged import Ragged, starts_of
from gpuboost.kernels.records import MISSING_BIN, N_BINS

Storage = TypeVar("Storage")


@dataclass(frozen=True, eq=False)
class BinLayout:
    """The bins of all features, numbered through, so that each feature has a range of its own.

    A feature's range has a bin for each interval between its edges, and then one for missing values. Within the
    feature a bin is known by its code, a byte: the number of edges below the value, or MISSING_BIN.
    """

    edges: Ragged  # [feature]: each code's largest value, rising. The last code has none.
    categorical: HostArray  # [feature]: Its bins are labels, and have no order.
    # These two may come from a sample, and decide only how the codes are stored. All workers have the same.
    common_codes: HostArray  # [feature]: the code of the bin with the most training rows, as uint8
    rare_shares: HostArray  # [feature]: the share of the training rows that are in its other bins

    @property
    def n_features(self) -> int:
        return len(self.edges)

    @cached_property
    def n_value_bins(self) -> HostArray:
        """For each feature, its bins besides the one for missing values."""
        return self.edges.lengths + 1

    @cached_property
    def range_starts(self) -> HostArray:
        """Feature f has the bins from `range_starts[f]` up to `range_starts[f + 1]`."""
        return starts_of(self.n_value_bins + 1)

    @cached_property
    def feature_of_bin(self) -> HostArray:
        """For each bin of all features, the feature that has it."""
        return np.repeat(np.arange(self.n_features), np.diff(self.range_starts))

    @cached_property
    def code_of_bin(self) -> HostArray:
        """For each bin of all features, its code within its feature."""
        codes = np.arange(self.range_starts[-1]) - self.range_starts[self.feature_of_bin]
        last_of_each_feature = self.range_starts[1:] - 1
        codes[last_of_each_feature] = MISSING_BIN
        return codes

    def padded_edges(self, features: HostArray) -> HostArray:
        """Those features' edges as [feature, N_BINS], filled up with infinity."""
        return self.edges.take(features).padded(N_BINS, np.inf)

    def upper_edges(self, features: HostArray, codes: HostArray) -> HostArray:
        """The largest value of each of these bins. From a feature's last value bin on, that is infinity."""
        has_edge = codes < self.n_value_bins[features] - 1
        edges = np.full(len(codes), np.inf)
        edges[has_edge] = self.edges.values[self.edges.starts[features[has_edge]] + codes[has_edge]]
        return edges

    def find_codes(self, features: HostArray, values: HostArray) -> HostArray:
        """The code of each flushed value within its feature. All take the steps of a binary search together."""
        n_below = np.zeros(len(values), np.int64)
        n_steps = int(self.n_value_bins[features].max(initial=1) - 1).bit_length()
        for bit in reversed(range(n_steps)):
            step = 1 << bit
            n_below += step * (self.upper_edges(features, n_below + step - 1) < values)
        return np.where(np.isnan(values), MISSING_BIN, n_below)


@dataclass(frozen=True, eq=False)
class BinnedMatrix(Generic[Storage]):
    """The code of each row's bin for each feature."""

    layout: BinLayout
    n_rows: int
    storage: Storage  # the codes, as the kernel set that made them keeps them
