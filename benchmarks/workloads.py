"""The standard speed workloads: shapes of well-known public sets, filled with a seeded signal."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

CHUNK = 50_000


@dataclass(frozen=True)
class Workload:
    rows: int
    features: int
    classes: int  # 0: regression
    trees: int
    depth: int  # 0: no limit
    leaves: int = 0  # 0: no limit


# Every workload: learning rate 0.1, 255 bins, L2 1, at least 20 rows a leaf, no sampling.
WORKLOADS = {
    "tall": Workload(10_000_000, 28, 2, 500, 6),  # HIGGS
    "deep": Workload(10_000_000, 28, 2, 200, 10),
    "leafwise": Workload(10_000_000, 28, 2, 200, 0, leaves=255),
    "medium": Workload(500_000, 90, 0, 500, 6),  # YearPredictionMSD
    "wide": Workload(400_000, 2000, 2, 100, 6),  # Epsilon
    "multiclass": Workload(500_000, 54, 7, 100, 6),  # Covertype
    "small": Workload(50_000, 20, 0, 1000, 3),  # many shallow trees
    "big": Workload(16_000_000, 128, 0, 100, 8),
    "cpu-tall": Workload(1_000_000, 28, 2, 100, 6),
    "cpu-medium": Workload(200_000, 90, 0, 100, 6),
    "cpu-leafwise": Workload(500_000, 28, 2, 50, 0, leaves=255),
    "cpu-multiclass": Workload(100_000, 54, 7, 30, 6),
    "cpu-wide": Workload(20_000, 2000, 2, 20, 6),
}
DEFAULTS = {
    "cuda": ["tall", "deep", "leafwise", "medium", "wide", "multiclass", "small", "big"],
    "cpu": ["cpu-tall", "cpu-medium", "small", "cpu-leafwise", "cpu-multiclass", "cpu-wide"],
}


def generate(workload: Workload, rows: int | None = None, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Return float32 (X, y); another seed gives fresh rows of the same problem."""
    rows = rows or workload.rows
    used = min(workload.features, 40)
    problem = np.random.default_rng(workload.features)
    columns = problem.permutation(workload.features)[:used]
    mix = problem.standard_normal((used, max(workload.classes, 1)), dtype=np.float32) / np.float32(used**0.5)
    x, y = np.empty((rows, workload.features), np.float32), np.empty(rows, np.float32)

    def fill(first: int) -> None:
        rng = np.random.default_rng([seed, first])
        part = x[first : first + CHUNK]
        rng.standard_normal(dtype=np.float32, out=part)
        part[:, 3::7] = part[:, 3::7] > 1  # flags
        part[:, 5::7] = np.rint(2 * part[:, 5::7])  # small integers
        a = part[:, columns]
        terms = np.sin(2 * a) + 0.5 * a + a * (np.roll(a, 1, axis=1) > 0)
        signal = np.einsum("ij,jk->ik", terms, mix)
        signal += 0.7 * rng.standard_normal(signal.shape, dtype=np.float32)
        y[first : first + CHUNK] = signal.argmax(axis=1) if workload.classes else signal[:, 0]

    with ThreadPoolExecutor() as pool:
        list(pool.map(fill, range(0, rows, CHUNK)))
    return x, y
