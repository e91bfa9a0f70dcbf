"""A parsed PTX module as one C file.

Each PTX function becomes `void name(const Thread* thread, void** parameters)`, which runs one thread. Each variable's
name becomes a constant that holds its address. The string `descriptions` tells the driver about the kernels, in JSON.
"""

import json

from tests.standin.ptx.instructions import WAITING_OPCODES, translate_instruction
from tests.standin.ptx.operands import bits_type, c_name, c_type, raw
from tests.standin.ptx.parser import Brace, Instruction, Label, Registers, Variable


def is_static_shared(statement):
    return isinstance(statement, Variable) and statement.space == "shared" and not statement.is_extern


def lay_out_shared(variables, start):
    """Each shared variable's offset by name, and the offset after the last."""
    offsets = {}
    for variable in variables:
        offsets[variable.name] = -(-start // variable.alignment) * variable.alignment
        start = offsets[variable.name] + variable.n_bytes
    return offsets, start


def declare_storage(variable):
    """A C array for a variable, named after it."""
    element = c_type(bits_type(variable.type))
    declaration = f"_Alignas({variable.alignment}) {element} {c_name(variable.name)}_storage[{variable.length}]"
    if variable.values:
        declaration += f" = {{{', '.join(map(raw, variable.values))}}}"
    return declaration + ";"


def write_module_variable(variable, shared_offsets):
    name = c_name(variable.name)
    if variable.space != "shared":
        return f"static {declare_storage(variable)}\n#define {name} ((u64){name}_storage)"
    address = "dynamic_shared_start()" if variable.is_extern else shared_offsets[variable.name]
    return f"#define {name} {address}"


def write_statement(statement, shared_offsets):
    match statement:
        case Instruction():
            return translate_instruction(statement)
        case Registers():
            return f"{c_type(bits_type(statement.type))} {', '.join(map(c_name, statement.names))};"
        case Label():
            return f"{c_name(statement.name)}:;"
        case Brace():
            return statement.text
        case Variable(space="shared"):
            return f"const u64 {c_name(statement.name)} = {shared_offsets[statement.name]};"
        case Variable():
            name = c_name(statement.name)
            return f"{declare_storage(statement)} const u64 {name} = (u64){name}_storage;"


def signature(function):
    linkage = "" if function.is_kernel else "static "
    return f"{linkage}void {c_name(function.name)}(const Thread* thread, void** parameters)"


def write_function(function, shared_offsets):
    lines = [signature(function) + " {"]
    for index, parameter in enumerate(function.parameters):
        lines.append(f"const u64 {c_name(parameter.name)} = (u64)parameters[{index}];")
    lines += [write_statement(statement, shared_offsets) for statement in function.body]
    return "\n".join([*lines, "}"])


def has_waits(function):
    return any(isinstance(each, Instruction) and each.opcode in WAITING_OPCODES for each in function.body)


def write_module(module):
    kernels = [function for function in module.functions if function.is_kernel]
    helpers = [function for function in module.functions if not function.is_kernel]
    # Shared variables outside the kernels come first in every kernel's shared memory.
    outside_kernels = [*module.variables, *(statement for helper in helpers for statement in helper.body)]
    common_offsets, common_bytes = lay_out_shared(filter(is_static_shared, outside_kernels), 0)

    pieces = ['#include "kernel.h"']
    pieces += [write_module_variable(variable, common_offsets) for variable in module.variables]
    pieces += [signature(helper) + ";" for helper in helpers]
    pieces += [write_function(helper, common_offsets) for helper in helpers]

    descriptions = {}
    for kernel in kernels:
        offsets, shared_bytes = lay_out_shared(filter(is_static_shared, kernel.body), common_bytes)
        pieces.append(write_function(kernel, offsets))
        descriptions[kernel.name] = {
            "symbol": c_name(kernel.name),
            "parameter_sizes": [parameter.n_bytes for parameter in kernel.parameters],
            "max_threads": kernel.max_threads,
            "threads_wait": any(map(has_waits, [kernel, *helpers])),
            "static_shared_bytes": shared_bytes,
        }
    c_string = json.dumps(json.dumps(descriptions))
    pieces.append(f"const char* descriptions = {c_string};\n")
    return "\n".join(pieces)
