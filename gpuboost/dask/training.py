"""The client's side of a fit: it starts one task on each worker, watches them, and starts again if one is lost."""

import time
import uuid
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from distributed import Client, Future, KilledWorker, default_client, get_worker, secede, wait
from sklearn.base import clone

from gpuboost.communicator import Communicator
from gpuboost.dask import transport
from gpuboost.dask.partitions import Share, share_out, start_batches
from gpuboost.data.batches import Batch, is_validation_given
from gpuboost.data.sources import Source
from gpuboost.engine.checkpoint import Checkpoint, Checkpointer, FileCheckpointer
from gpuboost.engine.result import FitResult
from gpuboost.estimators.base import BaseBoosting
from gpuboost.estimators.defaults import draw_seed
from gpuboost.estimators.fitting import open_checkpointer
from gpuboost.estimators.sharding import check_shardable, fit_shard

Estimator = TypeVar("Estimator", bound=BaseBoosting)

POLL_SECONDS = 0.25
MOST_FRUITLESS_ATTEMPTS = 3


def call_on_first(callbacks: Any, communicator: Communicator, done: int, values: Any) -> bool:
    wishes_to_stop = [callback(done, values) for callback in callbacks] if communicator.rank == 0 else []
    return any(communicator.allgather(any(wishes_to_stop)))


def train(
    estimator: Any,
    attempt: str,
    addresses: list[str],
    checkpointer: Checkpointer,
    places: list[list[int]],
    *batches: Batch,
) -> FitResult | None:
    """A worker's task. The first worker returns what the fit learnt."""
    secede()  # this task waits for its peers, and must not keep other tasks from running
    worker, estimator = get_worker(), clone(estimator)
    communicator = transport.DaskCommunicator(worker, attempt, addresses)
    communicator.mailbox.checkpointer = checkpointer = Checkpointer(checkpointer.earlier, checkpointer.title)
    callbacks = [partial(call_on_first, estimator.callbacks, communicator)] if estimator.callbacks else []
    estimator.set_params(n_jobs=estimator.n_jobs or worker.state.nthreads, callbacks=callbacks)
    parts = [batches[: len(places[0])], batches[len(places[0]) :]]
    sources = [Source(*each) for each in zip(parts, ("", "_val"), [communicator] * 2, places, strict=False)]
    learnt = fit_shard(estimator, sources, checkpointer)
    return None if communicator.rank else learnt


def ask_workers(client: Client, function: Any, *arguments: Any, workers: list[str]) -> list[Any]:
    """The answers of those that are still there."""
    alive = [address for address in workers if address in client.nthreads()]
    return list(client.run(function, *arguments, workers=alive, on_error="ignore").values()) if alive else []


def has_ended(client: Client, futures: Mapping[str, Future]) -> bool:
    with suppress(TimeoutError):
        pending = [future for future in futures.values() if not future.done()]
        wait(pending or list(futures.values()), POLL_SECONDS, return_when="FIRST_COMPLETED")
    statuses = {future.status for future in futures.values()}
    is_whole = set(futures) <= set(client.nthreads())
    return not is_whole or statuses == {"finished"} or not statuses <= {"finished", "pending"}


def n_rounds(progress: Checkpoint | None) -> int:
    return -1 if progress is None else progress.rounds.forest.n_rounds


def attempt_fit(
    client: Client, estimator: Any, shares: Mapping[str, Share], n_parts: int, checkpointer: Checkpointer
) -> FitResult | None:
    """Return what was learnt, or None if a worker was lost. The checkpointer then holds the rounds so far."""
    attempt, addresses, futures, learnt = uuid.uuid4().hex, list(shares), {}, None
    earlier, is_saved = (
        Checkpointer(checkpointer.earlier, checkpointer.title),
        isinstance(checkpointer, FileCheckpointer),
    )

    def keep(answers: list[Checkpoint | None]) -> None:
        checkpointer.earlier = max([checkpointer.earlier, *answers], key=n_rounds)
        if isinstance(checkpointer, FileCheckpointer) and n_rounds(checkpointer.earlier) > n_rounds(earlier.earlier):
            checkpointer.write(checkpointer.earlier)

    try:
        ask_workers(client, transport.open_mailbox, attempt, workers=addresses)
        for address, share in shares.items():
            arguments = [estimator, attempt, addresses, earlier, [list(part) for part in share[:n_parts]]]
            batches = [*share.training.values(), *share.validation.values()]
            futures[address] = client.submit(train, *arguments, *batches, workers=[address], pure=False)
        while not has_ended(client, futures):
            if isinstance(checkpointer, FileCheckpointer) and checkpointer.is_due:
                keep(ask_workers(client, transport.read_progress, attempt, workers=addresses[:1]))
        for future in futures.values():
            if future.status == "error" and not isinstance(future.exception(), transport.Abandoned | KilledWorker):
                future.result()  # raises the worker's error, with its traceback
        if futures[addresses[0]].status == "finished":
            with suppress(TimeoutError):  # its worker may be the one that was lost
                learnt = futures[addresses[0]].result(timeout=60)
        return learnt
    finally:
        keep(ask_workers(client, transport.close_mailbox, attempt, is_saved or learnt is None, workers=addresses))
        client.cancel(list(futures.values()))


def fit(
    estimator: Estimator,
    X: Any,
    y: Any,
    sample_weight: Any = None,
    *,
    offset: Any = None,
    X_val: Any = None,
    y_val: Any = None,
    sample_weight_val: Any = None,
    offset_val: Any = None,
    client: Client | None = None,
) -> Estimator:
    """Fit a regressor or classifier to Dask arrays or data frames, and return it as an ordinary estimator.

    The arguments are those of its own `fit`, and so is the fingerprint. The rows stay on their workers.
    """
    check_shardable(estimator)
    training = {"X": X, "y": y, "sample_weight": sample_weight, "offset": offset}
    validation = {"X_val": X_val, "y_val": y_val, "sample_weight_val": sample_weight_val, "offset_val": offset_val}
    parts = [training, validation] if is_validation_given(Batch(*validation.values())) else [training]
    client, checkpointer = client or default_client(), open_checkpointer(estimator) or Checkpointer()
    remote = clone(estimator).set_params(random_state=draw_seed(estimator.random_state), checkpoint=None, verbose=False)
    batches, fruitless = [start_batches(client, part) for part in parts] + [[]], 0
    while fruitless < MOST_FRUITLESS_ATTEMPTS:
        done, shares = n_rounds(checkpointer.earlier), share_out(client, batches[0], batches[1])
        learnt = None if shares is None else attempt_fit(client, remote, shares, len(parts), checkpointer)
        if learnt is not None:
            estimator.fit_result_ = learnt
            return estimator
        fruitless = 0 if n_rounds(checkpointer.earlier) > done else fruitless + 1
        time.sleep(2 * POLL_SECONDS * fruitless)  # for the scheduler to notice the loss
    raise RuntimeError(
        f"Workers were lost in {MOST_FRUITLESS_ATTEMPTS} attempts in a row without a finished round. "
        "Their logs have the cause; often it is a memory limit."
    )
