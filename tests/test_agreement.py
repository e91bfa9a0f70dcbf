"""The promise: equal bytes across kernel sets, threads, launch shapes, pools and memory layouts."""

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
    make_data,
    model_for,
    on_each_kernel_set,
    outcome,
    regressor,
)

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
        "max_bins": st.sampled_from([255, 2, 17]),
        "l2_regularization": st.sampled_from([0.0, 1.0]),
        "min_split_gain": st.sampled_from([0.0, 0.0, 0.1]),
        "min_child_weight": st.sampled_from([0.0, 1e-3, 1.5]),
        "max_delta_step": st.sampled_from(["auto", 0.5]),
        "subsample": st.sampled_from([1.0, 0.6]),
        "bootstrap": st.booleans(),
        "max_features": st.sampled_from([1.0, 0.5]),
        "max_features_per_tree": st.sampled_from([1.0, 0.6]),
        "random_state": st.integers(0, 2**32 - 1),
    }
)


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
    X = np.tile(np.column_stack([COLUMNS[kind](rng, n_rows) for kind in kinds]), copies).astype(dtype)
    y = (X[:, 0] > 0) + np.isnan(X[:, -1]) + rng.integers(0, 3, n_rows).astype(float)  # few values: many ties
    if n_classes:
        y = np.r_[np.arange(n_classes), y[n_classes:] % n_classes]
    else:
        y[0] *= outlier
    weight = rng.choice([0.25, 1.0, 7.0, 1e-30], n_rows, p=[0.3, 0.4, 0.29, 0.01]) if weighted and n_rows > 7 else None
    has_many_nodes = n_rows > 40 and parameters["max_depth"] != 1
    fit_everywhere(model_for(n_classes, **parameters), X, y, has_many_nodes=has_many_nodes, sample_weight=weight)


@pytest.mark.parametrize("n_classes", [0, 2])
def test_sums_that_overflow_32_bits(n_classes):
    """Thousands of rows in one bin, of one sign, wrap a block's cells; an outlier does not fit in one."""
    X, y = make_data(9000, 3, n_classes)
    X[:, 2] = y > np.median(y) - 1e-9 if n_classes == 0 else y
    weight = np.r_[1e7, np.ones(len(y) - 1)]
    fit_everywhere(model_for(n_classes, n_estimators=2), X, y)
    fit_everywhere(model_for(n_classes, n_estimators=2), X, y, sample_weight=weight)


def test_outlier_that_leaves_few_bits_for_counts():
    X, y = make_data(9000, 3)
    y[5] = 1e12
    y[6] = -1e12
    fit_everywhere(regressor(n_estimators=2), X, y)


def test_more_classes_than_lanes():
    X, y = make_data(400, 3, n_classes=35)
    fit_everywhere(model_for(35, n_estimators=2, max_depth=None, max_leaf_nodes=4), X, y, has_many_nodes=True)


def test_trees_deeper_than_a_word_has_bits():
    X, y = np.arange(160.0)[:, None], np.arange(160) % 2 * (1 + np.arange(160) / 100)
    model = fit_everywhere(regressor(n_estimators=1, max_depth=None, min_samples_leaf=1, l2_regularization=0.0), X, y)
    assert model.model_.forest.depth.max() > 64


def test_more_nodes_in_a_wave_than_threads_in_a_block():
    X, y = make_data(2500, 2)
    for leaves in (None, 700):
        model = regressor(n_estimators=1, max_depth=12, max_leaf_nodes=leaves, min_samples_leaf=1)
        fit_everywhere(model, X, y, has_many_nodes=True)


SHAPES = {
    "levels": {"max_depth": 5},
    "best first": {"max_depth": None, "max_leaf_nodes": 20},
    "sampled": {"subsample": 0.7, "bootstrap": True, "max_features": 0.6, "max_features_per_tree": 0.9},
}


@pytest.fixture(scope="module", params=[(shape, classes) for shape in SHAPES for classes in (0, 3)], ids=str)
def reference(request):
    """A function that fits and compares with the portable kernels on NumPy."""
    shape, n_classes = request.param
    X, y = make_data(1500, 40, n_classes, missing=0.05, dtype=np.float32)
    X[:, 7] = np.rint(X[:, 7])
    parameters = SHAPES[shape] | {"n_estimators": 2}
    expected = outcome(model_for(n_classes, **parameters, kernels="portable").fit(X, y), X)

    def check(features=X, **choice):
        model = model_for(n_classes, **parameters | choice).fit(features, y)
        assert_same_outcome(expected, outcome(model.set_params(kernels="tuned"), X))
        return model

    check.X = X
    return check


@pytest.mark.parametrize("n_jobs", [1, 2, 3, 7])
def test_thread_counts(reference, n_jobs, monkeypatch):
    monkeypatch.setattr(cpu, "CELLS_PER_THREAD", 1)
    monkeypatch.setattr(cpu.workspace, "SHARD_ROWS", 100)
    reference(n_jobs=n_jobs)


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
    assert reference(device="cuda").kernels_ == "cuda"


@pytest.mark.parametrize("name", ["portable", "numba", "cuda"])
def test_small_pool_and_blocks(reference, name, monkeypatch):
    for kernels in (PortableKernels, cpu.CpuKernels, cuda.CudaKernels):
        monkeypatch.setattr(
            kernels, "limits", kernels.limits._replace(pool_bytes=3_500_000, block_cells=9000, speculation=3)
        )
    reference(**KERNEL_SETS[name])


def test_portable_kernels_on_other_libraries(reference):
    assert reference(**KERNEL_SETS["portable on cupy"]).device_ == "cuda:0"
    strict = array_api_strict.asarray(reference.X, device=array_api_strict.Device("device1"))
    assert reference(strict, device="auto", kernels="portable").kernels_ == "portable"


def read_only(X):
    X = X.copy()
    X.flags.writeable = False
    return X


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
    expected, laid_out = regressor(**KERNEL_SETS["portable"]).fit(X, y), layout(X)
    model = regressor(**kernel_set).fit(laid_out, y)
    assert model.fingerprint_ == expected.fingerprint_
    assert to_host(model.predict(laid_out)).tobytes() == expected.predict(X).tobytes()


@settings(max_examples=25)
@given(
    n_features=st.sampled_from([3, 120]),
    n_classes=st.sampled_from([0, 2, 4]),
    dtypes=st.tuples(*[st.sampled_from([np.float32, np.float64])] * 2),
    scale=st.sampled_from([1.0, 1e-38, 1e38]),
)
def test_prediction_at_and_beside_thresholds(n_features, n_classes, dtypes, scale):
    X, y = make_data(200, n_features, n_classes, missing=0.1)
    model = model_for(n_classes, n_estimators=3).fit((X * scale).astype(dtypes[0]), y)
    cuts = np.r_[model.model_.forest.nodes["threshold"], np.nan, -np.inf, 0].astype(dtypes[1])
    probes = np.random.default_rng(0).choice(
        np.r_[cuts, np.nextafter(cuts, np.inf), np.nextafter(cuts, -np.inf)], X.shape
    )
    method = "predict_proba" if n_classes else "predict"
    results = [
        getattr(model.set_params(kernels=kernels), method)(place(probes))
        for kernels in ("portable", "tuned")
        for place in (np.asarray, cupy.asarray)
    ]
    assert len({to_host(each).tobytes() for each in results}) == 1
