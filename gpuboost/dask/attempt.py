"""The client's side of one attempt at a fit: it starts a task on each worker, watches them, and clears up.

An attempt ends with a result, with a worker's error, or with the loss of a worker. Every worker holds the whole model,
so any that is left can hand over the finished rounds for the next attempt to go on from.
"""

import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from distributed import Client, Future, KilledWorker, wait

from gpuboost.dask import transport
from gpuboost.dask.partitions import Shard
from gpuboost.dask.worker import Assignment, fit_on_worker
from gpuboost.engine.checkpoint import Checkpoint, Checkpointer, FileCheckpointer
from gpuboost.engine.result import FitResult
from gpuboost.estimators.base import BaseEnsemble

POLL_SECONDS = 0.25
FETCH_SECONDS = 60  # the longest wait for a finished task's result


def rounds_in(checkpoint: Checkpoint | None) -> int:
    """No checkpoint counts as less than one without rounds."""
    if checkpoint is None:
        return -1
    return checkpoint.rounds.forest.n_rounds


class Attempt:
    """One try at a fit, on the workers that hold the shards now.

    `shards` is by the workers' addresses, whose order gives their ranks. The attempt starts from
    `checkpointer.earlier`, and leaves its own finished rounds there if they may be needed.
    """

    def __init__(self, client: Client, shards: Mapping[str, Shard], checkpointer: Checkpointer) -> None:
        self.client = client
        self.shards = shards
        self.checkpointer = checkpointer
        self.start = checkpointer.earlier
        self.id = uuid.uuid4().hex
        self.addresses = list(shards)
        self.tasks: list[Future] = []  # by rank

    def run(self, estimator: BaseEnsemble, has_validation: bool) -> FitResult | None:
        """The fit's result, or None if a worker was lost."""
        result = None
        try:
            # All mailboxes are open before any task starts, so that no message arrives too early.
            self.call_on_workers(self.addresses, transport.open_mailbox)
            for address in self.addresses:
                self.tasks.append(self.submit(address, estimator, has_validation))
            self.watch()
            self.raise_any_error()
            result = self.fetch_result()
            return result
        finally:
            wants_checkpoint = result is None or isinstance(self.checkpointer, FileCheckpointer)
            self.keep_furthest(self.call_on_workers(self.addresses, transport.close_mailbox, wants_checkpoint))
            self.client.cancel(self.tasks)

    def call_on_workers(
        self, addresses: Sequence[str], function: Callable[..., Checkpoint | None], *arguments: object
    ) -> list[Checkpoint | None]:
        """The values of `function(attempt_id, *arguments)` on those of these workers that still answer."""
        in_cluster = self.client.nthreads()
        alive = [address for address in addresses if address in in_cluster]
        if not alive:
            return []
        answers = self.client.run(function, self.id, *arguments, workers=alive, on_error="ignore")
        return list(answers.values())

    def submit(self, address: str, estimator: BaseEnsemble, has_validation: bool) -> Future:
        shard = self.shards[address]
        assignment = Assignment(
            attempt_id=self.id,
            addresses=self.addresses,
            estimator=estimator,
            checkpoint=self.start,
            checkpoint_title=self.checkpointer.title,
            training_positions=list(shard.training),
            validation_positions=list(shard.validation) if has_validation else None,
        )
        batches = [*shard.training.values(), *shard.validation.values()]
        return self.client.submit(fit_on_worker, assignment, *batches, workers=[address], pure=False)

    def watch(self) -> None:
        """Wait for the attempt's end, and meanwhile keep any checkpoint file up to date."""
        while True:
            self.wait_briefly()
            if self.has_ended():
                return
            if isinstance(self.checkpointer, FileCheckpointer) and self.checkpointer.is_due:
                self.keep_furthest(self.call_on_workers(self.addresses[:1], transport.read_checkpoint))

    def wait_briefly(self) -> None:
        """A task whose worker is lost stays pending, so waiting for the tasks alone might never end."""
        pending = [task for task in self.tasks if not task.done()]
        if pending:
            with suppress(TimeoutError):
                wait(pending, POLL_SECONDS, return_when="FIRST_COMPLETED")

    def has_ended(self) -> bool:
        statuses = {task.status for task in self.tasks}
        have_all_finished = statuses == {"finished"}
        has_failed_task = not statuses <= {"finished", "pending"}
        has_lost_worker = not set(self.addresses) <= set(self.client.nthreads())
        return have_all_finished or has_failed_task or has_lost_worker

    def raise_any_error(self) -> None:
        """Raise a worker's error with its traceback, unless that only follows from the loss of a worker."""
        for task in self.tasks:
            if task.status == "error" and not isinstance(task.exception(), transport.Abandoned | KilledWorker):
                task.result()

    def fetch_result(self) -> FitResult | None:
        first_task = self.tasks[0]
        if first_task.status != "finished":
            return None
        try:
            return first_task.result(timeout=FETCH_SECONDS)
        except TimeoutError:  # Its worker was lost after it had finished.
            return None

    def keep_furthest(self, checkpoints: Sequence[Checkpoint | None]) -> None:
        """Keep the checkpoint with the most rounds, and save it if this attempt has added any."""
        furthest = max([self.checkpointer.earlier, *checkpoints], key=rounds_in)
        self.checkpointer.earlier = furthest
        if isinstance(self.checkpointer, FileCheckpointer) and rounds_in(furthest) > rounds_in(self.start):
            self.checkpointer.write(furthest)
