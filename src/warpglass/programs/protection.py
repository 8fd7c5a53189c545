"""Sees the host's accesses by protecting pages: all of device memory, and what unfinished work uses of the host's."""

from __future__ import annotations

import ctypes
import functools
import mmap
import platform
from collections.abc import Callable
from pathlib import Path
from typing import Any

from warpglass.check.happens_before import Clock, Item
from warpglass.engine.memory import Range
from warpglass.runtime.memory import Region
from warpglass.toolchain.process import shared_library

RETRY, FOREIGN, STEP = range(3)  # as protection.c takes them
BREAKPOINT = 2  # in place of whether an access writes; one more if the C library made it, as memcpy does

PAGE = mmap.PAGESIZE
_NONE, _READ, _ALL = 0, mmap.PROT_READ, mmap.PROT_READ | mmap.PROT_WRITE
_MOST_STEPS = 2 * PAGE  # in one page, after which the host is polling, and is left alone
_FIRST_WINDOW = 64 * PAGE
_Guard = tuple[int, int, int, int]  # a start, an end, a protection and a chain
_Judge = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_uint64, ctypes.c_int)


@functools.cache
def _native() -> Any:
    files = {"protection.c": Path(__file__).with_name("protection.c").read_text()}
    library = ctypes.PyDLL(str(shared_library("libwarpglass_protection.so", files, ["-O2", *files])))
    library.mprotect.argtypes = ctypes.c_uint64, ctypes.c_uint64, ctypes.c_int
    return library


def _protect(start: int, end: int, protection: int) -> None:
    _native().mprotect(start, end - start, protection)


def _whole_pages(start: int, end: int) -> Range:
    return start & -PAGE, -(-end & -PAGE)


class Protection:
    """`judge` gets each address that faults, and whether it is written; -1 where the CPU does not tell."""

    def __init__(self, judge: Callable[[int, int], int]) -> None:
        self._judge = _Judge(judge)
        self._forbidden: set[Region] = set()
        self._guards: dict[Region, dict[_Guard, Item]] = {}
        self._opened: list[tuple[Region, Range]] = []
        self._steps: dict[int, int] = {}
        self._windows: dict[Region, int] = {}

    def install(self) -> None:
        """Again before each piece of work, in case the program has put a handler of its own in front."""
        if self._forbidden or self._guards:
            _native().warpglass_watch(self._judge)

    def break_at(self, address: int) -> int:
        """A hardware breakpoint on a word, for this thread. Gives its descriptor, or -1 where the system has none."""
        _native().warpglass_watch(self._judge)
        return int(_native().warpglass_break_at(ctypes.c_uint64(address)))

    def forbid(self, region: Region) -> None:
        self._forbidden.add(region)
        self._apply(region, *_whole_pages(region.start, region.end))

    def guard(self, region: Region, start: int, end: int, is_written: bool, item: Item) -> None:
        """Until the host has waited for `item`.

        A system call fails on a protected page. So a large range leaves out the pages that it shares with other data.
        """
        is_own, is_small = region.pages is not None, end - start < 2 * PAGE
        low, high = _whole_pages(start, end)
        low += PAGE * (low != start and not (is_own and is_small))
        high -= PAGE * (high != end and not (is_own and (is_small or end == region.end)))
        if low < high:
            self._guards.setdefault(region, {})[low, high, _NONE if is_written else _READ, item.chain] = item
            self._opened.append((region, (low, high)))

    def release(self, known: Clock) -> None:
        for region in list(self._guards):
            self._remove(region, lambda _, item: item.is_in(known))
        self.close()

    def _remove(self, region: Region, is_over: Callable[[_Guard, Item], bool]) -> None:
        guards = self._guards.get(region, {})
        for key in [key for key, item in guards.items() if is_over(key, item)]:
            self.open(region, *key[:2])
            del guards[key]
        if not guards:
            self._guards.pop(region, None)

    def drop(self, region: Region) -> None:
        for start, end, _, _ in self._guards.pop(region, ()):
            _protect(start, end, _ALL)
        self._forbidden.discard(region)

    def dismiss(self, region: Region, address: int) -> None:
        """The guards of an address, once they have given their finding."""
        self._remove(region, lambda key, _: key[0] <= address < key[1])
        self.close()

    def open(self, region: Region, start: int, end: int) -> None:
        """Until `close`."""
        if region in self._forbidden or region in self._guards:
            start, end = _whole_pages(start, end)
            _protect(start, end, _ALL)
            self._opened.append((region, (start, end)))

    def open_around(self, region: Region, address: int) -> None:
        """A change of protection costs time for each page, so each fault in a region opens only a few times more."""
        size = self._windows[region] = 4 * self._windows.get(region, _FIRST_WINDOW // 4)
        self.open(region, max(address & -size, region.start), min((address & -size) + size, region.end))

    def close(self) -> None:
        opened, self._opened = self._opened, []
        for region, (start, end) in dict.fromkeys(opened):
            self._apply(region, start, end)
        self._steps.clear()
        self._windows.clear()

    def step(self, region: Region, address: int) -> int:
        """Lets one instruction through, since other bytes of its page are guarded."""
        page = address & -PAGE
        self._steps[page] = steps = self._steps.get(page, 0) + 1
        guards = [key[2] for key in self._guards.get(region, ()) if key[0] <= address < key[1]]
        if guards and steps < _MOST_STEPS and platform.machine() == "x86_64":
            return STEP | min(guards) << 2
        _protect(page, page + PAGE, _ALL)
        return RETRY

    def _apply(self, region: Region, start: int, end: int) -> None:
        self.install()
        if region in self._forbidden:
            _protect(start, end, _NONE)
        for low, high, protection, _ in sorted(self._guards.get(region, ()), key=lambda key: -key[2]):
            if low < end and start < high:
                _protect(max(low, start), min(high, end), protection)
