"""The promise: equal bytes across kernel sets, threads, launch shapes, pools and memory layouts.

`fit_everywhere` fits on every kernel set and asserts that they agree, so several tests here need no other assertion.
"""

import itertools

import array_api_strict
import cupy
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuboost.kernels import cpu
from gpuboost.kernels.arrays import to_host
from gpuboost.kernels.cuda import kernels as cuda
from gpuboost.kernels.portable import PortableKernels
from tests.support import (
    KERNEL_SETS,
    assert_same_outcome,
    fit_everywhere,
    is_spared,
    make_data,
    model_for,
    on_each_kernel_set,
    outcome,
    regressor,
)

# Each makes a column of n rows.
COLUMNS = {
    "normal": lambda rng, n: rng.normal(size=n),
    "few values": lambda rng, n: rng.integers(0, 4, n),
    "constant": lambda rng, n: np.full(n, 3.0),
    "empty": lambda rng, n: np.full(n, np.nan),
    "gaps": lambda rng, n: np.where(rng.random(n) < 0.3, np.nan, rng.normal(size=n)),
    "flag or missing": lambda rng, n: np.where(rng.random(n) < 0.5, np.nan, 1.0),
    "mostly zero": lambda rng, n: np.where(rng.random(n) < 0.6, 0.0, rng.normal(size=n)),
    "float32 subnormals": lambda rng, n: rng.choice([-1e-40, -0.0, 0.0, 1e-45, 1e-39, 2e-38, -2e-38], n),
    "float64 subnormals": lambda rng, n: rng.choice([-1e-310, 0.0, 5e-324, 1e-323, 1e-300], n),
    "extremes": lambda rng, n: rng.choice([-np.inf, -3e38, 0.0, 1.0, 3e38, np.inf, np.nan], n),
}
PARAMETERS = st.fixed_dictionaries(
    {
        "n_estimators": st.integers(1, 3),
        "learning_rate": st.sampled_from([0.1, 1.0]),
        "max_depth": st.sampled_from([3, None, 1, 6]),
        "max_leaf_nodes": st.sampled_from([None, 2, 5, 17]),
        "min_samples_leaf": st.sampled_from([1, 1, 4]),
        "min_samples_group": st.sampled_from([1, 1, 30]),
        "max_bins": st.sampled_from([255, 2, 17]),
        "l2_regularization": st.sampled_from([0.0, 1.0]),
        "min_split_gain": st.sampled_from([0.0, 0.0, 0.1]),
        "min_child_weight": st.sampled_from([0.0, 1e-3, 1.5]),
        "max_delta_step": st.sampled_from(["auto", 0.5]),
        "subsample": st.sampled_from([1.0, 0.6]),
        "bootstrap": st.booleans(),
        "max_features": st.sampled_from([1.0, 0.5]),
        "max_features_per_tree": st.sampled_from([1.0, 0.6]),
        "random_splits": st.sampled_from([0.0, 0.0, 0.5, 1.0]),
        "depth_spread": st.sampled_from([0, 0, 3]),
        "random_state": st.integers(0, 2**32 - 1),
    }
).map(lambda drawn: drawn | {"depth_spread": 0} if drawn["max_depth"] is None else drawn)


@settings(max_examples=120)
@given(
    parameters=PARAMETERS,
    kinds=st.lists(st.sampled_from(list(COLUMNS)), min_size=1, max_size=5),
    copies=st.sampled_from([1, 2, 9]),
    n_rows=st.sampled_from([300, 40, 7, 3]),
    n_classes=st.sampled_from([0, 2, 3]),
    dtype=st.sampled_from([np.float32, np.float64]),
    outlier=st.sampled_from([1, 1e9]),
    weighted=st.booleans(),
    seed=st.integers(0, 1000),
)
def test_awkward_data(parameters, kinds, copies, n_rows, n_classes, dtype, outlier, weighted, seed):
    rng = np.random.default_rng(seed)
    columns = [COLUMNS[kind](rng, n_rows) for kind in kinds]
    X = np.tile(np.column_stack(columns), copies).astype(dtype)
    # The target has few values, so that many splits tie.
    y = (X[:, 0] > 0) + np.isnan(X[:, -1]) + rng.integers(0, 3, n_rows).astype(float)
    if n_classes:
        y %= n_classes
        y[:n_classes] = np.arange(n_classes)  # Every class must have a row.
    else:
        y[0] *= outlier
    weight = None
    if weighted and n_rows > 7:
        weight = rng.choice([0.25, 1.0, 7.0, 1e-30], n_rows, p=[0.3, 0.4, 0.29, 0.01])
    has_many_nodes = n_rows > 40 and parameters["max_depth"] != 1
    is_costly = has_many_nodes or is_spared(parameters)
    fit_everywhere(model_for(n_classes, **parameters), X, y, is_costly=is_costly, sample_weight=weight)


@pytest.mark.parametrize("n_classes", [0, 2])
def test_sums_that_overflow_32_bits(n_classes):
    """A GPU sums in 32-bit cells. Thousands of rows of one sign in one bin wrap them, and so does one heavy row."""
    X, y = make_data(9000, 3, n_classes)
    if n_classes:
        X[:, 2] = y
    else:
        X[:, 2] = y > np.median(y) - 1e-9
    one_heavy_row = np.ones(len(y))
    one_heavy_row[0] = 1e7
    fit_everywhere(model_for(n_classes, n_estimators=2), X, y)
    fit_everywhere(model_for(n_classes, n_estimators=2), X, y, sample_weight=one_heavy_row)


def test_outlier_that_leaves_few_bits_for_counts():
    X, y = make_data(9000, 3)
    y[5] = 1e12
    y[6] = -1e12
    fit_everywhere(regressor(n_estimators=2), X, y)


def test_more_classes_than_tree_slots():
    n_classes = 35
    X, y = make_data(400, 3, n_classes)
    model = model_for(n_classes, n_estimators=2, max_depth=None, max_leaf_nodes=4)
    fit_everywhere(model, X, y, is_costly=True)


def test_trees_deeper_than_a_word_has_bits():
    """Every other target is 0 and the rest rise, so each split cuts only a row or two off the end."""
    row = np.arange(160)
    X = row[:, None].astype(float)
    y = (row % 2) * (1 + row / 100)
    model = fit_everywhere(regressor(n_estimators=1, max_depth=None, min_samples_leaf=1, l2_regularization=0.0), X, y)
    assert model.model_.forest.depth.max() > 64


def test_more_nodes_in_a_wave_than_threads_in_a_block():
    X, y = make_data(2500, 2)
    for max_leaf_nodes in (None, 700):
        model = regressor(n_estimators=1, max_depth=12, max_leaf_nodes=max_leaf_nodes, min_samples_leaf=1)
        fit_everywhere(model, X, y, is_costly=True)


WAYS_TO_GROW = {
    "levels": {"max_depth": 5},
    "best first": {"max_depth": None, "max_leaf_nodes": 20},
    "sampled": {
        "subsample": 0.7,
        "bootstrap": True,
        "max_features": 0.6,
        "max_features_per_tree": 0.9,
        "random_splits": 0.5,
        "depth_spread": 1,
    },
}


class Reference:
    """A fit by the portable kernels on NumPy, which other fits of the same data must equal."""

    def __init__(self, way_to_grow, n_classes):
        self.n_classes = n_classes
        self.parameters = WAYS_TO_GROW[way_to_grow] | {"n_estimators": 2}
        self.X, self.y = make_data(1500, 40, n_classes, missing=0.05, dtype=np.float32)
        self.X[:, 7] = np.rint(self.X[:, 7])  # A column with few values is binned in another way.
        model = model_for(n_classes, **self.parameters, kernels="portable")
        self.expected = outcome(model.fit(self.X, self.y), self.X)

    def check(self, X=None, **choices):
        """Fit with these further parameters, perhaps on another form of the features, and compare."""
        model = model_for(self.n_classes, **self.parameters, **choices)
        model.fit(self.X if X is None else X, self.y)
        model.set_params(kernels="tuned")
        assert_same_outcome(self.expected, outcome(model, self.X))
        return model


@pytest.fixture(scope="module", params=list(itertools.product(WAYS_TO_GROW, (0, 3))), ids=str)
def reference(request):
    way_to_grow, n_classes = request.param
    return Reference(way_to_grow, n_classes)


@pytest.mark.parametrize("n_jobs", [1, 2, 3, 7])
def test_thread_counts(reference, n_jobs, monkeypatch):
    monkeypatch.setattr(cpu, "CELLS_PER_THREAD", 1)
    monkeypatch.setattr(cpu.workspace, "ROWS_PER_BLOCK", 100)
    reference.check(n_jobs=n_jobs)


@pytest.mark.parametrize(
    "shapes",
    [
        {"processors": 1, "row_threads": 32, "histogram_threads": 32, "choose_threads": 32},
        {"processors": 11, "row_threads": 96, "histogram_threads": 160, "min_share": 7},
        {"shared_bytes": 64 * 1024},
        {"shared_bytes": 48 * 1024, "histogram_threads": 256},
    ],
    ids=["one warp", "odd sizes", "64 KB card", "48 KB card"],
)
def test_launch_shapes(reference, shapes, monkeypatch):
    usual = cuda.device_shapes(0)
    monkeypatch.setattr(cuda, "device_shapes", lambda _: usual._replace(**shapes))
    assert reference.check(device="cuda").kernels_ == "cuda"


@pytest.mark.parametrize("name", ["portable", "numba", "cuda"])
def test_small_pool_and_blocks(reference, name, monkeypatch):
    for kernels in (PortableKernels, cpu.CpuKernels, cuda.CudaKernels):
        small_limits = kernels.limits._replace(pool_bytes=3_500_000, block_cells=9000, speculation=3)
        monkeypatch.setattr(kernels, "limits", small_limits)
    reference.check(**KERNEL_SETS[name])


def test_portable_kernels_on_other_libraries(reference):
    assert reference.check(**KERNEL_SETS["portable on cupy"]).device_ == "cuda:0"
    strict = array_api_strict.asarray(reference.X, device=array_api_strict.Device("device1"))
    assert reference.check(strict, device="auto", kernels="portable").kernels_ == "portable"


def read_only(X):
    X = X.copy()
    X.flags.writeable = False
    return X


# Each gives the same values in another form.
LAYOUTS = {
    "column-major": np.asfortranarray,
    "strided": lambda X: np.repeat(np.repeat(X, 2, axis=0), 3, axis=1)[::2, ::3],
    "reversed": lambda X: X[::-1, ::-1].copy()[::-1, ::-1],
    "big-endian": lambda X: X.astype(">f4"),
    "unaligned": lambda X: np.frombuffer(b" " + X.tobytes(), X.dtype, offset=1).reshape(X.shape),
    "read-only": read_only,
    "float64": lambda X: X.astype(np.float64),
    "list": lambda X: X.tolist(),
    "device": cupy.asarray,
    "device, column-major": lambda X: cupy.asarray(X.T.copy()).T,
    "strict": array_api_strict.asarray,
}


@on_each_kernel_set
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_memory_layouts(layout, kernel_set):
    X, y = make_data(missing=0.1, dtype=np.float32)
    X[:, 4] = np.rint(X[:, 4])
    expected = regressor(**KERNEL_SETS["portable"]).fit(X, y)
    laid_out = layout(X)
    model = regressor(**kernel_set).fit(laid_out, y)
    assert model.fingerprint_ == expected.fingerprint_
    assert to_host(model.predict(laid_out)).tobytes() == expected.predict(X).tobytes()


PRECISIONS = st.sampled_from([np.float32, np.float64])


@settings(max_examples=25)
@given(
    n_features=st.sampled_from([3, 120]),
    n_classes=st.sampled_from([0, 2, 4]),
    fit_dtype=PRECISIONS,
    predict_dtype=PRECISIONS,
    scale=st.sampled_from([1.0, 1e-38, 1e38]),
)
def test_prediction_at_and_beside_thresholds(n_features, n_classes, fit_dtype, predict_dtype, scale):
    """The scales put thresholds among float32's subnormals and near its overflow, where narrowing them is delicate."""
    X, y = make_data(200, n_features, n_classes, missing=0.1)
    model = model_for(n_classes, n_estimators=3).fit((X * scale).astype(fit_dtype), y)
    thresholds = model.model_.forest.nodes["threshold"]
    values = np.append(thresholds, [np.nan, -np.inf, 0]).astype(predict_dtype)
    with_neighbours = np.concatenate([values, np.nextafter(values, np.inf), np.nextafter(values, -np.inf)])
    probes = np.random.default_rng(0).choice(with_neighbours, X.shape)

    distinct_results = set()
    for kernels in ("portable", "tuned"):
        model.set_params(kernels=kernels)
        predict = model.predict_proba if n_classes else model.predict
        for library in (np, cupy):
            result = predict(library.asarray(probes))
            distinct_results.add(to_host(result).tobytes())
    assert len(distinct_results) == 1
