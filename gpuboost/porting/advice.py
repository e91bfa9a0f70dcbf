"""What to tell a user who gave a name or a value that is not ours. Nothing here runs unless a call is failing."""

import difflib
import re
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

from gpuboost.losses.regression import NAMED_LOSSES
from gpuboost.porting import table
from gpuboost.porting.table import LIBRARIES, Row, Table

LEAST_SIMILARITY = 0.75  # of a near miss. difflib's own 0.6 would offer `max_bins` for `max_iters`.
TRANSLATE_HINT = "`gpuboost.translate` converts a whole XGBoost or LightGBM configuration, with its defaults and units."
OWN_LOSS_ADVICE = "Subclass `gpuboost.losses.Loss`, whose formulas are compiled into the kernels."


class Place(NamedTuple):
    """Somewhere that an estimator takes or has names: its constructor, a method, or its attributes."""

    names: Collection[str]
    description: str  # It completes "It is ...".


def in_words(items: Sequence[str]) -> str:
    """Such as "a, b and c"."""
    return items[0] if len(items) == 1 else f"{', '.join(items[:-1])} and {items[-1]}"


def sentences(*parts: str) -> str:
    return " ".join(part for part in parts if part)


def report(heading: str, problems: Sequence[str]) -> str:
    """One problem on the heading's line, or several on a line each."""
    if len(problems) == 1:
        return sentences(heading, problems[0])
    return "\n- ".join([heading, *problems])


def near_miss(name: str, own_names: Iterable[str]) -> str:
    by_lower_case = {own.lower(): own for own in sorted(own_names)}
    matches = difflib.get_close_matches(name.lower(), by_lower_case, n=1, cutoff=LEAST_SIMILARITY)
    return f"Did you mean `{by_lower_case[matches[0]]}`?" if matches else ""


def what_to_write(row: Row) -> str:
    if row.ours:
        return sentences(f"Write `{row.ours}`.", row.note)
    return sentences("Leave it out." if row.is_needless else "It has no equivalent.", row.note)


def why_not_here(name: str) -> str:
    reasons = table.NOT_EVERYWHERE | table.NOWHERE
    return next((reason for names, reason in reasons.items() if name in names.split()), "")


def what_to_write_here(row: Row, places: Sequence[Place]) -> str:
    """`what_to_write` for one estimator. The first of its places is where the user gave the name."""
    if not row.ours or row.own_name == "gpuboost" or row.own_name in places[0].names:
        return what_to_write(row)
    for place in places:
        if row.own_name in place.names:
            return sentences(f"Write `{row.ours}`, which is {place.description}.", row.note)
    return sentences(f"It would be `{row.ours}`, which is not available here.", why_not_here(row.own_name))


def foreign_advice(name: str, tables: Sequence[Table], places: Sequence[Place] = ()) -> str:
    """What the first table that has a name says of it, or "". Libraries may mean different things by one name."""
    for rows in tables:
        answers = []
        for row in rows:
            if libraries := row.libraries_with(name):
                owners = in_words([f"{LIBRARIES[library]}'s" for library in libraries])
                answer = what_to_write_here(row, places) if places else what_to_write(row)
                answers.append(f"This is {owners} name. {answer}")
        if answers:
            return " Or: ".join(answers)
    return ""


def name_advice(name: str, tables: Sequence[Table], places: Sequence[Place]) -> str:
    """What to do about a name that the first of the places lacks, or "" if nothing is known."""
    here, *others = places
    elsewhere = next((place for place in others if name in place.names), None)
    is_in_first_table = any(row.libraries_with(name) for row in tables[0])
    if elsewhere is not None and not is_in_first_table:
        return f"It is {elsewhere.description}."
    return why_not_here(name) or foreign_advice(name, tables, places) or near_miss(name, here.names)


def library_of(value: Any) -> str | None:
    """The other library that a value's class or function comes from, or derives from, if any."""
    for source in (value, *type(value).__mro__):
        package = str(getattr(source, "__module__", "")).partition(".")[0]
        if package in LIBRARIES:
            return package
    return None


def data_advice(value: Any) -> str:
    """What to do about another library's container of data, or ""."""
    library = library_of(value)
    name = type(value).__name__
    if library is None or not any(library in row.libraries_with(name) for row in table.MODULE_NAMES):
        return ""
    return f"{LIBRARIES[library]}'s {name} cannot be read. Pass the array, data frame or sparse matrix that it holds."


def callback_advice(callback: Any) -> str:
    """What to do about another library's callback, or ""."""
    library = library_of(callback)
    if library is None:
        return ""
    # LightGBM's `early_stopping` makes an `_EarlyStoppingCallback`, and its other functions do likewise.
    class_name = type(callback).__name__
    function_name = re.sub("(?<=[a-z])(?=[A-Z])", "_", class_name.strip("_").removesuffix("Callback")).lower()
    for row in table.MODULE_NAMES:
        if library in row.libraries_with(class_name) + row.libraries_with(function_name):
            return f"{LIBRARIES[library]}'s `{class_name}` cannot be called. {what_to_write(row)}"
    return f"{LIBRARIES[library]}'s callbacks cannot be called. Write a function of `(n_rounds, metrics)`."


def choice_advice(value: Any, rows: Table) -> str:
    """What to write for another library's loss or metric, whose parameters may follow it as in "Huber:delta=1"."""
    if not isinstance(value, str) or any(row.ours == f'"{value}"' for row in rows):
        return ""
    return foreign_advice(value, [rows]) or foreign_advice(re.split("[:@]", value)[0], [rows])


def loss_advice(value: Any) -> str:
    if callable(value) and not isinstance(value, type):
        return OWN_LOSS_ADVICE
    is_ours = isinstance(value, str) and value in NAMED_LOSSES
    return "" if is_ours else choice_advice(value, table.LOSSES)


def value_advice(parameter: str, value: Any) -> str:
    """What to write for a value that one of our parameters does not allow, or "" if it is no other library's."""
    if parameter == "loss":
        return loss_advice(value)
    if parameter == "metrics":
        return choice_advice(value, table.METRICS)
    if value is None:
        return "Leave it out for the default."
    return next((each.advice for each in table.VALUES if each.parameter == parameter and each.matches(value)), "")


def missing_from_package(name: str, own_names: Iterable[str]) -> AttributeError:
    """The error for `gpuboost.<name>`."""
    if name in ("dask", "mlflow", "plot"):
        advice = f"Write `import gpuboost.{name}` first."
    elif name.startswith("_"):
        advice = ""
    else:
        advice = foreign_advice(name, [table.MODULE_NAMES]) or near_miss(name, own_names)
    # With a name and no object, the interpreter adds no suggestion of its own.
    return AttributeError(sentences(f"module 'gpuboost' has no attribute {name!r}.", advice), name=name)
