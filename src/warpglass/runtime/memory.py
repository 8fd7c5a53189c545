"""Device, pinned and managed memory. All of it is the host's; being listed here is what lets a kernel reach it."""

from __future__ import annotations

import ctypes
import mmap
import struct
from bisect import bisect_right, insort
from collections import deque
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, field
from enum import IntEnum
from itertools import takewhile
from pathlib import Path

from warpglass.engine.device import Device
from warpglass.engine.memory import ALLOCATION_ALIGN, Allocation, address_of
from warpglass.runtime import pageable, pointers
from warpglass.runtime.status import CudaError, Status, require

PITCH_ALIGN = 512
NO_RESERVE = 0x4000  # MAP_NORESERVE: a page costs nothing until it is touched

# Freed addresses stay unused for a while, so that a stale pointer is noticed and does not land in new memory.
_QUARANTINE_REGIONS, _QUARANTINE_BYTES = 4096, 1 << 40
_REACH = 1 << 20  # how far before or behind an allocation a pointer to it is still recognised


class Kind(IntEnum):
    """Numbered as cudaMemoryType."""

    PAGEABLE = 0
    PINNED = 1
    DEVICE = 2
    MANAGED = 3


@dataclass(eq=False)
class Region:
    """`pages` is there for an allocation of ours, and not for registered memory or a module's variable.

    Where a caching allocator cuts it up, `blocks` has the size of each live block, by its start. A mapping of virtual
    memory has all those of its `reservation` as neighbours. They share their blocks, since a block may span several.
    """

    start: int
    size: int
    kind: Kind
    flags: int = 0
    name: str = ""
    device: int = 0
    pages: mmap.mmap | None = field(default=None, repr=False)
    blocks: dict[int, int] | None = field(default=None, repr=False)
    skipped: dict[int, int] = field(default_factory=dict, repr=False)  # what `--shapes-only` has left in each block
    is_freed: bool = False
    number: int = 0  # counts the GPU's allocations
    is_writable: bool = True
    reservation: list[Region] | None = field(default=None, repr=False)
    accessors: Container[int] = ()  # the other GPUs that its pool or its mapping lets in
    file: Path | None = None  # that holds its pages, so that other processes can open it

    @property
    def end(self) -> int:
        return self.start + self.size

    def allocations(self, whole: bool) -> list[Allocation]:
        if whole or self.blocks is None:
            space = id(self.reservation) if self.reservation else 0
            return [Allocation(self.start, self.end, self.name, self.is_writable, owner=self, space=space)]
        if self.reservation and self is not self.reservation[0]:
            return []
        return [self.block(start, size) for start, size in self.blocks.items()]

    def block(self, start: int, size: int) -> Allocation:
        return Allocation(start, start + size, "a cuda tensor", owner=self)

    def allocations_at(self, address: int) -> list[Allocation]:
        """What a pointer is in, or just behind."""
        if self.blocks is None:
            return [part for each in self.reservation or [self] for part in each.allocations(whole=True)]
        if address in self.blocks:
            return [self.block(address, self.blocks[address])]
        return [self.block(start, size) for start, size in self.blocks.items() if start <= address <= start + size]


def _words(params: bytes) -> tuple[int, ...]:
    return struct.unpack_from(f"{len(params) // 8}Q", params)


class Memory:
    """`tell` gets each region or block that comes or goes. `refresh` brings the regions' blocks up to date."""

    def __init__(self, device: Device, tell: Callable[[Region, int, int, bool], None]) -> None:
        self._device, self.spec, self._listener = device, device.spec, tell
        self._everything: dict[int, Allocation] | None = None  # kept until anything is allocated or freed
        self.refresh: Callable[[], None] = lambda: None
        self._regions: dict[int, Region] = {}
        self._starts: list[int] = []
        self._cut: dict[int, Region] = {}  # by the start of each live block
        self.quarantine = deque[Region]()
        self._count = self._quarantined_bytes = 0
        self.used_bytes = self.frees = 0
        self.peers: list[Memory] = []  # of the process's other GPUs
        self.opened = set[int]()  # the numbers of those whose own memory its kernels may touch

    @property
    def free_bytes(self) -> int:
        hosts = pageable.allocated_bytes() if self.spec.is_unified else 0
        return max(self.spec.allocatable_bytes - self.used_bytes - hosts, 0)

    @property
    def is_empty(self) -> bool:
        return not self._regions and not any(each._regions for each in self.peers)

    @property
    def regions(self) -> Iterator[Region]:
        return iter(self._regions.values())

    def _tell(self, region: Region, start: int, size: int, is_new: bool) -> None:
        self._everything = None
        self._listener(region, start, size, is_new)

    def _takes_room(self, kind: Kind) -> bool:
        """Where the CPU and the GPU share one memory, pinned and managed memory come out of it too."""
        return kind is Kind.DEVICE or self.spec.is_unified

    def allocate(self, size: int, kind: Kind = Kind.DEVICE, flags: int = 0) -> int:
        """No bytes give a null pointer. A gap follows each allocation, so that an overrun does not land in the next."""
        if not size:
            return 0
        if self._takes_room(kind) and size > self.free_bytes:
            raise CudaError(Status.OUT_OF_MEMORY, self._shortage(size))
        try:
            pages = mmap.mmap(-1, size + ALLOCATION_ALIGN, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | NO_RESERVE)
        except (OSError, OverflowError):
            raise CudaError(Status.OUT_OF_MEMORY) from None
        self.restore(region := Region(address_of(pages), size, kind, flags, pages=pages))
        return region.start

    def _shortage(self, size: int) -> str:
        """Nothing where a caching allocator is at work, which will give memory back and ask again."""
        held = sorted((each for each in self.regions if self._takes_room(each.kind)), key=lambda each: -each.size)
        if not held or any(each.blocks is not None for each in held):
            return ""
        largest = ", ".join(f"{each.size:,} in {each.name}" for each in held[:3])
        return f"{size:,} bytes are wanted and {self.free_bytes:,} free; of the {self.used_bytes:,} in use, {largest}"

    def restore(self, region: Region) -> None:
        """Make an allocation live, if it is not."""
        if region.is_freed and (owners := [each for each in self.peers if each._device.number == region.device]):
            owners[0].restore(region)
        elif self._holder(region.start) is None:
            if region.is_freed:
                pointers.protect(region.start, region.size + ALLOCATION_ALIGN, is_open=True)
            self._add(region)
            self.used_bytes += region.size * self._takes_room(region.kind)

    def free(self, address: int, *kinds: Kind) -> None:
        """`address` must be null, or the start of an allocation of one of `kinds`."""
        if address:
            region = self.owned(address, *kinds)
            owner = next(each for each in (self, *self.peers) if address in each._regions)
            owner.used_bytes -= region.size * self._takes_room(region.kind)
            owner._remove(region)

    def owned(self, address: int, *kinds: Kind) -> Region:
        region = self._holder(address)
        if region is None or region.start != address or region.pages is None or region.kind not in kinds:
            wanted = " or ".join(kind.name.lower() for kind in kinds)
            raise CudaError(Status.INVALID_VALUE, f"{address:#x} is not the start of a live {wanted} allocation")
        return region

    def register(self, address: int, size: int, flags: int = 0, kind: Kind = Kind.PINNED) -> None:
        """Memory that is someone else's."""
        require(address and size)
        below = self._at_or_below(address + size - 1)
        require(below is None or below.end <= address, Status.ALREADY_REGISTERED)
        for end in (address, address + size - 1):
            pointers.read(ctypes.c_char, end)
        self._add(Region(address, size, kind, flags))

    def unregister(self, address: int) -> None:
        require(address in self._regions, Status.NOT_REGISTERED)
        require(self._regions[address].pages is None and self._regions[address].reservation is None)
        self._remove(self._regions[address])

    def release_all(self, kept: Container[int] = ()) -> None:
        for region in list(self._regions.values()):
            if region.pages is not None and region.start not in kept:
                self.free(region.start, region.kind)
            elif region.pages is None and region.reservation is None and region.kind is Kind.PINNED:
                self._remove(region)

    def take_room(self, size: int, kind: Kind) -> None:
        """For physical memory that has no address yet. A negative size gives room back."""
        require(not self._takes_room(kind) or size <= self.free_bytes, Status.OUT_OF_MEMORY)
        self.used_bytes += size * self._takes_room(kind)

    def map(self, region: Region, reservation: list[Region]) -> None:
        region.reservation, region.blocks = reservation, reservation[0].blocks if reservation else None
        reservation.append(region)
        self._add(region)

    def unmap(self, region: Region) -> None:
        self._remove(region)
        (region.reservation or []).remove(region)

    def cut(self, start: int, size: int | None) -> bool:
        """A caching allocator has handed out a block, or with no size taken it back. Gives whether it is this GPU's."""
        if (region := self._cut.pop(start, None) or self._at_or_below(start)) is None or start >= region.end:
            return False
        if (blocks := region.blocks) is None:
            blocks = {}
            for each in region.reservation or [region]:
                each.blocks = blocks
        if size is not None:
            blocks[start] = size
            self._cut[start] = region
            region.skipped.pop(start, None)
            self._tell(region, start, size, True)
        elif start in blocks:
            self._tell(region, start, blocks.pop(start), False)
        return True

    def block_at(self, address: int) -> tuple[Region | None, int, int]:
        """The region, and the start and size of the block in it. A graph's block may count as free, and is guessed."""
        self.refresh()
        if (region := self._cut.get(address) or self._holder(address)) is None:
            return None, address, 0
        if region.blocks is None:
            return region, region.start, region.size
        if address in region.blocks:
            return region, address, region.blocks[address]
        holders = ((region, at, size) for at, size in region.blocks.items() if at < address < at + size)
        return next(holders, (region, address, 0))

    def _holder(self, address: int) -> Region | None:
        for memory in (self, *self.peers):
            if (region := memory._at_or_below(address)) and address < region.end:
                return region
        return None

    def _of_peers(self, params: bytes, follows_pointers: bool, whole: bool) -> dict[int, Allocation]:
        return {
            each.start: each
            for peer in self.peers
            for region in peer.regions
            if region.kind is not Kind.DEVICE or region.device in self.opened or self._device.number in region.accessors
            if follows_pointers or any(region.start <= word <= region.end for word in _words(params))
            for each in region.allocations(whole)
        }

    def find(self, address: int) -> Region | None:
        """What holds an address, on any of the process's GPUs."""
        if region := self._holder(address):
            return region
        found = next((each for each in self._device.reachable() if each.start <= address < each.end), None)
        return Region(found.start, found.end - found.start, Kind.DEVICE, name=found.name) if found else None

    def kind_of(self, address: int, size: int) -> Kind:
        """Of a range, which must not run out of its allocation."""
        if (region := self.find(address)) is None:
            return Kind.PAGEABLE
        last = region
        while last.reservation and address + size > last.end and last.end in self._regions:
            last = self._regions[last.end]
        if address + size > last.end:
            place = f"offset {address - region.start} of a {region.kind.name.lower()} allocation of {region.size} bytes"
            raise CudaError(Status.INVALID_VALUE, f"{size} bytes at {place} run past its end")
        return region.kind

    def reachable(
        self, params: bytes, given: list[Allocation], follows_pointers: bool, whole: bool
    ) -> list[Allocation]:
        """What a kernel can touch: the arrays that it is `given` and what its parameters point into, or all there is
        if it reads pointers from memory. With `whole`, a caching allocator's free blocks count too."""
        self.refresh()
        for each in given:
            each.owner = self._at_or_below(each.start) if each.owner is None else each.owner
        found: dict[int, Allocation] = {}
        starts = {each.start for each in given}
        ends = (self._starts[0], self._regions[self._starts[-1]].end) if self._starts else (0, 0)
        lowest, highest = ends[0] - _REACH, ends[1] + _REACH
        for word in () if follows_pointers else _words(params):
            if lowest <= word <= highest and not any(each.start <= word < each.end for each in given):
                region = self._at_or_below(word)
                if region and word <= region.end:
                    found |= {each.start: each for each in region.allocations_at(word)}
                else:
                    follows_pointers = True  # it may be a base to which the kernel adds an offset
        if follows_pointers:
            if whole or self._everything is None:
                found = {each.start: each for region in self._regions.values() for each in region.allocations(whole)}
                self._everything = None if whole or any(each.reservation for each in self.regions) else found
            found = self._everything or found
        if self.peers:
            found = found | self._of_peers(params, follows_pointers, whole)
        return [*given, *(each for start, each in found.items() if start not in starts or whole)]

    def reached_later(
        self, params: bytes, follows_pointers: bool, known: list[Allocation]
    ) -> Callable[[], list[Allocation]]:
        """What a graph's kernel can touch, as it runs, of the memory that is allocated from now on."""
        count, owners = self._count, {id(each.owner) for each in known}

        def reached() -> list[Allocation]:
            later = takewhile(lambda region: region.number > count, reversed(self._regions.values()))
            return [
                part
                for region in later
                if id(region) not in owners
                and (follows_pointers or any(region.start <= word <= region.end for word in _words(params)))
                for part in region.allocations(whole=True)
            ]

        return reached

    def pageable(self, params: bytes, follows_pointers: bool) -> list[Allocation]:
        """What a kernel can also touch where the host's memory is coherent. The gaps stay out of its reach."""
        ours = [(each.start, each.end + ALLOCATION_ALIGN) for each in self._regions.values() if each.pages is not None]
        variables = [(each.start, each.end) for each in self._device.reachable()]
        return pageable.reachable(params, ours, variables, follows_pointers)

    def _at_or_below(self, address: int) -> Region | None:
        index = bisect_right(self._starts, address)
        return self._regions[self._starts[index - 1]] if index else None

    def _add(self, region: Region) -> None:
        self.refresh()
        self._count += 1
        region.name = region.name or f"{region.kind.name.lower()} allocation {self._count}"
        region.device, region.number, region.is_freed = self._device.number, self._count, False
        self._regions[region.start] = region
        insort(self._starts, region.start)
        self._tell(region, region.start, region.size, True)

    def _remove(self, region: Region) -> None:
        self.refresh()
        del self._regions[region.start], self._starts[bisect_right(self._starts, region.start) - 1]
        for start in region.blocks or ():
            self._cut.pop(start, None)
        region.is_freed, self.frees = True, self.frees + 1
        self._tell(region, region.start, region.size, False)
        if region.file:
            region.file.unlink(missing_ok=True)
        if region.pages is not None:
            region.pages.madvise(mmap.MADV_DONTNEED)
            pointers.protect(region.start, len(region.pages), is_open=False)
            self.quarantine.append(region)
            self._quarantined_bytes += region.size
            while len(self.quarantine) > _QUARANTINE_REGIONS or self._quarantined_bytes > _QUARANTINE_BYTES:
                self._quarantined_bytes -= self.quarantine.popleft().size
