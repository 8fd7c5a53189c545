"""The time of each kernel launch, from the cycle model. A repeat is not simulated again."""

from __future__ import annotations

import functools
import math
import pickle
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, TypeAlias, cast
from weakref import WeakKeyDictionary

from warpglass.engine.streams import Entry
from warpglass.errors import Error
from warpglass.files import cache
from warpglass.hardware.spec import GpuSpec
from warpglass.operators import Cost
from warpglass.operators.chip import Chip
from warpglass.ptx.steering import Steering, steering
from warpglass.runtime import pointers, repeats
from warpglass.runtime.launches import KernelLaunch, LoadedKernel
from warpglass.runtime.options import Options
from warpglass.runtime.skipping import Contents, Skipping
from warpglass.runtime.timeline import Timeline
from warpglass.runtime.work import Access
from warpglass.toolchain import locate

if TYPE_CHECKING:
    from warpglass.timing.overlap.simulation import Part
    from warpglass.timing.result import Profile

# Given a kernel's name, it shows how far that is profiled.
ProgressBar: TypeAlias = Callable[[str], AbstractContextManager[Callable[[str, float], None]]]
Key: TypeAlias = tuple[int, bytes]
# A rehearsal runs the whole grid on one thread. Libraries put triggers into long kernels that nothing depends on.
_MOST_REHEARSED_THREADS, _LONGEST_UNASKED_US = 1 << 20, 50


@dataclass(frozen=True)
class Prediction:
    """Launches of one `shape` differ at most in their data. `profile` is there only where this one was simulated.

    `time_us` is the kernel alone with cold caches, and `overlap_us` what a programmatic launch hides of that.
    `warm_gain_us` is what it gains if the L2 holds its `footprint`.
    """

    shape: int
    time_us: float = 0.0
    cost: Cost | None = None
    overlap_us: float = 0.0
    footprint: int = 0
    warm_gain_us: float = 0.0
    profile: Profile | None = None
    error: Error | None = None


def _entry(launch: KernelLaunch, stream: int = 0, after: int | None = None) -> Entry:
    return Entry(launch.prepare, launch.kernel.device, stream, after, False, launch.configuration.carveout)


class Predictor:
    def __init__(self, timeline: Timeline, options: Options, progress: ProgressBar | None, skipping: Skipping) -> None:
        self._spec, self._l2, self._options, self._progress = timeline.spec, timeline.l2, options, progress
        self._sample, self._rehearsing = options.sample, skipping.rehearsing if options.shapes_only else nullcontext
        self._skipping = skipping
        self._is_void = lambda address: skipping.contents_at(address) is Contents.SKIPPED
        self.dependents, self._chip = Dependents(self._spec, self._rehearsing), Chip(self._spec)
        self._steering = WeakKeyDictionary[LoadedKernel, Steering]()
        self._shapes: dict[Hashable, int] = {}
        self._known: dict[Key, Prediction] = {}
        self._groups: dict[tuple[Key, ...], list[Prediction]] = {}
        self._expected = WeakKeyDictionary[KernelLaunch, Prediction]()

    def predict(self, launch: KernelLaunch, stream: object) -> Prediction:
        """Before the launch runs. Only one that follows another directly in its `stream` can overlap it."""
        if prediction := self._expected.pop(launch, None):
            return prediction
        if (prediction := self._known.get(key := self._key(launch))) is None:
            prediction = self._simulate(launch, key)
            self._known[key] = replace(prediction, profile=None)
        if prediction.cost:
            overlap_us = self.dependents.overlap_us(launch, stream, key, prediction.time_us)
            return replace(prediction, cost=self._warmed(launch, prediction, prediction.cost), overlap_us=overlap_us)
        return prediction

    def expect(self, launches: Sequence[KernelLaunch]) -> None:
        """These run at once and may wait for one another, so that none can be simulated alone."""
        threads = sum(math.prod(each.geometry.grid) * each.geometry.threads for each in launches)
        if sum(each.polls for each in launches) and len(launches) > 1 and threads <= _MOST_REHEARSED_THREADS:
            keys = tuple(map(self._key, launches))
            predictions = self._groups.get(keys) or self._simulate_together(launches, keys)
            self._groups[keys] = [replace(each, profile=None) for each in predictions]
            self._expected.update(zip(launches, predictions, strict=True))

    def _key(self, launch: KernelLaunch) -> Key:
        kernel = launch.kernel
        if kernel not in self._steering:
            self._steering[kernel] = steering(kernel.program.entry)
        steers = self._steering[kernel]
        shape = self._shapes.setdefault((kernel.name, kernel.ptx, repeats.layout(launch, steers)), len(self._shapes))
        return shape, repeats.digest(launch, steers, self._is_void)

    def _warmed(self, launch: KernelLaunch, prediction: Prediction, cost: Cost) -> Cost:
        """Each pointer is taken to lead to as many bytes as the kernel moves, or to the end of its allocation."""
        ranges = [
            Access(at, min(holder.end - at, prediction.footprint)) for _, _, holder, at in launch.words() if holder
        ]
        total = sum(each.size for each in ranges)
        share = self._l2.bytes_of(ranges) / total if total else 1
        self._l2.touch(ranges)
        return cost._replace(
            time_us=cost.time_us - share * prediction.warm_gain_us, dram_bytes=cost.dram_bytes * (1 - share)
        )

    def _shown(self, name: str) -> AbstractContextManager[Callable[[str, float], None]]:
        return self._progress(name) if self._progress else nullcontext(lambda *_: None)

    def _profile(self, launch: KernelLaunch) -> Profile:
        from warpglass.timing import model

        with self._shown(launch.name) as update:
            profile = model.profile(launch.prepare, self._spec, launch.configuration.carveout, self._sample, update)
        pointers.trim_heap()
        return profile

    def _stored_profile(self, launch: KernelLaunch, contents: bytes) -> Profile:
        """Where nothing is computed, a program spends most of its time here, and users run it again and again."""
        kernel, tools = launch.kernel, [(path, path.stat().st_mtime) for path in locate.programs("ptxas")]
        work = kernel.name, kernel.ptx, repeats.layout(launch, self._steering[kernel]), contents
        key = cache.digest(cache.package_digest(), tools, self._spec, self._sample, *work)
        if stored := cache.read("profile", key):
            return replace(cast("Profile", pickle.loads(stored)), spec=self._spec)
        with self._rehearsing(launch):
            profile = self._skipping.with_indices_in_range(launch, lambda: self._profile(launch))
        cache.write("profile", key, pickle.dumps(profile))
        return profile

    def _simulate(self, launch: KernelLaunch, key: Key) -> Prediction:
        shape, contents = key
        try:
            profile = self._stored_profile(launch, contents) if self._options.shapes_only else self._profile(launch)
        except Error as error:
            return Prediction(shape, error=error.with_traceback(None))
        chip, dram, written = self._chip, profile.memory["dram"], profile.memory["l2"].written_bytes
        busy_us = {unit: each.fraction * profile.time_us for unit, each in profile.throughput.items()}
        dram_us, others_us = busy_us.pop("dram"), max(busy_us.values())
        # A profile starts with a clean L2. In a program, the lines that a kernel leaves dirty push out as many others.
        left_dirty = min(max(0, written - dram.written_bytes), self._spec.fitted.l2_dirty_share * chip.l2_bytes)
        held_us = max(0, dram_us + left_dirty / chip.dram_rate - others_us)  # for which only DRAM holds it up
        time_us = profile.time_us - self._spec.fitted.cold_start_us + held_us - max(0, dram_us - others_us)
        gain_us = held_us + (chip.dram_latency - chip.l2_latency) * (dram.read_bytes > 0)
        cost, footprint = self._cost_of(profile, time_us), int(max(dram.read_bytes, written, 1))
        return Prediction(shape, profile.time_us, cost, footprint=footprint, warm_gain_us=gain_us, profile=profile)

    def _cost_of(self, profile: Profile, time_us: float) -> Cost:
        loads = {unit: each.fraction for unit, each in profile.throughput.items()}
        busiest = max(load for unit, load in loads.items() if unit not in ("l2", "dram"))
        places = math.prod(profile.grid) / self._spec.sms / profile.occupancy.blocks_per_sm
        return Cost(
            time_us,
            bound="math" if busiest > loads["dram"] else "memory",
            kernels=0,  # a profile's time includes the gap
            flops=sum(profile.flops.values()),
            dram_bytes=profile.memory["dram"].read_bytes + profile.memory["dram"].written_bytes,
            sm_share=min(max(places, busiest), 1),
            power_share=self._chip.power_share(**{unit: loads[unit] for unit in ("dram", "tensor", "fp32")}),
        )

    def _simulate_together(self, launches: Sequence[KernelLaunch], keys: Sequence[Key]) -> list[Prediction]:
        """Each time includes the waiting and the sharing of SMs."""
        from warpglass.timing.overlap import model

        places = {launch: place for place, launch in enumerate(launches)}
        entries = [_entry(each, place, places[each.after] if each.after else None) for each, place in places.items()]
        try:
            with self._shown(launches[0].name) as update, ExitStack() as stack:
                for launch in launches:
                    stack.enter_context(self._rehearsing(launch))
                spans = model.profile(entries, self._spec, update).launches
        except Error as error:
            return [Prediction(shape, error=error.with_traceback(None)) for shape, _ in keys]
        costs = [Cost(span.end_us - span.start_us, kernels=0) for span in spans]
        return [
            Prediction(shape, span.alone.time_us, cost, profile=span.alone)
            for (shape, _), span, cost in zip(keys, spans, costs, strict=True)
        ]


class Dependents:
    """How much of a programmatic launch hides behind the launch before it. Tell it of each launch before that runs."""

    def __init__(self, spec: GpuSpec, rehearsing: Callable[[KernelLaunch], AbstractContextManager[object]]) -> None:
        self._spec, self._rehearsing, self._is_asked = spec, rehearsing, False
        self._previous: dict[object, tuple[Part | None, float]] = {}  # each stream's last launch, and its time
        self._solos: dict[Hashable, tuple[Part | None, bytes | None]] = {}
        self._saved_us = functools.lru_cache(1024)(self._simulate)

    def interrupt(self, stream: object) -> None:
        """Something other than a kernel came after the stream's last launch, so the next cannot overlap that."""
        self._previous.pop(stream, None)

    def overlap_us(self, launch: KernelLaunch, stream: object, key: Hashable, time_us: float) -> float:
        """`key` is equal for launches that take equally long, and `time_us` is that time."""
        before, solo = self._previous.get(stream) if launch.is_programmatic else None, None
        self._is_asked |= launch.is_programmatic
        is_worth = self._is_asked or time_us <= _LONGEST_UNASKED_US
        if before or (is_worth and "griddepcontrol.launch_dependents" in launch.kernel.ptx):
            solo = self._solo(launch, key)
        self._previous[stream] = solo, time_us
        return min(self._saved_us(*before, solo), time_us) if before else 0

    def _solo(self, launch: KernelLaunch, key: Hashable) -> Part | None:
        from warpglass.timing.overlap.model import rehearse

        if math.prod(launch.geometry.grid) * launch.geometry.threads > _MOST_REHEARSED_THREADS:
            return None
        if any(each.is_pageable for each in launch.allocations):  # which a rehearsal could not put back
            return None
        if key not in self._solos or self._solos[key][1] not in (None, launch.params):
            try:
                with self._rehearsing(launch):
                    solo = rehearse([_entry(launch)], self._spec, lambda *_: None)[0]
            except Error:  # the run that follows raises it, if the kernel is at fault
                solo = None
            self._solos[key] = solo, launch.params if solo and solo.signals else None
        return self._solos[key][0]

    def _simulate(self, before: Part | None, before_us: float, after: Part | None) -> float:
        from warpglass.timing.overlap import model

        if before and after:
            return model.saved_us(before, after, self._spec)
        return model.hidden_overhead_us(before_us, self._spec)
