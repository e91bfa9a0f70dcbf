"""Features that are looked up by label.

A column with a few labels is one feature, which holds their codes. A column with more may give several, and two columns
may give some together. Each is a table of numbers, which `gpuboost.labels` learns and the model keeps:

- A *set* feature gives up to 255 frequent labels a bin each, so that trees can split them into any two sets.
- A *statistic* says what other rows show of a label's effect on the score, or of its slope along a numeric column.
- A *count* says how many other rows have the label.

The matrix of a table holds codes. `derived.py` wraps it, and looks the features up as each block is read.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.data.columns import MISSING_CODE

# The kinds of label feature. These strings are stored in model files.
SET = "set"
STATISTIC = "statistic"
COUNT = "count"
LABEL_FEATURE_KINDS = (SET, STATISTIC, COUNT)

CODE_BITS = 32


def as_codes(numbers: HostArray) -> HostArray:
    """A categorical column's feature as int32, with MISSING_CODE for NaN."""
    return np.where(np.isnan(numbers), MISSING_CODE, numbers).astype(np.int32)


def pair_keys(first_codes: HostArray, second_codes: HostArray) -> HostArray:
    """One int64 for each pair of codes. It does not depend on how many labels the columns have."""
    first = first_codes.astype(np.int64) - MISSING_CODE
    second = second_codes.astype(np.int64) - MISSING_CODE
    return (first << CODE_BITS) | second


def split_pair_keys(keys: HostArray) -> tuple[HostArray, HostArray]:
    """The reverse of `pair_keys`."""
    first, second = np.divmod(keys, 1 << CODE_BITS)
    return first + MISSING_CODE, second + MISSING_CODE


@dataclass(frozen=True, eq=False)
class LabelFeature:
    """A feature whose value is a function of one column's label, or of two columns' labels."""

    kind: str  # one of LABEL_FEATURE_KINDS
    columns: tuple[int, ...]  # one or two, rising
    values: HostArray  # float32: one for each code or key, and a last one for all other rows
    keys: HostArray = field(default_factory=lambda: np.empty(0, np.int64))  # the `pair_keys` of training, rising
    signal: int = 0  # of a statistic: which of the loss's `label_signals` it is for
    along: int | None = None  # of a statistic that is the label's slope: the numeric column
    # Of a statistic: a sample of hashes of the rows that it has seen, by which a warm start knows them again.
    row_sketch: HostArray = field(default_factory=lambda: np.empty(0, np.uint32))

    @property
    def description(self) -> dict[str, Any]:
        """What the feature stands for, as a model file says it."""
        return {"kind": self.kind, "columns": self.columns, "signal": self.signal, "along": self.along}

    @property
    def is_pair(self) -> bool:
        return len(self.columns) == 2

    @property
    def n_bins(self) -> int:
        """The number of codes that a set feature gives. It is 0 for the other kinds, which are ordered."""
        if self.kind != SET:
            return 0
        return int(np.nan_to_num(self.values, nan=MISSING_CODE).max()) + 1

    def defining_bytes(self) -> bytes:
        """What a model's fingerprint takes of it. A last value of NaN goes without saying."""
        values = self.values[:MISSING_CODE] if np.isnan(self.values[MISSING_CODE]) else self.values
        return values.astype("<f4").tobytes() + self.keys.astype("<i8").tobytes()

    def look_up(self, codes: Sequence[HostArray]) -> HostArray:
        """The feature's values, given the codes of each of its columns. These and the tables may all be CuPy's."""
        if not self.is_pair:
            return self.values[codes[0]]
        keys = pair_keys(*codes)
        places = np.minimum(np.searchsorted(self.keys, keys), len(self.keys) - 1)
        return self.values[np.where(self.keys[places] == keys, places, MISSING_CODE)]

    def look_up_one(self, code_of_column: Mapping[int, int]) -> float:
        """The same for one row."""
        first_code = code_of_column[self.columns[0]]
        if len(self.columns) == 1:
            return self.values.item(first_code)
        key = ((first_code - MISSING_CODE) << CODE_BITS) | (code_of_column[self.columns[1]] - MISSING_CODE)
        place = min(int(self.keys.searchsorted(key)), len(self.keys) - 1)
        return self.values.item(place if self.keys.item(place) == key else MISSING_CODE)
