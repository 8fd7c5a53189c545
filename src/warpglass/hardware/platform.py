"""Whole machines: CPUs, their memory and the GPUs beside them. The dataclasses are also the schema of a TOML file."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from warpglass.errors import Error
from warpglass.hardware.catalogue import find_gpu, override, setting
from warpglass.hardware.description import COMMON_KEYS, Catalogue, Description, Schema, read_figures
from warpglass.hardware.figure import Described, Figure, Figures, Provenance, assemble, figures_of, required, section
from warpglass.hardware.spec import GpuSpec

BASES = {
    "published": "published figures and stated assumptions; never checked against such a machine",
    "announced": "announcements and stated assumptions, so they are projections",
    "described": "figures that its user gave; never checked against such a machine",
}


class Unsuited(Error):
    """What was asked cannot be on this platform, though it could on another."""


def _unless_stated(default: float, label: str, low: float, high: float, unit: str = "", kind: type = float) -> Any:
    return field(default=default, metadata={"figure": Figure(label, low, high, unit, kind, required=False)})


@dataclass(frozen=True, kw_only=True)
class CpuSpec:
    """One CPU socket. Speeds are multiples of one Grace core's."""

    cores: int = required("cores", 1, 4096)
    speed: float = required("single-thread speed", 0.01, 100, kind=float)
    small_cores: int = _unless_stated(0, "small cores, besides those", 0, 4096, kind=int)
    small_core_speed: float = _unless_stated(1, "speed of a small core", 0.01, 100)
    threads_per_core: int = _unless_stated(1, "threads a core", 1, 2, kind=int)
    pair_throughput: float = _unless_stated(1, "work of two threads on a core, over one thread's", 0.5, 2)
    sibling_spread: float = _unless_stated(0, "variation that a thread's sibling causes", 0, 1)
    l3_bytes: int = required("L3 cache", 0, 1 << 40, "bytes")
    reserved_cores: int = _unless_stated(0, "cores that the serving engine and the OS take", 0, 4095, kind=int)


@dataclass(frozen=True, kw_only=True)
class MemorySpec:
    """The memory of one CPU socket."""

    bytes: int = required("memory", 1 << 20, 1 << 50, "bytes")
    reserved_bytes: int = _unless_stated(0, "memory that the serving engine and the OS take", 0, 1 << 50, "bytes", int)
    bandwidth: float = required("peak memory bandwidth", 0.1, 1e6, "GB/s", float)
    sustained_ratio: float = _unless_stated(0.85, "share of the peak that is sustained", 0.01, 1)
    thread_bandwidth: float = _unless_stated(10, "what one thread draws while it waits for memory", 0.01, 1e4, "GB/s")


@dataclass(frozen=True, kw_only=True)
class Platform(Described):
    """CPUs and GPUs that serve together. When `unified`, they share the one memory."""

    name: str
    title: str
    gpu: GpuSpec
    aliases: tuple[str, ...] = ()
    note: str | None = None
    basis: str = "described"
    """A key of `BASES`."""
    unified: bool = False
    gpus: int = required("GPUs", 1, 4096)
    cpus: int = required("CPU sockets", 1, 4096)
    cpu: CpuSpec = section(CpuSpec)
    memory: MemorySpec = section(MemorySpec)
    provenance: Mapping[str, Provenance] = field(default_factory=dict, compare=False, repr=False)

    @property
    def is_projection(self) -> bool:
        """Whether the CPU or the GPU is known only from announcements."""
        marks = {origin.mark for origin in (*self.provenance.values(), *self.gpu.provenance.values())}
        return "announced" in (self.basis, self.gpu.basis, *marks)


FIGURES = figures_of(Platform)
_SCHEMA = Schema(FIGURES, (*COMMON_KEYS, "gpu", "unified"), BASES, "platform", "warpglass agents --show x86")


def find_platform(name_or_path: str | os.PathLike[str] | Platform) -> Platform:
    """A catalogue platform, by name or alias in any letter case, or the one that a TOML file describes."""
    return name_or_path if isinstance(name_or_path, Platform) else _CATALOGUE.find(name_or_path)


def all_platforms() -> list[Platform]:
    """The catalogue, from the least GPU memory to the most, with projections last."""
    return _CATALOGUE.all()


def with_gpu(platform: Platform, gpu: str | os.PathLike[str] | GpuSpec) -> Platform:
    """The same host with other GPUs."""
    spec = find_gpu(gpu)
    if spec == platform.gpu:
        return platform
    if platform.unified:
        raise Unsuited(f"{platform.name} has its GPU on the CPU's chip, so it cannot take a {spec.name}")
    return replace(platform, gpu=spec)


def override_platform(platform: Platform, settings: Iterable[str]) -> Platform:
    """With other figures, as `--set` takes them: the platform's own, such as `cpu.cores=96`, and its GPU's."""
    changes = dict(map(setting, settings))
    own = {key: changes.pop(key) for key in list(changes) if key in FIGURES}
    gpu = override(platform.gpu, changes)
    if not own:
        return replace(platform, gpu=gpu)
    header = {key: getattr(platform, key) for key in ("name", "title", "unified")}
    return _build(header, gpu, platform.figures | read_figures(own, {}, "set for this run", _SCHEMA))


def _complete(description: Description, path: Path) -> Platform:
    """Lay a file's own figures over those of its base."""
    header, own = description
    base = _CATALOGUE.base_of(header)
    figures = (base.figures if base else {}) | own
    missing = [key for key, figure in FIGURES.items() if figure.required and key not in figures]
    if missing := missing + ["gpu"] * (not base and "gpu" not in header):
        raise Error(f'missing {", ".join(map(repr, missing))}; add them, or base = "x86" to start from that platform')
    gpu = base.gpu if base and "gpu" not in header else _gpu(header["gpu"], path.parent)
    return _build({"unified": bool(base and base.unified), **header}, gpu, figures)


def _build(header: Mapping[str, Any], gpu: GpuSpec, figures: Figures) -> Platform:
    platform: Platform = assemble(Platform, {**header, "gpu": gpu, "capability": gpu.capability}, figures)
    if platform.cpu.reserved_cores >= platform.cpu.cores + platform.cpu.small_cores:
        raise Error(f"'cpu.reserved_cores' ({platform.cpu.reserved_cores}) leaves no core for tools; lower it")
    if platform.memory.reserved_bytes >= platform.memory.bytes:
        raise Error("'memory.reserved_bytes' leaves nothing of 'memory.bytes'; lower it")
    if platform.unified and platform.gpus != platform.cpus:
        raise Error(f"a unified platform has one GPU a CPU, not 'gpus' = {platform.gpus} and 'cpus' = {platform.cpus}")
    return platform


def _gpu(name: str, folder: Path) -> GpuSpec:
    """A GPU's file is named from the platform's folder, so that the two can move together."""
    return find_gpu(folder / os.path.expanduser(name) if name.lower().endswith(".toml") else name)


_CATALOGUE = Catalogue(
    _SCHEMA,
    Path(__file__).with_name("platforms"),
    _complete,
    lambda each: (each.is_projection, each.gpus * each.gpu.memory_bytes),
)
