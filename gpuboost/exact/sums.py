"""Sums that do not depend on order: floats become integers before they are added."""

import math
from fractions import Fraction

import numpy as np
from array_api_compat import array_namespace, is_numpy_array

from gpuboost.array_types import Array, HostArray

# Gradients are multiplied by 2**shift and rounded.
LOWEST_SHIFT = -126
HIGHEST_SHIFT = 100  # low enough that a float32 subnormal, which a GPU flushes, rounds to zero anyway
NON_FINITE = 255  # the float32 exponent field of infinity and NaN

# A metric's float32 terms are summed in buckets named by their top six bits: the sign and five of the
# exponent. The other three exponent bits shift the significand, which then has at most 31 bits.
N_BUCKETS = 64


def choose_shift(exponent_counts: HostArray) -> int:
    """The largest shift for which any sum of the values is exact in float64, and 32-bit carries are rare.

    `exponent_counts[e]` is the number of float32 values whose exponent field is e. A float sum would
    depend on order, and the maximum would let one outlier erase the other values.
    """
    fields = np.flatnonzero(exponent_counts)
    shifts = np.arange(LOWEST_SHIFT, HIGHEST_SHIFT + 1)
    bits = fields - 126 + shifts[:, None]
    bounds = np.where(bits < 0, 0.0, np.ldexp(1.0, bits))
    # The terms are whole numbers, so these sums are exact until they pass 2**53.
    total = (exponent_counts[fields] * bounds).sum(axis=1)
    carried = (exponent_counts[fields] * np.minimum(bounds, 2.0**32)).sum(axis=1)
    fits = (total < 2.0**53) & (carried < (256 + int(exponent_counts.sum()) // 512) * 2.0**32)
    return LOWEST_SHIFT + max(int(fits.sum()) - 1, 0)


def bucket_total(buckets: HostArray) -> float:
    """The correctly rounded sum that the buckets hold. Terms under 2**-119 count as zero."""
    if buckets[31] or buckets[63]:
        return math.inf
    net = (buckets[:32] - buckets[32:]).tolist()
    return math.ldexp(sum(part << (8 * bucket) for bucket, part in enumerate(net) if bucket and part), -150)


def fixed_point_sum(values: Array, largest: float | None = None) -> Fraction:
    """The sum of finite float64 values, each rounded to 62 bits below the largest magnitude."""
    xp = array_namespace(values)
    largest = max(float(xp.max(values)), -float(xp.min(values))) if largest is None else largest
    shift = min(31 - math.frexp(largest)[1], 1000)
    total, block = 0, 1 << 15 if is_numpy_array(values) else 1 << 24  # NumPy gains from its cache
    for start in range(0, values.shape[0], block):
        scaled = values[start : min(start + block, values.shape[0])] * math.ldexp(1.0, shift)
        high = xp.round(scaled)
        low = xp.round((scaled - high) * 2.0**31)
        total += (int(xp.sum(xp.astype(high, xp.int64))) << 31) + int(xp.sum(xp.astype(low, xp.int64)))
    return total / Fraction(2) ** (shift + 31)


def integer_weights(weight: HostArray) -> HostArray:
    """Weights of at most 1 as positive int64, whose total is exact in float64 even if each row counts twice."""
    return np.maximum(np.rint(weight * 2.0 ** (51 - len(weight).bit_length())), 1).astype(np.int64)


def running_sums(values: Array) -> Array:
    """Cumulative float sums by pairs, in one written order: each library's own scan has another."""
    xp, length = array_namespace(values), values.shape[0]
    if length == 1:
        return values
    if length % 2:
        values = xp.concat([values, xp.zeros_like(values[:1])])
    odd = running_sums(values[::2] + values[1::2])
    even = xp.concat([values[:1], odd[:-1] + values[2::2]])
    return xp.reshape(xp.stack([even, odd], axis=1), (-1,))[:length]
