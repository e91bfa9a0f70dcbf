"""The calls that CuPy makes to CUDA, under CuPy's names for them. Streams, events and the like are integer handles."""

import ctypes
import itertools
from contextlib import contextmanager
from dataclasses import dataclass

from tests.standin import memory, streams
from tests.standin.modules import DEFAULT_SHARED_BYTES, MAX_GRID, Function, KernelError, Module, Shape
from tests.standin.state import INVALID_DEVICE, INVALID_HANDLE, N_DEVICES, NOT_READY, cuda_error, machine

CUDA_VERSION = 13000
CARD_NAME = b"stand-in"

DEFAULT_STREAM_HANDLES = (0, 1)  # the null stream and cudaStreamLegacy
NON_BLOCKING = 1  # a stream's flag
COMPUTE_CAPABILITY_MAJOR = 75  # a device's attribute, for which CuPy has no name

# Values of cudaMemoryType.
PAGEABLE_MEMORY = 0
PINNED_MEMORY = 1
DEVICE_MEMORY = 2

# Values of CUfunction_attribute.
MAX_THREADS = 0
STATIC_SHARED_BYTES = 1
MAX_DYNAMIC_SHARED_BYTES = 8

_objects = {}  # by handle
_handles = itertools.count(1024, 16)


def _new_handle(thing):
    handle = next(_handles)
    _objects[handle] = thing
    return handle


def _destroy(handle):
    del _objects[handle]


def _stream(handle):
    if handle in DEFAULT_STREAM_HANDLES:
        return streams.default_streams[machine.current_device]
    return _objects[handle]


def launching_stream(handle):
    """A stream that kernels are launched in, which must be one of the current device."""
    stream = _stream(handle)
    if stream.device != machine.current_device:
        raise cuda_error(INVALID_HANDLE, f"The stream is of device {stream.device}, which is not the current one.")
    return stream


def _report_earlier_error():
    error = machine.unreported_error
    machine.unreported_error = None
    if error is not None:
        raise error


@contextmanager
def _keeping_errors_for_later():
    """For the calls that finalisers make. As on a GPU, the next wait then fails."""
    try:
        yield
    except KernelError as error:
        machine.unreported_error = error


def _wait_for(mark):
    machine.counters["waits"] += 1
    _report_earlier_error()
    mark.reach()


# Devices


def _check_device(device):
    if not 0 <= device < N_DEVICES:
        raise cuda_error(INVALID_DEVICE, f"There are {N_DEVICES} devices.")


def _ensure_context():
    """Every device always has its context."""


def driverGetVersion():
    return CUDA_VERSION


def runtimeGetVersion():
    return CUDA_VERSION


def getDeviceCount():
    return N_DEVICES


def getDevice():
    return machine.current_device


def setDevice(device):
    _check_device(device)
    machine.current_device = device


def deviceGetAttribute(attribute, device):
    """A card of compute capability 9.0, with so few processors that small inputs make kernels loop."""
    from cupy_backends.cuda.api import runtime

    _check_device(device)
    attributes = {
        runtime.cudaDevAttrMaxThreadsPerBlock: 1024,
        runtime.cudaDevAttrMaxBlockDimX: 1024,
        runtime.cudaDevAttrMaxGridDimX: MAX_GRID[0],
        runtime.cudaDevAttrMaxGridDimY: MAX_GRID[1],
        runtime.cudaDevAttrMaxSharedMemoryPerBlock: DEFAULT_SHARED_BYTES,
        runtime.cudaDevAttrMaxSharedMemoryPerBlockOptin: machine.shared_bytes,
        runtime.cudaDevAttrWarpSize: 32,
        runtime.cudaDevAttrMultiProcessorCount: 3,
        runtime.cudaDevAttrUnifiedAddressing: 1,
        COMPUTE_CAPABILITY_MAJOR: 9,
    }
    return attributes.get(attribute, 0)


def getDeviceProperties(device):
    _check_device(device)
    return {
        "name": CARD_NAME,
        "major": 9,
        "minor": 0,
        "warpSize": 32,
        "multiProcessorCount": 3,
        "totalGlobalMem": machine.device_bytes,
    }


def deviceCanAccessPeer(device, peer):
    return False


def deviceSynchronize():
    machine.counters["waits"] += 1
    _report_earlier_error()
    streams.finish_all(machine.current_device)


def ctxGetCurrent():
    return 1 + machine.current_device


def ctxGetDevice():
    return machine.current_device


# Memory


def memGetInfo():
    return machine.device_bytes - memory.bytes_in_use[machine.current_device], machine.device_bytes


def malloc(size):
    return memory.allocate(size, machine.current_device)


def hostAlloc(size, flags):
    return memory.allocate(size, memory.HOST)


def free(address):
    """As in CUDA, this waits for the work that may still use the memory."""
    owner = memory.find(address).owner
    with _keeping_errors_for_later():
        streams.finish_all(None if owner == memory.HOST else owner)
    memory.release(address)


freeHost = free


def _memory_type(allocation):
    if allocation is None:
        return PAGEABLE_MEMORY
    return PINNED_MEMORY if allocation.owner == memory.HOST else DEVICE_MEMORY


def pointerGetMemoryType(address):
    return _memory_type(memory.find(address))


def pointerGetAttributes(address):
    from cupy_backends.cuda.api.runtime import PointerAttributes

    allocation = memory.find(address)
    memory_type = _memory_type(allocation)
    device = allocation.owner if memory_type == DEVICE_MEMORY else machine.current_device
    return PointerAttributes(device, address, 0, memory_type)


def memcpyAsync(target, source, size, kind, stream_handle):
    """Pageable memory is read at once, or written before the call returns. Pinned memory waits for its turn."""
    stream = _stream(stream_handle)
    target_type = _memory_type(memory.use(target, size))
    source_type = _memory_type(memory.use(source, size))
    if source_type != DEVICE_MEMORY:
        machine.counters["bytes_to_device"] += size
    if target_type != DEVICE_MEMORY:
        machine.counters["bytes_to_host"] += size

    content = ctypes.string_at(source, size) if source_type == PAGEABLE_MEMORY else source
    stream.submit(lambda: ctypes.memmove(target, content, size))
    if target_type == PAGEABLE_MEMORY:
        _report_earlier_error()
        stream.record().reach()


def memcpy(target, source, size, kind):
    memcpyAsync(target, source, size, kind, 0)
    streamSynchronize(0)


def memcpyPeerAsync(target, target_device, source, source_device, size, stream_handle):
    """The copy is ordered with this one stream, and with nothing on the other device."""
    memcpyAsync(target, source, size, None, stream_handle)


def memsetAsync(address, value, size, stream_handle):
    memory.use(address, size)
    _stream(stream_handle).submit(lambda: ctypes.memset(address, value, size))


def memset(address, value, size):
    memsetAsync(address, value, size, 0)


# Streams and graphs


def streamCreateWithFlags(flags):
    stream = streams.Stream(machine.current_device, is_blocking=not flags & NON_BLOCKING)
    streams.created_streams.append(stream)
    return _new_handle(stream)


def streamCreateWithPriority(flags, priority):
    return streamCreateWithFlags(flags)


def streamDestroy(handle):
    stream = _objects.pop(handle)
    with _keeping_errors_for_later():
        stream.end().reach()
    streams.created_streams.remove(stream)


def streamGetFlags(handle):
    return 0 if _stream(handle).is_blocking else NON_BLOCKING


def streamSynchronize(handle):
    _wait_for(_stream(handle).record())


def streamQuery(handle):
    return NOT_READY if _stream(handle).pending else 0


def streamWaitEvent(stream_handle, event_handle, flags=0):
    mark = _objects[event_handle].mark
    if mark is not None:
        _stream(stream_handle).submit(mark.reach)


def streamIsCapturing(handle):
    return _stream(handle).captured is not None


def streamBeginCapture(handle, mode=None):
    _stream(handle).begin_capture()


def streamEndCapture(handle):
    return _new_handle(_stream(handle).end_capture())


def graphInstantiate(handle):
    return _new_handle(_objects[handle])


def graphLaunch(graph_handle, stream_handle):
    machine.counters["graph_launches"] += 1
    stream = launching_stream(stream_handle)
    if not any(each.has_unfinished_graph for each in streams.all_streams(stream.device)):
        machine.counters["idle_starts"] += 1
    for work in _objects[graph_handle]:
        stream.submit(work)
    stream.end_of_last_graph = stream.end().position


graphDestroy = _destroy
graphExecDestroy = _destroy


# Events


@dataclass
class Event:
    device: int
    mark: streams.Mark | None = None


def eventCreateWithFlags(flags):
    return _new_handle(Event(machine.current_device))


def eventRecord(event_handle, stream_handle):
    event = _objects[event_handle]
    stream = _stream(stream_handle)
    if event.device != stream.device:
        raise cuda_error(INVALID_HANDLE, "The event and the stream are of different devices.")
    event.mark = stream.record()


def eventQuery(handle):
    mark = _objects[handle].mark
    return 0 if mark is None or mark.is_reached else NOT_READY


def eventSynchronize(handle):
    mark = _objects[handle].mark
    if mark is not None:
        _wait_for(mark)


eventDestroy = _destroy


# Kernels


def moduleLoadData(image):
    ptx = image.rstrip(b"\0").decode()
    return _new_handle(Module(ptx, machine.current_device))


moduleUnload = _destroy


def moduleGetFunction(module_handle, name):
    return _new_handle(Function(_objects[module_handle], name))


def funcGetAttribute(attribute, handle):
    function = _objects[handle]
    attributes = {
        MAX_THREADS: function.max_threads,
        STATIC_SHARED_BYTES: function.static_shared_bytes,
        MAX_DYNAMIC_SHARED_BYTES: function.max_dynamic_shared_bytes,
    }
    return attributes.get(attribute, 0)


def funcSetAttribute(handle, attribute, value):
    if attribute != MAX_DYNAMIC_SHARED_BYTES:
        raise NotImplementedError(f"The stand-in cannot set a kernel's attribute {attribute}.")
    _objects[handle].allow_shared_bytes(value)


def launchKernel(handle, grid_x, grid_y, grid_z, block_x, block_y, block_z, shared_bytes, stream, arguments, extra):
    shape = Shape((grid_x, grid_y, grid_z), (block_x, block_y, block_z), shared_bytes)
    launching_stream(stream).submit(_objects[handle].prepare(shape, arguments))
