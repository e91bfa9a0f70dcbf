"""Devices, streams and graphs. Work is put off until someone waits for it, so a missing wait shows."""

import threading
from collections import Counter, deque
from contextlib import nullcontext
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np

counters = Counter()  # launches, graph_launches, waits, bytes_to_device, bytes_to_host, bytes_in_use, peak_bytes
lock = threading.RLock()  # one thread at a time is the GPU
local = threading.local()


@dataclass(frozen=True)
class Device:
    id: int = 0

    def __init__(self, device=None):
        if getattr(device, "id", device):
            raise RuntimeError("cudaErrorInvalidDevice: invalid device ordinal")

    @property
    def attributes(self):
        return {"MultiProcessorCount": 3, "MaxSharedMemoryPerBlockOptin": 99 * 1024}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass


class Stream:
    def __init__(self, non_blocking=False):
        self.non_blocking, self.pending, self.n_finished, self.captured = non_blocking, deque(), 0, None

    def __enter__(self):
        local.__dict__.setdefault("streams", []).append(self)
        return self

    def __exit__(self, *_):
        local.streams.pop()

    def submit(self, work):
        (self.pending if self.captured is None else self.captured).append(work)

    def catch_up(self, position=None):
        assert self.captured is None, "only kernel launches may be captured"
        with lock:
            while self.pending and (position is None or self.n_finished < position):
                self.n_finished += 1
                self.pending.popleft()()

    def synchronize(self, position=None):
        counters["waits"] += 1
        self.catch_up(position)

    def record(self):
        position = self.n_finished + len(self.pending)
        return SimpleNamespace(synchronize=lambda: self.synchronize(position), reach=lambda: self.catch_up(position))

    def wait_event(self, event):
        self.submit(event.reach)

    def begin_capture(self):
        assert self.non_blocking, "the default stream cannot be captured, nor used while a blocking one is"
        self.captured = []

    def end_capture(self):
        work, self.captured = self.captured, None

        def launch(stream):
            counters["graph_launches"] += 1
            stream.pending.extend(work)

        return SimpleNamespace(launch=launch)


default_stream = Stream()


def get_current_stream():
    return (getattr(local, "streams", None) or [default_stream])[-1]


class MemoryPool:
    def get_limit(self):
        return 0

    def free_bytes(self):
        return 0

    def set_limit(self, size):
        pass

    def free_all_blocks(self):
        pass


def using_allocator(_):
    return nullcontext()


class Pinned(np.ndarray):
    """Host memory that a copy reads later, when its turn comes."""


def empty_pinned(shape, dtype):
    return np.empty(shape, dtype).view(Pinned)
