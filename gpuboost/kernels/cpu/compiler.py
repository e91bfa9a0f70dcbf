"""How functions reach Numba: without the GIL, reference counts or exceptions, and cached on disk."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np
from numba import njit
from numba.extending import register_jitable

Function = TypeVar("Function", bound=Callable[..., Any])

# In Numba, `int(x)` keeps a narrow or unsigned type, and mixing those with int64 gives floats.
widen = cast(Callable[[Any], int], np.int64)

OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False}

# Numba checks only a function's own file for changes, so the cache's name stands for all that is compiled in.
_PACKAGE = Path(__file__).parents[2]
_SOURCES = sorted([*_PACKAGE.glob("exact/*.py"), *_PACKAGE.glob("kernels/*.py"), *_PACKAGE.glob("kernels/cpu/*.py")])
SOURCE_DIGEST = hashlib.sha256(b"".join(path.read_bytes() for path in _SOURCES)).hexdigest()[:12]


def compile_cached(decorator: Callable[..., Any], function: Callable[..., Any], *signature: Any, **options: Any) -> Any:
    function.__qualname__ = f"{function.__name__}_{SOURCE_DIGEST}"
    try:
        return decorator(*signature, cache=True, **OPTIONS | options)(function)
    except RuntimeError:  # no folder is writable
        return decorator(*signature, **OPTIONS | options)(function)


def kernel(function: Function) -> Function:
    """A function that Python calls. It compiles on first use."""
    return cast(Function, compile_cached(njit, function))


def helper(function: Function) -> Function:
    """A function that only compiled code calls."""
    register_jitable(no_cfunc_wrapper=True, **OPTIONS)(function)
    return function
