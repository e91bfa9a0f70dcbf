"""Every public name has a numpydoc docstring that fits its signature, and the manual's tables say the same."""

import doctest
import inspect
import re

import pytest

import gpuboost
import gpuboost.dask
import gpuboost.mlflow
import gpuboost.plot
from gpuboost.estimators.forest_text import FOREST_TEXT
from gpuboost.estimators.parameter_text import ATTRIBUTE_TEXT, PARAMETER_TEXT, format_default
from tests.support import ROOT

ESTIMATORS = [getattr(gpuboost, name) for name in gpuboost.__all__ if name.startswith(("Boosting", "Forest"))]


def exported():
    for module in (gpuboost, gpuboost.losses, gpuboost.plot, gpuboost.dask, gpuboost.mlflow):
        for name in module.__all__:
            member = getattr(module, name)
            if inspect.isclass(member) or inspect.isfunction(member):
                yield f"{module.__name__}.{name}", member


def estimator_methods():
    for estimator in ESTIMATORS:
        for name, method in inspect.getmembers(estimator, inspect.isfunction):
            is_from_sklearn = not method.__module__.startswith("gpuboost")
            if not name.startswith("_") and not is_from_sklearn:
                yield f"{estimator.__name__}.{name}", method


PUBLIC = dict(exported()) | dict(estimator_methods())
PUBLIC_CLASSES = {name: member for name, member in PUBLIC.items() if inspect.isclass(member)}


def section(docstring, title):
    """The text of a numpydoc section, or None."""
    found = re.search(rf"^{title}\n-+\n(.*?)(?=^\w+( \w+)?\n-+\n|\Z)", docstring, re.MULTILINE | re.DOTALL)
    return None if found is None else found[1]


def described_names(text):
    headings = re.findall(r"^(\S.*?)(?: : .*)?$", text or "", re.MULTILINE)
    return {name.strip("*") for heading in headings for name in heading.split(", ")}


@pytest.mark.parametrize("member", PUBLIC.values(), ids=PUBLIC)
def test_docstring_fits_the_signature(member):
    docstring = inspect.getdoc(member)
    signature = inspect.signature(member)
    assert described_names(section(docstring, "Parameters")) == set(signature.parameters) - {"self"}
    if inspect.isfunction(member) and signature.return_annotation is not None:
        assert section(docstring, "Returns") or section(docstring, "Yields")


@pytest.mark.parametrize("name", PUBLIC_CLASSES)
def test_class_has_an_example_that_runs(name):
    example = doctest.DocTestParser().get_doctest(PUBLIC_CLASSES[name].__doc__, {}, name, None, None)
    n_failed, n_attempted = doctest.DocTestRunner().run(example)
    assert n_attempted > 0
    assert n_failed == 0


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_fitted_attributes_are_described(estimator):
    properties = {name for name in dir(estimator) if name.endswith("_") and not name.startswith("_")}
    assert properties - described_names(section(estimator.__doc__, "Attributes")) == set()


def table_row(*cells):
    return f"| {' | '.join(cells)} |"


def parameter_rows():
    defaults = {}
    for estimator in (gpuboost.BoostingRegressorCV, gpuboost.BoostingClassifierCV):
        defaults |= {name: f"`{format_default(value)}`" for name, value in estimator().get_params().items()}
    defaults["loss"] = "by estimator"
    assert set(defaults) == set(PARAMETER_TEXT)
    return [table_row(f"`{name}`", defaults[name], text.meaning) for name, text in PARAMETER_TEXT.items()]


def forest_rows():
    return [table_row(f"`{name}`", text.meaning) for name, text in FOREST_TEXT.items()]


def attribute_rows():
    return [table_row(f"`{name}`", text.meaning) for name, text in ATTRIBUTE_TEXT.items()]


@pytest.mark.parametrize(
    ("page", "make_rows"),
    [("parameters.md", parameter_rows), ("parameters.md", attribute_rows), ("forests.md", forest_rows)],
)
def test_manual_has_the_docstrings_text(page, make_rows):
    table = "\n".join(make_rows())
    manual = (ROOT / "docs" / page).read_text(encoding="utf-8")
    assert f"---|\n{table}\n\n" in manual, f"docs/{page} should have these rows:\n{table}"
