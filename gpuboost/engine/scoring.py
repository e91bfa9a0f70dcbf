"""The metrics of models that no booster has grown, such as a weighted sum of several.

The kernels find the raw scores. All else runs on the host, in one written order, and so is equal on every kernel set.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.engine.metrics import MeanMetric, Metric, OutputMetric, ScoredRows, ScoreMetric, SummedRows, Term
from gpuboost.engine.training_data import TRAIN, TrainingData
from gpuboost.exact.interpreter import run_in_blocks
from gpuboost.exact.program import trace
from gpuboost.kernels.arrays import to_host
from gpuboost.kernels.loading import numpy_kernels
from gpuboost.kernels.portable.gradients import couple_outputs
from gpuboost.losses.base import ROW
from gpuboost.model.forest import Forest

BLOCK_CELLS = 1 << 18  # the scores that a history holds at once, unless one round has more


def pairwise_sums(terms: HostArray) -> HostArray:
    """[model]: the sums of float64 terms as [model, row]. A library's sum would have an order of its own."""
    while terms.shape[1] > 1:
        half, is_odd = divmod(terms.shape[1], 2)
        sums = terms[:, :half] + terms[:, half : 2 * half]
        if is_odd:
            sums[:, 0] += terms[:, -1]
        terms = sums
    return terms[:, 0]


class Scorer:
    """Measures models on the training or the validation rows of a pointwise loss, as a booster would.

    It keeps no bins, so it may outlive its `TrainingData` at little cost. Scores are in the user's units.
    """

    def __init__(self, data: TrainingData, part: int) -> None:
        self.kernels = data.kernels
        self.loss = data.loss
        self.classes = data.objective.classes
        self.dataset = data.encoded_parts[part]
        self.scaled_targets = data.targets_of(part)
        self.target_shift = data.target_shift
        self.score_scale = data.score_scale
        self.weight_of_terms = self.scaled_targets.weight_of_terms(self.loss.n_terms)
        self.loss_parameters = data.loss.row_parameters(data.targets_of(TRAIN), data.target_shift)

    def raw_scores(self, forest: Forest) -> HostArray:
        """[output, row], with the offset."""
        offset = self.dataset.targets.offset
        if offset is None:
            offset = np.zeros(self.dataset.n_rows)
        start = forest.intercept[:, None] + self.loss.prediction_link().offset_by_output(offset, forest.n_outputs).T
        if forest.n_rounds == 0:
            return start
        (leaf_sums,) = self.sum_leaves(forest, np.arange(forest.n_rounds)[None, :])
        return start + leaf_sums

    def sum_leaves(self, forest: Forest, stretches: HostArray) -> HostArray:
        """[stretch, output, row]: what some rounds add to the scores. `stretches` has their numbers as [stretch, i]."""
        # This is one prediction, in which each stretch has outputs of its own.
        trees = (stretches.T[:, :, None] * forest.n_outputs + np.arange(forest.n_outputs)).ravel()
        start = np.zeros((1, len(stretches) * forest.n_outputs))
        sums = np.empty((start.size, self.dataset.n_rows))
        for rows, matrix in self.dataset.matrices_with_rows():
            packed = forest.packed(matrix.dtype)
            reordered = packed._replace(roots=packed.roots[trees], depths=packed.depths[trees])
            sums[:, rows] = to_host(self.kernels.predict(matrix, reordered, start)).T
        return sums.reshape(len(stretches), forest.n_outputs, -1)

    def history(self, forest: Forest, metrics: Sequence[Metric], stride: int) -> dict[str, HostArray]:
        """By metric, as [round]: its value after the last round and every `stride`-th before it, and else NaN."""
        n_leading = forest.n_rounds % stride
        stretches = np.arange(n_leading, forest.n_rounds).reshape(-1, stride)
        scores = self.raw_scores(forest.rounds(0, n_leading))
        history = {metric.name: np.full(forest.n_rounds, np.nan) for metric in metrics}
        block_size = max(BLOCK_CELLS // scores.size, 1)
        for first in range(0, len(stretches), block_size):
            block = stretches[first : first + block_size]
            staged_scores = self.sum_leaves(forest, block)
            for stage in staged_scores:
                stage += scores
                scores = stage
            for metric in metrics:
                history[metric.name][block[:, -1]] = self.measure(metric, staged_scores)
        return history

    def measure(self, metric: Metric, scores: HostArray) -> HostArray:
        """[model]: the metric of raw scores as [model, output, row]."""
        if isinstance(metric, ScoreMetric):
            with self.kernels.paused():
                return metric.factor * np.array([metric.compute(self.scored(own_scores.T)) for own_scores in scores])
        shifts, origins = self.score_scale
        with np.errstate(over="ignore", invalid="ignore"):
            scaled_scores = np.ldexp(scores + origins[:, None], shifts[:, None])
            if isinstance(metric, OutputMetric):
                return metric.factor * self.measure_outputs(metric, scaled_scores)
            return metric.factor * metric.finish(self.mean_terms(metric, scaled_scores), self.loss, self.target_shift)

    def scored(self, scores: HostArray) -> ScoredRows:
        given = self.dataset.targets
        targets = self.scaled_targets._replace(target=given.target, offset=None)
        return ScoredRows(self.loss, scores.copy(), targets, None, numpy_kernels(), self.classes, given.weight)

    def terms_by_output(self, term: Term, scaled_scores: HostArray) -> Iterator[HostArray]:
        """Each output's terms as [model, row], in float64 and without the rows' weights. A missing target has 0."""
        _, n_outputs, _ = scaled_scores.shape
        scores_by_output = [scaled_scores[:, output] for output in range(n_outputs)]
        unweighted = self.scaled_targets._replace(weight=None)
        coupling = self.loss.coupling(ROW)
        coupled_inputs = {} if coupling is None else couple_outputs(scores_by_output, trace([coupling]))
        program = trace([term(self.loss, ROW)])
        for output, scores in enumerate(scores_by_output):
            rows = unweighted.rows_with(output)
            own = unweighted.of_column(output)
            inputs = {
                "score": scores[:, rows],
                "other_score": scores_by_output[(output + 1) % n_outputs][:, rows],
                "target": own.target[None],
                "output": np.full((1, 1), float(output)),
                "parameter": np.full((1, 1), self.loss_parameters[output]),
            }
            terms = np.zeros(scores.shape)
            if own.n_rows:
                terms[:, rows] = run_in_blocks(program, inputs | coupled_inputs)[0]
            if own.weight is not None:
                terms[:, rows] *= own.weight
            yield terms

    def measure_outputs(self, metric: OutputMetric, scaled_scores: HostArray) -> HostArray:
        """[model]: the metric without its factor."""
        n_models, n_outputs, _ = scaled_scores.shape
        weight = 1.0 if self.scaled_targets.weight is None else self.scaled_targets.weight
        sums = np.empty((n_models, len(metric.terms), n_outputs))
        for index, term in enumerate(metric.terms):
            for output, terms in enumerate(self.terms_by_output(term, scaled_scores)):
                sums[:, index, output] = pairwise_sums(terms * weight)
        finish = metric.prepare(SummedRows(self.loss, self.scaled_targets, self.classes, self.target_shift))
        return np.array([finish(own_sums) for own_sums in sums])

    def mean_terms(self, metric: MeanMetric, scaled_scores: HostArray) -> HostArray:
        """[model]: the weighted mean of the metric's terms."""
        n_models, _, n_rows = scaled_scores.shape
        terms = np.zeros((n_models, n_rows))
        for own_terms in self.terms_by_output(metric.term, scaled_scores):
            terms += own_terms
        if self.scaled_targets.weight is not None:
            terms *= self.scaled_targets.weight
        return pairwise_sums(terms) / self.weight_of_terms
