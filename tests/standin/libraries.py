"""NumPy in place of the sorts, reductions and scans that CuPy ships as machine code, which has no PTX to run.

CuPy still decides when to use them, and they wait for their turn in the current stream like any kernel.
"""

import numpy as np

from tests.standin import api, memory
from tests.standin.state import machine


def submit(name, addresses, work):
    import cupy

    stream_handle = cupy.cuda.get_current_stream().ptr

    def submit_alone():
        for address in addresses:
            memory.use_on_device(address, machine.current_device, name)
        machine.counters["launches"] += 1
        api.launching_stream(stream_handle).submit(work)

    machine.call_alone(submit_alone)


def host_view(array):
    return memory.view(array.data.ptr, array.dtype, array.shape, "C" if array.flags.c_contiguous else "F")


def sort(dtype, values_address, scratch_address, shape, descending=False):
    assert not descending
    values = memory.view(values_address, dtype, shape)
    submit("Thrust's sort", [values_address], lambda: values.sort(kind="stable"))


def argsort(dtype, order_address, values_address, scratch_address, shape, descending=False):
    assert not descending
    values = memory.view(values_address, dtype, shape)
    order = memory.view(order_address, np.intp, shape)

    def work():
        order[...] = values.argsort(kind="stable")
        values.sort(kind="stable")  # Thrust sorts the values along with their positions.

    submit("Thrust's argsort", [order_address, values_address], work)


def reduce(array, operation, reduced_axes, kept_axes, out=None, keepdims=False, contiguous_size=0):
    import cupy
    from cupy.cuda import cub

    assert out is None
    function = {cub.CUPY_CUB_SUM: np.sum, cub.CUPY_CUB_MIN: np.min, cub.CUPY_CUB_MAX: np.max}[operation]
    if not array.flags.f_contiguous:
        array = cupy.ascontiguousarray(array)
    if keepdims:
        shape = [length if axis in kept_axes else 1 for axis, length in enumerate(array.shape)]
    else:
        shape = [array.shape[axis] for axis in kept_axes]
    result = cupy.empty(shape, array.dtype)
    values = host_view(array)
    reduced = host_view(result)

    def work():
        reduced[...] = function(values, axis=reduced_axes, keepdims=keepdims)

    submit("CUB's reduction", [array.data.ptr, result.data.ptr], work)
    return result


def scan(array, operation):
    from cupy.cuda import cub

    assert operation == cub.CUPY_CUB_CUMSUM
    assert array.flags.c_contiguous
    values = host_view(array).reshape(-1)
    submit("CUB's scan", [array.data.ptr], lambda: np.cumsum(values, out=values))
    return array


def refuse(*arguments, **options):
    raise NotImplementedError("The stand-in has nothing in place of this routine, which would silently do nothing.")


def replace_machine_code():
    import cupy

    cupy.cuda.thrust.sort = sort
    cupy.cuda.thrust.argsort = argsort
    cupy.cuda.cub.device_reduce = reduce
    cupy.cuda.cub.device_segmented_reduce = reduce
    cupy.cuda.cub.device_scan = scan
    cupy.cuda.thrust.lexsort = refuse
    cupy.cuda.cub.device_histogram = refuse
    cupy.cuda.cub.cub_histogram = refuse
