"""From raw scores to predictions.

A raw score is the intercept plus the trees' leaves. The inverse of the loss's link turns it into a mean or a
probability. The functions here use the traced `exp`, so that predictions too are the same on every device.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

from array_api_compat import array_namespace

from gpuboost.array_types import Array
from gpuboost.exact.functions import exp
from gpuboost.exact.interpreter import run_in_blocks
from gpuboost.exact.program import Program, trace
from gpuboost.exact.values import Value, variable, where

Formula = Callable[[Value], Value | tuple[Value, ...]]


def sigmoid_pair(log_odds: Value) -> tuple[Value, Value]:
    """The probabilities of no and of yes: 1 / (1 + exp(log_odds)) and 1 / (1 + exp(−log_odds)).

    Neither is computed as 1 minus the other, which would round a small one to zero.
    """
    odds_of_unlikely = exp(-abs(log_odds))
    likely = 1 / (odds_of_unlikely + 1)
    unlikely = odds_of_unlikely * likely
    is_yes_likely = log_odds > 0
    no = where(is_yes_likely, unlikely, likely)
    yes = where(is_yes_likely, likely, unlikely)
    return no, yes


def sigmoid(log_odds: Value) -> Value:
    _, yes = sigmoid_pair(log_odds)
    return yes


INVERSE_LINKS: dict[str, Callable[[Value], Value]] = {"log": exp, "logit": sigmoid}
LINKS = ("identity", *INVERSE_LINKS)  # what `Loss.link` may be


@cache
def _trace_formula(formula: Formula) -> Program:
    results = formula(variable("x", "float64"))
    if isinstance(results, Value):
        return trace([results])
    return trace(results)


def apply(formula: Formula, values: Array) -> Array:
    """A traced formula of one argument, on each float64 value of an array of any library.

    If the formula has several results, they are joined along the last axis.
    """
    results = run_in_blocks(_trace_formula(formula), {"x": values})
    if len(results) == 1:
        return results[0]
    return array_namespace(values).concat(results, axis=-1)


def softmax(scores: Array) -> Array:
    """Probabilities as [row, class], from float64 scores of that shape."""
    xp = array_namespace(scores)
    terms = apply(exp, scores - xp.max(scores, axis=1, keepdims=True))
    # The classes are added from first to last, since each library's `sum` has an order of its own.
    sum_exp = terms[:, :1]
    for output in range(1, scores.shape[1]):
        sum_exp = sum_exp + terms[:, output : output + 1]
    return terms / sum_exp


@dataclass(frozen=True)
class Link:
    """All that turns raw scores into predictions. It holds no code, so a model file can hold it."""

    # As `Loss.link`: a score is the prediction itself ("identity"), its "log" or its "logit".
    name: str = "identity"
    # The predictions are probabilities of classes: of two classes for one output, and else of one for each output.
    gives_classes: bool = False
    # The log-odds of two classes are this times the score.
    score_factor: float = 1.0
    # The outputs are quantiles at rising levels. Sorting keeps them from crossing, and never raises the loss.
    sorts_outputs: bool = False

    def predictions(self, scores: Array) -> Array:
        """From float64 scores as [row, output] to [row, output] or [row, class], on the same device."""
        if self.gives_classes:
            if scores.shape[1] == 1:
                return apply(sigmoid_pair, scores * self.score_factor)
            return softmax(scores)
        if self.sorts_outputs:
            # Adding zero turns −0.0 into 0.0. The two are equal, so libraries could sort them either way.
            return array_namespace(scores).sort(scores + 0.0, axis=1)
        if self.name == "identity":
            return scores
        return apply(INVERSE_LINKS[self.name], scores)
