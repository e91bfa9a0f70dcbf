"""The nodes of fitted trees as plain arrays, since an array library other than NumPy has no records."""

from typing import NamedTuple

import numpy as np

from gpuboost.array_types import Array
from gpuboost.kernels.arrays import convert_like
from gpuboost.kernels.protocol import PackedTrees
from gpuboost.kernels.records import MISSING_LEFT, N_BINS, unpack_sets


class Branches(NamedTuple):
    """The fields of the BRANCH records, each as [node], and the category sets that they refer to."""

    feature: Array
    threshold: Array  # Values up to it go left.
    missing_left: Array
    right_child: Array  # The left child is the node before it.
    set_start: Array  # where a categorical split's set begins in `code_goes_left`; 0 for a threshold
    code_goes_left: Array  # [set × N_BINS + code]


def load_branches(trees: PackedTrees, like: Array) -> Branches:
    """In the library of `like`, on its device."""
    rule = trees.branches["rule"].astype(np.int64)
    set_number = rule >> 1
    return Branches(
        feature=convert_like(trees.branches["feature"].astype(np.int64), like),
        threshold=convert_like(np.ascontiguousarray(trees.branches["threshold"]), like),
        missing_left=convert_like((rule & MISSING_LEFT) != 0, like),
        right_child=convert_like(trees.branches["left"].astype(np.int64) + 1, like),
        set_start=convert_like(set_number * N_BINS, like),
        code_goes_left=convert_like(unpack_sets(trees.sets).ravel(), like),
    )
