"""A kernel's or a program's profile as JSON."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from warpglass.report import occupancy
from warpglass.report.profile.advice import Advice
from warpglass.report.profile.lanes import memory_samples
from warpglass.report.profile.runs import Launches, Run
from warpglass.report.profile.summary import Summary
from warpglass.report.program.activity import Activity, Tally
from warpglass.report.program.advice import advice
from warpglass.report.program.overview import breakdowns
from warpglass.runtime.work import Site
from warpglass.timing.result import Profile

VERSION = 1


def of_profile(profile: Profile) -> dict[str, Any]:
    summary = Summary(profile)
    return {
        "version": VERSION,
        "kernel": profile.kernel,
        "name": summary.kernel,
        "gpu": profile.spec.name,
        **{name: getattr(profile, name) for name in ("grid", "block", "cluster", "shared_bytes", "time_us", "cycles")},
        "time_range_us": profile.time_range_us,
        "warm_time_us": profile.warm_time_us,
        "launch_overhead_us": profile.launch_overhead_us,
        "metrics": dict(profile.metrics),
        "bottleneck": {"kind": summary.bottleneck.kind, "message": summary.bottleneck.sentence},
        "advice": [_advice(each) for each in summary.advice],
        "throughput": {key: asdict(each) | {"fraction": each.fraction} for key, each in profile.throughput.items()},
        "flops": dict(profile.flops),
        "occupancy": occupancy.document(profile.occupancy) | {"achieved": profile.achieved_occupancy},
        "stall_cycles": dict(profile.stalls),
        "memory": {key: asdict(each) for key, each in profile.memory.items()},
        "source_lines": [
            {"file": each.file, "line": each.line, **asdict(each.counts)} for each in profile.source_lines
        ],
        "basis": asdict(profile.basis),
        "sampling": asdict(profile.sampling),
    }


def _advice(advice: Advice) -> dict[str, Any]:
    file, line, _ = advice.place or (None, None, None)
    said = {"message": advice.finding, "remedy": advice.remedy, "predicted_us": advice.predicted_us}
    return {"kind": advice.kind, "file": file, "line": line, **said}


def of_program(program: str, runs: Sequence[Run]) -> dict[str, Any]:
    return {"version": VERSION, "program": program, "exit_status": runs[0].exit_status, "runs": list(map(_run, runs))}


def _run(run: Run) -> dict[str, Any]:
    activity = run.activity
    found, copies = breakdowns(activity), {kind: activity.copies(kind) for kind in ("to_device", "to_host")}
    return {
        "gpu": run.spec.name,
        "settings": run.settings,
        "exit_status": run.exit_status,
        "failure": run.failure,
        "basis": run.spec.basis,
        "end_to_end_us": activity.end_to_end_us,
        "step_us": activity.step_us,
        "busy_us": activity.busy_us,
        "kernel_us": run.kernel_us,
        "overlap_us": run.overlap_us,
        "roofline_share": activity.roofline_share,
        "processes": len({each.process for each in activity.tracks}),
        "copies": {kind: {"count": c.count, "bytes": c.size, "time_us": c.time_us} for kind, c in copies.items()},
        "idle": [{"cause": kind, **_site(site), "time_us": time_us} for (kind, site), time_us in activity.idle.items()],
        "communication": [{"gpu": gpu, **times} for gpu, times in activity.communication.items()],
        "advice": [
            {"kind": a.kind, **_site(a.site), "message": a.message, "remedy": a.remedy, "saving_us": a.saving_us}
            for a in advice(activity)
        ],
        **{
            key: [{"name": name, **_tally(each)} for name, each in found[key].items()]
            for key in ("operators", "modules")
        },
        "lines": [_site(site) | _tally(each) for site, each in found["lines"].items()],
        "ranges": [
            _range(name, found["ranges"].get(name, Tally()), activity) for name in found["ranges"] | activity.ranges
        ],
        "memory": _memory(run),
        "untimed_launches": (run.base or run).untimed.total(),
        "launches": list(map(_launches, run.launches)),
    }


def _site(site: Site | None) -> dict[str, Any]:
    return {"file": site and site.file, "line": site and site.line}


def _tally(tally: Tally) -> dict[str, Any]:
    return {"count": tally.count, "time_us": tally.time_us, "backward_us": tally.backward_us}


def _range(name: str, work: Tally, activity: Activity) -> dict[str, Any]:
    host = activity.ranges.get(name, Tally())
    return {"name": name, **_tally(work), "entered": host.count, "host_us": host.time_us}


def _memory(run: Run) -> dict[str, Any]:
    used, reserved, holders = run.activity.peak
    return {
        "peak_bytes": used,
        "peak_reserved_bytes": reserved,
        "capacity_bytes": run.spec.allocatable_bytes,
        "holders": [
            {**_site(origin.site), "module": origin.module, "phase": origin.phase, "bytes": size}
            for origin, size in sorted(holders.items(), key=lambda each: -each[1])
        ],
        "over_time": list(memory_samples(run.activity).values()),
    }


def _launches(launches: Launches) -> dict[str, Any]:
    profile = of_profile(launches.profile) if launches.profile else {}
    return {
        "kernel": launches.kernel,
        "grid": launches.grid,
        "block": launches.block,
        "count": launches.count,
        "simulated": launches.simulated,
        "total_us": launches.total_us,
        "autotuning": launches.configuration,
        "problem": launches.problem,
        **{key: value for key, value in profile.items() if key != "version"},
    }
