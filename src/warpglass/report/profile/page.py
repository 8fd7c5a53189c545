"""Profiles as one HTML page that needs nothing else."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jinja2

from warpglass.report import terminal
from warpglass.report.profile import roofline, words
from warpglass.report.profile.analysis import Analysis
from warpglass.report.profile.lanes import Lane, Look, memory_samples, program_lanes, unit_lanes, warp_lanes
from warpglass.report.profile.listing import Listings
from warpglass.report.profile.runs import Launches, Run
from warpglass.report.profile.summary import Summary
from warpglass.report.program.baseline import Comparison
from warpglass.report.program.overview import Overview, repeats
from warpglass.timing.result import STALL_REASONS, Profile

_MOST_SECTIONS, _MOST_ROWS = 24, 15
# The colours of the stall reasons: reasons that a reader would mend in the same way share one.
_GROUPS = {
    "issue": ("issuing", ("selected",)),
    "ready": ("ready", ("not_selected",)),
    "math": ("arithmetic and control", ("wait", "math_pipe_throttle", "branch_resolving", "no_instruction")),
    "shared": ("shared memory", ("short_scoreboard", "mio_throttle")),
    "global": ("global memory", ("long_scoreboard", "lg_throttle", "drain", "membar")),
    "barrier": ("barrier", ("barrier",)),
    "mbarrier": ("mbarrier", ("mbarrier",)),
    "tensor": ("Tensor Cores", ("gmma",)),
}
_GROUP_OF = {reason: group for group, (_, reasons) in _GROUPS.items() for reason in reasons}
_THICKEST = 14


class Flow(NamedTuple):
    """An arrow's area follows its bytes; one without any has no thickness."""

    label: str
    thickness: float


class Level(NamedTuple):
    title: str
    capacity: str
    hit_rate: str | None
    busy: float
    read: Flow
    written: Flow


def hierarchy(profile: Profile) -> dict[str, Level]:
    spec, fit = profile.spec, profile.occupancy
    capacities = {"shared": fit.carveout_bytes, "l1": fit.l1_bytes, "l2": spec.l2_bytes or 0, "dram": spec.memory_bytes}
    most = max(max(level.read_bytes, level.written_bytes) for level in profile.memory.values())

    def flow(size: float) -> Flow:
        return Flow(words.scaled(round(size), "B"), round(1.5 + _THICKEST * math.sqrt(size / most), 1) if size else 0)

    levels = {}
    for key, title in roofline.LEVELS.items():
        traffic = profile.memory[key]
        hit_rate = None if traffic.hit_rate is None else words.percent(traffic.hit_rate)
        capacity, busy = terminal.size(capacities[key]), min(profile.throughput[key].fraction, 1)
        levels[key] = Level(title, capacity, hit_rate, busy, flow(traffic.read_bytes), flow(traffic.written_bytes))
    return levels


@functools.cache
def templates() -> jinja2.Environment:
    """Those of serving too, whose pages have the same style."""
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader([jinja2.PackageLoader(f"warpglass.report.{name}") for name in ("profile", "llm")]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"percent": words.percent, "duration": words.duration, "scaled": words.scaled}
    environment.filters["group"] = _GROUP_OF.__getitem__
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.globals["frame"] = roofline
    return environment


def page(runs: Sequence[Run], program: str | None = None, comparisons: Sequence[Comparison] = ()) -> str:
    """With `program`, the page starts with the whole of it, and a table of its kernels from which one is chosen."""
    overview = Overview(runs, _MOST_ROWS)
    trials = {words.printable(run.label): overview.trials(run) for run in runs if run.trials and not run.base}
    rows = [*overview.kernels, *(row for tried in trials.values() for row in tried)]
    shown = [cell.launches for row in rows for cell in row.cells if cell.launches][:_MOST_SECTIONS]
    owners = {launches: run for run in runs for launches in run.launches}
    sections = [_section(overview.summary(launches), launches, owners[launches]) for launches in shown]
    template = templates().get_template("page.html", globals={"groups": _GROUPS})
    return template.render(
        title=words.file_name(program) if program else sections[0]["summary"].kernel,
        overview=overview if program else None,
        timelines=[_activity(run) for run in runs if program and run.activity.end_to_end_us],
        comparisons=comparisons,
        trials=trials,
        sections=sections,
        section_of={launches: index for index, launches in enumerate(shown)},
    )


def embedded(runs: Sequence[Run]) -> str:
    """The page in a sandboxed frame, so that its styles and script cannot reach the notebook around it."""
    return templates().get_template("embedded.html").render(page=page(runs))


def _activity(run: Run) -> dict[str, Any]:
    """What the page's script draws, in nanoseconds. A slice is three numbers: start, length and look."""
    looks: dict[Look, int] = {}
    rows = []
    for title, slices in program_lanes(run.activity):
        numbers = []
        for start_us, end_us, look in slices:
            numbers += [round(start_us * 1e3), round((end_us - start_us) * 1e3), looks.setdefault(look, len(looks))]
        rows.append({"label": title, "slices": numbers})
    for title, samples in memory_samples(run.activity).items():
        rows.append({"label": title, "samples": [(round(each.time_us * 1e3), *each[1:]) for each in samples]})
    length = round(run.activity.end_to_end_us * 1e3)
    return {"label": words.printable(run.label), "cycles": length, "lanes": rows, "looks": list(looks)}


def _section(summary: Summary, launches: Launches, run: Run) -> dict[str, Any]:
    listings = Listings(summary)
    variant = [*run.settings, *filter(None, [launches.configuration])]
    return {
        "summary": summary,
        "profile": summary.profile,
        "variant": words.printable(", ".join(variant)),
        "repeats": repeats(launches),
        "roofline": roofline.roofline(summary.profile),
        "levels": hierarchy(summary.profile),
        "sources": listings.sources,
        "ptx": listings.ptx,
        "timeline": _timeline(summary.analysis),
    }


def _timeline(analysis: Analysis) -> dict[str, Any]:
    """What the page's script draws. An interval is four numbers: start, length, state and PTX line."""
    profile, states = analysis.profile, dict[tuple[str, str], int]()

    def packed(lane: Lane, block: int | None = None) -> dict[str, Any]:
        numbers = []
        for each in lane.intervals:
            group = _GROUP_OF[each.state] if lane.unit is None else "tensor" if lane.unit == "tensor" else "global"
            state = states.setdefault((each.state, group), len(states))
            numbers += [each.start, each.end - each.start, state, each.ptx_line]
        return {"label": lane.label, "role": lane.role, "slot": lane.slot, "block": block, "intervals": numbers}

    units, warps = [packed(lane) for lane in unit_lanes(analysis)], warp_lanes(analysis)
    tracks = [packed(lane, track.block) for track, lane in warps]
    used = {number for lane in (*units, *tracks) for number in lane["intervals"][3::4]}
    return {
        "cycles": profile.timeline.cycles,
        "schedulers": profile.spec.sm.schedulers,
        "units": units,
        "warps": tracks,
        "states": [{"group": group, "text": STALL_REASONS.get(state, state)} for state, group in states],
        "lines": {
            line.line: [str(analysis.place(line)), words.clipped(analysis.ptx_text(line.line), 70)]
            for line in profile.ptx_lines
            if line.line in used
        },
    }
