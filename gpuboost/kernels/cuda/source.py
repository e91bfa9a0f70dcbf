"""The text that NVRTC compiles for one file of kernels.

It has the shared declarations, then those of the variant, then the files of helpers that the kernels need, and last
the file itself. They are joined here, and not by `#include`, because CuPy's disk cache does not notice a change in an
included header.
"""

from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from typing import Any

import numpy as np

from gpuboost.exact.program import Program
from gpuboost.kernels.cuda.declarations import CONSTANTS, SCALAR_TYPEDEFS, STRUCTS, declare_constant, declare_type
from gpuboost.kernels.cuda.programs import define_function

# A variant gives each name that a file leaves open a constant, a type or a function.
Definition = int | np.dtype[Any] | Program

OPTIONS = (
    "--std=c++17",
    "--fmad=false",  # A fused multiply and add rounds once, where the other kernel sets round twice.
    "--generate-line-info",  # It lets compute-sanitizer, profilers and the tests' race checker name a line.
)

RULE_FILES = ("common", "hashing", "layout", "split_rules")  # split_rules.cu and what it needs
# For each file of kernels, the files that come before it.
HELPERS = {
    "binning": ("common", "hashing", "bin_search", "stored"),
    "packs": ("common", "bin_search"),
    "sparse_binning": ("common", "codes", "bin_search"),
    "entries": ("common",),
    "gather": ("common",),
    "sampling": ("common", "hashing", "layout", "shuffled_features", "feature_draws"),
    "gradients": (*RULE_FILES, "codes", "descent"),
    "sorting": ("common", "layout", "ordered", "ndcg", "concordance"),
    "pairs": ("common", "ordered"),
    "areas": ("common", "ordered"),
    "precisions": ("common", "ordered"),
    "hazards": ("common", "ordered"),
    "following": ("common", "layout"),
    "routing": (*RULE_FILES, "instructions", "codes", "descent", "scales", "planting"),
    "histogram": ("common", "layout", "instructions", "codes", "summing"),
    "entry_histogram": ("common", "layout", "summing"),
    "node_features": (*RULE_FILES, "shuffled_features"),
    "search": (*RULE_FILES, "contest", "searching", "score_bounds"),
    "subsets": (*RULE_FILES, "contest", "searching"),
    "tree_builder": (*RULE_FILES, "contest", "best_first", "log"),
    "refit": (*RULE_FILES, "codes", "descent"),
    "averaging": (*RULE_FILES, "codes", "descent"),
    "messages": ("common", "layout"),
    "prediction": (*RULE_FILES, "feature_rows"),
    "covers": ("common", "codes"),
    "shap": (*RULE_FILES, "feature_rows", "path"),
    "interactions": (*RULE_FILES, "feature_rows", "path"),
}


@cache
def read_file(name: str) -> str:
    return files("gpuboost.kernels.cuda").joinpath(f"{name}.cu").read_text(encoding="utf-8")


def define(name: str, definition: Definition) -> str:
    if isinstance(definition, Program):
        return define_function(name, definition)
    if isinstance(definition, np.dtype):
        return declare_type(name, definition)
    return declare_constant(name, definition)


def assemble(file: str, variant: Mapping[str, Definition]) -> str:
    """The source of one variant of a file, which is named without its suffix."""
    definitions: dict[str, Definition] = {**CONSTANTS, **STRUCTS, **variant}
    parts = [SCALAR_TYPEDEFS]
    parts += [define(name, definition) for name, definition in definitions.items()]
    for name in (*HELPERS[file], file):
        parts.append(f'#line 1 "{name}.cu"')
        parts.append(read_file(name))
    return "\n".join(parts)
