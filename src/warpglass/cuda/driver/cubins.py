"""The PTX behind the code that a program gives the driver.

Warpglass cannot run a cubin, but it sees the ones that nvcc, NVRTC and nvJitLink make, and keeps the PTX of each. That
goes into the cache too, since Numba and cuda.core may store a cubin and load it in a later run.
"""

from __future__ import annotations

import hashlib
import re
import struct
from collections.abc import Callable

from warpglass.errors import LoadError, located
from warpglass.files import cache
from warpglass.hardware.spec import GpuSpec
from warpglass.ptx import text
from warpglass.ptx.options import with_options
from warpglass.runtime import pointers
from warpglass.toolchain import fatbin

_ELF_HEADER = struct.Struct("<32xQQ6xHHHH2x")
_WRAPPER = struct.Struct("<4s4xQ")
_WRAPPER_MAGIC = b"\xb1\x43\x62\x46"
_PTXAS_COMMAND = re.compile(rb"(?<=\0)-[ -~]*(?<=-)arch sm_[ -~]*")  # in the note on the tools that made a cubin
_MAX_IMAGE_BYTES = 1 << 31
_MAX_NAMED_KERNELS = 3

# The part of libcudadevrt that Numba's `grid.sync()` calls. NVIDIA's own has PTX for the newest GPUs only.
# A cooperative launch has a workspace, whose address is in two environment registers. Each block takes a ticket there,
# and waits until the tickets of its whole round are out.
_DEVICE_RUNTIME = """
.version 7.0
.target sm_70
.address_size 64

.weak .func (.param .b64 handle) cudaCGGetIntrinsicHandle(.param .b32 scope) {
    .reg .b32 high, low;
    .reg .b64 workspace;
    mov.b32 high, %envreg1;
    mov.b32 low, %envreg2;
    mov.b64 workspace, {low, high};
    st.param.b64 [handle], workspace;
    ret;
}

.weak .func (.param .b32 status) cudaCGSynchronize(.param .b64 handle, .param .b32 flags) {
    .reg .pred p;
    .reg .b32 x, y, z, blocks, ticket, goal;
    .reg .b64 workspace;
    barrier.sync 0;
    mov.b32 x, %tid.x;
    mov.b32 y, %tid.y;
    mov.b32 z, %tid.z;
    or.b32 x, x, y;
    or.b32 x, x, z;
    setp.ne.u32 p, x, 0;
    @p bra done;
    mov.b32 x, %nctaid.x;
    mov.b32 y, %nctaid.y;
    mov.b32 z, %nctaid.z;
    mul.lo.u32 blocks, x, y;
    mul.lo.u32 blocks, blocks, z;
    ld.param.b64 workspace, [handle];
    atom.release.gpu.global.add.u32 ticket, [workspace+8], 1;
    div.u32 goal, ticket, blocks;
    mad.lo.u32 goal, goal, blocks, blocks;
wait:
    ld.acquire.gpu.global.u32 ticket, [workspace+8];
    setp.lt.u32 p, ticket, goal;
    @p bra wait;
done:
    barrier.sync 0;
    st.param.b32 [status], 0;
    ret;
}
"""

_makers: dict[str, Callable[[], str]] = {}


class NoKernelImage(LoadError):
    """Sound code, but none of it for this GPU, or none that Warpglass runs."""


def remember(cubin: bytes, make_ptx: Callable[[], str]) -> None:
    """`make_ptx` is called only if the cubin is loaded."""
    _makers[_key(cubin)] = make_ptx


def image_at(address: int) -> bytes:
    """The driver is given no size: each format tells its own."""
    magic = pointers.read_bytes(address, len(text.FATBIN_MAGIC))
    if magic == _WRAPPER_MAGIC:
        address, magic = _WRAPPER.unpack(pointers.read_bytes(address, _WRAPPER.size))[1], text.FATBIN_MAGIC
    if magic == text.FATBIN_MAGIC:
        size = fatbin.fatbin_size(pointers.read_bytes(address, fatbin.HEADER_BYTES))
    elif magic == text.ELF_MAGIC:
        size = _elf_size(pointers.read_bytes(address, _ELF_HEADER.size))
    else:
        return pointers.read_text(address).encode()
    if size > _MAX_IMAGE_BYTES:
        raise LoadError(f"an image's header gives {size:,} bytes, so it is damaged; copy or build it again")
    return pointers.read_bytes(address, size)


def ptx_modules(image: bytes, name: str, spec: GpuSpec) -> list[str]:
    """One for each translation unit of PTX, a cubin, a fat binary, an object or a static library."""
    if name.endswith("libcudadevrt.a"):
        return [_DEVICE_RUNTIME]
    if not image.startswith(fatbin.MAGICS):
        return [text.decode(image, name)]
    return [_ptx_of(unit, spec) for unit in fatbin.find_units(image, name)]


def _ptx_of(unit: fatbin.Unit, spec: GpuSpec) -> str:
    with located(unit.name):
        if image := fatbin.best_image(unit.images, spec, "ptx"):
            return image.ptx(str(image))
        cubin = fatbin.best_image(unit.images, spec, "cubin")
        if cubin and (ptx := _recall(cubin.unpack())):
            return ptx
    more = ", ..." * (len(unit.kernels) > _MAX_NAMED_KERNELS)
    kernels = f" (with {', '.join(unit.kernels[:_MAX_NAMED_KERNELS])}{more})" if unit.kernels else ""
    hint = ", or compile it in this program, or clear the cache that it came from" if cubin else ""
    raise NoKernelImage(f"{unit.name}{kernels}: {fatbin.why_no_ptx(unit.images, spec)}{hint}")


def _recall(cubin: bytes) -> str | None:
    key = _key(cubin)
    if key not in _makers:
        stored = cache.read("cubin", key)
        return stored.decode() if stored else None
    return store(cubin, _makers[key]())


def store(cubin: bytes, ptx: str) -> str:
    """For any later process. Gives the PTX with the options that the cubin was assembled with."""
    ptx = with_options(ptx, map(bytes.decode, _PTXAS_COMMAND.findall(cubin)[:1]))
    cache.write("cubin", _key(cubin), ptx.encode())
    return ptx


def _elf_size(header: bytes) -> int:
    """A cubin ends with its table of segments or of sections."""
    segments, sections, segment_bytes, segment_count, section_bytes, section_count = _ELF_HEADER.unpack_from(header)
    return int(max(segments + segment_bytes * segment_count, sections + section_bytes * section_count))


def _key(cubin: bytes) -> str:
    return hashlib.blake2b(cubin[: _elf_size(cubin)], digest_size=16).hexdigest()
