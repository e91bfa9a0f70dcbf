"""`summary()`: what it says, that it stays one page, and that users' names stay text in it."""

import pickle
from dataclasses import replace
from html.parser import HTMLParser

import numpy as np
import pytest
from sklearn.exceptions import NotFittedError

import gpuboost
from gpuboost import BoostingRanker, BoostingRegressor, BoostingRegressorCV, BoostingSurvival, ForestRegressor
from gpuboost.explain.page import PAGE_WIDTH
from gpuboost.model import container
from tests.support import CPU, ROOT, classifier, make_data, regressor

pd = pytest.importorskip("pandas")

NUMBERS, y = make_data(200, n_features=3)
X = pd.DataFrame(NUMBERS, columns=["age", "size", "price"]).assign(town=["a", "b"] * 100)
PORTABLE = {"kernels": "portable", "n_estimators": 1}  # Nothing is then compiled for a loss.
PAGE_LINES = 60


def entries(estimator):
    """By heading: the text, or a table's rows."""
    return {heading: getattr(content, "rows", content) for heading, content in estimator.summary().entries}


def test_summary_tells_of_the_fit():
    constraints = {"monotonic_cst": {"age": 1, 2: -1}, "interaction_cst": [["age", "size"]]}
    model = regressor(
        **constraints, kernels="portable", l2_regularization="auto", metrics=["loss", "mae"], early_stopping=False
    )
    model.fit(X[:150], y[:150], np.arange(150), X_val=X[150:], y_val=y[150:])
    model.set_params(l2_regularization=7.0, monotonic_cst=None)  # It is of the fit, and not of the next one.
    found = entries(model)
    assert found["Task"] == "regression"
    assert found["Loss"] == "squared_error"
    assert found["Rows"] == "149 training rows and 50 validation rows, weighted"
    assert found["Columns"] == "4 columns: 3 of numbers, 1 of categories"
    assert found["Given"].startswith("n_estimators=5, learning_rate=0.3, max_depth=4")
    assert found["Automatic"].startswith("l2_regularization=1.0, ")
    assert "max_bins=255" in found["Defaults"]
    assert found["Constraints"].startswith("rises with age; falls with price; interactions only within (age, size)")
    assert found["Metrics"][2] == ["mae", *(f"{model.history_[part]['mae'][-1]:.5g}" for part in model.history_)]
    assert found["Best score"].startswith(f"{model.best_score_:.5g}: loss on the validation rows")
    shares = model.feature_importances_
    assert found["Top features"][1][:2] == [X.columns[shares.argmax()], f"{shares.max():.1%}"]
    assert found["Fingerprint"] == model.fingerprint_
    assert found["Fitted by"] == f"gpuboost {gpuboost.__version__}, on cpu with the portable kernels"
    assert str(model.summary()) == repr(model.summary())


def test_early_stopping_shows_the_kept_round():
    model = regressor(n_estimators=50, n_iter_no_change=3).fit(X, y, X_val=X, y_val=-y)
    found = entries(model)
    assert found["Trees"].endswith("the best 1 of 4 rounds were kept")
    assert found["Metrics"][1][2] == f"{model.history_['validation']['loss'][0]:.5g}"


FITS = {
    "classification into 2 classes: no, yes": lambda: classifier(**PORTABLE, class_weight={"no": 2}).fit(
        X, np.where(y > 1, "yes", "no")
    ),
    "multi-label classification with 2 labels: age, size": lambda: classifier(**PORTABLE).fit(X, X.iloc[:, :2] > 0),
    "regression of 3 targets": lambda: regressor(**PORTABLE, monotonic_cst=np.array([1, 0, 0, 0])).fit(X, NUMBERS),
    "regression": lambda: regressor(**PORTABLE, loss="quantile", quantile=[0.1, 0.9], offset_column="age").fit(X, y),
    "ranking": lambda: BoostingRanker(**PORTABLE).fit(X, y > 1, qid=np.arange(200) // 10),
    "survival, with 3 distinct event times": lambda: BoostingSurvival(**PORTABLE).fit(X, np.arange(200) % 3),
}


@pytest.mark.parametrize("task", FITS)
def test_each_task_reads_the_same_after_saving(task, tmp_path):
    model = FITS[task]()
    assert entries(model)["Task"] == task
    model.save(tmp_path / "model")
    assert gpuboost.load(tmp_path / "model").summary() == model.summary()
    assert pickle.loads(pickle.dumps(model)).summary() == model.summary()


def test_forest_has_its_out_of_bag_score(tmp_path):
    forest = ForestRegressor(n_estimators=5, max_depth=2, kernels="portable").fit(X, y)
    forest.save(tmp_path / "forest")
    found = entries(gpuboost.load(tmp_path / "forest"))
    assert found["Out of bag"] == f"R squared {forest.oob_score_:.5g}"
    assert found["Rows"] == "200 training rows"
    assert found["Given"] == "n_estimators=5, max_depth=2"


def test_search_says_what_it_chose(tmp_path):
    search = BoostingRegressorCV(param_grid={"max_depth": [1, 2]}, cv=2, n_estimators=3, **CPU)
    with pytest.raises(NotFittedError):
        search.summary()
    found = entries(search.fit(X, y))
    assert search.summary().title == "BoostingRegressorCV"
    assert found["Search"] == "2 candidates on 2 folds"
    assert found["Searched"] == f"n_estimators={search.n_estimators_}, max_depth={search.best_params_['max_depth']}"
    assert "learning_rate=0.1" in found["Automatic"]
    search.save(tmp_path / "model")
    assert entries(gpuboost.load(tmp_path / "model")) == found


def test_loaded_model_names_the_version_that_fitted_it(tmp_path):
    model = regressor().fit(X, y)
    model.fit_result_ = replace(model.fit_result_, record=model.fit_result_.record._replace(version="0.0.7"))
    model.save(tmp_path / "model")
    reader = f"read by gpuboost {gpuboost.__version__}"
    fitted_by = entries(gpuboost.load(tmp_path / "model"))["Fitted by"]
    assert fitted_by == f"gpuboost 0.0.7, on cpu with the numba kernels; {reader}"

    contents = container.read(tmp_path / "model")
    contents.header["record"]["row_counts"] = ["many"]
    container.write(tmp_path / "model", contents)
    with pytest.raises(ValueError, match="record of the fit"):
        gpuboost.load(tmp_path / "model")

    for path in (ROOT / "tests" / "stored" / "format_1").glob("*.gpuboost"):
        found = entries(gpuboost.load(path))
        assert found["Fitted by"].startswith("an earlier gpuboost")
        assert found["Rows"].startswith("not recorded")
        assert "n_estimators=" in found["Given"]


def test_thousands_of_columns_and_classes_stay_one_page():
    names = [f"{'long ' * 100}{number}" for number in range(2000)]
    wide = pd.DataFrame(np.tile(NUMBERS[:20, :2], 1000), columns=names)
    constraints = {"monotonic_cst": [1, -1] * 1000, "interaction_cst": [names[first::50] for first in range(50)]}
    classes = np.repeat(names[:1000], 2)
    models = [
        regressor(**constraints, **PORTABLE, max_features=0.01).fit(wide, y[:20]),
        classifier(n_estimators=1, class_weight=dict.fromkeys(classes, 2)).fit(np.zeros((2000, 1)), classes),
    ]
    for model in models:
        lines = str(model.summary()).split("\n")
        assert len(lines) <= PAGE_LINES
        assert max(map(len, lines)) <= PAGE_WIDTH
        assert len(model.summary()._repr_html_()) < 12_000
    assert entries(models[1])["Task"].endswith("and 994 more")
    assert entries(models[1])["Top features"] == "none: no tree has a split"


class Parts(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags = set()
        self.text = ""
        self.feed(page)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


def test_names_stay_text():
    names = ["<script>alert(1)</script>", "\x1b[2J\x9b\u202e\ud800", "two\nlines & $x$"]

    def metric(y, prediction, sample_weight=None):
        return 0.0

    metric.__name__ = "<b>\x07"
    frame = dict(zip(names, NUMBERS.T, strict=True))
    classes = np.where(y > 1, "<img src=x>", "\r\x08")
    model = classifier(
        kernels="portable", metrics=[metric], monotonic_cst={names[0]: 1}, class_weight={"<img src=x>": 2}
    )
    summary = model.fit(frame, classes).summary()
    assert str(summary).replace("\n", "").isprintable()
    page = Parts(summary._repr_html_())
    assert page.tags == {"div", "p", "strong", "table", "tr", "th", "td", "span"}
    for text in (names[0], r"\x1b[2J\x9b\u202e\ud800", r"two\nlines & $x$", r"<b>\x07", r"\r\x08, <img src=x>"):
        assert text in page.text
        assert text in str(summary)


def test_default_fit_has_its_trials_score():
    model = BoostingRegressor(learning_rate=0.5, max_depth=2, **CPU).fit(X, y)
    found = entries(model)
    assert found["Automatic"].startswith(f"n_estimators={model.n_estimators_}, ")
    assert "on the trial's held-out rows" in found["Best score"]
    assert found["Intervals"] == "calibrated on held-out rows, for a coverage of up to 99.0%"
