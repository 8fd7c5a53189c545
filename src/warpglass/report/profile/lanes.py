"""Timelines as rows of slices that do not overlap, for the page and the trace: one SM's, and a whole program's."""

from __future__ import annotations

import functools
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from warpglass.report.profile import words
from warpglass.report.profile.analysis import Analysis
from warpglass.report.program.activity import Activity, Sample, Track
from warpglass.report.program.advice import place
from warpglass.report.program.overview import operator_name
from warpglass.report.program.records import Label
from warpglass.timing.result import Interval, WarpTrack

_DEEPEST = 16
_UNITS = {"tma": "TMA", "copy": "cp.async", "tensor": "Tensor Cores"}
_COPY = re.compile(r"\bcp\.async\.(bulk|c[ag])\S*\.shared\S*\.global")
_PRODUCT = re.compile(r"\b(wgmma\.mma_async|tcgen05\.mma|mma\.|wmma\.mma)")
_TICK_US = 0.0005
_COPIES = {"to_device": "copies to the GPU", "to_host": "copies to the host"}


class Lane(NamedTuple):
    """A unit's intervals never overlap within a lane. Warps of blocks that follow one another share a `slot`."""

    label: str
    intervals: Sequence[Interval]
    unit: str | None = None
    slot: int = 0
    role: str = ""


def unit_lanes(analysis: Analysis) -> list[Lane]:
    lanes = []
    for unit, label in _UNITS.items():
        rows: list[list[Interval]] = []
        for interval in sorted(analysis.profile.timeline.units.get(unit, ()), key=lambda each: each.start):
            _place(interval, rows)
        lanes += [Lane(label, row, unit) for row in rows]
    return lanes


def _place(interval: Interval, rows: list[list[Interval]]) -> None:
    """In the row that has been free for longest. Where none is and there are enough, its start is cut off."""
    row = min(rows, key=lambda row: row[-1].end, default=None)
    if row is None or (row[-1].end > interval.start and len(rows) < _DEEPEST):
        rows.append([interval])
    elif row[-1].end < interval.end:
        row.append(interval._replace(start=max(interval.start, row[-1].end)))


def warp_lanes(analysis: Analysis) -> list[tuple[WarpTrack, Lane]]:
    tracks = [track for track in analysis.profile.timeline.warps if track.intervals]
    slots, roles = _slots(tracks), _roles(analysis, tracks)
    return [
        (track, Lane(f"warp {track.warp}", track.intervals, slot=slots[track.block], role=roles.get(track.warp, "")))
        for track in sorted(tracks, key=lambda track: (slots[track.block], track.warp, track.intervals[0].start))
    ]


def _slots(tracks: list[WarpTrack]) -> dict[int, int]:
    spans: dict[int, tuple[int, int]] = {}
    for track in tracks:
        start, end = spans.get(track.block, (track.intervals[0].start, 0))
        spans[track.block] = min(start, track.intervals[0].start), max(end, track.intervals[-1].end)
    slots, ends = {}, list[int]()
    for block, (start, end) in sorted(spans.items(), key=lambda item: item[1][0]):
        slots[block] = slot = next((slot for slot, free in enumerate(ends) if free <= start), len(ends))
        ends[slot : slot + 1] = [end]
    return slots


def _roles(analysis: Analysis, tracks: list[WarpTrack]) -> dict[int, str]:
    """Only in a specialised kernel, where some warps copy and never multiply."""

    def warps_that(pattern: re.Pattern[str]) -> set[int]:
        lines = {line.line for line in analysis.profile.ptx_lines if pattern.search(analysis.ptx_text(line.line))}
        return {track.warp for track in tracks if any(each.ptx_line in lines for each in track.intervals)}

    consumers = warps_that(_PRODUCT)
    producers = warps_that(_COPY) - consumers
    return (
        dict.fromkeys(consumers, "consumer") | dict.fromkeys(producers, "producer") if consumers and producers else {}
    )


class Look(NamedTuple):
    """`group` is a phase, `copy`, or a kind of stretch."""

    name: str
    group: str
    details: tuple[tuple[str, str], ...] = ()


class Slice(NamedTuple):
    start_us: float
    end_us: float
    look: Look


def program_lanes(activity: Activity) -> Iterator[tuple[str, list[Slice]]]:
    """Each with its title. Processes that use one GPU do so in turn, and share its lanes."""
    found, look = defaultdict[tuple[int, int, int, str], list[Slice]](list), functools.cache(_look)

    def add(track: Track, lane: tuple[int, int, str], start_us: float, end_us: float, look: Look) -> None:
        if end_us > start_us:
            found[track.device, *lane].append(Slice(track.offset_us + start_us, track.offset_us + end_us, look))

    for track in activity.tracks:
        for label, item in track.items:
            copies = _COPIES.get(label.kind)
            lane = (3, 0, copies) if copies else (2, item.stream, f"stream {item.stream}")
            add(track, lane, item.start_us, item.end_us, look(label))
            add(track, (1, 0, "host"), item.called_us, item.issued_us, look(label))
        for kind, name, site, start_us, end_us in track.stretches:
            seen = Look(words.printable(name), kind, (("line", place(site)),) if site else ())
            add(track, (0, 0, "NVTX") if kind == "range" else (1, 0, "host"), start_us, end_us, seen)
    for (device, *_, title), slices in sorted(found.items()):
        yield from ((_of(device, activity) + str(title), row) for row in _stacked(slices))


def memory_samples(activity: Activity) -> dict[str, list[Sample]]:
    found = defaultdict[str, list[Sample]](list)
    for track in sorted(activity.tracks, key=lambda each: each.offset_us):
        if track.peak.used_bytes and track.samples:
            moved = (each._replace(time_us=track.offset_us + each.time_us) for each in track.samples)
            found[f"{_of(track.device, activity)}memory"] += moved
    return found


def _of(device: int, activity: Activity) -> str:
    return f"GPU {device} " * (activity.gpus > 1)


def _look(label: Label) -> Look:
    site, module, phase = label.origin
    details = {"line": place(site) if site else "", "module": words.printable(module), "phase": phase}
    group = "copy" if label.kind in _COPIES else phase if phase in ("backward", "optimizer") else "forward"
    return Look(operator_name(label), group, tuple(each for each in details.items() if each[1]))


def _stacked(slices: list[Slice]) -> list[list[Slice]]:
    rows: list[list[Slice]] = []
    for each in sorted(slices, key=lambda each: (each.start_us, -each.end_us)):
        if (row := next((row for row in rows if row[-1].end_us <= each.start_us + _TICK_US), None)) is None:
            rows.append(row := [])
        row.append(each)
    return rows
