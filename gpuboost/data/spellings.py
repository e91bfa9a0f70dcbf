"""Finding a label among the known ones, if need be in another spelling.

A label that is not known as it stands may be a known one that has changed on its way:

    in its case or spaces           "ELY " for "Ely"
    from a number to text, or back  "7" for 7, and 7 for "007"; but "7" and "007" are different texts
    in how a date is written        "2024-03-01" for the date, whose label is "2024-03-01T00:00:00"
    in its precision                a float32 for a float64, and a float for an integer above 2⁵³

Each of those has an index. It is built when the first label needs it, and then a label costs a few look-ups, however
many are known.
"""

import unicodedata
from collections.abc import Hashable, Iterable, Sequence
from functools import cached_property
from itertools import compress

import numpy as np

from gpuboost.data.columns import DATE, NUMBER, TIME, ZONED_DATE, Label, time_label
from gpuboost.data.integers import FLOAT_INTEGER_LIMIT
from gpuboost.data.text import Time, read_number, read_time, read_value

FLOAT32_FRACTION_LIMIT = 2**23  # From here on, every float32 is a whole number.
WIDEST_INTEGER = 2**127
SEPARATOR = "\0"  # It joins labels, so that all can be folded in one call.


def fold(text: str) -> str:
    """Text without its case and spaces, and with one way to write each accented letter."""
    return "".join(unicodedata.normalize("NFD", text).casefold().split())


def fold_all(texts: list[str]) -> list[str]:
    """Each text folded, or the same list if that changes none."""
    joined = SEPARATOR.join(texts)
    folded = fold(joined)
    if folded == joined:
        return texts
    parts = folded.split(SEPARATOR)
    has_separator_in_a_label = len(parts) != len(texts)
    return list(map(fold, texts)) if has_separator_in_a_label else parts


def rounded(number: float) -> float:
    """What is left of a number in a narrower type: float32 for a fraction, and float64 for a large integer."""
    if abs(number) < FLOAT32_FRACTION_LIMIT:
        return float(np.float32(number))
    return float(number) if abs(number) <= WIDEST_INTEGER else number


def is_large_float(label: Label) -> bool:
    return isinstance(label, float) and abs(label) >= FLOAT_INTEGER_LIMIT


class Index:
    """Labels by a key that several may share. It keeps the first and the last of those, which is enough to say so."""

    def __init__(self, keys: Sequence[Hashable], labels: Sequence[Label]) -> None:
        self.last = dict(zip(keys, labels, strict=True))
        self.first = self.last
        if len(self.last) < len(keys):
            self.first = dict(zip(reversed(keys), reversed(labels), strict=True))

    def find(self, key: Hashable) -> set[Label]:
        return {self.first[key], self.last[key]} if key in self.last else set()


class FoldedTexts:
    """Texts by their folded forms. Sorted hashes of those take far less time and memory than a dict of them would."""

    def __init__(self, texts: list[str]) -> None:
        folded = fold_all(texts)
        # Texts that are folded already, as identifiers often are, can be found as they stand.
        self.texts = [] if folded is texts else texts
        hashes = np.fromiter(map(hash, folded), np.int64, len(self.texts))
        self.order = np.argsort(hashes)
        self.hashes = hashes[self.order]

    def may_have(self, folded: list[str]) -> list[bool]:
        hashes = np.fromiter(map(hash, folded), np.int64, len(folded))
        return (self.hashes.searchsorted(hashes, "right") > self.hashes.searchsorted(hashes, "left")).tolist()

    def find(self, folded: str) -> set[Label]:
        span = slice(self.hashes.searchsorted(hash(folded), "left"), self.hashes.searchsorted(hash(folded), "right"))
        with_that_hash = [self.texts[position] for position in self.order[span]]
        return {text for text in with_that_hash if fold(text) == folded}


class KnownLabels:
    """A categorical column's labels, in any order. A label's position is its code."""

    def __init__(self, labels: Sequence[Label]) -> None:
        self.labels = labels
        self.codes = dict(zip(labels, range(len(labels)), strict=True))

    def worth_a_search(self, labels: Sequence[Label]) -> list[bool]:
        """For labels that are not known as they stand: False where it is plain that they are unseen.

        New identifiers can come by the million, and this spares most of them the work of `candidates`.
        """
        given_types = set(map(type, labels))
        if given_types == self._types == {int}:
            return [False] * len(labels)
        if given_types == self._types == {str} and not self.are_all_times:
            texts = list(map(str, labels))
            folded_texts = fold_all(texts)
            hits = self._by_folded_text.may_have(folded_texts)
            return [
                is_hit or folded in self.codes or read_time(text) is not None
                for text, folded, is_hit in zip(texts, folded_texts, hits, strict=True)
            ]
        return [True] * len(labels)

    def candidates(self, label: Label) -> set[Label]:
        """The known labels that this one may stand for. It is unseen if there is none, and ambiguous with several."""
        # Even if a large float equals one known integer, it may be what is left of another.
        if label in self.codes and not is_large_float(label):
            return {label}
        if not isinstance(label, str):
            return self._match_number(label)

        folded = fold(label)
        found = self._by_folded_text.find(folded) | self._among_known([folded])
        if found:
            return found
        # Text such as "20240301" is both a number and a date.
        if self.has_numbers and (number := read_number(label)) is not None:
            return {known for known in self._match_number(number) if not isinstance(known, str)}
        if (time := read_time(label)) is not None:
            return self._by_value.find(time) or self._among_known(unmarked_spellings(time))
        return set()

    def _among_known(self, labels: Iterable[Label]) -> set[Label]:
        return {self.labels[self.codes[label]] for label in labels if label in self.codes}

    def _match_number(self, number: float) -> set[Label]:
        """The known labels of this value, or else those that have it in the narrower of the two precisions."""
        equal = self._among_known([number]) or self._by_value.find(number)
        if is_large_float(number):
            return equal | self._by_rounded_value.find(number)
        if equal:
            return equal
        if isinstance(number, float):
            return self._among_known([rounded(number)]) or self._by_rounded_value.find(number)
        if abs(number) < FLOAT_INTEGER_LIMIT:
            return set()
        return set(filter(is_large_float, self._among_known([rounded(number)])))

    @cached_property
    def _types(self) -> set[type]:
        return set(map(type, self.labels))

    @property
    def has_numbers(self) -> bool:
        return bool(self._types - {str})

    @cached_property
    def texts(self) -> list[str]:
        return [label for label in self.labels if isinstance(label, str)]

    @cached_property
    def text_of_kind(self) -> dict[str, Label]:
        """A text that stands for a NUMBER, a DATE, a ZONED_DATE and a TIME, as far as there is one."""
        return {value.kind if isinstance(value, Time) else NUMBER: text for value, text in self._by_value.last.items()}

    @cached_property
    def integer_beyond_float32(self) -> Label | None:
        """A known integer that a float32 cannot hold, if there is one."""
        integers = (label for label in self.labels if isinstance(label, int) and abs(label) <= WIDEST_INTEGER)
        return next((integer for integer in integers if float(np.float32(integer)) != integer), None)

    @cached_property
    def are_all_times(self) -> bool:
        return all(isinstance(label, str) and isinstance(read_value(label), Time) for label in self.labels)

    @cached_property
    def _by_folded_text(self) -> FoldedTexts:
        return FoldedTexts(self.texts)

    @cached_property
    def _by_value(self) -> Index:
        """Those texts that stand for numbers, dates or times."""
        values = list(map(read_value, self.texts))
        has_value = [value is not None for value in values]
        return Index(list(compress(values, has_value)), list(compress(self.texts, has_value)))

    @cached_property
    def _by_rounded_value(self) -> Index:
        """Those numbers that a narrower type changes, as text or not."""
        narrow_numbers = []
        labels = []
        for label in self.labels:
            number = read_number(label) if isinstance(label, str) else label
            if number is not None and rounded(number) != number:
                narrow_numbers.append(rounded(number))
                labels.append(label)
        return Index(narrow_numbers, labels)


def unmarked_spellings(time: Time) -> list[str]:
    """How files of format 1 spell such a label: an instant in UTC without saying so, and a time of day in seconds."""
    if time.kind == ZONED_DATE:
        return [time_label(DATE, time.seconds).replace("T", " ")]
    return [str(time.seconds)] if time.kind == TIME else []
