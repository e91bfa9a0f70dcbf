"""Turning the functions of `language.py` into machine code for this processor, and calling that without the GIL.

A kernel compiles in some tens of milliseconds, so nothing is kept on disk.
"""

import ctypes
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import binding, ir

from gpuboost.array_types import HostArray
from gpuboost.kernels.interrupts import holding_signals
from gpuboost.kernels.llvm.language import ARRAY_OBJECT, Buffer, Code

ArrayType = tuple[np.dtype[Any], int]  # the dtype, and the number of dimensions

binding.check_jit_execution()  # This raises OSError where the system forbids executable memory.
binding.initialize_native_target()
binding.initialize_native_asmprinter()


def host_processor() -> tuple[str, str]:
    """Its name and its features, in LLVM's words."""
    try:
        features = binding.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot ask on every system. The name then implies the features.
        features = ""
    return binding.get_host_cpu_name(), features


def write_module(emit: Callable[..., None], argument_types: tuple[ArrayType | None, ...]) -> ir.Module:
    module = ir.Module()
    module.triple = binding.get_process_triple()
    function_type = ir.FunctionType(ir.VoidType(), [ARRAY_OBJECT.as_pointer()] * len(argument_types))
    function = ir.Function(module, function_type, emit.__name__)
    builder = ir.IRBuilder(function.append_basic_block("variables"))
    body = function.append_basic_block("body")
    builder.branch(body)
    builder.position_at_end(body)
    code = Code(builder)
    arguments = zip(function.args, argument_types, strict=True)
    emit(code, *(None if each is None else Buffer.of_object(code, address, *each) for address, each in arguments))
    builder.ret_void()
    return module


def compile_kernel(emit: Callable[..., None], argument_types: tuple[ArrayType | None, ...]) -> Callable[..., None]:
    module = binding.parse_assembly(str(write_module(emit, argument_types)))
    module.verify()
    name, features = host_processor()
    machine = binding.Target.from_triple(module.triple).create_target_machine(name, features, opt=2, jit=True)
    module.data_layout = str(machine.target_data)

    # The kernels spell out their own vectors and unrolling, so LLVM's full pipeline would only take longer.
    passes = binding.create_new_function_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    pass_builder = binding.create_pass_builder(machine, binding.create_pipeline_tuning_options())
    passes.run(module.get_function(emit.__name__), pass_builder)

    engine = binding.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    prototype = ctypes.CFUNCTYPE(None, *[ctypes.py_object] * len(argument_types))
    function: Any = prototype(engine.get_function_address(emit.__name__))
    function.engine = engine  # It owns the machine code.
    return function


class Kernel:
    """Marks a function that emits a kernel. It is called with NumPy arrays, and compiles for each new set of types.

    An argument may be None, which is known at compile time.
    """

    def __init__(self, emit: Callable[..., None]) -> None:
        self.emit = emit
        self.compiled: dict[tuple[ArrayType | None, ...], Callable[..., None]] = {}

    def __call__(self, *arrays: HostArray | None) -> None:
        argument_types = tuple([None if array is None else (array.dtype, array.ndim) for array in arrays])
        function = self.compiled.get(argument_types)
        if function is None:
            # Threads that compile at once waste a little time. A lock could be left held in a forked child.
            with holding_signals():
                function = self.compiled.setdefault(argument_types, compile_kernel(self.emit, argument_types))
        function(*arrays)
