"""`Task`: what a fit does differently for each kind of target. Each estimator's module has its subclass."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.communicator import Communicator
from gpuboost.data.batches import Batch
from gpuboost.data.checks import as_column
from gpuboost.data.dataset import Dataset
from gpuboost.engine.metrics import Metric, ScoredRows, ScoreMetric
from gpuboost.engine.training_data import Objective
from gpuboost.estimators.rules import Rule
from gpuboost.kernels.arrays import to_host
from gpuboost.model.model import Model
from gpuboost.model.rows import squeeze


class Task(ABC):
    name: ClassVar[str]  # as `Model.task`
    loss_rule: ClassVar[Rule]
    named_metrics: ClassVar[Mapping[str, Metric]]

    def read_target(self, batch: Batch, n_rows: int, suffix: str) -> HostArray:
        """A batch's target on the host, with its shape checked. `suffix` is that of the argument's name."""
        return as_column(batch.target, f"y{suffix}", n_rows)

    @abstractmethod
    def choose_objective(self, target: HostArray, communicator: Communicator) -> Objective:
        """The loss and the classes, given this worker's training targets as `read_target` gave them."""

    @abstractmethod
    def continue_objective(self, model: Model) -> Objective:
        """The same for a warm start, with the model's classes and outputs."""

    def encode_target(self, target: HostArray, objective: Objective, name: str) -> HostArray:
        """The targets as the numbers that the loss takes."""
        return target

    def weigh(self, parts: Sequence[Dataset], objective: Objective) -> Sequence[Dataset]:
        """The training data and any validation data, with their final weights."""
        return parts

    # These three say how rows may be held out. Each takes the encoded targets.

    def strata(self, target: HostArray) -> HostArray:
        """[row]: values of which the held-out rows should have a fair sample."""
        return np.atleast_2d(target.T)[0]

    def kinds(self, target: HostArray) -> HostArray:
        """[row, column] of small whole numbers. The training rows need each value of each column.

        A loss with a log link cannot start without a target above zero.
        """
        return np.atleast_2d(target.T).T > 0

    def split_queries(self, target: HostArray) -> tuple[HostArray, HostArray | None]:
        """What is to be predicted of each row, and any query that the row must stay with."""
        return target, None

    def find_metric(self, name: Any) -> Metric:
        if not isinstance(name, str) or name not in self.named_metrics:
            raise ValueError(f"metrics must be among {list(self.named_metrics)} or functions, not {name!r}.")
        return self.named_metrics[name]

    def make_metrics(self, given: Sequence[Any], objective: Objective) -> list[Metric]:
        """From the parameter `metrics`. A name that is given twice counts once."""
        by_name: dict[str, Metric] = {}
        for metric in given:
            if not callable(metric):
                by_name[str(metric)] = self.find_metric(metric)
                continue
            name = name_of_function(metric)
            if name in by_name or name in self.named_metrics:
                name = f"{name}_{len(by_name)}"
            by_name[name] = ScoreMetric(name, partial(call_metric_function, metric, objective))
        return list(by_name.values())


def name_of_function(function: Callable[..., float]) -> str:
    return getattr(function, "__name__", type(function).__name__)


def call_metric_function(function: Callable[..., float], objective: Objective, scored: ScoredRows) -> float:
    """Call a user's metric with NumPy arrays: the targets as they were given, and the predictions."""
    predictions = to_host(squeeze(objective.loss.prediction_link().predictions(scored.scores)))
    if len(objective.class_labels) == 2:
        predictions = predictions[:, 1]
    if objective.classes is None:
        target = scored.rows.target.copy()  # The function may change its arguments.
    else:
        target = objective.classes[scored.rows.target]
    with scored.kernels.paused():
        return float(function(target, predictions))
