"""`Task`: what a fit does differently for each kind of target. Each estimator's module has its subclass."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.communicator import Communicator
from gpuboost.data.batches import Batch
from gpuboost.data.checks import as_column, check_weights
from gpuboost.data.dataset import Dataset
from gpuboost.data.targets import Targets
from gpuboost.engine.evidence import Evidence
from gpuboost.engine.matching import FoldScores
from gpuboost.engine.metric_functions import MetricFunction
from gpuboost.engine.metric_names import find_spelling
from gpuboost.engine.metrics import Metric, ScoreMetric
from gpuboost.engine.training_data import Objective
from gpuboost.estimators.rules import Rule, as_list
from gpuboost.losses import Loss
from gpuboost.model.model import Model

LOSS_OBJECT = Rule("a gpuboost.losses.Loss object", lambda value: isinstance(value, Loss))


class Task(ABC):
    name: ClassVar[str]  # as `Model.task`
    loss_rule: ClassVar[Rule]
    named_metrics: ClassVar[Mapping[str, Metric]]
    takes_scorer_names: ClassVar[bool] = True  # scikit-learn has named scorers for this kind of target.

    def evidence(self, trial: Sequence[FoldScores] = (), has_unseen_validation: bool = False) -> Evidence | None:
        """What calibrates a model, or None if this kind of model has no intervals."""
        return None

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

    def list_spellings(self) -> Mapping[str, Metric]:
        """Our metrics that scikit-learn has under other names than those of `named_metrics`."""
        return {}

    def find_metric(self, name: Any) -> Metric:
        if isinstance(name, str) and name in self.named_metrics:
            return self.named_metrics[name]
        if self.takes_scorer_names and isinstance(name, str):
            metric = find_spelling(name, {**self.named_metrics, **self.list_spellings()})
            if metric is not None:
                return metric
        others = "the names of scikit-learn's scorers, scorers" if self.takes_scorer_names else "scorers"
        raise ValueError(f"metrics must be among {list(self.named_metrics)}, {others} or functions, not {name!r}.")

    def make_metrics(self, given: Any, objective: Objective, deciding_rows: Targets | None) -> list[Metric]:
        """From the parameter `metrics`. A name that is given twice counts once.

        `deciding_rows` are targets like those on which the first metric chooses a round, or None if it chooses none.
        """
        given_names = [metric for metric in as_list(given) if not callable(metric)]
        by_name: dict[str, Metric] = {}
        for metric in as_list(given):
            if not callable(metric):
                by_name[str(metric)] = self.find_metric(metric)
                continue
            function = MetricFunction(metric)
            name = function.name
            if name in by_name or name in given_names:
                name = f"{name}_{len(by_name)}"
            higher_is_better = function.is_scorer
            is_first = not by_name
            has_direction = function.is_scorer
            if is_first and deciding_rows is not None and not function.is_scorer:
                higher_is_better = function.prefers_higher(objective, deciding_rows)
                has_direction = True
            by_name[name] = ScoreMetric(name, function, higher_is_better, has_direction=has_direction)
        return list(by_name.values())


def rows_to_score(target: HostArray, sample_weight: Any) -> Targets:
    """Targets as `read_target` gave them, with the weights that `score` was given."""
    weight = check_weights(sample_weight, "sample_weight", len(target))
    if weight is None:
        return Targets(target, None)
    if not weight.any():
        raise ValueError("sample_weight must not be zero for all rows.")
    return Targets(target, weight / weight.max())
