"""The GPU code in a file, and the image of it that a GPU takes.

The file is a fat binary, a cubin, PTX, or a program, object or library that embeds them.
"""

from __future__ import annotations

import contextlib
import io
import mmap
import os
import re
import struct
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from warpglass.errors import LoadError, located
from warpglass.hardware.spec import GpuSpec, dotted_capability
from warpglass.hardware.targets import Target
from warpglass.ptx import limits, text
from warpglass.ptx.options import with_options
from warpglass.ptx.text import ARCHIVE_MAGIC, ELF_MAGIC, FATBIN_MAGIC, is_cubin

MAGICS = (FATBIN_MAGIC, ELF_MAGIC, ARCHIVE_MAGIC)
HEADER_BYTES = 16

_HEADER = struct.Struct("<4sHHQ")
_ENTRY = struct.Struct("<H2xIQIIHHI8xQ8xQ")
_OPTIONS = struct.Struct("<II")  # their place in the header, and their length
_KINDS = {1: "ptx", 2: "cubin", 8: "lto"}
_VIRTUAL_KINDS = {"ptx": "PTX", "lto": "LTO IR"}
_COMPRESSIONS = {0x8000: "zstd", 0x2000: "lz4", 0x1000: "zlib"}
_SUFFIXES = {0x100000: "a", 0x200000: "f"}
_MAX_IMAGES = 4096
_MAX_LZ4_RATIO = 255  # the format can do no better
_SPECIFICITY = ("", "f", "a")

_FATBIN_SECTIONS = {".nv_fatbin": False, "__nv_relfatbin": True}  # and whether their code is relocatable
_PARAMETER_BANK = ".nv.constant0."  # a cubin has one such section for each kernel
_MEMBER_HEADER_BYTES = 60
_MAX_EXPANSION = 200  # real libraries unpack to about ten times their size
_COMMENT = re.compile(r"//[^\n]*")
_KERNEL = re.compile(r"\.entry\s+([\w$%]+)")
_PTX_HEADER = re.compile(r"\.version\s+(\d{1,3})\.(\d{1,3})\s+\.target\s+(\w+)")
_NOT_PADDING = re.compile(rb"[^\0]")

OUTCOMES = ("cubin", "jit", "no-kernel-image")  # from best to worst


@dataclass(frozen=True)
class Image:
    """Code for one target. `kind` is `ptx`, `cubin`, `lto` or `other`, and `size` its bytes once unpacked."""

    kind: str
    target: Target
    version: tuple[int, int]
    size: int
    stored: bytes | memoryview = field(repr=False)
    compression: str | None = None
    options: str = ""  # that the driver gives ptxas

    def __str__(self) -> str:
        if self.kind == "cubin":
            return f"a cubin for {self.target}"
        return f"{_VIRTUAL_KINDS.get(self.kind, 'an unknown image')} for {self.target.virtual_name}"

    def runs_on(self, spec: GpuSpec) -> bool:
        return self.kind in ("ptx", "cubin") and self.target.runs_on(spec, cubin=self.kind == "cubin")

    def ptx(self, name: str) -> str:
        return with_options(text.decode(self.unpack(), name), [self.options])

    def unpack(self) -> bytes:
        if self.size > limits.FILE_BYTES:
            raise LoadError(
                f"{self} claims {self.size:,} bytes, over the limit of {limits.in_units(limits.FILE_BYTES)}; "
                "rebuild the file, in smaller modules if it is really that large"
            )
        if self.compression is None:
            return bytes(self.stored)
        if self.compression == "zlib":
            raise LoadError(f"{self} is packed in a way that only old toolkits use; rebuild it with CUDA 12 or later")
        data = _decompress(self.stored, self.compression, self.size)
        if data is None or len(data) != self.size:
            raise _damaged(f"{self} does not unpack to the {self.size:,} bytes that its header gives")
        return data


def fatbin_size(header: bytes | memoryview) -> int:
    """The bytes of the whole fat binary that begins with these `HEADER_BYTES`."""
    if bytes(header[: len(FATBIN_MAGIC)]) != FATBIN_MAGIC:
        raise LoadError("this is not a fat binary; build one with `nvcc -fatbin`")
    if len(header) < HEADER_BYTES:
        raise _damaged("it ends within its header")
    _, version, header_bytes, body_bytes = _HEADER.unpack_from(header)
    if version != 1 or header_bytes != HEADER_BYTES:
        raise _damaged(f"its header has version {version} and {header_bytes} bytes, not version 1 and {HEADER_BYTES}")
    return int(header_bytes + body_bytes)


def read_images(data: bytes | memoryview) -> list[Image]:
    """The images of the fat binary at the start of `data`. Nothing is unpacked until it is asked for."""
    end = fatbin_size(data)
    if end > len(data):
        raise _damaged(f"its header gives {end:,} bytes, and there are {len(data):,}")
    rest = memoryview(data)[HEADER_BYTES:end]
    images: list[Image] = []
    while rest:
        if len(images) == _MAX_IMAGES:
            raise _damaged(f"it has more than {_MAX_IMAGES:,} images")
        image, length = _read_entry(rest, len(images) + 1)
        images.append(image)
        rest = rest[length:]
    return images


def best_image(images: Iterable[Image], spec: GpuSpec, kind: str) -> Image | None:
    """Of the images of one kind that the GPU could run, the newest, and of those the most specific."""
    usable = [image for image in images if image.kind == kind and image.runs_on(spec)]
    return max(usable, key=lambda i: (i.target.capability, _SPECIFICITY.index(i.target.suffix)), default=None)


def require_ptx(images: Sequence[Image], spec: GpuSpec) -> Image:
    """The image that Warpglass runs, which is always PTX."""
    if image := best_image(images, spec, "ptx"):
        return image
    raise LoadError(why_no_ptx(images, spec))


def why_no_ptx(images: Sequence[Image], spec: GpuSpec) -> str:
    """What to tell someone whose images hold no PTX for the GPU."""
    held = ", ".join(dict.fromkeys(map(str, images))) or "no images"
    if cubin := best_image(images, spec, "cubin"):
        cause = f"a real {spec.name} would load {cubin}, but Warpglass runs PTX, and there is none for it"
    else:
        capability = dotted_capability(spec.capability)
        cause = f"no kernel image is available for {spec.name} (compute capability {capability})"
    return f"{cause}: it holds {held}. Rebuild with {_rebuild_option(cubin, spec)}"


def _rebuild_option(cubin: Image | None, spec: GpuSpec) -> str:
    """nvcc's option that adds PTX for the GPU: that of the cubin which it would load, if there is one."""
    virtual = (cubin.target if cubin else Target.best_for(spec)).virtual_name
    return f"-gencode arch={virtual},code={virtual}"


def _read_entry(data: memoryview, number: int) -> tuple[Image, int]:
    if len(data) < _ENTRY.size:
        raise _damaged(f"it ends within the header of image {number}")
    kind, header_bytes, padded, packed, options_at, minor, major, capability, flags, unpacked = _ENTRY.unpack_from(data)
    if header_bytes < _ENTRY.size or header_bytes + padded > len(data):
        raise _damaged(f"image {number} gives {header_bytes:,} + {padded:,} bytes, and there are {len(data):,}")
    compression = next((name for flag, name in _COMPRESSIONS.items() if flags & flag), None)
    if compression and packed > padded:
        raise _damaged(f"image {number} gives {packed:,} packed bytes in a space of {padded:,}")
    target = Target(capability, next((suffix for flag, suffix in _SUFFIXES.items() if flags & flag), ""))
    stored = data[header_bytes : header_bytes + (packed if compression else padded)]
    size = unpacked if compression else padded
    header, options = data[:header_bytes], ""
    if 0 < options_at <= header_bytes - _OPTIONS.size:
        start, length = _OPTIONS.unpack_from(header, options_at)
        options = bytes(header[start : start + length]).decode("latin-1")
    image = Image(_KINDS.get(kind, "other"), target, (major, minor), size, stored, compression, options)
    return image, header_bytes + padded


def _damaged(cause: str) -> LoadError:
    return LoadError(f"the fat binary is truncated or damaged: {cause}; copy or build the file again")


def _decompress(data: bytes | memoryview, compression: str, size: int) -> bytes | None:
    import lz4.block
    import zstandard

    with contextlib.suppress(zstandard.ZstdError, lz4.block.LZ4BlockError, ValueError):
        if compression == "zstd":
            # As a stream, so that neither the frame's own size field nor its contents decide how much is made.
            return zstandard.ZstdDecompressor().stream_reader(bytes(data)).read(size + 1)
        if size <= len(data) * _MAX_LZ4_RATIO:
            return bytes(lz4.block.decompress(data, uncompressed_size=size))
    return None


@dataclass(frozen=True)
class Unit:
    """The images of one translation unit. A relocatable unit, from `nvcc -rdc`, may use the symbols of others."""

    name: str
    images: list[Image]
    relocatable: bool = False

    @cached_property
    def kernels(self) -> list[str]:
        """Their symbols, as the newest image has them."""
        readable = [image for image in self.images if image.kind in ("ptx", "cubin")]
        if not readable:
            return []
        image = max(readable, key=lambda image: (image.target.capability, image.kind))
        with located(self.name):
            data = image.unpack()
            if image.kind == "ptx":
                return entries(data.decode("latin-1"))
            return [name.removeprefix(_PARAMETER_BANK) for name in _elf(data)[1] if name.startswith(_PARAMETER_BANK)]

    @property
    def is_device_runtime(self) -> bool:
        return self.relocatable and any("_cuda_device_runtime_cu_" in kernel for kernel in self.kernels[:1])


def entries(ptx: str) -> list[str]:
    """The symbols of a module's kernels, without the cost of parsing it."""
    return list(dict.fromkeys(_KERNEL.findall(_COMMENT.sub("", ptx))))


def is_binary(path: str | os.PathLike[str]) -> bool:
    """Whether this is one of the binary files that `read_units` knows. Reading it as text reports any other trouble."""
    if os.path.isfile(path):
        with contextlib.suppress(OSError), open(path, "rb") as file:
            return file.read(len(ARCHIVE_MAGIC)).startswith(MAGICS)
    return False


def read_units(path: str | os.PathLike[str]) -> list[Unit]:
    """The file is mapped, not read: a library can take gigabytes, of which little is wanted."""
    name = os.fspath(path)
    if not is_binary(path):
        source = text.read(path)
        with located(name):
            return [Unit(name, [_ptx_image(source)])]
    with open(path, "rb") as file:
        return find_units(memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)), name)


def find_units(data: bytes | memoryview, name: str) -> list[Unit]:
    """NVIDIA's device runtime is left out, since the engine answers for it."""
    found = list(_units(memoryview(data), name))
    if not found:
        raise LoadError(f"{name}: there is no GPU code in this file; name one that nvcc built from CUDA sources")
    claimed = sum(image.size for unit in found for image in unit.images)
    if claimed > limits.FILE_BYTES + _MAX_EXPANSION * len(data):
        raise LoadError(
            f"{name}: its {len(data):,} bytes claim to unpack to {claimed:,}, as no compiler's output does; "
            "copy or build the file again"
        )
    return [unit for unit in found if not unit.is_device_runtime] or found


def _units(data: memoryview, name: str) -> Iterator[Unit]:
    if data[: len(ARCHIVE_MAGIC)] == ARCHIVE_MAGIC:
        for member, content in _members(data, name):
            if content[:4] == ELF_MAGIC:
                yield from _units(content, f"{name}({member})")
        return
    with located(name):
        if is_cubin(data):
            groups = [([_cubin_image(data)], False)]
        elif data[:4] == ELF_MAGIC:
            sections = _elf(data)[1]
            parts = [(sections.get(part, data[:0]), relocatable) for part, relocatable in _FATBIN_SECTIONS.items()]
            groups = [(images, relocatable) for part, relocatable in parts for images in _fatbins(part)]
        else:
            groups = [(images, False) for images in _fatbins(data)]
    for number, (images, relocatable) in enumerate(groups, 1):
        yield Unit(f"{name}#{number}" if len(groups) > 1 else name, images, relocatable)


def _fatbins(data: memoryview) -> Iterator[list[Image]]:
    """A linker lays them end to end, with zeros between."""
    offset = 0
    while start := _NOT_PADDING.search(data, offset):
        rest = data[start.start() :]
        yield read_images(rest)
        offset = start.start() + fatbin_size(rest)


def _members(data: memoryview, name: str) -> Iterator[tuple[str, memoryview]]:
    """The files in a static library, in the format of GNU's `ar`."""
    offset, long_names = len(ARCHIVE_MAGIC), memoryview(b"")
    while offset < len(data):
        start = offset + _MEMBER_HEADER_BYTES
        header = bytes(data[offset:start])
        label, size = header[:16].rstrip(), header[48:58].strip()
        if not (header[58:] == b"`\n" and size.isdigit() and start + int(size) <= len(data)):
            raise LoadError(f"{name}: the static library is truncated or damaged at byte {offset:,}; build it again")
        content = data[start : start + int(size)]
        if label == b"//":
            long_names = content
        elif label[:1] == b"/" and label[1:].isdigit():
            label = bytes(long_names[int(label[1:]) :][:255]).partition(b"\n")[0]
        yield label.removesuffix(b"/").decode(errors="replace"), content
        offset = start + len(content) + len(content) % 2


class _Reader(io.RawIOBase):
    """A file over memory which, unlike `BytesIO`, makes no copy."""

    def __init__(self, data: bytes | memoryview) -> None:
        self._data, self._position = data, 0

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, len(self._data))[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        content = bytes(self._data[self._position : None if size < 0 else self._position + size])
        self._position += len(content)
        return content


def _elf(data: bytes | memoryview) -> tuple[Any, dict[str, memoryview]]:
    """The header, and the content of each section by its name."""
    from elftools.common.exceptions import ELFError
    from elftools.elf.elffile import ELFFile

    sections = {}
    try:
        elf = ELFFile(_Reader(data))  # type: ignore[arg-type]
        for section in elf.iter_sections():
            start, size = section["sh_offset"], section["sh_size"]
            sections[section.name] = memoryview(data)[start : start + size]
            if section["sh_type"] == "SHT_PROGBITS" and start + size > len(data):
                raise ELFError("a section runs past the end of the file")
    # pyelftools lets many kinds of error through when the fields of a file disagree.
    except (ELFError, ArithmeticError, AssertionError, AttributeError, LookupError, RecursionError, ValueError):
        raise LoadError("the ELF file is truncated or damaged; copy or build it again") from None
    return elf.header, sections


def _cubin_image(data: memoryview) -> Image:
    header, sections = _elf(data)
    flags, version = header["e_flags"], header["e_ident"]["EI_ABIVERSION"]
    if version < 8:
        target = Target(flags & 0xFF, "a" if flags & 0x800 else "")
    else:
        # From this version on, the only place that all toolkits put the suffix is their record of ptxas's options.
        option = re.search(rb"-arch sm_\d+([af])", sections.get(".note.nv.tkinfo", b""))
        target = Target(flags >> 8 & 0xFF, option[1].decode() if option else "a" if flags & 0x8 else "")
    return Image("cubin", target, (1, version), len(data), data)


def _ptx_image(source: str) -> Image:
    header = _PTX_HEADER.search(_COMMENT.sub("", source))
    if not header:
        raise LoadError("this text has no .version and .target, so it is not PTX; compile it with nvcc first")
    data = source.encode()
    return Image("ptx", Target.parse(header[3]), (int(header[1]), int(header[2])), len(data), data)


@dataclass(frozen=True)
class Verdict:
    """`image` is the driver's choice, and `ptx` is Warpglass's. `rebuild` is nvcc's option where there is no PTX."""

    unit: Unit
    outcome: str
    image: Image | None
    reason: str
    ptx: Image | None
    rebuild: str | None


def verdicts(units: Sequence[Unit], spec: GpuSpec) -> list[Verdict]:
    """One for each unit that matters.

    The device linker adds a unit of cubins alone. It has no kernels, or those of the relocatable units, whose PTX the
    driver links when no cubin fits.
    """
    linkable = {kernel for unit in units if unit.relocatable for kernel in unit.kernels}
    deciding = [unit for unit in units if (unit.kernels if unit.relocatable else set(unit.kernels) - linkable)]
    return [_verdict(unit, spec) for unit in deciding or units]


def worst(found: Sequence[Verdict]) -> Verdict:
    return max(found, key=lambda verdict: OUTCOMES.index(verdict.outcome))


def _verdict(unit: Unit, spec: GpuSpec) -> Verdict:
    cubin, ptx = (best_image(unit.images, spec, kind) for kind in ("cubin", "ptx"))
    rebuild = None if ptx else _rebuild_option(cubin, spec)
    if cubin:
        return Verdict(unit, "cubin", cubin, f"{cubin} fits", ptx, rebuild)
    if ptx:
        return Verdict(unit, "jit", ptx, f"{_why_no(unit, spec, 'cubin')}, so the driver compiles {ptx}", ptx, rebuild)
    reason = f"{_why_no(unit, spec, 'cubin')}; {_why_no(unit, spec, 'ptx')}"
    return Verdict(unit, "no-kernel-image", None, reason, ptx, rebuild)


def _why_no(unit: Unit, spec: GpuSpec, kind: str) -> str:
    """In terms of the image that comes nearest."""
    images = [image for image in unit.images if image.kind == kind]
    if not images:
        return f"there is no {'PTX' if kind == 'ptx' else kind}"
    nearest = min(images, key=lambda image: (abs(image.target.capability - spec.capability), image.target.suffix))
    return f"{nearest} {_reach(nearest)}"


def _reach(image: Image) -> str:
    major, minor = divmod(image.target.capability, 10)
    if image.target.suffix == "a":
        return f"runs on {major}.{minor} alone"
    if image.target.suffix == "f" or image.kind == "cubin":
        return f"runs on {major}.x from {major}.{minor} on"
    return f"needs {major}.{minor} or later"
