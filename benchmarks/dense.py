"""Generated dense arrays of random numbers, with a seeded signal."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks.shapes import NOISE_SCALE, Size

CHUNK_ROWS = 50_000  # Each chunk has a seed of its own, so the data does not depend on the number of threads.
MOST_INFORMATIVE_FEATURES = 40
FLAG_COLUMNS = slice(3, None, 7)
INTEGER_COLUMNS = slice(5, None, 7)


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


def make_dense(size: Size, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return float32 (X, y). Another seed gives fresh rows of the same problem."""
    n_informative = min(size.features, MOST_INFORMATIVE_FEATURES)
    n_outputs = max(size.classes, 1)
    problem_rng = np.random.default_rng(size.features)
    informative_columns = problem_rng.permutation(size.features)[:n_informative]
    coefficients = problem_rng.standard_normal((n_informative, n_outputs), dtype=np.float32)
    coefficients /= np.float32(n_informative**0.5)

    X = np.empty((size.rows, size.features), np.float32)
    y = np.empty(size.rows, np.float32)

    def fill_chunk(first_row: int) -> None:
        rng = np.random.default_rng([seed, first_row])
        chunk = slice(first_row, first_row + CHUNK_ROWS)
        features = X[chunk]
        draw_features(rng, out=features)
        scores = draw_scores(rng, features[:, informative_columns], coefficients)
        if size.classes:
            y[chunk] = scores.argmax(axis=1)
        else:
            y[chunk] = scores[:, 0]

    with ThreadPoolExecutor() as pool:
        list(pool.map(fill_chunk, range(0, size.rows, CHUNK_ROWS)))  # Reading the results raises any thread's error.
    return X, y
