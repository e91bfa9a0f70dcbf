"""The grower for a device that runs ahead of the host, as `kernels/round_queue.py` describes.

The host queues a burst's cycles before it knows what the last burst has finished. So it can only estimate how many
cycles the allowed rounds need, and a burst is whatever rounds its cycles did finish. A tree that is left growing goes
on in the next burst, so too low an estimate wastes nothing.

A turn is the trees that grow side by side: one in each tree slot, or as many as are left of their round.
"""

import math
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from gpuboost.engine.grower import CollectedTrees, GrownRounds, join_trees
from gpuboost.kernels.blocks import divide_rounding_up
from gpuboost.kernels.protocol import FinishedTrees, Workspace
from gpuboost.kernels.round_queue import RoundQueue
from gpuboost.kernels.training_inputs import TrainingInputs

ESTIMATE_DECAY = 0.8  # A burst whose cycles were enough may have had too many, so the next gets fewer for each turn.


class Submission(NamedTuple):
    n_cycles: int
    n_turns: int  # that they should finish


def cut_log(log: FinishedTrees, trees: slice) -> FinishedTrees:
    return log._replace(nodes=log.nodes[trees], splits=log.splits[trees])


class QueuedGrower:
    """As `Grower`, but a burst may be queued before the last one is closed. They are closed in order."""

    def __init__(self, workspace: Workspace, queue: RoundQueue, inputs: TrainingInputs, n_waves: int) -> None:
        self.workspace = workspace
        self.queue = queue
        self.n_outputs = inputs.settings.n_outputs
        self.n_tree_slots = inputs.settings.n_tree_slots
        self.turns_per_round = divide_rounding_up(self.n_outputs, self.n_tree_slots)
        self.log_turns = self.count_turns(inputs.log_trees)
        self.next_tree = inputs.first_tree  # the first that is not known to be finished
        self.stop_tree = inputs.first_tree  # the first that is not allowed
        self.cycles_per_turn = 1.0  # Bursts correct this estimate.
        self.submissions: deque[Submission] = deque()
        self.unfinished_round: list[CollectedTrees] = []  # the trees that it has so far

        queue.open_round()
        self.replay = workspace.record(partial(queue.run_cycle, n_waves))

    def count_turns(self, n_trees: int) -> int:
        """The turns that so many trees take from the start of a round."""
        n_rounds, n_more_trees = divmod(n_trees, self.n_outputs)
        return n_rounds * self.turns_per_round + n_more_trees // self.n_tree_slots

    def open_burst(self, n_rounds: int) -> None:
        """Allow so many more rounds, which may be none. `queue_cycles` and `close_burst` follow."""
        self.stop_tree += n_rounds * self.n_outputs

    def queue_cycles(self) -> None:
        """Queue the cycles that the allowed rounds should take beyond those in the queue, if the log has the room."""
        turns_left = self.count_turns(self.stop_tree) - self.count_turns(self.next_tree)
        turns_in_queue = sum(submission.n_turns for submission in self.submissions)
        n_turns = min(max(turns_left - turns_in_queue, 0), self.log_turns)
        # If the queue should finish all turns, it may still fall short. One more turn's cycles then keep the card busy.
        n_cycles = math.ceil(max(n_turns, 1) * self.cycles_per_turn)
        most_turns = max(min(turns_left, n_cycles, self.log_turns), 1)
        self.queue.submit(partial(self.replay, n_cycles), most_turns, self.stop_tree)
        self.submissions.append(Submission(n_cycles, n_turns))

    def close_burst(self, collect: Callable[[FinishedTrees], CollectedTrees]) -> GrownRounds | None:
        """The rounds that the oldest burst in the queue has finished, if there are any."""
        log, sums, had_no_more_trees = self.queue.collect()
        first_tree = self.next_tree
        n_trees = len(log.nodes)
        self.next_tree += n_trees
        n_turns = self.count_turns(self.next_tree) - self.count_turns(first_tree)
        self.correct_estimate(self.submissions.popleft(), n_turns, had_no_more_trees)

        n_of_finished_rounds = max(n_trees - self.next_tree % self.n_outputs, 0)
        rounds = None
        if n_of_finished_rounds:
            parts = [*self.unfinished_round, collect(cut_log(log, slice(n_of_finished_rounds)))]
            rounds = GrownRounds(*join_trees(parts), log.buckets, log.scores, sums)
            self.unfinished_round = []
        if n_trees > n_of_finished_rounds:
            self.unfinished_round.append(collect(cut_log(log, slice(n_of_finished_rounds, None))))
        return rounds

    def correct_estimate(self, submission: Submission, n_turns: int, had_no_more_trees: bool) -> None:
        if had_no_more_trees:
            self.cycles_per_turn = max(ESTIMATE_DECAY * self.cycles_per_turn, 1.0)
        elif n_turns:
            self.cycles_per_turn = submission.n_cycles / n_turns
        else:
            self.cycles_per_turn = 2.0 * submission.n_cycles

    def finish(self) -> None:
        """Drop the bursts that are still in the queue."""
        self.queue.drain()
