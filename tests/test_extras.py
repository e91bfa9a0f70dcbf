"""Every extra is optional, and says how to install it where it is missing. test_self_check.py has those for CUDA."""

import tomllib

from tests.support import ROOT, run_python

# By extra: the libraries that it installs, and a use of it.
USES = {
    "dask": (["dask", "distributed"], "import gpuboost.dask"),
    "lightgbm": (["lightgbm"], "model.to_lightgbm()"),
    "mlflow": (["mlflow", "pandas"], "import gpuboost.mlflow"),
    "onnx": (["onnx"], "model.to_onnx()"),
    "plot": (["matplotlib"], "import gpuboost.plot"),
    "shap": (["shap"], "model.explain(X)"),
    "treelite": (["treelite"], "model.to_treelite()"),
}
OTHER_EXTRAS = {"cuda12", "cuda13", "lint", "test"}

WITHOUT_EXTRAS = """
import sys

for libraries, _ in USES.values():
    sys.modules.update(dict.fromkeys(libraries))  # Python cannot import a module whose entry is None.

import gpuboost

X = [[0.0], [1.0]]
model = gpuboost.BoostingRegressor(n_estimators=1, device="cpu", kernels="portable").fit(X, [0, 1])
model.shap_values(X), model.encode(X)
for _, use in USES.values():
    try:
        exec(use)
    except ModuleNotFoundError as error:
        print(error)
"""


def test_all_extras_are_listed_here():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    assert set(project["optional-dependencies"]) == set(USES) | OTHER_EXTRAS


def test_missing_extra_says_what_to_install():
    messages = run_python(f"USES = {USES!r}\n{WITHOUT_EXTRAS}").splitlines()
    assert [message.split(": ")[-1] for message in messages] == [f'pip install "gpuboost[{extra}]"' for extra in USES]
