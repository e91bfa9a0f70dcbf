"""Where the bin edges fall. Every test also checks that NumPy, Numba and CUDA find the same ones."""

import tracemalloc

import cupy
import numpy as np
import pytest
from scipy.sparse import csr_array

from benchmarks.shards import run_workers
from gpuboost.data import binning, distinct, plain_quantiles, quantiles, row_sample, sampled_edges
from gpuboost.data.dataset import Dataset
from gpuboost.data.matrix import ArrayMatrix, ColumnMatrix, sparse_matrix
from gpuboost.data.targets import Targets
from gpuboost.kernels import loading, value_sets
from gpuboost.kernels.blocks import HEAD_ROWS
from gpuboost.kernels.cpu.distinct import collect_values
from gpuboost.kernels.records import MISSING_BIN
from gpuboost.kernels.sparse import SparseMatrix
from tests.support import regressor

KERNEL_LOADERS = {
    "portable": loading.numpy_kernels,
    "numba": lambda: loading.numba_kernels(2),
    "cuda": lambda: loading.cuda_kernels(0, 2),
}


def edges_of(*columns, max_bins=255, dtype=np.float64, weight=None):
    """The edges of each of these numeric columns, without their padding."""
    X = np.column_stack(columns).astype(dtype)
    dataset = Dataset.of_matrix(ArrayMatrix(X), Targets(np.zeros(len(X)), weight))
    label_counts = np.zeros(len(columns), int)

    results = []
    for load_kernels in KERNEL_LOADERS.values():
        kernels = load_kernels()
        with kernels.scope():
            results.append(
                binning.find_edges(dataset, label_counts, kernels, max_bins, seed=0)[0].edges.padded(256, np.inf)
            )
    portable_edges = results[0]
    for edges in results[1:]:
        assert edges.tobytes() == portable_edges.tobytes()
    return [edges[edges < np.inf] for edges in portable_edges]


def test_few_values_get_a_bin_each_cut_at_midpoints():
    (edges,) = edges_of([4, 1, np.nan, 2, 2, -0.0, 0.0])
    assert edges.tolist() == [0.5, 1.5, 3]


def test_lower_value_serves_where_the_midpoint_does_not_separate():
    """No float lies between two neighbouring floats, and the midpoint with an infinity is that infinity."""
    after_one = np.nextafter(1, 2)
    second_after_one = np.nextafter(after_one, 2)
    (edges,) = edges_of([-np.inf, 1, after_one, second_after_one, np.inf])
    assert edges.tolist() == [-np.inf, 1, after_one, second_after_one]


def test_midpoint_of_huge_values_does_not_overflow():
    huge = 2.0**1023
    (edges,) = edges_of([huge, 1.5 * huge])
    assert edges.tolist() == [1.25 * huge]


def test_values_outside_the_sample_still_get_their_bins(monkeypatch):
    """Both columns are constant in their first rows, and one has values that a small sample would miss."""
    monkeypatch.setattr(row_sample, "SAMPLE_ROWS", 500)
    with_rare_values = np.zeros(20_000)
    with_rare_values[7777] = 1
    with_rare_values[-1] = 2
    with_many_late_values = np.concatenate([np.zeros(5000), np.arange(15_000)])

    rare_edges, late_edges = edges_of(with_rare_values, with_many_late_values, dtype=np.float32)
    assert rare_edges.tolist() == [0.5, 1.5]
    assert 200 < len(late_edges) < 255


@pytest.mark.parametrize("max_bins", [2, 16, 255])
def test_many_values_get_bins_of_equal_size(max_bins):
    values = np.random.default_rng(0).lognormal(size=5100)
    missing_values = np.full(900, np.nan)
    (edges,) = edges_of(np.concatenate([values, missing_values]), max_bins=max_bins)
    bin_sizes = np.bincount(np.searchsorted(edges, values))
    assert len(bin_sizes) == max_bins
    assert bin_sizes.max() - bin_sizes.min() <= 1


def test_common_value_stands_alone_and_wastes_no_bins():
    rng = np.random.default_rng(0)
    is_zero = rng.random(20_000) < 0.9
    column = np.where(is_zero, 0, rng.normal(size=20_000))
    (edges,) = edges_of(column)
    assert 250 <= len(edges) < 255

    bins = np.searchsorted(edges, column)
    bin_of_zero = np.searchsorted(edges, 0)
    assert set(column[bins == bin_of_zero]) == {0}


def test_empty_and_constant_columns_have_no_edges():
    empty_edges, constant_edges = edges_of(np.full(9, np.nan), np.ones(9))
    assert len(empty_edges) == 0
    assert len(constant_edges) == 0


@pytest.mark.parametrize("load_kernels", KERNEL_LOADERS.values(), ids=KERNEL_LOADERS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("needs_guards", [False, True])
def test_plain_columns_take_a_short_cut_to_the_same_edges(load_kernels, dtype, needs_guards):
    steps = np.arange(1.0, 601)
    plain = [steps, steps - 300.5, np.ceil(steps / 3), np.where(steps > 100, np.nan, steps)]
    with_flaws = [
        steps - 300,  # a zero
        steps - 2.5,  # a few negative values
        np.maximum(steps, 4),  # a heavy value
        np.where(steps == 1, -99, steps - 999.5),  # a wide gap below the highest value
        np.where(steps == 1, 1, steps + 99),  # and above the lowest
        np.where(steps > 60, np.nan, np.ceil(steps / 2)),  # values with more than half a bin
        np.full(600, np.nan),
    ]
    X = np.column_stack(plain + with_flaws).astype(dtype)
    kernels = load_kernels()
    with kernels.scope():
        columns = kernels.sort_columns(X, np.arange(X.shape[1]))
        found = plain_quantiles.plain_edges(columns, kernels, 16, needs_guards)

    assert found.columns.tolist() == list(range(len(plain)))
    for column in found.columns:
        edges = (found.edges[column], found.quantiles[column])
        present = X[~np.isnan(X[:, column]), column]
        expected = quantiles.edges_of_rows(present, 16, needs_guards)
        assert [each.tolist() for each in edges] == [each.tolist() for each in expected]


# Weights


def varied_columns(n_rows):
    """Columns without ties, with a few, with many, with sentinels, and with missing values."""
    rng = np.random.default_rng(0)
    normal = rng.normal(size=n_rows)
    chance = rng.random(n_rows)
    return [
        normal,
        normal.round(4),
        normal.round(2),
        np.where(chance < 0.8, 0, normal),
        np.where(chance < 0.002, -9999, rng.standard_cauchy(n_rows)),
        np.where(chance < 0.1, np.nan, normal),
        np.full(n_rows, np.nan),
    ]


@pytest.mark.parametrize("sample_rows", [1 << 17, 10_000, 2500], ids=["whole", "all copies", "sampled"])
@pytest.mark.parametrize("max_bins", [16, 255])
def test_weights_give_the_edges_of_copies(sample_rows, max_bins, monkeypatch):
    monkeypatch.setattr(row_sample, "SAMPLE_ROWS", sample_rows)
    columns = varied_columns(3000)
    copies = np.where(columns[0] > 0.5, 3, 1)
    weighted = edges_of(*columns, weight=copies / 4, max_bins=max_bins)
    repeated = edges_of(*(np.repeat(column, copies) for column in columns), max_bins=max_bins)
    assert [edges.tolist() for edges in weighted] == [edges.tolist() for edges in repeated]


def test_doubling_every_row_changes_no_edge():
    columns = varied_columns(2100)
    doubled = edges_of(*(np.tile(column, 2) for column in columns))
    assert [edges.tolist() for edges in doubled] == [edges.tolist() for edges in edges_of(*columns)]


@pytest.mark.parametrize("sample_rows", [1 << 17, 4000], ids=["whole", "sampled"])
def test_bins_hold_equal_weight(sample_rows, monkeypatch):
    monkeypatch.setattr(row_sample, "SAMPLE_ROWS", sample_rows)
    values = np.random.default_rng(0).random(8000)
    weight = np.exp(6 * values)
    (edges,) = edges_of(values, weight=weight, max_bins=16)
    weight_by_bin = np.bincount(np.searchsorted(edges, values), weight)
    shares = weight_by_bin[weight_by_bin > 0] / weight.sum()
    assert len(shares) >= 13
    np.testing.assert_allclose(shares, 1 / len(shares), rtol=0.15)


def test_few_very_heavy_rows_leave_bins_for_the_others(monkeypatch):
    monkeypatch.setattr(row_sample, "SAMPLE_ROWS", 2000)
    values = np.random.default_rng(0).random(5000)
    (edges,) = edges_of(values, weight=np.where(np.arange(5000) < 10, 1e9, 1.0))
    assert len(edges) > 230


# Sentinels


def is_alone(sentinel, column, edges):
    return set(column[np.searchsorted(edges, column) == np.searchsorted(edges, sentinel)]) == {sentinel}


def ordinary_values(kind, n_rows):
    rng = np.random.default_rng(0)
    return {
        "normal": rng.normal(size=n_rows),
        "lognormal": rng.lognormal(size=n_rows),
        "negative": -rng.lognormal(size=n_rows),
        "two clusters": rng.random(n_rows) + 100 * rng.integers(2, size=n_rows),
        "counts": rng.integers(1000, size=n_rows).astype(float),
        "incomes": rng.lognormal(10.8, 0.7, n_rows).round(-3),
    }[kind]


@pytest.mark.parametrize(
    ("kind", "sentinels", "n_copies"),
    [
        ("lognormal", [-9999], 1),
        ("lognormal", [0], 1),
        ("lognormal", [-9999, -999, -1, 0, 999_999], 3),
        ("normal", [997, 998, 999, -np.inf, np.inf], 2),
        ("normal", [0, 1], 10),
        ("two clusters", [50], 1),
        ("two clusters", [40, 41], 3),
        ("counts", [-1, -2, 9999], 3),
        ("incomes", [999_999], 10),
    ],
    ids=str,
)
def test_rare_sentinels_get_a_bin_each(kind, sentinels, n_copies):
    column = np.concatenate([ordinary_values(kind, 10_000), np.repeat(sentinels, n_copies)])
    (edges,) = edges_of(column, dtype=np.float32)
    assert len(edges) < 255
    assert [sentinel for sentinel in sentinels if not is_alone(sentinel, column, edges)] == []


@pytest.mark.parametrize(
    ("kind", "sentinels"),
    [("lognormal", [-9999, 0, 999_999]), ("negative", [0, 9999]), ("two clusters", [50])],
    ids=str,
)
@pytest.mark.parametrize("n_missing", [0, 1000])
def test_sentinels_outside_the_sample_get_a_bin_each(kind, sentinels, n_missing, monkeypatch):
    monkeypatch.setattr(row_sample, "SAMPLE_ROWS", 2500)
    column = ordinary_values(kind, 10_000)
    column[len(column) - n_missing :] = np.nan
    unsampled_rows = np.setdiff1d(np.arange(len(column)), row_sample.spread_numbers(len(column), 2500, seed=0))
    column[unsampled_rows[: len(sentinels)]] = sentinels
    (edges,) = edges_of(column)
    assert len(edges) < 255
    present = column[~np.isnan(column)]
    assert [sentinel for sentinel in sentinels if not is_alone(sentinel, present, edges)] == []


@pytest.mark.parametrize("sign", [1, -1])
def test_zero_is_parted_from_a_tiny_amount_that_the_sample_missed_too(sign, monkeypatch):
    monkeypatch.setattr(row_sample, "SAMPLE_ROWS", 2500)
    column = sign * np.linspace(10, 100, 10_000)
    unsampled_rows = np.setdiff1d(np.arange(len(column)), row_sample.spread_numbers(len(column), 2500, seed=0))
    column[unsampled_rows[:2]] = [0, sign * 1e-3]
    (edges,) = edges_of(column)
    assert np.searchsorted(edges, 0) != np.searchsorted(edges, sign * 1e-3)


def test_values_beyond_the_guards_do_not_go_with_the_missing_ones(monkeypatch):
    monkeypatch.setattr(row_sample, "SAMPLE_ROWS", 1000)
    column = np.append(np.linspace(1, 2, 2000), np.full(1000, np.nan))
    model = regressor(n_estimators=1, learning_rate=1.0).fit(column[:, None], np.isnan(column))
    assert model.predict([[-9999], [1.5], [9999], [np.nan]]).round().tolist() == [0, 0, 0, 1]


def test_heavy_tails_take_few_bins():
    rng = np.random.default_rng(0)
    n_rows = 10_000
    columns = [rng.standard_cauchy(n_rows), rng.pareto(0.5, n_rows), rng.lognormal(0, 3, n_rows)]
    for column, edges in zip(columns, edges_of(*columns), strict=True):
        bin_sizes = np.bincount(np.searchsorted(edges, column))
        assert np.count_nonzero(bin_sizes >= n_rows // 255) >= 248


# Sparse matrices, batches and workers


def find_bins(matrices, weight=None, max_bins=255, label_counts=None):
    """The layout and the typical values, from a stream of these matrices."""
    n_rows = sum(matrix.shape[0] for matrix in matrices)
    n_features = matrices[0].shape[1]
    dataset = Dataset(lambda: matrices, n_features, Targets(np.zeros(n_rows), weight), is_streamed=True)
    if label_counts is None:
        label_counts = np.zeros(n_features, int)
    return binning.find_edges(dataset, label_counts, loading.numpy_kernels(), max_bins, seed=0)


def find_bins_on_workers(matrices, weight, max_bins):
    """What each worker finds. Each has one of the matrices, and one more has no rows."""
    bounds = np.cumsum([0, *(matrix.shape[0] for matrix in matrices), 0])
    n_workers = len(matrices) + 1
    n_features = matrices[0].shape[1]

    def work(communicator):
        rank = communicator.rank
        rows = np.arange(bounds[rank], bounds[rank + 1])
        own_weight = None if weight is None else weight[rows]
        targets = Targets(np.zeros(len(rows)), own_weight, communicator=communicator)
        dataset = Dataset(lambda: matrices[rank : rank + 1], n_features, targets, row_numbers=rows)
        return binning.find_edges(dataset, np.zeros(n_features, int), loading.numpy_kernels(), max_bins, seed=0)

    return run_workers(work, n_workers)


def as_bytes(found):
    layout, typical_values = found
    arrays = [layout.edges.values, layout.edges.starts, typical_values.values, typical_values.starts]
    arrays += [layout.common_codes, layout.rare_shares]
    return [array.tobytes() for array in arrays]


def with_some_explicit_zeros(X):
    is_stored = (X != 0) | (np.arange(len(X))[:, None] % 7 == 0)
    return sparse_matrix(csr_array((X[is_stored], np.nonzero(is_stored)), X.shape))


def awkward_table(n_rows, dtype):
    rng = np.random.default_rng(1)
    is_rare = rng.random(n_rows) < 0.1
    columns = [
        *varied_columns(n_rows),
        np.zeros(n_rows),
        np.ones(n_rows),
        is_rare,
        -1.0 * is_rare,
        rng.choice([0, -0.0, 1e-40, -1e-40, -2, np.inf, -np.inf, np.nan], n_rows),
        np.where(is_rare, rng.normal(size=n_rows), 1e-40),
        rng.integers(16, size=n_rows),
        rng.integers(17, size=n_rows),  # With 16 bins, only its zero is one value too many.
        np.arange(n_rows) // 100,  # No batch has too many values, but all together have.
    ]
    return np.column_stack(columns).astype(dtype)


@pytest.mark.parametrize("sample_rows", [1 << 17, 700], ids=["whole", "sampled"])
@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_sparse_rows_give_the_bins_of_dense_ones(dtype, is_weighted, sample_rows, monkeypatch):
    monkeypatch.setattr(row_sample, "SAMPLE_ROWS", sample_rows)
    monkeypatch.setattr(distinct, "ENTRIES_PER_BLOCK", 3000)
    monkeypatch.setattr(value_sets, "FEWEST_PAIRS_TO_MERGE", 100)
    monkeypatch.setattr(sampled_edges, "ENTRIES_PER_BLOCK", 3000)
    X = awkward_table(2000, dtype)
    weight = np.exp(2 * X[:, 0], dtype=np.float64) if is_weighted else None
    expected = as_bytes(find_bins([ArrayMatrix(X)], weight, max_bins=16))

    assert as_bytes(find_bins([with_some_explicit_zeros(X)], weight, max_bins=16)) == expected
    mixed = [with_some_explicit_zeros(X[:900]), ArrayMatrix(X[900:1200]), sparse_matrix(csr_array(X[1200:]))]
    for found in [find_bins(mixed, weight, max_bins=16), *find_bins_on_workers(mixed, weight, max_bins=16)]:
        assert as_bytes(found) == expected


def test_sparse_batches_may_share_their_memory():
    X = np.arange(1.0, 601)[:, None]
    batch = csr_array(np.ones((200, 1)))

    def read_matrices():
        for rows in np.split(X, 3):
            batch.data[:] = rows[:, 0]
            yield sparse_matrix(batch)

    dataset = Dataset(read_matrices, 1, Targets(np.zeros(600), None), is_streamed=True)
    found = binning.find_edges(dataset, np.zeros(1, int), loading.numpy_kernels(), 255, seed=0)
    assert as_bytes(found) == as_bytes(find_bins([ArrayMatrix(X)]))


def test_wide_sparse_table_costs_its_entries_and_columns(monkeypatch):
    """Dense, even one row in a hundred would take 32 MB. Only the first column has many values."""
    n_rows, n_columns = 4000, 100_000
    rows = np.arange(n_rows)
    cells = np.tile(rows, 2), np.append(np.zeros(n_rows, int), 1 + 20 * rows)
    matrix = sparse_matrix(csr_array((np.append(1 + rows, np.ones(n_rows)), cells), (n_rows, n_columns)))
    monkeypatch.delattr(SparseMatrix, "read")

    tracemalloc.start()
    layout, typical_values = find_bins([matrix])
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 200 * n_columns
    assert layout.edges.values[layout.edges.starts[1] :].tolist() == [0.5] * n_rows
    assert len(layout.edges[0]) == 254
    assert len(typical_values.values) == 48 + (n_columns - 1) + n_rows


def test_typical_values_are_finite_and_reach_from_end_to_end():
    rows = np.arange(95)
    columns = [np.where(rows < 5, -np.inf, rows % 3), np.full(95, np.nan), rows, rows % 2]
    _, typical_values = find_bins([ArrayMatrix(np.column_stack(columns))], label_counts=np.array([0, 0, 0, 2]))
    assert [typical_values[feature].tolist() for feature in range(4)] == [[0, 1, 2], [], list(range(0, 95, 2)), []]


# Common bins


@pytest.mark.parametrize("to_matrix", [ArrayMatrix, with_some_explicit_zeros], ids=["dense", "sparse"])
def test_common_bins_of_a_small_table_are_exact(to_matrix):
    rows = np.arange(1000)
    columns = [
        rows < 100,
        rows >= 250,
        np.where(rows < 200, rows % 3 - 1, 0),
        np.where(rows < 50, rows, np.nan),
        np.where(rows < 300, rows + 1, 0),
        np.full(1000, 7),
    ]
    layout, _ = find_bins([to_matrix(np.column_stack(columns))])
    assert layout.common_codes.tolist() == [0, 1, 1, MISSING_BIN, 0, 0]
    assert layout.rare_shares.tolist() == pytest.approx([0.1, 0.25, 0.133, 0.05, 0.3, 0])


def test_common_bins_of_sorted_labels_ignore_the_weights():
    codes = np.repeat([0, 1, 2], [3000, 16_000, 1000])
    X = np.column_stack([codes, np.where(codes == 1, np.nan, codes)])
    layout, _ = find_bins([ArrayMatrix(X)], weight=np.where(codes == 0, 100.0, 1), label_counts=np.array([3, 3]))
    assert layout.common_codes.tolist() == [1, MISSING_BIN]
    assert layout.rare_shares.tolist() == pytest.approx([0.2, 0.2], abs=0.002)


def test_mostly_absent_column_has_the_bin_of_zero_whatever_the_sample_shows():
    column = np.zeros(5000)
    column[row_sample.spread_numbers(5000, binning.COUNTED_ROWS, seed=0)] = -1
    layout, _ = find_bins([sparse_matrix(csr_array(column[:, None]))])
    assert layout.edges[0].tolist() == [-0.5]
    assert layout.common_codes.tolist() == [1]


# The kernels


def unaligned(X):
    copy = np.empty(X.nbytes + 1, np.uint8)[1:].view(X.dtype).reshape(X.shape)
    copy[:] = X
    return copy


FORMS = {
    "by row": ArrayMatrix,
    "by column": lambda X: ArrayMatrix(np.asfortranarray(X)),
    "with gaps": lambda X: ArrayMatrix(np.repeat(X, 2, axis=1)[:, ::2]),
    "backwards": lambda X: ArrayMatrix(X[::-1].copy()[::-1]),
    "unaligned": lambda X: ArrayMatrix(unaligned(X)),
    "columns": lambda X: ColumnMatrix(list(X.T)),
}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("kernel_name", KERNEL_LOADERS)
def test_distinct_values_in_any_layout(kernel_name, dtype):
    """The rows fill several blocks, and some values are only in the last of them."""
    n_rows = HEAD_ROWS + 300
    rows = np.arange(n_rows)
    is_last = rows == n_rows - 1
    roots = np.sqrt(rows % 255)
    odd_values = np.array([-0.0, 1e-40, -1e-40, np.nan, np.inf, -np.inf])[rows % 6]
    columns = [rows, rows % 2, np.where(is_last, -5, rows % 2), roots, np.where(is_last, -5, roots), odd_values]
    X = np.column_stack([*columns, np.full(n_rows, np.nan), rows % 3, is_last, rows % 4]).astype(dtype)
    is_wanted = np.arange(10) != 7
    subnormals = [] if dtype == np.float32 else [-1e-40, 1e-40]
    expected = {
        1: [0, 1],
        2: [-5, 0, 1],
        3: X[:255, 3].tolist(),
        5: sorted([-np.inf, 0, np.inf, *subnormals]),
        6: [],
        8: [0, 1],
        9: [0, 1, 2, 3],
    }

    kernels = KERNEL_LOADERS[kernel_name]()
    kernels.limits = kernels.limits._replace(block_cells=5000)
    for to_matrix in FORMS.values():
        with kernels.scope():
            found = kernels.distinct_values(to_matrix(X), is_wanted, 255)
        lists = found.lists()
        assert {column: lists[column].tolist() for column in np.flatnonzero(found.is_open)} == expected
        assert not np.signbit(lists.values[lists.values == 0]).any()


@pytest.mark.parametrize("form", FORMS)
def test_any_layout_gives_the_same_sample(form, monkeypatch):
    monkeypatch.setattr(row_sample, "SAMPLE_ROWS", 700)
    X = awkward_table(1500, np.float32)
    dataset = Dataset.of_matrix(FORMS[form](X), Targets(np.zeros(len(X)), None))
    found = binning.find_edges(dataset, np.zeros(X.shape[1], int), loading.numba_kernels(2), 16, seed=0)
    assert as_bytes(found) == as_bytes(find_bins([sparse_matrix(csr_array(X))], max_bins=16))


def test_flags_by_column_need_no_copy_and_no_kernel_of_their_own():
    X = np.zeros((50_000, 200), np.float32, order="F")
    X[::7] = 1
    dataset = Dataset.of_matrix(ArrayMatrix(X), Targets(np.zeros(len(X)), None))
    kernels = loading.numba_kernels(2)
    kernels.distinct_values(ArrayMatrix(np.eye(2, dtype=np.float32)), np.ones(2, bool), 255)
    n_versions = len(collect_values.signatures)

    tracemalloc.start()
    layout, _ = binning.find_edges(dataset, np.zeros(200, int), kernels, 255, seed=0)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert layout.edges.values.tolist() == [0.5] * 200
    assert peak_bytes < X.nbytes // 10
    assert len(collect_values.signatures) == n_versions


def test_more_columns_need_no_more_waits_for_a_gpu(machine):
    kernels = loading.cuda_kernels(0, 1)
    columns = [*varied_columns(600), np.arange(600) % 2, np.arange(1, 601)]
    waits = []
    for n_copies in (1, 1, 4):  # The first time may load kernels.
        X = np.column_stack(columns * n_copies)
        dataset = Dataset.of_matrix(ArrayMatrix(cupy.asarray(X), kernels.take_rows), Targets(np.zeros(len(X)), None))
        machine.counters.clear()
        with kernels.scope():
            binning.find_edges(dataset, np.zeros(X.shape[1], int), kernels, 16, seed=0)
        waits.append(machine.counters["waits"])
    assert waits[2] == waits[1] > 0
