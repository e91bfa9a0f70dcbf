"""Sums by key, which the array API lacks, and the exact summaries of float32 values that are built on them.

The array API cannot view a float's bits either, so the fields of a float32 are found by arithmetic.
"""

from collections.abc import Sequence

import numpy as np
from array_api_compat import array_namespace, is_cupy_array, is_numpy_array

from gpuboost.array_types import Array, HostArray
from gpuboost.exact.interpreter import floor_log2
from gpuboost.exact.sums import N_BUCKETS, NON_FINITE
from gpuboost.kernels.arrays import convert_like, to_host
from gpuboost.kernels.blocks import spans

# A float32 is its 24-bit significand times 2 ** (exponent field − EXPONENT_BIAS − FRACTION_BITS).
EXPONENT_BIAS = 127
FRACTION_BITS = 23

BUCKETS_PER_SIGN = N_BUCKETS // 2
EXPONENTS_PER_BUCKET = 8
TERMS_AT_ONCE = 1 << 21  # A term has 31 bits in its bucket, so the sum of this many stays below 2**53.


def sum_by_key(keys: Array, channels: Sequence[Array | None], n_keys: int) -> list[Array]:
    """Each channel's int64 sums for the keys in range(n_keys). A channel of None counts the keys.

    A channel has a value for each of `keys`: a whole number as float64. No key's magnitudes may add up to 2**53.
    """
    xp = array_namespace(keys)
    if keys.shape[0] == 0:
        return [xp.zeros(n_keys, dtype=xp.int64, device=keys.device) for _ in channels]
    if is_numpy_array(keys):
        return [np.bincount(keys, channel, minlength=n_keys).astype(np.int64) for channel in channels]
    if is_cupy_array(keys):
        return [add_at_keys(keys, channel, n_keys) for channel in channels]
    return sum_by_sorting(keys, channels, n_keys)


def add_at_keys(keys: Array, channel: Array | None, n_keys: int) -> Array:
    """For CuPy, whose `bincount` waits for the GPU twice and compiles a reduction for each new number of keys."""
    xp = array_namespace(keys)
    sums = xp.zeros(n_keys, dtype=xp.int64, device=keys.device)
    terms = 1 if channel is None else xp.astype(channel, xp.int64)
    xp.add.at(sums, keys, terms)
    return sums


def sum_by_sorting(keys: Array, channels: Sequence[Array | None], n_keys: int) -> list[Array]:
    """With standard calls alone. Once the keys are sorted, a key's sum is the difference of two running sums."""
    xp = array_namespace(keys)
    order = xp.argsort(keys, stable=False)
    all_keys = xp.arange(n_keys + 1, dtype=keys.dtype, device=keys.device)
    key_starts = xp.searchsorted(xp.take(keys, order), all_keys)
    sums = []
    for channel in channels:
        if channel is None:
            sum_before_key = key_starts
        else:
            terms = xp.astype(xp.take(channel, order), xp.int64)
            sum_before_key = xp.take(xp.cumulative_sum(terms, include_initial=True), key_starts)
        sums.append(sum_before_key[1:] - sum_before_key[:-1])
    return sums


def exponent_fields(values: Array) -> Array:
    """The exponent field of each float32."""
    xp = array_namespace(values)
    fields = floor_log2(xp.abs(values), "float32") + EXPONENT_BIAS
    return xp.astype(xp.where(xp.isfinite(values), fields, NON_FINITE), xp.int64)


def count_exponents(values: Array) -> HostArray:
    """How many of the float32 values have each exponent field."""
    (counts,) = sum_by_key(exponent_fields(values), [None], NON_FINITE + 1)
    return to_host(counts)


def sum_in_buckets(terms: Array) -> HostArray:
    """Add float32 terms into the buckets that `bucket_totals` reads.

    A bucket takes the terms of one sign and eight exponents, as whole multiples of the last bit of the smallest. A term
    that is not finite adds 1 to the highest bucket of its sign.
    """
    xp = array_namespace(terms)
    lowest_fields = EXPONENTS_PER_BUCKET * np.arange(BUCKETS_PER_SIGN)
    scale_of_bucket = convert_like(np.ldexp(1.0, EXPONENT_BIAS + FRACTION_BITS - lowest_fields), terms)
    buckets = np.zeros(N_BUCKETS, np.int64)
    for rows in spans(terms.shape[0], TERMS_AT_ONCE):
        block = terms[rows]
        bucket = exponent_fields(block) // EXPONENTS_PER_BUCKET
        magnitude = xp.astype(xp.abs(block), xp.float64) * xp.take(scale_of_bucket, bucket)
        magnitude = xp.where(xp.isfinite(block), magnitude, 1.0)
        signed_bucket = xp.where(block < 0, bucket + BUCKETS_PER_SIGN, bucket)
        (sums,) = sum_by_key(signed_bucket, [magnitude], N_BUCKETS)
        buckets += to_host(sums)
    return buckets
