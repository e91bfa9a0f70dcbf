"""Each task's metrics by name, and scikit-learn's spellings of them. A task's first metric decides its trial."""

from collections.abc import Mapping
from dataclasses import replace

from sklearn.metrics import get_scorer, get_scorer_names

from gpuboost.engine.average_precision import AVERAGE_PRECISION
from gpuboost.engine.metric_functions import MetricFunction
from gpuboost.engine.metrics import (
    ACCURACY,
    AUC,
    CONCORDANCE,
    COX_LOSS,
    LOG_LOSS,
    LOSS,
    MAE,
    MSE,
    RMSE,
    Metric,
    ScoreMetric,
)
from gpuboost.engine.output_metrics import F1_AVERAGES, MEAN_RMSE, R2, f1_metric


def by_name(*metrics: Metric) -> dict[str, Metric]:
    return {metric.name: metric for metric in metrics}


REGRESSION_METRICS = by_name(LOSS, RMSE, MAE, R2)
CLASSIFICATION_METRICS = by_name(LOSS, ACCURACY, AUC, AVERAGE_PRECISION, *map(f1_metric, [None, *F1_AVERAGES]))
SURVIVAL_METRICS = by_name(COX_LOSS, CONCORDANCE)

# What scikit-learn calls them, without the "neg_" of a scorer and the "_score" of a function.
REGRESSION_SPELLINGS: dict[str, Metric] = {
    "mean_squared_error": MSE,
    "root_mean_squared_error": MEAN_RMSE,
    "mean_absolute_error": MAE,
}
CLASSIFICATION_SPELLINGS: dict[str, Metric] = {"log_loss": LOG_LOSS, "roc_auc": AUC, "roc_auc_ovr": AUC}
DEVIANCE = replace(LOSS, factor=2.0)  # The Poisson and gamma losses are half of their deviances.


def find_spelling(name: str, own_metrics: Mapping[str, Metric]) -> Metric | None:
    """The metric that scikit-learn means by a scorer's name or a function's. Only if we lack it is theirs called."""
    scorer_names = get_scorer_names()
    bare_name = name.removeprefix("neg_")
    is_error = f"neg_{bare_name}" in scorer_names
    scorer_name = f"neg_{bare_name}" if is_error else name
    if scorer_name not in scorer_names:
        scorer_name = name.removesuffix("_score")
    if scorer_name not in scorer_names:
        return None

    higher_is_better = name != bare_name or not is_error
    metric = own_metrics.get(scorer_name.removeprefix("neg_"))
    if metric is None:
        metric = ScoreMetric(name, MetricFunction(get_scorer(scorer_name)), higher_is_better=True)
    if metric.higher_is_better == higher_is_better:
        return replace(metric, name=name)
    return replace(metric, name=name, higher_is_better=higher_is_better, factor=-metric.factor)
