"""Powers of two that bring targets and weights into float32's range, and the refusal of what no scale can hold.

Multiplying by a power of two is exact, so a model does not depend on the unit of its target or of its weights. A
"shift" is the exponent of such a factor.
"""

import math
from typing import NamedTuple

import numpy as np

from gpuboost.array_types import Array, HostArray
from gpuboost.communicator import Communicator
from gpuboost.data.dataset import Dataset
from gpuboost.data.targets import Targets
from gpuboost.exact.functions import LN_2
from gpuboost.kernels.arrays import convert_like
from gpuboost.losses import Loss
from gpuboost.losses.residuals import standard_deviation

TARGET_BITS = 20  # Targets are scaled to about 2**20, which leaves float32 room for small and for squared residuals.
LEAST_DEVIATION = 2.0**-20  # of targets at that scale. A smaller one is mostly their rounding.
LARGEST_SHIFT = 1000  # The factor must itself be a finite float.
LIGHTEST_WEIGHT = 2.0**-100  # beside the heaviest. A GPU would flush a subnormal one to zero.
WIDEST_RANGE = 2.0**44  # of a total to an ordinary value, which then keeps 8 of an exact sum's 53 bits
MEDIAN_SAMPLE_ROWS = 10_000


class ScoreScale(NamedTuple):
    """A score of the scaled targets is (the user's score + origin) × 2**shift. Both arrays are [output].

    Scaling the targets multiplies a mean, but adds to the logarithm of a spread.
    """

    shifts: HostArray
    origins: HostArray

    @classmethod
    def of(cls, loss: Loss, target_shift: int) -> "ScoreScale":
        moves_with_target = loss.prediction_link().moves_with_target(loss.n_outputs)
        shifts = np.where(moves_with_target, target_shift, 0).astype(np.intc)
        # Adding −0.0 changes no number, not even the sign of a zero.
        return cls(shifts, np.where(moves_with_target, -0.0, target_shift * LN_2))

    def in_users_units(self, scaled_scores: Array) -> Array:
        """The scores are [row, output] or [output], on any device."""
        scores = scaled_scores * convert_like(np.ldexp(1.0, -self.shifts), scaled_scores)
        return scores - convert_like(self.origins, scores) if self.origins.any() else scores


def exponent_of(value: float) -> int:
    """The e for which the value's magnitude is in [2**(e − 1), 2**e)."""
    return math.frexp(value)[1]


def choose_target_shift(targets: Targets) -> int:
    largest = max(targets.communicator.max_magnitude(own.target) for own in targets.by_column())
    if targets.offset is not None:
        largest = max(largest, targets.communicator.max_magnitude(targets.offset))
    return min(TARGET_BITS - exponent_of(largest), LARGEST_SHIFT)


def choose_standard_shift(targets: Targets) -> int:
    """The shift that makes the targets' standard deviation about 1."""
    first_shift = choose_target_shift(targets)  # With it no square overflows.
    offset = None if targets.offset is None else np.ldexp(targets.offset, first_shift)
    deviation = standard_deviation(targets._replace(target=np.ldexp(targets.target, first_shift), offset=offset))
    return min(first_shift - exponent_of(max(deviation, LEAST_DEVIATION)), LARGEST_SHIFT)


def unit_of_weights(targets: Targets) -> float:
    """The weight that counts as 1 beside the penalties: the median, unless that is above 1."""
    if targets.weight is None:
        return 1.0
    middle = (targets.communicator.total_count(targets.n_rows) - 1) // 2
    return min(targets.communicator.order_statistic(targets.weight, middle), 1.0)


def scale_weights(targets: Targets) -> tuple[HostArray, int]:
    """Float32 weights of at most 1, and their shift.

    Weights whose median is below 1 first have it made 1, so that penalties keep their meaning. The shift does not
    count that step.
    """
    if targets.weight is None:
        return np.ones(targets.n_rows, np.float32), 0
    communicator = targets.communicator
    # Dividing by the median could overflow, so its fraction is divided by and its exponent goes into the shift.
    median_fraction, median_exponent = math.frexp(unit_of_weights(targets))
    headroom = exponent_of(communicator.max_magnitude(targets.weight)) + 1
    weight = np.maximum(np.ldexp(targets.weight, -headroom) / median_fraction, LIGHTEST_WEIGHT)
    return weight.astype(np.float32), median_exponent - headroom


def rough_median(values: HostArray, dataset: Dataset) -> float:
    """The lower median of evenly spaced rows, given a value for each row of the dataset."""
    stride = 1 + dataset.communicator.total_count(len(values)) // MEDIAN_SAMPLE_ROWS
    is_distributed = dataset.row_numbers is not None
    own_sample = values[dataset.numbers_of(slice(None)) % stride == 0] if is_distributed else values[::stride]
    sample = np.sort(np.concatenate(dataset.communicator.allgather(own_sample)))
    return float(sample[(len(sample) - 1) // 2])


def refuse_outliers(magnitudes: HostArray, name: str, communicator: Communicator) -> None:
    """Raise if a few magnitudes are so large that the others would be rounded to noise beside them."""
    n_above_zero = communicator.total_count(np.count_nonzero(magnitudes))
    largest = communicator.max_magnitude(magnitudes)
    n_outliers = max(n_above_zero // 100, 2)  # the most that count as "a few"
    if n_above_zero <= n_outliers:
        return
    # Usually more than a few are near the largest, and that can be seen without ordering the values.
    n_near_largest = communicator.total_count((magnitudes > largest * n_outliers / WIDEST_RANGE).sum())
    if n_near_largest > n_outliers:
        return
    n_rows = communicator.total_count(len(magnitudes))
    largest_ordinary = communicator.order_statistic(magnitudes, n_rows - n_outliers - 1)
    sum_of_outliers = communicator.exact_sum(magnitudes[magnitudes > largest_ordinary])
    if sum_of_outliers > largest_ordinary * WIDEST_RANGE:
        raise ValueError(
            f"{name} has outliers {largest / largest_ordinary:.0e} times the size of its other values, which "
            "exact sums would lose beside them. Remove or clip the outliers, or transform the values."
        )
