"""What one host thread keeps of a checked launch: its violations, and its shadow of global memory.

With several threads, each runs its clusters as if there were no others. If the clusters turn out to meet in memory, the
launch is undone and runs again on one thread, so the findings never depend on the threads.
"""

from __future__ import annotations

import ctypes
import mmap
import threading
from bisect import bisect_left, bisect_right
from collections.abc import Callable
from ctypes import addressof, sizeof
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np

from warpglass.check.kernel_info import KernelInfo
from warpglass.check.native.instrumentation import address_of_routine
from warpglass.check.native.state import (
    HEAP_FREED,
    HEAP_LIVE,
    HEAP_UNUSED,
    HEAP_UNWRITTEN,
    LINE,
    PROXY_MISSES,
    RECENT_READS,
    SHADOW_PAGE,
    VIOLATIONS,
    Arena,
    DefinednessShadow,
    LaunchState,
    Layer,
    ProxyMiss,
    Region,
    Violation,
)
from warpglass.check.symbols import Bounds, overlaps
from warpglass.codegen.types import BOOL, PTR, U32, U64
from warpglass.engine.memory import AddressSpace, Heap, Range, address_of, bytes_at, union
from warpglass.isa.registry import Form

if TYPE_CHECKING:
    from warpglass.check.allocations import Buffer, Buffers

VECTOR_ALIGN = 16  # an array's cells begin at such an address, so that vectors fill whole cells

_SPARE_BYTES = 16 << 20  # more than one run of bytes can need
_CALLBACK = ctypes.CFUNCTYPE(None, ctypes.c_uint64)
_SHARDS_OVERLAP = ctypes.CFUNCTYPE(ctypes.c_uint8, ctypes.c_void_p, ctypes.c_uint32, ctypes.c_uint64, ctypes.c_uint32)
_free = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(("free", ctypes.CDLL(None)))
_GAP = 16
_Layout = TypeVar("_Layout", bound=ctypes.Structure)


def private_copy(record: _Layout) -> _Layout:
    """In cache lines of its own, so that threads which change their copies do not slow each other."""
    return type(record).from_buffer(bytearray(LINE) + bytes(record) + bytes(LINE), LINE)


def release(arena: Arena) -> None:
    while chunk := arena.first:
        arena.first = ctypes.c_void_p.from_address(chunk).value
        _free(chunk)


class Array(NamedTuple):
    """Global memory that a launch has touched. It has a Region for each shard, and these share `saved`."""

    start: int
    end: int
    buffer: Buffer | None
    saved: np.ndarray
    regions: list[Region]


class Arrays:
    """`buffers` is there if a whole program is being checked."""

    def __init__(self, memory: AddressSpace, bounds: Bounds, atomics: list[Form], buffers: Buffers | None) -> None:
        self._memory, self.bounds, self._atomics, self._buffers = memory, bounds, atomics, buffers
        self.written = bounds.written  # where reads leave epochs from the start
        self._views: dict[int, list[Range]] = {}
        self.touched: dict[int, Array] = {}
        self.lock = threading.Lock()

    def at(self, address: int) -> Array | None:
        if self._buffers and (buffer := self._buffers.at(address)):
            return self.add(buffer.start, buffer.end, buffer)
        readable = self._memory.readable
        start, end = readable[max(bisect_right(readable, (address, 1 << 64)) - 1, 0)]
        if start not in self._views:  # those that adjoin or overlap make one array
            self._views[start] = union(each.own_range for each in self._memory.allocations if start <= each.start < end)
        return next((self.add(*each) for each in self._views[start] if each[0] <= address < each[1]), None)

    def add(self, start: int, end: int, buffer: Buffer | None = None) -> Array:
        if start not in self.touched:
            self.touched[start] = Array(start, end, buffer, np.zeros((end - start) // SHADOW_PAGE + 2, np.uint64), [])
        return self.touched[start]

    def may_be_read(self, array: Array) -> bool:
        is_freed = array.buffer and array.buffer.freed
        return not is_freed and (bool(self._atomics) or overlaps(self.bounds.read, array.start, array.end))

    def _is_contended(self, array: Array) -> bool:
        """Whether two shards have met in it, or one has written what another took to be only read."""
        regions, readers = array.regions, [region for region in array.regions if region.was_read]
        if len(regions) == 1 or not any(region.is_written for region in regions):
            return False
        # A cell forgets a read, or an atomic of narrow scope, that an atomic follows.
        atomics_share = not readers and all(form.get("scope") not in ("cta", "cluster") for form in self._atomics)
        meet = _SHARDS_OVERLAP(address_of_routine("shadow_memory.shards_overlap", PTR, U32, U64, U32, returns=BOOL))
        tables = (ctypes.c_void_p * len(regions))(*(region.pages for region in regions))
        has_met = meet(tables, len(regions), len(array.saved), atomics_share) & 1
        return bool(has_met) or not all(region.is_written for region in readers)

    def are_contended(self) -> bool:
        return any(map(self._is_contended, self.touched.values()))

    def restore(self) -> None:
        """What the launch may read, as it was. It will write the rest again."""
        for start, end, buffer, saved, _ in self.touched.values():
            has_states = buffer is not None and bool(buffer.values.states)
            for index in np.flatnonzero(saved).tolist():
                page = (start & -VECTOR_ALIGN) + index * SHADOW_PAGE
                low, size, copy = max(page, start), min(page + SHADOW_PAGE, end) - max(page, start), int(saved[index])
                now, before = bytes_at(low, size), bytes_at(copy, size)
                np.copyto(now, before, where=now != before)  # the rest of the page may be read-only
                if buffer and has_states:
                    buffer.states[low - start :][:size] = bytes_at(copy + SHADOW_PAGE, size)
            if buffer and has_states:
                buffer.values.undefined = int(np.count_nonzero(buffer.states != buffer.values.base))
        self.touched.clear()


class Shard:
    """`plan` has what all shards of a launch share. If it `is_speculative`, it keeps what the launch overwrites."""

    def __init__(self, plan: LaunchState, arrays: Arrays, kernel_info: KernelInfo, is_speculative: bool) -> None:
        self.state = state = private_copy(plan)
        self._arrays, state.is_speculative = arrays, is_speculative
        self._kept: list[object] = [nowhere := private_copy(Region())]
        self._starts: list[int] = []
        self._table = np.zeros(0, np.uint64)
        self._values: list[tuple[Buffer, DefinednessShadow, int]] = []  # a copy for this thread, and its first count
        self.error: BaseException | None = None
        state.violations = self.zeros(VIOLATIONS * sizeof(Violation))
        state.proxy_misses = self.zeros(PROXY_MISSES * sizeof(ProxyMiss))
        state.scratch_view = self.zeros(len(Layer) * state.clock_bytes)
        state.recent_reads = self.zeros(RECENT_READS * 8)
        self._kept.append(spare := np.frombuffer(mmap.mmap(-1, _SPARE_BYTES + 4 * state.chunk_bytes), np.uint8))
        state.spare_at, state.region, state.no_region = address_of(spare), addressof(nowhere), addressof(nowhere)
        state.find_region, state.track = self._callback(self._find), self._callback(kernel_info.track)
        state.attach_handler = self._callback(kernel_info.instrumentation.attach_handler)

    def zeros(self, size: int) -> int:
        """Aligned, and with room to spare, since shadows are read in whole vectors."""
        self._kept.append(array := np.zeros(size + 3 * LINE, np.uint8))
        return address_of(array) + LINE & -LINE

    def _callback(self, function: Callable[[int], None]) -> ctypes.c_void_p:
        """No exception can pass through native code, so one stops the launch as a lack of memory does."""

        def call(number: int) -> None:
            try:
                function(number)
            except BaseException as error:
                self.error, self.state.must_stop = error, 1

        self._kept.append(callback := _CALLBACK(call))
        return ctypes.cast(callback, ctypes.c_void_p)

    def _find(self, address: int) -> None:
        with self._arrays.lock:
            if array := self._arrays.at(address):
                self.add(array)

    def add(self, array: Array) -> Region:
        (start, end, buffer, saved, _), state = array, self.state
        region = private_copy(Region(start, end, start & -VECTOR_ALIGN, overlaps(self._arrays.written, start, end)))
        region.pages, region.bitmaps = self.zeros(saved.nbytes), self.zeros(saved.nbytes * state.keeps_footprint)
        if state.is_speculative and self._arrays.may_be_read(array):
            region.saved = address_of(saved)
        may_be_written = overlaps(self._arrays.bounds.written, start, end)
        if buffer and buffer.has_shadow and (may_be_written or buffer.values.undefined):
            _ = buffer.states
            values = private_copy(buffer.values) if state.is_speculative else buffer.values
            self._values += [(buffer, values, values.undefined)] * state.is_speculative
            region.values = addressof(values)
        array.regions.append(region)
        self._starts.insert(index := bisect_left(self._starts, start), start)
        self._table = np.insert(self._table, index, addressof(region))
        state.regions, state.region_count, state.region = address_of(self._table), len(self._table), addressof(region)
        return region

    def count_values(self) -> None:
        """Once it has ended."""
        for buffer, values, before in self._values:
            buffer.values.undefined += values.undefined - before

    def violations(self) -> list[Violation]:
        if not self.state.violation_count:
            return []
        table = (Violation * VIOLATIONS).from_address(self.state.violations)
        keys = bytes_at(self.state.violations, sizeof(table)).view(np.uint64)[:: sizeof(Violation) // 8]
        return [Violation.from_buffer_copy(table[index]) for index in np.flatnonzero(keys).tolist()]

    def close(self) -> None:
        release(self.state.arena)
        _free(self.state.write_conflicts)
        self._kept.clear()


class WatchedHeap:
    def __init__(self, heap: Heap) -> None:
        self._heap, self.start = heap, int(heap.memory.ctypes.data)
        self.states = np.zeros(heap.memory.nbytes, np.uint8)
        self._sizes = dict(heap.blocks())
        self._held: list[int] = []
        self.has_reused = False
        for address, size in self._sizes.items():
            self._mark(address, size, HEAP_LIVE)

    def _mark(self, address: int, size: int, state: int) -> None:
        self.states[address - self.start :][:size] = state

    def allocate(self, size: int) -> int:
        address, gap = self._heap.allocate(size + _GAP), _GAP
        if not address:
            self.has_reused |= self.release()
            address, gap = self._heap.allocate(size), 0
        if address:
            self._sizes[address] = size
            self._mark(address, size + gap, HEAP_UNUSED)
            self._mark(address, size, HEAP_UNWRITTEN)
        return address

    def size_of(self, address: int) -> int:
        return self._sizes.get(address, 0)

    def free(self, address: int) -> bool:
        if address not in self._sizes:
            return False
        self._mark(address, self._sizes.pop(address), HEAP_FREED)
        self._held.append(address)
        return True

    def release(self) -> bool:
        """Really free what has been held back. Gives whether there was any."""
        held, self._held = self._held, []
        for address in held:
            self._heap.free(address)
        return bool(held)
