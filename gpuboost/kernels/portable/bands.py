"""From histograms by cell to the [channel, node, feature, bin] that the searches take.

A search wants the same number of bins for all its features. So it gets them in bands of about equal width, and a flag
is not filled up to the bins of a continuous feature.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from array_api_compat import array_namespace

from gpuboost.array_types import Array, HostArray
from gpuboost.kernels.arrays import convert_like
from gpuboost.kernels.cells import NO_CELL, TOTAL_CELL, CellLayout
from gpuboost.kernels.ragged import join_ranges
from gpuboost.kernels.records import MISSING_BIN

HARMLESS_PADDING = 1 << 12  # So many empty bins cost less than the calls for a further band.


class Band(NamedTuple):
    """Some of a round's features, with their bins as [feature, bin]. The last bin is that of missing values."""

    is_categorical: bool
    positions: HostArray  # among the round's features, rising
    cells: Array  # each bin's cell, or any cell if it has none
    has_cell: Array
    is_common: Array | None  # The bin is a sparse feature's common one. None if the band has no sparse feature.

    def spread(self, histograms: Array) -> Array:
        """From [channel, node, cell] to [channel, node, feature, bin]."""
        xp = array_namespace(histograms)
        taken = xp.take(histograms, xp.reshape(self.cells, (-1,)), axis=2)
        bins = xp.where(self.has_cell, xp.reshape(taken, (*histograms.shape[:2], *self.cells.shape)), 0)
        if self.is_common is None:
            return bins
        common_bin = histograms[:, :, TOTAL_CELL, None, None] - xp.sum(bins, axis=3, keepdims=True)
        return xp.where(self.is_common, common_bin, bins)


def group_by_width(widths: HostArray) -> Iterator[HostArray]:
    """Groups of positions in `widths`. Those in one group differ at most twofold, unless they are few."""
    waiting = np.arange(len(widths))
    while len(waiting):
        widest = widths[waiting].max()
        is_narrow = 2 * widths[waiting] <= widest
        if np.count_nonzero(is_narrow) * widest <= HARMLESS_PADDING:
            yield waiting
            return
        yield waiting[~is_narrow]
        waiting = waiting[is_narrow]


def make_bands(layout: CellLayout, features: HostArray, like: Array) -> list[Band]:
    """The bands of a round's features, which are rising, and are each dense or have cells."""
    bins = layout.bins
    is_sparse = bins.is_sparse[features]
    dense_features = features[~is_sparse]
    dense_bins = join_ranges(bins.range_starts[dense_features], bins.n_value_bins[dense_features] + 1)
    cell_of_bin = layout.cell_of_bin.astype(np.int64)
    cell_of_bin[dense_bins] = layout.n_sparse_cells + np.arange(len(dense_bins))

    def make_band(is_categorical: bool, positions: HostArray) -> Band:
        own_features = features[positions, None]
        n_value_bins = bins.n_value_bins[own_features]
        codes = np.append(np.arange(n_value_bins.max()), MISSING_BIN)
        has_code = (codes < n_value_bins) | (codes == MISSING_BIN)
        cells = cell_of_bin[bins.bins_of_codes(own_features, codes)]
        has_cell = has_code & (cells != NO_CELL)
        is_common = is_sparse[positions, None] & (codes == bins.common_codes[own_features])
        return Band(
            is_categorical=is_categorical,
            positions=positions,
            cells=convert_like(np.where(has_cell, cells, TOTAL_CELL), like),
            has_cell=convert_like(has_cell, like),
            is_common=convert_like(is_common, like) if is_common.any() else None,
        )

    bands = []
    for is_categorical in (False, True):
        positions = np.flatnonzero(bins.categorical[features] == is_categorical)
        for group in group_by_width(bins.n_value_bins[features[positions]] + 1):
            bands.append(make_band(is_categorical, positions[group]))
    return bands
