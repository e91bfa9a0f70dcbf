"""Moving arrays between libraries, and the one rule on which devices would otherwise differ."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
from array_api_compat import array_namespace, device, is_cupy_array, is_numpy_array, is_torch_array

from gpuboost.array_types import Array, HostArray, Namespace

DLPACK_CUDA = (2, 13)  # device memory and managed memory
SMALLEST_FLOAT32 = 2.0**-126


def cuda_index(array: object) -> int | None:
    """The number of the GPU that holds an array, or None."""
    if is_numpy_array(array) or not hasattr(array, "__dlpack_device__"):
        return None
    kind, index = array.__dlpack_device__()
    return int(index) if kind in DLPACK_CUDA else None


def device_of(array: Array) -> AbstractContextManager[object]:
    """A context for computing on an array. CuPy computes on the current GPU, whichever holds it."""
    return array.device if is_cupy_array(array) else nullcontext()


def to_host(array: Array) -> HostArray:
    if is_numpy_array(array):
        return array
    if is_cupy_array(array):
        return array.get()
    if is_torch_array(array):
        return array.numpy(force=True)  # Before torch 2.9, DLPack cannot be asked for a device.
    return np.from_dlpack(array, device="cpu")


def from_dlpack(exporter: Any) -> Array:
    """A NumPy or CuPy view of an object that only speaks DLPack."""
    index = cuda_index(exporter)
    if index is None:
        return np.from_dlpack(exporter)
    import cupy

    with cupy.cuda.Device(index):
        return cupy.from_dlpack(exporter)


def convert(array: Array, xp: Namespace, place: object) -> Array:
    """The array in library `xp` on device `place`."""
    if array_namespace(array) is xp:
        if device(array) == place:
            return array
        if is_cupy_array(array):
            from gpuboost.kernels.cuda.context import copy_between_gpus

            return copy_between_gpus(array, place)
        return xp.asarray(array, device=place)
    host = to_host(array)
    return xp.asarray(host if xp is array_namespace(host) else np.require(host, requirements=["C", "W"]), device=place)


def convert_like(array: Array, like: Array) -> Array:
    xp = array_namespace(like)
    if cuda_index(array) is not None and cuda_index(array) == cuda_index(like) and not is_cupy_array(like):
        with device_of(array):  # CuPy makes the other library wait for the current GPU's stream.
            return xp.from_dlpack(array)
    return convert(array, xp, device(like))


def take_rows(array: Array, rows: slice | HostArray) -> Array:
    if isinstance(rows, slice):
        return array[rows, ...]
    if is_numpy_array(array) or is_cupy_array(array):  # Their `take` would first copy a strided array whole.
        with device_of(array):
            return array[convert_like(rows, array)]
    return array_namespace(array).take(array, convert_like(rows, array), axis=0)


def flush(values: Array) -> Array:
    """Turn −0 and float32 subnormals into 0. CuPy's kernels cannot tell the latter from it."""
    xp = array_namespace(values)
    is_zero = xp.abs(values) < SMALLEST_FLOAT32 if values.dtype == xp.float32 else values == 0
    return xp.where(is_zero, 0.0, values)


def narrow_thresholds(thresholds: HostArray, dtype: str) -> HostArray:
    """Thresholds in the features' precision, such that `x <= result` is `flush(x) <= threshold`.

    That holds whether or not the hardware flushes subnormals.
    """
    if dtype == "float64":
        return thresholds
    with np.errstate(over="ignore", under="ignore"):
        narrow = thresholds.astype(np.float32)
        narrow = np.where(narrow > thresholds, np.nextafter(narrow, np.float32(-np.inf)), narrow)
    largest_subnormal = np.uint32(0x007FFFFF).view(np.float32)
    near_zero = np.where(thresholds < 0, np.float32(-SMALLEST_FLOAT32), largest_subnormal)
    return np.where(np.abs(thresholds) < SMALLEST_FLOAT32, near_zero, narrow)
