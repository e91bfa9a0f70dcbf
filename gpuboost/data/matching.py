"""Matching what is given for a column with what the column held in training."""

import re
from collections.abc import Hashable, Sequence
from functools import cached_property

import numpy as np

from gpuboost.array_types import Array, HostArray
from gpuboost.data.columns import CATEGORY, EMPTY, NUMBER, OFFSET, Column, Label

FLOAT32_FRACTION_LIMIT = 2**23  # From here on, every float32 is a whole number.
FLOAT32_INTEGER_LIMIT = 2**24  # Up to here, every whole number is a float32.
CLOCK_TEXT = re.compile(r"\d:\d\d:\d\d")  # The label of any date or duration has this in it.


class FittedColumn:
    """One column of a model. Its labels may be in any order: a label's position is its code."""

    def __init__(self, name: Hashable, kind: str, labels: Sequence[Label] = ()) -> None:
        self.name = name
        self.kind = kind
        self.labels = labels

    def encode(self, given: Column) -> Array:
        """The numbers or codes, as [row], of what is given. Missing values and unseen labels are NaN."""
        if self.kind == given.kind and self.kind != CATEGORY:
            return given.values

        if self.kind == OFFSET:  # No tree reads it, and offsets.py checks it.
            return given.values

        # Where either side has no values, there is no kind to compare.
        if self.kind == EMPTY or not given.has_values():
            return np.full(given.values.shape[0], np.nan, np.float32)

        if self.kind == CATEGORY and self._may_hold_labels(given.kind):
            return self._encode_labels(given.as_categories())

        message = f"Column {self.name!r} held {self.kind} in training, but now holds {given.kind}"
        if given.labels:
            message += f" such as {given.labels[0]!r}"
        raise ValueError(f"{message}.")

    def _may_hold_labels(self, given_kind: str) -> bool:
        """Whether values of this kind can be the labels of a categorical column."""
        if given_kind in (CATEGORY, NUMBER):
            return True
        # Dates and durations can be only if they were so in training.
        return any(CLOCK_TEXT.search(str(label)) for label in self.labels)

    def _encode_labels(self, given: Column) -> HostArray:
        """Translate a categorical column's own codes into the model's."""
        given_types = {isinstance(label, str) for label in given.labels}
        if self.labels and self._types.isdisjoint(given_types):
            raise ValueError(
                f"Column {self.name!r} had labels like {self.labels[0]!r} in training, but now has {given.labels[0]!r}."
            )
        model_codes = [self._code_of(label) for label in given.labels]
        model_codes.append(np.nan)  # MISSING_CODE picks the last entry.
        dtype = np.float32 if len(self.labels) < FLOAT32_INTEGER_LIMIT else np.float64
        return np.array(model_codes, dtype)[given.values]

    def _code_of(self, label: Label) -> float:
        """A label's code, or NaN if training did not see it. A fraction also matches in the other precision."""
        if label in self._codes:
            return self._codes[label]
        if not isinstance(label, float):
            return np.nan
        rounded = round_to_float32(label)
        if rounded in self._codes:  # Training had float32, and this is float64.
            return self._codes[rounded]
        return self._float32_codes.get(label, np.nan)  # Training had float64, and this is float32.

    @cached_property
    def _types(self) -> set[bool]:
        return {isinstance(label, str) for label in self.labels}

    @cached_property
    def _codes(self) -> dict[Label, int]:
        return {label: code for code, label in enumerate(self.labels)}

    @cached_property
    def _float32_codes(self) -> dict[Label, int]:
        return {round_to_float32(label): code for code, label in enumerate(self.labels)}


def round_to_float32(label: Label) -> Label:
    """Round a fraction, unless it is too large for float32 to keep it apart from the whole numbers."""
    if isinstance(label, float) and abs(label) < FLOAT32_FRACTION_LIMIT:
        return float(np.float32(label))
    return label
