"""A schedule, from its runs to its profile.

One run finds who waits for whom. The model of the SM then times each launch by itself, and a simulation of whole
clusters puts the launches together.
"""

from __future__ import annotations

import ctypes
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import simpy

from warpglass.engine import workers
from warpglass.engine.launch import Launch, Observer
from warpglass.engine.memory import union
from warpglass.engine.streams import Entry, linked
from warpglass.errors import KernelFault
from warpglass.hardware.spec import GpuSpec
from warpglass.timing import summary
from warpglass.timing.model import Model
from warpglass.timing.overlap.marks import AddressMap, Marker
from warpglass.timing.overlap.simulation import Gpu, Grid, Pace, Part, Signals, World
from warpglass.timing.result import Profile, Progress
from warpglass.timing.trace.tracer import Prepare


@dataclass(frozen=True)
class LaunchSpan:
    """From its first block's start to its end, in microseconds from the first launch call."""

    kernel: str
    gpu: int
    stream: int | str
    start_us: float
    end_us: float
    waiting_us: float  # of its average block: for the launch before it, for data that it polls, and for NVLink
    link_bytes: int  # that it reads and writes in other GPUs
    alone: Profile  # with nothing to wait for, and every array in its own GPU


@dataclass(frozen=True, repr=False)
class ScheduleProfile:
    spec: GpuSpec
    launches: tuple[LaunchSpan, ...]

    @property
    def time_us(self) -> float:
        return max(span.end_us for span in self.launches)

    @property
    def notes(self) -> tuple[str, ...]:
        """What the overlap of the launches rests on."""
        notes = ["How launches overlap and wait is a model that was never checked against a GPU."]
        if any(span.link_bytes for span in self.launches):
            links = self.spec.links
            notes.append(
                f"NVLink is taken to carry {links.nvlink_gb_per_s:g} GB/s each way, in {links.nvlink_latency_us:g} us, "
                f"with {links.nvlink_header_bytes:g} bytes added to each line's packet."
            )
        return tuple(notes)

    def __repr__(self) -> str:
        return f"<Profile of {len(self.launches)} launches on {self.spec.name}: {self.time_us:.1f} us>"


class Rehearsal:
    """Runs a schedule as often as its profile takes, and puts memory back."""

    def __init__(self, entries: Sequence[Entry]) -> None:
        self._entries = entries
        self._owners = [entry.prepare() for entry in entries]  # they keep the saved memory alive
        writable = union(span for launch in self._owners for span in launch.memory.writable)
        self._saved = [(start, ctypes.string_at(start, end - start)) for start, end in writable]
        self.rewind()

    def rewind(self) -> None:
        for start, content in self._saved:
            ctypes.memmove(start, content, len(content))
        self._devices = {entry.device.number: entry.device.stand_in() for entry in self._entries}

    def _launch(self, entry: Entry, observer: Observer | None = None) -> Launch:
        launch = entry.prepare(observer=observer)
        launch.device, launch.is_quiet = self._devices[entry.device.number], True
        return launch

    def _launches(self, observers: Sequence[Observer | None]) -> list[Launch]:
        self.rewind()
        return linked(self._entries, list(map(self._launch, self._entries, observers)))

    def run(self, observers: Sequence[Observer]) -> None:
        workers.run(self._launches(observers), 1)

    def _in_company(self, number: int, observer: Observer) -> Launch:
        launches = self._launches([observer if other == number else None for other in range(len(self._entries))])
        launch = launches.pop(number)
        launch.beside = launches
        return launch

    def each_launch(self) -> Iterator[Prepare]:
        """Ways to run one launch for its trace. It may poll for another stream's data, so those run beside it."""
        if sum(entry.after is None for entry in self._entries) > 1:
            yield from (partial(self._in_company, number) for number in range(len(self._entries)))
            return
        self.rewind()
        for entry in self._entries:
            yield partial(self._launch, entry)
            if entry is not self._entries[-1]:
                workers.run([self._launch(entry)], entry.device.threads)


def profile(entries: Sequence[Entry], spec: GpuSpec, progress: Progress) -> ScheduleProfile:
    return ScheduleProfile(spec, tuple(map(_span, entries, simulate(rehearse(entries, spec, progress), spec))))


def rehearse(entries: Sequence[Entry], spec: GpuSpec, progress: Progress) -> list[Part]:
    fabric, order = entries[0].device.fabric, itertools.count()
    owners = AddressMap(fabric.homes if fabric else {})
    markers = [Marker(number, entry.device.number, owners, order) for number, entry in enumerate(entries)]
    rehearsal, parts = Rehearsal(entries), []
    try:
        rehearsal.run(markers)
        for prepare, entry, marker in zip(rehearsal.each_launch(), entries, markers, strict=True):
            outcome = Model(prepare, spec, entry.carveout, True, progress).run()
            keys = {mark.traits.key for marks in marker.clusters.values() for mark in marks}
            pace = Pace(outcome, summary.summarise(outcome), keys)
            parts.append(Part(pace, marker.clusters, entry.device.number, entry.after, entry.is_programmatic))
    finally:
        rehearsal.rewind()
    return parts


def simulate(parts: Sequence[Part], spec: GpuSpec) -> list[Grid]:
    env, grids = simpy.Environment(), list[Grid]()
    signals = Signals(env, (mark for part in parts for marks in part.clusters.values() for mark in marks))
    world = World(env, spec, defaultdict(lambda: Gpu(env, spec)), signals)
    for part in parts:
        grids.append(Grid(world, part, None if part.after is None else grids[part.after]))
    env.run()
    if stuck := [grid for grid in grids if not grid.ended.triggered]:
        waiting = ", ".join(dict.fromkeys(grid.pace.profile.kernel for grid in stuck if grid.residents))
        raise KernelFault(
            f"deadlock in the predicted schedule: blocks of {waiting} hold the SMs while they wait for blocks that "
            "have no room to start; launch fewer waiting blocks, or launch them later",
            "deadlock",
        )
    return grids


def _span(entry: Entry, grid: Grid) -> LaunchSpan:
    alone = grid.pace.profile
    times = float(grid.start_us), float(grid.end_us), float(grid.waiting_us)
    return LaunchSpan(alone.kernel, entry.device.number, entry.stream, *times, grid.link_bytes, alone)


def saved_us(before: Part, after: Part, spec: GpuSpec) -> float:
    """By a programmatic launch, in a program whose launches are rehearsed one at a time."""
    # A launch may follow itself, so the second gets marks of its own.
    first = 1 + max((mark.order for marks in before.clusters.values() for mark in marks), default=0)
    later = {
        index: [replace(mark, launch=1, order=first + mark.order) for mark in marks]
        for index, marks in after.clusters.items()
    }
    producer = replace(before, gpu=0)
    plain, programmatic = (
        simulate([producer, Part(after.pace, later, after=0, is_programmatic=flag)], spec)[-1].end_us
        for flag in (False, True)
    )
    return max(float(plain - programmatic), 0)


def hidden_overhead_us(before_us: float, spec: GpuSpec) -> float:
    """After a launch that triggers only by ending, all that overlaps is the launch overhead."""
    overhead_us = spec.launch.overhead_us
    return max(min(overhead_us, before_us - overhead_us) - spec.sync.fence_latency / (spec.clock_mhz or math.inf), 0)
