"""Sums over the binned rows that reach each leaf. `protocol.BinnedTrees` describes the trees.

As in prediction, many rows step down a tree together, so that their loads overlap.
"""

from typing import NamedTuple

from gpuboost.array_types import HostArray
from gpuboost.kernels.binned import NOT_DENSE, BinnedMatrix
from gpuboost.kernels.cpu.binning import Bins, locate_packs
from gpuboost.kernels.cpu.compiler import helper, hot_helper, kernel, unsigned, widen
from gpuboost.kernels.cpu.entries import count_below
from gpuboost.kernels.protocol import BinnedTrees

CHUNK_ROWS = 256  # the rows that go through all the trees together
WORD_BITS = 32  # the codes in each word of a set


class Codes(NamedTuple):
    """All that it takes to find a feature's code in a row. `State` and `BinLayout` describe the arrays."""

    dense_positions: HostArray
    bytes: HostArray
    offsets: HostArray  # [dense feature]: where its pack's first row is in `bytes`
    row_stride: int
    byte_codes: HostArray
    entries: HostArray
    entry_starts: HostArray
    range_starts: HostArray
    code_of_bin: HostArray
    common_codes: HostArray


def locate_codes(binned: BinnedMatrix[Bins]) -> Codes:
    layout = binned.layout
    bins = binned.storage
    all_bytes, pack_offsets, row_stride = locate_packs(bins)
    return Codes(
        dense_positions=layout.dense_positions,
        bytes=all_bytes,
        offsets=pack_offsets[bins.packing.packs],
        row_stride=row_stride,
        byte_codes=bins.packing.byte_codes,
        entries=bins.entries.values,
        entry_starts=bins.entries.starts,
        range_starts=layout.range_starts,
        code_of_bin=layout.code_of_bin,
        common_codes=layout.common_codes,
    )


@hot_helper
def read_code(codes: Codes, feature: int, row: int) -> int:
    position = codes.dense_positions[unsigned(feature)]
    if position != NOT_DENSE:
        byte = codes.bytes[unsigned(codes.offsets[unsigned(position)] + row * codes.row_stride)]
        return widen(codes.byte_codes[unsigned(position), byte])
    stop = codes.entry_starts[row + 1]
    entry = count_below(codes.entries, codes.entry_starts[row], stop, codes.range_starts[feature])
    has_entry = entry < stop and codes.entries[entry] < codes.range_starts[feature + 1]
    return widen(codes.code_of_bin[codes.entries[entry]] if has_entry else codes.common_codes[feature])


@helper
def step_down(codes: Codes, trees: BinnedTrees, first_row: int, nodes: HostArray) -> None:
    """Move each row from `first_row` on from its entry of `nodes` to a child."""
    for index in range(len(nodes)):
        node = nodes[index]
        code = unsigned(read_code(codes, widen(trees.features[node]), first_row + index))
        word = unsigned(trees.right_codes[node, code // unsigned(WORD_BITS)])
        goes_right = (word >> (code % unsigned(WORD_BITS))) & unsigned(1)
        nodes[index] = unsigned(trees.left[node]) + goes_right


@kernel
def add_to_leaves(
    codes: Codes, trees: BinnedTrees, first_row: int, amounts: HostArray, sums: HostArray, room: HostArray
) -> None:
    """Add the amounts of the rows from `first_row` on to their leaves' sums. `room` is for CHUNK_ROWS node numbers."""
    for start in range(0, len(amounts), CHUNK_ROWS):
        chunk_amounts = amounts[start : start + CHUNK_ROWS]
        nodes = room[: len(chunk_amounts)]
        for tree in range(len(trees.roots)):
            for index in range(len(nodes)):
                nodes[index] = trees.roots[tree]
            for _ in range(trees.depths[tree]):
                step_down(codes, trees, first_row + start, nodes)
            for index in range(len(nodes)):
                sums[nodes[index]] += chunk_amounts[index]
