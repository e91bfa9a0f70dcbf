"""Streams and events. Work is a function without arguments, and runs as late as CUDA's rules allow."""

from collections import deque
from typing import NamedTuple

from tests.standin.state import CAPTURE_UNSUPPORTED, N_DEVICES, cuda_error


class Mark(NamedTuple):
    """A point in a stream, as an event records it."""

    stream: "Stream"
    position: int

    @property
    def is_reached(self):
        return self.stream.n_finished >= self.position

    def reach(self):
        self.stream.run_until(self.position)


class Stream:
    def __init__(self, device, is_blocking):
        self.device = device
        self.is_blocking = is_blocking  # whether it takes turns with the device's default stream
        self.pending = deque()
        self.n_finished = 0
        self.captured = None  # the graph's work, between the start and the end of a capture
        self.end_of_last_graph = 0  # as a position

    @property
    def has_unfinished_graph(self):
        return self.n_finished < self.end_of_last_graph

    @property
    def is_default(self):
        return self is default_streams[self.device]

    def implicit_predecessors(self):
        """The default stream waits for all blocking streams of its device, and each of them waits for it."""
        if self.is_default:
            return [other for other in created_streams if other.device == self.device and other.is_blocking]
        return [default_streams[self.device]] if self.is_blocking else []

    def follow_predecessors(self):
        for other in self.implicit_predecessors():
            if other.captured is not None:
                raise cuda_error(CAPTURE_UNSUPPORTED, "The default stream is used while a blocking one is captured.")
            if other.pending:
                self.pending.append(other.end().reach)

    def submit(self, work):
        if self.captured is not None:
            self.captured.append(work)
            return
        self.follow_predecessors()
        self.pending.append(work)

    def end(self):
        return Mark(self, self.n_finished + len(self.pending))

    def record(self):
        """The point after all work that anything submitted now would have to follow."""
        if self.captured is not None:
            raise cuda_error(CAPTURE_UNSUPPORTED, "A stream is waited for while it is captured.")
        self.follow_predecessors()
        return self.end()

    def run_until(self, position):
        while self.n_finished < position:
            work = self.pending.popleft()
            self.n_finished += 1
            try:
                work()
            except BaseException:
                # Later kernels would read what the failed one did not write.
                self.n_finished += len(self.pending)
                self.pending.clear()
                raise

    def begin_capture(self):
        if self.is_default:
            raise cuda_error(CAPTURE_UNSUPPORTED, "The default stream cannot be captured.")
        self.captured = []

    def end_capture(self):
        graph = self.captured
        self.captured = None
        return graph


default_streams = [Stream(device, is_blocking=True) for device in range(N_DEVICES)]
created_streams = []


def all_streams(device):
    return [stream for stream in [*created_streams, *default_streams] if stream.device == device]


def finish_all(device=None):
    """Run all work of a device, or of every device.

    The newest stream goes first, which is the order most likely to upset code that forgot a wait.
    """
    for stream in [*reversed(created_streams), *default_streams]:
        if device in (None, stream.device):
            stream.end().reach()
