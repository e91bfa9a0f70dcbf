"""A round's gradients and hessians, from the loss's traced programs, and their conversion to whole numbers."""

from typing import NamedTuple

import numpy as np
from array_api_compat import array_namespace

from gpuboost.array_types import Array, HostArray
from gpuboost.exact.interpreter import run_in_blocks
from gpuboost.exact.program import Program
from gpuboost.kernels.portable.scatter import count_exponents, sum_in_buckets

# The first axis of a round's metric sums.
TRAINING = 0
VALIDATION = 1


class Derivatives(NamedTuple):
    """Of one output, with an entry for each draw of a row."""

    gradients: Array
    hessians: Array


def couple_outputs(scores: list[Array], coupling: Program) -> dict[str, Array]:
    """The ROW_INPUTS that depend on all of a row's outputs, as softmax needs them. `scores` is [output][row]."""
    xp = array_namespace(scores[0])
    max_score = scores[0]
    argmax = xp.zeros_like(max_score)
    for output, score in enumerate(scores):
        is_higher = score > max_score
        argmax = xp.where(is_higher, float(output), argmax)
        max_score = xp.where(is_higher, score, max_score)

    # A library's own sum has an order of its own, so the outputs are added one by one.
    sum_exp = xp.zeros_like(max_score, dtype=xp.float32)
    for score in scores:
        (term,) = run_in_blocks(coupling, {"score": score, "max_score": max_score})
        sum_exp = sum_exp + term
    return {"max_score": max_score, "argmax": argmax, "sum_exp": sum_exp}


def count_derivative_exponents(derivatives: Derivatives, constant_hessian: bool) -> HostArray:
    """As [gradient or hessian, exponent], the counts from which a tree's scales are chosen."""
    gradient_counts = count_exponents(derivatives.gradients)
    # Constant hessians are never scaled, so no kernel set counts them.
    hessian_counts = np.zeros_like(gradient_counts) if constant_hessian else count_exponents(derivatives.hessians)
    return np.array([gradient_counts, hessian_counts])


def add_metric_terms(buckets: HostArray, metric_terms: list[Array], n_train: int) -> None:
    """Add each metric's terms, as [row], to `buckets`, which is [training or validation, metric, bucket]."""
    for metric, terms in enumerate(metric_terms):
        buckets[TRAINING, metric] += sum_in_buckets(terms[:n_train])
        if n_train < terms.shape[0]:
            buckets[VALIDATION, metric] += sum_in_buckets(terms[n_train:])


def quantize(values: Array, scale: float) -> Array:
    """Whole numbers, held as float64. The scale is a power of two, so only the rounding loses anything."""
    xp = array_namespace(values)
    return xp.round(xp.astype(values, xp.float64) * scale)
