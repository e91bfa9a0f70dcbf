"""Rows that a model is applied to."""

from typing import NamedTuple

from gpuboost.array_types import Array, HostArray
from gpuboost.kernels.arrays import convert_like
from gpuboost.kernels.blocks import Matrix
from gpuboost.kernels.protocol import Kernels
from gpuboost.model.forest import Forest


class EncodedRows(NamedTuple):
    """Features in a model's encoding, and the kernel set that reads them. Work on them needs `kernels.active()`."""

    kernels: Kernels
    matrix: Matrix
    result_like: Array  # an array of the library and on the device in which the user expects results
    offset: HostArray | None = None  # [row]

    def add_trees(self, forest: Forest, start: Array) -> Array:
        """New scores as [row, output]: `start`, which may have one row for all, plus the trees' leaves."""
        return self.kernels.predict(self.matrix, forest.packed(self.matrix.dtype), start)

    def deliver(self, result: Array) -> Array:
        return convert_like(result, self.result_like)


def squeeze(values: Array) -> Array:
    """Drop the last axis, that of the outputs, if there is one output."""
    return values[..., 0] if values.shape[-1] == 1 else values
