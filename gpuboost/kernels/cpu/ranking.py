"""LambdaMART's ranks and pair sums, for a range of queries.

`protocol.Queries` describes the arrays. Here `starts` has the first place of each query in the range, and then the
place after the last query. Queries share no rows, so threads can work on different ranges of the same arrays.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.exact.program import Program
from gpuboost.kernels.cpu.compiler import allocating_kernel, kernel, widen
from gpuboost.kernels.cpu.formula import evaluate, program_text

PairKernel = Callable[[HostArray, HostArray, HostArray, HostArray, HostArray, int, HostArray], None]


class PairInputs(NamedTuple):
    """The values that `program_inputs.PAIR_INPUTS` names."""

    score_difference: float
    ndcg_change: float


@allocating_kernel
def rank_rows(scores: HostArray, rows: HostArray, starts: HostArray, ranked: HostArray) -> None:
    """Write each query's rows to its places in `ranked`, by falling score. Ties keep their order."""
    for query in range(len(starts) - 1):
        start = starts[query]
        own_rows = rows[start : starts[query + 1]]
        keys = np.empty(len(own_rows))
        for index in range(len(own_rows)):
            keys[index] = -scores[own_rows[index]]
        for rank, index in enumerate(np.argsort(keys, kind="mergesort")):
            ranked[start + rank] = own_rows[index]


@cache
def pair_kernel(program: Program) -> PairKernel:
    """The kernel that adds each pair's terms to `sums`, which is [gradient or hessian, row]."""
    text = program_text(program)

    @kernel
    def sum_pairs(
        scores: HostArray,
        ranked: HostArray,
        starts: HostArray,
        gain: HostArray,
        ndcg_per_gain: HostArray,
        truncation_level: int,
        sums: HostArray,
    ) -> None:
        for query in range(len(starts) - 1):
            start = starts[query]
            stop = starts[query + 1]
            for upper_place in range(start, min(start + truncation_level, stop)):
                for lower_place in range(upper_place + 1, stop):
                    upper_row = ranked[upper_place]
                    lower_row = ranked[lower_place]
                    if gain[upper_row] == gain[lower_row]:
                        continue
                    # The pair pulls its more relevant row up, and the other one down.
                    sign = 1 if gain[upper_row] > gain[lower_row] else -1
                    gain_difference = abs(gain[upper_row] - gain[lower_row])
                    inputs = PairInputs(
                        score_difference=sign * (scores[upper_row] - scores[lower_row]),
                        ndcg_change=gain_difference * (ndcg_per_gain[upper_place] - ndcg_per_gain[lower_place]),
                    )
                    pull, curvature = evaluate(text, inputs)
                    sums[0, upper_row] -= sign * widen(pull)
                    sums[0, lower_row] += sign * widen(pull)
                    sums[1, upper_row] += widen(curvature)
                    sums[1, lower_row] += widen(curvature)

    return sum_pairs
