"""Arithmetic that rounds alike on every device: traced expressions, exp and log, hashes and sums."""

from typing import Any, TypeAlias

from numpy.typing import NDArray

Array: TypeAlias = Any  # of any array-API library, on any device
Namespace: TypeAlias = Any  # that library's functions
HostArray: TypeAlias = NDArray[Any]
