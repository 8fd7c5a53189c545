"""The Machine of a checked run: it does what a plain one does, and tells the checker of each primitive."""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from contextlib import contextmanager

from warpglass.check.native import (
    barriers,
    footprints,
    mbarriers,
    memory,
    races,
    registers,
    releases,
    support,
    tensor_memory,
    wgmma,
)
from warpglass.check.native.accesses import AccessChecks, is_gpu_scope
from warpglass.check.native.problems import Problem
from warpglass.check.native.state import SCOPE_AT, AgentKind, Exemption, Mode, Scope, Trait
from warpglass.check.native.support import add_violation, fill_epoch, new_epoch
from warpglass.check.native.tensor_memory import Use
from warpglass.check.native.vector_clocks import synchronise
from warpglass.codegen.flow import otherwise, scratch, spill, when
from warpglass.codegen.ops import all_lanes, select, to_mask, trailing_zeros
from warpglass.codegen.types import S32, U32, U64
from warpglass.codegen.value import Value, as_value, constant
from warpglass.engine.native.divergence import stall
from warpglass.engine.native.fields import GUARD
from warpglass.engine.native.state import BARRIERS
from warpglass.engine.program.places import SLOT_ALIGN
from warpglass.isa.collectives import source_lane
from warpglass.isa.events import Event
from warpglass.isa.machine import ALL_LANES, LANES, Access, Queue, lane_ids
from warpglass.isa.registry import Unit

_USES = {"dealloc": Use.FREE, "ld": Use.LOAD, "st": Use.STORE, "mma": Use.PRODUCT, "cp": Use.COPY, "shift": Use.SHIFT}
_ADVANCED_AGENTS = {
    "wait::ld": AgentKind.TENSOR_LOADS,
    "wait::st": AgentKind.TENSOR_STORES,
    "fence::before_thread_sync": AgentKind.TENSOR_FENCES,
}
_MOVES_TOGETHER = ("ldmatrix", "stmatrix", "wmma", "tensormap", "tcgen05")
_ORDER_THEIR_LANES = ("bar", "tensormap", "tcgen05")


class TensorChecks(AccessChecks):
    @property
    def _action(self) -> str:
        return self.variant.form.opcode.split(".")[1]

    @property
    def _is_paired(self) -> bool:
        return "cta_group::2" in self.variant.form

    def finish_tcgen05(self, lanes: Value) -> None:
        here = self.here
        with when(lanes != 0):
            if self._action in _ADVANCED_AGENTS:
                tensor_memory.advance_agent(here, lanes, agent_kind=_ADVANCED_AGENTS[self._action])
            elif self._action == "fence::after_thread_sync":
                tensor_memory.fence_after_sync(here, lanes)

    def answer_for_tensor_memory(self) -> None:
        super().answer_for_tensor_memory()
        tensor_memory.allocate(self.here, self.place, self.block.part("tensor").held, paired=self._is_paired)

    def touch_tensor_memory(
        self, rank: Value, bands: Value | int, column: Value, count: Value, lanes: Value, *, write: bool
    ) -> None:
        warp, place, use, cells = self.here.pointer, self.place, _USES[self._action], (rank, bands, column, count)
        tensor_memory.touch(warp, place, lanes, *cells, use=use, write=write)
        if use is Use.FREE:
            tensor_memory.free(warp, place, column, count, paired=self._is_paired)
            return
        tensor_memory.check_allocation(warp, place, lanes, *cells)
        if use is Use.LOAD:
            tensor_memory.load_values(warp, place, self._receivers(column), *cells, int(self.variant.form.num[1:]))
            with when(self.propagates, likely=False):
                registers.issue_tensor_load(warp, place)
        elif use is not Use.PRODUCT:
            if use is not Use.SHIFT:
                tensor_memory.fill_values(warp, *cells, defined=True)
        elif write:
            tensor_memory.write_product(warp, place, *cells, self.scalar("accumulates", trailing_zeros(lanes)))
        else:
            tensor_memory.read_factor(warp, place, *cells)

    def _receivers(self, column: Value) -> Value:
        """A split load gives each half of the warp columns of its own."""
        if not (self.has("split") and self.constant("split")):
            return constant(ALL_LANES, U32)
        first = self.lane_address("taddr", trailing_zeros(self.mask)).to(U32) & 0xFFFF
        return select(column == first, constant(0xFFFF, U32), 0xFFFF_0000)


class CheckingHandler(TensorChecks):
    _is_collective = False

    def build(self) -> None:
        self.begin(self.entered & self.get_mask(GUARD) if self.has(GUARD) else self.entered)
        super().build()

    def begin(self, lanes: Value) -> None:
        """Before the instruction, which these lanes run."""
        form = self.variant.form
        is_ordinary = not form.polls and form.get("order") in ("", "weak") and not form.get("space").startswith("param")
        if self.mnemonic in ("ld", "st", "cp") and is_ordinary:
            self._yield_at_random()
        with when(self.propagates, likely=False):
            registers.propagate(self.here, self.place, self.entered, lanes, self._hints())

    def _yield_at_random(self) -> None:
        """With a seed, a converged warp ends its turn before one ordinary access in four."""
        with when(self.here.launch.seed != 0, likely=False):
            bits = self.here.cluster.random
            for shift in (13, -7, 17):
                bits ^= bits << shift if shift > 0 else bits >> -shift
            self.here.cluster.random = bits
            with when((bits >> 32 & 3 == 0) & (self.entered == self.warp.alive) & (self.cluster.notes == 0)):
                self.signal()
                stall(self.warp, self.op, self.entered)
                self.switch()

    def _hints(self) -> Value:
        """As `registers.propagate` takes them."""
        hints, form = scratch(LANES * U32.size), self.variant.form
        if self.mnemonic == "shfl":
            hints.store(self._shuffled_lanes())
        elif self.mnemonic == "selp":
            hints.store(self.get_mask("c"))
            hints.store(~self.get_mask("c"), 1)
        elif form.opcode in ("and.pred", "or.pred"):
            for index, other in enumerate("ba"):
                hints.store(self.get_mask(other) if self.mnemonic == "and" else ~self.get_mask(other), index)
        elif self.mnemonic == "and":
            for index, other in enumerate("ba"):
                hints.store(to_mask(self.get(other) != 0), index)
        return hints

    def _shuffled_lanes(self) -> Value:
        source, in_range = source_lane(self.variant.form.mode, lane_ids().signed, self.get("b"), self.get("c"))
        chosen: Value = select(in_range, source, lane_ids()).unsigned & LANES - 1
        return chosen

    def finish(self, lanes: Value, entered: Value) -> None:
        here = self.here
        self.finish_update()
        if self.variant.form.opcode == "griddepcontrol.wait":
            with when(lanes != 0):
                footprints.note(here, Mode.AFTER_WAIT)
        if self.variant.form.opcode == "griddepcontrol.launch_dependents":
            here.block.has_triggered |= lanes
            here.launch.triggers_early |= select(here.cluster.passed & int(Mode.AFTER_WAIT) == 0, lanes, 0)
        if self.mnemonic == "tcgen05":
            self.finish_tcgen05(lanes)
        if self._is_collective:
            self._order_lanes()
        if self.has_written:
            with when(here.launch.conflict_count != 0, likely=False):
                races.compare_written_values(here.launch)
        if self.variant.form.unit in (Unit.MEMORY, Unit.TMA, Unit.TENSOR) or self.mnemonic.startswith("bar"):
            self.stop_if_asked()
        super().finish(lanes, entered)

    @property
    def orders_lanes(self) -> Value:
        """Whether this collective counts as a __syncwarp. Of most, the manual does not promise that."""
        return self.here.grants(Exemption.COLLECTIVES_SYNCHRONISE) | int(self.mnemonic in _ORDER_THEIR_LANES)

    def _order_lanes(self) -> None:
        with when(self.orders_lanes):
            synchronise(self.here, ALL_LANES)

    def converge(self) -> None:
        """An instruction that moves memory for the whole warp is ordered with all that its lanes do."""
        super().converge()
        form, here = self.variant.form, self.here
        if self.mnemonic in _MOVES_TOGETHER and ".mma" not in form.opcode:
            self._order_lanes()
            self._is_collective = True
        if form.opcode.startswith("wgmma.fence"):
            here.warp.wgmma_fenced, here.warp.wgmma_fence_op = here.tick(), self.place

    def exchange(self, members: str, value: Value | None = None) -> tuple[Value, Value]:
        here, wanted, warp = self.here, self.get_compact(members).unsigned.spread(LANES), self.warp
        outsiders = to_mask(wanted >> lane_ids() & 1 == 0) & self.mask
        with when(outsiders != 0, likely=False):
            lane = trailing_zeros(outsiders)
            epoch, mask = new_epoch(here, self.place, 0), spill(wanted).load(U32, lane).to(U64)
            add_violation(here.launch, Problem.NOT_A_MEMBER, epoch, lane, 0, 0, mask)
        with when(to_mask(wanted != spill(wanted).load(U32, trailing_zeros(self.mask))) & self.mask != 0, likely=False):
            barriers.compare_masks(here, self.place, self.mask, spill(wanted))
        with when(self.mask != warp.alive, likely=False):
            table = spill(wanted)
            first = table.load(U32, trailing_zeros(self.mask))
            waiting = to_mask(warp.members == first) & first & warp.offered & ~warp.met & ~self.mask
            kind = zlib.crc32(self.variant.form.opcode.encode())
            barriers.offer_collective(here, self.place, kind, self.mask, table, waiting)
        values, group = super().exchange(members, value)
        is_whole = (self.mask == warp.alive) & all_lanes(group == self.mask) & (here.warp.synced == 0)
        with when(self.orders_lanes):
            with when(is_whole, likely=True):
                synchronise(here, ALL_LANES)
            with otherwise():
                barriers.pass_collective(here, self.mask, warp.alive, spill(group.spread(LANES)))
        if self.mnemonic == "shfl":
            with when(~is_whole | (self.mask != ALL_LANES), likely=False):
                absent = to_mask(group >> self._shuffled_lanes() & 1 == 0) & self.mask
                with when(absent != 0):
                    registers.poison(here, self.place, 0, absent, 0, self.place)
        return values, group

    def barrier(self, name: Value, threads: Value | None, *, waits: bool, votes: Value | None = None) -> Value:
        here, warp, opcode = self.here, self.warp, self.variant.form.opcode
        fresh, aligned = self.mask & ~(warp.gathered | warp.released), opcode.startswith("bar.") or "aligned" in opcode
        with when((fresh != 0) & (fresh != warp.alive), likely=False):
            barriers.gather_lanes(here, self.place, fresh, warp.gathered, aligned=aligned)
        with when((warp.gathered | fresh == warp.alive) & (warp.at_barrier == 0) & (name < BARRIERS)):
            count = 0 if threads is None else threads
            barriers.arrive(here, warp, name, self.place, count, int(waits), aligned=aligned)
        tally = super().barrier(name, threads, waits=waits, votes=votes)
        barriers.complete(here, self.block, name)
        return tally

    def cluster_arrive(self, order: str) -> None:
        super().cluster_arrive(order)
        barriers.arrive_at_cluster(self.here, self.place, self.mask, relaxed=order == "relaxed")

    def cluster_wait(self) -> None:
        super().cluster_wait()
        barriers.pass_cluster(self.here, self.mask)

    def exit(self) -> None:
        with when(self.here.warp.bypass_lanes & self.mask != 0, likely=False):
            barriers.exit_after_bypass(self.here, self.mask, self.warp.gathered)
        with when(self.mask == self.warp.alive):
            barriers.exit_warp(self.here, self.place)
        super().exit()

    def call_host(self, frames: Value) -> None:
        """The host writes the result, which follows the return site in the frame."""
        self.here.launch.addresses = frames.to(U64) + SLOT_ALIGN
        registers.define_local(self.here, self.mask, U64.size)
        super().call_host(frames)

    def fence(self, order: str, scope: str, proxy: str = "generic") -> None:
        super().fence(order, scope, proxy)
        if proxy == "tensormap":
            setattr(self.here.block, f"maps_{order}d_at", self.here.tick())
        if proxy == "async":
            releases.fence_proxy(self.here, self.mask, space=self.variant.form.get("space").partition(":")[0])
        elif proxy != "alias":
            acquires, far = order != "release", is_gpu_scope(scope)
            releases.fence(self.here, self.mask, acquires=acquires, releases=order != "acquire", far=far)

    def announce(self, event: Event, lanes: Value, access: Access, *payload: Value | int) -> None:
        if event is Event.PRODUCT:
            return
        here, address, lanes = self.here, as_value(payload[0], U32), lanes.to(U32)
        relaxed, writes = access.order == "relaxed", event is Event.MBARRIER_INIT
        traits = int(Trait.MBARRIER) | (int(Trait.WRITES) if writes else Scope.GPU << SCOPE_AT)
        invalidates = "inval" in self.variant.form.opcode
        traits |= int(Trait.REPLACES * invalidates | Trait.OBSERVES * (event is Event.MBARRIER_PASS))
        fill_epoch(here.launch.part("epoch"), here, self.place, 0, traits)
        if self.queue == "bulk":
            mbarriers.complete_on(here, address)
        else:
            support.check_bounds(here, trailing_zeros(lanes), address.to(U64), U64.size, 0, space="shared")
        mode = "strong write" if invalidates else "write" if writes else "read"
        memory.touch_mbarrier(here, lanes, address.to(U64), mode=mode)
        if event is Event.MBARRIER_INIT:
            mbarriers.reset(here, address, invalidates=invalidates)
        elif event is Event.MBARRIER_PASS:
            mbarriers.pass_phase(here, lanes, address, relaxed=relaxed)
        else:
            counts = [as_value(each, type).to(type) for each, type in zip(payload[1:], (U32, S32, U32), strict=True)]
            copies, products = self.queue == "cp.async", self.queue == "tcgen05"
            relaxed &= not copies
            mbarriers.update(here, lanes, address, *counts, relaxed=relaxed, copies=copies, products=products)

    @contextmanager
    def warpgroup(self) -> Iterator[None]:
        with super().warpgroup():
            yield
            wgmma.read_operands(self)
        accumulates = select(self.get_mask("scale_d") & self.mask != 0, as_value(ALL_LANES, U32), 0)
        wgmma.issue_wgmma(self.here, self.place, accumulates, result=self.variant.form.d)

    def commit(self, queue: Queue) -> None:
        releases.commit(self.here, self.mask, queue=queue)

    def drain(self, queue: Queue, keep: int, *, reads_only: bool = False) -> None:
        releases.drain(self.here, self.mask, keep, queue=queue, reads_only=reads_only)
