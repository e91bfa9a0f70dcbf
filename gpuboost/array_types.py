"""Names for the kinds of array that the code passes around."""

from typing import Any, TypeAlias

from numpy.typing import NDArray

Array: TypeAlias = Any  # An array of any array-API library, on any device.
Namespace: TypeAlias = Any  # That library's functions.
HostArray: TypeAlias = NDArray[Any]  # A NumPy array.
