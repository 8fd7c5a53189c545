"""Launches together, simulated a whole cluster at a time.

They compete for room on a GPU's SMs, its throughput and its ports, and wait for one another's writes. When any warp of
a cluster waits, the whole cluster falls behind by that much.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Collection, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import simpy

from warpglass.hardware.occupancy import Occupancy
from warpglass.hardware.spec import GpuSpec
from warpglass.timing.chip.state import Machine
from warpglass.timing.jit import Array
from warpglass.timing.outcome import Outcome
from warpglass.timing.overlap.marks import Key, Mark, Traffic, key_of
from warpglass.timing.result import Profile
from warpglass.timing.trace.records import SECTOR_BYTES

Process: TypeAlias = Generator[simpy.Event, Any, None]

_RESOLUTION_US = 1e-4


class Pace:
    """How a launch's clusters get on by themselves, by the model of the SM.

    Times are microseconds from a cluster's start. One that was not simulated goes as the nearest that was.
    """

    def __init__(self, outcome: Outcome, profile: Profile, keys: Collection[Key]) -> None:
        timing, dispatch = outcome.slowest, outcome.chip.dispatch
        machine, self.profile, self.dispatch = timing.machine, profile, dispatch
        self.cycle_us = 1 / timing.clock_mhz
        self._simulated: list[int] = timing.sample.clusters[timing.ran].tolist()
        self._turns: list[int] = np.flatnonzero(timing.ran).tolist()
        starts = machine.clusters["start"]
        durations = (machine.clusters["end"] - starts) * self.cycle_us * timing.stretch
        self._durations: list[float] = durations.tolist()
        self._times: dict[tuple[int, int, Key], list[tuple[float, float]]] = defaultdict(list)
        site_keys = [key_of(op) for op in outcome.matching.sites.ops]
        wanted = [site for site, key in enumerate(site_keys) if key in keys]
        records, warps = machine.records, dispatch.cluster_blocks * outcome.chip.occupancy.demand.warps
        for index in np.flatnonzero(np.isin(records["site"], wanted) & (records["lanes"] != 0)).tolist():
            turn, warp = divmod(int(records["warp"][index]), warps)
            issued, done = np.maximum(machine.reached[_timed(machine, index)] - starts[turn], 0) * self.cycle_us
            self._times[turn, warp, site_keys[records["site"][index]]].append((issued, done))
        running_us = sum(map(self.duration, range(dispatch.clusters)))
        self.load = {name: each.fraction * profile.time_us / running_us for name, each in profile.throughput.items()}

    def _turn(self, cluster: int) -> int:
        above = min(bisect_left(self._simulated, cluster), len(self._simulated) - 1)
        below = max(above - 1, 0)
        is_same_wave = self._simulated[below] // self.dispatch.groups == cluster // self.dispatch.groups
        return self._turns[below if is_same_wave else above]

    def duration(self, cluster: int) -> float:
        return self._durations[self._turn(cluster)]

    def times(self, cluster: int, mark: Mark, turns: int) -> tuple[float, float]:
        """When a mark issues, and when it would be complete in the GPU's own memory. `turns` counts its like."""
        found, end = self._times.get((self._turn(cluster), mark.warp, mark.traits.key)), self.duration(cluster)
        if not found:  # the simulated cluster never came here: a wait then comes first, and anything else last
            is_wait = not mark.written and not mark.traits.form_name.endswith("launch_dependents")
            return (0, 0) if is_wait else (end, end)
        if mark.turn < len(found):
            issued, done = found[mark.turn]
        else:
            issued, done = found[-1]
            later = (end - done) * (mark.turn + 1 - len(found)) / (turns + 1 - len(found))
            issued, done = issued + later, done + later
        return min(issued, end), min(done, end)


def _timed(machine: Machine, index: int) -> int:
    """A record that no machine instruction stands for takes the time of the one before it."""
    warps = machine.records["warp"]
    while index and not machine.reached[index, 1] and warps[index - 1] == warps[index]:
        index -= 1
    return index


def _shares(occupancy: Occupancy) -> Array:
    """Of an SM's block slots, warps, registers and shared memory, for one block."""
    sm = occupancy.spec.sm
    taken = 1, occupancy.demand.warps, occupancy.allocated_registers, occupancy.allocated_shared_bytes
    return np.divide(taken, (sm.max_blocks, sm.max_warps, sm.registers, sm.shared_bytes))


class Port:
    """One direction of a GPU's links, which carries packets in the order that they come."""

    def __init__(self, env: simpy.Environment, gb_per_s: float) -> None:
        self._env, self._bytes_per_us, self._free = env, gb_per_s * 1e3, 0.0

    def carry(self, size: float) -> float:
        """Gives when the last byte has passed."""
        self._free = max(self._free, self._env.now) + size / self._bytes_per_us
        return self._free


class Gpu:
    def __init__(self, env: simpy.Environment, spec: GpuSpec) -> None:
        self._env = env
        self.outward, self.inward = (Port(env, spec.links.nvlink_gb_per_s or 0) for _ in range(2))
        self._taken = np.zeros((spec.sms, 4))
        self.vacancy = env.event()
        self._running: dict[Pace, int] = {}  # clusters that are not waiting
        self._stretch, self._work_us, self._seen_us = 1.0, 0.0, 0.0

    def place(self, pace: Pace) -> Array | None:
        """The emptiest SMs that have room for a cluster's blocks, if there are enough."""
        after = (self._taken + _shares(pace.profile.occupancy)).max(axis=1)
        sms = np.argsort(after, kind="stable")[: pace.dispatch.cluster_blocks]
        if after[sms[-1]] > 1 + 1e-9 and self._taken[sms].any():
            return None
        self._taken[sms] += _shares(pace.profile.occupancy)
        return sms

    def vacate(self, pace: Pace, sms: Array) -> None:
        self._taken[sms] = (self._taken[sms] - _shares(pace.profile.occupancy)).round(12)
        vacancy, self.vacancy = self.vacancy, self._env.event()
        vacancy.succeed()

    def _work_done(self) -> float:
        self._work_us += (self._env.now - self._seen_us) / self._stretch
        self._seen_us = self._env.now
        return self._work_us

    def count_running(self, pace: Pace, change: int) -> None:
        """Launches that together ask more of a resource than it has all slow down in proportion."""
        self._work_done()
        self._running[pace] = self._running.get(pace, 0) + change
        loads = [[count * load for load in each.load.values()] for each, count in self._running.items() if count]
        self._stretch = max([1, *(sum(resource) / max(1, *resource) for resource in zip(*loads, strict=False))])

    def work(self, duration_us: float) -> Process:
        """What takes so long on a GPU that does nothing else."""
        target = self._work_done() + duration_us
        while (left := target - self._work_done()) > _RESOLUTION_US:
            yield self._env.timeout(left)


class Signals:
    """A poll waits for the writes to its address that came before it passed, in the traced run.

    They form a chain of events, so that a barrier of n blocks takes n links and not n * n.
    """

    def __init__(self, env: simpy.Environment, marks: Iterable[Mark]) -> None:
        marks = sorted(marks, key=lambda mark: mark.order)
        addresses = sorted({address for mark in marks for address in mark.polled})
        self._env = env
        self._arrivals: dict[Mark, simpy.Event] = {}
        self._awaited: dict[Mark, list[simpy.Event]] = {}
        chains: dict[int, simpy.Event] = {}
        writers: dict[int, set[int]] = defaultdict(set)
        for mark in marks:
            # An atomic outside a spin loop hands out work or tickets, unless another launch is what it looks for.
            is_wait = not mark.written or mark.traits.is_spinning
            if found := [chains[a] for a in mark.polled if a in chains and (is_wait or writers[a] - {mark.launch})]:
                self._awaited[mark] = found
            for start, end in mark.written:
                for address in addresses[bisect_left(addresses, start) : bisect_left(addresses, end)]:
                    arrival = self._arrivals.setdefault(mark, env.event())
                    chains[address] = _both(env, chains[address], arrival) if address in chains else arrival
                    writers[address].add(mark.launch)

    def awaited(self, mark: Mark) -> list[simpy.Event]:
        return self._awaited.get(mark, [])

    def is_polled(self, mark: Mark) -> bool:
        return mark in self._arrivals

    def arrive(self, mark: Mark, time: float) -> None:
        if mark in self._arrivals:
            self._env.timeout(time - self._env.now).callbacks.append(self._arrivals[mark].trigger)


def _both(env: simpy.Environment, first: simpy.Event, second: simpy.Event) -> simpy.Event:
    """Unlike simpy's own conditions, it does not gather the values of a whole chain."""
    both, pending = env.event(), {first, second}

    def note(event: simpy.Event) -> None:
        pending.discard(event)
        if not pending:
            both.succeed()

    for event in tuple(pending):
        event.callbacks.append(note)
    return both


@dataclass(frozen=True)
class World:
    env: simpy.Environment
    spec: GpuSpec
    gpus: Mapping[int, Gpu]
    signals: Signals


@dataclass(frozen=True, eq=False)
class Part:
    """What the simulation knows of a launch. `after` is the place of the one before it in its stream."""

    pace: Pace
    clusters: Mapping[int, Sequence[Mark]]
    gpu: int = 0
    after: int | None = None
    is_programmatic: bool = False

    @property
    def signals(self) -> bool:
        """Whether its marks hold addresses."""
        return any(mark.polled or mark.written for marks in self.clusters.values() for mark in marks)


class Grid:
    def __init__(self, world: World, part: Part, before: Grid | None) -> None:
        self.world, self.part, self.pace, self.before = world, part, part.pace, before
        self.gpu, env = world.gpus[part.gpu], world.env
        self.begun, self.triggered, self.ended, self._emptied = (env.event() for _ in range(4))
        self.start_us = self.end_us = self.waiting_us = 0.0
        self.link_bytes = self.residents = 0
        self._silent = self._unfinished = part.pace.dispatch.clusters
        self._flush_us = world.spec.sync.fence_latency * part.pace.cycle_us
        env.process(self._live())

    def _live(self) -> Process:
        env, before, dispatch = self.world.env, self.before, self.pace.dispatch
        if before:
            yield before.begun if self.part.is_programmatic else before.ended
        yield env.timeout(self.pace.profile.launch_overhead_us)
        if before and not before.triggered.processed:
            yield before.triggered
        for index in range(dispatch.clusters):
            while self.residents >= dispatch.wave or (sms := self.gpu.place(self.pace)) is None:
                yield self.gpu.vacancy
            if not index:
                self.start_us = env.now
                self.begun.succeed()
            self.residents += 1
            env.process(_Cluster(self, index, self.part.clusters.get(index, ())).live(sms))
            yield env.timeout(dispatch.cluster_blocks / self.world.spec.launch.blocks_per_us)
        yield self._emptied
        if before:
            yield before.ended
        yield env.timeout(max(self.end_us - env.now, 0))
        self.end_us = env.now
        self.ended.succeed()

    def note_trigger(self) -> None:
        self._silent -= 1
        if not self._silent:
            self.world.env.timeout(self._flush_us).callbacks.append(self.triggered.trigger)

    def note_end(self, acknowledged_us: float) -> None:
        self.end_us = max(self.end_us, acknowledged_us)
        self._unfinished -= 1
        if not self._unfinished:
            self._emptied.succeed()

    def await_flush(self) -> Process:
        """Until what this launch wrote is visible to a programmatic launch after it."""
        yield self.ended
        yield self.world.env.timeout(max(self.end_us + self._flush_us - self.world.env.now, 0))


class _Cluster:
    def __init__(self, grid: Grid, index: int, marks: Sequence[Mark]) -> None:
        self._grid, self._world, self._env = grid, grid.world, grid.world.env
        self._duration, self._has_triggered = grid.pace.duration(index), False
        self._latency = grid.world.spec.links.nvlink_latency_us
        self._acknowledged = self._held = 0.0  # when its writes are known to have arrived, and when it may end
        self._returns: dict[Mark, float] = {}
        turns, floor = Counter((mark.warp, mark.traits.key) for mark in marks), 0.0
        self._steps: list[tuple[float, int, bool, Mark]] = []
        for number, mark in enumerate(sorted(marks, key=lambda mark: mark.order)):
            issued, done = grid.pace.times(index, mark, turns[mark.warp, mark.traits.key])
            if self._world.signals.awaited(mark):  # what it waits for may answer this cluster's earlier signals
                issued = max(issued, floor)
            if self._world.signals.is_polled(mark):
                floor = max(floor, issued)
            self._steps.append((issued, number, False, mark))
            if mark.reads:
                self._steps.append((max(issued, done), number, True, mark))
        self._steps.sort(key=lambda step: step[:3])

    def live(self, sms: Array) -> Process:
        grid, reached = self._grid, 0.0
        grid.gpu.count_running(grid.pace, 1)
        for time, _, is_return, mark in self._steps:
            yield from grid.gpu.work(time - reached)
            reached = time
            yield from self._stall(self._until(self._returns.pop(mark))) if is_return else self._issue(mark)
        yield from grid.gpu.work(self._duration - reached)
        yield from self._stall(self._until(self._held))
        grid.gpu.count_running(grid.pace, -1)
        self._trigger()
        grid.note_end(self._acknowledged)
        yield self._env.timeout(self._world.spec.launch.block_latency * grid.pace.cycle_us)
        grid.residents -= 1
        grid.gpu.vacate(grid.pace, sms)

    def _until(self, time: float) -> Process:
        if time > self._env.now:
            yield self._env.timeout(time - self._env.now)

    def _stall(self, wait: Process) -> Process:
        grid, since = self._grid, self._env.now
        for event in wait:
            if not event.processed:
                grid.gpu.count_running(grid.pace, -1)
                yield event
                grid.gpu.count_running(grid.pace, 1)
        grid.waiting_us += (self._env.now - since) / grid.pace.dispatch.clusters

    def _trigger(self) -> None:
        if not self._has_triggered:
            self._has_triggered = True
            self._grid.note_trigger()

    def _issue(self, mark: Mark) -> Process:
        grid, name = self._grid, mark.traits.form_name
        if name == "griddepcontrol.launch_dependents":
            self._trigger()
        elif name == "griddepcontrol.wait" and grid.before and grid.part.is_programmatic:
            yield from self._stall(grid.before.await_flush())
        yield from self._stall(event for event in self._world.signals.awaited(mark))
        if mark.releases:
            yield from self._stall(self._until(self._acknowledged))
        if mark.reads:
            self._returns[mark] = self._carry(mark, mark.reads, outward=False) + 2 * self._latency
        arrival = self._env.now + self._world.spec.l2.near_latency * grid.pace.cycle_us
        if mark.writes:
            sent = self._carry(mark, mark.writes, outward=True)
            arrival, self._acknowledged = sent + self._latency, max(self._acknowledged, sent + 2 * self._latency)
            self._held = max(self._held, self._acknowledged if name.startswith("fabric") else sent)
        self._world.signals.arrive(mark, arrival)

    def _carry(self, mark: Mark, traffic: Mapping[int, Traffic], outward: bool) -> float:
        """Gives when the ports are through with it. The switch copies a multicast, and reduces one."""
        header, own = self._world.spec.links.nvlink_header_bytes, self._grid.gpu
        sizes = {peer: each.wire_sectors * SECTOR_BYTES + each.packets * header for peer, each in traffic.items()}
        once = max if "multimem" in mark.traits.key[1] else sum
        self._grid.link_bytes += once(each.size for each in traffic.values())
        done = (own.outward if outward else own.inward).carry(once(sizes.values()))
        for peer, size in sizes.items():
            other = self._world.gpus[peer]
            done = max(done, (other.inward if outward else other.outward).carry(size))
        return done
