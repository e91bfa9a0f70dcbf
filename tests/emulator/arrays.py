"""Device arrays: NumPy inside, and as strict as CuPy outside.

They do not mix with host arrays, float32 arithmetic flushes subnormals, and new memory holds garbage.
"""

import inspect
import operator
import weakref
from types import SimpleNamespace

import numpy as np

from tests.emulator.runtime import Device, Pinned, counters, get_current_stream

UPLOADS = {"array", "asarray"}
FLUSHING = {"astype", "searchsorted", "unique", "max", "min"}  # besides the ufuncs


class Memory:
    limit = float("inf")  # bytes
    error = MemoryError


def unwrap(value, flushes=False, from_host=False):
    if isinstance(value, DeviceArray):
        return flushed(value.host) if flushes else value.host
    if isinstance(value, np.ndarray):
        if not from_host:
            raise TypeError("Unsupported type <class 'numpy.ndarray'>")
        counters["bytes_to_device"] += value.nbytes
        return np.array(value, value.dtype.newbyteorder("="))
    if isinstance(value, list | tuple):
        return type(value)(unwrap(each, flushes, from_host) for each in value)
    return value


def flushed(values):
    if getattr(values, "dtype", None) != np.float32:
        return values
    return np.where(np.abs(values) < 2.0**-126, np.copysign(np.float32(0), values), values)


def wrap(value):
    if isinstance(value, list | tuple):
        return type(value)(map(wrap, value))
    return DeviceArray(np.asarray(value)) if isinstance(value, np.ndarray | np.generic) else value


def release(size):
    counters["bytes_in_use"] -= size


def on_device(function, name, signature=None):
    flushes = name in FLUSHING or isinstance(function, np.ufunc)

    def call(*arguments, **options):
        if signature:
            signature.bind(*arguments, **options)
        get_current_stream().catch_up()
        inputs = unwrap(arguments, flushes, name in UPLOADS)
        with np.errstate(all="ignore"):
            result = function(*inputs, **{key: unwrap(value) for key, value in options.items()})
        if name == "empty":
            result.reshape(-1).view(np.uint8)[:] = 0xA5
        if arguments and isinstance(arguments[0], DeviceArray) and result is arguments[0].host:
            return arguments[0]
        return wrap(flushed(result) if flushes else result)

    call.__name__ = name
    return call


class DeviceArray:
    __array_ufunc__ = None
    device = Device()

    def __init__(self, host, dtype=None, memptr=None):
        if memptr is not None:  # CuPy's own signature, for a view of host memory
            host = memptr.view(dtype).reshape(host)
        assert host.dtype.kind in "biuf", f"CuPy has no {host.dtype}"
        self.host = host
        if host.base is None:
            if counters["bytes_in_use"] + host.nbytes > Memory.limit:
                raise Memory.error(host.nbytes, counters["bytes_in_use"])
            counters["bytes_in_use"] += host.nbytes
            counters["peak_bytes"] = max(counters["peak_bytes"], counters["bytes_in_use"])
            weakref.finalize(host, release, host.nbytes)

    def __array__(self, *_, **__):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Please use `.get()`.")

    def __dlpack_device__(self):
        return 2, 0

    def __len__(self):
        return len(self.host)

    def __getitem__(self, key):
        if any(isinstance(each, DeviceArray) for each in (key if isinstance(key, tuple) else [key])):
            get_current_stream().catch_up()
        key = unwrap(key)
        return wrap(self.host[(*key, ...) if isinstance(key, tuple) and not any(k is ... for k in key) else key])

    def get(self):
        get_current_stream().synchronize()
        counters["bytes_to_host"] += self.host.nbytes
        return self.host.copy()

    def set(self, source):
        assert (source.shape, source.dtype) == (self.shape, self.dtype)
        assert self.flags.c_contiguous
        counters["bytes_to_device"] += source.nbytes
        source = source if isinstance(source, Pinned) else source.copy()
        get_current_stream().submit(lambda: np.copyto(self.host, source))


for _name in ("shape", "dtype", "ndim", "size", "nbytes", "flags"):
    setattr(DeviceArray, _name, property(lambda self, name=_name: getattr(self.host, name)))
DeviceArray.T = property(lambda self: wrap(self.host.T))
for _name in ("astype", "copy", "fill", "reshape", "__setitem__"):
    setattr(DeviceArray, _name, on_device(getattr(np.ndarray, _name), _name))
for _kind in (bool, int, float):
    setattr(DeviceArray, f"__{_kind.__name__}__", lambda self, kind=_kind: kind(self.get()))
for _name in "add sub mul truediv floordiv mod and or xor rshift lt le gt ge eq ne neg invert abs".split():  # noqa: SIM905
    _operator = getattr(operator, f"__{_name}__")
    setattr(DeviceArray, f"__{_name}__", on_device(_operator, "astype"))
    setattr(DeviceArray, f"__r{_name}__", on_device(lambda a, b, f=_operator: f(b, a), "astype"))


def install(cupy):
    """Replace each function that CuPy shares with NumPy, keeping CuPy's own signature where it has one."""
    for name, real in list(vars(cupy).items()):
        function = vars(np).get(name)
        is_function = callable(real) and callable(function) and real is not function and not isinstance(real, type)
        if is_function and name not in ("can_cast", "result_type", "isdtype", "issubdtype"):
            signature = inspect.signature(real) if inspect.isfunction(real) else None
            setattr(cupy, name, on_device(function, name, signature))
    cupy.ndarray, Memory.error = DeviceArray, cupy.cuda.memory.OutOfMemoryError
    cupy.cuda.runtime.memGetInfo = lambda: (min(Memory.limit, 2**36) - counters["bytes_in_use"], 2**36)
    cupy.cuda.PinnedMemory = lambda size, flags: SimpleNamespace(ptr=np.full(size, 0xA5, np.uint8))
    cupy.cuda.UnownedMemory = lambda ptr, size, owner, device_id: ptr[:size]
    cupy.cuda.MemoryPointer = lambda memory, offset: memory[offset:]
    cupy.result_type = lambda *values: np.result_type(*unwrap(values))
