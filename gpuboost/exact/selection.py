"""Order statistics of values that lie in several places, found from sums of weights alone: radix selection.

A float64's bits become a key that sorts alike, and whose bytes are its digits. Each pass finds one more digit of the
answer, from the top. It sums the weights of the keys that have the digits so far, the prefix, by their next digit, and
picks the digit at which the wanted weight is reached. The weights are whole numbers, so those who hold the values can
each sum their own. `kernels/cuda/refit.cu` does the same on a GPU.
"""

import numpy as np

from gpuboost.array_types import HostArray

KEY_DIGITS = 8
DIGIT_BITS = 8
DIGIT_VALUES = 1 << DIGIT_BITS
SIGN_BIT = np.uint64(1 << 63)


def keys_of(values: HostArray) -> HostArray:
    """Setting the sign bit puts the positive numbers last, and inverting the negative ones reverses their order."""
    bits = (values + 0.0).view(np.uint64)  # Adding zero turns −0.0 into 0.0.
    is_negative = bits >= SIGN_BIT
    return np.where(is_negative, ~bits, bits | SIGN_BIT)


def values_of(keys: HostArray) -> HostArray:
    is_negative = keys < SIGN_BIT
    return np.where(is_negative, ~keys, keys ^ SIGN_BIT).view(np.float64)


class Selection:
    """How far the search has come in each of several groups of values.

    Attributes
    ----------
    prefixes : ndarray of uint64, [group]
        The digits of the answer's key that are known, followed by zeros.
    shift : int
        The number of a key's bits below the digit that is to be found next.
    """

    def __init__(self, n_groups: int) -> None:
        self.prefixes = np.zeros(n_groups, np.uint64)
        self.shift = DIGIT_BITS * (KEY_DIGITS - 1)

    @property
    def is_finished(self) -> bool:
        return self.shift < 0

    def pick_digits(self, digit_sums: HostArray, wanted_weights: HostArray) -> HostArray:
        """Pick each group's first digit at which the running weight reaches the wanted one.

        `digit_sums` is [group, digit]. The result is the weights that are still wanted among the keys with that digit.
        """
        falls_short = np.cumsum(digit_sums, axis=1) < wanted_weights[:, None]
        self.prefixes |= falls_short.sum(axis=1).astype(np.uint64) << np.uint64(self.shift)
        self.shift -= DIGIT_BITS
        return wanted_weights - digit_sums.sum(axis=1, where=falls_short)


class Contenders:
    """The values in one place that may still be their group's answer. All arrays have an entry for each value."""

    def __init__(self, values: HostArray, weights: HostArray, groups: HostArray) -> None:
        """The weights are whole numbers, and those of one group add up to less than 2**53."""
        self.keys = keys_of(values)
        self.weights = weights
        self.groups = groups

    def sum_digits(self, selection: Selection) -> HostArray:
        """As int64 [group, digit], the weights of the keys that have their group's prefix. The others drop out."""
        leading_digits = (self.keys ^ selection.prefixes[self.groups]) >> np.uint64(selection.shift)
        has_prefix = leading_digits < DIGIT_VALUES
        self.keys = self.keys[has_prefix]
        self.weights = self.weights[has_prefix]
        self.groups = self.groups[has_prefix]
        places = self.groups * DIGIT_VALUES + leading_digits[has_prefix].astype(np.intp)
        sums = np.bincount(places, self.weights, minlength=len(selection.prefixes) * DIGIT_VALUES)
        return sums.astype(np.int64).reshape(-1, DIGIT_VALUES)
