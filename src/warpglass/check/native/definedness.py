"""Which bytes of memory hold a value.

Shared and local memory have one word for each four bytes. Global memory has a byte for each, which outlives the launch.
"""

from __future__ import annotations

from ctypes import sizeof

from warpglass.check.native.races import CurrentAccess, has
from warpglass.check.native.shadow_memory import region_of, shared_words
from warpglass.check.native.state import (
    HEAP_UNWRITTEN,
    BlockState,
    Definedness,
    DefinednessShadow,
    Region,
    RegisterShadow,
    Trait,
    WarpContext,
)
from warpglass.check.native.support import FALSE, TRUE, element, leave_if, require_one_thread, routine
from warpglass.codegen.flow import Variable, each_bit, leave, loop, region, scratch, when
from warpglass.codegen.ops import any_lane, copy_bytes, external, maximum, minimum, popcount, select, to_mask
from warpglass.codegen.record import Record
from warpglass.codegen.types import BOOL, PTR, U8, U32, U64
from warpglass.codegen.value import Value, as_value, constant, vector
from warpglass.isa.machine import RANK_SHIFT

UNDEFINED_AT = 28
TIME_BITS = (1 << UNDEFINED_AT) - 1  # the bits of a word's time
COPIED = 1 << UNDEFINED_AT - 1  # in the time of an asynchronous write
UNWRITTEN = 0xF0F0_F0F0  # one byte repeated, for memset
WORDS = U32.times(4)
_VECTOR = U8.times(16)


def _byte_bits(address: Value, size: Value | int) -> Value:
    return (1 << size) - 1 << (address.to(U32) & 3) + UNDEFINED_AT


def _word(words: Value, first: Value, address: Value) -> Value:
    return words + ((address & -U32.size) - (first & -U32.size))


def written_word(mine: CurrentAccess) -> tuple[Value, Value]:
    """The time that a write of shared memory leaves, and the bits that it keeps: an atomic defines nothing."""
    time = minimum(mine.time, COPIED - 1) | select(mine.agent < mine.launch.warps, 0, constant(COPIED, U32))
    return time, select(~has(mine, Trait.ATOMIC) | has(mine, Trait.REPLACES), 0, constant(~TIME_BITS, U32))


@routine(PTR, U64, U64, U32, U32)
def write_words(words: Value, address: Value, size: Value, time: Value, kept: Value) -> None:
    """`words` is the word of the first byte."""
    with when((address | size) & 3 == 0, likely=True):
        whole = size & -WORDS.size
        for type, start, end in [(WORDS, whole & 0, whole), (U32, whole, size)]:
            with loop(end, start, type.size) as offset:
                (words + offset).store((words + offset).load(type) & kept | time)
        leave()
    with loop(address + size, address) as byte:
        word = _word(words, address, byte)
        word.store(word.load(U32) & ~(TIME_BITS | _byte_bits(byte, 1) & ~kept) | time)


def write_element(words: Value, address: Value, size: Value | int, time: Value, kept: Value) -> None:
    """As `write_words`, for one aligned element."""
    if isinstance(size, int):
        words.store(words.load(U32.times(size // U32.size)) & kept | time)
        return
    with region() as done:
        for whole in (4, 8, 16, 32):
            with when(size == whole):
                write_element(words, address, whole, time, kept)
                done.leave()
        words.store(words.load(U32) & ~(TIME_BITS | _byte_bits(address, size) & ~kept) | time)


@routine(PTR, U64, U64)
def undefine(words: Value, address: Value, size: Value) -> None:
    with loop(address + size, address) as byte:
        word = _word(words, address, byte)
        word.store(word.load(U32) | _byte_bits(byte, 1))


def own_words(size: Value | int) -> Value:
    """Of four words, those that an element at the first one covers."""
    return vector(range(0, WORDS.size, U32.size), U32) < size


def is_undefined(words: Value, address: Value, size: Value | int) -> Value:
    """Whether none of an aligned element's bytes is defined. A field beside its padding counts as defined."""
    bits = _byte_bits(address, minimum(as_value(size, U32), U32.size))
    return ~any_lane(own_words(size) & (words.load(WORDS) & bits != bits))


def undefined_words(here: WarpContext, row: Value) -> Value:
    """A bit for each word of 16 bytes of shared memory that has no defined byte."""
    return to_mask(shared_words(here, row).load(WORDS) | TIME_BITS == -1).to(U32)


def values_of(region: Record) -> Record:
    return Record(DefinednessShadow, region.values)


@routine(WarpContext, U64, returns=BOOL)
def has_shadow(here: WarpContext, address: Value) -> Value:
    """Whether a generic address is in an allocation whose shadow this launch follows."""
    leave_if((address == 0) | (address >> 56 != 0), FALSE)
    return region_of(here, address).values != 0


@routine(WarpContext, U64, U64, returns=U32)
def state_at(here: WarpContext, address: Value, size: Value) -> Value:
    """The Definedness of an element. One that has a written byte beside its padding counts as defined."""
    region = region_of(here, address)
    leave_if(region.values == 0, constant(0, U32))
    values, least, most = values_of(region), Variable(constant(Definedness.COMPUTED, U32)), Variable(constant(0, U32))
    leave_if(values.undefined == 0, constant(0, U32))
    with loop(minimum(address + size, region.end), address) as byte:
        state = values.states.load(U8, byte - region.start).to(U32) ^ values.base
        least.set(minimum(least.get(), state))
        most.set(maximum(most.get(), state))
    return select(most.get() == Definedness.COMPUTED, most.get(), least.get())


@routine(WarpContext, Region, U64, U64)
def touch_values(here: WarpContext, region: Record, start: Value, end: Value) -> None:
    """For the current epoch, in an allocation that has undefined bytes."""
    values, epoch, size = values_of(region), here.launch.part("epoch"), end - start
    states, defined, count = values.states + (start - region.start), values.base.to(U8), Variable(constant(0, U64))
    defines = has(epoch, Trait.WRITES) & (~has(epoch, Trait.ATOMIC) | has(epoch, Trait.REPLACES))
    with loop(size & -_VECTOR.size, step=_VECTOR.size) as at:
        count.set(count.get() + popcount(to_mask((states + at).load(_VECTOR) != defined)).to(U64))
    with loop(size, size & -_VECTOR.size) as at:
        count.set(count.get() + (states.load(U8, at) != defined).to(U64))
    leave_if(count.get() == 0)
    with when(defines):
        external("memset", PTR, states, values.base, size)
        values.undefined -= count.get()
        leave()
    here.launch.has_read_undefined = 1
    with when(has(epoch, Trait.WRITES)), loop(size) as at, when(states.load(U8, at) != defined):
        poison_global(here, epoch.op, start + at, 1, read_at(epoch.op, start + at, 1))


def read_at(place: Value, address: Value, computed: Value | int) -> Record:
    """Where an undefined value comes from."""
    source = Record(RegisterShadow, scratch(sizeof(RegisterShadow)))
    source.origin, source.address, source.computed = place + 1, address, computed
    return source


@routine(WarpContext, U32, U64, U64, RegisterShadow)
def poison_global(here: WarpContext, place: Value, address: Value, size: Value, source: Record) -> None:
    """The op has stored an undefined value at an address that is followed."""
    region = region_of(here, address)
    values, is_computed = values_of(region), (source.computed != 0).to(U32)
    require_one_thread(here.launch)
    with loop(minimum(address + size, region.end) - region.start, address - region.start) as at:
        values.undefined += (values.states.load(U8, at).to(U32) == values.base).to(U64)
        values.states.store((Definedness.UNWRITTEN + is_computed ^ values.base).to(U8), at)
    first = region.part("undefined_stores", is_computed)
    with when(first.address == 0):
        first.address, first.load, first.store = source.address, source.origin - 1, place


def _to_shared(here: WarpContext, place: Value, to: Value, source: Value, size: Value) -> None:
    with loop(size) as at, when((state := state_at(here, source + at, 1)) != Definedness.DEFINED):
        undefine(shared_words(here, to + at), to + at, 1)
        origin = read_at(place, source + at, (state == Definedness.COMPUTED).to(U32))
        copy_bytes(here.cluster.at("stored"), origin.pointer, sizeof(RegisterShadow))


@routine(WarpContext, U32, U32, PTR, U64)
def copy_lanes(here: WarpContext, place: Value, lanes: Value, sources: Value, size: Value) -> None:
    """A cp.async, to the current addresses."""
    with each_bit(lanes) as lane:
        _to_shared(here, place, here.launch.at("addresses").load(U64, lane), sources.load(U64, lane), size)


@routine(WarpContext, U32, U64, U64, U64)
def copy_bulk(here: WarpContext, place: Value, shared: Value, address: Value, size: Value, *, loads: bool) -> None:
    """Part of a bulk copy, between host addresses. `address` is in the region that was last touched, or is staged."""
    launch, region = here.launch, Record(Region, here.launch.region)
    leave_if((address < region.start) | (address >= region.end))
    with loop(launch.blocks) as rank:
        offset = shared - element(BlockState, here.cluster.blocks, rank).shared.to(U64)
        with when(offset < launch.shared_end.to(U64)):
            start = offset | (rank << RANK_SHIFT).to(U64)
            if loads:
                _to_shared(here, place, start, address, size)
            else:
                with when((region.values != 0) & has_shadow(here, here.cluster.part("stored").address)):
                    launch.has_shadowed_source = 1
                    with loop(size) as at, when(is_undefined(shared_words(here, start + at), start + at, 1)):
                        poison_global(here, place, address + at, 1, here.cluster.at("stored"))
                launch.region = region.pointer
            leave()


@routine(WarpContext, U64, U64, returns=BOOL)
def is_fresh_heap(here: WarpContext, address: Value, size: Value) -> Value:
    """Whether malloc has given these bytes and nothing has written any."""
    region = region_of(here, address)
    leave_if((region.heap == 0) | (address + size > region.end), FALSE)
    with loop(address + size, address) as byte, when(region.heap.load(U8, byte - region.start) != HEAP_UNWRITTEN):
        leave(FALSE)
    return TRUE
