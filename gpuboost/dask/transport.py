"""A `Communicator` that talks over the connections that Dask's workers already have.

Each worker has a `Mailbox` for each attempt at a fit. The worker's event loop puts in what its peers send, and the
fit's thread takes it out. All workers make the same exchanges in the same order, so a message is known by the number
of its exchange and the rank of its sender.

The client calls `open_mailbox`, `read_checkpoint` and `close_mailbox` through `Client.run`, which passes the worker
to any argument that is named `dask_worker`.
"""

import asyncio
import pickle
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from distributed import Worker
from distributed.protocol import to_serialize

from gpuboost.array_types import Array, HostArray
from gpuboost.communicator import Communicator, Message
from gpuboost.engine.checkpoint import Checkpoint, Checkpointer
from gpuboost.kernels.distributed import stage_through_host

SMALL_ARRAY_BYTES = 1 << 16  # An array up to this size is sent whole to every peer, which takes one exchange, not two.


class Abandoned(Exception):
    """This attempt cannot finish: a peer is lost, or the client has called it off."""


class Mailbox:
    """One attempt's messages to one worker. Closing it ends that worker's fit at its next exchange."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.is_closed = False
        self.messages: dict[tuple[int, int], Any] = {}  # by the exchange's number and the sender's rank
        self.checkpointer = Checkpointer()  # The fit puts its own here, for the client to fetch the finished rounds.

    def put(self, exchange: int, sender: int, message: object) -> None:
        with self.changed:
            self.messages[exchange, sender] = message
            self.changed.notify_all()

    def take(self, exchange: int, sender: int) -> Any:
        """Wait for a message. There is no time limit: if the sender is lost, the client closes this mailbox."""
        with self.changed:
            self.changed.wait_for(lambda: self.is_closed or (exchange, sender) in self.messages)
            if self.is_closed:
                raise Abandoned
            return self.messages.pop((exchange, sender))

    def close(self) -> None:
        with self.changed:
            self.is_closed = True
            self.changed.notify_all()


def mailboxes(worker: Worker) -> dict[str, Mailbox]:
    """The worker's open mailboxes, by the attempt's id."""
    return worker.extensions.setdefault("gpuboost", {})


def open_mailbox(attempt_id: str, dask_worker: Worker) -> None:
    """Make the worker ready to receive an attempt's messages."""

    # The worker has one handler for all attempts, so each message says which it belongs to.
    def deliver(attempt_id: str, exchange: int, sender: int, message: object) -> None:
        mailbox = mailboxes(dask_worker).get(attempt_id)
        if mailbox is not None:
            mailbox.put(exchange, sender, message)

    mailboxes(dask_worker)[attempt_id] = Mailbox()
    dask_worker.handlers["gpuboost_deliver"] = deliver


def read_checkpoint(attempt_id: str, dask_worker: Worker) -> Checkpoint | None:
    """The rounds that this worker has finished so far."""
    mailbox = mailboxes(dask_worker).get(attempt_id)
    if mailbox is None:
        return None
    return mailbox.checkpointer.latest()


def close_mailbox(attempt_id: str, wants_checkpoint: bool, dask_worker: Worker) -> Checkpoint | None:
    """End the attempt on this worker, and return its finished rounds if they are wanted."""
    mailbox = mailboxes(dask_worker).pop(attempt_id, None)
    if mailbox is None:
        return None
    mailbox.close()
    return mailbox.checkpointer.latest() if wants_checkpoint else None


class DaskCommunicator(Communicator):
    """One worker's link to its peers in one attempt. A worker's rank is its position in `addresses`."""

    def __init__(self, worker: Worker, attempt_id: str, addresses: Sequence[str]) -> None:
        mailbox = mailboxes(worker).get(attempt_id)
        if mailbox is None:  # The attempt was called off before this worker's task began.
            raise Abandoned
        self.mailbox = mailbox
        self.worker = worker
        self.attempt_id = attempt_id
        self.addresses = addresses
        self.rank = addresses.index(worker.address)
        self.size = len(addresses)
        self.n_exchanges = 0

    async def send(self, exchange: int, messages: Mapping[int, object]) -> None:
        """Deliver messages, given by their receivers' ranks. This runs on the worker's event loop."""
        try:
            await asyncio.gather(*(self.send_one(exchange, rank, message) for rank, message in messages.items()))
        except Exception:
            # The receiver would wait for ever. Ending this worker's task makes the client call off the attempt.
            self.mailbox.close()
            raise

    async def send_one(self, exchange: int, receiver: int, message: object) -> None:
        peer = self.worker.rpc(self.addresses[receiver])
        await peer.gpuboost_deliver(
            attempt_id=self.attempt_id, exchange=exchange, sender=self.rank, message=to_serialize(message)
        )

    def all_to_all(self, messages: Sequence[Message]) -> list[Message]:
        """Send each worker the message at its rank, and return what each has sent to this one, by rank."""
        self.n_exchanges += 1
        to_peers = {rank: message for rank, message in enumerate(messages) if rank != self.rank}
        asyncio.run_coroutine_threadsafe(self.send(self.n_exchanges, to_peers), self.worker.loop.asyncio_loop)
        if self.mailbox.is_closed:  # A worker without peers takes no message, so it would not notice below.
            raise Abandoned

        received = list(messages)
        for rank in to_peers:
            received[rank] = self.mailbox.take(self.n_exchanges, rank)
        return received

    def send_to_all(self, message: Message) -> list[Message]:
        """Send all workers one message, and return every worker's, by rank."""
        return self.all_to_all([message] * self.size)

    def allgather(self, value: Message) -> list[Message]:
        # Pickling gives each worker a copy of its own, even where the workers are threads of one process.
        return [pickle.loads(message) for message in self.send_to_all(pickle.dumps(value))]

    def allreduce(self, integers: HostArray) -> HostArray:
        flat = integers.flatten()  # This copies, since sending may outlast this call.
        # With two workers, the two exchanges below would send as many bytes as this one.
        if self.size <= 2 or flat.nbytes <= SMALL_ARRAY_BYTES:
            return np.reshape(sum(self.send_to_all(flat)), integers.shape)

        # Each worker sums one slice of all workers' arrays, and then sends that sum to all.
        own_slices = self.all_to_all(np.array_split(flat, self.size))
        own_sum = sum(own_slices[1:], start=own_slices[0])
        return np.concatenate(self.send_to_all(own_sum)).reshape(integers.shape)

    def allreduce_in_place(self, message: Array) -> None:
        stage_through_host(message, self.allreduce)
