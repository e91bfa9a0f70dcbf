"""The start of a round and of each tree: gradients and hessians, the metrics' sums, and the scales.

One pass over the rows runs the loss's program, a chunk at a time. It stores the derivatives as float32, counts them
by exponent, and adds the metrics' terms to exact buckets. `plant_roots` then turns the counts into the powers of two by
which a tree scales its derivatives before it rounds them. `exact/sums.py` explains the scales and the buckets.
"""

import math
from functools import cache
from typing import NamedTuple

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.exact.program import Program
from gpuboost.exact.sums import HIGHEST_SHIFT, LOWEST_SHIFT, N_BUCKETS, NON_FINITE
from gpuboost.kernels.cpu.compiler import helper, macro, unsigned
from gpuboost.kernels.cpu.formula import evaluate, program_text
from gpuboost.kernels.cpu.intrinsics import atomic_add, float_bits
from gpuboost.kernels.cpu.state import Operation, State
from gpuboost.kernels.cpu.team import next_item
from gpuboost.kernels.tree_builder import EXPONENT_BIAS, current_output, logged_round, may_plant, plant_root

CHUNK_ROWS = 512  # The inputs and terms of this many rows stay in the first-level cache.
N_DERIVATIVES = 2  # A program's results are the gradient, the hessian, and then a term for each metric.

# A float32 has a sign bit, 8 bits of exponent, and 23 bits of fraction after a leading 1 that is not stored.
N_EXPONENTS = 256
FRACTION_BITS = 23
LEADING_ONE = 1 << FRACTION_BITS
SHIFT_BITS = 3  # These low bits of a term's exponent shift it within its bucket, and the bits above name the bucket.

MOST_COUNT_BITS = 31  # They can count all the rows of a fit.


class RowInputs(NamedTuple):
    """The values that `program_inputs.ROW_INPUTS` names."""

    score: float
    other_score: float
    target: float
    weight: np.float32
    output: float
    parameter: float
    smoothing: float
    max_score: float
    argmax: float
    sum_exp: np.float32
    gradient: np.float32
    hessian: np.float32


class CouplingInputs(NamedTuple):
    """Those of them that the term of `sum_exp` may read."""

    score: float
    max_score: float


@macro
def couple_outputs(state: State, thread: int, start: int, stop: int, coupling_text: str) -> None:
    """For a chunk of rows, find the three inputs that depend on all of a row's scores."""
    max_score = state.chunk_max_score[thread]
    argmax = state.chunk_argmax[thread]
    sum_exp = state.chunk_sum_exp[thread]
    for output in range(len(state.scores)):
        scores = state.scores[output, start:stop]
        for index in range(len(scores)):
            # Storing in either case lets the loop run on vectors.
            is_highest = (output == 0) | (scores[index] > max_score[index])
            argmax[index] = output if is_highest else argmax[index]
            max_score[index] = scores[index] if is_highest else max_score[index]
    for output in range(len(state.scores)):
        scores = state.scores[output, start:stop]
        for index in range(len(scores)):
            (term,) = evaluate(coupling_text, CouplingInputs(score=scores[index], max_score=max_score[index]))
            earlier_terms = sum_exp[index] if output > 0 else np.float32(0)
            sum_exp[index] = earlier_terms + term


@macro
def run_loss(state: State, thread: int, output: int, start: int, stop: int, text: str, is_weighted: bool) -> None:
    """For a chunk of rows and one output, store the derivatives, and leave the metrics' terms in the scratch."""
    scores = state.scores[output, start:stop]
    other_scores = state.scores[(output + 1) % len(state.scores), start:stop]
    target = state.target[output % len(state.target), start:stop]
    weight = state.weight[start:stop]
    parameter = state.parameters[output]
    smoothing = state.smoothing[output]
    derivatives = state.derivatives[output, 2 * start :]
    max_score = state.chunk_max_score[thread]
    argmax = state.chunk_argmax[thread]
    sum_exp = state.chunk_sum_exp[thread]
    metric_terms = state.chunk_metric_terms[thread]
    for index in range(len(scores)):
        # LLVM drops the loads of those inputs that the program does not read.
        inputs = RowInputs(
            score=scores[index],
            other_score=other_scores[index],
            target=target[index],
            weight=weight[index] if is_weighted else np.float32(1),
            output=float(output),
            parameter=parameter,
            smoothing=smoothing,
            max_score=max_score[index],
            argmax=argmax[index],
            sum_exp=sum_exp[index],
            gradient=derivatives[2 * index],
            hessian=derivatives[2 * index + 1],
        )
        results = evaluate(text, inputs)
        derivatives[2 * index] = results[0]
        derivatives[2 * index + 1] = results[1]
        for metric in range(len(results) - N_DERIVATIVES):
            metric_terms[metric, index] = results[N_DERIVATIVES + metric]


@helper
def count_exponents(state: State, thread: int, output: int, start: int, stop: int) -> None:
    """Count a chunk's derivatives by exponent, each as often as its row is drawn."""
    draws = state.draws[output % len(state.draws), start:stop]
    n_counted = 1 if state.settings[0].constant_hessian else N_DERIVATIVES
    for derivative in range(n_counted):
        values = state.derivatives[output, 2 * start + derivative :]
        counts = state.exponent_counts[thread, output, derivative]
        for index in range(len(draws)):
            exponent = (float_bits(values[2 * index]) >> FRACTION_BITS) & (N_EXPONENTS - 1)
            counts[exponent] += draws[index]


@helper
def add_metric_terms(state: State, thread: int, output: int, start: int, stop: int) -> None:
    """Add a chunk's metric terms, as integers, to the thread's buckets."""
    buckets = state.thread_buckets[thread]
    n_training_rows = state.settings[0].n_train - start
    n_metrics = state.chunk_metric_terms.shape[1]
    for metric in range(n_metrics):
        # Unless each output has sums of its own, they all wrap round to the first one's.
        first_bucket = (output * n_metrics + metric) * N_BUCKETS % buckets.shape[1]
        terms = state.chunk_metric_terms[thread, metric]
        for index in range(stop - start):
            bits = float_bits(terms[index])
            significand = LEADING_ONE | (bits & (LEADING_ONE - 1))
            shift = (bits >> FRACTION_BITS) & ((1 << SHIFT_BITS) - 1)
            bucket = bits >> (FRACTION_BITS + SHIFT_BITS)
            is_validation = index >= n_training_rows
            buckets[unsigned(is_validation), unsigned(first_bucket + bucket)] += significand << shift


@helper
def merge_buckets(state: State, thread: int) -> None:
    """Move the thread's buckets into the log's buckets for this round."""
    own = state.thread_buckets[thread]
    for part in range(len(own)):  # training, and then validation
        logged = state.buckets[logged_round(state), part]
        for bucket in range(own.shape[1]):
            if own[part, bucket]:
                atomic_add(logged, bucket, own[part, bucket])
                own[part, bucket] = 0


@cache
def gradient_operation(program: Program, coupling: Program | None, is_weighted: bool) -> Operation:
    """The operation `compute_gradients` for one loss and its metrics. Numba takes what it closes over as constants."""
    text = program_text(program)
    is_coupled = coupling is not None
    coupling_text = "" if coupling is None else program_text(coupling)

    def compute_gradients(state: State, thread: int) -> None:
        if not state.loop_state[0].new_round:
            return
        first_rows = state.block_first_rows
        row_block = thread
        while row_block < len(state.node_ranges):
            for start in range(first_rows[row_block], first_rows[row_block + 1], CHUNK_ROWS):
                stop = min(start + CHUNK_ROWS, first_rows[row_block + 1])
                if is_coupled:
                    couple_outputs(state, thread, start, stop, coupling_text)
                for output in range(len(state.scores)):
                    run_loss(state, thread, output, start, stop, text, is_weighted)
                    count_exponents(state, thread, output, start, stop)
                    add_metric_terms(state, thread, output, start, stop)
            row_block = next_item(state.team)
        merge_buckets(state, thread)

    return compute_gradients


def log_scores(state: State, thread: int) -> None:
    """At the start of a round, copy the logged rows' scores into the log."""
    if thread != 0 or not state.loop_state[0].new_round:
        return
    round_in_log = logged_round(state)
    for output in range(len(state.scores)):
        for place in range(len(state.logged_rows)):
            state.score_log[round_in_log, output, place] = state.scores[output, state.logged_rows[place]]


@helper
def bound_sums(counts: HostArray, shift: int) -> tuple[float, float]:
    """Upper bounds on the sum of the magnitudes times 2**shift, and on the sum of their low 32 bits.

    `counts[e]` is the number of values with the exponent field e.
    """
    total = 0.0
    low_bits_total = 0.0
    first_above_half = max(EXPONENT_BIAS - 1 - shift, 0)  # The values with lower fields round to zero.
    for exponent in range(first_above_half, NON_FINITE):
        if counts[exponent]:
            bound = math.ldexp(1.0, exponent - EXPONENT_BIAS + 1 + shift)
            total += counts[exponent] * bound
            low_bits_total += counts[exponent] * min(bound, 2.0**32)
    return total, low_bits_total


@helper
def choose_shift(counts: HostArray, n_rows: int) -> int:
    """The shift that `gpuboost.exact.sums.choose_shift` defines, found by bisection."""
    most_carries = 256 + n_rows // 512
    low = LOWEST_SHIFT
    high = HIGHEST_SHIFT
    while low < high:
        middle = (low + high + 1) // 2
        total, low_bits_total = bound_sums(counts, middle)
        sums_are_exact = total < 2.0**53
        carries_are_rare = low_bits_total < most_carries * 2.0**32
        if sums_are_exact and carries_are_rare:
            low = middle
        else:
            high = middle - 1
    return low


def plant_roots(state: State, thread: int) -> None:
    """Choose the next tree's scales and make its root. This uses up the counts of its output's exponents."""
    if thread != 0 or not may_plant(state):
        return
    output = current_output(state)
    counts = state.exponent_counts[0, output]
    for other_thread in range(1, len(state.exponent_counts)):
        other_counts = state.exponent_counts[other_thread, output]
        for derivative in range(N_DERIVATIVES):
            for exponent in range(N_EXPONENTS):
                counts[derivative, exponent] += other_counts[derivative, exponent]
                other_counts[derivative, exponent] = 0
    n_rows = counts[0].sum()

    # A histogram's cell counts its rows in the bits that one of its sums leaves free; see `chunks.py`.
    gradient_shift = choose_shift(counts[0], n_rows)
    if state.settings[0].constant_hessian:
        hessian_shift = 0
        largest_packed_sum, _ = bound_sums(counts[0], gradient_shift)
    else:
        hessian_shift = choose_shift(counts[1], n_rows)
        largest_packed_sum, _ = bound_sums(counts[1], hessian_shift)
    sum_bits = math.frexp(largest_packed_sum)[1]
    state.count_bits[0] = min(63 - sum_bits, MOST_COUNT_BITS)

    plant_root(state, counts, math.ldexp(1.0, gradient_shift), math.ldexp(1.0, hessian_shift))
    for exponent in range(N_EXPONENTS):
        counts[0, exponent] = 0
        counts[1, exponent] = 0
