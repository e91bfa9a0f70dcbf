"""Real data sets that scikit-learn ships, so that nothing is downloaded. Tables are dicts of columns."""

import csv
import gzip
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import sklearn.datasets


class DataSet(NamedTuple):
    features: Any
    target: np.ndarray
    has_classes: bool

    def thinned(self, n_rows: int) -> "DataSet":
        """About `n_rows` evenly spaced rows."""
        rows = slice(None, None, max(len(self.target) // n_rows, 1))
        if isinstance(self.features, dict):
            features = {name: column[rows] for name, column in self.features.items()}
        else:
            features = self.features[rows]
        return DataSet(features, self.target[rows], self.has_classes)


class NotInstalledError(Exception):
    """This installation of scikit-learn cannot give the data set."""


def breast_cancer() -> DataSet:
    features, target = sklearn.datasets.load_breast_cancer(return_X_y=True)
    return DataSet(features, target, has_classes=True)


def digits() -> DataSet:
    features, target = sklearn.datasets.load_digits(return_X_y=True)
    return DataSet(features.astype(np.float32), target, has_classes=True)


def diabetes() -> DataSet:
    """With sex and the decade of age as text, and with gaps that we cut into every column."""
    data = sklearn.datasets.load_diabetes(scaled=False)
    columns = {name: data.data[:, index].tolist() for index, name in enumerate(data.feature_names)}
    columns["sex"] = [f"sex {code:.0f}" for code in columns["sex"]]
    columns["age"] = [f"decade {age // 10:.0f}" for age in columns["age"]]
    for index, column in enumerate(columns.values()):
        for row in range(index, len(column), 13):
            column[row] = None
    return DataSet(columns, data.target, has_classes=False)


def titanic() -> DataSet:
    """The passenger list has gaps of its own, and text columns with few labels and with hundreds.

    It is among scikit-learn's test files, which some distributions leave out.
    """
    folder = Path(sklearn.datasets.__file__).parent / "tests/data/openml/id_40945"
    path = next(folder.glob("data-*.arff.gz"), None)
    if path is None:
        raise NotInstalledError("This scikit-learn comes without its test files.")
    header, _, body = gzip.decompress(path.read_bytes()).decode("utf-8").partition("@data")
    names = [line.split("'")[1] for line in header.splitlines() if line.startswith("@attribute")]
    passengers = list(csv.DictReader(body.strip().splitlines(), names, escapechar="\\"))

    def read_column(name: str, convert: Callable[[str], Any]) -> list[Any]:
        return [None if passenger[name] == "?" else convert(passenger[name]) for passenger in passengers]

    numbers = {name: read_column(name, float) for name in ("pclass", "age", "sibsp", "parch", "fare")}
    labels = {name: read_column(name, str) for name in ("sex", "cabin", "embarked", "home.dest")}
    return DataSet(numbers | labels, np.array(read_column("survived", int)), has_classes=True)


def photograph() -> DataSet:
    """A pixel's green from its place, red and blue. Its 273,280 rows give work to every processor of a card."""
    try:
        image = sklearn.datasets.load_sample_image("china.jpg")
    except ImportError as error:
        raise NotInstalledError("Reading the photograph needs Pillow.") from error
    row, column = np.indices(image.shape[:2])
    red, green, blue = np.moveaxis(image, 2, 0)
    features = np.stack([row, column, red, blue], axis=2).reshape(-1, 4)
    return DataSet(features.astype(np.float32), green.ravel().astype(np.float64), has_classes=False)


LOADERS = {
    "breast cancer": breast_cancer,
    "titanic": titanic,
    "diabetes": diabetes,
    "digits": digits,
    "photograph": photograph,
}
