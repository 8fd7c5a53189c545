"""GPUs and platforms: one with the source of each figure, or several side by side."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from warpglass.hardware import platform as platform_spec
from warpglass.hardware.figure import Provenance
from warpglass.hardware.platform import Platform
from warpglass.hardware.spec import BASES, FIGURES, GpuSpec, dotted_capability
from warpglass.hardware.targets import Target
from warpglass.report import terminal

_SIGNS = {"derived": "~", "unconfirmed": "?", "announced": "*", "assumed": "!"}
_BORROWED = "^"
_ABSENT = "-"
_LEGEND = ", ".join(
    [*(f"{sign} {mark}" for mark, sign in _SIGNS.items()), f"{_BORROWED} borrowed, {_ABSENT} no figure"]
)
_LISTED = {
    "sms": "SMs",
    "clock_mhz": "MHz",
    "memory_bytes": "memory",
    "dram.bandwidth": "GB/s",
    "l2_bytes": "L2",
    "tensor_cores.bf16_tflops": "BF16\nTFLOP/s",
}


def listing(specs: Sequence[GpuSpec]) -> RenderableType:
    table = terminal.table("name", "target", *_LISTED.values(), numeric=range(2, 2 + len(_LISTED)))
    for spec in specs:
        table.add_row(spec.name, str(Target.best_for(spec)), *(_cell(spec, key, has_unit=False) for key in _LISTED))
    return Group(table, "", _LEGEND, "`warpglass gpus NAME` shows every figure and its source; several names compare.")


def gpus(specs: Sequence[GpuSpec]) -> RenderableType:
    if len(specs) == 1:
        spec, table = specs[0], terminal.table("key", "value", "source")
        sources = list(dict.fromkeys(spec.provenance[key].source for key in FIGURES if key in spec.provenance))
        for key in FIGURES:
            table.add_row(key, _cell(spec, key), _credit(spec.provenance.get(key), sources))
        target = f"compute capability {dotted_capability(spec.capability)}, target {Target.best_for(spec)}"
        return _details(spec, [target, f"Predictions rest on {BASES[spec.basis]}."], table, sources)
    table = terminal.table("", *(spec.name for spec in specs), numeric=range(1, 1 + len(specs)))
    table.add_row("target", *(str(Target.best_for(spec)) for spec in specs))
    for key, figure in FIGURES.items():
        if len({spec.figure(key) for spec in specs}) > 1 or key in _LISTED:
            table.add_row(figure.label, *(_cell(spec, key) for spec in specs))
    return Group(table, "", "Limits that are the same on all of them are left out.", _LEGEND)


def platforms(shown: Sequence[Platform]) -> RenderableType:
    if len(shown) == 1:
        platform, table = shown[0], terminal.table("key", "meaning", "value", "source")
        sources = list(dict.fromkeys(origin.source for origin in platform.provenance.values()))
        table.add_row("gpu", "", platform.gpu.name, "")
        for key, figure in platform_spec.FIGURES.items():
            credit = _credit(platform.provenance.get(key), sources) or "the default"
            table.add_row(key, figure.label, _cell(platform, key), credit)
        return _details(platform, [f"Predictions rest on {platform_spec.BASES[platform.basis]}."], table, sources)
    table = terminal.table("key", *(platform.name for platform in shown), numeric=range(1, 1 + len(shown)))
    table.add_row("gpu", *(platform.gpu.name for platform in shown))
    for key in platform_spec.FIGURES:
        table.add_row(key, *(_cell(platform, key) for platform in shown))
    hint = "CPU and memory figures are those of one socket. `warpglass agents --show NAME` gives their sources."
    return Group(table, "", _LEGEND, hint)


def gpus_document(specs: Sequence[GpuSpec]) -> dict[str, Any]:
    """Every figure under its TOML key, and its provenance under the dotted key."""
    return {"format": 1, "gpus": [asdict(spec) | {"target": str(Target.best_for(spec))} for spec in specs]}


def platforms_document(shown: Sequence[Platform]) -> dict[str, Any]:
    return {"format": 1, "platforms": [asdict(platform) | {"gpu": platform.gpu.name} for platform in shown]}


def _details(described: GpuSpec | Platform, remarks: list[str], table: Table, sources: list[str]) -> RenderableType:
    heading = Text(f"{described.title} ({', '.join((described.name, *described.aliases))})", "bold")
    footnotes = [f"[{number}] {source}" for number, source in enumerate(sources, 1)]
    return Group(heading, *remarks, *filter(None, [described.note]), "", table, "", *footnotes, _LEGEND)


def _cell(described: GpuSpec | Platform, key: str, has_unit: bool = True) -> str:
    if (origin := described.provenance.get(key)) is None:
        return _ABSENT
    unit = (FIGURES if isinstance(described, GpuSpec) else platform_spec.FIGURES)[key].unit
    value, signs = described.figure(key), _SIGNS.get(origin.mark or "", "") + _BORROWED * bool(origin.borrowed_from)
    if unit == "bytes":
        return signs + terminal.size(value)
    text = " ".join(map(str, value)) if isinstance(value, tuple) else f"{value:,}"
    return f"{signs}{text} {unit * has_unit}".rstrip()


def _credit(origin: Provenance | None, sources: list[str]) -> str:
    if origin is None:
        return ""
    remarks = [origin.borrowed_from and f"borrowed from {origin.borrowed_from}", origin.mark, origin.note]
    return f"[{sources.index(origin.source) + 1}] {'; '.join(filter(None, remarks))}".rstrip()
