"""What all the routines use: memory for their records, the table of violations, and the bounds of accesses."""

from __future__ import annotations

import mmap
from collections.abc import Callable
from ctypes import Structure, sizeof
from functools import wraps
from typing import Any, TypeAlias

from warpglass.check.native.problems import Problem
from warpglass.check.native.state import (
    ISSUER_AT,
    VIOLATIONS,
    WINDOWS,
    Arena,
    Epoch,
    LaunchState,
    OpInfo,
    Trait,
    Violation,
    WarpContext,
)
from warpglass.codegen.flow import Variable, forever, leave, scratch, when
from warpglass.codegen.ops import external, reduce, select, to_mask, trailing_zeros, zero_bytes
from warpglass.codegen.record import Record
from warpglass.codegen.routine import Body, Routine
from warpglass.codegen.types import BOOL, PTR, U32, U64, Type
from warpglass.codegen.value import Operand, Value, as_value, constant
from warpglass.isa.machine import LANES, OFFSET_MASK, Address

_CHUNK_HEADER = 16  # the next chunk
_SMALL_CHUNKS, _LARGE_BYTES = 16, 16 << 20  # the launch's arena, which is never rewound, goes on to large ones
_EPOCH = U64.times(sizeof(Epoch) // U64.size)
GOLDEN_RATIO = 0x9E37_79B9_7F4A_7C15
TRUE, FALSE, NULL = constant(1, BOOL), constant(0, BOOL), constant(0, PTR)
_Parameter: TypeAlias = Type | type[WarpContext | Structure]


def routine(*parameters: _Parameter, returns: Type | None = None) -> Callable[[Body], Callable[..., Value]]:
    """As codegen's, but a parameter may be a layout, which is passed by its pointer and arrives as a Record."""

    def unpacked(kind: _Parameter, argument: Value) -> object:
        if isinstance(kind, Type):
            return argument
        return WarpContext(argument) if issubclass(kind, WarpContext) else Record(kind, argument)

    def decorate(body: Body) -> Callable[..., Value]:
        @wraps(body)
        def build(*arguments: Value, **variant: Any) -> Value | None:
            return body(*map(unpacked, parameters, arguments), **variant)

        native = Routine(build, tuple(kind if isinstance(kind, Type) else PTR for kind in parameters), returns)
        return lambda *arguments, **variant: native(*(getattr(each, "pointer", each) for each in arguments), **variant)

    return decorate


def leave_if(condition: Value, result: Value | None = None, likely: bool | None = None) -> None:
    """Return from the routine."""
    with when(condition, likely):
        leave(result)


def element(layout: type[Structure], array: Value, index: Value | int) -> Record:
    return Record(layout, array + as_value(index, U64).to(U64) * sizeof(layout))


def number_of(launch: Record, place: Value) -> Value:
    return launch.op_numbers.load(U32, place >> 3)


def info_of(launch: Record, place: Value) -> Record:
    return element(OpInfo, launch.op_table, number_of(launch, place))


@routine(LaunchState, Arena, U64, returns=PTR)
def allocate(launch: Record, arena: Record, size: Value, *, zeroed: bool = True) -> Value:
    """Bytes that last until the arena is rewound."""
    with when(arena.free + size > arena.end, likely=False):
        link = select(arena.current == 0, arena.at("first"), arena.current)
        is_large = (arena.pointer == launch.at("arena")) & (arena.chunks >= _SMALL_CHUNKS)
        chunk_bytes = launch.chunk_bytes + select(is_large, as_value(_LARGE_BYTES, U64), 0)
        with when(link.load(PTR) == 0):
            chunk = external("malloc", PTR, chunk_bytes)
            with when(chunk == 0):
                spare = launch.spare_at
                launch.must_stop, launch.spare_at = 1, spare + size
                leave(spare)
            if hasattr(mmap, "MADV_HUGEPAGE"):  # page faults would cost as much as the checking
                with when(is_large):
                    start = (chunk.to(U64) + mmap.PAGESIZE & -mmap.PAGESIZE).to(PTR)
                    external("madvise", U32, start, as_value(_LARGE_BYTES, U64), as_value(mmap.MADV_HUGEPAGE, U32))
            arena.chunks += 1
            chunk.store(NULL)
            link.store(chunk)
        arena.current = link.load(PTR)
        arena.free, arena.end = arena.current + _CHUNK_HEADER, arena.current + chunk_bytes
    start = arena.free
    arena.free = start + size
    if zeroed:
        zero_bytes(start, size)
    return start


def rewind(arena: Record) -> None:
    zero_bytes(arena.pointer, Arena.first.offset)


def sequence(launch: Record) -> Value:
    """A number that orders events as one host thread would. Its high half is the cluster's turn."""
    launch.sequence += 1
    return launch.sequence


def require_one_thread(launch: Record) -> None:
    """What has just happened may depend on the order of clusters, so a launch that threads share stops."""
    launch.must_stop |= launch.is_speculative


def copy_epoch(to: Record, source: Record) -> None:
    to.pointer.store(source.pointer.load(_EPOCH))


def fill_epoch(epoch: Record, here: WarpContext, place: Operand, lanes: Operand, traits: Operand = 0) -> Record:
    """As the warp's threads, now."""
    epoch.time, epoch.agent, epoch.cluster = here.cluster.now, here.warp.number, here.cluster.index
    epoch.lanes, epoch.op, epoch.traits = lanes, place, here.warp.number << ISSUER_AT | traits
    return epoch


def new_epoch(here: WarpContext, place: Operand, lanes: Operand, traits: Operand = 0) -> Record:
    return fill_epoch(Record(Epoch, scratch(sizeof(Epoch))), here, place, lanes, traits)


@routine(LaunchState, U32, PTR, U32, PTR, U32, U64, returns=PTR)
def add_violation(
    launch: Record, problem: Value, own: Value, lane: Value, other: Value, other_lane: Value, address: Value
) -> Value:
    """Count a problem between two source lines, and keep its first instance. `other` may be null.

    Gives the entry, if there was room. Notes get only part of the table, so that they cannot crowd findings out.
    """
    key = Variable(problem.to(U64))
    key.set(key.get() | info_of(launch, Record(Epoch, own).op).site.to(U64) << 8)
    with when(other != 0):
        key.set(key.get() | info_of(launch, Record(Epoch, other).op).site.to(U64) + 1 << 36)
        with when(Record(Epoch, other).cluster != Record(Epoch, own).cluster):
            require_one_thread(launch)
    # An undefined value is whatever the last cluster on this thread has left.
    with when((problem >= Problem.UNDEFINED_BRANCH) & (problem <= Problem.UNDEFINED_COPY)):
        require_one_thread(launch)
    slot = Variable(key.get() * GOLDEN_RATIO >> 32)
    with forever() as found:
        entry = element(Violation, launch.violations, slot.get() % VIOLATIONS)
        found.leave_if((entry.key == key.get()) | (entry.key == 0))
        slot.set(slot.get() + 1)
    with when(entry.key == 0):
        quarters = select(problem < Problem.SAME_VALUE, as_value(3, U32), 2)
        with when(launch.violation_count >= quarters * (VIOLATIONS // 4)):
            launch.unlisted += 1
            leave(NULL)
        entry.key, entry.problem, entry.address, entry.order = key.get(), problem.to(U64), address, sequence(launch)
        launch.violation_count += 1
        copy_epoch(entry.part("own"), Record(Epoch, own))
        with when(other != 0):
            copy_epoch(entry.part("other"), Record(Epoch, other))
        entry.part("own").lanes, entry.part("other").lanes = lane, other_lane
    entry.count += 1
    return entry.pointer


def report_pair(here: WarpContext, problem: Problem, own: Record, other: Record, detail: Value | int = 0) -> None:
    """In the first lane of each."""
    lanes, number = [trailing_zeros(epoch.lanes) for epoch in (own, other)], as_value(detail, U64).to(U64)
    add_violation(here.launch, problem, own, lanes[0], other, lanes[1], number)


def report_current(here: WarpContext, problem: Value | Problem, lane: Value | int, address: Value) -> None:
    """Of the current epoch alone."""
    add_violation(here.launch, problem, here.launch.at("epoch"), lane, 0, 0, address)


def report_bad_address(here: WarpContext, problem: Value | Problem, lane: Value, address: Value) -> None:
    require_one_thread(here.launch)
    report_current(here, problem, lane, address)


def bounds_of(info: Record, operand: Value | int) -> tuple[Value, Value]:
    """The start and size of a range of generic addresses, in the block of rank 0. With no size, there are none."""
    return info.at("bound_start").load(U64, operand), info.at("bound_size").load(U64, operand)


def _margins(info: Record, operand: Value | int, address: Address, size: Value, space: str) -> Value:
    """Negative where an access begins before its bounds or ends after them."""
    start, extent = bounds_of(info, operand)
    base = address.base & OFFSET_MASK if space == "shared" else address.base
    low = start - WINDOWS[space] - address.offset
    return ((base - low) | (low + extent - size.to(U64) - base)).signed


def out_of_bounds(info: Record, operand: Value | int, address: Address, size: Value, lanes: Value, space: str) -> Value:
    """Those of the lanes that are. A mask costs more than all the rest, so it is made only if some lane is outside."""
    margins, found = _margins(info, operand, address, size, space), Variable(constant(0, U32))
    with when((reduce("or", margins) < 0) & (bounds_of(info, operand)[1] != 0), likely=False):
        found.set(to_mask(margins.spread(LANES) < 0) & lanes)
    return found.get()


@routine(WarpContext, U32, U64, U64, U32, returns=BOOL)
def check_bounds(here: WarpContext, lane: Value, address: Value, size: Value, operand: Value, *, space: str) -> Value:
    """Whether one lane's access, for the current epoch, is within bounds."""
    epoch = here.launch.part("epoch")
    info = info_of(here.launch, epoch.op)
    is_outside = out_of_bounds(info, operand, Address(address), size, 1 << lane, space) != 0
    with when(is_outside, likely=False):
        epoch.traits |= select(operand == 0, 0, constant(Trait.SECOND, U32))
        is_start = _margins(info, operand, Address(address), constant(1, U64), space) < 0
        report_bad_address(
            here, Problem.OUT_OF_BOUNDS, lane, select(is_start, address, address + size - 1) + WINDOWS[space]
        )
    return ~is_outside
