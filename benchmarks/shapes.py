"""Generated tables in the shapes that users bring: labels, flags, one-hot columns, sparse text and many classes.

Each `make_` function returns `(X, y)`. The problem is always the same, and another seed gives fresh rows of it.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from sklearn.preprocessing import normalize

Features = Any  # a NumPy array, a pandas frame or a SciPy CSR matrix

PROBLEM_SEED = 0
NOISE_SCALE = 0.7
WORDS_PER_DOCUMENT = 100
TELLING_WORDS = 500  # The commonest words decide a document's class.
CLASS_SPREAD = 1.5  # of a class's rows around its centre, in units of the spread of the centres


class Size(NamedTuple):
    rows: int
    features: int
    classes: int


class Column(NamedTuple):
    """A column of the whole numbers below `n_values`."""

    n_values: int
    skew: float  # The share of the n-th commonest value is proportional to n ** -skew.
    is_label: bool = False


def labels(n_values: int, skew: float) -> Column:
    return Column(n_values, skew, is_label=True)


# These have the numbers of distinct values of three public sets' columns, and skews that give about their entropies.
FLIGHTS = {  # New York's departures of 2013
    "month": Column(12, 0.0),
    "day": Column(31, 0.0),
    "weekday": Column(7, 0.0),
    "departure": Column(1018, 0.8),
    "arrival": Column(1159, 0.5),
    "carrier": labels(16, 1.2),
    "aircraft": labels(3985, 0.6),
    "origin": labels(3, 0.1),
    "destination": labels(103, 0.9),
    "distance": Column(212, 0.8),
}
COVERTYPE = {
    "elevation": Column(1618, 0.4),
    "aspect": Column(361, 0.4),
    "slope": Column(51, 0.8),
    "distance to water": Column(376, 1.0),
    "height over water": Column(403, 0.9),
    "distance to road": Column(2924, 0.6),
    "morning shade": Column(173, 0.7),
    "noon shade": Column(134, 0.7),
    "afternoon shade": Column(245, 0.6),
    "distance to fire": Column(2470, 0.6),
    "wilderness": labels(4, 1.2),
    "soil": labels(38, 0.9),
}
EMPLOYEE_ACCESS = {  # Amazon's
    "resource": labels(6719, 0.8),
    "manager": labels(4068, 0.6),
    "division": labels(127, 1.7),
    "subdivision": labels(174, 1.2),
    "department": labels(438, 0.8),
    "title": labels(339, 1.1),
    "description": labels(2208, 1.0),
    "family": labels(67, 1.3),
    "role": labels(339, 1.1),
}
LATE_FLIGHT_SHARE = 0.24
GRANTED_ACCESS_SHARE = 0.94
WIDE_ENTRIES_PER_ROW = 50


def row_generator(seed: int) -> np.random.Generator:
    """The source of the rows, which never repeats the draws that make up the problem."""
    return np.random.default_rng([PROBLEM_SEED + 1, seed])


def zipf_shares(n_values: int, skew: float) -> np.ndarray:
    weights = np.arange(1.0, n_values + 1) ** -skew
    return weights / weights.sum()


def top_share(scores: np.ndarray, share: float) -> np.ndarray:
    """A target of two classes, which is 1 for this share of the rows."""
    return (scores > np.quantile(scores, 1 - share)).astype(np.float32)


def draw_effects(problem_rng: np.random.Generator, column: Column, n_outputs: int) -> np.ndarray:
    """What each value adds to the scores, as [value, output]. Labels are unrelated, and numbers lie on a wave."""
    if column.is_label:
        return problem_rng.standard_normal((column.n_values, n_outputs), dtype=np.float32)
    angles = np.linspace(0, 2 * np.pi, column.n_values)
    phases = problem_rng.uniform(0, 2 * np.pi, n_outputs)
    return np.sin(angles[:, None] + phases).astype(np.float32)


def draw_rows(columns: Sequence[Column], n_rows: int, n_outputs: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Values as [row, column], and noisy scores as [row, output].

    Each column adds its effect, and an interaction with the column before it.
    """
    problem_rng = np.random.default_rng(PROBLEM_SEED)
    rng = row_generator(seed)
    values = np.empty((n_rows, len(columns)), np.int32)
    scores = np.zeros((n_rows, n_outputs), np.float32)
    previous_effects = np.zeros_like(scores)
    for position, column in enumerate(columns):
        shares = problem_rng.permutation(zipf_shares(column.n_values, column.skew))
        drawn = rng.choice(column.n_values, n_rows, p=shares)
        effects = draw_effects(problem_rng, column, n_outputs)[drawn]
        values[:, position] = drawn
        scores += effects * (1 + previous_effects / 2)
        previous_effects = effects
    scores /= len(columns) ** 0.5
    scores += NOISE_SCALE * rng.standard_normal(scores.shape, dtype=np.float32)
    return values, scores


def as_frame(values: np.ndarray, columns: dict[str, Column]) -> Features:
    import pandas as pd

    frame = pd.DataFrame(values.astype(np.int64), columns=list(columns))
    for name, column in columns.items():
        if column.is_label:
            categories = [f"{name} {code}" for code in range(column.n_values)]
            frame[name] = pd.Categorical.from_codes(frame[name], categories)
    return frame


def as_dummies(frame: Features) -> np.ndarray:
    """The numbers, and then a flag for each label. As usual from pandas, each column is contiguous."""
    import pandas as pd

    return np.asfortranarray(pd.get_dummies(frame).to_numpy(np.float32))


def as_sparse(columns_by_row: np.ndarray, n_features: int) -> scipy.sparse.csr_matrix:
    """A matrix with a one in each of the columns that are given as [row, entry]."""
    n_rows, n_entries = columns_by_row.shape
    row_starts = n_entries * np.arange(n_rows + 1)
    ones = np.ones(columns_by_row.size, np.float32)
    return scipy.sparse.csr_matrix((ones, columns_by_row.ravel(), row_starts), shape=(n_rows, n_features))


def draw_one_hot(columns: Sequence[Column], n_rows: int, share: float, seed: int) -> tuple[Features, np.ndarray]:
    """Rows as scikit-learn's `OneHotEncoder` gives them, of which `share` are of the second class."""
    values, scores = draw_rows(columns, n_rows, 1, seed)
    group_starts = np.cumsum([0, *(column.n_values for column in columns)], dtype=np.int32)
    values += group_starts[:-1]
    return as_sparse(values, int(group_starts[-1])), top_share(scores[:, 0], share)


def make_labels(size: Size, seed: int) -> tuple[Features, np.ndarray]:
    values, scores = draw_rows(list(FLIGHTS.values()), size.rows, 1, seed)
    return as_frame(values, FLIGHTS), top_share(scores[:, 0], LATE_FLIGHT_SHARE)


def make_flags(size: Size, seed: int) -> tuple[Features, np.ndarray]:
    values, scores = draw_rows(list(COVERTYPE.values()), size.rows, size.classes, seed)
    return as_dummies(as_frame(values, COVERTYPE)), scores.argmax(axis=1).astype(np.float32)


def make_dummies(size: Size, seed: int) -> tuple[Features, np.ndarray]:
    frame, y = make_labels(size, seed)
    return as_dummies(frame.drop(columns="aircraft")), y


def make_one_hot(size: Size, seed: int) -> tuple[Features, np.ndarray]:
    return draw_one_hot(list(EMPLOYEE_ACCESS.values()), size.rows, GRANTED_ACCESS_SHARE, seed)


def make_wide_one_hot(size: Size, seed: int) -> tuple[Features, np.ndarray]:
    """All labels are equally common, so that none is too rare to split on."""
    column = labels(size.features // WIDE_ENTRIES_PER_ROW, skew=0.0)
    return draw_one_hot([column] * WIDE_ENTRIES_PER_ROW, size.rows, share=0.5, seed=seed)


def make_text(size: Size, seed: int) -> tuple[Features, np.ndarray]:
    """TF-IDF of documents whose words follow Zipf's law."""
    shares = zipf_shares(size.features, skew=1.0)
    words = row_generator(seed).choice(size.features, (size.rows, WORDS_PER_DOCUMENT), p=shares)
    X = as_sparse(words, size.features)
    X.sum_duplicates()
    # The expected share of documents with a word, unlike the counted one, is the same for fresh rows.
    document_shares = 1 - (1 - shares) ** WORDS_PER_DOCUMENT
    X.data *= (1 - np.log(document_shares))[X.indices]
    X = normalize(X, copy=False)
    coefficients = np.random.default_rng(PROBLEM_SEED).standard_normal(TELLING_WORDS)
    return X, top_share(X[:, :TELLING_WORDS] @ coefficients, share=0.5)


def make_classes(size: Size, seed: int) -> tuple[Features, np.ndarray]:
    """Each class is a normal cloud. All are equally common, and each has a row among the first."""
    centres = np.random.default_rng(PROBLEM_SEED).standard_normal((size.classes, size.features), dtype=np.float32)
    rng = row_generator(seed)
    y = rng.integers(size.classes, size=size.rows)
    y[: size.classes] = np.arange(size.classes)[: size.rows]
    X = centres[y] + CLASS_SPREAD * rng.standard_normal((size.rows, size.features), dtype=np.float32)
    return X, y.astype(np.float32)
