"""The standard speed workloads: shapes of well-known public sets, filled with a seeded signal.

A workload gives the sizes of the data and of the model. The settings that all workloads share are in `peers.py`.
"""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

CHUNK_ROWS = 50_000  # Each chunk has a seed of its own, so the data does not depend on the number of threads.
MOST_INFORMATIVE_FEATURES = 40
NOISE_SCALE = 0.7
FLAG_COLUMNS = slice(3, None, 7)
INTEGER_COLUMNS = slice(5, None, 7)


@dataclass(frozen=True)
class Workload:
    rows: int
    features: int
    classes: int  # 0 means regression.
    trees: int  # the rounds of boosting
    depth: int  # 0 means no limit.
    leaves: int = 0  # 0 means no limit.


# A comment names the public set whose shape a workload has.
WORKLOADS = {
    "tall": Workload(rows=10_000_000, features=28, classes=2, trees=500, depth=6),  # HIGGS
    "deep": Workload(rows=10_000_000, features=28, classes=2, trees=200, depth=10),
    "leafwise": Workload(rows=10_000_000, features=28, classes=2, trees=200, depth=0, leaves=255),
    "medium": Workload(rows=500_000, features=90, classes=0, trees=500, depth=6),  # YearPredictionMSD
    "wide": Workload(rows=400_000, features=2000, classes=2, trees=100, depth=6),  # Epsilon
    "multiclass": Workload(rows=500_000, features=54, classes=7, trees=100, depth=6),  # Covertype
    "small": Workload(rows=50_000, features=20, classes=0, trees=1000, depth=3),
    "big": Workload(rows=16_000_000, features=128, classes=0, trees=100, depth=8),
    "cpu-tall": Workload(rows=1_000_000, features=28, classes=2, trees=100, depth=6),
    "cpu-medium": Workload(rows=200_000, features=90, classes=0, trees=100, depth=6),
    "cpu-leafwise": Workload(rows=500_000, features=28, classes=2, trees=50, depth=0, leaves=255),
    "cpu-multiclass": Workload(rows=100_000, features=54, classes=7, trees=30, depth=6),
    "cpu-wide": Workload(rows=20_000, features=2000, classes=2, trees=20, depth=6),
}
# The workloads that are run on each device unless others are named.
DEFAULTS = {
    "cuda": ["tall", "deep", "leafwise", "medium", "wide", "multiclass", "small", "big"],
    "cpu": ["cpu-tall", "cpu-medium", "small", "cpu-leafwise", "cpu-multiclass", "cpu-wide"],
}


def draw_features(rng: np.random.Generator, out: np.ndarray) -> None:
    """Fill [row, feature] with normal values, but with flags or small integers in two of every seven columns."""
    rng.standard_normal(dtype=np.float32, out=out)
    out[:, FLAG_COLUMNS] = out[:, FLAG_COLUMNS] > 1
    out[:, INTEGER_COLUMNS] = np.rint(2 * out[:, INTEGER_COLUMNS])


def draw_scores(rng: np.random.Generator, informative: np.ndarray, coefficients: np.ndarray) -> np.ndarray:
    """Noisy scores as [row, output], from features as [row, feature] and coefficients as [feature, output].

    Each feature adds a wave, a slope, and an interaction with the feature before it.
    """
    is_neighbour_positive = np.roll(informative, 1, axis=1) > 0
    terms = np.sin(2 * informative) + 0.5 * informative + informative * is_neighbour_positive
    scores = np.einsum("ij,jk->ik", terms, coefficients)
    scores += NOISE_SCALE * rng.standard_normal(scores.shape, dtype=np.float32)
    return scores


def generate(workload: Workload, rows: int | None = None, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Return float32 (X, y), by default with the workload's own number of rows.

    Another seed gives fresh rows of the same problem.
    """
    if rows is None:
        rows = workload.rows
    n_informative = min(workload.features, MOST_INFORMATIVE_FEATURES)
    n_outputs = max(workload.classes, 1)
    problem_rng = np.random.default_rng(workload.features)
    informative_columns = problem_rng.permutation(workload.features)[:n_informative]
    coefficients = problem_rng.standard_normal((n_informative, n_outputs), dtype=np.float32)
    coefficients /= np.float32(n_informative**0.5)

    X = np.empty((rows, workload.features), np.float32)
    y = np.empty(rows, np.float32)

    def fill_chunk(first_row: int) -> None:
        rng = np.random.default_rng([seed, first_row])
        chunk = slice(first_row, first_row + CHUNK_ROWS)
        features = X[chunk]
        draw_features(rng, out=features)
        scores = draw_scores(rng, features[:, informative_columns], coefficients)
        if workload.classes:
            y[chunk] = scores.argmax(axis=1)
        else:
            y[chunk] = scores[:, 0]

    with ThreadPoolExecutor() as pool:
        list(pool.map(fill_chunk, range(0, rows, CHUNK_ROWS)))  # Reading the results raises any thread's error.
    return X, y
