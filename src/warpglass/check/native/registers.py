"""Follows registers: which lanes hold no defined value, and which registers a wgmma in flight still owns.

An op is looked at only if it names a *tracked* register: one that can be such from the start, or that has held an
undefined value in any warp.

An undefined operand of a Tensor Core spoils its row or its column of the product, and no more, so padding is free. In a
fragment, lanes 4g to 4g + 3 hold row g or g + 8 of A and D, and column g of B. Lane 4g + q has D's columns 2q and
2q + 1 of each eight.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import sizeof

from warpglass.check.native import definedness
from warpglass.check.native.definedness import TIME_BITS, UNWRITTEN, WORDS, has_shadow, is_undefined, undefine
from warpglass.check.native.problems import Problem
from warpglass.check.native.shadow_memory import shared_words
from warpglass.check.native.state import (
    WINDOWS,
    AgentKind,
    Definedness,
    Layer,
    RegisterShadow,
    Roles,
    Rule,
    WarpContext,
)
from warpglass.check.native.support import add_violation, element, info_of, leave_if, new_epoch, routine
from warpglass.check.native.vector_clocks import advance, each_lane_group, layer
from warpglass.codegen.flow import Variable, each_bit, leave, loop, otherwise, when
from warpglass.codegen.ops import any_lane, copy_bytes, maximum, select, to_mask, trailing_zeros
from warpglass.codegen.record import Record
from warpglass.codegen.routine import call
from warpglass.codegen.types import PTR, U8, U32, U64
from warpglass.codegen.value import Value, constant, vector
from warpglass.isa.machine import ALL_LANES, LANES, lane_ids
from warpglass.isa.matrix.layouts import QUAD, ROWS

_LISTS = ("guard", "addresses", "sources", "results")
_NONE = constant(0, U32)


class Operands:
    """Whatever is not a register has the first shadow, which stays empty."""

    def __init__(self, here: WarpContext, place: Value) -> None:
        self.here, self.place = here, place
        self.info = Record(Roles, here.launch.operands + info_of(here.launch, place).operands * U32.size)
        self._starts, start = {}, constant(0, U32)
        for name in _LISTS:
            self._starts[name], start = start, start + getattr(self.info, name)

    def shadow(self, name: str, index: Value | int) -> Record:
        number = (self.info.pointer + sizeof(Roles)).load(U32, self._starts[name] + index)
        return element(RegisterShadow, self.here.warp.shadows, number)

    @contextmanager
    def each(self, name: str) -> Iterator[Record]:
        with loop(getattr(self.info, name)) as index:
            yield self.shadow(name, index)

    def report(self, problem: Problem, lanes: Value, other: Value, address: Value | int = 0) -> None:
        own, earlier = new_epoch(self.here, self.place, 0), new_epoch(self.here, other - 1, 0)
        lane = trailing_zeros(lanes)
        add_violation(self.here.launch, problem, own, lane, select(other == 0, 0, earlier.pointer), lane, address)

    def use(self, problem: Problem, shadow: Record, lanes: Value) -> None:
        with when(shadow.undefined & lanes != 0, likely=False):
            self.report(problem, shadow.undefined & lanes, shadow.origin, shadow.address)

    def check_flight(self, problem: Problem, shadow: Record, lanes: Value) -> None:
        """A wgmma only reads its A operand, so others may too."""
        is_owned = shadow.in_flight > self.here.warp.wgmma_done
        if problem is Problem.READ_IN_FLIGHT:
            is_owned &= shadow.accumulates != 0
        with when(is_owned, likely=False):
            self.report(problem, lanes, shadow.issuer)


def mark_dirty(here: WarpContext, shadow: Record) -> Value:
    """The warp's next cluster must clear it. Gives its offset."""
    offset = (shadow.pointer.to(U64) - here.warp.shadows.to(U64)).to(U32)
    here.warp.dirty_bytes = maximum(here.warp.dirty_bytes, offset + sizeof(RegisterShadow))
    return offset


def assign(
    here: WarpContext, result: Record, lanes: Value, undefined: Value, source: Record, computed: Value | int
) -> None:
    """`source` tells where an undefined value came from."""
    result.undefined = result.undefined & ~lanes | undefined & lanes
    with when(undefined & lanes != 0, likely=False):
        result.origin, result.address, result.computed = source.origin, source.address, source.computed | computed
        number = (mark_dirty(here, result) // sizeof(RegisterShadow)).to(U64)
        with when(here.launch.tracked.load(U8, number) == 0, likely=False):
            call(here.launch.track, number)


def result_count(here: WarpContext, place: Value) -> Value:
    return Operands(here, place).info.results


@routine(WarpContext, U32, U32, U32, U64, U32)
def poison(here: WarpContext, place: Value, index: Value, lanes: Value, address: Value, cause: Value) -> None:
    """An op has put no defined value in these lanes of one of its results. The op at `cause` is to blame."""
    source = definedness.read_at(cause, address, 0)
    assign(here, Operands(here, place).shadow("results", index), lanes, lanes, source, 0)


@routine(WarpContext, U32, U32, U32, U64, U32)
def poison_from_memory(
    here: WarpContext, place: Value, index: Value, lanes: Value, address: Value, word: Value
) -> None:
    """An op has read undefined bytes, whose shadow is `word`. If they were stored there, their origin is to blame."""
    stored, operands = here.cluster.part("stored"), Operands(here, place)
    with when((word != UNWRITTEN) & (stored.origin != 0)):
        is_computed = (operands.info.rule == Rule.WGMMA).to(U32)
        assign(here, operands.shadow("results", index), lanes, lanes, stored, is_computed)
    with otherwise():
        poison(here, place, index, lanes, address, place)


def _copy(operands: Operands, lanes: Value) -> None:
    """A copy may be no more than a change of name, which ptxas removes, so it passes a wgmma's claim on."""
    info = operands.info
    with loop(info.results) as index:
        source = operands.shadow("sources", select(info.sources == info.results, index, 0))
        result = operands.shadow("results", index)
        assign(operands.here, result, lanes, source.undefined, source, 0)
        start = RegisterShadow.in_flight.offset
        copy_bytes(result.pointer + start, source.pointer + start, sizeof(RegisterShadow) - start)


def result_lanes(index: Value, rows: Value, columns: Value, is_packed: Value) -> Value:
    """The lanes of D's register `index` that are in any of these rows, of 16, or columns, of its 8."""
    own_rows = rows >> ROWS * select(is_packed, index % 2, index // 2 % 2)
    own_columns = columns >> lane_ids() % QUAD * 2
    in_column = select(is_packed, own_columns & own_columns >> 1, own_columns >> index % 2)
    return to_mask((own_rows >> lane_ids() // QUAD | in_column) & 1 != 0)


def _multiply(operands: Operands) -> None:
    """An mma of 16 rows and 8 columns, whose sources are A, B and as many accumulators as it has results."""
    info, origin = operands.info, Variable(operands.here.warp.shadows)
    rows, columns, sums = Variable(_NONE), Variable(_NONE), Variable(constant(ALL_LANES, U32))
    with loop(info.sources) as index:
        shadow, is_sum = operands.shadow("sources", index), index >= info.sources - info.results
        operands.check_flight(Problem.READ_IN_FLIGHT, shadow, constant(ALL_LANES, U32))
        with when(is_sum):
            sums.set(sums.get() & shadow.undefined)
        with when(shadow.undefined != 0):
            quads = to_mask(shadow.undefined >> vector(range(0, LANES, QUAD), U32) & 15 != 0).to(U32)
            groups = select(is_sum, 0, quads)
            rows.set(rows.get() | select(index < info.a_registers, groups << index % 2 * ROWS, 0))
            columns.set(columns.get() | select(index < info.a_registers, 0, groups))
            origin.set(shadow.pointer)
    with loop(info.results) as index:
        undefined = sums.get() | result_lanes(index, rows.get(), columns.get(), info.results == 2)
        result = operands.shadow("results", index)
        result.written_at, result.writer = operands.here.cluster.now, operands.place + 1
        assign(operands.here, result, constant(ALL_LANES, U32), undefined, Record(RegisterShadow, origin.get()), 1)


@routine(WarpContext, U32, U32, U32, PTR)
def propagate(here: WarpContext, place: Value, entered: Value, lanes: Value, hints: Value) -> None:
    """Before an op runs. `hints` has a choice's two masks, or the lane that each lane of a shuffle reads."""
    operands = Operands(here, place)
    info, rule = operands.info, operands.info.rule
    with operands.each("guard") as shadow:
        operands.use(Problem.UNDEFINED_BRANCH, shadow, entered)
    leave_if(lanes == 0)
    with operands.each("addresses") as shadow:
        operands.use(Problem.UNDEFINED_ADDRESS, shadow, lanes)
    leave_if(rule == Rule.WGMMA)
    with when(rule == Rule.COPY):
        _copy(operands, lanes)
        leave()
    with when(rule == Rule.FRAGMENTS):
        _multiply(operands)
        leave()
    some, every, origin = Variable(_NONE), Variable(constant(ALL_LANES, U32)), Variable(here.warp.shadows)
    with operands.each("sources") as shadow:
        operands.check_flight(Problem.READ_IN_FLIGHT, shadow, lanes)
        with when(shadow.loaded_at != 0, likely=False):
            _use_tensor_load(here, shadow)
        some.set(some.get() | shadow.undefined)
        every.set(every.get() & shadow.undefined)
        origin.set(select(shadow.undefined & lanes != 0, shadow.pointer, origin.get()))
    with when(some.get() != 0):
        some.set(_undefined_by_rule(operands, some.get(), every.get(), hints))
        origin.set(select(rule == Rule.SHUFFLE, operands.shadow("sources", 0).pointer, origin.get()))
    is_computed = ((rule != Rule.ALL) & (rule != Rule.SELECT) & (rule != Rule.SHUFFLE)).to(U32)
    with operands.each("results") as result:
        operands.check_flight(Problem.WRITTEN_IN_FLIGHT, result, lanes)
        assign(here, result, lanes, some.get(), Record(RegisterShadow, origin.get()), is_computed)
        result.in_flight, result.written_at, result.writer = 0, here.cluster.now, place + 1
        result.loaded_at = 0
    with when(rule == Rule.SHUFFLE), loop(info.results, 1) as index:  # being in range does not depend on the value
        operands.shadow("results", index).undefined &= ~lanes


def _use_tensor_load(here: WarpContext, shadow: Record) -> None:
    """A load whose result has come is over, though only a wait promises so. One lane of its agent stands for that."""
    launch = here.launch
    with each_lane_group(here, constant(ALL_LANES, U32)) as (view, _):
        for clock in (view, layer(launch, view, Layer.RELEASED_CLUSTER)):
            advance(launch, clock, here.agent(AgentKind.TENSOR_LOADS), 1, shadow.loaded_at)
    shadow.loaded_at = 0


@routine(WarpContext, U32)
def issue_tensor_load(here: WarpContext, place: Value) -> None:
    with Operands(here, place).each("results") as result:
        result.loaded_at = here.cluster.now
        mark_dirty(here, result)


def _undefined_by_rule(operands: Operands, some: Value, every: Value, hints: Value) -> Value:
    rule = operands.info.rule
    undefined = Variable(select(rule == Rule.ANY, some, select((rule == Rule.ALL) | (rule == Rule.MATRIX), every, 0)))
    with when((rule == Rule.LOGIC) | (rule == Rule.SELECT)):
        first, second = (operands.shadow("sources", index).undefined for index in range(2))
        undefined.set(first & second | first & hints.load(U32) | second & hints.load(U32, 1))
        with when(rule == Rule.SELECT):
            undefined.set(undefined.get() | operands.shadow("sources", 2).undefined)
    with when(rule == Rule.OVERLAY):
        undefined.set(every)
        with operands.each("sources") as shadow, when(shadow.computed == 0):
            undefined.set(undefined.get() | shadow.undefined)
    with when(rule == Rule.SHUFFLE):
        undefined.set(to_mask(operands.shadow("sources", 0).undefined >> hints.load(U32.times(LANES)) & 1 != 0))
    return undefined.get()


def _lane_words(here: WarpContext, lane: Value, address: Value, space: str) -> Value:
    if space == "local":
        return here.warp.local_words + ((lane * here.launch.local_bytes).to(U64) + (address & -U32.size))
    return shared_words(here, address)


@routine(WarpContext, U32, U32, U32, U32)
def load(here: WarpContext, place: Value, lanes: Value, count: Value, size: Value, *, space: str) -> None:
    """From the current addresses, `count` elements of `size` bytes."""
    addresses, flags = here.launch.at("addresses"), Variable(constant(0, WORDS))
    with each_bit(lanes) as lane:
        flags.set(flags.get() | _lane_words(here, lane, addresses.load(U64, lane), space).load(WORDS))
    is_suspect = any_lane(definedness.own_words(count * size) & (flags.get() > TIME_BITS))
    with when(is_suspect | (count * size > WORDS.size), likely=False), loop(count) as index:
        undefined, offset = Variable(_NONE), (index * size).to(U64)
        with each_bit(lanes) as lane:
            address = addresses.load(U64, lane) + offset
            words = _lane_words(here, lane, address, space)
            undefined.set(undefined.get() | is_undefined(words, address, size).to(U32) << lane)
        with when(undefined.get() != 0, likely=False):
            lane = trailing_zeros(undefined.get())
            first = addresses.load(U64, lane) + offset
            word = _lane_words(here, lane, first, space).load(U32)
            poison_from_memory(here, place, index, undefined.get(), first + WINDOWS[space], word)


@routine(WarpContext, U32, U32)
def load_matrices(here: WarpContext, place: Value, givers: Value, *, transposed: bool) -> None:
    """From the rows at the current addresses."""
    addresses, flags = here.launch.at("addresses"), Variable(constant(0, WORDS))
    with each_bit(givers) as lane:
        flags.set(flags.get() | shared_words(here, addresses.load(U64, lane)).load(WORDS))
    with when(any_lane(flags.get() > TIME_BITS), likely=False), loop(result_count(here, place)) as index:
        words = Variable(_NONE)
        with loop(ROWS) as row:
            words.set(
                words.get() | definedness.undefined_words(here, addresses.load(U64, index * ROWS + row)) << row * QUAD
            )
        pairs = words.get() >> lane_ids() % QUAD * 2 * QUAD + lane_ids() // ROWS
        lanes = to_mask(pairs & pairs >> QUAD & 1 != 0) if transposed else words.get()
        with when(lanes != 0):
            row = index * ROWS + (trailing_zeros(lanes) % QUAD * 2 if transposed else trailing_zeros(lanes) // QUAD)
            address = addresses.load(U64, row)
            word = shared_words(here, address).load(U32, QUAD - 1)
            poison_from_memory(here, place, index, lanes, address + WINDOWS["shared"], word)


@routine(WarpContext, U32)
def store_matrices(here: WarpContext, place: Value, *, transposed: bool) -> None:
    """To the rows at the current addresses. A register has two elements of 16 bits."""
    operands = Operands(here, place)
    with loop(operands.info.sources) as index:
        shadow = operands.shadow("sources", index)
        with each_bit(shadow.undefined) as lane:
            for half in range(2):
                row, column = (lane // QUAD, lane % QUAD * 2 + half)[:: -1 if transposed else 1]
                address = here.launch.at("addresses").load(U64, index * ROWS + row) + column.to(U64) * 2
                undefine(shared_words(here, address), address, 2)
            copy_bytes(here.cluster.at("stored"), shadow.pointer, sizeof(RegisterShadow))


@routine(WarpContext, U32, U32, U32)
def load_global(here: WarpContext, place: Value, lanes: Value, size: Value) -> None:
    """From the current addresses, one element of `size` bytes for each result."""
    here.launch.has_read_undefined, size = 0, size.to(U64)
    with loop(result_count(here, place)) as index, each_bit(lanes) as lane:
        address = here.launch.at("addresses").load(U64, lane) + index.to(U64) * size
        state = definedness.state_at(here, address, size)
        with when((state != Definedness.DEFINED) | definedness.is_fresh_heap(here, address, size)):
            source = definedness.read_at(place, address, (state == Definedness.COMPUTED).to(U32))
            assign(here, Operands(here, place).shadow("results", index), 1 << lane, 1 << lane, source, 0)


@routine(WarpContext, U32, U32, U32, U32)
def store(here: WarpContext, place: Value, lanes: Value, step: Value, size: Value, *, space: str) -> None:
    """To the current addresses, which are valid, `size` bytes for each source, each a `step` after the last."""
    operands, addresses = Operands(here, place), here.launch.at("addresses")
    with loop(operands.info.sources) as index:
        shadow = operands.shadow("sources", index)
        with each_bit(shadow.undefined & lanes) as lane:
            address = addresses.load(U64, lane) + (index * step).to(U64)
            undefine(_lane_words(here, lane, address, space), address, size.to(U64))
            copy_bytes(here.cluster.at("stored"), shadow.pointer, sizeof(RegisterShadow))


@routine(WarpContext, U32, U32)
def define_local(here: WarpContext, lanes: Value, size: Value) -> None:
    """At the current addresses."""
    with each_bit(lanes) as lane:
        address = here.launch.at("addresses").load(U64, lane)
        with when(address + size.to(U64) <= here.launch.local_bytes.to(U64)):
            definedness.write_element(_lane_words(here, lane, address, "local"), address, size, _NONE, _NONE)


@routine(WarpContext, U32, U32, U32)
def output(here: WarpContext, place: Value, lanes: Value, size: Value, *, updates: bool) -> None:
    """The sources go to `size` bytes of global memory at the current addresses, if `size` is not 0.

    Between two allocations that have shadows, an undefined value is followed further. Otherwise this is its use, and
    one that was only copied, beside defined ones, is padding.
    """
    operands, every = Operands(here, place), Variable(constant(ALL_LANES, U32))
    with operands.each("sources") as shadow:
        every.set(every.get() & shadow.undefined)
    with loop(operands.info.sources) as index:
        shadow, lost = operands.shadow("sources", index), Variable(lanes)
        is_storable = (shadow.undefined & lanes != 0) & (size != 0)
        with when(is_storable), when(has_shadow(here, shadow.address)), each_bit(shadow.undefined & lanes) as lane:
            part = (size if updates else size // operands.info.sources).to(U64)
            address = here.launch.at("addresses").load(U64, lane) + (0 if updates else index.to(U64) * part)
            with when(has_shadow(here, address)):
                source = definedness.read_at(shadow.origin - 1, shadow.address, shadow.computed | int(updates))
                definedness.poison_global(here, place, address, part, source)
                lost.set(lost.get() & ~(1 << lane))
        used = select(shadow.computed != 0, lost.get(), lost.get() & every.get())
        operands.use(Problem.UNDEFINED_OUTPUT, shadow, used)
        operands.use(Problem.PADDING_OUTPUT, shadow, lost.get() & ~used)
