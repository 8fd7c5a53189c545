"""Allocating memory of every kind: at once, from a pool in a stream's order, or in a graph."""

from __future__ import annotations

import ctypes
from dataclasses import dataclass, field
from functools import partial

from warpglass.cuda.abi import Device, Int, Interface, Pointer, Size, UInt
from warpglass.cuda.runtime.state import Runtime
from warpglass.cuda.runtime.structures import (
    ON_DEVICE,
    AccessDescription,
    AllocationParameters,
    Location,
    PitchedPointer,
    PointerAttributes,
    Triple,
)
from warpglass.engine.native.state import round_up
from warpglass.runtime import pointers
from warpglass.runtime.graphs import GraphAllocation, MemoryNode
from warpglass.runtime.memory import PITCH_ALIGN, Kind, Region
from warpglass.runtime.status import CudaError, Status, require
from warpglass.runtime.tasks import Stream
from warpglass.runtime.work import Action, NodeType, Work

_ALL_HOST_FLAGS = 0xF
_MAPPED = 2
_NO_DEVICE = -2
_PINNED, _MANAGED = 1, 2  # cudaMemAllocationType
_MAX_SIZE_AT = 24  # in cudaMemPoolProps
_CHUNK_BYTES = 2 << 20
_POOLED = (Kind.DEVICE, Kind.PINNED, Kind.MANAGED)
_REUSE_POLICIES, _RELEASE_THRESHOLD = (1, 2, 3), 4
_RESERVED, _RESERVED_PEAK, _USED, _USED_PEAK = 5, 6, 7, 8
_GRAPH_FIGURES = (_USED, _USED_PEAK, _RESERVED, _RESERVED_PEAK)
_READ_WRITE = 3


@dataclass(eq=False)
class Pool:
    """It reserves only what is in use."""

    kind: Kind = Kind.DEVICE
    most_bytes: int = 0  # or no limit
    attributes: dict[int, int] = field(default_factory=lambda: dict.fromkeys(_REUSE_POLICIES, 1))
    accessors: set[int] = field(default_factory=set)

    def resize(self, change: int) -> None:
        used = self.attributes.get(_USED, 0) + change
        self.attributes |= {_USED: used, _RESERVED: used}
        self.attributes |= {peak: max(self.attributes.get(peak, 0), used) for peak in (_USED_PEAK, _RESERVED_PEAK)}


class Allocations(Interface):
    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime)
        self.pooled: dict[int, tuple[Pool, int]] = {}  # the pool and the size of each live address that has one
        self._default_pools: dict[tuple[Kind, int], Pool] = {}  # by kind and device
        self._chosen_pools: dict[tuple[Kind, int], Pool] = {}
        self._graph_pools = [Pool() for _ in runtime.gpus]
        self.of_graphs: dict[int, GraphAllocation] = {}  # live or not

    def _allocate(self, out: int, size: int, kind: Kind, flags: int = 0) -> None:
        self.refuse_in_capture()
        pointers.write_word(out, 0)
        if size and not self.runtime.careful_callers:  # torch's allocator leaves that room behind each tensor itself
            size += self.runtime.overrun_bytes
        pointers.write_word(out, self.memory.allocate(size, kind, flags))

    def cudaMalloc(self, out: Pointer, size: Size) -> None:
        self._allocate(out, size, Kind.DEVICE)

    def cudaMallocPitch(self, out: Pointer, out_pitch: Pointer, width: Size, height: Size) -> None:
        pointers.write_word(out_pitch, pitch := round_up(width, PITCH_ALIGN))
        self.cudaMalloc(out, pitch * height)

    def cudaMalloc3D(self, out: Pointer, extent: Triple) -> None:
        pitch = round_up(extent.x, PITCH_ALIGN)
        pointers.write(out, PitchedPointer(0, pitch, extent.x, extent.y))
        self.cudaMalloc(out, pitch * extent.y * extent.z)

    def cudaMallocManaged(self, out: Pointer, size: Size, flags: UInt) -> None:
        require(flags in (1, 2))
        self._allocate(out, size, Kind.MANAGED)

    def cudaHostAlloc(self, out: Pointer, size: Size, flags: UInt) -> None:
        require(flags <= _ALL_HOST_FLAGS)
        self._allocate(out, size, Kind.PINNED, flags)

    def cudaMallocHost(self, out: Pointer, size: Size) -> None:
        self.cudaHostAlloc(out, size, 0)

    def cudaFree(self, address: Pointer) -> None:
        if address:
            self.refuse_in_capture()
        self._release_from_graph(address)
        self.gpu.free(address, Kind.DEVICE, Kind.MANAGED)
        self._leave_pool(address)

    def cudaFreeHost(self, address: Pointer) -> None:
        if address:
            self.refuse_in_capture()
        self.gpu.free(address, Kind.PINNED)
        self._leave_pool(address)

    def cudaHostRegister(self, address: Pointer, size: Size, flags: UInt) -> None:
        require(flags <= _ALL_HOST_FLAGS)
        self.memory.register(address, size, flags)

    def cudaHostUnregister(self, address: Pointer) -> None:
        self.gpu.synchronize()
        self.memory.unregister(address)

    def _pinned(self, address: int) -> Region:
        region = self.memory.find(address)
        if region is None or region.kind not in (Kind.PINNED, Kind.MANAGED):
            raise CudaError(Status.INVALID_VALUE)
        return region

    def cudaHostGetDevicePointer(self, out: Pointer, address: Pointer, flags: UInt) -> None:
        require(not flags)
        self._pinned(address)
        pointers.write_word(out, address)

    def cudaHostGetFlags(self, out: Pointer, address: Pointer) -> None:
        pointers.write_int(out, self._pinned(address).flags | _MAPPED)

    def cudaPointerGetAttributes(self, out: Pointer, address: Pointer) -> None:
        kind, region = self.memory.kind_of(address, 1), self.memory.find(address)
        device = _NO_DEVICE if not region else region.device if region.number else self.runtime.thread.native.device
        on_device, on_host = address * (kind is not Kind.PAGEABLE), address * (kind is not Kind.DEVICE)
        pointers.write(out, PointerAttributes(kind, device, on_device, on_host))

    def cudaMemGetInfo(self, out_free: Pointer, out_total: Pointer) -> None:
        pointers.write_wanted((out_free, self.memory.free_bytes), (out_total, self.gpu.spec.memory_bytes))

    def _enter_pool(self, pool: Pool, address: int, size: int) -> None:
        self._leave_pool(address)
        self.pooled[address] = pool, size
        pool.resize(size)

    def _leave_pool(self, address: int) -> None:
        if address in self.pooled:
            pool, size = self.pooled.pop(address)
            pool.resize(-size)

    def cudaMallocFromPoolAsync(self, out: Pointer, size: Size, pool: Pool, stream: Stream) -> None:
        pointers.write_word(out, 0)
        is_over = pool.most_bytes and pool.attributes.get(_USED, 0) + size > pool.most_bytes
        require(stream.capture or not is_over, Status.OUT_OF_MEMORY)
        if address := self.memory.allocate(size, pool.kind):
            pointers.write_word(out, address)
            self.memory.owned(address, *_POOLED).accessors = pool.accessors
            if stream.capture:
                given = bytes(AllocationParameters(b"", size, address))
                self.scheduler.submit(stream, self.allocation_node(address), given)
            else:
                self._enter_pool(pool, address, size)
                self.scheduler.submit(stream, Action(NodeType.ALLOCATE, "cudaMallocAsync", lambda: None))

    def cudaMallocAsync(self, out: Pointer, size: Size, stream: Stream) -> None:
        self.cudaMallocFromPoolAsync(out, size, self._current_pool(Kind.DEVICE, self.gpu.device.number), stream)

    def cudaFreeAsync(self, address: Pointer, stream: Stream) -> None:
        if address and stream.capture:
            self.scheduler.submit(stream, self.free_node(address), bytes(ctypes.c_uint64(address)))
        elif address:
            self._release_from_graph(address)
            if address not in self.of_graphs:
                self.memory.owned(address, *_POOLED)
            self.scheduler.submit(stream, Action(NodeType.FREE, "cudaFreeAsync", partial(self._free_pooled, address)))

    def _free_pooled(self, address: int) -> None:
        self.memory.free(address, *_POOLED)
        self._leave_pool(address)

    def allocation_node(self, address: int) -> Work:
        """A graph's allocation keeps its address, and is live only from its node until it is freed."""
        made = self.of_graphs[address] = GraphAllocation(region := self.memory.owned(address, *_POOLED))
        pool = self._graph_pools[region.device]

        def allocate() -> None:
            self.memory.restore(region)
            self._enter_pool(pool, address, region.size)

        return MemoryNode(NodeType.ALLOCATE, made, allocate)

    def free_node(self, address: int) -> Work:
        require(address in self.of_graphs, reason="a graph can free only what a graph has allocated")
        return MemoryNode(NodeType.FREE, self.of_graphs[address], partial(self._free_pooled, address))

    def _release_from_graph(self, address: int) -> None:
        """The program frees memory outside any graph."""
        if made := self.of_graphs.get(address):
            require(made.is_held, reason="no launch of its graph has left this allocated")
            made.is_held = False

    def _default_pool(self, kind: Kind, device: int) -> Pool:
        return self._default_pools.setdefault((kind, device), Pool(kind))

    def _current_pool(self, kind: Kind, device: int) -> Pool:
        return self._chosen_pools.get((kind, device)) or self._default_pool(kind, device)

    def cudaDeviceGetDefaultMemPool(self, out: Pointer, device: Device) -> None:
        self.give(out, self._default_pool(Kind.DEVICE, device))

    def cudaDeviceGetMemPool(self, out: Pointer, device: Device) -> None:
        self.give(out, self._current_pool(Kind.DEVICE, device))

    def cudaDeviceSetMemPool(self, device: Device, pool: Pool) -> None:
        self._chosen_pools[Kind.DEVICE, device] = pool

    def cudaMemGetDefaultMemPool(self, out: Pointer, location: Pointer, allocation_type: Int) -> None:
        self.give(out, self._default_pool(*_kind_and_device(location, allocation_type)))

    def cudaMemGetMemPool(self, out: Pointer, location: Pointer, allocation_type: Int) -> None:
        self.give(out, self._current_pool(*_kind_and_device(location, allocation_type)))

    def cudaMemSetMemPool(self, location: Pointer, allocation_type: Int, pool: Pool) -> None:
        kind, device = _kind_and_device(location, allocation_type)
        require(pool.kind is kind)
        self._chosen_pools[kind, device] = pool

    def cudaMemPoolCreate(self, out: Pointer, properties: Pointer) -> None:
        allocation_type, handle_types = pointers.read_words(properties, 2, ctypes.c_int32)
        require(not handle_types, Status.NOT_SUPPORTED, "a pool cannot be shared with another process")
        require(allocation_type in (_PINNED, _MANAGED))
        (most_bytes,) = pointers.read_words(properties + _MAX_SIZE_AT, 1)
        kind, _ = _kind_and_device(properties + 8, allocation_type)
        self.give(out, Pool(kind, round_up(most_bytes, _CHUNK_BYTES)))

    def cudaMemPoolSetAccess(self, pool: Pool, descriptions: Pointer, count: Size) -> None:
        for access in pointers.read(AccessDescription * count, descriptions):
            if access.location.type == ON_DEVICE:
                (pool.accessors.add if access.flags else pool.accessors.discard)(
                    self.require_device(access.location.id)
                )

    def cudaMemPoolGetAccess(self, out: Pointer, pool: Pool, location: Pointer) -> None:
        is_reached = pool.kind is not Kind.DEVICE or pointers.read(Location, location).type == ON_DEVICE
        pointers.write_int(out, _READ_WRITE * is_reached)

    def cudaMemPoolDestroy(self, handle: Pointer) -> None:
        require(self.handles.find(handle) not in self._default_pools.values())
        pool = self.handles.drop(handle, Pool)
        self._chosen_pools = {key: each for key, each in self._chosen_pools.items() if each is not pool}

    def cudaMemPoolTrimTo(self, pool: Pool, size: Size) -> None:
        """A pool holds nothing spare."""

    def cudaMemPoolGetAttribute(self, pool: Pool, attribute: Int, out: Pointer) -> None:
        require(1 <= attribute <= _USED_PEAK)
        write = pointers.write_int if attribute in _REUSE_POLICIES else pointers.write_word
        write(out, pool.attributes.get(attribute, 0))

    def cudaMemPoolSetAttribute(self, pool: Pool, attribute: Int, source: Pointer) -> None:
        require(attribute in (*_REUSE_POLICIES, _RELEASE_THRESHOLD, _RESERVED_PEAK, _USED_PEAK))
        value = int.from_bytes(pointers.read_bytes(source, 4 if attribute in _REUSE_POLICIES else 8), "little")
        if attribute in (_RESERVED_PEAK, _USED_PEAK):
            require(not value, reason="a high-water mark can only be reset, with 0")
            value = pool.attributes.get(_USED, 0)
        pool.attributes[attribute] = value

    def cudaDeviceGetGraphMemAttribute(self, device: Device, attribute: UInt, out: Pointer) -> None:
        require(attribute < len(_GRAPH_FIGURES))
        pointers.write_word(out, self._graph_pools[device].attributes.get(_GRAPH_FIGURES[attribute], 0))

    def cudaDeviceSetGraphMemAttribute(self, device: Device, attribute: UInt, source: Pointer) -> None:
        require(attribute < len(_GRAPH_FIGURES) and _GRAPH_FIGURES[attribute] in (_USED_PEAK, _RESERVED_PEAK))
        require(pointers.read_words(source, 1) == [0])
        self._graph_pools[device].attributes[_GRAPH_FIGURES[attribute]] = 0


def _kind_and_device(location: int, allocation_type: int) -> tuple[Kind, int]:
    """Of the pool for a cudaMemLocation. All devices share those of managed and of pinned memory."""
    if allocation_type == _MANAGED:
        return Kind.MANAGED, 0
    given = pointers.read(Location, location)
    return (Kind.DEVICE, given.id) if given.type == ON_DEVICE else (Kind.PINNED, 0)
