"""Making a model's `Calibration` from any predictions for rows that the predicting trees have not learnt from."""

import math
from typing import SupportsInt

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.communicator import ALONE
from gpuboost.data.weights import whole_weights
from gpuboost.engine.held_out import HeldOut
from gpuboost.engine.tails import Sample, fit_tail
from gpuboost.kernels.formulas import ARRAY_FORMULAS
from gpuboost.losses import Quantile
from gpuboost.losses.base import clipped_log
from gpuboost.model.calibration import RANGE_BY_LINK, Calibration, Forecast, Spreads, Tail
from gpuboost.model.model import Model

WEIGHT_BITS = 40
LARGEST_RESIDUAL = 1e300  # Larger ones count as this, so that no sum or width overflows.
USUAL_VARIANCE_POWER = 1.5  # for a user's loss with a log link, between those of counts and of amounts
BAND_MARGIN = 0.25  # of the mean distance between the outer quantiles
TIED_SHARE = 0.01  # Rows are tied if this share of them, and at least two, have one target.
SORTING_PASSES = 5  # Shifts change which of a row's quantiles cross, and so are corrected so many times.
SURE_ERRORS = 2.0  # A quantile moves inwards only if its share of rows is wrong by so many standard errors.
# An error, in standard deviations, counts for no more than this many times what this share of the rows reach.
WILD_ERROR_FACTOR = 3.0
WILD_ERROR_SHARE = 0.01
FEWEST_SPREAD_ROWS = 10  # The errors of fewer rows could put a spread further off than it is.


def calibrate(model: Model, held_out: HeldOut, shifts_quantiles: bool = False, is_blend: bool = False) -> Model:
    """A regression model with the summary of its held-out predictions, and with its quantiles shifted if wanted."""
    return model.with_calibration(summarize(model, held_out, shifts_quantiles, is_blend))


def summarize(model: Model, held_out: HeldOut, shifts_quantiles: bool, is_blend: bool = False) -> Calibration:
    """The model must not be calibrated yet. Of its trees only the number counts."""
    held_out = held_out.sampled()
    n_rows = len(held_out.scores)
    targets = np.atleast_2d(held_out.target.T).astype(np.float64)  # [target, row]
    weights = np.ones(n_rows, np.int64)
    if held_out.weight is not None and n_rows:
        weights, _ = whole_weights(held_out.weight, ALONE, WEIGHT_BITS)

    with np.errstate(all="ignore"):
        shifts = np.zeros(model.n_outputs)
        if shifts_quantiles and model.loss_name == Quantile.name and model.quantiles:
            shifts = find_shifts(model, held_out.scores, targets, weights)
        # A taught spread has the size of its own mean's errors already. A blend of several means has smaller ones.
        if model.link.has_spread and (is_blend or not model.has_taught_spread):
            shifts = find_spread_shifts(model, held_out.scores, targets[0], weights)
        scores = held_out.scores + shifts
        spreads = choose_spreads(model, scores, weights)
        forecast = spreads.forecast(model.link, scores, ARRAY_FORMULAS)
        tails = []
        for number, target in enumerate(targets):
            own_forecast = Forecast(*(values[:, number] for values in forecast))
            tails.append(fit_tails(model, own_forecast, Sample(target, weights)))
    return Calibration(
        n_rounds=model.forest.n_rounds,
        fitted_intercept=model.forest.intercept,
        shifts=shifts,
        spreads=spreads,
        tails=tuple(tails),
    )


def find_spread_shifts(model: Model, scores: HostArray, target: HostArray, weights: HostArray) -> HostArray:
    """[output]: nothing for the mean, and for the log spread what gives the errors a root mean square of 1 spread."""
    if len(target) < FEWEST_SPREAD_ROWS:
        return np.zeros(2)
    means, spreads = model.means_and_spreads(scores, ARRAY_FORMULAS)
    deviates = Sample(bounded(np.abs(target - means) / spreads), weights)
    cap = WILD_ERROR_FACTOR * deviates.reached_by(WILD_ERROR_SHARE)
    if cap == 0:
        return np.zeros(2)
    shares_of_cap = np.minimum(deviates.values / cap, 1)  # Their squares cannot overflow.
    root_mean_square = cap * math.sqrt(Sample(np.square(shares_of_cap), weights).mean())
    return np.array([0.0, clipped_log(root_mean_square)])


def choose_spreads(model: Model, scores: HostArray, weights: HostArray) -> Spreads:
    variance_power = float(model.loss_parameters.get("power", USUAL_VARIANCE_POWER))
    band_margin = 0.0
    if model.link.sorts_outputs:
        band_widths = Sample(bounded(np.ptp(scores, axis=1)), weights)
        band_margin = BAND_MARGIN * band_widths.mean() or 1.0
    return Spreads(variance_power, band_margin)


def bounded(residuals: HostArray) -> HostArray:
    """Adding zero turns −0.0 into 0.0, and 0 / 0 is a right prediction without a spread."""
    return np.clip(np.nan_to_num(residuals), -LARGEST_RESIDUAL, LARGEST_RESIDUAL) + 0.0


def fit_tails(model: Model, forecast: Forecast, targets: Sample) -> tuple[Tail, Tail]:
    """The lower and the upper tail of one target, from the rows that have it."""
    rows = np.flatnonzero(~np.isnan(targets.values))
    centre, spread, keys = (values[rows] for values in forecast)
    target, weights = targets.take(rows)
    residuals = (target - centre) / spread
    lowest, highest = expected_range(model, target)
    lower = fit_tail(Sample(bounded(-residuals), weights), bounded(keys), -target, -lowest)
    upper = fit_tail(Sample(bounded(residuals), weights), bounded(keys), target, highest)
    return lower, upper


def are_tied(n_equal: SupportsInt, n_rows: int) -> bool:
    return int(n_equal) >= max(TIED_SHARE * n_rows, 2)


def expected_range(model: Model, target: HostArray) -> tuple[float, float]:
    """The link's range. Without one, targets end where they pile up, as at a cap, and keep to the side of zero."""
    lowest, highest = RANGE_BY_LINK[model.link.name]
    # A new offset can take a target anywhere.
    if model.link.name != "identity" or model.has_offset or len(target) == 0:
        return lowest, highest
    least, greatest = float(target.min()) + 0.0, float(target.max()) + 0.0
    if least >= 0:
        lowest = 0.0
    if are_tied(np.count_nonzero(target == least), len(target)):
        lowest = least
    if are_tied(np.count_nonzero(target == greatest), len(target)):
        highest = greatest
    return lowest, highest


class HeldQuantile:
    """One output of a quantile model, with the held-out rows that have its target."""

    def __init__(self, level: float, targets: Sample, predictions: HostArray) -> None:
        """`predictions` are those without a shift, for all held-out rows."""
        self.level = level
        self.rows = np.flatnonzero(~np.isnan(targets.values))
        self.targets = targets.take(self.rows)
        self.outwards = 1 if level >= 0.5 else -1  # away from the median
        self.share_beyond = min(level, 1 - level)
        self.may_move_inwards = len(self.rows) > 0 and self.is_surely_wrong(predictions) and not self.has_ties()

    def excesses(self, predictions: HostArray) -> Sample:
        return self.targets._replace(values=bounded(self.outwards * (self.targets.values - predictions[self.rows])))

    def is_surely_wrong(self, predictions: HostArray) -> bool:
        excesses = self.excesses(predictions)
        found_share = excesses.share(excesses.values > 0)
        standard_error = math.sqrt(self.share_beyond * (1 - self.share_beyond) / excesses.effective_size)
        return abs(found_share - self.share_beyond) > SURE_ERRORS * standard_error

    def has_ties(self) -> bool:
        """The slightest step inwards could leave a whole pile of tied targets outside."""
        _, counts = np.unique(self.targets.values, return_counts=True)
        return are_tied(counts.max(), len(self.rows))

    def correct(self, shift: float, predictions: HostArray) -> float:
        """The conformal shift, given the predictions with the shift so far. For the median, either way is inwards."""
        if len(self.rows) == 0:
            return 0.0
        corrected = shift + self.outwards * self.excesses(predictions).conformal_bound(self.share_beyond)
        is_outwards = self.level != 0.5 and corrected * self.outwards > 0
        return corrected if is_outwards or self.may_move_inwards else 0.0


def find_shifts(model: Model, scores: HostArray, targets: HostArray, weights: HostArray) -> HostArray:
    """[output]: what puts each quantile above its share of new rows. `targets` is [target, row]."""
    n_outputs = model.n_outputs
    levels = np.broadcast_to(model.quantiles, n_outputs).tolist()
    target_by_output = np.broadcast_to(targets, (n_outputs, len(weights)))
    quantiles = [
        HeldQuantile(level, Sample(target, weights), predictions)
        for level, target, predictions in zip(levels, target_by_output, model.link.predictions(scores).T, strict=True)
    ]
    shifts = np.zeros(n_outputs)
    for _ in range(SORTING_PASSES if model.link.sorts_outputs else 1):
        predictions = model.link.predictions(scores + shifts)
        for output, quantile in enumerate(quantiles):
            shifts[output] = quantile.correct(shifts[output], predictions[:, output])
    return shifts
