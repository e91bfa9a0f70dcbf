"""What a regression model keeps of its errors on held-out rows, and the conformal intervals that follow from that.

The model's scores give each row a centre, and a spread by what the loss says of the variance. A residual is the target
less the centre, over the spread. Each end of an interval is calibrated on its own, to miss half of the rows that may be
missed. The lower end is the upper end of the negated target, so one `Tail` describes either.

`engine/calibrating.py` makes all this from held-out predictions.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from array_api_compat import array_namespace

from gpuboost.array_types import Array, HostArray
from gpuboost.exact.functions import exp
from gpuboost.kernels.arrays import convert_like
from gpuboost.kernels.formulas import Formulas
from gpuboost.losses.links import Link
from gpuboost.model.forest import require

SIDES = ("lower", "upper")
RANGE_BY_LINK = {"identity": (-math.inf, math.inf), "log": (0.0, math.inf), "logit": (0.0, 1.0)}
SHARE_TOLERANCE = 1e-12  # As floats, (1 − 0.9) / 2 is below 1 / 20.
# A bound this close to a whole target takes it in. Otherwise the slightest difference between the held-out models and
# the final one could decide about all the rows that have that target.
WHOLE_MARGIN = 0.1


class Forecast(NamedTuple):
    """What scores say of the targets. Each array is [row, target]."""

    centre: Array
    spread: Array
    key: Array  # Rows with similar keys are taken to have similar residuals.


def clamp(values: Array, lowest: float, highest: float) -> Array:
    """For a few rows, the `clip` of array_api_compat would take longer than the whole prediction."""
    xp = array_namespace(values)
    return xp.where(values < lowest, lowest, xp.where(values > highest, highest, values))


def interpolate(knots: HostArray, values: HostArray, keys: Array) -> Array:
    """Straight lines between the values at rising knots, and flat ones beyond them, in one written order."""
    xp = array_namespace(keys)
    pieces = np.array([knots, values, np.append(np.diff(knots), 1.0), np.append(np.diff(values), 0.0)])
    table = convert_like(pieces, keys)
    within = clamp(keys, float(knots[0]), float(knots[-1]))
    piece = xp.searchsorted(table[0, :], within, side="right") - 1
    knot, value, gap, rise = (xp.take(table[row, :], piece) for row in range(len(pieces)))
    return value + (within - knot) / gap * rise


class Tail(NamedTuple):
    """The largest residuals of one target. An excess is a residual less the median, over the width at its key."""

    median: float
    limit: float  # No target is expected above this, which may be infinite.
    is_whole: bool  # All targets are whole numbers.
    curves: HostArray  # as [3, knot]: a key, the width there, and the share of the rows there that are at the limit
    ladder: HostArray  # as [2, step]: a share of new rows, rising, and the excess that at most that share are above

    @property
    def least_share(self) -> float:
        """The held-out rows are too few to bound a smaller share of new rows."""
        shares, _ = self.ladder
        return float(shares[0]) * (1 - SHARE_TOLERANCE) if len(shares) else 0.5

    def bound(self, centre: Array, spread: Array, key: Array, share: float) -> Array:
        """[row]: what at most this share of new targets are above. The share must not be below the least."""
        xp = array_namespace(centre)
        knots, widths, shares_at_limit = self.curves
        shares, excesses = self.ladder
        excess = float(excesses[np.count_nonzero(shares * (1 - SHARE_TOLERANCE) <= share) - 1])
        bound = centre + spread * (interpolate(knots, widths, key) * excess + self.median)
        if self.is_whole:
            next_whole = xp.ceil(bound)
            bound = xp.where(next_whole <= bound + WHOLE_MARGIN, next_whole, bound)
        if shares_at_limit.any():
            # Where many rows are at the limit, as zeros are, a bound that falls short of it would miss them all.
            bound = xp.where(interpolate(knots, shares_at_limit, key) > share, self.limit, bound)
        return bound


class Spreads(NamedTuple):
    """What it takes besides the link to find the rows' spreads."""

    variance_power: float  # Under a log link, the variance grows as the mean to this power.
    band_margin: float  # It is added to the distance between a row's outer quantiles, which may be zero.

    def forecast(self, link: Link, scores: Array, formulas: Formulas) -> Forecast:
        """From raw scores as [row, output]."""
        xp = array_namespace(scores)
        predictions = link.predictions(scores, formulas)
        if link.sorts_outputs:
            lowest, highest = predictions[:, :1], predictions[:, -1:]
            band_width = highest - lowest
            return Forecast(lowest + band_width * 0.5, band_width + self.band_margin, key=band_width)
        if link.has_spread:
            log_spread = xp.asarray(scores[:, 1:], copy=True)
            return Forecast(predictions, formulas.apply(exp, log_spread), key=log_spread)
        if link.name == "log":
            return Forecast(predictions, formulas.apply(exp, scores * (self.variance_power / 2)), key=scores)
        if link.name == "logit":
            return Forecast(predictions, xp.sqrt(predictions * (1 - predictions)), key=scores)
        return Forecast(predictions, xp.ones_like(scores), key=scores)


@dataclass(frozen=True, eq=False, kw_only=True)
class Calibration:
    """A summary of held-out predictions, of about ten kilobytes for each target."""

    n_rounds: int  # It holds for a model with so many, and for no other.
    unfinished_fit: str = ""  # If the fit was cut short of those rounds: a digest by which a warm start knows it
    fitted_intercept: HostArray  # [output]: the one that the trees were fitted from
    shifts: HostArray  # [output]: what is added to that of a quantile or of a log spread
    spreads: Spreads
    tails: tuple[tuple[Tail, Tail], ...]  # [target][side]

    @property
    def highest_coverage(self) -> float:
        """Above it, some bounds are the ends of the link's range."""
        return 1 - 2 * max(tail.least_share for pair in self.tails for tail in pair)

    def intervals(self, link: Link, scores: Array, formulas: Formulas, coverage: float) -> Array:
        """From raw scores as [row, output] to bounds as [row, target, side], on the same device."""
        xp = array_namespace(scores)
        forecast = self.spreads.forecast(link, scores, formulas)
        share = (1 - coverage) / 2
        intervals = []
        for target, (lower, upper) in enumerate(self.tails):
            centre, spread, key = (values[:, target] for values in forecast)
            if share < max(lower.least_share, upper.least_share):
                bounds = [xp.full_like(centre, end) for end in RANGE_BY_LINK[link.name]]
            else:
                bounds = [-lower.bound(-centre, spread, key, share), upper.bound(centre, spread, key, share)]
                bounds = [clamp(bound, -lower.limit, upper.limit) for bound in bounds]
            intervals.append(xp.stack(bounds, axis=1) + 0.0)  # Adding zero turns −0.0 into 0.0.
        return xp.stack(intervals, axis=1)

    # The file

    def describe(self) -> dict[str, Any]:
        tails = [[describe_tail(tail) for tail in pair] for pair in self.tails]
        return {
            "n_rounds": self.n_rounds,
            "unfinished_fit": self.unfinished_fit,
            "tails": tails,
        } | self.spreads._asdict()

    def arrays(self) -> dict[str, HostArray]:
        arrays = {"calibration/fitted_intercept": self.fitted_intercept, "calibration/shifts": self.shifts}
        for target, pair in enumerate(self.tails):
            for side, tail in zip(SIDES, pair, strict=True):
                arrays[f"calibration/{target}/{side}/curves"] = tail.curves
                arrays[f"calibration/{target}/{side}/ladder"] = tail.ladder
        return arrays


def describe_tail(tail: Tail) -> dict[str, Any]:
    """JSON has no infinity."""
    return {"median": tail.median, "limit": None if tail.limit == math.inf else tail.limit, "is_whole": tail.is_whole}


def is_finite_float(value: object) -> bool:
    return type(value) is float and math.isfinite(value)


def is_finite_table(array: HostArray, n_axes: int, length: int) -> bool:
    return (
        array.dtype == np.float64 and array.ndim == n_axes and len(array) == length and bool(np.isfinite(array).all())
    )


def restore_tail(description: Mapping[str, Any], arrays: Mapping[str, HostArray], name: str) -> Tail:
    median, limit, is_whole = (description[field] for field in ("median", "limit", "is_whole"))
    curves, ladder = arrays[f"{name}/curves"], arrays[f"{name}/ladder"]
    require(is_finite_float(median) and (limit is None or is_finite_float(limit)), "calibration")
    require(type(is_whole) is bool and is_finite_table(curves, 2, 3) and is_finite_table(ladder, 2, 2), "calibration")

    knots, widths, shares_at_limit = curves
    require(len(knots) > 0 and (knots[1:] > knots[:-1]).all() and (widths > 0).all(), "calibration")
    require(limit is not None or not shares_at_limit.any(), "calibration")
    shares, excesses = ladder
    require((shares > 0).all() and (shares[1:] > shares[:-1]).all(), "calibration")
    require((excesses >= 0).all() and (excesses[1:] <= excesses[:-1]).all(), "calibration")
    return Tail(median, math.inf if limit is None else limit, is_whole, curves, ladder)


def restore_calibration(
    description: Mapping[str, Any] | None, arrays: Mapping[str, HostArray], link: Link, n_outputs: int
) -> Calibration | None:
    if description is None:
        return None
    tails = []
    for target, pair in enumerate(description["tails"]):
        require(len(pair) == len(SIDES), "calibration")
        lower, upper = (
            restore_tail(each, arrays, f"calibration/{target}/{side}") for side, each in zip(SIDES, pair, strict=True)
        )
        require(-lower.limit <= upper.limit, "calibration")
        tails.append((lower, upper))
    calibration = Calibration(
        n_rounds=description["n_rounds"],
        unfinished_fit=str(description["unfinished_fit"]),
        fitted_intercept=arrays["calibration/fitted_intercept"],
        shifts=arrays["calibration/shifts"],
        spreads=Spreads(*(description[field] for field in Spreads._fields)),
        tails=tuple(tails),
    )
    n_targets = 1 if link.shares_target else n_outputs
    require(type(calibration.n_rounds) is int and len(tails) == n_targets and not link.gives_classes, "calibration")
    require(all(is_finite_float(value) and value >= 0 for value in calibration.spreads), "calibration")
    by_output = (calibration.fitted_intercept, calibration.shifts)
    require(all(is_finite_table(array, 1, n_outputs) for array in by_output), "calibration")
    return calibration
