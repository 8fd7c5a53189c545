"""CUDA arrays, and texture and surface objects.

An array's layout is opaque to a program, and here it is plain rows. An object is a header that every kernel can read.
"""

from __future__ import annotations

import ctypes
import struct
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from warpglass.api.gpu import GPU
from warpglass.cuda.abi import Interface, Pointer, Size, UInt, UnsupportedCall
from warpglass.cuda.runtime.devices import attributes_of
from warpglass.cuda.runtime.state import Runtime
from warpglass.cuda.runtime.structures import ChannelFormat, Resource, Sampling, Triple
from warpglass.engine.memory import Allocation, aligned_zeros
from warpglass.isa.textures import CUBE_FACES, SURFACE, TEXTURE, Addressing, Channel, Header
from warpglass.runtime import pointers
from warpglass.runtime.memory import PITCH_ALIGN, Kind
from warpglass.runtime.status import Status, require
from warpglass.runtime.transfers import Extent, Side

LAYERED, CUBEMAP = 1, 4
_KNOWN_FLAGS = 0xF  # those two, and the promises to use it as a surface or for gathers
_DRIVER_FORMATS = {
    **{1 + power: (Channel.UNSIGNED, 1 << power) for power in range(3)},
    **{8 + power: (Channel.SIGNED, 1 << power) for power in range(3)},
    16: (Channel.FLOAT, 2),
    32: (Channel.FLOAT, 4),
}
# By the flags and the number of axes, the device's attributes that bound the axes.
_LIMITS = {
    (0, 1): (21,),
    (0, 2): (22, 23),
    (0, 3): (24, 25, 26),
    (LAYERED, 2): (42, 43),
    (LAYERED, 3): (27, 28, 29),
    (CUBEMAP, 3): (52, 52, 52),
    (CUBEMAP | LAYERED, 3): (53, 53, 53),
}
ARRAY, MIPMAPS, LINEAR, PITCHED = range(4)  # cudaResourceType
_TABLE_HEADERS = 256
_LINEAR_WIDTH, _PITCH_ALIGNMENT = 69, 51  # attributes
_FLAT, _SOLID, _SAMPLING = struct.Struct("2Q2I"), struct.Struct("3Q3I"), struct.Struct("3iiI20x4f")
_AS_INTEGERS, _UNIT_COORDINATES, _SRGB, _SEAMLESS = 1, 2, 16, 64


class Texel(NamedTuple):
    kind: Channel
    channel_bytes: int
    channels: int

    @property
    def size(self) -> int:
        return self.channel_bytes * self.channels

    @staticmethod
    def of(given: ChannelFormat) -> Texel:
        if given.kind > max(Channel) + 1:
            raise UnsupportedCall(f"cudaChannelFormatKind {given.kind}", "use signed, unsigned or float channels")
        bits, channels = given.bits[0], sum(map(bool, given.bits))
        is_even = channels in (1, 2, 4) and list(given.bits[:channels]) == [bits] * channels
        require(is_even and (given.kind, bits / 8) in _DRIVER_FORMATS.values(), Status.INVALID_CHANNELS)
        return Texel(Channel(given.kind), bits // 8, channels)

    @staticmethod
    def of_driver(format: int, channels: int) -> Texel:
        if format not in _DRIVER_FORMATS:
            raise UnsupportedCall(f"CUarray_format {format:#x}", "use signed, unsigned or float channels")
        require(channels in (1, 2, 4))
        return Texel(*_DRIVER_FORMATS[format], channels)

    @property
    def described(self) -> ChannelFormat:
        return ChannelFormat((8 * self.channel_bytes,) * self.channels, self.kind)

    @property
    def driver_format(self) -> int:
        return next(number for number, each in _DRIVER_FORMATS.items() if each == self[:2])


@dataclass(eq=False)
class Array:
    """An axis that it does not have is 0 in `shape`."""

    address: int
    texel: Texel
    shape: tuple[int, int, int]
    flags: int

    bad_handle = Status.INVALID_HANDLE

    @property
    def extent(self) -> Extent:
        return Extent(self.shape[0] * self.texel.size, self.shape[1] or 1, self.shape[2] or 1)

    def box_at(self, x: int, y: int, z: int, extent: Extent) -> Side:
        """`x` counts bytes."""
        whole = self.extent
        is_inside = all(at + size <= room for at, size, room in zip((x, y, z), extent, whole, strict=True))
        require(is_inside, reason="the box runs past the end of its array")
        return Side(self.address, True, whole.width, whole.height).box_at(x, y, z, extent)


@dataclass(eq=False)
class TextureObject:
    """`given` has the structures that the program described it with."""

    header: Header
    given: tuple[bytes, ...]


class Textures(Interface):
    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime)
        # Each GPU's free headers, oldest first, so that a stale handle is noticed for a while.
        self._free_headers = defaultdict[GPU, list[int]](list)

    def _create_array(self, out: int, texel: Texel, shape: tuple[int, int, int], flags: int) -> None:
        if flags & ~_KNOWN_FLAGS:
            raise UnsupportedCall("a sparse array, or one for graphics")
        self.refuse_in_capture()
        (width, height, depth), sizes, form = shape, [size for size in shape if size], flags & (LAYERED | CUBEMAP)
        limits = [attributes_of(self.gpu.spec)[number] for number in _LIMITS.get((form, len(sizes)), ())]
        is_known = width and limits and bool(depth) == bool(form or len(sizes) == 3)
        require(is_known, reason=f"no array has the shape {shape}")
        require(all(map(int.__le__, sizes, limits)), reason=f"the shape {shape} is over the limits {limits}")
        if flags & CUBEMAP:
            require(width == height and depth % CUBE_FACES == 0 and (flags & LAYERED or depth == CUBE_FACES))
        address = self.memory.allocate(texel.size * width * (height or 1) * (depth or 1))
        self.give(out, Array(address, texel, shape, flags))

    def cudaMalloc3DArray(self, out: Pointer, format: Pointer, extent: Triple, flags: UInt) -> None:
        self._create_array(out, Texel.of(pointers.read(ChannelFormat, format)), (extent.x, extent.y, extent.z), flags)

    def cudaMallocArray(self, out: Pointer, format: Pointer, width: Size, height: Size, flags: UInt) -> None:
        self.cudaMalloc3DArray(out, format, Triple(width, height, 0), flags)

    def cudaFreeArray(self, array: Pointer) -> None:
        if array:
            self.refuse_in_capture()
            self.gpu.free(self.handles.drop(array, Array).address, Kind.DEVICE)

    def cudaGetChannelDesc(self, out: Pointer, array: Array) -> None:
        pointers.write(out, array.texel.described)

    def cudaArrayGetInfo(self, out_format: Pointer, out_extent: Pointer, out_flags: Pointer, array: Array) -> None:
        answers = array.texel.described, Triple(*array.shape), ctypes.c_uint32(array.flags)
        for out, answer in zip((out_format, out_extent, out_flags), answers, strict=True):
            if out:
                pointers.write(out, answer)

    def cuArrayCreate_v2(self, out: Pointer, description: Pointer) -> None:
        width, height, *format = _FLAT.unpack(pointers.read_bytes(description, _FLAT.size))
        self._create_array(out, Texel.of_driver(*format), (width, height, 0), 0)

    def cuArray3DCreate_v2(self, out: Pointer, description: Pointer) -> None:
        width, height, depth, *format, flags = _SOLID.unpack(pointers.read_bytes(description, _SOLID.size))
        self._create_array(out, Texel.of_driver(*format), (width, height, depth), flags)

    def cuArrayGetDescriptor_v2(self, out: Pointer, array: Array) -> None:
        pointers.write(out, _FLAT.pack(*array.shape[:2], array.texel.driver_format, array.texel.channels))

    def cuArray3DGetDescriptor_v2(self, out: Pointer, array: Array) -> None:
        pointers.write(out, _SOLID.pack(*array.shape, array.texel.driver_format, array.texel.channels, array.flags))

    def _header(self, kind: int, address: int, texel: Texel, sizes: tuple[int, ...]) -> Header:
        """`sizes` is the bytes of linear memory, or the width, height and pitch of rows."""
        if kind == MIPMAPS:
            raise UnsupportedCall("a mipmapped texture", "use one array for each level")
        limits, depth, layers = attributes_of(self.gpu.spec), 1, 1
        if kind == ARRAY:
            array = self.get(address, Array)
            address, texel, width, (pitch, height, depth) = array.address, array.texel, array.shape[0], array.extent
            depth, layers = (1, depth) if array.flags & (LAYERED | CUBEMAP) else (depth, 1)
        else:
            width, height, pitch = (sizes[0] // texel.size, 1, sizes[0]) if kind == LINEAR else sizes
            require(address % PITCH_ALIGN == 0, reason=f"a texture's memory must be aligned to {PITCH_ALIGN} bytes")
            require(0 < width <= limits[_LINEAR_WIDTH] and height and pitch >= width * texel.size)
            require(kind == LINEAR or pitch % limits[_PITCH_ALIGNMENT] == 0, reason="the pitch is not aligned")
        size = (height * depth * layers - 1) * pitch + width * texel.size
        require(self.memory.kind_of(address, size) is not Kind.PAGEABLE, reason="the memory is not the GPU's")
        header = Header(0, address, size, width, height, depth, texel.size, pitch, pitch * height, layers)
        header.kind, header.channel_bytes, header.channels = texel
        return header

    def _take_header(self) -> int:
        if len(free := self._free_headers[self.gpu]) < _TABLE_HEADERS // 2:
            made = Allocation.of(aligned_zeros(_TABLE_HEADERS * ctypes.sizeof(Header)), "the texture objects", False)
            self.gpu.device.allocations[made] = made
            free += range(made.start, made.end, ctypes.sizeof(Header))
        return free.pop(0)

    def _create_object(self, out: int, resource: Resource, sampling: Sampling | None, is_drivers: bool = False) -> None:
        """With no sampling, a surface."""
        require(resource.type == ARRAY or (sampling and ARRAY <= resource.type <= PITCHED))
        texel, sizes = Texel(Channel.FLOAT, 4, 1), tuple(resource.rest[1 if is_drivers else 3 :][:3])
        if resource.type >= LINEAR and is_drivers:
            texel = Texel.of_driver(*reversed(divmod(resource.rest[0], 1 << 32)))
        elif resource.type >= LINEAR:
            texel = Texel.of(ChannelFormat.from_buffer_copy(resource.rest))
        header = self._header(resource.type, resource.address, texel, sizes)
        if sampling:
            is_cubemap = resource.type == ARRAY and bool(self.get(resource.address, Array).flags & CUBEMAP)
            header = _sampled(header, resource.type, sampling, is_cubemap, not is_drivers)
        header.magic = TEXTURE if sampling else SURFACE
        pointers.write(address := self._take_header(), header)
        self.handles.place(
            address, TextureObject(Header.from_address(address), (bytes(resource), bytes(sampling or b"")))
        )
        pointers.write_word(out, address)

    def cudaCreateTextureObject(self, out: Pointer, resource: Pointer, sampling: Pointer, view: Pointer) -> None:
        _refuse_view(view)
        self._create_object(out, pointers.read(Resource, resource), pointers.read(Sampling, sampling))

    def cuTexObjectCreate(self, out: Pointer, resource: Pointer, description: Pointer, view: Pointer) -> None:
        _refuse_view(view)
        x, y, z, is_linear, flags, *border = _SAMPLING.unpack(pointers.read_bytes(description, _SAMPLING.size))
        values = not flags & _AS_INTEGERS, flags & _SRGB, tuple(border), flags & _UNIT_COORDINATES
        sampling = Sampling((x, y, z), is_linear, *values, is_seamless=flags & _SEAMLESS)
        self._create_object(out, pointers.read(Resource, resource), sampling, is_drivers=True)

    def cudaCreateSurfaceObject(self, out: Pointer, resource: Pointer) -> None:
        self._create_object(out, pointers.read(Resource, resource), None)

    def cudaDestroyTextureObject(self, handle: Pointer) -> None:
        if handle:
            self.scheduler.finish_all()
            self.handles.drop(handle, TextureObject).header.magic = 0
            self._free_headers[self.gpu].append(handle)

    def cudaGetTextureObjectResourceDesc(self, out: Pointer, texture: TextureObject) -> None:
        pointers.write(out, texture.given[0])

    def cudaGetTextureObjectTextureDesc(self, out: Pointer, texture: TextureObject) -> None:
        pointers.write(out, texture.given[1])

    cudaDestroySurfaceObject = cudaDestroyTextureObject
    cudaGetSurfaceObjectResourceDesc = cudaGetTextureObjectResourceDesc


def _refuse_view(view: int) -> None:
    if view:
        raise UnsupportedCall("a texture's resource view", "pass NULL, and give the array the format that you read")


def _border(header: Header, colour: list[float]) -> bytes:
    """As a texel, rounded toward zero."""
    values: np.ndarray = np.array(colour[: header.channels], np.float32)
    dtype = np.dtype(f"{'iuf'[header.kind]}{header.channel_bytes}")
    if header.has_unit_values:
        values = np.clip(values, -(header.kind == Channel.SIGNED), 1).astype(np.float64) * np.iinfo(dtype).max
    elif dtype == np.float16:
        values = (values.view(np.uint32) >> 13 << 13).view(np.float32)
    elif header.kind != Channel.FLOAT:
        values = values.view(np.int32)
    return values.astype(dtype).tobytes().ljust(16, b"\0")


def _sampled(header: Header, kind: int, sampling: Sampling, is_cubemap: bool, may_refuse: bool) -> Header:
    """Linear memory is neither filtered nor wrapped. The driver ignores a wish for unit values that cannot be met."""
    if sampling.is_srgb:
        raise UnsupportedCall("an sRGB texture", "convert the colours in the kernel")
    if is_cubemap and sampling.is_seamless and sampling.is_linear:
        raise UnsupportedCall("a seamless cubemap", "filter within each face")
    is_narrow = header.kind != Channel.FLOAT and header.channel_bytes < 4
    can_be_unit = is_narrow or header.kind == Channel.FLOAT
    require(can_be_unit or not (may_refuse and sampling.has_unit_values), Status.INVALID_NORM)
    header.has_unit_values = is_narrow and bool(sampling.has_unit_values)
    header.is_linear = kind != LINEAR and bool(sampling.is_linear)
    require(not header.is_linear or header.kind == Channel.FLOAT or header.has_unit_values, Status.INVALID_FILTER)
    header.has_unit_coordinates = is_cubemap or (kind != LINEAR and bool(sampling.has_unit_coordinates))
    for axis, mode in enumerate(sampling.modes):
        require(0 <= mode <= max(Addressing))
        usual = mode if header.has_unit_coordinates or mode == Addressing.BORDER else Addressing.CLAMP
        setattr(header, f"mode{axis}", Addressing.BORDER if kind == LINEAR else usual)
    if kind != LINEAR:
        header.border = type(header.border).from_buffer_copy(_border(header, list(sampling.border)))
    return header
