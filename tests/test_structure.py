"""What docs/design.md says of the code's structure is so: the direction of imports, the twin rules, and the types."""

import ast
import re
import subprocess
import sys

import pytest

from tests.support import PATIENCE_SECONDS, ROOT

PACKAGE = ROOT / "gpuboost"
KERNELS = PACKAGE / "kernels"

# A package may import only those on later lines.
LAYERS = [
    {"mlflow"},
    {"__init__", "__main__", "dask", "plot"},
    {"estimators"},
    {"engine", "explain", "export", "porting"},
    {"model", "labels"},
    {"losses"},
    {"data"},
    {"kernels"},
    {"communicator"},
    {"exact"},
    {"array_types", "extras", "version"},
]
LAYER_OF = {package: layer for layer, packages in enumerate(LAYERS) for package in packages}


def parse(path):
    return ast.parse(path.read_text(encoding="utf-8"))


def imported_modules(path):
    """The full names that a file imports, within functions too."""
    for node in ast.walk(parse(path)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def all_imports():
    """Pairs of the importing package and the parts of the imported name."""
    for path in sorted(PACKAGE.rglob("*.py")):
        package = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for module in imported_modules(path):
            yield package, module.split(".")


def test_imports_point_down():
    upward = set()
    for package, parts in all_imports():
        if parts[0] != "gpuboost" or parts[1] == package:
            continue
        imported = parts[1] if parts[1] in LAYER_OF else "__init__"
        is_entry_point = package == "__main__"
        if LAYER_OF[imported] <= LAYER_OF[package] and not is_entry_point:
            upward.add((package, imported))
    assert upward == set()


def test_only_the_kernels_import_cupy_or_numba():
    importers = {package for package, parts in all_imports() if parts[0] in ("cupy", "cupyx", "numba", "llvmlite")}
    assert importers == {"kernels"}


def python_functions(path):
    return {node.name for node in parse(path).body if isinstance(node, ast.FunctionDef)}


def cuda_functions(path):
    return set(re.findall(r"__device__ [^(;]*?(\w+)\(", path.read_text(encoding="utf-8")))


def test_split_rules_have_the_same_names_in_each_language():
    scalar_rules = python_functions(KERNELS / "split_rules.py")
    assert "split_score" in scalar_rules
    assert cuda_functions(KERNELS / "cuda" / "split_rules.cu") == scalar_rules

    # These four take one node at a time, so the portable kernels call the scalar ones.
    rules_of_one_node = {"leaf_step", "bound_children", "split_gain", "is_better_split"}
    assert scalar_rules - python_functions(KERNELS / "portable" / "split_rules.py") == rules_of_one_node


TYPED_PROGRAM = """
import gpuboost
from gpuboost.kernels.records import Settings
from gpuboost.model.model import Model

def use(estimator: gpuboost.BoostingClassifier, model: Model, settings: Settings) -> None:
    gpuboost.BoostingClassifier(learning_rate=0.1, max_depth=None)
    gpuboost.BoostingClassifier(learning_rat=0.1)  # wrong
    gpuboost.BoostingRegressorCV(max_bins="many")  # wrong
    print(estimator.n_iter_no_change, estimator.fingerprint_, model.forest, settings.l2, gpuboost.__version__)
    print(estimator.n_iter_no_chnage)  # wrong
    print(estimator.fingerprnt_)  # wrong
    print(model.forrest)  # wrong
    print(settings.min_gian)  # wrong
"""


def test_mypy_catches_misspelt_names(tmp_path):
    pytest.importorskip("mypy", reason="mypy is in the `lint` extra")
    program = tmp_path / "program.py"
    program.write_text(TYPED_PROGRAM, encoding="utf-8")
    command = [sys.executable, "-m", "mypy", str(program)]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", cwd=ROOT, timeout=PATIENCE_SECONDS)
    found = {int(number) for number in re.findall(r"program\.py:(\d+): error", done.stdout)}
    expected = {number for number, line in enumerate(TYPED_PROGRAM.split("\n"), 1) if line.endswith("# wrong")}
    assert found == expected, done.stdout + done.stderr
