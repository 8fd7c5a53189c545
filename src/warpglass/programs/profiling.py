"""Profiles a command: its runs are put together from what its processes send."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import replace

from warpglass.hardware.catalogue import override
from warpglass.hardware.spec import GpuSpec
from warpglass.programs.commands import Command, Outcome, Output
from warpglass.programs.profiler import Launched, Profiler, Sent
from warpglass.report.profile.runs import Launches, Run
from warpglass.report.program.activity import Track
from warpglass.report.program.records import Item, Label, Peak, Stretch
from warpglass.runtime.options import Settings
from warpglass.timing.result import Profile


class _Gatherer:
    """A script may make GPUs of its own, and each kind gets a run."""

    def __init__(self, what_if: tuple[str, ...], pass_on: Callable[[object], None]) -> None:
        self._what_if, self._pass_on, self._count = what_if, pass_on, 0
        self.runs: dict[GpuSpec, Run] = {}
        self._current: dict[int, Run] = {}
        self._tracks: dict[tuple[Run, int, int], Track] = {}
        self._labels = defaultdict[int, list[Label]](list)
        self._unplaced = defaultdict[Track, deque[tuple[str, float]]](deque)
        self._profiles: dict[tuple[object, ...], Profile] = {}
        self._launches: dict[tuple[object, ...], Launches] = {}

    def run_on(self, spec: GpuSpec) -> Run:
        if spec not in self.runs:
            namesakes = sum(other.name == spec.name for other in self.runs)
            label = f"{spec.name} ({namesakes + 1})" if namesakes else spec.name
            label += " what-if" * bool(self._what_if)
            self.runs[spec] = Run(label, override(spec, self._what_if), self._what_if)
        return self.runs[spec]

    def take(self, sent: object) -> None:
        if not isinstance(sent, Sent):
            self._pass_on(sent)
            return
        process, device, record = sent
        if isinstance(record, GpuSpec):
            self._current[process] = self.run_on(record)
        run, self._count = self._current[process], self._count + 1
        if (track := self._tracks.get((run, process, device))) is None:
            track = self._tracks[run, process, device] = Track(process, device, self._count)
            run.activity.tracks.append(track)
        track.last = self._count
        if isinstance(record, Item):
            run.activity.add_item(track, label := self._labels[process][record.label], record)
            if label.kind == "kernel" and self._unplaced[track]:
                self._unplaced[track].popleft()
        elif isinstance(record, Label):
            self._labels[process].append(record)
        elif isinstance(record, Stretch):
            run.activity.add_stretch(track, record)
        elif isinstance(record, Peak):
            track.peak = record
        elif isinstance(record, Launched):
            self._add(run, track, record)

    def _add(self, run: Run, track: Track, record: Launched) -> None:
        if record.shape is None:
            run.untimed[record.kernel] += 1
            return
        if (launches := self._launches.get(key := (track, record.shape, record.trial))) is None:
            launches = self._launches[key] = Launches(record.kernel, record.grid, record.block, record.trial)
            run.launches.append(launches)
        prediction = track, record.shape, record.time_us
        if record.profile:
            launches.simulated += 1
            self._profiles.setdefault(prediction, record.profile)
        profile = self._profiles.get(prediction)  # a trial may have been simulated
        if profile and (launches.profile is None or profile.time_us > launches.profile.time_us):
            launches.profile = profile
        if record.problem:
            launches.problem = record.problem
        elif launches.profile:
            launches.count += 1
            launches.total_us += record.time_us
            if record.trial is None:
                run.overlap_us += record.overlap_us
                self._unplaced[track].append((record.kernel, record.time_us - record.overlap_us))

    def close(self) -> None:
        """A process that was killed has not worked out the end of its timeline. Its last kernels count all the same."""
        for (run, *_), track in self._tracks.items():
            for name, time_us in self._unplaced[track]:
                run.activity.append_kernel(track, name, time_us)
        for run in self.runs.values():
            run.activity.close()


def profile(
    command: Command, settings: Settings, output: Output, take: Callable[[object], None] = lambda _: None
) -> tuple[list[Run], Outcome]:
    """Runs the command once. `take` gets the records of any other observers."""
    gatherer = _Gatherer(settings.options.what_if, take)
    options, observers = replace(settings.options, keeps_time=True), [Profiler, *settings.observers]
    settings = replace(settings, options=options, observers=observers, is_profiled=True)
    outcome = command.run(settings, gatherer.take, output)
    gatherer.close()
    runs = list(gatherer.runs.values()) or [gatherer.run_on(settings.spec)]
    for run in runs:
        run.exit_status, run.failure = outcome.status, outcome.failure and outcome.failure.partition("\n")[0]
    return runs, outcome
