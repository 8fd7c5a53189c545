"""Records which bytes of global memory each source line touches, so that they can be compared with other work's."""

from __future__ import annotations

from ctypes import sizeof

from warpglass.check.native import definedness
from warpglass.check.native.races import has, scope_of
from warpglass.check.native.shadow_memory import region_of
from warpglass.check.native.state import (
    PAGE,
    SCOPE_AT,
    Bitmap,
    Layer,
    Mode,
    Region,
    Scope,
    Trait,
    VectorClock,
    WarpContext,
    WarpState,
)
from warpglass.check.native.support import allocate, bounds_of, element, info_of, routine, sequence
from warpglass.check.native.vector_clocks import each_lane_group, known_lanes, layer
from warpglass.codegen.flow import Variable, each_bit, forever, loop, when
from warpglass.codegen.flow import region as block
from warpglass.codegen.ops import maximum, minimum, select, shuffle, to_mask, trailing_zeros
from warpglass.codegen.record import Record
from warpglass.codegen.types import PTR, U32, U64
from warpglass.codegen.value import Value, constant
from warpglass.isa.machine import LANES

_TIMES = {Mode.AFTER_WAIT: "waited_at", Mode.AFTER_POLL: "polled_at"}


def note(here: WarpContext, mode: Mode) -> None:
    """The warp has passed griddepcontrol.wait, or has polled global memory."""
    with when(getattr(here.warp, _TIMES[mode]) == 0):
        setattr(here.warp, _TIMES[mode], here.cluster.now)
        here.cluster.passed |= int(mode)


def _flag(condition: Value, mode: Mode) -> Value:
    return select(condition, constant(int(mode), U32), 0)


def _inherit(here: WarpContext, view: Value, mode: Mode) -> None:
    """From a warp that has passed such a point, and that this one follows."""
    may_follow = (here.cluster.passed & int(mode) != 0) & (getattr(here.warp, _TIMES[mode]) == 0)
    with when(may_follow), loop(here.launch.warps) as number:
        time = getattr(element(WarpState, here.cluster.warps, number), _TIMES[mode])
        with when((time != 0) & (known_lanes(here.launch, view, number, time) != 0)):
            note(here, mode)


@routine(WarpContext, U32, returns=U32)
def _full_mode(here: WarpContext, lanes: Value) -> Value:
    """Of the current epoch."""
    launch, epoch, is_fenced = here.launch, here.launch.part("epoch"), Variable(constant(0, U64))
    with each_lane_group(here, lanes) as (view, _):
        is_fenced.set(is_fenced.get() | Record(VectorClock, layer(launch, view, Layer.RELEASED_GPU)).used)
        for passed in _TIMES:
            _inherit(here, view, passed)
    writes, is_coherent = has(epoch, Trait.WRITES), scope_of(epoch) == Scope.GPU
    is_strong = is_coherent & (writes | ~has(epoch, Trait.VOLATILE_DATA))
    observes = is_strong & has(epoch, Trait.OBSERVES)
    releases = is_strong & writes & (has(epoch, Trait.RELEASES) | (is_fenced.get() != 0))
    has_polled = (here.warp.polled_at != 0) & (is_coherent | (launch.publishes != 0))
    with when(observes, likely=False):
        note(here, Mode.AFTER_POLL)
    with when(releases):
        launch.last_release = sequence(launch)
    return (
        _flag(writes, Mode.WRITES)
        | _flag(is_strong, Mode.STRONG)
        | _flag(observes, Mode.OBSERVES)
        | _flag(releases, Mode.RELEASES)
        | _flag(has_polled, Mode.AFTER_POLL)
        | _flag(here.warp.waited_at != 0, Mode.AFTER_WAIT)
        | _flag(here.block.has_triggered != 0, Mode.AFTER_TRIGGER)
        | _flag(has(epoch, Trait.TENSOR_MAP) & (here.block.maps_acquired_at == 0), Mode.UNFENCED_MAP)
    )


def _mode(here: WarpContext, lanes: Value) -> Value:
    epoch = here.launch.part("epoch")
    mode = Variable(_flag(has(epoch, Trait.WRITES), Mode.WRITES))
    is_special = epoch.traits & (Scope.GPU << SCOPE_AT | int(Trait.TENSOR_MAP)) | here.cluster.passed
    with when(is_special | here.block.has_triggered != 0, likely=False):
        mode.set(_full_mode(here, lanes))
    return mode.get()


def _bitmaps_of(region: Record, page: Value) -> Value:
    return region.bitmaps + (page // PAGE - region.start // PAGE) * PTR.size


@routine(WarpContext, Region, U64, U32, U32, returns=PTR)
def _new_bitmap(here: WarpContext, region: Record, page: Value, mode: Value, operand: Value) -> Value:
    launch = here.launch
    new = Record(Bitmap, allocate(launch, launch.at("arena"), sizeof(Bitmap)))
    op, first = launch.part("epoch").op, _bitmaps_of(region, page)
    info = info_of(launch, op)
    new.start, new.size = bounds_of(info, operand)
    new.page, new.site, new.mode, new.op, new.order = page // PAGE, info.site, mode, op, sequence(launch)
    new.same_page, new.older, launch.bitmaps = first.load(PTR), launch.bitmaps, new.pointer
    first.store(new.pointer)
    return new.pointer


def _set_bits(bits: Value, low: Value, high: Value) -> None:
    every, last = constant(-1, U64), high - 1 >> 6
    index, added = Variable(low >> 6), Variable(every << (low & 63))
    with forever() as end:
        end.leave_if(index.get() >= last)
        bits.store(bits.load(U64, index.get()) | added.get(), index.get())
        index.set(index.get() + 1)
        added.set(every)
    bits.store(bits.load(U64, last) | added.get() & every >> (-high & 63), last)


class _Recorder:
    """For the current epoch."""

    def __init__(self, here: WarpContext, lanes: Value, operand: Value) -> None:
        info = info_of(here.launch, here.launch.part("epoch").op)
        self._here, self._mode, self._operand, self._site = here, _mode(here, lanes), operand, info.site
        self._start, self._size = bounds_of(info, operand)
        # The bytes of the last page that need no more than their bits, and where those are.
        self._low, self._high, self._bits = Variable(constant(0, U64)), Variable(constant(0, U64)), Variable(PTR)

    def _bitmap(self, region: Record, page: Value) -> Record:
        found = Variable(_bitmaps_of(region, page).load(PTR))
        with forever() as end:
            with when(found.get() == 0, likely=False):
                found.set(_new_bitmap(self._here, region, page, self._mode, self._operand))
            bitmap = Record(Bitmap, found.get())
            is_same = (bitmap.site == self._site) & (bitmap.mode == self._mode)
            end.leave_if(is_same & (bitmap.start == self._start) & (bitmap.size == self._size), likely=True)
            found.set(bitmap.same_page)
        return bitmap

    def record(self, start: Value, size: Value) -> None:
        here = self._here
        with block() as done:
            with when((start >= self._low.get()) & (start + size <= self._high.get())):
                _set_bits(self._bits.get(), start % PAGE, start % PAGE + size)
                done.leave()
            region = region_of(here, start)
            # The heap's allocator orders the owners of a block.
            done.leave_if((region.heap != 0) | (here.launch.must_stop != 0), likely=False)
            end = minimum(start + size, region.end)
            with loop(end, start & -PAGE, PAGE) as page:
                self._bits.set(self._bitmap(region, page).at("bits"))
                self._low.set(maximum(page, region.start))
                self._high.set(minimum(page + PAGE, region.end))
                _set_bits(self._bits.get(), maximum(start, page) - page, minimum(end - page, PAGE))
            with when(region.values != 0), when(definedness.values_of(region).undefined != 0):
                self._high.set(0)
                definedness.touch_values(here, region, start, end)


def record_range(here: WarpContext, lane: Value, address: Value, size: Value, operand: Value) -> None:
    _Recorder(here, 1 << lane, operand).record(address, size)


@routine(WarpContext, U32, U32, U32)
def record_lanes(here: WarpContext, lanes: Value, size: Value, operand: Value) -> None:
    """For the current addresses. Lanes with equal or consecutive addresses are recorded together."""
    launch, recorder = here.launch, _Recorder(here, lanes, operand)
    steps = shuffle(launch.addresses, [*range(1, LANES), 0]) - launch.addresses
    follows = to_mask((steps == size.to(U64)) | (steps == 0)) & lanes >> 1 & lanes
    lasts = Variable(lanes & ~follows)
    with each_bit(lanes & ~(follows << 1)) as lane:
        low, high = (launch.at("addresses").load(U64, each) for each in (lane, trailing_zeros(lasts.get())))
        lasts.set(lasts.get() & lasts.get() - 1)
        recorder.record(low, high - low + size.to(U64))
