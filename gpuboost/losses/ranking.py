"""LambdaMART, the normalised discounted cumulative gain (NDCG) that it climbs, and mean average precision (MAP).

A query's rows are put in order of falling score. The row at position p, counted from 0, adds its gain times that
position's discount to the query's DCG:

    gain = 2**relevance − 1        discount = 1 / log2(p + 2)

The NDCG is the DCG over the ideal DCG, which the order of falling relevance would give. So it is a sum of gains, each
times the "NDCG weight" of its position: the discount over the ideal DCG.

The tables here list all queries' positions end to end, and a place is an index into that list. For a query of three
rows and one of two:

    place      0  1  2  3  4
    query      0  0  0  1  1
    position   0  1  2  0  1        starts = [0, 3, 5]

The scores decide which row stands at a place. The place's query, discount and NDCG weight never change, so they are
computed once.
"""

from fractions import Fraction
from functools import cached_property
from typing import NamedTuple

import numpy as np
from array_api_compat import array_namespace

from gpuboost.array_types import Array, HostArray
from gpuboost.data.targets import Targets
from gpuboost.exact.functions import LOG2_E, log
from gpuboost.exact.program import Program, trace
from gpuboost.exact.sums import fixed_point_sum
from gpuboost.exact.values import variable
from gpuboost.kernels.program_inputs import PAIR_INPUTS, PAIR_SCALE
from gpuboost.kernels.protocol import Kernels, Queries
from gpuboost.kernels.round_queue import ReadMetric, RoundQueue
from gpuboost.losses.links import apply, sigmoid_pair
from gpuboost.losses.listwise import ListwiseLoss

TRUNCATION_LEVEL = 30  # A pair counts only if one of its rows is within this many positions of the top.
HIGHEST_RELEVANCE = 31


def trace_pair_program() -> Program:
    """The program for one pair's lambda and hessian, which `LambdaRank` defines.

    Both are multiplied by PAIR_SCALE and rounded, so that the kernels can add a row's pairs in any order.
    """
    pair = {name: variable(name, dtype) for name, dtype in PAIR_INPUTS.items()}
    wrong_order_probability, right_order_probability = sigmoid_pair(pair["score_difference"].astype("float32"))
    scaled_ndcg_change = (pair["ndcg_change"] * PAIR_SCALE).astype("float32")
    pair_lambda = wrong_order_probability * scaled_ndcg_change
    pair_hessian = pair_lambda * right_order_probability
    return trace([pair_lambda.round(), pair_hessian.round()])


PAIR_PROGRAM = trace_pair_program()


class MeanTables(NamedTuple):
    """All that the mean NDCG or the MAP at one cutoff needs besides the scores."""

    factor: Array  # [place], on the device: what a unit there adds to its query's value, times the query's weight
    weight_without_gain: float  # the sample weight of the queries that have no relevant row
    total_weight: float  # the sample weight of all queries

    def mean(self, weighted_sum: Fraction) -> float:
        """The mean over all queries, from the sum over those that have a relevant row. The others count as 1."""
        return (float(weighted_sum) + self.weight_without_gain) / self.total_weight


class Rankings:
    """Rows grouped by query, with the tables from which their derivatives and their metrics are computed.

    Attributes
    ----------
    starts : [query + 1]
        Each query's first place, and then the number of places.
    query, position, discount, weight : [place]
        The place's query, its position in that query, that position's discount, and the query's sample weight.
    ideal_gain : [place]
        The gain that stands there when each query is in order of falling relevance.
    row_scale : [row], on the device
        What turns a row's sums over its pairs into its derivatives: its sample weight over PAIR_SCALE.
    queries : Queries
        What the kernels read, on the device.
    """

    def __init__(self, rows: Targets, kernels: Kernels) -> None:
        self.kernels = kernels
        relevance = rows.target[:, 0]
        gain = np.ldexp(1.0, relevance.astype(np.int32)) - 1
        weight = np.ones(rows.n_rows) if rows.weight is None else rows.weight.astype(np.float64)
        _, query_of_row, query_sizes = np.unique(rows.target[:, 1], return_inverse=True, return_counts=True)
        # Rows with equal scores keep this order in training. The least relevant come first, so that the trees learn
        # to part them, and so that it does not matter whether the user's rows were sorted by relevance.
        rows_by_query = np.lexsort((gain, query_of_row))
        rows_in_ideal_order = np.lexsort((-gain, query_of_row))
        discount_by_position = 1 / (apply(log, np.arange(query_sizes.max()) + 2.0) * LOG2_E)

        self.starts = np.cumulative_sum(query_sizes, include_initial=True)
        self.query = query_of_row[rows_by_query]
        first_place = self.starts[self.query]
        self.position = np.arange(rows.n_rows) - first_place
        self.discount = discount_by_position[self.position]
        self.ideal_gain = gain[rows_in_ideal_order]
        self.weight = weight[rows_by_query]
        self.row_scale = kernels.load(weight / PAIR_SCALE)
        self.ndcg_tables: dict[int | None, MeanTables] = {}  # by the cutoff
        self.map_tables: dict[int | None, MeanTables] = {}
        self.query_of_row = query_of_row
        self.is_relevant = relevance > 0

        # For pairs, the ideal DCG stops at the truncation level but the discounts go on below it. The first position's
        # discount is 1, so its NDCG weight is one over that ideal DCG.
        inverse_ideal_dcg = self.ndcg_weights(TRUNCATION_LEVEL)[first_place]
        self.queries = Queries(
            rows=kernels.load(rows_by_query),
            query=kernels.load(self.query),
            starts=kernels.load(self.starts),
            gain=kernels.load(gain),
            ndcg_per_gain=kernels.load(self.discount * inverse_ideal_dcg),
            truncation_level=TRUNCATION_LEVEL,
        )

    def ndcg_weights(self, cutoff: int | None) -> HostArray:
        """What a unit of gain at each place adds to its query's NDCG, as [place].

        It is zero from position `cutoff` on, and throughout a query that has no relevant row.
        """
        discount = self.discount
        if cutoff is not None:
            discount = np.where(self.position < cutoff, discount, 0)
        # `bincount` adds in the order of the places, so this float sum is the same on every machine.
        ideal_dcg_by_query = np.bincount(self.query, weights=self.ideal_gain * discount)
        ideal_dcg = ideal_dcg_by_query[self.query]
        return np.divide(discount, ideal_dcg, out=np.zeros(len(ideal_dcg)), where=ideal_dcg > 0)

    def derivatives(self, scores: Array) -> tuple[Array, Array]:
        """The gradients and hessians, with the sample weights applied. All three arrays are float64 [row]."""
        xp = array_namespace(scores)
        ranked_rows = self.kernels.rank_rows(scores, self.queries)
        pair_sums = self.kernels.sum_pairs(scores, ranked_rows, self.queries, PAIR_PROGRAM)
        gradients = xp.astype(pair_sums[0, :], xp.float64) * self.row_scale
        hessians = xp.astype(pair_sums[1, :], xp.float64) * self.row_scale
        return gradients, hessians

    def queue_derivatives(self, queue: RoundQueue, rows: slice) -> None:
        queue.add_lambdas(rows, self.queries, self.row_scale, PAIR_PROGRAM)

    def ndcg(self, scores: Array, cutoff: int | None) -> float:
        """The weighted mean over the queries of the NDCG of their first `cutoff` rows, for scores as [row].

        With tied scores it is the mean over all orders of the tied rows. A query without a relevant row counts as 1.
        """
        if cutoff not in self.ndcg_tables:
            self.ndcg_tables[cutoff] = self.make_tables(self.ndcg_weights(cutoff))
        tables = self.ndcg_tables[cutoff]
        return tables.mean(fixed_point_sum(self.expected_gains(scores) * tables.factor))

    def queue_ndcg(self, queue: RoundQueue, rows: slice, cutoff: int | None) -> ReadMetric:
        """Have the queue measure `ndcg` on these rows of its fit."""
        tables = self.make_tables(self.ndcg_weights(cutoff))
        own = queue.add_ndcg(rows, self.queries, tables.factor)
        return lambda sums: tables.mean(*sums[own])

    def expected_gains(self, scores: Array) -> Array:
        """For each place, the mean gain of the rows that are tied for it."""
        xp = array_namespace(scores)
        ranked_rows = self.kernels.rank_rows(scores, self.queries)
        score = xp.take(scores, ranked_rows)
        query = self.queries.query
        # A run is the places of a query that have one score. A bound lies before each run, and after the last one.
        ends_run = (score[1:] != score[:-1]) | (query[1:] != query[:-1])
        outer_bound = xp.ones_like(score[:1], dtype=xp.bool)
        is_bound = xp.concat([outer_bound, ends_run, outer_bound])
        (bounds,) = xp.nonzero(is_bound)
        run_of_place = xp.cumulative_sum(xp.astype(is_bound[:-1], xp.int64)) - 1

        whole_gains = xp.astype(xp.take(self.queries.gain, ranked_rows), xp.int64)
        gain_before = xp.take(xp.cumulative_sum(whole_gains, include_initial=True), bounds)
        run_gains = xp.astype(gain_before[1:] - gain_before[:-1], xp.float64)
        run_lengths = xp.astype(bounds[1:] - bounds[:-1], xp.float64)
        return xp.take(run_gains / run_lengths, run_of_place)

    @cached_property
    def hit_queries(self) -> Queries:
        """Those of MAP. As in XGBoost and LightGBM, any grade above 0 is a hit, and tied rows keep the user's order."""
        rows = np.argsort(self.query_of_row, kind="stable")
        gain = self.is_relevant.astype(np.float64)
        return self.queries._replace(rows=self.kernels.load(rows), gain=self.kernels.load(gain))

    def hit_weights(self, cutoff: int | None) -> HostArray:
        """As `ndcg_weights`, for each hit up to a place that has one.

        A query's average precision is the sum of the precisions at its hits, over the most hits that it could have.
        """
        most_hits = np.bincount(self.query_of_row, weights=self.is_relevant)[self.query]
        is_counted = most_hits > 0
        if cutoff is not None:
            most_hits = np.minimum(most_hits, cutoff)
            is_counted &= self.position < cutoff
        return np.divide(1, most_hits * (self.position + 1), out=np.zeros(len(most_hits)), where=is_counted)

    def mean_average_precision(self, scores: Array, cutoff: int | None) -> float:
        """The weighted mean over the queries of the average precision of their first `cutoff` rows."""
        if cutoff not in self.map_tables:
            self.map_tables[cutoff] = self.make_tables(self.hit_weights(cutoff))
        tables = self.map_tables[cutoff]
        xp = array_namespace(scores)
        queries = self.hit_queries
        is_hit = xp.take(queries.gain, self.kernels.rank_rows(scores, queries))
        hits_before = xp.cumulative_sum(xp.astype(is_hit, xp.int64), include_initial=True)
        hits_in_query = hits_before[1:] - xp.take(hits_before, xp.take(queries.starts, queries.query))
        return tables.mean(fixed_point_sum(xp.astype(hits_in_query, xp.float64) * is_hit * tables.factor))

    def queue_mean_average_precision(self, queue: RoundQueue, rows: slice, cutoff: int | None) -> ReadMetric:
        """Have the queue measure `mean_average_precision` on these rows of its fit."""
        tables = self.make_tables(self.hit_weights(cutoff))
        own = queue.add_hits(rows, self.hit_queries, tables.factor)
        return lambda sums: tables.mean(*sums[own])

    def make_tables(self, place_weight: HostArray) -> MeanTables:
        """From `ndcg_weights` or `hit_weights`."""
        first_places = self.starts[:-1]
        query_weight = self.weight[first_places]
        has_no_gain = place_weight[first_places] == 0
        return MeanTables(
            factor=self.kernels.load(place_weight * self.weight),
            weight_without_gain=float(fixed_point_sum(np.where(has_no_gain, query_weight, 0.0))),
            total_weight=float(fixed_point_sum(query_weight)),
        )


class LambdaRank(ListwiseLoss):
    """LambdaMART's objective. The target's columns are the relevance and the number of the query.

    Take two rows i and j of one query, of which i is the more relevant. Let d be the change in the query's NDCG if they
    swapped positions, as a magnitude, and let p = 1 / (1 + exp(score[i] − score[j])) be the modelled probability of the
    wrong order. The pair's loss is −d log(1 − p), with d held fixed. So the pair takes lambda = d p from the gradient
    of i, adds it to that of j, and adds d p (1 − p) to both hessians.
    """

    name = "lambdarank"

    def make_cache(self, rows: Targets, kernels: Kernels) -> Rankings:
        return Rankings(rows, kernels)
