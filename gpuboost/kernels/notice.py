"""Telling the user that a fit is waiting for a compiler, and has not hung."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from tqdm import tqdm

# What the present fit has announced so far. It is None outside a fit, and in a fit that shows no progress.
announced: ContextVar[set[str] | None] = ContextVar("announced", default=None)


@contextmanager
def announcing_compilation(is_shown: bool) -> Iterator[None]:
    token = announced.set(set() if is_shown else None)
    try:
        yield
    finally:
        announced.reset(token)


def announce_compilation(device_kind: str) -> None:
    """Call this when a kernel is not in the cache. A fit says it once, however many kernels it compiles."""
    kinds = announced.get()
    if kinds is None or device_kind in kinds or sys.stderr is None:
        return
    kinds.add(device_kind)
    message = (
        f"gpuboost is compiling kernels for this {device_kind}. That takes some seconds, and they are then cached."
    )
    tqdm.write(message, file=sys.stderr)
