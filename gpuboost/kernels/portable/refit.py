"""Each leaf's exact quantile of residuals."""

import numpy as np
from array_api_compat import array_namespace

from gpuboost.array_types import Array, HostArray
from gpuboost.kernels.arrays import convert_like, to_host
from gpuboost.kernels.portable.scatter import sum_by_key


def leaf_quantiles(
    leaf: Array, residuals: Array, weights: Array, n_nodes: int, level: float, delta: float
) -> HostArray:
    """By node: the least residual with a share `level` of the whole weights at or below it; 0 without rows.

    With a `delta`, Friedman's step for the Huber loss is added: the mean deviation, clipped at ±delta.
    """
    xp = array_namespace(leaf)
    totals = to_host(sum_by_key(leaf, [weights], n_nodes)[0])
    if not totals.any():
        return np.zeros(n_nodes)
    order = xp.argsort(residuals, stable=False)
    order = xp.take(order, xp.argsort(xp.take(leaf, order), stable=True))
    running = xp.cumulative_sum(xp.astype(xp.take(weights, order), xp.int64))
    wanted = np.cumsum(totals) - totals + np.ceil(level * totals).astype(np.int64)
    quantiles = xp.take(residuals, xp.take(order, xp.searchsorted(running, convert_like(wanted, leaf)))) + 0.0
    if not delta:
        return np.where(totals > 0, to_host(quantiles), 0)
    shares = (residuals - xp.take(quantiles, leaf)) / convert_like(np.array(delta), leaf)
    shares = xp.where(shares > 1, 1.0, xp.where(shares < -1, -1.0, shares))
    pulls = to_host(sum_by_key(leaf, [xp.round(shares * weights)], n_nodes)[0])
    return np.where(totals > 0, to_host(quantiles) + pulls / np.maximum(totals, 1) * delta, 0)
