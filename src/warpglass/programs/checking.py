"""Checks all the work of a process: each kernel by itself, and the order of work items and of the host's accesses."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from weakref import WeakKeyDictionary

from warpglass.check import conflicts, undefined
from warpglass.check.allocations import Buffer
from warpglass.check.arguments import Autotuning, TensorMaps, gap_findings
from warpglass.check.causes import report_of
from warpglass.check.checker import Checker, run_checked
from warpglass.check.findings import Finding, Report, Side
from warpglass.check.footprints import Access, View, union
from warpglass.check.happens_before import HappensBefore, Item
from warpglass.check.native.state import Mode
from warpglass.check.symbols import kernel_name
from warpglass.cuda import gate
from warpglass.engine.memory import Allocation
from warpglass.programs import call_sites
from warpglass.programs.checked_memory import CheckedMemory, declared_views
from warpglass.programs.records import Reporter
from warpglass.runtime.host import host
from warpglass.runtime.launches import KernelLaunch, prepare_together
from warpglass.runtime.memory import Kind, Region
from warpglass.runtime.observers import Observer
from warpglass.runtime.status import CudaError
from warpglass.runtime.tasks import Stream, Task
from warpglass.runtime.transfers import Copy
from warpglass.runtime.work import HostFunction, NodeType, Work

_ALLOCATING = {NodeType.ALLOCATE: conflicts.ALLOCATES, NodeType.FREE: conflicts.FREES}


def _stream_name(stream: Stream) -> str:
    name = f"stream {stream.number}" if stream.number else "the default stream"
    return f"{name} of GPU {stream.device}" if stream.device else name


def _host_sides(work: Work) -> list[Side]:
    """An extension's launch has a line of C++ as well as one of Python."""
    is_extension = isinstance(work, KernelLaunch) and not work.raises and host.is_python
    return [call_sites.side("issues it"), *([call_sites.native_side("launches it")] if is_extension else [])]


def _view_of(argument: Allocation) -> View:
    size, shape, strides = argument.layout or (0, (), ())
    return View(argument.own_range[0], size, shape, tuple(map(abs, strides)))


class ProgramChecker(Observer):
    follows_blocks = True

    def __init__(self, strict: bool, seed: int | None) -> None:
        self._strict, self._seed = strict, seed
        self._order, self._reporter = HappensBefore(), Reporter(strict)
        self._memory = CheckedMemory(self._order, self._reporter)
        self._buffers = self._memory.buffers
        self._tensor_maps, self._tunings = TensorMaps(self._buffers), dict[str, Autotuning]()
        self._captured = WeakKeyDictionary[Work, tuple[list[Side], list[Buffer]]]()
        self._running: Item | None = None
        self._capturing: dict[Buffer, int] = {}  # what the open captures use, and on which thread

    def allocated(self, region: Region, start: int, size: int) -> None:
        self._memory.allocated(region, start, size)

    def freed(self, region: Region, start: int, size: int) -> None:
        if (item := self._running) and item.name == conflicts.FREES and region.is_freed:
            self._compare({item: [Access(Mode.WRITES, self._order.used_pages(start, start + size))]})
        side = replace(item.issue, action="frees it") if item and item.issue else call_sites.side("frees it")
        self._memory.freed(region, start, size, side)

    def captured(self, work: Work) -> None:
        self._captured[work] = _host_sides(work), self._blocks_of(work)
        self._capturing |= dict.fromkeys(self._buffers_of(work), threading.get_ident())

    def _blocks_of(self, work: Work) -> list[Buffer]:
        """A caching allocator's, which may hold other tensors by the time that the work runs."""
        return [each for each in self._buffers_of(work) if each.is_block] if self._memory.has_blocks else []

    def _buffers_of(self, work: Work) -> list[Buffer]:
        if isinstance(work, KernelLaunch):
            starts = [each.start for each in work.allocations]
        else:
            starts = [each.address for each in (*work.reads, *work.writes)]
        return [buffer for start in starts if (buffer := self._buffers.at(start))]

    def issued(self, task: Task) -> None:
        work = task.work
        item = task.item = Item(self._order.known, [each.item for each in task.after if each.item])
        if work is None:
            if all(each.epoch for each in item.after):
                self._order.start(item)
            return
        sides = [call_sites.side("launches the graph")] if task.node else _host_sides(work)
        stream: str | None = _stream_name(task.stream)
        if not task.node and task.parent and (parent := task.parent.item) and parent.issue:
            sides, stream = [parent.issue, *parent.callers], f"a stream of {parent.name}'s"
        self._describe(item, work, sides, stream, is_replay=bool(task.node))
        if isinstance(work, KernelLaunch) and work.is_programmatic:
            earlier = (each.item for each in task.after if each.item and each.stream is task.stream)
            item.overlaps = next((each for each in earlier if each.is_kernel_node), None)
        if not (host.serves_cuda and gate.process().captures):
            self._capturing.clear()
        elif item.is_kernel_node and not task.stream.number:
            for buffer in self._buffers_of(work):
                if self._capturing.get(buffer) == item.thread or (self._memory.is_pooled(buffer) and not buffer.freed):
                    self._reporter.add(work.name, conflicts.escape_finding(item, buffer))
                    break
        self._memory.pending[task] = item
        self._memory.protection.install()
        if not task.is_ready:
            self._memory.guard_waiting(item, work)

    def extended(self, task: Task) -> None:
        if task.item:
            task.item.after = [each.item for each in task.after if each.item]

    def _describe(self, item: Item, work: Work, sides: Sequence[Side], stream: str | None, is_replay: bool) -> None:
        captured_at, blocks = self._captured.get(work, ([], [])) if is_replay else ([], [])
        issue, *item.callers = [*captured_at, *sides]
        item.issue, item.is_replay, item.thread = replace(issue, stream=stream), is_replay, threading.get_ident()
        item.name = _ALLOCATING.get(work.kind) or kernel_name(work.name).partition(".")[0]
        item.is_kernel_node, item.is_kernel = work.kind is NodeType.KERNEL, isinstance(work, KernelLaunch)
        item.symbol, item.polls = (work.name, work.polls) if isinstance(work, KernelLaunch) else ("", False)
        item.buffers = blocks if is_replay else self._blocks_of(work)

    def execute(self, tasks: Sequence[Task]) -> bool:
        works: dict[Item, Work] = {each.item: each.work for each in tasks if each.item and each.work}
        if launches := {item: work for item, work in works.items() if isinstance(work, KernelLaunch)}:
            self._launch(launches, tasks[0].trial)
        else:
            self._run(*next(iter(works.items())))
        return True

    def executed(self, task: Task) -> None:
        if item := self._memory.pending.pop(task, None):
            self._order.start(item)
            if isinstance(task.work, HostFunction):  # which may tell the other threads that it has run
                self._memory.wait_for(item)
        self._running = None
        self._memory.protection.close()

    def waited(self, task: Task) -> None:
        if task.item:
            self._memory.wait_for(task.item)

    def delays(self, task: Task) -> bool:
        """torch's allocators ask after events at every turn. An early yes would order what a slower GPU does not."""
        is_known = task.item is None or (bool(task.item.epoch) and task.item.is_in(self._order.known))
        return not is_known and call_sites.is_in_allocator()

    def refused(self, call: str, error: CudaError) -> None:
        self._reporter.refused(call, error, self._buffers)

    def asked_for_error(self) -> None:
        self._reporter.withdraw_refusals()

    def ended(self) -> None:
        self._memory.report_leaks()
        self._reporter.flush()

    def _run(self, item: Item, work: Work) -> None:
        modes = declared_views(work)
        reads, writes = ([view for mode, view in modes if mode == side] for side in (Mode.READS, Mode.WRITES))
        self._running, self._reporter.operations = item, self._reporter.operations + 1
        if work.kind is NodeType.ALLOCATE and (new := self._memory.latest) and not item.is_replay:
            self._compare({item: [Access(Mode.WRITES, View(new.start, new.end - new.start).pages())]})
        footprint = [Access(mode, view.pages()) for mode, view in modes if not self._is_staged(work, view)]
        whole = (self._buffers.at(view.address) for _, view in modes)
        item.buffers = [*item.buffers, *(each for each in whole if each and not each.is_block)]
        self._compare({item: footprint})
        self._report_freed(item, footprint)
        self._memory.open([*reads, *writes])
        if not work.is_repeatable:
            work.run()
            undefined.define(self._buffers, writes)
        elif _has_lost_blocks(item):
            work.run()
            self._memory.define_roughly(footprint)
        elif isinstance(work, Copy):
            work.run()
            self._memory.unwatch(writes[0])
            if download := undefined.copy(self._buffers, writes[0], reads[0], item.issue):
                self._reporter.add("", download.finding, is_note=not download.is_used)
                if download.word and not download.is_used:
                    self._memory.watch(download.word, download.finding)
        else:
            for finding in undefined.run_operator(self._buffers, item.name, reads, writes, work.run, item.issue):
                self._reporter.add("", finding)
        for tuning in self._tunings.values():
            tuning.restore(union(each.pages for each in footprint if each.mode))
        self._memory.guard(item, footprint)

    def _is_staged(self, work: Work, view: View) -> bool:
        """A copy is done with pageable memory when its call returns."""
        is_unknown = isinstance(work, Copy) and work.memory.kind_of(view.address, 0) is Kind.PAGEABLE
        return is_unknown and not self._buffers.at(view.address)

    def _launch(self, launches: dict[Item, KernelLaunch], trial: str | None) -> None:
        checkers: dict[Item, Checker] = {}
        with ExitStack() as stack:
            for item in launches:
                buffers = None if _has_lost_blocks(item) else self._buffers
                checkers[item] = stack.enter_context(closing(Checker(self._strict, self._seed, buffers, True)))
            observers = {launch: checkers[item] for item, launch in launches.items()}
            fault = run_checked(checkers.values(), lambda: prepare_together(observers))
            reports: dict[Item, Report] = {}
            for item, checker in checkers.items():
                own_fault = fault if fault and checker.is_stopped_by(fault) else None
                reports[item] = report_of(checker, launches[item].name, own_fault)
                if checker.buffers:
                    item.buffers = checker.touched_buffers
                item.triggers_early = checker.triggers_early
                checker.keep_origins()
        for item, report in reports.items():
            self._reporter.add_launch(report, launches[item].kernel.ptx, item.issue)
            if report.completed:
                self._report_freed(item, report.footprint)
        self._compare({item: report.footprint for item, report in reports.items()})
        for item, report in reports.items():
            self._check_arguments(item, launches[item], report.footprint, trial)
            if _has_lost_blocks(item):
                self._memory.define_roughly(report.footprint)
            self._memory.guard(item, report.footprint)
        if fault:
            raise fault

    def _compare(self, footprints: dict[Item, Sequence[Access]]) -> None:
        for conflict in self._order.run(footprints):
            kernel = conflict.later.item.symbol or conflict.earlier.item.symbol
            self._reporter.add(kernel, conflicts.conflict_finding(conflict, self._buffers.at(conflict.address)))

    def _report_freed(self, item: Item, footprint: Sequence[Access]) -> None:
        """The engine itself stops a kernel at an allocation that has been freed, but not at a block."""
        for buffer in item.buffers:
            is_stale = buffer.freed and (item.is_replay or not buffer.is_block)
            finding = conflicts.stale_finding(item, footprint, buffer) if is_stale else None
            if finding and not (buffer.is_block and self._memory.is_in_graph_pool(buffer)):
                self._reporter.add(item.symbol, finding)

    def _check_arguments(
        self, item: Item, launch: KernelLaunch, footprint: Sequence[Access], trial: str | None
    ) -> None:
        side, name = item.issue and replace(item.issue, action=f"launches {item.name}"), launch.name
        views = {each.name: _view_of(each) for each in launch.allocations if each.layout}
        found: list[tuple[Finding | None, bool]] = [(each, False) for each in gap_findings(views, footprint, side)]
        found += self._tensor_maps.findings(footprint, side)
        if trial is None and name in self._tunings:
            found.append((self._tunings.pop(name).finding(footprint, self._buffers, side), False))
        elif trial is not None and name not in self._tunings:
            self._tunings[name] = Autotuning(footprint)
        for finding, is_note in found:
            if finding:
                self._reporter.add(name, finding, is_note)


def _has_lost_blocks(item: Item) -> bool:
    """Whether a caching allocator has taken back blocks that it uses, so that other tensors' shadows may lie there."""
    return any(each.is_block and each.freed for each in item.buffers)
