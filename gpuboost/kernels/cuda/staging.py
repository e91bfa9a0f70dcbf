"""Sending host memory to the current GPU through a ring of pinned buffers, which threads fill while others travel."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import cupy

from gpuboost.array_types import Array, HostArray
from gpuboost.kernels.blocks import divide_rounding_up
from gpuboost.kernels.cuda.memory import pinned_buffer
from gpuboost.kernels.interrupts import holding_signals
from gpuboost.kernels.threads import ThreadPool, count_threads

PARTS_PER_BUFFER = 32
FEWEST_BUFFERS = 2
# If the bus is slower than the threads, the host waits once for each turn of the ring. The ring may grow until a table
# takes so many turns, but not beyond so many bytes.
WANTED_TURNS = 8
MOST_RING_BYTES = 1 << 29


class Part(NamedTuple):
    """What one thread copies at a time."""

    start: int  # the byte of the target where it begins
    n_bytes: int
    write: Callable[[HostArray], None]  # It fills a buffer of so many bytes.

    @property
    def stop(self) -> int:
        return self.start + self.n_bytes


class SentBuffer(NamedTuple):
    buffer: HostArray
    arrival: cupy.cuda.Event  # Once this is done, the buffer may be filled again.


def group_parts(parts: Iterable[Part], n_bytes: int) -> Iterator[list[Part]]:
    """Neighbouring parts that together span at most so many bytes."""
    group: list[Part] = []
    for part in parts:
        if group and part.stop - group[0].start > n_bytes:
            yield group
            group = []
        group.append(part)
    if group:
        yield group


def write_part(buffer: HostArray, first_byte: int, part: Part) -> None:
    part.write(buffer[part.start - first_byte : part.stop - first_byte])


class Staging:
    """The buffers and threads for sending about `total_bytes`. No part may be larger than a buffer. Close it after."""

    def __init__(self, total_bytes: int, buffer_bytes: int, n_jobs: int | None) -> None:
        self.buffer_bytes = max(min(buffer_bytes, total_bytes), 1)
        buffers_per_turn = divide_rounding_up(total_bytes, WANTED_TURNS * self.buffer_bytes)
        self.most_buffers = max(min(buffers_per_turn + 1, MOST_RING_BYTES // self.buffer_bytes), FEWEST_BUFFERS)
        self.free: list[HostArray] = []
        self.sent: deque[SentBuffer] = deque()
        self.stream = cupy.cuda.get_current_stream()
        self.threads = ThreadPool(count_threads(n_jobs))

    def send(self, target: Array, parts: Iterable[Part]) -> None:
        """Queue copies of rising parts into a contiguous array. Bytes between two parts may be overwritten."""
        for group in group_parts(parts, self.buffer_bytes):
            self.send_group(target, group)

    def send_group(self, target: Array, parts: Sequence[Part]) -> None:
        first_byte = parts[0].start
        buffer = self.take_buffer()
        self.threads.map(partial(write_part, buffer, first_byte), parts)
        with holding_signals():  # The buffer must not return to CuPy's pinned pool while it is being read.
            place = target.data + first_byte
            place.copy_from_host_async(buffer.ctypes.data, parts[-1].stop - first_byte, self.stream)
            self.sent.append(SentBuffer(buffer, self.stream.record()))

    def take_buffer(self) -> HostArray:
        """Pinning is slow, so a buffer is added only if all others are still on their way."""
        if self.free:
            return self.free.pop()
        if self.sent and self.sent[0].arrival.done:
            return self.sent.popleft().buffer
        if len(self.sent) < self.most_buffers:
            try:
                return pinned_buffer((self.buffer_bytes,), "uint8")
            except MemoryError:
                if len(self.sent) < FEWEST_BUFFERS:
                    raise
                self.most_buffers = len(self.sent)
        # One wait frees all but the newest buffer, which keeps the bus busy while the next is filled.
        self.sent[-2].arrival.synchronize()
        while len(self.sent) > 1:
            self.free.append(self.sent.popleft().buffer)
        return self.free.pop()

    def close(self) -> None:
        with holding_signals():
            self.threads.close()
            if self.sent:  # The copies must end before the buffers return to CuPy's pinned pool.
                self.sent[-1].arrival.synchronize()
