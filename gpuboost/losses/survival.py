"""Cox's partial likelihood with Breslow's treatment of ties, and Harrell's concordance index."""

import math

import numpy as np
from array_api_compat import array_namespace

from gpuboost.array_types import Array, HostArray
from gpuboost.data.targets import Targets
from gpuboost.exact.functions import exp, log
from gpuboost.exact.sums import fixed_point_sum, running_sums
from gpuboost.kernels.protocol import Kernels
from gpuboost.losses.links import apply
from gpuboost.losses.listwise import ListLoss

WIDEST_SPREAD = 200.0  # of scores below the highest; further down, squares of the risk sums would underflow


class RiskSets:
    """Rows in the order of time."""

    def __init__(self, rows: Targets, kernels: Kernels) -> None:
        order = np.argsort(rows.target[:, 0], kind="stable")
        (self.time, event), weight = (
            rows.target[order].T,
            np.ones(len(order)) if rows.weight is None else rows.weight[order],
        )
        self.is_event, self.load = event > 0, kernels.load
        self.order, self.rank = kernels.load(order), kernels.load(np.argsort(order))
        self.weight, self.events = kernels.load(weight.astype(np.float64)), kernels.load(event * weight)
        self.total_events = float(fixed_point_sum(event * weight))
        self.first_tied = kernels.load(np.searchsorted(self.time, self.time, side="left"))
        self.last_tied = kernels.load(np.searchsorted(self.time, self.time, side="right") - 1)

    def risks(self, scores: Array) -> tuple[Array, Array, Array]:
        """In the order of time: the scores less their highest, the weighted risks, and the sums of those at risk."""
        xp = array_namespace(scores)
        scores = xp.take(scores, self.order) - xp.max(scores)
        scores = xp.where(scores < -WIDEST_SPREAD, -WIDEST_SPREAD, scores)
        risk = apply(exp, scores) * self.weight
        return scores, risk, xp.take(xp.flip(running_sums(xp.flip(risk))), self.first_tied)

    def up_to_own_time(self, values: Array) -> Array:
        return array_namespace(values).take(running_sums(values), self.last_tied)

    def derivatives(self, scores: Array) -> tuple[Array, Array]:
        xp, (_, risk, at_risk) = array_namespace(scores), self.risks(scores)
        hazard = self.events / at_risk
        expected = risk * self.up_to_own_time(hazard)
        hessian = expected - risk * risk * self.up_to_own_time(hazard / at_risk)
        return xp.take(expected - self.events, self.rank), xp.take(hessian, self.rank)

    def loss(self, scores: Array) -> float:
        """The negative log partial likelihood for each event. Weights count relative to their mean."""
        scores, _, at_risk = self.risks(scores)
        relative = at_risk * (scores.shape[0] / float(fixed_point_sum(self.weight)))
        total = float(fixed_point_sum(self.events * (apply(log, relative) - scores)))
        return total / self.total_events if self.total_events else math.nan

    def baseline(self, scores: HostArray) -> tuple[HostArray, HostArray]:
        """The event times, and the logarithm of Breslow's cumulative hazard at a score of zero. On the host."""
        hazard = self.up_to_own_time(self.events / self.risks(scores)[2])[self.is_event]
        times, firsts = np.unique(self.time[self.is_event], return_index=True)
        return times, (apply(log, hazard[firsts]) if len(times) else times) - scores.max()

    def concordance(self, scores: Array) -> float:
        """Of the pairs whose first event is known, the share in which that row scores higher; ties count half.

        A pair is counted at the highest bit in which its places in time differ, so each bit takes one sort.
        """
        xp, n_rows = array_namespace(scores), scores.shape[0]
        scores = xp.take(scores, self.order)
        risk_rank = xp.searchsorted(xp.sort(scores), scores)
        _, places = np.unique(2 * np.searchsorted(self.time, self.time) + ~self.is_event, return_inverse=True)
        place, is_event, halves, pairs = self.load(places), self.load(self.is_event), 0, 0
        for bit in range(int(places.max()).bit_length()):
            is_later, group = (place >> bit) & 1 == 1, (place >> (bit + 1)) * n_rows
            later, is_first = xp.sort((group + risk_rank)[is_later]), is_event & ~is_later
            start, own = xp.searchsorted(later, group[is_first]), (group + risk_rank)[is_first]
            halves += int(xp.sum(xp.searchsorted(later, own) + xp.searchsorted(later, own + 1) - 2 * start))
            pairs += int(xp.sum(xp.searchsorted(later, group[is_first] + n_rows) - start))
        return halves / (2 * pairs) if pairs else math.nan


class Cox(ListLoss):
    """Targets are (time, event)."""

    name = "cox"

    def statistic_target(self, rows: Targets, copy: int) -> HostArray:
        return rows.target[:, 1]

    def arrange(self, rows: Targets, kernels: Kernels) -> RiskSets:
        return RiskSets(rows, kernels)
