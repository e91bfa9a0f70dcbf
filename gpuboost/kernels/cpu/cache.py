"""Machine code on disk, in files that are named after a hash of all that went into them.

Numba's own cache numbers a function's files and lists them in an index, so two processes that compile at once can give
one number to different code. Here there is no index, and processes that write the same file write the same function.
A file appears whole or not at all, and has a checksum. Whatever goes wrong with it costs only a compilation.
"""

import hashlib
import json
import pickle
import secrets
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import llvmlite
import numba
import numpy as np
from numba.core import serialize, sigutils
from numba.core.base import BaseContext
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult
from numba.misc.appdirs import AppDirs

from gpuboost.kernels.notice import announce_compilation

TOOLS = (
    sys.implementation.cache_tag,
    getattr(sys, "abiflags", ""),
    numba.__version__,
    llvmlite.__version__,
    np.__version__,
)
CHECKSUM_BYTES = 32
NAME_DIGITS = 24  # Windows limits the length of a path.


def digest_of(*description: Any) -> str:
    """A hash of plain values. Anything that JSON cannot hold is refused, since its text might not tell it apart."""
    return hashlib.sha256(json.dumps(description).encode()).hexdigest()[:NAME_DIGITS]


def cache_folders() -> list[Path]:
    """The places that Numba would use. A file is read from any of them, and written to the first that takes it."""
    if numba.config.CACHE_DIR:
        return [Path(numba.config.CACHE_DIR) / "gpuboost"]
    users_folder = Path(AppDirs(appname="numba", appauthor=False).user_cache_dir)
    return [Path(__file__).parent / "__pycache__", users_folder / "gpuboost"]


def checksum(name: str, payload: bytes) -> bytes:
    """It covers the name, so a sound file under another's name counts as damaged."""
    return hashlib.sha256(name.encode() + payload).digest()


def read_entry(name: str) -> bytes | None:
    for folder in cache_folders():
        with suppress(OSError):
            contents = (folder / name).read_bytes()
            payload = contents[CHECKSUM_BYTES:]
            if contents[:CHECKSUM_BYTES] == checksum(name, payload):
                return payload
    return None


def write_entry(name: str, payload: bytes) -> None:
    for folder in cache_folders():
        unfinished = folder / f"{secrets.token_hex(8)}.partial"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            unfinished.write_bytes(checksum(name, payload) + payload)
            unfinished.replace(folder / name)
            return
        except OSError:  # The folder is read-only, or its disk is full.
            with suppress(OSError):
                unfinished.unlink()


class MachineCodeCache(NullCache):
    """One function's compiled forms. Numba calls `load_overload`, and after a miss compiles and calls the other."""

    def __init__(self, name: str, digest: str | None) -> None:
        """`digest` covers the function's source, constants and options. Without one, nothing is kept."""
        self.name = name
        self.digest = digest

    def entry_name(self, signature: Any, context: BaseContext) -> str:
        argument_types, _ = sigutils.normalize_signature(signature)
        processor = context.codegen().magic_tuple()
        return f"{self.name}-{digest_of(self.digest, list(map(str, argument_types)), processor, TOOLS)}.nbc"

    def load_overload(self, signature: Any, context: BaseContext) -> CompileResult | None:
        context.refresh()  # This loads the parts of Numba that machine code calls.
        payload = None if self.digest is None else read_entry(self.entry_name(signature, context))
        if payload is None:
            announce_compilation("CPU")
            return None
        return CompileResult._rebuild(context, *pickle.loads(payload))

    def save_overload(self, signature: Any, result: CompileResult) -> None:
        holds_addresses_of_this_process = result.library.has_dynamic_globals
        if self.digest is not None and not holds_addresses_of_this_process:
            write_entry(self.entry_name(signature, result.target_context), serialize.dumps(result._reduce()))
