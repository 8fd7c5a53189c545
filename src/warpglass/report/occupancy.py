"""An occupancy result, for people and for programs."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from warpglass.hardware.occupancy import Change, Occupancy
from warpglass.report import terminal
from warpglass.report.profile.words import counted
from warpglass.toolchain.names import demangle
from warpglass.toolchain.ptxas import Resources

_FIELDS = """
    blocks_per_sm warps_per_sm fraction limiter limiters limits reason allocated_registers allocated_shared_bytes
    carveout_bytes l1_bytes grid_blocks blocks_per_wave waves tail_blocks wave_efficiency
"""
_CHANGES = {
    "threads": "{} threads a block",
    "registers": "{} registers a thread",
    "shared_bytes": "{:,} bytes of shared memory",
    "barriers": "{} barriers",
    "tensor_columns": "{} columns of Tensor Memory",
    "carveout": "a carve-out of {}%",
}


def summary(result: Occupancy, kernel: str | None = None, used: Resources | None = None) -> RenderableType:
    facts = terminal.table("", "")
    if kernel and used:
        facts.add_row("kernel", demangle(kernel))
        spills = f"{used.spill_store_bytes:,} bytes stored, {used.spill_load_bytes:,} loaded"
        facts.add_row("spills", f"{spills}; {used.stack_bytes:,} bytes of stack")
    for row in _facts(result):
        facts.add_row(*row)
    return Group(Text(_headline(result), "bold"), "", _limits(result), "", facts)


def document(result: Occupancy, kernel: str | None = None, used: Resources | None = None) -> dict[str, Any]:
    return {
        "format": 1,
        "gpu": result.spec.name,
        "kernel": {"name": kernel, **asdict(used)} if used else None,
        **asdict(result.demand),
        **{name: getattr(result, name) for name in _FIELDS.split()},
        "changes": [asdict(change) for change in result.changes],
    }


def _headline(result: Occupancy) -> str:
    if result.reason:
        return f"{result.spec.name}: 0 blocks per SM, so the launch would fail: {result.reason}"
    return (
        f"{result.spec.name}: {counted(result.blocks_per_sm, 'block')} per SM, {result.warps_per_sm} of "
        f"{result.spec.sm.max_warps} warps ({result.fraction:.0%}), "
        f"limited by {describe_limiters(result)}"
    )


def _limits(result: Occupancy) -> Table:
    sm, demand = result.spec.sm, result.demand
    amounts = {
        "warps": (f"{demand.threads:,} threads", demand.warps, sm.max_warps),
        "blocks": ("", 1, sm.max_blocks),
        "registers": (f"{demand.registers:,} a thread", result.allocated_registers, sm.registers),
        "shared_memory": (f"{demand.shared_bytes:,} bytes", result.allocated_shared_bytes, sm.shared_bytes),
        "barriers": ("", demand.barriers, sm.barriers),
        "clusters": (f"{demand.cluster_blocks} blocks", None, None),
        "tensor_memory": (f"{demand.tensor_columns:,} columns", demand.tensor_columns, result.tensor_columns),
    }
    table = terminal.table("resource", "asked", "a block takes", "an SM has", "blocks", numeric=range(1, 5))
    for name, limit in result.limits.items():
        asked, *counts = amounts[name]
        cells = ["-" if count is None else f"{count:,}" for count in (*counts, limit)]
        table.add_row(name.replace("_", " "), asked, *cells, style="bold" if name in result.limiters else None)
    return table


def _facts(result: Occupancy) -> Iterator[tuple[str, str]]:
    if result.blocks_per_sm:
        yield "split", f"{terminal.size(result.carveout_bytes)} shared, {terminal.size(result.l1_bytes)} L1"
    if size := result.demand.cluster_blocks:
        yield "clusters", f"{result.blocks_per_wave // size:,} at once, since each stays within a GPC"
    if result.waves is not None:
        tail = f"a tail of {counted(result.tail_blocks, 'block')}" if result.tail_blocks else "no tail"
        filled = f"{result.wave_efficiency:.0%} of the slots filled"
        yield "waves", f"{result.waves:,.2f} of {counted(result.blocks_per_wave, 'block')}; {tail}; {filled}"
    for index, change in enumerate(result.changes):
        yield "or" if index else "to raise it", describe_change(change)
    if not result.changes and result.fraction < 1:
        yield "to raise it", "no single change helps"


def describe_limiters(result: Occupancy) -> str:
    return " and ".join(result.limiters).replace("_", " ")


def describe_change(change: Change) -> str:
    values = " and ".join(_CHANGES[name].format(value) for name, value in change.values.items())
    return f"{values}: {counted(change.blocks_per_sm, 'block')}, {change.warps_per_sm} warps"
