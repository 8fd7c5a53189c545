"""The memory of a checked process: its allocations and tensors as they come and go, and the host's accesses to them."""

from __future__ import annotations

import os
import sys
import threading
import weakref
from collections.abc import Sequence
from dataclasses import replace
from mmap import PAGESIZE

from warpglass.check.allocations import Buffer, Buffers
from warpglass.check.conflicts import freed_finding, host_finding
from warpglass.check.findings import Finding, Side, finding_at
from warpglass.check.footprints import Access, View, first_address
from warpglass.check.happens_before import HappensBefore, Item, Record
from warpglass.check.native.state import PAGE, Definedness, Mode
from warpglass.check.undefined import WORD
from warpglass.cuda import gate
from warpglass.programs import call_sites, session
from warpglass.programs.protection import BREAKPOINT, FOREIGN, RETRY, Protection
from warpglass.programs.records import Reporter
from warpglass.runtime.host import host
from warpglass.runtime.memory import Kind, Region
from warpglass.runtime.tasks import Task
from warpglass.runtime.work import HostFunction, Work

_BREAKPOINTS, _MARK = 4, 0xFB  # that a CPU has, and what a watched word holds


class CheckedMemory:
    """`pending` has the work that has been issued and has not run. `latest` is the last allocation."""

    def __init__(self, order: HappensBefore, reporter: Reporter) -> None:
        self._order, self._reporter = order, reporter
        self.buffers, self.protection, self.pending = Buffers(), Protection(self._judge), dict[Task, Item]()
        self.latest: Buffer | None = None
        self._regions = Buffers()  # whole ones, whatever blocks they are cut into
        self._owners: dict[Buffer, Region] = {}
        self._pooled = weakref.WeakSet[Buffer]()
        self.has_blocks = False
        self._watched: dict[int, tuple[int, Finding]] = {}  # by address, a breakpoint and what a read there means
        self._slack = session.settings().overrun_bytes

    def allocated(self, region: Region, start: int, size: int) -> None:
        is_block = start in (region.blocks or ())
        is_device = region.kind is Kind.DEVICE and (is_block or region.pages is not None)
        name = f"a tensor of {size:,} bytes" if is_block else f"{region.name} ({size:,} bytes)"
        buffer = self.latest = Buffer(start, start + size, name, call_sites.side("allocates it"), is_device, is_block)
        self.buffers.add(buffer)
        self.has_blocks |= is_block
        if is_block and gate.process().captures:
            self._pooled.add(buffer)
        # Work that has yet to run may still use the block's last tensor.
        elif is_device and not (is_block and self.pending):
            buffer.reset(Definedness.UNWRITTEN)
            buffer.write(View(start + size - self._slack * is_block, self._slack * is_block))
        if not is_block:
            self._regions.add(whole := Buffer(start, start + size, name, buffer.made))
            self._owners[whole] = region
            if is_device and not self._slack:
                self.protection.forbid(region)

    def freed(self, region: Region, start: int, size: int, side: Side | None) -> None:
        for buffer in self.buffers.between(start, start + size):
            buffer.freed, buffer.has_shadow = buffer.freed or side or Side("frees it", "<unknown>", 0), False
            buffer.reset()
        if region.is_freed and (whole := self._regions.at(start)):
            del self._owners[whole]
            self._regions.drop(start, start + size)
            self._order.forget(start, start + size)
            self.protection.drop(region)
            if region.pages is None:
                self.buffers.drop(start, start + size)
            else:  # its addresses stay unused for as long as the runtime keeps it
                self.buffers.drop_with(region, start, start + size)

    def is_pooled(self, block: Buffer) -> bool:
        return block in self._pooled

    def is_in_graph_pool(self, block: Buffer) -> bool:
        """Such a block stays the graph's when its tensor is freed."""
        if block in self._pooled:
            return True
        for segment in sys.modules["torch"].cuda.memory_snapshot():
            if any(segment["segment_pool_id"]) and 0 <= block.start - segment["address"] < segment["total_size"]:
                self._pooled.add(block)
        return block in self._pooled

    def _region_at(self, address: int) -> Region | None:
        whole = self._regions.at(address)
        return self._owners[whole] if whole else None

    def open(self, views: Sequence[View]) -> None:
        for view in views:
            if region := self._region_at(view.address):
                self.protection.open(region, view.address, min(view.end, region.end))

    def define_roughly(self, footprint: Sequence[Access]) -> None:
        """Every tensor that has been written to."""
        for access in footprint:
            for page, bits in access.pages.items() if access.mode & Mode.WRITES else ():
                for buffer in self.buffers.between(first_address(page, bits), page * PAGE + bits.bit_length()):
                    buffer.reset()

    def guard(self, item: Item, footprint: Sequence[Access]) -> None:
        """What the item has touched of pinned and managed memory."""
        for buffer in item.buffers:
            if (region := self._region_at(buffer.start)) is None or region.kind is Kind.DEVICE:
                continue
            for access in footprint:
                if span := access.span_in(buffer.start, buffer.end):
                    self.protection.guard(region, *span, bool(access.mode & Mode.WRITES), item)
                    # A kernel that ran behind the host's back may have been seen to set its flag already.
                    if access.mode & Mode.STRONG and item.thread != threading.get_ident():
                        self.wait_for(item)

    def guard_waiting(self, item: Item, work: Work) -> None:
        """Work that cannot run yet, as behind a kernel that polls."""
        for mode, view in declared_views(work):
            if (region := self._region_at(view.address)) and region.kind is not Kind.DEVICE:
                self.protection.guard(region, view.address, view.end, bool(mode), item)
        self.protection.close()

    def _waiting_conflict(self, address: int, writes: bool) -> Record | None:
        """The host may still fill a source if a kernel ahead of the copy is polling, since that may be for the host."""
        is_gated = any(item.polls for item in self.pending.values())
        for task, item in self.pending.items():
            for mode, view in declared_views(task.work) if task.work else ():
                if (mode or (writes and not is_gated)) and view.is_dense and view.address <= address < view.end:
                    return Record(item, mode, None)
        return None

    def watch(self, address: int, finding: Finding) -> None:
        """An undefined word that has reached the host. It is marked, so that its reuse does not pass for a read."""
        if len(self._watched) == _BREAKPOINTS:
            self.unwatch(View(next(iter(self._watched)), WORD))
        View(address, WORD).memory[:] = _MARK
        if (breakpoint := self.protection.break_at(address)) >= 0:
            self._watched[address] = breakpoint, finding

    def unwatch(self, view: View) -> None:
        for address in [each for each in self._watched if view.address <= each < view.end]:
            os.close(self._watched.pop(address)[0])

    def _judge_value(self, address: int, is_moved: bool) -> int:
        _, finding = self._watched.get(address, (0, None))
        self.unwatch(View(address, WORD))
        if finding and not (is_moved or host.lock.is_held) and (View(address, WORD).memory == _MARK).all():
            message = finding.message.replace("its value reaches the host", "the host uses its value")
            sides = call_sites.side("uses it"), *finding.sides
            self._reporter.add("", replace(finding, message=message, sides=sides))
        return RETRY

    def wait_for(self, item: Item) -> None:
        self._order.wait_for(item)
        self.protection.release(self._order.known)

    def _judge(self, address: int, writes: int) -> int:
        """Runs in a signal handler, on the thread that has touched a protected page or a watched word."""
        if writes >= BREAKPOINT:
            return self._judge_value(address, is_moved=writes > BREAKPOINT)
        region = self._region_at(address) or self._region_at(address & -PAGESIZE)
        if region is None:
            return self._judge_freed(address, writes)
        running = [(task, item) for task, item in list(self.pending.items()) if task.is_running]
        calls = [item for task, item in running if isinstance(task.work, HostFunction)]
        is_call = bool(calls) and threading.current_thread().name == calls[0].name
        if not is_call and (host.lock.is_held or call_sites.is_in_runtime(sys._getframe().f_back)):
            self.protection.open_around(region, address)
            return RETRY
        with host.lock:
            for item in calls if is_call else ():
                self.wait_for(item)
            return self._judge_host(region, address, writes, is_call)

    def _judge_host(self, region: Region, address: int, writes: int, is_call: bool) -> int:
        side, buffer = call_sites.side(_verb(writes)), self.buffers.at(address)
        if region.kind is Kind.DEVICE:
            message = f"The host {_verb(writes)} {buffer.name if buffer else region.name}, which is device memory. "
            message += "On a machine with a GPU that is a segmentation fault."
            mend = "Copy the data to the host first, or use managed memory."
            compiled = call_sites.native_side(_verb(writes)) if host.is_python else None
            self._reporter.add("", finding_at("host-access", message, mend, [side, compiled], buffer, address))
            self.protection.open(region, region.start, region.end)
            return RETRY
        record = self._order.host_conflict(address, writes > 0, self._order.known)
        if (record := record or (None if is_call else self._waiting_conflict(address, writes > 0))) is None:
            return self.protection.step(region, address)
        if record.mode & Mode.STRONG:  # a flag, through which the kernel and the host hand data over
            self.wait_for(record.item)
        else:
            self._reporter.add("", host_finding(side, _verb(writes), record, buffer, address))
            self.protection.dismiss(region, address)
        return RETRY

    def _judge_freed(self, address: int, writes: int) -> int:
        if (buffer := self.buffers.at(address)) and buffer.freed:
            self._reporter.add("", freed_finding("The host", [call_sites.side(_verb(writes))], buffer, address))
        return FOREIGN

    def report_leaks(self) -> None:
        """Python's libraries keep their memory for as long as the process lives."""
        for whole, region in self._owners.items():
            if region.pages is not None and not (host.is_python or self._reporter.has_fault):
                mend = "Free it with cudaFree, or with cudaFreeHost if it is pinned."
                message = f"The program ends without freeing {whole.name}."
                self._reporter.add("", finding_at("leak", message, mend, [whole.made]), is_note=True)


def declared_views(work: Work) -> list[tuple[int, View]]:
    return [(mode, View(*each[:4])) for mode, side in enumerate((work.reads, work.writes)) for each in side]


def _verb(writes: int) -> str:
    return "touches" if writes < 0 else "writes" if writes else "reads"
