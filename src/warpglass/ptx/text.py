"""The text of PTX or CUDA source, and what to do with the binary files that are mistaken for it."""

from __future__ import annotations

import os

from warpglass.errors import LoadError
from warpglass.files import text
from warpglass.ptx import limits

_WANTED = "a file of PTX or CUDA source"
_EXTRACT = "gpu.load and `warpglass inspect` take such a file by its path"
_COMPILE = "compile the source with `nvcc -ptx`, or load the .cu file"
FATBIN_MAGIC, ELF_MAGIC, ARCHIVE_MAGIC = b"\x50\xed\x55\xba", b"\x7fELF", b"!<arch>\n"
_BINARIES = {
    FATBIN_MAGIC: ("a fat binary", _EXTRACT),
    ELF_MAGIC: ("a compiled program or library", _EXTRACT),
    ARCHIVE_MAGIC: ("a static library", _EXTRACT),
    b"BC\xc0\xde": ("LLVM bitcode", "compile it to PTX with `llc -march=nvptx64`"),
    b"\x1f\x8b": ("a gzip archive", "unpack it first"),
    b"PK\x03\x04": ("a zip archive", "unpack it first"),
}
_EM_CUDA = (190).to_bytes(2, "little")


def read(path: str | os.PathLike[str]) -> str:
    return decode(text.read_bytes(path, limits.FILE_BYTES, _WANTED), os.fspath(path))


def decode(data: bytes, name: str) -> str:
    """The text in `data`, with `\\n` at the end of its lines. `name` is what messages call it."""
    check_size(len(data), name)
    _refuse_known_binary(data, name)
    code = text.decode(data, name, _WANTED)
    if not code or code.isspace():
        raise LoadError(f"{name}: the file is empty; check the step that wrote it")
    return code


def check_size(size: int, name: str) -> None:
    if size > limits.FILE_BYTES:
        limit = limits.in_units(limits.FILE_BYTES)
        raise LoadError(f"{name}: {size:,} bytes is over the limit of {limit}; split it into smaller modules")


def is_cubin(data: bytes | memoryview) -> bool:
    return data[:4] == ELF_MAGIC and data[18:20] == _EM_CUDA


def _refuse_known_binary(data: bytes, name: str) -> None:
    if is_cubin(data):
        raise LoadError(f"{name}: this is a cubin, which holds machine code and no PTX; {_COMPILE}")
    for magic, (kind, mend) in _BINARIES.items():
        if data.startswith(magic):
            raise LoadError(f"{name}: this is {kind}, not PTX text; {mend}")
