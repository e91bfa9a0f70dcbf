"""Writing a file so that its path never holds half of it, and nothing is left beside it if the process is killed.

The bytes go to a partial file in the same folder, which is then renamed. On Linux that file has no name until it is
complete, so it dies with the process. Any partial file that a killed process does leave goes with the next write to
the same path.
"""

import hashlib
import os
import secrets
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

Part = bytes | memoryview  # A file's bytes come in parts, so that large arrays need not be copied into one.


def write_whole(path: str | os.PathLike[str], *parts: Part) -> None:
    target = Path(path).resolve()
    # The target's own name may be too long to add to.
    prefix = "." + hashlib.sha256(os.fsencode(target.name)).hexdigest()[:16]
    try:
        is_written = False
        while not is_written:
            is_written = replace_through(target.with_name(f"{prefix}.{secrets.token_hex(8)}.partial"), target, parts)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    for left_over in target.parent.glob(f"{prefix}.*.partial"):
        with suppress(OSError):
            left_over.unlink()


def replace_through(partial: Path, target: Path, parts: Sequence[Part]) -> bool:
    """Return False if another writer of the target has finished meanwhile, and took the partial file for left over."""
    try:
        if not write_unnamed(partial, parts):
            with partial.open("xb") as file:
                write_to_disk(file, parts)
        try:
            if target.is_file():
                partial.chmod(target.stat().st_mode)
            partial.replace(target)
        except FileNotFoundError:
            if partial.exists():
                raise
            return False
        return True
    finally:
        partial.unlink(missing_ok=True)


def write_unnamed(path: Path, parts: Sequence[Part]) -> bool:
    """Write a file and only then give it its name. Return False if the system or the file system cannot."""
    if not hasattr(os, "O_TMPFILE"):
        return False
    try:
        descriptor = os.open(path.parent, os.O_TMPFILE | os.O_WRONLY, 0o666)
    except OSError:
        return False
    with open(descriptor, "wb") as file:
        write_to_disk(file, parts)
        try:
            # The source's path is absolute, but only with some `src_dir_fd` does Python follow its link.
            os.link(f"/proc/self/fd/{descriptor}", path, src_dir_fd=descriptor)
        except OSError:
            return False
    return True


def write_to_disk(file: BinaryIO, parts: Sequence[Part]) -> None:
    file.writelines(parts)
    file.flush()
    os.fsync(file.fileno())
