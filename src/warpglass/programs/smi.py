"""The `nvidia-smi` on a command's PATH. Libraries run it to learn whether there is a GPU, and which."""

from __future__ import annotations

import argparse
import sys
from uuid import UUID

from warpglass.cuda.runtime import devices
from warpglass.hardware.spec import GpuSpec
from warpglass.programs import session
from warpglass.runtime.cluster import machine_gpus

_Fields = dict[str, tuple[object, str]]  # each with its unit
_SM_CLOCKS = ("clocks.sm", "clocks.current.sm", "clocks.max.sm", "clocks.gr", "clocks.current.graphics")
_MEMORY_CLOCKS = ("clocks.mem", "clocks.current.memory", "clocks.max.mem", "clocks.max.memory")


def _fields(spec: GpuSpec, slot: int, count: int) -> _Fields:
    memory_khz = spec.memory_clock_khz
    return {
        "index": (slot, ""),
        "count": (count, ""),
        **dict.fromkeys(("name", "gpu_name"), (devices.name_of(spec).decode(), "")),
        **dict.fromkeys(("uuid", "gpu_uuid"), (f"GPU-{UUID(bytes=devices.uuid_of(spec, slot))}", "")),
        "compute_cap": (f"{spec.capability / 10:.1f}", ""),
        **dict.fromkeys(("memory.total", "memory.free"), (spec.memory_bytes >> 20, "MiB")),
        "memory.used": (0, "MiB"),  # each process has the whole memory to itself
        **dict.fromkeys(_SM_CLOCKS if spec.clock_mhz else (), (round(spec.clock_mhz or 0), "MHz")),
        **dict.fromkeys(_MEMORY_CLOCKS if memory_khz else (), (round((memory_khz or 0) / 1000), "MHz")),
    }


def _answer(gpus: list[_Fields], words: list[str]) -> str:
    parser = argparse.ArgumentParser("nvidia-smi", description="Describes Warpglass's GPUs.", allow_abbrev=False)
    parser.add_argument("-L", "--list-gpus", action="store_true")
    parser.add_argument("-i", "--id", type=int, choices=range(len(gpus)))
    parser.add_argument("--query-gpu", metavar="FIELDS", help=f"of {', '.join(gpus[0])}; any other reads [N/A]")
    parser.add_argument("--format", default="csv", help="csv, with noheader or nounits")
    options = parser.parse_args(words)
    gpus = gpus if options.id is None else [gpus[options.id]]
    if options.query_gpu is None:
        return "\n".join(f"GPU {each['index'][0]}: {each['name'][0]} (UUID: {each['uuid'][0]})" for each in gpus)
    styles, names = options.format.split(","), [name.strip() for name in options.query_gpu.split(",")]
    table = [[fields.get(name, ("[N/A]", "")) for name in names] for fields in gpus]
    header = [f"{name} [{unit}]" if unit else name for name, (_, unit) in zip(names, table[0], strict=True)]
    has_units = "nounits" not in styles
    rows = [[f"{value} {unit}" if unit and has_units else str(value) for value, unit in row] for row in table]
    return "\n".join(map(", ".join, rows if "noheader" in styles else [header, *rows]))


if __name__ == "__main__":
    settings = session.settings()
    count = machine_gpus(settings.gpus)
    print(_answer([_fields(settings.spec, slot, count) for slot in range(count)], sys.argv[1:]))
