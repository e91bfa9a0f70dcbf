import numpy as np
import pytest

from gpuboost.data import binning
from gpuboost.data.dataset import Dataset
from gpuboost.data.matrix import ArrayMatrix
from gpuboost.data.targets import Targets
from gpuboost.kernels import loading


def edges_of(*columns, max_bins=255, dtype=np.float64):
    """Each column's edges, which all kernel sets must agree on."""
    matrix, found = (
        Dataset.of_matrix(
            ArrayMatrix(np.column_stack(columns).astype(dtype)), Targets(np.zeros(len(columns[0])), None)
        ),
        [],
    )
    for kernels in (loading.numpy_kernels(), loading.numba_kernels(2), loading.cuda_kernels(0, 2)):
        with kernels.scope():
            found.append(binning.find_edges(matrix, np.zeros(len(columns), int), kernels, max_bins, seed=0).cuts)
    assert len({each.tobytes() for each in found}) == 1
    return [each[each < np.inf] for each in found[0]]


def test_few_values_get_a_bin_each_cut_at_midpoints():
    (edges,) = edges_of([4, 1, np.nan, 2, 2, -0.0, 0.0])
    assert edges.tolist() == [0.5, 1.5, 3]


def test_lower_value_serves_where_the_midpoint_does_not_separate():
    (edges,) = edges_of([-np.inf, 1, np.nextafter(1, 2), np.nextafter(np.nextafter(1, 2), 2), np.inf])
    assert edges.tolist() == [-np.inf, 1, np.nextafter(1, 2), np.nextafter(np.nextafter(1, 2), 2)]
    assert edges_of([2.0**1023, 1.5 * 2.0**1023])[0].tolist() == [1.25 * 2.0**1023]


def test_values_outside_the_sample_still_get_their_bins(monkeypatch):
    monkeypatch.setattr(binning, "SAMPLE_ROWS", 500)
    rare, late = np.zeros(20_000), np.r_[np.zeros(5000), np.arange(15_000)]
    rare[[7777, 19_999]] = 1, 2
    rare_edges, late_edges = edges_of(rare, late, dtype=np.float32)
    assert rare_edges.tolist() == [0.5, 1.5]
    assert 200 < len(late_edges) < 255


@pytest.mark.parametrize("max_bins", [2, 16, 255])
def test_many_values_get_bins_of_equal_size(max_bins):
    column = np.random.default_rng(0).lognormal(size=5100)
    (edges,) = edges_of(np.r_[column, np.full(900, np.nan)], max_bins=max_bins)
    sizes = np.bincount(np.searchsorted(edges, column))
    assert len(sizes) == max_bins
    assert sizes.max() - sizes.min() <= 1


def test_common_value_stands_alone_and_wastes_no_bins():
    rng = np.random.default_rng(0)
    column = np.where(rng.random(20_000) < 0.9, 0, rng.normal(size=20_000))
    (edges,) = edges_of(column)
    bins = np.searchsorted(edges, column)
    assert 250 <= len(edges) < 255
    assert set(column[bins == np.searchsorted(edges, 0)]) == {0}


def test_empty_and_constant_columns_have_no_edges():
    assert [len(each) for each in edges_of(np.full(9, np.nan), np.ones(9))] == [0, 0]
