"""LambdaMART's ranks and pair sums."""

from array_api_compat import array_namespace

from gpuboost.array_types import Array
from gpuboost.exact.expression import Program, run_in_blocks
from gpuboost.kernels.protocol import Queries


def rank_rows(scores: Array, queries: Queries) -> Array:
    xp = array_namespace(scores)
    by_score = xp.argsort(0.0 - xp.take(scores, queries.rows), stable=True)
    return xp.take(queries.rows, xp.take(by_score, xp.argsort(xp.take(queries.query, by_score), stable=True)))


def sum_pairs(scores: Array, ranked: Array, queries: Queries, program: Program) -> Array:
    xp = array_namespace(scores)
    score, gain, worth = xp.take(scores, ranked), xp.take(queries.gain, ranked), queries.worth
    place = xp.arange(ranked.shape[0], dtype=xp.int64, device=scores.device)
    start, stop = xp.take(queries.starts, queries.query), xp.take(queries.starts, queries.query + 1)
    sums = [xp.zeros_like(place), xp.zeros_like(place)]
    for rank in range(queries.top_ranks):  # each row with the one at this rank, if that is above it
        upper = xp.minimum(start + rank, place)
        lead = xp.take(gain, upper) - gain
        sign = xp.sign(lead)
        inputs = {
            "score_difference": sign * (xp.take(score, upper) - score),
            "ndcg_change": xp.abs(lead) * (xp.take(worth, upper) - worth),
        }
        pull, curvature = (xp.astype(each, xp.int64) for each in run_in_blocks(program, inputs))
        for channel, terms in enumerate((pull * xp.astype(sign, xp.int64), curvature)):
            running = xp.cumulative_sum(terms, include_initial=True)
            of_query = xp.where(place == start + rank, xp.take(running, stop) - xp.take(running, start), 0)
            sums[channel] = sums[channel] + terms + (of_query if channel else -of_query)
    return xp.take(xp.stack(sums), xp.argsort(ranked), axis=1)
