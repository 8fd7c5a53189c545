"""Shadow memory. A cell covers a line of 128 bytes, and splits as far as the accesses to it require.

A line of global memory has two cheaper forms. It is *cut* in two where accesses end within it, as those of a misaligned
row do, and *listed* while only scattered accesses have touched it. It splits when any other access comes.
"""

from __future__ import annotations

from collections.abc import Callable
from ctypes import Structure, c_uint32, sizeof
from itertools import pairwise

from warpglass.check.native.histories import FastPath, copy_cell, form_of, history_of, slow_path
from warpglass.check.native.state import (
    CELL_SIZES,
    ISSUER_AT,
    LINE,
    MOST_SHARDS,
    SHADOW_PAGE,
    Arena,
    CellForm,
    DefinednessShadow,
    Epoch,
    LaunchState,
    Region,
    ShadowCell,
    SyncObject,
    Trait,
    WarpContext,
)
from warpglass.check.native.support import FALSE, NULL, TRUE, allocate, element, leave_if, routine
from warpglass.codegen.flow import Variable, each_bit, forever, leave, loop, otherwise, region, scratch, when
from warpglass.codegen.ops import compare_exchange, copy_bytes, maximum, minimum, popcount, select
from warpglass.codegen.record import Record
from warpglass.codegen.routine import call
from warpglass.codegen.types import BOOL, PTR, U32, U64, U128
from warpglass.codegen.value import Value, as_value, constant
from warpglass.engine.native.state import SHARED_WINDOW
from warpglass.isa.machine import LANES, OFFSET_MASK, RANK_SHIFT

_WORD_LEVEL = CELL_SIZES.index(4)


class Entry(Structure):
    """One thread's weak access. The lane takes the place of the size and the reach in `traits`."""

    _fields_ = tuple((name, c_uint32) for name in ("time", "cluster", "op", "traits"))


@routine(WarpContext, U64, returns=PTR)
def _find_region(here: WarpContext, address: Value) -> Value:
    """The host makes each region when it is first touched."""
    launch = here.launch
    recent = Record(Region, launch.region)
    leave_if((address >= recent.start) & (address < recent.end), recent.pointer, likely=True)
    low, high = Variable(constant(0, U32)), Variable(launch.region_count)
    with forever() as end:
        end.leave_if(low.get() >= high.get())
        middle = low.get() + high.get() >> 1
        region = Record(Region, launch.regions.load(PTR, middle))
        with when((address >= region.start) & (address < region.end)):
            launch.region = region.pointer
            leave(region.pointer)
        is_before = address < region.start
        low.set(select(is_before, low.get(), middle + 1))
        high.set(select(is_before, middle, high.get()))
    call(launch.find_region, address)
    return select(launch.region == recent.pointer, launch.no_region, launch.region)


def region_of(here: WarpContext, address: Value) -> Record:
    """All zeros if there is none."""
    return Record(Region, _find_region(here, address))


def new_slab(launch: Record, arena: Value) -> Value:
    """Room for cells of shared memory, and for each warp's reads beside them."""
    return allocate(launch, arena, launch.read_stride * (launch.block_warps + 1).to(U64), zeroed=False)


@routine(LaunchState, ShadowCell, U64)
def _split(launch: Record, cell: Record, size: Value) -> None:
    """Into cells that take up `size` bytes."""
    arena, children = Record(Arena, launch.cell_arena), Variable(PTR)
    with when(arena.pointer == launch.at("arena")):
        children.set(allocate(launch, arena, size, zeroed=False))
    with otherwise():
        with when(arena.free_cell + size > arena.cells_end, likely=False):
            arena.free_cell = new_slab(launch, arena.pointer)
            arena.cells_end = arena.free_cell + launch.read_stride
        children.set(arena.free_cell)
        arena.free_cell += size
    with loop(size, step=sizeof(ShadowCell)) as offset:
        copy_cell(launch, Record(ShadowCell, children.get() + offset), cell)
    cell.link = children.get().to(U64) + CellForm.SPLIT


def _child(launch: Record, cell: Record, level: int, offset: Value) -> Record:
    size, part = CELL_SIZES[level : level + 2]
    with when(form_of(cell) != CellForm.SPLIT, likely=False):
        _split(launch, cell, size // part * sizeof(ShadowCell))
    return element(ShadowCell, (cell.link - CellForm.SPLIT).to(PTR), offset % size // part)


def cell_of(launch: Record, line: Record, offset: Value, size: Value | int) -> Record:
    """The largest cell at an offset that has at most `size` bytes, which are fewer than a line's."""
    cell = Variable(_child(launch, line, 0, offset).pointer)
    if isinstance(size, int) and size >= CELL_SIZES[1]:
        return Record(ShadowCell, cell.get())
    with region() as found:
        for level in range(1, _WORD_LEVEL + 1):
            found.leave_if(as_value(size, U32) >= CELL_SIZES[level])
            cell.set(_child(launch, Record(ShadowCell, cell.get()), level, offset).pointer)
    return Record(ShadowCell, cell.get())


@routine(LaunchState, Region, U64)
def _save(launch: Record, region: Record, index: Value) -> None:
    """The bytes of a shadow page that is about to be written, and after them their Definedness.

    No thread writes a page before one of them has put its copy in the table, so the first copy is the one to keep.
    """
    page = region.origin + index * SHADOW_PAGE
    low, high = maximum(page, region.start), minimum(page + SHADOW_PAGE, region.end)
    copy = allocate(launch, launch.at("arena"), SHADOW_PAGE << (region.values != 0).to(U64), zeroed=False)
    copy_bytes(copy, low.to(PTR), high - low)
    with when(region.values != 0):
        states = Record(DefinednessShadow, region.values).states
        copy_bytes(copy + SHADOW_PAGE, states + (low - region.start), high - low)
    compare_exchange(region.saved + index * PTR.size, constant(0, U64), copy.to(U64))


def global_line(launch: Record, array: Record, offset: Value, writes: bool = False) -> Record:
    if writes:
        with when(array.saved != 0), when(array.saved.load(PTR, offset // SHADOW_PAGE) == 0, likely=False):
            _save(launch, array, offset // SHADOW_PAGE)
    slot = array.pages + offset // SHADOW_PAGE * PTR.size
    with when(slot.load(PTR) == 0, likely=False):
        slot.store(allocate(launch, launch.at("arena"), SHADOW_PAGE // LINE * sizeof(ShadowCell)))
    return element(ShadowCell, slot.load(PTR), offset % SHADOW_PAGE // LINE)


def as_cells(launch: Record, line: Record) -> Record:
    with when(form_of(line) >= CellForm.LISTED, likely=False):
        _split_line(launch, line)
    return line


@routine(LaunchState, ShadowCell)
def _split_line(launch: Record, line: Record) -> None:
    form, detail, launch.cell_arena = form_of(line), line.part("last").traits, launch.at("arena")
    parts = (line.link - form).to(PTR)
    with when(form == CellForm.CUT):
        copy_cell(launch, line, Record(ShadowCell, parts))
        next_part = Variable(detail)
        with forever():
            at = next_part.get()
            size = select(at % 16 == 0, constant(16, U32), select(at % 4 == 0, constant(4, U32), 1))
            copy_cell(launch, cell_of(launch, line, at, size), element(ShadowCell, parts, 1))
            next_part.set(at + size)
            leave_if(at + size == LINE)
    line.link, line.part("last").traits = 0, 0
    step = select(1 << detail < 4, constant(1, U32), 4)
    with loop(LINE, step=step) as offset, when((entry := element(Entry, parts, offset >> detail)).time != 0):
        epoch = cell_of(launch, line, offset, step).part("last")
        epoch.time, epoch.cluster, epoch.op = entry.time, entry.cluster, entry.op
        epoch.agent, epoch.lanes = entry.traits >> ISSUER_AT, 1 << entry.traits % LANES
        epoch.traits = entry.traits & -LANES | detail


@routine(LaunchState, ShadowCell, U64, U64, returns=PTR)
def _cut_part(launch: Record, line: Record, first: Value, end: Value) -> Value:
    """The part of a line at `first`, if the line is cut, or can be, where this range begins and ends. Or else null."""
    with when((line.link == 0) & ((first == 0) ^ (end == LINE))):
        parts = allocate(launch, launch.at("arena"), 2 * sizeof(ShadowCell), zeroed=False)
        for index in range(2):
            copy_bytes(element(ShadowCell, parts, index).pointer, line.pointer, sizeof(ShadowCell))
        line.link, line.part("last").traits = parts.to(U64) + CellForm.CUT, ((first + end) % LINE).to(U32)
    cut = line.part("last").traits.to(U64)
    with when((form_of(line) == CellForm.CUT) & ((first == 0) | (first == cut)) & ((end == LINE) | (end == cut))):
        leave(element(ShadowCell, (line.link - CellForm.CUT).to(PTR), first != 0).pointer)
    as_cells(launch, line)
    return NULL


def _largest_cell(launch: Record, line: Record, first: Value, left: Value, may_be_cut: bool) -> list[Value]:
    """The cell at `first` that `left` bytes cover; its size; and that of its parent, or 1 if it has no siblings."""
    cell, size, parent = Variable(line.pointer), Variable(constant(LINE, U64)), Variable(constant(1, U64))
    with region() as found:
        found.leave_if((form_of(line) & ~CellForm.HISTORY == 0) & (first == 0) & (left >= LINE))
        if may_be_cut:
            with when(form_of(line) != CellForm.SPLIT):
                part = _cut_part(launch, line, first, minimum(first + left, LINE))
                with when(part != 0):
                    cell.set(part)
                    size.set(select(first == 0, line.part("last").traits.to(U64), LINE - first))
                    found.leave()
        for level, (whole, part_size) in enumerate(pairwise(CELL_SIZES)):
            child = _child(launch, Record(ShadowCell, cell.get()), level, first)
            cell.set(child.pointer)
            size.set(part_size)
            parent.set(whole)
            found.leave_if((form_of(child) != CellForm.SPLIT) & (first % part_size == 0) & (left >= part_size))
    return [cell.get(), size.get(), parent.get()]


def visit(fast_path: FastPath, line_at: Callable[[Value], Record], origin: Value, low: Value, high: Value) -> None:
    """Check and record the current access, for the bytes from `low` to `high` in lines that begin at `origin`."""
    launch, position, limit = fast_path.launch, Variable(low - origin), high - origin
    with forever() as end:
        offset = position.get()
        end.leave_if(offset >= limit)
        line, may_be_cut = line_at(offset), fast_path.space == "global"
        first, size, parent = _largest_cell(launch, line, offset % LINE, limit - offset, may_be_cut)
        sibling = Variable(first)
        with forever() as siblings:
            cell, start = Record(ShadowCell, sibling.get()), origin + position.get()
            with region() as done:
                with region() as declined:
                    fast_path.take(cell, start, size, declined)
                    done.leave()
                slow_path(launch, cell, start, size, mode=fast_path.mode)
            position.set(position.get() + size)
            sibling.set(cell.pointer + sizeof(ShadowCell))
            siblings.leave_if((position.get() & parent - 1 == 0) | (limit - position.get() < size))
            siblings.leave_if(form_of(Record(ShadowCell, sibling.get())) == CellForm.SPLIT)


def shared_offset(here: WarpContext, address: Value) -> Value:
    """Among the shared memory of all the cluster's blocks."""
    return (address >> RANK_SHIFT) * here.launch.shared_stride.to(U64) + (address & OFFSET_MASK)


def shared_line(lines: Value, offset: Value) -> Record:
    return element(ShadowCell, lines, offset // LINE)


def shared_words(here: WarpContext, address: Value) -> Value:
    return here.cluster.words + (shared_offset(here, address) & -U32.size)


def enter_global(launch: Record) -> None:
    """Before cells are visited."""
    launch.window, launch.to_host, launch.cell_arena = 0, 0, launch.at("arena")


def enter_shared(here: WarpContext, block: Record, origin: Value) -> Value:
    """Likewise, for the block whose shared memory begins at the address `origin`. Gives the cells of its lines."""
    launch = here.launch
    launch.window, launch.to_host = SHARED_WINDOW, block.shared.to(U64) - origin
    launch.cell_arena = here.cluster.at("arena")
    return shared_line(here.cluster.cells, shared_offset(here, origin)).pointer


@routine(WarpContext, U64, BOOL, returns=PTR)
def sync_object_at(here: WarpContext, address: Value, makes: Value) -> Value:
    """The SyncObject of a generic address that has been accessed, or null if it has none and this `makes` none."""
    launch, line, offset = here.launch, Variable(PTR), Variable(U64)
    with when(address >> 32 == SHARED_WINDOW >> 32):
        offset.set(shared_offset(here, address - SHARED_WINDOW))
        leave_if(offset.get() >= (launch.blocks * launch.shared_stride).to(U64), NULL)
        line.set(shared_line(here.cluster.cells, offset.get()).pointer)
        launch.cell_arena = here.cluster.at("arena")
    with otherwise():
        array = region_of(here, address)
        leave_if(array.end == 0, NULL)
        offset.set(address - array.origin)
        line.set(as_cells(launch, global_line(launch, array, offset.get())).pointer)
        launch.cell_arena = launch.at("arena")
    leave_if(~makes & (form_of(Record(ShadowCell, line.get())) != CellForm.SPLIT), NULL)
    word = cell_of(launch, Record(ShadowCell, line.get()), offset.get(), 4)
    byte = element(ShadowCell, (word.link - CellForm.SPLIT).to(PTR), offset.get() % 4)
    smallest = select(form_of(word) == CellForm.SPLIT, byte.pointer, word.pointer)
    history = history_of(launch, Record(ShadowCell, smallest))
    with when(makes & (history.sync == 0)):
        history.sync = allocate(launch, launch.cell_arena, sizeof(SyncObject))
    return history.sync


class _ByteMasks:
    """A bit for each byte of a line that a shard has touched, and for each that no other shard may touch."""

    def __init__(self, atomics_share: Value) -> None:
        self.touched, self.owned = Variable(constant(0, U128)), Variable(constant(0, U128))
        self._atomics_share = atomics_share

    def _add(self, time: Value, traits: Value, offset: Value, size: Value | int) -> None:
        with when(time != 0):
            bits = constant(-1, U128) >> (LINE - as_value(size, U32)).to(U128) << offset.to(U128)
            is_shared = (traits & int(Trait.WRITES) == 0) | (self._atomics_share & (traits & int(Trait.ATOMIC) != 0))
            self.touched.set(self.touched.get() | bits)
            self.owned.set(self.owned.get() | select(is_shared, 0, bits))

    def _add_whole(self, cell: Record, offset: Value, size: Value | int) -> None:
        has_history = form_of(cell) == CellForm.HISTORY
        first = select(has_history, (cell.link - CellForm.HISTORY).to(PTR), cell.pointer)
        with loop(select(has_history, constant(3, U32), 1)) as index:
            epoch = element(Epoch, first, index)
            self._add(epoch.time, epoch.traits, offset, size)

    def _add_cell(self, cell: Record, offset: Value, level: int = 0) -> None:
        with when(form_of(cell) != CellForm.SPLIT):
            self._add_whole(cell, offset, CELL_SIZES[level])
        for part in CELL_SIZES[level + 1 : level + 2]:
            with otherwise(), loop(CELL_SIZES[level] // part) as index:
                child = element(ShadowCell, (cell.link - CellForm.SPLIT).to(PTR), index)
                self._add_cell(child, offset + index * part, level + 1)

    def add_line(self, line: Record) -> None:
        form, detail, zero = form_of(line), line.part("last").traits, constant(0, U32)
        parts = (line.link - form).to(PTR)
        with when(form == CellForm.LISTED), loop(LINE >> detail) as index:
            entry = element(Entry, parts, index)
            self._add(entry.time, entry.traits, index << detail, 1 << detail)
        with when(form == CellForm.CUT):
            self._add_whole(element(ShadowCell, parts, 0), zero, detail)
            self._add_whole(element(ShadowCell, parts, 1), detail, LINE - detail)
        with when(form < CellForm.LISTED):
            self._add_cell(line, zero)


@routine(PTR, U32, U64, U32, returns=BOOL)
def shards_overlap(tables: Value, count: Value, pages: Value, atomics_share: Value) -> Value:
    """Whether two of these tables of an array's shadow pages have a byte in common that either has written."""
    with loop(pages) as page:
        present, found = scratch(MOST_SHARDS * PTR.size), Variable(constant(0, U32))
        with loop(count) as shard, when((cells := tables.load(PTR, shard).load(PTR, page)) != 0):
            present.store(cells, found.get())
            found.set(found.get() + 1)
        with when(found.get() > 1), loop(SHADOW_PAGE // LINE) as index:
            users = Variable(constant(0, U32))
            with loop(found.get()) as shard:
                line = element(ShadowCell, present.load(PTR, shard), index)
                users.set(users.get() | ((line.link != 0) | (line.part("last").time != 0)).to(U32) << shard)
            earlier = _ByteMasks(atomics_share != 0)
            with when(popcount(users.get()) > 1), each_bit(users.get()) as shard:
                own = _ByteMasks(atomics_share != 0)
                own.add_line(element(ShadowCell, present.load(PTR, shard), index))
                leave_if(own.touched.get() & earlier.owned.get() | own.owned.get() & earlier.touched.get() != 0, TRUE)
                earlier.touched.set(earlier.touched.get() | own.touched.get())
                earlier.owned.set(earlier.owned.get() | own.owned.get())
    return FALSE
