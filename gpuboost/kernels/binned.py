"""Features as bins: which bins each feature has, and the binned rows."""

from dataclasses import dataclass
from functools import cached_property
from typing import Generic, TypeVar

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.kernels.records import MISSING_BIN

Storage = TypeVar("Storage")


@dataclass(frozen=True, eq=False)
class BinLayout:
    """The bins of all features, numbered through, so that each feature has a range of its own.

    A feature's range has a bin for each interval between its edges, and then one for missing values. Within the
    feature a bin is known by its code, a byte: the number of edges below the value, or MISSING_BIN.
    """

    edges: HostArray  # [feature, N_BINS]: each code's largest value, filled up with infinity
    categorical: HostArray  # [feature]: Its bins are labels, and have no order.

    @property
    def n_features(self) -> int:
        return len(self.edges)

    @cached_property
    def n_value_bins(self) -> HostArray:
        """For each feature, its bins besides the one for missing values."""
        n_finite_edges = (self.edges < np.inf).sum(axis=1)
        return n_finite_edges + 1

    @cached_property
    def range_starts(self) -> HostArray:
        """Feature f has the bins from `range_starts[f]` up to `range_starts[f + 1]`."""
        return np.cumulative_sum(self.n_value_bins + 1, include_initial=True)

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


@dataclass(frozen=True, eq=False)
class BinnedMatrix(Generic[Storage]):
    """The code of each row's bin for each feature."""

    layout: BinLayout
    n_rows: int
    storage: Storage  # the codes, as the kernel set that made them keeps them
