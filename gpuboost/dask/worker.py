"""A worker's side of a fit: one long task, which fits the worker's shard in step with its peers."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from distributed import get_worker, secede
from sklearn.base import clone

from gpuboost.communicator import Communicator
from gpuboost.dask.transport import DaskCommunicator
from gpuboost.data.batches import Batch
from gpuboost.data.sources import TRAINING, VALIDATION, Source
from gpuboost.engine.checkpoint import Checkpoint, Checkpointer
from gpuboost.engine.monitor import Callback
from gpuboost.engine.result import FitResult
from gpuboost.estimators.base import BaseBoosting, BaseEnsemble
from gpuboost.estimators.rules import as_list
from gpuboost.estimators.sharding import fit_shard


@dataclass(frozen=True, eq=False, kw_only=True)
class Assignment:
    """All that the client tells a worker, apart from its batches."""

    attempt_id: str
    addresses: list[str]  # of all workers, by rank
    estimator: BaseEnsemble  # It is not fitted, and only gives the parameters.
    checkpoint: Checkpoint | None  # the rounds to go on from
    checkpoint_title: str  # names that checkpoint in errors
    training_positions: list[int]  # of this worker's batches, among those of all workers
    validation_positions: list[int] | None  # None if the fit has no validation rows, and empty if this worker has none


def run_callbacks(
    callbacks: Sequence[Callback], communicator: Communicator, n_done: int, metrics: dict[str, dict[str, float]]
) -> bool:
    """Call the user's callbacks on the first worker alone, and tell all workers whether to stop."""
    wishes_to_stop = []
    if communicator.rank == 0:
        wishes_to_stop = [callback(n_done, metrics) for callback in callbacks]
    return any(communicator.allgather(any(wishes_to_stop)))


def make_sources(assignment: Assignment, batches: Sequence[Batch], communicator: Communicator) -> list[Source]:
    n_training = len(assignment.training_positions)
    sources = [Source(batches[:n_training], TRAINING, communicator, assignment.training_positions)]
    if assignment.validation_positions is not None:
        sources.append(Source(batches[n_training:], VALIDATION, communicator, assignment.validation_positions))
    return sources


def fit_on_worker(assignment: Assignment, *batches: Batch) -> FitResult | None:
    """Fit the training batches, which come before any validation batches.

    All workers get the same result, so only the first returns it.
    """
    secede()  # This task waits for its peers, and must not keep other tasks from running meanwhile.
    worker = get_worker()
    communicator = DaskCommunicator(worker, assignment.attempt_id, assignment.addresses)
    checkpointer = Checkpointer(assignment.checkpoint, assignment.checkpoint_title)
    communicator.mailbox.checkpointer = checkpointer

    estimator = clone(assignment.estimator)  # Workers that are threads of one process may share the assignment's.
    if estimator.n_jobs is None:
        estimator.set_params(n_jobs=worker.state.nthreads)
    if isinstance(estimator, BaseBoosting) and estimator.callbacks:
        estimator.set_params(callbacks=[partial(run_callbacks, as_list(estimator.callbacks), communicator)])

    result = fit_shard(estimator, make_sources(assignment, batches, communicator), checkpointer)
    return result if communicator.rank == 0 else None
