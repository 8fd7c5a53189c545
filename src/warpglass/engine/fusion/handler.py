"""Builds a fused handler, and the probe that stands in for it until then.

A fused handler first works out every address and tests every assumption, changing nothing. If one fails, it leaves the
stretch to the next candidate, and in the end to the plain handlers, which report the fault. Its body then checks only
the accesses that go lane by lane, and writes back only the registers that outlive it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from ctypes import Structure, c_int64, c_void_p, sizeof
from itertools import accumulate

from warpglass.codegen import ops
from warpglass.codegen.flow import Variable, forever, leave, region, when
from warpglass.codegen.ops import select
from warpglass.codegen.record import Record
from warpglass.codegen.routine import tail_call
from warpglass.codegen.types import PTR, S64, U32, U64, Type
from warpglass.codegen.value import Value, constant
from warpglass.engine.fusion.machines import BodyMachine, FirstsMachine, LaneMachine, Patterned
from warpglass.engine.fusion.moves import Footprint
from warpglass.engine.fusion.patterns import UNIFORM
from warpglass.engine.fusion.plan import Stretch
from warpglass.engine.fusion.schedule import ENTRY, Schedule
from warpglass.engine.fusion.steps import Step, ends_stretch, is_access, is_collective
from warpglass.engine.native import translation
from warpglass.engine.native.divergence import dispatch, park, threaded
from warpglass.engine.native.fields import Kind
from warpglass.engine.native.state import Block, Cluster, Span, Status, Warp
from warpglass.engine.native.translation import FLAT_SPACES, PREFETCH_AHEAD, address_type, prefetch_distance
from warpglass.isa.machine import ALL_LANES, LANES
from warpglass.isa.registry import Unit

LEVELS = 3  # fused handlers a stretch may have, each for the cases that those before it leave
OP_ALIGN = 8
_PATIENCE = 10  # many small launches must add up to this many times what makes a stretch hot within one


class Probe(Structure):
    """A program has one for every place at which an op could start."""

    _fields_ = (
        ("plain", c_void_p),
        ("fallbacks", c_void_p * LEVELS),
        *((name, c_int64) for name in ("limit", "total", "launch", "count")),  # `count` is of the latest launch
    )


def probe_of(warp: Record, op: Value) -> Record:
    plan = Record(Cluster, warp.cluster).part("plan")
    return Record(Probe, plan.probes + (op.to(U64) - plan.code.to(U64)) * (sizeof(Probe) // OP_ALIGN))


@threaded
def count_executions(op: Value, warp_pointer: Value, block: Value, mask: Value) -> None:
    """Stands in for the first handler of a stretch, and stops the cluster when the stretch has become hot."""
    warp = Record(Warp, warp_pointer)
    probe = probe_of(warp, op)
    launch = getattr(Record(Block, block), "%gridid")
    count, total = select(probe.launch == launch, probe.count, 0) + 1, probe.total + 1
    probe.launch, probe.count, probe.total = launch, count, total
    with when((count > probe.limit) | (total > probe.limit * _PATIENCE), likely=False):
        cluster = Record(Cluster, warp.cluster)
        note = cluster.part("note")
        note.op, note.warp, note.lanes = op, warp_pointer, mask
        cluster.status, cluster.progressed = Status.HOT, 1
        park(warp_pointer, op, mask)
        leave()
    tail_call(probe.plain, op, warp_pointer, block, mask)


_STEPS_A_MISS = 128  # about as many fused steps as the host runs while it waits for its memory once


@threaded
def _look_up_and_retry(op: Value, warp_pointer: Value, block: Value, mask: Value, *, write: bool, level: int) -> None:
    """A fused handler's site and address are in the cluster's `addresses`. Apart from it, so that it makes no call."""
    warp = Record(Warp, warp_pointer)
    site, address = (Record(Cluster, warp.cluster).at("addresses").load(U64, index) for index in range(2))
    span = Record(Span, translation.find_span(warp.cluster, site.to(PTR), address, write=write))
    fallbacks = probe_of(warp, op).at("fallbacks")
    with when(address - span.start < span.size):
        tail_call(fallbacks.load(PTR, level - 1) if level else op.load(PTR), op, warp_pointer, block, mask)
    tail_call(fallbacks.load(PTR, level), op, warp_pointer, block, mask)


class FusedHandler:
    def __init__(self, stretch: Stretch, level: int, op: Value, warp: Value, block: Value, mask: Value) -> None:
        self._stretch, self._level = stretch, level
        self._arguments = op, warp, block, mask
        self._warp, self._block = Record(Warp, warp), Record(Block, block)
        self._patterned: dict[int, Patterned] = {}  # by step: its result, or its address's base
        self._footprints: dict[int, Footprint] = {}  # by step
        self._streams: dict[Patterned, tuple[Value, list[int]]] = {}  # of global memory: the first op, and the steps

    def build(self) -> None:
        with region() as self._attempt:
            if self._stretch.is_full:
                self._assume(self._arguments[-1] == ALL_LANES)
            if any(is_collective(step.variant.form) for step in self._stretch.steps):
                self._assume(self._warp.offered == 0)
            self._cluster = Record(Cluster, self._warp.cluster)
            carried = {place: Variable(self._register(place, bits)) for place, bits in self._stretch.carried()}
            with forever():
                held = {place: variable.get() for place, variable in carried.items()}
                entering = self._guess(held)
                self._follow(dict(entering))
                self._check_accesses()
                self._prefetch()
                held |= {place: register.value for place, register in entering.items()}
                self._run_body(held, repeats=bool(carried))
                for place, variable in carried.items():
                    variable.set(held[place].view(variable.type))
        tail_call(probe_of(self._warp, self._arguments[0]).at("fallbacks").load(PTR, self._level), *self._arguments)

    def _assume(self, condition: Value) -> None:
        self._attempt.leave_if(~condition, likely=False)

    def _register(self, place: int, bits: int) -> Value:
        return (self._warp.pointer + place).load(Type("u", bits, LANES))

    def _guess(self, held: dict[int, Value]) -> dict[int, Patterned]:
        found = {}
        for place, bits, pattern in self._stretch.guesses:
            lanes = held[place] if place in held else self._register(place, bits)
            found[place] = Patterned(ops.shuffle(lanes, range(0, LANES, pattern.group)), pattern)
            self._assume(ops.is_zero(lanes ^ found[place].value))
        return found

    def _follow(self, held: dict[int, Patterned]) -> None:
        stretch = self._stretch
        for index, (step, pattern, bet) in enumerate(zip(stretch.steps, stretch.patterns, stretch.bets, strict=True)):
            if pattern is None:
                continue
            machine = FirstsMachine(step, *self._arguments)
            if not is_access(step.variant.form):
                held[step.results[0][1]] = self._patterned[index] = machine.compute(held, pattern, bet, self._assume)
            elif (base := step.address[0])[0].kind is Kind.UNIFORM:
                self._patterned[index] = Patterned(machine.read(base, Type("u", base[0].size)), UNIFORM)
            else:
                self._patterned[index] = held[base[1]]

    def _check_accesses(self) -> None:
        """One check covers all the accesses through a base."""
        steps, by_base = self._stretch.steps, defaultdict[tuple[Patterned, str, bool], list[int]](list)
        for index, base in self._patterned.items():
            if is_access(steps[index].variant.form):
                by_base[base, steps[index].space, steps[index].stores].append(index)
        for (base, space, _), indices in by_base.items():
            lowest = min(steps[index].address[1] for index in indices) + min(base.pattern.offsets)
            site = self._arguments[0] + sum(step.op_bytes for step in steps[: indices[0]])
            starts = self._check_base(base, [steps[index] for index in indices], lowest, site)
            for index in indices:
                offsets = [offset + steps[index].address[1] - lowest for offset in base.pattern.offsets]
                self._footprints[index] = Footprint(starts, offsets, steps[index].access_bytes)
            if space in FLAT_SPACES and not base.pattern.is_uniform:
                self._streams.setdefault(base, (site, indices))

    def _check_base(self, base: Patterned, steps: Sequence[Step], lowest: int, site: Value) -> list[Value]:
        """Gives each group's host pointer, at the lowest offset."""
        space, stores = steps[0].space, steps[0].stores
        reach = max(step.address[1] + step.access_bytes for step in steps) + max(base.pattern.offsets) - lowest
        firsts = base.firsts.to(address_type(space))
        for size, phase in sorted({(step.access_bytes, step.address[1] % step.access_bytes) for step in steps}):
            self._assume(ops.is_zero((firsts + phase) & (size - 1)))
        starts, groups = firsts + lowest, range(firsts.type.lanes)
        if space in FLAT_SPACES:
            span = translation.recent_span(self._cluster, site, stores)
            first, extent = span.start, span.size
            with when(~(starts.lane(0) - first < extent), likely=False):
                self._cluster.at("addresses").store(ops.concatenate([site.to(U64), starts.lane(0)]))
                tail_call(_look_up_and_retry.native(write=stores, level=self._level), *self._arguments)
            pointers = [starts.lane(group).to(PTR) for group in groups]
        else:
            first, extent, origin = translation.extent(self._warp, self._block, space)
            pointers = [origin + (starts.lane(group) - first) for group in groups]
        self._assume(ops.all_lanes(starts - first < extent))
        self._assume(ops.all_lanes(extent - (starts - first) >= reach))
        return pointers

    def _prefetch(self) -> None:
        trips = max(2, min(8, _STEPS_A_MISS // len(self._stretch.steps)))
        for site, indices in self._streams.values():
            footprints, distance = [self._footprints[index] for index in indices], constant(PREFETCH_AHEAD, S64)
            starts = footprints[0].starts
            if indices[0] in self._stretch.far_stepping or len(starts) > 1:
                distance, _ = prefetch_distance(self._warp, site, starts[0].to(U64), starts[-1].to(U64), trips)
            ahead = [start + distance for start in starts]
            for group, offset in sorted({line for footprint in footprints for line in footprint.lines()}):
                ops.prefetch(ahead[group] + offset)

    def _run_body(self, held: dict[int, Value], repeats: bool) -> None:
        """It comes to an end only where the whole stretch repeats."""
        stretch, (op, warp, block, mask) = self._stretch, self._arguments
        if any(step.stores and step.space in FLAT_SPACES for step in stretch.steps):
            self._cluster.changed = 1
        mask = constant(ALL_LANES, U32) if stretch.is_full else mask
        places = [0, *accumulate(step.op_bytes for step in stretch.steps)]
        by_lane = {i for i, step in enumerate(stretch.steps) if is_access(step.variant.form)} - set(self._footprints)
        schedule, results = Schedule(stretch.steps, by_lane), {ENTRY: dict(held)}
        for index in schedule.order:
            step, writers = stretch.steps[index], schedule.writers[index].items()
            own = results[index] = {at: results[writer][at] for at, writer in writers if at in results[writer]}
            arguments = op + places[index], warp, block, mask
            machine = (LaneMachine if index in by_lane else BodyMachine)(step, own, stretch.is_full, *arguments)
            if index in self._patterned and index not in self._footprints:
                machine.write([(step.results[0], self._patterned[index].value)])
            elif not ends_stretch(step.variant.form):
                machine.run(self._footprints.get(index))
            elif step is not stretch.steps[-1]:
                machine.go_on()
            elif repeats:
                machine.go_back(stretch.size)
            else:
                machine.build()
            if step.variant.form.unit is Unit.SPECIAL:  # so that equal divisors share their reciprocal
                unwritten = own.keys() - {place for _, place in step.results}
                results[ENTRY] |= {at: own[at] for at, writer in writers if writer == ENTRY and at in unwritten}
        held |= {at: results[writer][at] for at, writer in schedule.last_writers.items() if writer != ENTRY}
        if not repeats:
            dispatch(op + stretch.size, warp, block, mask)
