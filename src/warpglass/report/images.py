"""The GPU code in a file, and what each GPU would do with it, for people and for programs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from rich.console import Group, RenderableType
from rich.table import Table

from warpglass.hardware.spec import GpuSpec, dotted_capability
from warpglass.report import terminal
from warpglass.report.profile.words import clipped, printable
from warpglass.toolchain.fatbin import Image, Unit, Verdict, verdicts, worst
from warpglass.toolchain.names import demangle

_OUTCOMES = {"cubin": "loads a cubin", "jit": "compiles PTX", "no-kernel-image": "no kernel image"}
_KINDS = {"ptx": "PTX", "lto": "LTO IR"}
_MAX_KERNELS = 8
_MAX_NAME = 100


def summary(units: Sequence[Unit], specs: Sequence[GpuSpec]) -> RenderableType:
    by_gpu = [(spec, verdicts(units, spec)) for spec in specs]
    parts = [part for unit in units for part in _unit(unit)]
    return Group(*parts, _gpus(by_gpu), *_mends(by_gpu))


def document(name: str, units: Sequence[Unit], specs: Sequence[GpuSpec]) -> dict[str, Any]:
    return {
        "format": 1,
        "file": name,
        "units": [
            {
                "name": unit.name,
                "relocatable": unit.relocatable,
                "kernels": unit.kernels,
                "images": [_image_document(image) for image in unit.images],
            }
            for unit in units
        ],
        "gpus": [_gpu_document(spec, verdicts(units, spec)) for spec in specs],
    }


def _target(image: Image | None) -> str | None:
    if image is None:
        return None
    return str(image.target) if image.kind == "cubin" else image.target.virtual_name


def _ptx_version(image: Image) -> str | None:
    return "{}.{}".format(*image.version) if image.kind == "ptx" else None


def _image_document(image: Image) -> dict[str, Any]:
    return {
        "kind": image.kind,
        "target": _target(image),
        "ptx_version": _ptx_version(image),
        "bytes": image.size,
        "stored_bytes": len(image.stored),
        "compression": image.compression,
    }


def _gpu_document(spec: GpuSpec, found: list[Verdict]) -> dict[str, Any]:
    return {
        "gpu": spec.name,
        "outcome": worst(found).outcome,
        "runs_in_warpglass": all(verdict.ptx for verdict in found),
        "units": [
            {
                "name": verdict.unit.name,
                "outcome": verdict.outcome,
                "image": _target(verdict.image),
                "reason": verdict.reason,
                "ptx": _target(verdict.ptx),
                "rebuild": verdict.rebuild,
            }
            for verdict in found
        ],
    }


def _unit(unit: Unit) -> Iterator[RenderableType]:
    names = [printable(demangle(symbol)).removeprefix("void ") for symbol in unit.kernels[:_MAX_KERNELS]]
    count = len(unit.kernels)
    yield printable(f"{unit.name}: {count or 'no'} kernel{'s' * (count != 1)}{', relocatable' * unit.relocatable}")
    yield from (f"  {clipped(name, _MAX_NAME)}" for name in names)
    if count > len(names):
        yield f"  and {count - len(names):,} more, which --json lists"
    table = terminal.table("image", "target", "size", "packed", numeric=range(2, 3))
    for image in unit.images:
        kind = f"{_KINDS.get(image.kind, image.kind)} {_ptx_version(image) or ''}"
        stored = f"{terminal.size(len(image.stored))} of {image.compression}" if image.compression else "no"
        table.add_row(kind, _target(image), terminal.size(image.size), stored)
    yield from ("", table, "")


def _gpus(by_gpu: list[tuple[GpuSpec, list[Verdict]]]) -> Table:
    table = terminal.table("GPU", "capability", "NVIDIA's driver", "Warpglass runs", "why", numeric=range(1, 2))
    for spec, found in by_gpu:
        verdict = worst(found)
        differs = any(other.outcome != verdict.outcome for other in found)
        reason = f"in {printable(verdict.unit.name)}, {verdict.reason}" if differs else verdict.reason
        targets = dict.fromkeys(_target(other.ptx) or "nothing" for other in found)
        runs = ", ".join(targets) if len(targets) == 1 or "nothing" not in targets else "some kernels"
        cells = spec.name, dotted_capability(spec.capability), _OUTCOMES[verdict.outcome], runs, reason
        table.add_row(*cells, style="bold" if verdict.image is None else None)
    return table


def _mends(by_gpu: list[tuple[GpuSpec, list[Verdict]]]) -> Iterator[str]:
    gpus_by_option: dict[str, list[str]] = {}
    for spec, found in by_gpu:
        for option in dict.fromkeys(verdict.rebuild for verdict in found if verdict.rebuild):
            gpus_by_option.setdefault(option, []).append(spec.name)
    if gpus_by_option:
        yield "\nWarpglass runs PTX, and so does a GPU that no cubin fits. To add it, rebuild with"
        yield from (f"  {option}  for {', '.join(names)}" for option, names in gpus_by_option.items())
