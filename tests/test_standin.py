"""The stand-in driver is as strict as the other tests need it to be, and the suite says what it ran on."""

import os

import cupy
import numpy as np
import pytest

from tests import backend
from tests.forks import run_in_fork
from tests.standin.modules import KernelError
from tests.standin.ptx import translate
from tests.support import PATIENCE_SECONDS, ROOT

CUDARuntimeError = cupy.cuda.runtime.CUDARuntimeError


def test_streams_put_work_off_until_it_is_waited_for(machine):
    values = cupy.zeros(4)
    writer, reader = cupy.cuda.Stream(non_blocking=True), cupy.cuda.Stream(non_blocking=True)
    cupy.cuda.Stream.null.synchronize()
    with writer:
        values += 1
    assert values.get(reader).tolist() == [0] * 4
    reader.wait_event(writer.record())
    assert values.get(reader).tolist() == [1] * 4


def test_blocking_streams_take_turns_with_the_default_one(machine):
    values = cupy.zeros(4)
    stream = cupy.cuda.Stream()
    with stream:
        values += 1
    assert values.get().tolist() == [1] * 4


def test_kernel_cannot_reach_the_other_devices_memory(machine):
    kernel = cupy.RawKernel('extern "C" __global__ void mark(int* cell) { *cell = 1; }', "mark")
    with cupy.cuda.Device(1):
        cell = cupy.zeros(1, np.int32)
    with pytest.raises(CUDARuntimeError, match="memory of device 1"):
        kernel((1,), (1,), (np.uint64(cell.data.ptr),))


def test_graph_keeps_its_pointers_and_capture_forbids_waits(machine):
    with cupy.cuda.using_allocator(cupy.cuda.memory._malloc), cupy.cuda.Stream(non_blocking=True) as stream:
        values = cupy.zeros(4)
        stream.begin_capture()
        values += 1
        with pytest.raises((CUDARuntimeError, RuntimeError), match="captur"):
            stream.synchronize()
        graph = stream.end_capture()
        graph.launch()
        graph.launch()
        assert values.get().tolist() == [2] * 4
        del values
        graph.launch()
        with pytest.raises(KernelError, match="freed"):
            stream.synchronize()


def test_arithmetic_is_the_gpus():
    """These hold on hardware too, so a run there checks the stand-in's reading of PTX."""
    code = """
    extern "C" __global__ void compute(const float* x, float* results) {
      results[0] = x[0] * x[1] + x[2];
      results[1] = __fadd_rn(__fmul_rn(x[0], x[1]), x[2]);
      results[2] = x[3] * x[4];
      results[3] = __float2int_rn(x[4]);
      results[4] = __float2int_rn(x[5]);
      results[5] = fminf(x[5], x[2]);
      results[6] = __byte_perm(__float_as_uint(x[2]), 0, 0x4443);
    }"""
    inputs = cupy.asarray(np.array([1 + 2**-13, 1 - 2**-13, -1, 1e-40, 1e30, np.nan], np.float32))
    results = cupy.zeros(7, np.float32)
    cupy.RawKernel(code, "compute")((1,), (1,), (inputs, results))
    fused, unfused, flushed, saturated, of_nan, smaller, top_byte = results.get().tolist()
    assert (fused, unfused, flushed) == (-(2**-26), 0, 0)
    assert (saturated, of_nan, smaller, top_byte) == (2**31, 0, -1, 0xBF)


@pytest.mark.parametrize("instruction", ["add.rz.f32 %f1, %f1, %f1", "tanh.approx.f32 %f1, %f1", "membar.gl"])
def test_unknown_instruction_is_refused(instruction):
    with pytest.raises(NotImplementedError, match=instruction):
        translate(f".entry kernel() {{ .reg .f32 %f<2>; {instruction}; }}")


def test_card_is_found_without_its_driver(tmp_path, monkeypatch):
    monkeypatch.setattr(backend, "PCI_DEVICES", tmp_path)
    monkeypatch.setattr(backend.cuda, "driver_version", lambda: None)
    for name, device_class, is_card in [("audio", "0x040300", False), ("card", "0x030200", True)]:
        (tmp_path / name).mkdir()
        (tmp_path / name / "vendor").write_text("0x10de\n", encoding="ascii")
        (tmp_path / name / "class").write_text(f"{device_class}\n", encoding="ascii")
        assert backend.has_nvidia_card() == is_card


def run_one_test(preamble):
    arguments = ["tests/test_standin.py::test_arithmetic_is_the_gpus", "-p", "no:cacheprovider", "--assert=plain"]
    code = f"import os, sys, pytest; from tests import backend; {preamble}; sys.exit(pytest.main({arguments}))"
    environment = os.environ | {"PYTEST_ADDOPTS": ""}  # Those of the outer run could add to the report.
    return run_in_fork(code, cwd=ROOT, env=environment, timeout=PATIENCE_SECONDS)


def test_last_lines_say_what_the_tests_ran_on():
    done = run_one_test("os.environ['CUDA_VISIBLE_DEVICES'] = ''")
    assert done.returncode == 0
    assert "NO GPU: on the stand-in driver" in done.stdout.splitlines()[-2]


def test_suite_fails_on_a_gpu_that_cupy_cannot_use():
    done = run_one_test("os.environ['CUDA_VISIBLE_DEVICES'] = '-1'; backend.has_nvidia_card = lambda: True")
    assert done.returncode != 0
    assert "has an NVIDIA GPU, but CuPy cannot use it" in done.stderr
    assert "passed" not in done.stdout
