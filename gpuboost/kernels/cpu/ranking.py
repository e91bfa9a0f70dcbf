"""LambdaMART's ranks and pair sums, for a range of queries."""

import json
from collections.abc import Callable
from functools import cache

import numpy as np
from numba import njit

from gpuboost.array_types import HostArray
from gpuboost.exact.expression import Program
from gpuboost.kernels.cpu.compiler import compile_cached, kernel
from gpuboost.kernels.cpu.formula import evaluate


def _rank_rows(scores: HostArray, rows: HostArray, starts: HostArray, ranked: HostArray) -> None:
    for query in range(len(starts) - 1):
        own = rows[starts[query] : starts[query + 1]]
        keys = np.empty(len(own))
        for index in range(len(own)):
            keys[index] = -scores[own[index]]
        for index, place in enumerate(np.argsort(keys, kind="mergesort")):
            ranked[starts[query] + index] = own[place]


rank_rows = compile_cached(njit, _rank_rows, _nrt=True)  # it allocates


@cache
def pair_kernel(program: Program) -> Callable[..., None]:
    text = json.dumps(program)

    @kernel
    def sum_pairs(
        scores: HostArray,
        ranked: HostArray,
        starts: HostArray,
        gain: HostArray,
        worth: HostArray,
        top_ranks: int,
        sums: HostArray,
    ) -> None:
        for query in range(len(starts) - 1):
            for upper in range(starts[query], min(starts[query] + top_ranks, starts[query + 1])):
                for lower in range(upper + 1, starts[query + 1]):
                    high, low = ranked[upper], ranked[lower]
                    if gain[high] != gain[low]:
                        sign = 1 if gain[high] > gain[low] else -1
                        change = abs(gain[high] - gain[low]) * (worth[upper] - worth[lower])
                        pull, curvature = evaluate(text, (sign * (scores[high] - scores[low]), change))
                        sums[0, high] -= sign * np.int64(pull)
                        sums[0, low] += sign * np.int64(pull)
                        sums[1, high] += np.int64(curvature)
                        sums[1, low] += np.int64(curvature)

    return sum_pairs
