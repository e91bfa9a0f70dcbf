"""Powers of two that bring targets and weights into float32's range, and the refusal of what no scale can hold.

Multiplying by a power of two is exact, so a model does not depend on the unit of its target or of its weights. A
"shift" is the exponent of such a factor.
"""

import math

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.communicator import Communicator
from gpuboost.data.dataset import Dataset
from gpuboost.data.targets import Targets

TARGET_BITS = 20  # Targets are scaled to about 2**20, which leaves float32 room for small and for squared residuals.
LARGEST_SHIFT = 1000  # The factor must itself be a finite float.
LIGHTEST_WEIGHT = 2.0**-100  # beside the heaviest. A GPU would flush a subnormal one to zero.
WIDEST_RANGE = 2.0**44  # of a total to an ordinary value, which then keeps 8 of an exact sum's 53 bits
MEDIAN_SAMPLE_ROWS = 10_000


def exponent_of(value: float) -> int:
    """The e for which the value's magnitude is in [2**(e − 1), 2**e)."""
    return math.frexp(value)[1]


def choose_target_shift(targets: Targets) -> int:
    largest = max(targets.communicator.max_magnitude(own.target) for own in targets.by_column())
    if targets.offset is not None:
        largest = max(largest, targets.communicator.max_magnitude(targets.offset))
    return min(TARGET_BITS - exponent_of(largest), LARGEST_SHIFT)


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
