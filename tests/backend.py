"""What the CUDA tests run on: the machine's GPU, or else the stand-in driver. They are never skipped."""

import os
import traceback
from pathlib import Path

import pytest

from gpuboost.kernels import cuda
from tests import standin

PCI_DEVICES = Path("/sys/bus/pci/devices")
NVIDIA = "0x10de"
DISPLAY_CLASS = "0x03"


def has_nvidia_card():
    """Whether there is a card, even one whose driver is missing or broken."""
    for device in PCI_DEVICES.glob("*"):
        vendor = (device / "vendor").read_text(encoding="ascii")
        device_class = (device / "class").read_text(encoding="ascii")
        if vendor.startswith(NVIDIA) and device_class.startswith(DISPLAY_CLASS):
            return True
    return cuda.driver_version() is not None


def require_working_cupy():
    try:
        import cupy

        assert (cupy.arange(3) * 2).get().tolist() == [0, 2, 4]
    except Exception as error:
        raise pytest.UsageError(
            f"This machine has an NVIDIA GPU, but CuPy cannot use it.\n\n{traceback.format_exc()}\n"
            "Mend that, or set CUDA_VISIBLE_DEVICES= (empty) to run the CUDA tests on the stand-in driver."
        ) from error


def choose():
    """This must come before anything imports CuPy."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") == ""
    if standin.machine.is_installed or is_hidden or not has_nvidia_card():
        standin.install()
    else:
        require_working_cupy()


def describe():
    import cupy

    nvrtc_version = ".".join(map(str, cupy.cuda.nvrtc.getVersion()))
    software = f"CuPy {cupy.__version__} and NVRTC {nvrtc_version}"
    if standin.machine.is_installed:
        return f"The CUDA tests ran on NO GPU: on the stand-in driver, with the real {software}."
    n_devices = cupy.cuda.runtime.getDeviceCount()
    cards = [cupy.cuda.runtime.getDeviceProperties(index)["name"].decode() for index in range(n_devices)]
    return f"The CUDA tests ran on hardware: {', '.join(cards)}, with {software}."
