"""The values that each parameter may have."""

import math
import os
import re
from collections.abc import Callable, Collection
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

MAX_LEAVES = 1 << 17
MAX_THREADS = 1024


class Rule(NamedTuple):
    """Which values are allowed, in words for an error and as a test. `first | second` allows what either does."""

    wording: str
    accepts: Callable[[Any], bool]

    def complaint(self, name: str, value: Any) -> str:
        return f"{name} must be {self.wording}, not {value!r}."

    def check(self, name: str, value: Any) -> None:
        if not self.accepts(value):
            raise ValueError(self.complaint(name, value))

    def __or__(self, other: "Rule") -> "Rule":
        return Rule(f"{self.wording} or {other.wording}", lambda value: self.accepts(value) or other.accepts(value))


def is_number(value: Any, kind: type = Real) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)


def as_list(one_or_several: Any) -> list[Any]:
    """The items of a parameter that takes one item as well as a list or tuple of them."""
    return list(one_or_several) if isinstance(one_or_several, list | tuple) else [one_or_several]


def integer(low: int, high: int = 2**31 - 1) -> Rule:
    return Rule(f"an integer from {low} to {high}", lambda value: is_number(value, Integral) and low <= value <= high)


def one_of(*choices: str | None) -> Rule:
    wording = " or ".join(map(repr, choices))
    return Rule(wording, lambda value: (value is None or isinstance(value, str)) and value in choices)


FLAG = Rule("True or False", lambda value: isinstance(value, bool | np.bool_))
NONE = one_of(None)
AUTO = one_of("auto")
POSITIVE = Rule("a finite number above 0", lambda value: is_number(value) and 0 < value < math.inf)
NOT_NEGATIVE = Rule("a finite number of at least 0", lambda value: is_number(value) and 0 <= value < math.inf)
SHARE = Rule("a number above 0 and at most 1", lambda value: is_number(value) and 0 < value <= 1)
PROBABILITY = Rule("a number from 0 to 1", lambda value: is_number(value) and 0 <= value <= 1)
COLLECTION = Rule("a list or dict", lambda value: isinstance(value, Collection) and not isinstance(value, str))
COLUMN_SHARE = Rule(
    "a fraction of the columns, as a float above 0.0 and at most 1.0 (an integer could mean a count)",
    lambda value: SHARE.accepts(value) and not isinstance(value, Integral),
)
PROPER_SHARE = Rule("a number between 0 and 1", lambda value: is_number(value) and 0 < value < 1)
COLUMN = Rule("a column's name or position", lambda value: isinstance(value, str) or is_number(value, Integral))
COLUMN_LIST = Rule(
    "a list of positions, names or flags", lambda value: np.iterable(value) and not isinstance(value, str)
)
NAME_LIST = Rule(
    "a list or tuple of columns' names or positions",
    lambda value: isinstance(value, list | tuple) and all(map(COLUMN.accepts, value)),
)
METRICS = Rule("a metric, or a list or tuple of at least one", lambda value: len(as_list(value)) > 0)
FUNCTIONS = Rule("a function, or a list or tuple of functions", lambda value: all(map(callable, as_list(value))))
PATH = Rule("a path", lambda value: isinstance(value, str | os.PathLike))
DEVICE = Rule(
    "'auto', 'cpu', 'cuda' or 'cuda:<number>'",
    lambda value: isinstance(value, str) and re.fullmatch(r"auto|cpu|cuda(:[0-9]{1,4})?", value) is not None,
)
RANDOM_STATE = Rule("a RandomState", lambda value: isinstance(value, np.random.RandomState))

# The rule for `loss` depends on the task, which has it.
RULES = {
    "n_estimators": integer(1) | AUTO,
    "learning_rate": POSITIVE | AUTO,
    "init": one_of(None, "zero"),
    "max_depth": integer(1) | NONE | AUTO,
    "depth_spread": integer(0) | AUTO,
    "max_leaf_nodes": integer(2, MAX_LEAVES) | NONE,
    "min_samples_leaf": integer(1) | AUTO,
    "max_bins": integer(2, 255),
    "l2_regularization": NOT_NEGATIVE | AUTO,
    "l1_regularization": NOT_NEGATIVE,
    "min_split_gain": NOT_NEGATIVE,
    "min_child_weight": NOT_NEGATIVE,
    "max_delta_step": POSITIVE | one_of("auto", None),
    "subsample": SHARE | AUTO,
    "bootstrap": FLAG,
    "random_splits": PROBABILITY | AUTO,
    "max_features": COLUMN_SHARE | AUTO,
    "max_features_per_tree": COLUMN_SHARE,
    "categorical_features": one_of("from_dtype") | COLUMN_LIST,
    "category_smoothing": NOT_NEGATIVE,
    "min_samples_group": integer(1),
    "max_label_pairs": integer(0) | AUTO,
    "summed_columns": NAME_LIST | AUTO,
    "offset_column": COLUMN | NONE,
    "monotonic_cst": COLLECTION | NONE,
    "interaction_cst": COLLECTION | NONE,
    "early_stopping": FLAG | NONE,
    "n_iter_no_change": integer(1),
    "tol": NOT_NEGATIVE,
    "validation_fraction": PROPER_SHARE,
    "metrics": METRICS,
    "warm_start": FLAG,
    "callbacks": FUNCTIONS,
    "checkpoint": PATH | NONE,
    "device": DEVICE,
    "kernels": one_of("auto", "tuned", "portable"),
    "n_jobs": integer(1, MAX_THREADS) | integer(-MAX_THREADS, -1) | NONE,
    "random_state": integer(0, 2**32 - 1) | RANDOM_STATE | NONE,
    "verbose": FLAG | integer(0, 1) | AUTO,
}
