"""What a loss provides."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from fractions import Fraction
from functools import cache
from typing import NamedTuple

from array_api_compat import array_namespace, is_numpy_array, size

from gpuboost.exact import Array, HostArray
from gpuboost.exact.expression import Program, Value, run, trace, variable
from gpuboost.exact.sums import fixed_point_sum
from gpuboost.kernels.protocol import ROW_INPUTS, spans

Formula = Callable[[Value], Value | tuple[Value, ...]]
BLOCK_CELLS = 1 << 14  # whose temporaries stay in the CPU's cache


class Row(NamedTuple):
    """One output of one row; `ROW_INPUTS` explains the fields. The engine applies the weight."""

    score: Value
    target: Value
    weight: Value
    output: Value
    peak: Value
    top: Value
    total: Value


ROW = Row(**{name: variable(name, dtype) for name, dtype in ROW_INPUTS.items()})


class Loss(ABC):
    name: str
    n_outputs = 1
    constant_hessian = False
    scales_with_target = False  # the scores of 2y are twice those of y, and the loss four times

    @abstractmethod
    def value(self, row: Row) -> Value:
        """The loss as float32. A row's loss is the sum over its outputs."""

    @abstractmethod
    def derivatives(self, row: Row) -> tuple[Value, Value]:
        """The gradient and hessian by the score, as float32, up to a factor that they share."""

    @abstractmethod
    def intercept(self, target: HostArray, weight: HostArray | None) -> HostArray:
        """The best constant scores."""

    def coupling(self, row: Row) -> Value | None:
        """The term whose sum over outputs is `row.total`, if the outputs depend on each other."""
        return None

    def step_bound(self, learning_rate: float) -> float | None:
        """What `max_delta_step="auto"` stands for."""
        return None


@cache
def _trace_on_floats(formula: Formula) -> Program:
    results = formula(variable("x", "float64"))
    return trace(results if isinstance(results, tuple) else [results])


def apply(formula: Formula, values: Array) -> Array:
    """A float64 formula on an array. Several results are joined along the last axis."""
    xp, program = array_namespace(values), _trace_on_floats(formula)
    rows = BLOCK_CELLS * values.shape[0] // max(size(values), 1) if is_numpy_array(values) else values.shape[0]
    blocks = [xp.concat(run(program, {"x": values[part, ...]}), axis=-1) for part in spans(values.shape[0], rows)]
    return blocks[0] if len(blocks) == 1 else xp.concat(blocks)


def total_weight(weight: HostArray | None, n_rows: int) -> Fraction:
    return Fraction(n_rows) if weight is None else fixed_point_sum(weight.astype("float64"))
