"""The standard speed workloads: dense random numbers, and the shapes that users bring.

A workload gives the sizes of the data and of the model. The settings that all workloads share are in `peers.py`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, StrEnum, auto
from typing import NamedTuple

import numpy as np

from benchmarks import dense, shapes
from benchmarks.shapes import Features, Size


class Form(Enum):
    """How a library is given the features."""

    ARRAY = auto()
    FRAME = auto()  # of pandas, with categorical columns
    SPARSE = auto()  # SciPy's CSR


class Family(StrEnum):
    """The workloads that are summed up together."""

    DENSE = "dense"
    SHAPES = "shapes"


class Shape(NamedTuple):
    """A kind of table."""

    make: Callable[[Size, int], tuple[Features, np.ndarray]]
    form: Form
    entries_per_row: int | None = None  # the most in a sparse row


DENSE = Shape(dense.make_dense, Form.ARRAY)
LABELS = Shape(shapes.make_labels, Form.FRAME)
FLAGS = Shape(shapes.make_flags, Form.ARRAY)
DUMMIES = Shape(shapes.make_dummies, Form.ARRAY)
ONE_HOT = Shape(shapes.make_one_hot, Form.SPARSE, len(shapes.EMPLOYEE_ACCESS))
WIDE_ONE_HOT = Shape(shapes.make_wide_one_hot, Form.SPARSE, shapes.WIDE_ENTRIES_PER_ROW)
TEXT = Shape(shapes.make_text, Form.SPARSE, shapes.WORDS_PER_DOCUMENT)
CLASSES = Shape(shapes.make_classes, Form.ARRAY)


@dataclass(frozen=True)
class Workload:
    rows: int
    features: int
    classes: int  # 0 means regression.
    trees: int  # the rounds of boosting
    depth: int  # 0 means no limit.
    leaves: int = 0  # 0 means no limit.
    shape: Shape = DENSE

    @property
    def family(self) -> Family:
        return Family.DENSE if self.shape == DENSE else Family.SHAPES

    @property
    def values_per_row(self) -> int:
        """The most that the input stores."""
        return self.shape.entries_per_row or self.features


# A comment names the public set whose size a dense workload has.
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
    "labels": Workload(rows=5_000_000, features=10, classes=2, trees=200, depth=6, shape=LABELS),
    "flags": Workload(rows=4_000_000, features=52, classes=7, trees=20, depth=6, shape=FLAGS),
    "dummies": Workload(rows=4_000_000, features=128, classes=2, trees=100, depth=6, shape=DUMMIES),
    "one-hot": Workload(rows=4_000_000, features=14_479, classes=2, trees=100, depth=6, shape=ONE_HOT),
    "text": Workload(rows=400_000, features=50_000, classes=2, trees=100, depth=6, shape=TEXT),
    "classes": Workload(rows=1_000_000, features=30, classes=100, trees=10, depth=6, shape=CLASSES),
    "cpu-labels": Workload(rows=245_000, features=10, classes=2, trees=200, depth=6, shape=LABELS),
    "cpu-flags": Workload(rows=227_000, features=52, classes=7, trees=20, depth=6, shape=FLAGS),
    "cpu-dummies": Workload(rows=245_000, features=128, classes=2, trees=100, depth=6, shape=DUMMIES),
    "cpu-one-hot": Workload(rows=105_000, features=14_479, classes=2, trees=100, depth=6, shape=ONE_HOT),
    "cpu-text": Workload(rows=20_000, features=50_000, classes=2, trees=100, depth=6, shape=TEXT),
    "cpu-classes": Workload(rows=50_000, features=30, classes=100, trees=10, depth=6, shape=CLASSES),
}
WIDE_SPARSE = Workload(rows=1_000_000, features=100_000, classes=2, trees=100, depth=6, shape=WIDE_ONE_HOT)

# The workloads that are run on each device unless others are named.
GPU_DENSE = ["tall", "deep", "leafwise", "medium", "wide", "multiclass", "small", "big"]
GPU_SHAPES = ["labels", "flags", "dummies", "one-hot", "text", "classes"]
CPU_DENSE = ["cpu-tall", "cpu-medium", "small", "cpu-leafwise", "cpu-multiclass", "cpu-wide"]
CPU_SHAPES = [f"cpu-{name}" for name in GPU_SHAPES]
DEFAULTS = {"cuda": GPU_DENSE + GPU_SHAPES, "cpu": CPU_DENSE + CPU_SHAPES}


def generate(workload: Workload, rows: int | None = None, seed: int = 0) -> tuple[Features, np.ndarray]:
    """Return (X, y), by default with the workload's own number of rows.

    Another seed gives fresh rows of the same problem.
    """
    if rows is None:
        rows = workload.rows
    return workload.shape.make(Size(rows, workload.features, workload.classes), seed)
