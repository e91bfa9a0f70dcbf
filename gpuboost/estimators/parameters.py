"""The estimators' parameters and their ranges."""

import math
import os
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import check_random_state

from gpuboost.engine.loop import Callback

MAX_LEAVES = 1 << 17


@dataclass(kw_only=True, eq=False, repr=False)
class BoostingParameters(BaseEstimator):
    """docs/parameters.md describes each."""

    loss: Any = ""
    n_estimators: int | str = "auto"
    learning_rate: float | str = "auto"
    init: str | None = None
    max_depth: int | str | None = "auto"
    max_leaf_nodes: int | None = None
    min_samples_leaf: int | str = "auto"
    max_bins: int = 255
    l2_regularization: float | str = "auto"
    l1_regularization: float = 0.0
    min_split_gain: float = 0.0
    min_child_weight: float = 1e-3
    max_delta_step: float | str | None = "auto"
    subsample: float | str = "auto"
    bootstrap: bool = False
    max_features: float | str = "auto"
    max_features_per_tree: float = 1.0
    categorical_features: Any = "from_dtype"
    category_smoothing: float = 10.0
    monotonic_cst: Any = None
    interaction_cst: Any = None
    early_stopping: bool | None = None
    n_iter_no_change: int = 50
    validation_fraction: float = 0.1
    metrics: Sequence[str | Callable[[Any, Any], float]] = ("loss",)
    warm_start: bool = False
    callbacks: Sequence[Callback] = ()
    checkpoint: str | os.PathLike[str] | None = None
    device: str = "auto"
    kernels: str = "auto"
    n_jobs: int | None = None
    random_state: int | np.random.RandomState | None = 0
    verbose: bool | str = "auto"


class Rule(NamedTuple):
    wording: str
    accepts: Callable[[Any], bool]

    def check(self, name: str, value: Any) -> None:
        if not self.accepts(value):
            raise ValueError(f"{name} must be {self.wording}, not {value!r}.")

    def __or__(self, other: "Rule") -> "Rule":
        return Rule(f"{self.wording} or {other.wording}", lambda value: self.accepts(value) or other.accepts(value))


def is_number(value: Any, kind: type = Real) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)


def integer(low: int, high: int = 2**31 - 1) -> Rule:
    return Rule(f"an integer from {low} to {high}", lambda value: is_number(value, Integral) and low <= value <= high)


def one_of(*choices: str | None) -> Rule:
    wording = " or ".join(map(repr, choices))
    return Rule(wording, lambda value: (value is None or isinstance(value, str)) and value in choices)


FLAG = Rule("True or False", lambda value: isinstance(value, bool | np.bool_))
NONE, AUTO = one_of(None), one_of("auto")
POSITIVE = Rule("a finite number above 0", lambda value: is_number(value) and 0 < value < math.inf)
NOT_NEGATIVE = Rule("a finite number of at least 0", lambda value: is_number(value) and 0 <= value < math.inf)
SHARE = Rule("a number above 0 and at most 1", lambda value: is_number(value) and 0 < value <= 1)
COLLECTION = Rule("a list or dict", lambda value: isinstance(value, Collection) and not isinstance(value, str))
COLUMN_SHARE = Rule(
    "a fraction of the columns, as a float above 0.0 and at most 1.0 (an integer could mean a count)",
    lambda value: SHARE.accepts(value) and not isinstance(value, Integral),
)

RULES = {
    "n_estimators": integer(1) | AUTO,
    "learning_rate": POSITIVE | AUTO,
    "init": one_of(None, "zero"),
    "max_depth": integer(1) | NONE | AUTO,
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
    "max_features": COLUMN_SHARE | AUTO,
    "max_features_per_tree": COLUMN_SHARE,
    "categorical_features": one_of("from_dtype")
    | Rule("a list of positions, names or flags", lambda value: np.iterable(value) and not isinstance(value, str)),
    "category_smoothing": NOT_NEGATIVE,
    "monotonic_cst": COLLECTION | NONE,
    "interaction_cst": COLLECTION | NONE,
    "early_stopping": FLAG | NONE,
    "n_iter_no_change": integer(1),
    "validation_fraction": Rule("a number between 0 and 1", lambda value: is_number(value) and 0 < value < 1),
    "metrics": Rule(
        "a list or tuple of at least one metric", lambda value: isinstance(value, list | tuple) and len(value) > 0
    ),
    "warm_start": FLAG,
    "callbacks": Rule(
        "a list or tuple of functions", lambda value: isinstance(value, list | tuple) and all(map(callable, value))
    ),
    "checkpoint": Rule("a path", lambda value: isinstance(value, str | os.PathLike)) | NONE,
    "device": Rule(
        "'auto', 'cpu', 'cuda' or 'cuda:<number>'",
        lambda value: isinstance(value, str) and re.fullmatch(r"auto|cpu|cuda(:[0-9]{1,4})?", value) is not None,
    ),
    "kernels": one_of("auto", "tuned", "portable"),
    "n_jobs": integer(1, 1024) | integer(-1024, -1) | NONE,
    "random_state": integer(0, 2**32 - 1)
    | Rule("a RandomState", lambda value: isinstance(value, np.random.RandomState))
    | NONE,
    "verbose": FLAG | integer(0, 1) | AUTO,
}


def draw_seed(random_state: Any) -> int:
    return int(
        random_state if isinstance(random_state, Integral) else check_random_state(random_state).randint(2**31 - 1)
    )


def check_parameters(estimator: BoostingParameters, **more_rules: Rule) -> None:
    for name, rule in (RULES | more_rules).items():
        rule.check(name, getattr(estimator, name))
