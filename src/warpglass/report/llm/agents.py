"""Simulated agent loops side by side, and the platforms that they run on."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from typing import Any

from rich.console import Group, RenderableType
from rich.text import Text

from warpglass.hardware.platform import BASES
from warpglass.llm.agents.simulation import AgentResult
from warpglass.report.llm.page import Segment, rendered
from warpglass.report.llm.text import Sheet
from warpglass.report.profile.words import counted, printable

FORMAT = 1

_Row = tuple[str, Callable[[AgentResult], str]]

_PROJECTION = "*"
_MEASURES = (
    *("tasks", "tasks_per_second", "tokens_per_second", "tasks_in_flight", "gpu_idle", "mean_batch", "recomputed"),
    *("cpu_busy", "memory_busy", "memory_saturated", "link_busy", "truncated", "overloaded", "limiter"),
)
_PHASES = {
    "sandbox_queue": "waiting for a sandbox",
    "gpu_queue": "waiting for KV room",
    "kv_transfer": "moving KV",
    "gpu_turns": "GPU turns",
    "cpu_queue": "waiting for a core",
    "tool_cpu": "tools, on a core",
    "tool_wait": "tools, waiting",
}
_NOTABLE = 0.005


def comparison(results: Sequence[AgentResult], refusals: Sequence[str]) -> RenderableType:
    """A column for each result. `refusals` says why a column that was asked for is missing."""
    title = Text(_title(results[0]), "bold")
    return Group(title, _workload(results[0]), "", _sheet(results), "", *_notes(results, refusals))


def page(results: Sequence[AgentResult], refusals: Sequence[str]) -> str:
    figures, longest, bars = _sheet(results), max(result.latency.mean for result in results), []
    for name, result in zip(figures.headers[1:], results, strict=True):
        segments = [
            Segment(f"c{colour}", round(100 * seconds / longest, 2), f"{label}: {_figure(seconds)} s")
            for colour, (label, seconds) in enumerate(zip(_PHASES.values(), result.phases, strict=True))
        ]
        settings = f"{result.platform.gpu.name}, {result.kv_policy}, " * bool(result.deployment)
        bars.append(
            (f"{name} ({settings}{counted(result.threads_per_core, 'thread')})", segments, _figure(result.latency.mean))
        )
    texts = {"title": _title(results[0]), "workload": _workload(results[0]), "notes": list(_notes(results, refusals))}
    return rendered("agents.html", **texts, figures=figures, bars=bars, phases=_PHASES.values())


def _title(result: AgentResult) -> str:
    served = result.deployment
    return f"{printable(served.model.name)} on {served.engine.name}" if served else "Tools alone"


def _sheet(results: Sequence[AgentResult]) -> Sheet:
    names = [result.platform.name + _PROJECTION * result.is_projection for result in results]
    rows: list[Sequence[str]] = []
    for section in _sections(results):
        rows += [[""] * (1 + len(results)), *((label, *map(cell, results)) for label, cell in section)]
    return Sheet(["", *names], rows[1:], range(1, 1 + len(results)))


def document(results: Sequence[AgentResult], refusals: Sequence[str]) -> dict[str, Any]:
    return {"format": FORMAT, "results": [_entry(result) for result in results], "left_out": list(refusals)}


def _entry(result: AgentResult) -> dict[str, Any]:
    served = result.deployment
    return {
        "platform": result.platform.name,
        "gpu": result.platform.gpu.name,
        "basis": result.platform.basis,
        "projection": result.is_projection,
        "deployment": served
        and {
            "model": served.model.name,
            "engine": served.engine.name,
            "weights": served.weights.name,
            "kv": served.kv.name,
            "layout": asdict(served.layout),
            "replicas": result.replicas,
        },
        "workload": asdict(result.workload),
        **{name: getattr(result, name) for name in ("kv_policy", "threads_per_core", "seed", "agents", "arrival_rate")},
        **{name: getattr(result, name) for name in _MEASURES},
        "latency_seconds": result.latency._asdict(),
        "latency_alone_seconds": result.latency_alone._asdict(),
        "phase_seconds": result.phases._asdict(),
        "batch": result.batch and result.batch._asdict(),
        "capacity": None if result.batch else result.capacity._asdict(),
    }


def _sections(results: Sequence[AgentResult]) -> Iterator[list[_Row]]:
    first, served = results[0], results[0].deployment is not None
    yield [
        *[("GPUs", lambda r: f"{r.platform.gpus} x {r.platform.gpu.name}")] * served,
        *[("replicas", lambda r: f"{r.replicas} ({r.deployment and r.deployment.layout})")] * served,
        *[("KV during tools", lambda r: r.kv_policy)] * served,
        ("CPU cores", lambda r: f"{r.platform.cpus * (r.platform.cpu.cores + r.platform.cpu.small_cores):,}"),
        ("threads a core", lambda r: str(r.threads_per_core)),
    ]
    if first.batch:
        yield [
            ("rollouts", lambda r: f"{r.tasks:,}"),
            ("90% end by, s", lambda r: _figure(r.batch.p90_seconds if r.batch else 0)),
            ("all end by, s", lambda r: _figure(r.batch.seconds if r.batch else 0)),
        ]
    else:
        yield [
            ("agents sustained", lambda r: f"{r.capacity.agents:,}"),
            ("  with p95 within, s", lambda r: _figure(r.capacity.target_seconds)),
            ("  limited by", lambda r: r.capacity.limiter),
        ]
    yield [
        ("agents simulated", lambda r: f"{r.agents:,}")
        if first.agents
        else ("tasks in flight", lambda r: _figure(r.tasks_in_flight)),
        ("tasks a minute", lambda r: _figure(60 * r.tasks_per_second)),
        *[("tokens a second", lambda r: _figure(r.tokens_per_second))] * served,
        ("task alone, p50 s", lambda r: _figure(r.latency_alone.p50)),
        *(_part("latency", name, f"task latency, {name} s") for name in ("p50", "p95", "p99", "max")),
        ("limited by", lambda r: r.limiter),
    ]
    yield [
        ("a task's mean, s", lambda r: _figure(r.latency.mean)),
        *(
            _part("phases", name, f"  {label}")
            for name, label in _PHASES.items()
            if any(getattr(result.phases, name) > 0.1 * _NOTABLE * result.latency.mean for result in results)
        ),
    ]
    yield [
        *[("GPU idle", lambda r: f"{r.gpu_idle:.0%}"), ("mean batch", lambda r: _figure(r.mean_batch))] * served,
        *[("prefill that is recomputed", lambda r: f"{r.recomputed:.0%}")] * served,
        ("CPU threads busy", lambda r: f"{r.cpu_busy:.0%}"),
        ("host memory bandwidth", lambda r: f"{r.memory_busy:.0%}"),
        *[("host link busy", lambda r: f"{r.link_busy:.0%}")] * any(result.link_busy for result in results),
    ]


def _part(holder: str, name: str, label: str) -> _Row:
    return label, lambda result: _figure(getattr(getattr(result, holder), name))


def _workload(result: AgentResult) -> str:
    work = result.workload
    tokens = f", {work.input_tokens:,} tokens in at first, then {work.output_tokens:,} out and {work.tool_tokens:,} in"
    wait = f" and {work.tool_wait_seconds:g} s of waiting" if work.tool_wait_seconds else ""
    stragglers = f"; {100 * work.stragglers:g}% take {work.straggler_factor:g} times as long" if work.stragglers else ""
    arrivals = f" {result.arrival_rate:g} tasks arrive a second." if result.arrival_rate else ""
    return (
        f"A task is {work.turns} turn{'s' * (work.turns > 1)}{tokens if result.deployment else ''}.\n"
        f"A tool takes {work.tool_seconds:g} s of a Grace core{wait}{stragglers}.{arrivals}"
    )


def _notes(results: Sequence[AgentResult], refusals: Sequence[str]) -> Iterator[str]:
    notes = []
    for result in results:
        name = result.platform.name
        if result.overloaded:
            notes.append(f"{name} is overloaded: tasks arrive faster than they end, so latency grows without bound.")
        if result.truncated > _NOTABLE:
            notes.append(f"On {name}, {result.truncated:.0%} of tasks outgrew the context and were ended early.")
        if result.deployment and (unused := result.platform.gpus % result.deployment.gpus):
            notes.append(f"{unused} of {name}'s GPUs are in no replica, and count as idle.")
        notes += [f"{name}: {note}." for note in (result.deployment.notes if result.deployment else ())]
    yield from dict.fromkeys(notes)
    for basis, words in BASES.items():
        if names := dict.fromkeys(result.platform.name for result in results if result.platform.basis == basis):
            yield f"{', '.join(names)}: predictions rest on {words}."
    if any(result.is_projection for result in results):
        yield f"{_PROJECTION} a projection from announced figures"
    yield from (f"Left out: {reason}." for reason in refusals)


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}" if value >= 1e-4 else "0"
