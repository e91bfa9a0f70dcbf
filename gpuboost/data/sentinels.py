"""Finding the rare values that stand for something else, such as −9999 for "unknown", so that each gets its own bin.

Quantiles would put such a sentinel in one bin with the ordinary values beside it, and no tree could then part them.
Four signs mark a value as one. None depends on the unit of the weights, or tells a weight from copies of a row.

- It is one of a few values that wide gaps cut off from all others.
- It is far heavier than all but a few other values, or is at an end and far heavier than its neighbours.
- It is zero.
- It is one of a few negative whole numbers in a column that has no other negative values.

A gap is wide in comparison with the spacing of the values next to it. That spacing grows along a heavy tail, so only
its last value or two can pass for sentinels. Gap i follows the i-th distinct value, counting from 0.
"""

import math

import numpy as np

from gpuboost.array_types import HostArray

N_NEIGHBOURS = 16  # A gap is compared with the span of so many gaps on one side. No more values than this are "a few".
WIDE_FACTOR = 2.0  # A wide gap is at least this many times that span.
HEAVY_FACTOR = 4  # A heavy value has at least this many times the weight of those that it is compared with.
N_END_VALUES = 4  # So many of the lowest and of the highest values count as being at an end.
MOST_NEGATIVE_SENTINELS = 4
LARGEST_NEGATIVE_FLOAT32 = -(2.0**-126)  # Those nearer to zero count as zero.
GAPS_BESIDE_VALUE = np.array([-1, 0])  # from its position


def are_wide(values: HostArray) -> HostArray:
    """[gap]: whether it is wide beside the values on its left, or beside those on its right."""
    with np.errstate(all="ignore"):  # An infinite width compares as it should.
        widths = values[1:] - values[:-1]
        limits = values[N_NEIGHBOURS:] - values[:-N_NEIGHBOURS]
        limits *= WIDE_FACTOR
    is_wide = np.zeros(len(widths), bool)
    is_wide[N_NEIGHBOURS:] = widths[N_NEIGHBOURS:] >= limits[:-1]
    is_wide[:-N_NEIGHBOURS] |= widths[:-N_NEIGHBOURS] >= limits[1:]
    return is_wide


def find_clusters(n_values: int, wide_gaps: HostArray) -> tuple[HostArray, HostArray]:
    """The first position and the size of each run of values between wide gaps."""
    bounds = np.concatenate([[0], wide_gaps + 1, [n_values]])
    return bounds[:-1], bounds[1:] - bounds[:-1]


def gaps_around_sentinels(values: HostArray, weights: HostArray, wide_gaps: HostArray) -> HostArray:
    """The gaps that deserve an edge, given distinct rising values and their whole weights.

    Those beside the heaviest sentinels come first, and last the other wide gaps, which part larger clusters.
    """
    _, sizes = find_clusters(len(values), wide_gaps)
    is_cut_off = (sizes <= N_NEIGHBOURS) & (sizes < len(values))
    is_sentinel = is_cut_off.repeat(sizes) | are_heavy(weights) | (values == 0)
    negatives = values[: values.searchsorted(0.0)]
    if len(negatives) <= MOST_NEGATIVE_SENTINELS and (negatives == np.rint(negatives)).all():
        is_sentinel[: len(negatives)] = True

    (sentinels,) = is_sentinel.nonzero()
    heaviest_first = sentinels[(-weights[sentinels]).argsort(kind="stable")]
    beside_sentinels = (heaviest_first[:, None] + GAPS_BESIDE_VALUE).ravel()
    gaps = dict.fromkeys(beside_sentinels.tolist() + wide_gaps.tolist())  # This keeps the first of any repeats.
    return np.array([gap for gap in gaps if 0 <= gap < len(values) - 1], np.intp)


def are_heavy(weights: HostArray) -> HostArray:
    """[value]: whether it stands out by its weight. Where values are rounded, it may do so only within its tail."""
    if len(weights) <= N_NEIGHBOURS or weights.max() < HEAVY_FACTOR * weights.min():
        return np.zeros(len(weights), bool)
    ordinary_weight = np.sort(weights)[-N_NEIGHBOURS - 1]  # Among many ties, sorting is faster than partitioning.
    is_heavy = weights >= HEAVY_FACTOR * ordinary_weight
    for inwards in (slice(None), slice(None, None, -1)):
        at_end = weights[inwards][:N_END_VALUES]
        neighbours = weights[inwards][N_END_VALUES : N_END_VALUES + N_NEIGHBOURS]
        is_heavy[inwards][:N_END_VALUES] |= at_end >= HEAVY_FACTOR * neighbours.max()
    return is_heavy


def guard_edges(values: HostArray, wide_gaps: HostArray) -> HostArray:
    """Edges for the sentinels that a sample may have missed, given its rising values. They cost no pass over the rows.

    One lies beyond each end of each cluster of ordinary values, where a wide gap would begin. One more parts zero from
    a cluster that may tail off towards it, as amounts do. The largest cluster's edges come first.
    """
    starts, sizes = find_clusters(len(values), wide_gaps)
    edges = []
    for cluster in np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes > N_NEIGHBOURS)]:
        members = values[starts[cluster] : starts[cluster] + sizes[cluster]]
        edges += guards_of_cluster(*members[[0, N_NEIGHBOURS, -N_NEIGHBOURS - 1, -1]].tolist())
    return np.array(edges)


def guards_of_cluster(lowest: float, inner_low: float, inner_high: float, highest: float) -> list[float]:
    """One cluster's `guard_edges`. The inner values are N_NEIGHBOURS distinct ones in from its ends."""
    below = lowest - WIDE_FACTOR * (inner_low - lowest)
    above = highest + WIDE_FACTOR * (highest - inner_high)
    edges = [edge for edge in (below, above) if math.isfinite(edge)]
    reach = WIDE_FACTOR * (highest - lowest)
    if 0 < lowest < reach:
        edges.append(0.0)
    if -reach <= highest < 0:
        edges.append(LARGEST_NEGATIVE_FLOAT32)
    return edges
