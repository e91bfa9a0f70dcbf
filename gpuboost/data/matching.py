"""Matching what is given for a column with what the column held in training."""

import datetime
import math
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np

from gpuboost.array_types import Array, HostArray
from gpuboost.data.columns import (
    CATEGORY,
    DATE,
    DURATION,
    EMPTY,
    NUMBER,
    OFFSET,
    TIME,
    ZONED_DATE,
    Column,
    Label,
    is_missing,
    read_scalar,
)
from gpuboost.data.spellings import KnownLabels, is_large_float
from gpuboost.data.text import is_missing_text, looks_like, read_number, read_time
from gpuboost.kernels.arrays import to_host

FLOAT32_INTEGER_LIMIT = 2**24  # Up to here, every whole number is a float32.

# The types of number that are encoded by a short cut. Their subclasses, which may behave otherwise, are not.
NUMBER_TYPES = frozenset({float, int, bool, *(np.dtype(letter).type for letter in "?bBhHiIlLqQfd")})

# For each kind of column that text can stand for: the kind that `read_time` gives for that text, and an example.
KIND_AS_TEXT = {DATE: DATE, ZONED_DATE: ZONED_DATE, TIME: TIME, DURATION: TIME}
EXAMPLE_TEXT = {
    DATE: "2024-03-01 17:30:00",
    ZONED_DATE: "2024-03-01 17:30:00+01:00",
    TIME: "17:30:00",
    DURATION: "2 days 17:30:00",
}


# Gives the number or the code of one Python value, or None if that takes the whole column, or may be an error.
ValueEncoder = Callable[[Any], float | None]


def plain_number(value: Any) -> int | float | None:
    """The label of a number. None for all else, and for a float that may be a rounded integer."""
    if type(value) not in NUMBER_TYPES:
        return None
    if not isinstance(value, float | np.floating):
        return int(value)
    number = float(value)
    if abs(number) < FLOAT32_INTEGER_LIMIT:
        return int(number) if number.is_integer() else number
    return None


def encode_as_missing(value: Any) -> float | None:
    return math.nan if value is None or type(value) is str or type(value) in NUMBER_TYPES else None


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

        if self.kind == CATEGORY:
            return self._encode_labels(given)
        if self.kind in KIND_AS_TEXT and given.kind == CATEGORY:
            seconds = [self._read_seconds(label) for label in given.labels]
            return np.array([*seconds, np.nan])[given.values]  # MISSING_CODE picks the last entry.

        message = f"Column {self.name!r} held {self.kind} in training, but now holds {given.kind}"
        if given.labels:
            message += f" such as {given.labels[0]!r}"
        raise ValueError(f"{message}.")

    @property
    def value_encoder(self) -> ValueEncoder | None:
        """A short cut to what `encode` gives for the usual values. A column of numbers needs none."""
        if self.kind == CATEGORY:
            return self._encode_label
        if self.kind in KIND_AS_TEXT:
            return self._encode_time
        return encode_as_missing if self.kind == EMPTY else None

    def _encode_label(self, value: Any) -> float | None:
        label = value if type(value) is str else plain_number(value)
        if label is None:
            is_gap = value is None or (type(value) in NUMBER_TYPES and math.isnan(value))
            return math.nan if is_gap else None

        known = self._known
        code = known.codes.get(label)
        if code is not None:
            return code
        is_of_known_type = known.texts if isinstance(label, str) else known.has_numbers
        if not is_of_known_type:  # Whether that is an error depends on the column's other labels.
            return None
        (code,) = self.codes_of([label])
        return math.nan if code is None else code

    def _encode_time(self, value: Any) -> float | None:
        if value is None:
            return math.nan
        if type(value) is str:
            return self._read_seconds(value)
        if isinstance(value, datetime.date | datetime.time | datetime.timedelta) and not is_missing(value):
            kind, seconds = read_scalar(value)
            return seconds if kind == self.kind else None
        return None

    def _read_seconds(self, label: Label) -> float:
        """The number of a date or a time that is given as text."""
        time = read_time(str(label))
        if time is not None and time.kind == KIND_AS_TEXT[self.kind]:
            return time.seconds
        if is_missing_text(str(label)):
            return np.nan
        raise ValueError(
            f"Column {self.name!r} held {self.kind} in training, but now holds {label!r}. "
            f"Convert it, or write it like {EXAMPLE_TEXT[self.kind]!r}."
        )

    @cached_property
    def _known(self) -> KnownLabels:
        return KnownLabels(self.labels)

    def _encode_labels(self, given: Column) -> HostArray:
        """Translate a column's own codes into the model's."""
        categories = given.as_categories()
        if given.kind == NUMBER and categories.labels:
            self._refuse_rounded_to_float32(given, categories.labels)
        codes = self.codes_of(categories.labels)
        if self.labels and all(code is None for code in codes):
            self._refuse_another_type(given.kind, categories.labels)
        dtype = np.float32 if len(self.labels) < FLOAT32_INTEGER_LIMIT else np.float64
        return np.array([*codes, None], dtype)[categories.values]  # None becomes NaN, and MISSING_CODE picks the last.

    def codes_of(self, labels: Sequence[Label]) -> list[int | None]:
        """Each label's code, in whichever spelling it is known, or None if it is unseen."""
        codes = list(map(self._known.codes.get, labels))
        doubtful = [position for position, code in enumerate(codes) if code is None or is_large_float(labels[position])]
        if doubtful:
            is_worth_it = self._known.worth_a_search([labels[position] for position in doubtful])
            for position in compress(doubtful, is_worth_it):
                codes[position] = self._code_of_other_spelling(labels[position])
        return codes

    def _code_of_other_spelling(self, label: Label) -> int | None:
        candidates = self._known.candidates(label)
        if len(candidates) > 1:
            first, second, *_ = sorted(candidates, key=str)
            raise ValueError(
                f"Column {self.name!r} has the label {label!r}, which may mean {first!r} or {second!r}: those were "
                "different labels in training. Give it as it was given there."
            )
        if candidates:
            return self._known.codes[candidates.pop()]
        if isinstance(label, str) and self.labels:
            self._refuse_unreadable(label)
        return None

    def _refuse_rounded_to_float32(self, given: Column, labels: Sequence[Label]) -> None:
        """Raise if numbers are too narrow to be the known integers: they would match none, or a neighbour."""
        largest = max(labels, key=lambda label: abs(float(label)))
        if abs(float(largest)) < FLOAT32_INTEGER_LIMIT or to_host(given.values[:1]).dtype != np.float32:
            return
        if self._known.integer_beyond_float32 is not None:
            advice = "A float32 cannot hold such labels: give integers."
            raise self._mismatch(largest, advice, self._known.integer_beyond_float32)

    def _refuse_unreadable(self, text: str) -> None:
        """Raise if unmatched text may well be a known number or date, in a form that does not say which."""
        known = self._known
        time = read_time(text)
        if time is not None:
            self._refuse_other_zoning(text, time.kind)
        elif known.are_all_times and any(looks_like(kind, text) for kind in (DATE, TIME, DURATION)):
            raise self._mismatch(text, "Convert it, or write it in ISO 8601.")
        elif not known.texts and looks_like(NUMBER, text) and not is_number_text(text):
            raise self._mismatch(text, "Convert it to a number.")

    def _refuse_other_zoning(self, text: str, kind: str) -> None:
        text_of_kind = self._known.text_of_kind
        if kind == DATE and DATE not in text_of_kind and ZONED_DATE in text_of_kind:
            raise self._mismatch(text, "Give it a time zone.", text_of_kind[ZONED_DATE])
        if kind == ZONED_DATE and ZONED_DATE not in text_of_kind and DATE in text_of_kind:
            may_be_in_utc = " " in str(text_of_kind[DATE])  # See `unmarked_spellings`.
            if not may_be_in_utc:
                raise self._mismatch(text, "Give it without a time zone.", text_of_kind[DATE])

    def _refuse_another_type(self, given_kind: str, labels: Sequence[Label]) -> None:
        """Raise if labels that are all unseen are of a type that no known one has, which is surely a mistake."""
        known = self._known
        texts = [label for label in labels if isinstance(label, str)]
        if given_kind in KIND_AS_TEXT:
            could_match = bool(known.text_of_kind.keys() - {NUMBER})
        elif len(texts) < len(labels):
            could_match = known.has_numbers or bool(texts) or NUMBER in known.text_of_kind
        else:
            could_match = bool(known.texts) or any(is_missing_text(each) or is_number_text(each) for each in texts)
        if not could_match:
            raise self._mismatch(labels[0], "No label of that type can match.")

    def _mismatch(self, label: Label, advice: str, example: Label | None = None) -> ValueError:
        example = self.labels[0] if example is None else example
        return ValueError(
            f"Column {self.name!r} had labels like {example!r} in training, but now has {label!r}. {advice}"
        )


def is_number_text(text: str) -> bool:
    return read_number(text) is not None
