"""Distributed fits whose workers are threads of this process."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import cupy
from sklearn.base import clone

from gpuboost.array_types import Array, HostArray
from gpuboost.communicator import Communicator, Message
from gpuboost.data.batches import Batch
from gpuboost.data.sources import TRAINING, VALIDATION, Source
from gpuboost.estimators.sharding import fit_shard
from gpuboost.kernels.distributed import stage_through_host

Batches = Sequence[Sequence[Any]]  # Each has the fields of a `Batch`.

PATIENCE_SECONDS = 900  # Only a worker that hangs keeps the others waiting so long.
MIXED_WORKERS = [  # by rank
    {"device": "cpu", "kernels": "portable"},
    {"device": "cpu", "kernels": "tuned"},
    {"device": "cuda", "kernels": "tuned"},
]


class ThreadCommunicator(Communicator):
    """Each worker writes its value on a shared board, and reads those of all. Messages go as they do with Dask."""

    def __init__(self, rank: int, board: list[Any], barrier: threading.Barrier) -> None:
        self.rank = rank
        self.size = len(board)
        self.board = board
        self.barrier = barrier

    def allgather(self, value: Message) -> list[Message]:
        self.board[self.rank] = value
        self.barrier.wait(PATIENCE_SECONDS)  # All have written.
        values = list(self.board)
        self.barrier.wait(PATIENCE_SECONDS)  # All have read, so the board may be written again.
        return values

    def allreduce(self, integers: HostArray) -> HostArray:
        return sum(self.allgather(integers.flatten())).reshape(integers.shape)

    def allreduce_in_place(self, message: Array) -> None:
        assert message.dtype == "int64"
        assert message.flags.c_contiguous
        stage_through_host(message, self.allreduce)


class DeviceCommunicator(ThreadCommunicator):
    """As NCCL does, this sums messages that are all on GPUs there, and only queues the work."""

    def allreduce_in_place(self, message: Array) -> None:
        if not all(self.allgather(isinstance(message, cupy.ndarray))):
            super().allreduce_in_place(message)
            return
        stream = cupy.cuda.get_current_stream()
        copies = []
        for rank, (peers_message, is_written) in enumerate(self.allgather((message, stream.record()))):
            assert peers_message.size == message.size
            if rank != self.rank:
                stream.wait_event(is_written)
                copies.append(cupy.empty_like(message))
                copies[-1].data.copy_from_device_async(peers_message.data, message.nbytes)
        for is_copied in self.allgather(stream.record()):
            stream.wait_event(is_copied)
        for copy in copies:
            message += copy


def run_workers(
    work: Callable[[Communicator], Any],
    n_workers: int,
    communicator_class: type[ThreadCommunicator] = ThreadCommunicator,
) -> list[Any]:
    """What `work` returns for each worker's communicator, by rank."""
    board = [None] * n_workers
    barrier = threading.Barrier(n_workers)

    def run(rank: int) -> Any:
        try:
            return work(communicator_class(rank, board, barrier))
        except threading.BrokenBarrierError:
            return None  # Another worker has failed, and its error is the one to show.
        except BaseException:
            barrier.abort()
            raise

    with ThreadPoolExecutor(n_workers) as pool:
        return list(pool.map(run, range(n_workers)))


def own_source(batches: Batches, suffix: str, owners: Sequence[int], communicator: Communicator) -> Source:
    """Those of the batches that belong to one worker. `owners` has a rank for each position."""
    positions = [position for position in range(len(batches)) if owners[position] == communicator.rank]
    return Source([Batch(*batches[position]) for position in positions], suffix, communicator, positions)


def fit_on_threads(
    model: Any,
    training_batches: Batches,
    validation_batches: Batches,
    owners: Sequence[int],
    workers: Sequence[dict[str, str]] = MIXED_WORKERS,
    communicator_class: type[ThreadCommunicator] = ThreadCommunicator,
) -> list[Any]:
    """Every worker's fitted estimator. `workers` has each one's choice of device and kernels."""

    def fit(communicator: Communicator) -> Any:
        sources = [own_source(training_batches, TRAINING, owners, communicator)]
        if validation_batches:
            sources.append(own_source(validation_batches, VALIDATION, owners, communicator))
        estimator = clone(model).set_params(**workers[communicator.rank])
        estimator.fit_result_ = fit_shard(estimator, sources)
        return estimator

    return run_workers(fit, len(workers), communicator_class)
