"""Finding columns by their names or their positions.

A table's `names` are a list with one for each column, or None if its columns have only positions.
"""

from collections.abc import Hashable, Sequence
from numbers import Integral

MAX_NAMES_OF_A_FAULT = 10  # An error message lists at most this many absent names, and as many unknown ones.
MAX_EXPECTED_NAMES = 20


def plain_names(names: Sequence[Hashable]) -> list[Hashable]:
    """Names as a model remembers them. Any that is not text or an integer becomes text, so that JSON can hold it."""
    return [name if isinstance(name, str | int) else str(name) for name in names]


def column_name(names: Sequence[Hashable] | None, position: int) -> Hashable:
    """What the user calls a column: its name, or else its position."""
    if names is None:
        return int(position)  # A message would show one of NumPy's integers with its type.
    return names[position]


def find_column(key: object, names: Sequence[Hashable] | None, n_columns: int) -> int:
    """The position of the column that the user gives by its position or its name. A name may be given as text."""
    is_name = names is not None and isinstance(key, Hashable) and key in names
    if isinstance(key, Integral) and not isinstance(key, bool) and 0 <= int(key) < n_columns:
        position = int(key)
        name_there = column_name(names, position)
        if is_name and name_there != position:
            raise ValueError(
                f"{position} is the name of one column and the position of another. Give a name as text: "
                f"{str(position)!r} for the former, or {str(name_there)!r} for the latter."
            )
        return position
    if names is not None:
        if is_name:
            return names.index(key)
        if isinstance(key, str) and key in (texts := [str(name) for name in names]):
            return texts.index(key)

    advice = f"give a position from 0 to {n_columns - 1}"
    if names:
        advice += f" or a name such as {names[0]!r}"
    raise ValueError(f"There is no column {key!r}: {advice}.")


def align_columns(
    expected_names: list[Hashable] | None, n_expected: int, given_names: list[Hashable] | None, n_given: int, owner: str
) -> Sequence[int]:
    """The position among the given columns of each expected one.

    Columns are matched by name if both sides have names, and otherwise by position. An error message names `owner` as
    the one who expects them.
    """
    if given_names is not None and given_names != expected_names:
        if expected_names is None:
            refuse_shuffled_positions(given_names, owner)
        elif not stand_for_positions(given_names, expected_names) and not agree_in_place(given_names, expected_names):
            return match_names(expected_names, plain_names(given_names))

    if n_given != n_expected:
        message = f"X has {n_given} features, but {owner} is expecting {n_expected} features as input."
        if expected_names:
            message += f" The columns are {expected_names[:MAX_EXPECTED_NAMES]}."
        raise ValueError(message)
    return range(n_expected)


def stand_for_positions(given_names: list[Hashable], expected_names: list[Hashable]) -> bool:
    """Whether the given names are only the positions, as in a data frame that was made from an array.

    They are true names if the expected columns are numbered too.
    """
    return given_names == list(range(len(given_names))) and not any(str(name).isdecimal() for name in expected_names)


def agree_in_place(given_names: list[Hashable], expected_names: list[Hashable]) -> bool:
    """A named tuple has "_1" and the like for names that are not identifiers. The others must be in place."""
    if len(given_names) != len(expected_names) or set(given_names) == set(expected_names):
        return False
    pairs = enumerate(zip(given_names, expected_names, strict=True))
    return all(given == expected or f"_{position}" in (given, expected) for position, (given, expected) in pairs)


def refuse_shuffled_positions(given_names: list[Hashable], owner: str) -> None:
    """Raise if columns are numbered out of order. Either their numbers or their order might be meant as positions."""
    texts = [str(name) for name in given_names]
    positions = [str(position) for position in range(len(texts))]
    if texts != positions and set(texts) == set(positions):
        raise ValueError(
            f"The columns of X are numbered out of order, as {given_names[:MAX_EXPECTED_NAMES]}, and {owner} has no "
            "column names to match them with. Put them in the order of the fit, and pass them as an array."
        )


def match_names(expected_names: list[Hashable], given_names: list[Hashable]) -> list[int]:
    """The position among the given names of each expected one."""
    position_of_name = {name: position for position, name in enumerate(given_names)}
    if position_of_name.keys() == set(expected_names):
        return [position_of_name[name] for name in expected_names]

    # JSON, CSV and Parquet all make text of a name that is a number.
    position_of_text = {str(name): position for position, name in enumerate(given_names)}
    expected_texts = [str(name) for name in expected_names]
    are_distinct = len(position_of_text) == len(given_names) == len(expected_names)
    if are_distinct and position_of_text.keys() == set(expected_texts):
        return [position_of_text[text] for text in expected_texts]
    raise ValueError(describe_wrong_names(expected_names, given_names))


def describe_wrong_names(expected_names: Sequence[Hashable], given_names: Sequence[Hashable]) -> str:
    expected = set(expected_names)
    given = set(given_names)
    absent_names = [name for name in expected_names if name not in given]
    unknown_names = [name for name in given_names if name not in expected]
    faults = []
    if absent_names:
        faults.append(f"lacks the columns {absent_names[:MAX_NAMES_OF_A_FAULT]}")
    if unknown_names:
        faults.append(f"has the unknown columns {unknown_names[:MAX_NAMES_OF_A_FAULT]}")
    return f"The feature names should match those that were passed during fit: X {' and '.join(faults)}."
