"""Holding Ctrl-C back from code that cannot be left half-way.

Python runs a signal's handler in the main thread, between any two instructions, and `KeyboardInterrupt` starts from
there. In an import that leaves a broken package behind, in a callback from LLVM it is swallowed, and in `threading` it
loses track of a running thread. A held signal is not lost: its own handler gets it a little later.
"""

import inspect
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from types import FrameType

# Handlers of the last two raise too: a server's to shut down, and that of a time limit. Windows has no SIGALRM.
SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGALRM") if hasattr(signal, name)]

DeliverSignals = Callable[[], None]


@contextmanager
def holding_signals(must_hold: Callable[[], bool] = lambda: True) -> Iterator[DeliverSignals]:
    """Keep signals from their handlers until the block ends, or until it calls the function that this gives."""
    handlers = {number: handler for number in SIGNALS if callable(handler := signal.getsignal(number))}
    held: list[int] = []
    is_restoring = False
    is_over = False

    def receive(number: int, frame: FrameType | None) -> None:
        # A handler that is back in place may cut short the restoring of the others. Then this only passes signals on.
        if is_over or not (is_restoring or must_hold()):
            handlers[number](number, frame)
        elif number not in held:
            held.append(number)

    def deliver() -> None:
        while held:
            number = held.pop(0)
            handlers[number](number, inspect.currentframe())

    try:
        with suppress(ValueError):  # Only the main thread may set handlers, and no other is ever interrupted.
            for number in handlers:
                signal.signal(number, receive)
        yield deliver
    finally:
        is_restoring = True  # Even a signal that the block would have let through must wait for this.
        try:
            for number in reversed(handlers):
                if signal.getsignal(number) is receive:  # The block may have set a handler of its own.
                    signal.signal(number, handlers[number])
        finally:
            is_over = True
            deliver()


def undisturbed_clean_up() -> AbstractContextManager[DeliverSignals]:
    """Let a first Ctrl-C through at once, and hold any that comes while the block is dealing with it."""
    handled_by_caller = sys.exception()

    def is_cleaning_up() -> bool:
        error = sys.exception()
        while error is not None and error is not handled_by_caller:
            if isinstance(error, KeyboardInterrupt):
                return True
            error = error.__context__
        return False

    return holding_signals(is_cleaning_up)
