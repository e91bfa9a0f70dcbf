"""Models that were saved in each format still open, whole, and predict the same bytes.

The files under stored/ are never written again. When the format's number rises, `python -m tests.test_formats` adds a
folder for the new one.
"""

import hashlib
import json
import pickle

import numpy as np
import pytest

import gpuboost
from gpuboost import losses
from gpuboost.model import container
from gpuboost.model.model import Model
from tests.support import PLAIN, ROOT, make_data

STORED = ROOT / "tests" / "stored"
SMALL = PLAIN | {"kernels": "portable", "n_estimators": 2, "max_depth": 2}
SMALL_FOREST = {"kernels": "portable", "device": "cpu", "n_estimators": 3, "max_depth": 2}

X, y = make_data(120, 3, missing=0.05)
POSITIVE = y + 5
GRADES = np.digitize(y, [1, 2])


class SquaredLogError(losses.Loss):
    link = "log"

    def value(self, y, score):
        return (score - losses.log(y)) ** 2 / 2

    def derivatives(self, y, score):
        return score - losses.log(y), 1


def regressor(**parameters):
    return gpuboost.BoostingRegressor(**SMALL | parameters)


# The levels are close and the steps long, so that the raw quantiles cross and the model must sort them.
CROSSING = {"learning_rate": 1.0, "min_samples_leaf": 2}
LEVELS = [0.45, 0.5, 0.55]

# One model for each way in which scores become predictions.
FITS = {
    "two_targets": lambda: regressor().fit(X, np.column_stack([y, -y])),
    "poisson": lambda: regressor(loss="poisson").fit(X, POSITIVE),
    "tweedie_object": lambda: regressor(loss=losses.Tweedie(1.3)).fit(X, POSITIVE),
    "quantiles": lambda: regressor(loss="quantile", quantile=LEVELS, **CROSSING).fit(X, y),
    "quantiles_object": lambda: regressor(loss=losses.Quantile(LEVELS), **CROSSING).fit(X, y),
    "own_loss": lambda: regressor(loss=SquaredLogError()).fit(X, POSITIVE),
    "two_classes": lambda: gpuboost.BoostingClassifier(**SMALL).fit(X, y > 1),
    "exponential": lambda: gpuboost.BoostingClassifier(loss="exponential", **SMALL).fit(X, y > 1),
    "ranker": lambda: gpuboost.BoostingRanker(**SMALL).fit(X, GRADES, qid=np.arange(len(X)) // 10),
    "survival": lambda: gpuboost.BoostingSurvival(**SMALL).fit(X, POSITIVE, event=GRADES > 0),
}
# These are not in format 1.
LATER_FITS = {
    "normal": lambda: regressor(loss="normal").fit(X, y),
    "multilabel": lambda: gpuboost.BoostingClassifier(**SMALL).fit(
        X, np.where(np.isnan(X), np.nan, y[:, None] - 1 < X)
    ),
    "focal": lambda: gpuboost.BoostingClassifier(loss=losses.Focal(1.5, 0.3), **SMALL).fit(X, y > 1),
    "forest": lambda: gpuboost.ForestRegressor(**SMALL_FOREST).fit(X, y),
    "forest_of_classes": lambda: gpuboost.ForestClassifier(**SMALL_FOREST).fit(X, GRADES),
}


def make_table_of_labels():
    """Shops of three sizes, and two columns of few labels that act only together. The rest are numbers."""
    numbers, target = make_data(900, 3, missing=0.05)
    rows = np.arange(len(target))
    shop = np.select([rows < 300, rows < 600], [rows % 10, rows // 6], rows // 2)
    first, second = rows % 7, rows % 11
    target += 2 * (shop % 3) + 2 * ((first + second) % 2) + 3 * (rows >= 600)
    return np.column_stack([numbers[:, 0], shop, first, second, numbers[:, 1]]), target


def fit_to_labels():
    model = regressor(categorical_features=[1, 2, 3], max_label_pairs=3, n_estimators=6, max_depth=5)
    return model.set_params(summed_columns=[0, 4]).fit(*make_table_of_labels())


def fit_with_calibration():
    model = regressor(loss="quantile", quantile=[0.1, 0.9])
    features, target = make_data(500, 3)
    return model.fit(X, y, X_val=features, y_val=target)


def rows_with_labels():
    """The training rows, and the same with labels of which some are unseen."""
    table, _ = make_table_of_labels()
    return np.vstack([table, table + 5])


def describe(estimator, X=X):
    """What must not change, as JSON values."""
    results = {"predict": estimator.predict(X)}
    if hasattr(estimator, "oob_score_"):
        results["oob_score"] = np.array(estimator.oob_score_)
    else:
        results |= estimator.history_["train"]
    if hasattr(estimator, "predict_proba"):
        results["predict_proba"] = estimator.predict_proba(X)
    if hasattr(estimator, "predict_survival_function"):
        results["curves"] = estimator.predict_survival_function(X, [5.0, 6.0, 7.0])
    if estimator.model_.link.has_spread:
        _, results["std"] = estimator.predict(X, return_std=True)
    if estimator.model_.is_calibrated:
        results["intervals"] = estimator.predict_interval(X)
    digests = {name: hashlib.sha256(values.tobytes()).hexdigest()[:16] for name, values in results.items()}
    return digests | {"class": type(estimator).__name__, "fingerprint": estimator.fingerprint_}


def read_expected(folder):
    return json.loads((folder / "expected.json").read_text(encoding="utf-8"))


@pytest.mark.parametrize("name", FITS)
@pytest.mark.parametrize("version", range(1, container.VERSION + 1))
def test_stored_file_opens(version, name, tmp_path):
    folder = STORED / f"format_{version}"
    path = folder / f"{name}.gpuboost"
    _, stored_version, _ = container.PREFIX.unpack_from(path.read_bytes())
    assert stored_version == version

    loaded = gpuboost.load(path)
    assert describe(loaded) == read_expected(folder)[name]
    loaded.save(tmp_path / "again")
    assert describe(gpuboost.load(tmp_path / "again")) == describe(loaded)


def test_typical_values_of_format_1_lose_their_padding():
    path = STORED / "format_1" / "poisson.gpuboost"
    contents = container.read(path)
    landmarks = contents.arrays["landmarks"]
    landmarks[0, 2:] = np.nan
    landmarks[1] = np.nan
    typical_values = Model.from_contents(contents).typical_values
    assert typical_values.lengths.tolist() == [2, 0, 48]
    assert typical_values.values.tolist() == [*landmarks[0, :2], *landmarks[2]]


@pytest.mark.parametrize("version", range(2, container.VERSION + 1))
def test_stored_pickle_opens(version):
    folder = STORED / f"format_{version}"
    unpickled = pickle.loads((folder / "survival.pickle").read_bytes())
    assert describe(unpickled) == read_expected(folder)["survival"]


@pytest.mark.parametrize("version", range(2, container.VERSION + 1))
def test_stored_label_features_open(version):
    folder = STORED / f"format_{version}"
    loaded = gpuboost.load(folder / "labels.gpuboost")
    assert describe(loaded, rows_with_labels()) == read_expected(folder)["labels"]

    split_features = loaded.model_.forest.nodes["feature"]
    used = [feature for number, feature in loaded.model_.schema.label_features.items() if number in split_features]
    kinds = {(feature.kind, feature.is_pair) for feature in used}
    assert kinds >= {("set", False), ("statistic", False), ("count", False), ("statistic", True)}


@pytest.mark.parametrize("version", range(2, container.VERSION + 1))
def test_stored_calibration_opens(version):
    folder = STORED / f"format_{version}"
    found = describe(gpuboost.load(folder / "calibrated.gpuboost"))
    assert "intervals" in found
    assert found == read_expected(folder)["calibrated"]


@pytest.mark.parametrize("name", LATER_FITS)
@pytest.mark.parametrize("version", range(2, container.VERSION + 1))
def test_stored_file_of_a_later_kind_opens(version, name):
    folder = STORED / f"format_{version}"
    assert describe(gpuboost.load(folder / f"{name}.gpuboost")) == read_expected(folder)[name]


def store_current_format():
    folder = STORED / f"format_{container.VERSION}"
    folder.mkdir()  # This fails if the format already has its files.
    fitted = {name: fit() for name, fit in (FITS | LATER_FITS).items()} | {"calibrated": fit_with_calibration()}
    for name, estimator in fitted.items():
        estimator.save(folder / f"{name}.gpuboost")
    (folder / "survival.pickle").write_bytes(pickle.dumps(fitted["survival"]))
    expected = {name: describe(estimator) for name, estimator in fitted.items()}
    with_labels = fit_to_labels()
    with_labels.save(folder / "labels.gpuboost")
    expected["labels"] = describe(with_labels, rows_with_labels())
    (folder / "expected.json").write_text(json.dumps(expected, indent=2) + "\n", encoding="utf-8")


if __name__ == "__main__":
    store_current_format()
