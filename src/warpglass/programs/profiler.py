"""The observer that each process of a profiled command has. It sends what the process's timelines hold."""

from __future__ import annotations

import itertools
import os
import sys
import threading
from collections import Counter, defaultdict
from dataclasses import replace
from typing import NamedTuple
from weakref import WeakKeyDictionary

from warpglass import operators
from warpglass.engine.device import Device
from warpglass.hardware.spec import GpuSpec
from warpglass.programs import call_sites, member, session
from warpglass.report.profile import progress
from warpglass.report.program.records import Item, Kind, Label, Origin, Peak, Stretch
from warpglass.runtime import memory
from warpglass.runtime.collectives import Collective
from warpglass.runtime.host import host
from warpglass.runtime.launches import KernelLaunch
from warpglass.runtime.memory import Region
from warpglass.runtime.observers import Observer
from warpglass.runtime.options import is_chosen
from warpglass.runtime.prediction import Prediction
from warpglass.runtime.tasks import Task
from warpglass.runtime.timeline import Range, Span
from warpglass.runtime.transfers import Copy
from warpglass.runtime.work import Work
from warpglass.timing.result import Dim3, Profile

_ALIGNED = 16
_WAITING = "waiting for the GPU"
_MOST_RANGES = 64  # a program may never close those that it opens


class Sent(NamedTuple):
    """`record` is a `Launched`, one of a program's records, or the GpuSpec of those that follow."""

    process: int
    device: int
    record: object


class Launched(NamedTuple):
    """Launches of one `shape` differ at most in their data. With none, it was left out."""

    kernel: str
    grid: Dim3
    block: Dim3
    shape: int | None = None
    trial: str | None = None
    time_us: float = 0.0
    overlap_us: float = 0.0
    profile: Profile | None = None
    problem: str | None = None


class _Issue(NamedTuple):
    origin: Origin
    ranges: tuple[str, ...]
    called_us: float
    cut_us: float
    memory: tuple[int, int]


class _MemoryUse:
    """Which lines hold a GPU's memory: a caching allocator's blocks, and the allocations that it does not cut up."""

    def __init__(self) -> None:
        self._live: dict[int, tuple[Origin, int]] = {}
        self._holders = Counter[Origin]()
        self._regions = set[Region]()
        self._fresh: list[tuple[Region, Origin]] = []  # it is not yet known whether these will be cut up
        self._used = self._reserved = self._recent = self._most_reserved = 0
        self._peak = self._told = Peak(0, 0, {})

    def allocate(self, region: Region, start: int, size: int) -> None:
        if region not in self._regions:
            self._regions.add(region)
            self._fresh.append((region, _origin()))
            self._reserved += size
            self._most_reserved = max(self._most_reserved, self._reserved)
        else:
            self._settle()
            self._release(start)
            self._hold(start, size, _origin())

    def free(self, region: Region, start: int, size: int) -> None:
        self._settle()
        self._release(start)
        if region.is_freed:
            self._regions.discard(region)
            self._reserved -= size

    def sample(self) -> tuple[int, int]:
        """The most that was in use since the last call, and what is reserved."""
        self._settle()
        recent, self._recent = max(self._recent, self._used), 0
        return recent, self._reserved

    def new_peak(self) -> Peak | None:
        """If it has changed since the last call."""
        self._settle()
        self._note_peak()
        told, self._told = self._told, self._peak._replace(reserved_bytes=self._most_reserved)
        return self._told if told[:2] != self._told[:2] else None

    def _settle(self) -> None:
        while self._fresh:
            region, origin = self._fresh.pop()
            if region.blocks is None:
                self._hold(region.start, region.size, origin)

    def _hold(self, start: int, size: int, origin: Origin) -> None:
        self._live[start] = origin, size
        self._holders[origin] += size
        self._used += size
        self._recent = max(self._recent, self._used)

    def _release(self, start: int) -> None:
        if start in self._live:
            self._note_peak()
            origin, size = self._live.pop(start)
            self._holders[origin] -= size
            self._used -= size

    def _note_peak(self) -> None:
        if self._used > self._peak.used_bytes:
            self._peak = Peak(self._used, 0, {origin: size for origin, size in self._holders.items() if size})


class Profiler(Observer):
    follows_blocks = True

    def __init__(self) -> None:
        self._begin()
        self._captured = WeakKeyDictionary[Work, Origin]()
        self._memory_use = defaultdict[int, _MemoryUse](_MemoryUse)
        os.register_at_fork(after_in_child=self._begin)
        if exits := sys.modules.get("multiprocessing.util"):  # its forked workers end with `os._exit`
            exits.Finalize(None, host.finish_work, exitpriority=-1)
            exits.Finalize(None, self.ended, exitpriority=-2)
        host.progress = lambda kernel: progress.shown(kernel, "profiling")

    def _begin(self) -> None:
        self._process, self._device = os.getpid(), 0
        self._spec: GpuSpec | None = None
        self._labels: dict[Label, int] = {}
        self._issues: dict[Task, _Issue] = {}
        self._spans: dict[Span, tuple[Device, Label, _Issue, float]] = {}
        self._cuts = WeakKeyDictionary[Range, float]()
        self._seen_us = self._cut_us = host.clock.now_us
        self._is_trying = False

    def _send(self, record: object, device: Device | int | None = None) -> None:
        spec = device.spec if isinstance(device, Device) else self._spec or session.settings().spec
        self._device = device.number if isinstance(device, Device) else self._device if device is None else device
        if spec is not self._spec:
            self._spec = spec
            session.send(Sent(self._process, _number_of(self._device), spec))
        session.send(Sent(self._process, _number_of(self._device), record))

    def _tick(self, issues_work: bool = False) -> float:
        """Gives the host's time at the event before. All time from a trial's first work on is cut out."""
        before_us, self._seen_us = self._seen_us, host.clock.now_us
        self._is_trying = host.trial.get() is not None and (self._is_trying or issues_work)
        if self._is_trying:
            for each in host.ranges.values():
                self._cuts.setdefault(each, self._cut_us)
            self._cut_us += self._seen_us - before_us
        return before_us

    def allocated(self, region: Region, start: int, size: int) -> None:
        if region.kind >= memory.Kind.DEVICE:
            self._memory_use[region.device].allocate(region, start, size)

    def freed(self, region: Region, start: int, size: int) -> None:
        if region.kind >= memory.Kind.DEVICE:
            self._memory_use[region.device].free(region, start, size)

    def captured(self, work: Work) -> None:
        self._captured[work] = _origin(work)

    def issued(self, task: Task) -> None:
        called_us = self._tick(task.work is not None)
        if isinstance(task.work, Collective) and not self._spec:  # or its ranks might seem to live one after another
            self._send(None, task.stream.device)
        if task.work and task.trial is None:
            origin = (task.node and self._captured.get(task.work)) or _origin(task.work)
            # torch's own thread runs the backward pass, for the one that has opened the ranges.
            threads = None, threading.get_ident(), origin.phase == "backward" and threading.main_thread().ident
            open_ranges = itertools.islice(reversed(host.ranges.values()), _MOST_RANGES)
            ranges = tuple(dict.fromkeys(each.name for each in open_ranges if each.thread in threads))
            memory_use = self._memory_use[task.stream.device].sample()
            self._issues[task] = _Issue(origin, ranges, called_us, self._cut_us, memory_use)

    def predicted(self, task: Task, prediction: Prediction) -> None:
        if isinstance(launch := task.work, KernelLaunch) and is_chosen(launch.name, host.options.kernels):
            times = prediction.time_us, prediction.overlap_us
            problem = str(prediction.error) if prediction.error else None
            record = Launched(*_named(launch), prediction.shape, task.trial, *times, prediction.profile, problem)
            self._send(record, launch.kernel.device)

    def scheduled(self, task: Task, device: Device, spec: GpuSpec) -> None:
        issue, work, span = self._issues.pop(task, None), task.work, task.span
        if issue and work and span and span.costs:
            flaw, saving_us = _flaw(work, spec)
            is_roofline = any(each.is_roofline for each in span.costs)
            label = Label(work.name, _kind(work), issue.origin, issue.ranges, bool(task.node), is_roofline, flaw)
            if isinstance(work, Collective):
                label = label._replace(link="pair" if work.is_between_pairs else "group")
            self._spans[span] = device, label, issue, saving_us

    def executed(self, task: Task) -> None:
        self._tick()
        if isinstance(work := task.work, KernelLaunch) and not is_chosen(work.name, host.options.kernels):
            self._send(Launched(*_named(work)), work.kernel.device)

    def placed(self, span: Span) -> None:
        if span not in self._spans or span.end_us is None:
            return
        device, label, issue, saving_us = self._spans.pop(span)
        if label not in self._labels:
            self._labels[label] = len(self._labels)
            self._send(label, device)
        cut_us = issue.cut_us
        times = issue.called_us - cut_us, span.issued_us - cut_us, span.start_us - cut_us, span.end_us - cut_us
        size = span.work.size if isinstance(span.work, Copy) else 0
        late_us = sum(each.time_us for each in span.costs if not each.kernels) if label.link else 0.0
        self._send(Item(self._labels[label], span.stream, *times, size, saving_us, *issue.memory, late_us), device)
        if label.kind == "to_device" and label.flaw and not label.is_replayed:  # the call returns once it is staged
            self._seen_us = max(self._seen_us, span.end_us)
            self._send(
                Stretch("sync", _WAITING, label.origin.site, span.issued_us - cut_us, span.end_us - cut_us), device
            )

    def waited(self, task: Task) -> None:
        start_us = self._tick()
        if self._seen_us > start_us and host.trial.get() is None and self._spec:
            times = start_us - self._cut_us, self._seen_us - self._cut_us
            self._send(Stretch("sync", _WAITING, _origin().site, *times), task.stream.device)
        self.ended()

    def left(self, range: Range) -> None:
        self._tick()
        times = range.start_us - self._cuts.pop(range, self._cut_us), self._seen_us - self._cut_us
        if host.trial.get() is None:
            site = _origin().site if range.is_sleep else None
            self._send(Stretch("sleep" if range.is_sleep else "range", range.name, site, *times))

    def ended(self) -> None:
        for device, use in self._memory_use.items():
            if peak := use.new_peak():
                self._send(peak, device)


def _origin(work: Work | None = None) -> Origin:
    """Of the calling thread, which is issuing `work`."""
    if not host.is_python:
        return Origin(call_sites.site_of(call_sites.native_side("")))
    site = (work and work.site) or host.site()
    origins = sys.modules.get("warpglass.frameworks.torch.origins")
    origin: Origin = origins.origin(site) if origins else Origin(site)
    return origin


def _number_of(device: int) -> int:
    """Among a job's GPUs, so that its ranks run side by side."""
    if not host.serves_cuda or device >= len((runtime := member.serve().runtime).gpus):
        return device
    return runtime.cluster.number_of(runtime.gpus[device].device.slot)


def _named(launch: KernelLaunch) -> tuple[str, Dim3, Dim3]:
    return launch.name, launch.geometry.grid, launch.geometry.block


def _kind(work: Work) -> Kind:
    if isinstance(work, Copy) and work.route != "device":
        return work.route
    return "kernel" if isinstance(work, KernelLaunch) else "operator"


def _flaw(work: Work, spec: GpuSpec) -> tuple[tuple[str, str] | None, float]:
    """With the time that it costs."""

    def saving_us(part: operators.Work, mended: operators.Work) -> float:
        return operators.cost(part, spec).time_us - operators.cost(mended, spec).time_us

    if isinstance(work, Copy) and work.route != "device" and not work.is_pinned:
        return ("pageable", ""), saving_us(*(operators.Copy(work.size, work.route, pinned) for pinned in (False, True)))
    for part in getattr(work, "parts", ()):
        if isinstance(part, operators.Product) and part.alignment < _ALIGNED:
            shapes = f"{part.m:,.0f} x {part.k:,} by {part.k:,} x {part.n:,}"
            finding = f"a product of {shapes} has rows that are aligned to only {part.alignment} bytes"
            return ("unaligned", finding), saving_us(part, replace(part, alignment=_ALIGNED))
    return None, 0.0
