"""Sums over the binned rows that reach each leaf. `protocol.BinnedTrees` describes the trees.

As in `prediction.py`, many rows step down a tree together, so that their loads overlap.
"""

from gpuboost.array_types import HostArray
from gpuboost.kernels.cpu.compiler import helper, kernel, unsigned

CHUNK_ROWS = 256  # the rows that go through all the trees together
WORD_BITS = 32  # the codes in each word of a set


@helper
def step_down(
    codes: HostArray, row_bytes: int, offsets: HostArray, left: HostArray, right_codes: HostArray, nodes: HostArray
) -> None:
    """Move each row from its entry of `nodes` to a child. `codes` begins at the first of these rows."""
    for index in range(len(nodes)):
        node = nodes[index]
        code = unsigned(codes[unsigned(offsets[node] + index * row_bytes)])
        word = unsigned(right_codes[node, code // unsigned(WORD_BITS)])
        goes_right = (word >> (code % unsigned(WORD_BITS))) & unsigned(1)
        nodes[index] = unsigned(left[node]) + goes_right


@kernel
def add_to_leaves(
    codes: HostArray,
    row_bytes: int,
    amounts: HostArray,
    offsets: HostArray,
    left: HostArray,
    right_codes: HostArray,
    roots: HostArray,
    depths: HostArray,
    sums: HostArray,
    room: HostArray,
) -> None:
    """Add each row's amount to the sum of its leaf in each tree.

    The code that node n tests in row r is `codes[offsets[n] + r * row_bytes]`. `room` is for CHUNK_ROWS node numbers.
    """
    for start in range(0, len(amounts), CHUNK_ROWS):
        chunk_amounts = amounts[start : start + CHUNK_ROWS]
        chunk_codes = codes[start * row_bytes :]
        nodes = room[: len(chunk_amounts)]
        for tree in range(len(roots)):
            for index in range(len(nodes)):
                nodes[index] = roots[tree]
            for _ in range(depths[tree]):
                step_down(chunk_codes, row_bytes, offsets, left, right_codes, nodes)
            for index in range(len(nodes)):
                sums[nodes[index]] += chunk_amounts[index]
