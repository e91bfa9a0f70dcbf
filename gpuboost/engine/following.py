"""Keeping a loss's widths, such as Huber's delta, in step with the residuals as they shrink.

The host reads the residuals after certain rounds: after each at first, when they change fast, and then ever more
rarely, about thirty times in a thousand rounds. Those rounds are fixed by their numbers alone. So the model does not
depend on the bursts, and a fit that goes on from a checkpoint or a warm start can work out the widths that were in use.

The gradients of a round are computed as the round before it ends. New widths thus reach the next round's leaves, and
the gradients of the round after that.
"""

from collections.abc import Callable

import numpy as np

from gpuboost.array_types import Array, HostArray
from gpuboost.engine.grower import CollectedTrees, Grower, GrownRounds
from gpuboost.engine.training_data import TRAIN, TrainingData
from gpuboost.kernels.arrays import to_host
from gpuboost.kernels.protocol import FinishedTrees, Workspace
from gpuboost.kernels.training_inputs import TrainingInputs
from gpuboost.losses.residuals import typical_magnitude

READINGS_PER_GROWTH = 4  # The rounds between two readings are the rounds so far over this number.
SAMPLE_ROWS = 100_000  # the most rows that are read


def next_reading(n_rounds: int) -> int:
    """The first number of rounds above this one after which the residuals are read."""
    reading = 0
    while reading <= n_rounds:
        reading += max(reading // READINGS_PER_GROWTH, 1)
    return reading


def last_reading(n_rounds: int) -> int:
    """The last such number below this one, or 0."""
    reading = 0
    while next_reading(reading) < n_rounds:
        reading = next_reading(reading)
    return reading


def join_stretches(stretches: list[GrownRounds]) -> GrownRounds:
    """Consecutive rounds as one burst. Each stretch's first sums of metrics are from before its first round."""
    nodes, sizes, sets, buckets = zip(*stretches, strict=True)
    all_buckets = np.concatenate([buckets[0][:1], *(own[1:] for own in buckets)])
    return GrownRounds(np.concatenate(nodes), np.concatenate(sizes), np.concatenate(sets), all_buckets)


class FollowingGrower(Grower):
    """The grower for a loss that `follows_residuals`."""

    def __init__(
        self,
        workspace: Workspace,
        inputs: TrainingInputs,
        n_waves: int,
        data: TrainingData,
        scores_after: Callable[[int], HostArray],
    ) -> None:
        """`scores_after` gives the scores, as `TrainingInputs.scores`, after so many of the model's earlier rounds."""
        self.workspace = workspace
        self.inputs = inputs
        self.loss = data.loss
        self.stop_round = 0  # the first after those of the present burst
        self.communicator = data.communicator

        stride = 1 + data.communicator.total_count(data.n_train) // SAMPLE_ROWS
        self.sample: slice | HostArray = slice(0, data.n_train, stride)
        if inputs.row_numbers is not None:
            self.sample = np.flatnonzero(inputs.row_numbers % stride == 0)
        weight = data.targets_of(TRAIN).weight
        self.sample_weight = None if weight is None else self.read_sample(weight)

        n_rounds = last_reading(inputs.first_tree // inputs.settings.n_outputs)
        self.follow(np.broadcast_to(scores_after(n_rounds), (data.loss.n_outputs, data.targets.n_rows)), n_rounds)
        super().__init__(workspace, inputs, n_waves, derivatives=None)

    def read_sample(self, values: Array) -> HostArray:
        """This worker's sampled values, from its values as [row]."""
        return to_host(values[self.sample]) if isinstance(self.sample, slice) else to_host(values)[self.sample]

    def follow(self, scores: Array, n_rounds: int) -> None:
        """Give the kernels the widths for these scores, which are [output, row] after so many rounds."""
        inputs = self.inputs
        typical_residuals = np.empty(inputs.settings.n_outputs)
        for output in range(len(typical_residuals)):
            target = inputs.target[output % len(inputs.target)]
            residuals = self.read_sample(target) - self.read_sample(scores[output, :])
            typical_residuals[output] = typical_magnitude(residuals, self.sample_weight, self.communicator)
        total_rate = n_rounds * inputs.settings.learning_rate
        self.workspace.write_parameters(*self.loss.follow_residuals(inputs.parameters, typical_residuals, total_rate))

    def open_burst(self, n_rounds: int) -> None:
        """A burst is cut into stretches, each of which ends at the next reading."""
        self.stop_round = self.next_tree // self.n_outputs + n_rounds
        self.open_stretch()

    def open_stretch(self) -> None:
        n_done = self.next_tree // self.n_outputs
        if n_done > 0 and next_reading(n_done - 1) == n_done:
            self.follow(self.workspace.read_scores(), n_done)
        super().open_burst(min(next_reading(n_done), self.stop_round) - n_done)

    def close_burst(self, collect: Callable[[FinishedTrees], CollectedTrees]) -> GrownRounds:
        stretches = []
        while True:
            stretch = super().close_burst(collect)
            stretches.append(stretch._replace(buckets=stretch.buckets.copy()))  # The next stretch overwrites them.
            if self.next_tree == self.stop_round * self.n_outputs:
                return join_stretches(stretches)
            self.open_stretch()
            self.queue_cycles()
