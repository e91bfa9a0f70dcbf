"""Losses for numeric targets."""

import numpy as np

from gpuboost.exact import HostArray
from gpuboost.exact.expression import Value, lift
from gpuboost.exact.sums import fixed_point_sum
from gpuboost.losses.base import Loss, Row, total_weight


def residual(row: Row) -> Value:
    """Taken before narrowing, so that a large offset costs no precision."""
    return (row.score - row.target).astype("float32")


class SquaredError(Loss):
    name = "squared_error"
    constant_hessian = True
    scales_with_target = True

    def value(self, row: Row) -> Value:
        return residual(row) * residual(row)

    def derivatives(self, row: Row) -> tuple[Value, Value]:
        return residual(row), lift(1, "float32")

    def intercept(self, target: HostArray, weight: HostArray | None) -> HostArray:
        total = fixed_point_sum(target if weight is None else target * weight)
        return np.array([float(total / total_weight(weight, len(target)))])
