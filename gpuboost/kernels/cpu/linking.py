"""Functions that compiled code calls, kept as plain LLVM instructions until the outermost caller is compiled.

Numba's `register_jitable` would optimise each function and make machine code of it, and do both again within each of
its callers. With helpers that call helpers, that is half of the time that a first fit waits.
"""

import inspect
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import compiler
from numba.core.base import BaseContext
from numba.core.codegen import JITCodeLibrary
from numba.core.registry import cpu_target
from numba.core.typing import Signature
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin


class UnfinishedLibrary(JITCodeLibrary):
    """Instructions that are only ever linked into another library, which then optimises and assembles them."""

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self.codegen._data_layout

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


def translate(
    function: Callable[..., Any], argument_types: tuple[types.Type, ...], options: dict[str, Any]
) -> compiler.CompileResult:
    """Infer a function's types, and write its instructions."""
    flags = compiler.Flags()
    cpu_target.options.parse_as_flags(flags, options | {"nopython": True})
    flags.no_compile = True
    flags.no_cpython_wrapper = True
    flags.no_cfunc_wrapper = True
    context = cpu_target.target_context
    library = UnfinishedLibrary(context.codegen(), function.__name__)
    return compiler.compile_extra(
        cpu_target.typing_context, context, function, argument_types, None, flags, locals={}, library=library
    )


def register_helper(function: Callable[..., Any], options: dict[str, Any]) -> None:
    """Teach Numba what a call of the function returns, and how to make it. `options` are those of `njit`."""

    @cache
    def translated(argument_types: tuple[types.Type, ...]) -> compiler.CompileResult:
        return translate(function, argument_types, options)

    class CallTemplate(AbstractTemplate):
        key = function

        def generic(self, positional: Sequence[types.Type], by_name: dict[str, types.Type]) -> Signature:
            parameters = inspect.signature(function)
            # A constant counts as any value of its type, or each would have the function translated anew.
            argument_types = tuple(map(types.unliteral, parameters.bind(*positional, **by_name).args))
            return translated(argument_types).signature.replace(pysig=parameters)

    infer_global(function, types.Function(CallTemplate))

    @lower_builtin(function, types.VarArg(types.Any))
    def emit_call(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Sequence[ir.Value]
    ) -> ir.Value:
        result = translated(signature.args)
        context.add_linking_libs([result.library])
        return context.call_internal(builder, result.fndesc, signature, arguments)
