"""`Model`: all that decides a prediction, and what the model was fitted with.

Training returns one. Estimators, explanations, exports, plots and files hold or take that object alone.
"""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np
from array_api_compat import array_namespace

from gpuboost.array_types import Array, HostArray
from gpuboost.data.offsets import OffsetReader
from gpuboost.data.schema import Schema
from gpuboost.data.tables import Table
from gpuboost.exact.functions import exp
from gpuboost.exact.reductions import first_largest
from gpuboost.exact.values import Value
from gpuboost.kernels.arrays import convert_like, device_of, namespace_of, to_host
from gpuboost.kernels.formulas import Formulas
from gpuboost.kernels.protocol import Kernels
from gpuboost.kernels.ragged import Ragged
from gpuboost.losses.links import SHARE, Link
from gpuboost.losses.normal import is_taught
from gpuboost.model import container, migrations, sections
from gpuboost.model.calibration import Calibration, restore_calibration
from gpuboost.model.container import Contents
from gpuboost.model.forest import Forest, require
from gpuboost.model.rows import EncodedRows, squeeze

# Turns raw scores as [row, output] into a result, on their device.
Finish = Callable[[Array, Formulas], Array]

# The task of a classifier that was fitted to a 0/1 matrix. Its model has no classes, but a probability for each output.
MULTILABEL = "multilabel"


def survival_from_log_hazard(log_cumulative_hazard: Value) -> Value:
    return exp(-exp(log_cumulative_hazard))


def refuse_shared_offset(offset: HostArray | None, n_classes: int) -> None:
    if offset is not None and n_classes > 2:
        raise ValueError("offset needs at most two classes: added to the scores of all, it would change nothing.")


@dataclass(frozen=True, eq=False, kw_only=True)
class Model:
    """A fitted model. It never changes, holds no code, and lives on the host."""

    task: str  # "regression", "classification", "multilabel", "ranking" or "survival"
    forest: Forest
    schema: Schema
    typical_values: Ragged  # [feature]: some of its values in training, rising, for grids and plots
    loss_name: str
    loss_parameters: Mapping[str, Any] = field(default_factory=dict)  # those of `Loss.defining_parameters` it knows
    link: Link
    classes: HostArray | None = None
    output_names: tuple[str, ...] = ()  # the columns of a target that was a data frame
    quantiles: tuple[float, ...] = ()  # the levels, under the quantile loss
    # Of a survival model, as [2, time]: the event times, and the logarithm of the cumulative hazard at each.
    baseline: HostArray = field(default_factory=lambda: np.empty((2, 0)))
    has_offset: bool = False  # It was fitted with an offset, so a score without one means little.
    has_censoring: bool = False
    calibration: Calibration | None = None  # of a regression model that had held-out predictions
    _shortened: dict[int, "Model"] = field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        for array in (*self.arrays().values(), self.classes):
            if array is not None:
                array.flags.writeable = False

    @property
    def n_outputs(self) -> int:
        return self.forest.n_outputs

    @property
    def class_labels(self) -> list[Any]:
        """The classes as Python values; empty unless the model is a classifier."""
        return [] if self.classes is None else self.classes.tolist()

    @property
    def fingerprint(self) -> str:
        """The hexadecimal SHA-256 of the trees, the loss's name and link, the classes and the columns' encoding."""
        # An offset column is left out: the model is the same, whichever way its offsets arrive.
        kinds = [self.schema.kinds[column] for column in self.schema.feature_columns]
        labels = {self.schema.first_feature(column): each for column, each in self.schema.labels.items()}
        description = [self.loss_name, self.link.name, self.class_labels, kinds, labels]
        digest = hashlib.sha256(self.forest.digest())
        digest.update(json.dumps(description, default=str).encode())
        for label_feature in self.schema.label_features.values():
            digest.update(label_feature.defining_bytes())
        for sum_feature in self.schema.sum_features.values():
            digest.update(sum_feature.defining_bytes())
        digest.update(self.baseline.astype("<f8").tobytes())
        return digest.hexdigest()

    def first_rounds(self, n_rounds: int) -> "Model":
        """The latest result is kept, with its packed trees, since a service asks for the same one again and again."""
        shortened = self._shortened.get(n_rounds)
        if shortened is None:
            shortened = replace(self, forest=self.forest.rounds(0, n_rounds))
            self._shortened.clear()
            self._shortened[n_rounds] = shortened
        return shortened

    @property
    def is_calibrated(self) -> bool:
        return self.calibration is not None and self.calibration.n_rounds == self.forest.n_rounds

    @property
    def has_taught_spread(self) -> bool:
        """Whether a spread was learnt from held-out errors, and not from the training residuals."""
        return is_taught(self.loss_parameters)

    @property
    def is_shifted(self) -> bool:
        """Whether held-out rows have moved the intercept."""
        return self.calibration is not None and self.is_calibrated and bool(self.calibration.shifts.any())

    def with_calibration(self, calibration: Calibration) -> "Model":
        """Its shifts go into the intercept, where predictions, explanations and exports all find them."""
        model = replace(self, calibration=calibration)
        if not model.is_shifted:
            return model
        return replace(model, forest=replace(self.forest, intercept=calibration.fitted_intercept + calibration.shifts))

    @property
    def fitted_forest(self) -> Forest:
        """The forest without those shifts, from which a warm start goes on."""
        if self.calibration is None:
            return self.forest
        return replace(self.forest, intercept=self.calibration.fitted_intercept)

    # Prediction

    def encode(self, table: Table, kernels: Kernels, owner: str = "the model", offset: Any = None) -> EncodedRows:
        """A table's rows as this model's features, with their offsets from a column or from `offset`.

        `owner` names the estimator in errors.
        """
        matrix = self.schema.features(self.schema.matrix(table, kernels, owner))
        offsets = None
        if offset is not None or self.schema.offset_column is not None:
            offsets = OffsetReader(self.schema.offset_column, owner, self.schema).read(table, offset)
        return EncodedRows(kernels, matrix, table.result_like, offsets)

    def start_scores(self, offset: HostArray | None) -> HostArray:
        """The raw scores before the first tree, as [row, output], or as [1, output] without an offset."""
        intercept = self.forest.intercept[None, :]
        if offset is None:
            return intercept
        refuse_shared_offset(offset, len(self.class_labels))
        return intercept + self.link.offset_by_output(offset, self.n_outputs)

    def predict(self, rows: EncodedRows, finish: Finish) -> Array:
        """`finish` of the rows' raw scores, in the user's library and on the user's device."""
        start = self.start_scores(rows.offset)
        with rows.kernels.active():
            scores = rows.add_trees(self.forest, start)
            return rows.deliver(finish(scores, rows.kernels))

    def staged_predict(self, rows: EncodedRows, finish: Finish) -> Iterator[Array]:
        """The same after each round."""
        scores = self.start_scores(rows.offset)
        for round_number in range(self.forest.n_rounds):
            with rows.kernels.active():
                scores = rows.add_trees(self.forest.rounds(round_number, round_number + 1), scores)
                # `finish` may return its argument, which the user must be free to change.
                own_copy = array_namespace(scores).asarray(scores, copy=True)
                result = rows.deliver(finish(own_copy, rows.kernels))
            yield result

    def leaves(self, rows: EncodedRows) -> Array:
        """The number, within its tree, of the leaf that each row reaches: int32 [row, tree]."""
        forest = self.forest
        # This is a prediction in which each tree has an output of its own, and each leaf's value is its number.
        node_numbers = np.arange(len(forest.nodes), dtype=np.float64) - forest.starts[forest.tree_of_node]
        numbered_trees = forest.packed(rows.matrix.dtype)._replace(values=node_numbers)
        with rows.kernels.active():
            numbers = rows.kernels.predict(rows.matrix, numbered_trees, np.zeros((1, forest.n_trees)))
            xp = array_namespace(numbers)
            return rows.deliver(xp.astype(numbers, xp.int32))

    # What `finish` can be

    def raw_scores(self, scores: Array, formulas: Formulas) -> Array:
        """As [row] or as [row, output]."""
        return squeeze(scores)

    def predictions(self, scores: Array, formulas: Formulas) -> Array:
        """Values or probabilities, as [row] or as [row, output or class]."""
        return squeeze(self.link.predictions(scores, formulas))

    def means_and_spreads(self, scores: Array, formulas: Formulas) -> Array:
        """The means and the standard deviations, as [2, row]."""
        xp = array_namespace(scores)
        spreads = formulas.apply(exp, xp.asarray(scores[:, 1:], copy=True))
        return xp.stack([scores[:, 0], spreads[:, 0]])

    def intervals(self, scores: Array, formulas: Formulas, coverage: float) -> Array:
        """The lower and the upper bounds, as [row, 2] or as [row, target, 2]."""
        assert self.calibration is not None
        bounds = self.calibration.intervals(self.link, scores, formulas, coverage)
        return bounds[:, 0, :] if bounds.shape[1] == 1 else bounds

    def likeliest_classes(self, scores: Array, formulas: Formulas) -> Array:
        """Each row's class number."""
        if scores.shape[1] > 1:
            if self.link.name == SHARE:  # Dividing by their sum can make equal probabilities of unequal shares.
                scores = self.link.predictions(scores, formulas)
            return scores.argmax(axis=1) if isinstance(scores, np.ndarray) else first_largest(scores)
        xp = namespace_of(scores)
        return xp.astype(scores[:, 0] > self.link.even_score, xp.int64)

    def likely_labels(self, scores: Array, formulas: Formulas) -> Array:
        """As [row, label], 1 where a label is likelier than not, and else 0."""
        xp = namespace_of(scores)
        return xp.astype(scores > self.link.even_score, xp.int64)

    def survival_curves(self, scores: Array, formulas: Formulas, times: HostArray) -> Array:
        """The probability of no event up to each time, as [row, time]."""
        event_times, log_cumulative_hazard = self.baseline
        n_events_passed = np.searchsorted(event_times, times, side="right")
        is_before_first_event = n_events_passed == 0
        # The zero in front only stands in for the times before the first event, whose result is replaced.
        at_times = np.append(0.0, log_cumulative_hazard)[n_events_passed]
        curves = formulas.apply(survival_from_log_hazard, scores + convert_like(at_times, scores))
        return array_namespace(scores).where(convert_like(is_before_first_event, scores), 1.0, curves)

    def labels_of(self, class_numbers: Array) -> Array:
        """Numeric labels stay in the numbers' library and on their device. Others can only be in NumPy."""
        assert self.classes is not None
        if isinstance(class_numbers, np.ndarray) or self.classes.dtype.kind not in "biuf":
            return self.classes[to_host(class_numbers)]
        with device_of(class_numbers):
            return array_namespace(class_numbers).take(convert_like(self.classes, class_numbers), class_numbers)

    # The file

    def arrays(self) -> dict[str, HostArray]:
        """By their names in a file."""
        arrays = self.forest.tables() | sections.typical_value_arrays(self.typical_values)
        if self.calibration is not None:
            arrays |= self.calibration.arrays()
        return arrays | {"baseline": self.baseline} | sections.schema_arrays(self.schema)

    def to_contents(self) -> Contents:
        header: dict[str, Any] = {
            "task": self.task,
            "loss": self.loss_name,
            "loss_parameters": dict(self.loss_parameters),
            "link": asdict(self.link),
            "classes": sections.describe_classes(self.classes),
            "quantiles": self.quantiles,
            "has_offset": self.has_offset,
            "has_censoring": self.has_censoring,
        }
        if self.output_names:
            header["output_names"] = self.output_names
        if self.calibration is not None:
            header["calibration"] = self.calibration.describe()
        return Contents(header | sections.describe_schema(self.schema), self.arrays())

    @classmethod
    def from_contents(cls, contents: Contents) -> "Model":
        """From a file of any format. Everything is checked, since kernels follow the trees' indices without looking."""
        header = migrations.current_header(contents)
        arrays = migrations.current_arrays(contents)
        schema = sections.restore_schema(header, arrays)
        forest = Forest.from_tables(arrays)
        forest.check(schema.categorical)
        link = sections.restore_link(header["link"])
        classes = sections.restore_classes(header["classes"])
        quantiles = tuple(map(float, header["quantiles"]))
        require(link.gives_classes == (classes is not None) == (header["task"] == "classification"), "classes")
        if classes is not None:
            require(forest.n_outputs == (1 if len(classes) == 2 else len(classes)), "number of outputs")
        require(len(quantiles) < 2 or len(quantiles) == forest.n_outputs, "number of outputs")
        require(not link.has_spread or forest.n_outputs == 2, "number of outputs")
        if header["task"] == MULTILABEL:
            require(link.name in ("logit", SHARE) and forest.n_outputs > 1, "link")
        return cls(
            task=str(header["task"]),
            forest=forest,
            schema=schema,
            typical_values=sections.restore_typical_values(arrays, schema),
            loss_name=str(header["loss"]),
            loss_parameters=dict(header["loss_parameters"]),
            link=link,
            classes=classes,
            output_names=sections.restore_output_names(header.get("output_names", []), forest.n_outputs),
            quantiles=quantiles,
            baseline=sections.restore_baseline(arrays),
            has_offset=bool(header["has_offset"]),
            has_censoring=bool(header["has_censoring"]),
            calibration=restore_calibration(header.get("calibration"), arrays, link, forest.n_outputs),
        )

    def __reduce__(self) -> tuple[Callable[..., "Model"], tuple[bytes, HostArray | None]]:
        """A pickle holds the model in its file format, so that later releases can open it."""
        if self.classes is None or sections.can_describe_classes(self.classes):
            return unpickle_model, (container.encode(self.to_contents()), None)
        with_class_numbers = replace(self, classes=np.arange(len(self.classes)))
        return unpickle_model, (container.encode(with_class_numbers.to_contents()), self.classes)


def unpickle_model(file: bytes, classes: HostArray | None) -> Model:
    """`classes` are labels that a file cannot hold. Pickles name this function, so it must keep its name and module."""
    model = Model.from_contents(container.decode(file))
    return model if classes is None else replace(model, classes=classes)
