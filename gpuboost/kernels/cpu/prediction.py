"""Prediction: a block of rows steps down one tree together, so that no step waits for the one before."""

import numpy as np

from gpuboost.exact import HostArray
from gpuboost.kernels.cpu.compiler import kernel
from gpuboost.kernels.records import MISSING_LEFT, N_BINS

WALKERS = 64


@kernel
def add_trees(
    block: HostArray,
    branches: HostArray,
    values: HostArray,
    roots: HostArray,
    depths: HostArray,
    sets: HostArray,
    scores: HostArray,
    nodes: HostArray,
) -> None:
    """`nodes` is room for WALKERS node numbers."""
    has_sets = len(sets) > 1
    for start in range(0, len(block), WALKERS):
        rows, own_scores = block[start : start + WALKERS], scores[start:]
        output = 0
        for tree in range(len(roots)):
            for index in range(len(rows)):
                nodes[index] = roots[tree]
            for _ in range(depths[tree]):
                for index in range(len(rows)):
                    branch = branches[nodes[index]]
                    value = rows[index, np.uint32(branch["feature"])]
                    right = value > branch["threshold"]
                    if has_sets:
                        code = np.uint8(value if (value >= 0) & (value < N_BINS) else 0)
                        outside = sets[branch["rule"] >> 1, code >> 5] >> (code & 31) & 1 == 0
                        right = outside if (branch["rule"] > MISSING_LEFT) & (value == value) else right
                    right |= (value != value) & (branch["rule"] & MISSING_LEFT == 0)
                    nodes[index] = branch["left"] + right
            for index in range(len(rows)):
                own_scores[index, output] += values[nodes[index]]
            output = output + 1 if output + 1 < scores.shape[1] else 0
