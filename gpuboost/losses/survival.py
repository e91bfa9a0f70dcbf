"""Cox's proportional hazards, by a likelihood that is exact for tied times, and Harrell's concordance index.

Each row has a time, at which it either had its event or was censored. Its score is the logarithm of its hazard
relative to a baseline. With the rows in the order of time, and each time's events before its censored rows, every sum
over later rows or over earlier events is a running sum. A place is an index into that order.

The partial likelihood needs the order of the events, which ties hide. Breslow's and Efron's ways around that shrink all
effects when many rows share a time, as they do with whole years. `Cox` has the likelihood that needs no such order.
"""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from array_api_compat import array_namespace

from gpuboost.array_types import Array, HostArray
from gpuboost.data.targets import Targets
from gpuboost.exact.functions import exp, log
from gpuboost.exact.interpreter import run_in_blocks
from gpuboost.exact.program import Program, trace
from gpuboost.exact.sums import fixed_point_sum, integer_weights, running_sums
from gpuboost.exact.values import Value, variable, where
from gpuboost.kernels.program_inputs import HAZARD_INPUTS
from gpuboost.kernels.protocol import Kernels
from gpuboost.kernels.round_queue import ExitTables, ReadMetric, RiskTables, RoundQueue
from gpuboost.losses.links import apply
from gpuboost.losses.listwise import ListwiseLoss

# A score counts as at most this far below the highest, which keeps products of risks and hazards in float64's range.
WIDEST_SCORE_SPREAD = 200.0
SERIES_LIMIT = 1e-3  # Below it, a few terms of a series are more exact than a difference from 1.
CERTAIN_HAZARD = 700.0  # It leaves no chance to survive that a float64 could tell from zero.

# The search for the baseline hazards ends when the gradients' sums by time are this small beside the events' weight.
TRAINING_TOLERANCE = 1e-4
BASELINE_TOLERANCE = 1e-9
MOST_NEWTON_STEPS = 30
SMALLEST_EVENTS_SHARE = 2.0**-60


def log_one_plus(x: Value) -> Value:
    """log(1 + x), also for an x that would vanish beside 1."""
    series = x * (1 - x * (1 / 2 - x * (1 / 3 - x / 4)))
    return where(x < SERIES_LIMIT, series, log(1 + x))


def event_pull(hazard: Value) -> Value:
    """hazard / (exp(hazard) − 1): how hard an event pulls its score up. It falls from 1 to 0 as the event gets sure."""
    series = 1 - hazard * (1 / 2 - hazard / 12)
    return where(hazard < SERIES_LIMIT, series, hazard / (exp(hazard) - 1))


def event_curvature(pull: Value | Array, hazard: Value | Array) -> Value | Array:
    """The second derivative that goes with an event's pull."""
    return pull * (pull + hazard - 1)


def relative_risk(shifted_score: Value) -> Value:
    return exp(where(shifted_score < -WIDEST_SCORE_SPREAD, -WIDEST_SCORE_SPREAD, shifted_score))


def first_baseline(step_weight: Value, present_risk: Value, survivors_risk: Value) -> Value:
    """A step's baseline hazard if its events have equal risks."""
    events_share = (present_risk - survivors_risk) / survivors_risk
    # Rounding can lose the events' risk beside the survivors'. Any tiny share then gives the same baseline.
    events_share = where(events_share < SMALLEST_EVENTS_SHARE, SMALLEST_EVENTS_SHARE, events_share)
    return step_weight * log_one_plus(events_share) / (events_share * survivors_risk)


def trace_formulas() -> dict[str, Program]:
    """The formulas that `RiskSets` applies to arrays, for kernels that apply them to one row or step at a time."""
    given = {name: variable(name, dtype) for name, dtype in HAZARD_INPUTS.items()}
    hazard = given["risk"] * given["baseline"]
    hazard = where(hazard > CERTAIN_HAZARD, CERTAIN_HAZARD, hazard)
    pull = event_pull(hazard)
    return {
        "relative_risk": trace([relative_risk(given["shifted_score"])]),
        "first_baseline": trace([first_baseline(given["step_weight"], given["present_risk"], given["survivors_risk"])]),
        "pull_event": trace([pull, event_curvature(pull, hazard)]),
        "event_loss": trace([log_one_plus(pull / hazard)]),
    }


FORMULAS = trace_formulas()


def share_of_wins(half_wins: Sequence[Fraction], pairs: Sequence[Fraction]) -> float:
    """The concordance index, from the sums of each bit of the exit ranks."""
    return float(sum(half_wins) / (2 * sum(pairs))) if any(pairs) else math.nan


class Hazards(NamedTuple):
    """What the scores give. All are float64, and the risks are relative to the highest."""

    risk: Array  # [place]: exp(score)
    baseline: Array  # [step]: the hazard of a row whose risk is 1
    survivors_risk: Array  # [step]: the weighted risk of the rows that outlast it
    hazard: Array  # [event]: its row's risk times its step's baseline
    pull: Array  # [event]: `event_pull` of that

    @property
    def curvature(self) -> Array:
        return event_curvature(self.pull, self.hazard)


class RiskSets:
    """Rows in the order of time, with the tables from which their derivatives and metrics are computed.

    A step is a time with events that some row outlasts. If the last rows all have their events at once, that is certain
    under an infinite hazard whatever their scores, and so has no part in the likelihood. Below, an event is one of a
    step.

    Attributes
    ----------
    time, is_event, host_weight : [place], on the host
        The rising times, whether each row had its event, and its sample weight.
    row_of_place, place_of_row, weight : on the device
        The order, its inverse, and the weights by place.
    event_places, step_of_event, event_weight : [event], on the device
    event_starts : [step + 1], on the device
        Each step's first event, and then the number of events.
    first_place, first_survivor, step_weight : [step], on the device
        The place of its first event, the place after its last, and their total weight.
    n_steps_outlasted, event_of_place : [place], on the device
        The latter is the number of events for a place that has none.
    """

    def __init__(self, rows: Targets, kernels: Kernels) -> None:
        order = np.lexsort((-rows.target[:, 1], rows.target[:, 0]))
        self.time, event = rows.target[order].T
        self.is_event = event > 0
        self.host_weight = np.ones(rows.n_rows) if rows.weight is None else rows.weight[order].astype(np.float64)
        self.total_event_weight = float(fixed_point_sum(event * self.host_weight))
        self.kernels = kernels
        self.row_of_place = kernels.load(order)
        self.place_of_row = kernels.load(np.argsort(order))
        self.weight = kernels.load(self.host_weight)
        self.list_steps()
        # The loss after a round and the derivatives for the next one are of the same scores.
        self.measured: tuple[Array, Hazards] | None = None

    def list_steps(self) -> None:
        load = self.kernels.load
        is_outlasted = self.time < self.time[-1] if self.is_event[-1] else True
        event_places = np.flatnonzero(self.is_event & is_outlasted)
        event_weight = self.host_weight[event_places]
        self.step_times, step_of_event, sizes = np.unique(
            self.time[event_places], return_inverse=True, return_counts=True
        )
        event_starts = np.cumulative_sum(sizes, include_initial=True)
        first_place = event_places[event_starts[:-1]]
        event_of_place = np.full(len(self.time), len(event_places))
        event_of_place[event_places] = np.arange(len(event_places))

        self.has_ties = len(self.step_times) < len(event_places)
        # Terms of at most 1, times this, are whole numbers whose total is exact.
        self.term_scale = 2.0 ** (60 - math.frexp(self.total_event_weight)[1])
        self.event_places = load(event_places)
        self.step_of_event = load(step_of_event)
        self.event_weight = load(event_weight)
        self.event_starts = load(event_starts)
        self.first_place = load(first_place)
        self.first_survivor = load(first_place + sizes)
        # `bincount` adds in the order of the events, so this float sum is the same on every machine.
        self.step_weight = load(np.bincount(step_of_event, weights=event_weight).astype(np.float64))
        self.n_steps_outlasted = load(np.searchsorted(first_place + sizes, np.arange(len(self.time)), side="right"))
        self.event_of_place = load(event_of_place)

    def sum_by_step(self, terms: Array) -> Array:
        """The weighted sums of terms from 0 to 1, from [event] to [step]. They are rounded down."""
        xp = array_namespace(terms)
        whole_terms = xp.astype(terms * self.event_weight * self.term_scale, xp.int64)
        running = xp.take(xp.cumulative_sum(whole_terms, include_initial=True), self.event_starts)
        return xp.astype(running[1:] - running[:-1], xp.float64) * (1 / self.term_scale)

    def hazards(self, scores: Array, tolerance: float = TRAINING_TOLERANCE) -> Hazards:
        """The likeliest baseline hazards for scores as [row]. There must be a step.

        At each step, the events' pulls must balance the survivors' hazards. That has a closed form if the events have
        equal risks, as a single one has. Otherwise that form is too low, and Newton's method rises to the answer
        without overshooting, since the pull is convex.
        """
        xp = array_namespace(scores)
        shifted_score = xp.take(scores, self.row_of_place) - xp.max(scores)
        risk = apply(relative_risk, shifted_score)
        risk_to_end = xp.flip(running_sums(xp.flip(risk * self.weight)))
        survivors_risk = xp.take(risk_to_end, self.first_survivor)
        present_risk = xp.take(risk_to_end, self.first_place)
        of_steps = {"step_weight": self.step_weight, "present_risk": present_risk, "survivors_risk": survivors_risk}
        (baseline,) = run_in_blocks(FORMULAS["first_baseline"], of_steps)

        event_risk = xp.take(risk, self.event_places)
        for _ in range(MOST_NEWTON_STEPS):
            hazard = event_risk * xp.take(baseline, self.step_of_event)
            hazard = xp.where(hazard > CERTAIN_HAZARD, CERTAIN_HAZARD, hazard)
            found = Hazards(risk, baseline, survivors_risk, hazard, apply(event_pull, hazard))
            if not self.has_ties:
                break
            survivors_hazard = baseline * survivors_risk
            excess_pull = self.sum_by_step(found.pull) - survivors_hazard
            excess_pull = xp.where(excess_pull > 0, excess_pull, 0.0)
            if fixed_point_sum(excess_pull) <= tolerance * self.total_event_weight:
                break
            baseline = baseline * (1 + excess_pull / (self.sum_by_step(found.curvature) + survivors_hazard))
        return found

    def recall_hazards(self, scores: Array) -> Hazards:
        """`hazards`, without the work if `loss` has just done it."""
        if self.measured is not None:
            measured_scores, hazards = self.measured
            self.measured = None
            if bool(array_namespace(scores).all(scores == measured_scores)):
                return hazards
        return self.hazards(scores)

    def derivatives(self, scores: Array) -> tuple[Array, Array]:
        """The gradients and hessians that `Cox` defines. All three arrays are float64 [row]."""
        xp = array_namespace(scores)
        if len(self.step_times) == 0:
            return xp.zeros_like(scores), xp.zeros_like(scores)
        hazards = self.recall_hazards(scores)
        zero = xp.zeros_like(scores[:1])
        cumulative_baseline = xp.concat([zero, running_sums(hazards.baseline)])
        outlasted_hazard = hazards.risk * xp.take(cumulative_baseline, self.n_steps_outlasted)
        pull = xp.take(xp.concat([hazards.pull, zero]), self.event_of_place)
        curvature = xp.take(xp.concat([hazards.curvature, zero]), self.event_of_place)
        gradients = self.weight * (outlasted_hazard - pull)
        hessians = self.weight * (outlasted_hazard + curvature)
        return xp.take(gradients, self.place_of_row), xp.take(hessians, self.place_of_row)

    def queue_derivatives(self, queue: RoundQueue, rows: slice) -> None:
        if len(self.step_times):  # A workspace's derivatives start at zero.
            queue.add_cox_derivatives(rows, self.risk_tables())

    def risk_tables(self) -> RiskTables:
        return RiskTables(
            row_of_place=self.row_of_place,
            weight=self.weight,
            n_steps_outlasted=self.n_steps_outlasted,
            event_places=self.event_places,
            first_place=self.first_place,
            first_survivor=self.first_survivor,
            step_weight=self.step_weight,
            term_scale=self.term_scale,
            excess_limit=TRAINING_TOLERANCE * self.total_event_weight,
            most_corrections=MOST_NEWTON_STEPS - 1 if self.has_ties else 0,
            formulas=FORMULAS,
        )

    def mean_loss(self, sums: Sequence[Fraction]) -> float:
        return float(sum(sums)) / self.total_event_weight if self.total_event_weight else math.nan

    def queue_loss(self, queue: RoundQueue, rows: slice) -> ReadMetric:
        """Have the queue measure `loss` on these rows of its fit."""
        own = queue.add_cox_loss(rows, self.risk_tables()) if len(self.step_times) else slice(0)
        return lambda sums: self.mean_loss(sums[own])

    def loss(self, scores: Array) -> float:
        """The negative log-likelihood, as a weighted mean over the events. Without any, it is NaN."""
        if len(self.step_times) == 0 or self.total_event_weight == 0:
            return self.mean_loss([])
        hazards = self.hazards(scores)
        self.measured = (array_namespace(scores).asarray(scores, copy=True), hazards)
        # An event's probability, 1 − exp(−hazard), is 1 / (1 + pull / hazard).
        of_events = fixed_point_sum(self.event_weight * apply(log_one_plus, hazards.pull / hazards.hazard))
        of_survivors = fixed_point_sum(hazards.baseline * hazards.survivors_risk)
        return self.mean_loss([of_events, of_survivors])

    def baseline(self, scores: HostArray) -> tuple[HostArray, HostArray]:
        """The distinct event times, and the logarithm of the cumulative hazard at each, for a score of zero.

        This is Kalbfleisch and Prentice's estimate, which for equal scores is Kaplan and Meier's. The tables must be on
        the host.
        """
        times = self.step_times
        log_hazard = np.empty(0)
        if len(times):
            # The risks are relative to the highest score, so this is the hazard of a row with that score.
            log_hazard = apply(log, running_sums(self.hazards(scores, BASELINE_TOLERANCE).baseline))
        if self.is_event[-1]:
            # No row outlasts the last time. The hazard there is infinite, for which this stands in a file.
            times = np.append(times, self.time[-1])
            log_hazard = np.append(log_hazard, CERTAIN_HAZARD)
        return times, log_hazard - scores.max()

    def exit_ranks(self) -> HostArray:
        """When each place leaves the risk sets, as [place]: whole numbers from 0 without gaps, equal for ties.

        A row that is censored at the time of an event is known to have outlasted it, so it gets the higher number.
        """
        first_tied = np.searchsorted(self.time, self.time)
        is_censored = ~self.is_event
        _, exit_rank = np.unique(2 * first_tied + is_censored, return_inverse=True)
        return exit_rank

    def whole_weights(self) -> HostArray:
        return integer_weights(self.host_weight / self.host_weight.max())

    def queue_concordance(self, queue: RoundQueue, rows: slice) -> ReadMetric:
        """Have the queue measure `concordance` on these rows of its fit."""
        tables = ExitTables(self.row_of_place, self.exit_ranks(), self.weight * self.is_event, self.whole_weights())
        own = queue.add_concordance(rows, tables) if tables.exit_rank.any() else slice(0)
        return lambda sums: share_of_wins(sums[own][::2], sums[own][1::2])

    def concordance(self, scores: Array) -> float:
        """Of the comparable pairs, the share in which the earlier row scores higher. Tied scores count half.

        A pair is comparable if the row with the lower exit rank had an event, and counts as the product of its rows'
        weights. Without any such pair the result is NaN.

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

        whole_weight = self.kernels.load(self.whole_weights())

        half_wins = []
        pairs = []
        for bit in range(int(host_exit_rank.max()).bit_length()):
            is_later = ((exit_rank >> bit) & 1) == 1
            is_earlier_event = is_event & ~is_later
            # Each group owns a range of n_rows keys, so one sort orders the later rows by group and then by score.
            first_key_of_group = (exit_rank >> (bit + 1)) * n_rows
            key = first_key_of_group + score_rank
            order = xp.argsort(key[is_later], stable=False)
            later_keys = xp.take(key[is_later], order)
            weight_before = xp.cumulative_sum(xp.take(whole_weight[is_later], order), include_initial=True)

            # For each earlier event, find the later rows' weight up to its group, and up to its score within that.
            event_group = first_key_of_group[is_earlier_event]
            event_key = key[is_earlier_event]
            if event_key.shape[0] == 0:
                continue
            group_start, group_stop, ties_start, ties_stop = (
                xp.take(weight_before, xp.searchsorted(later_keys, bound))
                for bound in (event_group, event_group + n_rows, event_key, event_key + 1)
            )

            # A lower score counts two halves and a tie one: 2 (ties_start − group_start) + (ties_stop − ties_start).
            event_weight = self.weight[is_earlier_event]
            halves = xp.astype(ties_start + ties_stop - 2 * group_start, xp.float64)
            half_wins.append(fixed_point_sum(event_weight * halves))
            pairs.append(fixed_point_sum(event_weight * xp.astype(group_stop - group_start, xp.float64)))
        return share_of_wins(half_wins, pairs)


class Cox(ListwiseLoss):
    """The negative log-likelihood of proportional hazards. The target's columns are the time, and 1 for an event.

    Each time t with events has a baseline hazard b[t]. A row that is still there has the hazard h = b[t] exp(score),
    and outlasts t with the probability exp(−h). The baseline is the likeliest one for the present scores. With H as
    the sum of h over the times that a row outlasted, and h as that at its event, its terms before its weight are:

        loss     = H − log(1 − exp(−h))
        gradient = H − pull                        where pull = h / (exp(h) − 1)
        hessian  = H + pull (pull + h − 1)

    A censored row has only H. The hessian holds the baseline fixed, which errs towards shorter steps. This is the model
    of Prentice and Gloeckler for grouped times. Where few of the rows at risk share a time, its gradients approach
    those of Cox's partial likelihood.
    """

    name = "cox"

    def make_cache(self, rows: Targets, kernels: Kernels) -> RiskSets:
        return RiskSets(rows, kernels)
