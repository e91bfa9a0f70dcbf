"""The text that NVRTC compiles: a generated prelude, common.cu, and one kernel file.

The files are joined here because CuPy's disk cache does not notice changes in included headers.
"""

from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from typing import Any

import numpy as np

from gpuboost.exact import hashing, sums
from gpuboost.exact.expression import Program
from gpuboost.kernels import records
from gpuboost.kernels.protocol import PAIR_INPUTS, ROW_INPUTS
from gpuboost.kernels.records import layout

# Line information lets compute-sanitizer, profilers and the tests' race checker name a line of the source.
OPTIONS = ("--std=c++17", "--fmad=false", "--generate-line-info")
# What each file needs besides common.cu.
NEEDS = {
    "search": ["split_rules"],
    "subsets": ["split_rules"],
    "routing": ["descent"],
    "refit": ["descent"],
    "prediction": ["branch"],
    "shap": ["branch"],
}

TILE = 32  # features of a tile: one for each shared-memory bank
MAX_WAVE_WIDTH = 1024
SEARCH_THREADS = 512
DISTINCT_SLOTS = 1024

# What the row kernels need of a node, in one 16-byte load. `task` is −1 for a node that is not built.
ROUTE = layout(feature="i4", left="i4", task="i4", bin="u1", missing_left="u1", categorical="u1", moves="u1")
ENTRY = layout(gain="f8", node="i4", gap="i4")  # of the queue
SELECTION = layout(prefix="u8", wanted="i8", total="i8")  # of a leaf's quantile
COUPLING = layout(max_score="f8", argmax="i4", sum_exp="f4")

SCALARS: dict[str, np.dtype[Any]] = {
    name: np.dtype(code)
    for name, code in [
        ("u8", "u1"),
        ("u16", "u2"),
        ("int", "i4"),
        ("u32", "u4"),
        ("i64", "i8"),
        ("u64", "u8"),
        ("float", "f4"),
        ("double", "f8"),
        ("bool", "?"),
    ]
}
VECTORS = {"float2": layout(x="f4", y="f4"), "uint4": layout(x="u4", y="u4", z="u4", w="u4")}
STRUCTS = {
    "Settings": records.Settings.struct,
    "LoopState": records.LoopState.struct,
    "TreeState": records.TreeState.struct,
    "Node": records.Node.struct,
    "Split": records.Split.struct,
    "Task": records.Task.struct,
    "Route": ROUTE,
    "Entry": ENTRY,
    "Coupling": COUPLING,
    "Selection": SELECTION,
    "Edge": records.Edge.struct,
    "Row": layout(**ROW_INPUTS),
    "Pair": layout(**PAIR_INPUTS),
}
CONSTANTS = {
    name: value
    for namespace in (vars(records), vars(hashing), vars(sums), dict(globals()))
    for name, value in namespace.items()
    if name.isupper() and isinstance(value, int)
}
TYPEDEFS = """typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef long long i64;
typedef unsigned long long u64;"""

SPELLINGS = {
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "divide": "{0} / {1}",
    "negative": "-{0}",
    "less": "{0} < {1}",
    "less_equal": "{0} <= {1}",
    "not_equal": "{0} != {1}",
    "logical_and": "{0} && {1}",
    "logical_or": "{0} || {1}",
    "equal": "{0} == {1}",
    "where": "{0} ? {1} : {2}",
    "astype": "{0}",
    "input": "inputs.{literal}",
    "constant": "{literal}",
}
NON_FINITE = {
    name: f"__int_as_float({bits:#x})"
    for name, bits in [("inf", 0x7F800000), ("-inf", 0xFF800000), ("nan", 0x7FC00000)]
}
TYPED_SPELLINGS = {
    "abs": {"float32": "fabsf({0})", "float64": "fabs({0})"},
    "sqrt": {"float32": "sqrtf({0})", "float64": "sqrt({0})"},
    "round": {"float32": "rintf({0})", "float64": "rint({0})"},
    "power_of_two": {
        "float32": "__int_as_float((u32)(__float2int_rn({0}) + 127) << 23)",
        "float64": "__longlong_as_double((u64)(__double2int_rn({0}) + 1023) << 52)",
    },
    "exponent": {
        "float32": "(int)(__float_as_uint({0}) >> 23) - 127",
        "float64": "(int)((u64)__double_as_longlong({0}) >> 52) - 1023",
    },
}


def scalar_name(dtype: Any) -> str:
    return next(name for name, each in SCALARS.items() if each == dtype)


def declare_type(name: str, dtype: np.dtype[Any]) -> str:
    if dtype.names is None:
        return f"typedef {scalar_name(dtype)} {name};"
    fields = "".join(
        f"  {scalar_name(dtype[field].base)} {field}{list(dtype[field].shape) or ''};\n" for field in dtype.names
    )
    alignment = "alignas(16) " if dtype.itemsize == 16 else ""
    return f'struct {alignment}{name} {{\n{fields}}};\nstatic_assert(sizeof({name}) == {dtype.itemsize}, "layout");'


def device_function(name: str, program: Program) -> str:
    lines = ["template <class Inputs>", f"__device__ inline void {name}(const Inputs& inputs, float* results) {{"]
    for index, step in enumerate(program.steps):
        spelling = SPELLINGS.get(step.operation) or TYPED_SPELLINGS[step.operation][step.dtype]
        value = spelling.format(
            *(f"v{each}" for each in step.operands), literal=NON_FINITE.get(step.literal, step.literal)
        )
        lines.append(f"  const {scalar_name(step.dtype)} v{index} = {value};")
    lines += [f"  results[{index}] = v{step};" for index, step in enumerate(program.results)]
    return "\n".join([*lines, "}"])


@cache
def read_file(name: str) -> str:
    return files("gpuboost.kernels.cuda").joinpath(f"{name}.cu").read_text(encoding="utf-8")


def assemble(file: str, variant: Mapping[str, Any]) -> str:
    """A variant gives each name an integer, a dtype or a program."""
    parts = [TYPEDEFS]
    for name, value in (CONSTANTS | STRUCTS | dict(variant)).items():
        if isinstance(value, Program):
            parts.append(device_function(name, value))
        elif isinstance(value, np.dtype):
            parts.append(declare_type(name, value))
        else:
            parts.append(f"constexpr auto {name} = {int(value)};")
    for name in ("common", *NEEDS.get(file, ()), file):
        parts += [f'#line 1 "{name}.cu"', read_file(name)]
    return "\n".join(parts)
