"""Diverting CuPy's calls to the driver.

CuPy's compiled modules reach CUDA only through two Cython modules, and find their functions in a table of capsules,
`__pyx_capi__`, when they are imported. A capsule's name is the function's C signature. So each capsule is pointed at
a generated C function of that signature, which calls Python.
"""

import ctypes
import functools
import re
import sys

from tests.standin.build import build_library
from tests.standin.state import machine

# These few declarations spare the tests a need for Python's headers.
PRELUDE = """
#include <stddef.h>
#include <stdint.h>
typedef struct PyObject PyObject;
PyObject* PyObject_CallFunction(PyObject* function, const char* format, ...);
long long PyLong_AsLongLong(PyObject* number);
void Py_DecRef(PyObject* object);

static long long as_integer(PyObject* result, long long on_error) {
  if (!result) return on_error;
  const long long value = PyLong_AsLongLong(result);
  Py_DecRef(result);
  return value;
}
"""

TRAMPOLINE = """
PyObject* handler_{name};
{result_type} call_{name}({parameters}) {{
  PyObject* result = PyObject_CallFunction(handler_{name}, "({formats})"{arguments});
  return {result};
}}
"""

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_set_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p)(
    ("PyCapsule_SetPointer", ctypes.pythonapi)
)


def write_trampoline(name, signature):
    """A C function of this signature that passes its arguments to the Python function in `handler_<name>`."""
    result_type, parameter_list = re.fullmatch(r"(.*)\((.*)\)", signature).groups()
    # Cython's own trailing parameters, for dispatch and for optional arguments, are ignored.
    types = [each for each in parameter_list.split(", ") if each != "void" and "__pyx_" not in each]
    parameters = []
    formats = ""
    arguments = ""
    for index, c_type in enumerate(types):
        parameters.append(f"{c_type} argument{index}")
        is_object = "*" in c_type
        formats += "O" if is_object else "L"
        arguments += f", argument{index}" if is_object else f", (long long)argument{index}"

    if "*" in result_type:
        result_type = "PyObject*"
        result = "result"
    else:
        # Cython looks for an exception only when it gets this value back.
        on_error = 0 if result_type.strip() == "intptr_t" else -1
        result = f"as_integer(result, {on_error})"
    return TRAMPOLINE.format(
        name=name,
        result_type=result_type,
        parameters=", ".join(parameters),
        formats=formats,
        arguments=arguments,
        result=result,
    )


def one_at_a_time(function):
    is_finalizing = sys.is_finalizing

    @functools.wraps(function)
    def call(*arguments, **options):
        # CuPy gives back its memory and modules after the interpreter has begun to empty the stand-in's globals.
        if is_finalizing():
            return 0
        return machine.call_alone(function, *arguments, **options)

    return call


def divert(cupy_module, api):
    """Send each function of one of CuPy's Cython modules to the function of that name in `api`, if there is one."""
    capsules = {name: capsule for name, capsule in cupy_module.__pyx_capi__.items() if hasattr(api, name)}
    trampolines = [write_trampoline(name, _capsule_name(capsule).decode()) for name, capsule in capsules.items()]
    library = ctypes.PyDLL(build_library(PRELUDE + "".join(trampolines)))
    for name, capsule in capsules.items():
        handler = one_at_a_time(getattr(api, name))
        setattr(cupy_module, name, handler)  # for callers in Python
        # The library holds a reference to the handler.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(handler))
        ctypes.c_void_p.in_dll(library, f"handler_{name}").value = id(handler)
        _set_capsule_pointer(capsule, ctypes.cast(library[f"call_{name}"], ctypes.c_void_p))
