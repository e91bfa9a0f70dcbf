"""Compiling C with the host's compiler. Libraries are kept under the hash of all that went into them."""

import hashlib
import os
import subprocess
from pathlib import Path

PACKAGE = Path(__file__).parent
NATIVE = PACKAGE / "native"
CACHE = Path(os.environ.get("STANDIN_CACHE", PACKAGE.parents[1] / "build" / "standin"))

FLAGS = [
    "-O1",
    "-pipe",
    "-shared",
    "-fPIC",
    "-ffp-contract=off",  # Only an `fma` in the PTX may fuse.
    "-fno-math-errno",
    "-fwrapv",  # Signed integers wrap around in PTX.
    "-fno-strict-aliasing",
    "-U_FORTIFY_SOURCE",  # It forbids a jump out of a fiber.
    "-fcf-protection=none",  # It forbids switching stacks.
    "-fno-semantic-interposition",
    "-Wno-overflow",  # Literals have 64 bits, whatever they are used for.
    "-Werror=implicit-function-declaration",
    f"-I{NATIVE}",
]

_SOURCES = sorted([*NATIVE.glob("*.[ch]"), *PACKAGE.glob("ptx/*.py"), Path(__file__)])
_SOURCES_DIGEST = hashlib.sha256(b"".join(path.read_bytes() for path in _SOURCES)).digest()


def build_library(text, translate=str, flags=()):
    """The path of a shared library that is compiled from `translate(text)`."""
    digest = hashlib.sha256(_SOURCES_DIGEST + repr([text, flags]).encode()).hexdigest()
    path = CACHE / f"{digest[:24]}.so"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        # Another test process may be building the same library.
        unfinished = path.with_suffix(f".{os.getpid()}")
        command = ["gcc", *FLAGS, *flags, "-xc", "-", "-o", unfinished, "-lm"]
        subprocess.run(command, input=translate(text).encode(), check=True)
        unfinished.replace(path)
    return str(path)
