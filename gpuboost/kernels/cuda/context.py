"""Which GPU is current, and how our work is ordered with the caller's.

All work goes to the caller's current stream and takes its memory from the caller's allocator, as CuPy's own does. It
has finished whenever the caller's code runs again: at the end of a call, in a callback, and when a source is asked for
its next batch. So the caller may then overwrite or free any array, from any stream.

Only folds leave that stream, to grow side by side. Their streams branch off from it and join it again.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import cupy

from gpuboost.array_types import Array


def wait_for_stream() -> None:
    """Wait for the current stream of the current GPU."""
    cupy.cuda.get_current_stream().synchronize()


class GpuContext:
    """Switches between one GPU and the one that the caller has made current."""

    def __init__(self, index: int) -> None:
        self.index = index
        self.callers_index = index
        self.side_streams: list[cupy.cuda.Stream] = []

    def enter(self) -> None:
        # A generator may yield from within its own `with Device(...)`, so these switches cannot use CuPy's stack.
        self.callers_index = cupy.cuda.runtime.getDevice()
        cupy.cuda.runtime.setDevice(self.index)

    def leave(self) -> None:
        try:
            wait_for_stream()
        finally:
            cupy.cuda.runtime.setDevice(self.callers_index)

    @contextmanager
    def active(self) -> Iterator[None]:
        self.enter()
        try:
            yield
        finally:
            self.leave()

    @contextmanager
    def paused(self) -> Iterator[None]:
        try:
            self.leave()
            yield
        finally:
            self.enter()

    def side_by_side(self, jobs: Sequence[Callable[[], None]]) -> None:
        """Let each job queue its work in a stream of its own, between the caller's earlier work and its later work.

        The jobs must not allocate or free memory, since an allocator orders those with the caller's stream alone.
        """
        while len(self.side_streams) < len(jobs):
            self.side_streams.append(cupy.cuda.Stream(non_blocking=True))
        callers_stream = cupy.cuda.get_current_stream()
        earlier_work = callers_stream.record()
        try:
            for job, stream in zip(jobs, self.side_streams, strict=False):
                stream.wait_event(earlier_work)
                with stream:
                    job()
        finally:
            for stream in self.side_streams:
                callers_stream.wait_event(stream.record())


def copy_between_gpus(array: Array, target: Any) -> Array:
    """A copy of an array on the CuPy device `target`. CuPy orders such a copy with the target's stream alone."""
    with array.device:
        contiguous = cupy.asarray(array, order="C")
        wait_for_stream()
    with target:
        moved = contiguous.copy()
        wait_for_stream()  # After this, the first GPU may reuse the source's memory.
    return moved
