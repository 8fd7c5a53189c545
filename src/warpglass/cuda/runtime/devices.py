"""The devices: their properties, attributes and limits, and what a reset destroys."""

from __future__ import annotations

import ctypes
import hashlib
from collections import defaultdict
from ctypes import c_char, c_int32, c_uint64
from dataclasses import dataclass, field
from typing import Any, ClassVar

from warpglass.api.gpu import GPU
from warpglass.cuda.abi import Device, Int, Interface, Pointer, Size, UInt
from warpglass.cuda.runtime.memory import Allocations
from warpglass.cuda.runtime.state import Runtime
from warpglass.hardware.spec import WARP_SIZE, GpuSpec
from warpglass.runtime import pointers
from warpglass.runtime.memory import PITCH_ALIGN
from warpglass.runtime.status import Status, require
from warpglass.runtime.tasks import Event, Stream

VERSION = 13000

_BUS, _LAST_ATTRIBUTE = 33, 160

_STACK, _HEAP, _PERSISTING_L2 = 0, 2, 6
_LIMITS = {_STACK: 1024, 1: 1 << 20, _HEAP: 8 << 20, 4: 2048, 5: 64, _PERSISTING_L2: 0}
_MAX_STACK_BYTES = 512 << 10
_MAP_HOST = 8
_FOUR_BYTE_BANKS = 1

# After the name and the identifiers, cudaDeviceProp is a row of attributes: each one's number and type.
_SIZES = {8, 9, 11, 14, 30, 51, 81, 97, 111}
# The limits of textures and surfaces, in the order of the structure. Every GPU that CUDA 13 supports has these.
_SHAPE_LIMITS = {
    "1D texture, plain and mipmapped": {21: 1 << 17, 77: 1 << 15},
    "2D texture, plain and mipmapped": {22: 1 << 17, 23: 1 << 16, 73: 1 << 15, 74: 1 << 15},
    "pitched texture": {70: 1 << 17, 71: 65000, 72: (1 << 21) - 32},
    "gather": {45: 1 << 15, 46: 1 << 15},
    "3D texture, and its alternative": {24: 1 << 14, 25: 1 << 14, 26: 1 << 14, 47: 8192, 48: 8192, 49: 1 << 15},
    "cubemap texture": {52: 1 << 15},
    "layered textures": {42: 1 << 15, 43: 2048, 27: 1 << 15, 28: 1 << 15, 29: 2048, 53: 1 << 15, 54: 2046},
    "surfaces": {55: 1 << 15, 56: 1 << 17, 57: 1 << 16, 58: 1 << 14, 59: 1 << 14, 60: 1 << 14},
    "layered surfaces": {61: 1 << 15, 62: 2048, 63: 1 << 15, 64: 1 << 15, 65: 2048},
    "cubemap surfaces": {66: 1 << 15, 67: 1 << 15, 68: 2046},
}
_TEXTURES = {number: limit for limits in _SHAPE_LIMITS.values() for number, limit in limits.items()}
_PROPERTIES = (
    *(8, 12, 10, 11, 1, 2, 3, 4, 5, 6, 7, 9, 75, 76, 14, 51, 16, 18, 19, *_TEXTURES),
    *(30, 31, 32, 33, 34, 50, 35, 40, 41, 37, 38, 108, 39, 78, 79, 80, 81, 82, 83, 84, 85, 86, 88, 89, 90, 91, 95),
    *(97, 100, 101, 106, 109, 111, 99, 112, 113, 114, 115, 116, 117, 118, 119, 121, 125, 120, 129, 130, 131, 133),
    *(134, 139, 140, 143),
)


class _Properties(ctypes.Structure):
    _fields_: ClassVar[Any] = (
        *(("name", c_char * 256), ("uuid", ctypes.c_uint8 * 16), ("luid", c_char * 12), ("memory_bytes", c_uint64)),
        *((f"_{index}", c_uint64 if number in _SIZES else c_int32) for index, number in enumerate(_PROPERTIES)),
        ("reserved", c_int32 * 56),
    )


def attributes_of(spec: GpuSpec) -> dict[int, int]:
    """By the numbers of cudaDeviceAttr and CUdevice_attribute. Any other is 0, which says that a feature is absent."""
    sm, block, l2_bytes = spec.sm, spec.block, spec.l2_bytes or 0
    features = {
        "overlaps copies": 15,
        "maps host memory": 19,
        "concurrent kernels": 31,
        "unified addressing": 41,
        "stream priorities": 78,
        "global loads in L1": 79,
        "local loads in L1": 80,
        "managed memory": 83,
        "concurrent managed access": 89,
        "preemption": 90,
        "host pointers for registered memory": 91,
        "cooperative launches": 95,
        "registering host memory": 99,
        "virtual memory": 102,
        "memory pools": 115,
        "pools of host memory": 144,
    }
    figures = {
        "threads of a block": (1, block.max_threads),
        "shared memory of a block": (8, block.default_shared_bytes),
        "constant memory": (9, spec.constant_bytes),
        "warp size": (10, WARP_SIZE),
        "largest pitch": (11, (1 << 31) - 1),
        "registers of a block": (12, block.max_registers),
        "clock in kHz": (13, round(1000 * (spec.clock_mhz or 0))),
        "texture alignment": (14, PITCH_ALIGN),
        "texels of linear memory": (69, 1 << 28),
        "SMs": (16, spec.sms),
        "integrated": (18, spec.is_unified),
        "surface alignment": (30, PITCH_ALIGN),
        "memory clock in kHz": (36, spec.memory_clock_khz),
        "memory bus": (37, spec.memory_bus_bits),
        "L2": (38, l2_bytes),
        "threads of an SM": (39, sm.max_warps * WARP_SIZE),
        "copy engines": (40, 2),
        "texture pitch alignment": (51, 32),
        "major": (75, spec.capability // 10),
        "minor": (76, spec.capability % 10),
        "shared memory of an SM": (81, sm.shared_bytes),
        "registers of an SM": (82, sm.registers),
        "FP32 to FP64": (87, sm.fp32_to_fp64 or 0),
        "shared memory, opted in": (97, block.max_shared_bytes),
        "native atomics with the host": (86, spec.reaches_pageable_memory),
        "pageable memory": (88, spec.reaches_pageable_memory),
        "the host's page tables": (100, spec.reaches_pageable_memory),
        "blocks of an SM": (106, sm.max_blocks),
        "persisting L2": (108, l2_bytes * 5 // 8),
        "access policy window": (109, 128 << 20),
        "reserved shared memory": (111, block.reserved_shared_bytes),
        "clusters": (120, spec.max_cluster_blocks > 1),
        "tensor maps": (127, spec.tma is not None),
        "NUMA node": (131, -1),
        "host NUMA node": (134, -1),
    }
    dimensions = enumerate((*block.max_dims, *spec.max_grid), start=2)
    return dict.fromkeys(features.values(), 1) | dict(figures.values()) | dict(dimensions) | _TEXTURES


def name_of(spec: GpuSpec) -> bytes:
    return spec.title.encode()[:255]


def uuid_of(spec: GpuSpec, slot: int) -> bytes:
    return hashlib.blake2b(spec.name.encode() + b"+" * slot, digest_size=16).digest()


@dataclass
class _Settings:
    limits: dict[int, int] = field(default_factory=_LIMITS.copy)
    flags: int = 0
    cache_preference: int = 0


class Devices(Interface):
    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime)
        self._spec, self._settings = self.gpu.spec, defaultdict[GPU, _Settings](_Settings)

    def _bus(self, device: int) -> int:
        return self.runtime.gpus[device].device.slot

    def _attributes(self, device: int) -> dict[int, int]:
        return attributes_of(self._spec) | {_BUS: self._bus(device)}

    def cudaInitDevice(self, device: Device) -> None:
        """A device is always ready, and holds no spare memory for graphs."""

    def cudaGetDeviceProperties(self, out: Pointer, device: Device) -> None:
        spec, known = self._spec, self._attributes(device)
        values, uuid = (known.get(number, 0) for number in _PROPERTIES), tuple(uuid_of(spec, known[_BUS]))
        pointers.write(out, _Properties(name_of(spec), uuid, b"", spec.memory_bytes, *values))

    def cudaDeviceGetAttribute(self, out: Pointer, number: Int, device: Device) -> None:
        require(0 < number <= _LAST_ATTRIBUTE)
        pointers.write_int(out, self._attributes(device).get(number, 0))

    def cudaGetDeviceCount(self, out: Pointer) -> None:
        pointers.write_int(out, len(self.runtime.gpus))

    def cudaGetDevice(self, out: Pointer) -> None:
        pointers.write_int(out, self.runtime.thread.native.device)

    def cudaSetDevice(self, device: Device) -> None:
        self.runtime.thread.native.device = device

    def cudaRuntimeGetVersion(self, out: Pointer) -> None:
        pointers.write_int(out, VERSION)

    def cudaDeviceGetPCIBusId(self, out: Pointer, length: Int, device: Device) -> None:
        text = b"0000:%02X:00.0" % self._bus(device)
        require(length > len(text))
        pointers.write(out, text + b"\0")

    def cudaDeviceGetByPCIBusId(self, out: Pointer, text: Pointer) -> None:
        address = pointers.read_text(text).upper().removesuffix(".0").removesuffix(":00")
        wanted = address.rpartition(":")[2].lstrip("0")
        buses = [f"{gpu.device.slot:X}".lstrip("0") for gpu in self.runtime.gpus]
        require(wanted in buses, Status.INVALID_DEVICE)
        pointers.write_int(out, buses.index(wanted))

    def cudaSetValidDevices(self, devices: Pointer, count: UInt) -> None:
        for device in pointers.read_words(devices, count, c_int32):
            self.require_device(device)

    def cudaDeviceSynchronize(self) -> None:
        self.gpu.synchronize()

    def cudaSetDeviceFlags(self, flags: UInt) -> None:
        self._settings[self.gpu].flags = flags

    def cudaGetDeviceFlags(self, out: Pointer) -> None:
        pointers.write_int(out, self._settings[self.gpu].flags | _MAP_HOST)

    def cudaDeviceSetCacheConfig(self, preference: UInt) -> None:
        self._settings[self.gpu].cache_preference = preference

    def cudaDeviceGetCacheConfig(self, out: Pointer) -> None:
        pointers.write_int(out, self._settings[self.gpu].cache_preference)

    def cudaDeviceGetSharedMemConfig(self, out: Pointer) -> None:
        pointers.write_int(out, _FOUR_BYTE_BANKS)

    def cudaProfilerStart(self) -> None:
        """No result depends on these."""

    def cudaDeviceGetLimit(self, out: Pointer, limit: Int) -> None:
        require(limit in _LIMITS, Status.UNSUPPORTED_LIMIT)
        pointers.write_word(out, self._settings[self.gpu].limits[limit])

    def cudaDeviceSetLimit(self, limit: Int, value: Size) -> None:
        require(limit in _LIMITS, Status.UNSUPPORTED_LIMIT)
        self.gpu.synchronize()
        device = self.gpu.device
        if limit == _STACK:
            require(value <= _MAX_STACK_BYTES)
            device.stack_bytes = max(device.stack_bytes, value)  # frames here are larger than on a GPU
        elif limit == _HEAP and value != device.heap_bytes:
            require(value <= self.memory.free_bytes, Status.OUT_OF_MEMORY)
            require(device.resize_heap(value), reason="the heap's size is fixed once a kernel has allocated from it")
        self._settings[self.gpu].limits[limit] = value

    def cudaDeviceReset(self) -> None:
        """Allocations from pools outlive it."""
        gpu = self.gpu
        gpu.reset(kept=Allocations.of(self.runtime).pooled)
        if self._settings.pop(gpu, _Settings()).limits[_HEAP] != _LIMITS[_HEAP]:
            gpu.device.resize_heap(_LIMITS[_HEAP])
        for thing in self.handles.all():
            stream = thing.task.stream if isinstance(thing, Event) and thing.task else thing
            if isinstance(stream, Event) or (isinstance(stream, Stream) and stream.device == gpu.device.number):
                self.runtime.host.timers.discard(self.handles.drop(self.handles.of(thing), object))
        for symbol in self.runtime.symbols.values():
            if symbol.binary.gpu is gpu:
                symbol.function = None  # and with it, its attributes
        self.runtime.thread.native.last_error = Status.SUCCESS

    def cuDeviceGet(self, out: Pointer, device: Device) -> None:
        pointers.write_int(out, device)

    def cuDeviceGetName(self, out: Pointer, length: Int, device: Device) -> None:
        require(length > 0)
        pointers.write(out, name_of(self._spec)[: length - 1] + b"\0")

    def cuDeviceGetUuid_v2(self, out: Pointer, device: Device) -> None:
        pointers.write(out, uuid_of(self._spec, self._bus(device)))

    def cuDeviceTotalMem_v2(self, out: Pointer, device: Device) -> None:
        pointers.write_word(out, self._spec.memory_bytes)

    def cuDeviceComputeCapability(self, out_major: Pointer, out_minor: Pointer, device: Device) -> None:
        pointers.write_int(out_major, self._spec.capability // 10)
        pointers.write_int(out_minor, self._spec.capability % 10)

    cudaDeviceGraphMemTrim = cudaInitDevice
    cudaChooseDevice = cudaGetDevice
    cudaDriverGetVersion = cudaRuntimeGetVersion
    cudaProfilerStop = cudaCtxResetPersistingL2Cache = cudaDeviceSetSharedMemConfig = cudaProfilerStart
