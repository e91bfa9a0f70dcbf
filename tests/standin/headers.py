"""Precompiled headers for CuPy's own kernels.

The suite compiles hundreds of them, and NVRTC spends most of its time for each on the same headers. The PTX is the same
with and without.
"""

import atexit
import shutil
import tempfile
from functools import cache

FIRST_VERSION = (12, 8)  # of NVRTC with precompiled headers


@cache
def own_folder():
    """NVRTC numbers its files within a process, so processes cannot share a folder."""
    folder = tempfile.mkdtemp(prefix="headers")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def precompile_headers():
    from cupy.cuda import compiler, nvrtc

    compile_plainly = compiler._NVRTCProgram.compile

    def compile_program(program, options=(), log_stream=None):
        if "#include <cupy/" in program.src and nvrtc.getVersion() >= FIRST_VERSION:
            options = (*options, "--pch", f"--pch-dir={own_folder()}", "--pch-messages=false")
        return compile_plainly(program, options, log_stream)

    compiler._NVRTCProgram.compile = compile_program
