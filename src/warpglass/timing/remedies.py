"""What a launch would take without one of its faults: the same trace, simulated again with that cost taken out."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from warpglass.timing.chip.group import Chip, Sample
from warpglass.timing.code.opcodes import Kind, Pipe
from warpglass.timing.jit import Array
from warpglass.timing.native.roles import Role
from warpglass.timing.outcome import Outcome

Variant: TypeAlias = tuple[Chip, Sample]

LARGER_BLOCKS = 4  # times as large, and as few
_WORTH_TRYING = 0.1  # of an SM's cycles


def _share(outcome: Outcome, cycles: float) -> float:
    return cycles / (outcome.slowest.cycles * outcome.chip.dispatch.sms)


def _with_records(outcome: Outcome, field: str, values: Array) -> Sample:
    sample = outcome.slowest.sample
    records = sample.streams.records.copy()
    records[field] = values
    return replace(sample, streams=replace(sample.streams, records=records))


def _with_instructions(outcome: Outcome, *changes: tuple[Array, dict[str, float]]) -> Variant:
    table = outcome.chip.instructions.copy()
    for chosen, values in changes:
        for field, value in values.items():
            table[field][chosen] = value
    return replace(outcome.chip, instructions=table), outcome.slowest.sample


def _no_bank_conflicts(outcome: Outcome) -> Variant | None:
    usage, records = outcome.usage, outcome.slowest.sample.streams.records
    if _share(outcome, (usage["wavefronts"] - usage["ideal_wavefronts"]) @ (usage["atomics"] == 0)) < _WORTH_TRYING:
        return None
    is_atomic = outcome.chip.sites["role"][records["site"]] == Role.ATOMIC
    wavefronts = np.where(is_atomic, records["wavefronts"], records["ideal_wavefronts"])
    return outcome.chip, _with_records(outcome, "wavefronts", wavefronts)


def _in_registers(outcome: Outcome, is_spill: bool) -> Variant | None:
    table = outcome.chip.instructions
    chosen = table["is_local"] & ((table["words"] > 0) == is_spill)
    if _share(outcome, outcome.usage["issued"] @ chosen) < _WORTH_TRYING / 10:
        return None
    return _with_instructions(outcome, (chosen, {"kind": Kind.ARITHMETIC, "pipe": Pipe.NONE, "latency": 1}))


def _single_precision(outcome: Outcome) -> Variant | None:
    table, code = outcome.chip.instructions, outcome.matching.listing.instructions
    is_double = table["pipe"] == Pipe.FP64
    converts = np.array([sass.mnemonic == "F2F" and "F64" in sass.opcode for sass in code])
    busy = outcome.usage["issued"] @ (table["busy"] * (is_double | converts))
    if _share(outcome, busy / outcome.chip.occupancy.spec.sm.schedulers) < 2 * _WORTH_TRYING:
        return None
    single: dict[str, float] = {"pipe": Pipe.FP32, "busy": 1, "latency": 1, "stall": 1}
    return _with_instructions(outcome, (is_double, single), (converts, {"pipe": Pipe.NONE, "latency": 1, "stall": 1}))


def _no_contention(outcome: Outcome) -> Variant | None:
    if _share(outcome, outcome.usage["contention_cycles"].sum()) < _WORTH_TRYING:
        return None
    records, chip = outcome.slowest.sample.streams.records, outcome.chip
    details = np.where(chip.sites["role"][records["site"]] == Role.ATOMIC, 1, records["detail"])
    spread = replace(chip.l2, hot_atomic_cycles=0)
    return replace(chip, l2=spread), _with_records(outcome, "detail", details)


def _larger_blocks(outcome: Outcome) -> Variant | None:
    chip, spec = outcome.chip, outcome.chip.occupancy.spec
    dispatching = chip.dispatch.clusters / spec.launch.blocks_per_us * outcome.slowest.clock_mhz
    if dispatching < outcome.slowest.cycles / 2 or chip.dispatch.waves < 2:
        return None
    quicker = replace(spec, launch=replace(spec.launch, blocks_per_us=spec.launch.blocks_per_us * LARGER_BLOCKS))
    return replace(chip, occupancy=replace(chip.occupancy, spec=quicker)), outcome.slowest.sample


# By the kinds of advice.
_REMEDIES: dict[str, Callable[[Outcome], Variant | None]] = {
    "bank-conflict": _no_bank_conflicts,
    "spills": lambda outcome: _in_registers(outcome, is_spill=True),
    "local-array": lambda outcome: _in_registers(outcome, is_spill=False),
    "fp64": _single_precision,
    "atomics": _no_contention,
    "block-size": _larger_blocks,
}


def variants(outcome: Outcome) -> Iterator[tuple[str, Variant]]:
    """For each fault that takes enough time to be worth another simulation."""
    return ((kind, variant) for kind, remedy in _REMEDIES.items() if (variant := remedy(outcome)))
