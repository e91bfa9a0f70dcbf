"""LambdaMART, and the normalised discounted cumulative gain that it climbs."""

import numpy as np
from array_api_compat import array_namespace

from gpuboost.array_types import Array
from gpuboost.data.targets import Targets
from gpuboost.exact.expression import trace, variable
from gpuboost.exact.functions import LOG2_E, log
from gpuboost.exact.sums import fixed_point_sum
from gpuboost.kernels.protocol import PAIR_INPUTS, PAIR_SCALE, Kernels, Queries
from gpuboost.losses.links import apply, sigmoid_pair
from gpuboost.losses.listwise import ListLoss

TOP_RANKS = 30  # a pair counts if one of its rows is ranked within these
HIGHEST_RELEVANCE = 31

# A pair's pull and curvature.
_PAIR = {name: variable(name, dtype) for name, dtype in PAIR_INPUTS.items()}
_WRONG, _RIGHT = sigmoid_pair(_PAIR["score_difference"].astype("float32"))
_PULL = _WRONG * (_PAIR["ndcg_change"] * PAIR_SCALE).astype("float32")
PAIR_PROGRAM = trace([_PULL.round(), (_PULL * _RIGHT).round()])


class Rankings:
    """Rows grouped by query. A place is a position in that order."""

    def __init__(self, rows: Targets, kernels: Kernels) -> None:
        relevance, (_, query, sizes) = rows.target[:, 0], np.unique(rows.target[:, 1], False, True, True)
        order, self.kernels = np.argsort(query, kind="stable"), kernels
        self.starts, self.query = np.cumulative_sum(sizes, include_initial=True), query[order]
        self.rank = np.arange(len(order)) - self.starts[self.query]
        self.discount = 1 / (apply(log, np.arange(sizes.max()) + 2.0) * LOG2_E)[self.rank]
        gain = np.ldexp(1.0, relevance.astype(np.int32)) - 1
        self.ideal_gain = gain[np.lexsort((-gain, query))]
        self.weight = np.ones(len(order)) if rows.weight is None else rows.weight.astype(np.float64)[order]
        self.metric_tables: dict[int | None, tuple[Array, float, float]] = {}
        self.row_weight = kernels.load(self.weight[np.argsort(order)] / PAIR_SCALE)
        worth = self.discount * self.worth(TOP_RANKS)[self.starts[self.query]]  # below the top ranks too
        tables = {"rows": order, "query": self.query, "starts": self.starts, "gain": gain, "worth": worth}
        self.queries = Queries(**{name: kernels.load(table) for name, table in tables.items()}, top_ranks=TOP_RANKS)

    def worth(self, cutoff: int | None) -> Array:
        """By place: what a unit of gain there adds to its query's NDCG. Zero in a query without any gain."""
        discount = self.discount if cutoff is None else np.where(self.rank < cutoff, self.discount, 0)
        ideal = np.bincount(self.query, self.ideal_gain * discount)[self.query]  # which adds in order
        return np.divide(discount, ideal, out=np.zeros(len(ideal)), where=ideal > 0)

    def derivatives(self, scores: Array) -> tuple[Array, Array]:
        xp, ranked = array_namespace(scores), self.kernels.rank_rows(scores, self.queries)
        sums = self.kernels.sum_pairs(scores, ranked, self.queries, PAIR_PROGRAM)
        return xp.astype(sums[0, :], xp.float64) * self.row_weight, xp.astype(sums[1, :], xp.float64) * self.row_weight

    def ndcg(self, scores: Array, cutoff: int | None) -> float:
        """The weighted mean over queries. Ties go by row, and a query without a relevant row counts as 1."""
        if cutoff not in self.metric_tables:
            worth, weights = self.worth(cutoff), self.weight[self.starts[:-1]]
            idle = float(fixed_point_sum(weights * (worth[self.starts[:-1]] == 0)))
            self.metric_tables[cutoff] = self.kernels.load(worth * self.weight), idle, float(fixed_point_sum(weights))
        worth, idle, total = self.metric_tables[cutoff]
        gains = array_namespace(scores).take(self.queries.gain, self.kernels.rank_rows(scores, self.queries))
        return (float(fixed_point_sum(gains * worth)) + idle) / total


class LambdaRank(ListLoss):
    """Targets are (relevance, query number)."""

    name = "lambdarank"

    def arrange(self, rows: Targets, kernels: Kernels) -> Rankings:
        return Rankings(rows, kernels)
