"""Sums and differences of two numeric columns. A split on one cuts across both columns, as no split on a column can."""

import ctypes
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from array_api_compat import array_namespace

from gpuboost.array_types import Array
from gpuboost.kernels.arrays import SMALLEST_FLOAT32, flush


class Term(NamedTuple):
    """A column's part in a sum: (value − centre) × factor."""

    column: int
    centre: float
    factor: float  # It gives the columns equal spreads, and is negative for the second column of a difference.
    quantiles: tuple[float, ...]  # evenly spaced ones of the training rows, over which partial dependence averages

    def scale(self, values: Array) -> Array:
        xp = array_namespace(values)
        return (xp.astype(flush(values), xp.float64) - self.centre) * self.factor


@dataclass(frozen=True)
class SumFeature:
    terms: tuple[Term, Term]  # by rising column

    @property
    def columns(self) -> tuple[int, ...]:
        return tuple(term.column for term in self.terms)

    @property
    def is_difference(self) -> bool:
        return self.terms[1].factor < 0

    def compute(self, first: Array, second: Array) -> Array:
        """The float32 feature, from its two columns' values in any precision. It is missing if either of them is."""
        xp = array_namespace(first)
        with np.errstate(over="ignore", invalid="ignore"):
            total = self.terms[0].scale(first) + self.terms[1].scale(second)
            return flush(xp.astype(total, xp.float32))

    def compute_one(self, first: float, second: float) -> float:
        """The same for one row, from values that have been flushed."""
        first_term, second_term = self.terms
        total = (first - first_term.centre) * first_term.factor + (second - second_term.centre) * second_term.factor
        narrowed = ctypes.c_float(total).value
        return 0.0 if abs(narrowed) < SMALLEST_FLOAT32 else narrowed

    def defining_bytes(self) -> bytes:
        """What a model's fingerprint takes of it."""
        return np.array([[term.centre, term.factor] for term in self.terms], "<f8").tobytes()
