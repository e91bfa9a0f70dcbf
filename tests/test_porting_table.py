"""The table of other libraries' names has all of theirs, points only to names that we have, and is in the manual."""

import inspect
import json
import pkgutil
from collections import Counter

import lightgbm
import numpy as np
import pytest
import xgboost

import gpuboost
from gpuboost.porting import table
from gpuboost.porting.table import LIBRARIES
from tests.peer_releases import follows_the_peers
from tests.support import ROOT

TABLES = {
    "Parameters": table.PARAMETERS,
    "Losses": table.LOSSES,
    "Metrics": table.METRICS,
    "Arguments of `fit`": table.FIT_ARGUMENTS,
    "Arguments of `predict`": table.PREDICT_ARGUMENTS,
    "Attributes and methods": table.ATTRIBUTES,
    "Classes and functions": table.MODULE_NAMES,
}
EXPORTED = [getattr(gpuboost, name) for name in gpuboost.__all__]
ESTIMATORS = [each for each in EXPORTED if inspect.isclass(each) and hasattr(each, "fit")]
THEIR_ESTIMATORS = {
    "xgboost": [xgboost.XGBRegressor, xgboost.XGBClassifier, xgboost.XGBRanker],
    "lightgbm": [lightgbm.LGBMRegressor, lightgbm.LGBMClassifier, lightgbm.LGBMRanker],
}


def names_in(library, *tables):
    return [name for rows in tables for row in rows for group in row.alias_groups(library) for name in group]


def keywords(method):
    return set(inspect.signature(method).parameters) - {"self", "kwargs"}


def our_keywords(method):
    return set().union(*(keywords(getattr(estimator, method)) for estimator in ESTIMATORS))


def our_members():
    return set().union(*map(dir, ESTIMATORS))


@pytest.mark.parametrize("library", LIBRARIES)
def test_no_name_has_two_answers(library):
    for rows in TABLES.values():
        assert [name for name, count in Counter(names_in(library, rows)).items() if count > 1] == []


def test_every_answer_is_a_name_of_ours():
    own = our_keywords("__init__") | our_keywords("fit") | our_keywords("predict") | our_members() | {"", "gpuboost"}
    own |= set(gpuboost.__all__)
    rows = [row for each in TABLES.values() for row in each]
    assert {row.own_name for row in rows} - own == set()
    assert {name for names in table.NOT_EVERYWHERE for name in names.split()} - own == set()
    for row in rows:
        if row.own_name in ("gpuboost", "losses"):
            path = row.ours.removeprefix("gpuboost.").partition("(")[0]
            assert pkgutil.resolve_name(f"gpuboost.{path}") is not None


def test_every_loss_and_metric_that_is_advised_is_taken():
    tasks = [estimator()._make_task() for estimator in ESTIMATORS if hasattr(estimator, "_make_task")]

    def takes_metric(task, name):
        try:
            return task.find_metric(name) is not None
        except ValueError:
            return False

    for name in (row.ours.strip('"') for row in table.LOSSES if row.ours.startswith('"')):
        assert any(task.loss_rule.accepts(name) for task in tasks), name
    for name in (row.ours.strip('"') for row in table.METRICS if row.ours):
        assert any(takes_metric(task, name) for task in tasks), name


@follows_the_peers
def test_it_has_all_of_lightgbms_parameters_with_their_aliases_in_order():
    groups = {group[0]: group for row in table.PARAMETERS for group in row.alias_groups("lightgbm")}
    theirs = lightgbm.basic._ConfigAliases._get_all_param_aliases()
    # LightGBM's estimators pass `n_estimators` on as the default that any other alias overrides.
    theirs["num_iterations"].sort(key=lambda alias: alias == "n_estimators")
    assert {name: groups.get(name) for name in theirs} == theirs


def saved_xgboost_parameters(**params):
    """All that a booster says it was trained with."""
    data = xgboost.DMatrix(np.eye(4), np.array([0, 1, 0, 1]), qid=np.zeros(4))
    data.set_info(label_lower_bound=np.ones(4), label_upper_bound=np.ones(4))
    found = {}

    def collect(section):
        for name, value in section.items() if isinstance(section, dict) else enumerate(section):
            if isinstance(value, dict) and str(name).endswith("_param"):
                found.update(value)
            elif isinstance(value, dict | list):
                collect(value)

    collect(json.loads(xgboost.train(params | {"nthread": 1}, data, 1).save_config()))
    del found["num_trees"]
    return found


@follows_the_peers
@pytest.mark.parametrize(
    "params",
    [
        {"booster": "dart"},
        {"objective": "rank:ndcg"},
        {"objective": "survival:aft"},
        {"objective": "reg:tweedie"},
        {"objective": "reg:pseudohubererror"},
        {"objective": "reg:quantileerror", "quantile_alpha": 0.5},
    ],
)
def test_it_has_all_of_xgboosts_parameters(params):
    assert set(saved_xgboost_parameters(**params)) - set(names_in("xgboost", table.PARAMETERS)) == set()


@follows_the_peers
@pytest.mark.parametrize("library", THEIR_ESTIMATORS)
def test_it_has_all_names_of_their_estimators(library):
    parameters = set(names_in(library, table.PARAMETERS))
    for_fit = parameters | set(names_in(library, table.FIT_ARGUMENTS)) | our_keywords("fit")
    for_predict = set(names_in(library, table.PREDICT_ARGUMENTS)) | our_keywords("predict")
    attributes = set(names_in(library, table.ATTRIBUTES)) | our_members()
    for estimator in THEIR_ESTIMATORS[library]:
        assert set(estimator().get_params()) - parameters == set()
        assert keywords(estimator.fit) - for_fit == set()
        assert keywords(estimator.predict) - for_predict == set()
        assert {name for name in dir(estimator) if not name.startswith("_")} - attributes == set()


def markdown_row(*cells):
    return f"| {' | '.join(cells)} |"


def names_cell(row, library):
    """Aliases are listed only where there is something to write for them."""
    groups = [group if row.ours else group[:1] for group in row.alias_groups(library)]
    return ", ".join(" = ".join(f"`{name}`" for name in group) for group in groups)


def manual_tables():
    lines = []
    for title, rows in TABLES.items():
        lines += [f"### {title}", "", markdown_row(*LIBRARIES.values(), "gpuboost"), "|---|---|---|---|"]
        for row in rows:
            nothing = "Not needed." if row.is_needless else "None."
            answer = f"`{row.ours}`" if row.ours else nothing
            if row.note:
                answer = f"{answer.removesuffix('.')}. {row.note}"
            lines.append(markdown_row(*(names_cell(row, library) for library in LIBRARIES), answer))
        lines.append("")
    lines += ["### Values", "", markdown_row("Elsewhere", "gpuboost"), "|---|---|"]
    lines += [markdown_row(f"`{value.parameter}={value.example}`", value.advice) for value in table.VALUES]
    return "\n".join(lines) + "\n"


def test_the_manual_has_the_table():
    manual = (ROOT / "docs" / "porting.md").read_text(encoding="utf-8")
    assert manual.endswith(manual_tables()), f"docs/porting.md should end with:\n{manual_tables()}"


@pytest.mark.parametrize("value", table.VALUES, ids=lambda value: f"{value.parameter}={value.example}")
def test_each_foreign_value_is_refused_with_its_advice(value):
    estimator = gpuboost.BoostingRegressor(**{value.parameter: json.loads(value.example)})
    with pytest.raises(ValueError) as caught:
        estimator.fit(np.eye(4), np.arange(4))
    assert str(caught.value).endswith(value.advice)
