"""No result depends on which features are kept as entries or in packs, and the library chooses so as to save."""

from dataclasses import replace

import numba
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

from benchmarks.shards import fit_on_threads
from gpuboost.engine import booster, devices, training_data
from gpuboost.kernels import binned, cpu, loading
from gpuboost.kernels.binned import BinLayout
from gpuboost.kernels.cells import NO_CELL, lay_out_cells
from gpuboost.kernels.cpu import binning, cell_index, scans
from gpuboost.kernels.lockstep import Lockstep
from gpuboost.kernels.packing import pack_features
from gpuboost.kernels.ragged import Ragged
from gpuboost.kernels.records import MISSING_BIN, N_BINS
from tests.support import KERNEL_SETS, assert_same_outcome, classifier, fit_everywhere, make_data, outcome, regressor
from tests.test_batches import cut

N_FEATURES = 14
CATEGORICAL = [2, 3, 5]


@numba.njit
def sort_categories(keys, rough_keys, order):
    scans.sort_categories(keys, rough_keys, order)


def make_table(n_rows=400, seed=0):
    """Continuous columns, small whole numbers, flags and a constant, from full to nearly all zeros."""
    X, _ = make_data(n_rows, N_FEATURES, seed=seed, missing=0.02)
    chance, noise = make_data(n_rows, N_FEATURES, seed=seed + 100)
    X[:, 2:5] = np.rint(2 * X[:, 2:5])
    X[:, 5:9] = X[:, 5:9] > 0
    X[chance > np.linspace(2, -1.9, N_FEATURES)] = 0
    X[:, 9] = 7
    return X, np.nan_to_num(X) @ np.arange(1, N_FEATURES + 1) + 9 * np.isnan(X[:, 4]) + noise


def force_layout(patch, seed, sparse_share):
    """Make a random share of the features sparse, each with any of its bins as the common one."""
    find_edges = training_data.find_edges

    def find_other_layout(*arguments):
        layout, typical_values = find_edges(*arguments)
        rng = np.random.default_rng(seed)
        any_codes = rng.integers(0, layout.n_value_bins)
        missing_codes = np.full(layout.n_features, MISSING_BIN)
        codes = np.choose(rng.integers(0, 3, layout.n_features), [layout.zero_codes, any_codes, missing_codes])
        rare_shares = np.where(rng.random(layout.n_features) < sparse_share, 0.0, 1.0)
        return replace(layout, common_codes=codes.astype(np.uint8), rare_shares=rare_shares), typical_values

    patch.setattr(training_data, "find_edges", find_other_layout)
    patch.setattr(binned, "ROW_COST", 0)
    patch.setattr(cpu, "LARGEST_FREE_PACK", N_BINS)
    patch.setattr(cpu, "CELLS_PER_THREAD", 100)
    patch.setattr(cell_index, "FEWEST_BAND_CELLS", 50)
    patch.setattr(cell_index, "STRIPE_CELLS", 120 if seed % 2 else 10_000)
    patch.setattr(cell_index, "FEWEST_ENTRIES_IN_STRIPE", 1)
    patch.setattr(cell_index, "FREE_SPARE_ENTRIES", 10 if seed % 4 else 0)
    patch.setattr(binning, "CACHED_BYTES", 0 if seed % 3 else 10_000)


OPTIONS = {
    "plain": {},
    "draws": {"max_features": 0.5, "max_features_per_tree": 0.6, "random_splits": 0.5, "bootstrap": True},
    "one feature a round": {"max_features_per_tree": 0.01, "n_estimators": 8, "max_depth": 2, "min_samples_leaf": 40},
    "subsets, best first": {"categorical_features": CATEGORICAL, "max_depth": None, "max_leaf_nodes": 9},
    "refitted": {"loss": "absolute_error", "subsample": 0.7, "max_depth": 3},
    "constrained": {
        "monotonic_cst": {6: -1, 10: 1},
        "interaction_cst": [range(8), range(5, N_FEATURES)],
        "max_features": 0.4,
        "l1_regularization": 0.1,
    },
    "tiny nodes": {"max_depth": None, "min_samples_leaf": 1, "n_estimators": 1, "max_bins": 40},
}


def fit_arguments(n_rows):
    """Weights, and validation rows that reach bins which no training row does."""
    X_val, y_val = make_table(60, seed=1)
    X_val[::7] = np.nan
    return {"sample_weight": 1.0 + np.arange(n_rows) % 3, "X_val": X_val, "y_val": y_val}


@settings(max_examples=150)
@given(
    options=st.sampled_from(list(OPTIONS)),
    seed=st.integers(0, 1000),
    sparse_share=st.sampled_from([0.0, 0.5, 1.0]),
    is_sparse_input=st.booleans(),
    is_weighted=st.booleans(),
)
def test_any_layout_on_the_cpu(options, seed, sparse_share, is_sparse_input, is_weighted):
    X, y = make_table(seed=seed % 3)
    arguments = fit_arguments(len(y)) if is_weighted else {}
    model = regressor(**{"n_estimators": 2, "random_state": seed, "n_jobs": 3} | OPTIONS[options])
    expected = outcome(model.fit(X, y, **arguments), X)
    given_X = sparse.csr_array(X) if is_sparse_input and "categorical_features" not in OPTIONS[options] else X
    with pytest.MonkeyPatch.context() as patch:
        force_layout(patch, seed, sparse_share)
        assert_same_outcome(expected, outcome(model.fit(given_X, y, **arguments), X))


@pytest.mark.parametrize("sparse_share", [0.5, 1.0])
@pytest.mark.parametrize("options", OPTIONS)
def test_any_layout_in_lockstep(options, sparse_share, monkeypatch):
    X, y = make_table(200)
    arguments = fit_arguments(len(y)) if sparse_share < 1 else {}
    model = regressor(**{"n_estimators": 1} | OPTIONS[options])
    expected = model.fit(X, y, **arguments).fingerprint_
    force_layout(monkeypatch, len(options), sparse_share)
    followers = [loading.numba_kernels(2), loading.cuda_kernels(0, 2)]
    monkeypatch.setattr(devices, "training_kernels", lambda *_: Lockstep(followers))
    assert model.fit(X, y, **arguments).fingerprint_ == expected


def test_entries_on_every_kernel_set_and_in_the_standard(monkeypatch):
    strict = pytest.importorskip("array_api_strict")
    X, y = make_table(150)
    weight = 1.0 + np.arange(len(y)) % 3
    model = classifier(n_estimators=1, max_depth=3)
    expected = outcome(model.fit(X, y > np.median(y), weight), X)
    force_layout(monkeypatch, 0, 0.5)
    assert_same_outcome(
        expected, outcome(fit_everywhere(model, sparse.csr_array(X), y > np.median(y), sample_weight=weight), X)
    )
    model.set_params(kernels="portable", device="auto").fit(strict.asarray(X), y > np.median(y), weight)
    assert_same_outcome(expected, outcome(model, X))


@pytest.mark.parametrize("options", ["draws", "subsets, best first", "one feature a round"])
def test_entries_on_workers(options, monkeypatch):
    """The first worker has three rows, so most cells have entries only on the others."""
    X, y = make_table(300)
    model = regressor(**{"n_estimators": 2} | OPTIONS[options])
    expected = model.fit(X, y).fingerprint_
    force_layout(monkeypatch, 1, 0.7)
    fitted = fit_on_threads(model, list(cut([X, y], [3, 120])), [], owners=[1, 0, 2])
    assert [each.fingerprint_ for each in fitted] == [expected] * 3


def test_counts_do_not_overflow_beside_large_sums(monkeypatch):
    """Outliers leave a cell of the Numba kernels only ten bits for its count."""
    X, y = make_table(5000)
    y[::400] *= 1e9
    model = regressor(n_estimators=1, loss="squared_error")
    expected = outcome(model.set_params(kernels="portable").fit(X, y), X)
    force_layout(monkeypatch, 2, 0.7)
    assert_same_outcome(expected, outcome(model.set_params(kernels="tuned").fit(X, y), X))


@given(st.lists(st.sampled_from([-1e60, -2.0, -1.0 - 1e-9, -1.0, -0.0, 0.0, 1e-60, 1.0, 1.0 + 1e-9]), max_size=N_BINS))
def test_categories_sort_by_their_exact_keys_and_then_in_order(keys):
    """Some of these keys are equal as float32, or in their leading bits."""
    order = np.empty(len(keys), np.int64)
    sort_categories(np.array(keys, np.float64), np.empty(N_BINS, np.int32), order)
    assert order.tolist() == np.argsort(keys, kind="stable").tolist()


def one_hot(n_rows, n_labels):
    """Two continuous columns, and then the flags of two columns with so many labels."""
    X, y = make_data(n_rows, 2)
    labels = np.arange(n_rows) % n_labels, np.arange(n_rows) * n_labels // n_rows
    return np.column_stack([X, *(np.eye(n_labels)[each] for each in labels)]), y + 3 * (labels[0] == 5)


def inputs_of_fit(model, X, y, monkeypatch):
    """The binned rows and the cells of a fit on the Numba kernels."""
    found = []
    make_plan = booster.make_plan

    def make_and_keep_plan(data, *arguments):
        plan = make_plan(data, *arguments)
        found.append((data.binned, plan.cells))
        return plan

    monkeypatch.setattr(booster, "make_plan", make_and_keep_plan)
    model.set_params(**KERNEL_SETS["numba"]).fit(X, y)
    return found[0]


@pytest.mark.parametrize("container", [np.asarray, np.asfortranarray, sparse.csr_array])
def test_exclusive_flags_take_one_entry_a_row_and_one_cell_each(container, monkeypatch):
    X, y = one_hot(2000, 100)
    bins, cells = inputs_of_fit(regressor(n_estimators=1), container(X), y, monkeypatch)
    assert bins.layout.dense_features.tolist() == [0, 1]
    assert (bins.storage.entries.lengths == 2).all()
    assert cells.n_sparse_cells == 1 + 200


def test_features_that_cannot_split_have_no_cells(monkeypatch):
    X, y = one_hot(2000, 100)
    X = np.column_stack([X, np.full((len(y), 50), 3.0), np.full((len(y), 50), np.nan)])
    _, cells = inputs_of_fit(regressor(n_estimators=1, min_samples_leaf=21), X, y, monkeypatch)
    assert (cells.n_sparse_cells, cells.count_dense_cells(X.shape[1])) == (1, 2 * N_BINS)


def test_a_flag_with_just_the_rows_of_a_leaf_is_used():
    X, y = one_hot(2000, 100)
    nodes = regressor(n_estimators=1, min_samples_leaf=20).fit(X, 100.0 * X[:, 7] + y).model_.forest.nodes
    assert (nodes["feature"][0], nodes["count"][2]) == (7, 20)


def layout_of(n_value_bins, rare_share=1.0):
    edges = Ragged.of_lists([np.arange(count - 1.0) for count in n_value_bins])
    n_features = len(n_value_bins)
    return BinLayout(edges, np.zeros(n_features, bool), np.zeros(n_features, np.uint8), np.full(n_features, rare_share))


def test_cells_are_the_bins_with_entries():
    layout = layout_of([2, 3, 2], rare_share=0.0)
    entry_counts = np.concatenate([[0, 5, 0], [0, 0, 2, 3], [0, 4, 0]])
    cells = lay_out_cells(layout, entry_counts, fewest_entries=5)
    assert cells.sparse_features.tolist() == [0, 1]
    assert cells.sparse_starts.tolist() == [1, 2, 4]
    assert cells.sparse_codes[1:].tolist() == [1, 2, MISSING_BIN]
    assert np.flatnonzero(cells.cell_of_bin != NO_CELL).tolist() == [1, 5, 6]


@given(st.lists(st.sampled_from([1, 2, 2, 3, 7, 20, 127, 128, 255]), min_size=1, max_size=20), st.integers(0, 9))
def test_packs_give_back_their_codes(n_value_bins, seed):
    packing = pack_features(layout_of(n_value_bins))
    digits = np.random.default_rng(seed).integers(0, packing.radixes)
    codes = np.where(digits == n_value_bins, MISSING_BIN, digits)
    assert packing.sizes.max() <= N_BINS
    assert packing.unpack(packing.pack(codes)[:, None])[:, 0].tolist() == codes.tolist()


def test_five_flags_share_a_byte():
    assert pack_features(layout_of([255, *[2] * 10])).sizes.tolist() == [256, 3**5, 3**5]
