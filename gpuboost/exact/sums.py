"""Sums that do not depend on the order of their terms.

Float addition rounds, so its result depends on how threads and workers share the terms. Integer addition does not.
So floats become integers before they are added, in one of three ways:

- Gradients and hessians are multiplied by 2**shift and rounded. `choose_shift` picks the shift for each tree.
- A metric's terms are added without any rounding into buckets by magnitude, which `bucket_totals` reads.
- Other float64 values are cut into two integers each by `fixed_point_sum`.

A float32 has a sign bit, an exponent field e of 8 bits, and 23 bits that follow a leading 1 in its significand. With
the significand read as a 24-bit integer, its magnitude is significand × 2**(e − 150), which is below 2**(e − 126).
"""

import math
from fractions import Fraction

import numpy as np
from array_api_compat import array_namespace, is_numpy_array

from gpuboost.array_types import Array, HostArray

LOWEST_SHIFT = -126
HIGHEST_SHIFT = 100  # It is low enough that a float32 subnormal, which a GPU flushes, rounds to zero anyway.
NON_FINITE = 255  # the float32 exponent field of infinity and NaN
N_BUCKETS = 64  # one for each value of a float32's top six bits


def choose_shift(exponent_counts: HostArray) -> int:
    """The largest shift for which float32 values, times 2**shift and rounded, are safe and cheap to add.

    `exponent_counts[e]` is the number of values whose exponent field is e. Those counts are the same in any order,
    which a float sum is not. The maximum would be, but it would let one outlier erase the other values.

    A shift must meet two conditions:

    - The magnitudes add up to less than 2**53, so any sum of the values is exact both as int64 and as float64.
    - Carries are rare. The CUDA kernels add a value to the low 32 bits of a sum, and need a second atomic operation
      only when the high bits change, which for a magnitude m has a chance of about min(m / 2**32, 1). Those chances
      may add up to one for every 512 values, and 256 more.
    """
    fields = np.flatnonzero(exponent_counts)
    counts = exponent_counts[fields]
    shifts = np.arange(LOWEST_SHIFT, HIGHEST_SHIFT + 1)

    # A bound on each rounded magnitude, as [shift, field]. A magnitude below one half rounds to zero.
    n_bits = fields - 126 + shifts[:, None]
    bounds = np.where(n_bits < 0, 0.0, np.ldexp(1.0, n_bits))

    # The terms are whole numbers, so these float sums are exact until they pass 2**53.
    is_exact = (counts * bounds).sum(axis=1) < 2.0**53
    expected_carries = (counts * np.minimum(bounds, 2.0**32)).sum(axis=1) / 2.0**32
    allowed_carries = 256 + int(exponent_counts.sum()) // 512

    # Both sums grow with the shift, so the shifts that meet the conditions are the first ones.
    n_valid_shifts = int(np.count_nonzero(is_exact & (expected_carries < allowed_carries)))
    return LOWEST_SHIFT + max(n_valid_shifts - 1, 0)


def bucket_totals(buckets: HostArray) -> HostArray:
    """[sum]: the correctly rounded sum of the float32 terms that int64 buckets, as [sum, N_BUCKETS], hold.

    A term's bucket is its top six bits: the sign and b = e // 8. The kernels add significand << (e % 8) to it, an
    integer of at most 31 bits. So bucket b counts positive terms exactly in units of 2**(8 b − 150), and bucket
    32 + b counts the negative ones.

    The two ends are special. Terms below 2**−119 (b = 0) count as zero, since they include the subnormals, which a GPU
    flushes. Terms from 2**121 up (b = 31) share their bucket with infinity and NaN, and make the sum infinite.
    """
    positive, negative = np.split(buckets, 2, axis=1)
    amounts = positive - negative
    totals = np.zeros(len(buckets), object)  # They are Python integers of any length, in units of 2**−150.
    for bucket in np.flatnonzero(amounts.any(axis=0)).tolist():
        if bucket > 0:
            totals += amounts[:, bucket].astype(object) << (8 * bucket)
    is_infinite = (positive[:, -1] != 0) | (negative[:, -1] != 0)
    return np.where(is_infinite, np.inf, np.ldexp(totals.astype(np.float64), -150))


def fixed_point_sum(values: Array, largest: float | None = None) -> Fraction:
    """The sum of finite float64 values, as [row], each rounded to 62 bits below the largest magnitude.

    Each value is scaled to below 2**31, and cut into its nearest whole number and the 31 bits that follow. Both parts
    are summed as int64. Callers that each hold some of the values pass the `largest` magnitude of all, so that they
    round alike.
    """
    xp = array_namespace(values)
    if largest is None:
        largest = max(float(xp.max(values)), -float(xp.min(values)))
    part_bits = 31
    _, exponent = math.frexp(largest)
    shift = min(part_bits - exponent, 1000)  # The limit keeps 2**shift a finite float.

    n_values = values.shape[0]
    # NumPy gains from blocks that stay in the cache, and a GPU from few launches.
    block_size = 1 << 15 if is_numpy_array(values) else 1 << 24
    total = 0
    for start in range(0, n_values, block_size):
        stop = min(start + block_size, n_values)
        scaled = values[start:stop] * math.ldexp(1.0, shift)
        high = xp.round(scaled)
        low = xp.round((scaled - high) * 2.0**part_bits)
        total += int(xp.sum(xp.astype(high, xp.int64))) << part_bits
        total += int(xp.sum(xp.astype(low, xp.int64)))
    return total / Fraction(2) ** (shift + part_bits)


def integer_weights(weight: HostArray, n_rows: int | None = None) -> HostArray:
    """Weights of at most 1 as positive int64 in about the same proportions.

    Their total is below 2**51, so it is exact in float64 even if each row counts twice. Callers that each hold some
    of the weights pass the `n_rows` of all, so that they round alike.
    """
    if n_rows is None:
        n_rows = len(weight)
    scale = 2.0 ** (51 - n_rows.bit_length())
    return np.maximum(np.rint(weight * scale), 1).astype(np.int64)


def running_sums(values: Array) -> Array:
    """The cumulative sums of floats, as [row], in one written order: each library's own scan has another.

    The cumulative sums of neighbouring pairs, found by recursion, are the answers at the odd indices. The answer at an
    even index is the one before it plus one more value.
    """
    xp = array_namespace(values)
    length = values.shape[0]
    if length == 1:
        return values
    if length % 2 == 1:
        values = xp.concat([values, xp.zeros_like(values[:1])])
    at_odd = running_sums(values[::2] + values[1::2])
    at_even = xp.concat([values[:1], at_odd[:-1] + values[2::2]])
    interleaved = xp.reshape(xp.stack([at_even, at_odd], axis=1), (-1,))
    return interleaved[:length]
