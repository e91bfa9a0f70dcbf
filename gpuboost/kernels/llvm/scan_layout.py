"""Trees as lists of splits that test bytes, which is how `scanning.py` reads them.

A *source* turns a feature's value into a byte, its code. For a numeric feature, that is the number of thresholds that
the value does not exceed, among infinity and those of the trees. So it is 0 only for NaN. A feature with more
thresholds than a byte can count has several sources.

Each source fills two *planes*, which have a byte for each row of a chunk. A numeric source's first plane has the codes,
and serves the splits that send missing values right. Its second has the codes less 1, where NaN has wrapped round to
the largest, and serves the others. A categorical source's planes have the number of the category's byte in a set, and
its bit in that byte.

While a tree's splits are taken from the root down, each row is in a *slot*, which stands for the node that it has
reached. All start in slot 0. A row that goes left keeps its slot, and one that goes right at the tree's j-th split,
counting from 1, moves to slot j. Of a tree with more slots than a byte can count, only the top is scanned.
"""

from typing import NamedTuple

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.kernels.protocol import PackedTrees
from gpuboost.kernels.ragged import starts_of
from gpuboost.kernels.records import MISSING_BIN, MISSING_LEFT, layout

LANES = 32  # the bytes of a vector, and of a set of categories
CHUNK_ROWS = 8 * LANES  # that are scanned together, with their slots in registers
LARGEST_BYTE = 255
SIGNED_ZERO = 128  # Processors compare bytes as signed numbers, so numeric codes are kept less this.
FIRST_CODE = 2  # of a source's largest threshold, which follows infinity
TOP_SPLITS = 127  # that are scanned of a large tree. A further level costs more than a step of each row.

# A numeric source's table is a search tree of up to three levels. The last level has the thresholds, falling, and each
# one above it has the last of every FAN_OUT of the next. All are filled up with NaN, at least once.
FAN_OUT = 8
LEVEL_STARTS = (0, FAN_OUT, FAN_OUT + FAN_OUT**2, FAN_OUT + FAN_OUT**2 + LARGEST_BYTE + 1)
SOURCE = layout(feature="i4", n_levels="i4", table_start="i8")  # A categorical source has no levels.

# A row goes right if its byte is below `first_left`, or, unless `set_number` is 0, if its category is not in that set.
# That moves it from `slot` to `new_slot`.
TEST = layout(plane_start="u4", set_number="i4", first_left="i1", slot="u1", new_slot="u1")


class ScanLayout(NamedTuple):
    sources: HostArray  # SOURCE records
    tables: HostArray  # thresholds, in the features' precision
    left_sets: HostArray | None  # [set, byte]: the codes that go left, with MISSING_BIN for missing values
    splits: HostArray  # TEST records of the splits that are scanned, tree by tree
    split_starts: HostArray  # each tree's first of those, and then their number
    # Tree t has the slots from `split_starts[t] + t` on.
    slot_nodes: HostArray  # [slot]: the node that its rows have reached after the scan
    slot_values: HostArray  # [slot]: that node's value
    steps_left: HostArray  # [tree]: no leaf is further from those nodes
    # These four are [node], for walking on from there. A leaf is its own left child, and sends every row left.
    plane_starts: HostArray
    set_numbers: HostArray
    links: HostArray  # (link − byte) >> 8 is the child. The difference reaches the next 256 if the row goes right.
    values: HostArray


class Places(NamedTuple):
    """Some nodes, each with its tree, its depth, and the slot of its rows."""

    node: HostArray
    tree: HostArray
    depth: HostArray
    slot: HostArray

    def take(self, which: HostArray) -> "Places":
        return Places._make(numbers[which] for numbers in self)

    @classmethod
    def join(cls, parts: list["Places"]) -> "Places":
        """By tree, and within a tree in the order given."""
        joined = cls._make(map(np.concatenate, zip(*parts, strict=True)))
        return joined.take(np.argsort(joined.tree, kind="stable"))


def sends_all_left(branches: HostArray) -> HostArray:
    """[node]: whether it is a leaf, or a split that partial dependence has turned into a mere link."""
    return (branches["threshold"] == np.inf) & (branches["rule"] == MISSING_LEFT)


def follow_links(branches: HostArray) -> HostArray:
    """[node]: the first leaf or real split that its rows come to, which is mostly itself."""
    targets = np.where(sends_all_left(branches), branches["left"], np.arange(len(branches)))
    while not np.array_equal(further := targets[targets], targets):
        targets = further
    return targets


def assign_slots(trees: PackedTrees, most_splits: HostArray) -> tuple[Places, Places]:
    """Each tree's first splits, up to `most_splits` as [tree], and the nodes at which they leave the rows."""
    left = trees.branches["left"]
    targets = follow_links(trees.branches)
    n_trees = len(trees.roots)
    n_splits = np.zeros(n_trees, np.int64)
    level = Places(targets[trees.roots], np.arange(n_trees), *np.zeros((2, n_trees), np.int64))
    scanned = []
    ends = []
    while len(level.node):
        is_split = left[level.node] != level.node
        # A level is sorted by tree, so this numbers each tree's splits on from those of its earlier levels.
        splits_before = starts_of(is_split)
        tree_starts = starts_of(np.bincount(level.tree, minlength=n_trees))
        new_slots = n_splits[level.tree] + splits_before[1:] - splits_before[tree_starts[level.tree]]
        is_scanned = is_split & (new_slots <= most_splits[level.tree])
        splits = level.take(is_scanned)
        scanned.append(splits)
        ends.append(level.take(~is_scanned))
        n_splits += np.bincount(splits.tree, minlength=n_trees)

        children = targets[left[splits.node][:, None] + [0, 1]]
        slots = np.column_stack([splits.slot, new_slots[is_scanned]])
        level = Places(children.ravel(), splits.tree.repeat(2), splits.depth.repeat(2) + 1, slots.ravel())
    return Places.join(scanned), Places.join(ends)


def count_steps_left(trees: PackedTrees, ends: Places) -> HostArray:
    """[tree]: the longest way from one of those nodes to a leaf, or more."""
    unfinished = ends.take(trees.branches["left"][ends.node] != ends.node)
    steps_left = np.zeros(len(trees.roots), np.int64)
    np.maximum.at(steps_left, unfinished.tree, trees.depths[unfinished.tree] - unfinished.depth)
    return steps_left


def make_tables(features: HostArray, thresholds: HostArray, codes: HostArray) -> tuple[HostArray, HostArray]:
    """SOURCE records and their tables, from their thresholds in order, each with the code of its own value."""
    is_first = codes == FIRST_CODE
    owners = np.cumsum(is_first) - 1
    n_entries = np.bincount(owners) + 1
    n_levels = 1 + (n_entries >= FAN_OUT) + (n_entries >= FAN_OUT**2)
    table_starts = starts_of(np.take(LEVEL_STARTS, n_levels))
    tables = np.full(table_starts[-1], np.nan, thresholds.dtype)
    tables[table_starts[:-1] + np.take(LEVEL_STARTS, n_levels - 1)] = np.inf
    for height in range(len(LEVEL_STARTS) - 1):
        levels = n_levels[owners] - 1 - height
        positions, remainders = np.divmod(codes, FAN_OUT**height)
        is_listed = (levels >= 0) & (remainders == 0)
        places = table_starts[owners] + np.take(LEVEL_STARTS, levels) + positions - 1
        tables[places[is_listed]] = thresholds[is_listed]

    sources = np.zeros(len(n_levels), SOURCE)
    sources["feature"] = features[is_first]
    sources["n_levels"] = n_levels
    sources["table_start"] = table_starts[:-1]
    return sources, tables


def number_thresholds(features: HostArray, thresholds: HostArray) -> tuple[HostArray, HostArray, HostArray, HostArray]:
    """For numeric splits: the SOURCE records, their tables, and each one's source and least code that goes left."""
    negatives, threshold_numbers = np.unique(-thresholds, return_inverse=True)
    n_distinct = max(len(negatives), 1)
    keys, pair_of_split = np.unique(features.astype(np.int64) * n_distinct + threshold_numbers, return_inverse=True)
    # The distinct pairs of a feature and a threshold are now by rising feature, and then by falling threshold.
    pair_features, pair_thresholds = np.divmod(keys, n_distinct)
    rank_in_feature = np.arange(len(keys)) - np.searchsorted(pair_features, pair_features)
    codes = FIRST_CODE + rank_in_feature % (LARGEST_BYTE + 1 - FIRST_CODE)
    owners = np.cumsum(codes == FIRST_CODE) - 1
    sources, tables = make_tables(pair_features, -negatives[pair_thresholds], codes)
    return sources, tables, owners[pair_of_split], codes[pair_of_split]


def describe_tests(branches: HostArray) -> tuple[HostArray, HostArray, HostArray]:
    """From BRANCH records: the SOURCE records, their tables, and TEST records that still lack their slots."""
    tests = np.zeros(len(branches), TEST)
    tests["set_number"] = branches["rule"] >> 1
    tests["first_left"] = -SIGNED_ZERO
    numeric = np.flatnonzero((tests["set_number"] == 0) & ~sends_all_left(branches))
    categorical = np.flatnonzero(tests["set_number"])

    sources, tables, owners, codes = number_thresholds(branches["feature"][numeric], branches["threshold"][numeric])
    missing_left = branches["rule"][numeric] & MISSING_LEFT
    tests["plane_start"][numeric] = (2 * owners + missing_left) * CHUNK_ROWS
    tests["first_left"][numeric] = codes - missing_left - SIGNED_ZERO

    features, positions = np.unique(branches["feature"][categorical], return_inverse=True)
    categorical_sources = np.zeros(len(features), SOURCE)
    categorical_sources["feature"] = features
    tests["plane_start"][categorical] = 2 * (len(sources) + positions) * CHUNK_ROWS
    return np.concatenate([sources, categorical_sources], dtype=SOURCE), tables, tests


def sets_with_missing(trees: PackedTrees) -> HostArray | None:
    """`ScanLayout.left_sets`, or None if no split has a set. Partial dependence may have taken all sets away.

    With sets, each step of a walk also reads the plane after its own. That is in bounds only because a categorical
    source then comes last.
    """
    rules = trees.branches["rule"]
    if not (rules >> 1).any():
        return None
    left_sets = trees.sets.astype("<u4", order="C").view(np.uint8)
    byte, bit = divmod(MISSING_BIN, 8)
    left_sets[:, byte] &= ~np.uint8(1 << bit)
    left_sets[rules[rules & MISSING_LEFT != 0] >> 1, byte] |= 1 << bit
    return left_sets


def lay_out(trees: PackedTrees) -> ScanLayout:
    """There must be at least one tree."""
    n_trees = len(trees.roots)
    scanned, ends = assign_slots(trees, np.full(n_trees, LARGEST_BYTE))
    is_large = count_steps_left(trees, ends) > 0
    if is_large.any():
        scanned, ends = assign_slots(trees, np.where(is_large, TOP_SPLITS, LARGEST_BYTE))

    sources, tables, tests = describe_tests(trees.branches)
    split_starts = starts_of(np.bincount(scanned.tree, minlength=n_trees))
    splits = tests.take(scanned.node)
    splits["slot"] = scanned.slot
    splits["new_slot"] = np.arange(len(splits)) - split_starts[scanned.tree] + 1
    slot_nodes = np.empty(len(ends.node), np.int32)
    slot_nodes[split_starts[ends.tree] + ends.tree + ends.slot] = ends.node
    return ScanLayout(
        sources=sources,
        tables=tables,
        left_sets=sets_with_missing(trees),
        splits=splits,
        split_starts=split_starts,
        slot_nodes=slot_nodes,
        slot_values=trees.values[slot_nodes],
        steps_left=count_steps_left(trees, ends),
        plane_starts=tests["plane_start"].copy(),
        set_numbers=tests["set_number"].copy(),
        links=(trees.branches["left"].astype(np.int64) << 8) + LARGEST_BYTE + tests["first_left"],
        values=trees.values,
    )
