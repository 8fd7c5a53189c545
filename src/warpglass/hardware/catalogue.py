"""Finding a GPU by name or by the path of its TOML file, and completing what the file leaves out.

A figure that a GPU does not state is the H100's, scaled where a stated figure says how.
"""

from __future__ import annotations

import functools
import os
import reprlib
import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from warpglass.errors import Error
from warpglass.hardware.description import GPU, Catalogue, Description, read_figures
from warpglass.hardware.figure import Figures, Provenance, assemble
from warpglass.hardware.spec import FIGURES, WARP_SIZE, GpuSpec, dotted_capability, fit_gpcs
from warpglass.hardware.targets import CAPABILITIES

_TRUSTED = replace(GPU, is_checked=False)
_OLDEST_CAPABILITY = 70  # Earlier GPUs have no independent thread scheduling.

REFERENCE = "h100"

_CHIP_KEYS = ("clock_mhz", "l2_bytes", "dram.bandwidth")
_COPY_KEYS = ("host.to_device_bandwidth", "host.to_host_bandwidth", "host.duplex_bandwidth")
# Figures of the whole chip, with the figures that they grow with. The largest growth counts.
_GROWS_WITH = {
    "l2.bandwidth": ("sms", "dram.bandwidth"),
    "l2.write_bandwidth": ("sms", "dram.bandwidth"),
    "atomics.l2_sectors_per_ns": ("sms",),
    "atomics.l2_scattered_per_ns": ("sms",),
    **dict.fromkeys(_COPY_KEYS, ("links.host_gb_per_s",)),
}


def find_gpu(name_or_path: str | os.PathLike[str] | GpuSpec) -> GpuSpec:
    """A catalogue GPU, by name or alias in any letter case, or the one that a TOML file describes."""
    return name_or_path if isinstance(name_or_path, GpuSpec) else _CATALOGUE.find(name_or_path)


def all_gpus() -> list[GpuSpec]:
    """The catalogue, by compute capability and then by name."""
    return _CATALOGUE.all()


def override(spec: GpuSpec, settings: Mapping[str, object] | Iterable[str]) -> GpuSpec:
    """`spec` with other figures: `{"dram.bandwidth": 4800}`, or `["dram.bandwidth=4800"]` as `--set` takes them."""
    changes = dict(settings) if isinstance(settings, Mapping) else dict(map(setting, settings))
    if not changes:
        return spec
    figures = read_figures(changes, {}, "set for this run")
    _require_keys_exist(figures, spec.capability)
    return _build(_header(spec) | {"basis": "described"}, spec.figures | figures)


def for_timing(spec: GpuSpec) -> GpuSpec:
    """`spec` with `clock_mhz`, `l2_bytes` and `dram.bandwidth` never None: an unknown one is the nearest GPU's."""
    assumed: Figures = {}
    for key in _CHIP_KEYS:
        if spec.figure(key) is None:
            known = [other for other in all_gpus() if other.figure(key) and not other.provenance[key].borrowed_from]
            nearest = min(known, key=lambda other: (abs(other.capability - spec.capability), abs(other.sms - spec.sms)))
            assumed[key] = (nearest.figure(key), Provenance(f"the {nearest.title}", "assumed", None, nearest.name))
    return _build(_header(spec), spec.figures | assumed) if assumed else spec


def setting(text: str) -> tuple[str, object]:
    key, equals, value = text.partition("=")
    if not equals:
        raise Error(f"the setting {reprlib.repr(text)} has no value; write KEY=VALUE, such as dram.bandwidth=4800")
    try:
        parsed = tomllib.loads(f"value = {value}")["value"]
        repr(parsed)  # An integer too long to print in a message fails here.
    except (ValueError, RecursionError):
        parsed = value
    return key.strip(), parsed


def _complete(description: Description, path: Path) -> GpuSpec:
    """Lay a file's own figures over those of its base GPU and of its compute capability."""
    header, own = description
    base = _CATALOGUE.base_of(header)
    capability = header.get("capability", base.capability if base else None)
    if capability is None:
        raise Error('\'capability\' is missing; add capability = "9.0", or base = "h100" to start from that GPU')
    if capability not in CAPABILITIES or capability < _OLDEST_CAPABILITY:
        known = ", ".join(dotted_capability(known) for known in CAPABILITIES if known >= _OLDEST_CAPABILITY)
        raise Error(f"'capability' is {dotted_capability(capability)}; it must be one of {known}")
    _require_keys_exist(own, capability)
    general, borrowed = _capability_figures(capability), _borrowed(base) if base else {}
    figures = (general | borrowed if base and base.capability == capability else borrowed | general) | own
    if missing := [key for key, kind in FIGURES.items() if kind.required and not kind.timing and key not in figures]:
        raise Error(f'missing {", ".join(map(repr, missing))}; add them, or base = "h100" to start from that GPU')
    return _build(header | {"capability": capability}, figures | _assumed_timing(figures, capability))


def _build(header: Mapping[str, object], figures: Figures) -> GpuSpec:
    own = {key: entry for key, entry in figures.items() if header["capability"] in FIGURES[key].capabilities}
    spec: GpuSpec = assemble(GpuSpec, header, own)
    _check_consistency(spec)
    return spec


def _header(spec: GpuSpec) -> dict[str, object]:
    return {key: getattr(spec, key) for key in ("name", "title", "capability", "aliases", "note", "basis")}


def _require_keys_exist(figures: Figures, capability: int) -> None:
    for key in figures:
        if capability not in FIGURES[key].capabilities:
            unit = key.partition(".")[0]
            raise Error(f"compute capability {dotted_capability(capability)} has no {unit}; leave {key!r} out")


@functools.cache
def _reference() -> Figures:
    header, own = _CATALOGUE.description(REFERENCE)
    return _capability_figures(header["capability"]) | own


def _borrowed(base: GpuSpec) -> Figures:
    """The figures that are the base's own: not those of its compute capability, nor those assumed for it."""
    general = _capability_figures(base.capability)
    return {
        key: (value, replace(origin, borrowed_from=origin.borrowed_from or base.name))
        for key, (value, origin) in base.figures.items()
        if general.get(key) != (value, origin) and (origin.mark, origin.borrowed_from) != ("assumed", REFERENCE)
    }


@functools.cache
def _capabilities() -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_name("capabilities.toml").read_text(encoding="utf-8"))


@functools.cache
def _capability_figures(capability: int) -> Figures:
    document = _capabilities()
    figures: Figures = {}
    for group in document["group"]:
        if dotted_capability(capability) in group["capabilities"]:
            figures |= read_figures(group["figures"], document["sources"], document["sources"]["guide"], _TRUSTED)
    return figures


def _check_consistency(spec: GpuSpec) -> None:
    sm, block = spec.sm, spec.block
    if list(sm.carveouts_kib) != sorted(set(sm.carveouts_kib)) or sm.carveouts_kib[-1] * 1024 != sm.shared_bytes:
        raise Error(f"'sm.carveouts_kib' must rise and end at 'sm.shared_bytes', {sm.shared_bytes / 1024:g} KiB")
    largest_block = block.max_shared_bytes + block.reserved_shared_bytes
    for part, size, whole in (
        ("'sm.shared_bytes'", sm.shared_bytes, "sm.l1_and_shared_bytes"),
        ("'block.max_shared_bytes' with its reserve", largest_block, "sm.shared_bytes"),
        ("'block.default_shared_bytes'", block.default_shared_bytes, "block.max_shared_bytes"),
        ("'block.max_threads' in warps", block.max_threads // WARP_SIZE, "sm.max_warps"),
        ("'block.max_registers'", block.max_registers, "sm.registers"),
    ):
        if size > (room := spec.figure(whole)):
            raise Error(f"{part} ({size:,}) exceeds {whole!r} ({room:,}); lower the first or raise the second")


def _assumed_timing(figures: Figures, capability: int) -> Figures:
    """The timing figures that `figures` lacks."""
    assumed: Figures = {}
    for key, figure in FIGURES.items():
        if not figure.timing or key in figures or capability not in figure.capabilities:
            continue
        value, _ = _reference()[key.replace("tcgen05.", "wgmma.")]
        if key == "launch.gpc_sms":
            value = fit_gpcs(value, figures["sms"][0])
        factor, reason = _scaling(key, figures)
        note = None if factor == 1 else f"scaled by {reason}"
        origin = Provenance("the H100's figure", "assumed", note, REFERENCE)
        assumed[key] = (value if factor == 1 else float(f"{value * factor:.3g}"), origin)
    if "unified.installed_bytes" in figures and "dram.bandwidth" in figures:
        efficiency = (figures | assumed)["dram.mixed_efficiency"][0]
        origin = Provenance("half the rate of DRAM", "assumed", "a copy reads and writes the one memory")
        copies = (round(figures["dram.bandwidth"][0] * efficiency / 2, 1), origin)
        assumed |= {key: copies for key in _COPY_KEYS if key in assumed}
    return assumed


def _scaling(key: str, figures: Figures) -> tuple[float, str]:
    def growth(other: str) -> float:
        return float(figures[other][0] / _reference()[other][0]) if other in figures else 1

    if key in _GROWS_WITH:
        return max((growth(other), other) for other in _GROWS_WITH[key])
    # A part that is built for more bandwidth an SM must also keep more in flight.
    if key == "l1.sectors_in_flight" and "dram.bandwidth" in figures:
        return max(1, growth("dram.bandwidth") / growth("sms")), "dram.bandwidth an SM"
    return 1, ""


_CATALOGUE = Catalogue(GPU, Path(__file__).with_name("gpus"), _complete, lambda spec: (spec.capability, spec.name))
