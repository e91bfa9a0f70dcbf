"""What training returns."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from gpuboost.array_types import HostArray
from gpuboost.model.model import Model

History = dict[str, dict[str, HostArray]]  # {part: {metric: [round]}}


# Where a parameter's value came from.
GIVEN = "given"
SEARCHED = "searched"
AUTOMATIC = "automatic"
DEFAULT = "default"


class FitRecord(NamedTuple):
    """What `summary()` tells of a fit beyond its result. Pickles name this class too."""

    version: str = ""  # of the gpuboost that fitted it
    row_counts: tuple[int, ...] = ()  # the training rows that counted, and then any validation rows
    origins: Mapping[str, str] = {}  # by parameter
    class_weight: Any = None
    n_candidates: int = 0  # of a search
    n_folds: int = 0


@dataclass(frozen=True, eq=False)
class FitResult:
    """A model, and the record of the fit that made it.

    Pickles of estimators name this class, so it keeps its name and module, and a new field needs a default.
    """

    model: Model
    history: History  # of every round that was run, also those that early stopping dropped
    parameters: dict[str, Any]  # the fields of `Parameters`
    device: str
    kernels: str  # the kernel set's name
    members: tuple[dict[str, Any], ...] = ()  # of a combined model: each one's "weight" and "parameters"
    best_score: float | None = None  # the first metric on held-out rows, with the sign by which higher is better
    out_of_bag_score: float | None = None  # of a forest
    out_of_bag_predictions: HostArray | None = None  # A file does not keep them, since it keeps no rows.
    record: FitRecord | None = None  # A file of format 1 has none.
