"""A GPU's TOML file, from the driver's attributes and the measurements."""

from __future__ import annotations

import re
from dataclasses import replace

import tomlkit

from warpglass.calibrate import suite
from warpglass.calibrate.driver import Attribute, Driver, capability_of, peak_dram_bandwidth
from warpglass.errors import Error
from warpglass.hardware.catalogue import all_gpus
from warpglass.hardware.description import FORMAT
from warpglass.hardware.figure import Figures, Provenance
from warpglass.hardware.peaks import flops_per_second
from warpglass.hardware.spec import FIGURES, WARP_SIZE, dotted_capability
from warpglass.hardware.targets import CAPABILITIES

_SOURCES = {
    "driver": "the driver's attributes, recorded on this GPU",
    "measured": suite.SOURCE,
    "nearest": "the nearest GPU in the catalogue",
}
_ATTRIBUTES = {
    "sms": Attribute.MULTIPROCESSOR_COUNT,
    "dram.bus_bits": Attribute.GLOBAL_MEMORY_BUS_WIDTH,
    "l2_bytes": Attribute.L2_CACHE_SIZE,
    "constant_bytes": Attribute.TOTAL_CONSTANT_MEMORY,
    "sm.max_blocks": Attribute.MAX_BLOCKS_PER_MULTIPROCESSOR,
    "sm.registers": Attribute.MAX_REGISTERS_PER_MULTIPROCESSOR,
    "sm.shared_bytes": Attribute.MAX_SHARED_MEMORY_PER_MULTIPROCESSOR,
    "sm.fp32_to_fp64": Attribute.SINGLE_TO_DOUBLE_PRECISION_PERF_RATIO,
    "block.max_threads": Attribute.MAX_THREADS_PER_BLOCK,
    "block.max_registers": Attribute.MAX_REGISTERS_PER_BLOCK,
    "block.default_shared_bytes": Attribute.MAX_SHARED_MEMORY_PER_BLOCK,
    "block.max_shared_bytes": Attribute.MAX_SHARED_MEMORY_PER_BLOCK_OPTIN,
    "block.reserved_shared_bytes": Attribute.RESERVED_SHARED_MEMORY_PER_BLOCK,
}
_TENSOR_RATES = {"tf32": "tf32", "bf16": "fp16", "fp8": "fp8"}


def gpu_name(device: Driver) -> str:
    """`h100-80gb-hbm3` for `NVIDIA H100 80GB HBM3`."""
    return "-".join(re.findall(r"[a-z0-9]+", device.name.lower().removeprefix("nvidia"))) or "gpu"


def require_known(device: Driver) -> None:
    if (capability := capability_of(device)) not in CAPABILITIES or capability < 75:
        raise Error(f"{device.name} has compute capability {dotted_capability(capability)}, which cannot be calibrated")


def describe(device: Driver, measured: Figures) -> str:
    capability = capability_of(device)
    figures = _from_driver(device) | measured
    figures |= _tensor_peaks(figures, capability) | _from_nearest(figures, capability)
    document, short = tomlkit.document(), {text: name for name, text in _SOURCES.items()}
    document.update(format=FORMAT, name=gpu_name(device), title=device.name)
    document.update(capability=dotted_capability(capability), basis="calibrated")
    for key in sorted(filter(figures.__contains__, FIGURES), key=lambda key: "." in key):
        value, origin = figures[key]
        stated = {"value": value, "source": short[origin.source], "mark": origin.mark, "note": origin.note}
        entry = tomlkit.inline_table()
        entry.update({name: each for name, each in stated.items() if each is not None})
        table, _, name = key.rpartition(".")
        (document.setdefault(table, tomlkit.table()) if table else document)[name] = entry
    used = {origin.source for _, origin in figures.values()}
    document["sources"] = {name: text for name, text in _SOURCES.items() if text in used}
    return tomlkit.dumps(document)


def _from_driver(device: Driver) -> Figures:
    values = {key: device.attribute(attribute) for key, attribute in _ATTRIBUTES.items()} | {
        "clock_mhz": round(device.attribute(Attribute.CLOCK_RATE) / 1000),
        "memory_bytes": device.memory_bytes,
        "sm.max_warps": device.attribute(Attribute.MAX_THREADS_PER_MULTIPROCESSOR) // WARP_SIZE,
    }
    stated = Provenance(_SOURCES["driver"])
    figures: Figures = {key: (value, stated) for key, value in values.items() if value >= FIGURES[key].low}
    if bandwidth := round(peak_dram_bandwidth(device)):
        figures["dram.bandwidth"] = (bandwidth, replace(stated, mark="derived", note="bus width and memory clock"))
    return figures


def _tensor_peaks(figures: Figures, capability: int) -> Figures:
    """None where tcgen05, which no microbenchmark runs, sets the peak."""
    if capability in FIGURES["tcgen05.fp16_rate"].capabilities:
        return {}
    family = "wgmma" if capability in FIGURES["wgmma.fp16_rate"].capabilities else "mma"
    peaks: Figures = {}
    for kind, rate in _TENSOR_RATES.items():
        if (key := f"{family}.{rate}_rate") in figures:
            tflops = round(flops_per_second(figures[key][0], figures["sms"][0], figures["clock_mhz"][0]) / 1e12, 1)
            origin = Provenance(suite.SOURCE, "derived", f"{key} on every SM at the full clock")
            peaks[f"tensor_cores.{kind}_tflops"] = (max(1, tflops), origin)
    return peaks


def _from_nearest(figures: Figures, capability: int) -> Figures:
    """For a capability that the catalogue lacks, the limits that the driver does not state."""
    shared_bytes = figures["sm.shared_bytes"][0]
    if any(spec.capability == capability for spec in all_gpus()):
        return {}
    nearest = min(
        all_gpus(), key=lambda spec: (abs(spec.sm.shared_bytes - shared_bytes), abs(spec.capability - capability))
    )
    values = {key: nearest.figure(key) for key, figure in FIGURES.items() if figure.required and not figure.timing}
    smaller = [size for size in nearest.sm.carveouts_kib if size * 1024 < shared_bytes]
    values["sm.carveouts_kib"] = [*smaller, shared_bytes // 1024]
    values["sm.l1_and_shared_bytes"] = shared_bytes + nearest.sm.l1_and_shared_bytes - nearest.sm.shared_bytes
    values["max_cluster_blocks"] = 8 if capability >= 90 else 1
    origin = Provenance(_SOURCES["nearest"], "assumed", f"after the {nearest.name}")
    return {key: (value, origin) for key, value in values.items() if key not in figures}
