"""The formulas that turn raw scores into predictions, as array code. That serves every library, and defines them."""

from collections.abc import Callable
from functools import cache
from typing import Protocol

from array_api_compat import array_namespace

from gpuboost.array_types import Array
from gpuboost.exact.functions import exp
from gpuboost.exact.interpreter import run_in_blocks
from gpuboost.exact.program import Program, trace
from gpuboost.exact.values import Value, variable

Formula = Callable[[Value], Value | tuple[Value, ...]]


class Formulas(Protocol):
    """Whatever computes these, on the device that holds the array. Every kernel set does."""

    def apply(self, formula: Formula, values: Array) -> Array:
        """A traced formula of one argument, on each float64 value. Several results are joined along the last axis."""

    def softmax(self, scores: Array) -> Array:
        """Probabilities as [row, class], from float64 scores of that shape."""


@cache
def trace_formula(formula: Formula) -> Program:
    results = formula(variable("x", "float64"))
    if isinstance(results, Value):
        return trace([results])
    return trace(results)


def sum_classes(terms: Array) -> Array:
    """From [row, class] to [row, 1]. They are added first to last, since each library's `sum` has its own order."""
    total = terms[:, :1]
    for output in range(1, terms.shape[1]):
        total = total + terms[:, output : output + 1]
    return total


class ArrayFormulas:
    def apply(self, formula: Formula, values: Array) -> Array:
        results = run_in_blocks(trace_formula(formula), {"x": values})
        if len(results) == 1:
            return results[0]
        return array_namespace(values).concat(results, axis=-1)

    def softmax(self, scores: Array) -> Array:
        xp = array_namespace(scores)
        terms = self.apply(exp, scores - xp.max(scores, axis=1, keepdims=True))
        return terms / sum_classes(terms)


ARRAY_FORMULAS = ArrayFormulas()
