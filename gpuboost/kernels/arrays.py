"""Moving arrays between libraries and devices, and making all devices see the same values in them.

A GPU may treat a float32 subnormal as zero where a CPU does not. `flush` and `narrow_thresholds` make that harmless.
"""

import math
import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
from array_api_compat import array_namespace, device, is_cupy_array, is_numpy_array, is_torch_array

from gpuboost.array_types import Array, HostArray, Namespace
from gpuboost.kernels.cuda.compiler import load_cupy

DLPACK_CUDA = (2, 13)  # DLPack's codes for a GPU's own memory and for managed memory
SMALLEST_FLOAT32 = 2.0**-126  # that is not subnormal
LARGEST_SUBNORMAL_BITS = 0x007FFFFF
CACHE_LINE_BYTES = 64
NUMPY = array_namespace(np.empty(0))
NO_CONTEXT = nullcontext()

# The functions here test for a plain NumPy array first. Asking array_api_compat takes a microsecond or more each time,
# which would add up to most of the time that predicting for one row takes.


def namespace_of(array: Array) -> Namespace:
    return NUMPY if type(array) is np.ndarray else array_namespace(array)


def cuda_index(array: object) -> int | None:
    """The number of the GPU that holds an array, or None."""
    if isinstance(array, np.ndarray) or not hasattr(array, "__dlpack_device__"):
        return None
    kind, index = array.__dlpack_device__()
    return int(index) if kind in DLPACK_CUDA else None


def is_cupy_sparse(values: object) -> bool:
    """Whether it is one of CuPy's sparse matrices. There can be none before their module has been imported."""
    module = sys.modules.get("cupyx.scipy.sparse")
    return module is not None and module.issparse(values)


def device_of(array: Array) -> AbstractContextManager[object]:
    """A context for computing on an array. CuPy computes on the current GPU, whichever holds it."""
    return NO_CONTEXT if type(array) is np.ndarray or not is_cupy_array(array) else array.device


def to_host(array: Array) -> HostArray:
    if type(array) is np.ndarray or is_numpy_array(array):
        return array
    if is_cupy_array(array):
        with array.device:  # Otherwise CuPy would order the copy with the stream of the current GPU.
            return array.get()
    if is_torch_array(array):
        return array.numpy(force=True)  # Before torch 2.9, DLPack cannot be asked for a device.
    return np.from_dlpack(array, device="cpu")


def from_dlpack(exporter: Any) -> Array:
    """A NumPy or CuPy view of an object that only speaks DLPack."""
    index = cuda_index(exporter)
    if index is None:
        return np.from_dlpack(exporter)
    load_cupy()
    import cupy

    with cupy.cuda.Device(index):
        return cupy.from_dlpack(exporter)


def convert(array: Array, xp: Namespace, target_device: object) -> Array:
    """The array in library `xp` on one of its devices. From another library it travels through the host."""
    if xp is NUMPY and type(array) is np.ndarray:
        return array
    if array_namespace(array) is xp:
        if device(array) == target_device:
            return array
        if is_cupy_array(array):
            from gpuboost.kernels.cuda.context import copy_between_gpus

            return copy_between_gpus(array, target_device)
        return xp.asarray(array, device=target_device)
    on_host = to_host(array)
    if xp is not array_namespace(on_host):
        # Some libraries refuse negative strides, or warn of a read-only array.
        on_host = np.require(on_host, requirements=["C_CONTIGUOUS", "WRITEABLE"])
    return xp.asarray(on_host, device=target_device)


def convert_like(array: Array, like: Array) -> Array:
    """The array in the library of `like`, on its device."""
    if type(array) is type(like) is np.ndarray:
        return array
    xp = array_namespace(like)
    gpu = cuda_index(array)
    is_on_same_gpu = gpu is not None and gpu == cuda_index(like)
    if is_on_same_gpu and not is_cupy_array(like):
        with device_of(array):  # CuPy makes the other library wait for the current GPU's stream.
            return xp.from_dlpack(array)
    return convert(array, xp, device(like))


def aligned_zeros(shape: tuple[int, ...], dtype: type[np.integer]) -> HostArray:
    """A NumPy array that begins with a cache line."""
    n_bytes = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.zeros(n_bytes + CACHE_LINE_BYTES, np.uint8)
    start = -memory.ctypes.data % CACHE_LINE_BYTES
    return memory[start : start + n_bytes].view(dtype).reshape(shape)


def take_rows(array: Array, rows: slice | HostArray) -> Array:
    """Some rows of an array, on the device that holds it."""
    if isinstance(rows, slice):
        return array[rows, ...]
    if is_numpy_array(array) and array.ndim == 2 and array.size > 0 and array.dtype.kind in "biuf":
        return take_host_rows(array, rows)
    if is_numpy_array(array) or is_cupy_array(array):  # Their `take` would first copy a strided array whole.
        with device_of(array):
            return array[convert_like(rows, array)]
    return array_namespace(array).take(array, convert_like(rows, array), axis=0)


def take_host_rows(array: HostArray, rows: HostArray) -> HostArray:
    """`array[rows]`, which for a few columns of a large array is up to five times slower than this."""
    if array.flags.f_contiguous and array.flags.aligned:
        return array.T.take(rows, axis=1).T
    if array.strides[1] == array.itemsize:
        whole_row = np.dtype((np.void, array.shape[1] * array.itemsize))
        return array.view(whole_row)[:, 0][rows][:, None].view(array.dtype)
    return array[rows]


def flush(values: Array) -> Array:
    """Turn −0 and float32 subnormals into 0. CuPy's kernels cannot tell the latter from it."""
    xp = namespace_of(values)
    if values.dtype == xp.float32:
        return xp.where(xp.abs(values) < SMALLEST_FLOAT32, 0.0, values)
    return xp.where(values == 0, 0.0, values)


def narrow_thresholds(thresholds: HostArray, dtype: str) -> HostArray:
    """Float64 thresholds in the features' precision, such that `x <= result` is `flush(x) <= threshold`.

    That holds whether or not the hardware flushes subnormals.
    """
    if dtype == "float64":
        return thresholds
    with np.errstate(over="ignore", under="ignore"):
        narrowed = thresholds.astype(np.float32)
    # Those that were rounded up take a step down. Read as integers, the bits of floats rise with their magnitudes.
    bits = narrowed.view(np.int32)
    bits -= np.sign(bits) * (narrowed > thresholds)
    # All subnormals count as zero, so a threshold among them moves to whichever side keeps them with zero.
    above_subnormals = np.uint32(LARGEST_SUBNORMAL_BITS).view(np.float32)
    below_subnormals = np.float32(-SMALLEST_FLOAT32)
    is_subnormal = np.abs(thresholds) < SMALLEST_FLOAT32
    narrowed[is_subnormal] = np.where(thresholds[is_subnormal] < 0, below_subnormals, above_subnormals)
    return narrowed
