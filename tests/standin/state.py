"""The pretended machine: its cards, what tests may set on it, and what it has counted."""

import gc
import threading
from collections import Counter

N_DEVICES = 2

# Values of cudaError_t.
INVALID_VALUE = 1
OUT_OF_MEMORY = 2
INVALID_DEVICE = 101
INVALID_HANDLE = 400
NOT_READY = 600
ILLEGAL_ADDRESS = 700
CAPTURE_UNSUPPORTED = 900


class Machine:
    def __init__(self):
        self.is_installed = False
        self.device_bytes = 8 << 30  # of each device
        self.pinned_bytes = 8 << 30
        self.shared_bytes = 99 * 1024  # that a block may ask for
        self.checks_accesses = False  # whether kernels run under the race checker
        # The keys are launches, graph_launches, waits, bytes_to_device and bytes_to_host.
        # Another is idle_starts: the graph launches that found no earlier graph unfinished on their device.
        self.counters = Counter()
        self.launched = Counter()  # by the kernel's name
        self.unreported_error = None  # of work that ran inside a finaliser, where Python would drop it
        self._lock = threading.RLock()
        self._local = threading.local()

    @property
    def current_device(self):
        """As in CUDA, each thread has its own."""
        return getattr(self._local, "device", 0)

    @current_device.setter
    def current_device(self, device):
        self._local.device = device

    def call_alone(self, function, *arguments, **options):
        """Call a function as the driver's only caller.

        The garbage collector waits too, since a finaliser would call the driver in the middle of this call.
        """
        with self._lock:
            was_collecting = gc.isenabled()
            gc.disable()
            try:
                return function(*arguments, **options)
            finally:
                if was_collecting:
                    gc.enable()


machine = Machine()


def cuda_error(status, reason):
    """The exception that CuPy raises for a status, with the stand-in's reason as a note."""
    from cupy_backends.cuda.api.runtime import CUDARuntimeError

    error = CUDARuntimeError(status)
    error.add_note(reason)
    return error
