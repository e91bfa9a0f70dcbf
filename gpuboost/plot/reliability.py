"""Whether a model's stated chances come true: the coverage of intervals and quantiles, and the rates of classes."""

from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from scipy.special import ndtri

from gpuboost.array_types import HostArray
from gpuboost.data.checks import as_column, as_finite_floats
from gpuboost.data.tables import require_rows
from gpuboost.data.target_matrix import as_target, column_names, in_order, refuse_entries, require_columns
from gpuboost.estimators.base import BaseEnsemble
from gpuboost.estimators.labels import encode_labels
from gpuboost.estimators.rules import integer
from gpuboost.estimators.search import BaseSearch
from gpuboost.estimators.task import rows_to_score
from gpuboost.kernels.arrays import to_host
from gpuboost.kernels.formulas import ARRAY_FORMULAS
from gpuboost.model.model import MULTILABEL, Model
from gpuboost.plot.canvas import Estimator, axes_or_new, plain_text
from gpuboost.plot.effects import output_names
from gpuboost.plot.fitting import add_legend, finish, set_axis_title

COVERAGES = np.array([0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99])
MOST_CURVES = 8  # More classes, labels or targets are pooled.
STANDARD_ERRORS = 1.96  # of a bar that holds the true share 19 times in 20
MARGIN = 0.03  # around the points, as a share of the axes' range


class Point(NamedTuple):
    """A stated share, the observed one, and the ends of that one's bar."""

    stated: float
    observed: float
    low: float
    high: float


Curves = list[tuple[str, list[Point]]]  # each with its name


def calibration(
    model: Estimator,
    X: Any,
    y: Any,
    *,
    sample_weight: Any = None,
    offset: Any = None,
    n_bins: int = 10,
    ax: Axes | None = None,
) -> Axes:
    """Draw how often things happen against how often the model says that they do. It is right on the diagonal.

    A regressor gets the coverage of `predict_interval` by level, and a quantile model also the share of rows at or
    below each quantile. A classifier gets the rate of each class or label among the rows with similar probabilities.
    More than eight classes, labels or targets are pooled. The bars are 95% confidence intervals. A quantile's bar also
    reaches down over the rows that equal it.

    Parameters
    ----------
    model : regressor, classifier or search
        It must be fitted.
    X : array, data frame, sparse matrix or dict of shape (n_rows, n_columns)
        Rows that the fit has not seen.
    y : array-like of shape (n_rows,) or (n_rows, n_outputs)
        Their targets or labels.
    sample_weight : array-like of shape (n_rows,), optional
        Each row's weight, which must not be negative.
    offset : array-like of shape (n_rows,), optional
        Added to each row's raw score.
    n_bins : int, default=10
        The most points of a classifier's curve. The bins are narrower near 0 and 1.
    ax : matplotlib.axes.Axes, optional
        Where to draw. By default a new figure is made.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.
    """
    integer(1).check("n_bins", n_bins)
    estimator: BaseEnsemble = model._best() if isinstance(model, BaseSearch) else model
    fitted = estimator.model_
    is_regression = fitted.task == "regression"
    if fitted.task not in ("regression", "classification", MULTILABEL):
        raise ValueError(f"calibration needs a regressor or a classifier, not a {type(model).__name__}.")
    if fitted.has_offset and fitted.schema.offset_column is None and offset is None:
        raise ValueError("The model was fitted with an offset, so `calibration` needs `offset`.")

    to_results = (lambda scores, _: scores) if is_regression else fitted.predictions
    results = to_host(estimator._predict(X, to_results, offset))
    require_rows(results.shape, "X")
    weight = rows_to_score(results, sample_weight).weight
    if weight is None:
        weight = np.ones(len(results))
    if is_regression:
        curves = regression_curves(fitted, results, read_targets(fitted, y, len(results)), weight)
        labels = ("stated share of rows", "observed share of rows")
    else:
        curves = class_curves(fitted, results, y, weight, n_bins)
        labels = ("predicted probability", "observed rate")

    ax = axes_or_new(ax, width=5.2, height=5.0)
    draw_curves(ax, curves)
    set_axis_title(ax, ax.xaxis, labels[0])
    set_axis_title(ax, ax.yaxis, labels[1])
    return finish(ax)


def read_targets(model: Model, y: Any, n_rows: int) -> HostArray:
    """As [row, target], with NaN for a missing entry."""
    target = in_order(as_target(y, "y", n_rows), column_names(y), model.output_names)
    require_columns(target, "y", 1 if model.link.shares_target else model.n_outputs)
    return target if target.ndim == 2 else as_finite_floats(target, "y")[:, None]


def observe(stated: float, happened: HostArray, weight: HostArray) -> Point:
    """The bar is Wilson's interval, for as many rows as the weights are worth."""
    weight = weight / weight.max()
    share = float(np.average(happened, weights=weight))
    n_rows = weight.sum() ** 2 / (weight**2).sum()
    pull = STANDARD_ERRORS**2 / n_rows
    middle = (share + pull / 2) / (1 + pull)
    reach = np.sqrt(pull * share * (1 - share) + pull**2 / 4) / (1 + pull)
    return Point(stated, share, middle - reach, middle + reach)


def split_outputs(names: list[str], is_known: HostArray, weight: HostArray, noun: str) -> list[tuple[str, Any]]:
    """Each curve's name, and its entries as an index into [row, output]. An output without any has no curve."""
    rows, outputs = np.nonzero(is_known & (weight > 0)[:, None])
    if len(names) > MOST_CURVES:
        return [(f"all {len(names)} {noun}", (rows, outputs))] if len(rows) else []
    entries = [(rows[outputs == output], output) for output in range(len(names))]
    return [(name, own) for name, own in zip(names, entries, strict=True) if len(own[0])]


def regression_curves(model: Model, scores: HostArray, targets: HostArray, weight: HostArray) -> Curves:
    has_quantiles = len(model.quantiles) > 0
    if not (model.is_calibrated or has_quantiles or model.link.has_spread):
        raise ValueError(
            "calibration needs a regressor with quantiles, the normal loss, or the held-out predictions of "
            "predict_interval, which a default fit has."
        )
    n_targets = targets.shape[1]
    names = output_names(model) if n_targets > 1 else ["y"]
    curves: Curves = []
    for name, entries in split_outputs(names, ~np.isnan(targets), weight, "targets"):
        suffix = f" of {name}" if n_targets > 1 else ""
        rows = JudgedRows(model, scores, entries, targets[entries], weight[entries[0]])
        if has_quantiles:
            curves.append((f"at or below the quantile{suffix}", rows.quantile_points()))
        if model.is_calibrated:
            curves.append((f"within the interval{suffix}", rows.interval_points()))
        if model.link.has_spread:
            curves.append(("within the normal law's interval", rows.normal_points()))
    return curves


class JudgedRows(NamedTuple):
    """The entries of a regressor's targets that one curve is about."""

    model: Model
    scores: HostArray  # [row, output], of all rows
    entries: Any  # an index into [row, target]
    target: HostArray  # [entry]
    weight: HostArray  # [entry]

    def interval_points(self) -> list[Point]:
        calibration = self.model.calibration
        assert calibration is not None
        points = []
        for coverage in COVERAGES[calibration.highest_coverage >= COVERAGES]:
            lower, upper = calibration.intervals(self.model.link, self.scores, ARRAY_FORMULAS, coverage)[self.entries].T
            points.append(observe(coverage, (lower <= self.target) & (self.target <= upper), self.weight))
        return points

    def quantile_points(self) -> list[Point]:
        predictions = self.model.link.predictions(self.scores)
        rows, _ = self.entries
        by_level = predictions[rows].T if self.model.link.sorts_outputs else [predictions[self.entries]]
        points = []
        for level, quantile in zip(self.model.quantiles, by_level, strict=True):
            below = observe(level, self.target < quantile, self.weight)
            points.append(observe(level, self.target <= quantile, self.weight)._replace(low=below.low))
        return points

    def normal_points(self) -> list[Point]:
        rows, _ = self.entries
        means, spreads = self.model.means_and_spreads(self.scores[rows], ARRAY_FORMULAS)
        errors = np.abs(self.target - means)
        return [observe(each, errors <= ndtri((1 + each) / 2) * spreads, self.weight) for each in COVERAGES]


def class_curves(model: Model, probabilities: HostArray, y: Any, weight: HostArray, n_bins: int) -> Curves:
    n_rows, n_columns = probabilities.shape
    if model.task == MULTILABEL:
        outcomes = read_targets(model, y, n_rows)
        is_wrong = ~np.isin(outcomes, [0, 1]) & ~np.isnan(outcomes)
        refuse_entries(outcomes, is_wrong, "y must hold 0, 1 or missing values", model.output_names)
        names, noun = output_names(model), "labels"
    else:
        assert model.classes is not None
        outcomes = encode_labels(as_column(y, "y", n_rows), model.classes, "y")[:, None] == np.arange(n_columns)
        names, noun = [plain_text(label) for label in model.class_labels], "classes"
        if n_columns == 2:  # The first class's curve would be the second's, turned around.
            probabilities, outcomes, names = probabilities[:, 1:], outcomes[:, 1:], names[1:]
    return [
        (name, rate_points(probabilities[entries], outcomes[entries], weight[entries[0]], n_bins))
        for name, entries in split_outputs(names, ~np.isnan(outcomes), weight, noun)
    ]


def rate_points(probabilities: HostArray, outcomes: HostArray, weight: HostArray, n_bins: int) -> list[Point]:
    """The bins are equally wide on the scale on which a rate's error is the same everywhere."""
    angles = np.arcsin(np.sqrt(np.clip(probabilities, 0, 1)))
    bins = np.digitize(angles, np.linspace(angles.min(), angles.max(), n_bins + 1)[1:-1])
    points = []
    for number in np.unique(bins):
        rows = bins == number
        points.append(observe(np.average(probabilities[rows], weights=weight[rows]), outcomes[rows], weight[rows]))
    return points


def draw_curves(ax: Axes, curves: Curves) -> None:
    curves = [(name, points) for name, points in curves if points]
    if not curves:
        raise ValueError("There is nothing to draw: y has no entries, or the fit had too few held-out rows.")
    lines: list[Line2D] = []
    for _, points in curves:
        stated, observed, low, high = np.array(points).T
        lines += ax.plot(stated, observed, "o-", markersize=4, linewidth=1.2)
        ax.vlines(stated, low, high, color=lines[-1].get_color(), alpha=0.35)
    lines.append(ax.axline((0, 0), slope=1, color="0.5", linestyle=":", zorder=0))

    top = max(max(point.stated, point.observed) for _, points in curves for point in points)
    top = 1.0 if top > 0.5 or top == 0 else 1.25 * top  # A rare class would fill only a corner.
    limits = (-MARGIN * top, (1 + MARGIN) * top)
    ax.set(xlim=limits, ylim=limits, aspect="equal")
    ax.apply_aspect()  # The legend must fit into the square.
    # The names are passed, since a legend would hide one that begins with an underscore.
    add_legend(ax, lines, [*(name for name, _ in curves), "calibrated"], size="small", place="upper left")
