"""A program's timeline, summed up as its records come. Only the first `MOST_EVENTS` are kept whole."""

from __future__ import annotations

import statistics
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Literal, NamedTuple, TypeVar

from warpglass.report.program.records import Item, Label, Origin, Peak, Stretch
from warpglass.runtime.work import Site

_OPEN_STRETCHES = 4096
MOST_EVENTS = 100_000

_OPEN_GAPS = 4096  # an item of another stream that ends later may yet fill these
_MOST_SAMPLES = 2048
_STEPS_KEPT = 64

_Key = TypeVar("_Key", bound=Hashable)


class _Union:
    """The length of stretches that come in the order of their ends."""

    def __init__(self) -> None:
        self.time_us, self._apart = 0.0, deque[tuple[float, float]](maxlen=_OPEN_STRETCHES)

    def add(self, start_us: float, end_us: float) -> None:
        while self._apart and self._apart[-1][1] > start_us:
            first_us, last_us = self._apart.pop()
            self.time_us -= last_us - first_us
            start_us, end_us = min(start_us, first_us), max(end_us, last_us)
        self._apart.append((start_us, end_us))
        self.time_us += end_us - start_us


class Communication:
    """What communication costs a GPU. Each moment counts once, as the first that holds: other work, a transfer, a wait
    in a collective, and a wait in a send or a receive."""

    def __init__(self) -> None:
        self._work, self._moving, self._gathering, self._all = (_Union() for _ in range(4))
        self.transfer_us = 0.0

    def add(self, label: Label, item: Item) -> None:
        begun_us = min(item.start_us + item.late_us, item.end_us)
        if label.link:
            self.transfer_us += item.end_us - begun_us
        else:
            self._work.add(item.start_us, item.end_us)
        self._moving.add(begun_us, item.end_us)
        self._gathering.add(begun_us if label.link == "pair" else item.start_us, item.end_us)
        self._all.add(item.start_us, item.end_us)

    @property
    def times(self) -> dict[str, float]:
        lengths = [each.time_us for each in (self._work, self._moving, self._gathering, self._all)]
        exposed, straggler, bubble = (round(wider - narrower, 3) for narrower, wider in pairwise(lengths))
        return {"transfer_us": self.transfer_us, "exposed_us": exposed, "straggler_us": straggler, "bubble_us": bubble}


class Cause(NamedTuple):
    """Of the GPU's idling."""

    kind: Literal["sync", "sleep", "host", "order"]
    site: Site | None = None


class Sample(NamedTuple):
    time_us: float
    used_bytes: int
    reserved_bytes: int


@dataclass(slots=True)
class Tally:
    count: int = 0
    time_us: float = 0.0
    backward_us: float = 0.0
    size: int = 0
    saving_us: float = 0.0

    def add(self, count: int, time_us: float, is_backward: bool = False, size: int = 0, saving_us: float = 0) -> None:
        self.count += count
        self.time_us += time_us
        self.backward_us += time_us * is_backward
        self.size += size
        self.saving_us += saving_us


class Track:
    """One process's use of one GPU. `first` and `last` count the command's records, and so tell which processes lived
    at the same time."""

    def __init__(self, process: int, device: int, first: int) -> None:
        self.process, self.device, self.first, self.last = process, device, first, first
        self.offset_us = self.end_us = 0.0
        self.idle = defaultdict[Cause, float](float)
        self.items: list[tuple[Label, Item]] = []
        self.stretches: list[Stretch] = []
        self.samples: list[Sample] = []
        self.peak, self.communication = Peak(0, 0, {}), Communication()
        self.has_news = False  # since the host last waited
        self.steps = defaultdict[Site | None, deque[float]](lambda: deque(maxlen=_STEPS_KEPT))
        self._gaps = deque[tuple[float, float, Cause]](maxlen=_OPEN_GAPS)
        self._blocker, self._lead_us, self._has_computed = Cause("host"), 0.0, False
        self._sample_us, self._stepped = 0.0, set[Site | None]()

    @property
    def busy_us(self) -> float:
        return self.end_us - sum(self.idle.values())

    def block(self, wait: Stretch) -> None:
        """The host has lost the lead that it had on the GPU, which would have covered that much idling."""
        time_us = wait.end_us - wait.start_us
        self._lead_us *= not self._has_computed
        if time_us > self._lead_us:
            self._blocker = Cause("sleep" if wait.kind == "sleep" else "sync", wait.site)
        self._lead_us, self._has_computed, self.has_news = self._lead_us + time_us, False, False

    def add(self, label: Label, item: Item) -> None:
        """In the order of their ends."""
        self.communication.add(label, item)
        if item.start_us <= self.end_us:
            self._fill_from(item.start_us)
        elif item.issued_us <= self.end_us:
            self._wait_until(item.start_us, Cause("order"))
        else:
            self._lead_us -= (lost_us := min(self._lead_us, item.start_us - self.end_us))
            self._wait_until(self.end_us + lost_us, self._blocker)
            self._wait_until(item.start_us, Cause("host", label.origin.site))
        self.end_us, self.has_news = max(self.end_us, item.end_us), True
        self._has_computed |= label.kind in ("kernel", "operator")
        if label.origin.phase == "backward":
            self._stepped.clear()
        elif label.origin.phase == "optimizer" and label.origin.site not in self._stepped:
            self._stepped.add(label.origin.site)
            self.steps[label.origin.site].append(item.start_us)
        self._sample(Sample(item.start_us, item.used_bytes, item.reserved_bytes))

    def _wait_until(self, end_us: float, cause: Cause) -> None:
        if end_us > self.end_us:
            self._gaps.append((self.end_us, end_us, cause))
            self.idle[cause] += end_us - self.end_us
            self.end_us = end_us

    def _fill_from(self, from_us: float) -> None:
        while self._gaps and self._gaps[-1][1] > from_us:
            start_us, end_us, cause = self._gaps.pop()
            self.idle[cause] -= end_us - max(start_us, from_us)
            if start_us < from_us:
                self._gaps.append((start_us, from_us, cause))

    def _sample(self, new: Sample) -> None:
        """Neighbours are merged into the greater, ever more widely as the program goes on."""
        if self.samples and new.time_us < (last := self.samples[-1]).time_us + self._sample_us:
            self.samples[-1] = Sample(last.time_us, max(last[1], new[1]), max(last[2], new[2]))
        elif not self.samples or new[1:] != self.samples[-1][1:]:
            self.samples.append(new)
        if len(self.samples) > _MOST_SAMPLES:
            self._sample_us, fine, self.samples = 2 * self.end_us / _MOST_SAMPLES, self.samples, []
            for each in fine:
                self._sample(each)


class Activity:
    """Call `close` after the last record."""

    def __init__(self) -> None:
        self.tracks: list[Track] = []
        self.tallies = defaultdict[Label, Tally](Tally)
        self.waits = Counter[Site | None]()
        self.ranges = defaultdict[str, Tally](Tally)  # the host's time in each
        self.events = 0

    def add_item(self, track: Track, label: Label, item: Item) -> None:
        track.add(label, item)
        self.tallies[label].add(1, item.end_us - item.start_us, size=item.size, saving_us=item.saving_us)
        if self._keeps():
            track.items.append((label, item))

    def append_kernel(self, track: Track, name: str, time_us: float) -> None:
        """One that has no place on a timeline."""
        self.add_item(track, Label(name, "kernel", Origin()), Item(0, 0, 0, 0, track.end_us, track.end_us + time_us))

    def add_stretch(self, track: Track, stretch: Stretch) -> None:
        if stretch.kind == "range":
            self.ranges[stretch.name].add(1, stretch.end_us - stretch.start_us)
        else:
            self.waits[stretch.site] += track.has_news  # one line may wait twice for the same work
            track.block(stretch)
        if self._keeps():
            track.stretches.append(stretch)

    def _keeps(self) -> bool:
        self.events += 1
        return self.events <= MOST_EVENTS

    def close(self) -> None:
        """A process starts when those before it have ended, and takes its turn after those that share its GPU."""
        processes = defaultdict[int, list[Track]](list)
        for track in self.tracks:
            processes[track.process].append(track)
        done_us, living, devices = 0.0, list[tuple[int, float]](), defaultdict[int, float](float)
        for tracks in processes.values():
            done_us = max([done_us, *(end_us for last, end_us in living if last < tracks[0].first)])
            living = [each for each in living if each[0] > tracks[0].first]
            device = max(tracks, key=lambda each: each.busy_us).device
            for track in tracks:
                track.offset_us = max(done_us, devices[device])
            devices[device] = max(each.offset_us + each.end_us for each in tracks)
            living.append((max(each.last for each in tracks), devices[device]))

    @property
    def end_to_end_us(self) -> float:
        return max((each.offset_us + each.end_us for each in self.tracks), default=0.0)

    @property
    def gpus(self) -> int:
        return len({each.device for each in self.tracks if each.end_us}) or 1

    @property
    def busy_us(self) -> float:
        """Of the mean GPU, as is `idle`."""
        return sum(each.busy_us for each in self.tracks) / self.gpus

    @property
    def idle(self) -> dict[Cause, float]:
        found = defaultdict[Cause, float](float)
        for track in self.tracks:
            for cause, time_us in track.idle.items():
                found[cause] += time_us / self.gpus
        found[Cause("order")] += self.end_to_end_us - self.busy_us - sum(found.values())
        return {cause: us for cause, us in sorted(found.items(), key=lambda each: -each[1]) if us > 1e-3}

    @property
    def communication(self) -> dict[int, dict[str, float]]:
        """Of each GPU that has any."""
        found = defaultdict[int, Counter[str]](Counter)
        for track in sorted(self.tracks, key=lambda each: each.device):
            if track.communication.transfer_us:
                found[track.device].update(track.communication.times)
        return {device: dict(times) for device, times in found.items()}

    @property
    def work_us(self) -> float:
        """The sum over all items, some of which may run at once."""
        return sum(each.time_us for each in self.tallies.values())

    @property
    def roofline_share(self) -> float:
        return sum(each.time_us for label, each in self.tallies.items() if label.is_roofline) / (self.work_us or 1)

    @property
    def step_us(self) -> float | None:
        """The median time from one step of an optimizer to its next."""
        starts = max((each for track in self.tracks for each in track.steps.values()), key=len, default=())
        return statistics.median_low(b - a for a, b in pairwise(starts)) if len(starts) > 1 else None

    @property
    def peak(self) -> Peak:
        """Of the process and GPU that held most."""
        return max((each.peak for each in self.tracks), key=lambda each: each.used_bytes, default=Peak(0, 0, {}))

    def by(self, keys: Callable[[Label], Iterable[_Key]]) -> dict[_Key, Tally]:
        """The costliest first."""
        found = defaultdict[_Key, Tally](Tally)
        for label, each in self.tallies.items():
            for key in keys(label):
                found[key].add(each.count, each.time_us, label.origin.phase == "backward", each.size, each.saving_us)
        return dict(sorted(found.items(), key=lambda each: -each[1].time_us))

    def copies(self, kind: str) -> Tally:
        return self.by(lambda label: [str(label.kind)]).get(kind, Tally())


def modules(label: Label) -> Iterator[str]:
    """Its module, and those that hold it."""
    return accumulate(filter(None, label.origin.module.split(".")), lambda outer, inner: f"{outer}.{inner}")
