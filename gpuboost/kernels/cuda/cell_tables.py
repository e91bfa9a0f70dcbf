"""What the CUDA kernels look up about a fit's cells, laid out on the host: who searches them, and which are hot."""

from typing import NamedTuple

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.kernels.cells import NO_CELL, TOTAL_CELL, CellLayout
from gpuboost.kernels.cuda.declarations import SEARCHED_FEATURE
from gpuboost.kernels.ragged import starts_of

MOST_NARROW_BINS = 16  # A numeric feature with more listed bins is searched by a warp, and not by one thread.


class SearchedFeatures(NamedTuple):
    """The features that have cells, as SEARCHED_FEATURE records by kind."""

    narrow: HostArray  # Those of about equal width stand together, so that a warp's threads take equally long.
    wide: HostArray
    categorical: HostArray  # rising


def describe_dense_features(cells: CellLayout) -> HostArray:
    """Each round gives them their cells."""
    bins = cells.bins
    records = np.zeros(len(bins.dense_features), SEARCHED_FEATURE)
    records["feature"] = bins.dense_features
    records["first_cell"] = NO_CELL
    records["last_bin"] = bins.n_value_bins[bins.dense_features]
    return records


def describe_sparse_features(cells: CellLayout) -> HostArray:
    n_cells = np.diff(cells.sparse_starts)
    common_codes = cells.bins.common_codes[cells.sparse_features]
    first_cell = cells.sparse_starts[0]
    precedes_common_bin = cells.sparse_codes[first_cell:] < np.repeat(common_codes, n_cells)
    records = np.zeros(len(n_cells), SEARCHED_FEATURE)
    records["feature"] = cells.sparse_features
    records["first_cell"] = cells.sparse_starts[:-1]
    records["last_bin"] = n_cells  # The common bin is listed too.
    records["is_sparse"] = True
    records["common_index"] = np.diff(starts_of(precedes_common_bin)[cells.sparse_starts - first_cell])
    records["common_code"] = common_codes
    return records


def list_searched_features(cells: CellLayout) -> SearchedFeatures:
    records = np.concatenate([describe_dense_features(cells), describe_sparse_features(cells)])
    is_categorical = cells.bins.categorical[records["feature"]]
    is_narrow = records["last_bin"] < MOST_NARROW_BINS
    narrow = records[is_narrow & ~is_categorical]
    _, bit_lengths = np.frexp(narrow["last_bin"])
    categorical = records[is_categorical]
    return SearchedFeatures(
        narrow=narrow[np.argsort(bit_lengths, kind="stable")],
        wide=records[~is_narrow & ~is_categorical],
        categorical=categorical[np.argsort(categorical["feature"])],
    )


class EntryTargets(NamedTuple):
    """Where the entries of each bin are summed. entry_histogram.cu explains targets and hot cells."""

    hot_cells: HostArray  # [hot cell]: its cell, rising
    target_of_bin: HostArray  # [bin]


def choose_targets(cells: CellLayout, most_hot_cells: int) -> EntryTargets:
    hot_cells = np.arange(TOTAL_CELL + 1, cells.n_sparse_cells)
    if len(hot_cells) > most_hot_cells:
        with_most_entries = np.argpartition(-cells.entry_counts[hot_cells], most_hot_cells)[:most_hot_cells]
        hot_cells = np.sort(hot_cells[with_most_entries])
    target_of_cell = len(hot_cells) + np.arange(cells.n_sparse_cells, dtype=np.int32)
    target_of_cell[hot_cells] = np.arange(len(hot_cells))
    target_of_bin = np.where(cells.cell_of_bin == NO_CELL, NO_CELL, target_of_cell[cells.cell_of_bin])
    return EntryTargets(hot_cells.astype(np.int32), target_of_bin)
