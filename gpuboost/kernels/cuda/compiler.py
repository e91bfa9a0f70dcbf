"""Importing CuPy so that a full or read-only disk costs only compilations, and so that those are announced.

CuPy names its cached kernels by content and checks them, but lets an error in writing one end the call. That may be any
call on an array, so the remedy has to sit inside CuPy's compiler. This file itself imports without CuPy.
"""

import os
import sys
from collections.abc import Callable
from functools import cache, wraps
from pathlib import Path
from typing import Any

from gpuboost.kernels.interrupts import holding_signals
from gpuboost.kernels.notice import announce_compilation

Compile = Callable[..., Any]


def keep_kernels_in_memory() -> None:
    """CuPy reads this switch at each compilation, and then touches no file."""
    os.environ["CUPY_CACHE_IN_MEMORY"] = "1"


def ensure_cache_folder() -> None:
    """CuPy's import fails unless its folder exists or can be made, even if it is never used."""
    folder = os.environ.get("CUPY_CACHE_DIR", os.path.expanduser("~/.cupy/kernel_cache"))
    try:
        Path(folder).mkdir(parents=True, exist_ok=True)
    except OSError:
        keep_kernels_in_memory()
        os.environ["CUPY_CACHE_DIR"] = str(Path(__file__).parent)


def retrying_in_memory(compile_module: Compile) -> Compile:
    @wraps(compile_module)
    def compile_with_retry(*arguments: Any, **options: Any) -> Any:
        try:
            return compile_module(*arguments, **options)
        except OSError:
            keep_kernels_in_memory()
            return compile_module(*arguments, **options)

    return compile_with_retry


def announcing(run_nvrtc: Compile) -> Compile:
    @wraps(run_nvrtc)
    def announce_and_run(*arguments: Any, **options: Any) -> Any:
        announce_compilation("GPU")
        return run_nvrtc(*arguments, **options)

    return announce_and_run


# The first looks in the cache, and calls the second after a miss. They are private, so a later CuPy may lack them.
WRAPPERS = {"_compile_module_with_cache": retrying_in_memory, "_compile_using_nvrtc_no_warning": announcing}


@cache
def load_cupy() -> None:
    with holding_signals():
        if "cupy" not in sys.modules:
            ensure_cache_folder()
        from cupy.cuda import compiler

        for name, wrap in WRAPPERS.items():
            if hasattr(compiler, name):
                setattr(compiler, name, wrap(getattr(compiler, name)))
