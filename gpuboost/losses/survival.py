"""Cox's partial likelihood with Breslow's treatment of ties, and Harrell's concordance index.

Each row has a time, at which it either had its event or was censored. Its score is the logarithm of its hazard
relative to a baseline. The risk set of a time is the rows whose own time is no earlier. With the rows in the order of
time, every sum over a risk set or over earlier events is a running sum. A place is an index into that order.
"""

import math
from typing import NamedTuple

import numpy as np
from array_api_compat import array_namespace

from gpuboost.array_types import Array, HostArray
from gpuboost.data.targets import Targets
from gpuboost.exact.functions import exp, log
from gpuboost.exact.sums import fixed_point_sum, running_sums
from gpuboost.kernels.protocol import Kernels
from gpuboost.losses.links import apply
from gpuboost.losses.listwise import ListwiseLoss

# A score counts as at most this far below the highest. Further down, the squares of the risk sums would underflow.
WIDEST_SCORE_SPREAD = 200.0


class Risks(NamedTuple):
    """What the scores give, each as float64 [place]."""

    shifted_score: Array  # the score less the highest one, which leaves the likelihood as it is
    risk: Array  # the sample weight times exp(shifted_score)
    risk_set_sum: Array  # the sum of `risk` over the risk set of the place's time


class RiskSets:
    """Rows in the order of time, with the tables from which their derivatives and metrics are computed.

    Attributes
    ----------
    time, is_event : [place], on the host
        The rising times, and whether each is an event's.
    row_of_place, place_of_row : on the device
        The order and its inverse.
    weight, event_weight : [place], on the device
        The sample weight, and the same with zero for the censored rows.
    first_tied, last_tied : [place], on the device
        The first and the last place that have this place's time.
    """

    def __init__(self, rows: Targets, kernels: Kernels) -> None:
        order = np.argsort(rows.target[:, 0], kind="stable")
        time, event = rows.target[order].T
        weight = np.ones(rows.n_rows) if rows.weight is None else rows.weight[order]
        event_weight = event * weight

        self.kernels = kernels
        self.time = time
        self.is_event = event > 0
        self.total_event_weight = float(fixed_point_sum(event_weight))
        self.row_of_place = kernels.load(order)
        self.place_of_row = kernels.load(np.argsort(order))
        self.weight = kernels.load(weight.astype(np.float64))
        self.event_weight = kernels.load(event_weight)
        self.first_tied = kernels.load(np.searchsorted(time, time, side="left"))
        self.last_tied = kernels.load(np.searchsorted(time, time, side="right") - 1)

    def risks(self, scores: Array) -> Risks:
        """The risks and their sums, from scores as [row]."""
        xp = array_namespace(scores)
        shifted_score = xp.take(scores, self.row_of_place) - xp.max(scores)
        shifted_score = xp.where(shifted_score < -WIDEST_SCORE_SPREAD, -WIDEST_SCORE_SPREAD, shifted_score)
        risk = apply(exp, shifted_score) * self.weight
        return Risks(shifted_score, risk, self.sum_from_own_time(risk))

    def sum_from_own_time(self, values: Array) -> Array:
        """For each place, the sum of the values at all places whose time is the same or later."""
        xp = array_namespace(values)
        sums_to_end = xp.flip(running_sums(xp.flip(values)))
        return xp.take(sums_to_end, self.first_tied)

    def sum_to_own_time(self, values: Array) -> Array:
        """For each place, the sum of the values at all places whose time is the same or earlier."""
        xp = array_namespace(values)
        return xp.take(running_sums(values), self.last_tied)

    def derivatives(self, scores: Array) -> tuple[Array, Array]:
        """The gradients and hessians that `Cox` defines. All three arrays are float64 [row]."""
        xp = array_namespace(scores)
        _, risk, risk_set_sum = self.risks(scores)
        baseline_hazard = self.event_weight / risk_set_sum
        expected_events = risk * self.sum_to_own_time(baseline_hazard)
        hessians = expected_events - risk * risk * self.sum_to_own_time(baseline_hazard / risk_set_sum)
        gradients = expected_events - self.event_weight
        return xp.take(gradients, self.place_of_row), xp.take(hessians, self.place_of_row)

    def loss(self, scores: Array) -> float:
        """The negative log partial likelihood, as a weighted mean over the events. Without any, it is NaN."""
        if self.total_event_weight == 0:
            return math.nan
        shifted_score, _, risk_set_sum = self.risks(scores)
        # Weights count relative to their mean, since their unit would otherwise add a constant to the loss.
        inverse_mean_weight = scores.shape[0] / float(fixed_point_sum(self.weight))
        log_risk_set_sum = apply(log, risk_set_sum * inverse_mean_weight)
        total = float(fixed_point_sum(self.event_weight * (log_risk_set_sum - shifted_score)))
        return total / self.total_event_weight

    def baseline(self, scores: HostArray) -> tuple[HostArray, HostArray]:
        """The distinct event times, and the logarithm of Breslow's cumulative hazard at each, for a score of zero.

        The tables must be on the host.
        """
        baseline_hazard = self.event_weight / self.risks(scores).risk_set_sum
        cumulative_hazard = self.sum_to_own_time(baseline_hazard)[self.is_event]
        event_times, first_of_each_time = np.unique(self.time[self.is_event], return_index=True)
        if len(event_times) == 0:
            return event_times, np.empty(0)
        # The risks are relative to the highest score, so this is the hazard of a row with that score.
        log_hazard_at_highest_score = apply(log, cumulative_hazard[first_of_each_time])
        return event_times, log_hazard_at_highest_score - scores.max()

    def exit_ranks(self) -> HostArray:
        """When each place leaves the risk sets, as [place]: whole numbers from 0 without gaps, equal for ties.

        A row that is censored at the time of an event is known to have outlasted it, so it gets the higher number.
        """
        first_tied = np.searchsorted(self.time, self.time)
        is_censored = ~self.is_event
        _, exit_rank = np.unique(2 * first_tied + is_censored, return_inverse=True)
        return exit_rank

    def concordance(self, scores: Array) -> float:
        """Of the comparable pairs, the share in which the earlier row scores higher. Tied scores count half.

        A pair is comparable if the row with the lower exit rank had an event. Sample weights play no part, and without
        any such pair the result is NaN.

        The pairs are counted without being listed. Two different exit ranks agree down to some bit, at which the
        earlier has a 0 and the later a 1. So for each bit, the rows are grouped by their higher bits, and within each
        group the events with a 0 are compared with the rows with a 1. That meets every pair exactly once, at the cost
        of one sort for each bit.
        """
        xp = array_namespace(scores)
        n_rows = scores.shape[0]
        scores = xp.take(scores, self.row_of_place)
        score_rank = xp.searchsorted(xp.sort(scores), scores)  # It is below n_rows, and equal for tied scores.
        host_exit_rank = self.exit_ranks()
        exit_rank = self.kernels.load(host_exit_rank)
        is_event = self.kernels.load(self.is_event)

        n_pairs = 0
        n_half_wins = 0
        for bit in range(int(host_exit_rank.max()).bit_length()):
            is_later = ((exit_rank >> bit) & 1) == 1
            is_earlier_event = is_event & ~is_later
            # Each group owns a range of n_rows keys, so one sort orders the later rows by group and then by score.
            first_key_of_group = (exit_rank >> (bit + 1)) * n_rows
            key = first_key_of_group + score_rank
            later_keys = xp.sort(key[is_later])

            # For each earlier event, find its group among the later rows, and its own score within that group.
            event_group = first_key_of_group[is_earlier_event]
            event_key = key[is_earlier_event]
            group_start = xp.searchsorted(later_keys, event_group)
            group_stop = xp.searchsorted(later_keys, event_group + n_rows)
            ties_start = xp.searchsorted(later_keys, event_key)
            ties_stop = xp.searchsorted(later_keys, event_key + 1)

            # A lower score counts two halves and a tie one: 2 (ties_start − group_start) + (ties_stop − ties_start).
            n_half_wins += int(xp.sum(ties_start + ties_stop - 2 * group_start))
            n_pairs += int(xp.sum(group_stop - group_start))

        if n_pairs == 0:
            return math.nan
        return n_half_wins / (2 * n_pairs)


class Cox(ListwiseLoss):
    """Cox's negative log partial likelihood. The target's columns are the time, and 1 for an event or 0 if censored.

    Let r[i] be a row's sample weight times exp(score[i]), and d[i] its sample weight if it had an event and else 0.
    Let S[j] be the sum of r over the risk set of row j's time. The loss sums over all rows j, and the derivatives
    over those whose time is no later than row i's:

        loss        = sum of d[j] (log S[j] − score[j])
        expected[i] = r[i] × sum of d[j] / S[j]
        gradient[i] = expected[i] − d[i]
        hessian[i]  = expected[i] − r[i]**2 × sum of d[j] / S[j]**2
    """

    name = "cox"

    def statistic_target(self, rows: Targets, copy_index: int) -> HostArray:
        """Whether each row had an event."""
        return rows.target[:, 1]

    def make_cache(self, rows: Targets, kernels: Kernels) -> RiskSets:
        return RiskSets(rows, kernels)
