"""Boosting for ranking. A target is [row, 2]: the grade of relevance, and the number of the query."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from gpuboost.array_types import Array, HostArray
from gpuboost.communicator import Communicator
from gpuboost.data.batches import Batch
from gpuboost.data.checks import as_column, as_float_column
from gpuboost.data.dataset import Dataset
from gpuboost.data.tables import require_rows
from gpuboost.data.targets import Targets
from gpuboost.engine.metric_names import by_name
from gpuboost.engine.metrics import Metric, map_metric, ndcg_metric
from gpuboost.engine.training_data import Objective
from gpuboost.estimators.base import BaseBoosting
from gpuboost.estimators.labels import distinct_labels
from gpuboost.estimators.parameter_text import Text, documented
from gpuboost.estimators.parameters import GivenMetric
from gpuboost.estimators.rules import NONE, integer, one_of
from gpuboost.estimators.task import Task, rows_to_score
from gpuboost.kernels.arrays import to_host
from gpuboost.kernels.loading import numpy_kernels
from gpuboost.losses.ranking import HIGHEST_RELEVANCE, LambdaRank, Rankings
from gpuboost.model.model import Model


def queries_of(target: HostArray) -> HostArray:
    return target[:, 1]


def require_one_weight_per_query(rows: Targets) -> None:
    if rows.weight is None:
        return
    _, first_rows, query = np.unique(queries_of(rows.target), return_index=True, return_inverse=True)
    weight_of_query = rows.weight[first_rows]
    if (rows.weight != weight_of_query[query]).any():
        raise ValueError("sample_weight must be the same for all rows of a query.")


class Ranking(Task):
    name = "ranking"
    loss_rule = one_of("lambdarank")
    named_metrics = by_name(ndcg_metric(None), ndcg_metric(10), map_metric(None), map_metric(10))
    takes_scorer_names = False

    def read_target(self, batch: Batch, n_rows: int, suffix: str) -> HostArray:
        relevance = as_float_column(batch.target, f"y{suffix}", n_rows)
        if not np.isin(relevance, np.arange(HIGHEST_RELEVANCE + 1)).all():
            raise ValueError(f"y{suffix} must be whole grades of relevance from 0 to {HIGHEST_RELEVANCE}.")
        if batch.qid is None:
            raise ValueError(f"Ranking needs qid{suffix}, the query of each row.")
        qid = as_column(batch.qid, f"qid{suffix}", n_rows)
        query_numbers = np.searchsorted(distinct_labels(qid, f"qid{suffix}"), qid)
        return np.column_stack([relevance, query_numbers])

    def choose_objective(self, target: HostArray, communicator: Communicator) -> Objective:
        return Objective(self.name, LambdaRank())

    def continue_objective(self, model: Model) -> Objective:
        return Objective(self.name, LambdaRank())

    def weigh(self, parts: Sequence[Dataset], objective: Objective) -> Sequence[Dataset]:
        """The weights stay, but each query must have only one."""
        for part in parts:
            require_one_weight_per_query(part.targets)
        return parts

    def strata(self, target: HostArray) -> HostArray:
        """Whole queries are held out, so single rows' grades have no say."""
        return np.zeros(len(target))

    def kinds(self, target: HostArray) -> HostArray:
        return np.zeros((len(target), 1), bool)

    def split_queries(self, target: HostArray) -> tuple[HostArray, HostArray]:
        return target[:, 0], queries_of(target).astype(np.int64)

    def find_metric(self, name: Any) -> Metric:
        with_cutoff = re.fullmatch(r"(ndcg|map)@([1-9][0-9]{0,8})", str(name))
        if with_cutoff is None:
            return super().find_metric(name)
        make_metric = ndcg_metric if with_cutoff[1] == "ndcg" else map_metric
        return make_metric(int(with_cutoff[2]))


@documented(loss=Text('"lambdarank"', "Each pair of a query's rows pulls by what swapping them would change in NDCG."))
@dataclass(kw_only=True, eq=False, repr=False)
class BoostingRanker(BaseBoosting):
    """LambdaMART: boosted trees whose scores order the rows of each query by relevance.

    Its metrics are "ndcg" and "map", and "ndcg@10" and "map@10" with any cutoff.

    Parameters
    ----------
    {parameters}

    Attributes
    ----------
    {attributes}

    Examples
    --------
    >>> import numpy as np
    >>> from gpuboost import BoostingRanker
    >>> X = np.random.default_rng(0).normal(size=(200, 3))
    >>> grade, query = np.digitize(X[:, 0], [0, 1]), np.arange(200) // 20
    >>> ranker = BoostingRanker(n_estimators=20).fit(X, grade, qid=query)
    >>> ranker.score(X, grade, qid=query) > 0.95
    True
    """

    loss: str = "lambdarank"
    metrics: GivenMetric | Sequence[GivenMetric] = ("ndcg@10",)

    def _make_task(self) -> Task:
        return Ranking()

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
        """Grow the trees.

        Parameters
        ----------
        X : array, data frame, sparse matrix or dict of shape (n_rows, n_columns)
            The features. Text, categories, dates and missing values are taken as they are.
        y : array-like of shape (n_rows,)
            Each row's relevance, as a whole grade from 0 to 31.
        sample_weight : array-like of shape (n_rows,), optional
            Each row's weight, which must be the same for all rows of a query.
        qid : array-like of shape (n_rows,)
            Each row's query. A query's rows may be anywhere.
        X_val, y_val, sample_weight_val, qid_val : optional
            The same for validation rows. Their metrics are tracked, and by default the fit stops early by them.

        Returns
        -------
        self
            After an error the estimator is as it was before. After Ctrl-C it holds the finished rounds.
        """
        return self._fit(Batch(X, y, sample_weight, qid=qid), Batch(X_val, y_val, sample_weight_val, qid=qid_val))

    def predict(self, X: Any, *, n_estimators: int | None = None) -> Array:
        """Compute the ranking scores.

        Parameters
        ----------
        X : array, data frame, sparse matrix or dict of shape (n_rows, n_columns)
            The features, with the columns of the fit.
        n_estimators : int, optional
            Use only so many of the first rounds.

        Returns
        -------
        array of float64, of shape (n_rows,)
            The higher its score, the earlier a row belongs in its query's list.
        """
        return self._predict(X, self.model_.predictions, n_estimators=n_estimators)

    def score(self, X: Any, y: Any, sample_weight: Any = None, *, qid: Any = None, k: int | None = 10) -> float:
        """Compute the normalised discounted cumulative gain.

        Parameters
        ----------
        X : array, data frame, sparse matrix or dict of shape (n_rows, n_columns)
            The features, with the columns of the fit.
        y : array-like of shape (n_rows,)
            Each row's relevance, as a whole grade from 0 to 31.
        sample_weight : array-like of shape (n_rows,), optional
            Each row's weight, which must be the same for all rows of a query.
        qid : array-like of shape (n_rows,)
            Each row's query. A query's rows may be anywhere.
        k : int or None, default=10
            Only so many of each query's first rows count.

        Returns
        -------
        float
            The weighted mean over the queries. With tied scores it is the mean over all orders of the tied rows.
        """
        (integer(1) | NONE).check("k", k)
        scores = to_host(self.predict(X))
        require_rows(scores.shape, "X")
        target = self._make_task().read_target(Batch(X, y, qid=qid), len(scores), "")
        rows = rows_to_score(target, sample_weight)
        require_one_weight_per_query(rows)
        return Rankings(rows, numpy_kernels()).ndcg(scores, k)
