"""Optional dependencies. Each is imported only when it is used, and a missing one says what to install."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needing_extra(extra: str) -> Iterator[None]:
    """For the imports that need one of the extras of pyproject.toml."""
    try:
        yield
    except ModuleNotFoundError as error:
        message = f'{error}. This needs gpuboost\'s `{extra}` extra: pip install "gpuboost[{extra}]"'
        raise ModuleNotFoundError(message, name=error.name) from error
