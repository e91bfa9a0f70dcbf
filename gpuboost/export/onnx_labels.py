"""The steps of an ONNX graph that turn labels into their codes, as `data/matching.py` does.

A label is looked up as it stands, and then in a simpler form: a number in float32, and text in lower case and without
spaces. ONNX can do less to text than Python can, so the tables also hold the other spellings that are to be expected.
A graph cannot raise, so a spelling that fits several labels counts as unseen.
"""

import itertools
import re
import string
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from gpuboost.data.columns import MISSING_CODE, Label
from gpuboost.data.integers import FLOAT_INTEGER_LIMIT
from gpuboost.data.spellings import FLOAT32_FRACTION_LIMIT, KnownLabels, fold, fold_all, rounded
from gpuboost.export.onnx_graph import TEXT, Graph, integers

MOST_WORDS = 8  # The graph removes the spaces between so many words. Each takes a copy of all the rows' text.
SPACES = re.compile(" +")
ASCII_TO_LOWER = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)
CASE_CHANGES = (str, str.lower, str.upper, str.title, str.capitalize)
ISO_MOMENT = re.compile(r"\d{4}-\d\d-\d\dT")  # The label of a date begins so.


def input_type(labels: Sequence[Label]) -> np.dtype[Any]:
    """The type in which a column's labels are passed. Float64 is preferred, since it has NaN for missing ones."""
    if any(isinstance(label, str) for label in labels):
        return TEXT
    whole_numbers = [label for label in labels if isinstance(label, int)]
    if all(abs(number) < FLOAT_INTEGER_LIMIT for number in whole_numbers):
        return np.dtype(np.float64)
    if len(whole_numbers) == len(labels):
        for limits in (np.iinfo(np.int64), np.iinfo(np.uint64)):
            if limits.min <= min(whole_numbers) and max(whole_numbers) <= limits.max:
                return limits.dtype
    return TEXT


def missing_label(known: KnownLabels, dtype: np.dtype[Any]) -> str | int | None:
    """What to pass for a missing value: something that matches no label. None stands for NaN."""
    if dtype.kind == "f":
        return None
    if dtype == TEXT:
        texts = ("?" * length for length in itertools.count())
        return next(text for text in texts if not known.candidates(text))
    return next(number for number in itertools.count(np.iinfo(dtype).min) if number not in known.codes)


def look_up_codes(graph: Graph, value: str, code_of_key: Mapping[Any, int], dtype: DTypeLike) -> str:
    keys = np.array(list(code_of_key), dtype)
    return graph.look_up(value, keys, np.array(list(code_of_key.values())), otherwise=MISSING_CODE)


def first_found(graph: Graph, codes: str, other_codes: str) -> str:
    is_unseen = graph.step("Equal", codes, integers(MISSING_CODE))
    return graph.step("Where", is_unseen, other_codes, codes)


# Numbers


def codes_of_integers(graph: Graph, value: str, known: KnownLabels, dtype: np.dtype[Any]) -> str:
    """LabelEncoder has no unsigned keys, so both sides wrap around to int64."""
    keys = np.array(known.labels, dtype).view(np.int64)
    return graph.look_up(graph.cast(value, np.int64), keys, np.arange(len(keys)), otherwise=MISSING_CODE)


def codes_of_floats(graph: Graph, value: str, known: KnownLabels) -> str:
    """A float32 matches the float64 that it was rounded from, and the reverse."""
    gap = {np.nan: MISSING_CODE}  # It keeps a table from being empty, which runtimes refuse.
    code_of_number: dict[Any, int] = gap | known.codes
    code_of_float32 = dict(gap)
    for label, code in known.codes.items():
        number = float(label)
        if abs(number) >= FLOAT32_FRACTION_LIMIT:
            continue
        narrow = rounded(number)
        if narrow == number:
            code_of_float32[narrow] = code
        elif known.candidates(narrow) == {label}:
            code_of_number[narrow] = code
    codes = look_up_codes(graph, value, code_of_number, np.float64)
    return first_found(graph, codes, look_up_codes(graph, graph.cast(value, np.float32), code_of_float32, np.float32))


# Text


def simplify(text: str) -> str:
    """What `simplify_columns` makes of text."""
    words = SPACES.split(text.strip(" "), maxsplit=MOST_WORDS - 1)
    return "".join(words).translate(ASCII_TO_LOWER)


def simplify_columns(graph: Graph, columns: Sequence[str]) -> list[str]:
    """Each of these [row] texts in lower case and without spaces. They go through the steps together."""
    if not columns:
        return []
    # This fixes the width of the table of words. It also keeps StringNormalizer from getting no text, which it refuses.
    filler = np.array([" ".join("x" * MOST_WORDS)], TEXT)
    texts = graph.step("Concat", graph.step("Reshape", graph.stack(columns), integers(-1)), filler, axis=0)
    # "C" is the one locale that every machine has. It changes only the case of ASCII letters.
    in_lower_case = graph.step("StringNormalizer", texts, case_change_action="LOWER", locale="C")
    table = graph.step("StringSplit", in_lower_case, n_results=2, maxsplit=MOST_WORDS - 1)
    joined = reduce(lambda text, word: graph.step("StringConcat", text, word), graph.unstack(table, MOST_WORDS))
    without_filler = graph.step("Slice", joined, integers(0), integers(-1))
    return graph.unstack(graph.step("Reshape", without_filler, integers(-1, len(columns))), len(columns))


def codes_of_texts(graph: Graph, value: str, simplified: str, known: KnownLabels) -> str:
    """Any numbers among the labels go by their text."""
    code_of_text = {str(label): code for label, code in known.codes.items()}
    simple_codes = codes_by_simple_text(code_of_text)
    for label in filter(ISO_MOMENT.match, known.texts):
        for spelling in spellings_of_date(label):
            if known.candidates(spelling) == {label}:
                code_of_text[spelling] = known.codes[label]

    codes = look_up_codes(graph, value, code_of_text, TEXT)
    if not simple_codes:
        return codes
    return first_found(graph, codes, look_up_codes(graph, simplified, simple_codes, TEXT))


def spellings_of_date(label: str) -> list[str]:
    """How Python, databases and JSON usually write the date whose label this is."""
    return [label.replace("T", " "), label.removesuffix("T00:00:00"), label.replace("+00:00", "Z")]


def codes_by_simple_text(code_of_text: Mapping[str, int]) -> dict[str, int]:
    """By what the graph makes of a label's other spellings, unless those could also mean another label."""
    folded_texts = fold_all(list(code_of_text))
    n_labels_of_folded = Counter(folded_texts)
    codes = {}
    for (text, code), folded in zip(code_of_text.items(), folded_texts, strict=True):
        if n_labels_of_folded[folded] > 1:
            continue
        codes[folded] = codes[simplify(text)] = code
        if not text.isascii():
            spellings = (unicodedata.normalize(form, case(text)) for case in CASE_CHANGES for form in ("NFC", "NFD"))
            codes |= {simplify(spelling): code for spelling in spellings if fold(spelling) == folded}
    return codes
