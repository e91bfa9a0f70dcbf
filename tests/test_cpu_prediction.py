"""The compiled prediction on a CPU gives the portable kernels' bytes, on trees that were drawn to be awkward."""

import platform
import tracemalloc
from functools import cache

import numpy as np
import pytest
from scipy.sparse import csr_array

from gpuboost.data.matrix import ArrayMatrix
from gpuboost.kernels import loading
from gpuboost.kernels.llvm import compiler, scanning, walking
from gpuboost.kernels.llvm import kernels as llvm_kernels
from gpuboost.kernels.llvm.scan_layout import CHUNK_ROWS, lay_out
from gpuboost.kernels.records import MISSING_LEFT, SET_WORDS
from gpuboost.kernels.sparse import SparseMatrix
from gpuboost.losses.links import Link
from gpuboost.model.forest import LEAF, TREE_NODE, Forest
from tests.support import make_data, regressor

PORTABLE = loading.numpy_kernels()
N_FEATURES = 6
CATEGORICAL_FEATURE = 4
EXTREMES = [-np.inf, -1e300, -1e-40, -0.0, 0.0, 1e-40, 1e300, np.inf]
# Each feature has so many thresholds. They need tables of each height, and the first needs several sources.
N_THRESHOLDS = [700, 6, 62, 63, 1, 7]


def thresholds_of(feature):
    if feature == 1:
        return np.array(EXTREMES)
    return (np.arange(N_THRESHOLDS[feature]) - 3) / 4


def draw_forest(rng, split_counts, n_outputs, has_categories):
    trees = []
    for n_splits in split_counts:
        # Each split must come before its children. Lopsided trees split few of a level's nodes.
        places = [0]
        longest_gap = rng.choice([1, 2, 4])
        for number in range(1, n_splits):
            places.append(min(places[-1] + rng.integers(1, longest_gap + 1), 2 * number))
        nodes = np.zeros(2 * n_splits + 1, TREE_NODE)
        nodes["feature"] = LEAF
        nodes["feature"][places[:n_splits]] = rng.integers(N_FEATURES, size=n_splits)
        trees.append(nodes)
    nodes = np.concatenate(trees)
    for feature in range(N_FEATURES):
        is_tested = nodes["feature"] == feature
        nodes["threshold"][is_tested] = rng.choice(thresholds_of(feature), is_tested.sum())
    nodes["missing_left"] = rng.integers(2, size=len(nodes))
    nodes["value"] = rng.normal(size=len(nodes)) * 10.0 ** rng.integers(-8, 8, len(nodes))
    nodes["categorical"] = has_categories & (nodes["feature"] == CATEGORICAL_FEATURE)
    sets = rng.integers(2**32, size=(nodes["categorical"].sum(), SET_WORDS), dtype=np.uint32)
    return Forest(rng.normal(size=n_outputs), nodes, np.array([len(tree) for tree in trees]), sets)


def draw_rows(rng, n_rows, dtype):
    """Values on thresholds and between them, zeros, and missing ones."""
    X = np.column_stack([rng.choice(thresholds_of(feature), n_rows) for feature in range(N_FEATURES)])
    X += rng.choice([0, 0, 0.125, -0.125], X.shape)
    X[:, CATEGORICAL_FEATURE] = rng.integers(255, size=n_rows)
    X[rng.random(X.shape) < 0.2] = 0
    X[rng.random(X.shape) < 0.1] = np.nan
    with np.errstate(over="ignore"):
        return X.astype(dtype)


def check_all_ways(forest, X):
    trees = forest.packed(X.dtype.name)
    start = forest.intercept[None, :]
    expected = PORTABLE.predict(ArrayMatrix(X), trees, start)
    kernels = loading.llvm_kernels(2)
    backwards = np.arange(len(X))[::-1]
    sparse = SparseMatrix(csr_array(X), X.dtype.name)
    for add_trees, matrix, rows in [
        (kernels.walk, ArrayMatrix(X), slice(None)),
        (kernels.walk, ArrayMatrix(np.asfortranarray(X)[::-1]), backwards),
        (kernels.scan, ArrayMatrix(X), slice(None)),
        (kernels.scan, ArrayMatrix(np.asfortranarray(X)[::-1]), backwards),
        (kernels.walk_sparse, sparse, slice(None)),
        (kernels.walk_sparse, sparse.take(backwards), backwards),
    ]:
        scores = np.repeat(start, len(X), axis=0)
        add_trees(matrix, trees, scores)
        assert scores.tobytes() == expected[rows].tobytes()


@pytest.mark.parametrize("has_categories", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_walks_and_scans_give_the_portable_bytes(dtype, has_categories, monkeypatch):
    monkeypatch.setattr(llvm_kernels, "FEWEST_WALKS_PER_BLOCK", 1)
    rng = np.random.default_rng(0)
    for split_counts, n_outputs, n_rows in [
        ([0], 1, 3),
        ([1, 0, 2], 3, 1),
        ([63] * 10, 2, 257),
        ([254, 255, 256, 0, 700, 5, 31, 3000, 1], 3, 601),
    ]:
        check_all_ways(draw_forest(rng, split_counts, n_outputs, has_categories), draw_rows(rng, n_rows, dtype))


@pytest.mark.parametrize("keeps_sets", [True, False])
def test_a_scan_reads_only_its_own_planes(keeps_sets):
    """A walk below the top of a large tree reads two planes if there are sets. Partial dependence takes sets away."""
    rng = np.random.default_rng(4)
    trees = draw_forest(rng, [3000] * 6, 1, has_categories=True).packed("float32")
    branches = trees.branches.copy()
    if not keeps_sets:
        is_categorical = branches["rule"] > MISSING_LEFT
        branches["threshold"][is_categorical] = np.inf
        branches["rule"][is_categorical] = MISSING_LEFT
    trees = trees._replace(branches=branches)

    layout = lay_out(trees)
    planes, _, _ = scanning.make_room(layout)
    n_planes_read = 1 if layout.left_sets is None else 2
    assert layout.steps_left.any()
    assert layout.plane_starts.max() + n_planes_read * CHUNK_ROWS <= len(planes)

    matrix = ArrayMatrix(draw_rows(rng, 300, "float32"))
    scores = np.zeros((300, 1))
    loading.llvm_kernels(1).scan(matrix, trees, scores)
    assert scores.tobytes() == PORTABLE.predict(matrix, trees, np.zeros((1, 1))).tobytes()


def test_a_sparse_prediction_takes_no_room_for_a_million_columns():
    rng = np.random.default_rng(3)
    forest = draw_forest(rng, [30] * 4, 1, has_categories=False)
    X = draw_rows(rng, 50, "float32")
    start = forest.intercept[None, :]
    expected = PORTABLE.predict(ArrayMatrix(X), forest.packed("float32"), start)

    spacing = 150_000  # The tested columns are spread out, and each is followed by one that no tree tests.
    nodes = forest.nodes.copy()
    nodes["feature"][~forest.is_leaf] *= spacing
    trees = Forest(forest.intercept, nodes, forest.sizes, forest.sets).packed("float32")
    entries = csr_array(X.repeat(2, axis=1))
    columns = entries.indices // 2 * spacing + entries.indices % 2 * (spacing - 1)
    matrix = SparseMatrix(csr_array((entries.data, columns, entries.indptr), (len(X), 10**6)), "float32")
    kernels = loading.llvm_kernels(1)
    assert kernels.predict(matrix, trees, start).tobytes() == expected.tobytes()

    tracemalloc.start()
    try:
        kernels.predict(matrix, trees, start)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < matrix.shape[1]


def test_without_llvmlite_it_says_so_once(monkeypatch):
    def fail():
        raise ImportError("No module named 'llvmlite'")

    X, y = make_data(n_rows=50)
    model = regressor(kernels="portable", n_estimators=1).fit(X, y)
    expected = model.predict(X).tobytes()
    monkeypatch.setattr(loading, "load_llvm_kernels", fail)
    monkeypatch.setattr(loading, "has_llvm", cache(loading.has_llvm.__wrapped__))
    with pytest.warns(RuntimeWarning, match="llvmlite cannot be used") as caught:
        assert {model.set_params(kernels="auto").predict(X).tobytes() for _ in range(2)} == {expected}
    assert len(caught) == 1


def test_kernels_are_right_without_this_processors_extensions(monkeypatch):
    oldest = "x86-64" if platform.machine().lower() in ("x86_64", "amd64") else "generic"
    monkeypatch.setattr(compiler, "host_processor", lambda: (oldest, ""))
    for kernel in (walking.walk_rows, walking.walk_sparse_rows, scanning.scan_rows):
        monkeypatch.setattr(kernel, "compiled", {})
    rng = np.random.default_rng(1)
    check_all_ways(draw_forest(rng, [20, 400], 1, has_categories=True), draw_rows(rng, 300, "float32"))


@pytest.mark.parametrize(
    ("link", "n_outputs"),
    [(Link("log"), 2), (Link("logit"), 1), (Link("logit", True, 2.0), 1), (Link("logit", True), 11)],
)
def test_compiled_links_give_the_portable_bytes(link, n_outputs, monkeypatch):
    monkeypatch.setattr(llvm_kernels, "FORMULA_CELLS_PER_BLOCK", 1000)
    rng = np.random.default_rng(2)
    scores = rng.normal(size=(2000, n_outputs)) * 10.0 ** rng.integers(-20, 5, (2000, n_outputs))
    scores[:2] = [[0.0], [-0.0]]
    for some in (scores, scores[:3]):
        assert link.predictions(some, loading.llvm_kernels(2)).tobytes() == link.predictions(some).tobytes()


def test_trees_are_laid_out_once_unless_they_are_changed(monkeypatch):
    layouts = []
    monkeypatch.setattr(llvm_kernels, "lay_out", lambda trees: layouts.append(trees) or lay_out(trees))
    X, y = make_data(n_rows=2000, missing=0.1)
    model = regressor(kernels="portable", n_estimators=3).fit(X[:300], y[:300])
    expected = model.partial_dependence(0, [-1.0, 0.0, 1.0], X).values

    model.set_params(kernels="auto")
    for n_rows in (2000, 100, 2000):
        model.predict(X[:n_rows])
    assert len(layouts) == 1
    # This changes the same array of branches for each point.
    assert model.partial_dependence(0, [-1.0, 0.0, 1.0], X).values.tobytes() == expected.tobytes()
    assert len(layouts) == 1 + 3
