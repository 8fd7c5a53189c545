"""Sets of bytes of global memory, and which of them a piece of work reads and writes."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.lib.stride_tricks import as_strided

from warpglass.check.findings import Side
from warpglass.check.native.state import PAGE, LaunchState, Mode
from warpglass.engine.memory import Range

Pages: TypeAlias = dict[int, int]  # by the number of a page, a bit for each of its bytes

_WHOLE_PAGE, _WHOLE_BITMAP = (1 << PAGE) - 1, b"\xff" * (PAGE // 8)
_HEADER, _PUBLISHED = struct.Struct("6Q4I"), int(Mode.PUBLISHED)  # the fields of a Bitmap


class View(NamedTuple):
    """Runs of `size` bytes: one at `address`, or an array of them whose `strides` count bytes and are not negative."""

    address: int
    size: int
    shape: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()

    @property
    def end(self) -> int:
        if 0 in self.shape:
            return self.address
        return self.address + self.size + sum((n - 1) * step for n, step in zip(self.shape, self.strides, strict=True))

    @property
    def is_dense(self) -> bool:
        covered = self.size
        for step, count in sorted(zip(self.strides, self.shape, strict=True)):
            if count > 1 and step > covered:
                return False
            covered += (count - 1) * step
        return True

    def within(self, array: np.ndarray, start: int) -> np.ndarray:
        """Its part of an array that has an element for each byte from the address `start` on."""
        return as_strided(array[self.address - start :], (*self.shape, self.size), (*self.strides, 1))

    @property
    def memory(self) -> np.ndarray:
        content = (ctypes.c_char * (self.end - self.address)).from_address(self.address)
        return self.within(np.frombuffer(memoryview(content), np.uint8), self.address)

    def pages(self) -> Pages:
        start, end = self.address, self.end
        if start >= end:
            return {}
        first, last = start // PAGE, (end - 1) // PAGE
        if self.is_dense:
            pages = dict.fromkeys(range(first, last + 1), _WHOLE_PAGE)
            pages[first], pages[last] = bits_in(first, start, end), bits_in(last, start, end)
            return pages
        flags = np.zeros((last + 1 - first) * PAGE, np.uint8)
        self.within(flags, first * PAGE)[...] = 1
        rows = np.packbits(flags, bitorder="little").reshape(-1, PAGE // 8)
        return {first + at: int.from_bytes(rows[at], "little") for at in np.flatnonzero(rows.any(axis=1)).tolist()}


class Access(NamedTuple):
    """`side` is a kernel's own line, and `bounds` are of the argument that its addresses come from, if known."""

    mode: int
    pages: Pages
    side: Side | None = None
    bounds: Range = (0, 0)

    def span_in(self, start: int, end: int) -> Range | None:
        """From the first to the last of its bytes in a range."""
        near = sorted(page for page in self.pages if start // PAGE <= page <= (end - 1) // PAGE)
        ends = {page: self.pages[page] & bits_in(page, start, end) for page in near[:2] + near[-2:]}
        parts = [(page, bits) for page, bits in ends.items() if bits]
        if not parts:
            return None
        return first_address(*min(parts)), max(page * PAGE + bits.bit_length() for page, bits in parts)


def bits_in(page: int, start: int, end: int) -> int:
    return _WHOLE_PAGE >> max((page + 1) * PAGE - end, 0) & -1 << max(start - page * PAGE, 0)


def first_address(page: int, bits: int) -> int:
    return page * PAGE + (bits & -bits).bit_length() - 1


def union(sets: Iterable[Pages]) -> Pages:
    result: Pages = {}
    for pages in sets:
        result |= {page: bits | result.get(page, 0) for page, bits in pages.items()}
    return result


def mask_of(bits: int) -> np.ndarray:
    return np.unpackbits(np.frombuffer(bits.to_bytes(PAGE // 8, "little"), np.uint8), bitorder="little")


def content_of(page: int, bits: int) -> np.ndarray:
    """A copy of a page, with zeros for its other bytes."""
    content, start, end = mask_of(bits), first_address(0, bits), bits.bit_length()
    content[start:end] *= View(page * PAGE + start, end - start).memory
    return content


def footprint_of(states: Sequence[LaunchState], side_at: Callable[[int, str], Side]) -> list[Access]:
    """What a launch's shards have recorded, in the order of first touches."""
    found, bitmaps = dict[tuple[int, ...], Access](), []
    for state in states:
        address = state.bitmaps
        while address:
            _, older, *fields = _HEADER.unpack(ctypes.string_at(address, _HEADER.size))
            bitmaps.append((*fields, address + _HEADER.size))
            address = older
    last_release = max((state.last_release for state in states), default=0)
    for order, page, start, size, site, mode, op, _, address in sorted(bitmaps):
        mode |= _PUBLISHED * (order < last_release)
        if (access := found.get(key := (site, mode, start, size))) is None:
            access = found[key] = Access(mode, {}, side_at(op, verb_of(mode)), (start, start + size))
        content = ctypes.string_at(address, PAGE // 8)
        bits = _WHOLE_PAGE if content == _WHOLE_BITMAP else int.from_bytes(content, "little")
        access.pages[page] = access.pages[page] | bits if page in access.pages else bits
    return list(found.values())


def verb_of(mode: int) -> str:
    return "writes" if mode & Mode.WRITES else "reads"
