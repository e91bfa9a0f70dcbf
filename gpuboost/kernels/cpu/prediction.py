"""Prediction: a block of rows steps down one tree together, so that no step waits for the one before."""

import numpy as np

from gpuboost.exact import HostArray
from gpuboost.kernels.cpu.compiler import kernel

WALKERS = 64


@kernel
def add_trees(
    block: HostArray,
    branches: HostArray,
    values: HostArray,
    roots: HostArray,
    depths: HostArray,
    scores: HostArray,
    nodes: HostArray,
) -> None:
    """`nodes` is room for WALKERS node numbers."""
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
                    right = (value > branch["threshold"]) | ((value != value) & (branch["missing_left"] == 0))
                    nodes[index] = branch["left"] + right
            for index in range(len(rows)):
                own_scores[index, output] += values[nodes[index]]
            output = output + 1 if output + 1 < scores.shape[1] else 0
