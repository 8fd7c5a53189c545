"""Hints about managed memory. It is in one place, so they are only kept, for a program that asks."""

from __future__ import annotations

import ctypes
import mmap
from typing import NamedTuple
from weakref import WeakKeyDictionary

from warpglass.cuda.abi import Int, Interface, Pointer, Size, UInt
from warpglass.cuda.runtime.state import Runtime
from warpglass.cuda.runtime.structures import ON_DEVICE, Location
from warpglass.runtime import pointers
from warpglass.runtime.memory import Kind, Region
from warpglass.runtime.status import CudaError, Status, require
from warpglass.runtime.tasks import Stream

# The first four of cudaMemRangeAttribute. Each of the first three has one advice to set it, and the next to unset it.
_READ_MOSTLY, _PREFERRED, _ACCESSED_BY, _PREFETCHED = 1, 2, 3, 4
_TYPES_OF, _IDS_OF = {5: _PREFERRED, 7: _PREFETCHED}, {6: _PREFERRED, 8: _PREFETCHED}
_CPU, _NOWHERE = -1, -2
_LOCATION_TYPES = {0: ON_DEVICE, _CPU: 2, _NOWHERE: 0}


class _Hint(NamedTuple):
    attribute: int
    pages: range
    processor: int
    is_set: bool


def _processor(hints: list[_Hint], pages: range) -> int:
    """The one that the last hint about every page names."""
    edges = {pages.start, *(edge for hint in hints for edge in (hint.pages.start, hint.pages.stop) if edge in pages)}
    latest = (next((hint for hint in reversed(hints) if page in hint.pages), None) for page in edges)
    named = {hint.processor if hint and hint.is_set else _NOWHERE for hint in latest}
    return named.pop() if len(named) == 1 else _NOWHERE


class ManagedMemory(Interface):
    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime)
        self._given = WeakKeyDictionary[Region, list[_Hint]]()

    def _hints(self, address: int, size: int) -> tuple[list[_Hint], range]:
        """Those about an allocation, oldest first, and the pages that are meant."""
        if (region := self.memory.find(address)) is None or self.memory.kind_of(address, size) is not Kind.MANAGED:
            raise CudaError(Status.INVALID_VALUE, "the memory is not managed")
        pages = range(address // mmap.PAGESIZE, -(-(address + size) // mmap.PAGESIZE))
        return self._given.setdefault(region, []), pages

    def _keep(self, address: int, size: int, attribute: int, location: Location, is_set: bool) -> None:
        hints, pages = self._hints(address, size)
        is_device = location.type == ON_DEVICE and attribute != _READ_MOSTLY
        self.require_device(location.id * is_device)
        hint = _Hint(attribute, pages, 0 if is_device else _CPU, is_set)
        hints[:] = [*(each for each in hints if each != hint), hint]

    def cudaMemAdvise(self, address: Pointer, size: Size, advice: Int, location: Location) -> None:
        require(0 < advice <= 2 * _ACCESSED_BY)
        self._keep(address, size, (advice + 1) // 2, location, advice % 2 == 1)

    def cudaMemPrefetchAsync(self, address: Pointer, size: Size, location: Location, _: UInt, stream: Stream) -> None:
        self._keep(address, size, _PREFETCHED, location, True)

    def cudaStreamAttachMemAsync(self, stream: Stream, address: Pointer, size: Size, flags: UInt) -> None:
        self._hints(address, size)

    def cudaMemRangeGetAttribute(self, out: Pointer, room: Size, attribute: Int, address: Pointer, size: Size) -> None:
        require(room == 4 or (attribute == _ACCESSED_BY and 0 < room <= mmap.PAGESIZE and room % 4 == 0))
        subject = (_TYPES_OF | _IDS_OF).get(attribute, attribute)
        require(_READ_MOSTLY <= subject <= _PREFETCHED)
        hints, pages = self._hints(address, size)
        hints = [hint for hint in hints if hint.attribute == subject]
        values = [_processor(hints, pages)]
        if attribute == _ACCESSED_BY:
            values = [one for one in (0, _CPU) if _processor([h for h in hints if h.processor == one], pages) == one]
        elif attribute == _READ_MOSTLY:
            values = [values != [_NOWHERE]]
        elif attribute in _TYPES_OF:
            values = [_LOCATION_TYPES[values[0]]]
        count = room // 4
        pointers.write(out, (ctypes.c_int32 * count)(*[*values, *[_NOWHERE] * count][:count]))

    def cudaMemRangeGetAttributes(
        self, outs: Pointer, rooms: Pointer, attributes: Pointer, count: Size, address: Pointer, size: Size
    ) -> None:
        places = pointers.read_words(outs, count), pointers.read_words(rooms, count)
        for out, room, attribute in zip(*places, pointers.read_words(attributes, count, ctypes.c_int32), strict=True):
            self.cudaMemRangeGetAttribute(out, room, attribute, address, size)
