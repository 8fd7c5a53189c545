"""Sets up some groups of SMs with the clusters that they get, and simulates them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from warpglass.hardware.occupancy import Occupancy
from warpglass.isa.machine import LANES
from warpglass.timing.chip import figures, sm, state
from warpglass.timing.chip.dispatch import Dispatch
from warpglass.timing.chip.l2 import L2Behaviour
from warpglass.timing.chip.state import Machine
from warpglass.timing.code.walk import Streams
from warpglass.timing.jit import Array, compiled
from warpglass.timing.native.roles import Role
from warpglass.timing.sampling import Queue
from warpglass.timing.trace.records import LINE_BYTES, RECORD
from warpglass.timing.trace.tracer import Detail

_TIMELINE_ISSUES = 20_000
_TURNS_A_CALL = 1 << 21


@dataclass(frozen=True)
class Chip:
    """What every group of one launch has in common."""

    occupancy: Occupancy
    dispatch: Dispatch
    instructions: Array
    sites: Array
    l2: L2Behaviour
    local_bytes: int  # of a thread

    @property
    def local_miss_share(self) -> float:
        """Of writes to local memory, those that reach DRAM: the resident threads' may not fit in the L2."""
        spec, threads = self.occupancy.spec, self.dispatch.slots * self.occupancy.demand.warps * LANES
        room = spec.l2_bytes or 0
        return max(1 - room / max(self.local_bytes * threads * self.dispatch.sms, 1), 0)


@dataclass(frozen=True)
class Sample:
    """Groups that are simulated together. `clusters` are all of theirs, in the order of the grid and of the trace."""

    queues: list[Queue]
    clusters: Array
    detail: Detail
    streams: Streams


def _phases(detail: Detail, records: Array, sites: Array) -> Array:
    updates = records[np.isin(sites["role"][records["site"]], (Role.ARRIVE, Role.BULK)) & (records["items"] > 0)]
    edges = np.bincount(updates["first"], minlength=len(detail.items) + 1)
    edges -= np.bincount(updates["first"] + updates["items"], minlength=len(detail.items) + 1)
    numbers = ~detail.items[(np.cumsum(edges[:-1]) > 0) & (detail.items < 0)]
    phases = np.zeros(detail.phases + 1, state.PHASE)
    phases["awaited"] = np.bincount(numbers, minlength=len(phases))
    return phases


def _warp_slots(chip: Chip, groups: int) -> tuple[Array, Array, Array]:
    """The warps' places, the schedulers, and each scheduler's warps."""
    blocks, slots = chip.dispatch.cluster_blocks, chip.dispatch.slots
    warps, per_sm = chip.occupancy.demand.warps, chip.occupancy.spec.sm.schedulers
    index = np.arange(groups * slots * blocks * warps)
    table = np.zeros(len(index), state.WARP)
    table["block"], table["ready"] = index // warps, state.NEVER
    table["slot"], rank = np.divmod(table["block"], blocks)
    table["group"], slot = np.divmod(table["slot"], slots)
    table["sm"] = table["group"] * blocks + rank
    table["scheduler"] = table["sm"] * per_sm + (slot * warps + index % warps) % per_sm
    schedulers = np.zeros(groups * blocks * per_sm, state.SCHEDULER)
    members = np.zeros((len(schedulers), slots * warps), np.int64)
    for number, scheduler in enumerate(schedulers):
        own = np.flatnonzero(table["scheduler"] == number)
        scheduler["members"], members[number, : len(own)] = len(own), own
    return table, schedulers, members


def _groups(queues: list[Queue], block_cycles: float) -> Array:
    """Their first clusters start one after another."""
    groups, lengths = np.zeros(len(queues), state.GROUP), [len(queue.clusters) for queue in queues]
    groups["stop"], groups["stands_for"] = np.cumsum(lengths), [queue.stands_for for queue in queues]
    groups["next"], groups["idle"] = groups["stop"] - lengths, state.NEVER
    groups["spare"] = groups["next"] + [len(queue.costs) for queue in queues]
    groups["turn"] = np.linspace(-block_cycles, 0, len(queues), endpoint=False)
    return groups


def simulate(
    chip: Chip, sample: Sample, clock_mhz: float, hop_cycles: float, report: Callable[[float], None]
) -> Machine:
    spec, blocks, slots = chip.occupancy.spec, chip.dispatch.cluster_blocks, chip.dispatch.slots
    queues, detail, streams = sample.queues, sample.detail, sample.streams
    table, schedulers, members = _warp_slots(chip, len(queues))
    sms, sets = len(queues) * blocks, max(chip.occupancy.l1_bytes // (LINE_BYTES * state.L1_WAYS), 1)
    shape = {"warps": chip.occupancy.demand.warps, "blocks": blocks, "slots": slots, "l1_sets": sets}
    own = {"hop_cycles": hop_cycles, "local_miss_share": chip.local_miss_share}
    setup = figures.chip_figures(spec, chip.l2, chip.dispatch, clock_mhz, **shape, **own)
    clusters = np.zeros(len(sample.clusters), state.CLUSTER)
    clusters["part"] = chip.l2.part_of(sample.clusters)
    l1 = np.zeros((sms, sets * state.L1_WAYS), state.L1_WAY)
    l1["line"] = -1
    machine = Machine(
        figures=setup,
        instructions=chip.instructions,
        streams=streams.warps,
        steps=streams.steps,
        records=streams.records if len(streams.records) else np.zeros(1, RECORD),
        reached=np.zeros((max(len(streams.records), 1), 2), np.float32),
        items=detail.items,
        rates=chip.l2.rates,
        clusters=clusters,
        queues=np.searchsorted(sample.clusters, np.concatenate([queue.clusters for queue in queues])),
        groups=_groups(queues, setup["block_cycles"][0]),
        calendars=np.zeros((len(state.CALENDARS), state.BUCKETS), state.BUCKET),
        phases=_phases(detail, streams.records, chip.sites),
        warps=table,
        schedulers=schedulers,
        wakes=np.full(len(schedulers), state.NEVER),
        members=members,
        eligible=np.zeros(members.shape[1], np.int64),
        blocks=np.zeros(slots * sms, state.BLOCK),
        slots=np.zeros(slots * len(queues), state.SLOT),
        sms=np.zeros(sms, state.SM),
        l1=l1,
        in_flight=np.zeros((sms, figures.sectors_in_flight(spec, chip.occupancy.l1_bytes))),
        code=np.zeros((sms, len(chip.instructions) // state.CODE_LINE + 1), state.CODE),
        usage=np.zeros(len(chip.instructions), state.USAGE),
        totals=np.zeros(1, state.TOTALS),
        issues=np.zeros(_TIMELINE_ISSUES, state.ISSUE),
        spans=np.zeros(_TIMELINE_ISSUES, state.SPAN),
    )
    steps = int((streams.warps["end"] - streams.warps["first"]).sum())
    advance = compiled(sm.simulate, machine)
    while not advance(_TURNS_A_CALL):
        report(min(int(machine.totals[0]["steps"]) / steps, 1))
    return machine
