"""Profiles in the Trace Event format, which Perfetto opens."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any

from warpglass.report.profile import words
from warpglass.report.profile.analysis import Analysis
from warpglass.report.profile.lanes import memory_samples, program_lanes, unit_lanes, warp_lanes
from warpglass.report.profile.runs import Run
from warpglass.timing.result import Profile

VERSION = 1

_TIMELINES = 16  # a run's costliest kernels

Event = dict[str, Any]


def trace(runs: Sequence[Run]) -> str:
    """Each run is a process. So is one SM of each kernel, under that kernel's first launch."""
    events, processes = list[Event](), itertools.count(1)
    for run in runs:
        events += _program(run, next(processes))
        starts = {
            label.name: track.offset_us + item.start_us
            for track in reversed(run.activity.tracks)
            for label, item in reversed(track.items)
        }
        for launches in sorted(run.own_launches, key=lambda each: -each.total_us)[:_TIMELINES]:
            if launches.profile and launches.kernel in starts:
                events += _sm(launches.profile, run.label, starts[launches.kernel], next(processes))
    document = {"traceEvents": events, "displayTimeUnit": "ns", "otherData": {"version": VERSION}}
    return json.dumps(document, separators=(",", ":"))


def _names(process: int, title: str, threads: Sequence[str]) -> Iterator[Event]:
    yield {"ph": "M", "name": "process_name", "pid": process, "args": {"name": words.printable(title)}}
    for index, name in enumerate(threads):
        yield {"ph": "M", "name": "thread_name", **_track(process, index), "args": {"name": name}}


def _track(process: int, index: int) -> Event:
    """Perfetto wants thread ids to differ across processes."""
    return {"pid": process, "tid": (process << 16) + index}


def _slice(name: str, start_us: float, end_us: float) -> Event:
    """In whole nanoseconds, as Perfetto keeps them, so that neighbours never overlap."""
    start, end = round(start_us * 1000), round(end_us * 1000)
    return {"ph": "X", "name": name, "ts": start / 1000, "dur": (end - start) / 1000}


def _program(run: Run, process: int) -> Iterator[Event]:
    rows = list(program_lanes(run.activity))
    yield from _names(process, run.label, [title for title, _ in rows])
    for index, (_, slices) in enumerate(rows):
        for start_us, end_us, (name, group, details) in slices:
            yield _slice(name, start_us, end_us) | _track(process, index) | {"cat": group, "args": dict(details)}
    for name, samples in memory_samples(run.activity).items():
        for time_us, used, reserved in samples:
            sizes = {"in use": used, "reserved": reserved}
            yield {"ph": "C", "name": name, "pid": process, "ts": round(time_us, 3), "args": sizes}


def _sm(profile: Profile, label: str, start_us: float, process: int) -> Iterator[Event]:
    analysis, origin, clock = Analysis(profile), start_us + profile.launch_overhead_us, profile.clock_mhz
    rows = [(lane.label, lane) for lane in unit_lanes(analysis)]
    rows += [(f"block {track.block} {lane.label} {lane.role}".rstrip(), lane) for track, lane in warp_lanes(analysis)]
    details = {
        line.line: {"line": str(analysis.place(line)), "ptx": analysis.ptx_text(line.line)[:120]}
        for line in profile.ptx_lines
    }
    yield from _names(process, f"one SM of {label}: {words.kernel_name(profile.kernel)}", [name for name, _ in rows])
    for index, (_, lane) in enumerate(rows):
        for each in lane.intervals:
            event = _slice(each.state, origin + each.start / clock, origin + each.end / clock)
            yield event | _track(process, index) | {"args": details.get(each.ptx_line, {})}
