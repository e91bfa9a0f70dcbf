"""Features to the codes of their bins: a table for the dense features, and entries for the sparse ones."""

from typing import NamedTuple

import numpy as np
from array_api_compat import array_namespace
from scipy.sparse import csr_array

from gpuboost.array_types import Array, HostArray
from gpuboost.kernels.arrays import convert_like, flush, to_host
from gpuboost.kernels.binned import BinLayout
from gpuboost.kernels.ragged import Ragged, starts_of
from gpuboost.kernels.records import MISSING_BIN


class PortableBins(NamedTuple):
    codes: Array  # [dense feature, row]
    entries: Ragged  # [row]: as `BinnedMatrix` describes them, on the host


def find_codes(values: Array, edges: HostArray) -> Array:
    """The codes of one feature's flushed values, as uint8."""
    xp = array_namespace(values)
    values = xp.astype(values, xp.float64)  # This copies, so the search reads no strided view.
    n_edges_below = xp.searchsorted(convert_like(np.append(edges, np.inf), values), values)
    return xp.astype(xp.where(xp.isnan(values), MISSING_BIN, n_edges_below), xp.uint8)


def list_entries(layout: BinLayout, n_rows: int, rows: HostArray, features: HostArray, codes: HostArray) -> Ragged:
    """The entries among these codes, which come by row and then by feature."""
    is_entry = layout.is_sparse[features] & (codes != layout.common_codes[features])
    bins = layout.bins_of_codes(features[is_entry], codes[is_entry])
    return Ragged(bins.astype(np.int32), starts_of(np.bincount(rows[is_entry], minlength=n_rows)))


def bin_dense_block(block: Array, layout: BinLayout, codes: Array, rows: slice) -> Ragged:
    """Write the dense features of a block, which is [row, feature], to those rows of `codes`. Return its entries."""
    block = flush(block)
    for position, feature in enumerate(layout.dense_features.tolist()):
        codes[position, rows] = find_codes(block[:, feature], layout.edges[feature])

    sparse_features = np.flatnonzero(layout.is_sparse)
    sparse_codes = np.empty((block.shape[0], len(sparse_features)), np.uint8)
    for position, feature in enumerate(sparse_features.tolist()):
        sparse_codes[:, position] = to_host(find_codes(block[:, feature], layout.edges[feature]))
    own_rows, positions = np.nonzero(sparse_codes != layout.common_codes[sparse_features])
    return list_entries(layout, block.shape[0], own_rows, sparse_features[positions], sparse_codes[own_rows, positions])


def bin_sparse_block(block: csr_array, layout: BinLayout, codes: Array, rows: slice) -> Ragged:
    """The same for a block that `BinLayout.read_sparse` gave."""
    n_rows = block.shape[0]
    own_rows = np.repeat(np.arange(n_rows), np.diff(block.indptr))
    features = block.indices
    stored_codes = layout.find_codes(features, flush(block.data))

    if len(layout.dense_features):
        dense_codes = np.repeat(layout.zero_codes[layout.dense_features, None], n_rows, axis=1)
        is_dense = ~layout.is_sparse[features]
        dense_codes[layout.dense_positions[features[is_dense]], own_rows[is_dense]] = stored_codes[is_dense]
        codes[:, rows] = convert_like(dense_codes, codes)
    return list_entries(layout, n_rows, own_rows, features, stored_codes)


class CodeReader:
    """Finds any feature's code in any row, whether that is in the table, an entry, or the feature's common code."""

    def __init__(self, bins: PortableBins, layout: BinLayout) -> None:
        xp = array_namespace(bins.codes)
        self.xp = xp
        self.layout = layout
        self.n_rows = bins.codes.shape[1]
        self.table = xp.reshape(bins.codes, (-1,))
        if layout.is_sparse.any():
            # An entry's key says its row and its bin, so the keys rise. A last one lies beyond all rows.
            self.n_bins = int(layout.range_starts[-1])
            keys = bins.entries.owners * self.n_bins + bins.entries.values
            self.keys = self.load(np.append(keys, self.n_rows * self.n_bins))
            self.key_codes = self.load(np.append(layout.code_of_bin[bins.entries.values], 0).astype(np.uint8))

    def load(self, array: HostArray) -> Array:
        return convert_like(array, self.table)

    def read(self, features: HostArray, choices: Array, rows: Array) -> Array:
        """As int64, for each i the code of `features[choices[i]]` in `rows[i]`."""
        xp = self.xp
        is_sparse = self.layout.is_sparse[features]
        if not is_sparse.any():
            return self.read_table(features, choices, rows)
        codes = self.read_entries(features, choices, rows)
        if is_sparse.all():
            return codes
        return xp.where(xp.take(self.load(is_sparse), choices), codes, self.read_table(features, choices, rows))

    def read_table(self, features: HostArray, choices: Array, rows: Array) -> Array:
        xp = self.xp
        positions = np.maximum(self.layout.dense_positions[features], 0)  # A sparse feature's code is not used.
        feature_starts = xp.take(self.load(positions * self.n_rows), choices)
        return xp.astype(xp.take(self.table, feature_starts + rows), xp.int64)

    def read_entries(self, features: HostArray, choices: Array, rows: Array) -> Array:
        xp = self.xp
        layout = self.layout
        lowest_key = rows * self.n_bins + xp.take(self.load(layout.range_starts[features]), choices)
        highest_key = lowest_key + xp.take(self.load(layout.n_value_bins[features]), choices)
        entry = xp.searchsorted(self.keys, lowest_key)
        has_entry = xp.take(self.keys, entry) <= highest_key
        common_codes = xp.take(self.load(layout.common_codes[features]), choices)
        return xp.astype(xp.where(has_entry, xp.take(self.key_codes, entry), common_codes), xp.int64)
