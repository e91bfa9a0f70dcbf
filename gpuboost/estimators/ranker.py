"""Boosting for ranking."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from gpuboost.array_types import Array, HostArray
from gpuboost.data.targets import Targets
from gpuboost.engine.metrics import Metric, ndcg_metric
from gpuboost.engine.problem import Dataset
from gpuboost.estimators.base import BaseBoosting
from gpuboost.estimators.inputs import as_column, as_finite_floats, hold_out
from gpuboost.estimators.labels import distinct_labels
from gpuboost.estimators.sources import Inputs
from gpuboost.kernels.arrays import to_host
from gpuboost.kernels.loading import numpy_kernels
from gpuboost.losses import Loss
from gpuboost.losses.ranking import HIGHEST_RELEVANCE, LambdaRank, Rankings


@dataclass(kw_only=True, eq=False, repr=False)
class BoostingRanker(BaseBoosting):
    """LambdaMART: scores that order the rows of each query by relevance. docs/losses.md has an example."""

    loss: str = "lambdarank"
    metrics: Sequence[Any] = ("ndcg@10",)

    _task = "ranking"
    _losses = ("lambdarank",)
    _known_metrics = {"ndcg": ndcg_metric(None), "ndcg@10": ndcg_metric(10)}  # noqa: RUF012

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        qid: Any = None,
        X_val: Any = None,
        y_val: Any = None,
        sample_weight_val: Any = None,
        qid_val: Any = None,
    ) -> Self:
        """`y` is the relevance, from 0 to 31, and `qid` each row's query, in any order. A query has one weight."""
        return self._fit(Inputs(X, y, sample_weight, None, qid), Inputs(X_val, y_val, sample_weight_val, None, qid_val))

    def _make_loss(self) -> Loss:
        return LambdaRank()

    def _find_metric(self, name: Any) -> Metric:
        match = re.fullmatch(r"ndcg@([1-9][0-9]{0,8})", str(name))
        return ndcg_metric(int(match[1])) if match else super()._find_metric(name)

    def _read_target(self, inputs: Inputs, n_rows: int, suffix: str) -> HostArray:
        relevance = as_finite_floats(as_column(inputs.target, f"y{suffix}", n_rows), f"y{suffix}")
        if not np.isin(relevance, np.arange(HIGHEST_RELEVANCE + 1)).all():
            raise ValueError(f"y{suffix} must be whole grades of relevance from 0 to {HIGHEST_RELEVANCE}.")
        if inputs.companion is None:
            raise ValueError(f"Ranking needs qid{suffix}, the query of each row.")
        qid = as_column(inputs.companion, f"qid{suffix}", n_rows)
        return np.column_stack([relevance, np.searchsorted(distinct_labels(qid, f"qid{suffix}"), qid)])

    def _weigh(self, parts: Sequence[Dataset]) -> Sequence[Dataset]:
        for part in parts:
            _, firsts, query = np.unique(part.target[:, 1], return_index=True, return_inverse=True)
            if part.weight is not None and (part.weight != part.weight[firsts][query]).any():
                raise ValueError("sample_weight must be the same for all rows of a query.")
        return parts

    def _hold_out(self, target: HostArray, seed: int) -> HostArray:
        queries, query = np.unique(target[:, 1], return_inverse=True)
        return hold_out(np.zeros(len(queries)), self.validation_fraction, seed, keep_each_value=False)[query]

    def predict(self, X: Any, *, n_estimators: int | None = None) -> Array:
        """Scores: the higher, the earlier a row belongs in its query's list."""
        return self._scores(X, n_estimators, self._predictions)

    def score(self, X: Any, y: Any, *, qid: Any = None, k: int | None = 10) -> float:
        """The mean NDCG of the queries' first `k` rows."""
        scores = to_host(self.predict(X))
        target = self._read_target(Inputs(X, y, companion=qid), len(scores), "")
        return Rankings(Targets(target, None), numpy_kernels()).ndcg(scores, k)
