"""Builds the stubs that `instrumentation` puts before plain handlers. All their checks come before the instruction."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, partial

from warpglass.check.native import races
from warpglass.check.native.forms import access_of, is_collective, is_transfer
from warpglass.check.native.handler import CheckingHandler
from warpglass.check.native.state import WINDOWS, StubInfo
from warpglass.check.native.support import element, leave_if, number_of
from warpglass.check.native.vector_clocks import synchronise
from warpglass.codegen.flow import Variable, each_bit, loop, spill, when
from warpglass.codegen.ops import copy_bytes, is_zero, select, to_mask
from warpglass.codegen.record import Record
from warpglass.codegen.routine import call, tail_call
from warpglass.codegen.types import S32, U32, U64, Type
from warpglass.codegen.value import Value
from warpglass.engine.native.access import narrowed
from warpglass.engine.native.divergence import dispatch
from warpglass.engine.native.fields import Kind
from warpglass.engine.native.operands import Placed
from warpglass.engine.native.translation import locate, recent_extent
from warpglass.isa.machine import ALL_LANES, Access, Address


class Stub(CheckingHandler):
    """Its variant has only the fields that it reads, and their numbers are in the op's StubInfo."""

    @cached_property
    def _info(self) -> Record:
        return element(StubInfo, self.here.launch.stub_table, number_of(self.here.launch, self.place))

    def number(self, placed: Placed) -> Value:
        return self._info.at("operands").load(S32, placed[1] // S32.size - 2)  # in an op, they follow the handler

    def read(self, placed: Placed, type: Type, lane: Value | int | None = None) -> Value:
        return self.number(placed).view(type) if placed[0].kind is Kind.NUMBER else super().read(placed, type, lane)

    def build(self) -> None:
        form, info, arguments = self.variant.form, self._info, (self.op, self.warp.pointer, self.block.pointer)
        lanes = Variable(self.entered)
        with when(info.guard != 0, likely=False):
            lanes.set(self.entered & ((self.warp.pointer + info.guard).load(U32) ^ info.negated))
        self.mask = lanes.get()
        if is_collective(form):
            with when((self.mask != 0) & ~self._is_whole_warp(), likely=False):
                call(self.here.launch.attach_handler, self.place.to(U64))
                self.stop_if_asked()
                dispatch(*arguments, self.entered)
        self.begin(self.mask)
        with when(self.mask != 0, likely=True):
            if is_collective(form):
                with when(self.orders_lanes):
                    synchronise(self.here, ALL_LANES)
            elif is_transfer(form) and self.mnemonic == "st":
                self._check_store(access_of(form))
            elif is_transfer(form):
                self.check_load(access_of(form), partial(self.address, "a"), info.count, info.element_bytes)
        tail_call(info.plain, *arguments, self.entered)

    def _is_whole_warp(self) -> Value:
        """Whether all lanes come to a collective at once, and each names them all."""
        is_apart = ~self.mask | self.warp.offered | self.here.warp.synced != 0
        return ~is_apart & is_zero(~self.get_compact("members").unsigned)

    def _check_store(self, access: Access) -> None:
        launch, info, address = self.here.launch, self._info, narrowed(self.address("a"), access.space)
        count, element_bytes, strides = info.count, info.element_bytes, info.value_strides
        size = count * element_bytes
        owners = select(strides != 0, self.warp.pointer.to(U64), self.block.pointer.to(U64))
        launch.value_homes, launch.value_strides = owners + info.value_places.to(U64), strides
        self.check_store(access, address, count, element_bytes)
        with when(self.propagates | (launch.conflict_count != 0), likely=False):
            self.require_valid(access, address, size, write=True)
            self.propagate_store(access, address, element_bytes)
            with when(launch.conflict_count != 0):  # only the stored bytes tell a race from a repeated value
                with self._each_pointer(access.space, address, size, True) as (lane, to), loop(count) as at:
                    copy_bytes(to + at * element_bytes, races.stored_value(launch, lane, at), element_bytes)
                races.compare_written_values(launch)
        self.stop_if_asked()

    @contextmanager
    def _each_pointer(self, space: str, address: Address, size: Value, write: bool) -> Iterator[tuple[Value, Value]]:
        """Each lane with its host pointer, unless the engine faults."""
        addresses = spill(address.value.to(U64))
        with each_bit(self.mask) as lane:
            own = addresses.load(U64, lane)
            pointer = locate(self.warp.pointer, self.op, own, size.to(U64), size, lane, 0, space=space, write=write)
            leave_if(pointer == 0, likely=False)
            yield lane, pointer

    def require_valid(self, access: Access, address: Address, size: Value, write: bool) -> None:
        addresses, wide_size, suspects = address.value.to(U64), size.to(U64), self.mask
        for space, window in (WINDOWS if access.space == "generic" else {access.space: 0}).items():
            first, extent, _ = recent_extent(self.warp, self.op, space, write)
            distances = addresses - (first.to(U64) + window)
            is_inside = (distances | extent.to(U64) - wide_size - distances).signed >= 0
            suspects &= ~to_mask(is_inside & (addresses & wide_size - 1 == 0))
        with when(suspects != 0, likely=False), self._each_pointer(access.space, address, size, write):
            pass
