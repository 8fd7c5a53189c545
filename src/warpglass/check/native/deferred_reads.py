"""The quick way for the commonest read of shared memory: of bytes that were defined before the block's last barrier.

No write so far can race with such a read, so it is only listed. The list is dropped at the next barrier of the whole
block, unless a write comes near one of its reads first. Shared memory is cut into 32 zones, so that a mask tells
which parts are *stable*: all defined, by writes that were complete at that barrier.
"""

from __future__ import annotations

from warpglass.check.native.definedness import COPIED, TIME_BITS, WORDS, own_words
from warpglass.check.native.state import (
    DEFERRED_READS,
    GROUPS,
    ZONES,
    AgentKind,
    DeferredRead,
    OpInfo,
    WarpContext,
    WarpState,
)
from warpglass.check.native.support import FALSE, TRUE, element, fill_epoch, info_of, leave_if, routine
from warpglass.check.native.vector_clocks import time_of
from warpglass.codegen.flow import Variable, each_bit, leave, loop, when
from warpglass.codegen.ops import (
    all_lanes,
    any_lane,
    from_mask,
    maximum,
    minimum,
    reduce,
    select,
    shuffle,
    to_mask,
    trailing_zeros,
)
from warpglass.codegen.record import Record
from warpglass.codegen.types import BOOL, U32
from warpglass.codegen.value import Value, constant
from warpglass.isa.machine import ALL_LANES, LANES

_CHUNK = U32.times(16)


def hull(offsets: Value, lanes: Value, size: Value | int) -> tuple[Value, Value]:
    """The start and the end of what these lanes touch."""
    chosen = from_mask(lanes)
    return reduce("min", select(chosen, offsets, -1)), reduce("max", select(chosen, offsets, 0)) + size


def _zones(here: WarpContext, start: Value, end: Value) -> Value:
    first, last = (1 << (offset >> here.launch.zone_shift & ZONES - 1) for offset in (start, end - 1))
    return last + last - first


def note_write(here: WarpContext, start: Value, end: Value) -> None:
    zones = _zones(here, start, end)
    here.cluster.stable_zones &= ~zones
    here.cluster.written_zones |= zones


def is_near(here: WarpContext, start: Value, end: Value) -> Value:
    """Whether a listed read may be in this range."""
    return any_lane((here.cluster.deferred_starts < end) & (here.cluster.deferred_ends > start))


def _note_read(here: WarpContext, start: Value, end: Value) -> None:
    """It joins a range that it touches, or else takes a vacant one, or else joins the nearest."""
    cluster = here.cluster
    starts, ends = cluster.deferred_starts, cluster.deferred_ends
    with when(~any_lane((starts <= start) & (ends >= end))):
        gaps = select(ends == 0, 1, maximum(starts - end, -ends + start))
        nearest = to_mask(gaps == reduce("min", gaps))
        chosen = from_mask(nearest & -nearest)
        cluster.deferred_starts = select(chosen & ((ends == 0) | (starts > start)), start.signed, starts)
        cluster.deferred_ends = select(chosen, maximum(ends, end), ends)


def drop_list(here: WarpContext) -> None:
    here.cluster.deferred_count, here.cluster.deferred_ends = 0, 0


def note_copy(here: WarpContext) -> None:
    """The warp issues a cp.async."""
    warp, now = here.warp, here.cluster.now
    with when(warp.last_copy_time != now):
        warp.at("copy_times").store(now, warp.copy_time_count % GROUPS)
        warp.last_copy_time, warp.copy_time_count = now, warp.copy_time_count + 1


def _settle_copies(here: WarpContext, view: Value) -> None:
    """Up to the first that is not known to be complete. Where a warp's ring may have lost that one, it is the next."""
    launch, cluster = here.launch, here.cluster
    cluster.copies_settled = cluster.settled
    with when(launch.first_mbarrier_agent > launch.warps), loop(launch.warps) as number:
        times = element(WarpState, cluster.warps, number).copy_times
        known = time_of(view, launch.warps * int(AgentKind.COPIES) + number)
        first = select(all_lanes(times > known), known + 1, reduce("min", select(times > known, times, -1)))
        cluster.copies_settled = minimum(cluster.copies_settled, first - 1)


def settle(here: WarpContext, view: Value) -> None:
    """Every thread of the block knows all that any has done, and has this view."""
    launch, cluster = here.launch, here.cluster
    cluster.settled = minimum(here.tick(), COPIED - 2)
    _settle_copies(here, view)
    drop_list(here)
    with each_bit(cluster.written_zones) as zone:
        words, end = Variable(constant(0, _CHUNK)), minimum(zone + 1 << launch.zone_shift, launch.shared_stride)
        with loop(end, zone << launch.zone_shift, _CHUNK.size) as offset:
            words.set(maximum(words.get(), (cluster.words + offset).load(_CHUNK)))
        newest = reduce("max", words.get())
        is_stable = newest <= cluster.copies_settled | COPIED
        cluster.stable_zones |= is_stable.to(U32) << zone
        cluster.written_zones &= ~((is_stable | (newest > TIME_BITS)).to(U32) << zone)  # unless it only awaits a copy


def next_entry(here: WarpContext) -> Record:
    return element(DeferredRead, here.cluster.deferred, here.cluster.deferred_count)


def _is_inside(here: WarpContext, info: Record, start: Value, last: Value) -> Value:
    """Whether the offsets from `start` to `last` are in shared memory, and in the op's bounds."""
    low, extent = (info.at(name).load(U32) for name in ("bound_start", "bound_size"))
    is_valid = (start <= last) & (last < here.launch.shared_end)
    return is_valid & ((extent == 0) | ((start >= low) & (last - low < extent)))


def step_of(launch: Record, info: Record, member: Value) -> Value:
    """From the address of a read to that of a member of the group which it leads."""
    return select(member == 0, 0, launch.operands.load(U32, info.members + 2 * member + 1))


@routine(WarpContext, DeferredRead, OpInfo, U32, U32, returns=BOOL)
def _is_settled(here: WarpContext, entry: Record, info: Record, members: Value, size: Value) -> Value:
    """Word by word, for so many members of a group. With COPIED flipped, the threads' writes are the greater."""
    cluster, addresses, is_repeat = here.cluster, entry.addresses, constant(0, BOOL.times(LANES))
    for distance in (1, 8):  # as in the rows and the columns of a tile
        earlier = shuffle(addresses, [max(lane - distance, 0) for lane in range(LANES)])
        is_repeat |= addresses == earlier
    distinct = ~to_mask(is_repeat) | 1
    with loop(members) as member:
        copied, stored = Variable(constant(0, WORDS)), Variable(constant(0, WORDS))
        step = step_of(here.launch, info, member)
        with each_bit(distinct) as lane:
            words = (cluster.words + (entry.at("addresses").load(U32, lane) + step & -U32.size)).load(WORDS)
            copied.set(maximum(copied.get(), words))
            stored.set(maximum(stored.get(), words ^ COPIED))
        is_recent = (copied.get() > cluster.copies_settled | COPIED) | (stored.get() > cluster.settled | COPIED)
        leave_if(any_lane(own_words(size) & is_recent), FALSE)
    return TRUE


@routine(WarpContext, U32, U32, U32, U32, U32, returns=BOOL)
def defer(here: WarpContext, place: Value, lanes: Value, traits: Value, group: Value, size: Value) -> Value:
    """Whether the read whose addresses are in `next_entry` could be listed.

    A read that leads a `group` gives its bit. If it can, it is listed for all the members, which then do nothing.
    """
    cluster, info, entry = here.cluster, info_of(here.launch, place), next_entry(here)
    here.warp.listed_groups &= ~group
    leave_if(cluster.deferred_count == DEFERRED_READS, FALSE, likely=False)
    with when(lanes != ALL_LANES, likely=False):
        first = entry.at("addresses").load(U32, trailing_zeros(lanes))
        entry.addresses = select(from_mask(lanes), entry.addresses, first)
    lowest, highest = (reduce(each, entry.addresses) for each in ("min", "max"))

    def may_list(members: Value | int, start: Value, last: Value) -> Value:
        answer = Variable(_is_inside(here, info, start, last))
        with when(answer.get() & (_zones(here, start, last + 1) & ~cluster.stable_zones != 0)):
            answer.set(_is_settled(here, entry, info, members, size))
        return answer.get()

    start, last, is_group = lowest + info.lowest_step, highest + info.highest_step, Variable(FALSE)
    with when(group != 0):
        is_group.set(may_list(info.member_count, start, last))
    with when(~is_group.get()), when(~may_list(1, lowest, highest)):
        leave(FALSE)
    here.warp.listed_groups |= select(is_group.get(), group, 0)
    fill_epoch(entry.part("epoch"), here, place, lanes, info.traits | traits)
    entry.size, entry.is_group, cluster.deferred_count = size, is_group.get().to(U32), cluster.deferred_count + 1
    _note_read(here, select(is_group.get(), start, lowest), select(is_group.get(), last, highest) + size)
    return TRUE
