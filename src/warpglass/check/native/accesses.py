"""The memory primitives of a checked run."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from warpglass.check.native import deferred_reads, definedness, mbarriers, memory, registers, releases, support
from warpglass.check.native.problems import Problem
from warpglass.check.native.state import (
    GROUP_AT,
    LEADS,
    PROPAGATES,
    SCOPE_AT,
    WINDOWS,
    AgentKind,
    Scope,
    Trait,
    WarpContext,
)
from warpglass.check.native.support import FALSE, fill_epoch, info_of, report_current
from warpglass.codegen.flow import Exit, Variable, region, spill, when
from warpglass.codegen.ops import select, to_mask, trailing_zeros
from warpglass.codegen.types import U8, U32, U64, Type
from warpglass.codegen.value import Value, as_value, constant
from warpglass.engine.native.access import narrowed
from warpglass.engine.native.handler import Handler
from warpglass.isa.machine import Access, Address, Queue
from warpglass.isa.tma.bulk import barrier_of

_SCOPES = {"cta": Scope.BLOCK, "cluster": Scope.CLUSTER, "gpu": Scope.GPU, "sys": Scope.GPU}
_SPACES = {"global": "global", "shared": "shared", "shared::cluster": "shared", "local": "local"}


def is_gpu_scope(scope: str) -> bool:
    return scope not in ("cta", "cluster")


def _widened(access: Access, address: Address) -> Value:
    return narrowed(address, access.space).value.to(U64)


class _Update(NamedTuple):
    """An atomic instruction's access."""

    access: Access
    addresses: Value
    changes: Variable


class AccessChecks(Handler):
    observed = True
    queue: Queue | None = None  # while an asynchronous operation is built
    has_written = False
    _destination: Value | None = None
    _source: tuple[Value, Value] | None = None  # a cp.async's addresses, and the lanes that read them
    _update: _Update | None = None

    @property
    def here(self) -> WarpContext:
        return WarpContext(self.warp.watch)

    @property
    def place(self) -> Value:
        return (self.op.to(U64) - self.plan.code.to(U64)).to(U32)

    @property
    def op_flags(self) -> Value:
        return self.here.launch.op_flags.load(U8, self.op.to(U64) >> 3).to(U32)

    @property
    def propagates(self) -> Value:
        return self.op_flags & PROPAGATES != 0

    @property
    def mnemonic(self) -> str:
        return self.variant.form.definition.mnemonic

    @contextmanager
    def enqueue(self, queue: Queue) -> Iterator[None]:
        self.queue = queue
        launch, leaves_block = self.here.launch, queue == "bulk" and not self.has("bar")
        launch.has_read_undefined = 0
        if leaves_block:
            launch.uncopied_bytes, launch.undefined_source, launch.has_shadowed_source = 0, 0, 0
        yield
        if leaves_block:  # a box that the tensor's edge clips may well be undefined beyond it
            is_lost = (launch.undefined_source != 0) & (launch.has_shadowed_source == 0)
            with when(is_lost & (launch.uncopied_bytes == 0), likely=False):
                lane = trailing_zeros(launch.part("epoch").lanes)
                report_current(self.here, Problem.UNDEFINED_COPY, lane, launch.undefined_source)
        self.queue = None

    def stop_if_asked(self) -> None:
        """Also before each write of global memory, since one that is out of bounds could not be undone."""
        self.require(self.here.launch.must_stop == 0, "trap", "the checker has stopped the launch", lane=0)

    def _traits(self, access: Access, write: bool) -> int:
        form = self.variant.form
        is_reduction = write and bool(form.get("operation"))
        reach = Scope.GPU if access.order == "volatile" else _SCOPES.get(access.scope, Scope.WEAK)
        traits = Trait.WRITES * write | Trait.ATOMIC * is_reduction | Trait.REPLACES * (form.get("operation") == "exch")
        traits |= Trait.TENSOR_MAP * (access.proxy == "tensormap")
        traits |= Trait.RELEASES * (access.order in ("release", "acq_rel"))
        if access.proxy == "async":
            traits |= Trait.ASYNC_PROXY | Trait.MUST_PRECEDE_EXIT
            reach = Scope.GPU if is_reduction else Scope.WEAK
        return int(traits) | reach << SCOPE_AT

    def _make_current(self, access: Access, write: bool, address: Value | None = None, lane: Value | int = 0) -> str:
        """Take an access as the current one. Gives its mode, as `shadow_memory.visit` has them."""
        here, traits = self.here, self._traits(access, write)
        all_traits = info_of(here.launch, self.place).traits | traits
        epoch = fill_epoch(here.launch.part("epoch"), here, self.place, 0, all_traits)
        self.has_written |= write
        if access.proxy == "tensormap":
            here.launch.map_user = here.warp.block
        if self.queue == "cp.async":
            epoch.agent = here.agent(AgentKind.COPIES)
            deferred_reads.note_copy(here)
        elif self.queue == "tcgen05":
            epoch.agent = here.agent(AgentKind.WGMMA)
        elif self.queue and access.proxy != "tensormap" and self.has("bar"):
            if write and address is not None:
                self._destination = address  # a multicast reads its source again for each destination
            to = self.lane_address("to", lane) if self._destination is None else self._destination
            mbarriers.complete_on(here, barrier_of(self, self.variant.form, lane, to).to(U32))
        elif self.queue and access.proxy != "tensormap":
            epoch.agent = here.agent(AgentKind.BULK_WRITES if write else AgentKind.BULK_READS)
        return "read" if not write else "strong write" if traits >> SCOPE_AT & 3 else "write"

    def _operand(self, access: Access, write: bool) -> int:
        """Which of the op's bounds an access has: a copy's source has the second. A tensor map gets the vacant one."""
        if access.proxy == "tensormap":
            return int(self.has("to"))
        return int(not write and (self.has("to") or self.has("source")))

    def _spaces(self, space: str, addresses: Value, lanes: Value) -> Iterator[tuple[str, Value, Value]]:
        """Each space that some of these lanes reach, with its addresses and its lanes."""
        if space == "generic":
            windows = addresses & -(1 << 32)
            is_flat = (windows != WINDOWS["shared"]) & (windows != WINDOWS["local"])
            for name, window in WINDOWS.items():
                inside = windows == window if window else is_flat
                share = to_mask(inside) & lanes if inside.type.lanes > 1 else select(inside, lanes, 0)
                with when(share != 0):
                    yield name, addresses - window, share
        elif space in _SPACES:
            with when(lanes != 0):
                yield _SPACES[space], addresses, lanes

    def _each_access(
        self, access: Access, address: Address, size: Value | int, write: bool, lanes: Value
    ) -> Iterator[tuple[str, Value]]:
        """Check the lanes' accesses. Gives each space and its lanes, while their addresses are the current ones."""
        here = self.here
        for space, addresses, share in self._spaces(access.space, _widened(access, address), lanes):
            here.launch.addresses = addresses
            mode = self._make_current(access, write)
            memory.touch_lanes(here, share, size, self._operand(access, write), space=space, mode=mode)
            if write and space == "global":
                self.stop_if_asked()
            if access.order != "weak" and space != "local" and self._update is None:
                self._synchronise(access, space, share, share if write else None)
            if write and space == "global" and not self.queue:
                self._output(share, size)
            yield space, share

    def _output(self, lanes: Value, size: Value | int) -> None:
        with when(self.propagates, likely=False):
            registers.output(self.here, self.place, lanes, size, updates=self._update is not None)

    def _synchronise(self, access: Access, space: str, lanes: Value, writers: Value | None) -> None:
        """For a strong access at the current addresses."""
        here, far = self.here, space == "global" and is_gpu_scope(access.scope)
        acquires, is_release = (access.order in (order, "acq_rel") for order in ("acquire", "release"))
        window, updates = WINDOWS[space], self._update is not None
        with when(here.launch.publishes != 0):
            if writers is not None:
                with when(writers != 0):
                    releases.write_strongly(here, writers, window, releases=is_release, far=far, updates=updates)
            with when(info_of(here.launch, self.place).traits & int(Trait.OBSERVES) != 0):
                releases.read_strongly(here, lanes, window, acquires=acquires, far=far)

    def atomic(self, access: Access, pointer: Value, type: Type, update: Callable[[Value], Value]) -> Value:
        before, bits = super().atomic(access, pointer, type, update), Type("u", 8 * type.size)
        if self._update:
            self._update.changes.set(self._update.changes.get() | (pointer.load(bits) != before.view(bits)))
        return before

    def finish_update(self) -> None:
        """An atomic that changes nothing releases nothing, since no thread can tell that it ran. Polling is free."""
        if self._update:
            access, addresses, changes = self._update
            for space, reached, lanes in self._spaces(access.space, addresses, self.mask):
                if space != "local":
                    self.here.launch.addresses = reached
                    self._synchronise(access, space, lanes, select(changes.get(), lanes, 0))

    def load(self, access: Access, address: Address, type: Type, count: int = 1) -> list[Value]:
        values = super().load(access, address, type, count)
        if access.space != "param":
            self.check_load(access, lambda: address, constant(count, U32), constant(type.size, U32))
        return values

    def require_valid(self, access: Access, address: Address, size: Value, write: bool) -> None:
        """For a check that comes before its instruction, which must fault before any shadow is looked up."""

    def check_load(self, access: Access, read: Callable[[], Address], count: Value, element_bytes: Value) -> None:
        """Each path reads the address for itself, so that the quick ones save nothing for the slow one."""
        here, size = self.here, count * element_bytes
        with region() as checked:
            if access.space == "shared":
                self._defer(access, read, size, self.mask, checked)
            elif access.space == "global":
                self._skip_if_unwritten(0, read(), size, self.mask, checked)
            address = narrowed(read(), access.space)
            self.require_valid(access, address, size, write=False)
            if access.space == "const":
                access, address = Access("global"), Address(address.value.to(U64) + self.plan.constants.to(U64))
                self._skip_if_unwritten(0, address, size, self.mask, checked)
            for space, lanes in self._each_access(access, address, size, False, self.mask):
                if space != "global":
                    registers.load(here, self.place, lanes, count, element_bytes, space=space)
                else:
                    self._load_global(lanes, element_bytes)
            self.stop_if_asked()

    def _skip_if_unwritten(self, operand: int, address: Address, size: Value, lanes: Value, checked: Exit) -> None:
        """A read of global memory needs no record if it stays in an array that nothing writes."""
        info, address = info_of(self.here.launch, self.place), narrowed(address, "global")
        with when((info.unwritten >> operand & 1 != 0) & (self.here.launch.keeps_footprint == 0), likely=True):
            is_inside = support.out_of_bounds(info, operand, address, size, lanes, "global") == 0
            checked.leave_if(is_inside & (support.bounds_of(info, operand)[1] != 0), likely=True)

    def _load_global(self, lanes: Value, size: Value | int) -> None:
        with when(self.here.launch.has_read_undefined != 0, likely=False):
            registers.load_global(self.here, self.place, lanes, size)

    def copy(self, to: Value, source: Value, size: Value | int) -> None:
        super().copy(to, source, size)
        launch, loads = self.here.launch, self.has("bar")
        shared, other = (to, source) if loads else (source, to)
        with when((launch.has_read_undefined if loads else launch.undefined_source) != 0, likely=False):
            ends = shared.to(U64), other.to(U64), as_value(size, U64).to(U64)
            definedness.copy_bulk(self.here, self.place, *ends, loads=loads)

    def _defer(self, access: Access, read: Callable[[], Address], size: Value, lanes: Value, checked: Exit) -> None:
        here, op_flags = self.here, self.op_flags
        group = 1 << (op_flags >> GROUP_AT)
        checked.leave_if((op_flags & LEADS == 0) & (here.warp.listed_groups & group != 0), likely=True)
        checked.leave_if(lanes == 0, likely=False)
        with when(here.warp.is_split_at_barrier != 0, likely=False):
            here.warp.bypass_op, here.warp.bypass_lanes = self.place, lanes
        with when(here.launch.defers_reads != 0, likely=True):
            deferred_reads.next_entry(here).addresses = narrowed(read(), "shared").value
            traits, led = self._traits(access, False), select(op_flags & LEADS != 0, group, 0)
            checked.leave_if(deferred_reads.defer(here, self.place, lanes, traits, led, size), likely=True)

    def store(self, access: Access, address: Address, values: Sequence[Value]) -> None:
        """The cells see memory as it was, and the defined bits only addresses that the engine has accepted."""
        launch, element_bytes = self.here.launch, constant(values[0].type.element.size, U32)
        for index, value in enumerate(values):
            launch.at("value_homes").store(spill(value), index)
        launch.value_strides = element_bytes
        self.check_store(access, address, constant(len(values), U32), element_bytes)
        super().store(access, address, values)
        self.propagate_store(access, address, element_bytes)

    def check_store(self, access: Access, address: Address, count: Value, element_bytes: Value) -> None:
        self.here.launch.value_count, self.here.launch.value_bytes = count, element_bytes
        for space, lanes in self._each_access(access, address, count * element_bytes, True, self.mask):
            if space == "local":
                registers.define_local(self.here, lanes, count * element_bytes)

    def propagate_store(self, access: Access, address: Address, element_bytes: Value) -> None:
        with when(self.propagates, likely=False):
            for space, addresses, lanes in self._spaces(access.space, _widened(access, address), self.mask):
                if space != "global":
                    self.here.launch.addresses = addresses
                    registers.store(self.here, self.place, lanes, element_bytes, element_bytes, space=space)

    def pointers(
        self, access: Access, address: Address, size: int, *, write: bool = False, lanes: Value | None = None
    ) -> Value:
        pointers = super().pointers(access, address, size, write=write, lanes=lanes)
        with region() as checked:
            if self.mnemonic == "ldmatrix" and access.space == "shared" and lanes is not None:
                self._defer(access, lambda: address, constant(size, U32), lanes, checked)
            elif self.queue == "cp.async" and access.space == "global" and lanes is not None:
                self._source = _widened(access, address), lanes
                self._skip_if_unwritten(1, address, constant(size, U32), lanes, checked)
            self._check_pointers(access, address, size, write, lanes)
        return pointers

    def _check_pointers(self, access: Access, address: Address, size: int, write: bool, lanes: Value | None) -> None:
        self.here.launch.value_count = 0
        if self.mnemonic in ("atom", "red"):
            self._update = _Update(access, _widened(access, address), Variable(FALSE))
        for space, share in self._each_access(access, address, size, write, self.mask if lanes is None else lanes):
            if self.mnemonic == "atom" and space == "shared" and self.variant.form.operation != "exch":
                registers.load(self.here, self.place, share, 1, size, space=space)
            if self.variant.form.opcode.startswith("ldmatrix.sync.aligned.m8n8") and space == "shared":
                registers.load_matrices(self.here, self.place, share, transposed="trans" in self.variant.form)
            if self.variant.form.opcode.startswith("stmatrix.sync.aligned.m8n8") and space == "shared":
                with when(self.propagates, likely=False):
                    registers.store_matrices(self.here, self.place, transposed="trans" in self.variant.form)
            if self._update and space == "shared":
                with when(self.propagates, likely=False):
                    registers.store(self.here, self.place, share, 0, size, space=space)
            if self.mnemonic == "atom" and space == "global":
                self._load_global(share, size)
            if self.queue == "cp.async" and write and self._source:
                with when(self.here.launch.has_read_undefined != 0, likely=False):
                    sources, copiers = self._source
                    definedness.copy_lanes(self.here, self.place, share & copiers, spill(sources), size)

    def touch(
        self, access: Access, address: Value, size: Value | int, lane: Value | int, *, write: bool = False
    ) -> None:
        if self.queue == "wgmma":
            return
        here, bytes, number = self.here, as_value(size, U64).to(U64), as_value(lane, U32).to(U32)
        start = narrowed(Address(address.unsigned), access.space).sum.to(U64)
        mode, operand = self._make_current(access, write, start, lane), self._operand(access, write)
        for space, first, _ in self._spaces(access.space, start, constant(1, U32)):
            memory.touch_range(here, number, first, bytes, operand, space=space, mode=mode)
            if write and space == "global":
                self.stop_if_asked()
                if self.mnemonic == "wmma":
                    self._output(self.mask, 0)
            if self.queue == "bulk" and not self.has("bar") and access.proxy == "async":
                here.launch.uncopied_bytes += -bytes if write else bytes
                if not write and "cp_mask" not in self.variant.form:
                    here.launch.undefined_source = memory.first_undefined(here, first, bytes)
