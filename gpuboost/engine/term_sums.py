"""From the gradient kernel's sums of terms to the metrics that are made of them.

A round has a sum for each term, over all outputs together. If a metric needs the outputs apart, each output has a
group of such sums.
"""

from collections.abc import Sequence

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.engine.metrics import FinishSums, MeanMetric, Metric, OutputMetric, SummedRows, list_terms
from gpuboost.engine.training_data import TrainingData
from gpuboost.exact.sums import N_BUCKETS, bucket_totals


class TermSums:
    """What one booster needs to read its sums, for the parts that it measures."""

    def __init__(self, data: TrainingData, metrics: Sequence[Metric], parts: Sequence[int]) -> None:
        loss = data.loss
        self.loss = loss
        self.target_shift = data.target_shift
        self.terms = list_terms(metrics)
        output_metrics = [metric for metric in metrics if isinstance(metric, OutputMetric)]
        self.n_groups = loss.n_outputs if output_metrics else 1

        self.total_weights: dict[int, float] = {}
        self.finishers: dict[tuple[int, str], FinishSums] = {}  # by the part, and the metric's name
        for part in parts:
            targets = data.targets_of(part)
            self.total_weights[part] = targets.weight_of_terms(loss.n_terms)
            summed = SummedRows(loss, targets, data.objective.classes, data.target_shift)
            self.finishers |= {(part, metric.name): metric.prepare(summed) for metric in output_metrics}

    @property
    def sums_per_tree(self) -> int:
        """The sums that a part needs for each further output."""
        return len(self.terms) if self.n_groups > 1 else 0

    def measure(self, metric: MeanMetric | OutputMetric, part: int, buckets: HostArray) -> HostArray:
        """[round]: the metric without its factor, from a part's buckets as [round, sum, bucket]."""
        n_rounds = len(buckets)
        by_term = buckets.reshape(n_rounds, self.n_groups, len(self.terms), N_BUCKETS).swapaxes(1, 2)
        own_buckets = by_term[:, [self.terms.index(term) for term in metric.terms]]  # [round, term, group, bucket]
        if isinstance(metric, MeanMetric):
            means = bucket_totals(own_buckets.sum(axis=(1, 2))) / self.total_weights[part]
            return metric.finish(means, self.loss, self.target_shift)
        sums = bucket_totals(own_buckets.reshape(-1, N_BUCKETS)).reshape(own_buckets.shape[:-1])
        return np.array([self.finishers[part, metric.name](own_sums) for own_sums in sums])
