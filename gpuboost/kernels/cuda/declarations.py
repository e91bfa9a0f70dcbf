"""The constants and types that Python and the CUDA source share, and their declarations in C++.

A struct is declared from its NumPy dtype, so the host and the device cannot disagree on its layout.
"""

from typing import Any

import numpy as np

from gpuboost.exact import hashing, sums
from gpuboost.exact.selection import DIGIT_VALUES, KEY_DIGITS
from gpuboost.kernels import cells, records
from gpuboost.kernels.program_inputs import HAZARD_INPUTS, PAIR_INPUTS, READING_INPUTS, ROW_INPUTS
from gpuboost.kernels.records import layout

WARP_SIZE = 32
TILE = 32  # the packs of a tile of a histogram: one for each bank of shared memory
MAX_WAVE_WIDTH = 1024
SECTOR_CELLS = 4  # the cells of the pool that memory moves as one
CLEARED_WORDS = 4096  # of a histogram, that a block clears at a time
ROWS_PER_THREAD = 8  # the rows that a thread of routing or sampling takes at a time
ROUTING_THREADS = 256  # in a block
DISTINCT_SLOTS = 1024  # in the hash table of one feature's distinct values
N_EXPONENTS = 256  # the values of a float32's exponent field

# Refitting reads a residual's 64-bit key one byte at a time, and then makes one more pass for the Huber loss.
HUBER_PASS = KEY_DIGITS

SPAN_PLACES = 1024  # that a block sorts or sums in shared memory
SPAN_THREADS = 256
PART_BITS = 31  # of each of the two integers that `fixed_point_sum` cuts a term into

CONSTANTS = {
    "N_BINS": records.N_BINS,
    "MISSING_BIN": records.MISSING_BIN,
    "LAST_VALUE_BIN": records.LAST_VALUE_BIN,
    "FEW_CATEGORIES": records.FEW_CATEGORIES,
    "SET_WORDS": records.SET_WORDS,
    "SPECULATION_PARTS": records.SPECULATION_PARTS,
    "NO_HISTOGRAM": records.NO_HISTOGRAM,
    "FROM_ROWS": records.FROM_ROWS,
    "BY_SUBTRACTION": records.BY_SUBTRACTION,
    "HUBER_REFIT": records.HUBER_REFIT,
    "IDLE": records.IDLE,
    "GROWING": records.GROWING,
    "GROWN": records.GROWN,
    "N_POINTS": records.N_POINTS,
    "MISSING_LEFT": records.MISSING_LEFT,
    "SHUFFLE_STEPS": hashing.SHUFFLE_STEPS,
    "ROW_SAMPLE": hashing.ROW_SAMPLE,
    "TREE_FEATURES": hashing.TREE_FEATURES,
    "NODE_FEATURES": hashing.NODE_FEATURES,
    "TREE_DEPTH": hashing.TREE_DEPTH,
    "RANDOM_NODE": hashing.RANDOM_NODE,
    "RANDOM_CUT": hashing.RANDOM_CUT,
    "LOWEST_SHIFT": sums.LOWEST_SHIFT,
    "HIGHEST_SHIFT": sums.HIGHEST_SHIFT,
    "NON_FINITE": sums.NON_FINITE,
    "N_BUCKETS": sums.N_BUCKETS,
    "TOTAL_CELL": cells.TOTAL_CELL,
    "NO_CELL": cells.NO_CELL,
    "TILE": TILE,
    "MAX_WAVE_WIDTH": MAX_WAVE_WIDTH,
    "SECTOR_CELLS": SECTOR_CELLS,
    "CLEARED_WORDS": CLEARED_WORDS,
    "ROWS_PER_THREAD": ROWS_PER_THREAD,
    "ROUTING_THREADS": ROUTING_THREADS,
    "DISTINCT_SLOTS": DISTINCT_SLOTS,
    "N_EXPONENTS": N_EXPONENTS,
    "KEY_DIGITS": KEY_DIGITS,
    "DIGIT_VALUES": DIGIT_VALUES,
    "HUBER_PASS": HUBER_PASS,
    "SPAN_PLACES": SPAN_PLACES,
    "SPAN_THREADS": SPAN_THREADS,
    "PART_BITS": PART_BITS,
}

# Where the binned rows keep a feature. codes.cu reads it.
LOCATOR = layout(
    start="i4",  # a dense feature's pack, or a sparse feature's first bin among those of all features
    reciprocal="u2",  # for `digit_of`, or 0 for a sparse feature
    n_value_bins="u1",
    common_bin="u1",  # within the feature
)
# A dense feature within its pack.
PACK_MEMBER = layout(
    feature="i4",
    first_cell="i4",  # in the round's histograms, or NO_CELL. Only a workspace's own copy has it.
    stride="u2",
    radix="u2",
    reciprocal="u2",
    pack_size="u2",
)
# A pack that has a feature of the round.
ROUND_PACK = layout(
    pack="i4",
    first_member="i4",
    stop_member="i4",
    first_cell="i4",  # of its only feature, or NO_CELL if it has several
)
# A feature that may split. searching.cu explains its listed bins.
SEARCHED_FEATURE = layout(
    feature="i4",
    first_cell="i4",
    draw_position="i4",  # in the round's shuffle of all features
    last_bin="u1",  # the index of the last listed one
    is_sparse="u1",
    common_index="u1",
    common_code="u1",
)
# What only the CUDA kernels need to know of a fit, beside its `Settings`.
SIZES = layout(
    channel_length="i4",  # the room for a histogram's cells
    n_sparse_cells="i4",
    n_dense="i4",
    n_packs="i4",
    n_tiles="i4",  # for the most packs that a round can need
    n_narrow="i4",  # These three count the searched features by kind.
    n_wide="i4",
    n_categorical="i4",
    most_narrow_groups="i4",
    wave_groups="i4",  # the groups of one kind that fill the card, in all new nodes of one tree together
    slot_candidates="i4",  # the room for one tree's candidates
)
# What the row kernels need of a node and its split, in one load.
ROUTE = layout(
    locator=LOCATOR,
    left="i4",  # 0 until the node is expanded
    bin="u1",
    missing_left="u1",
    categorical="u1",
    moves_rows="u1",
)
# How far the search for a leaf's quantile has come.
SELECTION = layout(
    prefix="u8",  # the digits of the quantile's key that are known
    wanted_weight="i8",  # what is still to be reached among the keys with that prefix
    total_weight="i8",
)
# What the host must know of a distributed fit's next message. messages.cu explains lines.
OUTLINE = layout(
    n_lines="i4",
    line_length="i4",
    status="i4",  # of the tree
)
# What a loss that couples its outputs reads of all of a row's scores.
COUPLING = layout(max_score="f8", argmax="i4", sum_exp="f4")
# The places that one block sorts. sorting.cu explains them.
SORT_SPAN = layout(
    start="i4",
    stop="i4",
    segment_start="i4",  # of the long segment that it is a piece of, and else its own start and stop again
    segment_stop="i4",
    longest_piece="i4",  # No segment has more places in it.
)
# A `fixed_point_sum`, which is (high * 2**PART_BITS + low) / 2**(shift + PART_BITS).
FIXED_SUM = layout(largest_bits="u8", high="i8", low="i8", shift="i8")
# These three hold the fields of `RiskTables`.
RISK_PLACE = layout(weight="f8", row="i4", n_steps_outlasted="i4", has_event="i4")
RISK_STEP = layout(weight="f8", first_place="i4", first_survivor="i4")
NEWTON = layout(term_scale="f8", excess_limit="f8", n_events="i4", n_steps="i4", most_iterations="i4")
# How far the search for a step's baseline hazard has come.
STEP_STATE = layout(
    survivors_risk="f8",
    baselines=("f8", 2),  # of the even and of the odd iterations
    sums=("i8", 2),  # of its events' pulls and of their curvatures
)

STRUCTS = {
    "Settings": records.Settings.struct,
    "LoopState": records.LoopState.struct,
    "TreeState": records.TreeState.struct,
    "Node": records.Node.struct,
    "Split": records.Split.struct,
    "HistogramTask": records.HistogramTask.struct,
    "Edge": records.Edge.struct,
    "Locator": LOCATOR,
    "PackMember": PACK_MEMBER,
    "RoundPack": ROUND_PACK,
    "SearchedFeature": SEARCHED_FEATURE,
    "Sizes": SIZES,
    "Route": ROUTE,
    "Selection": SELECTION,
    "Outline": OUTLINE,
    "Coupling": COUPLING,
    "Row": layout(**ROW_INPUTS),
    "Pair": layout(**PAIR_INPUTS),
    "Hazard": layout(**HAZARD_INPUTS),
    "Reading": layout(**READING_INPUTS),
    "Argument": layout(x="f8"),  # what `trace_formula` gives a formula
    "SortSpan": SORT_SPAN,
    "FixedSum": FIXED_SUM,
    "RiskPlace": RISK_PLACE,
    "RiskStep": RISK_STEP,
    "Newton": NEWTON,
    "StepState": STEP_STATE,
}

SCALARS: dict[str, np.dtype[Any]] = {
    "u8": np.dtype(np.uint8),
    "u16": np.dtype(np.uint16),
    "int": np.dtype(np.int32),
    "u32": np.dtype(np.uint32),
    "i64": np.dtype(np.int64),
    "u64": np.dtype(np.uint64),
    "float": np.dtype(np.float32),
    "double": np.dtype(np.float64),
    "bool": np.dtype(np.bool_),
}
SCALAR_TYPEDEFS = """\
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef long long i64;
typedef unsigned long long u64;"""

# CUDA declares these itself.
VECTORS = {"float2": layout(x="f4", y="f4"), "uint4": layout(x="u4", y="u4", z="u4", w="u4")}

WIDE_LOAD_BYTES = (8, 16)


def type_name(dtype: np.dtype[Any] | str) -> str:
    return next(name for name, known in (SCALARS | STRUCTS).items() if known == dtype)


def declare_constant(name: str, value: int) -> str:
    """No file uses all constants, and warnings about the others would bury a real error in the compiler's log."""
    return f"[[maybe_unused]] constexpr auto {name} = {int(value)};"


def declare_field(name: str, dtype: np.dtype[Any]) -> str:
    extents = "".join(f"[{length}]" for length in dtype.shape)
    return f"  {type_name(dtype.base)} {name}{extents};"


def declare_type(name: str, dtype: np.dtype[Any]) -> str:
    """A typedef for a scalar dtype, or a struct for one with fields."""
    if dtype.names is None:
        return f"typedef {type_name(dtype)} {name};"
    # With this alignment, a thread gets the whole struct in one load.
    alignment = f"alignas({dtype.itemsize}) " if dtype.itemsize in WIDE_LOAD_BYTES else ""
    lines = [f"struct {alignment}{name} {{"]
    lines += [declare_field(field, dtype[field]) for field in dtype.names]
    lines.append("};")
    lines.append(f'static_assert(sizeof({name}) == {dtype.itemsize}, "The size must be that of the dtype.");')
    return "\n".join(lines)
