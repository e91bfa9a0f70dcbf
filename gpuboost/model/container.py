"""The file that holds a model: a JSON header and raw arrays, under a checksum. docs/saving.md has the layout."""

import hashlib
import json
import math
import os
import secrets
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.model.forest import TREE_NODE

MAGIC = b"GPUBOOST"
VERSION = 1
PREFIX = struct.Struct("<8sIQ")  # magic, version, header length
DIGEST_BYTES = 32
TYPES = {"node": TREE_NODE} | {name: np.dtype(f"<{name}") for name in ("f8", "f4", "i8", "u4")}


def write(path: str | os.PathLike[str], content: Mapping[str, Any], arrays: Mapping[str, HostArray]) -> None:
    """Write beside the target and rename, so that the path never holds half a file."""
    listed = [
        {"name": name, "type": next(key for key, each in TYPES.items() if each == array.dtype), "shape": array.shape}
        for name, array in arrays.items()
    ]
    header = json.dumps({**content, "arrays": listed}).encode()
    body = b"".join([PREFIX.pack(MAGIC, VERSION, len(header)), header, *(each.tobytes() for each in arrays.values())])
    target = Path(path).resolve()
    partial = target.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with partial.open("xb") as file:
            file.writelines([body, hashlib.sha256(body).digest()])
            file.flush()
            os.fsync(file.fileno())
        if target.is_file():
            partial.chmod(target.stat().st_mode)
        partial.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        partial.unlink(missing_ok=True)


def read(path: str | os.PathLike[str]) -> tuple[dict[str, Any], dict[str, HostArray]]:
    with open(path, "rb") as file:
        prefix = file.read(PREFIX.size)
        if not prefix.startswith(MAGIC):
            raise ValueError("it is not a gpuboost model file")
        data = memoryview(prefix + file.read())
    if len(data) < PREFIX.size + DIGEST_BYTES:
        raise ValueError("it is cut short")
    _, version, length = PREFIX.unpack(prefix)
    if version > VERSION:
        raise ValueError(f"its format {version} is newer than this gpuboost's {VERSION}; upgrade gpuboost")
    body = data[:-DIGEST_BYTES]
    if hashlib.sha256(body).digest() != data[-DIGEST_BYTES:]:
        raise ValueError("its checksum is wrong, so it was cut short or altered")
    content, offset, arrays = json.loads(bytes(body[PREFIX.size :][:length])), PREFIX.size + length, {}
    for entry in content.pop("arrays"):
        dtype, shape = TYPES[entry["type"]], entry["shape"]
        if not all(type(each) is int and each >= 0 for each in shape):
            raise ValueError(f"the array {entry['name']!r} has the shape {shape}")
        size = math.prod(shape) * dtype.itemsize
        arrays[entry["name"]] = np.frombuffer(body[offset : offset + size], dtype).reshape(shape).copy()
        offset += size
    if offset != len(body):
        raise ValueError("its arrays do not fill it")
    return content, arrays
