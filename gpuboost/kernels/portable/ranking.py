"""LambdaMART's ranking of each query's rows, and its sums over pairs of them.

A place is a position among the ranked rows of all queries, so that each query has a range of places.
"""

from array_api_compat import array_namespace

from gpuboost.array_types import Array
from gpuboost.exact.interpreter import run_in_blocks
from gpuboost.exact.program import Program
from gpuboost.kernels.protocol import Queries


def rank_rows(scores: Array, queries: Queries) -> Array:
    """The rows by query, then by falling score, then as in `queries.rows`."""
    xp = array_namespace(scores)
    falling = 0.0 - xp.take(scores, queries.rows)  # Unlike negation this gives no −0, which some sorts put before 0.
    by_score = xp.argsort(falling, stable=True)
    by_query_then_score = xp.take(by_score, xp.argsort(xp.take(queries.query, by_score), stable=True))
    return xp.take(queries.rows, by_query_then_score)


def sum_pairs(scores: Array, ranked: Array, queries: Queries, program: Program) -> Array:
    """Each row's gradient and hessian from its pairs, as int64 [2, row].

    A pair's upper row is at one of the top ranks. So for each of those ranks, every row of the query that is further
    down is paired with the row there, in all queries at once.
    """
    xp = array_namespace(scores)
    place = xp.arange(ranked.shape[0], dtype=xp.int64, device=scores.device)
    score = xp.take(scores, ranked)
    gain = xp.take(queries.gain, ranked)
    query_start = xp.take(queries.starts, queries.query)
    query_stop = xp.take(queries.starts, queries.query + 1)

    def sum_over_query(terms: Array) -> Array:
        running = xp.cumulative_sum(terms, include_initial=True)
        return xp.take(running, query_stop) - xp.take(running, query_start)

    gradients = xp.zeros_like(place)
    hessians = xp.zeros_like(place)
    for rank in range(queries.truncation_level):
        place_of_rank = query_start + rank
        # A row that is not below that rank is paired with itself, which adds nothing.
        upper = xp.minimum(place_of_rank, place)
        gain_difference = xp.take(gain, upper) - gain
        sign = xp.sign(gain_difference)  # 1 if the upper row is the more relevant one
        pair_inputs = {
            "score_difference": sign * (xp.take(score, upper) - score),
            "ndcg_change": xp.abs(gain_difference) * (xp.take(queries.ndcg_per_gain, upper) - queries.ndcg_per_gain),
        }
        pull, curvature = run_in_blocks(program, pair_inputs)
        pair_gradient = xp.astype(pull, xp.int64) * xp.astype(sign, xp.int64)
        pair_hessian = xp.astype(curvature, xp.int64)

        # Each lower row gets its one pair's terms. The upper row gets all of them, with the opposite gradient.
        is_upper = place == place_of_rank
        gradients = gradients + pair_gradient - xp.where(is_upper, sum_over_query(pair_gradient), 0)
        hessians = hessians + pair_hessian + xp.where(is_upper, sum_over_query(pair_hessian), 0)

    place_of_row = xp.argsort(ranked)
    return xp.take(xp.stack([gradients, hessians]), place_of_row, axis=1)
