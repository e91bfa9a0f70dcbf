"""Keeping a loss's widths, such as Huber's delta, in step with the residuals as they shrink.

The host reads the residuals after certain rounds: after each at first, when they change fast, and then ever more
rarely, about thirty times in a thousand rounds. Those rounds are fixed by their numbers alone. So the model does not
depend on the bursts, and a fit that goes on from a checkpoint or a warm start can work out the widths that were in use.

The gradients of a round are computed as the round before it ends. New widths thus reach the next round's leaves, and
the gradients of the round after that.

A kernel set with a `RoundQueue` takes the same readings itself, within its recorded cycle.
"""

from collections.abc import Callable, Sequence

import numpy as np

from gpuboost.array_types import Array, HostArray
from gpuboost.engine.grower import CollectedTrees, Grower, GrownRounds
from gpuboost.engine.training_data import TRAIN, TrainingData
from gpuboost.exact.interpreter import run
from gpuboost.exact.program import Program, trace
from gpuboost.exact.values import variable
from gpuboost.kernels.arrays import to_host
from gpuboost.kernels.program_inputs import READING_INPUTS
from gpuboost.kernels.protocol import FinishedTrees, Workspace
from gpuboost.kernels.round_queue import RoundQueue
from gpuboost.kernels.training_inputs import TrainingInputs
from gpuboost.losses.base import Loss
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


def trace_reading(loss: Loss) -> Program:
    """From READING_INPUTS to an output's parameter and its smoothing."""
    reading = {name: variable(name, dtype) for name, dtype in READING_INPUTS.items()}
    return trace(loss.follow_residuals(**reading))


def join_logs(logs: Sequence[HostArray]) -> HostArray:
    """Each stretch's log begins with an entry from before its first round."""
    return np.concatenate([logs[0][:1], *(own[1:] for own in logs)])


def join_stretches(stretches: list[GrownRounds]) -> GrownRounds:
    """Consecutive rounds as one burst."""
    nodes, sizes, sets, buckets, scores, _ = zip(*stretches, strict=True)
    trees = np.concatenate(nodes), np.concatenate(sizes), np.concatenate(sets)
    return GrownRounds(*trees, join_logs(buckets), join_logs(scores))


class Reader:
    """Reads the residuals of a loss that `follows_residuals`. It starts a workspace with the widths that are in use."""

    def __init__(
        self, workspace: Workspace, inputs: TrainingInputs, data: TrainingData, scores_after: Callable[[int], HostArray]
    ) -> None:
        """`scores_after` gives the scores, as `TrainingInputs.scores`, after so many of the model's earlier rounds."""
        self.workspace = workspace
        self.inputs = inputs
        self.communicator = data.communicator
        self.program = trace_reading(data.loss)

        self.stride = 1 + data.communicator.total_count(data.n_train) // SAMPLE_ROWS
        self.sample: slice | HostArray = slice(0, data.n_train, self.stride)
        if inputs.row_numbers is not None:
            self.sample = np.flatnonzero(inputs.row_numbers % self.stride == 0)
        weight = data.targets_of(TRAIN).weight
        self.sample_weight = None if weight is None else self.read_sample(weight)

        n_rounds = last_reading(inputs.first_tree // inputs.settings.n_outputs)
        self.follow(np.broadcast_to(scores_after(n_rounds), (data.loss.n_outputs, data.targets.n_rows)), n_rounds)

    def leave_to(self, queue: RoundQueue) -> None:
        """Have the queue take all further readings."""
        queue.add_readings(self.stride, READINGS_PER_GROWTH, self.program)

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
        total_rate = np.array([n_rounds * inputs.settings.learning_rate])
        reading = {"parameter": inputs.parameters, "typical_residual": typical_residuals, "total_rate": total_rate}
        parameters, smoothing = (np.full(len(typical_residuals), widths) for widths in run(self.program, reading))
        self.workspace.write_parameters(parameters, smoothing)


class FollowingGrower(Grower):
    """The grower for such a loss, where the host takes the readings."""

    def __init__(self, workspace: Workspace, inputs: TrainingInputs, n_waves: int, reader: Reader) -> None:
        super().__init__(workspace, inputs, n_waves, derivatives=None)
        self.reader = reader
        self.stop_round = 0  # the first after those of the present burst

    def open_burst(self, n_rounds: int) -> None:
        """A burst is cut into stretches, each of which ends at the next reading."""
        self.stop_round = self.next_tree // self.n_outputs + n_rounds
        self.open_stretch()

    def open_stretch(self) -> None:
        n_done = self.next_tree // self.n_outputs
        if n_done > 0 and next_reading(n_done - 1) == n_done:
            self.reader.follow(self.workspace.read_scores(), n_done)
        super().open_burst(min(next_reading(n_done), self.stop_round) - n_done)

    def close_burst(self, collect: Callable[[FinishedTrees], CollectedTrees]) -> GrownRounds:
        stretches = []
        while True:
            stretch = super().close_burst(collect)
            # The next stretch overwrites the log.
            stretches.append(stretch._replace(buckets=stretch.buckets.copy(), scores=stretch.scores.copy()))
            if self.next_tree == self.stop_round * self.n_outputs:
                return join_stretches(stretches)
            self.open_stretch()
            self.queue_cycles()
