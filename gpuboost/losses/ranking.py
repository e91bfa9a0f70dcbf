"""LambdaMART, and the normalised discounted cumulative gain (NDCG) that it climbs.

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


class NdcgTables(NamedTuple):
    """All that the mean NDCG at one cutoff needs besides the scores."""

    gain_factor: Array  # [place], on the device: the NDCG weight times the query's sample weight
    weight_without_gain: float  # the sample weight of the queries that have no relevant row
    total_weight: float  # the sample weight of all queries

    def mean(self, weighted_ndcg_sum: Fraction) -> float:
        """The mean NDCG, from the sum over the queries that have a relevant row."""
        return (float(weighted_ndcg_sum) + self.weight_without_gain) / self.total_weight


class Rankings:
    """Rows grouped by query, with the tables from which their derivatives and their NDCG are computed.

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
        self.tables_by_cutoff: dict[int | None, NdcgTables] = {}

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
        if cutoff not in self.tables_by_cutoff:
            self.tables_by_cutoff[cutoff] = self.make_ndcg_tables(cutoff)
        tables = self.tables_by_cutoff[cutoff]
        return tables.mean(fixed_point_sum(self.expected_gains(scores) * tables.gain_factor))

    def queue_ndcg(self, queue: RoundQueue, rows: slice, cutoff: int | None) -> ReadMetric:
        """Have the queue measure `ndcg` on these rows of its fit."""
        tables = self.make_ndcg_tables(cutoff)
        own = queue.add_ndcg(rows, self.queries, tables.gain_factor)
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

    def make_ndcg_tables(self, cutoff: int | None) -> NdcgTables:
        ndcg_weight = self.ndcg_weights(cutoff)
        first_places = self.starts[:-1]
        query_weight = self.weight[first_places]
        has_no_gain = ndcg_weight[first_places] == 0
        return NdcgTables(
            gain_factor=self.kernels.load(ndcg_weight * self.weight),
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
