"""Features to the codes of their bins, in the two layouts that training reads.

A histogram needs many features of scattered rows, so the features are cut into tiles of up to TILE_BYTES, and a row's
codes within a tile stand together. Routing needs one feature of many rows, so a second copy is stored by feature.
"""

import math
from typing import NamedTuple

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.kernels.cpu.compiler import helper, kernel, unsigned
from gpuboost.kernels.cpu.intrinsics import TILE_BYTES
from gpuboost.kernels.records import MISSING_BIN

CHUNK_ROWS = 64  # Their searches in one feature's edges follow each other, so that the loads overlap.
CACHE_LINE_BYTES = 64
CODE_BITS = 8
TILE_WIDTH_STEP = 8  # A tile's width is a multiple of the features that a histogram takes at a time.


class Bins(NamedTuple):
    by_tile: HostArray  # [tile, row, feature of the tile]
    by_feature: HostArray  # [feature, row]. If it is empty, routing reads the tiles, which is slower.


def allocate_bins(n_rows: int, n_features: int, compact: bool) -> Bins:
    """Room for the codes, in as few and as narrow tiles as possible. With `compact` there is no copy by feature."""
    fewest_tiles = math.ceil(n_features / TILE_BYTES)
    tile_width = math.ceil(n_features / (fewest_tiles * TILE_WIDTH_STEP)) * TILE_WIDTH_STEP
    n_tiles = math.ceil(n_features / tile_width)
    n_bytes = n_tiles * n_rows * tile_width
    # The tiles begin on a cache line, so that few rows straddle two. Even a narrow tile's rows are copied TILE_BYTES at
    # a time, so the last row needs slack after it.
    memory = np.zeros(CACHE_LINE_BYTES + n_bytes + TILE_BYTES, np.uint8)
    start = -memory.ctypes.data % CACHE_LINE_BYTES
    by_tile = memory[start : start + n_bytes].reshape(n_tiles, n_rows, tile_width)
    n_copied_features = 0 if compact else n_features
    return Bins(by_tile, np.empty((n_copied_features, n_rows), np.uint8))


@helper
def find_code(edges: HostArray, value: float) -> int:
    """The number of a feature's N_BINS edges below a value, by a binary search that decides one bit in each step."""
    n_below = unsigned(0)
    for bit in range(CODE_BITS - 1, -1, -1):
        step = unsigned(1 << bit)
        is_above = edges[n_below + step - unsigned(1)] < value
        n_below += step * unsigned(is_above)
    is_missing = value != value
    return unsigned(MISSING_BIN) if is_missing else n_below


@kernel
def bin_block(block: HostArray, edges: HostArray, first_row: int, by_tile: HostArray, by_feature: HostArray) -> None:
    """Write the codes of a block, which is [row, feature], from `first_row` on. `edges` is [feature, N_BINS]."""
    tile_width = by_tile.shape[2]
    for start in range(0, len(block), CHUNK_ROWS):
        rows = block[start : start + CHUNK_ROWS]
        for feature in range(rows.shape[1]):
            feature_edges = edges[feature]
            tile_codes = by_tile[feature // tile_width, first_row + start :]
            offset = feature % tile_width
            for index in range(len(rows)):
                tile_codes[index, offset] = find_code(feature_edges, rows[index, feature])
            if len(by_feature):
                feature_codes = by_feature[feature, first_row + start :]
                for index in range(len(rows)):
                    feature_codes[index] = tile_codes[index, offset]
