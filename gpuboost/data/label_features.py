"""Features that are looked up by label.

A column with a few labels is one feature, which holds their codes. A column with more may give several, and two columns
may give some together. Each is a table of numbers, which `gpuboost.labels` learns and the model keeps:

- A *set* feature gives up to 255 frequent labels a bin each, so that trees can split them into any two sets.
- A *statistic* says what other rows show of a label's effect on the score, or of its slope along a numeric column.
- A *count* says how many other rows have the label.

The matrix of a table holds codes. `WithLabelFeatures` wraps it, and looks the features up as each block is read.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from array_api_compat import array_namespace

from gpuboost.array_types import Array, HostArray
from gpuboost.data.columns import MISSING_CODE
from gpuboost.data.matrix import ALL
from gpuboost.kernels.arrays import convert_like, device_of, to_host
from gpuboost.kernels.blocks import Matrix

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
        """The feature's values, given the codes of each of its columns."""
        if not self.is_pair:
            return self.values[codes[0]]
        keys = pair_keys(*codes)
        places = np.minimum(np.searchsorted(self.keys, keys), len(self.keys) - 1)
        return self.values[np.where(self.keys[places] == keys, places, MISSING_CODE)]


@dataclass(frozen=True)
class WithLabelFeatures:
    """A matrix in which label features replace some columns' codes, and others follow the last column."""

    inputs: Matrix  # a feature for each column, with numbers or codes
    input_of_column: Mapping[int, int]
    label_features: Mapping[int, LabelFeature]  # by feature
    known_values: Mapping[int, HostArray]  # by feature, as [row]: for training rows, which must not see all of a table

    @property
    def shape(self) -> tuple[int, int]:
        n_rows, n_inputs = self.inputs.shape
        return n_rows, max(n_inputs, max(self.label_features, default=0) + 1)

    @property
    def dtype(self) -> str:
        return self.inputs.dtype

    def read(self, rows: slice | HostArray, columns: slice = ALL) -> Array:
        features = range(self.shape[1])[columns]
        n_inputs = self.inputs.shape[1]
        # A block needs at least one input, which shows on what device the rows are.
        own_inputs = range(min(features.start, n_inputs - 1), min(features.stop, n_inputs))
        input_block = self.inputs.read(rows, slice(own_inputs.start, own_inputs.stop))
        codes_by_column: dict[int, HostArray] = {}

        def read_codes(column: int) -> HostArray:
            if column not in codes_by_column:
                position = self.input_of_column[column]
                if position in own_inputs:
                    numbers = input_block[:, position - own_inputs.start]
                else:
                    numbers = self.inputs.read(rows, slice(position, position + 1))[:, 0]
                codes_by_column[column] = as_codes(to_host(numbers))
            return codes_by_column[column]

        xp = array_namespace(input_block)
        with device_of(input_block):
            by_feature = []
            for feature in features:
                if feature in self.known_values:
                    values = self.known_values[feature][rows]
                elif feature in self.label_features:
                    label_feature = self.label_features[feature]
                    values = label_feature.look_up([read_codes(column) for column in label_feature.columns])
                else:
                    by_feature.append(input_block[:, feature - own_inputs.start])
                    continue
                by_feature.append(convert_like(values.astype(self.dtype), input_block))
            return xp.stack(by_feature).T
