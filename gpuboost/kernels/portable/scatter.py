"""Sums by key, which the array API lacks, and the views of a float's bits that are built on them."""

from collections.abc import Sequence

import numpy as np
from array_api_compat import array_namespace, is_cupy_array, is_numpy_array

from gpuboost.array_types import Array, HostArray
from gpuboost.exact.expression import floor_log2
from gpuboost.exact.sums import N_BUCKETS, NON_FINITE
from gpuboost.kernels.arrays import convert_like, to_host
from gpuboost.kernels.protocol import spans


def add_at_keys(keys: Array, channel: Array | None, n_keys: int) -> Array:
    """For CuPy, whose `bincount` waits for the GPU twice and compiles a reduction for each new number of keys."""
    xp = array_namespace(keys)
    sums = xp.zeros(n_keys, dtype=xp.int64, device=keys.device)
    xp.add.at(sums, keys, 1 if channel is None else xp.astype(channel, xp.int64))
    return sums


def sum_by_key(keys: Array, channels: Sequence[Array | None], n_keys: int) -> list[Array]:
    """Each channel's int64 sums for the keys in range(n_keys); None counts the keys.

    Channels hold whole numbers as float64, and no key's magnitudes may add up to 2**53.
    """
    xp = array_namespace(keys)
    if keys.shape[0] == 0:
        return [xp.zeros(n_keys, dtype=xp.int64, device=keys.device) for _ in channels]
    if is_numpy_array(keys):
        return [np.bincount(keys, channel, minlength=n_keys).astype(np.int64) for channel in channels]
    if is_cupy_array(keys):
        return [add_at_keys(keys, channel, n_keys) for channel in channels]
    order = xp.argsort(keys, stable=False)
    bounds = xp.searchsorted(xp.take(keys, order), xp.arange(n_keys + 1, dtype=keys.dtype, device=keys.device))
    sums = []
    for channel in channels:
        running = bounds
        if channel is not None:
            ordered = xp.astype(xp.take(channel, order), xp.int64)
            running = xp.take(xp.cumulative_sum(ordered, include_initial=True), bounds)
        sums.append(running[1:] - running[:-1])
    return sums


def exponent_fields(values: Array) -> Array:
    """The exponent field of each float32."""
    xp = array_namespace(values)
    return xp.astype(xp.where(xp.isfinite(values), floor_log2(xp.abs(values), "float32") + 127, NON_FINITE), xp.int64)


def count_exponents(values: Array) -> HostArray:
    return to_host(sum_by_key(exponent_fields(values), [None], NON_FINITE + 1)[0])


def sum_in_buckets(terms: Array) -> HostArray:
    """Add float32 terms into the buckets that `bucket_total` reads."""
    xp = array_namespace(terms)
    units = convert_like(np.ldexp(1.0, 150 - 8 * np.arange(32)), terms)
    buckets = np.zeros(N_BUCKETS, np.int64)
    for rows in spans(terms.shape[0], 1 << 21):  # so that sums of 31 bits stay below 2**53
        part = terms[rows]
        bucket = exponent_fields(part) // 8
        magnitude = xp.where(xp.isfinite(part), xp.astype(xp.abs(part), xp.float64) * xp.take(units, bucket), 1.0)
        buckets += to_host(sum_by_key(xp.where(part < 0, bucket + 32, bucket), [magnitude], N_BUCKETS)[0])
    return buckets
