"""Predicting for many rows at once, by testing all of them at every split.

A chunk of rows is first turned into bytes, with the rows side by side. A split then costs four vector instructions for
LANES rows, and no load waits for another. For a tree of depth 6 that is several times faster than walking, although
it makes ten times the comparisons. `scan_layout.py` explains sources, planes and slots.
"""

from typing import NamedTuple

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.kernels.arrays import aligned_zeros
from gpuboost.kernels.llvm.compiler import Kernel
from gpuboost.kernels.llvm.language import Buffer, Code, Term, Variable
from gpuboost.kernels.llvm.scan_layout import CHUNK_ROWS, FAN_OUT, LANES, LEVEL_STARTS, SIGNED_ZERO, ScanLayout
from gpuboost.kernels.llvm.walking import N_WALKS, find_leaves
from gpuboost.kernels.records import MISSING_BIN

VECTOR_STARTS = range(0, CHUNK_ROWS, LANES)
PIECE_ROWS = 32  # that all sources read in turn, while their values stay in the innermost cache


class Chunk(NamedTuple):
    """A `ScanLayout` within a kernel, and the room for one chunk of rows."""

    sources: Buffer
    tables: Buffer
    left_sets: Buffer | None
    splits: Buffer
    split_starts: Buffer
    slot_nodes: Buffer
    slot_values: Buffer
    steps_left: Buffer
    plane_starts: Buffer
    set_numbers: Buffer
    links: Buffer
    values: Buffer
    planes: Buffer  # [plane × CHUNK_ROWS + row]
    slots: Buffer  # [row]
    leaves: Buffer  # [row]

    def is_leaf(self, node: Term) -> Term:
        return (self.links[node] >> 8).equals(node)

    def step(self, node: Term, row: Buffer) -> Term:
        """The child that a row goes to. `row` has the planes from that row's byte on."""
        plane_start = self.plane_starts[node]
        byte = row[plane_start]
        child = (self.links[node] - byte) >> 8
        if self.left_sets is None:
            return child
        set_number = self.set_numbers[node]
        bit = self.left_sets[set_number, byte & (LANES - 1)] & row[plane_start + CHUNK_ROWS]
        return child + (bit.equals(0) & (set_number > 0)).as_integer()


def make_room(layout: ScanLayout) -> tuple[HostArray, ...]:
    """The last three arrays of a `Chunk`. The planes begin with a cache line, so that no vector straddles two."""
    planes = aligned_zeros((2 * len(layout.sources) * CHUNK_ROWS,), np.int8)
    return planes, np.empty(CHUNK_ROWS, np.uint8), np.empty(CHUNK_ROWS, np.int32)


def find_codes(code: Code, column: Buffer, table: Buffer, n_levels: int, plane: Buffer) -> None:
    """Look some values up in a numeric source's table. Each level takes one comparison of vectors."""
    top_level = table.vector(0, FAN_OUT)
    with code.loop(column.shape[0]) as row:
        column.prefetch(row + PIECE_ROWS)
        value = column[row].broadcast(FAN_OUT)
        count = (value <= top_level).count_true()
        for level_start in LEVEL_STARTS[1:n_levels]:
            in_earlier_groups = count * FAN_OUT
            own_group = table.vector(in_earlier_groups + level_start, FAN_OUT)
            count = in_earlier_groups + (value <= own_group).count_true()
        plane[row] = count


def locate_categories(code: Code, column: Buffer, plane: Buffer) -> None:
    """Fill both planes of a categorical source."""
    with code.loop(column.shape[0]) as row:
        category = column[row].at_most(float(MISSING_BIN)).at_least(0.0).as_integer()  # NaN becomes MISSING_BIN.
        plane[row] = category >> 3
        plane[row + CHUNK_ROWS] = code.integer(1) << (category & 7)


def fill_planes(code: Code, chunk: Chunk, rows: Buffer) -> None:
    n_sources = chunk.sources.shape[0]
    levels_of_source = chunk.sources.field("n_levels")
    with code.loop(rows.shape[0], step=PIECE_ROWS) as start, code.loop(n_sources) as source:
        column = rows.after(start).first(PIECE_ROWS).column(chunk.sources.field("feature")[source])
        table = chunk.tables.after(chunk.sources.field("table_start")[source])
        plane = chunk.planes.after(source * (2 * CHUNK_ROWS) + start)
        own_levels = levels_of_source[source]
        for n_levels in range(1, len(LEVEL_STARTS)):
            with code.when(own_levels.equals(n_levels)):
                find_codes(code, column, table, n_levels, plane)
        with code.when(own_levels.equals(0)):
            locate_categories(code, column, plane)

    with code.loop(n_sources) as source, code.when(levels_of_source[source] > 0):
        plane = chunk.planes.after(source * (2 * CHUNK_ROWS))
        with code.loop(rows.shape[0], step=LANES) as start:
            signed_codes = plane.vector(start, LANES) + -SIGNED_ZERO
            plane[start] = signed_codes
            plane[start + CHUNK_ROWS] = signed_codes - 1


def apply_split(code: Code, chunk: Chunk, split: Term, slots: list[Variable]) -> None:
    """Move the rows that are at a split, and go right there, to its new slot."""
    plane = chunk.planes.after(chunk.splits.field("plane_start")[split])
    slot, new_slot, first_left = (
        chunk.splits.field(name)[split].as_byte().broadcast(LANES) for name in ("slot", "new_slot", "first_left")
    )

    def move(own_slots: Variable, goes_right: Term) -> None:
        own_slots.set(own_slots.get().replace_where(own_slots.get().equals(slot) & goes_right, new_slot))

    def test_threshold() -> None:
        for own_slots, start in zip(slots, VECTOR_STARTS, strict=True):
            move(own_slots, plane.vector(start, LANES) < first_left)

    if chunk.left_sets is None:
        test_threshold()
        return
    set_number = chunk.splits.field("set_number")[split]
    with code.when(set_number.equals(0)):
        test_threshold()
    with code.when(set_number > 0):
        left_set = chunk.left_sets.vector(set_number, LANES)
        for own_slots, start in zip(slots, VECTOR_STARTS, strict=True):
            own_bytes = left_set.take(plane.vector(start, LANES))
            move(own_slots, (own_bytes & plane.vector(CHUNK_ROWS + start, LANES)).equals(0))


def find_slots(code: Code, chunk: Chunk, tree: Term) -> None:
    """Scan a tree, and leave each row's last slot in `chunk.slots`."""
    slots = [Variable(code.integer(0).as_byte().broadcast(LANES)) for _ in VECTOR_STARTS]
    with code.loop(chunk.split_starts[tree + 1], start=chunk.split_starts[tree]) as split:
        apply_split(code, chunk, split, slots)
    for own_slots, start in zip(slots, VECTOR_STARTS, strict=True):
        chunk.slots[start] = own_slots.get()


def walk_on(code: Code, chunk: Chunk, n_rows: Term, slot_nodes: Buffer, n_steps: Term) -> None:
    """Go on from the rows' slots to their leaves, in `chunk.leaves`. Spare walks read whatever bytes follow."""
    with code.loop(n_rows, step=N_WALKS) as first_row:
        slots, planes, leaves = (each.after(first_row) for each in (chunk.slots, chunk.planes, chunk.leaves))
        starts = [slot_nodes[slots[walk]] for walk in range(N_WALKS)]
        rows = [planes.after(walk) for walk in range(N_WALKS)]
        for walk, leaf in enumerate(find_leaves(code, chunk, starts, rows, n_steps)):
            leaves[walk] = leaf


def add_tree(code: Code, chunk: Chunk, tree: Term, scores: Buffer) -> None:
    """`scores` are those of the chunk's rows, for the tree's output."""
    n_rows = scores.shape[0]
    first_slot = chunk.split_starts[tree] + tree
    n_steps = chunk.steps_left[tree]
    find_slots(code, chunk, tree)
    with code.when(n_steps.equals(0)):
        slot_values = chunk.slot_values.after(first_slot)
        with code.loop(n_rows) as row:
            scores[row] = scores[row] + slot_values[chunk.slots[row]]
    with code.when(n_steps > 0):
        walk_on(code, chunk, n_rows, chunk.slot_nodes.after(first_slot), n_steps)
        with code.loop(n_rows) as row:
            scores[row] = scores[row] + chunk.values[chunk.leaves[row]]


@Kernel
def scan_rows(code: Code, rows: Buffer, scores: Buffer, *layout_and_room: Buffer) -> None:
    """Add the trees, in order, to `scores`, which is [row, output]."""
    chunk = Chunk(*layout_and_room)
    with code.loop(rows.shape[0], step=CHUNK_ROWS) as start:
        fill_planes(code, chunk, rows.after(start).first(CHUNK_ROWS))
        own_scores = scores.after(start).first(CHUNK_ROWS)
        with code.loop(chunk.steps_left.shape[0]) as tree:
            add_tree(code, chunk, tree, own_scores.column(tree % scores.shape[1]))
