"""Virtual memory management: addresses are reserved, physical memory is created, and one is mapped to the other.

All physical memory is one sparse file in RAM, so a page costs nothing until it is touched, and may have two addresses.
"""

from __future__ import annotations

import ctypes
import mmap
import os
from dataclasses import dataclass, field
from functools import cached_property

from warpglass.cuda.abi import Int, Interface, Pointer, Size
from warpglass.cuda.runtime.state import Runtime
from warpglass.cuda.runtime.structures import ON_DEVICE, AccessDescription, Location
from warpglass.engine.native.state import round_up
from warpglass.runtime import pointers
from warpglass.runtime.memory import NO_RESERVE, Kind, Memory, Region
from warpglass.runtime.status import CudaError, Status, require

GRANULARITY = 2 << 20

_FIXED, _FIXED_IF_FREE = 0x10, 0x100000  # MAP_FIXED and MAP_FIXED_NOREPLACE
_UNBACKED = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | NO_RESERVE
_PUNCH_HOLE = 3  # with FALLOC_FL_KEEP_SIZE
_PINNED, _FILE_DESCRIPTOR = 1, 1
_NO_ACCESS, _READ, _READ_WRITE = 0, 1, 3
_FAILED = (1 << 64) - 1

_word, _number = ctypes.c_uint64, ctypes.c_int32
_mmap = ctypes.CFUNCTYPE(_word, _word, _word, _number, _number, _number, _word)(("mmap", pointers.libc))
_munmap = ctypes.CFUNCTYPE(_number, _word, _word)(("munmap", pointers.libc))
_fallocate = ctypes.CFUNCTYPE(_number, _number, _number, _word, _word)(("fallocate", pointers.libc))


class _Properties(ctypes.Structure):
    _fields_ = (("type", _number), ("handle_types", _number), ("location", Location), ("rest", _word * 2))


@dataclass(eq=False)
class Physical:
    """It lasts while the program holds its handle, or has it mapped."""

    memory: Memory
    properties: _Properties
    offset: int
    size: int
    handles: int = 1
    mappings: int = 0

    @property
    def kind(self) -> Kind:
        return Kind.DEVICE if self.properties.location.type == ON_DEVICE else Kind.PINNED


@dataclass(eq=False)
class _Reservation:
    addresses: range
    regions: list[Region] = field(default_factory=list)


@dataclass(eq=False)
class _Mapping:
    """It has a region once access to it has been given."""

    addresses: range
    physical: Physical
    reservation: _Reservation
    region: Region | None = None
    accessors: set[int] = field(default_factory=set)


class VirtualMemory(Interface):
    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime)
        self._reservations: dict[int, _Reservation] = {}
        self._mappings: dict[int, _Mapping] = {}
        self._file_bytes = 0

    @cached_property
    def _file(self) -> int:
        return os.memfd_create("warpglass")

    def cuMemGetAllocationGranularity(self, out: Pointer, properties: Pointer, option: Int) -> None:
        self._checked(properties)
        pointers.write_word(out, GRANULARITY)

    def cuMemAddressReserve(self, out: Pointer, size: Size, alignment: Size, wanted: Pointer, flags: Size) -> None:
        require(size and not (size % GRANULARITY or alignment & alignment - 1 or wanted % mmap.PAGESIZE or flags))
        alignment, start = max(alignment, GRANULARITY), wanted
        if not wanted or wanted % alignment or _mmap(wanted, size, 0, _UNBACKED | _FIXED_IF_FREE, -1, 0) != wanted:
            first = _mmap(0, size + alignment, 0, _UNBACKED, -1, 0)
            require(first != _FAILED, Status.OUT_OF_MEMORY)
            start = round_up(first, alignment)
            _munmap(first, start - first)
            _munmap(start + size, first + alignment - start)
        self._reservations[start] = _Reservation(range(start, start + size))
        pointers.write_word(out, start)

    def cuMemAddressFree(self, address: Pointer, size: Size) -> None:
        found = self._reservations.get(address)
        require(found and len(found.addresses) == size, reason="that is not the whole of a reservation")
        require(all(each.reservation is not found for each in self._mappings.values()), reason="it is still mapped")
        del self._reservations[address]
        _munmap(address, size)

    def cuMemCreate(self, out: Pointer, size: Size, properties: Pointer, flags: Size) -> None:
        given = self._checked(properties)
        require(size and not (size % GRANULARITY or flags), reason=f"the size must be a multiple of {GRANULARITY}")
        require(given.handle_types <= _FILE_DESCRIPTOR, Status.NOT_PERMITTED)
        gpu = self.runtime.gpus[given.location.id] if given.location.type == ON_DEVICE else self.gpu
        physical = Physical(gpu.memory, given, self._file_bytes, size)
        physical.memory.take_room(size, physical.kind)
        self._file_bytes += size
        os.ftruncate(self._file, self._file_bytes)
        self.give(out, physical)

    def cuMemRelease(self, physical: Physical) -> None:
        require(physical.handles)
        physical.handles -= 1
        self._free_if_unused(physical)

    def cuMemRetainAllocationHandle(self, out: Pointer, address: Pointer) -> None:
        physical = self._mapping_at(address).physical
        physical.handles += 1
        self.give(out, physical)

    def cuMemGetAllocationPropertiesFromHandle(self, out: Pointer, physical: Physical) -> None:
        pointers.write(out, physical.properties)

    def cuMemMap(self, address: Pointer, size: Size, offset: Size, physical: Physical, flags: Size) -> None:
        end = address + size
        require(size and not (address % GRANULARITY or size % GRANULARITY or flags) and size <= physical.size)
        require(not offset and size == physical.size, Status.NOT_SUPPORTED, "physical memory is mapped whole")
        owners = [each for each in self._reservations.values() if address in each.addresses]
        reserved = sum(len(_overlap(each.addresses, address, end)) for each in self._reservations.values())
        require(reserved == size, reason="the addresses have not been reserved")
        is_taken = any(_overlap(each.addresses, address, end) for each in self._mappings.values())
        require(not is_taken, reason="the addresses are mapped already")
        protection, sharing = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _FIXED | NO_RESERVE
        require(_mmap(address, size, protection, sharing, self._file, physical.offset) == address, Status.OUT_OF_MEMORY)
        physical.mappings += 1
        for neighbour in self._mappings.values():
            if neighbour.addresses.stop == address:  # reservations that adjoin serve as one
                owners[0].regions = owners[0].regions or neighbour.reservation.regions
        self._mappings[address] = _Mapping(range(address, end), physical, owners[0])

    def cuMemUnmap(self, address: Pointer, size: Size) -> None:
        for mapping in self._covering(address, size):
            self._give_access(mapping, _NO_ACCESS)
            del self._mappings[mapping.addresses.start]
            _mmap(mapping.addresses.start, len(mapping.addresses), 0, _UNBACKED | _FIXED, -1, 0)
            mapping.physical.mappings -= 1
            self._free_if_unused(mapping.physical)

    def cuMemSetAccess(self, address: Pointer, size: Size, descriptions: Pointer, count: Size) -> None:
        require(count)
        for access in pointers.read(AccessDescription * count, descriptions):
            location, flags = access.location, access.flags
            require(flags in (_NO_ACCESS, _READ, _READ_WRITE))
            for mapping in self._covering(address, size):
                if location.type == ON_DEVICE:
                    self.require_device(location.id)
                    (mapping.accessors.add if flags else mapping.accessors.discard)(location.id)
                    self._give_access(mapping, flags or _READ_WRITE * bool(mapping.accessors))
                else:
                    require(mapping.physical.kind is Kind.PINNED, Status.NOT_SUPPORTED)

    def cuMemGetAccess(self, out: Pointer, location: Pointer, address: Pointer) -> None:
        region = self._mapping_at(address).region
        pointers.write_word(out, _NO_ACCESS if region is None else _READ_WRITE if region.is_writable else _READ)

    def _give_access(self, mapping: _Mapping, flags: int) -> None:
        memory, addresses = mapping.physical.memory, mapping.addresses
        if mapping.region and not flags:
            memory.unmap(mapping.region)
            mapping.region = None
        elif flags and not mapping.region:
            mapping.region = Region(addresses.start, len(addresses), mapping.physical.kind, accessors=mapping.accessors)
            memory.map(mapping.region, mapping.reservation.regions)
        if mapping.region:
            mapping.region.is_writable = flags == _READ_WRITE

    def _free_if_unused(self, physical: Physical) -> None:
        if not (physical.handles or physical.mappings):
            self.handles.drop(self.handles.of(physical), Physical)
            physical.memory.take_room(-physical.size, physical.kind)
            _fallocate(self._file, _PUNCH_HOLE, physical.offset, physical.size)

    def _mapping_at(self, address: int) -> _Mapping:
        for mapping in self._mappings.values():
            if address in mapping.addresses:
                return mapping
        raise CudaError(Status.INVALID_VALUE, f"{address:#x} is not mapped")

    def _covering(self, address: int, size: int) -> list[_Mapping]:
        found, end = [], address + size
        while address < end and address in self._mappings:
            found.append(self._mappings[address])
            address = found[-1].addresses.stop
        require(found and address == end, reason="the range must be whole mappings, with no gap")
        return found

    def _checked(self, properties: int) -> _Properties:
        given = pointers.read(_Properties, properties)
        require(given.type == _PINNED and given.location.type)
        if given.location.type == ON_DEVICE:
            self.require_device(given.location.id)
        return given


def _overlap(addresses: range, start: int, end: int) -> range:
    return range(max(addresses.start, start), min(addresses.stop, end))
