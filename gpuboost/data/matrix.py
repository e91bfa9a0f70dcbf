"""Arrays as matrices that are read in blocks."""

from dataclasses import dataclass

import numpy as np
from array_api_compat import array_namespace

from gpuboost.exact import Array, HostArray
from gpuboost.kernels.arrays import convert_like, indexes_like_numpy
from gpuboost.kernels.protocol import Matrix

ALL = slice(None)


class ArrayMatrix:
    """A 2-D array of any real type. Floats of up to 32 bits are read as float32, all else as float64."""

    def __init__(self, array: Array) -> None:
        self.array, self.xp, self.shape = array, array_namespace(array), tuple(array.shape)
        is_narrow = self.xp.isdtype(array.dtype, "real floating") and self.xp.finfo(array.dtype).bits <= 32
        self.dtype = "float32" if is_narrow else "float64"

    def read(self, rows: slice | HostArray, columns: slice = ALL) -> Array:
        if isinstance(rows, slice):
            block = self.array[rows, columns]
        elif indexes_like_numpy(self.array):  # their `take` would first copy a strided array whole
            block = self.array[convert_like(rows, self.array), columns]
        else:
            block = self.xp.take(self.array[:, columns], convert_like(rows, self.array), axis=0)
        return self.xp.astype(block, getattr(self.xp, self.dtype), copy=False)


@dataclass(frozen=True)
class RowSubset:
    matrix: Matrix
    rows: HostArray

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), self.matrix.shape[1]

    @property
    def dtype(self) -> str:
        return self.matrix.dtype

    def read(self, rows: slice | HostArray, columns: slice = ALL) -> Array:
        return self.matrix.read(np.ascontiguousarray(self.rows[rows]), columns)
