"""Randomness as a 32-bit hash of (seed, purpose, round, row or node path, feature).

Every product stays below 2**63, so the same text runs on Python integers, on int64 arrays and in Numba.
"""

from gpuboost.array_types import Array

MASK = 0xFFFFFFFF
SHUFFLE_STEPS = 8

# Purposes.
BIN_SAMPLE = 1
ROW_SAMPLE = 2
TREE_COLUMNS = 3
NODE_COLUMNS = 4
HOLD_OUT = 5
STATISTIC_FOLDS = 6


def mix(x: Array) -> Array:
    x = ((x ^ (x >> 16)) * 0x21F0AAAD) & MASK
    x = ((x ^ (x >> 15)) * 0x735A2D97) & MASK
    return x ^ (x >> 15)


def combine(key: Array, value: Array) -> Array:
    return mix(mix((value + 0x9E3779B9) & MASK) ^ key)


def derive_key(seed: int, purpose: int, number: int) -> int:
    return combine(combine(mix(seed), purpose), number)


def shuffle(key: Array, index: Array, size: int) -> Array:
    """Where a keyed permutation of range(size) sends `index` (the swap-or-not shuffle).

    `shuffle(...) < k` picks exactly k items, and each item is decided without looking at the others.
    """
    for step in range(SHUFFLE_STEPS):
        step_key = combine(key, step)
        partner = (step_key % size + size - index) % size
        swap = combine(step_key, index + partner + abs(index - partner)) & 1
        index = index + swap * (partner - index)
    return (index + key % size) % size
