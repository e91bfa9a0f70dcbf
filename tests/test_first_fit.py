"""What a first fit on a GPU compiles, that later fits compile nothing, and that the locale has no say in it."""

import json

import pytest

from gpuboost.kernels.cuda.source import assemble
from tests.support import run_python
from tests.test_nvrtc import VARIANTS

# Prints, for each fit, the modules that CuPy was asked to compile or to fetch from its cache.
WATCH_COMPILER = """
import json, re
import cupy, numpy as np, pandas as pd
from cupy.cuda import compiler
from gpuboost import BoostingClassifier, BoostingRanker, BoostingRegressor, BoostingSurvival
from scipy.sparse import csr_array
from tests.support import make_data

modules = []
compile_module = compiler._compile_module_with_cache

def note_module(source, *arguments, **options):
    own_files = re.findall(r'#line 1 "(.*)"', source)
    modules.append(own_files[-1] if own_files else "CUB" if "BlockReduce" in source else "CuPy")
    return compile_module(source, *arguments, **options)

compiler._compile_module_with_cache = note_module

def report(model, X, y, **options):
    modules.clear()
    model.fit(X, y, **options)
    print(json.dumps(sorted(modules)))
"""
SELF_CHECK = "binning gather gradients histogram packs prediction routing sampling search subsets tree_builder"
SPARSE_CHECK = "entries entry_histogram gradients routing sparse_binning"


def compiled_by_each_fit(code):
    printed = run_python(WATCH_COMPILER + code, with_gpu=True, is_fresh=False)
    return [json.loads(line) for line in printed.splitlines()]


@pytest.mark.parametrize(("estimator", "n_classes"), [("BoostingRegressor", 0), ("BoostingClassifier", 2)])
def test_first_fit_compiles_each_file_once_and_other_shapes_compile_nothing(estimator, n_classes):
    first, *later, first_sparse, later_sparse = compiled_by_each_fit(f"""
model = {estimator}(n_estimators=1, device="cuda")
for n_rows, n_features, place in [
    (200, 5, np.asarray),
    (4, 1, np.asarray),
    (3000, 70, np.asfortranarray),
    (900, 3, pd.DataFrame),
    (900, 7, cupy.asarray),
    (700, 4, lambda X: cupy.asarray(X.T.copy()).T),
    (140_000, 2, cupy.asarray),  # Its edges come from a sample, and its trees are deeper.
]:
    X, y = make_data(n_rows, n_features, {n_classes}, missing=0.1 * (n_rows == 900), dtype=np.float32)
    report(model, place(X), y)
for n_rows, n_features, place in [(400, 60, np.asarray), (900, 200, csr_array)]:
    X, y = make_data(n_rows, n_features, {n_classes}, dtype=np.float32)
    report(model, place(X * (X > 1.8)), y)
""")
    assert first == [f"{name}.cu" for name in SELF_CHECK.split()]
    assert later == [[]] * 6
    assert first_sparse == [f"{name}.cu" for name in SPARSE_CHECK.split()]
    assert later_sparse == []


def test_another_number_of_classes_compiles_nothing():
    _, *later = compiled_by_each_fit("""
for n_classes in (3, 4, 40):
    report(BoostingClassifier(n_estimators=1, max_depth=2, device="cuda"), *make_data(200, 3, n_classes))
""")
    assert later == [[], []]


def test_ranking_survival_and_auc_compile_only_kernels_of_our_own():
    _, ranking, survival, auc = compiled_by_each_fit("""
X, y = make_data(200, 3, n_classes=2, dtype=np.float32)
options = {"n_estimators": 1, "device": "cuda"}
report(BoostingClassifier(**options), X, y)
report(BoostingRanker(**options), X, y, qid=np.arange(200) // 10)
report(BoostingSurvival(**options, metrics=["loss", "concordance"]), X, y + 1.0)
report(BoostingClassifier(**options, metrics=["loss", "auc"]), X, y)
""")
    assert ranking == ["gradients.cu", "pairs.cu", "sorting.cu"]
    assert survival == ["hazards.cu"]
    assert auc == ["areas.cu"]


def test_array_code_compiles_none_of_cubs_slow_reductions():
    (modules,) = compiled_by_each_fit("""
X, y = make_data(300, 4, n_classes=3, missing=0.1)
X[:, 3] = np.rint(X[:, 3])
columns = {index: cupy.asarray(X[:, index]) for index in range(4)}
model = BoostingClassifier(n_estimators=1, max_depth=2, kernels="portable", categorical_features=[3], metrics=["auc"])
model.fit(columns, y).score(columns, y)
print(json.dumps(modules))
""")
    assert "CuPy" in modules
    assert "CUB" not in modules


@pytest.mark.parametrize("file", VARIANTS)
def test_source_is_ascii(file):
    """CuPy writes it to disk in the locale's encoding, which on Windows is seldom UTF-8."""
    assert all(assemble(file, variant).isascii() for variant in VARIANTS[file])


def test_compiling_fitting_and_saving_in_an_ascii_locale(tmp_path):
    printed = run_python(
        f"""
        import locale, warnings
        import gpuboost
        from gpuboost.kernels.cuda.launch import load_kernels
        from tests.support import make_data, regressor

        warnings.filterwarnings("error", category=EncodingWarning, module="gpuboost")
        load_kernels("gather", NOT_IN_THE_CACHE={hash(tmp_path) % 2**31})["gather_rows"].function.compile()
        X, y = make_data(100, 3)
        columns = {{"gr\\u00f6\\u00dfe": X[:, 0], "\\u57ce": ["\\u4eac", "K\\u00f6ln"] * 50}}
        model = regressor(device="cuda", n_estimators=1).fit(columns, y)
        model.save({str(tmp_path / "model")!r})
        loaded = gpuboost.load({str(tmp_path / "model")!r})
        print(locale.getencoding(), (loaded.predict(columns) == model.predict(columns)).all())
        """,
        with_gpu=True,
        LC_ALL="C",
        PYTHONUTF8="0",
        PYTHONCOERCECLOCALE="0",
        PYTHONWARNDEFAULTENCODING="1",
    )
    assert printed.split() == ["ANSI_X3.4-1968", "True"]
