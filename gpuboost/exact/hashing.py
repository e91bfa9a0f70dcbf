"""Randomness as a 32-bit hash of (seed, purpose, round, row or node path, feature).

A generator's draws depend on the order in which they are asked for. A hash does not, so any thread, device or worker
can work out any draw on its own: `combine(derive_key(seed, ROW_SAMPLE, round), row)` is a row's draw in a round.

Every product stays below 2**63, and nothing branches on a value. So the same text runs on Python integers, on int64
arrays and in Numba. The CUDA source has a twin of each function under the same name.
"""

from gpuboost.array_types import Array

MASK = 0xFFFFFFFF  # the low 32 bits
SHUFFLE_STEPS = 8

# The purposes of random draws. Each has its own number, so that one seed gives them unrelated keys.
BIN_SAMPLE = 1  # the rows from which bin edges are found
ROW_SAMPLE = 2  # the rows of a round
TREE_FEATURES = 3  # the features of a round's trees
NODE_FEATURES = 4  # the features of a node
HOLD_OUT = 5  # the rows set aside for early stopping
LABEL_ORDER = 6  # the order in which rows learn about their labels
TREE_DEPTH = 7  # the depth limit of a round's trees
# These two take the hash of a node's path as their seed.
RANDOM_NODE = 8  # whether the node's features offer random splits
RANDOM_CUT = 9  # the split that a feature offers there


def mix(x: Array) -> Array:
    """Scramble a 32-bit number, so that each of its bits affects all bits of the result.

    A multiplication spreads bits upwards, and a shifted xor spreads them downwards. The multipliers are odd, so every
    step can be undone, and no two inputs give the same result.
    """
    x = ((x ^ (x >> 16)) * 0x21F0AAAD) & MASK
    x = ((x ^ (x >> 15)) * 0x735A2D97) & MASK
    return x ^ (x >> 15)


def combine(key: Array, value: Array) -> Array:
    """The 32-bit hash of a whole number under a 32-bit key. It can serve as a key in turn."""
    # `mix` leaves zero as it is, and zero is a common value. The offset is 2**32 over the golden ratio.
    offset_value = (value + 0x9E3779B9) & MASK
    return mix(mix(offset_value) ^ key)


def derive_key(seed: Array, purpose: int, number: Array) -> Array:
    """The key for one purpose's draws. `number` tells its occasions apart, such as the rounds."""
    purpose_key = combine(mix(seed), purpose)
    return combine(purpose_key, number)


def swap_or_not(step_key: Array, index: Array, size: int) -> Array:
    """One step of `shuffle`, which is its own inverse.

    It pairs the indices that add up to a random number, modulo `size`, and tosses a coin for each pair to say whether
    its two swap.
    """
    difference = step_key % size - index
    partner = difference + ((difference >> 63) & size)  # This adds `size` if it is negative, without a second division.
    # Both of a pair must see the same coin, so it is a hash of twice the larger one.
    pair = index + partner + abs(index - partner)
    coin = combine(step_key, pair) & 1
    return index + coin * (partner - index)


def shuffle(key: Array, index: Array, size: int) -> Array:
    """Where a keyed permutation of range(size) sends `index`.

    `shuffle(...) < k` picks exactly k items, and each item is decided without looking at the others.
    """
    for step in range(SHUFFLE_STEPS):
        index = swap_or_not(combine(key, step), index, size)
    # An index that lost every toss is still where it began. A random rotation removes that bias.
    return (index + key % size) % size


def unshuffle(key: Array, place: Array, size: int) -> Array:
    """The index that `shuffle` sends to `place`."""
    index = (place + size - key % size) % size
    for step in range(SHUFFLE_STEPS - 1, -1, -1):
        index = swap_or_not(combine(key, step), index, size)
    return index


def unshuffle_range(key: int, first_place: int, size: int, indices: Array) -> None:
    """Fill `indices` with `unshuffle` of the places from `first_place` on. Compiled, the places share each step."""
    first_index = (first_place + size - key % size) % size
    for number in range(len(indices)):
        indices[number] = (first_index + number) % size
    for step in range(SHUFFLE_STEPS - 1, -1, -1):
        step_key = combine(key, step)
        for number in range(len(indices)):
            indices[number] = swap_or_not(step_key, indices[number], size)
