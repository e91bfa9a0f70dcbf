"""The constants and types that Python and the CUDA source share, and their declarations in C++.

A struct is declared from its NumPy dtype, so the host and the device cannot disagree on its layout.
"""

from typing import Any

import numpy as np

from gpuboost.exact import hashing, sums
from gpuboost.kernels import records
from gpuboost.kernels.program_inputs import PAIR_INPUTS, ROW_INPUTS
from gpuboost.kernels.records import layout

TILE = 32  # the features of a tile of a histogram: one for each bank of shared memory
MAX_WAVE_WIDTH = 1024
SEARCH_THREADS = 512  # in a block of `search_splits`
ROWS_PER_THREAD = 8  # the rows that a thread of routing or sampling takes at a time
DISTINCT_SLOTS = 1024  # in the hash table of one feature's distinct values
N_EXPONENTS = 256  # the values of a float32's exponent field

# Refitting reads a residual's 64-bit key one byte at a time, and then makes one more pass for the Huber loss.
KEY_DIGITS = 8
DIGIT_VALUES = 256
HUBER_PASS = KEY_DIGITS

CONSTANTS = {
    "N_BINS": records.N_BINS,
    "MISSING_BIN": records.MISSING_BIN,
    "LAST_VALUE_BIN": records.LAST_VALUE_BIN,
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
    "TILE": TILE,
    "MAX_WAVE_WIDTH": MAX_WAVE_WIDTH,
    "SEARCH_THREADS": SEARCH_THREADS,
    "ROWS_PER_THREAD": ROWS_PER_THREAD,
    "DISTINCT_SLOTS": DISTINCT_SLOTS,
    "N_EXPONENTS": N_EXPONENTS,
    "KEY_DIGITS": KEY_DIGITS,
    "DIGIT_VALUES": DIGIT_VALUES,
    "HUBER_PASS": HUBER_PASS,
}

# What the row kernels need of a node and its split, in one load.
ROUTE = layout(
    feature="i4",
    left="i4",  # 0 until the node is expanded
    task="i4",  # −1 unless the node's histogram is summed from its rows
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
# What a loss that couples its outputs reads of all of a row's scores.
COUPLING = layout(max_score="f8", argmax="i4", sum_exp="f4")

STRUCTS = {
    "Settings": records.Settings.struct,
    "LoopState": records.LoopState.struct,
    "TreeState": records.TreeState.struct,
    "Node": records.Node.struct,
    "Split": records.Split.struct,
    "HistogramTask": records.HistogramTask.struct,
    "Edge": records.Edge.struct,
    "Route": ROUTE,
    "Selection": SELECTION,
    "Coupling": COUPLING,
    "Row": layout(**ROW_INPUTS),
    "Pair": layout(**PAIR_INPUTS),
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

WIDEST_LOAD_BYTES = 16


def scalar_name(dtype: np.dtype[Any] | str) -> str:
    return next(name for name, scalar in SCALARS.items() if scalar == dtype)


def declare_constant(name: str, value: int) -> str:
    """No file uses all constants, and warnings about the others would bury a real error in the compiler's log."""
    return f"[[maybe_unused]] constexpr auto {name} = {int(value)};"


def declare_field(name: str, dtype: np.dtype[Any]) -> str:
    extents = "".join(f"[{length}]" for length in dtype.shape)
    return f"  {scalar_name(dtype.base)} {name}{extents};"


def declare_type(name: str, dtype: np.dtype[Any]) -> str:
    """A typedef for a scalar dtype, or a struct for one with fields."""
    if dtype.names is None:
        return f"typedef {scalar_name(dtype)} {name};"
    # With this alignment, a thread gets the whole struct in one load.
    alignment = f"alignas({WIDEST_LOAD_BYTES}) " if dtype.itemsize == WIDEST_LOAD_BYTES else ""
    lines = [f"struct {alignment}{name} {{"]
    lines += [declare_field(field, dtype[field]) for field in dtype.names]
    lines.append("};")
    lines.append(f'static_assert(sizeof({name}) == {dtype.itemsize}, "The size must be that of the dtype.");')
    return "\n".join(lines)
