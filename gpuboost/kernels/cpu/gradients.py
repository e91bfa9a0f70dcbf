"""A round's gradients, metric sums and scales."""

import json
import math
from functools import cache

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.exact.expression import Program
from gpuboost.exact.sums import HIGHEST_SHIFT, LOWEST_SHIFT, N_BUCKETS, NON_FINITE
from gpuboost.kernels.cpu.compiler import helper
from gpuboost.kernels.cpu.formula import evaluate
from gpuboost.kernels.cpu.intrinsics import atomic_add, float_bits
from gpuboost.kernels.cpu.state import Operation, State
from gpuboost.kernels.cpu.team import next_item
from gpuboost.kernels.tree_builder import current_output, log_row, may_plant, plant_root

BLOCK_ROWS = 512  # whose inputs and terms stay in the first-level cache


@helper
def find_peaks(state: State, start: int, stop: int, peak: HostArray, top: HostArray) -> None:
    for output in range(len(state.scores)):
        scores = state.scores[output, start:stop]
        for index in range(len(scores)):
            higher = (output == 0) | (scores[index] > peak[index])
            top[index] = output if higher else top[index]
            peak[index] = scores[index] if higher else peak[index]


@helper
def tally(state: State, thread: int, output: int, start: int, stop: int) -> None:
    """Count a block's exponents, and add its metric terms to the thread's buckets."""
    derivatives, draws = state.derivatives[output, 2 * start :], state.draws[start:stop]
    counts, buckets = state.exponents[thread, output], state.own_buckets[thread]
    first_validation = state.settings[0].n_train - start
    for index in range(len(draws)):
        counts[0, float_bits(derivatives[2 * index]) >> 23 & 255] += draws[index]
    if not state.settings[0].constant_hessian:
        for index in range(len(draws)):
            counts[1, float_bits(derivatives[2 * index + 1]) >> 23 & 255] += draws[index]
    for metric in range(state.buckets.shape[2]):
        terms = state.block_terms[thread, 1 + metric]
        for index in range(len(draws)):
            bits = float_bits(terms[index])
            place = metric * N_BUCKETS + (bits >> 26)
            buckets[np.uint64(index >= first_validation), np.uint64(place)] += (bits & 0x7FFFFF | 0x800000) << (
                bits >> 23 & 7
            )


@helper
def merge_buckets(state: State, thread: int) -> None:
    own, logged = state.own_buckets[thread], state.buckets[log_row(state) // len(state.scores)]
    for part in range(2):
        for place in range(own.shape[1]):
            if own[part, place]:
                atomic_add(logged[part], place, own[part, place])
                own[part, place] = 0


@cache
def gradient_operation(program: Program, coupling: Program | None) -> Operation:
    """The operation for one loss and its metrics."""
    coupled, text, coupling_text = coupling is not None, json.dumps(program), json.dumps(coupling or program)

    def compute_gradients(state: State, thread: int) -> None:
        if not state.loop_state[0]["new_round"]:
            return
        peak, top, terms = (state.block_peaks[thread, 0], state.block_peaks[thread, 1], state.block_terms[thread])
        total = terms[0]
        shard = thread
        while shard < len(state.shards) - 1:
            for start in range(state.shards[shard, 0], state.shards[shard + 1, 0], BLOCK_ROWS):
                stop = min(start + BLOCK_ROWS, state.shards[shard + 1, 0])
                weight = state.weight[start:stop]
                if coupled:
                    find_peaks(state, start, stop, peak, top)
                    for output in range(len(state.scores)):
                        scores = state.scores[output, start:stop]
                        for i in range(len(scores)):
                            term = evaluate(coupling_text, (scores[i], 0, 0, 0, 0, peak[i], 0, 0, 0, 0))[0]
                            total[i] = (total[i] if output else np.float32(0)) + term
                for output in range(len(state.scores)):
                    scores, derivatives = (state.scores[output, start:stop], state.derivatives[output, 2 * start :])
                    target, parameter = state.target[output % len(state.target), start:stop], state.parameters[output]
                    for i in range(len(scores)):
                        row = (
                            scores[i],
                            target[i],
                            weight[i],
                            float(output),
                            parameter,
                            peak[i],
                            top[i],
                            total[i],
                            derivatives[2 * i],
                            derivatives[2 * i + 1],
                        )
                        results = evaluate(text, row)
                        derivatives[2 * i], derivatives[2 * i + 1] = results[0], results[1]
                        for metric in range(len(results) - 2):
                            terms[1 + metric, i] = results[2 + metric]
                    tally(state, thread, output, start, stop)
            shard = next_item(state.team)
        merge_buckets(state, thread)

    return compute_gradients


@helper
def sum_bounds(counts: HostArray, shift: int) -> tuple[float, float]:
    """Bounds on the sum of the scaled magnitudes, and on the part of it below 32 bits a value."""
    total = carried = 0.0
    for field in range(max(126 - shift, 0), NON_FINITE):
        if counts[field]:
            bound = math.ldexp(1.0, field - 126 + shift)
            total += counts[field] * bound
            carried += counts[field] * min(bound, 2.0**32)
    return total, carried


@helper
def choose_shift(counts: HostArray, n_rows: int) -> int:
    """`gpuboost.exact.sums.choose_shift`, by bisection."""
    low, high = LOWEST_SHIFT, HIGHEST_SHIFT
    while low < high:
        middle = (low + high + 1) >> 1
        total, carried = sum_bounds(counts, middle)
        if total < 2.0**53 and carried < (256 + n_rows // 512) * 2.0**32:
            low = middle
        else:
            high = middle - 1
    return low


def plant_roots(state: State, thread: int) -> None:
    if thread or not may_plant(state):
        return
    output, n_rows = current_output(state), 0
    counts = state.exponents[0, output]
    for field in range(256):
        for other in range(1, len(state.exponents)):
            for channel in range(2):
                counts[channel, field] += state.exponents[other, output, channel, field]
                state.exponents[other, output, channel, field] = 0
        n_rows += counts[0, field]
    gradient_shift, hessian_shift = choose_shift(counts[0], n_rows), 0
    packed_bound = sum_bounds(counts[0], gradient_shift)[0]
    if not state.settings[0].constant_hessian:
        hessian_shift = choose_shift(counts[1], n_rows)
        packed_bound = sum_bounds(counts[1], hessian_shift)[0]
    state.count_bits[0] = min(63 - math.frexp(packed_bound)[1], 31)  # what that sum leaves free of an int64
    plant_root(state, counts, math.ldexp(1.0, gradient_shift), math.ldexp(1.0, hessian_shift))
    for field in range(256):
        counts[0, field] = counts[1, field] = 0
