"""Data made ready for boosting: the features binned, and the targets and weights scaled."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.data.binning import find_edges
from gpuboost.data.dataset import Dataset
from gpuboost.data.schema import Schema
from gpuboost.data.target_matrix import describe_column, has_gaps
from gpuboost.data.targets import Targets
from gpuboost.data.uploading import upload_for_binning
from gpuboost.engine.parameters import Binning
from gpuboost.engine.result import FitRecord
from gpuboost.engine.scaling import (
    ScoreScale,
    choose_standard_shift,
    choose_target_shift,
    exponent_of,
    refuse_outliers,
    rough_median,
    scale_weights,
)
from gpuboost.engine.summing import add_sum_features
from gpuboost.kernels.protocol import Kernels
from gpuboost.kernels.training_inputs import NarrowTarget
from gpuboost.labels.continuing import continue_encoding
from gpuboost.labels.encoding import Encoding, learn_encoding
from gpuboost.labels.signals import label_signals
from gpuboost.losses import Loss
from gpuboost.version import __version__

TRAIN = 0  # the numbers of the parts
VALIDATION = 1


@dataclass(frozen=True)
class Objective:
    """What is to be learnt."""

    task: str  # as `Model.task`
    loss: Loss
    classes: HostArray | None = None  # A classifier's targets are positions in these.
    output_names: tuple[str, ...] = ()  # as `Model.output_names`

    @property
    def class_labels(self) -> list[Any]:
        return [] if self.classes is None else self.classes.tolist()


class TrainingData:
    """The training rows, and after them any validation rows. Many fits can share this.

    Attributes
    ----------
    parts : list of Dataset
        The training data, and then any validation data, as they were given.
    encoded_parts : list of Dataset
        The same, with their label features.
    schema : Schema
        The one that was given, with those features.
    targets : Targets
        Those of all parts. The target and the offset are multiplied by 2**target_shift, and the weight is float32 and
        multiplied by 2**weight_shift.
    narrow_target : NarrowTarget or None
        Their target in the form in which it travels to a GPU.
    record : FitRecord
        With the rows of all workers, for a result. A fold of a trial has none of its own.
    held_errors : ndarray or None
        The second target of a `TaughtNormal` loss, for the rows of all parts, and scaled as the first is.
    binned : BinnedMatrix
        The features of all parts, on the kernel set's device.
    """

    def __init__(
        self,
        kernels: Kernels,
        objective: Objective,
        schema: Schema,
        parts: Sequence[Dataset],
        binning: Binning,
        is_warm_start: bool = False,
    ) -> None:
        """In a warm start, `schema` has the label features of the model that it adds to."""
        self.kernels = kernels
        self.objective = objective
        self.loss = objective.loss
        self.parts = parts
        self.communicator = parts[TRAIN].communicator
        self.n_train = parts[TRAIN].n_rows
        self.record = FitRecord(__version__, tuple(self.communicator.total_count(part.n_rows) for part in parts))

        self.refuse_empty_outputs()
        self.target_shift = 0
        self.weight_shift = 0
        self.targets = self.join_targets()
        if self.loss.degree:
            self.scale_target()
        self.narrow_target = self.join_narrow_targets()
        self.held_errors: HostArray | None = None

        encoding = self.encode_labels(schema, binning, is_warm_start)
        self.schema = add_sum_features(encoding.schema, binning.summed_columns, parts[TRAIN])
        encoding = replace(encoding, schema=self.schema)
        self.n_features = len(self.schema.column_of_feature)
        self.encoded_parts = [encoding.encode(part, number == TRAIN) for number, part in enumerate(parts)]

        encoding_to_bin = encoding.for_new_trees()
        self.bin([encoding_to_bin.encode(part, number == TRAIN) for number, part in enumerate(parts)], binning)

    def bin(self, encoded_parts: Sequence[Dataset], binning: Binning) -> None:
        """Find the edges, and bin all rows. A copy of the features on a GPU lasts only as long as this call."""
        kernels = self.kernels
        parts_to_bin = upload_for_binning(encoded_parts, kernels)
        training = parts_to_bin[TRAIN]
        if self.targets.weight is not None:
            training = training.with_weight(self.targets.weight[: self.n_train])  # Scaled, they have no unit.
        label_counts = self.schema.label_counts
        layout, self.typical_values = find_edges(training, label_counts, kernels, binning.max_bins, binning.seed)
        matrices = chain.from_iterable(part.read_matrices() for part in parts_to_bin)
        self.binned = kernels.bin(matrices, layout, self.targets.n_rows, training.is_streamed)

    def fold(self, training_rows: HostArray, held_rows: HostArray) -> "TrainingData":
        """Some of the training rows to train on, and others to validate on. Each lot must be rising.

        The fold has this data's scales, edges and label features, and a copy of its own rows' bins. It reads no rows.
        """
        rows_by_part = (training_rows, held_rows)
        rows = np.concatenate(rows_by_part)
        fold = copy.copy(self)
        fold.parts = [self.parts[TRAIN].take(own_rows) for own_rows in rows_by_part]
        fold.encoded_parts = [self.encoded_parts[TRAIN].take(own_rows) for own_rows in rows_by_part]
        fold.n_train = len(training_rows)
        fold.targets = self.targets.take(rows)
        if self.narrow_target is not None:
            fold.narrow_target = self.narrow_target._replace(values=self.narrow_target.values[rows])
        if self.held_errors is not None:
            fold.held_errors = self.held_errors[rows]
        fold.binned = self.kernels.take_bins(self.binned, rows)
        return fold

    def with_loss(self, loss: Loss, held_errors: HostArray | None = None) -> "TrainingData":
        """The same rows, scales and bins, under a loss of the same degree."""
        changed = copy.copy(self)
        changed.objective = replace(self.objective, loss=loss)
        changed.loss = loss
        changed.held_errors = held_errors
        if held_errors is not None:
            changed.narrow_target = None
        return changed

    def rows_of(self, part: int) -> slice:
        return slice(0, self.n_train) if part == TRAIN else slice(self.n_train, self.targets.n_rows)

    def targets_of(self, part: int) -> Targets:
        """One part's scaled targets."""
        return self.targets.take(self.rows_of(part))

    @property
    def has_missing_targets(self) -> bool:
        """Whether any of this worker's rows has NaN for a target, and so is left out for that output."""
        return has_gaps(self.targets.target)

    @property
    def score_scale(self) -> ScoreScale:
        return ScoreScale.of(self.loss, self.target_shift)

    @property
    def gradient_shift(self) -> int:
        """The power of two by which weighted gradients are larger than in the user's units."""
        return self.weight_shift + (self.loss.degree - 1) * self.target_shift

    @property
    def gain_shift(self) -> int:
        """The same for gains, which are squared gradients over hessians."""
        return 2 * self.gradient_shift - self.weight_shift

    def refuse_empty_outputs(self) -> None:
        training = self.parts[TRAIN].targets
        if training.target.ndim == 1:
            return
        counts = self.communicator.allreduce(np.count_nonzero(~np.isnan(training.target), axis=0))
        if not counts.all():
            column = describe_column(int(np.argmin(counts)), self.objective.output_names)
            raise ValueError(f"In y, {column} is missing in all training rows whose weight is above zero.")

    def join_targets(self) -> Targets:
        """All parts' targets in new arrays, with the weights scaled."""
        given = [part.targets for part in self.parts]
        target = np.concatenate([targets.target for targets in given], dtype=np.float64)

        offsets = [targets.offset for targets in given if targets.offset is not None]
        if 0 < len(offsets) < len(given):
            raise ValueError("With validation data, give both offset and offset_val, or neither.")
        offset = np.concatenate(offsets, dtype=np.float64) if offsets else None

        weight = None
        if any(targets.weight is not None for targets in given):
            # Each part has its own scale, since the validation weights enter only means over their own part.
            weights, shifts = zip(*map(scale_weights, given), strict=True)
            refuse_outliers(weights[TRAIN].astype(np.float64), "sample_weight", self.communicator)
            weight = np.concatenate(weights)
            self.weight_shift = shifts[TRAIN]

        label_weights = given[TRAIN].label_weights
        if label_weights is not None:  # Like the rows' weights, they become float32 of at most 1.
            headroom = exponent_of(label_weights.max())
            label_weights = np.ldexp(label_weights, -headroom).astype(np.float32)
            self.weight_shift -= headroom
        return Targets(target, weight, offset, self.communicator, label_weights)

    def join_narrow_targets(self) -> NarrowTarget | None:
        """All parts' targets, if they were given as class numbers or as float32, and are to go to a GPU."""
        given = [part.targets.target for part in self.parts]
        is_narrow = all(values.ndim == 1 and values.dtype in (np.uint8, np.float32) for values in given)
        if self.kernels.device == "cpu" or not is_narrow:
            return None
        return NarrowTarget(np.concatenate(given), math.ldexp(1.0, self.target_shift))

    def scale_target(self) -> None:
        """For a loss under which the scores scale with the target."""
        choose_shift = choose_standard_shift if self.loss.prediction_link().has_spread else choose_target_shift
        self.target_shift = choose_shift(self.targets_of(TRAIN))
        factor = math.ldexp(1.0, self.target_shift)
        for values in (self.targets.target, self.targets.offset):
            if values is not None:
                with np.errstate(over="ignore"):  # A validation target may overflow. Its loss is then infinite.
                    values *= factor
        # Losses that refit their leaves have bounded gradients, and so can bear outliers.
        if not self.loss.refits:
            self.refuse_target_outliers()

    def refuse_target_outliers(self) -> None:
        training = self.targets_of(TRAIN)
        for column, own in enumerate(training.by_column()):
            deviations = own.target - rough_median(own.target, self.parts[TRAIN].having(column))
            np.abs(deviations, out=deviations)
            if own.weight is not None:
                deviations *= own.weight
            refuse_outliers(deviations, "y", self.communicator)

    def encode_labels(self, schema: Schema, binning: Binning, is_warm_start: bool) -> Encoding:
        training = self.parts[TRAIN]
        read_signals = partial(label_signals, self.loss, training, self.targets_of(TRAIN), self.target_shift)
        if is_warm_start:
            return continue_encoding(schema, training, read_signals, binning.seed)
        return learn_encoding(schema, training, read_signals, binning.max_label_pairs, binning.seed)
