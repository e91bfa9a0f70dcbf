"""Reading another library's parameters: by any alias, in any of the types that it takes, and leaving none unread."""

import json
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from gpuboost.porting import advice, table
from gpuboost.porting.table import LIBRARIES, Row, Table

Reader = Callable[[Any], Any]

FLAG_WORDS = {"true": True, "+": True, "1": True, "false": False, "-": False, "0": False}


def look_up(name: str, rows: Table, library: str) -> tuple[list[str], Row] | None:
    """A name's aliases in one library, with the main one first, and its row."""
    for row in rows:
        for aliases in row.alias_groups(library):
            if name in aliases:
                return aliases, row
    return None


# Each reader raises ValueError or TypeError for what it cannot read. Both libraries also take their values as text.


def as_number(value: Any) -> float:
    number = float(value)
    if not math.isfinite(number):
        raise ValueError
    return number


def as_integer(value: Any) -> int:
    """Tuners often give whole numbers as floats."""
    if isinstance(value, int | np.integer):
        return int(value)
    if not as_number(value).is_integer():
        raise ValueError
    return int(as_number(value))


def as_flag(value: Any) -> bool:
    word = str(value).lower()
    if word not in FLAG_WORDS:
        raise ValueError
    return FLAG_WORDS[word]


def as_word(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError
    return value.strip().lower()


def as_items(value: Any) -> list[Any]:
    """From a list, from one item, or from text such as "a,b" and "(1, 0)"."""
    if isinstance(value, str):
        return [item.strip() for item in value.strip("()[] ").split(",") if item.strip()]
    if isinstance(value, set | frozenset):
        return sorted(value)  # The order of a set differs from process to process.
    if isinstance(value, np.ndarray):
        return np.atleast_1d(value).tolist()
    return list(value) if np.iterable(value) else [value]


def as_numbers(value: Any) -> list[float]:
    return [as_number(item) for item in as_items(value)]


def as_integers(value: Any) -> list[int]:
    return [as_integer(item) for item in as_items(value)]


def as_directions(value: Any) -> dict[Any, int] | None:
    """Monotone constraints by column. XGBoost's list may end before the last column, which ours may not."""
    pairs = value.items() if isinstance(value, Mapping) else enumerate(as_items(value))
    return {column: as_integer(direction) for column, direction in pairs if as_integer(direction) != 0} or None


def as_column_sets(value: Any) -> list[list[Any]] | None:
    """Interaction constraints. As text they are "[[0,1],[2]]", or for LightGBM also "[0,1],[2]"."""
    if isinstance(value, str):
        value = json.loads(f"[{value}]")
        is_wrapped_twice = len(value) == 1 and all(isinstance(item, list) for item in value[0])
        if is_wrapped_twice:
            (value,) = value
    if any(isinstance(columns, str) for columns in value):
        raise TypeError
    return [np.array(list(columns), object).tolist() for columns in value] or None


class Configuration:
    """One library's parameters under their main names. Reading one uses it up, and `finish` refuses any that are left.

    A problem is noted and the reading goes on, so that one error can report them all.
    """

    def __init__(self, params: Mapping[str, Any], library: str) -> None:
        self.library = library
        self.params = params
        self.spelling: dict[str, str] = {}  # by main name: the alias that counts
        self.rows: dict[str, Row] = {}
        self.problems: dict[str, str] = {}  # by name
        given = [name for name, value in params.items() if value is not None]
        for name in given:
            found = look_up(name, table.PARAMETERS, library)
            if found is None:
                self.problems[name] = f"`{name}`: {self.explain_unknown(str(name))}"
                continue
            aliases, row = found
            self.spelling[aliases[0]] = next(alias for alias in aliases if alias in given)
            self.rows[aliases[0]] = row
        self.unread = set(self.spelling)

    def explain_unknown(self, name: str) -> str:
        if found := look_up(name, table.FIT_ARGUMENTS, self.library):
            return f"It is no parameter, but an argument of `fit`. {advice.what_to_write(found[1])}"
        known = [alias for row in table.PARAMETERS for aliases in row.alias_groups(self.library) for alias in aliases]
        unknown = f"{LIBRARIES[self.library]} has no such parameter, as far as gpuboost knows."
        return advice.sentences(unknown, advice.near_miss(name, known))

    def has(self, name: str) -> bool:
        return name in self.spelling

    def given(self, name: str) -> Any:
        """The value as it stands, or None."""
        self.unread.discard(name)
        return self.params[self.spelling[name]] if self.has(name) else None

    def read(self, name: str, reader: Reader, default: Any) -> Any:
        value = self.given(name)
        try:
            return default if value is None else reader(value)
        except (TypeError, ValueError, OverflowError):
            self.refuse(name, "It is no value of this parameter.")
            return default

    def ignore(self, *names: str) -> None:
        """Pass over parameters that the library would not use in this configuration either."""
        self.unread -= set(names)

    def refuse(self, name: str, reason: str = "") -> None:
        """Note that a given value has no equivalent. The reason is by default the table's."""
        reason = reason or advice.sentences("It has no equivalent.", self.rows[name].note)
        self.problems.setdefault(name, f"`{self.spelling[name]}={self.given(name)!r}`: {reason}")

    def require(self, name: str, reader: Reader, neutral: Any, *also_neutral: Any) -> None:
        """Refuse a parameter that we lack, unless it has the value at which it does nothing, or its default."""
        if self.read(name, reader, neutral) not in (neutral, *also_neutral):
            self.refuse(name)

    def finish(self) -> None:
        """Raise ValueError if anything could not be translated."""
        for name, row in self.rows.items():
            if name in self.unread and not row.is_needless:
                self.refuse(name, advice.what_to_write(row))
        if self.problems:
            heading = f"This {LIBRARIES[self.library]} configuration cannot be translated."
            raise ValueError(advice.report(heading, list(self.problems.values())))
