"""From raw scores to predictions."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

from array_api_compat import array_namespace

from gpuboost.array_types import Array
from gpuboost.exact.expression import Program, Value, run_in_blocks, trace, variable, where
from gpuboost.exact.functions import exp

Formula = Callable[[Value], Value | tuple[Value, ...]]


def sigmoid_pair(score: Value) -> tuple[Value, Value]:
    """The probabilities of no and yes. Neither is 1 minus the other, which would lose a small one."""
    odds = exp(-abs(score))
    likely = 1 / (odds + 1)
    unlikely = odds * likely
    return where(score > 0, unlikely, likely), where(score > 0, likely, unlikely)


INVERSE_LINKS: dict[str, Callable[[Value], Value]] = {"log": exp, "logit": lambda score: sigmoid_pair(score)[1]}
LINKS = ("identity", *INVERSE_LINKS)  # what `Loss.link` may be


@cache
def _trace_on_floats(formula: Formula) -> Program:
    results = formula(variable("x", "float64"))
    return trace(results if isinstance(results, tuple) else [results])


def apply(formula: Formula, values: Array) -> Array:
    """A float64 formula on an array. Several results are joined along the last axis."""
    results = run_in_blocks(_trace_on_floats(formula), {"x": values})
    return results[0] if len(results) == 1 else array_namespace(values).concat(results, axis=-1)


def softmax(scores: Array) -> Array:
    terms = apply(exp, scores - array_namespace(scores).max(scores, axis=1, keepdims=True))
    total = terms[:, :1]
    for output in range(1, scores.shape[1]):  # A library's sum has its own order.
        total = total + terms[:, output : output + 1]
    return terms / total


@dataclass(frozen=True)
class Link:
    """All that turns raw scores into predictions. It holds no code, so a model file can hold it."""

    name: str = "identity"  # as `Loss.link`: a score is the prediction itself, its "log" or its "logit"
    gives_classes: bool = False  # The predictions are probabilities of classes: two for one output, else one for each.
    score_factor: float = 1.0  # The log-odds of two classes are this times the score.
    sorts_outputs: bool = (
        False  # The outputs are quantiles. Sorting keeps them from crossing, and never raises the loss.
    )

    def predictions(self, scores: Array) -> Array:
        """From float64 scores as [row, output], on their device."""
        if self.gives_classes and scores.shape[1] == 1:
            return apply(sigmoid_pair, scores * self.score_factor)
        if self.gives_classes:
            return softmax(scores)
        if self.sorts_outputs:
            return array_namespace(scores).sort(scores + 0.0, axis=1)  # Adding zero removes the sign of a zero.
        return scores if self.name == "identity" else apply(INVERSE_LINKS[self.name], scores)
