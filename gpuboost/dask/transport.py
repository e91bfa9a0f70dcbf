"""Communicator that talk through the connections that Dask's workers already have."""

import asyncio
import pickle
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from distributed.protocol import to_serialize

from gpuboost.array_types import HostArray
from gpuboost.communicator import Communicator
from gpuboost.engine.checkpoint import Checkpoint, Checkpointer

WHOLE_BYTES = 1 << 16  # an array up to this size is sent whole to every peer, which takes one exchange, not two


class Abandoned(Exception):
    """This attempt cannot finish: a peer is lost, or the client has called it off."""


class Mailbox:
    """One attempt's messages to one worker."""

    def __init__(self) -> None:
        self.changed, self.is_closed, self.checkpointer = threading.Condition(), False, Checkpointer()
        self.messages: dict[tuple[int, int], Any] = {}

    def put(self, turn: int, sender: int, value: Any) -> None:
        with self.changed:
            self.messages[turn, sender] = value
            self.changed.notify_all()

    def take(self, turn: int, sender: int) -> Any:
        with self.changed:
            self.changed.wait_for(lambda: self.is_closed or (turn, sender) in self.messages)
            if self.is_closed:
                raise Abandoned
            return self.messages.pop((turn, sender))

    def close(self) -> None:
        with self.changed:
            self.is_closed = True
            self.changed.notify_all()


def mailboxes(worker: Any) -> dict[str, Mailbox]:
    return worker.extensions.setdefault("gpuboost", {})


def open_mailbox(attempt: str, dask_worker: Any) -> None:
    def deliver(attempt: str, turn: int, sender: int, value: Any) -> None:
        if attempt in mailboxes(dask_worker):
            mailboxes(dask_worker)[attempt].put(turn, sender, value)

    mailboxes(dask_worker)[attempt] = Mailbox()
    dask_worker.handlers["gpuboost_deliver"] = deliver


def read_progress(attempt: str, dask_worker: Any) -> Checkpoint | None:
    return mailboxes(dask_worker).get(attempt, Mailbox()).checkpointer.latest()


def close_mailbox(attempt: str, wants_progress: bool, dask_worker: Any) -> Checkpoint | None:
    mailbox = mailboxes(dask_worker).pop(attempt, Mailbox())
    mailbox.close()
    return mailbox.checkpointer.latest() if wants_progress else None


class DaskCommunicator(Communicator):
    def __init__(self, worker: Any, attempt: str, addresses: Sequence[str]) -> None:
        if attempt not in mailboxes(worker):
            raise Abandoned
        self.worker, self.attempt, self.addresses, self.mailbox = worker, attempt, addresses, mailboxes(worker)[attempt]
        self.rank, self.size, self.turn = addresses.index(worker.address), len(addresses), 0

    async def send(self, turn: int, values: Mapping[int, Any]) -> None:
        def call(rank: int) -> Any:
            deliver = self.worker.rpc(self.addresses[rank]).gpuboost_deliver
            return deliver(attempt=self.attempt, turn=turn, sender=self.rank, value=to_serialize(values[rank]))

        try:
            await asyncio.gather(*map(call, values))
        except Exception:  # whatever kept a message from arriving, its receiver would wait for ever
            self.mailbox.close()
            raise

    def exchange(self, values: Sequence[Any]) -> list[Any]:
        """Send each peer its value, and return what each sent here."""
        self.turn += 1
        outgoing = {rank: value for rank, value in enumerate(values) if rank != self.rank}
        asyncio.run_coroutine_threadsafe(self.send(self.turn, outgoing), self.worker.loop.asyncio_loop)
        if self.mailbox.is_closed:
            raise Abandoned
        return [self.mailbox.take(self.turn, rank) if rank in outgoing else values[rank] for rank in range(self.size)]

    def allgather(self, value: Any) -> list[Any]:
        return list(map(pickle.loads, self.exchange([pickle.dumps(value)] * self.size)))

    def allreduce(self, integers: HostArray) -> HostArray:
        flat = integers.flatten()  # a copy, since sending may outlast this call
        if self.size <= 2 or flat.nbytes <= WHOLE_BYTES:
            return np.reshape(sum(self.exchange([flat] * self.size)), integers.shape)
        own_part = sum(self.exchange(np.array_split(flat, self.size)))
        return np.concatenate(self.exchange([own_part] * self.size)).reshape(integers.shape)
