"""From an instruction's addresses to the cells that they touch, with the checks of bounds on the way.

Where lanes lie apart, a routine first takes those that plainly race with nothing. The rest go in runs.
"""

from __future__ import annotations

from collections.abc import Callable
from ctypes import sizeof
from functools import partial

from warpglass.check.native import barriers, deferred_reads, definedness, footprints, shadow_memory
from warpglass.check.native.definedness import write_element, written_word
from warpglass.check.native.histories import FastPath, form_of
from warpglass.check.native.problems import Problem
from warpglass.check.native.races import has, lanes_at, store_one_value
from warpglass.check.native.shadow_memory import Entry, as_cells, region_of, shared_line, shared_words
from warpglass.check.native.state import (
    CELL_SIZES,
    DEFERRED_READS,
    HEAP_FREED,
    HEAP_LIVE,
    HEAP_UNWRITTEN,
    ISSUER_AT,
    LINE,
    RECENT_READS,
    SCOPE_AT,
    WINDOWS,
    CellForm,
    DeferredRead,
    Epoch,
    Exemption,
    Scope,
    ShadowCell,
    Trait,
    WarpContext,
    WarpState,
)
from warpglass.check.native.support import (
    FALSE,
    GOLDEN_RATIO,
    add_violation,
    allocate,
    check_bounds,
    copy_epoch,
    element,
    fill_epoch,
    info_of,
    leave_if,
    out_of_bounds,
    report_bad_address,
    require_one_thread,
    routine,
)
from warpglass.check.native.vector_clocks import each_lane_group, time_of
from warpglass.codegen.flow import Variable, each_bit, forever, leave, loop, otherwise, region, scratch, when
from warpglass.codegen.ops import (
    concatenate,
    copy_bytes,
    is_zero,
    maximum,
    minimum,
    popcount,
    reduce,
    select,
    shuffle,
    to_mask,
    trailing_zeros,
)
from warpglass.codegen.record import Record
from warpglass.codegen.types import PTR, U8, U32, U64
from warpglass.codegen.value import Value, as_value, constant, vector
from warpglass.engine.native.state import SHARED_WINDOW
from warpglass.isa.machine import ALL_LANES, LANES, OFFSET_MASK, RANK_SHIFT, Address
from warpglass.isa.tma.layout import CHUNK

_STRENGTH = Scope.GPU << SCOPE_AT | int(Trait.ASYNC_PROXY | Trait.ATOMIC)
_THREAD = -(1 << ISSUER_AT) | LANES - 1
_LARGEST = CELL_SIZES[1]
_SCATTERED_RUNS = {"global": 12, "shared": 6}
_MOST_PADDING = 32


def _only_region(here: WarpContext, lanes: Value, size: Value, writes: bool) -> Record:
    """Leaves the routine unless one ordinary array that the kernel writes holds all the accesses."""
    addresses = here.launch.addresses
    found = region_of(here, here.launch.at("addresses").load(U64, trailing_zeros(lanes)))
    is_outside = (addresses < found.start) | (addresses > found.end - size.to(U64))
    leave_if((to_mask(is_outside) & lanes != 0) | (found.end == 0) | (found.heap != 0) | (size > _LARGEST), lanes)
    found.was_read |= int(not writes)
    leave_if(found.is_written == 0, lanes if writes else constant(0, U32))
    return found


@routine(WarpContext, U32, U32, returns=U32)
def list_accesses(here: WarpContext, lanes: Value, size: Value, *, write: bool) -> Value:
    """Weak ones of global memory, for the current addresses, epoch and view."""
    launch, epoch, shift = here.launch, here.launch.part("epoch"), trailing_zeros(size)
    leave_if((epoch.traits & _STRENGTH != 0) | (epoch.agent >= launch.warps), lanes)
    array, rest, view = _only_region(here, lanes, size, write), Variable(lanes), launch.view
    time, cluster, op, traits = epoch.time, epoch.cluster, epoch.op, epoch.traits & -2 * LANES
    with each_bit(lanes) as lane, region() as done:
        offset = launch.at("addresses").load(U64, lane) - array.origin
        line = shadow_memory.global_line(launch, array, offset, write)
        with when((line.link == 0) & (line.part("last").time == 0), likely=False):
            entries = allocate(launch, launch.at("arena"), ((LINE >> shift) * sizeof(Entry)).to(U64))
            line.link, line.part("last").traits = entries.to(U64) + CellForm.LISTED, shift
        done.leave_if((form_of(line) != CellForm.LISTED) | (line.part("last").traits != shift), likely=False)
        entry = element(Entry, (line.link - CellForm.LISTED).to(PTR), offset.to(U32) % LINE >> shift)
        with when(entry.time != 0):
            is_own = (entry.traits ^ (traits | lane)) & _THREAD == 0
            is_known = entry.time <= time_of(view, entry.traits >> ISSUER_AT)
            done.leave_if((entry.cluster != cluster) | ~(is_own | is_known), likely=False)
            if not write:
                done.leave_if(entry.traits & int(Trait.WRITES) != 0)
        entry.pointer.store(concatenate([time, cluster, op, traits | lane]))
        rest.set(rest.get() & ~(1 << lane))
    return rest.get()


def _lanes_at_address(launch: Record, lanes: Value, lane: Value) -> Value:
    return to_mask(launch.addresses == launch.at("addresses").load(U64, lane)) & lanes


def _mark_repeated(launch: Record, cell: Record, lanes: Value, address: Value, reports: Value) -> None:
    """The first of these lanes has written a cell, and the others store the same value there, as Triton's often do."""
    cell.part("last").lanes, cell.part("last").traits = lanes, cell.part("last").traits | int(Trait.REPEATED)
    with when(reports):
        mine, first, second = launch.at("epoch"), trailing_zeros(lanes), trailing_zeros(lanes & lanes - 1)
        add_violation(launch, Problem.SAME_VALUE, mine, second, mine, first, address + launch.window)


def _each_element(
    fast_path: FastPath, lanes: Value, size: Value | int, line_at: Callable[[Value], Record], origin: Value,
    written: Callable[[Value], None] | None = None,
) -> Value:  # fmt: skip
    """Gives the lanes that the fast path declines. Those with one address go together where that is likely to pay."""
    launch, remaining, rest = fast_path.launch, Variable(lanes), Variable(constant(0, U32))
    width, may_pair, stores = as_value(size, U32), isinstance(size, Value), fast_path.mode == "write"
    fast_path.traits = launch.part("epoch").traits = fast_path.traits & ~int(Trait.STRIDED) | trailing_zeros(width)
    is_pair = width & 0b1010 != 0  # of cells
    part = select(is_pair, width >> 1, width).to(U64)
    first_peers = _lanes_at_address(launch, lanes, trailing_zeros(lanes))
    goes_together = (popcount(first_peers) > 1) & (launch.value_count != 0) if stores else is_pair

    def peers() -> Value:
        found = _lanes_at_address(launch, lanes, lane)
        remaining.set(remaining.get() & ~found)
        rest.set(rest.get() | found)
        return found

    with forever() as end, region() as done:
        left = remaining.get()
        end.leave_if(left == 0)
        lane, own = trailing_zeros(left), Variable(left & -left)
        address, before, fast_path.peers = launch.at("addresses").load(U64, lane), rest.get(), peers
        remaining.set(left & left - 1)
        rest.set(before | own.get())
        if stores or (may_pair and "read" in fast_path.mode):
            with when(goes_together):
                own.set(peers())
                if stores:
                    done.leave_if(~store_one_value(launch, own.get()))
        fast_path.lanes, offset = left & -left if stores else own.get(), address - origin
        cell = shadow_memory.cell_of(launch, line_at(offset), offset, size)
        second = element(ShadowCell, cell.pointer, 1)
        fast_path.take(cell, address, part, done)
        if may_pair:
            with when(is_pair, likely=False):
                fast_path.take(second, address + part, part, done)
        if written:
            written(offset)
        if stores:
            with when(own.get() != fast_path.lanes, likely=False):
                _mark_repeated(launch, cell, own.get(), address, own.get() == first_peers)
                with when(is_pair):
                    _mark_repeated(launch, second, own.get(), address, FALSE)
        rest.set(before)
    return rest.get()


@routine(WarpContext, U32, U32, returns=U32)
def touch_elements(here: WarpContext, lanes: Value, size: Value, *, space: str, mode: str, wide: bool) -> Value:
    """For the current addresses, epoch and view. Those of 16 bytes, which fill Tensor Cores, are `wide`."""
    size, known_size = (constant(_LARGEST, U32), _LARGEST) if wide else (size, size)
    launch, fast_path = here.launch, FastPath(here.launch, space, mode, is_async=False)
    launch.copies_done = here.warp.at("copies_done")
    with when(to_mask(launch.addresses.to(U32) & size - 1 != 0) & lanes != 0, likely=False):
        leave(lanes)  # the engine is about to fault
    if space == "global":
        array = _only_region(here, lanes, size, mode != "read")
        shadow_memory.enter_global(launch)
        line_at = partial(shadow_memory.global_line, launch, array, writes=mode != "read")
        return _each_element(fast_path, lanes, size, lambda at: as_cells(launch, line_at(at)), array.origin)
    origin = (here.warp.number // launch.block_warps << RANK_SHIFT).to(U64)
    offsets, room = (launch.addresses - origin).to(U32), launch.shared_end - launch.shared_start
    others = to_mask((offsets - launch.shared_start) > room - size) & lanes
    leave_if((others != 0) | (room < size) | (size > _LARGEST) | has(fast_path, Trait.ASYNC_PROXY), lanes, likely=False)
    lines, words = shadow_memory.enter_shared(here, here.block, origin), shadow_memory.shared_words(here, origin)
    if "write" in mode:
        with when(launch.defers_reads != 0):
            deferred_reads.note_write(here, *deferred_reads.hull(offsets, lanes, size))
    time, kept = written_word(fast_path)
    written = (lambda at: write_element(words + (at & -4), at, known_size, time, kept)) if "write" in mode else None
    return _each_element(fast_path, lanes, known_size, partial(shared_line, lines), origin, written)


def _first_lane(here: WarpContext, address: Value) -> Value:
    return trailing_zeros(lanes_at(here.launch.part("epoch"), address))


def _touch_global(here: WarpContext, address: Value, size: Value, mode: str) -> None:
    launch, region, end = here.launch, region_of(here, address), address + size
    with when((end > region.end) | (region.end == 0), likely=False):
        outside = maximum(address, region.end)
        report_bad_address(here, Problem.OUTSIDE_VIEWS, _first_lane(here, outside), outside)
        leave()
    with when(region.heap != 0, likely=False), loop(end, address) as byte:
        state = region.heap.load(U8, byte - region.start)
        with when(state == HEAP_UNWRITTEN):
            if "write" in mode:
                region.heap.store(constant(HEAP_LIVE, U8), byte - region.start)
            else:
                launch.has_read_undefined = 1
        with when((state != HEAP_LIVE) & (state != HEAP_UNWRITTEN)):
            problem = select(state == HEAP_FREED, constant(Problem.AFTER_FREE, U32), Problem.OUTSIDE_HEAP_BLOCK)
            report_bad_address(here, problem, _first_lane(here, byte), byte)
            leave()
    if mode == "read":
        region.was_read = 1
    with when(region.is_written == 0):
        if mode == "read":
            leave()
        with when(region.was_read != 0):
            require_one_thread(launch)
        region.is_written = 1
    shadow_memory.enter_global(launch)
    line_at = partial(shadow_memory.global_line, launch, region, writes=mode != "read")
    shadow_memory.visit(FastPath(launch, "global", mode), line_at, region.origin, address, end)


def _touch_shared(here: WarpContext, address: Value, size: Value, mode: str) -> None:
    launch, rank, offset = here.launch, (address >> RANK_SHIFT).to(U32), address & OFFSET_MASK
    is_valid = (rank < launch.blocks) & (offset >= launch.shared_start.to(U64))
    leave_if(~is_valid | (offset + size > launch.shared_end.to(U64)), likely=False)  # the engine is about to fault
    block = barriers.block_of(here, rank)
    lines = shadow_memory.enter_shared(here, block, address - offset)
    with when((block.pointer != here.warp.block) | has(launch.part("epoch"), Trait.MUST_PRECEDE_EXIT), likely=False):
        barriers.note_remote_access(here, rank, address, _first_lane(here, address))
    fast_path = FastPath(launch, "shared", mode)
    shadow_memory.visit(fast_path, partial(shared_line, lines), address - offset, address, address + size)
    if "write" in mode:
        with when(launch.defers_reads != 0):
            deferred_reads.note_write(here, offset.to(U32), (offset + size).to(U32))
        definedness.write_words(shared_words(here, address), address, size, *definedness.written_word(fast_path))


@routine(WarpContext, U64, U64)
def touch_run(here: WarpContext, address: Value, size: Value, *, space: str, mode: str) -> None:
    """Consecutive bytes, for the current epoch and view."""
    leave_if(here.launch.must_stop != 0, likely=False)
    here.launch.copies_done = here.warp.at("copies_done")
    (_touch_global if space == "global" else _touch_shared)(here, address, size, mode)


def _start_run(epoch: Record, traits: Value, lane: Value | int, address: Value, shift: Value) -> None:
    epoch.traits, epoch.lanes = traits | int(Trait.STRIDED) | shift, lane - (address.to(U32) >> shift) & LANES - 1


@routine(WarpContext, U32, U32)
def _each_run(here: WarpContext, lanes: Value, size: Value, *, space: str, mode: str) -> None:
    """A run is adjacent lanes with consecutive addresses, or the lanes that read one address."""
    launch, epoch, addresses = here.launch, here.launch.part("epoch"), here.launch.at("addresses")
    traits, shift, first = epoch.traits & ~int(Trait.STRIDED), trailing_zeros(size), addresses.load(U64)
    coalesced = first + (vector(range(LANES), U64) << shift.to(U64))
    with when((lanes == ALL_LANES) & is_zero(launch.addresses ^ coalesced)):
        _start_run(epoch, traits, 0, first, shift)
        touch_run(here, first, (size * LANES).to(U64), space=space, mode=mode)
        leave()
    offsets = launch.addresses.to(U32) if space == "shared" else launch.addresses
    steps = shuffle(offsets, [*range(1, LANES), 0]) - offsets
    follows, remaining = to_mask(steps == size.to(steps.type.element)) & lanes >> 1, Variable(lanes)
    if (space, mode) == ("shared", "write"):  # lanes that store to one address share an epoch only outside runs
        peers = to_mask(offsets == addresses.load(U64, trailing_zeros(lanes)).to(U32)) & lanes
        follows = select(popcount(peers) > 1, 0, follows)
    joins_peers = "read" in mode or (space, mode) == ("global", "write")
    runs = popcount(lanes & ~(follows | to_mask(steps == 0) if joins_peers else follows))
    is_scattered = (runs >= _SCATTERED_RUNS[space]) | ((follows == 0) & int(mode == "strong write"))
    with when(is_scattered & (launch.must_stop == 0)):
        if space == "global" and mode != "strong write":
            remaining.set(list_accesses(here, lanes, size, write=mode == "write"))
        touch = partial(touch_elements, here, remaining.get(), size, space=space, mode=mode)
        if space == "shared":
            with when(size == CHUNK):
                remaining.set(touch(wide=True))
            with otherwise():
                remaining.set(touch(wide=False))
        elif mode != "write":
            with when(remaining.get() != 0):
                remaining.set(touch(wide=False))
    with forever() as end:
        end.leave_if(remaining.get() == 0)
        lane = trailing_zeros(remaining.get())
        address, count = addresses.load(U64, lane), trailing_zeros(~((follows & remaining.get() >> 1) >> lane)) + 1
        taken = Variable((2 << count - 1) - 1 << lane)
        with when(count > 1):
            _start_run(epoch, traits, lane, address, shift)
        with otherwise():
            if "read" in mode:
                taken.set(_lanes_at_address(launch, remaining.get(), lane))
            epoch.traits, epoch.lanes = traits | shift, taken.get()
        touch_run(here, address, (count * size).to(U64), space=space, mode=mode)
        remaining.set(remaining.get() & ~taken.get())


@routine(WarpContext, U32, U32, U32)
def touch_lanes(here: WarpContext, lanes: Value, size: Value, operand: Value, *, space: str, mode: str) -> None:
    """For the current addresses and epoch. A compiler may widen a read past a variable's end, by unused bytes."""
    launch = here.launch
    info = info_of(launch, launch.part("epoch").op)
    checked = info.used_bytes.to(U64) + 1 if mode == "read" and space != "global" else size.to(U64)
    outside = out_of_bounds(info, operand, Address(launch.addresses), checked, lanes, space)
    with when(outside != 0, likely=False):
        lane = trailing_zeros(outside)
        launch.part("epoch").traits |= trailing_zeros(size) | select(operand == 0, 0, constant(Trait.SECOND, U32))
        report_bad_address(here, Problem.OUT_OF_BOUNDS, lane, launch.at("addresses").load(U64, lane) + WINDOWS[space])
    if space == "local":
        return
    if space == "shared":
        count = here.cluster.deferred_count
        with when(count == DEFERRED_READS if mode == "read" else count != 0):
            hull = deferred_reads.hull(launch.addresses.to(U32), lanes, size)
            with when(deferred_reads.is_near(here, *hull) | int(mode == "read")):
                _record_deferred(here)
    launch.lanes = lanes
    inside = lanes & ~outside if space == "global" else lanes
    is_unwritten = (info.unwritten >> operand & 1 != 0) & int((space, mode) == ("global", "read"))
    with when(~is_unwritten), each_lane_group(here, inside) as (view, share):
        launch.view = view
        _each_run(here, share, size, space=space, mode=mode)
    if space == "global":
        with when((launch.keeps_footprint != 0) & (inside != 0)):
            footprints.record_lanes(here, inside, size, operand)


@routine(WarpContext, U32, U64, U64, U32)
def touch_range(
    here: WarpContext, lane: Value, address: Value, size: Value, operand: Value, *, space: str, mode: str
) -> None:
    """One lane's, for the current epoch."""
    launch, epoch = here.launch, here.launch.part("epoch")
    epoch.lanes, launch.lanes = 1 << lane, 0
    leave_if(size == 0)
    is_inside = check_bounds(here, lane, address, size, operand, space=space)
    if space == "global":
        leave_if(~is_inside, likely=False)
    if space == "shared" and mode != "read":
        _record_deferred(here)
    if space != "local":
        with each_lane_group(here, 1 << lane) as (view, _):
            launch.view = view
            touch_run(here, address, size, space=space, mode=mode)
    if space == "global":
        with when(launch.keeps_footprint != 0):
            footprints.record_range(here, lane, address, size, operand)


@routine(WarpContext, U32, U32, U64, U64)
def touch_freed(here: WarpContext, place: Value, lane: Value, address: Value, size: Value) -> None:
    """Freeing a block must follow every access to it, as a write of all of it must."""
    fill_epoch(here.launch.part("epoch"), here, place, 0, int(Trait.WRITES | Trait.ATOMIC))
    touch_range(here, lane, address, size, 0, space="global", mode="write")


def _is_repeated(here: WarpContext, entry: Record) -> Value:
    """Whether a like read has been recorded. One from an even warp and one from an odd warp stand for all."""
    epoch = entry.part("epoch")
    spread = reduce("add", entry.addresses * vector([GOLDEN_RATIO * (2 * lane + 1) for lane in range(LANES)], U32))
    key = constant(0, U64)
    for part in (spread, epoch.time, epoch.cluster, epoch.lanes, epoch.op << 1 | epoch.agent & 1):
        key = (key ^ key >> 32 ^ part.to(U64)) * GOLDEN_RATIO
    slot = here.launch.recent_reads + (key >> 32) % RECENT_READS * U64.size
    is_known = slot.load(U64) == key
    slot.store(key)
    return is_known


def _record_late(reader: WarpContext, entry: Record) -> None:
    launch, epoch = reader.launch, reader.launch.part("epoch")
    info = info_of(launch, entry.part("epoch").op)
    with loop(select(entry.is_group != 0, info.member_count, 1)) as index:
        copy_epoch(epoch, entry.part("epoch"))
        with when(index != 0):
            epoch.op = launch.operands.load(U32, info.members + 2 * index)
        launch.addresses = (entry.addresses + deferred_reads.step_of(launch, info, index)).to(U64)
        with each_lane_group(reader, entry.part("epoch").lanes) as (view, share):
            launch.view = view
            _each_run(reader, share, entry.size, space="shared", mode="late read")


@routine(WarpContext)
def _record_deferred(here: WarpContext) -> None:
    """Put the listed reads in their cells, and leave the current access as it is."""
    launch, cluster = here.launch, here.cluster
    leave_if(cluster.deferred_count == 0)
    kept = scratch(sizeof(DeferredRead) * 2)
    copy_bytes(kept, launch.at("addresses"), LANES * U64.size)
    epoch = Record(Epoch, kept + LANES * U64.size)
    copy_epoch(epoch, launch.part("epoch"))
    with loop(cluster.deferred_count) as index:
        entry = element(DeferredRead, cluster.deferred, index)
        with when((cluster.deferred_count < DEFERRED_READS) | ~_is_repeated(here, entry)):
            _record_late(WarpContext(element(WarpState, cluster.warps, entry.part("epoch").agent).pointer), entry)
    deferred_reads.drop_list(here)
    copy_bytes(launch.at("addresses"), kept, LANES * U64.size)
    copy_epoch(launch.part("epoch"), epoch)


@routine(WarpContext, U32, U64)
def touch_mbarrier(here: WarpContext, lanes: Value, address: Value, *, mode: str) -> None:
    """For the current epoch. Every use but initialisation and invalidation counts as a strong read."""
    launch, epoch = here.launch, here.launch.part("epoch")
    launch.lanes, launch.cluster_arrivals = 0, select(here.warp.has_met_cluster != 0, here.block.cluster_arrivals, 0)
    if mode != "read":
        _record_deferred(here)
    with each_lane_group(here, lanes) as (view, share):
        launch.view, epoch.lanes = view, share
        touch_run(here, address, U64.size, space="shared", mode=mode)


@routine(WarpContext, U64, U64, returns=U64)
def first_undefined(here: WarpContext, address: Value, size: Value) -> Value:
    """The generic address of the first undefined chunks of shared memory that are too many to be padding, or 0."""
    words, start = shared_words(here, address), Variable(constant(0, U64))
    padding = select(here.grants(Exemption.BULK_PADDING), constant(_MOST_PADDING, U64), 0)
    with loop(size, step=CHUNK) as offset:
        start.set(select(definedness.is_undefined(words + offset, address, CHUNK), start.get(), offset + CHUNK))
        leave_if(offset + CHUNK - start.get() >= minimum(size, padding + CHUNK), address + start.get() + SHARED_WINDOW)
    return constant(0, U64)
