"""Features to bins, in the two layouts that training reads."""

from typing import NamedTuple

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.kernels.cpu.compiler import kernel
from gpuboost.kernels.cpu.intrinsics import TILE_BYTES
from gpuboost.kernels.records import MISSING_BIN

SEARCHES = 64  # under way at once, so that their loads overlap


class Bins(NamedTuple):
    by_tile: HostArray  # [tile, row, feature of the tile], for histograms
    by_column: HostArray  # [feature, row], for routing; empty if that reads the tiles, which is slower


def allocate_bins(n_rows: int, n_features: int, compact: bool) -> Bins:
    n_tiles = -(-n_features // TILE_BYTES)
    width = -(-n_features // (8 * n_tiles)) * 8
    n_tiles = -(-n_features // width)
    # Rows are copied TILE_BYTES at a time, so the last needs slack; and none should straddle cache lines.
    memory = np.zeros(n_tiles * n_rows * width + 64 + TILE_BYTES, np.uint8)
    by_tile = memory[-memory.ctypes.data % 64 :][: n_tiles * n_rows * width].reshape(n_tiles, n_rows, width)
    return Bins(by_tile, np.empty((0 if compact else n_features, n_rows), np.uint8))


@kernel
def bin_block(block: HostArray, edges: HostArray, first_row: int, by_tile: HostArray, by_column: HostArray) -> None:
    width = by_tile.shape[2]
    for start in range(0, len(block), SEARCHES):
        rows = block[start : start + SEARCHES]
        for feature in range(rows.shape[1]):
            own_edges = edges[feature]
            tile, offset = by_tile[feature // width, first_row + start :], feature % width
            for index in range(len(rows)):
                value, below = rows[index, feature], np.uint64(0)
                for shift in range(7, -1, -1):
                    step = np.uint64(1 << shift)
                    below += step * np.uint64(own_edges[below + step - np.uint64(1)] < value)
                tile[index, offset] = below if value == value else np.uint64(MISSING_BIN)
            if len(by_column):
                column = by_column[feature, first_row + start :]
                for index in range(len(rows)):
                    column[index] = tile[index, offset]
