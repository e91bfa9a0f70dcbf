"""The layout of model files and checkpoints: a JSON header and raw arrays, under a checksum.

docs/saving.md describes it byte by byte.
"""

import hashlib
import json
import math
import os
import struct
from typing import Any, NamedTuple

import numpy as np

from gpuboost.array_types import HostArray
from gpuboost.model.files import Part, write_whole
from gpuboost.model.forest import TREE_NODE

MAGIC = b"GPUBOOST"
VERSION = 2
PREFIX = struct.Struct("<8sIQ")  # the magic, the version, and the header's length
DIGEST_BYTES = 32
TYPES = {"node": TREE_NODE} | {name: np.dtype(f"<{name}") for name in ("f8", "f4", "i8", "u4")}
TYPE_NAMES = {dtype: name for name, dtype in TYPES.items()}


class Contents(NamedTuple):
    header: dict[str, Any]
    arrays: dict[str, HostArray]
    version: int = VERSION


def encode_in_parts(contents: Contents) -> list[Part]:
    """The arrays are not copied, since the trees of a forest may fill most of the memory."""
    listed = [
        {"name": name, "type": TYPE_NAMES[array.dtype], "shape": array.shape} for name, array in contents.arrays.items()
    ]
    header = json.dumps(contents.header | {"arrays": listed}).encode()
    parts: list[Part] = [PREFIX.pack(MAGIC, contents.version, len(header)), header]
    parts += [array.ravel().view(np.uint8).data for array in contents.arrays.values()]
    checksum = hashlib.sha256()
    for part in parts:
        checksum.update(part)
    return [*parts, checksum.digest()]


def encode(contents: Contents) -> bytes:
    return b"".join(encode_in_parts(contents))


def check_magic(start: bytes) -> None:
    if not start.startswith(MAGIC):
        raise ValueError("it is not a gpuboost model file")


def decode(data: bytes) -> Contents:
    """A ValueError's text says what is wrong with "it", so that the caller can name the file in front."""
    check_magic(data)
    if len(data) < PREFIX.size + DIGEST_BYTES:
        raise ValueError("it is cut short")
    _, version, header_length = PREFIX.unpack_from(data)
    if version > VERSION:
        raise ValueError(f"its format {version} is newer than this gpuboost's {VERSION}; upgrade gpuboost")
    body = memoryview(data)[:-DIGEST_BYTES]
    if hashlib.sha256(body).digest() != data[-DIGEST_BYTES:]:
        raise ValueError("its checksum is wrong, so it was cut short or altered")

    header_end = PREFIX.size + header_length
    header = json.loads(bytes(body[PREFIX.size : header_end]))
    arrays = decode_arrays(header.pop("arrays"), body[header_end:])
    return Contents(header, arrays, version)


def decode_arrays(listed: list[dict[str, Any]], data: memoryview) -> dict[str, HostArray]:
    arrays = {}
    start = 0
    for entry in listed:
        dtype = TYPES[entry["type"]]
        shape = entry["shape"]
        if not all(type(length) is int and length >= 0 for length in shape):
            raise ValueError(f"the array {entry['name']!r} has the shape {shape}")
        stop = start + math.prod(shape) * dtype.itemsize
        arrays[entry["name"]] = np.frombuffer(data[start:stop], dtype).reshape(shape).copy()
        start = stop
    if start != len(data):
        raise ValueError("its arrays do not fill it")
    return arrays


def write(path: str | os.PathLike[str], contents: Contents) -> None:
    write_whole(path, *encode_in_parts(contents))


def read(path: str | os.PathLike[str]) -> Contents:
    with open(path, "rb") as file:
        start = file.read(len(MAGIC))
        check_magic(start)  # A file of another kind may be huge, so it is refused before it is read.
        return decode(start + file.read())
